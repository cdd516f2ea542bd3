"""The two groups that Hugging Face's Trainer gives its optimizer: those with weight decay, and biases and norms."""

from __future__ import annotations

import re

from megatron_ext.core.checkpoint import Checkpoint, NativeT
from megatron_ext.core.optimizer import Group
from megatron_ext.trainers.wrappers import schedulers

_NEVER_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)", re.IGNORECASE)


def _is_decayed(checkpoint: Checkpoint, name: str) -> bool:
    """Trainer knows a LayerNorm by its class, whatever its name. Here it is a vector with a bias beside it.

    A BatchNorm has those too, and is decayed.
    """
    module, _, leaf = name.rpartition(".")
    is_vector = leaf == "weight" and checkpoint.parameters[name].ndim == 1
    is_norm = is_vector and f"{module}.bias" in checkpoint.parameters
    is_layer_norm = is_norm and f"{module}.running_mean" not in checkpoint.parameters
    return not _NEVER_DECAYED.search(name) and not is_layer_norm


def split(checkpoint: Checkpoint) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The members of a checkpoint's first group that Trainer decays, and the others."""
    names = checkpoint.groups[0][0].names
    decayed = dict.fromkeys(name for name in names if _is_decayed(checkpoint, name))
    return tuple(decayed), tuple(name for name in names if name not in decayed)


def in_two_groups(checkpoint: Checkpoint[NativeT]) -> Checkpoint[NativeT]:
    """With its one group as Trainer's two. Both keep its settings, so that each parameter is trained as before."""
    ((group,),) = checkpoint.groups
    groups = [Group(group.settings, names) for names in split(checkpoint)]
    return schedulers.regrouped(checkpoint, groups, origins=(0, 0))
