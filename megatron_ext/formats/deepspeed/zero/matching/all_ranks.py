"""Matches the buffers of every model-parallel rank to its parameters, and checks that the ranks agree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from megatron_ext.core.block_codes import Decoded, SavedBlocks
from megatron_ext.core.dtypes import UINT8
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.tensors import Chain, Flat, Stored
from megatron_ext.core.views import Storage
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed import stage_guesses
from megatron_ext.formats.deepspeed.experts import Experts, is_expert
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.ranks import ModelRank, Ranks
from megatron_ext.formats.deepspeed.shards import Shapes
from megatron_ext.formats.deepspeed.weights import TIED_MODULES, Weights
from megatron_ext.formats.deepspeed.zero import config
from megatron_ext.formats.deepspeed.zero.matching import custom_stages, flat, per_parameter, stage3
from megatron_ext.formats.deepspeed.zero.matching.clues import Clues, ExpertRank, Match
from megatron_ext.formats.deepspeed.zero.optimizer_files import SavedByRank
from megatron_ext.formats.deepspeed.zero.saved_optimizer import SavedOptimizer
from megatron_ext.formats.protocol import Hints

# The first releases whose param_shapes is in the order of the buffers.
_BUFFER_ORDER_IN_STAGE_3 = (0, 4, 3)
_BUFFER_ORDER = (0, 4, 4)


def match(
    saved: SavedByRank, param_shapes: Mapping[ModelRank, list[Shapes]], weights: Weights, ranks: Ranks, hints: Hints
) -> dict[ModelRank, Match]:
    """Each rank's optimizer state, by parameter. Empty if no optimizer was saved."""
    finder = _ClueFinder(saved, weights, ranks, hints)
    matches: dict[ModelRank, Match] = {}
    has_checked_crcs = False
    for rank, optimizers in saved.items():
        clues = finder.clues_for(rank, param_shapes[rank], _trained_before(rank.stage, matches))
        if masters_moved(optimizers[0]):
            clues = replace(clues, weights={})  # the masters do not round to them
        for optimizer in optimizers:
            optimizer.offloaded = config.is_offloaded(ranks)
        with Reader() as reader:
            matches[rank] = _match_rank(optimizers, clues, reader)
            if matches[rank].mismatched and not has_checked_crcs:
                reader.check_touched()  # a wrong CRC says more than a mismatch
                has_checked_crcs = True
        _decode_moments(matches[rank], optimizers)
        if not optimizers[0].obstacle:
            _check_like_first_tp_rank(matches[rank], matches[ModelRank(rank.stage, 0)], clues.label)
    return matches


def masters_moved(saved: SavedOptimizer) -> bool:
    """Whether a schedule-free optimizer was saved after eval(), which moves the masters and leaves the weights."""
    if saved.form == Form.PLAIN:  # the weights are its masters
        return False
    return any(settings and settings.get("train_mode") is False for settings in saved.settings)


def _decode_moments(match: Match, optimizers: Sequence[SavedOptimizer]) -> None:
    """Puts their values in the place of 8-bit codes."""
    blocks: dict[Storage, SavedBlocks] = {}
    for optimizer in optimizers:
        blocks.update(optimizer.blocks)
    for name, states in match.states.items():
        for state, codes in states.items():
            if codes.dtype != UINT8:
                continue
            if isinstance(codes, Stored):
                codes = Flat(codes.shape, UINT8, Chain([codes.view]))
            assert isinstance(codes, Flat)
            states[state] = Decoded(codes, blocks)
            for _, _, view, _ in codes.line.runs(codes.offset, codes.offset + min(1, codes.numel)):
                match.encodings.setdefault(name, {})[state] = blocks[view.storage].code


class _ClueFinder:
    """Gathers for one rank after another what the weights, the model files and the user tell of it."""

    def __init__(self, saved: SavedByRank, weights: Weights, ranks: Ranks, hints: Hints) -> None:
        self._weights = weights
        self._ranks = ranks
        self._stated_names = [name for group in hints.custom.groups for name in group]
        self._stage_guesses = stage_guesses.likeliest_first(weights, ranks)
        if not self._stage_guesses:
            self._stage_guesses = custom_stages.guesses(saved, weights, ranks, set(self._stated_names))
        self._experts = Experts(weights.order)

    def clues_for(self, rank: ModelRank, param_shapes: list[Shapes], trained_before: set[str]) -> Clues:
        recorded: Shapes = {}
        for buffer_shapes in param_shapes:
            recorded.update(buffer_shapes)
        shards = {name: by_tp_rank[rank.tp_rank] for name, by_tp_rank in self._weights.shards.items()}
        weight_shapes = {name: shard.shape for name, shard in shards.items()}
        _check_same_shapes(recorded, weight_shapes)
        shapes = weight_shapes | recorded

        buffer_names = set(self._ranks.state_of(rank).get("buffer_names") or ())
        pools = []
        for guess in self._guesses(rank.stage, recorded, trained_before):
            pools.append([name for name in guess if name in shapes and name not in buffer_names])

        ordered_since = _BUFFER_ORDER_IN_STAGE_3 if self._ranks.stage3 else _BUFFER_ORDER
        return Clues(
            mp_rank=self._ranks.mp_rank(rank),
            param_shapes=param_shapes,
            lists_buffer_order=self._ranks.release.since(ordered_since),
            stated_names=self._stated_names,
            shapes=shapes,
            weights={name: shard for name, shard in shards.items() if name not in trained_before},
            pools=pools,
            experts=self._experts,
            is_known_trainer=self._weights.model is not None,
        )

    def _guesses(self, stage: int, recorded: Shapes, trained_before: set[str]) -> list[list[str]]:
        """The tensors that a pipeline stage may have. The last resort is all that earlier stages left over."""
        if recorded and not self._experts.counts:  # an MoE's param_shapes names only one EP rank's experts
            return [list(recorded)]
        guesses = [names_by_stage[stage] for names_by_stage in self._stage_guesses]
        left_over = [name for name in self._weights.order if name not in trained_before or _is_tied(name)]
        return [*guesses, left_over]


def _is_tied(name: str) -> bool:
    return name.startswith(TIED_MODULES)


def _trained_before(stage: int, matches: Mapping[ModelRank, Match]) -> set[str]:
    """The parameters that earlier pipeline stages have state for."""
    names: set[str] = set()
    for rank, earlier in matches.items():
        if rank.stage < stage:
            names.update(earlier.states)
    return names


def _check_same_shapes(recorded: Shapes, weight_shapes: Shapes) -> None:
    differing = [name for name, shape in recorded.items() if weight_shapes.get(name, shape) != shape]
    if differing:
        raise DamagedError(f"The shape of {some(differing)} differs between weights and optimizer. Restore one save.")


def _match_rank(optimizers: Sequence[SavedOptimizer], clues: Clues, reader: Reader) -> Match:
    """`optimizers` has one item, or in stage 0 one for each EP rank."""
    first = optimizers[0]
    ep = max([len(optimizers), *(buffer.ep for buffer in first.buffers)])
    result = Match(ep)
    for ep_rank in range(ep):
        saved = optimizers[ep_rank % len(optimizers)]
        expert_rank = ExpertRank(clues.experts, ep, ep_rank)
        if first.form == Form.ZERO3:
            stage3.add_matches(result, saved, clues, expert_rank, reader)
        elif first.is_flat:
            flat.add_matches(result, saved, clues, expert_rank, reader)
        else:
            per_parameter.add_matches(result, saved, clues, expert_rank, reader)

    if ep > 1 and not first.obstacle and not any(is_expert(name) for name in result.states):
        raise CheckpointError(f"{clues.label} is partitioned over fewer ranks than DP, but has no known experts.")
    return result


def _check_like_first_tp_rank(other: Match, first: Match, label: str) -> None:
    if other.group_of != first.group_of or other.scalars != first.scalars:
        raise DamagedError(f"{label} is from another step or model than TP rank 0. Restore one save.")
    if list(other.states) != list(first.states):
        raise DamagedError(f"{label} has its layers in another order than TP rank 0. Restore swapped files.")
