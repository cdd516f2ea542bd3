"""megatron-ckpt with small batches, and with something going wrong at the HALT_AT-th change to the file system.

HALT_BY is a signal's name, "wait", or "fill" to use up the disk. HALT_RANK limits it to one rank.
HALT_AT_BYTE counts written bytes in place of changes, and HALT_AT_RENAME names what is about to be renamed.
WRITE_LOG names a file that gets a line for each write: the rank, the first byte, the bytes and the path.
"""

import itertools
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from megatron_ext.cli.main import main
from megatron_ext.engine import ranges

_CHANGING_EVENTS = ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate")
_RANK = os.environ.get("SLURM_ARRAY_TASK_ID") or os.environ.get("PMI_RANK") or os.environ.get("SLURM_PROCID", "0")
_log = os.open(os.environ.get("WRITE_LOG", os.devnull), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
_HALT_AT_CHANGE = int(os.environ.get("HALT_AT", 0))
_HALT_AT_BYTE = float(os.environ.get("HALT_AT_BYTE", "inf"))
_real_pwritev = os.pwritev
_change_numbers = itertools.count(1)  # a counter and a list, because several threads use them without a lock
_write_sizes = []


def _before_change():
    is_due = next(_change_numbers) == _HALT_AT_CHANGE or sum(_write_sizes) >= _HALT_AT_BYTE
    if is_due and os.environ.get("HALT_RANK", _RANK) == _RANK:
        _halt(os.environ["HALT_BY"])


def _halt(how):
    if how == "wait":
        if "SLURM_RESTART_COUNT" not in os.environ:  # a requeued job runs to its end
            print("waiting", flush=True)
            time.sleep(int(os.environ.get("HALT_FOR", 600)))
    elif how == "fill":
        with suppress(OSError):
            Path(os.environ["HALT_FILE"]).write_bytes(bytes(1 << 24))
    else:
        os.kill(os.getpid(), signal.Signals[how])


def _counted_pwritev(descriptor, buffers, byte_offset):
    _before_change()
    nbytes = _real_pwritev(descriptor, buffers, byte_offset)
    _write_sizes.append(nbytes)
    if "WRITE_LOG" in os.environ:
        os.write(_log, f"{_RANK} {byte_offset} {nbytes} {os.readlink(f'/proc/self/fd/{descriptor}')}\n".encode())
    return nbytes


def _audit(event, arguments):
    if event == "os.rename" and Path(arguments[0]).name == os.environ.get("HALT_AT_RENAME"):
        _halt(os.environ["HALT_BY"])
    opens_for_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if opens_for_writing or event in _CHANGING_EVENTS:
        _before_change()


if __name__ == "__main__":
    ranges.PAGE_BYTES = 4096
    ranges.RANGE_BYTES = 16_384
    ranges.BATCH_BYTES = 65_536
    os.pwritev = _counted_pwritev
    sys.dont_write_bytecode = True  # or a late import would count as a change
    sys.addaudithook(_audit)
    try:
        main()
    finally:
        changes = next(_change_numbers) - 1
        output = 2 if "--last-good" in sys.argv else 1  # a script takes all that this command prints for a path
        os.write(output, f"rank {_RANK} made {changes} changes and wrote {sum(_write_sizes)} bytes\n".encode())
