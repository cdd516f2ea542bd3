"""Text for the user to paste. Each form gives the value back exactly, and holds no escape sequence for a terminal."""

from __future__ import annotations

import itertools
import json
import os
import shlex
import unicodedata
from collections.abc import Iterable


def _can_be_shown(character: str) -> bool:
    """A newline must be shown as it is, since a shell drops it from the end of printf's output."""
    return character.isprintable() or character == "\n" or unicodedata.category(character) == "Zs"


def _shell_bytes(text: str) -> str:
    try:
        raw = os.fsencode(text)
    except UnicodeEncodeError:  # no file has such a name, but a string in a checkpoint may
        raw = text.encode(errors="backslashreplace")
    octal = "".join(f"\\{byte:03o}" for byte in raw)
    return f"\"$(printf '{octal}')\""


def shell_word(word: object) -> str:
    """One argument for a POSIX shell."""
    pieces = []
    for can_be_shown, characters in itertools.groupby(str(word), _can_be_shown):
        quote = shlex.quote if can_be_shown else _shell_bytes
        pieces.append(quote("".join(characters)))
    return "".join(pieces) or "''"


def shell_line(words: Iterable[object]) -> str:
    """Several arguments for a POSIX shell."""
    return " ".join(map(shell_word, words))


def python_string(text: object) -> str:
    """A string literal, as in `trainer.train(resume_from_checkpoint=...)`."""
    return repr(str(text))


def json_line(value: object) -> str:
    """JSON that YAML reads alike. PyYAML does not join the surrogate pairs that JSON escapes an emoji with."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
