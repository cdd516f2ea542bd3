"""The errors that users see, and the helpers that word them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class CheckpointError(Exception):
    """A request or a checkpoint that cannot be served. The message names the cause and the remedy."""


class DamagedError(CheckpointError):
    """A file that is missing, cut short or corrupt."""


def some(items: Iterable[object], limit: int = 6) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def choices(items: Iterable[object]) -> str:
    """'1, 2 or 4'."""
    names = [str(item) for item in items]
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.2f} TB"


def plain(text: object) -> str:
    """Text safe for a terminal: names come from checkpoints and may hold escape sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


class MalformedError(ValueError):
    """Bytes that break the container's format or a limit. Callers add the file's name."""


class NotFoundError(CheckpointError):
    """A path holds no checkpoint of the format that was looked for."""


DEBUG = "MEGATRON_EXT_DEBUG"


@contextmanager
def well_formed(path: Path) -> Iterator[None]:
    """A pickle may hold any value under any key. Whatever trips over one is reported as bad input."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        if os.environ.get(DEBUG):
            raise
        raise DamagedError(
            f"{path} is not laid out as its trainer writes it ({type(error).__name__}: {str(error)[:200]}). "
            f"If it is an unchanged checkpoint, report this with the traceback that {DEBUG}=1 shows."
        ) from error
