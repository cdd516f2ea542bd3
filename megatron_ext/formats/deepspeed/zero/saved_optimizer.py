"""A saved optimizer as buffers that have no names yet, and the steps of reading one that all its forms share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.containers.records import Record
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.block_codes import SavedBlocks
from megatron_ext.core.dtypes import is_float
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.losses import Loss
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import LossScale, Settings
from megatron_ext.core.parameter import MASTER, WEIGHT, Scalar
from megatron_ext.core.views import Storage, View
from megatron_ext.engine.piecewise import read_checked
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.zero import bitsandbytes, loss_scale, muon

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

# The 1-bit optimizers' state belongs to the rank that compressed the gradients, whatever its shape.
_RANKS_OWN_KEYS = ("worker_error", "lamb_coeff_freeze")
# Adafactor and bitsandbytes work these norms out anew in each step, before they use them.
_RECOMPUTED_NORMS = ("RMS", "unorm_vec")

Entry = dict[str, Any]  # what a torch optimizer keeps for one tensor: its moments and its step


@dataclass
class Buffer:
    """One tensor that the optimizer updates, with its state: a flat group, a sub-group, or one parameter."""

    group: int
    views: dict[str, list[View]] = field(default_factory=dict)  # each state's pieces in order; in stage 3, by rank
    scalars: dict[str, Scalar] = field(default_factory=dict)
    ep: int = 1  # above 1 for a group of experts, which has a buffer for each EP rank
    ep_rank: int = 0
    momenta: list[View | None] = field(default_factory=list)  # Muon's in stages 1 and 2, by rank. See muon.py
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
    obstacle: Note | None = None  # why it is unknown whose the moments are
    uncut_groups: dict[int, Note] = field(default_factory=dict)  # why each one's state cannot be cut anew
    losses: list[Loss] = field(default_factory=list)
    losses_if_cut: list[Loss] = field(default_factory=list)  # besides the state of `uncut_groups`
    torch_states: list[dict[str, Any]] = field(default_factory=list)  # by DP rank. Empty in the elastic form
    blocks: dict[Storage, SavedBlocks] = field(default_factory=dict)  # for each saved tensor of 8-bit codes
    nested_entries: bool = False
    offloaded: bool = False
    counts_on_last: bool = False  # steps were counted in the last entry of each group alone

    @property
    def is_flat(self) -> bool:
        """Whether a buffer holds many parameters end to end, and not just one in its own shape."""
        return self.form not in (Form.SHAPED, Form.PLAIN)

    @property
    def changes_if_cut(self) -> bool:
        """Whether its state cannot be taken apart by parameter and put together again bit for bit."""
        return bool(self.obstacle or self.uncut_groups or self.losses_if_cut or self.blocks)

    def give_up_moments(self, obstacle: Note) -> None:
        """Records why it is unknown whose the moments are. The first reason counts."""
        if self.obstacle is None:
            self.obstacle = obstacle

    def cannot_cut(self, buffer: Buffer, why: Note) -> None:
        """Records that the state of a buffer's group is tied to the saved partitions. The first reason counts."""
        self.uncut_groups.setdefault(buffer.group, why)

    def usable_views(self, buffer: Buffer) -> dict[str, list[View]]:
        """A buffer's masters, and its moments too if they can be given to its parameters."""
        if self.obstacle or buffer.group in self.uncut_groups:
            return {state: views for state, views in buffer.views.items() if state == MASTER}
        return buffer.views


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
    if isinstance(value, Scalar):
        return value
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
    return SavedOptimizer(
        form=form,
        settings=settings,
        scale=loss_scale.read(state),
        extras={key: value for key, value in state.items() if key not in _UNDERSTOOD_KEYS},
        zero_stage=stage_number(state.get("zero_stage")),
    )


def master_view(value: Any, label: str) -> View:
    """The tensor that was saved in the place of some masters. `label` names its file."""
    view = as_view(value)
    if view is None:
        raise DamagedError(f"{label} holds no master weights. Restore one whole save.")
    return view


def add_piece(saved: SavedOptimizer, buffer: Buffer, master: View | None, entry: Entry, label: str) -> None:
    """Appends one piece to a buffer: some masters and the entry that goes with them. `label` names their file."""
    saved.nested_entries |= bitsandbytes.is_nested(entry)
    entry = bitsandbytes.unnested(entry)
    for blocks in bitsandbytes.take_blocks(entry).values():
        saved.blocks[blocks.codes.storage] = blocks
    if saved.form == Form.ZERO and muon.is_muon(saved.settings[buffer.group]):
        buffer.momenta.append(as_view(entry.pop(muon.MOMENTUM, None)))
    for key in _RECOMPUTED_NORMS:
        if key in entry:
            entry[key] = _zero_like(entry[key])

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


def _zero_like(number: Any) -> Scalar:
    view = as_view(number)
    if view is None or not view.shape:  # Adafactor starts from the number 0, and goes on with a tensor
        return Scalar(0)
    return Scalar(0.0, view.dtype, view.shape)


def _read_piece(saved: SavedOptimizer, buffer: Buffer, master: View | None, entry: Entry) -> _Piece:
    """Sorts an entry into moments and numbers. Anything else in it cannot be cut anew."""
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
        if key in _RANKS_OWN_KEYS:
            saved.cannot_cut(buffer, Note.of("state-differs-by-rank", key=key))
        view = tensors.get(key)
        # A tensor without dimensions is a number, unless the parameter has none either.
        if view and (view.shape or not shape):
            has_usable_name = isinstance(key, str) and key not in (MASTER, WEIGHT)
            if _is_per_element(view, shape, saved, buffer) and has_usable_name:
                piece.views[key] = view
            else:
                saved.cannot_cut(buffer, Note.of("state-not-per-element", key=key))
        elif (number := scalar(value)) is not None:
            piece.scalars[key] = number
        else:
            saved.cannot_cut(buffer, Note.of("state-of-unknown-type", key=key))
    return piece


def _is_per_element(moment: View, master_shape: Shape, saved: SavedOptimizer, buffer: Buffer) -> bool:
    if not is_float(moment.dtype) and moment.storage not in saved.blocks:  # codes that we cannot decode
        return False
    if not saved.is_flat or len(moment.shape) != 1:
        return moment.shape == master_shape
    padding = moment.numel - master_shape[0]  # moments may keep the padding that the master lost
    return 0 <= padding < buffer.padding_limit


def _check_like_earlier_pieces(saved: SavedOptimizer, buffer: Buffer, piece: _Piece, label: str) -> None:
    if piece.scalars.get("step") != buffer.scalars.get("step"):
        raise DamagedError(f"{label} is from another step than the other ranks' files. Restore one whole save.")
    for key in piece.scalars | buffer.scalars:
        if piece.scalars.get(key) != buffer.scalars.get(key):
            saved.cannot_cut(buffer, Note.of("state-differs-by-rank", key=key))
    if buffer.group in saved.uncut_groups:
        return
    earlier_dtypes = {state: views[0].dtype for state, views in buffer.views.items()}
    dtypes = {state: view.dtype for state, view in piece.views.items()}
    if dtypes != earlier_dtypes:
        raise DamagedError(f"{label} holds other optimizer states than the other ranks. Restore one save.")
