"""Finds each trained parameter's master in DeepSpeed's optimizer wrappers, each of which has a layout of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.parameter import WEIGHT, Kind
from megatron_ext.live.engine import base_optimizer, is_stage3_optimizer
from megatron_ext.live.local_tensor import ElementRange, LocalTensor, MasterBuffer


class _FlatGroups(NamedTuple):
    """The buffers of a wrapper that flattens each optimizer group. Every field has an item for each group."""

    parameters: Sequence[Sequence[torch.Tensor]]
    weights: Sequence[torch.Tensor]  # the 16-bit buffer, of which the parameters are views
    masters: Sequence[torch.Tensor]  # this rank's partition
    process_groups: Sequence[Any]  # the ranks that share the masters out. None if each has all


def trained_tensors(engine: Any) -> Iterator[LocalTensor]:
    """Every parameter that this rank's optimizer trains, with the place of its master."""
    wrapper = engine.optimizer
    base = base_optimizer(engine)
    if getattr(wrapper, "swap_optimizer", False) or getattr(wrapper, "params_in_nvme_and_cpu", False):
        raise CheckpointError("NVMe offload is not supported here. Offload to the CPU instead.")
    if is_stage3_optimizer(wrapper):
        return _in_sub_groups(wrapper, base)
    if flat_groups := _flat_groups(wrapper):
        return _in_flat_groups(flat_groups, base)
    return _with_separate_masters(wrapper, base)


def _in_sub_groups(wrapper: Any, base: Any) -> Iterator[LocalTensor]:
    """At stage 3, a sub-group's buffer has this rank's partition of each of its parameters, one after another."""
    for sub_group, (parameters, masters) in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat)):
        optimizer_state = base.state
        # With partial offload, a second optimizer has the sub-groups that stay on the device.
        if hasattr(wrapper, "backup_optimizer") and wrapper.subgroup_to_device[sub_group] != "cpu":
            optimizer_state = getattr(wrapper.backup_optimizer, "state", {})
        group = base.param_groups[wrapper.sub_group_to_group_id[sub_group]]
        buffer = MasterBuffer(masters, group, optimizer_state, partitioned=True)
        offset = 0
        for parameter in parameters:
            local = LocalTensor(parameter, Kind.TRAINABLE, buffer, offset_in_buffer=offset)
            local.master_range = local.range_of(WEIGHT)
            yield local
            offset += parameter.ds_tensor.ds_numel


def _flat_groups(wrapper: Any) -> _FlatGroups | None:
    if hasattr(wrapper, "single_partition_of_fp32_groups"):  # ZeRO stages 1 and 2
        return _FlatGroups(
            wrapper.bit16_groups,
            wrapper.bit16_groups_flat,
            wrapper.single_partition_of_fp32_groups,
            wrapper.real_dp_process_group,
        )
    if hasattr(wrapper, "fp32_groups_flat_partition"):  # BF16_Optimizer
        return _FlatGroups(
            wrapper.bf16_groups,
            wrapper.bf16_groups_flat,
            wrapper.fp32_groups_flat_partition,
            wrapper.real_dp_process_group,
        )
    if hasattr(wrapper, "fp32_groups_flat"):  # FP16_Optimizer
        return _FlatGroups(
            wrapper.fp16_groups,
            wrapper.fp16_groups_flat,
            wrapper.fp32_groups_flat,
            [None] * len(wrapper.fp16_groups),
        )
    return None


def _in_flat_groups(flat_groups: _FlatGroups, base: Any) -> Iterator[LocalTensor]:
    for group, parameters, weights, masters, process_group in zip(base.param_groups, *flat_groups):
        buffer = MasterBuffer(masters, group, base.state, partitioned=process_group is not None)
        partition_start = 0
        if buffer.partitioned:
            partition_start = dist.get_rank(process_group) * masters.numel()
        partition_stop = partition_start + masters.numel()
        for parameter in parameters:
            position = _position_in(weights, parameter)
            start = _clamped(partition_start - position, parameter.numel())
            stop = _clamped(partition_stop - position, parameter.numel())
            offset_in_buffer = max(0, position + start - partition_start)
            yield LocalTensor(parameter, Kind.TRAINABLE, buffer, ElementRange(start, stop), offset_in_buffer)


def _position_in(weights: torch.Tensor, parameter: torch.Tensor) -> int:
    """In elements. A parameter's address tells its place, however the buffer is ordered or aligned."""
    if parameter.numel() == 0:
        return 0
    position = (parameter.data_ptr() - weights.data_ptr()) // weights.element_size()
    if not 0 <= position <= weights.numel() - parameter.numel():
        raise CheckpointError("A parameter's .data was replaced, so DeepSpeed no longer trains it. Use copy_.")
    return position


def _clamped(index: int, numel: int) -> int:
    return min(numel, max(0, index))


def _with_separate_masters(wrapper: Any, base: Any) -> Iterator[LocalTensor]:
    """FP16_UnfusedOptimizer has a master for each parameter. Without a wrapper, a parameter is its own master."""
    for index, group in enumerate(getattr(base, "param_groups", ())):
        parameters = group["params"]
        if hasattr(wrapper, "fp32_groups"):
            parameters = wrapper.fp16_groups[index]
        for parameter, master in zip(parameters, group["params"]):
            if parameter.requires_grad or master is not parameter:
                buffer = MasterBuffer(master, group, base.state, partitioned=False)
                yield LocalTensor(parameter, Kind.TRAINABLE, buffer, ElementRange(0, parameter.numel()))
