"""The optimizer without its tensors: the groups, the step and the loss scale."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.notes import distinct
from megatron_ext.core.optimizer import Group, LossScale, Settings
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.views import View
from megatron_ext.engine import piecewise
from megatron_ext.formats.megatron_core import keys
from megatron_ext.formats.megatron_core.layout import Args, Sharding
from megatron_ext.trainers.megatron import core_names, run
from megatron_ext.trainers.wrappers import run_files

_OF_EXPERTS = "is_expert_parallel"
_NOT_SETTINGS = ("params", "step", _OF_EXPERTS)


class Grouping(NamedTuple):
    """Megatron saves no group's members, so they follow from its rules."""

    groups: list[Group]
    unsure: list[str]  # the parameters that more than one group fits, or none


def _number(value: Any) -> Any:
    view = as_view(value)
    return piecewise.read_checked(view).item() if view else value


def saved_groups(optimizers: Sequence[Mapping[str, Any]]) -> list[Settings]:
    """Those of all stages, and of the experts' optimizer too."""
    return [group for each in optimizers for group in (each.get("optimizer") or {}).get("param_groups", ())]


def step_counts(optimizers: Sequence[Mapping[str, Any]]) -> list[int]:
    """Each of the counts that are saved, once. Transformer Engine's Adam keeps it in a group, and torch's apart."""
    counts = [group.get("step") for group in saved_groups(optimizers)]
    counts += [(each.get("optimizer") or {}).get("state", {}).get("common_step") for each in optimizers]
    return sorted({int(_number(count)) for count in counts if count is not None})


def _settings(group: Settings) -> Settings:
    return {key: _number(value) for key, value in group.items() if key not in _NOT_SETTINGS}


def grouping(optimizers: Sequence[Mapping[str, Any]], trained: Mapping[str, Parameter], args: Args) -> Grouping:
    """With one group for the dense parameters and the experts that have the same settings."""
    saved = distinct((bool(group.get(_OF_EXPERTS)), _settings(group)) for group in saved_groups(optimizers))
    all_settings = distinct(settings for _, settings in saved)
    has_expert_groups = any(of_experts for of_experts, _ in saved)

    @cache
    def fitting(is_expert: bool, is_decayed: bool, is_vocabulary: bool) -> list[int]:
        numbers = []
        for of_experts, settings in saved:
            has_own_rate = bool(args.get("decoupled_lr")) and settings.get("max_lr") == args["decoupled_lr"]
            wants_own_rate = bool(args.get("decoupled_lr")) and is_vocabulary
            if (of_experts, bool(settings.get("wd_mult", 1)), has_own_rate) == (is_expert, is_decayed, wants_own_rate):
                numbers.append(all_settings.index(settings))
        return numbers

    members: list[list[str]] = [[] for _ in all_settings]
    unsure = []
    for name, parameter in trained.items():
        is_qk_norm = ".self_attention." in name and "_layernorm." in name
        is_decayed = run.is_decayed(parameter) or (is_qk_norm and bool(args.get("apply_wd_to_qk_layernorm")))
        is_expert = has_expert_groups and keys.is_expert(name)
        numbers = fitting(is_expert, is_decayed, is_vocabulary=name in (core_names.EMBEDDING, core_names.HEAD))
        if len(numbers) != 1:
            unsure.append(name)
        members[numbers[0] if numbers else 0].append(name)
    return Grouping([Group(settings, tuple(names)) for settings, names in zip(all_settings, members)], unsure)


def loss_scale(optimizers: Sequence[Mapping[str, Any]], args: Args) -> LossScale | None:
    """That of an fp16 run."""
    if args.get("loss_scale"):
        return LossScale(args["loss_scale"], dynamic=False)
    scaler = next((each["grad_scaler"] for each in optimizers if each.get("grad_scaler")), None)
    if scaler is None:
        return None
    history = {
        "cur_iter": scaler["growth_tracker"],
        "last_overflow_iter": -1,
        "cur_hysteresis": scaler["hysteresis_tracker"],
        "scale_window": int(args.get("loss_scale_window") or 1000),  # its flag takes a float
    }
    return LossScale(_number(scaler["scale"]), dynamic=True, history=history)


def _scaler_state(scale: LossScale) -> dict[str, Any]:
    return {
        "scale": View.holding(np.array([scale.value], FLOAT32)),
        "growth_tracker": run_files.scaler_state(scale)["_growth_tracker"],
        "hysteresis_tracker": scale.history.get("cur_hysteresis", 2),
    }


def common_entry(checkpoint: Checkpoint, step: int, has_expert_optimizer: bool) -> dict[Any, Any]:
    """The common state's 'optimizer'. A job picks its groups by their values, so each optimizer gets them all."""
    assert checkpoint.optimizer
    scale = checkpoint.optimizer.loss_scale

    def one(of_experts: bool) -> dict[str, Any]:
        groups = [{**(group.settings or {}), _OF_EXPERTS: of_experts, "step": step} for group in checkpoint.groups[0]]
        entry: dict[str, Any] = {
            "optimizer": {"param_groups": groups},
            "param_state_sharding_type": Sharding.FULL.value,
        }
        if scale:
            entry["grad_scaler"] = _scaler_state(scale)
        return entry

    return {0: one(False), 1: one(True)} if has_expert_optimizer else one(False)
