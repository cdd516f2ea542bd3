"""What only this format knows of a checkpoint, and the names of its files and keys."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from megatron_ext.core.checkpoint import Checkpoint, Rename
from megatron_ext.core.notes import Note

NAME = "megatron-core"
TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # in place of an iteration: weights from which a run starts
METADATA = "metadata.json"
COMMON = "common.pt"
TRAIN_STATE = "train_state.pt"
RANK_MODEL = "model_optim_rng.pt"
RANK_OPTIMIZER = "distrib_optim.pt"

SHARDING_TYPE = "distrib_optim_sharding_type"  # in the common state's content_metadata
TRUE_VOCABULARY = "original_vocab_size"  # an argument of ours
TRUE_ROTARY_SCALING = "original_rope_scaling"  # another

Args = Mapping[str, Any]
Objects = Mapping[str, Callable[[], Any]]  # by key. Each is read only if it is asked for


class Sharding(str, Enum):
    """How the optimizer's state is saved."""

    FULL = "fully_reshardable"
    PLAIN = "plain"  # the same, without the distributed optimizer
    MODEL_SPACE = "fully_sharded_model_space"
    BUCKETS = "dp_reshardable"
    BY_RANK = "per-rank files"


@dataclass(frozen=True)
class CoreLayout:
    """The run's arguments, and all else that goes from one of Megatron-Core's saves to the next."""

    args: Args
    sharding: Sharding | None = None
    common: Mapping[str, Any] = field(default_factory=dict)  # the common state's entries that no other field has
    stacks_layers: bool = True  # False if each layer has keys of its own
    objects: Objects = field(default_factory=dict)  # the modules' extra state, and any that we do not know
    generators: Objects = field(default_factory=dict)
    is_release: bool = False
    disagreement: Note | None = None  # set if the buckets have the right lengths, and not the weights' masters

    def renamed(self, new_name: Rename, new_owner: Rename) -> CoreLayout:
        return self

    def stages_holding(self, name: str) -> list[int]:
        return []


CoreCheckpoint = Checkpoint[CoreLayout]


def count(args: Args, key: str, default: int = 1) -> int:
    """An argument that counts something. Megatron leaves many at None."""
    value = args.get(key)
    return value if type(value) is int and value > 0 else default


def expert_tp(args: Args) -> int:
    """The tensor-parallel degree of the experts."""
    return count(args, "expert_tensor_parallel_size", default=count(args, "tensor_model_parallel_size"))
