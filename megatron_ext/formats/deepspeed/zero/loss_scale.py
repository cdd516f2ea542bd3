"""The loss scale, which ZeRO saves as an object and stage 0 as loose keys."""

from __future__ import annotations

from typing import Any

from megatron_ext.containers.records import Global, Record, instance
from megatron_ext.core.optimizer import LossScale, Settings
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.run_state import section

_MODULE = "deepspeed.runtime.fp16.loss_scaler"
_DYNAMIC_KEYS = ("last_overflow_iter", "scale_factor", "scale_window")
KEYS = ("loss_scaler", "dynamic_loss_scale", "cur_scale", "cur_iter", *_DYNAMIC_KEYS, "cur_hysteresis")


def _of(attributes: Settings, dynamic: bool) -> LossScale:
    history = {key: value for key, value in attributes.items() if key not in ("cur_scale", "dynamic")}
    return LossScale(attributes["cur_scale"], dynamic, history)


def read(state: dict[str, Any]) -> LossScale | None:
    """The loss scale in an optimizer's saved state, if it has one."""
    scaler = state.get("loss_scaler")
    if isinstance(scaler, Record) and isinstance(scaler.state, dict):
        return _of(scaler.state, scaler.maker == Global(_MODULE, "DynamicLossScaler"))
    if "cur_scale" in state:
        return _of({key: state[key] for key in KEYS[2:] if key in state}, bool(state.get("dynamic_loss_scale")))
    return None


def _initial_attributes(config: dict[str, Any]) -> Settings:
    fp16 = {key: value for key, value in section(config, "fp16").items() if isinstance(value, (int, float))}
    return {
        "cur_scale": fp16.get("loss_scale") or 2 ** min(fp16.get("initial_scale_power", 16), 64),
        "dynamic": not fp16.get("loss_scale"),
        "cur_iter": 0,
        "last_overflow_iter": -1,
        "scale_factor": 2.0,
        "scale_window": fp16.get("loss_scale_window", 1000),
        "min_scale": fp16.get("min_loss_scale", 1),
        "delayed_shift": fp16.get("hysteresis", 2),
        "cur_hysteresis": fp16.get("hysteresis", 2),
        "consecutive_hysteresis": bool(fp16.get("consecutive_hysteresis", False)),
    }


def from_config(config: dict[str, Any]) -> LossScale:
    """What a new fp16 run starts with."""
    attributes = _initial_attributes(config)
    return _of(attributes, attributes["dynamic"])


def as_object(scale: LossScale | None, config: dict[str, Any], target: Release) -> dict[str, Any]:
    """Unpickling skips __init__, so the object must bring every attribute that the release will use."""
    scale = scale or LossScale(1.0, dynamic=False)
    attributes = _initial_attributes(config) | scale.history if scale.dynamic else {}
    attributes["cur_scale"] = scale.value
    attributes["dynamic"] = scale.dynamic
    if scale.dynamic and target.since((0, 6, 5)):
        attributes.setdefault("raise_error_at_min_scale", True)
    if scale.dynamic and target.since((0, 8, 3)):
        attributes.setdefault("dtype", Global("torch", "float16"))
    if not target.since((0, 8, 2)):
        del attributes["dynamic"]
    name = "DynamicLossScaler" if scale.dynamic else "LossScaler"
    return {"loss_scaler": instance(_MODULE, name, attributes), "dynamic_loss_scale": scale.dynamic}


def as_keys(scale: LossScale | None) -> dict[str, Any]:
    if scale is None:
        return {}
    keys = (*_DYNAMIC_KEYS, "cur_hysteresis") if scale.dynamic else ()
    fixed = {
        "dynamic_loss_scale": scale.dynamic,
        "cur_scale": scale.value,
        "cur_iter": scale.history.get("cur_iter", 0),
    }
    return fixed | {key: scale.history[key] for key in keys if key in scale.history}
