"""Where one rank of a running engine keeps each parameter's master, moments and 16-bit copy.

DeepSpeed's safe_get and safe_set functions do not suffice: they know neither stage 0's masters nor frozen
parameters, they go wrong under round_robin_gradients, and they cannot create the state of a new optimizer.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind
from megatron_ext.formats.deepspeed.experts import Experts, is_expert

# Lightning Fabric's module, a Lightning trainer or module, an Accelerator, a transformers Trainer.
_WRAPPERS = (
    "_forward_module",
    "deepspeed_engine",
    "strategy",
    "deepspeed_engine_wrapped",
    "engine",
    "model_wrapped",
    "_trainer",
)


def find_engine(holder: Any) -> Any:
    from deepspeed import DeepSpeedEngine

    pending = list(holder) if isinstance(holder, (list, tuple)) and len(holder) == 1 else [holder]
    for _ in range(4):
        if engine := next((item for item in pending if isinstance(item, DeepSpeedEngine)), None):
            return engine
        pending = [inner for item in pending for key in _WRAPPERS if (inner := getattr(item, key, None)) is not None]
    raise CheckpointError(
        f"There is no DeepSpeed engine in this {type(holder).__name__}. Pass what deepspeed.initialize, "
        "fabric.setup or accelerator.prepare returned."
    )


@dataclass(eq=False)
class Buffer:
    """A tensor that the base optimizer updates: a flat partition, or one parameter's master."""

    tensor: torch.Tensor
    group: dict[str, Any]
    state: dict[Any, dict[str, Any]]  # the base optimizer's, by tensor
    partitioned: bool
    names: list[str] = field(default_factory=list)

    @property
    def entry(self) -> dict[str, Any]:
        return self.state.get(self.tensor, {})

    @property
    def moments(self) -> list[str]:
        found = self.entry.items()
        return [k for k, v in found if k != "step" and torch.is_tensor(v) and v.shape == self.tensor.shape]


@dataclass(eq=False)
class Local:
    """One parameter or buffer on this rank. Ranges count elements of its flattened TP shard."""

    tensor: Any
    kind: Kind
    buffer: Buffer | None = None
    start: int = 0  # the range that this rank's optimizer holds, and where in the buffer
    stop: int = 0
    offset: int = 0
    leads: bool = True  # the first of the data-parallel ranks that hold it

    @property
    def is_stage3(self) -> bool:
        return hasattr(self.tensor, "ds_tensor")

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.ds_shape if self.is_stage3 else self.tensor.shape)

    def span(self, state: str) -> tuple[int, int]:
        numel = torch.Size(self.shape).numel()
        if state != WEIGHT:
            return self.start, self.stop
        if not self.is_stage3:
            return 0, numel
        width, rank = self.tensor.ds_tensor.ds_numel, dist.get_rank(self.tensor.ds_process_group)
        return min(numel, rank * width), min(numel, (rank + 1) * width)

    def is_partitioned(self, state: str) -> bool:
        return self.is_stage3 if state == WEIGHT or self.buffer is None else self.buffer.partitioned

    def held(self, state: str) -> torch.Tensor | None:
        """This rank's part of a state, to read or to write into. Whole tensors keep their shape."""
        start, stop = self.span(state)
        if state == WEIGHT:
            return self.tensor.ds_tensor.data[: stop - start] if self.is_stage3 else self.tensor.data  # type: ignore[no-any-return]
        if self.buffer is None or (state != MASTER and state not in self.buffer.moments):
            return None
        whole = (self.buffer.tensor if state == MASTER else self.buffer.entry[state]).data
        return whole[self.offset : self.offset + stop - start] if whole.dim() == 1 else whole


def base_optimizer(engine: Any) -> Any:
    optimizer = engine.optimizer
    return getattr(optimizer, "optimizer", optimizer)


def _flat_groups(wrapper: Any) -> tuple[list[Any], list[Any], list[Any], list[Any]] | None:
    """Parameters, 16-bit buffer, master and process group of each group."""
    if hasattr(wrapper, "single_partition_of_fp32_groups"):
        return (
            wrapper.bit16_groups,
            wrapper.bit16_groups_flat,
            wrapper.single_partition_of_fp32_groups,
            wrapper.real_dp_process_group,
        )
    if hasattr(wrapper, "fp32_groups_flat_partition"):
        return (
            wrapper.bf16_groups,
            wrapper.bf16_groups_flat,
            wrapper.fp32_groups_flat_partition,
            wrapper.real_dp_process_group,
        )
    if hasattr(wrapper, "fp32_groups_flat"):
        return (
            wrapper.fp16_groups,
            wrapper.fp16_groups_flat,
            wrapper.fp32_groups_flat,
            [None] * len(wrapper.fp16_groups),
        )
    return None


def _masters(engine: Any) -> Iterator[Local]:
    wrapper, base = engine.optimizer, base_optimizer(engine)
    if getattr(wrapper, "swap_optimizer", False) or getattr(wrapper, "params_in_nvme_and_cpu", False):
        raise CheckpointError("NVMe offload is not supported here. Offload to the CPU instead.")
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        backup = getattr(getattr(wrapper, "backup_optimizer", None), "state", {})  # with partial offload
        for index, (parameters, master) in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat)):
            on_device = hasattr(wrapper, "backup_optimizer") and wrapper.subgroup_to_device[index] != "cpu"
            group = base.param_groups[wrapper.sub_group_to_group_id[index]]
            buffer, offset = Buffer(master, group, backup if on_device else base.state, True), 0
            for parameter in parameters:
                yield Local(parameter, Kind.TRAINABLE, buffer, *Local(parameter, Kind.TRAINABLE).span(WEIGHT), offset)
                offset += parameter.ds_tensor.ds_numel
    elif flat := _flat_groups(wrapper):
        for group, parameters, weights, master, ranks in zip(base.param_groups, *flat):
            buffer = Buffer(master, group, base.state, ranks is not None)
            first = 0 if ranks is None else dist.get_rank(ranks) * master.numel()
            for parameter in parameters:  # its address tells its place, however the buffer is ordered or aligned
                at = (parameter.data_ptr() - weights.data_ptr()) // weights.element_size() if parameter.numel() else 0
                if not 0 <= at <= weights.numel() - parameter.numel():
                    raise CheckpointError(
                        "A parameter's .data was replaced, so DeepSpeed no longer trains it. Use copy_."
                    )
                start, stop = (min(parameter.numel(), max(0, edge - at)) for edge in (first, first + master.numel()))
                yield Local(parameter, Kind.TRAINABLE, buffer, start, stop, max(0, at + start - first))
    else:
        for index, group in enumerate(getattr(base, "param_groups", ())):
            parameters = wrapper.fp16_groups[index] if hasattr(wrapper, "fp32_groups") else group["params"]
            for parameter, master in zip(parameters, group["params"]):
                if parameter.requires_grad or master is not parameter:
                    yield Local(
                        parameter, Kind.TRAINABLE, Buffer(master, group, base.state, False), 0, parameter.numel()
                    )


def _named(module: Any) -> Iterator[tuple[str, Any, Kind]]:
    """The entries of the state_dict in its order, without the hooks that calling it would run."""
    for path, child in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, parameter in child._parameters.items():
            if parameter is not None:
                yield prefix + name, parameter, Kind.FROZEN
        for name, buffer in child._buffers.items():
            if buffer is not None and name not in child._non_persistent_buffers_set:
                yield prefix + name, buffer, Kind.BUFFER


def local_tensors(engine: Any) -> tuple[dict[str, Local], dict[str, str]]:
    """By name, with experts numbered across EP ranks, and the aliases among the names."""
    from deepspeed.utils import groups

    getattr(engine.optimizer, "_wait_for_offload_copies", lambda: None)()
    trained = {id(local.tensor): local for local in _masters(engine)}
    named = list(_named(engine.module))
    counts = Experts(name for name, _, _ in named).counts
    found: dict[str, Local] = {}
    first_names: dict[int, str] = {}
    aliases = {}
    for name, tensor, kind in named:
        leads = dist.get_rank(getattr(engine, "seq_data_parallel_group", engine.data_parallel_group)) == 0
        if is_expert(name):
            path = name[: name.index("experts.deepspeed_experts.")]
            group = engine.module.get_submodule(path.rstrip(".").rpartition(".")[0]).expert_group_name
            ep, experts = groups._get_expert_parallel_world_size(group), Experts(())
            experts.counts = {path: counts[path] * ep}
            name = experts.overall(name, ep, groups._get_expert_parallel_rank(group))
            leads = groups._get_expert_data_parallel_rank(group) == 0
        if first_names.setdefault(id(tensor), name) != name:
            aliases[name] = first_names[id(tensor)]
            continue
        found[name] = local = trained.get(id(tensor)) or Local(tensor, kind)
        local.leads = leads
        if local.buffer:
            local.buffer.names.append(name)
    return found, aliases


def tied_layers(engine: Any) -> dict[str, str]:
    """A pipeline's tied weights, by the names that they have in the files of the layers that share them."""
    return {
        f"{index}.{attribute}": f"tied_modules.{spec.key}.{attribute}"
        for index, spec in enumerate(getattr(engine.module, "_layer_specs", ()))
        if (tied := getattr(spec, "tied_weight_attr", None))
        for attribute in ([tied] if isinstance(tied, str) else tied)
    }


def tensor_parallel(engine: Any) -> tuple[int, int]:
    """This rank's TP rank, and the degree."""
    mpu = engine.mpu
    if mpu is None or hasattr(mpu, "initialize_sequence_parallel"):
        return 0, 1
    for kind in ("slice", "tensor_model", "model"):  # a pipeline's grid calls it slice
        if hasattr(mpu, f"get_{kind}_parallel_world_size") and (
            kind != "slice" or hasattr(mpu, "get_pipe_parallel_rank")
        ):
            return getattr(mpu, f"get_{kind}_parallel_rank")(), getattr(mpu, f"get_{kind}_parallel_world_size")()
    return 0, 1


@contextmanager
def partitions_only(engine: Any) -> Iterator[None]:
    """Stage 3 keeps gathered copies of some parameters. They are released, and made anew from the partitions."""
    stage3 = engine.zero_optimization_partition_weights()
    if stage3:
        getattr(engine.optimizer, "parameter_offload", engine.optimizer).partition_all_parameters()
    yield
    if stage3:
        for parameter in engine.module.parameters():
            if getattr(parameter, "ds_secondary_tensor", None) is not None:
                parameter.ds_secondary_tensor = None
        getattr(engine.optimizer, "checkpoint_event_epilogue", lambda: None)()
