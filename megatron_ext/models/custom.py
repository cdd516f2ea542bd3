"""The rules file, in which users describe a model that no family table knows. See docs/rules.md."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_ext.core import patterns
from megatron_ext.core.errors import CheckpointError, choices, plain, some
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
_RULE_KEYS = ("match", "split", "dim", "parts", "groups", "units")


@dataclass(frozen=True)
class Custom:
    rules: tuple[tuple[str, Rule], ...] = ()
    args: dict[str, Any] = field(default_factory=dict)
    groups: tuple[tuple[str, ...], ...] = ()

    def rule(self, name: str) -> Rule | None:
        return next((rule for pattern, rule in self.rules if patterns.matches(pattern, name)), None)

    def check_applies(self, names: Collection[str]) -> None:
        """Refuses a rule that can have no effect on these tensors, since another split would be used in its place."""
        earlier: list[tuple[str, Rule, set[str]]] = []
        for pattern, rule in self.rules:
            matched = set(patterns.matching(pattern, names))
            if not matched:
                raise CheckpointError(
                    f"No tensor's whole name matches the rule for '{pattern}'. There are "
                    f"{some(_resembling(pattern, names), 3)}. Mend the pattern, or take the rule out."
                )
            for first_pattern, first_rule, first_matched in earlier:
                if first_rule != rule and (matched < first_matched or pattern == first_pattern):
                    raise CheckpointError(
                        f"The rule for '{pattern}' never applies: the earlier one for '{first_pattern}' matches "
                        "all its tensors, and the first match wins. Put it first, or take it out."
                    )
            earlier.append((pattern, rule, matched))


def _resembling(pattern: str, names: Collection[str]) -> Collection[str]:
    in_part = [name for name in names if patterns.occurs(pattern, name)]
    return in_part or difflib.get_close_matches(pattern, list(names), 3, 0.3) or names


def _only(table: Any, keys: tuple[str, ...], where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table")
    if unknown := [key for key in table if key not in keys]:
        raise ValueError(f"{where} has the unknown key '{unknown[0]}'; use {choices(keys)}")
    return table


def _count(value: Any, where: str, least: int = 1) -> int:
    if type(value) is not int or not least <= value <= 1 << 20:
        hint = " without quotes" if isinstance(value, str) else ""
        raise ValueError(f"{where} must be a whole number from {least} to {1 << 20}{hint}, not {value!r}")
    return value


def _rule(table: Any, where: str) -> tuple[str, Rule]:
    table = _only(table, _RULE_KEYS, where)
    pattern, split = table.get("match"), str(table.get("split")).strip().lower()
    if not isinstance(pattern, str):
        raise ValueError(f"{where} needs match = 'a regular expression'")
    if split not in _SPLITS:
        given = f", not {table['split']!r}" if "split" in table else ""
        raise ValueError(f"{where} needs split = {choices(map(repr, _SPLITS))}{given}")
    patterns.compiled(pattern)
    rule = _SPLITS[split]
    if isinstance(table.get("groups"), list):
        raise ValueError(f"the list of groups must come before the first [[rule]], or it is part of {where}")
    if split not in ("column", "row") and len(table) > 2:
        raise ValueError(f"{where}: a {split} split takes no key but match")
    if "dim" in table:
        rule = replace(rule, dim=_count(table["dim"], f"{where}: dim", 0))
    if "parts" in table:
        shares = table["parts"]
        shares = shares if isinstance(shares, list) and shares else [1] * _count(shares, f"{where}: parts")
        rule = replace(rule, parts=tuple((str(i), _count(n, f"{where}: parts")) for i, n in enumerate(shares)))
    if "groups" in table:
        rule = replace(rule, groups=_count(table["groups"], f"{where}: groups"))
    if "units" in table:
        rule = replace(rule, units=_count(table["units"], f"{where}: units"), unit_name=f"units in '{pattern}'")
    return pattern, rule


def _decode(raw: bytes) -> str:
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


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
        if place := re.search(r"at line (\d+)", str(error)):
            line = text.split("\n")[int(place[1]) - 1]
            raise ValueError(f"{error}: {plain(line.rstrip()[:100])}") from error
        raise


def parse(raw: bytes, origin: str) -> Custom:
    """The content of a rules file. `origin` names the file in refusals."""
    try:
        top = _only(_load_toml(_decode(raw)), ("version", "rule", "args", "groups"), "the file")
        if _count(top.get("version", VERSION), "version") != VERSION:
            raise ValueError(f"its version is {top['version']}, and this release reads version {VERSION}")
        tables, args, groups = top.get("rule", []), top.get("args", {}), top.get("groups", [])
        if not isinstance(tables, list):
            raise ValueError("write each rule under [[rule]], with two brackets")
        if not isinstance(args, dict):
            raise ValueError("args must be a table")
        if misplaced := [key for key in ("groups", "version") if key in args]:
            raise ValueError(f"{misplaced[0]} must come before the first [table], or it is part of that table")
        if not isinstance(groups, list) or not all(
            isinstance(group, list) and all(isinstance(name, str) for name in group) for group in groups
        ):
            raise ValueError("groups must be a list of lists of parameter names")
        found = tuple(_rule(table, f"rule {number}") for number, table in enumerate(tables, 1))
    except UnicodeError as error:
        raise CheckpointError(f"The rules file {origin} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        hint = " Write patterns in 'single quotes'." if "Unescaped" in str(error) else ""
        raise CheckpointError(f"Cannot use the rules file {origin}: {error}.{hint}") from error
    try:
        args = given_settings.parsed(args)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot use [args] of the rules file {origin}. {error}") from error
    return Custom(found, args, tuple(map(tuple, groups)))
