"""Finds the parameters in the flat buffers, which name none.

They lie in the order in which the model registers them. That depends on how its layers were built, and the arguments
do not always tell. So an order counts only once the bytes bear it out: each master must round to its weight.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from megatron_ext.core.geometry import Shape
from megatron_ext.core.notes import Note
from megatron_ext.core.placement import Replicated
from megatron_ext.core.tensors import Tensor, cast, merge, shard
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.megatron_core import keys, layout, placements
from megatron_ext.formats.megatron_core.buffers import BufferPlace, Content
from megatron_ext.formats.megatron_core.saved import Copies, Saved
from megatron_ext.trainers.megatron import core_names

States = dict[str, dict[str, Copies]]  # by parameter, and then by Megatron's name for the state

_SAMPLE_NUMEL = 256  # at each end. All the rest is compared as it is copied
_FIRST = ("embedding.word_embeddings.", "embedding.position_embeddings.")
_LAST = ("decoder.final_layernorm.", "output_layer.")
_ATTENTION_NORM = "self_attention.linear_qkv.layer_norm_"
_EXPERT_MODULES = ("mlp.experts.{}.linear_fc1.", "mlp.experts.{}.linear_fc2.")
_IN_LAYER = (
    *("self_attention.linear_proj.", _ATTENTION_NORM, "self_attention.linear_qkv."),
    *("self_attention.q_layernorm.", "self_attention.k_layernorm."),
    *("mlp.linear_fc1.layer_norm_", "mlp.linear_fc1.", "mlp.linear_fc2."),
    *("pre_mlp_layernorm.", "mlp.router.", *_EXPERT_MODULES),
    *("mlp.shared_experts.gate_", "mlp.shared_experts.linear_fc1.", "mlp.shared_experts.linear_fc2."),
)
_LAYER = "decoder.layers.{}."


class _Order(NamedTuple):
    """One way to build the layers."""

    is_local: bool  # Megatron's own modules, where the attention's norm comes first, and not Transformer Engine's
    groups_experts: bool  # grouped GEMM, where all experts share a module

    def key(self, name: str) -> tuple[int, ...]:
        """Sorts one layer's tensors."""
        stem, numbers, leaf = core_names.parsed(name)
        module = stem.removeprefix(_LAYER)
        is_bias = leaf == "bias"
        if module == _ATTENTION_NORM and self.is_local:
            return (-1, is_bias)
        if module not in _EXPERT_MODULES or self.groups_experts:
            return (_IN_LAYER.index(module), is_bias, *numbers)
        return (_IN_LAYER.index(_EXPERT_MODULES[0]), numbers[1], _EXPERT_MODULES.index(module), is_bias)


class _Chunk(NamedTuple):
    """The layers that a stage runs in one go, with what goes before and after them."""

    stage: int
    names: list[str]


def _orders(args: layout.Args) -> list[_Order]:
    """First the one that the arguments describe."""
    stated = _Order(args.get("transformer_impl") == "local", bool(args.get("moe_grouped_gemm")))
    return list(dict.fromkeys([stated, *map(_Order._make, product((False, True), repeat=2))]))


class _Search:
    """Lays the model's parameters into the buffers in one order."""

    def __init__(self, saved: Saved, shapes: Mapping[str, Shape], order: _Order) -> None:
        self._buffers = saved.buffers
        self._shapes = shapes
        self._tp = layout.count(saved.args, "tensor_model_parallel_size")
        self._pp = layout.count(saved.args, "pipeline_model_parallel_size")
        self._ep = layout.count(saved.args, "expert_model_parallel_size")
        self._expert_tp = layout.expert_tp(saved.args)
        self._experts_per_rank = max(1, layout.count(saved.args, "num_experts") // self._ep)
        self._has_expert_buffers = any(place.of_experts for place in saved.buffers)
        self._has_tied_copy = self._pp > 1 and core_names.HEAD not in shapes
        self._used: set[BufferPlace] = set()
        self._states: States = defaultdict(lambda: defaultdict(list))

        by_layer = defaultdict(list)
        for name in shapes:
            if numbers := core_names.parsed(name).numbers:
                by_layer[numbers[0]].append(name)
        self._layers = [sorted(by_layer[layer], key=order.key) for layer in sorted(by_layer)]

    def _outside_layers(self, stems: Sequence[str]) -> list[str]:
        return [stem + leaf for stem in stems for leaf in ("weight", "bias") if stem + leaf in self._shapes]

    def _is_apart(self, name: str) -> bool:
        return self._has_expert_buffers and keys.is_expert(name)

    def _contents(self, names: Sequence[str], tp: int) -> list[Content]:
        contents = []
        for name in reversed(names):
            shape = placements.placement(name, self._shapes, None).shard_shape(0, tp)
            contents.append(Content(prod(shape), is_alone=self._has_tied_copy and name == core_names.EMBEDDING))
        return contents

    def _chunks(self) -> Iterator[_Chunk]:
        """In the model's order. Each has as many layers as fill its buffer, which covers uneven pipelines too."""
        chunks_per_stage = 1 + max(place.number for place in self._buffers if not place.of_experts)
        places = list(product(range(chunks_per_stage), range(self._pp)))
        dense_layers = [[name for name in names if not self._is_apart(name)] for names in self._layers]
        first_layer = 0
        for number, stage in places:
            is_last = (number, stage) == places[-1]
            before = self._outside_layers(_FIRST) if (number, stage) == places[0] else []
            after = self._outside_layers(_LAST) + [core_names.EMBEDDING] * self._has_tied_copy if is_last else []
            left = len(self._layers) - first_layer
            counts = sorted(range(left + 1), key=lambda count: abs(count * len(places) - len(self._layers)))
            buffer = self._buffers.get(BufferPlace(False, stage * self._tp, number))
            for count in [left] if is_last else counts:
                in_layers = [name for names in dense_layers[first_layer:][:count] for name in names]
                if buffer and buffer.starts(self._contents([*before, *in_layers, *after], self._tp)):
                    break
            in_layers = [name for names in self._layers[first_layer:][:count] for name in names]
            yield _Chunk(stage, [*before, *in_layers, *after])
            first_layer += count

    def _take(self, names: Sequence[str], of_experts: bool, first_rank: int) -> bool:
        """Finds these parameters in the next buffer of each of their TP ranks. False if they do not fit."""
        tp = self._expert_tp if of_experts else self._tp
        number = 0
        while BufferPlace(of_experts, first_rank, number) in self._used:
            number += 1
        contents = self._contents(names, tp)

        by_rank = []
        for rank in range(first_rank, first_rank + tp):
            place = BufferPlace(of_experts, rank, number)
            starts = self._buffers[place].starts(contents) if place in self._buffers else None
            if starts is None:
                return False
            self._used.add(place)
            by_rank.append((self._buffers[place], starts))

        for index, name in enumerate(reversed(names)):
            placement = placements.placement(name, self._shapes, None)
            shards = [buffer.states(starts[index], placement.shard_shape(0, tp)) for buffer, starts in by_rank]
            for state in shards[0]:
                copies = [states[state] for states in shards]
                if tp > 1 and not isinstance(placement, Replicated):
                    copies = [shard(merge(placement, copies), placement)]
                self._states[name][state].append(copies)
        return True

    def states(self) -> States | None:
        """None if the buffers' lengths rule the order out."""
        for stage, names in self._chunks():
            if not self._take([name for name in names if not self._is_apart(name)], False, stage * self._tp):
                return None
            by_ep_rank = defaultdict(list)
            for name in filter(self._is_apart, names):
                by_ep_rank[core_names.parsed(name).numbers[1] // self._experts_per_rank].append(name)
            for ep_rank, its_names in by_ep_rank.items():
                if not self._take(its_names, True, (stage * self._ep + ep_rank) * self._expert_tp):
                    return None
        return self._states if self._used == self._buffers.keys() else None


def rounds_to(master: Tensor, weight: Tensor, reader: Reader) -> bool:
    """Whether it does in samples."""
    return not piecewise.sampled_gap([weight, cast(master, weight.dtype)], _SAMPLE_NUMEL, reader).count


def _first_misfit(states: States, saved: Saved, checks_crcs: bool) -> str | None:
    """The first parameter whose master does not round to its weight."""
    with Reader() as reader:
        for name, its_states in states.items():
            reader.spans.drain()
            if not rounds_to(its_states["param"][0][0], saved.weights[name][0][0], reader):
                if checks_crcs:
                    reader.check_touched()
                return name
    return None


class Proof(NamedTuple):
    """Each parameter's master and moments, or else why it cannot be told where they lie."""

    states: States
    obstacle: Note | None = None
    fault: Note | None = None  # set if that is because the save is wrong


def proof(saved: Saved) -> Proof:
    """Tries each order."""
    shapes = {name: copies[0][0].shape for name, copies in saved.weights.items() if core_names.parsed(name).leaf}
    known_stems = {*_FIRST, *_LAST, *(_LAYER + module for module in _IN_LAYER)}
    if unknown := [name for name in shapes if core_names.parsed(name).stem not in known_stems]:
        return Proof({}, Note.of("buckets-hold-unknown-modules", names=unknown))

    likeliest = None
    for order in _orders(saved.args):
        states = _Search(saved, shapes, order).states()
        if states and _first_misfit(states, saved, checks_crcs=False) is None:
            return Proof(states)
        likeliest = likeliest or states
    if likeliest is None:
        return Proof({}, Note.of("buckets-fit-no-order"))
    name = _first_misfit(likeliest, saved, checks_crcs=True)  # damage is the better explanation, if there is any
    return Proof({}, Note.of("buckets-disagree-with-weights"), Note.of("bucket-masters-disagree", name=name))
