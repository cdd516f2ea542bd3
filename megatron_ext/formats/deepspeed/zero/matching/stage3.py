"""Matches stage 3's sub-groups, in which each rank has an equal stripe of every parameter."""

from __future__ import annotations

from collections.abc import Sequence

from megatron_ext.core.errors import CheckpointError, DamagedError
from megatron_ext.core.parameter import MASTER
from megatron_ext.core.tensors import Flat, Stripes, Tensor
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed.shards import Shapes
from megatron_ext.formats.deepspeed.stage3_weights import partition_numel
from megatron_ext.formats.deepspeed.zero.matching import old_stage3, orders
from megatron_ext.formats.deepspeed.zero.matching.clues import Clues, ExpertRank, Match, NamedBuffer
from megatron_ext.formats.deepspeed.zero.matching.orders import Order
from megatron_ext.formats.deepspeed.zero.saved_optimizer import Buffer, SavedOptimizer
from megatron_ext.wording.reading_notes import LIST_THE_GROUPS


def add_matches(match: Match, saved: SavedOptimizer, clues: Clues, expert_rank: ExpertRank, reader: Reader) -> None:
    """Adds to `match` the state of every parameter that one EP rank trains."""
    buffers = expert_rank.own(saved.buffers)
    for buffer, local_names in zip(buffers, _order(buffers, clues, reader)):
        if expert_rank.ep_rank > 0 and buffer.ep == 1:  # the first EP rank has it too
            continue
        names = expert_rank.global_names(local_names)
        if expert_rank.ep_rank == 0:
            match.buffers.append(NamedBuffer(buffer, names))
        views_by_state = saved.usable_views(buffer)
        offset = 0
        for name, local_name in zip(names, local_names):
            shape = clues.shapes[local_name]
            width = partition_numel(shape, buffer.piece_count)
            states: dict[str, Tensor] = {}
            for state, views in views_by_state.items():
                states[state] = Flat(shape, views[0].dtype, Stripes(views, offset, width))
            match.add(name, buffer, states)
            offset += width


def _order(buffers: Sequence[Buffer], clues: Clues, reader: Reader) -> Order:
    """The names in each sub-group. All ranks' pieces are laid out alike, so the first rank's stand for them."""
    shapes: Shapes = {}
    for sub_group_shapes in clues.param_shapes:
        shapes.update(sub_group_shapes)
    ranks = buffers[0].piece_count if buffers else 1
    stripe_shapes: Shapes = {name: (partition_numel(shape, ranks),) for name, shape in shapes.items()}
    for buffer, sub_group_shapes in zip(buffers, clues.param_shapes):
        if buffer.piece_count != ranks:  # AutoEP cuts its experts over fewer ranks than the rest
            for name, shape in sub_group_shapes.items():
                stripe_shapes[name] = (partition_numel(shape, buffer.piece_count),)
    first_pieces = [Buffer(buffer.group, {MASTER: buffer.views[MASTER][:1]}) for buffer in buffers]

    if clues.lists_buffer_order:
        return _recorded_order(first_pieces, stripe_shapes, clues)

    names: Sequence[str] = [name for name in clues.stated_names if name in shapes]
    if not names:
        names = old_stage3.trained_names(buffers, shapes, reader)
    order = orders.cut(names, first_pieces, stripe_shapes)
    if not orders.fits(order, first_pieces, stripe_shapes):
        raise CheckpointError(f"{clues.label} does not record which parameter is where. {LIST_THE_GROUPS}")
    return order


def _recorded_order(first_pieces: Sequence[Buffer], stripe_shapes: Shapes, clues: Clues) -> Order:
    if len(clues.param_shapes) == len(first_pieces):
        order = [list(shapes) for shapes in clues.param_shapes]
    else:  # up to 0.5.3 one dict lists all sub-groups end to end
        order = orders.cut(list(stripe_shapes), first_pieces, stripe_shapes)
    placed = sum(len(names) for names in order)
    if placed != len(stripe_shapes) or not orders.fits(order, first_pieces, stripe_shapes):
        raise DamagedError(f"The partitions of {clues.label} do not add up to its parameters. Restore one save.")
    return order
