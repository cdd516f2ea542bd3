"""How many threads, how large their buffers, and how many open files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.core.errors import CheckpointError, size_text
from megatron_ext.storage.mounts import file_systems

DEFAULT_MEMORY = 128 << 20
_LARGEST_WINDOW = 64 << 20
_SMALLEST_WINDOW = 256 << 10
_WINDOWS_PER_THREAD = 6  # three in the arena, and room for casts and sums
_BURST = 1 << 20  # fits the cache of one core
_LOCAL = {"ext4", "xfs", "tmpfs", "overlay", "zfs", "f2fs"}  # where a call costs little, however small it is
_OPEN_FILES = 512  # half of the usual limit


@dataclass(frozen=True)
class Resources:
    workers: int
    window_bytes: int
    burst_bytes: int | None  # how much of a window is in work at a time, if not all

    @property
    def scratch_bytes(self) -> int:
        return 3 * self.window_bytes + (1 << 16)

    @property
    def open_files(self) -> int:
        """Per thread, for reading and again for writing. Writeback takes as many."""
        return max(1, _OPEN_FILES // (2 * self.workers + 1))


def given_cpus(neighbours: int = 1) -> int:
    """The CPUs that this process may use, when `neighbours` ranks run on its node."""
    online = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else online
    shared = max(1, allowed // neighbours) if allowed == online else allowed
    per_task, on_node = os.environ.get("SLURM_CPUS_PER_TASK", ""), os.environ.get("SLURM_CPUS_ON_NODE", "")
    if per_task.isdigit():
        return max(1, min(allowed, int(per_task)))
    return max(1, min(shared, int(on_node) // neighbours)) if on_node.isdigit() else shared


def choose(workers: int | None, memory: int | None, neighbours: int, paths: Iterable[Path]) -> Resources:
    """`memory` bounds the buffers of all threads together. `paths` are read or written."""
    memory = DEFAULT_MEMORY if memory is None else memory
    if workers is not None and not 1 <= workers <= _OPEN_FILES // 2:
        raise CheckpointError(f"--workers must be from 1 to {_OPEN_FILES // 2}, not {workers}.")
    if workers is None:
        fit = memory // (_WINDOWS_PER_THREAD * _SMALLEST_WINDOW)
        workers = max(1, min(given_cpus(neighbours), fit, _OPEN_FILES // 2))
    window_bytes = memory // (_WINDOWS_PER_THREAD * workers)
    if window_bytes < 64:
        raise CheckpointError(f"--memory {size_text(memory)} is too little for {workers} threads. Try 128MB.")
    window_bytes = min(window_bytes, _LARGEST_WINDOW)
    return Resources(workers, window_bytes, min(window_bytes, _BURST) if file_systems(paths) <= _LOCAL else None)
