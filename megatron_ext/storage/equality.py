"""Whether two files hold the same bytes."""

from __future__ import annotations

import filecmp
from pathlib import Path

from megatron_ext.core.errors import CheckpointError


def same_bytes(a: Path, b: Path) -> bool:
    """Whether two files are equal, byte for byte."""
    filecmp.clear_cache()  # it takes a file of the same size and time for the one that it has seen
    try:
        return filecmp.cmp(a, b, shallow=False)
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error
