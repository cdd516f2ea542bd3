"""Reads the parameters under zero/: a folder for each, with a file for each of its states.

DeepSpeed's converter joins shards by the trainer's patterns, which can be wrong: it scrambles the blocked QKV
layout. So a tensor is first cut back into the shards that it was joined from, and then merged by our rules.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.containers import torch_read
from megatron_ext.containers.records import Record
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.parameter import MASTER, WEIGHT, Parameter, Replicas, Scalar
from megatron_ext.core.placement import WHOLE, Opaque, Placement, Replicated
from megatron_ext.core.plan import check_name
from megatron_ext.core.tensors import Chain, Flat, InMemory, Stored, Tensor, Value, WeightedSum, merge, shard, with_rows
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed import placing, swapped_files
from megatron_ext.formats.deepspeed.experts import Experts, is_expert
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.universal import split_rules
from megatron_ext.formats.deepspeed.universal.contents import Contents
from megatron_ext.formats.deepspeed.universal.manifest import TensorEntry
from megatron_ext.formats.deepspeed.universal.optimizer_groups import ADAM_STATES
from megatron_ext.formats.deepspeed.zero import saved_optimizer
from megatron_ext.models import rules
from megatron_ext.models.rules import MisfitError, Rule
from megatron_ext.storage import folders
from megatron_ext.transforms.vocabulary import mean_row

StateFile = dict[str, Any]  # the tensor under "param", and hints on how it was joined


class TensorFolders:
    """Reads one universal checkpoint's parameters, and keeps a list of the files that they lie in."""

    def __init__(self, listing: Listing, contents: Contents, placer: placing.Placer, check_crc: bool) -> None:
        self.files_read: list[Path] = []
        self._listing = listing
        self._contents = contents
        self._placer = placer
        self._check_crc = check_crc
        self._experts = Experts(contents.tensors)

    def parameter(self, name: str) -> Parameter:
        """The parameter of this name, with all its states. Its weight is its master, rounded."""
        check_name(name)
        entry = self._contents.tensors[name]
        ep = self._contents.ep
        ep_rank = next(rank for rank in range(ep) if self._experts.held([name], ep, rank))
        paths = self._state_paths(self._experts.local(name, ep, ep_rank), entry)
        loaded = {state: torch_read.load(path, self._check_crc) for state, path in paths.items()}
        in_folder_order = sorted(paths.values())
        swapped_files.check_states(in_folder_order)
        self.files_read.extend(in_folder_order)

        scalars: dict[str, Scalar] = {}
        if "step" in loaded and (step := saved_optimizer.scalar(loaded.pop("step"))):
            scalars["step"] = step
        files = {state: _as_state_file(saved) for state, saved in loaded.items()}
        if is_expert(name):
            files = {state: _rows_of_ep_rank(file, ep_rank, ep) for state, file in files.items()}

        placement = self._placement(name, files[MASTER])
        states = {}
        for state, file in files.items():
            states[state] = Replicas([_copies(file, placement, entry.shard_shapes, paths[state])])
        addends = self._contents.addends
        if isinstance(placement, Replicated) and placement.summed and addends > 1:
            share = states[MASTER].first[WHOLE]
            states[MASTER] = Replicas.of({WHOLE: WeightedSum([(addends, share)])})

        parameter = Parameter(entry.kind, placement, states, scalars, averaged=self._placer.is_averaged(name))
        parameter = parameter.derived(WEIGHT, MASTER, entry.dtype)
        if entry.states is not None and MASTER not in entry.states:  # fp32.pt only stood in for the weight
            del parameter.states[MASTER]
        return parameter

    def _state_paths(self, folder_name: str, entry: TensorEntry) -> dict[str, Path]:
        """The file of each state: first those that must be there, then any others."""
        folder = self._listing.folder / "zero" / folder_name
        present = {}
        if folders.is_folder(folder):
            present = {path.stem: path for path in folders.entries(folder) if path.suffix == ".pt"}
        listed_states = ADAM_STATES if entry.states is None else entry.states
        required = dict.fromkeys([MASTER, *listed_states])
        self._listing.refuse_missing([f"zero/{folder_name}/{state}.pt" for state in required if state not in present])
        return {state: present[state] for state in [*required, *present]}

    def _placement(self, name: str, master_file: StateFile) -> Placement:
        placement = self._placer.place(name)
        shard_shapes = self._contents.tensors[name].shard_shapes
        merged_by_rules_file = isinstance(placement, Opaque) and self._contents.has_manifest and len(shard_shapes) > 1
        if not merged_by_rules_file:
            return placement
        is_scalar = not shard_shapes[0]
        if not is_scalar and (rule := _rule_in_hints(master_file)):
            return rule.place(shard_shapes)
        return rules.REPLICATED.place(shard_shapes)


def _as_state_file(saved: Any) -> StateFile:
    """Some files hold a bare tensor."""
    if isinstance(saved, dict):
        return saved
    return {"param": saved}


def _rows_of_ep_rank(file: StateFile, ep_rank: int, ep: int) -> StateFile:
    """An expert's file, in which the EP ranks' tensors lie end to end, with only one rank's rows."""
    view = as_view(file.get("param"))
    if view is None or not view.shape or ep == 1:
        return file
    rows = view.shape[0] // ep
    offset = view.offset + ep_rank * rows * view.strides[0]
    return {**file, "param": replace(view, offset=offset, shape=(rows, *view.shape[1:]))}


def _rule_in_hints(file: StateFile) -> Rule | None:
    """The rule by which the file says that its tensor was joined."""
    sub_param_shape = file.get("sub_param_shape")
    if isinstance(sub_param_shape, Record):
        return split_rules.sub_param_rule(sub_param_shape.state)
    if "cat_dim" not in file:
        return None
    rule = split_rules.equal_parts_rule(file.get("param_n_sub_params", 1), file["cat_dim"])
    if "vocab_tensor" in file:
        return replace(rule, role="vocabulary")
    return rule


def _placement_when_joined(file: StateFile, placement: Placement, shard_shapes: list[Shape]) -> Placement:
    """The placement by which the file's tensor was joined, rightly or not. `placement` is the right one."""
    rule = _rule_in_hints(file)
    if rule is None and isinstance(placement, Opaque):
        rule = rules.REPLICATED
    if rule is None:
        return placement
    try:
        return rule.place(shard_shapes)
    except MisfitError:
        return placement


def _copies(file: StateFile, placement: Placement, shard_shapes: list[Shape], path: Path) -> list[Value]:
    """The file's tensor as `placement` merges it: one value, or one for each TP rank that holds a replica."""
    tp = len(shard_shapes)
    view = as_view(file.get("param"))
    joined_by = _placement_when_joined(file, placement, shard_shapes)
    whole_shape = joined_by.shard_shape(0, 1)
    is_vocabulary = any(key.startswith("vocab_") for key in file)
    whole = None
    if view is not None:
        whole = _in_shape(view, whole_shape, is_vocabulary, is_master=path.stem == MASTER)
    if whole is None or (isinstance(joined_by, Opaque) and tp > 1):
        raise DamagedError(f"{path} does not hold a tensor of shape {list(whole_shape)}. Convert it again.")

    value = merge(joined_by, [whole])
    if joined_by == placement:
        return [value]
    shards = [shard(value, joined_by, tp_rank, tp) for tp_rank in range(tp)]
    return placing.replicas(placement, shards)


def _in_shape(view: View, shape: Shape, is_vocabulary: bool, is_master: bool) -> Tensor | None:
    """The saved tensor in the shape that the model has. None if it cannot be that tensor."""
    if view.shape == shape:
        return Stored(view)
    if len(view.shape) == 1 and view.contiguous and view.numel == prod(shape):  # from stage 3, or a scalar
        return Flat(shape, view.dtype, Chain([view]))
    if is_vocabulary and view.shape[1:] == shape[1:] and view.shape[:1] <= shape[:1]:
        return _with_padding_rows(view, shape, is_master)
    return None


def _with_padding_rows(view: View, shape: Shape, is_master: bool) -> Tensor:
    # The converter cuts the padding off with a view, so the trained rows are still in the file.
    if view.contiguous and view.offset == 0 and view.storage.nbytes == prod(shape) * view.dtype.itemsize:
        return Stored(replace(view, shape=shape))
    if not is_master:
        return with_rows(Stored(view), shape[0])
    mean = mean_row(Stored(view), view.shape[0]).astype(view.dtype)
    return with_rows(Stored(view), shape[0], InMemory(np.broadcast_to(mean, shape)))
