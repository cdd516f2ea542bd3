"""What the system says about this process and others."""

from __future__ import annotations

import os
from pathlib import Path


def title_of_parent(pid: int) -> str:
    """The command line of a process's parent, as `ps` shows it. Empty if that cannot be seen."""
    try:
        _, _, fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
        parent_pid = int(fields.split()[1])
        return os.fsdecode(Path(f"/proc/{parent_pid}/cmdline").read_bytes()).replace("\0", " ").strip()
    except (OSError, IndexError, ValueError):
        return ""


def has_terminal() -> bool:
    """Whether a standard stream of this process is a terminal."""
    return any(os.isatty(descriptor) for descriptor in (0, 1, 2))
