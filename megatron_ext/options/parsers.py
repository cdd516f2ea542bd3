"""From what is typed after a flag to a keyword's value. Each parser gets the flag's name too, for its refusal."""

import json
import re
from decimal import Decimal, InvalidOperation
from typing import Any

from megatron_ext.core.errors import CheckpointError

_SIZE = r"\s*(?P<number>\d{1,15}(?:\.\d{1,15})?(?:e\+?\d{1,2})?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*"
_GROUPED_BY_DOTS = r"\s*\d+\.\d{3}\s*"
_MOST_DIGITS = 30
_POWER_OF_PREFIX = {"k": 1, "m": 2, "g": 3, "t": 4}


def as_whole(text: str) -> int | None:
    """The whole number that the text spells in any of Python's ways. None if it spells none."""
    if re.fullmatch(_GROUPED_BY_DOTS, text):  # to many, 1.000 is a thousand
        return None
    try:
        number = Decimal(text)
    except InvalidOperation:
        return None
    if not number.is_finite() or number.adjusted() > _MOST_DIGITS or number != number.to_integral_value():
        return None
    return int(number)


def _nbytes(text: str) -> int | None:
    match = re.fullmatch(_SIZE, text, re.IGNORECASE | re.ASCII)
    if match is None:
        return None
    if match["prefix"]:
        base = 1024 if match["binary"] else 1000
        return int(float(match["number"]) * base ** _POWER_OF_PREFIX[match["prefix"].lower()])
    if "." in match["number"] and "e" not in match["number"].lower():
        return None  # a fraction of a byte is a forgotten unit
    return as_whole(match["number"])


def whole_number(text: str, flag: str) -> int:
    """Such as 1000000000, 1_000_000_000 or 1e9, as DeepSpeed's configs have it."""
    number = as_whole(text)
    if number is None:
        raise CheckpointError(f"{flag} takes a whole number, not '{text}'.")
    return number


def size(text: str, flag: str) -> int:
    """A number of bytes. 5GB is 5 * 10**9 and 5GiB is 5 * 2**30, as in transformers."""
    nbytes = _nbytes(text)
    if not nbytes:
        raise CheckpointError(f"{flag} takes a size such as 500MB or 2GiB, not '{text}'.")
    return nbytes


def pairs(items: list[str], flag: str, form: str) -> dict[str, str]:
    """The values of a repeated flag, by their keys. `form` is how the help writes one, such as KEY=VALUE."""
    for item in items:
        if "=" not in item:
            raise CheckpointError(f"{flag} takes {form}, not '{item}'.")

    values: dict[str, str] = {}
    for item in items:
        key, value = map(str.strip, item.split("=", 1))
        if "=" in value and "," in value:
            raise CheckpointError(f"{flag} takes one {form}, not '{item}'. Repeat the flag for each.")
        if key in values and values[key] != value:
            raise CheckpointError(f"{flag} gives '{key}' both '{values[key]}' and '{value}'. Give it once.")
        values[key] = value
    return values


def rows_or_keep(text: str, flag: str) -> int | str:
    """A number of rows, or the word 'keep'."""
    word = text.strip().lower()
    if word == "keep":
        return word
    rows = as_whole(word)
    if rows is None or rows < 0:
        raise CheckpointError(f"{flag} takes a number of rows or 'keep', not '{text}'.")
    return rows


def boundaries(text: str, flag: str) -> list[int]:
    """Two or more numbers with commas between them. They may stand in brackets."""
    if not re.fullmatch(r"\[?\s*\d{1,6}(\s*,\s*\d{1,6})+\s*\]?", text):
        raise CheckpointError(f"{flag} takes numbers such as 0,5,11, not '{text}'.")
    return [int(number) for number in re.findall(r"\d+", text)]


def group_settings(text: str, flag: str) -> list[dict[str, Any]]:
    """A JSON list with an object for each optimizer group."""

    def without_repeated_keys(entries: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in entries]
        for key in keys:
            if keys.count(key) > 1:
                raise CheckpointError(f"{flag} has '{key}' twice in one group. Give each group its own braces.")
        return dict(entries)

    try:
        groups = json.loads(text, object_pairs_hook=without_repeated_keys)
    except (ValueError, RecursionError):
        groups = None
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        example = '[{"lr": 1e-4}, {"lr": 1e-4}]'
        raise CheckpointError(f"{flag} takes a JSON list, such as '{example}'.")
    return groups


def storage_options(items: list[str], flag: str) -> dict[str, Any]:
    """true, false, null, lists and dicts are read as JSON. No refusal repeats a value, which may be a secret."""
    options: dict[str, Any] = {}
    for item in items:
        key, has_value, value = (word.strip() for word in item.partition("="))
        if not has_value or not re.fullmatch(r"(\w+\.)?\w+", key):
            raise CheckpointError(f"{flag} takes KEY=VALUE, such as endpoint_url=https://s3.example.org or anon=true.")
        is_word = value.lower() in ("true", "false", "null")
        try:
            options[key] = (
                json.loads(value.lower() if is_word else value) if is_word or value.startswith(("{", "[")) else value
            )
        except (ValueError, RecursionError):
            raise CheckpointError(f"The value of {flag} {key} begins as JSON, and is none.") from None
    return options


def weights(text: str, flag: str) -> list[float]:
    """Numbers with commas or spaces between them."""
    try:
        return [float(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise CheckpointError(f"{flag} takes a number for each checkpoint, such as 1,1,2, not '{text}'.") from None
