"""Save directories that hold several models, each saved by an engine of its own under its own tag."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from megatron_ext.containers import torch_read
from megatron_ext.containers.records import walk
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed import folder, run_state
from megatron_ext.storage import folders

_ACCELERATE_TAG = r"pytorch_model(_\d+)?"
_STEP_IN_TAG = r"(?i)^\d+$|(global_)?(step|iter|epoch|checkpoint|ckpt)[-_=]?\d+"


@dataclass(frozen=True)
class _Occasion:
    """Which job saved a tag folder, and when, as far as its files tell."""

    step: int | None
    dp_world_size: object
    mp_world_size: object


@dataclass(frozen=True)
class _Fingerprint:
    """What a tag folder's first model file and first optimizer file show."""

    saved_at: _Occasion
    sizes_and_crcs: list[tuple[int, int | None]]  # of each storage


def other_engine_tags(path: Path, tag: str | None, location: Location) -> tuple[str, ...]:
    """The tags of the engines saved along with the one at `location`, unless the user's `path` or `tag` chose it."""
    is_chosen = tag is not None or location.file is not None or folders.is_same(path, location.folder)
    if is_chosen or location.save != location.folder.parent:
        return ()
    tags = []
    for sibling in folders.entries(location.folder.parent):
        if sibling == location.folder or sibling.name.startswith("."):
            continue
        if folder.is_tag_folder(sibling) and _are_two_engines(location.folder, sibling):
            tags.append(sibling.name)
    return tuple(tags)


def _are_two_engines(a: Path, b: Path) -> bool:
    """Accelerate numbers its engines. Under other tags, an engine is other content that one job saved at one step."""
    if re.fullmatch(_ACCELERATE_TAG, a.name) and re.fullmatch(_ACCELERATE_TAG, b.name):
        return True
    if _name_steps_of_one_model(a.name, b.name):
        return False
    first = _fingerprint(a)
    second = _fingerprint(b)
    if first is None or second is None:
        return False
    return first.saved_at == second.saved_at and first.sizes_and_crcs != second.sizes_and_crcs


def _name_steps_of_one_model(tag_a: str, tag_b: str) -> bool:
    """Whether one tag names another step of the same run (step5, step9), or a copy of it (step5, best_step5)."""
    if not re.search(_STEP_IN_TAG, tag_a) or not re.search(_STEP_IN_TAG, tag_b):
        return False
    rest_a = re.sub(_STEP_IN_TAG, "", tag_a)
    rest_b = re.sub(_STEP_IN_TAG, "", tag_b)
    return rest_a == rest_b or not rest_a or not rest_b


def _fingerprint(tag_folder: Path) -> _Fingerprint | None:
    """None for a universal checkpoint, and for files that cannot be read."""
    try:
        saved = [torch_read.load(path) for path in _first_files(tag_folder)]
    except CheckpointError:
        return None
    if not saved or not isinstance(saved[0], dict):
        return None
    state = saved[0]
    saved_at = _Occasion(run_state.step_of(state), state.get("dp_world_size"), state.get("mp_world_size"))
    storages = [value.storage for value, _ in walk(saved) if isinstance(value, View)]
    return _Fingerprint(saved_at, [(storage.nbytes, storage.crc) for storage in storages])


def _first_files(tag_folder: Path) -> list[Path]:
    """The first rank's model file, and its optimizer file if it has one. Nothing for a universal checkpoint."""
    listing = folder.list_files(tag_folder)
    model_files = listing.models or listing.stage3_models
    if not model_files or folders.is_folder(tag_folder / folder.UNIVERSAL_TENSORS):
        return []
    paths = [model_files[min(model_files)]]
    if listing.optimizers:
        paths.append(listing.optimizers[min(listing.optimizers)])
    return paths
