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


@lru_cache(maxsize=8192)
def compiled(pattern: str) -> regex.Pattern[str]:
    # regex unrolls counted repeats while compiling, where its timeout does not apply.
    counts = regex.findall(r"\{\s*(\d{1,9})", pattern[:4096])
    if len(pattern) > 4096 or prod(max(1, int(count)) for count in counts) > 10_000:
        raise CheckpointError(f"The pattern '{pattern[:80]}' is too large. Simplify it.")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, ValueError) as error:
        hint = " For any text, write .* in place of *." if pattern.startswith("*") else ""
        raise CheckpointError(f"'{pattern}' is not a valid regular expression: {error}.{hint}") from error


@contextmanager
def _limited(pattern: str, name: str) -> Iterator[regex.Pattern[str]]:
    try:
        yield compiled(pattern)
    except (TimeoutError, MemoryError) as error:
        raise CheckpointError(
            f"The pattern '{pattern}' took over {limits.PATTERN_SECONDS:g} s on {name}. Simplify it."
        ) from error


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern matches the whole name."""
    with _limited(pattern, name) as expression:
        return expression.fullmatch(name, timeout=limits.PATTERN_SECONDS) is not None


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The names that a user's pattern matches whole.

    As a shell's wildcard, layers.1.* means one layer. Here it also takes layers 10 to 19, and is then refused.
    """
    matched = [name for name in names if matches(pattern, name)]
    if regex.fullmatch(r"[\w.*]*\d\.\*[\w.*]*", pattern):
        wildcard = regex.sub(r"(?<!\d)\.\*", "*", pattern)
        beyond = [name for name in matched if not fnmatchcase(name, wildcard)]
        if 0 < len(beyond) < len(matched):
            exact = regex.sub(r"(?<=\d)\.\*", r"\\..*", pattern)
            wide = regex.sub(r"(?<=\d)\.\*", r"\\d*\\..*", pattern)
            raise CheckpointError(
                f"'{pattern}' is a regular expression, and so also matches {beyond[0]}. "
                f"Write '{exact}' to leave that out, or '{wide}' to take it."
            )
    return matched


def occurs(pattern: str, name: str) -> bool:
    """Whether the pattern matches any part of the name."""
    with _limited(pattern, name) as expression:
        return expression.search(name, timeout=limits.PATTERN_SECONDS) is not None


def starts(pattern: str, name: str) -> bool:
    """Whether the pattern matches the start of the name, which is how DeepSpeed applies its own."""
    with _limited(pattern, name) as expression:
        return expression.match(name, timeout=limits.PATTERN_SECONDS) is not None
