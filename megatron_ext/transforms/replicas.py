"""Makes one value of the copies that TP ranks and pipeline stages keep of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER, WEIGHT, Parameter
from megatron_ext.core.placement import WHOLE, Opaque, Replicated
from megatron_ext.core.problems import Between, Drift
from megatron_ext.core.tensors import Reduced, Same, Tensor, Value
from megatron_ext.engine import piecewise, scan
from megatron_ext.engine.reader import Reader
from megatron_ext.wording.drifts import Drifts

Policy = Literal["average", "first"]
Combine = Callable[[list[Tensor]], Tensor]

_SAMPLE_NUMEL = 1 << 19  # at each end, compared while planning. The rest is compared as it is copied
_CHOOSE = "Choose --replicas average or --replicas first."


def is_summed(parameter: Parameter, state: str = MASTER) -> bool:
    """Whether the TP ranks hold addends of this state, and not copies.

    The addends of a sum all get its gradient, so their moments are ordinary replicas.
    """
    placement = parameter.placement
    return isinstance(placement, Replicated) and placement.summed and state in (MASTER, WEIGHT)


class _Copies(NamedTuple):
    """Tensors that ought to be equal."""

    tensors: list[Tensor]
    across_stages: bool


def _by_part(values: Sequence[Value], across_stages: bool) -> Iterator[_Copies]:
    if len(values) > 1:
        for part in values[0]:
            yield _Copies([value[part] for value in values], across_stages)


def _copies_of(parameter: Parameter, state: str) -> Iterator[_Copies]:
    """Those within each pipeline stage, and then those at the same rank of each stage."""
    stages = parameter.states[state].by_stage
    if not is_summed(parameter, state):
        for stage in stages:
            yield from _by_part(stage, across_stages=False)
    for same_rank in zip(*stages):
        yield from _by_part(same_rank, across_stages=True)


def drift(name: str, parameter: Parameter, reader: Reader, whole: bool = False) -> Drift | None:
    """How far a parameter's replicas have moved apart, in samples or in the `whole` of them. None if they agree."""
    largest_gaps: dict[str, float] = {}
    between = Between.DP_RANKS if parameter.by_dp_rank else Between.TP_RANKS
    for state in parameter.states:
        for copies in _copies_of(parameter, state):
            if whole:
                gap = piecewise.whole_gap(copies.tensors, reader)
            else:
                gap = piecewise.sampled_gap(copies.tensors, _SAMPLE_NUMEL, reader)
            if gap.count == 0:
                continue
            largest_gaps[state] = max(largest_gaps.get(state, 0), gap.largest)
            if copies.across_stages:
                between = Between.STAGES
    if not largest_gaps:
        return None
    return Drift(name, largest_gaps, between)


def sampled_drifts(checkpoint: Checkpoint) -> list[Drift]:
    """The parameters whose replicas differ in samples."""

    def drift_of(name: str, reader: Reader) -> Drift | None:
        return drift(name, checkpoint.parameters[name], reader)

    return scan.find_in_samples(drift_of, checkpoint.parameters)


def _combined(values: Sequence[Value], combine: Combine) -> Value:
    """One value, made part by part."""
    if len(values) == 1:
        return values[0]
    combined = {}
    for part in values[0]:
        combined[part] = combine([value[part] for value in values])
    return combined


def _combiner(name: str, policy: Policy | None) -> Combine:
    """Without a policy the copies must be equal, which is checked as they are read."""

    def combine(copies: list[Tensor]) -> Tensor:
        if policy == "average":
            return Reduced(copies, len(copies))
        if policy == "first":
            return copies[0]
        return Same(copies, f"The replicas of {name} differ. {_CHOOSE}")

    return combine


def _by_rank(parameter: Parameter, state: str, combine: Combine) -> list[Value]:
    """One value for each rank, from its copies on all pipeline stages."""
    stages = parameter.states[state].by_stage
    return [_combined(same_rank, combine) for same_rank in zip(*stages)]


def _kept_apart(parameter: Parameter, combine: Combine) -> Parameter:
    """With each rank's copy as a shard of its own, which a writer gives back to that rank."""
    values: dict[str, Value] = {}
    placement = parameter.placement
    for state in parameter.states:
        tensors = [value[WHOLE] for value in _by_rank(parameter, state, combine)]
        shapes = tuple(tensor.shape for tensor in tensors)
        placement = Opaque(shapes, "its replicas differ", replicas=True)
        values[state] = dict(zip(placement.parts, tensors))
    return replace(parameter.with_values(values), placement=placement, by_dp_rank=False)


def _made_one(parameter: Parameter, combine: Combine) -> Parameter:
    """With a single value for each state. Addends are added up."""
    values = {}
    for state in parameter.states:
        by_rank = _by_rank(parameter, state, combine)
        if is_summed(parameter, state):
            values[state] = _combined(by_rank, Reduced)
        else:
            values[state] = _combined(by_rank, combine)
    return replace(parameter.with_values(values), by_dp_rank=False)


def _has_replicas(parameter: Parameter) -> bool:
    return any(len(list(replicas)) > 1 for replicas in parameter.states.values())


def _resolved(name: str, parameter: Parameter, policy: Policy | None, apart: bool) -> Parameter:
    combine = _combiner(name, policy)
    if apart:
        result = _kept_apart(parameter, combine)
        is_computed = policy == "average"
    else:
        result = _made_one(parameter, combine)
        is_computed = policy == "average" or is_summed(parameter)
    if is_computed and MASTER in parameter.states and _has_replicas(parameter):
        # A mean or a sum of rounded weights is not the rounded mean or sum of their masters.
        return result.derived(WEIGHT, MASTER, parameter.dtype())
    return result


def _stays_apart(parameter: Parameter, policy: Policy | None) -> bool:
    """For a parameter whose ranks the target keeps. A policy is for copies, and leaves addends as they are."""
    if len(parameter.states[WEIGHT].on_first_stage) <= 1:
        return False
    return policy is None or is_summed(parameter)


def _notes_without_policy(drifts: list[Drift], on_kept_ranks: set[str], averaged: set[str]) -> list[Note]:
    """Says what becomes of each drift, and refuses those that need the user's choice."""
    settled = [drifted for drifted in drifts if drifted.name in averaged]
    unsettled = [drifted for drifted in drifts if drifted.name not in averaged]
    refused = []
    for drifted in unsettled:
        if drifted.between == Between.STAGES or drifted.name not in on_kept_ranks:
            refused.append(drifted)
    if refused:
        raise CheckpointError(f"{Drifts(refused).summary} {_CHOOSE}")
    notes = []
    if unsettled:
        notes.append(Note.of("replicas-kept-apart", drifts=Drifts(unsettled)))
    if settled:
        notes.append(Note.of("replicas-averaged-by-patterns", drifts=Drifts(settled)))
    return notes


def _notes_with_policy(checkpoint: Checkpoint, drifts: list[Drift], policy: Policy) -> list[Note]:
    """Says what becomes of the drifts, and refuses a mean that cannot be taken."""
    if not drifts:
        return []
    if policy == "first":
        return [Note.of("replicas-first-taken", drifts=Drifts(drifts))]
    packed = [drifted.name for drifted in drifts if checkpoint.parameters[drifted.name].packed]
    if packed:
        raise CheckpointError(
            f"The bytes of {some(packed)} are not numbers, and have no mean. Choose --replicas first."
        )
    return [Note.of("replicas-averaged", drifts=Drifts(drifts))]


def resolve(
    checkpoint: Checkpoint, policy: Policy | None, keep_ranks: Collection[str], keep_dp_ranks: bool = False
) -> Checkpoint:
    """Gives each state of each parameter one value. Refuses replicas that differ, unless `policy` chooses.

    The tensors in `keep_ranks` go to as many TP ranks as they came from, so their replicas need not agree.
    With `keep_dp_ranks` the same holds for their replicas on stage 3's DP ranks.
    """
    on_kept_ranks = set()
    averaged = set()  # because the checkpoint itself asks for it
    for name, parameter in checkpoint.parameters.items():
        if name in keep_ranks and (keep_dp_ranks or not parameter.by_dp_rank):
            on_kept_ranks.add(name)
        elif parameter.averaged and policy is None:
            averaged.add(name)

    drifts = sampled_drifts(checkpoint)
    if policy is None:
        notes = _notes_without_policy(drifts, on_kept_ranks, averaged)
    else:
        notes = _notes_with_policy(checkpoint, drifts, policy)

    parameters = {}
    for name, parameter in checkpoint.parameters.items():
        apart = name in on_kept_ranks and _stays_apart(parameter, policy)
        if apart and parameter.by_dp_rank:
            parameters[name] = parameter
        elif name in averaged:
            parameters[name] = _resolved(name, parameter, "average", apart)
        else:
            parameters[name] = _resolved(name, parameter, policy, apart)
    return replace(checkpoint, parameters=parameters).noting(*notes)


def divide_sums(checkpoint: Checkpoint, tp: int) -> Checkpoint:
    """Gives each of `tp` ranks its share of the tensors that they add up. Replicas must have been resolved."""
    parameters = dict(checkpoint.parameters)
    for name, parameter in checkpoint.parameters.items():
        if is_summed(parameter) and tp > 1:
            total = parameter.value(parameter.best)[WHOLE]
            share = {WHOLE: Reduced([total], tp)}
            divided = parameter.with_values({parameter.best: share})
            parameters[name] = divided.derived(WEIGHT, parameter.best, parameter.dtype())
    return replace(checkpoint, parameters=parameters)
