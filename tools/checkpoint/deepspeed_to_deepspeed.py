#!/usr/bin/env python3
"""Reshapes a checkpoint, with the arguments of the script in Megatron-DeepSpeed. Any degree may grow or shrink."""

from megatron_ext.cli import scripts

if __name__ == "__main__":
    parser = scripts.parser_for("reshape", __doc__)
    scripts.add_folders(parser)
    scripts.add_degrees(parser)
    given, passed_on = scripts.parse(parser)
    scripts.run("reshape", given.input_folder, given.output_folder, *scripts.degree_flags(given), *passed_on)
