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

_CHANGES = ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate")
_RANK = os.environ.get("PMI_RANK") or os.environ.get("SLURM_PROCID", "0")
_LAST_BYTE = float(os.environ.get("HALT_AT_BYTE", "inf"))
_count, _writes, _pwritev = itertools.count(1), [], os.pwritev


def _change():
    due = next(_count) == int(os.environ.get("HALT_AT", 0)) or sum(_writes) >= _LAST_BYTE
    if not due or os.environ.get("HALT_RANK", _RANK) != _RANK:
        return
    how = os.environ["HALT_BY"]
    if how == "wait" and "SLURM_RESTART_COUNT" not in os.environ:
        print("waiting", flush=True)
        time.sleep(int(os.environ.get("HALT_FOR", 600)))
    elif how == "fill":
        with suppress(OSError):
            Path(os.environ["HALT_FILE"]).write_bytes(bytes(1 << 24))
    elif how != "wait":
        os.kill(os.getpid(), signal.Signals[how])


def _write(descriptor, buffers, offset):
    _change()
    written = _pwritev(descriptor, buffers, offset)
    if not buffers[0].readonly:  # tensor data, not the headers that the first rank adds at the end
        _writes.append(written)
    return written


def _audit(event, arguments):
    if event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        _change()


if __name__ == "__main__":
    windows.BATCH_BYTES, os.pwritev, sys.dont_write_bytecode = 40_000, _write, True
    sys.addaudithook(_audit)
    try:
        main()
    finally:
        os.write(1, f"rank {_RANK} made {next(_count) - 1} changes and wrote {sum(_writes)} bytes\n".encode())
