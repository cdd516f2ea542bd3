"""Checks the optimizer settings that the user gives with --group-settings."""

from __future__ import annotations

import difflib
import math
from typing import Any

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.optimizer import Settings

_NOT_NEGATIVE = ("lr", "initial_lr", "max_lr", "min_lr", "eps", "weight_decay", "lr_mult", "wd_mult", "lr_decay")
_FRACTIONS = ("momentum", "dampening", "alpha", "rho")
_SWITCHES = ("bias_correction", "amsgrad", "maximize", "capturable", "differentiable", "decoupled_weight_decay")
_OPTIONAL_SWITCHES = ("foreach", "fused", "nesterov", "centered", "grad_averaging", "moe")
_OTHERS = ("betas", "step", "name", "max_grad_norm", "max_coeff", "min_coeff", "initial_accumulator_value")
_KNOWN = (*_NOT_NEGATIVE, *_FRACTIONS, *_SWITCHES, *_OPTIONAL_SWITCHES, *_OTHERS)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < math.inf


def _expected(key: str, value: Any, saved: Any) -> str | None:
    """What the value should have been, or None if it is fine."""
    if key == "betas":
        count = len(saved) if isinstance(saved, (list, tuple)) else 2
        fits = isinstance(value, (list, tuple)) and len(value) == count and all(_is_number(v) and v < 1 for v in value)
        return None if fits else f"a list of {count} numbers from 0 to below 1"
    if key in _FRACTIONS:
        return None if _is_number(value) and value <= 1 else "a number from 0 to 1"
    if key == "step":
        return None if type(value) is int and value >= 0 else "a whole number of 0 or more"
    if key in _SWITCHES or key in _OPTIONAL_SWITCHES or isinstance(saved, bool):
        return None if isinstance(value, bool) or (value is None and key in _OPTIONAL_SWITCHES) else "true or false"
    if key != "name" and (key in _KNOWN or _is_number(saved)):
        return None if _is_number(value) else "a number of 0 or more"
    return None


def merged(saved: Settings | None, given: Settings, index: int) -> Settings:
    """A group's saved settings with the user's on top. Refuses what the optimizer could not run with."""
    where = f"Group {index} of --group-settings"
    if not isinstance(given, dict):
        raise CheckpointError(f'{where} is {given!r}. Give a dictionary, such as {{"lr": 1e-4}}.')
    settings = dict(saved or {})
    known = list(dict.fromkeys([*_KNOWN, *map(str, settings)]))
    for key, value in given.items():
        if key == "params":  # as in an optimizer's own state_dict
            continue
        if key not in known:
            nearest = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean '{nearest[0]}'?" if nearest else "Set it in the job, after the load."
            raise CheckpointError(f"{where} has '{key}', which neither this save nor a known optimizer has. {hint}")
        if expected := _expected(key, value, settings.get(key)):
            raise CheckpointError(f"{where} gives {key} as {value!r}. It must be {expected}.")
        settings[key] = value
    if "lr" not in settings:
        raise CheckpointError(f"{where} has no lr, and the save has none either. The job takes it from here: add it.")
    return settings
