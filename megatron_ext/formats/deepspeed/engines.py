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
class _Glimpse:
    """What a save's first files show."""

    step: int | None
    world: tuple[object, object]  # the DP and model-parallel sizes
    content: list[tuple[int, int | None]]  # the size and CRC of each storage


def _glimpse(tag_folder: Path) -> _Glimpse | None:
    """None for a universal checkpoint, and for files that cannot be read."""
    try:
        listing = folder.list_files(tag_folder)
        model_files = listing.models or listing.stage3_models
        if not model_files or (tag_folder / "zero").is_dir():
            return None
        saved = [torch_read.load(files[min(files)]) for files in (model_files, listing.optimizers) if files]
    except CheckpointError:
        return None
    if not isinstance(saved[0], dict):
        return None
    content = [(view.storage.nbytes, view.storage.crc) for view, _ in walk(saved) if isinstance(view, View)]
    world = (saved[0].get("dp_world_size"), saved[0].get("mp_world_size"))
    return _Glimpse(run_state.step_of(saved[0]), world, content)


def _is_other_engine(own: Path, other: Path) -> bool:
    """Accelerate numbers its engines. Under other tags, an engine is other content that one job saved at one step."""
    if re.fullmatch(_ACCELERATE_TAG, own.name) and re.fullmatch(_ACCELERATE_TAG, other.name):
        return True
    if re.search(_STEP_IN_TAG, own.name) and re.search(_STEP_IN_TAG, other.name):
        stems = [re.sub(_STEP_IN_TAG, "", path.name) for path in (own, other)]
        if stems[0] == stems[1] or not all(stems):  # another step of the run, or a copy of this one
            return False
    ours, theirs = _glimpse(own), _glimpse(other)
    if ours is None or theirs is None:
        return False
    return (ours.step, ours.world) == (theirs.step, theirs.world) and ours.content != theirs.content


def unchosen(path: Path, tag: str | None, location: Location) -> tuple[str, ...]:
    """The tags of the engines saved along with the one at `location`, unless the user's `path` or `tag` chose it."""
    is_chosen = tag is not None or path.samefile(location.folder)
    if is_chosen or location.save != location.folder.parent:
        return ()
    siblings = [path for path in folders.entries(location.folder.parent) if path != location.folder]
    tags = [path for path in siblings if not path.name.startswith(".") and folder.is_tag_folder(path)]
    return tuple(path.name for path in tags if _is_other_engine(location.folder, path))
