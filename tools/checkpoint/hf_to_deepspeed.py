#!/usr/bin/env python3
"""Writes a transformers model, from a folder or the hub, as a checkpoint to fine-tune from."""

from megatron_ext.cli import scripts

if __name__ == "__main__":
    parser = scripts.parser_for("import", __doc__)
    scripts.add_folders(parser)
    scripts.add_degrees(parser)
    given, passed_on = scripts.parse(parser)
    scripts.run("import", given.input_folder, given.output_folder, *scripts.degree_flags(given), *passed_on)
