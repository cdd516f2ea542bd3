"""From each rank's shards to logical parameters, by the user's rules, the family's, or the checkpoint's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_ext.core.dtypes import DType, is_float
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.parameter import Kind
from megatron_ext.core.placement import Opaque, Placement, Replicated
from megatron_ext.core.tensors import Tensor, Value, merge
from megatron_ext.formats.deepspeed.experts import is_expert
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.run_state import UNIVERSAL_INFO, section
from megatron_ext.formats.deepspeed.universal import universal_info
from megatron_ext.models.custom import Custom
from megatron_ext.models.module_state import is_module_state
from megatron_ext.models.rules import MisfitError
from megatron_ext.trainers.megatron.model import Model

NO_RULE = "it has no rule"


@dataclass
class Placer:
    ranks: Ranks
    model: Model | None
    custom: Custom
    shapes: dict[str, list[Shape]]  # by TP rank

    def __post_init__(self) -> None:
        self.info = section(self.ranks.first, UNIVERSAL_INFO)
        self.autotp = universal_info.is_autotp(self.info, self.ranks.config)
        self.first_shapes = {name: shapes[0] for name, shapes in self.shapes.items()}
        self.buffers = {name for files in self.ranks.states.values() for name in files[0].get("buffer_names") or ()}

    def place(self, name: str) -> Placement:
        shapes = self.shapes[name]
        if rule := self.custom.rule(name):
            try:
                return rule.place(shapes)
            except MisfitError as error:
                raise CheckpointError(f"The rule that matches {name} does not fit: {error}. Mend it.") from error
        try:
            if self.model and (rule := self.model.rule(name, self.first_shapes, len(shapes))):
                return rule.place(shapes)
            if self.autotp and name in self.buffers and len(set(shapes)) == 1:
                return Replicated(shapes[0])
            found = universal_info.placement(self.info, name, shapes, self.autotp)
            return found or Opaque(tuple(shapes), NO_RULE)
        except MisfitError as error:
            return Opaque(tuple(shapes), f"{NO_RULE}: {error}")

    def is_averaged(self, name: str) -> bool:
        return universal_info.listed(self.info, universal_info.AVERAGE, name)

    def untrained_kind(self, name: str, dtype: DType) -> Kind:
        if name in self.buffers or is_module_state(name):
            return Kind.BUFFER
        if name in section(self.ranks.first, "frozen_param_shapes"):
            return Kind.FROZEN
        lists_buffers = "buffer_names" in self.ranks.first
        if not is_float(dtype):  # stages 0 and 1 do not list their frozen weights, which may be quantised
            return Kind.FROZEN if lists_buffers and name.endswith(".weight") else Kind.BUFFER
        return Kind.FROZEN if lists_buffers else Kind.UNTRAINED

    def needs_gradient(self, name: str) -> bool:
        """Of a weight that is not trained: whether the save shows that it was only left out of the optimizer."""
        frozen = self.ranks.first.get("frozen_param_shapes")
        return isinstance(frozen, dict) and name not in frozen and not is_expert(name)


def replicas(placement: Placement, shards: Sequence[Tensor]) -> list[Value]:
    """Each complete copy that one pipeline stage holds."""
    if isinstance(placement, Replicated):
        return [merge(placement, [shard]) for shard in shards]
    return [merge(placement, shards)]
