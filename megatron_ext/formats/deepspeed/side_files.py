"""What lies around the rank files, and how it gets into the target: markers, configs, and a wrapper's files."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from megatron_ext.core import output
from megatron_ext.core.checkpoint import Edited, Location, Wrapper
from megatron_ext.core.notes import Note
from megatron_ext.core.plan import Plan
from megatron_ext.formats.deepspeed import folder, result_kinds, run_state, write_neox_configs
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, is_adopted
from megatron_ext.formats.deepspeed.ranks import CONFIGS
from megatron_ext.storage import folders
from megatron_ext.storage.files import copy_file, read_text
from megatron_ext.trainers import model_folder
from megatron_ext.trainers.megatron.model import DEEPSPEEDAI
from megatron_ext.trainers.wrappers import generator_files, recognition

# These look for the tag folder by its name.
FIXED_TAGS: dict[Wrapper | None, str] = {Wrapper.ACCELERATE: "pytorch_model", Wrapper.LIGHTNING: "checkpoint"}
ITERATION_FILE = "latest_checkpointed_iteration.txt"  # Megatron's own marker
MANIFEST = "megatron_ext.json"
SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")  # DeepSpeed copies them into the save directory
_PARTS_OF_CHECKPOINT = (folder.UNIVERSAL_TENSORS, folder.SWAPPED_TENSORS, MANIFEST)

_CopiesByName = dict[str, list[Path]]  # the file of each node that has one


def wrapper_tag(location: Location) -> str:
    """The name by which a wrapper looks for the tag folder. A universal folder keeps it with the wrapper's files."""
    save = location.save
    if save is not None and save.parent == location.folder:
        return read_text(save / folder.LATEST).strip()
    return location.folder.name


def wrapper_tag_of(checkpoint: DeepSpeedCheckpoint) -> str:
    """The same for a checkpoint, which another trainer may have saved."""
    if not is_adopted(checkpoint):
        return wrapper_tag(checkpoint.location)
    if checkpoint.wrapper in FIXED_TAGS:
        return FIXED_TAGS[checkpoint.wrapper]
    return f"global_step{checkpoint.progress.step or 0}"


def wrapper(location: Location) -> Wrapper | None:
    """The library that made the save directory, if one did."""
    if location.save is None:
        return None
    if recognised := recognition.wrapper_of(location.save):
        return recognised
    if wrapper_tag(location) == FIXED_TAGS[Wrapper.LIGHTNING]:
        return Wrapper.LIGHTNING
    return None


def _files_to_carry(paths: Iterable[Path]) -> list[Path]:
    """The files at and under the paths, less other saves and our own unfinished work."""
    files = []
    for path in paths:
        if not recognition.is_work_file(path.name) and not folder.is_save(path):
            files += folders.files_under(path)
    return files


def in_tag_folder(location: Location) -> dict[str, Path]:
    """The files in the tag folder that are not the checkpoint's own, by their names there."""
    return {name: paths[0] for name, paths in _in_tag_folders(location).items()}


def in_save_directory(location: Location) -> dict[str, Path]:
    """The files beside the tag folder that go along with it, by their names in the save directory."""
    return {name: paths[0] for name, paths in _in_save_directories(location).items()}


def all_paths(location: Location) -> list[Path]:
    """The files of `in_tag_folder` and of `in_save_directory`."""
    return [*in_tag_folder(location).values(), *in_save_directory(location).values()]


def copies(location: Location) -> dict[Path, Path]:
    """Each file of a later node that an earlier one has too, with the file that is carried in its place."""
    originals = {}
    for original, *later in (*_in_tag_folders(location).values(), *_in_save_directories(location).values()):
        originals.update(dict.fromkeys(later, original))
    return originals


def _in_tag_folders(location: Location) -> _CopiesByName:
    files: _CopiesByName = {}
    for part in location.parts:
        others = [path for path in folder.list_files(part.folder).others if path.name not in _PARTS_OF_CHECKPOINT]
        if location.file and not location.save:  # it may lie in any folder, among files that have nothing to do with it
            others = [path for path in others if path.name == CONFIGS]
        _add_copies(files, _files_to_carry(others), part.folder)
    return files


def _in_save_directories(location: Location) -> _CopiesByName:
    """A wrapper's folder belongs to one save. Any other save directory is shared, and only scripts are taken."""
    files: _CopiesByName = {}
    is_wrapped = wrapper(location) is not None
    for part in location.parts:
        if part.save is None:
            continue
        entries = folders.entries(part.save)
        if is_wrapped:
            paths = _files_to_carry(path for path in entries if not path.name.startswith(folder.LATEST))
        else:
            paths = [path for path in entries if path.name in SCRIPTS and folders.is_file(path)]
        _add_copies(files, paths, part.save)
    return files


def _add_copies(files: _CopiesByName, paths: Iterable[Path], root: Path) -> None:
    for path in paths:
        files.setdefault(path.relative_to(root).as_posix(), []).append(path)


def copy_tag_folder(
    plan: Plan, checkpoint: DeepSpeedCheckpoint, prefix: str, leaving_out: Collection[Path] = ()
) -> None:
    """Plans the files of `in_tag_folder`, each under `prefix`. GPT-NeoX's configs are brought up to date."""
    for name, path in in_tag_folder(checkpoint.location).items():
        if name == f"{CONFIGS}/{path.name}" and path.suffix in write_neox_configs.SUFFIXES:
            plan.write(prefix + name, write_neox_configs.updated(read_text(path), checkpoint))
        elif path not in leaving_out:
            _carry(plan, checkpoint, prefix + name, path)


def _carry(plan: Plan, checkpoint: DeepSpeedCheckpoint, name: str, path: Path) -> None:
    """Plans a copy of a side file, or the text that an edit has given it."""
    if path in checkpoint.rewritten_files:
        plan.write(name, checkpoint.rewritten_files[path])
    else:
        copy_file(plan, name, path)


def write(plan: Plan, checkpoint: DeepSpeedCheckpoint, tag: str, rewritten: Mapping[str, str]) -> list[Note]:
    """Completes a save directory around its rank files. `rewritten` has new text for some of its files."""
    stale = _stale_weight_files(checkpoint)
    if checkpoint.is_run:
        copy_tag_folder(plan, checkpoint, f"{tag}/", leaving_out=stale)
    _copy_save_directory(plan, checkpoint, rewritten, leaving_out=stale)
    write_markers(plan, checkpoint, tag)
    return [Note.of("stale-weight-file-left-out", name=path.name) for path in stale]


def _stale_weight_files(checkpoint: DeepSpeedCheckpoint) -> list[Path]:
    """Further copies of the model, such as Trainer's model.safetensors, which an edit has not reached."""
    if not checkpoint.is_run or checkpoint.edited != Edited.MODEL:
        return []
    return [path for path in all_paths(checkpoint.location) if model_folder.holds_weights(path)]


def _copy_save_directory(
    plan: Plan, checkpoint: DeepSpeedCheckpoint, rewritten: Mapping[str, str], leaving_out: Collection[Path]
) -> None:
    files = in_save_directory(checkpoint.location)
    generators = [path for name, path in files.items() if name == path.name and generator_files.is_generator_file(path)]
    generator_files.write(plan, generators, checkpoint.topology.gpus)
    for name, path in files.items():
        if name in rewritten:
            plan.write(name, rewritten[name])
        elif path not in generators and path not in leaving_out:
            _carry(plan, checkpoint, name, path)


def write_markers(plan: Plan, checkpoint: DeepSpeedCheckpoint, tag: str) -> None:
    """Plans what leads a loader to the tag folder, and says what the save directory replaces."""
    plan.replaces = result_kinds.save_directory
    if _needs_iteration_file(checkpoint):
        step = run_state.step_of(checkpoint.native.run) or 0
        plan.write(ITERATION_FILE, str(step))
        plan.markers.append(ITERATION_FILE)
    plan.add(folder.LATEST, output.literal(os.fsencode(tag)))
    plan.markers.append(folder.LATEST)


def _needs_iteration_file(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether the source had one, or the trainer is one that writes it."""
    save = checkpoint.location.save
    if save is not None and folders.is_file(save / ITERATION_FILE):
        return True
    model = checkpoint.native.model
    return model is not None and model.trainer == DEEPSPEEDAI and bool(checkpoint.native.ranks)
