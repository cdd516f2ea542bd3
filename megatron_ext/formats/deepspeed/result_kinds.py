"""Each kind of result that we write: how to know an earlier one, what belongs to it, and what would shadow it."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from megatron_ext.core.plan import ResultKind
from megatron_ext.formats.deepspeed import folder
from megatron_ext.storage import folders
from megatron_ext.trainers.model_folder import ADAPTER_FILES, WEIGHT_FILES
from megatron_ext.trainers.wrappers import recognition

# Patterns for whole paths inside a tag folder.
_TAG_FILES = rf"{folder.ANY_FILE}|configs/[^/]+\.(ya?ml|json)"
_UNIVERSAL_FILES = r"zero/([^/]+/)?[^/]+\.pt|megatron_ext\.json"
_KEPT_WRAPPER_FILES = rf"wrapper/({recognition.ALL_FILES}|latest|zero_to_\w+\.py)"

_FURTHER_ACCELERATE_TAGS = r"pytorch_model_\d+"  # one for each engine after the first


def save_directory(files: Collection[str]) -> ResultKind:
    """What a save directory of these files replaces.

    That is its tag folders and their markers, with the files of Trainer or Accelerate if the result has them.
    """
    tags = _tags_among(files)
    wrapper_files = [name for name in recognition.TELLTALE_FILES if name in files]

    def is_in(path: Path) -> bool:
        if not all(folders.is_file(path / name) for name in wrapper_files):
            return False
        if any(_has_universal_state(path / tag) for tag in tags):
            return False
        return any(_is_native_tag_folder(entry) for entry in folders.entries(path))

    any_tag = "|".join(map(re.escape, tags))
    own_files = [rf"({any_tag})/({_TAG_FILES})", r"latest_checkpointed_iteration\.txt"]
    shadows = [folder.ANY_FILE, folder.LATEST_UNIVERSAL, rf"({any_tag})/({_UNIVERSAL_FILES})"]
    if wrapper_files:
        name = "checkpoint folder of the same trainer"
        own_files.append(recognition.STATE_FILES)
        shadows += [WEIGHT_FILES, ADAPTER_FILES, _FURTHER_ACCELERATE_TAGS]
    else:
        name = "save directory of the same trainer"
        shadows += map(re.escape, recognition.TELLTALE_FILES)
    return ResultKind(name, is_in, own_files="|".join(own_files), shadows="|".join(shadows))


def _tags_among(files: Collection[str]) -> list[str]:
    """The folders that hold rank files."""
    tags = set()
    for path in files:
        top_folder, _, inside = path.partition("/")
        if re.fullmatch(folder.ANY_FILE, inside):
            tags.add(top_folder)
    return sorted(tags)


def _has_universal_state(path: Path) -> bool:
    return folders.exists(path / folder.UNIVERSAL_STATE)


def _is_native_tag_folder(path: Path) -> bool:
    return folder.is_tag_folder(path) and not _has_universal_state(path)


def universal_checkpoint(files: Collection[str]) -> ResultKind:
    """What a universal checkpoint replaces: a tag folder of whole tensors, whichever files the new one has."""
    return ResultKind(
        "universal checkpoint",
        _holds_universal_checkpoint,
        own_files=f"{_TAG_FILES}|{_UNIVERSAL_FILES}|{_KEPT_WRAPPER_FILES}",
        own_folders=("wrapper", "configs"),
    )


def _holds_universal_checkpoint(path: Path) -> bool:
    """An ordinary save's optimizer files beside the whole tensors would be read instead."""
    return folders.is_file(path / folder.UNIVERSAL_STATE) and not folders.matching(path, "*optim_states.pt")
