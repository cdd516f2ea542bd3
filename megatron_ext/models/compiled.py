"""torch.compile wraps a module, and puts '_orig_mod.' into the names of all that lies inside it."""

from __future__ import annotations

from collections.abc import Iterable

WRAPPER = "_orig_mod"


def plain(name: str) -> str:
    """The name as the model has it if nothing is compiled."""
    return ".".join(part for part in name.split(".") if part != WRAPPER)


def wrappers_in(names: Iterable[str]) -> set[str]:
    """Each beginning of these names that ends in the wrapper, such as 'layers.0._orig_mod'."""
    wrappers: set[str] = set()
    for name in names:
        parts = name.split(".")
        wrappers.update(".".join(parts[: index + 1]) for index, part in enumerate(parts) if part == WRAPPER)
    return wrappers
