"""Boxes, flat ranges and whole conversions at awkward sizes, beside numpy and torch."""

import tempfile
from math import prod
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import megatron_ext
from megatron_ext.core.geometry import Box, bands, flat_boxes
from support import corpus, reference, synthetic
from support.reference import assert_same

SHAPES = st.lists(st.integers(0, 6), max_size=4).map(tuple)


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@st.composite
def boxes(draw, ndim):
    edges = [sorted(draw(st.tuples(st.integers(0, 6), st.integers(0, 6)))) for _ in range(ndim)]
    return Box(tuple(edge[0] for edge in edges), tuple(edge[1] for edge in edges))


def cells(box, shape=None):
    shape = (6,) * len(box.start) if shape is None else shape
    return np.arange(prod(shape)).reshape(shape)[box.within(Box.whole(shape))].ravel().tolist()


@seeded(300)
@given(SHAPES, st.data())
def test_a_flat_range_is_a_few_boxes_in_order(shape, data):
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, prod(shape))] * 2)))
    found = list(flat_boxes(shape, start, stop))
    assert [cell for box in found for cell in cells(box, shape)] == list(range(start, stop))
    assert len(found) <= max(1, 2 * len(shape) - 1)


@seeded(300)
@given(st.integers(1, 3).flatmap(lambda ndim: st.tuples(boxes(ndim), boxes(ndim))))
def test_an_intersection_holds_the_common_cells(pair):
    common = pair[0].intersect(pair[1])
    assert (set(cells(common)) if common else set()) == set(cells(pair[0])) & set(cells(pair[1]))


@seeded(300)
@given(st.integers(0, 3).flatmap(lambda ndim: st.dictionaries(st.sampled_from("qkv"), boxes(ndim))), st.integers(1, 40))
def test_bands_are_small_and_cover_each_cell_once(parts, limit):
    found = list(bands(parts, limit))
    assert all(sum(box.numel for box in band.values()) <= limit for band in found)
    for name, box in parts.items():
        assert sorted(cell for band in found if name in band for cell in cells(band[name])) == cells(box)


RANKS = st.sampled_from([1, 2, 3, 5, 7, 12])
SIZES = st.lists(st.integers(1, 6), max_size=3).map(tuple)


@seeded(40)
@given(
    st.lists(st.lists(SIZES, min_size=1, max_size=4), min_size=1, max_size=3),
    RANKS,
    RANKS,
    st.integers(1, 3),
    st.sampled_from([400, 1500, None]),
)
@example([[(5, 3), ()], [(1,)]], 101, 12, 2, 400)
@example([[(6, 6, 6), (2,)], [(1,)]], 12, 101, 3, 400)
@example([[(6, 6, 6), (2,)], [(1,)]], 3, 101, 1, None)
def test_any_tensors_survive_any_two_world_sizes(groups, old, new, stage, memory):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = synthetic.stage_2(folder / "old", groups, old)
        megatron_ext.reshape(
            folder / "old", folder / "new", dp=new, zero_stage=stage, memory=memory, workers=1, fsync=False
        )
        shards = reference.zero_shards(corpus.tag_folder(folder / "new"), 1)
        assert_same({key: by_rank[0] for key, by_rank in shards.items()}, expected)
        megatron_ext.to_universal(folder / "new", folder / "tag", memory=memory, workers=1, fsync=False)
        stored = {key: torch.atleast_1d(tensor) for key, tensor in expected.items()}  # the loader cannot cut a scalar
        assert_same(reference.universal_states(folder / "tag"), stored)


@seeded(12)
@given(
    st.sampled_from([corpus.BLOOM, corpus.BLOCKED, corpus.LLAMA]),
    st.sampled_from([1, 2, 4]),
    st.integers(1, 4),
    RANKS,
    st.integers(8_000, 60_000),
)
@example(corpus.BLOOM, 8, 6, 1, 50_000)
def test_any_topology_with_tiny_buffers_keeps_the_truth(case, tp, pp, dp, memory):
    with tempfile.TemporaryDirectory() as name:
        pp = pp if pp in megatron_ext.inspect(case.path).valid["pp"] else 1
        options = {"tp": tp, "pp": pp, "dp": dp, "padded_vocab_size": "keep", "memory": memory, "workers": 2}
        megatron_ext.reshape(case.path, Path(name, "new"), fsync=False, **options)
        shards = reference.zero_shards(corpus.tag_folder(Path(name, "new")), tp)
        assert_same(reference.merged(case, shards), reference.true_states(case))


def test_tp_2_becomes_3_where_the_heads_allow(tmp_path):
    from support import models

    model = models.tiny("llama", hidden_size=48, num_attention_heads=12, num_key_value_heads=6)
    model.save_pretrained(tmp_path / "model")
    megatron_ext.import_model(tmp_path / "model", tmp_path / "two", tp=2)
    megatron_ext.reshape(tmp_path / "two", tmp_path / "three", tp=3)
    weights, block = reference.weight_shards(corpus.tag_folder(tmp_path / "three")), model.model.layers[0]
    q, k, v = (getattr(block.self_attn, f"{part}_proj").weight.chunk(6) for part in "qkv")
    for rank in range(3):
        fused = torch.cat([part[group] for group in (2 * rank, 2 * rank + 1) for part in (q, k, v)])
        gated = torch.cat([layer.weight.chunk(3)[rank] for layer in (block.mlp.gate_proj, block.mlp.up_proj)])
        assert reference.same(weights["2.self_attention.query_key_value.weight"][rank], fused)
        assert reference.same(weights["2.mlp.dense_h_to_4h.weight"][rank], gated)
    with pytest.raises(megatron_ext.CheckpointError, match="Choose 1, 2, 3 or 6"):
        megatron_ext.reshape(tmp_path / "two", tmp_path / "four", tp=4)
