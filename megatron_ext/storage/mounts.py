"""What the mount table says about a path."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

_MOUNT_TABLE = Path("/proc/self/mountinfo")


def file_systems(paths: Iterable[Path]) -> set[str]:
    """The types of those that hold the paths, or will. '' stands for an unknown one."""
    try:
        devices = {next(p for p in (path, *path.parents) if p.exists()).stat().st_dev for path in paths}
        mounts = _MOUNT_TABLE.read_text(errors="replace")
    except OSError:
        return {""}
    types = dict(re.findall(r"^\d+ \d+ (\d+:\d+) .* - (\S+) ", mounts, re.M))
    return {types.get(f"{os.major(device)}:{os.minor(device)}", "") for device in devices}


def mount_points() -> set[Path]:
    """All that Linux lists. os.path.ismount misses a folder that is bound to another of the same file system."""
    try:
        table = _MOUNT_TABLE.read_bytes()
    except OSError:
        return set()
    escaped = re.findall(rb"^(?:[^ ]+ ){4}([^ ]+) ", table, re.M)
    names = (re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), name) for name in escaped)
    return {Path(os.fsdecode(name)) for name in names}
