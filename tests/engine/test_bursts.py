"""Tensors that are moved a few rows at a time come out as numpy makes them, with the right CRCs."""

import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext import CheckpointError
from megatron_ext.containers import torch_read, torch_write
from megatron_ext.core import tensors
from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.geometry import Box
from megatron_ext.core.placement import WHOLE, Block, whole_block
from megatron_ext.core.plan import Plan, blank
from megatron_ext.core.tensors import Chain, Flat, Mosaic, Same, Stored
from megatron_ext.engine import resources, run
from megatron_ext.engine.read_schedule import Agenda, Piece
from megatron_ext.engine.reader import Reader
from support.recipes import SIZES, Source


def execute(plan, source, burst_bytes):
    """The tensors that were written, and how many times each loop in bursts went round."""
    turns, in_bursts = [], Agenda.in_bursts

    def counted(*arguments):
        loops = in_bursts(*arguments)
        turns.extend(loop.times for loop in loops)
        return loops

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resources, "choose", lambda *_: resources.Resources(1, 1 << 20, burst_bytes))
        patch.setattr(Agenda, "in_bursts", counted)
        patch.setattr(tensors, "_LONG_RUN", 8)  # small tensors are cut where their storages meet, as large ones are
        run.execute(plan, source.folder / "out", source.paths, "", run.Settings(fsync=False))
    with zipfile.ZipFile(source.folder / "out/all.pt") as archive:
        assert archive.testzip() is None
    return [tensor.numpy() for tensor in torch.load(source.folder / "out/all.pt")], turns


def place(plan, value, array, how):
    """A target tensor, and what it must hold: the array, its right half, or two of it side by side."""
    rows, columns = array.shape
    if how == "half":
        box = Box((0, columns // 2), array.shape)
        blocks, expected = [Block(WHOLE, box, (0, 0))], array[:, columns // 2 :]
    elif how == "twice":
        blocks, expected = [Block(WHOLE, Box.whole(array.shape), (0, at)) for at in (0, columns)], np.tile(array, 2)
    else:
        blocks, expected = whole_block(array.shape), array
    view = blank((rows, expected.shape[1]), FLOAT32)
    plan.place(value, blocks, view.shape, Chain([view]))
    return view, expected


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data(), st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=3), st.sampled_from([1, 70, 200, 900, None]))
def test_any_recipe_gives_what_numpy_does(data, shapes, burst_bytes):
    with tempfile.TemporaryDirectory() as name:
        source, plan, placed = Source(Path(name)), Plan(), []
        for index, (rows, columns) in enumerate(shapes):
            array = np.arange(100 * index, 100 * index + rows * columns, dtype=np.float32).reshape(rows, columns)
            array[:, : data.draw(st.sampled_from([0, 0, columns // 2]))] = 0
            value = {WHOLE: source.draw(data.draw, array, depth=2)}
            hows = data.draw(st.lists(st.sampled_from(["whole", "half", "twice"]), min_size=1, max_size=2))
            placed += [place(plan, value, array, how) for how in hows]
        torch_write.save(plan, "all.pt", [view for view, _ in placed])
        found, _ = execute(plan, source, burst_bytes)
        assert [array.tolist() for array in found] == [expected.tolist() for _, expected in placed]


@pytest.fixture
def matrix():
    return np.arange(88, dtype=np.float32).reshape(11, 8)


def tied(folder, matrix, other):
    """A plan for two shards of columns side by side, which must equal a whole copy."""
    source, plan, whole = Source(folder), Plan(), Box.whole(matrix.shape)
    halves = [whole.along(1, 0, 4), whole.along(1, 4, 8)]
    shards = [(source.stored(matrix[box.within(whole)]), [(box, (0, 0))]) for box in halves]
    copies = [Mosaic(matrix.shape, FLOAT32, shards), source.stored(other)]
    torch_write.save(plan, "all.pt", [plan.tensor(Same(copies, "they differ"))])
    return plan, source


def test_joined_and_compared_shards_go_in_bursts(matrix, tmp_path):
    (found,), turns = execute(*tied(tmp_path, matrix, matrix), burst_bytes=3 * 3 * matrix[0].nbytes)
    assert found.tolist() == matrix.tolist() and turns == [3, 1]


def test_shards_that_span_two_storages_go_in_bursts(matrix, tmp_path):
    source, plan, whole = Source(tmp_path), Plan(), Box.whole((22, 8))
    shards = [
        (Flat((11, 8), FLOAT32, Chain(source.views(*np.split(shard.ravel(), [cut])))), [(box, (0, 0))])
        for shard, cut, box in ((matrix, 24, whole.along(0, 0, 11)), (-matrix, 36, whole.along(0, 11, 22)))
    ]
    torch_write.save(plan, "all.pt", [plan.tensor(Mosaic(whole.shape, FLOAT32, shards))])
    (found,), turns = execute(plan, source, burst_bytes=1)
    assert found.tolist() == np.vstack([matrix, -matrix]).tolist()
    assert turns == [3, 8, 4, 1, 6]  # both storages of the second shard hold a part of its fifth row


def test_targets_that_span_two_storages_go_in_bursts(matrix, tmp_path):
    source, plan, lower = Source(tmp_path), Plan(), Box((2, 0), (11, 8))
    views = [blank((numel,), FLOAT32) for numel in (32, 40)]
    plan.place({WHOLE: source.stored(matrix)}, [Block(WHOLE, lower, (0, 0))], lower.shape, Chain(views))
    torch_write.save(plan, "all.pt", views)
    found, turns = execute(plan, source, burst_bytes=1)
    assert np.concatenate(found).tolist() == matrix[2:].ravel().tolist() and turns == [2, 4, 5]


def test_reads_that_overlap_in_the_file_stay_apart(matrix, tmp_path):
    source, plan, whole = Source(tmp_path), Plan(), Box.whole((10, 16))
    stored = source.stored(matrix)
    shifted = [(stored, [(whole.along(1, 8 * row, 8 * row + 8), (row, 0))]) for row in (0, 1)]
    torch_write.save(plan, "all.pt", [plan.tensor(Mosaic(whole.shape, FLOAT32, shifted))])
    (found,), turns = execute(plan, source, burst_bytes=1)
    assert found.tolist() == np.hstack([matrix[:-1], matrix[1:]]).tolist() and turns == [10]


def test_a_write_across_two_reads_does_not_go_in_bursts():
    array, storage = np.empty((8, 3), np.float32), blank((8, 3), FLOAT32).storage
    reads = [Piece(storage, 0, array[:4]), Piece(storage, 48, array[4:])]
    assert Agenda(reads, [], [Piece(storage, 0, array[2:6])]).in_bursts(Reader(), Reader(), 1) == []


@pytest.mark.parametrize("row", [0, 5, 10])
def test_a_difference_in_any_burst_is_found(row, matrix, tmp_path):
    other = matrix.copy()
    other[row, 7] += 1
    with pytest.raises(CheckpointError, match="they differ"):
        execute(*tied(tmp_path, matrix, other), burst_bytes=300)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("row", [1, 5, 10])
@pytest.mark.parametrize("compared", [False, True])
def test_damage_in_any_burst_is_found(row, compared, matrix, tmp_path):
    plan, source = tied(tmp_path, matrix, matrix)
    path = source.paths[-1]
    if not compared:
        plan = Plan()
        torch_write.save(plan, "all.pt", [plan.tensor(Stored(torch_read.load(path)[0]))])
    path.write_bytes(path.read_bytes().replace(matrix[row].tobytes(), (-matrix[row]).tobytes()))
    with pytest.raises(CheckpointError, match=f"{path.name} is damaged"):
        execute(plan, source, burst_bytes=100)


@pytest.mark.parametrize(("kinds", "whole"), [({"ext4", "xfs"}, False), ({"ext4", "lustre"}, True), ({""}, True)])
def test_windows_stay_whole_unless_every_file_system_is_local(kinds, whole, monkeypatch):
    monkeypatch.setattr(resources, "file_systems", lambda paths: kinds)
    assert (resources.choose(2, None, 1, []).burst_bytes is None) == whole


def test_a_file_system_is_known_before_the_folder_exists():
    assert resources.file_systems([Path("/proc/no/such/folder")]) == {"proc"}
