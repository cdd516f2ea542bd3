"""Small text files that are written in place."""

from __future__ import annotations

from pathlib import Path


def write(path: Path, text: str) -> None:
    """Creates the file, or replaces what it holds. It is neither atomic nor synced."""
    path.write_text(text)
