#!/usr/bin/env python3
"""Writes the whole fp32 state_dict of a ZeRO checkpoint, with the arguments of DeepSpeed's script."""

from megatron_ext.cli import scripts

if __name__ == "__main__":
    parser = scripts.parser_for("export", __doc__)
    parser.add_argument("checkpoint_dir")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", default="5GB")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors, not torch files")
    parser.add_argument("-t", "--tag")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    parser.add_argument("-d", "--debug", action="store_true", help="no effect")
    given, passed_on = scripts.parse(parser)

    file_format = "safetensors" if given.safe_serialization else "torch"
    flags = ["--max-shard-size", given.max_shard_size, "--format", file_format]
    if given.tag is not None:
        flags += ["--tag", given.tag]
    if given.exclude_frozen_parameters:
        flags.append("--exclude-frozen")
    if not scripts.holds_weights(given.output_dir):  # it may hold a config and a tokenizer
        flags.append("--overwrite")
    scripts.run("export", given.checkpoint_dir, given.output_dir, *flags, *passed_on)
