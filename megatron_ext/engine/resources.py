"""How many threads, how large their buffers, and how many open files."""

from __future__ import annotations

import os
import resource
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.core.errors import CheckpointError, size_text
from megatron_ext.storage.mounts import file_systems
from megatron_ext.storage.remote import RemotePath

DEFAULT_MEMORY_BYTES = 128 << 20
_NETWORK_MEMORY_BYTES = 192 << 20  # a request costs as much as a few megabytes
REQUESTS_AT_ONCE = 4  # to a bucket. Each upload holds a few copies of a part, besides --memory
_SMALLEST_WINDOW_BYTES = 256 << 10  # by default, no more threads are started than can have this much
_LARGEST_WINDOW_BYTES = 64 << 20
# On these a call costs little, so a window may be small enough to stay in the processor's cache while its bytes
# are read, summed, joined and written.
_LOCAL_FILE_SYSTEMS = {"ext4", "xfs", "tmpfs", "overlay", "zfs", "f2fs"}
_LARGEST_LOCAL_WINDOW_BYTES = 8 << 20
_WINDOWS_IN_SCRATCH = 3
_WINDOWS_PER_THREAD = 6  # one for the output, those in the scratch, and room for casts and sums
_OPEN_FILES = 512  # half of the usual limit
_MOST_WORKERS = _OPEN_FILES // 2
_ADDRESS_BYTES_PER_THREAD = 512 << 20  # under 'ulimit -v'. Its stack, its heap and its buffers take about a quarter


@dataclass(frozen=True)
class Resources:
    """What one rank may use to write its share."""

    workers: int
    window_bytes: int

    @property
    def scratch_bytes(self) -> int:
        """The memory that each thread keeps for reuse, with a little extra for aligning its arrays."""
        return _WINDOWS_IN_SCRATCH * self.window_bytes + (64 << 10)

    @property
    def open_files(self) -> int:
        """How many each thread may have for reading, and again for writing. Writeback takes as many."""
        return max(1, _most_open_files() // (2 * self.workers + 1))


def _limit(kind: int) -> int:
    """What `ulimit` allows this process."""
    limit, _ = resource.getrlimit(kind)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def _most_open_files() -> int:
    return min(_OPEN_FILES, _limit(resource.RLIMIT_NOFILE) // 2)


def _most_threads() -> int:
    """As many as have a file to read and one to write, and room in the address space."""
    return max(1, min(_most_open_files() // 2, _limit(resource.RLIMIT_AS) // _ADDRESS_BYTES_PER_THREAD))


def given_cpus(ranks_on_node: int = 1) -> int:
    """The CPUs that this process may use, when it is one of `ranks_on_node` on its node."""
    online = os.cpu_count() or 1
    allowed = online
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))

    per_task = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if per_task.isdigit():
        return max(1, min(allowed, int(per_task), _most_threads()))

    share = allowed
    if allowed == online:  # no launcher has bound this rank to CPUs of its own
        share = allowed // ranks_on_node
    on_node = os.environ.get("SLURM_CPUS_ON_NODE", "")
    if on_node.isdigit():
        share = min(share, int(on_node) // ranks_on_node)
    return max(1, min(share, _most_threads()))


def choose(workers: int | None, memory_bytes: int | None, ranks_on_node: int, paths: Iterable[Path]) -> Resources:
    """Fills in what the user left open, for a run that reads or writes `paths`.

    `memory_bytes` bounds the buffers of all threads together.
    """
    paths = list(paths)
    waits_for_network = any(isinstance(path, RemotePath) for path in paths)
    if memory_bytes is None:
        memory_bytes = _NETWORK_MEMORY_BYTES if waits_for_network else DEFAULT_MEMORY_BYTES
    if workers is None:
        fitting_workers = memory_bytes // (_WINDOWS_PER_THREAD * _SMALLEST_WINDOW_BYTES)
        wanted_workers = REQUESTS_AT_ONCE if waits_for_network else given_cpus(ranks_on_node)
        workers = max(1, min(wanted_workers, fitting_workers, _MOST_WORKERS))
    elif not 1 <= workers <= _MOST_WORKERS:
        raise CheckpointError(f"--workers must be from 1 to {_MOST_WORKERS}, not {workers}.")
    workers = min(workers, _most_threads())

    window_bytes = memory_bytes // (_WINDOWS_PER_THREAD * workers)
    if window_bytes < 64:
        raise CheckpointError(f"--memory {size_text(memory_bytes)} is too little for {workers} threads. Try 128MB.")
    if file_systems(paths) <= _LOCAL_FILE_SYSTEMS:
        return Resources(workers, min(window_bytes, _LARGEST_LOCAL_WINDOW_BYTES))
    return Resources(workers, min(window_bytes, _LARGEST_WINDOW_BYTES))
