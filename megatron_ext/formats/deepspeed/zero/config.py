"""The ZeRO settings that change how a save is laid out.

They come from the DeepSpeed config in the model file. Some saves hold only the config's path, or nothing: then they are
worked out from the optimizer's buffers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed import release
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.run_state import section
from megatron_ext.formats.deepspeed.zero.order import unshuffled

# Every key of zero_optimization up to the current release, less the prefix stage3_ that some of them may have.
# We know what each does to a save, mostly nothing.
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

FIRST_ROUND_ROBIN = (0, 4, 0)  # from here on stages 1 and 2 always shuffle a group
OPTIONAL_ROUND_ROBIN = (0, 4, 4)  # and from here on only with round_robin_gradients
_DEFAULT_SUB_GROUP_SIZE = 10**9
_LARGEST_SUB_GROUP_SIZE = 1e30  # JSON can hold infinity, which is no int
_POSSIBLE_STAGES = {Form.ZERO: (1, 2), Form.BF16: (0, 1), None: (0, 1, 2)}  # None: no optimizer was saved


class BufferOrder(NamedTuple):
    """The names in a flat buffer, and the number of ranks that it is cut over."""

    names: Sequence[str]
    piece_count: int


def zero_section(ranks: Ranks) -> dict[str, Any]:
    """The config's zero_optimization. Empty if it was not saved."""
    return section(ranks.config, "zero_optimization")


def is_offloaded(ranks: Ranks) -> bool:
    """Whether the config has the optimizer on the CPU."""
    zero = zero_section(ranks)
    return section(zero, "offload_optimizer").get("device") == "cpu" or zero.get("cpu_offload") is True


def unknown_settings(ranks: Ranks) -> list[Loss]:
    """A loss if the run switched on a ZeRO setting that we do not know.

    A fork or a later release may lay its save out in another way, as ZenFlow does, under a key of its own.
    """
    if not ranks.release.since(release.STRICT_ZERO_KEYS):  # an unknown key then did nothing
        return []
    switched_on = [str(key) for key, value in zero_section(ranks).items() if value not in (None, False)]
    unknown = [key for key in switched_on if key.removeprefix("stage3_") not in KNOWN_KEYS]
    if not unknown:
        return []
    return [Loss(LossName.UNKNOWN_LAYOUT, Note.of("unknown-zero-settings", keys=unknown))]


def stage(ranks: Ranks, form: Form | None, recorded: int | None) -> int | None:
    """The ZeRO stage of a save, if anything tells it. `form` and `recorded` are what its optimizer says.

    Up to 0.6.7 stage 1 is recorded as 2, and BF16_Optimizer records none.
    """
    if ranks.stage3 or form == Form.ZERO3:
        return 3
    if recorded is not None and (recorded < 2 or ranks.release.since(release.STAGE_AS_ENUM)):
        return recorded
    for stated in (zero_section(ranks).get("stage"), ranks.args.get("zero_stage")):
        if type(stated) is int and stated in _POSSIBLE_STAGES.get(form, ()):
            return stated

    if form is None:
        return None
    if form == Form.ZERO:
        is_pipeline = not ranks.has_module  # a pipeline's weights are in layer files
        return 1 if is_pipeline else 2  # it cannot run in stage 2. Otherwise the two save the same
    # BF16_Optimizer served stage 0 at first, and later stage 1.
    return 1 if ranks.release.since(release.BF16_AT_STAGE_1) else 0


def round_robin(ranks: Ranks, buffers: Sequence[BufferOrder], position: Mapping[str, int]) -> bool:
    """Whether the buffers are shuffled. `position` has each name's place in the model."""
    is_optional = ranks.release.since(OPTIONAL_ROUND_ROBIN)
    if is_optional and ranks.config:
        return zero_section(ranks).get("round_robin_gradients") is True
    if all(_in_model_order(buffer.names, position) for buffer in buffers):
        return False
    if ranks.release.since(FIRST_ROUND_ROBIN) and not is_optional:
        return True
    return all(_in_model_order(unshuffled(buffer.names, buffer.piece_count), position) for buffer in buffers)


def _in_model_order(names: Sequence[str], position: Mapping[str, int]) -> bool:
    return list(names) == sorted(names, key=lambda name: position.get(name, -1))


def sub_group_size(ranks: Ranks, closed: Sequence[int]) -> int:
    """The elements on each rank at which stage 3 closes a sub-group.

    `closed` has the per-rank sizes of the sub-groups that are not the last of their group. Without a config, the
    smallest of them stands in for the setting: each had reached it.
    """
    stated = zero_section(ranks).get("sub_group_size")
    if isinstance(stated, (int, float)) and 1 <= stated < _LARGEST_SUB_GROUP_SIZE:
        return int(stated)
    if ranks.config:
        return _DEFAULT_SUB_GROUP_SIZE
    return min([_DEFAULT_SUB_GROUP_SIZE, *closed])
