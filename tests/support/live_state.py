"""Each parameter's master and moments, read from the memory of a running engine in any ZeRO stage."""

import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

BLOCK = 256


def per_element(master, entry):
    """The master and its moments, flat. Those of an 8-bit optimizer are decoded by bitsandbytes itself."""
    states = {key: value for key, value in entry.items() if torch.is_tensor(value) and value.shape == master.shape}
    states.pop("step", None)
    for number in "12":
        if f"absmax{number}" in entry:
            codes, scales, book = (entry[f"{key}{number}"] for key in ("state", "absmax", "qmap"))
            states[f"state{number}"] = torch.ops.bitsandbytes.dequantize_blockwise(
                codes, scales, book, BLOCK, torch.float32
            )
    return {key: value.detach().float().flatten() for key, value in {"fp32": master, **states}.items()}


def pieces_of(parameter, entry, states, first, within):
    """(parameter, state, its first element here, values) for a range of each flat state."""
    if "step" in entry:
        yield parameter, "step", 0, torch.tensor([float(entry["step"])])
    for key, values in states.items():
        yield parameter, key, first, values[within].clone()


def end_to_end(parameters, master, entry, partition_start):
    states, start = per_element(master, entry), -partition_start
    for parameter in parameters:
        stop = start + parameter.numel()
        if stop > 0 and start < master.numel():
            yield from pieces_of(parameter, entry, states, max(0, -start), slice(max(0, start), stop))
        start = stop


def stage_0(wrapper):
    if hasattr(wrapper, "fp32_groups_flat"):
        for parameters, master in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat):
            yield from end_to_end(parameters, master, wrapper.optimizer.state.get(master, {}), 0)
    elif hasattr(wrapper, "fp32_groups"):
        for parameters, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups):
            for parameter, master in zip(parameters, masters):
                yield from end_to_end([parameter], master, wrapper.optimizer.state.get(master, {}), 0)
    else:
        for parameter in (p for group in wrapper.param_groups for p in group["params"] if p.requires_grad):
            yield from end_to_end([parameter], parameter, wrapper.state.get(parameter, {}), 0)


def bf16_optimizer(wrapper):
    for parameters, master in zip(wrapper.bf16_groups, wrapper.fp32_groups_flat_partition):
        entry = wrapper.optimizer.state.get(master, {})
        yield from end_to_end(parameters, master, entry, dist.get_rank() * master.numel())


def stages_1_and_2(zero):
    """Finds each parameter in the flat buffer by its address."""
    for group, master in enumerate(zero.single_partition_of_fp32_groups):
        entry = dict(zero.optimizer.state.get(master, {}))
        has_whole_matrices = zero.optimizer.param_groups[group].get("use_muon") and not zero.cpu_offload
        momentum = entry.pop("momentum_buffer", None) if has_whole_matrices else None
        states, offset = per_element(master, entry), 0
        own = zero.parallel_partitioned_bit16_groups[group][dist.get_rank()]
        for parameter in filter(torch.numel, zero.params_in_partition[group]):
            start = (parameter.data_ptr() - own.data_ptr()) // own.element_size()
            within = slice(max(0, start), start + parameter.numel())
            yield from pieces_of(parameter, entry, states, max(0, -start), within)
            if momentum is not None:
                yield parameter, "momentum_buffer", 0, momentum.narrow(0, offset, parameter.numel()).float().clone()
                offset += parameter.numel()


def stage_3(zero):
    for parameters, master in zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat):
        entry = zero.optimizer.state.get(master, {})
        states, offset = per_element(master, entry), 0
        for parameter in parameters:
            width = parameter.partition_numel()
            yield from pieces_of(parameter, entry, states, dist.get_rank() * width, slice(offset, offset + width))
            offset += width


def optimizer_state(engine):
    """By (name, state), flat. Ranks that hold the same elements must agree, and no element may be left out."""
    read = {0: stage_0, 3: stage_3}.get(int(engine.zero_optimization_stage()), stages_1_and_2)
    if isinstance(engine.optimizer, BF16_Optimizer):
        read = bf16_optimizer
    names = {id(parameter): name for name, parameter in engine.module.named_parameters()}
    own = [
        ((names[id(p)], state), 1 if state == "step" else getattr(p, "ds_numel", p.numel()), first, values)
        for p, state, first, values in read(engine.optimizer)
        if getattr(p, "ds_numel", p.numel())
    ]
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    whole = {}
    for key, numel, first, values in (piece for pieces in by_rank for piece in pieces):
        part = whole.setdefault(key, torch.full([numel], torch.nan))[first : first + len(values)]
        values = values[: len(part)]  # less the padding
        assert (part.isnan() | (part == values)).all(), f"the ranks disagree about {key}"
        part.copy_(values)
    assert not [key for key, values in whole.items() if values.isnan().any()]
    return whole
