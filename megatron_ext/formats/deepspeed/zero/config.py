"""The ZeRO settings that change the layout, from the config or, where only its path was saved, from the layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from megatron_ext.core.errors import some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.run_state import section
from megatron_ext.formats.deepspeed.zero.order import unshuffled

# Every key of zero_optimization up to the current release. We know what each does to a save, mostly nothing.
KNOWN_KEYS = frozenset(
    """
    allgather_bucket_size allgather_partitions allgather_size compute_grad_norm contiguous_gradients cpu_offload
    cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks
    gather_16bit_weights_on_model_save grad_hooks ignore_unused_parameters leaf_module legacy_stage1
    load_from_fp32_weights log_trace_cache_warnings max_live_parameters max_reuse_distance memory_efficient_linear
    mics_hierarchical_params_gather mics_shard_size model_persistence_threshold module_granularity_threshold
    offload_optimizer offload_param overlap_comm override_module_apply param_persistence_threshold parameter_alignment
    pipeline_loading_checkpoint prefetch_bucket_size reduce_bucket_size reduce_scatter reflow
    retain_gpu_grad_partition_until_step round_robin_gradients save_muon_momentum_buffer_in_memory stage
    sub_group_size use_all_reduce_for_fetch_params use_multi_rank_bucket_allreduce zenflow zero_hpz_partition_size
    zero_quantized_gradients zero_quantized_nontrainable_weights zero_quantized_weights zeropp_loco_param
    allgather_sequential gather_fp16_weights_on_model_save
    """.split()  # noqa: SIM905
)


def zero_section(ranks: Ranks) -> dict[str, Any]:
    return section(ranks.config, "zero_optimization")


def unknown_settings(ranks: Ranks) -> list[Loss]:
    """A fork or a later release may lay its save out in another way, as ZenFlow does, under a key of its own."""
    if not ranks.release.since(release.GROUP_PADDINGS):  # older releases pass over keys that they do not know
        return []
    switched_on = [str(key) for key, value in zero_section(ranks).items() if value not in (None, False)]
    unknown = [key for key in switched_on if key.removeprefix("stage3_") not in KNOWN_KEYS]
    if not unknown:
        return []
    what = f"The run set {some(unknown)} in zero_optimization. We do not know whether that changes what is saved."
    return [Loss(LossName.UNKNOWN_LAYOUT, what)]


def stage(ranks: Ranks, form: Form | None, recorded: int | None) -> int | None:
    """Up to 0.6.7 stage 1 is recorded as 2, and BF16_Optimizer records none."""
    if ranks.stage3 or form == Form.ZERO3:
        return 3
    if recorded is not None and (recorded < 2 or ranks.release.since(release.GROUP_PADDINGS)):
        return recorded
    allowed = {Form.ZERO: (1, 2), Form.BF16: (0, 1), None: (0, 1, 2)}.get(form, ())
    stated = (zero_section(ranks).get("stage"), ranks.args.get("zero_stage"))
    if found := [value for value in stated if type(value) is int and value in allowed]:
        return found[0]
    if form == Form.ZERO:
        return 2 if isinstance(ranks.first.get("module"), dict) else 1
    return None if form is None else int(ranks.release.since(release.BF16_AT_STAGE_1))


def round_robin(ranks: Ranks, orders: Sequence[tuple[Sequence[str], int]], position: Mapping[str, int]) -> bool:
    """Whether these buffers, each with its number of ranks, are shuffled. 0.4.0 to 0.4.3 always did so."""

    def in_order(names: Sequence[str]) -> bool:
        return list(names) == sorted(names, key=lambda name: position.get(name, -1))

    if ranks.config and ranks.release.since((0, 4, 4)):
        return zero_section(ranks).get("round_robin_gradients") is True
    if all(in_order(names) for names, _ in orders):
        return False
    always = ranks.release.since((0, 4, 0)) and not ranks.release.since((0, 4, 4))
    return always or all(in_order(unshuffled(names, count)) for names, count in orders)


def sub_group_size(ranks: Ranks, closed: Sequence[int]) -> int:
    """`closed` has the per-rank sizes of the sub-groups that are not the last of their group."""
    stated = zero_section(ranks).get("sub_group_size")
    if isinstance(stated, (int, float)) and 1 <= stated < 1e30:
        return int(stated)
    return 10**9 if ranks.config else min([10**9, *closed])
