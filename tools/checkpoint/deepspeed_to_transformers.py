#!/usr/bin/env python3
"""Writes a folder for from_pretrained, with the arguments of the script in Megatron-DeepSpeed."""

from megatron_ext.cli import scripts

if __name__ == "__main__":
    parser = scripts.parser_for("export", __doc__)
    scripts.add_folders(parser)
    parser.add_argument("--target_tp", type=int, choices=[1], help="a transformers model is not sharded")
    parser.add_argument("--target_pp", type=int, choices=[1])
    parser.add_argument("--for_release", action="store_true", help="no effect: no counters are exported")
    given, passed_on = scripts.parse(parser)
    scripts.run("export", given.input_folder, given.output_folder, "--format", "hf", *passed_on)
