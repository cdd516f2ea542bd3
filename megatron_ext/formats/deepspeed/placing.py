"""How the TP ranks' shards make up a parameter: by the user's rules, the family's, or the checkpoint's own."""

from __future__ import annotations

from collections.abc import Sequence

from megatron_ext.core.dtypes import DType, is_float
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Shape
from megatron_ext.core.parameter import Kind
from megatron_ext.core.placement import Opaque, Placement, Replicated
from megatron_ext.core.tensors import Tensor, Value, merge
from megatron_ext.formats.deepspeed.experts import is_expert
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.run_state import UNIVERSAL_INFO, section
from megatron_ext.formats.deepspeed.universal import split_rules
from megatron_ext.models.custom import Custom
from megatron_ext.models.module_state import is_module_state
from megatron_ext.models.rules import MisfitError
from megatron_ext.trainers.megatron import neox
from megatron_ext.trainers.megatron.model import Model

NO_RULE = "it has no rule"


class Placer:
    """Tells for each tensor of a save how it is split over the TP ranks, and what kind of tensor it is."""

    def __init__(self, ranks: Ranks, model: Model | None, custom: Custom, shapes: dict[str, list[Shape]]) -> None:
        """`shapes` has the shape of each tensor on every TP rank."""
        self._model = model
        self._custom = custom
        self._foreign_modules = neox.foreign_modules(ranks.args)
        self._shapes = shapes
        self._first_shapes = {name: by_tp_rank[0] for name, by_tp_rank in shapes.items()}
        self._model_file = ranks.first
        self._universal_info = section(ranks.first, UNIVERSAL_INFO)
        self._is_autotp = split_rules.is_autotp(self._universal_info, ranks.config)
        self._buffer_names: set[str] = set()
        for rank in ranks.model_ranks:
            self._buffer_names.update(ranks.state_of(rank).get("buffer_names") or ())

    def place(self, name: str) -> Placement:
        """How a tensor is split. Opaque, with the reason, if no rule tells."""
        shapes = self._shapes[name]
        if users_rule := self._custom.rule(name):
            try:
                return users_rule.place(shapes)
            except MisfitError as error:
                raise CheckpointError(f"The rule that matches {name} does not fit: {error}. Mend it.") from error
        try:
            placement = self._known_placement(name, shapes)
        except MisfitError as error:
            return Opaque(tuple(shapes), f"{NO_RULE}: {error}")
        if placement is None and self._foreign_modules:
            return Opaque(tuple(shapes), f"{NO_RULE}: we have none for GPT-NeoX's {some(self._foreign_modules)}")
        if placement is None:
            return Opaque(tuple(shapes), NO_RULE)
        return placement

    def _known_placement(self, name: str, shapes: list[Shape]) -> Placement | None:
        """By the model's family, or else by what the save itself records."""
        if self._model and (rule := self._model.rule(name, self._first_shapes, len(shapes))):
            return rule.place(shapes)
        if self._is_autotp and name in self._buffer_names and len(set(shapes)) == 1:
            return Replicated(shapes[0])
        return split_rules.placement(self._universal_info, name, shapes, self._is_autotp)

    def is_averaged(self, name: str) -> bool:
        """Whether the save itself asks for the mean of a tensor's replicas."""
        return split_rules.listed(self._universal_info, split_rules.AVERAGE, name)

    def untrained_kind(self, name: str, dtype: DType) -> Kind:
        """Whether a tensor that is not trained is a frozen weight or a buffer, as far as the save tells."""
        if name in self._buffer_names or is_module_state(name):
            return Kind.BUFFER
        if name in section(self._model_file, "frozen_param_shapes"):
            return Kind.FROZEN
        lists_buffers = "buffer_names" in self._model_file
        if is_float(dtype):
            return Kind.FROZEN if lists_buffers else Kind.UNTRAINED
        if lists_buffers and name.endswith(".weight"):
            return Kind.FROZEN  # stages 0 and 1 do not list their frozen weights, which may be quantised
        return Kind.BUFFER

    def needs_gradient(self, name: str) -> bool:
        """Whether the save shows that an untrained weight was not frozen, and only left out of the optimizer."""
        frozen = self._model_file.get("frozen_param_shapes")
        return isinstance(frozen, dict) and name not in frozen and not is_expert(name)


def replicas(placement: Placement, shards: Sequence[Tensor]) -> list[Value]:
    """Each complete copy that the TP ranks of one pipeline stage hold."""
    if isinstance(placement, Replicated):
        return [merge(placement, [shard]) for shard in shards]
    return [merge(placement, shards)]
