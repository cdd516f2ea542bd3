"""The files that go with a transformers model: tokenizer, chat templates, processor, code and generation settings."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.plan import Plan
from megatron_ext.options import PathLike
from megatron_ext.storage import hub
from megatron_ext.storage.files import copy_file, read_json, read_small

Files = dict[str, Path]  # by the names that they get
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
GENERATION = "generation_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_DEEPSPEED_SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")


def _matching(folder: Path, patterns: Iterable[str]) -> Files:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths if not path.name.startswith(".")}


def _own_code(settings: Path) -> Files:
    """The modules beside a config whose auto_map names classes of its own. It does not load without them."""
    if not settings.is_file() or not read_json(settings).get("auto_map"):
        return {}
    return {name: path for name, path in _matching(settings.parent, ["*.py"]).items() if name not in _DEEPSPEED_SCRIPTS}


def _tokenizer_in(folder: Path) -> Files:
    return _matching(folder, hub.TOKENIZER_FILES) | _own_code(folder / _TOKENIZER_CONFIG)


def _whole_tokenizer(path: Path) -> Files:
    """Only two kinds of file describe a tokenizer by themselves."""
    if path.suffix == ".json" and isinstance(read_json(path).get("model"), dict):
        return {"tokenizer.json": path}
    if path.suffix == ".model":
        return {"tokenizer.model": path}
    raise CheckpointError(
        f"{path} is not a whole tokenizer, as a tokenizer.json or a SentencePiece .model file is. "
        "Give --tokenizer the folder that holds all of the tokenizer's files."
    )


def _given_tokenizer(tokenizer: PathLike) -> Files:
    path = hub.locate(tokenizer, weights=False)
    files = _whole_tokenizer(path) if path.is_file() else _tokenizer_in(path)
    if path.name in files and (path.parent / _TOKENIZER_CONFIG).is_file():  # the file's special tokens are named there
        return _tokenizer_in(path.parent)
    if not files:
        raise CheckpointError(f"{tokenizer} holds no tokenizer files, such as tokenizer.json. Give a folder that does.")
    return files


def gather(tokenizer: PathLike | None, config: Path | None, trainer_folder: Path | None) -> Files:
    """The user's tokenizer, else the one that Trainer saved with the run, else the one beside the config."""
    files: Files = {}
    folders = [folder for folder in (config and config.parent, trainer_folder) if folder]
    for folder in folders:
        files |= _matching(folder, hub.PROCESSOR_FILES)
    if config:
        files |= _matching(config.parent, [GENERATION]) | _own_code(config)
    if tokenizer is not None:
        return files | _given_tokenizer(tokenizer)
    return files | next(filter(None, map(_tokenizer_in, reversed(folders))), {})


def _settings(files: Files, name: str) -> dict[str, Any]:
    return read_json(files[name]) if name in files else {}


def tokens(files: Files) -> dict[str, int]:
    """Every token's id. Empty where the vocabulary is in a file that we do not read, such as SentencePiece's."""
    if "tokenizer.json" in files:
        saved = read_json(files["tokenizer.json"])
        known = saved.get("model", {}).get("vocab", {})
        ids = dict(known) if isinstance(known, dict) else {entry[0]: number for number, entry in enumerate(known)}
        ids |= {added["content"]: added["id"] for added in saved.get("added_tokens", ())}
    elif "vocab.json" in files:
        ids = {token: number for token, number in read_json(files["vocab.json"]).items() if isinstance(number, int)}
    elif "vocab.txt" in files:
        lines = read_small(files["vocab.txt"]).splitlines()
        ids = {line.decode(errors="replace"): number for number, line in enumerate(lines)}
    else:
        return {}
    return ids | _added_tokens(files)


def _added_tokens(files: Files) -> dict[str, int]:
    by_id = _settings(files, _TOKENIZER_CONFIG).get("added_tokens_decoder", {})
    return _settings(files, "added_tokens.json") | {token["content"]: int(number) for number, token in by_id.items()}


def special_ids(files: Files) -> dict[str, int]:
    """The ids of the special tokens that the tokenizer names, by their keys in a config."""
    special: dict[str, Any] = {}
    for name in ("special_tokens_map.json", _TOKENIZER_CONFIG):
        special |= {key: value for key, value in _settings(files, name).items() if value}
    known = tokens(files) or _added_tokens(files)
    ids = {}
    for key in TOKEN_IDS:
        token = special.get(key.removesuffix("_id"))
        text = token.get("content") if isinstance(token, dict) else token
        if text in known:
            ids[key] = known[text]
    return ids


def with_ids(settings: Mapping[str, Any], ids: Mapping[str, int]) -> dict[str, Any]:
    """A list of ids stays if it holds the tokenizer's: chat models stop at any of several tokens."""
    result = dict(settings)
    for key, number in ids.items():
        if not isinstance(result.get(key), list) or number not in result[key]:
            result[key] = number
    return result


def write_json(plan: Plan, name: str, content: Mapping[str, Any]) -> None:
    plan.write(name, json.dumps(content, indent=2, sort_keys=True) + "\n")


def write(plan: Plan, files: Files, ids: Mapping[str, int]) -> None:
    """Copies the files. The generation settings get the tokenizer's `ids`."""
    for name, path in files.items():
        if name == GENERATION and ids:
            write_json(plan, name, with_ids(read_json(path), ids))
        else:
            copy_file(plan, name, path)
