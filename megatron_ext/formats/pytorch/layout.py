"""What the reader knows about a save beyond the neutral checkpoint, and the names of its files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from megatron_ext.containers.dcp.index_read import KeyPath
from megatron_ext.core.checkpoint import Checkpoint, Rename, Wrapper
from megatron_ext.core.tensors import Tensor

DCP, TORCH = "dcp", "torch"  # the two formats: what FSDP loads, and what a model that is not sharded loads

# Trainer's and Accelerate's, under FSDP.
SHARDED_MODEL = "pytorch_model_fsdp_0"
SHARDED_OPTIMIZER = "optimizer_0"
FULL_MODEL = "pytorch_model_fsdp.bin"
FULL_OPTIMIZER = "optimizer.bin"  # Accelerate's without FSDP too

OPTIMIZER = "optimizer.pt"
CLIENT_STATE = "client_state.pt"  # ours, for a job that has no wrapper
LIGHTNING_STATE = "meta.pt"
LIGHTNING_FILE = "last.ckpt"
LIGHTNING_VERSION = "pytorch-lightning_version"  # a key that its Trainer saves, and Fabric does not
GENERATORS = "rng"  # verl's key for them. In the client state, it has a list with each rank's


class Form(Enum):
    """The files that hold a save. The values are what `inspect` shows."""

    SHARDED = "FSDP, sharded"  # one DCP folder, or under Trainer and Accelerate two
    FULL = "FSDP, full state dict"  # Trainer's and Accelerate's two files of whole tensors
    BY_RANK = "FSDP, a file for each rank"  # verl's
    UNSHARDED = "PyTorch without FSDP"


@dataclass(frozen=True)
class Keys:
    """Where a job keeps each thing in the dict that it hands to dcp.save."""

    model: KeyPath = ("model",)
    optimizer: KeyPath = ("optimizer",)
    scheduler: KeyPath = ("scheduler",)
    is_flat: bool = False  # the optimizer's dict is flattened, with the settings repeated for each parameter


@dataclass(frozen=True)
class RankFiles:
    """What verl's files for another number of ranks are made from."""

    example: Any  # a pickled DTensor, whose classes are private to the release of torch that saved it
    has_flat_units: bool  # FSDP1's optimizer has an entry for each wrapped module, not for each parameter


@dataclass(frozen=True)
class TorchLayout:
    """The `native` part of such a checkpoint."""

    form: Form
    keys: Keys | None = None  # None unless the job chose them
    further_tensors: Mapping[KeyPath, Tensor] = field(default_factory=dict)  # sharded, and not the model's: an EMA
    optimizer_files: tuple[Path, ...] = ()
    rank_files: RankFiles | None = None

    def renamed(self, new_name: Rename, new_owner: Rename) -> TorchLayout:
        return self

    def stages_holding(self, name: str) -> list[int]:
        return [0]


TorchCheckpoint = Checkpoint[TorchLayout]


def is_fabrics(checkpoint: Checkpoint) -> bool:
    """Whether the job runs under Lightning with a loop and keys of its own."""
    return checkpoint.wrapper == Wrapper.LIGHTNING and LIGHTNING_VERSION not in checkpoint.client_state
