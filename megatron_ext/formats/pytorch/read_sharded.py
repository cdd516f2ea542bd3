"""Finds the model and the optimizer among the keys of a DCP folder. Where they lie was the job's own choice."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from megatron_ext.containers.dcp import read as dcp
from megatron_ext.containers.dcp.index_read import KeyPath
from megatron_ext.containers.dcp.read import Chunked
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.tensors import Tensor
from megatron_ext.formats.pytorch import nesting
from megatron_ext.formats.pytorch.layout import Form, Keys, TorchLayout
from megatron_ext.formats.pytorch.saved import Saved, SavedOptimizer
from megatron_ext.models import module_state
from megatron_ext.trainers.peft import names as peft_names
from megatron_ext.trainers.wrappers import schedulers

Entries = dict[KeyPath, Any]  # a Chunked for each tensor

_GROUPS = "param_groups"
_USUAL_MODEL_KEYS = ("model", "state_dict", "module")
_SCHEDULER_KEYS = ("scheduler", "lr_scheduler")
_SHARDED_BY_RANK = re.compile(r".*/shard_[\d.]+_[\d.]+")


def _entries(folder: dcp.Folder) -> Entries:
    entries: Entries = {}
    for key in folder.keys():  # noqa: SIM118
        is_tensor = key in folder.index.tensors
        path = folder.path_of(key) if folder.index.paths else _split_by_text(key)
        entries[path] = folder.tensor(key) if is_tensor else folder.blob(key)
    return entries


def _split_by_text(key: str) -> KeyPath:
    """For a writer that has recorded no paths. It serves the usual keys; any other stays in one piece."""
    if match := re.fullmatch(r"(optim\w*)\.state\.(.+)\.(\w+)", key):
        return (match[1], "state", match[2], match[3])
    if match := re.fullmatch(rf"(optim\w*)\.{_GROUPS}(?:\.(\d+)\.(\w+))?", key):
        return (match[1], _GROUPS, int(match[2]), match[3]) if match[2] else (match[1], _GROUPS)
    first, _, rest = key.partition(".")
    if rest and first in (*_USUAL_MODEL_KEYS, *_SCHEDULER_KEYS):
        return (first, rest)
    return (key,)


def _optimizer_paths(entries: Entries) -> dict[KeyPath, bool]:
    """Where each optimizer lies, and whether its dict was flattened before DCP saw it, as torchtitan's is."""
    paths = {}
    for path in entries:
        for depth, step in enumerate(path):
            if step == _GROUPS or str(step).startswith(f"{_GROUPS}."):
                paths[path[:depth]] = step != _GROUPS
    return dict(sorted(paths.items(), key=str))


def _with_views(entries: Entries) -> Entries:
    """With small tensors as a pickle has them."""
    return {path: value.as_view() if isinstance(value, Chunked) else value for path, value in entries.items()}


def _nested_optimizer(entries: Entries) -> SavedOptimizer:
    groups = nesting.nested(_with_views(nesting.below(entries, (_GROUPS,))))
    state = nesting.nested(nesting.below(entries, ("state",)))
    optimizer = SavedOptimizer.of({"state": state, _GROUPS: groups})
    members = {str(key): key for keys in optimizer.members for key in keys}  # DCP has made text of each position
    optimizer.entries = {members.get(str(key), key): entry for key, entry in optimizer.entries.items()}
    return optimizer


def _flat_optimizer(entries: Entries) -> SavedOptimizer:
    """Its keys are state.NAME.STATE and param_groups.NAME.SETTING. Parameters with equal settings make a group."""
    optimizer = SavedOptimizer({}, [], [], is_in_order=False)
    settings_by_name: dict[str, dict[str, Any]] = {}
    for (key, *_), value in entries.items():
        section, _, rest = str(key).partition(".")
        name, _, last = rest.rpartition(".")
        if section == _GROUPS:
            settings_by_name.setdefault(name, {})[last] = value.as_view() if isinstance(value, Chunked) else value
        else:
            optimizer.entries.setdefault(name, {})[last] = value
    for name, settings in settings_by_name.items():
        settings.pop("param_names", None)
        if settings not in optimizer.settings:
            optimizer.settings.append(settings)
            optimizer.members.append([])
        optimizer.members[optimizer.settings.index(settings)].append(name)
    return optimizer


def _model_path(entries: Entries, trained: Collection[object], folder: Path) -> KeyPath:
    """The dict that has the optimizer's names. Without those it is 'model', or else the one with most values."""
    names = {*trained, *(peft_names.name_in_file(name) for name in trained if isinstance(name, str))}
    numel_by_path: Counter[KeyPath] = Counter()
    for path, value in entries.items():
        if isinstance(value, Tensor) and (not names or path[-1] in names):
            numel_by_path[path[:-1]] += value.numel
    if not numel_by_path:
        raise CheckpointError(f"{folder} holds no model. Give the folder that has the model's weights too.")
    if not names and Keys.model in numel_by_path:
        return Keys.model

    most_numel = max(numel_by_path.values())
    candidates = [path for path, numel in numel_by_path.items() if numel == most_numel]
    if len(candidates) > 1:
        candidates = [path for path in candidates if not path or path[-1] in _USUAL_MODEL_KEYS] or candidates
    if len(candidates) > 1:
        keys = some(".".join(map(str, path)) for path in candidates)
        raise CheckpointError(f"{folder} has a model under each of {keys}. Save the trained one under 'model'.")
    return candidates[0]


def _take_model(saved: Saved, entries: Entries, model_path: KeyPath) -> Entries:
    """Gives the entries that are left. At the top of the dict, only tensors count as the model's."""
    rest = {}
    lists: dict[str, Entries] = {}  # those in a module's extra state that DCP has opened
    for path, value in entries.items():
        inside = path[len(model_path) :]
        is_tensor = isinstance(value, Chunked)
        is_models = path[: len(model_path)] == model_path if model_path else is_tensor and len(path) == 1
        name = ".".join(map(str, inside))
        list_depth = next((depth for depth, step in enumerate(inside) if isinstance(step, int)), 0)
        if not is_models:
            rest[path] = value
        elif list_depth and module_state.is_module_state(name):
            lists.setdefault(".".join(map(str, inside[:list_depth])), {})[inside[list_depth:]] = value
        elif is_tensor:
            saved.tensors[name] = value
            if value.chunk_count > 1:
                saved.sharded.add(name)
        else:
            saved.take_object(name, value)
    for name, items in lists.items():
        saved.take_object(name, nesting.nested(_with_views(items)))
    return rest


def _scheduler_path(entries: Entries, beside: KeyPath) -> KeyPath | None:
    for parent in (beside, ()):
        for key in _SCHEDULER_KEYS:
            if nesting.below(entries, (*parent, key)):
                return (*parent, key)
    return None


def _without(entries: Mapping[KeyPath, Any], prefix: KeyPath) -> Entries:
    return {path: value for path, value in entries.items() if path[: len(prefix)] != prefix}


def read(paths: list[Path], check_crc: bool) -> Saved:
    """The save in one DCP folder, or in one for the model and one for the optimizer."""
    dcp_folders = [dcp.Folder(path, check_crc) for path in paths]
    if any(map(_SHARDED_BY_RANK.fullmatch, dcp_folders[0].index.blobs)):
        raise CheckpointError(f"{paths[0]} is Megatron-Core's, and lacks its metadata.json. Copy all of the folder.")
    entries: Entries = {}
    for folder in dcp_folders:
        entries.update(_entries(folder))
    saved = Saved(TorchLayout(Form.SHARDED), [path for folder in dcp_folders for path in folder.files])
    saved.ranks = max(folder.ranks for folder in dcp_folders)

    optimizer_paths = _optimizer_paths(entries)
    for path, is_flat in optimizer_paths.items():
        own = nesting.below(entries, path)
        own = {inside: value for inside, value in own.items() if re.match(rf"(state|{_GROUPS})\b", str(inside[0]))}
        saved.optimizers.append(_flat_optimizer(own) if is_flat else _nested_optimizer(own))
        for inside in own:
            del entries[(*path, *inside)]
    optimizer_path, is_flat = next(iter(optimizer_paths.items()), (Keys.optimizer, False))

    trained = [name for optimizer in saved.optimizers[:1] for names in optimizer.members for name in names]
    model_path = _model_path(entries, [name for name in trained if isinstance(name, str)], paths[0])
    entries = _take_model(saved, entries, model_path)

    further = {path: value for path, value in entries.items() if isinstance(value, Chunked) and value.chunk_count != 1}
    entries = _with_views({path: value for path, value in entries.items() if path not in further})
    scheduler_path = _scheduler_path(entries, optimizer_path[:-1])
    if scheduler_path:
        saved.scheduler = schedulers.as_before_dcp(nesting.nested(nesting.below(entries, scheduler_path)))
        entries = _without(entries, scheduler_path)
    saved.client_state = schedulers.as_before_dcp(nesting.nested(entries))

    keys = Keys(model_path, optimizer_path, scheduler_path or Keys.scheduler, is_flat)
    saved.layout = TorchLayout(Form.SHARDED, keys, further, tuple(dcp_folders[-1].files))
    return saved
