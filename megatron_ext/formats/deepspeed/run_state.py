"""The keys of a model file: the engine's by release, and the client's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from megatron_ext.containers.records import Record
from megatron_ext.containers.torch_objects import SET
from megatron_ext.formats.deepspeed.release import Release, Version

UNIVERSAL_INFO = "universal_checkpoint_info"
DIMENSIONS = "checkpoint_parallel_dimensions"
VALIDATION_LOGITS = "checkpoint_validation_logits"  # GPT-NeoX checks its first forward pass against them
EXCLUDED_FROZEN = "megatron_ext_excluded_frozen"  # ours: the frozen weights that were left out, as a list of names
_EVER: Version = (99,)

# key: (first release with it, first without it), in the order in which the engine writes them
ENGINE_KEYS: dict[str, tuple[Version, Version]] = {
    "module": ((0,), _EVER),
    "buffer_names": ((0, 4, 2), _EVER),
    "optimizer": ((0,), _EVER),
    "param_shapes": ((0, 6, 0), _EVER),
    "frozen_param_shapes": ((0, 9, 1), _EVER),
    "shared_params": ((0, 9, 2), _EVER),
    "frozen_param_fragments": ((0, 9, 1), _EVER),
    "lr_scheduler": ((0,), _EVER),
    "data_sampler": ((0, 8, 0), _EVER),
    "random_ltd": ((0, 8, 0), _EVER),
    "csr_tensor_module_names": ((0,), (0, 5, 5)),
    "sparse_tensor_module_names": ((0, 5, 5), (0, 20, 0)),
    "skipped_steps": ((0,), _EVER),
    "global_steps": ((0,), _EVER),
    "global_samples": ((0,), _EVER),
    "dp_world_size": ((0,), _EVER),
    "mp_world_size": ((0,), _EVER),
    DIMENSIONS: ((0, 19, 5), _EVER),
    "ds_config": ((0, 4, 0), _EVER),
    "ds_version": ((0, 4, 0), _EVER),
}
# Writers make these anew from the tensors.
LAYOUT_KEYS = (
    "module",
    "optimizer",
    "param_shapes",
    "frozen_param_shapes",
    "shared_params",
    "frozen_param_fragments",
)


def without_layout(state: dict[str, Any]) -> dict[str, Any]:
    """The keys stay, to keep their order."""
    return {key: None if key in LAYOUT_KEYS else value for key, value in state.items() if key != EXCLUDED_FROZEN}


def for_release(state: dict[str, Any], target: Release) -> dict[str, Any]:
    """With the engine keys that `target` writes. Progress through a data schedule is kept in any case."""
    sparse = state.get("sparse_tensor_module_names", state.get("csr_tensor_module_names", Record(SET, ([],))))
    given = {**state, "sparse_tensor_module_names": sparse, "ds_version": target.text}
    engine = {
        key: given.get(key)
        for key, (first, gone) in ENGINE_KEYS.items()
        if first <= target.version < gone or (key in ("data_sampler", "random_ltd") and state.get(key))
    }
    if engine["global_samples"] is None:
        del engine["global_samples"]  # the loader then works it out
    return engine | {key: value for key, value in state.items() if key not in ENGINE_KEYS}


def args_of(state: dict[str, Any]) -> dict[str, Any]:
    """Megatron saves a Namespace and GPT-NeoX a dict."""
    args = state.get("args")
    values = args.state if isinstance(args, Record) else args
    return {key: value for key, value in values.items() if isinstance(key, str)} if isinstance(values, dict) else {}


def with_args(state: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """With `values` in place of its args, if it has any."""
    if not args_of(state):
        return state
    return {
        **state,
        "args": replace(state["args"], state=values) if isinstance(state["args"], Record) else values,
    }


def config_of(state: dict[str, Any]) -> dict[str, Any]:
    """The DeepSpeed config. The engine saves only its path if it was given one; Megatron keeps a copy."""
    args = args_of(state)
    found = (state.get("ds_config"), args.get("deepspeed_configuration"), args.get("deepspeed_config_dict"))
    return next((config for config in found if isinstance(config, dict) and config), {})


def section(config: dict[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key)
    return value if isinstance(value, dict) else {}


def step_of(state: dict[str, Any]) -> int | None:
    return next((state[key] for key in ("iteration", "global_steps") if type(state.get(key)) is int), None)
