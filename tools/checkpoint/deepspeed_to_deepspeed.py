#!/usr/bin/env python3
"""Reshapes a checkpoint, with the arguments of the script in Megatron-DeepSpeed. Any degree may grow or shrink."""

from megatron_ext.cli import scripts

if __name__ == "__main__":
    parser = scripts.parser(__doc__, "reshape")
    scripts.add_folders(parser)
    scripts.add_degrees(parser)
    given, rest = scripts.parse(parser)
    scripts.run("reshape", given.input_folder, given.output_folder, *scripts.degrees(given), *rest)
