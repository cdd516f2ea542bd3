"""What a save lacks. exclude_frozen_parameters drops even the names of the weights, so we go by what is left."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from megatron_ext.core.geometry import Shape
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Kind, Parameter
from megatron_ext.formats.deepspeed import release, run_state, stage3_weights
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.run_state import EXCLUDED_FROZEN
from megatron_ext.models import module_kinds

_LORA_MATRIX = re.compile(r"(?P<module>.+)\.lora_(A|embedding_A)\b")
_INSIDE_A_BLOCK = re.compile(r"(?P<list>.*?\b)(?P<number>\d+)\.(?P<inner>.+)")


class _Block(NamedTuple):
    """One numbered entry of a list of modules, such as 'layers.3'."""

    list_prefix: str
    number: str


class _BlockKind(NamedTuple):
    """What the blocks of one list have in common if they are built alike."""

    list_prefix: str
    inner_modules: tuple[str, ...]


def recorded(names: Collection[str], ranks: Ranks) -> tuple[str, ...] | None:
    """The weights that our own saves and reshapes list as left out. None if the save has no such list."""
    listed = ranks.first.get(EXCLUDED_FROZEN)
    if not isinstance(listed, list):
        return None
    return tuple(str(name) for name in listed if str(name) not in names)


def excluded(
    names: Collection[str], modules: Sequence[str], ranks: Ranks, zero_stage: int | None
) -> tuple[str, ...] | None:
    """Where weights that were left out may have been, or None if nothing shows that any were.

    `names` are the saved tensors and `modules` all modules of the model. Stages 2 and 3 record that they excluded
    something. Stages 0 and 1 do not.
    """
    listed = recorded(names, ranks)
    if listed is not None:
        return listed

    lacking = _weights_under_adapters(names, modules)
    is_flagged = False
    if ranks.release.since(release.EXCLUDES_FROZEN):
        if (zero_stage or 0) >= 2:
            is_flagged = ranks.first.get("frozen_param_shapes", {}) is None
        else:
            lacking += _weights_that_siblings_have(names, modules)
    if not lacking and not is_flagged:
        return None

    occupied = _parents([*names, *modules, *lacking])
    empty_modules = [f"{module}.*" for module in modules if module not in occupied]
    return (*dict.fromkeys(lacking), *empty_modules)


def _parents(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[0] for name in names}


def _weights_under_adapters(names: Collection[str], modules: Sequence[str]) -> list[str]:
    """The weights that PEFT's adapters wrap, and that the save lacks."""
    base_layers = set()
    for name in names:
        adapter = _LORA_MATRIX.match(name)
        if adapter and f"{adapter['module']}.weight" not in names:
            base_layers.add(f"{adapter['module']}.base_layer")

    occupied = _parents([*names, *modules])
    for module in modules:
        if module.endswith(".base_layer") and module not in occupied:
            base_layers.add(module)

    weights = [f"{layer}.weight" for layer in sorted(base_layers)]
    return [weight for weight in weights if weight not in names]


def _weights_that_siblings_have(names: Collection[str], modules: Sequence[str]) -> list[str]:
    """Weights that one numbered block has, and another with the very same modules lacks."""
    lacking = []
    for kind, blocks in _blocks_by_kind(modules).items():
        with_weights = [inner for inner in kind.inner_modules if _any_has_weight(blocks, inner, names)]
        for block in blocks:
            absent = [inner for inner in with_weights if f"{block}.{inner}.weight" not in names]
            lacks_all = len(with_weights) > 1 and len(absent) == len(with_weights)
            if lacks_all or not all(module_kinds.may_be_identity(inner.rpartition(".")[2]) for inner in absent):
                lacking += [f"{block}.{inner}.weight" for inner in absent]
    return lacking


def _blocks_by_kind(modules: Sequence[str]) -> dict[_BlockKind, list[str]]:
    """The names of the numbered blocks, with those that are built alike together."""
    inner_modules: dict[_Block, list[str]] = {}
    for module in modules:
        if parts := _INSIDE_A_BLOCK.fullmatch(module):
            block = _Block(parts["list"], parts["number"])
            inner_modules.setdefault(block, []).append(parts["inner"])

    blocks: dict[_BlockKind, list[str]] = {}
    for block, inside in inner_modules.items():
        kind = _BlockKind(block.list_prefix, tuple(inside))
        blocks.setdefault(kind, []).append(block.list_prefix + block.number)
    return blocks


def _any_has_weight(blocks: Sequence[str], inner_module: str, names: Collection[str]) -> bool:
    return any(f"{block}.{inner_module}.weight" in names for block in blocks)


def saved_in_part(shapes: Mapping[str, Shape]) -> list[str]:
    """The weights of which only a slice was saved.

    Under base_weight_sharding, each rank's OptimizedLinear has a flat slice of its weight, and one is saved.
    """
    sliced = []
    for name, shape in shapes.items():
        prefix = name.removesuffix("weight")
        if len(shape) == 1 and f"{prefix}lora_weight_1.weight" in shapes and f"{prefix}lora_weight_2.weight" in shapes:
            sliced.append(name)
    return sliced


def stage3_losses(parameters: Mapping[str, Parameter], ranks: Ranks) -> list[Loss]:
    """What the ranks of stage 3 had besides the optimizer's state, and failed to save."""
    losses = []
    if frozen := stage3_weights.unsaved_frozen(ranks):
        code = "frozen-of-one-rank-saved" if ranks.lacks_model_files else "frozen-on-nvme-not-saved"
        losses.append(Loss(LossName.FROZEN_WEIGHTS, Note.of(code, names=frozen)))
    if ranks.lacks_model_files:
        buffers = [name for name, parameter in parameters.items() if parameter.kind == Kind.BUFFER and parameter.numel]
        if buffers:
            losses.append(Loss(LossName.RANK_STATE, Note.of("buffers-of-one-rank-saved", names=buffers)))
    return losses


def with_moment_losses(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The checkpoint, with a loss on its optimizer if stage 3 left some moments out.

    Under partial offload a second optimizer updates the sub-groups that stay on the GPU, and it is not saved.
    """
    optimizer = checkpoint.optimizer
    if optimizer is None or checkpoint.native.zero.form != Form.ZERO3 or optimizer.incomplete:
        return checkpoint

    ran_partly_offloaded = _ran_partly_offloaded(checkpoint)
    lacking = []
    for group in checkpoint.groups[0]:
        without_moments = [name for name in group.names if not checkpoint.parameters[name].moments]
        others_have_moments = len(without_moments) < len(group.names)
        if ran_partly_offloaded or others_have_moments:
            lacking += without_moments
    if not lacking:
        return checkpoint

    loss = Loss(LossName.OPTIMIZER_STATE, Note.of("moments-never-saved", names=lacking))
    return replace(checkpoint, optimizer=replace(optimizer, losses=(*optimizer.losses, loss)))


def _ran_partly_offloaded(checkpoint: DeepSpeedCheckpoint) -> bool:
    run = checkpoint.native.run
    zero = run_state.section(run_state.config_of(run), "zero_optimization")
    ratio = run_state.section(zero, "offload_optimizer").get("ratio")
    return isinstance(ratio, (int, float)) and ratio < 1 and bool(run.get("global_steps"))
