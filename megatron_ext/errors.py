"""The errors that users see, and the helpers that word them."""

from collections.abc import Iterable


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
