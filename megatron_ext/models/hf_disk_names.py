"""A transformers model's tensors as version 5 has them in memory, and as save_pretrained writes them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

from megatron_ext.core import stacks
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.tensors import Tensor, Transposed
from megatron_ext.models import hf_rules, hf_table
from megatron_ext.models.hf_config import Config
from megatron_ext.models.hf_rules import Found, Rule, Rules, numberless
from megatron_ext.models.hf_table import Part

_USE_SAFETENSORS = "--format safetensors gives the weights under their names in memory."

Held = TypeVar("Held")  # a tensor, or what stands for one
Pieces = dict[tuple[int, int], Tensor]  # by the number of the expert, and then of the rule's pattern


def _unsupported(name: str, rule: Rule, config: Config) -> CheckpointError:
    return CheckpointError(
        f"transformers converts {name} of a {config.get('model_type')} model between its files and memory by "
        f"{rule.action}, which is not supported. {_USE_SAFETENSORS}"
    )


def _put(tensors: dict[str, Held], name: str, tensor: Held) -> None:
    if name in tensors:
        raise CheckpointError(f"Two tensors stand for {name}, under an older and a newer name. Drop one of them.")
    tensors[name] = tensor


def renamed(tensors: Mapping[str, Held], parts: Sequence[Part]) -> dict[str, Held]:
    """Under their names in memory, but for tensors that loading converts: each of those keeps a name of its own.

    The names may be those on disk, or those in memory of transformers 4 or 5.
    """
    if not parts:
        return dict(tensors)
    rules = Rules(parts)
    own = {part.named(name) for part in parts for name in part.model_class.misread}
    result: dict[str, Held] = {}
    for name, tensor in tensors.items():
        loaded = rules.loaded(name)
        spellings = (name, loaded, loaded.removeprefix(f"{parts[0].model_class.prefix}."))
        _put(result, next((each for each in spellings if numberless(each) in own), loaded), tensor)
    return result


def _stacked(name: str, pieces: Pieces, per_expert: int) -> Tensor:
    experts = max(expert for expert, _ in pieces) + 1
    kinds = {(piece.shape, piece.dtype) for piece in pieces.values()}
    if len(pieces) != experts * per_expert or len(kinds) > 1:
        raise CheckpointError(f"Of the experts in {name}, some are missing, or differ in shape or dtype.")
    members = []
    for expert in range(experts):
        members.append(stacks.joined([pieces[expert, which] for which in range(per_expert)]))
    return stacks.Stack(members)


def _chunks(name: str, tensor: Tensor, count: int) -> list[Tensor]:
    if not tensor.shape or tensor.shape[0] % count:
        raise CheckpointError(f"{name} should hold {count} matrices of one size, and they would be {tensor.shape}.")
    return stacks.chunks(tensor, count)


def _oriented(name: str, tensor: Tensor, config: Config) -> Tensor:
    """Fused experts as [expert, out, in]. transformers 4 and its files have [expert, in, out]."""
    hidden = (config.get("text_config") or config).get("hidden_size")
    hidden_axis = 1 if name.endswith("down_proj") else 2
    if len(tensor.shape) != 3 or tensor.shape[hidden_axis] == hidden:
        return tensor
    return stacks.Stack([Transposed(stacks.Member(tensor, expert)) for expert in range(tensor.shape[0])])


def in_memory(tensors: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """The tensors of a model's files as from_pretrained has them in the config's class. Nothing is read.

    Those that have that form already stay as they are. So do all of a model with code of its own, or that we do not
    know. The base model's prefix is neither added nor removed.
    """
    parts = hf_table.parts(config, tensors)
    if not parts or config.get("auto_map"):
        return dict(tensors)
    rules = Rules(parts)
    result: dict[str, Tensor] = {}
    experts: dict[tuple[str, Rule], Pieces] = defaultdict(dict)
    for name, tensor in renamed(tensors, parts).items():
        rule, found = rules.on_loading(name) or (None, None)
        if rule is None or found is None:
            _put(result, name, tensor)
        elif rule.action == hf_rules.STACK:
            fused_name = found.replaced_by(rule.memory.texts[0])
            if (fused_name, rule) not in experts:
                _put(result, fused_name, tensor)  # keeps its place in the order
            experts[fused_name, rule][_expert_number(name, found), found.which] = tensor
        elif rule.action == hf_rules.CHUNK:
            for text, chunk in zip(rule.memory.texts, _chunks(name, tensor, len(rule.memory.texts))):
                _put(result, found.replaced_by(text), chunk)
        elif rule.action == hf_rules.ORIENT:
            _put(result, name, _oriented(name, tensor, config))
        else:
            raise _unsupported(name, rule, config)
    for (name, rule), pieces in experts.items():
        result[name] = _stacked(name, pieces, len(rule.disk.patterns))
    return result


def _expert_number(name: str, found: Found) -> int:
    number = re.search(r"\.(\d{1,6})\.", found.match[0])
    if number is None:
        raise CheckpointError(f"{name} is named as an expert's weight, but has no number.")
    return int(number[1])


def _per_expert(name: str, stack: Tensor, rule: Rule, found: Found) -> dict[str, Tensor]:
    if len(stack.shape) != 3:
        raise CheckpointError(f"{name} should be a stack of matrices, and has the shape {list(stack.shape)}.")
    matrices = {}
    for expert in range(stack.shape[0]):
        pieces = _chunks(name, stacks.Member(stack, expert), len(rule.disk.texts))
        for text, piece in zip(rule.disk.texts, pieces):
            matrices[found.replaced_by(text.replace("*", str(expert)))] = piece
    return matrices


def _fused(name: str, tensors: Mapping[str, Tensor], rule: Rule, found: Found) -> dict[str, Tensor]:
    """The first of the parts stands for all. A tensor that only looks like one of them stays as it is."""
    names = [found.replaced_by(text) for text in rule.memory.texts]
    if not all(name in tensors for name in names):
        return {name: tensors[name]}
    if len({(tensors[name].shape[1:], tensors[name].dtype) for name in names}) > 1:
        raise CheckpointError(f"{' and '.join(names)} are one tensor on disk, but differ in width or dtype.")
    if found.which:
        return {}
    return {found.replaced_by(rule.disk.texts[0]): stacks.joined([tensors[name] for name in names])}


def on_disk(
    tensors: Mapping[str, Tensor], config: Config, parts: Sequence[Part], with_levels: bool = True
) -> dict[str, Tensor]:
    """Tensors under the names that `renamed` gives, as save_pretrained writes them. Nothing is read.

    `with_levels` gives CLIP towers the level that published models have, and transformers 4 needs.
    """
    if not parts:
        return dict(tensors)
    rules = Rules(parts)
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        rule, found = rules.on_saving(name) or (None, None)
        if rule is None or found is None or rule.action == hf_rules.ORIENT:
            pieces = {name: tensor}
        elif rule.action == hf_rules.STACK:
            pieces = _per_expert(name, tensor, rule, found)
        elif rule.action == hf_rules.CHUNK:
            pieces = _fused(name, tensors, rule, found)
        else:
            raise _unsupported(name, rule, config)
        for piece_name, piece in pieces.items():
            _put(result, rules.saved(piece_name, with_levels), piece)
    return result
