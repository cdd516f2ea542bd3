"""Lists the tensors that this rank holds, under the names that they have in the whole model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from megatron_ext.core.parameter import Kind
from megatron_ext.formats.deepspeed.experts import Experts, is_expert
from megatron_ext.live import masters
from megatron_ext.live.local_tensor import LocalTensor


class RankTensors(NamedTuple):
    """This rank's part of the model. Experts are numbered across the EP ranks."""

    tensors: dict[str, LocalTensor]
    aliases: dict[str, str]  # a further name of a tensor -> its first name


class _StateDictEntry(NamedTuple):
    name: str
    tensor: Any
    untrained_kind: Kind  # what it is unless the optimizer has it


class _InWholeModel(NamedTuple):
    name: str
    on_first_dp_rank: bool


def of_engine(engine: Any) -> RankTensors:
    """This rank's tensors, in the order of its state_dict."""
    if hasattr(engine.optimizer, "_wait_for_offload_copies"):
        engine.optimizer._wait_for_offload_copies()
    trained_by_id = {id(local.tensor): local for local in masters.trained_tensors(engine)}
    entries = list(_state_dict_entries(engine.module))
    local_experts = Experts(entry.name for entry in entries)

    listed = RankTensors({}, {})
    first_name_by_id: dict[int, str] = {}
    for entry in entries:
        name, on_first_dp_rank = _in_whole_model(engine, entry.name, local_experts)
        first_name = first_name_by_id.setdefault(id(entry.tensor), name)
        if first_name != name:
            listed.aliases[name] = first_name
            continue
        local = trained_by_id.get(id(entry.tensor))
        if local is None:
            local = LocalTensor(entry.tensor, entry.untrained_kind)
        local.on_first_dp_rank = on_first_dp_rank
        if local.master_buffer:
            local.master_buffer.names.append(name)
        listed.tensors[name] = local
    return listed


def _state_dict_entries(module: Any) -> Iterator[_StateDictEntry]:
    """The entries of the state_dict in its order, without the hooks that calling it would run."""
    for path, child in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, parameter in child._parameters.items():
            if parameter is not None:
                yield _StateDictEntry(prefix + name, parameter, Kind.FROZEN)
        for name, buffer in child._buffers.items():
            if buffer is not None and name not in child._non_persistent_buffers_set:
                yield _StateDictEntry(prefix + name, buffer, Kind.BUFFER)


def _in_whole_model(engine: Any, name: str, local_experts: Experts) -> _InWholeModel:
    """Each rank numbers its experts from 0, and they have data-parallel ranks of their own."""
    from deepspeed.utils import groups

    if not is_expert(name):
        dp_group = getattr(engine, "seq_data_parallel_group", engine.data_parallel_group)
        return _InWholeModel(name, dist.get_rank(dp_group) == 0)

    layer_prefix = name[: name.index("experts.deepspeed_experts.")]
    moe_path = layer_prefix.rstrip(".").rpartition(".")[0]
    group_name = engine.module.get_submodule(moe_path).expert_group_name
    ep = groups._get_expert_parallel_world_size(group_name)
    all_experts = Experts(())
    all_experts.counts = {layer_prefix: local_experts.counts[layer_prefix] * ep}
    overall_name = all_experts.overall(name, ep, groups._get_expert_parallel_rank(group_name))
    return _InWholeModel(overall_name, groups._get_expert_data_parallel_rank(group_name) == 0)
