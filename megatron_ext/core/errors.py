"""The errors that users see, and the helpers that word them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

DEBUG = "MEGATRON_EXT_DEBUG"  # the environment variable that lets tracebacks through


class CheckpointError(Exception):
    """A request or a checkpoint that cannot be served. The message names the cause and the remedy."""


class DamagedError(CheckpointError):
    """A file that is missing, cut short or corrupt."""


class NotFoundError(CheckpointError):
    """A path holds no checkpoint of the format that was looked for."""


class MalformedError(ValueError):
    """Bytes that break the container's format. Callers add the file's name."""


class UnsupportedError(MalformedError):
    """Bytes that may well be sound, and that we do not read."""

    def __init__(self, why: str, remedy: str) -> None:
        super().__init__(why)
        self.remedy = remedy


def over_limit(what: str, limit: str) -> UnsupportedError:
    """The refusal of a file in which `what` is too large."""
    return UnsupportedError(f"{what} is over the limit of {limit}", "Save less in one file, or report your case.")


@contextmanager
def well_formed(path: Path) -> Iterator[None]:
    """Reports whatever trips over a checkpoint's content as bad input: a pickle may hold any value under any key."""
    try:
        yield
    except UnsupportedError as error:
        raise CheckpointError(f"Cannot read {path}: {error}. {error.remedy}") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        if os.environ.get(DEBUG):
            raise
        raise DamagedError(
            f"{path} is not laid out as its trainer writes it ({type(error).__name__}: {str(error)[:200]}). "
            f"If it is an unchanged checkpoint, report this with the traceback that {DEBUG}=1 shows."
        ) from error


def some(items: Iterable[object], limit: int = 6) -> str:
    """Lists the first few items, and says how many more there are."""
    names = [str(item) for item in items]
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text


def choices(items: Iterable[object]) -> str:
    """Lists alternatives: '1, 2 or 4'."""
    names = [str(item) for item in items]
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} or {names[-1]}"


def size_text(nbytes: float) -> str:
    """A size in decimal units: '1.5 GB'."""
    if nbytes < 1000:
        return f"{nbytes:.0f} B"
    size = nbytes / 1000
    for unit in ("kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.2f} TB"


def plain(text: object) -> str:
    """Text safe for a terminal: names come from checkpoints and may hold escape sequences."""
    return "".join(map(_printable, str(text)))


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character)[1:-1]
