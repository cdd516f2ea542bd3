"""A folder of a model's weights alone, under transformers' file names, with a config.json or without."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from megatron_ext.containers import weight_files
from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.checkpoint import Checkpoint, Location, NothingNative, Outline
from megatron_ext.core.dtypes import FLOAT32, DType, is_float
from megatron_ext.core.errors import some
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, Replicas, cast_value
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.plan import Plan, ResultKind
from megatron_ext.options import PathLike
from megatron_ext.storage import folders, hub

CONFIG = "config.json"
_SHARD = r"(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
WEIGHT_FILES = rf"(pytorch_)?model{_SHARD}"
ADAPTER_FILES = rf"adapter_model{_SHARD}|adapter_config\.json"
TOKENIZER_FILES = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|(tokenizer|spiece|tiktoken)\.model|(vocab|merges)\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates(/[^/]+\.jinja)?"
)


def read(format_name: str, path: Path, check_crc: bool) -> Checkpoint[NothingNative]:
    """The tensors of a file or a folder, as a checkpoint that no run saved."""
    tensors, others, files = weight_files.read_all(path, check_crc)
    parameters = {
        name: Parameter(Kind.UNTRAINED, Opaque((tensor.shape,)), {WEIGHT: Replicas.of({WHOLE: tensor})})
        for name, tensor in tensors.items()
    }
    objects = {name: value for name, value in others.items() if value is not None}
    outline = Outline(order=tuple(parameters), objects=dict.fromkeys(objects, False), object_values=objects)
    return Checkpoint(
        format_name,
        Location(path),
        NothingNative(),
        files=tuple(files),
        parameters=parameters,
        outline=outline,
        is_run=False,
    )


def find_config(checkpoint: Checkpoint, given: PathLike | None, base: PathLike | None) -> Path | None:
    """The user's, else the one that the Trainer or an import left with the checkpoint, else the base model's."""
    if given is not None:
        path = hub.locate(given, weights=False)
        return path / CONFIG if path.is_dir() else path
    base_path = None if base is None else Path(base)
    if base_path and base_path.name.endswith(".json"):  # the index of a sharded model
        base_path = base_path.parent
    folders = (checkpoint.location.folder, checkpoint.location.save, base_path)
    return next((folder / CONFIG for folder in folders if folder and (folder / CONFIG).is_file()), None)


def entries(checkpoint: Checkpoint, dtype: DType) -> dict[str, Entry]:
    """In the order of the model's state_dict. Integers, packed bytes and float64 (as float32) keep their type."""
    own = {}
    for name, parameter in checkpoint.parameters.items():
        held = parameter.dtype(parameter.best)
        keeps = parameter.packed or not is_float(held) or (dtype == FLOAT32 and held.itemsize > 4)
        own[name] = Entry(
            cast_value(parameter.value(parameter.best), held if keeps else dtype, name), parameter.placement
        )
    return {name: own[checkpoint.aliases.get(name, name)] for name in checkpoint.state_dict_names()}


def precision_note(checkpoint: Checkpoint, dtype: DType) -> list[str]:
    kept = {n: p for n, p in checkpoint.parameters.items() if p.kind != Kind.BUFFER and p.holds_numbers}
    narrow = [name for name, parameter in kept.items() if parameter.dtype(parameter.best).itemsize < 4]
    if dtype != FLOAT32 or not narrow:
        return []
    return [f"Only 16-bit values exist for {'the whole model' if len(narrow) == len(kept) else some(narrow)}."]


def lay_out(named: Mapping[str, Entry], container: str, max_shard_bytes: int, plan: Plan) -> None:
    """Adds the weight files to a plan, and says what they replace."""
    weight_files.write(plan, named, container, max_shard_bytes)
    plan.replaces = exported_model


def _is_training_checkpoint(path: Path) -> bool:
    return any(any(path.glob(sign)) for sign in ("latest", "*_states.pt", "zero/optimizer_state.pt"))


def exported_model(files: Collection[str]) -> ResultKind:
    """Weights under transformers' file names. Those that lie in a training checkpoint belong to that."""

    def is_in(path: Path) -> bool:
        if _is_training_checkpoint(path):
            return False
        return any(re.fullmatch(WEIGHT_FILES, entry.name) for entry in folders.entries(path))

    shadows = [ADAPTER_FILES]
    if any(re.fullmatch(TOKENIZER_FILES, name) for name in files):  # the files of two tokenizers would be mixed
        shadows.append(TOKENIZER_FILES)
    if "config.json" in files:  # another model's token ids would stay in force
        shadows.append(r"generation_config\.json")
    return ResultKind("exported model", is_in, WEIGHT_FILES, "|".join(shadows))
