"""The parts of each tensor, and how tensor parallelism cuts it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from megatron_ext.core.geometry import Shape
from megatron_ext.core.placement import WHOLE, Placement, Replicated, Sliced
from megatron_ext.formats.megatron_core.layout import Args, count
from megatron_ext.models import roles
from megatron_ext.models.roles import Split
from megatron_ext.trainers.megatron import core_names

# For the tensors that have no role.
_SPLITS = {
    "decoder.layers.{}.mlp.shared_experts.gate_": Split.REPLICATED,
    "decoder.layers.{}.mlp.shared_experts.linear_fc1.": Split.HALVES,
    "decoder.layers.{}.mlp.shared_experts.linear_fc2.": Split.ROW,
}


class Heads(NamedTuple):
    """The attention's, as far as the arguments tell."""

    queries: int
    groups: int
    width: int

    @staticmethod
    def of(args: Args) -> Heads:
        """With the defaults that Megatron takes."""
        queries = count(args, "num_attention_heads")
        groups = count(args, "num_query_groups") if args.get("group_query_attention") else queries
        return Heads(queries, groups, count(args, "kv_channels", default=count(args, "hidden_size") // queries))


def split_of(name: str) -> Split | None:
    """None if it is not known."""
    parsed = core_names.parsed(name)
    if parsed.role:
        return parsed.role.split
    if name.endswith((core_names.EMBEDDING, core_names.HEAD)):  # of the language model in a larger one
        return Split.VOCABULARY
    return _SPLITS.get(parsed.stem) if parsed.leaf else Split.REPLICATED


def _is_gated(name: str, shapes: Mapping[str, Shape]) -> bool:
    module = name.rpartition("linear_fc1.")[0]
    second = shapes.get(f"{module}linear_fc2.weight")
    return second is not None and shapes[name][0] == 2 * second[-1]


@lru_cache(maxsize=1024)
def _placement(split: Split | None, shape: Shape, is_gated: bool, heads: Heads | None) -> Placement:
    if split in (None, Split.REPLICATED) or (split == Split.ROW and len(shape) < 2):
        return Replicated(shape)
    if split == Split.ROW:
        return Sliced(shape, 1, ((WHOLE, shape[1]),))
    if is_gated:
        return Sliced(shape, 0, ((roles.GATE, shape[0] // 2), (roles.UP, shape[0] // 2)))
    if split == Split.HEADS and heads and shape[0] == (heads.queries + 2 * heads.groups) * heads.width:
        keys = heads.groups * heads.width
        return Sliced(
            shape, 0, ((roles.Q, heads.queries * heads.width), (roles.K, keys), (roles.V, keys)), heads.groups
        )
    return Sliced(shape, 0, ((WHOLE, shape[0]),), role="vocabulary" if split == Split.VOCABULARY else "")


def placement(name: str, shapes: Mapping[str, Shape], heads: Heads | None) -> Placement:
    """That of one of a model's whole tensors. Without `heads`, q, k and v are one part, which any TP can cut."""
    split = split_of(name)
    return _placement(split, shapes[name], split == Split.HALVES and _is_gated(name, shapes), heads)
