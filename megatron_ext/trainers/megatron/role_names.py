"""What Megatron-DeepSpeed (both forks) and GPT-NeoX call each role, by canonical name: see naming.py."""

from __future__ import annotations

import re
from dataclasses import dataclass

from megatron_ext.models import roles, rotary
from megatron_ext.models.roles import Role, Split

LOCAL_POSITIONS_MODULE = "embedding.position_embeddings.local_embeddings"  # the deepspeedai fork's --sequence-parallel

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_WEIGHT = ("weight",)
_WEIGHT_AND_BIAS = ("weight", "bias")
_NEUTRAL_LEAVES = {"scale": "weight"}  # GPT-NeoX's RMSNorm has a word of its own


@dataclass(frozen=True)
class Module:
    """A module of the trainer's model."""

    names: tuple[str, ...]  # {} stands for the number of a layer or an expert. The first is the one that we write
    split: Split
    leaves: tuple[str, ...] = _WEIGHT_AND_BIAS  # the last words of the names that its tensors may have
    role: Role | None = None  # None if no family has such a module, so that it can be cut but not converted
    part: str | None = None  # the one part of the role that it holds. None for all


def _playing(role: Role, *names: str, leaves: tuple[str, ...] = _WEIGHT_AND_BIAS) -> Module:
    """The module that plays a role. Without `names`, the trainer has the role's own name for it."""
    return Module(names or (role.name,), role.split, leaves, role)


def _playing_part(role: Role, part: str, name: str) -> Module:
    """A linear layer without a bias, which holds one of the parts that other modules fuse."""
    return Module((name,), Split.COLUMN, _WEIGHT, role, part)


def _without_role(split: Split, *names: str, leaves: tuple[str, ...] = _WEIGHT_AND_BIAS) -> Module:
    return Module(names, split, leaves)


def _template(name: str) -> str:
    """'layers.{}.mlp.w1.weight' for 'layers.3.mlp.w1.weight'."""
    return _NUMBER.sub("{}", name)


def _respelled(name: str, module_name: str) -> str:
    """The name of the same tensor of the same layer, in a module of another name."""
    leaf = name.rpartition(".")[2]
    return f"{module_name.format(*_NUMBER.findall(name))}.{_NEUTRAL_LEAVES.get(leaf, leaf)}"


class RoleNames:
    """One trainer's modules, in the order of its state_dict."""

    def __init__(self, *modules: Module) -> None:
        self._modules = modules
        self._positions: dict[str, int] = {}  # by the template of a tensor's name
        self._by_role_name: dict[str, Module] = {}
        for position, module in enumerate(modules):
            if module.role and not module.part:
                self._by_role_name.setdefault(module.role.name, module)
            for name in module.names:
                for leaf in module.leaves:
                    self._positions[f"{name}.{leaf}"] = position

    @property
    def roles(self) -> list[Role]:
        """The roles that the trainer has a module for, in the model's order."""
        return [module.role for module in self._by_role_name.values() if module.role]

    def position(self, canonical: str) -> int:
        """Where a tensor's module stands among the trainer's. One that we do not know comes last."""
        return self._positions.get(_template(canonical), len(self._modules))

    def module_of(self, canonical: str) -> Module | None:
        """The module that holds a tensor, if we know it."""
        position = self._positions.get(_template(canonical))
        if position is None:
            return None
        return self._modules[position]

    def neutral(self, canonical: str) -> str:
        """A tensor's neutral name. One that has no role keeps its canonical name."""
        module = self.module_of(canonical)
        if module is None or module.role is None:
            return canonical
        neutral = _respelled(canonical, module.role.name)
        if module.part:
            return roles.part_name(neutral, module.part)
        return neutral

    def canonical(self, neutral: str) -> str | None:
        """The trainer's canonical name for a tensor. None if it has no module in that role."""
        role_name = _template(neutral).rpartition(".")[0]
        if role_name not in self._by_role_name:
            return None
        return _respelled(neutral, self._by_role_name[role_name].names[0])


def _in_experts(linear_layer: str) -> list[str]:
    """The names of one of the MLP's linear layers in a mixture of experts, which cuts it as a dense MLP does."""
    holders = ("mlp", "experts.{}", "deepspeed_moe.experts.deepspeed_experts.{}")
    return [f"layers.{{}}.mlp.{holder}.{linear_layer}" for holder in holders]


MEGATRON = RoleNames(
    _playing(roles.EMBEDDING, leaves=_WEIGHT),
    _playing(roles.EMBEDDING_NORM),
    _playing(roles.POSITIONS, leaves=_WEIGHT),
    Module((LOCAL_POSITIONS_MODULE,), Split.COLUMN, _WEIGHT, roles.POSITIONS),  # each rank has a range of positions
    _without_role(Split.REPLICATED, "embedding.tokentype_embeddings", leaves=_WEIGHT),
    _playing(roles.ATTENTION_NORM),
    _playing(roles.QKV),
    # The deepspeedai fork's separate layers for grouped-query attention, in the second half of 2023.
    _without_role(Split.KEY_VALUE_HEADS, "layers.{}.self_attention.query", "layers.{}.self_attention.key_value"),
    _playing(roles.ATTENTION_OUTPUT),
    _playing(roles.ROTARY, leaves=(rotary.BUFFER,)),
    _playing(roles.MLP_NORM),
    _without_role(
        Split.REPLICATED, "layers.{}.mlp.router", "layers.{}.mlp.coefficient", "layers.{}.mlp.deepspeed_moe.gate.wg"
    ),
    _playing(roles.MLP_INPUT),
    _without_role(roles.MLP_INPUT.split, *_in_experts("dense_h_to_4h")),
    _playing(roles.MLP_OUTPUT),
    _without_role(roles.MLP_OUTPUT.split, *_in_experts("dense_4h_to_h")),
    _playing(roles.FINAL_NORM),
    _playing(roles.HEAD, leaves=_WEIGHT),
)

_NEOX_NORM = ("weight", "bias", "scale", "offset", "g")  # of its LayerNorm, RMSNorm and ScaleNorm
_NEOX_POSITIONS = ("weight", rotary.BUFFER)  # learned or sinusoidal


def _neox_norm(role: Role) -> Module:
    """Transformer Engine's norms lie one module deeper than GPT-NeoX's own."""
    return _playing(role, role.name, f"{role.name}.norm", leaves=_NEOX_NORM)


NEOX = RoleNames(
    _playing(roles.EMBEDDING, leaves=_WEIGHT),
    _playing(roles.POSITIONS, leaves=_NEOX_POSITIONS),
    _without_role(Split.REPLICATED, "embedding.tokentype_embeddings", leaves=_NEOX_POSITIONS),
    _neox_norm(roles.ATTENTION_NORM),
    _without_role(Split.HEAD_NORM, "layers.{}.attention.qk_layernorm", leaves=_NEOX_NORM),
    _playing(roles.QKV, "layers.{}.attention.query_key_value"),
    _without_role(Split.COLUMN, "layers.{}.attention.alibi_embed", leaves=("slopes",)),
    _playing(roles.ROTARY, "layers.{}.attention.rotary_emb", leaves=(rotary.BUFFER,)),
    _playing(roles.ATTENTION_OUTPUT, "layers.{}.attention.dense"),
    _neox_norm(roles.MLP_NORM),
    _playing(roles.MLP_INPUT, "layers.{}.mlp.dense_h_to_4h", "layers.{}.mlp.linear1"),
    _playing_part(roles.MLP_INPUT, roles.GATE, "layers.{}.mlp.w1"),  # mlp_type llama, until September 2024
    _playing_part(roles.MLP_INPUT, roles.UP, "layers.{}.mlp.w3"),
    _playing(roles.MLP_OUTPUT, "layers.{}.mlp.dense_4h_to_h", "layers.{}.mlp.linear2", "layers.{}.mlp.w2"),
    _neox_norm(roles.FINAL_NORM),
    _playing(roles.HEAD, leaves=_WEIGHT),
)
