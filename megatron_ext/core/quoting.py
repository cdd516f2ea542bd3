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
    is_space = unicodedata.category(character) == "Zs"
    return character.isprintable() or character == "\n" or is_space


def _through_printf(text: str) -> str:
    """The text as a shell's call of printf, with each byte in octal."""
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
        text = "".join(characters)
        if can_be_shown:
            pieces.append(shlex.quote(text))
        else:
            pieces.append(_through_printf(text))
    if not pieces:
        return "''"
    return "".join(pieces)


def shell_line(words: Iterable[object]) -> str:
    """Several arguments for a POSIX shell."""
    return " ".join(map(shell_word, words))


def python_string(text: object) -> str:
    """A string literal, as in `trainer.train(resume_from_checkpoint=...)`."""
    return repr(str(text))


def json_line(value: object) -> str:
    """JSON that YAML reads alike. PyYAML does not join the surrogate pairs that JSON escapes an emoji with."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(map(_printable_in_json, text))


def _printable_in_json(character: str) -> str:
    if character.isprintable():
        return character
    return json.dumps(character)[1:-1]
