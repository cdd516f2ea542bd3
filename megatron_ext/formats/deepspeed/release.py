"""DeepSpeed releases, and the first release with each feature of the format."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from megatron_ext.core.errors import CheckpointError

Version = tuple[int, ...]

RIGID_STATE = (0, 5, 10)  # before, stages 1 and 2 saved no hyper-parameters
OLDEST_WRITTEN = (0, 6, 0)
BF16_OPTIMIZER = (0, 6, 2)  # also the bf16_ file prefix and clip_grad
STEP_IN_STATE = (0, 6, 5)  # FusedAdam counts steps per state entry, no longer in the group
GROUP_PADDINGS = (0, 7, 0)  # also slice mappings in BF16_Optimizer
STAGE_AS_ENUM = (0, 7, 0)  # the optimizer records a ZeroStageEnum. Before, it recorded the number 2 for stage 1 too
STRICT_ZERO_KEYS = (0, 7, 0)  # a key of zero_optimization that the release does not know is an error
FRAGMENT_MODULE = (0, 7, 3)
SLICE_MAPPINGS = (0, 7, 4)
BF16_AT_STAGE_1 = (0, 8, 1)
FROZEN_FRAGMENTS = (0, 9, 1)
EVEN_UNIFORM_PARTITION = (0, 10, 1)
EXCLUDES_FROZEN = (0, 10, 1)  # save_checkpoint takes exclude_frozen_parameters
ELASTIC_STEP = (0, 11, 0)
EXACT_BALANCED_PARTITION = (0, 12, 5)
NO_START_UP_STEP = (0, 13, 2)
ONE_MODEL_FILE_NAME = (0, 14, 5)  # with load_universal on, every rank of stage 3 saves under rank 0's name
EXACT_TRIMMING = (0, 16, 4)
ULYSSES = (0, 17, 0)  # DeepSpeed's own sequence parallelism, for any model
BF16_FLAT_STAGE_0 = (0, 17, 6)
OWN_MODEL_FILE_NAMES = (0, 18, 0)  # the end of ONE_MODEL_FILE_NAME
SWAP_FOLDER_BY_RANK = (0, 18, 0)  # before, all ranks copied their NVMe swap files into one folder
UNSCALED_STAGE_0 = (0, 18, 3)  # engine.backward applies the loss scale only under ZeRO; step always divides by it
NO_BF16_FILES_AT_STAGE_0 = (0, 18, 5)
KEEPS_FP32_BUFFERS = (0, 19, 2)  # before, the engine cast buffers to 16 bits with the module
CLIPS_BY_DEFAULT = (0, 19, 3)  # gradient_clipping is 1 unless the config says otherwise
NO_EMPTY_EXPERT_FILES = (0, 19, 5)
ALIGNMENT_PADDINGS = (0, 20, 0)
ROW_MAJOR_ZENFLOW = (0, 20, 0)  # stages 1 and 2 no longer view the flat buffers as transposed matrices
CURRENT = "0.20.3"

_RECORDED = re.compile(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})")
_REQUESTED = re.compile(
    r"v?(?P<major>[01])\.(?P<minor>\d{1,3})(\.(?P<patch>\d{1,3}))?"
    r"(?P<suffix>((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9]+([._-][a-z0-9]+)*)?)",
    re.ASCII,
)


@dataclass(frozen=True)
class Release:
    """The DeepSpeed that wrote a save, or that is to load one."""

    text: str | None  # as in ds_version. None before 0.4.0, which did not record it
    version: Version
    guessed: bool = field(default=False, compare=False)  # the save does not record it

    @staticmethod
    def recorded(text: Any) -> Release:
        """The release that a save's ds_version names."""
        if isinstance(text, str) and (match := _RECORDED.match(text)):
            return Release(text, tuple(map(int, match.groups())))
        return Release(None, (0, 3, 0))

    @staticmethod
    def requested(text: str) -> Release:
        """The release that a user names. DeepSpeed parses the text that is recorded, so all of it must be valid."""
        typed = text.strip().lower()
        if typed in ("current", "latest"):
            typed = CURRENT
        if match := _REQUESTED.fullmatch(typed):
            version = (int(match["major"]), int(match["minor"]), int(match["patch"] or 0))
            if version >= OLDEST_WRITTEN:
                return Release(".".join(map(str, version)) + match["suffix"], version)
        raise CheckpointError(
            f"Cannot write for DeepSpeed '{text}'. Give a release from 0.6.0 to {CURRENT}, or 'current'."
        )

    def since(self, version: Version) -> bool:
        """Whether it is that release or a later one."""
        return self.version >= version

    def __str__(self) -> str:
        return self.text or "0.3 or older"
