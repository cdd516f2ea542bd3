"""Lays out the optimizer of one model-parallel rank exactly as the target release would save it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import gcd, prod
from typing import Any

import numpy as np

from megatron_ext.containers.records import Global, Record, Size, instance
from megatron_ext.core.dtypes import DType
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.optimizer import Group, Settings
from megatron_ext.core.parameter import MASTER, Kind, Scalar, cast_value
from megatron_ext.core.plan import Plan, blank
from megatron_ext.core.tensors import Chain, Line, Stripes
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed import experts, release, run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.zero import loss_scale, order
from megatron_ext.formats.deepspeed.zero.read import BASE, INNER, PIECES


def saved_scalar(scalar: Scalar) -> Any:
    """A tensor of its own each time: optimizers add to their step in place."""
    return scalar.value if scalar.dtype is None else View.holding(np.full(scalar.shape, scalar.value, scalar.dtype))


def saved_settings(settings: Settings | None) -> Settings:
    return {key: saved_scalar(v) if isinstance(v, Scalar) else v for key, v in (settings or {}).items()}


def trained(checkpoint: DeepSpeedCheckpoint, group: Group) -> list[str]:
    return [name for name in group.names if checkpoint.parameters[name].kind == Kind.TRAINABLE]


@dataclass
class _Pack:
    """One buffer's tensors, by state and then by rank."""

    views: dict[str, list[View]]
    scalars: dict[str, Scalar]

    def entry(self, rank: int, numel: int | None = None) -> dict[str, Any]:
        entry = {key: saved_scalar(scalar) for key, scalar in self.scalars.items()}
        return entry | {state: self.piece(state, rank, numel) for state in self.views if state != MASTER}

    def piece(self, state: str, rank: int, numel: int | None = None) -> View:
        view = self.views[state][rank]
        return view if numel is None else replace(view, shape=(numel,))


@dataclass
class RankWriter:
    plan: Plan
    checkpoint: DeepSpeedCheckpoint
    stage: int
    tp_rank: int
    shapes: dict[str, Shape] = field(init=False)

    def __post_init__(self) -> None:
        checkpoint = self.checkpoint
        self.groups = checkpoint.groups[self.stage] if checkpoint.groups else []
        self.topology, self.release = checkpoint.topology, checkpoint.native.release
        self.experts = experts.Experts(checkpoint.parameters if checkpoint.native.modules.experts else ())
        self.zero = checkpoint.native.zero
        self.config = run_state.config_of(checkpoint.native.run)
        names = [name for group in self.groups for name in group.names]
        placements = {name: checkpoint.parameters[name].placement for name in names}
        self.shapes = {name: place.shard_shape(self.tp_rank, self.topology.tp) for name, place in placements.items()}
        if checkpoint.optimizer:
            self.optimizer = checkpoint.optimizer

    def _pack(self, names: Sequence[str], shape: Shape, ranks: int) -> _Pack:
        parameters = [self.checkpoint.parameters[name] for name in names]
        dtypes: dict[str, DType] = {}
        for parameter in parameters:
            dtypes |= {
                s: parameter.dtype(s) for s in (*parameter.moments, MASTER) if s in parameter.states and s not in dtypes
            }
        counted = {name: p.scalars for name, p in zip(names, parameters) if p.scalars}
        scalars = next(iter(counted.values()), {})
        if odd := next((name for name, own in counted.items() if own != scalars), None):
            raise CheckpointError(
                f"{odd} and {next(iter(counted))} have taken different numbers of steps, and this stage keeps one "
                "count for both. Stay at stage 0, or start the count afresh with 'edit --reset-step'."
            )
        views = {s: [blank(shape, dtype, s == MASTER) for _ in range(ranks)] for s, dtype in dtypes.items()}
        return _Pack(views, scalars)

    def _place(self, name: str, state: str, dtype: DType, line: Line, offset: int) -> None:
        parameter, shape = self.checkpoint.parameters[name], self.shapes[name]
        if state in parameter.states:
            blocks = parameter.placement.blocks(self.tp_rank, self.topology.tp)
            self.plan.place(cast_value(parameter.value(state), dtype), blocks, shape, line, offset)
        else:
            self.plan.pad(dtype, line, offset, offset + prod(shape))

    def _end_to_end(self, names: Sequence[str], starts: Sequence[int], shape: Shape, ranks: int) -> _Pack:
        pack = self._pack(names, shape, ranks)
        for state, views in pack.views.items():
            line = Chain(views)
            for name, start, stop in zip(names, starts, [*starts[1:-1], line.starts[-1]]):
                self._place(name, state, views[0].dtype, line, start)
                self.plan.pad(views[0].dtype, line, start + prod(self.shapes[name]), stop)
        return pack

    def _holders(self, group: Group) -> list[list[int]]:
        """The DP ranks that share the group's buffer, for each EP rank that has one."""
        counts = (
            [self.experts.counts[layer] for name in group.names if (layer := experts.layer_of(name))]
            if self.experts.counts
            else []
        )
        ep = min([self.topology.ep, *counts]) if counts else 1
        data_first = self.config.get("use_data_before_expert_parallelism") is True
        return [experts.holders(self.topology.dp, ep, ep_rank, data_first) for ep_rank in range(ep)]

    def _buffer_order(self, group: Group, ep_rank: int, ranks: int) -> list[str]:
        names = self.experts.held(trained(self.checkpoint, group), self.topology.ep, ep_rank)
        shuffle = self.zero.round_robin and self.zero.form == Form.ZERO
        return order.shuffled(names, ranks) if shuffle else names

    def _width(self, name: str) -> int:
        return -(-prod(self.shapes[name]) // self.topology.dp)

    def _sub_groups(self, group: Group) -> list[list[str]]:
        by_dtype: dict[str, list[str]] = {}
        for name in trained(self.checkpoint, group):
            mixed = self.release.since(release.ALIGNMENT_PADDINGS)
            by_dtype.setdefault(self.checkpoint.parameters[name].dtype().name if mixed else "", []).append(name)
        result: list[list[str]] = []
        for _, names in sorted(by_dtype.items()):
            size = self.zero.sub_group_size
            for name in names:
                if size >= self.zero.sub_group_size:
                    result.append([])
                    size = 0
                result[-1].append(name)
                size += self._width(name)
        return result

    def param_shapes(self, sub_groups: bool) -> list[OrderedDict[str, Size]]:
        if sub_groups:
            orders = [names for group in self.groups for names in self._sub_groups(group)]
        else:
            orders = [self._buffer_order(group, 0, len(self._holders(group)[0])) for group in self.groups]
        return [OrderedDict((name, Size(self.shapes[name])) for name in names) for names in orders]

    def _torch_state(self, entries: list[list[dict[str, Any]]], step_factor: int = 1) -> dict[str, Any]:
        state: dict[int, Any] = {}
        param_groups, count = [], 0
        for group, own in zip(self.groups, entries):
            assert group.settings is not None
            state |= {count + i: entry for i, entry in enumerate(own) if entry}
            param_groups.append({**saved_settings(group.settings), "params": list(range(count, count + len(own)))})
            if type(group.settings.get("step")) is int:
                param_groups[-1]["step"] *= step_factor
            count += len(own)
        return {"state": state, "param_groups": param_groups}

    def _extras(self, *keys: str) -> dict[str, Any]:
        defaults = {
            "overflow": False,
            "clip_grad": self.config.get("gradient_clipping", self.checkpoint.native.args.get("clip_grad", 0.0)),
        }
        known = {key: self.zero.extras.get(key, defaults[key]) for key in keys}
        return known | {key: value for key, value in self.zero.extras.items() if key not in defaults}

    def _stage_value(self) -> Any:
        stage = self.checkpoint.native.zero_stage or 0
        if not self.release.since(release.GROUP_PADDINGS):
            return max(stage, 2)
        return Record(Global("deepspeed.runtime.zero.config", "ZeroStageEnum"), (stage,))

    def _padding(self, numel: int, size: int, ranks: int, rank: int) -> int:
        """What the release records as this rank's padding."""
        if self.zero.form == Form.ZERO and self.release.since(release.EXACT_TRIMMING):
            return min(size, max(0, (rank + 1) * size - numel))
        if rank < ranks - 1:
            return 0
        exact = self.zero.form == Form.BF16 or self.release.since(release.GROUP_PADDINGS)
        return size * ranks - numel if exact else -numel % ranks

    def _mappings(self, names: list[str], starts: list[int], ep_rank: int, size: int, ranks: int) -> list[Any]:
        module = "utils.tensor_fragment" if self.release.since(release.FRAGMENT_MODULE) else "runtime.bf16_optimizer"
        mappings: list[OrderedDict[str, Record]] = [OrderedDict() for _ in range(ranks)]
        for name, start in zip(names, starts):
            stop = start + prod(self.shapes[name])
            for rank in range(start // size, -(-stop // size)) if stop > start else ():
                first, last = max(start, rank * size), min(stop, (rank + 1) * size)
                address = instance(
                    f"deepspeed.{module}",
                    "fragment_address",
                    {"numel": last - first, "start": first - rank * size},
                )
                mappings[rank][self.experts.local(name, self.topology.ep, ep_rank)] = address
        return mappings

    def stages_1_and_2(self) -> list[dict[str, Any]]:
        """optimizer_state_dict for each DP rank, of DeepSpeedZeroOptimizer or BF16_Optimizer."""
        zero, since = self.zero.form == Form.ZERO, self.release.since
        elastic = any(group.settings is None for group in self.groups)
        keys = ("entries", "masters", "paddings", "gaps", "counts", "mappings")
        ranks: list[dict[str, list[Any]]] = [{key: [] for key in keys} for _ in range(self.topology.dp)]
        step = 0
        for group in self.groups:
            for ep_rank, holders in enumerate(self._holders(group)):
                count = len(holders)
                names = self._buffer_order(group, ep_rank, count)
                unit = 16 // gcd(16, self.checkpoint.dtype.itemsize) if zero and self.zero.aligned else 1
                gaps = [*(-prod(self.shapes[name]) % unit for name in names[:-1]), 0]
                starts = order.offsets(names, self.shapes, gaps)
                size = 2 * -(-starts[-1] // (2 * count))
                pack = self._end_to_end(names, starts, (size,), count)
                step = int(pack.scalars["step"].value) if "step" in pack.scalars else step
                # The elastic loader pads every tensor of an entry, a step too, unless there is nothing to pad.
                whole = elastic and any(scalar.dtype is not None for scalar in pack.scalars.values())
                for i, mapping in enumerate(self._mappings(names, starts, ep_rank, size, count)):
                    padding = 0 if whole else self._padding(starts[-1], size, count, i)
                    kept = len(range(size)[: size - padding]) if zero else size
                    entry = pack.entry(i, kept if elastic else None)
                    for key, value in zip(
                        keys, (entry, pack.piece(MASTER, i, kept), padding, list(gaps), count, mapping)
                    ):
                        ranks[holders[i]][key].append(value)
        states = []
        for own in ranks:
            state = loss_scale.as_object(self.optimizer.loss_scale, self.config, self.release) if zero else {}
            clips = not zero or since(release.BF16_OPTIMIZER) or "clip_grad" in self.zero.extras
            state |= self._extras(*["overflow"] * zero, *["clip_grad"] * clips)
            state[BASE] = own["entries"] if elastic else self._torch_state([[entry] for entry in own["entries"]])
            if elastic and since(release.ELASTIC_STEP):
                state["base_optimizer_state_step"] = step
            state[PIECES] = own["masters"]
            if zero:
                state["zero_stage"] = self._stage_value()
            if since(release.GROUP_PADDINGS) or not zero:
                state["group_paddings" if since(release.GROUP_PADDINGS) else "groups_padding"] = own["paddings"]
            if zero and since(release.ALIGNMENT_PADDINGS):
                state["param_alignment_paddings"] = own["gaps"]
            state |= {"partition_count": own["counts"], "ds_version": self.release.text}
            if since(release.SLICE_MAPPINGS if zero else release.GROUP_PADDINGS):
                state["param_slice_mappings"] = own["mappings"]
            states.append(state)
        return states

    def stage_3(self) -> list[dict[str, Any]]:
        dp = self.topology.dp
        packs: list[list[_Pack]] = [[] for _ in self.groups]
        for own, group in zip(packs, self.groups):
            for names in self._sub_groups(group):
                own.append(self._pack(names, (sum(map(self._width, names)),), dp))
                for state, views in own[-1].views.items():
                    offset = 0
                    for name in names:
                        line = Stripes(views, offset, self._width(name))
                        self._place(name, state, views[0].dtype, line, 0)
                        self.plan.pad(views[0].dtype, line, prod(self.shapes[name]), dp * line.width)
                        offset += line.width
        return [
            {
                "zero_stage": self._stage_value(),
                **loss_scale.as_object(self.optimizer.loss_scale, self.config, self.release),
                **self._extras("overflow"),
                "partition_count": dp,
                INNER: self._torch_state([[p.entry(rank) for p in own] for own in packs], sum(map(len, packs))),
                "fp32_flat_groups": [pack.piece(MASTER, rank) for own in packs for pack in own],
            }
            for rank in range(dp)
        ]

    def stage_0(self, ep_rank: int = 0) -> dict[str, Any]:
        """The model file's `optimizer`."""
        form, ep = self.zero.form, self.topology.ep
        packs, held = [], []
        for group in self.groups:
            held.append(
                self.experts.held(group.names if form == Form.PLAIN else trained(self.checkpoint, group), ep, ep_rank)
            )
            if form == Form.FLAT:
                starts = order.offsets(held[-1], self.shapes)
                packs.append([self._end_to_end(held[-1], starts, (starts[-1],), 1)])
            else:
                packs.append([self._shaped(name) for name in held[-1]])
        entries = [[pack.entry(0) for pack in own] for own in packs]
        if self.zero.counts_on_last:
            for own in entries:
                for entry in [entry for entry in own if "step" in entry][:-1]:
                    entry["step"] = 0
        inner = self._torch_state(entries)
        if form == Form.PLAIN and not self.optimizer.assumed_order:
            for saved, names in zip(inner["param_groups"], held):  # as torch 2.6 does: nothing else names them
                saved["param_names"] = [self.experts.local(name, ep, ep_rank) for name in names]
        if form == Form.PLAIN:
            return inner
        masters = [[pack.piece(MASTER, 0) for pack in own] for own in packs]
        state = {**loss_scale.as_keys(self.optimizer.loss_scale), INNER: inner}
        if form == Form.SHAPED:
            return {**state, "fp32_groups": masters, **self._extras()}
        return {**state, "fp32_groups_flat": [own[0] for own in masters], **self._extras("clip_grad")}

    def _shaped(self, name: str) -> _Pack:
        pack = self._pack([name], self.shapes[name], 1)
        if self.zero.form == Form.PLAIN:
            pack.views.pop(MASTER, None)
        for state, views in pack.views.items():
            self._place(name, state, views[0].dtype, Chain(views), 0)
        return pack
