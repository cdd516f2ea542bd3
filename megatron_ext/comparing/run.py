"""Compares what a run needs besides its tensors: counts, schedules, settings, generators and client state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from megatron_ext.comparing.findings import only_in
from megatron_ext.comparing.names import Pair
from megatron_ext.comparing.tensors import side_by_side
from megatron_ext.containers.compare import differences
from megatron_ext.containers.state_dicts import leaves
from megatron_ext.core.geometry import Box
from megatron_ext.core.optimizer import LossScale
from megatron_ext.core.tensors import Stored
from megatron_ext.core.views import View
from megatron_ext.engine import measure
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed import run_state, steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target.run_state_writer import LAYOUT_ARGS, TRACKER
from megatron_ext.trainers.megatron.model import FPDT

State = dict[str, Any]

_PROGRESS_KEYS = ("lr_scheduler", "data_sampler", "random_ltd", "skipped_steps", "global_steps", "global_samples")
# GPT-NeoX's validation logits follow from the weights, and are one TP rank's slice of the padded vocabulary.
_LAYOUT_KEYS = (*run_state.ENGINE_KEYS, run_state.UNIVERSAL_INFO, "checkpoint_info", "checkpoint_validation_logits")
# What Megatron and GPT-NeoX keep for each rank by itself.
_RANK_KEYS = ("args", "rng_state", "random_rng_state", "np_rng_state", "torch_rng_state", "cuda_rng_state", TRACKER)


def same_checked_views(a: View, b: View) -> bool:
    """Whether two saved tensors are equal. Raises if either is damaged."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    with Reader() as reader:
        gap = measure.gap([Stored(a), Stored(b)], measure.windows(Box.whole(a.shape)), reader)
        reader.check_touched()
    return not gap.count


def _without_layout(state: State) -> State:
    kept = {key: value for key, value in state.items() if key not in _LAYOUT_KEYS}
    kept |= {key: state[key] for key in _PROGRESS_KEYS if state.get(key) is not None}
    if args := run_state.args_of(state):
        kept["args"] = {key: own for key, own in args.items() if key not in LAYOUT_ARGS and not key.startswith(FPDT)}
    return kept


def _rank_differences(a: State, b: State, same_rank: bool) -> Iterator[str]:
    """Generators and arguments are compared only where a rank has the same place on both sides."""
    a, b = _without_layout(a), _without_layout(b)
    if not same_rank:
        for key in _RANK_KEYS:
            a.pop(key, None)
            b.pop(key, None)
    if isinstance(a.get("rng_state"), list) and isinstance(b.get("rng_state"), list):  # by DP rank
        shared = min(len(a["rng_state"]), len(b["rng_state"]))
        a["rng_state"], b["rng_state"] = a["rng_state"][:shared], b["rng_state"][:shared]
    return differences(a, b, same_checked_views)


def _files_of(checkpoint: DeepSpeedCheckpoint, stage: int, tp_rank: int) -> list[State]:
    """By DP rank. The last stage and the last TP rank stand for any that the checkpoint does not have."""
    topology = checkpoint.topology
    return checkpoint.native.ranks[min(stage, topology.pp - 1), min(tp_rank, topology.tp - 1)]


def ranks(a: DeepSpeedCheckpoint, b: DeepSpeedCheckpoint) -> list[str]:
    """The differences between the model files. Each is given once, for the first rank that has it."""
    if not a.native.ranks or not b.native.ranks:
        return list(_rank_differences(a.native.run, b.native.run, same_rank=True))
    alike = a.native.ranks.keys() == b.native.ranks.keys()
    places: dict[str, str] = {}
    for stage, tp_rank in sorted({*a.native.ranks, *b.native.ranks}):
        files_a, files_b = _files_of(a, stage, tp_rank), _files_of(b, stage, tp_rank)
        for dp_rank, (state_a, state_b) in enumerate(side_by_side(files_a, files_b)):
            first = (stage, tp_rank, dp_rank) == (0, 0, 0)
            same_rank = first or (alike and dp_rank < min(len(files_a), len(files_b)))
            place = "" if first else f" (stage {stage}, TP rank {tp_rank}, DP rank {dp_rank})"
            for line in _rank_differences(state_a, state_b, same_rank):
                places.setdefault(line, place)
    return [line + place for line, place in places.items()]


def _objects(checkpoint: DeepSpeedCheckpoint) -> State:
    entries: State = {}
    for state_dict in checkpoint.native.modules.all:
        names = state_dict.objects
        entries |= {name: value for name, value in leaves(state_dict.tree, state_dict.prefix) if name in names}
    return entries


def module_objects(a: DeepSpeedCheckpoint, b: DeepSpeedCheckpoint) -> list[str]:
    """The differences between entries of the state_dicts that are not plain tensors, such as extra state."""
    entries_a, entries_b = _objects(a), _objects(b)
    if (not a.is_run) != (not b.is_run):  # an export drops those that hold no tensor
        holds_tensors = a.native.modules.objects | b.native.modules.objects
        entries_a = {name: value for name, value in entries_a.items() if holds_tensors[name]}
        entries_b = {name: value for name, value in entries_b.items() if holds_tensors[name]}
    return list(differences(entries_a, entries_b, same_checked_views))


def _loss_scales(a: LossScale | None, b: LossScale | None) -> Iterator[str]:
    """Each optimizer class saves its own choice of the scaler's attributes."""
    scale_a, scale_b = (
        {"cur_scale": s.value, **s.history, "dynamic": s.dynamic} if s else {"cur_scale": 1} for s in (a, b)
    )
    shared = [key for key in scale_a if key in scale_b]
    sides = [{key: scale[key] for key in shared} for scale in (scale_a, scale_b)]
    return differences(sides[0], sides[1], same_checked_views, "loss scale")


def optimizers(a: DeepSpeedCheckpoint, b: DeepSpeedCheckpoint, pairs: list[Pair]) -> list[str]:
    """The differences in the loss scale, and in each parameter's step and group settings."""
    if not a.optimizer and not b.optimizer:
        return []
    if not a.optimizer or not b.optimizer:
        return [only_in("optimizer state", a.optimizer is not None)]
    settings = [checkpoint.settings_by_name() for checkpoint in (a, b)]
    counts = [steps.optimizer_steps(checkpoint) for checkpoint in (a, b)]
    names_by_line: dict[str, list[str]] = {}
    for pair in pairs:
        both_saved = all(own.get(name) for own, name in zip(settings, pair))
        sides = []
        for checkpoint, name, own, count in zip((a, b), pair, settings, counts):
            side = dict(own[name] or {}) if both_saved else {}
            side.pop("name", None)
            side |= {key: scalar.value for key, scalar in checkpoint.parameters[name].scalars.items()}
            sides.append({**side, "step": count.get(name)})
        for line in differences(sides[0], sides[1], same_checked_views):
            names_by_line.setdefault(line, []).append(pair[0])
    lines = list(_loss_scales(a.optimizer.loss_scale, b.optimizer.loss_scale))
    for line, names in names_by_line.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines.append(f"optimizer {line} (for {names[0]}{more})")
    return lines
