"""Which tensor of one checkpoint is which of the other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from megatron_ext.comparing.alignment import transformers_config
from megatron_ext.comparing.findings import Findings, Pair
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.differences import Difference, DifferenceKind
from megatron_ext.core.notes import Note
from megatron_ext.formats.comparable import Comparable


class _Side(NamedTuple):
    """One checkpoint's tensors, by the keys that they are matched by."""

    letter: str
    checkpoint: Checkpoint
    owners: dict[str, str]  # a role or a name, tied ones too -> the name that holds the values


def _side(letter: str, checkpoint: Checkpoint, roles: Mapping[str, str]) -> _Side:
    owners = {}
    for name in (*checkpoint.parameters, *checkpoint.aliases):
        owner = checkpoint.aliases.get(name, name)
        if owner in checkpoint.parameters:
            owners[roles.get(name, name)] = owner
    return _Side(letter, checkpoint, owners)


def _may_be_left_out(side: _Side, other: _Side) -> set[str]:
    """The tensors of `side` whose further names `other` need not have.

    A file of weights may hold a tied tensor under just one of its names, unless its config denies the tie.
    """
    if other.checkpoint.is_run:
        return set()
    matched = {owner for key, owner in side.owners.items() if key in other.owners}
    if transformers_config(other.checkpoint).get("tie_word_embeddings") is False:
        for key in side.owners:
            if key.endswith("lm_head.weight") and key in side.checkpoint.aliases:
                matched.discard(side.checkpoint.aliases[key])
    return matched


def _unmatched(side: _Side, other: _Side) -> Findings:
    """The names that only `side` has, and those that it never saved."""
    findings = Findings()
    may_be_left_out = _may_be_left_out(side, other)
    for key, owner in side.owners.items():
        if key in other.owners or owner in may_be_left_out:
            continue
        name = key if key in side.checkpoint.aliases else owner
        findings.differences.append(Difference(DifferenceKind.ONE_SIDED, name, side=side.letter))
    if side.checkpoint.missing:
        findings.notes.append(Note.of("diff-never-saved", side=side.letter, names=side.checkpoint.missing))
    return findings


def match(a: Comparable, b: Comparable) -> tuple[list[Pair], Findings]:
    """The pairs of tensors to compare, and the names that only one side has.

    Tensors are matched by their roles if both trainers are known, and else by their names.
    """
    if a.roles is not None and b.roles is not None:
        side_a = _side("A", a.checkpoint, a.roles)
        side_b = _side("B", b.checkpoint, b.roles)
    else:
        side_a = _side("A", a.checkpoint, {})
        side_b = _side("B", b.checkpoint, {})
    pairs = [Pair(owner, side_b.owners[key]) for key, owner in side_a.owners.items() if key in side_b.owners]
    distinct_pairs = list(dict.fromkeys(pairs))  # a tied tensor comes up under each of its names
    findings = _unmatched(side_a, side_b)
    findings.add(_unmatched(side_b, side_a))
    return distinct_pairs, findings
