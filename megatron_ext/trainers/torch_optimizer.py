"""An optimizer's state in the words of torch.optim, which is how it passes from one format to another."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from megatron_ext.core.checkpoint import Checkpoint, NativeT
from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss
from megatron_ext.core.optimizer import Settings
from megatron_ext.core.parameter import MASTER, Kind, Parameter, Scalar
from megatron_ext.core.tensors import Zeros
from megatron_ext.core.views import View
from megatron_ext.transforms import optimizer_state

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
# A loaded group takes the place of the job's, and DCP's loader stops unless the save has every key of the job's.
# AdamW sets the last to True whatever it loads.
_ADAM_DEFAULTS = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": False,
}
_MEGATRON_KEYS = (
    *("wd_mult", "lr_mult", "max_lr", "min_lr"),
    *("is_expert_parallel", "is_decoupled_lr", "is_dsa_indexer", "default_config"),
)
# One trainer's Adam has these and another's has not, so a converted save has more of them than its source.
OPTIONAL_SETTINGS = (*_ADAM_DEFAULTS, "bias_correction", "initial_lr", "step", *_MEGATRON_KEYS)


def is_adam(settings: Settings) -> bool:
    """Whether a group is Adam's or AdamW's. Lamb has its keys too, and max_coeff besides."""
    return {"betas", "eps", "weight_decay"} <= settings.keys() and "max_coeff" not in settings


def for_torch(settings: Settings) -> Settings:
    """A group's settings with every key that torch's own optimizer has."""
    if not is_adam(settings):
        return settings
    missing = {key: value for key, value in _ADAM_DEFAULTS.items() if key not in settings}
    return {**settings, "betas": tuple(settings["betas"]), **missing}


def saved_scalar(scalar: Scalar) -> Any:
    """A scalar as it is pickled. A tensor is a new one each time: optimizers add to their step in place."""
    if scalar.dtype is None:
        return scalar.value
    return View.holding(np.full(scalar.shape, scalar.value, scalar.dtype))


def saved_settings(settings: Settings | None) -> Settings:
    """A group's settings as they are pickled."""
    saved = dict(settings or {})
    for key, value in saved.items():
        if isinstance(value, Scalar):
            saved[key] = saved_scalar(value)
    return saved


def step_counts(checkpoint: Checkpoint) -> dict[str, int]:
    """How many updates each parameter has had, for those that have a count of their own."""
    counts = {}
    for name, parameter in checkpoint.parameters.items():
        count = parameter.scalars.get("step")
        if count and isinstance(count.value, (int, float)) and np.isfinite(count.value):
            counts[name] = int(count.value)
    return counts


def with_count(parameter: Parameter, count: int) -> Parameter:
    """With a step count as torch keeps it."""
    return replace(parameter, scalars={**parameter.scalars, "step": Scalar(float(count), FLOAT32)})


def _initial_moments(settings: Settings) -> tuple[str, ...] | None:
    """The states that a group's optimizer starts at zero. None if we do not know what it starts with."""
    if "nesterov" in settings and not settings.get("momentum"):  # plain SGD has none
        return ()
    is_plain_adam = is_adam(settings) and ("amsgrad" in settings or "foreach" not in settings)
    if not is_plain_adam:  # torch's NAdam and Adamax have Adam's settings, but for amsgrad
        return None
    return (*ADAM_MOMENTS, "max_exp_avg_sq") if settings.get("amsgrad") else ADAM_MOMENTS


def with_state_for_all(checkpoint: Checkpoint[NativeT]) -> Checkpoint[NativeT]:
    """With the initial state for trained parameters that have had no update. FSDP's loader wants one for each."""
    parameters = dict(checkpoint.parameters)
    for name, settings in checkpoint.settings_by_name().items():
        parameter = parameters[name]
        if parameter.kind != Kind.TRAINABLE or parameter.moments:
            continue
        moments = _initial_moments(settings or {})
        if moments is None and not checkpoint.losses:  # an optimizer whose state stays behind is named as a loss
            raise CheckpointError(
                f"The optimizer has no state for {name} yet, and FSDP's loader wants one. It is known only how Adam's "
                "begins. Convert a save from after its first update, or use '--to torch'."
            )
        if moments:
            zeros = {part: Zeros(shape, parameter.dtype(MASTER)) for part, shape in parameter.placement.parts.items()}
            parameters[name] = with_count(parameter.with_values(dict.fromkeys(moments, zeros)), 0)
    return replace(checkpoint, parameters=parameters)


def left_behind(checkpoint: Checkpoint[NativeT], loss: Loss) -> Checkpoint[NativeT]:
    """Without the optimizer, whose state the target has no place for."""
    checkpoint = optimizer_state.without_moments(checkpoint)
    parameters = {name: replace(parameter, scalars={}) for name, parameter in checkpoint.parameters.items()}
    return replace(checkpoint, parameters=parameters, optimizer=None, groups=[]).losing(loss)
