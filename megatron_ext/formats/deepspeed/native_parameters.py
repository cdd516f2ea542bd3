"""Joins every rank's shards of the weights and of the optimizer's states into logical parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from megatron_ext.core.block_codes import BlockCode
from megatron_ext.core.geometry import Shape
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Replicas, Scalar
from megatron_ext.core.placement import Opaque, Placement, Replicated
from megatron_ext.core.tensors import merge
from megatron_ext.formats.deepspeed import placing, stages
from megatron_ext.formats.deepspeed.ranks import ModelRank, Ranks
from megatron_ext.formats.deepspeed.shards import TpShards
from megatron_ext.formats.deepspeed.weights import Weights, shape_lists
from megatron_ext.formats.deepspeed.zero.matching.clues import Match
from megatron_ext.formats.protocol import Hints
from megatron_ext.models import module_state

_StageMatches = Sequence[Match]  # one pipeline stage's, by TP rank


@dataclass
class _SavedParameter:
    """All that was saved of one parameter, still in shards."""

    states: dict[str, list[TpShards]] = field(default_factory=dict)  # a copy for each pipeline stage that has one
    scalars: dict[str, Scalar] = field(default_factory=dict)
    encodings: dict[str, BlockCode] = field(default_factory=dict)

    @property
    def shard_shapes(self) -> list[Shape]:
        copies = next(iter(self.states.values()))
        return [shard.shape for shard in copies[0]]

    def joined(self, placement: Placement) -> dict[str, Replicas]:
        joined = {}
        for state, copies in self.states.items():
            joined[state] = Replicas([placing.replicas(placement, shards) for shards in copies])
        return joined


def join(weights: Weights, matches: Mapping[ModelRank, Match], ranks: Ranks, hints: Hints) -> dict[str, Parameter]:
    """Every parameter and buffer that has values, in the model's order. `matches` is empty without an optimizer."""
    trainers = _stages_that_train(weights, matches, ranks)
    saved: dict[str, _SavedParameter] = {}
    for name in dict.fromkeys([*weights.order, *trainers]):
        if name in weights.shards or name in trainers:
            saved[name] = _gather(name, weights, trainers.get(name, []))

    shapes = {name: parameter.shard_shapes for name, parameter in saved.items()}
    placer = placing.Placer(ranks, weights.model, hints.custom, shapes)
    trained = _names_in_param_shapes(ranks).union(trainers)
    packed = module_state.packed(list(saved))
    usual_dtype = weights.float_dtype

    parameters = {}
    for name, saved_parameter in saved.items():
        placement = placer.place(name)
        states = saved_parameter.joined(placement)
        kind = Kind.TRAINABLE
        if name not in trained:
            kind = placer.untrained_kind(name, weights.shards[name][0].dtype)
        parameter = Parameter(
            kind,
            placement,
            states,
            saved_parameter.scalars,
            saved_parameter.encodings,
            averaged=placer.is_averaged(name),
            packed=name in packed,
            needs_gradient=kind == Kind.FROZEN and placer.needs_gradient(name),
        )
        if name in weights.by_dp_rank:
            parameter = _with_dp_replicas(parameter, weights.by_dp_rank[name])
        if WEIGHT not in states:  # stage 3 saves only the masters
            parameter = parameter.derived(WEIGHT, MASTER, weights.placeholders.get(name, usual_dtype))
        parameters[name] = parameter
    return parameters


def _stages_that_train(
    weights: Weights, matches: Mapping[ModelRank, Match], ranks: Ranks
) -> dict[str, list[_StageMatches]]:
    """For each name, the pipeline stages whose optimizer has state for it. A tied parameter has several."""
    if not matches:
        return {}
    trainers: dict[str, list[_StageMatches]] = {}
    for stage in range(ranks.topology.pp):
        stage_matches = [matches[ModelRank(stage, tp_rank)] for tp_rank in range(ranks.topology.tp)]
        for name in stage_matches[0].states:
            if name not in trainers:
                trainers[name] = [stage_matches]
            elif not stages.is_dead_copy(weights.model, name):
                trainers[name].append(stage_matches)
    return trainers


def _gather(name: str, weights: Weights, trainers: Sequence[_StageMatches]) -> _SavedParameter:
    """The shards of a weight, and of each optimizer state that all of its ranks have."""
    saved = _SavedParameter()
    if name in weights.shards:
        saved.states[WEIGHT] = [weights.shards[name]]
    if not trainers:
        return saved

    first_match = trainers[0][0]
    saved.scalars = first_match.scalars[name]
    saved.encodings = first_match.encodings.get(name, {})
    every_match = [match for stage_matches in trainers for match in stage_matches]
    for state in first_match.states[name]:
        if all(state in match.states[name] for match in every_match):
            saved.states[state] = [_shards_of(name, state, stage_matches) for stage_matches in trainers]
        elif state == MASTER:  # in fp32 the weight stands for it, and only a tied layer's first stage saves that
            saved.states[state] = [_shards_of(name, state, trainers[0])]
    return saved


def _shards_of(name: str, state: str, stage_matches: _StageMatches) -> TpShards:
    return [match.states[name][state] for match in stage_matches]


def _names_in_param_shapes(ranks: Ranks) -> set[str]:
    """The model files list what is trained, even if the optimizer's files are gone."""
    names: set[str] = set()
    for rank in ranks.model_ranks:
        for shapes in shape_lists(ranks.state_of(rank).get("param_shapes")):
            names.update(shapes)
    return names


def _with_dp_replicas(buffer: Parameter, by_dp_rank: list[TpShards]) -> Parameter:
    """A buffer with one replica for each DP rank. If TP ranks have replicas of it too, they stay apart."""
    placement = buffer.placement
    if isinstance(placement, Replicated) and len(by_dp_rank[0]) > 1:
        shapes = tuple(shard.shape for shard in by_dp_rank[0])
        placement = Opaque(shapes, "its replicas differ", replicas=True)
    replicas = [merge(placement, shards) for shards in by_dp_rank]
    return replace(buffer, placement=placement, states={WEIGHT: Replicas([replicas])}, by_dp_rank=True)
