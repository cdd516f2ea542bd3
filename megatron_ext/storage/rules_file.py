"""Reads the file that --rules names."""

from __future__ import annotations

import os
from pathlib import Path

from megatron_ext.core.errors import CheckpointError


def read(path: str | os.PathLike[str]) -> bytes:
    """Its bytes. Unlike a checkpoint's file, it is the user's own: it may be empty, or a pipe."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise CheckpointError(f"Cannot read the rules file {path}: {error.strerror}. Check the path.") from error
