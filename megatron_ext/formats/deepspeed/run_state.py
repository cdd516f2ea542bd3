"""The keys of a model file: the engine's by release, and the client's. `state` is such a file, unpickled."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from megatron_ext.containers.records import Record
from megatron_ext.containers.torch_objects import SET
from megatron_ext.formats.deepspeed.release import Release, Version

UNIVERSAL_INFO = "universal_checkpoint_info"
DIMENSIONS = "checkpoint_parallel_dimensions"
VALIDATION_LOGITS = "checkpoint_validation_logits"  # GPT-NeoX checks its first forward pass against them
EXCLUDED_FROZEN = "megatron_ext_excluded_frozen"  # ours: the frozen weights that were left out, as a list of names
NO_STEPS = {"skipped_steps": 0, "global_steps": 0}  # for a file of weights alone: the loader needs these counts


class Written(NamedTuple):
    """The releases that write a key. By default, all."""

    since: Version = (0,)
    until: Version = (99,)  # the first without it


# In the order in which the engine writes them.
ENGINE_KEYS = {
    "module": Written(),
    "buffer_names": Written(since=(0, 4, 2)),
    "optimizer": Written(),
    "param_shapes": Written(since=(0, 6, 0)),
    "frozen_param_shapes": Written(since=(0, 9, 1)),
    "shared_params": Written(since=(0, 9, 2)),
    "frozen_param_fragments": Written(since=(0, 9, 1)),
    "lr_scheduler": Written(),
    "data_sampler": Written(since=(0, 8, 0)),
    "random_ltd": Written(since=(0, 8, 0)),
    "csr_tensor_module_names": Written(until=(0, 5, 5)),
    "sparse_tensor_module_names": Written(since=(0, 5, 5), until=(0, 20, 0)),
    "skipped_steps": Written(),
    "global_steps": Written(),
    "global_samples": Written(),
    "dp_world_size": Written(),
    "mp_world_size": Written(),
    DIMENSIONS: Written(since=(0, 19, 5)),
    "ds_config": Written(since=(0, 4, 0)),
    "ds_version": Written(since=(0, 4, 0)),
}
# Writers make these anew from the tensors.
_LAYOUT_KEYS = (
    "module",
    "optimizer",
    "param_shapes",
    "frozen_param_shapes",
    "shared_params",
    "frozen_param_fragments",
)
DATA_SCHEDULE_KEYS = ("data_sampler", "random_ltd")


def without_layout(state: dict[str, Any]) -> dict[str, Any]:
    """The state without what describes its tensors. Those keys stay, with None, to keep their order."""
    stripped = dict(state)
    stripped.pop(EXCLUDED_FROZEN, None)
    for key in _LAYOUT_KEYS:
        if key in stripped:
            stripped[key] = None
    return stripped


def for_release(state: dict[str, Any], target: Release) -> dict[str, Any]:
    """The state with the engine keys that `target` writes. Progress through a data schedule is kept in any case."""
    values = {**NO_STEPS, **state, "sparse_tensor_module_names": _sparse_modules(state), "ds_version": target.text}
    engine_state = {}
    for key, written in ENGINE_KEYS.items():
        is_schedule_in_use = key in DATA_SCHEDULE_KEYS and bool(state.get(key))
        if written.since <= target.version < written.until or is_schedule_in_use:
            engine_state[key] = values.get(key)
    if engine_state["global_samples"] is None:
        del engine_state["global_samples"]  # the loader then works it out
    client_state = {key: value for key, value in state.items() if key not in ENGINE_KEYS}
    return engine_state | client_state


def _sparse_modules(state: dict[str, Any]) -> Any:
    """The set of modules with sparse gradients, under its newer or its older key. Empty if neither was saved."""
    for key in ("sparse_tensor_module_names", "csr_tensor_module_names"):
        if key in state:
            return state[key]
    return Record(SET, ([],))


def args_of(state: dict[str, Any]) -> dict[str, Any]:
    """The trainer's arguments, or nothing. Megatron saves a Namespace and GPT-NeoX a dict."""
    args = state.get("args")
    if isinstance(args, Record):
        args = args.state
    if not isinstance(args, dict):
        return {}
    return {key: value for key, value in args.items() if isinstance(key, str)}


def with_args(state: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The state with `values` in place of the trainer's arguments, if it has any."""
    if not args_of(state):
        return state
    if isinstance(state["args"], Record):
        return {**state, "args": replace(state["args"], state=values)}
    return {**state, "args": values}


def config_of(state: dict[str, Any]) -> dict[str, Any]:
    """The DeepSpeed config, or nothing. The engine saves only its path if it was given one; Megatron keeps a copy."""
    args = args_of(state)
    for config in (state.get("ds_config"), args.get("deepspeed_configuration"), args.get("deepspeed_config_dict")):
        if isinstance(config, dict) and config:
            return config
    return {}


def section(config: dict[str, Any], key: str) -> dict[str, Any]:
    """The dict under a key. Empty if there is none, or something else."""
    value = config.get(key)
    return value if isinstance(value, dict) else {}


def step_of(state: dict[str, Any]) -> int | None:
    """The step at which it was saved: by the trainer's count if there is one, and else by the engine's."""
    for key in ("iteration", "global_steps"):
        step = state.get(key)
        if type(step) is int:
            return step
    return None
