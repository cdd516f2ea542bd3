"""Each kind of result that we write: how to know an earlier one, what belongs to it, and what would shadow it.

Each function takes the paths of the files that are about to be written.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from megatron_ext.formats import folder
from megatron_ext.planner.plan import ResultKind

_SHARD = r"(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_WEIGHTS = rf"(pytorch_)?model{_SHARD}"
_ADAPTER = rf"adapter_model{_SHARD}|adapter_config\.json"
_TOKENIZER = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|(tokenizer|spiece|tiktoken)\.model|(vocab|merges)\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates(/[^/]+\.jinja)?"
)
_WRAPPER_SIGNS = ("trainer_state.json", "random_states_0.pkl")  # of Trainer, and of Accelerate
_WRAPPER_STATE = (
    r"trainer_state\.json|rng_state(_\d+)?\.pth|random_states_\d+\.pkl|(scheduler|scaler)\.pt"
    r"|(scheduler|sampler)(_\d+)?\.bin|custom_checkpoint_\d+\.pkl"
)
_TAG_FILES = rf"{folder.ANY_FILE}|configs/[^/]+\.(ya?ml|json)"
_UNIVERSAL_FILES = r"zero/([^/]+/)?[^/]+\.pt|megatron_ext\.json"
_UNIVERSAL_SIGN = "zero/optimizer_state.pt"


def _is_native_tag_folder(path: Path) -> bool:
    return folder.is_tag_folder(path) and not (path / _UNIVERSAL_SIGN).exists()


def save_directory(files: Collection[str]) -> ResultKind:
    """Tag folders and their markers, with the files of Trainer or Accelerate if the result has them."""
    in_folders = [name.partition("/") for name in files]
    tags = {top for top, _, rest in in_folders if re.fullmatch(folder.ANY_FILE, rest)}
    in_tag = "({})/".format("|".join(map(re.escape, sorted(tags))))
    wrapper_signs = [name for name in _WRAPPER_SIGNS if name in files]

    def is_in(path: Path) -> bool:
        if not all((path / name).is_file() for name in wrapper_signs):
            return False
        if any((path / tag / _UNIVERSAL_SIGN).exists() for tag in tags):
            return False
        return any(map(_is_native_tag_folder, folder.entries(path)))

    own_files = [rf"{in_tag}({_TAG_FILES})", r"latest_checkpointed_iteration\.txt"]
    shadows = [folder.ANY_FILE, "latest_universal", rf"{in_tag}({_UNIVERSAL_FILES})"]
    if not wrapper_signs:
        shadows += map(re.escape, _WRAPPER_SIGNS)
        return ResultKind("save directory of the same trainer", is_in, "|".join(own_files), "|".join(shadows))
    own_files.append(_WRAPPER_STATE)
    shadows += [_WEIGHTS, _ADAPTER, r"pytorch_model_\d+"]  # the last are Accelerate's further engines
    return ResultKind("checkpoint folder of the same trainer", is_in, "|".join(own_files), "|".join(shadows))


def universal_checkpoint(files: Collection[str]) -> ResultKind:
    """A tag folder of whole tensors. An ordinary save's optimizer files beside them would be read instead."""

    def is_in(path: Path) -> bool:
        return (path / _UNIVERSAL_SIGN).is_file() and not any(path.glob("*optim_states.pt"))

    in_wrapper = (
        rf"{_WRAPPER_STATE}|{_WEIGHTS}|{_ADAPTER}|{_TOKENIZER}|(generation_)?config\.json"
        r"|latest|training_args\.bin|zero_to_\w+\.py"
    )
    own_files = f"{_TAG_FILES}|{_UNIVERSAL_FILES}|wrapper/({in_wrapper})"
    return ResultKind("universal checkpoint", is_in, own_files, own_folders=("wrapper", "configs"))


def exported_model(files: Collection[str]) -> ResultKind:
    """Weights under transformers' file names. Those that lie in a training checkpoint belong to that."""

    def is_in(path: Path) -> bool:
        if folder.is_tag_folder(path) or (path / "latest").is_file():
            return False
        return any(re.fullmatch(_WEIGHTS, entry.name) for entry in folder.entries(path))

    shadows = [_ADAPTER]
    if any(re.fullmatch(_TOKENIZER, name) for name in files):  # the files of two tokenizers would be mixed
        shadows.append(_TOKENIZER)
    if "config.json" in files:  # another model's token ids would stay in force
        shadows.append(r"generation_config\.json")
    return ResultKind("exported model", is_in, _WEIGHTS, "|".join(shadows))
