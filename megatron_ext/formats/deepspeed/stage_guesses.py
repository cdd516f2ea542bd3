"""Which pipeline stage held which layer. The layer files do not say, so the trainer's partitioning is run again."""

from __future__ import annotations

from contextlib import suppress

from megatron_ext.core.errors import CheckpointError
from megatron_ext.formats.deepspeed import experts, release, stages
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.weights import Weights

NamesByStage = list[list[str]]


def likeliest_first(weights: Weights, ranks: Ranks) -> list[NamesByStage]:
    """Each way in which the trainer may have shared out the layers. Empty if we do not know the trainer."""
    pp = ranks.topology.pp
    if weights.modules.stacked:
        return [[weights.order], [_replaced_last(weights)]]
    if pp == 1:
        return [[weights.order]]
    model = weights.model
    if not model or not model.naming.skeleton:
        return []

    # Partitioning changed between releases, so an old one and a new one are tried after the save's own.
    releases = (ranks.release, Release.recorded("0.6.0"), Release.recorded(release.CURRENT))
    modules = weights.modules
    dtype = weights.float_dtype
    guesses: list[NamesByStage] = []
    with suppress(CheckpointError):  # a partition method that we cannot run
        for partitioner in releases:
            boundaries = stages.boundaries(model, dtype, pp, partitioner)
            for tied_to_head in (stages.tied_names_on_head_stage(modules), stages.tied_names(modules)):
                guess = stages.tensors_by_stage(modules, boundaries, stages.head_index(model), tied_to_head)
                if guess not in guesses:
                    guesses.append(guess)
    return guesses


def _replaced_last(weights: Weights) -> list[str]:
    """If the parameters were listed before AutoEP replaced its layers, the new routers and experts come last."""
    routers = tuple(layer.router for layer in weights.modules.stacked)
    return sorted(weights.order, key=lambda name: name.startswith(routers) or experts.is_expert(name))
