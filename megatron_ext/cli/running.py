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
from megatron_ext.commands import printed
from megatron_ext.core.errors import DEBUG, CheckpointError
from megatron_ext.engine import launcher

if TYPE_CHECKING:
    from megatron_ext import Result

_STOPPING_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_REFUSED_STATUS = 2
_SIGNAL_STATUS = 128  # plus the signal's number, as a shell reports it


class _Stopped(BaseException):
    """Unwinds the command after a signal. It is no Exception, so that nothing on the way swallows it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def _stop(signal_number: int, frame: object) -> NoReturn:
    for number in _STOPPING_SIGNALS:  # a second signal ends the process at once
        signal.signal(number, signal.SIG_DFL)
    raise _Stopped(signal_number)


def _prepare_process() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread per core, for nothing
    gc.set_threshold(200_000)  # a plan is many small objects that all stay alive
    for number in _STOPPING_SIGNALS:
        signal.signal(number, _stop)


def _discard_output() -> None:
    """Python flushes standard output on its way out, and would complain of the broken pipe once more."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def guarded(command: Callable[[], object]) -> NoReturn:
    """Runs a command, and exits with 0, with 2 for a refusal, or with 128 plus the signal that stopped it.

    diff and verify exit with 1 themselves.
    """
    _prepare_process()
    try:
        command()
    except _Stopped as stopped:
        messages.fail("Stopped. If it was writing, the same command continues where it left off.")
        sys.exit(_SIGNAL_STATUS + stopped.signal_number)
    except BrokenPipeError:
        _discard_output()
        sys.exit(_SIGNAL_STATUS + signal.SIGPIPE)
    except (CheckpointError, OSError, MemoryError) as error:
        if os.environ.get(DEBUG):
            raise
        if isinstance(error, MemoryError):
            messages.fail("Out of memory. Lower --memory, or ask for more.")
        else:
            messages.fail(str(error))
        sys.exit(_REFUSED_STATUS)
    finally:
        gc.freeze()  # spares a last collection on the way out
    sys.exit(0)


def write(command: Callable[..., Result], *paths: Any, quiet: bool = False, **options: Any) -> None:
    """Runs a writing command, and prints its notes, progress and result.

    Of ranks that share one log, the first prints the notes and progress, and the one that publishes prints the result.
    """
    options.setdefault("distributed", True)
    launch = launcher.detect_launch(options["distributed"], options.get("array", False))
    is_silent = launch.rank != 0 and launch.kind != "array"
    notify = (lambda note: None) if is_silent else messages.warn

    started = time.monotonic()
    with progress.shown("writing", quiet or is_silent) as report_progress:
        result = command(*paths, progress=report_progress, notify=notify, **options)
    if result.by_this_task or not is_silent:
        messages.show(printed.result(result, time.monotonic() - started))
