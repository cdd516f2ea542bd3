"""What Linux's mount table says about a path."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

_MOUNT_TABLE = Path("/proc/self/mountinfo")
# A line of it: 36 35 254:0 /volume /mount/point rw shared:1 - ext4 /dev/vda rw
_DEVICE_AND_TYPE = r"(?m)^\d+ \d+ (\d+:\d+) .* - (\S+) "
_MOUNT_POINT = rb"(?m)^(?:[^ ]+ ){4}([^ ]+) "
_OCTAL_ESCAPE = rb"\\([0-7]{3})"


def _device_of(path: Path) -> str:
    """'major:minor' of the device that holds the path, or will."""
    existing = next(candidate for candidate in (path, *path.parents) if candidate.exists())
    device = existing.stat().st_dev
    return f"{os.major(device)}:{os.minor(device)}"


def file_systems(paths: Iterable[Path]) -> set[str]:
    """The types of the file systems that hold the paths, or will. '' stands for an unknown one."""
    try:
        devices = {_device_of(path) for path in paths}
        table = _MOUNT_TABLE.read_text(errors="replace")
    except OSError:
        return {""}
    type_by_device = dict(re.findall(_DEVICE_AND_TYPE, table))
    return {type_by_device.get(device, "") for device in devices}


def is_ext4_or_xfs(path: Path) -> bool:
    """Whether the path is known to lie on a local disk with one of these two file systems."""
    return file_systems([path]) <= {"ext4", "xfs"}


def _unescaped(name: bytes) -> bytes:
    return re.sub(_OCTAL_ESCAPE, lambda escape: bytes([int(escape[1], 8)]), name)


def mount_points() -> set[Path]:
    """All that Linux lists. os.path.ismount misses a folder that is bound to another of the same file system."""
    try:
        table = _MOUNT_TABLE.read_bytes()
    except OSError:
        return set()
    return {Path(os.fsdecode(_unescaped(name))) for name in re.findall(_MOUNT_POINT, table)}
