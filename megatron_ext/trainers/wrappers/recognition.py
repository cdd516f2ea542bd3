"""Which library made a folder, which of its files are the run's state, and which save it would resume from.

None of this depends on the format in which the model and the optimizer lie inside.
"""

from __future__ import annotations

import re
from pathlib import Path

from megatron_ext.core.checkpoint import Wrapper
from megatron_ext.storage import folders
from megatron_ext.trainers.model_folder import ADAPTER_FILES, TOKENIZER_FILES, WEIGHT_FILES

# A file that each always writes. Trainer's comes first, and so counts if a folder has both.
TELLTALE_FILES = {"trainer_state.json": Wrapper.TRAINER, "random_states_0.pkl": Wrapper.ACCELERATE}

# Patterns for whole file names: what Trainer and Accelerate resume from, and all that they write themselves.
STATE_FILES = (
    r"trainer_state\.json|rng_state(_\d+)?\.pth|random_states_\d+\.pkl|(scheduler|scaler)\.pt"
    r"|(scheduler|sampler)(_\d+)?\.bin|custom_checkpoint_\d+\.pkl"
)
ALL_FILES = (
    rf"{STATE_FILES}|{WEIGHT_FILES}|{ADAPTER_FILES}|{TOKENIZER_FILES}|(generation_)?config\.json|training_args\.bin"
)


def is_work_file(name: str) -> bool:
    """Whether an entry of a folder is an unfinished result of ours."""
    return re.fullmatch(r"\..*\.partial(-.*)?", name) is not None


def wrapper_of(save: Path) -> Wrapper | None:
    """The library whose folder this is, as far as its name and the library's own files tell."""
    for name, wrapper in TELLTALE_FILES.items():
        if folders.is_file(save / name):
            return wrapper
    if save.suffix == ".ckpt":
        return Wrapper.LIGHTNING
    return None


def newest(saves: list[Path]) -> list[Path]:
    """Narrows a Trainer's or Lightning's saves to the one that they would resume from. Other saves all stay."""
    if len({save.parent for save in saves}) != 1:
        return saves
    for stem in ("checkpoint-", "step-"):  # Trainer's and torchtitan's
        if all(re.fullmatch(rf"{stem}\d+", save.name) for save in saves):
            return [max(saves, key=lambda save: int(save.name.removeprefix(stem)))]

    # A second run in the same folder writes last-v1.ckpt, and leaves the first run's last.ckpt. Both stay.
    marked_last = [save for save in saves if re.fullmatch(r"last(-v\d+)?\.ckpt", save.name)]
    if marked_last:
        return marked_last
    return saves
