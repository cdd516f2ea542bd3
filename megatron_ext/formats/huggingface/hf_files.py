"""The files that go with a transformers model: tokenizer, chat templates, processor, code and generation settings."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.plan import Plan
from megatron_ext.options import PathLike
from megatron_ext.storage import folders, hub
from megatron_ext.storage.files import copy_file, read_json
from megatron_ext.trainers.tokenizer_files import TOKENIZER_CONFIG, Files

GENERATION = "generation_config.json"
_DEEPSPEED_SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")


def _matching(folder: Path, patterns: Iterable[str]) -> Files:
    """The files in a folder that match any of these glob patterns, and are not hidden."""
    paths = []
    for pattern in patterns:
        paths += folders.matching(folder, pattern)
    files = {}
    for path in sorted(paths):
        if folders.is_file(path) and not path.name.startswith("."):
            files[path.relative_to(folder).as_posix()] = path
    return files


def _own_code(config: Path) -> Files:
    """The modules beside a config whose auto_map names classes of its own. It does not load without them."""
    if not folders.is_file(config) or not read_json(config).get("auto_map"):
        return {}
    modules = _matching(config.parent, ["*.py"])
    return {name: path for name, path in modules.items() if name not in _DEEPSPEED_SCRIPTS}


def _tokenizer_in(folder: Path) -> Files:
    return _matching(folder, hub.TOKENIZER_FILES) | _own_code(folder / TOKENIZER_CONFIG)


def _whole_tokenizer(path: Path) -> Files:
    """A tokenizer that is given as one file. Only two kinds of file describe one by themselves."""
    if path.suffix == ".json" and isinstance(read_json(path).get("model"), dict):
        return {"tokenizer.json": path}
    if path.suffix == ".model":
        return {"tokenizer.model": path}
    raise CheckpointError(
        f"{path} is not a whole tokenizer, as a tokenizer.json or a SentencePiece .model file is. "
        "Give --tokenizer the folder that holds all of the tokenizer's files."
    )


def _given_tokenizer(tokenizer: PathLike) -> Files:
    """The files of a tokenizer that is given as a file, a folder or a name on the hub."""
    path = hub.locate(tokenizer, weights=False)
    files = _whole_tokenizer(path) if folders.is_file(path) else _tokenizer_in(path)
    # The special tokens of a single file are named in the config beside it.
    if path.name in files and folders.is_file(path.parent / TOKENIZER_CONFIG):
        return _tokenizer_in(path.parent)
    if not files:
        raise CheckpointError(f"{tokenizer} holds no tokenizer files, such as tokenizer.json. Give a folder that does.")
    return files


def _saved_tokenizer(searched_folders: Iterable[Path]) -> Files:
    """The tokenizer in the first folder that has one."""
    for folder in searched_folders:
        if files := _tokenizer_in(folder):
            return files
    return {}


def gather(tokenizer: PathLike | None, config: Path | None, trainer_folder: Path | None) -> Files:
    """All files that go along with an exported model.

    The tokenizer is the user's, else the one that Trainer saved with the run, else the one beside the config.
    """
    source_folders = []  # the last one wins
    if config:
        source_folders.append(config.parent)
    if trainer_folder:
        source_folders.append(trainer_folder)

    files: Files = {}
    for folder in source_folders:
        files |= _matching(folder, hub.PROCESSOR_FILES)
    if config:
        files |= _matching(config.parent, [GENERATION])
        files |= _own_code(config)
    if tokenizer is None:
        files |= _saved_tokenizer(reversed(source_folders))
    else:
        files |= _given_tokenizer(tokenizer)
    return files


def with_ids(settings: Mapping[str, Any], ids: Mapping[str, int]) -> dict[str, Any]:
    """A config with the tokenizer's special ids.

    A list of ids stays if it holds the tokenizer's: chat models stop at any of several tokens.
    """
    updated = dict(settings)
    for key, number in ids.items():
        before = settings.get(key)
        if not isinstance(before, list) or number not in before:
            updated[key] = number
    return updated


def write_json(plan: Plan, name: str, content: Mapping[str, Any]) -> None:
    """Plans a JSON file, laid out as save_pretrained does it."""
    plan.write(name, json.dumps(content, indent=2, sort_keys=True) + "\n")


def write(plan: Plan, files: Files, ids: Mapping[str, int]) -> None:
    """Plans a copy of each file. The generation settings get the tokenizer's `ids`."""
    for name, path in files.items():
        if name == GENERATION and ids:
            write_json(plan, name, with_ids(read_json(path), ids))
        else:
            copy_file(plan, name, path)
