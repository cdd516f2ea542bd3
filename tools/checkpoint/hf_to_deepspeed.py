#!/usr/bin/env python3
"""Writes a transformers model, from a folder or the hub, as a checkpoint to fine-tune from."""

from megatron_ext.cli import scripts

if __name__ == "__main__":
    parser = scripts.parser(__doc__, "import")
    scripts.add_folders(parser)
    scripts.add_degrees(parser)
    given, rest = scripts.parse(parser)
    scripts.run("import", given.input_folder, given.output_folder, *scripts.degrees(given), *rest)
