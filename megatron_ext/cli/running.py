"""What surrounds every command, in megatron-ckpt and in the scripts: signals, errors and the exit status."""

from __future__ import annotations

import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from megatron_ext.cli import messages, progress
from megatron_ext.core.errors import CheckpointError
from megatron_ext.engine import team

if TYPE_CHECKING:
    from megatron_ext import Result


class _Stopped(BaseException):
    pass


def _stop(number: int, frame: object) -> NoReturn:
    for other in (signal.SIGTERM, signal.SIGINT):  # a second signal ends the process at once
        signal.signal(other, signal.SIG_DFL)
    raise _Stopped(number)


def guarded(command: Callable[[], object]) -> NoReturn:
    """Exits with 0, with 2 for a refusal, or with 128 plus the signal. diff and verify exit with 1 themselves."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread per core, for nothing
    gc.set_threshold(200_000)  # a plan is many small objects that all stay alive
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    try:
        command()
    except _Stopped as stopped:
        messages.fail("Stopped. If it was writing, the same command continues where it left off.")
        sys.exit(128 + stopped.args[0])
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (CheckpointError, OSError, MemoryError) as error:
        if os.environ.get("MEGATRON_EXT_DEBUG"):
            raise
        messages.fail(
            "Out of memory. Lower --memory, or ask for more." if isinstance(error, MemoryError) else str(error)
        )
        sys.exit(2)
    finally:
        gc.freeze()  # spares a last collection on the way out
    sys.exit(0)


def write(command: Callable[..., Result], *paths: Any, quiet: bool = False, **options: Any) -> None:
    """Runs a writing command. Among several ranks the first alone reports."""
    options.setdefault("distributed", True)
    speaks = not options["distributed"] or team.detect().rank == 0
    started = time.monotonic()
    with progress.shown("writing", quiet or not speaks) as report:
        done = command(*paths, progress=report, notify=messages.warn if speaks else lambda note: None, **options)
    if speaks:
        messages.result(done, time.monotonic() - started)
