"""Opens a checkpoint in whichever format it is."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from megatron_ext.errors import DamagedError
from megatron_ext.formats import engines, folder, native_read, never_saved, steps
from megatron_ext.formats.checkpoint import Checkpoint, Hints

DEBUG = "MEGATRON_EXT_DEBUG"


@contextmanager
def well_formed(path: Path) -> Iterator[None]:
    """A pickle may hold any value under any key. Whatever trips over one is reported as bad input."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        if os.environ.get(DEBUG):
            raise
        raise DamagedError(
            f"{path} is not laid out as its trainer writes it ({type(error).__name__}: {str(error)[:200]}). "
            f"If it is an unchanged checkpoint, report this with the traceback that {DEBUG}=1 shows."
        ) from error


def read(path: Path, hints: Hints) -> Checkpoint:
    try:
        location = folder.locate(path, hints.tag)
    except folder.NotFoundError:
        from megatron_ext.formats import state_dict

        if not state_dict.is_one(path):
            raise
        with well_formed(path):
            return state_dict.as_checkpoint(path, hints.check_crc)
    listing = folder.list_files(location.folder)
    read_format = native_read.read
    if (location.folder / "zero").is_dir() and not listing.optimizers:
        from megatron_ext.formats import universal_read

        read_format = universal_read.read
    with well_formed(location.folder):
        checkpoint = read_format(location, listing, hints)
        steps.check_stages(checkpoint)
        checkpoint = steps.noting_lag(never_saved.with_moment_losses(checkpoint))
        checkpoint = replace(checkpoint, other_engines=engines.unchosen(path, hints.tag, location))
    return checkpoint.noting(*filter(None, [location.note]))
