"""Stage 3's masters and moments that were offloaded to NVMe.

The optimizer file then has an empty tensor in their place, and the values lie in a swap file that is named after the
master's `ds_id`. It holds the rank's piece of one sub-group: raw, and padded at its end. Small sub-groups stay in the
optimizer file.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.containers.records import Record
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from megatron_ext.core.errors import CheckpointError, DamagedError
from megatron_ext.core.views import Storage, View
from megatron_ext.formats.deepspeed import folder, release, weights
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.ranks import ModelRank, Ranks
from megatron_ext.formats.deepspeed.run_state import section
from megatron_ext.formats.deepspeed.stage3_weights import partition_numel
from megatron_ext.formats.deepspeed.zero.saved_optimizer import INNER
from megatron_ext.storage import folders
from megatron_ext.storage.files import RESTORE, opened

_MASTERS = "fp32_flat_groups"
_ALIGNMENT_BYTES = 1024  # a swap file is padded to a multiple of this


@dataclass(frozen=True)
class _SwapFolder:
    """The swap files of one rank."""

    path: Path
    dtype: DType

    def view(self, name: str, numel: int) -> View:
        """The values in one file. It may be longer than its padding: DeepSpeed overwrites an earlier run's in place."""
        path = self.path / f"{name}{folder.SWAP_SUFFIX}"
        if path.parent != self.path:
            raise DamagedError(f"An optimizer file names {name[:100]!r}, which is no file in {self.path}. {RESTORE}")
        with opened(path) as (_, nbytes):
            storage = Storage(self.dtype, numel, str(path))
        if nbytes < storage.nbytes or nbytes % _ALIGNMENT_BYTES:
            raise DamagedError(
                f"{path} was truncated: it has {nbytes} bytes, and should have {numel} {self.dtype.name} values, "
                f"padded to a multiple of {_ALIGNMENT_BYTES} bytes. {RESTORE}"
            )
        return View.of(storage, (numel,))


def swapped_in(state: dict[str, Any], listing: Listing, ranks: Ranks, rank: ModelRank, dp_rank: int) -> dict[str, Any]:
    """The `state` that one rank saved of its optimizer, with views of its swap files in place of the empty tensors."""
    if not any(_is_empty(master) for master in state.get(_MASTERS, ())):
        return state
    numels = _piece_numels(ranks, rank)
    if len(numels) != len(state[_MASTERS]):  # matching names what is wrong with it
        return state

    masters = list(state[_MASTERS])
    entries = dict(state[INNER]["state"])
    entry_indices = [index for group in state[INNER]["param_groups"] for index in group["params"]]
    swapped = [place for place, master in enumerate(masters) if _is_empty(master) and numels[place]]
    if not swapped:
        return state
    swap_folder = _SwapFolder(_folder_of(listing, ranks, rank, dp_rank), _dtype(ranks))
    for place in swapped:
        name = _swap_name(masters[place], ranks.optimizer_path(listing, rank, dp_rank))
        masters[place] = swap_folder.view(name, numels[place])
        index = entry_indices[place]
        if index in entries:
            entries[index] = _with_moments(entries[index], swap_folder, name, numels[place])
    return {**state, _MASTERS: masters, INNER: {**state[INNER], "state": entries}}


def _is_empty(value: Any) -> bool:
    view = as_view(value)
    return view is not None and view.numel == 0


def _piece_numels(ranks: Ranks, rank: ModelRank) -> list[int]:
    """The elements that each rank has of each sub-group."""
    numels = []
    for shapes in weights.shape_lists(ranks.state_of(rank).get("param_shapes")):
        numels.append(sum(partition_numel(shape, ranks.saving.optimizer_files) for shape in shapes.values()))
    return numels


def _swap_name(master: Any, path: Path) -> str:
    """The ds_id among a tensor's attributes, which are pickled last."""
    attributes = master.args[-1] if isinstance(master, Record) else None
    if isinstance(attributes, dict) and isinstance(attributes.get("ds_id"), str):
        return str(attributes["ds_id"])
    raise DamagedError(f"{path} has empty masters, and does not name a swap file for them. Restore one whole save.")


def _with_moments(entry: dict[str, Any], swap_folder: _SwapFolder, master_name: str, numel: int) -> dict[str, Any]:
    filled = dict(entry)
    for key, value in entry.items():
        if _is_empty(value):
            filled[key] = swap_folder.view(f"{key}-{master_name}", numel)
    return filled


def _dtype(ranks: Ranks) -> DType:
    """That of the masters, for the moments too. The empty tensors are float32 in any case."""
    for precision, dtype in (("bf16", BFLOAT16), ("fp16", FLOAT16)):
        settings = section(ranks.config, precision)
        if settings.get("enabled") is True and settings.get(f"{precision}_master_weights_and_grads") is True:
            return dtype
    return FLOAT32


def _folder_of(listing: Listing, ranks: Ranks, rank: ModelRank, dp_rank: int) -> Path:
    """Where a rank's swap files lie: beside its optimizer file, by its number in the job or on its node."""
    tag_folder = ranks.optimizer_path(listing, rank, dp_rank).parent
    root = tag_folder / folder.SWAPPED_TENSORS
    if not folders.is_folder(root):
        raise DamagedError(f"{root} is missing: it holds the masters that were offloaded to NVMe. {RESTORE}")
    on_this_node = _ranks_saved_in(tag_folder, listing, ranks)
    if not ranks.release.since(release.SWAP_FOLDER_BY_RANK) and not folders.matching(root, "rank*"):
        _refuse_shared_folder(root, on_this_node, ranks)
        return root

    own_number = _global_rank(ranks, rank, dp_rank)
    is_spread = len(on_this_node) < ranks.saving.optimizer_files * ranks.topology.tp
    if is_spread and folders.is_folder(_rank_folder(root, 0)):  # use_node_local_storage counts from 0 on each node
        return _rank_folder(root, on_this_node.index(own_number))
    return _rank_folder(root, own_number)


def _rank_folder(root: Path, number: int) -> Path:
    return root / f"rank{number:02d}"


def _ranks_saved_in(tag_folder: Path, listing: Listing, ranks: Ranks) -> list[int]:
    numbers = []
    for rank in ranks.model_ranks:
        for dp_rank in range(ranks.saving.optimizer_files):
            if ranks.optimizer_path(listing, rank, dp_rank).parent == tag_folder:
                numbers.append(_global_rank(ranks, rank, dp_rank))
    return sorted(numbers)


def _global_rank(ranks: Ranks, rank: ModelRank, dp_rank: int) -> int:
    """The ranks of a TP group are neighbours, under Megatron, GPT-NeoX and AutoTP alike."""
    return dp_rank * ranks.topology.tp + rank.tp_rank


def _refuse_shared_folder(root: Path, sharing: Sequence[int], ranks: Ranks) -> None:
    if len(sharing) > 1:
        raise CheckpointError(
            f"DeepSpeed {ranks.release} copied the swap files of {len(sharing)} ranks to the same names in {root}, "
            "so it holds only one rank's. If the job's nvme_path is still as it was at this save, copy each "
            "zero_stage_3/optimizer/rankN from there into that folder, as rank00, rank01 and so on."
        )
