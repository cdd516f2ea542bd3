"""The loss scale, which ZeRO saves as an object and stage 0 as loose keys."""

from __future__ import annotations

from typing import Any

from megatron_ext.containers.records import Global, Record, instance
from megatron_ext.core.optimizer import Settings
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.run_state import section

_MODULE = "deepspeed.runtime.fp16.loss_scaler"
_DYNAMIC_KEYS = ("last_overflow_iter", "scale_factor", "scale_window")
KEYS = ("loss_scaler", "dynamic_loss_scale", "cur_scale", "cur_iter", *_DYNAMIC_KEYS, "cur_hysteresis")


def read(state: dict[str, Any]) -> Settings | None:
    scaler = state.get("loss_scaler")
    if isinstance(scaler, Record) and isinstance(scaler.state, dict):
        return {**scaler.state, "dynamic": scaler.maker == Global(_MODULE, "DynamicLossScaler")}
    if "cur_scale" in state:
        return {key: state[key] for key in KEYS[2:] if key in state} | {"dynamic": bool(state.get(KEYS[1]))}
    return None


def from_config(config: dict[str, Any]) -> Settings:
    """What a new fp16 run starts with."""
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


def as_object(scale: Settings | None, config: dict[str, Any], target: Release) -> dict[str, Any]:
    """Unpickling skips __init__, so the object must bring every attribute that the release will use."""
    scale = scale or {"cur_scale": 1.0, "dynamic": False}
    attributes = {**from_config(config), **scale} if scale["dynamic"] else {"cur_scale": scale["cur_scale"]}
    attributes["dynamic"] = scale["dynamic"]
    if scale["dynamic"] and target.since((0, 6, 5)):
        attributes.setdefault("raise_error_at_min_scale", True)
    if scale["dynamic"] and target.since((0, 8, 3)):
        attributes.setdefault("dtype", Global("torch", "float16"))
    if not target.since((0, 8, 2)):
        del attributes["dynamic"]
    name = "DynamicLossScaler" if scale["dynamic"] else "LossScaler"
    return {"loss_scaler": instance(_MODULE, name, attributes), "dynamic_loss_scale": scale["dynamic"]}


def as_keys(scale: Settings | None) -> dict[str, Any]:
    if scale is None:
        return {}
    keys = (*_DYNAMIC_KEYS, "cur_hysteresis") if scale["dynamic"] else ()
    fixed = {
        "dynamic_loss_scale": scale["dynamic"],
        "cur_scale": scale["cur_scale"],
        "cur_iter": scale.get("cur_iter", 0),
    }
    return fixed | {key: scale[key] for key in keys if key in scale}
