"""The state of torch's learning rate schedulers, which has lists with an item for each of the optimizer's groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron_ext.containers.records import Global, Record
from megatron_ext.core.checkpoint import Checkpoint, NativeT, Wrapper
from megatron_ext.core.optimizer import Group

_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs")
# All that a LambdaLR saves besides its functions. Every other scheduler has some setting of its own.
_OF_ANY_SCHEDULER = {
    *("base_lrs", "last_epoch", "verbose"),
    *("_last_lr", "_step_count", "_is_initial", "_get_lr_called_within_step"),
}


def file_name(wrapper: Wrapper | None) -> str:
    """The file in which a wrapper keeps the scheduler."""
    return "scheduler.bin" if wrapper == Wrapper.ACCELERATE else "scheduler.pt"


def has_other_rates(scheduler: Any, groups: Sequence[Group]) -> bool:
    """Whether a scheduler last set other rates than the groups have."""
    scheduled_rates = scheduler.get("_last_lr") if isinstance(scheduler, dict) else None
    if not isinstance(scheduled_rates, list):
        return False
    rates = [(group.settings or {}).get("lr") for group in groups]
    if not all(isinstance(rate, float) for rate in scheduled_rates + rates):
        return False
    return not set(rates).issubset(scheduled_rates)


def at_step(step: int, groups: Sequence[Group]) -> dict[str, Any]:
    """A state that moves a job's own scheduler on to this step, and leaves its settings as they are."""
    rates = [(group.settings or {}).get("lr") for group in groups]
    return {"last_epoch": step, "_step_count": step + 1, "_last_lr": rates, "lr_lambdas": [None] * len(groups)}


def as_before_dcp(value: Any) -> Any:
    """With each scheduler in it as it was saved. DCP makes text of a dict's keys, and leaves empty dicts out."""
    if type(value) is list:
        return [as_before_dcp(item) for item in value]
    if type(value) is not dict:
        return value
    state = {key: as_before_dcp(item) for key, item in value.items()}
    if "last_epoch" not in state or not isinstance(state.get("base_lrs"), list):
        return state

    milestones = state.get("milestones")
    if isinstance(milestones, dict) and all(str(step).isdecimal() for step in milestones):
        counts = {int(step): count for step, count in milestones.items()}
        state["milestones"] = Record(Global("collections", "Counter"), (counts,))
    if state.keys() <= _OF_ANY_SCHEDULER:
        state["lr_lambdas"] = [{} for _ in state["base_lrs"]]
    return state


def _for_groups(scheduler: Any, origins: Sequence[int], old_count: int) -> Any:
    if not isinstance(scheduler, dict):
        return scheduler
    changed = dict(scheduler)
    for key in _BY_GROUP:
        if isinstance(changed.get(key), list) and len(changed[key]) == old_count:
            changed[key] = [changed[key][origin] for origin in origins]
    if isinstance(changed.get("_schedulers"), list):  # it is a chain or a sequence of others
        changed["_schedulers"] = [_for_groups(inner, origins, old_count) for inner in changed["_schedulers"]]
    return changed


def regrouped(checkpoint: Checkpoint[NativeT], groups: list[Group], origins: Sequence[int]) -> Checkpoint[NativeT]:
    """With other groups. Each follows the schedule of the old one whose number `origins` has for it."""
    old_count = len(checkpoint.groups[0])
    client_state = dict(checkpoint.client_state)
    if isinstance(client_state.get("lr_schedulers"), list):  # Lightning's
        client_state["lr_schedulers"] = [_for_groups(one, origins, old_count) for one in client_state["lr_schedulers"]]
    progress = replace(checkpoint.progress, scheduler=_for_groups(checkpoint.progress.scheduler, origins, old_count))
    return replace(checkpoint, groups=[groups], progress=progress, client_state=client_state)
