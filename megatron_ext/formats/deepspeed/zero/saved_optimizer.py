"""A saved optimizer as buffers that have no names yet, and the steps of reading one that all its forms share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.containers.records import Record
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.errors import CheckpointError, DamagedError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.losses import Loss
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import LossScale, Settings
from megatron_ext.core.parameter import MASTER, WEIGHT, Scalar
from megatron_ext.core.views import View
from megatron_ext.engine.piecewise import read_checked
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.zero import loss_scale

# Keys of the saved state.
PIECES = "single_partition_of_fp32_groups"  # stages 1 and 2: the rank's partition of each group's masters
INTERVALS = "local_sub_partitions_of_fp32_groups"  # the original stage 1: several such partitions for each group
BASE = "base_optimizer_state"  # stages 1 and 2: the state of the torch optimizer inside
INNER = "optimizer_state_dict"  # the same in stages 0 and 3, and also all of the state in an optimizer file

# A writer makes these anew. Any other key is passed on as it is.
_UNDERSTOOD_KEYS = {
    *loss_scale.KEYS,
    PIECES,
    INTERVALS,
    BASE,
    INNER,
    "base_optimizer_state_step",
    "ds_version",
    "ds_zero_partition_groups",
    "fp32_flat_groups",
    "fp32_groups",
    "fp32_groups_flat",
    "group_paddings",
    "groups_padding",
    "num_comm_intervals_per_group",
    "param_alignment_paddings",
    "param_groups",
    "param_slice_mappings",
    "partition_count",
    "state",
    "universal_checkpoint_info",
    "zero_stage",
}

# State that depends on a whole tensor, and the algorithm that each key gives away.
_WHOLE_TENSOR_KEYS = {
    "absmax1": "an 8-bit optimizer",
    "exp_avg_sq_row": "Adafactor",
    "RMS": "Adafactor",
    "row_var": "Adafactor",
    "worker_error": "a 1-bit optimizer",
    "lamb_coeff_freeze": "1-bit LAMB",
    "use_muon": "Muon",
}

Entry = dict[str, Any]  # what a torch optimizer keeps for one tensor: its moments and its step


@dataclass
class Buffer:
    """One tensor that the optimizer updates, with its state: a flat group, a sub-group, or one parameter."""

    group: int
    views: dict[str, list[View]] = field(default_factory=dict)  # each state's pieces in order; in stage 3, by rank
    scalars: dict[str, Scalar] = field(default_factory=dict)
    ep: int = 1  # above 1 for a group of experts, which has a buffer for each EP rank
    ep_rank: int = 0
    gaps: Sequence[int] = ()  # the elements after each parameter that align the next
    mapped_names: list[str] = field(default_factory=list)  # those in param_slice_mappings
    padding_limit: int = 1  # it ends in fewer elements of padding than this

    @property
    def numel(self) -> int:
        """The elements of its masters, on all ranks together."""
        return sum(view.numel for view in self.views[MASTER])

    @property
    def piece_count(self) -> int:
        """How many pieces its masters were saved in."""
        return len(self.views[MASTER])


@dataclass
class SavedOptimizer:
    """The optimizer of one model-parallel rank, with the pieces of all its DP ranks."""

    form: Form
    settings: list[Settings | None]  # by group. None where they were not saved
    scale: LossScale | None
    extras: Settings  # clip_grad, overflow and keys that we do not know
    zero_stage: int | None = None  # as it is recorded
    buffers: list[Buffer] = field(default_factory=list)
    param_names: list[str] = field(default_factory=list)  # torch 2.6 and later can save them
    param_shapes: Any = None  # up to 0.5.10 it is in the optimizer files
    obstacle: Note | None = None  # why the moments cannot be carried over
    losses: list[Loss] = field(default_factory=list)
    counts_on_last: bool = False  # steps were counted in the last entry of each group alone

    @property
    def is_flat(self) -> bool:
        """Whether a buffer holds many parameters end to end, and not just one in its own shape."""
        return self.form not in (Form.SHAPED, Form.PLAIN)

    def give_up_moments(self, obstacle: Note) -> None:
        """Records why the moments cannot be carried over. The first reason counts."""
        if self.obstacle is None:
            self.obstacle = obstacle

    def usable_views(self, buffer: Buffer) -> dict[str, list[View]]:
        """A buffer's masters, and its moments too if they can be carried over."""
        return {state: views for state, views in buffer.views.items() if state == MASTER or not self.obstacle}


@dataclass
class _Piece:
    """One rank's part of a buffer."""

    views: dict[str, View] = field(default_factory=dict)
    scalars: dict[str, Scalar] = field(default_factory=dict)


def stage_number(value: Any) -> int | None:
    """The ZeRO stage in a saved `zero_stage`, which is an int and from 0.7.0 an enum."""
    if isinstance(value, Record) and value.args:
        value = value.args[0]
    if type(value) is int and 0 <= value <= 3:
        return value
    return None


def scalar(value: Any) -> Scalar | None:
    """A saved value as a Scalar, if it is a plain one or a tensor of one element."""
    if view := as_view(value):
        if view.numel != 1:
            return None
        return Scalar(read_checked(view).item(), view.dtype)
    if value is None or isinstance(value, (int, float, str)):
        return Scalar(value)
    return None


def settings_of(groups: list[dict[str, Any]]) -> list[Settings | None]:
    """The settings in each of a torch optimizer's param_groups."""
    return [_group_settings(group) for group in groups]


def _group_settings(group: dict[str, Any]) -> Settings:
    settings = {}
    for key, value in group.items():
        if key in ("params", "param_names"):
            continue
        view = as_view(value)
        if view and view.numel == 1:  # apex's capturable FusedAdam keeps its step and learning rate as tensors
            settings[key] = Scalar(read_checked(view).item(), view.dtype, view.shape)
        else:
            settings[key] = value
    return settings


def entries_by_group(torch_state: dict[str, Any]) -> list[list[Entry]]:
    """A torch optimizer's entries, by group and position. A tensor that it never updated has an empty one."""
    groups = []
    for group in torch_state["param_groups"]:
        groups.append([torch_state["state"].get(index, {}) for index in group["params"]])
    return groups


def optimizer_without_buffers(form: Form, state: dict[str, Any], settings: list[Settings | None]) -> SavedOptimizer:
    """All of a saved optimizer but its buffers, which the caller adds."""
    saved = SavedOptimizer(
        form=form,
        settings=settings,
        scale=loss_scale.read(state),
        extras={key: value for key, value in state.items() if key not in _UNDERSTOOD_KEYS},
        zero_stage=stage_number(state.get("zero_stage")),
    )
    if any(group and group.get("use_muon") for group in settings):
        saved.give_up_moments(Note.of("state-of-muon"))
    return saved


def master_view(value: Any, label: str) -> View:
    """The tensor that was saved in the place of some masters. `label` names its file."""
    view = as_view(value)
    if view is None:
        raise CheckpointError(
            f"{label} holds no master weights. NVMe-offloaded saves are not supported: load this one, "
            "and save it again without offloading to NVMe."
        )
    return view


def add_piece(saved: SavedOptimizer, buffer: Buffer, master: View | None, entry: Entry, label: str) -> None:
    """Appends one piece to a buffer: some masters and the entry that goes with them. `label` names their file."""
    piece = _read_piece(saved, buffer, master, entry)
    if saved.is_flat:
        for view in piece.views.values():
            if not view.contiguous or len(view.shape) != 1:
                raise DamagedError(f"{label} has a partition that is not a flat tensor. Check where it came from.")

    if buffer.views:
        _check_like_earlier_pieces(saved, buffer, piece, label)
    else:
        buffer.scalars = piece.scalars
    for state, view in piece.views.items():
        buffer.views.setdefault(state, []).append(view)


def _read_piece(saved: SavedOptimizer, buffer: Buffer, master: View | None, entry: Entry) -> _Piece:
    """Sorts an entry into moments and numbers. Anything else in it is an obstacle."""
    tensors = {}
    for key, value in entry.items():
        if key != "step" and (view := as_view(value)):
            tensors[key] = view

    piece = _Piece()
    if master:
        piece.views[MASTER] = master
        shape = master.shape
    else:
        shape = max((view.shape for view in tensors.values()), key=len, default=())

    for key, value in entry.items():
        if key in _WHOLE_TENSOR_KEYS:
            saved.give_up_moments(Note.of("state-of-whole-tensor", key=key, algorithm=_WHOLE_TENSOR_KEYS[key]))
        view = tensors.get(key)
        # A tensor without dimensions is a number, unless the parameter has none either.
        if view and (view.shape or not shape):
            has_usable_name = isinstance(key, str) and key not in (MASTER, WEIGHT)
            if _is_per_element(view, shape, saved, buffer) and has_usable_name:
                piece.views[key] = view
            else:
                saved.give_up_moments(Note.of("state-not-per-element", key=key))
        elif (number := scalar(value)) is not None:
            piece.scalars[key] = number
        else:
            saved.give_up_moments(Note.of("state-of-unknown-type", key=key))
    return piece


def _is_per_element(moment: View, master_shape: Shape, saved: SavedOptimizer, buffer: Buffer) -> bool:
    if not saved.is_flat:
        return moment.shape == master_shape
    padding = moment.numel - master_shape[0]  # moments may keep the padding that the master lost
    return 0 <= padding < buffer.padding_limit


def _check_like_earlier_pieces(saved: SavedOptimizer, buffer: Buffer, piece: _Piece, label: str) -> None:
    if piece.scalars.get("step") != buffer.scalars.get("step"):
        raise DamagedError(f"{label} is from another step than the other ranks' files. Restore one whole save.")
    for key in piece.scalars | buffer.scalars:
        if piece.scalars.get(key) != buffer.scalars.get(key):
            saved.give_up_moments(Note.of("state-differs-by-rank", key=key))
    if saved.obstacle:
        return
    earlier_dtypes = {state: views[0].dtype for state, views in buffer.views.items()}
    dtypes = {state: view.dtype for state, view in piece.views.items()}
    if dtypes != earlier_dtypes:
        raise DamagedError(f"{label} holds other optimizer states than the other ranks. Restore one save.")
