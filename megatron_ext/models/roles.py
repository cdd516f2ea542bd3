"""What each module of a transformer is for, with its shape, its parts and its split. They are declared only here.

Families and trainers give their own names for these roles. Between the two, a tensor goes by its *neutral name*: the
role's name with the layer's number in it, and then .weight or .bias. Those names are spelled as Megatron spells them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from megatron_ext.core.architecture import Architecture
from megatron_ext.core.geometry import Shape
from megatron_ext.core.placement import WHOLE

Parts = dict[str, Shape]  # the logical tensors that a trainer fuses into one parameter, or only WHOLE

Q, K, V = "q", "k", "v"
GATE, UP = "gate", "up"


class Split(Enum):
    """How tensor parallelism cuts a module. Its weight is [outputs, inputs]; the words are Megatron's."""

    REPLICATED = auto()  # every rank holds all of it
    VOCABULARY = auto()  # by tokens, which may be padded so that they divide
    COLUMN = auto()  # by outputs, the bias too
    ROW = auto()  # by inputs. The bias is not cut
    HEADS = auto()  # by outputs, in whole key/value heads. The trainer chooses the order of q, k and v
    KEY_VALUE_HEADS = auto()  # the same, for a module whose outputs lie head by head in every trainer
    HEAD_NORM = auto()  # a norm whose weight is [heads, head width], by heads if it takes each head by itself
    HALVES = auto()  # by outputs. If the MLP is gated, each rank has its share of the gate and of the other half


def part_name(neutral_name: str, part: str) -> str:
    """The neutral name of a tensor that holds only one part of a fused role."""
    return f"{neutral_name}:{part}"


def _always(model: Architecture) -> bool:
    return True


def _has_experts(model: Architecture) -> bool:
    return model.experts > 0


def _is_dense(model: Architecture) -> bool:
    return model.experts == 0


def _never(model: Architecture) -> bool:
    return False


@dataclass(frozen=True)
class Role:
    """A module with a weight and perhaps a bias. A family's own file may declare one that no other family has."""

    name: str  # {} stands for the layer's number, and a second one for the expert's
    split: Split
    weight: Callable[[Architecture], Parts]  # a bias has one element for each of the weight's rows
    has_bias: Callable[[Architecture], bool] = _never
    is_present: Callable[[Architecture], bool] = _always

    @property
    def is_in_block(self) -> bool:
        """Whether every layer has one."""
        return "{}" in self.name

    @property
    def is_in_expert(self) -> bool:
        """Whether every expert has one."""
        return self.name.count("{}") == 2

    def weight_name(self, layer: int | None = None, expert: int | None = None) -> str:
        """The neutral name of its weight."""
        return f"{self.name.format(layer, expert)}.weight"

    def bias_name(self, layer: int | None = None, expert: int | None = None) -> str:
        """The neutral name of its bias."""
        return f"{self.name.format(layer, expert)}.bias"


def norm(
    name: str,
    width: Callable[[Architecture], int] = lambda model: model.hidden,
    is_present: Callable[[Architecture], bool] = _always,
) -> Role:
    """The role of a LayerNorm or an RMSNorm, whichever the model uses."""
    return Role(
        name,
        Split.REPLICATED,
        weight=lambda model: {WHOLE: (width(model),)},
        has_bias=lambda model: model.norm == "layernorm",
        is_present=is_present,
    )


def _qkv_weight(model: Architecture) -> Parts:
    keys = (model.key_width, model.hidden)
    return {Q: (model.query_width, model.hidden), K: keys, V: keys}


def _mlp_input_weight(model: Architecture) -> Parts:
    shape = (model.ffn, model.hidden)
    if model.activation == "swiglu":
        return {GATE: shape, UP: shape}
    return {WHOLE: shape}


EMBEDDING = Role(
    "embedding.word_embeddings",
    Split.VOCABULARY,
    weight=lambda model: {WHOLE: (model.vocabulary, model.hidden)},
)
EMBEDDING_NORM = norm("embedding.word_embeddings.norm", is_present=lambda model: model.embedding_norm)
POSITIONS = Role(
    "embedding.position_embeddings",
    Split.REPLICATED,
    weight=lambda model: {WHOLE: (model.max_positions, model.hidden)},
    is_present=lambda model: model.positions == "learned",
)
ATTENTION_NORM = norm("layers.{}.input_layernorm")
QKV = Role(
    "layers.{}.self_attention.query_key_value",
    Split.HEADS,
    weight=_qkv_weight,
    has_bias=lambda model: model.qkv_bias,
)
# It has no weight. Some trainers save its frequencies, which follow from the architecture: see rotary.py.
ROTARY = Role("layers.{}.self_attention.rotary_emb", Split.REPLICATED, weight=lambda model: {}, is_present=_never)
ATTENTION_OUTPUT = Role(
    "layers.{}.self_attention.dense",
    Split.ROW,
    weight=lambda model: {WHOLE: (model.hidden, model.query_width)},
    has_bias=lambda model: model.output_bias,
)
QUERY_NORM = norm("layers.{}.self_attention.q_layernorm", lambda model: model.head_dim, lambda model: model.qk_norm)
KEY_NORM = norm("layers.{}.self_attention.k_layernorm", lambda model: model.head_dim, lambda model: model.qk_norm)
MLP_NORM = norm("layers.{}.post_attention_layernorm")
MLP_INPUT = Role(
    "layers.{}.mlp.dense_h_to_4h",
    Split.HALVES,
    weight=_mlp_input_weight,
    has_bias=lambda model: model.mlp_bias,
    is_present=_is_dense,
)
MLP_OUTPUT = Role(
    "layers.{}.mlp.dense_4h_to_h",
    Split.ROW,
    weight=lambda model: {WHOLE: (model.hidden, model.ffn)},
    has_bias=lambda model: model.mlp_bias,
    is_present=_is_dense,
)
ROUTER = Role(
    "layers.{}.mlp.router",
    Split.REPLICATED,
    weight=lambda model: {WHOLE: (model.experts, model.hidden)},
    is_present=_has_experts,
)
EXPERT_INPUT = replace(MLP_INPUT, name="layers.{}.mlp.experts.{}.dense_h_to_4h", is_present=_has_experts)
EXPERT_OUTPUT = replace(MLP_OUTPUT, name="layers.{}.mlp.experts.{}.dense_4h_to_h", is_present=_has_experts)
FINAL_NORM = norm("final_norm")
HEAD = Role(
    "head",
    Split.VOCABULARY,
    weight=lambda model: {WHOLE: (model.vocabulary, model.hidden)},
    is_present=lambda model: not model.tied,
)


class RoleTensor(NamedTuple):
    """One weight or bias of a model."""

    role: Role
    layer: int | None  # None outside the blocks
    leaf: str  # "weight" or "bias"
    parts: Parts
    expert: int | None = None

    @property
    def name(self) -> str:
        """Its neutral name."""
        return f"{self.role.name.format(self.layer, self.expert)}.{self.leaf}"


def _tensors_in(roles: Sequence[Role], layer: int | None, model: Architecture) -> Iterator[RoleTensor]:
    for role in roles:
        if not role.is_present(model):
            continue
        weight = role.weight(model)
        bias = {part: shape[:1] for part, shape in weight.items()}
        for expert in range(model.experts) if role.is_in_expert else [None]:
            yield RoleTensor(role, layer, "weight", weight, expert)
            if role.has_bias(model):
                yield RoleTensor(role, layer, "bias", bias, expert)


def tensors(roles: Sequence[Role], model: Architecture) -> Iterator[RoleTensor]:
    """Every weight and bias of a model that is made of these roles, in the model's order."""
    before = list(takewhile(lambda role: not role.is_in_block, roles))
    block = [role for role in roles if role.is_in_block]
    after = [role for role in roles[len(before) :] if not role.is_in_block]
    yield from _tensors_in(before, None, model)
    for layer in range(model.layers):
        yield from _tensors_in(block, layer, model)
    yield from _tensors_in(after, None, model)


def shapes(roles: Sequence[Role], model: Architecture) -> dict[str, Parts]:
    """The shapes of those tensors' parts, by neutral name."""
    return {tensor.name: tensor.parts for tensor in tensors(roles, model)}
