"""Each kind of result that we write: how to know an earlier one, what belongs to it, and what would shadow it.

Each function takes the paths of the files that are about to be written.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from megatron_ext.core.plan import ResultKind
from megatron_ext.formats.deepspeed import folder
from megatron_ext.storage import folders
from megatron_ext.trainers.model_folder import ADAPTER_FILES, TOKENIZER_FILES, WEIGHT_FILES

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
        return any(map(_is_native_tag_folder, folders.entries(path)))

    own_files = [rf"{in_tag}({_TAG_FILES})", r"latest_checkpointed_iteration\.txt"]
    shadows = [folder.ANY_FILE, "latest_universal", rf"{in_tag}({_UNIVERSAL_FILES})"]
    if not wrapper_signs:
        shadows += map(re.escape, _WRAPPER_SIGNS)
        return ResultKind("save directory of the same trainer", is_in, "|".join(own_files), "|".join(shadows))
    own_files.append(_WRAPPER_STATE)
    shadows += [WEIGHT_FILES, ADAPTER_FILES, r"pytorch_model_\d+"]  # the last are Accelerate's further engines
    return ResultKind("checkpoint folder of the same trainer", is_in, "|".join(own_files), "|".join(shadows))


def universal_checkpoint(files: Collection[str]) -> ResultKind:
    """A tag folder of whole tensors. An ordinary save's optimizer files beside them would be read instead."""

    def is_in(path: Path) -> bool:
        return (path / _UNIVERSAL_SIGN).is_file() and not any(path.glob("*optim_states.pt"))

    in_wrapper = (
        rf"{_WRAPPER_STATE}|{WEIGHT_FILES}|{ADAPTER_FILES}|{TOKENIZER_FILES}|(generation_)?config\.json"
        r"|latest|training_args\.bin|zero_to_\w+\.py"
    )
    own_files = f"{_TAG_FILES}|{_UNIVERSAL_FILES}|wrapper/({in_wrapper})"
    return ResultKind("universal checkpoint", is_in, own_files, own_folders=("wrapper", "configs"))
