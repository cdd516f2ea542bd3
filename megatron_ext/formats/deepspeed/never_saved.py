"""What a save lacks. exclude_frozen_parameters drops even the names of the weights, so we go by what is left."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from megatron_ext.core.errors import some
from megatron_ext.core.geometry import Shape
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.formats.deepspeed import release, run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.run_state import EXCLUDED_FROZEN

# Some models have nn.Identity under such a name in one block, and a layer with weights in the next.
_MAY_BE_IDENTITY = re.compile(r"\d+|proj|adapter|.*(norm|ln|bn|shortcut|skip|sample|residual|res_conv|project|scale).*")


def _adapted_weights(names: Collection[str], modules: Sequence[str]) -> list[str]:
    """The weights that PEFT's adapters wrap."""
    adapted = {found[1] for name in names if (found := re.match(r"(.+)\.lora_(A|embedding_A)\b", name))}
    bases = {f"{module}.base_layer" for module in adapted if f"{module}.weight" not in names}
    parents = {name.rpartition(".")[0] for name in (*names, *modules)}
    bases |= {module for module in modules if module.endswith(".base_layer") and module not in parents}
    return [f"{base}.weight" for base in sorted(bases) if f"{base}.weight" not in names]


def _sibling_weights(names: Collection[str], modules: Sequence[str]) -> list[str]:
    """Weights that one numbered block has, and another with the very same modules lacks."""
    blocks: dict[tuple[str, str], list[str]] = {}  # by list and number: the modules inside
    for module in modules:
        if found := re.fullmatch(r"(.*?\b)(\d+)\.(.+)", module):
            blocks.setdefault((found[1], found[2]), []).append(found[3])
    alike: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for (prefix, number), inside in blocks.items():
        alike.setdefault((prefix, tuple(inside)), []).append(f"{prefix}{number}")
    lacking = []
    for (_, inner_modules), siblings in alike.items():
        weighted = [inner for inner in inner_modules if any(f"{block}.{inner}.weight" in names for block in siblings)]
        for block in siblings:
            absent = [inner for inner in weighted if f"{block}.{inner}.weight" not in names]
            whole_block = len(absent) == len(weighted) > 1
            if whole_block or not all(_MAY_BE_IDENTITY.fullmatch(inner.rpartition(".")[2]) for inner in absent):
                lacking += [f"{block}.{inner}.weight" for inner in absent]
    return lacking


def recorded(names: Collection[str], ranks: Ranks) -> tuple[str, ...] | None:
    """What our own saves and reshapes list as left out."""
    listed = ranks.first.get(EXCLUDED_FROZEN)
    return tuple(name for name in map(str, listed) if name not in names) if isinstance(listed, list) else None


def excluded(
    names: Collection[str], modules: Sequence[str], ranks: Ranks, zero_stage: int | None
) -> tuple[str, ...] | None:
    """Where weights that were left out may have been, or None if nothing shows that any were.

    `names` are the saved tensors and `modules` all modules of the model. Stages 2 and 3 record that they excluded
    something. Stages 0 and 1 do not.
    """
    if (listed := recorded(names, ranks)) is not None:
        return listed
    can_exclude = ranks.release.since(release.EXCLUDES_FROZEN)
    records_it = (zero_stage or 0) >= 2
    flagged = can_exclude and records_it and ranks.first.get("frozen_param_shapes", {}) is None
    traces = _adapted_weights(names, modules)
    if can_exclude and not records_it:
        traces += _sibling_weights(names, modules)
    if not traces and not flagged:
        return None
    occupied = {name.rpartition(".")[0] for name in (*names, *modules, *traces)}
    return (*dict.fromkeys(traces), *(f"{module}.*" for module in modules if module not in occupied))


def saved_in_part(shapes: Mapping[str, Shape]) -> list[str]:
    """Under base_weight_sharding, each rank's OptimizedLinear has a flat slice of its weight, and one is saved."""
    sliced = []
    for name, shape in shapes.items():
        module = name.removesuffix("weight")
        if len(shape) == 1 and f"{module}lora_weight_1.weight" in shapes and f"{module}lora_weight_2.weight" in shapes:
            sliced.append(name)
    return sliced


def with_moment_losses(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Under partial offload a second optimizer updates the sub-groups that stay on the GPU, and it is not saved."""
    optimizer = checkpoint.optimizer
    if optimizer is None or checkpoint.native.zero.form != Form.ZERO3 or optimizer.obstacle:
        return checkpoint
    zero = run_state.section(run_state.config_of(checkpoint.native.run), "zero_optimization")
    ratio = run_state.section(zero, "offload_optimizer").get("ratio")
    is_partial = isinstance(ratio, (int, float)) and ratio < 1 and bool(checkpoint.native.run.get("global_steps"))
    lacking = []
    for group in checkpoint.groups[0]:
        without = [name for name in group.names if not checkpoint.parameters[name].moments]
        if is_partial or len(without) < len(group.names):
            lacking += without
    if not lacking:
        return checkpoint
    what = f"The moments of {some(lacking)} were never saved, as under partial offload. They would start from zero."
    losses = (*optimizer.losses, Loss(LossName.OPTIMIZER_STATE, what))
    return replace(checkpoint, optimizer=replace(optimizer, losses=losses))
