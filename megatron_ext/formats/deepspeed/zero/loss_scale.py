"""The loss scale, which ZeRO saves as an object and stage 0 as loose keys."""

from __future__ import annotations

from typing import Any

from megatron_ext.containers.records import Global, Record, instance
from megatron_ext.core.optimizer import LossScale, Settings
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.run_state import section

_MODULE = "deepspeed.runtime.fp16.loss_scaler"
_DYNAMIC_ATTRIBUTES = ("last_overflow_iter", "scale_factor", "scale_window", "cur_hysteresis")
_LOOSE_ATTRIBUTES = ("cur_scale", "cur_iter", *_DYNAMIC_ATTRIBUTES)
KEYS = ("loss_scaler", "dynamic_loss_scale", *_LOOSE_ATTRIBUTES)  # all that an optimizer's state may have for it

# The first release whose scaler has each attribute.
_HAS_RAISE_ERROR_AT_MIN_SCALE = (0, 6, 5)
_HAS_DYNAMIC = (0, 8, 2)
_HAS_DTYPE = (0, 8, 3)


def read(state: dict[str, Any]) -> LossScale | None:
    """The loss scale in an optimizer's saved state, if it has one."""
    scaler = state.get("loss_scaler")
    if isinstance(scaler, Record) and isinstance(scaler.state, dict):
        return _from_attributes(scaler.state, dynamic=scaler.maker == Global(_MODULE, "DynamicLossScaler"))
    if "cur_scale" in state:
        attributes = {key: state[key] for key in _LOOSE_ATTRIBUTES if key in state}
        return _from_attributes(attributes, dynamic=bool(state.get("dynamic_loss_scale")))
    return None


def from_config(config: dict[str, Any]) -> LossScale:
    """The loss scale that a new fp16 run starts with."""
    attributes = _initial_attributes(config)
    return _from_attributes(attributes, dynamic=attributes["dynamic"])


def _from_attributes(attributes: Settings, dynamic: bool) -> LossScale:
    history = {key: value for key, value in attributes.items() if key not in ("cur_scale", "dynamic")}
    return LossScale(attributes["cur_scale"], dynamic, history)


def _initial_attributes(config: dict[str, Any]) -> Settings:
    """What DeepSpeed gives a new scaler."""
    fp16 = {key: value for key, value in section(config, "fp16").items() if isinstance(value, (int, float))}
    scale = fp16.get("loss_scale")
    is_dynamic = not scale
    if is_dynamic:
        scale = 2 ** min(fp16.get("initial_scale_power", 16), 64)
    return {
        "cur_scale": scale,
        "dynamic": is_dynamic,
        "cur_iter": 0,
        "last_overflow_iter": -1,
        "scale_factor": 2.0,
        "scale_window": fp16.get("loss_scale_window", 1000),
        "min_scale": fp16.get("min_loss_scale", 1),
        "delayed_shift": fp16.get("hysteresis", 2),
        "cur_hysteresis": fp16.get("hysteresis", 2),
        "consecutive_hysteresis": bool(fp16.get("consecutive_hysteresis", False)),
    }


def as_object(scale: LossScale | None, config: dict[str, Any], target: Release) -> dict[str, Any]:
    """The keys under which ZeRO saves a loss scale. Without one it is fixed at 1.

    Unpickling skips __init__, so the object must bring every attribute that the release will use.
    """
    if scale is None:
        scale = LossScale(1.0, dynamic=False)
    attributes: Settings = {}
    if scale.dynamic:
        attributes = _initial_attributes(config) | scale.history
    attributes["cur_scale"] = scale.value
    attributes["dynamic"] = scale.dynamic
    if scale.dynamic and target.since(_HAS_RAISE_ERROR_AT_MIN_SCALE):
        attributes.setdefault("raise_error_at_min_scale", True)
    if scale.dynamic and target.since(_HAS_DTYPE):
        attributes.setdefault("dtype", Global("torch", "float16"))
    if not target.since(_HAS_DYNAMIC):
        del attributes["dynamic"]
    class_name = "DynamicLossScaler" if scale.dynamic else "LossScaler"
    return {"loss_scaler": instance(_MODULE, class_name, attributes), "dynamic_loss_scale": scale.dynamic}


def as_keys(scale: LossScale | None) -> dict[str, Any]:
    """The keys under which stage 0 saves a loss scale."""
    if scale is None:
        return {}
    keys = {
        "dynamic_loss_scale": scale.dynamic,
        "cur_scale": scale.value,
        "cur_iter": scale.history.get("cur_iter", 0),
    }
    if scale.dynamic:
        for key in _DYNAMIC_ATTRIBUTES:
            if key in scale.history:
                keys[key] = scale.history[key]
    return keys
