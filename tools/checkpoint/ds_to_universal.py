#!/usr/bin/env python3
"""Converts a checkpoint to universal, with the arguments of DeepSpeed's script. Old saves work too."""

from megatron_ext.cli import scripts

if __name__ == "__main__":
    parser = scripts.parser_for("to-universal", __doc__)
    scripts.add_folders(parser)
    parser.add_argument("--num_extract_workers", type=int, default=0, help="the larger of the two is --workers")
    parser.add_argument("--num_merge_workers", type=int, default=0)
    parser.add_argument("--keep_temp_folder", action="store_true", help="no effect: there is none")
    parser.add_argument("--no_strict", action="store_true", help="no effect: a pattern may match nothing")
    parser.add_argument("--inject_missing_state", action="store_true", help="no effect: it is always rebuilt")
    given, passed_on = scripts.parse(parser)

    flags = []
    workers = max(given.num_extract_workers, given.num_merge_workers)
    if workers:
        flags += ["--workers", workers]
    scripts.run("to-universal", given.input_folder, given.output_folder, *flags, *passed_on)
