#!/usr/bin/env python3
"""Writes the whole fp32 state_dict of a ZeRO checkpoint, with the arguments of DeepSpeed's script."""

from megatron_ext.cli import scripts

if __name__ == "__main__":
    parser = scripts.parser(__doc__, "export")
    parser.add_argument("checkpoint_dir")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", default="5GB")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors, not torch files")
    parser.add_argument("-t", "--tag")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    parser.add_argument("-d", "--debug", action="store_true", help="no effect")
    given, rest = scripts.parse(parser)
    scripts.run(
        *("export", given.checkpoint_dir, given.output_dir, "--max-shard-size", given.max_shard_size),
        *("--format", "safetensors" if given.safe_serialization else "torch"),
        *scripts.flag("--tag", given.tag),
        *["--exclude-frozen"] * given.exclude_frozen_parameters,
        *["--overwrite"] * (not scripts.holds_weights(given.output_dir)),  # it may hold a config and a tokenizer
        *rest,
    )
