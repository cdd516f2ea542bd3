"""Quick looks at a path, which judge nothing and record nothing."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO


def opened_unchecked(path: Path) -> BinaryIO:
    """Opens a file to read a few bytes. Unlike `files.opened`, it takes an empty one, and lets an OSError through."""
    return open(path, "rb")


def absolute(path: Path) -> Path:
    """The path from the root, without '..'. Links are not followed, so folders keep the names that the user gave."""
    return Path(os.path.abspath(path))
