"""Finds the tensors that have an entry for each token.

Where no family or rule tells, a tensor counts if its name and its size both say so. If they disagree we refuse, and the
user names the tensors.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Shape
from megatron_ext.core.placement import Opaque
from megatron_ext.trainers.peft import names as peft_names
from megatron_ext.transforms import vocabulary

# The last part of a module's name. The first kind is about tokens in any model, the second only if its size fits too.
_TOKEN_MODULE = re.compile(
    r"embed_tokens|word_embeddings?|wte|embed_in|input_embedding|tok(en)?_emb(ed|eddings?)?|tokens_embed"
    r"|(\w+_)?lm_head|embed_out|vocab_projector|lm_loss|final_logits_bias"
)
_LIKELY_MODULE = re.compile(
    r"shared|embed|embeddings?|head|decoder|predictions|proj_out|output(_layer|_projection)?|lm_predictions"
)
_OTHER_TABLE = re.compile(r"position|(?<![a-z])(pos|wpe)(?![a-z])|type_emb|token_type|segment|relative_attention")
_TOKEN_ADAPTER = ".token_adapter"  # PEFT's wrapper around an embedding of which it trains a few rows
_PEFT_PARTS_BY_TOKEN = ("lora_embedding_A", "lora_B", peft_names.SAVED_MODULE)
_NAME_THEM = "Name all that must grow with --token-tensors PATTERN."


class TokenTensors(NamedTuple):
    """The tensors of one vocabulary."""

    axes: dict[str, int]  # by parameter: the dimension that counts the tokens
    rows: int  # its size, padding included


def shapes_by_name(checkpoint: Checkpoint) -> dict[str, Shape]:
    """The unsharded shape of every tensor, under its tied names too."""
    shapes = {name: parameter.placement.shard_shape(0, 1) for name, parameter in checkpoint.parameters.items()}
    for alias, owner in checkpoint.aliases.items():
        if owner in shapes:
            shapes[alias] = shapes[owner]
    return shapes


def plain_name(name: str) -> str:
    """The name without PEFT's wrappers. A copy that PEFT trains in full has that of its original."""
    addition = peft_names.added(name)
    if addition and addition.part == peft_names.SAVED_MODULE:
        name = addition.name_in_file
    return peft_names.in_plain_model(name).replace(_TOKEN_ADAPTER, "")


def _module(name: str) -> str:
    """The module that a tensor belongs to or adapts. A save may list a module's lacking tensors as 'module.*'."""
    addition = peft_names.added(name)
    if addition and addition.part != peft_names.SAVED_MODULE:
        name = addition.module
    return re.sub(r"\.(weight|bias|\*)$", "", plain_name(name))


def _is_named(name: str, pattern: re.Pattern[str]) -> bool:
    return pattern.fullmatch(_module(name).rpartition(".")[2]) is not None


def is_named_for_tokens(name: str) -> bool:
    """Whether the name alone shows that it has an entry for each token."""
    addition = peft_names.added(name)
    if addition and addition.part not in _PEFT_PARTS_BY_TOKEN:
        return False
    return _is_named(name, _TOKEN_MODULE)


def may_be_named_for_tokens(name: str) -> bool:
    """Whether the name shows it, given that the size fits."""
    return is_named_for_tokens(name) or _is_named(name, _LIKELY_MODULE)


def _axis(name: str, shape: Shape) -> int:
    """Tokens count the rows, but for an embedding's LoRA matrix and BART's bias of one row."""
    if len(shape) == 2 and (".lora_embedding_A." in name or name.endswith("final_logits_bias")):
        return 1
    return 0


def of_size(shapes: Mapping[str, Shape], rows: int) -> list[str]:
    """The tensors that could have an entry for each of so many tokens. Tables of positions and types do not."""
    return [name for name, shape in shapes.items() if rows in shape and not _OTHER_TABLE.search(name)]


def _one_size(shapes: Mapping[str, Shape], names: Collection[str], remedy: str) -> int:
    first_by_size: dict[int, str] = {}
    for name in names:
        first_by_size.setdefault(shapes[name][_axis(name, shapes[name])], name)
    if len(first_by_size) > 1:
        sizes = [f"{name} has {size}" for size, name in first_by_size.items()]
        raise CheckpointError(
            f"Cannot add tokens: the tensors differ in their number of tokens: {some(sizes)}. {remedy}"
        )
    return next(iter(first_by_size))


def _refuse_never_saved(checkpoint: Checkpoint) -> None:
    """An original of which PEFT trains a copy takes no part in the forward pass, so it may be lacking."""
    with_copies = set()
    for name in checkpoint.parameters:
        addition = peft_names.added(name)
        if addition and addition.part == peft_names.SAVED_MODULE:
            with_copies.add(_module(name))
    lacking = []
    for name in checkpoint.missing:
        is_adapters_own = ".lora_" in name
        if may_be_named_for_tokens(name) and not is_adapters_own and _module(name) not in with_copies:
            lacking.append(name)
    if checkpoint.excluded == ():
        lacking.append("a weight that the save does not name")
    if lacking:
        raise CheckpointError(
            f"Cannot add tokens: {some(lacking)} was frozen and never saved, so the job takes it from its base model. "
            "Add the tokens there, with resize_token_embeddings. If saved tensors must grow along with it, such as a "
            "trained head or an embedding's lora_embedding_A, name them with --token-tensors PATTERN."
        )


def _recognised(checkpoint: Checkpoint, shapes: Mapping[str, Shape], configured_rows: int | None) -> list[str]:
    _refuse_never_saved(checkpoint)
    certain = [name for name in shapes if is_named_for_tokens(name) and shapes[name]]
    rows = configured_rows
    if certain:
        rows = _one_size(shapes, certain, _NAME_THEM)
    if rows is None:
        raise CheckpointError(f"Cannot add tokens: no tensor is named like an embedding or a head. {_NAME_THEM}")

    candidates = of_size(shapes, rows)
    recognised = []
    for name in candidates:
        if may_be_named_for_tokens(name) and shapes[name][_axis(name, shapes[name])] == rows:
            recognised.append(name)
    owners = {checkpoint.aliases.get(name, name) for name in recognised}
    doubtful = [name for name in candidates if checkpoint.aliases.get(name, name) not in owners]
    if doubtful:
        raise CheckpointError(
            f"Cannot add tokens: {some(doubtful)} has a dimension of {rows}, as the vocabulary has, and its name does "
            f"not tell whether that counts tokens. These do: {some(recognised, 12) or 'none'}. {_NAME_THEM}"
        )
    if not recognised:
        raise CheckpointError(f"Cannot add tokens: no tensor has the config's {rows} rows. {_NAME_THEM}")
    return recognised


def _refuse_dora(shapes: Mapping[str, Shape], names: Collection[str]) -> None:
    """DoRA divides an embedding by norms over all its tokens, and gives each row of a head a length of its own."""
    modules = {_module(name) for name in names}
    magnitudes = [name for name in shapes if peft_names.MAGNITUDES in name and _module(name) in modules]
    if magnitudes:
        raise CheckpointError(
            f"Cannot add tokens under DoRA, which normalises the weights: {some(magnitudes)}. "
            "Export the model with --merge-lora, and add the tokens to that."
        )


def find(
    checkpoint: Checkpoint, shapes: Mapping[str, Shape], chosen: Collection[str], configured_rows: int | None
) -> TokenTensors:
    """Of the tensors in `shapes`, those that the user has `chosen`, or else those that we recognise."""
    names = chosen or _recognised(checkpoint, shapes, configured_rows)
    _refuse_dora(shapes, names)

    axes = {}
    for name in names:
        owner = checkpoint.aliases.get(name, name)
        if not shapes[name] or not checkpoint.parameters[owner].holds_numbers:
            raise CheckpointError(f"Cannot add tokens: {name} has no rows of floats to take the mean of. {_NAME_THEM}")
        axes[owner] = _axis(name, shapes[name])
    return TokenTensors(axes, _one_size(shapes, names, "Narrow --token-tensors to one vocabulary."))


def by_rules(checkpoint: Checkpoint, rows: int) -> TokenTensors:
    """Those that the family or the user's rules mark, which have so many `rows`. No other may look like one."""
    _refuse_never_saved(checkpoint)
    axes = {}
    doubtful = []
    for name, parameter in checkpoint.parameters.items():
        placement = parameter.placement
        shape = placement.shard_shape(0, 1)
        if vocabulary.is_vocabulary(parameter):
            axes[name] = 0
        elif isinstance(placement, Opaque) and not placement.replicas:
            if of_size({name: shape}, rows) or of_size({name: shape}, rows // checkpoint.topology.tp):
                doubtful.append(f"{name} ({placement.reason})")
        elif rows in shape and may_be_named_for_tokens(name):
            doubtful.append(name)
    if doubtful:
        raise CheckpointError(
            f"Cannot add tokens: {some(doubtful)} is as large as the vocabulary, and not known to be part of it. "
            "Describe it in a --rules file, with the split 'vocabulary' if it has a row for each token."
        )
    return TokenTensors(axes, rows)
