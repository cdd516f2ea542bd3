"""The rules file, in which users describe a model that no family knows. See docs/rules.md.

The functions that check its tables raise a ValueError whose text completes 'Cannot use the rules file: ...'.
"""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from megatron_ext.core import patterns
from megatron_ext.core.errors import CheckpointError, choices, plain, some
from megatron_ext.core.text import decoded
from megatron_ext.models import given_settings, rules
from megatron_ext.models.rules import Rule

VERSION = 1
_SPLITS = {
    "replicated": rules.REPLICATED,
    "summed": rules.SUMMED,
    "column": rules.COLUMN,
    "row": rules.ROW,
    "vocabulary": rules.VOCABULARY,
}
_FILE_KEYS = ("version", "rule", "args", "groups")
_RULE_KEYS = ("match", "split", "dim", "parts", "groups", "units")
_LARGEST_COUNT = 1 << 20


class UserRule(NamedTuple):
    """A rule for the tensors whose whole name matches a regular expression."""

    pattern: str
    rule: Rule


@dataclass(frozen=True)
class Custom:
    """What the user says about a model, beyond what its checkpoint records."""

    rules: tuple[UserRule, ...] = ()
    args: dict[str, Any] = field(default_factory=dict)  # trainer settings, which win over the saved ones
    groups: tuple[tuple[str, ...], ...] = ()  # the parameter names of each of the optimizer's groups

    def rule(self, name: str) -> Rule | None:
        """The first rule that matches a tensor's name."""
        for pattern, rule in self.rules:
            if patterns.matches(pattern, name):
                return rule
        return None

    def check_applies(self, names: Collection[str]) -> None:
        """Refuses a rule that can have no effect on these tensors, since another split would be used in its place."""
        matched_earlier: dict[UserRule, set[str]] = {}
        for current in self.rules:
            matched = set(patterns.matching(current.pattern, names))
            if not matched:
                raise CheckpointError(
                    f"No tensor's whole name matches the rule for '{current.pattern}'. There are "
                    f"{some(_resembling(current.pattern, names), 3)}. Mend the pattern, or take the rule out."
                )
            for earlier, taken in matched_earlier.items():
                is_shadowed = matched < taken or current.pattern == earlier.pattern
                if is_shadowed and current.rule != earlier.rule:
                    raise CheckpointError(
                        f"The rule for '{current.pattern}' never applies: the earlier one for '{earlier.pattern}' "
                        "matches all its tensors, and the first match wins. Put it first, or take it out."
                    )
            matched_earlier[current] = matched


def _resembling(pattern: str, names: Collection[str]) -> Collection[str]:
    """The names that a pattern which matches none was most likely meant for."""
    if matched_in_part := [name for name in names if patterns.occurs(pattern, name)]:
        return matched_in_part
    if spelled_alike := difflib.get_close_matches(pattern, list(names), n=3, cutoff=0.3):
        return spelled_alike
    return names


def _check_keys(table: Any, known_keys: tuple[str, ...], where: str) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table")
    for key in table:
        if key not in known_keys:
            raise ValueError(f"{where} has the unknown key '{key}'; use {choices(known_keys)}")


def _count(value: Any, where: str, least: int = 1) -> int:
    if type(value) is int and least <= value <= _LARGEST_COUNT:
        return value
    hint = " without quotes" if isinstance(value, str) else ""
    raise ValueError(f"{where} must be a whole number from {least} to {_LARGEST_COUNT}{hint}, not {value!r}")


def _split_name(table: dict[str, Any], where: str) -> str:
    split = str(table.get("split")).strip().lower()
    if split in _SPLITS:
        return split
    complaint = f"{where} needs split = {choices(repr(name) for name in _SPLITS)}"
    if "split" in table:
        complaint += f", not {table['split']!r}"
    raise ValueError(complaint)


def _parts(given: Any, where: str) -> tuple[tuple[str, int], ...]:
    """From a list of relative sizes, or a count of equal parts. The parts are named by their numbers."""
    if isinstance(given, list) and given:
        shares = [_count(share, where) for share in given]
    else:
        shares = [1] * _count(given, where)
    return tuple((str(number), share) for number, share in enumerate(shares))


def _user_rule(table: Any, where: str) -> UserRule:
    _check_keys(table, _RULE_KEYS, where)
    pattern = table.get("match")
    if not isinstance(pattern, str):
        raise ValueError(f"{where} needs match = 'a regular expression'")
    split = _split_name(table, where)
    patterns.compiled(pattern)  # refuses one that is no regular expression
    if isinstance(table.get("groups"), list):
        raise ValueError(f"the list of groups must come before the first [[rule]], or it is part of {where}")
    if split not in ("column", "row") and table.keys() != {"match", "split"}:
        raise ValueError(f"{where}: a {split} split takes no key but match")

    rule = _SPLITS[split]
    if "dim" in table:
        rule = replace(rule, dim=_count(table["dim"], f"{where}: dim", least=0))
    if "parts" in table:
        rule = replace(rule, parts=_parts(table["parts"], f"{where}: parts"))
    if "groups" in table:
        rule = replace(rule, groups=_count(table["groups"], f"{where}: groups"))
    if "units" in table:
        rule = replace(rule, units=_count(table["units"], f"{where}: units"), unit_name=f"units in '{pattern}'")
    return UserRule(pattern, rule)


def _is_list_of_names(group: Any) -> bool:
    return isinstance(group, list) and all(isinstance(name, str) for name in group)


def _from_document(document: dict[str, Any]) -> Custom:
    """The values of its [args] are not checked yet."""
    _check_keys(document, _FILE_KEYS, "the file")
    version = _count(document.get("version", VERSION), "version")
    if version != VERSION:
        raise ValueError(f"its version is {version}, and this release reads version {VERSION}")

    rule_tables = document.get("rule", [])
    if not isinstance(rule_tables, list):
        raise ValueError("write each rule under [[rule]], with two brackets")

    args = document.get("args", {})
    if not isinstance(args, dict):
        raise ValueError("args must be a table")
    for key in ("groups", "version"):
        if key in args:
            raise ValueError(f"{key} must come before the first [table], or it is part of that table")

    groups = document.get("groups", [])
    if not isinstance(groups, list) or not all(_is_list_of_names(group) for group in groups):
        raise ValueError("groups must be a list of lists of parameter names")

    user_rules = tuple(_user_rule(table, f"rule {number}") for number, table in enumerate(rule_tables, 1))
    return Custom(user_rules, args, tuple(tuple(group) for group in groups))


def _load_toml(text: str) -> dict[str, Any]:
    """A syntax error shows its line, with any invisible characters spelled out."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    if not text.strip():
        raise ValueError("it is empty")
    try:
        return dict(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        line_number = re.search(r"at line (\d+)", str(error))
        if line_number is None:
            raise
        line = text.split("\n")[int(line_number[1]) - 1]
        raise ValueError(f"{error}: {plain(line.rstrip()[:100])}") from error


def parse(raw: bytes, origin: str) -> Custom:
    """Reads the content of a rules file. `origin` names the file in refusals."""
    try:
        custom = _from_document(_load_toml(decoded(raw)))
    except UnicodeError as error:
        raise CheckpointError(f"The rules file {origin} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        complaint = f"Cannot use the rules file {origin}: {error}."
        if "Unescaped" in str(error):
            complaint += " Write patterns in 'single quotes'."
        raise CheckpointError(complaint) from error
    try:
        return replace(custom, args=given_settings.parsed(custom.args))
    except CheckpointError as error:
        raise CheckpointError(f"Cannot use [args] of the rules file {origin}. {error}") from error
