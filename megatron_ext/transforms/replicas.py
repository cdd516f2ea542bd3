"""Makes one value of the copies that TP ranks and pipeline stages keep of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Box
from megatron_ext.core.parameter import MASTER, WEIGHT, Parameter
from megatron_ext.core.placement import WHOLE, Opaque, Replicated
from megatron_ext.core.tensors import Reduced, Same, Tensor, Value
from megatron_ext.engine import measure
from megatron_ext.engine.reader import Reader

Policy = Literal["average", "first"]
_SAMPLE = 1 << 19  # elements at each end that planning compares; the rest is compared as it is copied
_CHOOSE = "Choose --replicas average or --replicas first."


@dataclass(frozen=True)
class Drift:
    name: str
    largest: dict[str, float]  # by state
    across_stages: bool
    across_dp_ranks: bool = False

    def __str__(self) -> str:
        state = max(self.largest, key=lambda state: (state == MASTER, state == WEIGHT, self.largest[state]))
        between = "pipeline stages" if self.across_stages else "DP ranks" if self.across_dp_ranks else "TP ranks"
        return f"{self.name} ({state} differs by up to {self.largest[state]:.3g} between {between})"


def _is_summed(parameter: Parameter, state: str = MASTER) -> bool:
    """The addends of a sum all get its gradient, so their moments are ordinary replicas."""
    return isinstance(parameter.placement, Replicated) and parameter.placement.summed and state in (MASTER, WEIGHT)


def drift(name: str, parameter: Parameter, reader: Reader, whole: bool = False) -> Drift | None:
    largest: dict[str, float] = {}
    across = False
    for state, replicas in parameter.states.items():
        stages = replicas.by_stage
        sets = [] if _is_summed(parameter, state) else [(False, stage) for stage in stages]
        for between_stages, values in [*sets, *((True, list(same_rank)) for same_rank in zip(*stages))]:
            for part, tensor in values[0].items() if len(values) > 1 else ():
                tensors = [value[part] for value in values]
                if whole:
                    gap = measure.gap(tensors, measure.windows(Box.whole(tensor.shape)), reader)
                else:
                    gap = measure.sampled_gap(tensors, _SAMPLE, reader)
                if gap.count:
                    largest[state], across = max(largest.get(state, 0), gap.largest), across or between_stages
    return Drift(name, largest, across, parameter.by_dp_rank) if largest else None


def drifts(checkpoint: Checkpoint) -> list[Drift]:
    found: list[Drift] = []
    with Reader(8 * measure.WINDOW) as reader:
        for name, parameter in checkpoint.parameters.items():
            reader.spans.drain()
            if drifted := drift(name, parameter, reader):
                if not found:
                    reader.check_touched()  # damage is the better explanation, if there is any
                found.append(drifted)
    return found


def summary(found: Sequence[Drift]) -> str:
    worst = sorted(found, key=lambda d: -d.largest.get(MASTER, d.largest.get(WEIGHT, 0)))
    return f"Replicas differ in {len(found)} tensor{'s' * (len(found) > 1)}: {some(worst, 3)}."


def _combined(values: Sequence[Value], combine: Callable[[list[Tensor]], Tensor]) -> Value:
    return values[0] if len(values) == 1 else {part: combine([v[part] for v in values]) for part in values[0]}


def _resolved(name: str, parameter: Parameter, policy: Policy | None, apart: bool) -> Parameter:
    def agree(copies: list[Tensor]) -> Tensor:
        if policy == "average":
            return Reduced(copies, len(copies))
        return copies[0] if policy == "first" else Same(copies, f"The replicas of {name} differ. {_CHOOSE}")

    values: dict[str, Value] = {}
    placement = parameter.placement
    for state, replicas in parameter.states.items():
        stages = replicas.by_stage
        by_rank = [_combined(same_rank, agree) for same_rank in zip(*stages)]
        if apart:
            placement = Opaque(tuple(value[WHOLE].shape for value in by_rank), "its replicas differ", replicas=True)
            values[state] = {part: value[WHOLE] for part, value in zip(placement.parts, by_rank)}
        else:
            values[state] = _combined(by_rank, Reduced if _is_summed(parameter, state) else agree)
    result = replace(parameter.with_values(values), placement=placement, by_dp_rank=False)
    several = any(len(list(replicas)) > 1 for replicas in parameter.states.values())
    if several and MASTER in values and (policy == "average" or (_is_summed(parameter) and not apart)):
        return result.derived(WEIGHT, MASTER, parameter.dtype())
    return result


def resolve(
    checkpoint: Checkpoint, policy: Policy | None, keep_ranks: Collection[str], keep_dp_ranks: bool = False
) -> Checkpoint:
    """The tensors in keep_ranks go to as many TP ranks as they came from, so their replicas need not agree.

    With `keep_dp_ranks` the same holds for their replicas on stage 3's DP ranks.
    """
    keep_ranks = {
        name for name, p in checkpoint.parameters.items() if name in keep_ranks and (keep_dp_ranks or not p.by_dp_rank)
    }
    found = {drifted.name: drifted for drifted in drifts(checkpoint)}
    averaged = {n for n, p in checkpoint.parameters.items() if p.averaged and n not in keep_ranks and policy is None}
    asked = [d for d in found.values() if d.name in averaged]
    open_ = [d for d in found.values() if policy is None and d.name not in averaged]
    if refused := [d for d in open_ if d.across_stages or d.name not in keep_ranks]:
        raise CheckpointError(f"{summary(refused)} {_CHOOSE}")
    if policy == "average" and (packed := [name for name in found if checkpoint.parameters[name].packed]):
        raise CheckpointError(
            f"The bytes of {some(packed)} are not numbers, and have no mean. Choose --replicas first."
        )
    parameters = {}
    for name, parameter in checkpoint.parameters.items():
        per_rank = name in keep_ranks and len(parameter.states[WEIGHT].on_first_stage) > 1
        apart = per_rank and (policy is None or _is_summed(parameter))
        if apart and parameter.by_dp_rank:
            parameters[name] = parameter
        else:
            parameters[name] = _resolved(name, parameter, "average" if name in averaged else policy, apart)
    notes = [f"{summary(open_)} Each rank keeps its own; --replicas would make them agree."] if open_ else []
    notes += [f"{summary(asked)} They are averaged, as the checkpoint's own patterns ask."] if asked else []
    if policy and found:
        notes.append(f"{summary(list(found.values()))} Taking {'their mean' if policy == 'average' else 'the first'}.")
    return replace(checkpoint, parameters=parameters).noting(*notes)


def divide_sums(checkpoint: Checkpoint, tp: int) -> Checkpoint:
    """Gives each of tp ranks its share of the tensors that they add up."""
    parameters = dict(checkpoint.parameters)
    for name, parameter in parameters.items():
        if _is_summed(parameter) and tp > 1:
            share = {WHOLE: Reduced([parameter.value(parameter.best)[WHOLE]], tp)}
            parameters[name] = parameter.with_values({parameter.best: share}).derived(
                WEIGHT, parameter.best, parameter.dtype()
            )
    return replace(checkpoint, parameters=parameters)
