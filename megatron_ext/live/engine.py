"""Finds a job's DeepSpeed engine, and answers questions about it that DeepSpeed has no one call for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from megatron_ext.core.errors import CheckpointError

# The attributes that lead to the engine from Lightning Fabric's module, a Lightning trainer or module, an Accelerator
# and a transformers Trainer.
_WRAPPER_ATTRIBUTES = (
    "_forward_module",
    "deepspeed_engine",
    "strategy",
    "deepspeed_engine_wrapped",
    "engine",
    "model_wrapped",
    "_trainer",
)
_SEARCH_DEPTH = 4


def find_engine(holder: Any) -> Any:
    """The DeepSpeed engine: `holder` itself, the only item of a list, or what a wrapper library has inside."""
    from deepspeed import DeepSpeedEngine

    candidates = [holder]
    if isinstance(holder, (list, tuple)) and len(holder) == 1:
        candidates = list(holder)
    for _ in range(_SEARCH_DEPTH):
        for candidate in candidates:
            if isinstance(candidate, DeepSpeedEngine):
                return candidate
        candidates = _wrapped_by(candidates)
    raise CheckpointError(
        f"There is no DeepSpeed engine in this {type(holder).__name__}. Pass what deepspeed.initialize, "
        "fabric.setup or accelerator.prepare returned."
    )


def _wrapped_by(wrappers: list[Any]) -> list[Any]:
    wrapped = []
    for wrapper in wrappers:
        for attribute in _WRAPPER_ATTRIBUTES:
            inner = getattr(wrapper, attribute, None)
            if inner is not None:
                wrapped.append(inner)
    return wrapped


def base_optimizer(engine: Any) -> Any:
    """The optimizer that makes the updates, such as Adam, from inside DeepSpeed's ZeRO or mixed-precision wrapper."""
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def is_stage3_optimizer(wrapper: Any) -> bool:
    """Whether `engine.optimizer` is ZeRO stage 3's."""
    return hasattr(wrapper, "fp32_partitioned_groups_flat")


def tied_layers(engine: Any) -> dict[str, str]:
    """The names of a pipeline's tied weights, by their names in the files of the layers that share them."""
    tied_names = {}
    for index, spec in enumerate(getattr(engine.module, "_layer_specs", ())):
        attributes = getattr(spec, "tied_weight_attr", None)
        if not attributes:
            continue
        if isinstance(attributes, str):
            attributes = [attributes]
        for attribute in attributes:
            tied_names[f"{index}.{attribute}"] = f"tied_modules.{spec.key}.{attribute}"
    return tied_names


def pipeline_degree(engine: Any) -> int:
    """The number of pipeline stages."""
    if engine.pipeline_parallelism:
        return int(engine.num_stages)
    return 1


class TensorParallelPlace(NamedTuple):
    """Where this rank stands among its TP ranks."""

    rank: int
    degree: int


def tensor_parallel_place(engine: Any) -> TensorParallelPlace:
    """This rank's TP rank and the degree, under whichever name the job's `mpu` has for them."""
    mpu = engine.mpu
    if mpu is None or hasattr(mpu, "initialize_sequence_parallel"):
        return TensorParallelPlace(0, 1)
    terms = ["tensor_model", "model"]
    if hasattr(mpu, "get_pipe_parallel_rank"):  # a pipeline's grid
        terms.insert(0, "slice")
    for term in terms:
        if hasattr(mpu, f"get_{term}_parallel_world_size"):
            rank = getattr(mpu, f"get_{term}_parallel_rank")()
            degree = getattr(mpu, f"get_{term}_parallel_world_size")()
            return TensorParallelPlace(rank, degree)
    return TensorParallelPlace(0, 1)


@contextmanager
def partitions_only(engine: Any) -> Iterator[None]:
    """Lets a block change stage 3's partitions.

    Stage 3 keeps gathered copies of some parameters. They are released first, and made anew from the partitions.
    """
    if not engine.zero_optimization_partition_weights():
        yield
        return
    getattr(engine.optimizer, "parameter_offload", engine.optimizer).partition_all_parameters()
    yield
    for parameter in engine.module.parameters():
        if getattr(parameter, "ds_secondary_tensor", None) is not None:
            parameter.ds_secondary_tensor = None
    if hasattr(engine.optimizer, "checkpoint_event_epilogue"):
        engine.optimizer.checkpoint_event_epilogue()
