"""Regular expressions from users and from checkpoints, matched under a time limit."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache
from math import prod

import regex

from megatron_ext.core import limits
from megatron_ext.core.errors import CheckpointError

_MAX_CHARACTERS = 4096
_MAX_REPEATS = 10_000


def _is_too_large(pattern: str) -> bool:
    """regex unrolls counted repeats while compiling, where its timeout does not apply."""
    if len(pattern) > _MAX_CHARACTERS:
        return True
    counts = regex.findall(r"\{\s*(\d{1,9})", pattern)
    return prod(max(1, int(count)) for count in counts) > _MAX_REPEATS


@lru_cache(maxsize=8192)
def compiled(pattern: str) -> regex.Pattern[str]:
    """Compiles a pattern, and refuses one that is invalid or too large."""
    if _is_too_large(pattern):
        raise CheckpointError(f"The pattern '{pattern[:80]}' is too large. Simplify it.")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, ValueError) as error:
        message = f"'{pattern}' is not a valid regular expression: {error}."
        if pattern.startswith("*"):
            message += " For any text, write .* in place of *."
        raise CheckpointError(message) from error


@contextmanager
def _refusing_slow_match(pattern: str, name: str) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, MemoryError) as error:
        raise CheckpointError(
            f"The pattern '{pattern}' took over {limits.PATTERN_SECONDS:g} s on {name}. Simplify it."
        ) from error


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern matches the whole name."""
    with _refusing_slow_match(pattern, name):
        return compiled(pattern).fullmatch(name, timeout=limits.PATTERN_SECONDS) is not None


def occurs(pattern: str, name: str) -> bool:
    """Whether the pattern matches any part of the name."""
    with _refusing_slow_match(pattern, name):
        return compiled(pattern).search(name, timeout=limits.PATTERN_SECONDS) is not None


def starts(pattern: str, name: str) -> bool:
    """Whether the pattern matches the start of the name, which is how DeepSpeed applies its own."""
    with _refusing_slow_match(pattern, name):
        return compiled(pattern).match(name, timeout=limits.PATTERN_SECONDS) is not None


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The names that a user's pattern matches whole."""
    matched = [name for name in names if matches(pattern, name)]
    _refuse_mistaken_wildcard(pattern, matched)
    return matched


def _refuse_mistaken_wildcard(pattern: str, matched: list[str]) -> None:
    """As a shell's wildcard, layers.1.* means one layer. As a regular expression it also takes layers 10 to 19."""
    looks_like_wildcard = regex.fullmatch(r"[\w.*]*\d\.\*[\w.*]*", pattern)
    if not looks_like_wildcard:
        return
    wildcard = regex.sub(r"(?<!\d)\.\*", "*", pattern)
    unexpected = [name for name in matched if not fnmatchcase(name, wildcard)]
    if 0 < len(unexpected) < len(matched):
        narrow = regex.sub(r"(?<=\d)\.\*", r"\\..*", pattern)
        wide = regex.sub(r"(?<=\d)\.\*", r"\\d*\\..*", pattern)
        raise CheckpointError(
            f"'{pattern}' is a regular expression, and so also matches {unexpected[0]}. "
            f"Write '{narrow}' to leave that out, or '{wide}' to take it."
        )
