"""A short text on a folder, in an extended attribute. Where the file system has none, a folder has no label."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

_ATTRIBUTE = "user.megatron_ext.launch"


def label_of(folder: Path) -> str | None:
    """The folder's label, if it exists and has one."""
    with suppress(AttributeError, OSError):
        return os.getxattr(folder, _ATTRIBUTE).decode(errors="replace")
    return None


def set_label(folder: Path, label: str | None) -> None:
    """Replaces or removes the label, if it can."""
    with suppress(AttributeError, OSError):
        if label is None:
            os.removexattr(folder, _ATTRIBUTE)
        else:
            os.setxattr(folder, _ATTRIBUTE, label.encode())
