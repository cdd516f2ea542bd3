"""Shares the layers out over another number of pipeline stages."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.formats.deepspeed import partition, release, stages
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.modules import Modules, modules_for
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import loadable, regroup
from megatron_ext.trainers.megatron import naming
from megatron_ext.trainers.megatron.model import DEEPSPEEDAI, Model
from megatron_ext.transforms.rename import renamed

_FORK_METHOD = "type:transformer"
_GIVE_PARTS = "Give the boundaries that the trainer prints for the new degree with --pipeline-parts."


def can_switch(checkpoint: DeepSpeedCheckpoint) -> bool:
    """The deepspeedai fork has the same model as a pipeline and, with --no-pipeline-parallel, as one module."""
    model = checkpoint.native.model
    if (
        model is None
        or model.trainer != DEEPSPEEDAI
        or checkpoint.native.modules.experts
        or checkpoint.native.modules.objects
    ):
        return False
    return bool(checkpoint.native.ranks) and all(
        model.naming.canonical(name) for name in (*checkpoint.parameters, *checkpoint.aliases)
    )


def switched(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """A single-stage model in the fork's other form."""
    model = checkpoint.native.model
    assert model
    old, to_pipeline = model.naming, model.naming.skeleton is None
    rebased = "untie_embeddings_and_output_weights" in model.args or "ds_pipeline_enabled" not in model.args
    skeleton = naming.DEEPSPEEDAI if rebased else naming.TRANSPOSING
    new = naming.pipeline(skeleton, old.layers, model.tied) if to_pipeline else naming.language_model(old.layers)

    def rename(name: str) -> str:
        return new.spell(old.canonical(name) or "")

    args = {**checkpoint.native.args, "no_pipeline_parallel": not to_pipeline, "ds_pipeline_enabled": to_pipeline}
    modules = modules_for(list(map(rename, checkpoint.parameters)), new)
    result = renamed(checkpoint.with_native(modules=Modules()), rename).with_native(modules=modules)
    return result.with_native(model=replace(model, naming=new), args=args)


def _members(checkpoint: DeepSpeedCheckpoint, parts: Sequence[int]) -> list[list[str]]:
    model, modules, tied = (
        checkpoint.native.model,
        checkpoint.native.modules,
        stages.tied_names(checkpoint.native.modules),
    )
    several = len(checkpoint.native.stages) > 1
    again = [name for name in checkpoint.native.stages[-1] if name in tied] if several else stages.tied_again(modules)
    if model:
        return stages.members(modules, parts, stages.head_index(model), again)
    middle = any(name in tied for names in checkpoint.native.stages[1:-1] for name in names)
    if tied and len(parts) > 2 and (middle or not several):
        raise CheckpointError(f"The files do not tell which stages use {some(tied)}. Keep the PP, or use to-universal.")
    return stages.members(modules, parts, parts[-1] - 1, again)


def _is_usable(checkpoint: DeepSpeedCheckpoint, model: Model, parts: list[int]) -> bool:
    """Every stage has a layer that the method counts, and parameters; the first has the embedding."""
    counted = partition.counted(stages.layer_types(model, checkpoint.dtype), model.partition_method)
    held = _members(checkpoint, parts)
    busy = all(any(counted[start:stop]) for start, stop in itertools.pairwise(parts))
    return busy and all(held) and held[0][0] == next(iter(checkpoint.parameters))


def _computed(checkpoint: DeepSpeedCheckpoint, pp: int, writer: Release) -> list[int] | None:
    model = checkpoint.native.model
    assert model
    if pp > model.naming.layers + 8:
        return None
    parts = stages.boundaries(model, checkpoint.dtype, pp, writer)
    return parts if pp == 1 or _is_usable(checkpoint, model, parts) else None


def _hangs(checkpoint: DeepSpeedCheckpoint, parts: list[int]) -> bool:
    """Whether these stages would hang at the ZeRO stage that they get by default."""
    scheme = regroup.scheme(checkpoint) if checkpoint.optimizer and checkpoint.groups else None
    if scheme is None or checkpoint.optimizer is None or checkpoint.native.zero.form not in (Form.ZERO, Form.ZERO3):
        return False
    return loadable.are_uneven([scheme(names) for names in _members(checkpoint, parts)])


def valid_degrees(checkpoint: DeepSpeedCheckpoint, writer: Release) -> list[int]:
    """The PP degrees at which the model runs."""
    now = checkpoint.topology.pp
    if not checkpoint.native.modules.layers:
        return valid_degrees(switched(checkpoint), writer) if can_switch(checkpoint) else [1]
    if checkpoint.native.model is None:
        return sorted({1, now})
    degrees = [1]
    try:
        for pp in range(2, min(checkpoint.native.model.naming.layers + 8, 256) + 1):
            parts = _computed(checkpoint, pp, writer)
            if parts and not _hangs(checkpoint, parts):
                degrees.append(pp)
    except CheckpointError:
        return sorted({1, now})
    return degrees


def _same_partitioning(a: Release, b: Release) -> bool:
    return all(a.since(v) == b.since(v) for v in (release.EVEN_UNIFORM_PARTITION, release.EXACT_BALANCED_PARTITION))


def _parts(
    checkpoint: DeepSpeedCheckpoint, pp: int, writer: Release, method: str | None
) -> tuple[list[int], DeepSpeedCheckpoint]:
    model, old = checkpoint.native.model, checkpoint.topology.pp
    if pp == 1:
        return [0, max(checkpoint.native.modules.layers) + 16], checkpoint
    if model is None:
        raise CheckpointError(f"This is no model that we know the layers of. {_GIVE_PARTS}")
    if method and model.trainer == DEEPSPEEDAI:
        if method != _FORK_METHOD:
            raise CheckpointError(
                f"The deepspeedai fork has no --pp-partition-method: it always uses '{_FORK_METHOD}'. "
                f"If you changed that in its code: {_GIVE_PARTS}"
            )
    elif method:
        checkpoint = checkpoint.with_native(model=replace(model, args={**model.args, "pp_partition_method": method}))
        checkpoint = checkpoint.with_native(args={**checkpoint.native.args, "pp_partition_method": method})
    elif old > 1 and checkpoint.native.stages:
        releases = (checkpoint.native.release, Release.recorded("0.6.0"), Release.recorded(release.CURRENT))
        if all(
            _members(checkpoint, stages.boundaries(model, checkpoint.dtype, old, r)) != checkpoint.native.stages
            for r in releases
        ):
            raise CheckpointError(f"The source's stages are not those of '{model.partition_method}'. {_GIVE_PARTS}")
    parts = _computed(checkpoint, pp, writer)
    if parts is None:
        assert checkpoint.native.model
        raise CheckpointError(
            f"Cannot use PP={pp}: DeepSpeed {writer} would leave a stage without a layer when it shares out "
            f"{model.naming.layers} blocks by '{checkpoint.native.model.partition_method}'. "
            f"Choose {choices(valid_degrees(checkpoint, writer))}."
        )
    return parts, checkpoint


def restage(
    checkpoint: DeepSpeedCheckpoint, pp: int, writer: Release, method: str | None, given: Sequence[int] | None
) -> DeepSpeedCheckpoint:
    if not checkpoint.native.modules.layers:
        if pp == 1 and not given and not method:
            return checkpoint
        if not can_switch(checkpoint):
            raise CheckpointError(f"Cannot use PP={pp}: this model is not saved as a pipeline's layers. Choose 1.")
        checkpoint = switched(checkpoint)
    if min(checkpoint.native.modules.layers) < 0:
        raise CheckpointError(
            "This universal checkpoint does not say which layer its tied module is. Use the original."
        )
    if pp == checkpoint.topology.pp and not given and not method:
        if pp == 1 or _same_partitioning(writer, checkpoint.native.release):
            return checkpoint
        if checkpoint.native.model is None:
            what = f"DeepSpeed {writer} may share out the layers over the stages otherwise than {checkpoint.native.release} did."
            return checkpoint.losing(Loss(LossName.UNKNOWN_LAYOUT, what, _GIVE_PARTS))
    if given:
        parts, model = list(given), checkpoint.native.model
        count = len(stages.layer_types(model, checkpoint.dtype)) if model else max(checkpoint.native.modules.layers) + 1
        if len(parts) != pp + 1 or parts[0] != 0 or parts != sorted(set(parts)) or parts[-1] < count:
            raise CheckpointError(f"--pipeline-parts needs {pp + 1} rising numbers, from 0 to at least {count}.")
    else:
        parts, checkpoint = _parts(checkpoint, pp, writer, method)
    held = _members(checkpoint, parts)
    if not all(held) or {name for names in held for name in names} != set(checkpoint.parameters):
        raise CheckpointError(f"The boundaries {parts} leave a stage with no parameters. Give others.")
    return replace(checkpoint, groups=regroup.for_stages(checkpoint, held)).with_native(stages=held)
