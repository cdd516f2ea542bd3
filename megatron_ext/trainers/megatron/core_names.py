"""What Megatron-Core's GPTModel calls each role, with Transformer Engine's layers.

A name has the numbers of its layer and its expert in the whole model: decoder.layers.2.mlp.experts.5.linear_fc1.weight.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from megatron_ext.models import roles
from megatron_ext.models.roles import Role

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_LAYER = "decoder.layers.{}."
_LEAVES = ("weight", "bias")
_NORM_BEFORE_EXPERTS = _LAYER + "pre_mlp_layernorm."
# What goes before 'weight' or 'bias', in the order in which the model registers its parameters.
# Transformer Engine keeps a norm inside the linear layer that follows it.
_ROLES = {
    "embedding.word_embeddings.": roles.EMBEDDING,
    "embedding.position_embeddings.": roles.POSITIONS,
    _LAYER + "self_attention.linear_proj.": roles.ATTENTION_OUTPUT,
    _LAYER + "self_attention.linear_qkv.layer_norm_": roles.ATTENTION_NORM,
    _LAYER + "self_attention.linear_qkv.": roles.QKV,
    _LAYER + "self_attention.q_layernorm.": roles.QUERY_NORM,
    _LAYER + "self_attention.k_layernorm.": roles.KEY_NORM,
    _LAYER + "mlp.linear_fc1.layer_norm_": roles.MLP_NORM,
    _LAYER + "mlp.linear_fc1.": roles.MLP_INPUT,
    _LAYER + "mlp.linear_fc2.": roles.MLP_OUTPUT,
    _NORM_BEFORE_EXPERTS: roles.MLP_NORM,
    _LAYER + "mlp.router.": roles.ROUTER,
    _LAYER + "mlp.experts.{}.linear_fc1.": roles.EXPERT_INPUT,
    _LAYER + "mlp.experts.{}.linear_fc2.": roles.EXPERT_OUTPUT,
    "decoder.final_layernorm.": roles.FINAL_NORM,
    "output_layer.": roles.HEAD,
}
ROLES = list(dict.fromkeys(_ROLES.values()))
_STEMS = {role.name: stem for stem, role in reversed(_ROLES.items())}


class Parsed(NamedTuple):
    """A tensor's name, taken apart."""

    stem: str  # with {} for each number
    numbers: tuple[int, ...]  # of its layer and its expert, as far as it has any
    leaf: str  # "weight" or "bias", and else empty

    @property
    def role(self) -> Role | None:
        """None for a tensor that no family has."""
        return _ROLES.get(self.stem)


def parsed(name: str) -> Parsed:
    """The parts of any name."""
    leaf = next((leaf for leaf in _LEAVES if name.endswith(leaf)), "")
    stem = _NUMBER.sub("{}", name.removesuffix(leaf))
    return Parsed(stem, tuple(map(int, _NUMBER.findall(name))), leaf)


def neutral_name(name: str) -> str:
    """A tensor's neutral name. One that has no role keeps its own."""
    parts = parsed(name)
    if parts.role is None:
        return name
    return f"{parts.role.name.format(*parts.numbers)}.{parts.leaf}"


def own_name(neutral: str, has_experts: bool) -> str | None:
    """Megatron-Core's name for a tensor. None if it has no module in that role."""
    parts = parsed(neutral)
    role_name = parts.stem.removesuffix(".")
    if role_name not in _STEMS:
        return None
    stem = _NORM_BEFORE_EXPERTS if has_experts and role_name == roles.MLP_NORM.name else _STEMS[role_name]
    return stem.format(*parts.numbers) + parts.leaf
