"""What every ZeRO stage needs to lay out the optimizer of one model-parallel rank as the target release saves it.

The stages themselves are in write_stage_0, write_stages_1_and_2 and write_stage_3.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from megatron_ext.containers.records import Global, Record
from megatron_ext.core.block_codes import BlockCode
from megatron_ext.core.dtypes import FLOAT32, UINT8, DType
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.optimizer import Group, OptimizerState
from megatron_ext.core.parameter import MASTER, Kind, Parameter, Scalar, cast_value
from megatron_ext.core.placement import Block
from megatron_ext.core.plan import Plan, blank
from megatron_ext.core.tensors import Chain, Line, Stretch, shard
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed import release, run_state
from megatron_ext.formats.deepspeed.experts import Experts
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form, is_adopted
from megatron_ext.formats.deepspeed.zero import bitsandbytes
from megatron_ext.trainers.torch_optimizer import saved_scalar, saved_settings

PARTITIONED_FORMS = (Form.ZERO, Form.BF16, Form.ZERO3)  # each DP rank has a piece, in an optimizer file of its own
UNPARTITIONED_FORMS = (Form.FLAT, Form.SHAPED, Form.PLAIN)  # each DP rank has the whole, and only one saves it

Entry = dict[str, Any]  # what a torch optimizer keeps for one of its tensors: counts and moments, by name


def trained_names(checkpoint: DeepSpeedCheckpoint, group: Group) -> list[str]:
    """The parameters of a group that are not frozen."""
    return [name for name in group.names if checkpoint.parameters[name].kind == Kind.TRAINABLE]


def divide_rounding_up(dividend: int, divisor: int) -> int:
    """The ceiling of the quotient, without a detour through floats."""
    return -(-dividend // divisor)


class Slot(NamedTuple):
    """Where a parameter goes in a line of a buffer's pieces. Padding follows it up to `stop`."""

    name: str
    line: Line
    start: int
    stop: int


SlotsIn = Callable[[Sequence[View]], Iterator[Slot]]  # the slots of a buffer's parameters, in one state's pieces


@dataclass
class Buffer:
    """One of the tensors that the optimizer updates, with its moments and counts. It may hold many parameters."""

    pieces: dict[str, list[View]]  # for the master and each moment, the piece of each rank that shares the buffer
    scalars: dict[str, Scalar]
    others: list[Entry]  # what each of those ranks keeps besides, in another shape than its piece

    def entry(self, rank: int, numel: int | None = None) -> Entry:
        """One rank's counts and moments. With `numel`, the moments are trimmed to that length."""
        entry = {key: saved_scalar(scalar) for key, scalar in self.scalars.items()}
        for state in self.pieces:
            if state != MASTER:
                entry[state] = self._piece(state, rank, numel)
        return entry | self.others[rank]

    def master(self, rank: int, numel: int | None = None) -> View:
        """One rank's piece of the master. With `numel`, it is trimmed to that length."""
        return self._piece(MASTER, rank, numel)

    def _piece(self, state: str, rank: int, numel: int | None) -> View:
        piece = self.pieces[state][rank]
        if numel is None:
            return piece
        return replace(piece, shape=(numel,))


class RankWriter:
    """One model-parallel rank of the target, which puts its shards of the parameters into the plan."""

    def __init__(self, plan: Plan, checkpoint: DeepSpeedCheckpoint, stage: int, tp_rank: int) -> None:
        self.plan = plan
        self.checkpoint = checkpoint
        self.stage = stage  # of the pipeline
        self.tp_rank = tp_rank

        self.topology = checkpoint.topology
        self.mp_rank = stage * self.topology.tp + tp_rank
        self.release = checkpoint.native.release
        self.zero = checkpoint.native.zero
        self.config = run_state.config_of(checkpoint.native.run)
        self.experts = Experts(checkpoint.parameters if checkpoint.native.modules.has_experts else ())
        self.groups = checkpoint.groups[stage] if checkpoint.groups else []
        self.shapes: dict[str, Shape] = {}  # of this rank's shards of the groups' parameters
        for group in self.groups:
            for name in group.names:
                self.shapes[name] = self.shape_of(checkpoint.parameters[name])

    @property
    def optimizer(self) -> OptimizerState:
        """The optimizer's state, for code that only runs if there is one."""
        assert self.checkpoint.optimizer
        return self.checkpoint.optimizer

    def shape_of(self, parameter: Parameter) -> Shape:
        """The shape of this rank's shard."""
        return parameter.placement.shard_shape(self.tp_rank, self.topology.tp)

    def blocks_of(self, parameter: Parameter) -> Sequence[Block]:
        """The blocks of the whole tensor that make up this rank's shard."""
        return parameter.placement.blocks(self.tp_rank, self.topology.tp)

    def filled_buffer(
        self, names: Sequence[str], piece_shape: Shape, rank_count: int, slots_in: SlotsIn, without: str | None = None
    ) -> Buffer:
        """A buffer with every state that any of these parameters has, but for the one that it is `without`."""
        scalars = {} if self.zero.as_saved else self._common_scalars(names)
        buffer = Buffer({}, scalars, [{} for _ in range(rank_count)])
        for state, dtype in self.state_dtypes(names).items():
            if state == without:
                continue
            code = self._encoding(names, state)
            saved_dtype = UINT8 if code else dtype
            pieces = [blank(piece_shape, saved_dtype, requires_grad=state == MASTER) for _ in range(rank_count)]
            buffer.pieces[state] = pieces
            if code:
                self._encode(buffer, state, code, slots_in(pieces))
                continue
            for name, line, start, stop in slots_in(pieces):
                self.place(name, state, dtype, line, start)
                self.plan.pad(dtype, line, start + prod(self.shapes[name]), stop)
        return buffer

    def state_dtypes(self, names: Sequence[str]) -> dict[str, DType]:
        """The states that are to be laid out for these parameters."""
        dtypes: dict[str, DType] = {}
        for name in names:
            parameter = self.checkpoint.parameters[name]
            moments = [] if self.zero.as_saved else parameter.moments
            for state in (*moments, MASTER):
                if state in parameter.states and state not in dtypes:
                    dtypes[state] = parameter.dtype(state)
        return dtypes

    def _encoding(self, names: Sequence[str], state: str) -> BlockCode | None:
        """A buffer is in 8 bits if any of its parameters was."""
        for name in names:
            if code := self.checkpoint.parameters[name].encodings.get(state):
                return code
        return None

    def _encode(self, buffer: Buffer, state: str, code: BlockCode, slots: Iterable[Slot]) -> None:
        """Each rank's piece is encoded by itself, across the parameters in it."""
        stretches: dict[View, list[Stretch]] = {piece: [] for piece in buffer.pieces[state]}
        for name, line, start, _ in slots:
            parameter = self.checkpoint.parameters[name]
            if state not in parameter.states:
                continue
            value = cast_value(parameter.value(state), FLOAT32)
            values = shard(value, parameter.placement, self.tp_rank, self.topology.tp)
            for run_start, run_stop, piece, offset in line.runs(start, start + values.numel):
                stretches[piece].append(Stretch(offset, offset + run_stop - run_start, values, run_start - start))
        for piece, others in zip(buffer.pieces[state], buffer.others):
            others.update(bitsandbytes.encode(self.plan, state, piece, stretches[piece], code))

    def _common_scalars(self, names: Sequence[str]) -> dict[str, Scalar]:
        """The one set of counts that a buffer has for all its parameters."""
        parameters = self.checkpoint.parameters
        counted = [name for name in names if parameters[name].scalars]
        if not counted:
            return {}
        first, *others = counted
        for name in others:
            if parameters[name].scalars != parameters[first].scalars:
                raise CheckpointError(
                    f"{name} and {first} have taken different numbers of steps, and this stage keeps one "
                    "count for both. Stay at stage 0, or start the count afresh with 'edit --reset-step'."
                )
        return parameters[first].scalars

    def place(self, name: str, state: str, dtype: DType, line: Line, offset: int) -> None:
        """Puts this rank's shard of one state at `offset` of a line of pieces, or zeros if the parameter lacks it."""
        parameter = self.checkpoint.parameters[name]
        shape = self.shapes[name]
        if state in parameter.states:
            value = cast_value(parameter.value(state), dtype)
            self.plan.place(value, self.blocks_of(parameter), shape, line, offset)
        else:
            self.plan.pad(dtype, line, offset, offset + prod(shape))

    def flat_buffer(
        self, names: Sequence[str], starts: Sequence[int], piece_numel: int, rank_count: int, without: str | None = None
    ) -> Buffer:
        """A buffer that has the parameters end to end and is cut into equal pieces. What lies between them is zero.

        `starts` is as `order.offsets` gives it.
        """
        next_starts = [*starts[1:-1], piece_numel * rank_count]

        def slots_in(pieces: Sequence[View]) -> Iterator[Slot]:
            line = Chain(pieces)
            for name, start, next_start in zip(names, starts, next_starts):
                yield Slot(name, line, start, next_start)

        return self.filled_buffer(names, (piece_numel,), rank_count, slots_in, without)

    def torch_state_dict(self, entries_by_group: list[list[Entry]], rank: int, step_factor: int = 1) -> dict[str, Any]:
        """The state_dict of the torch optimizer inside DeepSpeed's, for a DP rank or, in stage 0, an EP rank.

        A group's step is multiplied by `step_factor`.
        """
        if self.zero.as_saved:
            return self.zero.as_saved[self.mp_rank][rank]
        state: dict[int, Entry] = {}
        param_groups = []
        first_index = 0
        for group, entries in zip(self.groups, entries_by_group):
            assert group.settings is not None
            indices = list(range(first_index, first_index + len(entries)))
            first_index += len(entries)
            for index, entry in zip(indices, entries):
                if entry:
                    state[index] = bitsandbytes.nested(entry) if self.zero.nested_entries else entry
            param_group = saved_settings(group.settings)
            param_group["params"] = indices
            if type(group.settings.get("step")) is int:
                param_group["step"] *= step_factor
            param_groups.append(param_group)
        return {"state": state, "param_groups": param_groups}

    def extras(self, *, overflow: bool = False, clip_grad: bool = False) -> dict[str, Any]:
        """The two small keys, as far as the target's optimizer saves them, and then those that we do not know."""
        saved = self.zero.extras
        extras = {}
        if overflow:
            extras["overflow"] = saved.get("overflow", False)
        if clip_grad and (clipping := self._clipping()) is not None:
            extras["clip_grad"] = clipping
        for key, value in saved.items():
            if key not in ("overflow", "clip_grad"):
                extras[key] = value
        return extras

    def _clipping(self) -> Any:
        """The run's gradient clipping, which replaces the job's on loading. None leaves the job's own in force."""
        configured = self.config.get("gradient_clipping", self.checkpoint.native.args.get("clip_grad"))
        clipping = self.zero.extras.get("clip_grad", configured)
        has_default = bool(self.config) and not is_adopted(self.checkpoint)
        if clipping is None and (has_default or self.zero.form == Form.FLAT):  # whose loader wants a value
            return 1.0 if self.release.since(release.CLIPS_BY_DEFAULT) else 0.0
        return clipping

    def saved_zero_stage(self) -> int | Record:
        """The value under `zero_stage`. Before it became an enum, stage 1 was recorded as 2."""
        zero_stage = self.checkpoint.native.zero_stage or 0
        if not self.release.since(release.STAGE_AS_ENUM):
            return max(zero_stage, 2)
        return Record(Global("deepspeed.runtime.zero.config", "ZeroStageEnum"), (zero_stage,))
