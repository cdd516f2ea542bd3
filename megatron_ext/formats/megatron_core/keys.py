"""The keys of a distributed checkpoint. One key has a tensor of every layer, and of every expert, along new axes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

EXTRA_STATE = "_extra_state"
MODEL_SPACE = re.compile(r"(chained_\d+\.)?optimizer\.state\.(?P<state>\w+)\.(?P<key>.+)")
MASTER_STATES = ("param", "fp32_param")  # the distributed optimizer's word, and the plain one's

_STACKED_LAYERS = re.compile(r"(?<=\bdecoder\.layers\.)(?!\d)")
_STACKED_EXPERTS = re.compile(r"(?<=\.mlp\.experts\.)experts\.(?!\d)")
_LAYER = re.compile(r"(?<=\bdecoder\.layers\.)(\d+)\.")
_EXPERT = re.compile(r"(?<=\.mlp\.experts\.)(\d+)\.")


class Place(NamedTuple):
    """Where one tensor is saved."""

    key: str
    position: tuple[int, ...]  # along the new axes


def stacked_axes(key: str) -> int:
    """How many of the first axes count layers and experts."""
    return bool(_STACKED_LAYERS.search(key)) + bool(_STACKED_EXPERTS.search(key))


def name_at(key: str, position: Sequence[int]) -> str:
    """The name of one of a key's tensors."""
    name = key
    if _STACKED_LAYERS.search(key):
        name = _STACKED_LAYERS.sub(f"{position[0]}.", name, count=1)
    if _STACKED_EXPERTS.search(key):
        return _STACKED_EXPERTS.sub(f"{position[-1]}.", name, count=1)
    return name.replace(".experts.experts.", ".experts.")


def place_of(name: str, stacks_layers: bool) -> Place:
    """The other way round."""
    key = name
    position = []
    if stacks_layers and (layer := _LAYER.search(key)):
        position.append(int(layer[1]))
        key = _LAYER.sub("", key, count=1)
    if expert := _EXPERT.search(key):
        position.append(int(expert[1]))
        key = _EXPERT.sub("experts.", key, count=1)
    return Place(key, tuple(position))


def is_expert(name: str) -> bool:
    """Whether a tensor belongs to one of the routed experts."""
    return _EXPERT.search(name) is not None


def local_key(key: str) -> str:
    """Megatron's local layers save the norm before the experts as if a dense MLP followed. Other keys are alike."""
    return key.replace(".pre_mlp_layernorm.", ".mlp.linear_fc1.layer_norm_")


def object_key(key: str, position: Sequence[int], grid: Sequence[int]) -> str:
    """The key of one layer's or expert's object."""
    return f"{key}/shard_{'.'.join(map(str, position or (0,)))}_{'.'.join(map(str, grid or (1,)))}"
