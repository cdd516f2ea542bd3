"""Checks the optimizer settings that the user gives with --group-settings."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.optimizer import Settings

# The settings of the optimizers that we know, by what they take.
_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "eps", "weight_decay", "lr_mult", "wd_mult", "lr_decay")
_BOUNDS = ("max_grad_norm", "max_coeff", "min_coeff", "initial_accumulator_value")
_FRACTIONS = ("momentum", "dampening", "alpha", "rho")
_SWITCHES = ("bias_correction", "amsgrad", "maximize", "capturable", "differentiable", "decoupled_weight_decay")
_OPTIONAL_SWITCHES = ("foreach", "fused", "nesterov", "centered", "grad_averaging", "moe")
_KNOWN = (*_RATES, *_BOUNDS, *_FRACTIONS, *_SWITCHES, *_OPTIONAL_SWITCHES, "betas", "step", "name")


class _Requirement(NamedTuple):
    """What a setting's value must be."""

    description: str
    is_met_by: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    """Whether it is a finite number of 0 or more."""
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < math.inf


_NUMBER = _Requirement("a number of 0 or more", _is_number)
_FRACTION = _Requirement("a number from 0 to 1", lambda value: _is_number(value) and value <= 1)
_COUNT = _Requirement("a whole number of 0 or more", lambda value: type(value) is int and value >= 0)
_SWITCH = _Requirement("true or false", lambda value: isinstance(value, bool))
_OPTIONAL_SWITCH = _Requirement("true or false", lambda value: value is None or isinstance(value, bool))


def _betas(saved_betas: Any) -> _Requirement:
    """As many as were saved, or else Adam's two."""
    count = len(saved_betas) if isinstance(saved_betas, (list, tuple)) else 2

    def is_met_by(value: Any) -> bool:
        if not isinstance(value, (list, tuple)) or len(value) != count:
            return False
        return all(_is_number(beta) and beta < 1 for beta in value)

    return _Requirement(f"a list of {count} numbers from 0 to below 1", is_met_by)


def _requirement(key: str, saved_value: Any) -> _Requirement | None:
    """For a setting that we do not know, the saved value tells what it takes. None if anything will do."""
    if key == "betas":
        return _betas(saved_value)
    if key == "step":
        return _COUNT
    if key in _FRACTIONS:
        return _FRACTION
    if key in _OPTIONAL_SWITCHES:
        return _OPTIONAL_SWITCH
    if key in _SWITCHES or isinstance(saved_value, bool):
        return _SWITCH
    if key == "name":
        return None
    if key in _RATES or key in _BOUNDS or _is_number(saved_value):
        return _NUMBER
    return None


def _advice_on_unknown(key: str, known_keys: list[str]) -> str:
    nearest = difflib.get_close_matches(str(key), known_keys, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return "Set it in the job, after the load."


def merged(saved: Settings | None, given: Settings, index: int) -> Settings:
    """A group's saved settings with the user's on top. Refuses what the optimizer could not run with."""
    where = f"Group {index} of --group-settings"
    if not isinstance(given, dict):
        raise CheckpointError(f'{where} is {given!r}. Give a dictionary, such as {{"lr": 1e-4}}.')

    settings = dict(saved or {})
    known_keys = [*_KNOWN, *map(str, settings)]
    for key, value in given.items():
        if key == "params":  # as in an optimizer's own state_dict
            continue
        if key not in known_keys:
            advice = _advice_on_unknown(key, known_keys)
            raise CheckpointError(f"{where} has '{key}', which neither this save nor a known optimizer has. {advice}")
        requirement = _requirement(key, settings.get(key))
        if requirement and not requirement.is_met_by(value):
            raise CheckpointError(f"{where} gives {key} as {value!r}. It must be {requirement.description}.")
        settings[key] = value

    if "lr" not in settings:
        raise CheckpointError(f"{where} has no lr, and the save has none either. The job takes it from here: add it.")
    return settings


def check_count(checkpoint: Checkpoint, given: Sequence[Settings]) -> None:
    """Refuses settings for another number of groups than the optimizer has."""
    if any(len(groups) != len(given) for groups in checkpoint.groups):
        raise CheckpointError(
            f"--group-settings has {len(given)} groups, and the optimizer {len(checkpoint.groups[0])}."
        )


def with_given(checkpoint: Checkpoint, given: Sequence[Settings] | None) -> Checkpoint:
    """With the user's settings on top of each group's."""
    if given is None or not checkpoint.optimizer:
        return checkpoint
    check_count(checkpoint, given)
    groups = []
    for index, group in enumerate(checkpoint.groups[0]):
        groups.append(replace(group, settings=merged(group.settings, given[index], index)))
    return replace(checkpoint, groups=[groups])
