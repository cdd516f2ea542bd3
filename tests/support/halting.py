"""megatron-ckpt with small batches, and with something going wrong at the HALT_AT-th change to the file system.

HALT_BY is a signal's name, "wait", or "fill" to use up the disk. HALT_RANK limits it to one rank.
HALT_AT_BYTE counts bytes of tensors in place of changes.
"""

import itertools
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from megatron_ext.cli.main import main
from megatron_ext.engine import windows

_CHANGING_EVENTS = ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate")
_RANK = os.environ.get("PMI_RANK") or os.environ.get("SLURM_PROCID", "0")
_HALT_AT_CHANGE = int(os.environ.get("HALT_AT", 0))
_HALT_AT_BYTE = float(os.environ.get("HALT_AT_BYTE", "inf"))
_real_pwritev = os.pwritev
_change_numbers = itertools.count(1)  # a counter and a list, because several threads use them without a lock
_tensor_write_sizes = []


def _before_change():
    is_due = next(_change_numbers) == _HALT_AT_CHANGE or sum(_tensor_write_sizes) >= _HALT_AT_BYTE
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
    if not buffers[0].readonly:  # tensor data, not the headers that the first rank adds at the end
        _tensor_write_sizes.append(nbytes)
    return nbytes


def _audit(event, arguments):
    opens_for_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if opens_for_writing or event in _CHANGING_EVENTS:
        _before_change()


if __name__ == "__main__":
    windows.BATCH_BYTES = 40_000
    os.pwritev = _counted_pwritev
    sys.dont_write_bytecode = True  # or a late import would count as a change
    sys.addaudithook(_audit)
    try:
        main()
    finally:
        changes = next(_change_numbers) - 1
        os.write(1, f"rank {_RANK} made {changes} changes and wrote {sum(_tensor_write_sizes)} bytes\n".encode())
