"""A save that each node wrote to its own disk. The user gathers the nodes' folders side by side under one parent."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from megatron_ext.containers import torch_read
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed import folder, run_state
from megatron_ext.storage import folders
from megatron_ext.trainers.wrappers import generator_files, recognition

_FIRST_OPTIMIZER = (0, 0)
_NO_NODE = r"\..*|checkpoint-\d+"  # hidden folders, and the saves of one Trainer run


def locate(parent: Path, tag: str | None) -> Location | None:
    """The save whose parts lie in the subfolders of `parent`, at one path inside each. None if there is no such."""
    if not folders.is_listable(parent) or folder.is_save(parent):
        return None
    parent = folders.absolute(parent)
    subfolders = [path for path in folders.entries(parent) if folders.is_folder(path)]
    nodes = [path for path in subfolders if not re.fullmatch(_NO_NODE, path.name)]
    if len(nodes) < 2:
        return None

    parts_at: dict[Path, list[Path]] = {}
    for node in nodes:
        location = _save_on(node, tag)
        if location is None:
            continue
        inner_path = location.folder.relative_to(node)
        if inner_path not in parts_at:
            parts_at[inner_path] = _nodes_with_parts(nodes, inner_path)
        holders = parts_at[inner_path]
        if holders and holders[0] == node:  # only the first node is sure to have 'latest'
            return _joined(location, node, holders[1:])
    return None


def _save_on(node: Path, tag: str | None) -> Location | None:
    """The save that one node's folder leads to. The tag is looked for there, and beside its newest save."""
    try:
        if tag is not None and folder.is_tag_folder(node / tag):
            return folder.locate(node, tag)
        newest = folder.locate(node, None)
        if tag is None:
            return newest
        return folder.locate(newest.save, tag) if newest.save else None
    except CheckpointError:
        return None


def _nodes_with_parts(nodes: Sequence[Path], inner_path: Path) -> list[Path]:
    """Those with a part of one save at this path, the first rank's first. Empty if they hold saves of their own."""
    holders = [node for node in nodes if folder.is_tag_folder(node / inner_path)]
    if len(recognition.newest(holders)) < max(2, len(holders)):
        return []
    listings = {node: folder.list_files(node / inner_path) for node in holders}
    if sum(_FIRST_OPTIMIZER in listing.optimizers for listing in listings.values()) > 1:
        return []
    files = {node: _files_by_rank(listing) for node, listing in listings.items()}
    all_files = set[Hashable]().union(*files.values())
    one_has_all = all_files in files.values()
    if one_has_all and not _saves_on_each_node(listings[holders[0]]):
        return []
    return sorted(holders, key=lambda node: _lowest_ranks(listings[node]))


def _saves_on_each_node(listing: folder.Listing) -> bool:
    """Whether the job's config says so. At stage 0 every node then has a whole save."""
    if not listing.models:
        return False
    try:
        state = torch_read.load(listing.models[min(listing.models)])
    except CheckpointError:
        return False
    config = run_state.config_of(state) if isinstance(state, dict) else {}
    return run_state.section(config, "checkpoint").get("use_node_local_storage") is True


def _generator_ranks(listing: folder.Listing) -> list[int]:
    """The ranks whose generators a wrapper saved beside the tag folder. At stage 0 nothing else tells nodes apart."""
    names = [path.name for path in folders.entries(listing.folder.parent) if generator_files.is_generator_file(path)]
    return sorted(int(number) for name in names for number in re.findall(r"\d+", name))


def _files_by_rank(listing: folder.Listing) -> set[Hashable]:
    return {*(path.name for path in listing.paths), *_generator_ranks(listing)}


def _lowest_ranks(listing: folder.Listing) -> tuple[object, ...]:
    """A key by which the node of rank 0 comes first."""
    has_no_model_file = not listing.models and not listing.stage3_models
    has_no_marker = not folders.is_file(listing.folder.parent / folder.LATEST)
    ranks = (sorted(listing.optimizers), sorted(listing.models), _generator_ranks(listing))
    return has_no_model_file, has_no_marker, ranks


def _joined(first: Location, first_node: Path, other_nodes: Sequence[Path]) -> Location:
    others = []
    for node in other_nodes:
        save = node / first.save.relative_to(first_node) if first.save else None
        others.append(Location(node / first.folder.relative_to(first_node), save))
    names = [node.name for node in (first_node, *other_nodes)]
    note = Note.of("save-spread-over-nodes", nodes=names, folder=first.folder)
    return replace(first, other_nodes=tuple(others), gathered_in=first_node.parent, note=note)
