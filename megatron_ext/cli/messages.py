"""How the command line prints. Text from a checkpoint passes through `plain` or `quoting` on its way."""

from __future__ import annotations

import io
import json
import os
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from megatron_ext.core.errors import plain

if TYPE_CHECKING:
    from megatron_ext import Comparison, Listing, Report, Statistics, Verdict


def escape_what_cannot_be_shown() -> None:
    """A Latin-1 terminal cannot show a Chinese name. Standard error does this by itself."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(*lines: str) -> None:
    """Prints lines to the standard output."""
    for line in lines:
        print(plain(line), flush=True)


def warn(text: str) -> None:
    """Prints a warning to the standard error."""
    print(f"warning: {plain(text)}", file=sys.stderr, flush=True)


def fail(text: str) -> None:
    """Prints why a command failed to the standard error."""
    print(f"error: {plain(text)}", file=sys.stderr, flush=True)


def as_json(outcome: Report | Comparison | Verdict | Listing | Statistics) -> None:
    """Prints all fields of what a command has found, for a program to read."""
    print(json.dumps(asdict(outcome), indent=2))


def as_path(path: str) -> None:
    """Prints a path for a script to use, with the very bytes of its name. A terminal gets them escaped."""
    if sys.stdout.isatty():
        say(path)
    else:
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")


def show(outcome: object) -> None:
    """Prints what a command has found or made, in the words of commands/printed.py."""
    print(outcome, flush=True)
