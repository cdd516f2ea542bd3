"""Gives names to an optimizer's buffers: from buffers to each parameter's shards, and to groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from megatron_ext.core.dtypes import is_float
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.geometry import Shape
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.parameter import MASTER, Scalar
from megatron_ext.core.tensors import Chain, Flat, Stored, Stripes, Tensor
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed.experts import Experts, is_expert
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.weights import Shapes
from megatron_ext.formats.deepspeed.zero import old_stage3, order, unnamed
from megatron_ext.formats.deepspeed.zero.read import Buffer, Saved

LIST_THEM = "List the optimizer's groups in a --rules file."


@dataclass
class Clues:
    """What the rest of the checkpoint knows about one (pipeline stage, TP rank)."""

    label: str
    recorded: list[Shapes]  # param_shapes
    recorded_in_order: bool
    stated: Sequence[Sequence[str]]  # the user's groups
    shapes: Shapes
    weights: dict[str, Tensor]
    pools: list[list[str]]
    experts: Experts
    known_trainer: bool  # its groups are in the model's order


@dataclass
class Attached:
    states: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    scalars: dict[str, dict[str, Scalar]] = field(default_factory=dict)
    orders: list[tuple[Buffer, list[str]]] = field(default_factory=list)  # of the first EP rank
    group_of: dict[str, int] = field(default_factory=dict)
    mismatched: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    assumed_order: Loss | None = None
    by_value: bool = False  # the order was not recorded, and was found by holding masters against weights

    def add(self, name: str, buffer: Buffer, states: dict[str, Tensor]) -> None:
        self.group_of.setdefault(name, buffer.group)
        if states and name not in self.states:
            self.states[name], self.scalars[name] = states, buffer.scalars


def _moments_too(saved: Saved, buffer: Buffer) -> list[str]:
    return [state for state in buffer.views if state == MASTER or not saved.obstacle]


def _stage3_order(buffers: list[Buffer], clues: Clues, reader: Reader) -> order.Order:
    ranks = len(buffers[0].views[MASTER]) if buffers else 1
    shapes = {name: shape for listed in clues.recorded for name, shape in listed.items()}
    widths: Shapes = {name: (-(-prod(shape) // ranks),) for name, shape in shapes.items()}
    evidence = order.Evidence([Buffer(b.group, {MASTER: b.views[MASTER][:1]}) for b in buffers], widths, {}, reader)
    if not clues.recorded_in_order:
        stated = [name for group in clues.stated for name in group if name in widths]
        found = evidence.cut(stated or old_stage3.find(buffers, shapes, reader) or ())
    elif len(clues.recorded) == len(buffers):
        found = [list(listed) for listed in clues.recorded]
    else:
        found = evidence.cut(list(widths))
    if clues.recorded_in_order and not (evidence.fits(found) and sum(map(len, found)) == len(widths)):
        raise DamagedError(f"The partitions of {clues.label} do not add up to its parameters. Restore one save.")
    if not evidence.fits(found):
        raise CheckpointError(f"{clues.label} does not record which parameter is where. {LIST_THEM}")
    return found


def _stage3(saved: Saved, clues: Clues, result: Attached, reader: Reader) -> None:
    for buffer, names in zip(saved.buffers, _stage3_order(saved.buffers, clues, reader)):
        result.orders.append((buffer, names))
        offset = 0
        for name in names:
            shape = clues.shapes[name]
            width = -(-prod(shape) // len(buffer.views[MASTER]))
            views = {state: buffer.views[state] for state in _moments_too(saved, buffer)}
            result.add(name, buffer, {s: Flat(shape, v[0].dtype, Stripes(v, offset, width)) for s, v in views.items()})
            offset += width


def _flat(saved: Saved, clues: Clues, ep: int, ep_rank: int, result: Attached, reader: Reader) -> None:
    buffers = [buffer for buffer in saved.buffers if ep_rank % buffer.ep == buffer.ep_rank]
    evidence = order.Evidence(buffers, clues.shapes, clues.weights, reader)

    def overall(lists: Sequence[Sequence[str]]) -> order.Order:
        return [[clues.experts.overall(name, ep, ep_rank) for name in names] for names in lists]

    if clues.recorded_in_order and len(clues.recorded) == len(buffers) and len(clues.recorded) > 0:
        found = overall([list(shapes) for shapes in clues.recorded])
        if not evidence.fits(found):
            raise DamagedError(f"The partitions of {clues.label} do not add up to its parameters. Restore one save.")
    else:
        stated = [[name for group in clues.stated for name in group if name in pool] for pool in clues.pools]
        pools = [clues.experts.held(pool, ep, ep_rank) for pool in (*filter(None, stated), *clues.pools)]
        found = order.rebuild(evidence, pools, overall([buffer.mapped for buffer in buffers]), clues.label)
        result.by_value = True
    result.mismatched += evidence.mismatches(found)
    for buffer, names in zip(buffers, found):
        if ep_rank == 0:
            result.orders.append((buffer, names))
        lines = {state: Chain(buffer.views[state]) for state in _moments_too(saved, buffer)}
        for name, offset in zip(names, order.offsets(names, clues.shapes, buffer.gaps)):
            shape = clues.shapes[name]
            result.add(name, buffer, {s: Flat(shape, c.views[0].dtype, c, offset) for s, c in lines.items()})


def _assumed_order(names: dict[int, str], buffers: list[Buffer], clues: Clues) -> Loss | None:
    """Without masters, only its shape tells whose an entry is. None if that is enough."""
    candidates: dict[Shape, list[str]] = {}
    for name in dict.fromkeys(name for pool in clues.pools for name in pool):
        candidates.setdefault(clues.shapes[name], []).append(name)
    for entry, name in names.items():
        alike = candidates.get(clues.shapes[name], [])
        if buffers[entry].views and len(alike) > 1:
            what = (
                f"The optimizer's entries have no names, and {some(alike, 3)} have one shape. If each group was not "
                "in the model's order (sorted by name, say), they get each other's moments."
            )
            return Loss(LossName.UNKNOWN_LAYOUT, what, LIST_THEM)
    return None


def _per_parameter(saved: Saved, clues: Clues, ep: int, ep_rank: int, result: Attached, reader: Reader) -> None:
    buffers = saved.buffers
    known: dict[tuple[int, str], bool] = {}

    def fits(entry: int, name: str, by_value: bool = True) -> bool:
        views = buffers[entry].views
        if any(pieces[0].shape != clues.shapes.get(name) for pieces in views.values()):
            return False
        if MASTER not in views or name not in clues.weights or not by_value:
            return name not in clues.weights or is_float(clues.weights[name].dtype)
        if (entry, name) not in known:
            known[entry, name] = order.agrees(Stored(views[MASTER][0]), clues.weights[name], reader)
        return known[entry, name]

    groups = [[i for i, buffer in enumerate(buffers) if buffer.group == g] for g in range(len(saved.settings))]
    decayed = {i for i, buffer in enumerate(buffers) if (saved.settings[buffer.group] or {}).get("weight_decay")}
    stated = [name for group in clues.stated for name in group if any(name in pool for pool in clues.pools)]
    listed = clues.experts.held(stated, ep, ep_rank) or [clues.experts.overall(n, ep, ep_rank) for n in saved.names]
    found: tuple[dict[int, str], str | None] | None = None
    if len(set(listed)) == len(buffers) and all(fits(i, name, by_value=False) for i, name in enumerate(listed)):
        found = dict(enumerate(listed)), None
    elif stated and saved.form == Form.PLAIN:
        raise CheckpointError(
            f"The rules file's groups do not fit {clues.label}: its optimizer has {len(buffers)} entries, and they "
            f"list {len(listed)} parameters, or some in another order than the shapes allow. Mend them."
        )
    is_named = found is not None
    for pool in clues.pools:
        found = found or unnamed.assign(groups, decayed, clues.experts.held(pool, ep, ep_rank), fits)
    if found and not is_named and saved.form == Form.PLAIN and not clues.known_trainer:
        result.assumed_order = result.assumed_order or _assumed_order(found[0], buffers, clues)
    if not found and saved.form == Form.SHAPED:  # in any order, if the masters' values leave no doubt
        pool = clues.experts.held(clues.pools[-1], ep, ep_rank)
        options = [[name for name in pool if fits(entry, name)] for entry in range(len(buffers))]
        if len({own[0] for own in options if len(own) == 1}) == len(buffers):
            found = {entry: own[0] for entry, own in enumerate(options)}, None
            result.by_value = True
    if not found:
        problem = f"{clues.label} numbers its optimizer's entries, and they match the parameters in no one way."
        if saved.form == Form.SHAPED:
            raise DamagedError(f"{problem} If no weight was changed by hand: {LIST_THEM}")
        saved.obstacle = saved.obstacle or f"{problem} {LIST_THEM}"
        return
    if found[1] and not result.assumed_order:
        result.notes.append(f"The optimizer's entries have no names. They match in one way only, if {found[1]}.")
    for entry, name in sorted(found[0].items()):
        buffer = buffers[entry]
        if ep_rank == 0:
            result.orders.append((buffer, [name]))
        result.mismatched += [] if fits(entry, name) else [name]
        states: dict[str, Tensor] = {state: Stored(buffer.views[state][0]) for state in _moments_too(saved, buffer)}
        if saved.form == Form.PLAIN and name in clues.weights and (states or not any(b.views for b in buffers)):
            states[MASTER] = clues.weights[name]
        result.add(name, buffer, states)


def attach(saves: list[Saved], clues: Clues, reader: Reader) -> tuple[Attached, int]:
    """`saves` has one entry, or one per EP rank in stage 0. Also gives the EP degree."""
    result = Attached()
    ep = max([len(saves), *(buffer.ep for buffer in saves[0].buffers)])
    if saves[0].form == Form.ZERO3:
        _stage3(saves[0], clues, result, reader)
        return result, 1
    for ep_rank in range(ep):
        method = _per_parameter if saves[0].form in (Form.SHAPED, Form.PLAIN) else _flat
        method(saves[ep_rank % len(saves)], clues, ep, ep_rank, result, reader)
    if ep > 1 and not any(map(is_expert, result.states)) and not saves[0].obstacle:
        raise CheckpointError(f"{clues.label} is partitioned over fewer ranks than DP, but has no known experts.")
    return result, ep
