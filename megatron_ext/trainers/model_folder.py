"""A folder of a model's weights alone, under transformers' file names, with a config.json or without."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron_ext.containers import weight_files
from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.checkpoint import Checkpoint, Location, ModelConfig, NothingNative, Outline
from megatron_ext.core.dtypes import FLOAT32, DType, is_float
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, Replicas, cast_value
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.plan import Plan, ResultKind
from megatron_ext.core.tensors import Tensor
from megatron_ext.options import PathLike
from megatron_ext.storage import folders, hub
from megatron_ext.storage.files import read_json
from megatron_ext.storage.remote import as_path

CONFIG = "config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# Patterns for whole file names.
_SHARD_AND_SUFFIX = r"(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
WEIGHT_FILES = rf"(pytorch_)?model{_SHARD_AND_SUFFIX}"
_ADAPTER_WEIGHT_FILES = rf"adapter_model{_SHARD_AND_SUFFIX}"
ADAPTER_FILES = rf"{_ADAPTER_WEIGHT_FILES}|adapter_config\.json"
_ANY_WEIGHT_FILES = rf"{WEIGHT_FILES}|{_ADAPTER_WEIGHT_FILES}|.*\.(safetensors|gguf)(\.index\.json)?"
TOKENIZER_FILES = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|(tokenizer|spiece|tiktoken)\.model|(vocab|merges)\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates(/[^/]+\.jinja)?"
)
_TRAINING_CHECKPOINT_GLOBS = ("latest", "*_states.pt", "zero/optimizer_state.pt")


def holds_weights(path: Path) -> bool:
    """Whether a file, by its name, holds a model's or an adapter's weights, or is their index."""
    return re.fullmatch(_ANY_WEIGHT_FILES, path.name) is not None


def read(format_name: str, path: Path, check_crc: bool) -> Checkpoint[NothingNative]:
    """The tensors of a file or a folder, as a checkpoint that no run saved."""
    weights = weight_files.read_all(path, check_crc)
    parameters = {name: _weight_alone(tensor) for name, tensor in weights.tensors.items()}
    objects = {name: value for name, value in weights.objects.items() if value is not None}
    outline = Outline(order=tuple(parameters), objects=dict.fromkeys(objects, False), object_values=objects)
    return Checkpoint(
        format_name,
        Location(path),
        NothingNative(),
        files=tuple(weights.files),
        parameters=parameters,
        outline=outline,
        is_run=False,
    )


def _weight_alone(tensor: Tensor) -> Parameter:
    return Parameter(Kind.UNTRAINED, Opaque((tensor.shape,)), {WEIGHT: Replicas.of({WHOLE: tensor})})


def find_config(checkpoint: Checkpoint, given: PathLike | None, base: PathLike | None) -> Path | None:
    """The config.json that describes the model.

    It is the user's, else the one that the Trainer or an import left with the checkpoint, else the base model's.
    """
    if given is not None:
        path = hub.locate(given, weights=False)
        if folders.is_folder(path):
            return path / CONFIG
        return path
    if checkpoint.is_run and checkpoint.config and checkpoint.config.files:
        return checkpoint.config.files[0]
    for folder in (checkpoint.location.folder, checkpoint.location.save, base_folder(base)):
        if folder is not None and folders.is_file(folder / CONFIG):
            return folder / CONFIG
    return None


def base_config(checkpoint: Checkpoint, given: PathLike | None, base: PathLike) -> Path | None:
    """The config.json that describes the base model's files: its own, else the one that describes the run's model."""
    folder = base_folder(base)
    if folder is not None and folders.is_file(folder / CONFIG):
        return folder / CONFIG
    return find_config(checkpoint, given, None)


def base_folder(base: PathLike | None) -> Path | None:
    """Where the config and the tokenizer of the base model are."""
    if base is None:
        return None
    path = as_path(base)
    if re.fullmatch(WEIGHT_FILES, path.name) or path.name.endswith(".json"):  # its one file, or the index of several
        return path.parent
    return path


def entries(checkpoint: Checkpoint, dtype: DType) -> dict[str, Entry]:
    """The tensors to write, each from its most precise state, in the order of the model's state_dict."""
    by_owner = {}
    for name, parameter in checkpoint.parameters.items():
        value = cast_value(parameter.value(parameter.best), _written_dtype(parameter, dtype), name)
        by_owner[name] = Entry(value, parameter.placement)
    return {name: by_owner[checkpoint.aliases.get(name, name)] for name in checkpoint.state_dict_names()}


def _written_dtype(parameter: Parameter, requested: DType) -> DType:
    """Integers and packed bytes keep their type. So does float64 when full precision is asked for."""
    saved = parameter.dtype(parameter.best)
    if parameter.packed or not is_float(saved):
        return saved
    if requested == FLOAT32 and saved.itemsize > FLOAT32.itemsize:
        return saved
    return requested


def precision_note(checkpoint: Checkpoint, dtype: DType) -> list[Note]:
    """Tells of weights that are written as float32, yet were saved with less precision."""
    if dtype != FLOAT32:
        return []
    weight_count = 0
    narrow_names = []
    for name, parameter in checkpoint.parameters.items():
        if parameter.kind == Kind.BUFFER or not parameter.holds_numbers:
            continue
        weight_count += 1
        if parameter.dtype(parameter.best).itemsize < FLOAT32.itemsize:
            narrow_names.append(name)
    if not narrow_names:
        return []
    if len(narrow_names) == weight_count:
        return [Note.of("whole-model-only-16-bit")]
    return [Note.of("some-weights-only-16-bit", names=narrow_names)]


def lay_out(named: Mapping[str, Entry], container: str, max_shard_bytes: int, plan: Plan) -> None:
    """Adds the weight files to a plan, and says what they replace."""
    weight_files.write(plan, named, container, max_shard_bytes)
    plan.replaces = exported_model


def exported_model(files: Collection[str]) -> ResultKind:
    """What a model's folder of these files replaces: weights under transformers' file names."""
    shadows = [ADAPTER_FILES]
    if any(re.fullmatch(TOKENIZER_FILES, name) for name in files):  # the files of two tokenizers would be mixed
        shadows.append(TOKENIZER_FILES)
    if CONFIG in files:  # another model's token ids would stay in force
        shadows.append(r"generation_config\.json")
    return ResultKind("exported model", _holds_exported_model, own_files=WEIGHT_FILES, shadows="|".join(shadows))


def _holds_exported_model(folder: Path) -> bool:
    """Weight files that lie in a training checkpoint belong to that."""
    if any(folders.matching(folder, glob) for glob in _TRAINING_CHECKPOINT_GLOBS):
        return False
    return any(re.fullmatch(WEIGHT_FILES, path.name) for path in folders.entries(folder))


def with_config(checkpoint: Checkpoint, given: PathLike | None) -> Checkpoint:
    """With the config.json that describes its model: the user's, or else one that lies with the save."""
    path = find_config(checkpoint, given, None)
    if path is None:
        return checkpoint
    return replace(checkpoint, config=ModelConfig((path,), partial(read_json, path)))
