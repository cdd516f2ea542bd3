"""Turns the saved optimizer of one model-parallel rank, in any of its forms, into unnamed buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_ext.containers.compare import differences
from megatron_ext.containers.records import Record
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.errors import CheckpointError, DamagedError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.optimizer import LossScale, Settings
from megatron_ext.core.parameter import MASTER, WEIGHT, Scalar
from megatron_ext.core.views import View
from megatron_ext.engine.measure import read_checked, same_views
from megatron_ext.formats.deepspeed import belonging, experts
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.zero import loss_scale

PIECES, INTERVALS = "single_partition_of_fp32_groups", "local_sub_partitions_of_fp32_groups"
BASE, INNER = "base_optimizer_state", "optimizer_state_dict"
_UNDERSTOOD = {
    *loss_scale.KEYS,
    *(PIECES, INTERVALS, BASE, INNER, "fp32_flat_groups", "fp32_groups_flat", "fp32_groups", "state"),
    *("param_groups", "zero_stage", "partition_count", "ds_version", "group_paddings", "groups_padding"),
    *("param_slice_mappings", "param_alignment_paddings", "num_comm_intervals_per_group"),
    *("base_optimizer_state_step", "universal_checkpoint_info"),
}
_FAMILIES = {
    "absmax1": "an 8-bit optimizer",
    "exp_avg_sq_row": "Adafactor",
    "RMS": "Adafactor",
    "row_var": "Adafactor",
    "worker_error": "a 1-bit optimizer",
    "lamb_coeff_freeze": "1-bit LAMB",
    "use_muon": "Muon",
}


@dataclass
class Buffer:
    """One tensor that the optimizer updates, with its state."""

    group: int
    views: dict[str, list[View]] = field(default_factory=dict)  # its pieces in order; in stage 3, by rank
    scalars: dict[str, Scalar] = field(default_factory=dict)
    ep: int = 1
    ep_rank: int = 0
    gaps: Sequence[int] = ()
    mapped: list[str] = field(default_factory=list)  # the names in the slice mappings
    slack: int = 1  # its padding is shorter than this

    @property
    def numel(self) -> int:
        return sum(view.numel for view in self.views[MASTER])


@dataclass
class Saved:
    form: Form
    settings: list[Settings | None]
    scale: LossScale | None
    extras: Settings
    stage: int | None = None
    buffers: list[Buffer] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # torch 2.6 and later can save them
    obstacle: str | None = None
    losses: list[Loss] = field(default_factory=list)
    counts_on_last: bool = False
    param_shapes: Any = None  # up to 0.5.10 it is in the optimizer files

    def refuse(self, key: str, why: str) -> None:
        name = f" ({_FAMILIES[key]})" if key in _FAMILIES else ""
        self.obstacle = self.obstacle or (
            f"The optimizer's '{key}'{name} {why}, so it cannot be cut anew. "
            "Only per-element optimizers are supported. 'export' still gives the weights."
        )


def stage_number(value: Any) -> int | None:
    value = value.args[0] if isinstance(value, Record) and value.args else value
    return value if type(value) is int and 0 <= value <= 3 else None


def scalar(value: Any) -> Scalar | None:
    if view := as_view(value):
        return Scalar(read_checked(view).item(), view.dtype) if view.numel == 1 else None
    return Scalar(value) if value is None or isinstance(value, (int, float, str)) else None


def settings_of(groups: list[dict[str, Any]]) -> list[Settings | None]:
    """apex's capturable FusedAdam keeps its step and learning rate as tensors."""

    def setting(value: Any) -> Any:
        view = as_view(value)
        return Scalar(read_checked(view).item(), view.dtype, view.shape) if view and view.numel == 1 else value

    return [{k: setting(v) for k, v in group.items() if k not in ("params", "param_names")} for group in groups]


def start(form: Form, state: dict[str, Any], settings: list[Settings | None]) -> Saved:
    if "ds_zero_partition_groups" in state:
        raise CheckpointError("AutoEP checkpoints are not supported. Use DeepSpeed's ds_to_universal for this one.")
    extras = {key: value for key, value in state.items() if key not in _UNDERSTOOD}
    saved = Saved(form, settings, loss_scale.read(state), extras, stage_number(state.get("zero_stage")))
    if any(group and group.get("use_muon") for group in settings):
        saved.refuse("use_muon", "orthogonalises whole matrices")
    return saved


def _tensor(value: Any, label: str) -> View:
    view = as_view(value)
    if view is None:
        raise CheckpointError(
            f"{label} holds no master weights. NVMe-offloaded saves are not supported: load this one, "
            "and save it again without offloading to NVMe."
        )
    return view


def _add(saved: Saved, buffer: Buffer, master: View | None, entry: dict[str, Any], label: str) -> None:
    """Appends one piece of a buffer: a master and the state entry that goes with it."""
    flat = saved.form not in (Form.SHAPED, Form.PLAIN)
    first = not buffer.views
    tensors = {key: view for key, value in entry.items() if key != "step" and (view := as_view(value))}
    shape = master.shape if master else max((view.shape for view in tensors.values()), key=len, default=())
    views, scalars = {MASTER: master} if master else {}, {}
    for key, value in entry.items():
        if key in _FAMILIES:
            saved.refuse(key, "depends on the whole tensor")
        if (view := tensors.get(key)) and (view.shape or not shape):
            # Moments may keep the padding that the master lost.
            fits = 0 <= view.numel - shape[0] < buffer.slack if flat else view.shape == shape
            if fits and isinstance(key, str) and key not in (MASTER, WEIGHT):
                views[key] = view
            else:
                saved.refuse(key, "is not one value per element")
        elif (number := scalar(value)) is not None:
            scalars[key] = number
        else:
            saved.refuse(key, "is neither a tensor nor a number")
    if any(flat and not (view.contiguous and len(view.shape) == 1) for view in views.values()):
        raise DamagedError(f"{label} has a partition that is not a flat tensor. Check where it came from.")
    if first:
        buffer.scalars = scalars
    elif scalars.get("step") != buffer.scalars.get("step"):
        raise DamagedError(f"{label} is from another step than the other ranks' files. Restore one whole save.")
    elif odd := [key for key in {**scalars, **buffer.scalars} if scalars.get(key) != buffer.scalars.get(key)]:
        saved.refuse(odd[0], "differs from rank to rank")
    if not first and not saved.obstacle:
        kinds = {key: pieces[0].dtype for key, pieces in buffer.views.items()}
        if kinds != {key: view.dtype for key, view in views.items()}:
            raise DamagedError(f"{label} holds other optimizer states than the other ranks. Restore one save.")
    for key, view in views.items():
        buffer.views.setdefault(key, []).append(view)


def _entries(inner: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """A torch optimizer's state, by group and position."""
    return [[inner["state"].get(index, {}) for index in group["params"]] for group in inner["param_groups"]]


def _base(state: dict[str, Any]) -> tuple[list[Settings | None], list[list[dict[str, Any]]]]:
    base = state[BASE if BASE in state else INNER]
    if isinstance(base, dict):
        return settings_of(base["param_groups"]), _entries(base)
    return [None] * len(base), [entry if isinstance(entry, list) else [entry] for entry in base]  # elastic


def _stage3(saved: Saved, states: list[dict[str, Any]], labels: list[str]) -> None:
    groups = [g for g, entries in enumerate(_base(states[0])[1]) for _ in entries]
    saved.buffers = [Buffer(group) for group in groups]
    count = states[0]["partition_count"]  # below the number of ranks under MiCS, whose other ranks are replicas
    for state, label in list(zip(states, labels))[:count]:
        entries = [entry for group in _base(state)[1] for entry in group]
        if not len(entries) == len(state["fp32_flat_groups"]) == len(groups):
            raise DamagedError(f"{label} has other sub-groups than the other ranks. Restore one whole save.")
        for buffer, master, entry in zip(saved.buffers, state["fp32_flat_groups"], entries):
            _add(saved, buffer, _tensor(master, label), entry, label)
            if buffer.views[MASTER][0].numel != buffer.views[MASTER][-1].numel:
                raise DamagedError(f"{label} has partitions of another size than the other ranks'. Restore it.")
    if saved.buffers:
        for partitions in max(saved.buffers, key=lambda buffer: buffer.numel).views.values():
            belonging.check_partitions_differ(partitions, labels)
    for group in saved.settings:  # a step that lives in the group advances once for each sub-group
        if group and type(group.get("step")) is int and groups and group["step"] % len(groups) == 0:
            group["step"] //= len(groups)


def _stages_1_and_2(saved: Saved, states: list[dict[str, Any]], labels: list[str], data_first: bool) -> None:
    dp, counts = len(states), states[0]["partition_count"]
    entries = [_base(state)[1] for state in states]
    for group in range(len(saved.settings)):
        count = counts[group] if isinstance(counts, list) else counts
        if type(count) is not int or count < 1 or dp % count:
            raise DamagedError(f"{labels[0]} is one of {count} partitions, which does not fit DP={dp}.")
        for ep_rank in range(dp // count):
            ranks = experts.holders(dp, dp // count, ep_rank, data_first)
            buffer = Buffer(group, ep=dp // count, ep_rank=ep_rank, slack=2 * count)
            pieces = [
                states[r][INTERVALS][group] if INTERVALS in states[r] else [states[r][PIECES][group]] for r in ranks
            ]
            for interval in range(len(pieces[0])):  # the original stage 1: by interval, then by rank
                for rank, own in zip(ranks, pieces):
                    _add(
                        saved,
                        buffer,
                        _tensor(own[interval], labels[rank]),
                        entries[rank][group][interval],
                        labels[rank],
                    )
            if INTERVALS in states[0] and saved.settings[group] is not None:
                buffer.slack = buffer.numel + 1  # its rigid form trims nothing
            _check_partitions(buffer, [labels[rank] for rank in ranks], INTERVALS in states[0])
            buffer.gaps = (
                states[0]["param_alignment_paddings"][group] if "param_alignment_paddings" in states[0] else ()
            )
            mappings = [states[rank].get("param_slice_mappings") for rank in ranks]
            buffer.mapped = list(dict.fromkeys(name for m in mappings if m for name in m[group]))
            if states[0].get("base_optimizer_state_step"):  # the elastic form's copy of a step kept in the group
                buffer.scalars.setdefault("step", Scalar(states[0]["base_optimizer_state_step"]))
            saved.buffers.append(buffer)


def _check_partitions(buffer: Buffer, labels: list[str], intervals: bool) -> None:
    """Only padding may be trimmed, or the pieces would not join."""
    sizes = [view.numel for view in buffer.views[MASTER]]
    if not intervals and max(sizes) * len(sizes) - sum(sizes) >= buffer.slack:
        usual = max(sizes, key=sizes.count)
        odd = next(label for label, size in zip(labels, sizes) if size != usual)
        raise DamagedError(f"{odd} has a partition of another size than the other ranks'. Restore one whole save.")


def from_files(files: list[dict[str, Any]], labels: list[str], data_first: bool) -> Saved:
    """From one optimizer file per DP rank."""
    states = [file[INNER] for file in files]
    first = states[0]
    form = Form.ZERO3 if "fp32_flat_groups" in first else Form.ZERO if "loss_scaler" in first else Form.BF16
    saved = start(form, first, _base(first)[0])
    saved.param_shapes = files[0].get("param_shapes")
    for state, label in zip(states[1:], labels[1:]):
        scale = loss_scale.read(state)
        mine, theirs = [saved.settings, saved.scale and vars(saved.scale)], [_base(state)[0], scale and vars(scale)]
        if state["partition_count"] != first["partition_count"] or any(differences(mine, theirs, same_views)):
            raise DamagedError(f"{label} and {labels[0]} are from different steps or saves. Restore one whole save.")
    for key, value in saved.extras.items():
        if key != "overflow" and any(any(differences(value, state.get(key), same_views)) for state in states[1:]):
            what = f"The optimizer's '{key}' differs from rank to rank, and every rank would get the first one's."
            saved.losses.append(Loss(LossName.RANK_STATE, what))
    if form == Form.ZERO3:
        _stage3(saved, states, labels)
    else:
        _stages_1_and_2(saved, states, labels, data_first)
    return saved


def from_model_file(state: dict[str, Any], label: str) -> Saved:
    """Stage 0, which keeps the whole optimizer in the model file."""
    if PIECES in state:  # a BF16_Optimizer, from 0.18.5
        return replace(from_files([{INNER: state}], [label], False), stage=0)
    form = Form.FLAT if "fp32_groups_flat" in state else Form.SHAPED if "fp32_groups" in state else Form.PLAIN
    inner = state if form == Form.PLAIN else state[INNER]
    saved = start(form, state, settings_of(inner["param_groups"]))
    saved.stage = 0
    saved.names = [name for group in inner["param_groups"] for name in group.get("param_names", ())]
    for group, entries in enumerate(_entries(inner)):
        for position, entry in enumerate(entries):
            master = None
            if form != Form.PLAIN:
                masters = [state["fp32_groups_flat"][group]] if form == Form.FLAT else state["fp32_groups"][group]
                master = _tensor(masters[position], label)
            saved.buffers.append(Buffer(group))
            _add(saved, saved.buffers[-1], master, entry, label)
    _spread_last_count(saved)
    return saved


def _spread_last_count(saved: Saved) -> None:
    """DeepSpeed's FusedAdam advances the step of a group's last parameter alone, and uses it for the whole group."""
    for group, settings in enumerate(saved.settings):
        counted = [buffer for buffer in saved.buffers if buffer.group == group and "step" in buffer.scalars]
        if "bias_correction" not in (settings or {}) or len(counted) < 2:
            continue
        last = counted[-1].scalars["step"]
        if last.value and not any(buffer.scalars["step"].value for buffer in counted[:-1]):
            saved.counts_on_last = True
            for buffer in counted:
                buffer.scalars["step"] = last


def is_partial(state: dict[str, Any]) -> bool:
    """From 0.18.5 a bf16 pipeline at stage 0 saves the first DP rank's part of its optimizer, and no other."""
    return PIECES in state and any(count > 1 for count in state["partition_count"])
