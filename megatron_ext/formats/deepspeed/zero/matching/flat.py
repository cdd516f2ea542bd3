"""Matches the flat buffers of stages 0 to 2, in which a group's parameters lie end to end.

Where the files do not give the order, it is rebuilt and then proved by the masters' values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from megatron_ext.core.errors import DamagedError, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.tensors import Chain, Flat, Tensor
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed.zero import muon
from megatron_ext.formats.deepspeed.zero.matching import orders
from megatron_ext.formats.deepspeed.zero.matching.clues import Clues, ExpertRank, Match, NamedBuffer
from megatron_ext.formats.deepspeed.zero.matching.evidence import Evidence
from megatron_ext.formats.deepspeed.zero.matching.orders import Order
from megatron_ext.formats.deepspeed.zero.muon import Matrix
from megatron_ext.formats.deepspeed.zero.order import offsets, shuffled
from megatron_ext.formats.deepspeed.zero.saved_optimizer import Buffer, SavedOptimizer


def add_matches(match: Match, saved: SavedOptimizer, clues: Clues, expert_rank: ExpertRank, reader: Reader) -> None:
    """Adds to `match` the state of every parameter that one EP rank trains."""
    buffers = expert_rank.own(saved.buffers)
    evidence = Evidence(buffers, clues.shapes, clues.weights, reader)
    is_recorded = clues.lists_buffer_order and len(clues.param_shapes) == len(buffers)
    if is_recorded and buffers:
        order = [expert_rank.global_names(shapes) for shapes in clues.param_shapes]
        if not orders.fits(order, buffers, clues.shapes):
            raise DamagedError(f"The partitions of {clues.label} do not add up to its parameters. Restore one save.")
    else:
        order = _rebuilt_order(evidence, clues, expert_rank, reader)
        match.by_value = True
    match.mismatched += evidence.mismatches(order)

    for buffer, names in zip(buffers, order):
        if expert_rank.ep_rank == 0:
            match.buffers.append(NamedBuffer(buffer, names))
        chains = {state: Chain(views) for state, views in saved.usable_views(buffer).items()}
        starts = offsets(names, clues.shapes, buffer.gaps)
        momenta = _muon_momenta(saved, buffer, [Matrix(n, clues.shapes[n], at) for n, at in zip(names, starts)], reader)
        for name, offset in zip(names, starts):
            states: dict[str, Tensor] = {}
            if name in momenta:
                states[muon.MOMENTUM] = momenta[name]
            for state, chain in chains.items():
                states[state] = Flat(clues.shapes[name], chain.views[0].dtype, chain, offset)
            match.add(name, buffer, states)


def _muon_momenta(saved: SavedOptimizer, buffer: Buffer, matrices: list[Matrix], reader: Reader) -> dict[str, Tensor]:
    """The momentum of each matrix. Empty unless Muon has updated this buffer in stage 1 or 2."""
    if not any(buffer.momenta):
        return {}
    momenta = muon.read(buffer.momenta, matrices, saved.offloaded, reader)
    saved.offloaded = not momenta.is_whole
    if momenta.differing:
        why = Note.of("muon-copies-differ", names=momenta.differing)
        saved.losses_if_cut.append(Loss(LossName.RANK_STATE, why))
    return momenta.by_name


def _rebuilt_order(evidence: Evidence, clues: Clues, expert_rank: ExpertRank, reader: Reader) -> Order:
    """The first candidate that fits the buffers and that all weights agree with. Refuses the save if none does."""
    pools = _pools(clues, expert_rank)
    by_slice_mappings = [expert_rank.global_names(buffer.mapped_names) for buffer in evidence.buffers]
    disproved = []
    for order in _candidates(evidence, pools, by_slice_mappings):
        if not orders.fits(order, evidence.buffers, clues.shapes):
            continue
        if next(evidence.mismatches(order), None) is None:
            return order
        disproved.append(order)

    mismatches = [list(evidence.mismatches(order)) for order in disproved]
    reader.check_touched()  # a wrong CRC says more
    problem = "no order fits its sizes"
    if mismatches:
        fewest = min(mismatches, key=len)
        problem = f"the masters of {some(fewest)} disagree with the 16-bit weights"
    raise DamagedError(
        f"{clues.label} does not record which parameter is where, and {problem}. "
        "Restore the files from one save, or list the optimizer's groups in a --rules file."
    )


def _pools(clues: Clues, expert_rank: ExpertRank) -> list[list[str]]:
    """Guesses at the EP rank's parameters: first in the order that the user states, then in the model's."""
    in_stated_order = []
    for pool in map(set, clues.pools):
        if stated := [name for name in clues.stated_names if name in pool]:
            in_stated_order.append(stated)
    return [expert_rank.among(pool) for pool in in_stated_order + clues.pools]


def _candidates(evidence: Evidence, pools: Sequence[Sequence[str]], by_slice_mappings: Order) -> Iterator[Order]:
    """Orders to try, one at a time. The last reads the most."""
    any_pool = list(dict.fromkeys(name for pool in pools for name in pool))
    yield evidence.walk(any_pool, by_views=True)
    yield by_slice_mappings
    for pool in pools:
        for grouping in orders.usual_groupings(pool, evidence.shapes):
            order = orders.cut(grouping, evidence.buffers, evidence.shapes)
            yield order
            yield [shuffled(names, buffer.piece_count) for names, buffer in zip(order, evidence.buffers)]
    yield evidence.walk(any_pool, by_views=False)
