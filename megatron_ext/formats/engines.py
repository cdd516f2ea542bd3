"""Save directories that hold several models, each saved by an engine of its own under its own tag."""

from __future__ import annotations

import re
from pathlib import Path

from megatron_ext.containers import torch_read
from megatron_ext.errors import CheckpointError
from megatron_ext.formats import folder, run_state, weights
from megatron_ext.formats.folder import Location

_ACCELERATE_TAG = r"pytorch_model(_\d+)?"


def _trained(tag_folder: Path) -> tuple[object, object] | None:
    """The step of a save and the shapes that it trains. None if they cannot be read."""
    try:
        listing = folder.list_files(tag_folder)
        model_files = listing.models or listing.stage3_models
        state = torch_read.load(model_files[min(model_files)]) if model_files else None
    except CheckpointError:
        return None
    if not isinstance(state, dict):
        return None
    shapes = {name: shape for group in weights.shape_lists(state.get("param_shapes")) for name, shape in group.items()}
    return run_state.step_of(state), shapes or sorted(run_state.section(state, "module"))


def _is_other_engine(own: Path, other: Path) -> bool:
    """Accelerate numbers its engines. Under other tags, an engine is another model that was saved at the same step."""
    if re.fullmatch(_ACCELERATE_TAG, own.name) and re.fullmatch(_ACCELERATE_TAG, other.name):
        return True
    if re.sub(r"\d+", "", own.name) == re.sub(r"\d+", "", other.name):  # another step of the same run
        return False
    ours, theirs = _trained(own), _trained(other)
    return ours is not None and theirs is not None and ours[0] == theirs[0] and ours[1] != theirs[1]


def unchosen(path: Path, tag: str | None, location: Location) -> tuple[str, ...]:
    """The tags of the engines saved along with the one at `location`, unless the user's `path` or `tag` chose it."""
    is_chosen = tag is not None or path.samefile(location.folder)
    if is_chosen or location.save != location.folder.parent:
        return ()
    siblings = [path for path in folder.entries(location.folder.parent) if path != location.folder]
    tags = [path for path in siblings if not path.name.startswith(".") and folder.is_tag_folder(path)]
    return tuple(path.name for path in tags if _is_other_engine(location.folder, path))
