"""Tensors that are moved in windows of any size come out as numpy makes them, with the right CRCs."""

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
from megatron_ext.engine import ranges, resources, run
from megatron_ext.storage import mounts
from support.recipes import SIZES, Source


def execute(plan, source, window_bytes):
    """The tensors that were written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resources, "choose", lambda *_: resources.Resources(1, window_bytes))
        patch.setattr(ranges, "PAGE_BYTES", 64)
        patch.setattr(ranges, "RANGE_BYTES", 256)
        patch.setattr(ranges, "BATCH_BYTES", 1024)
        patch.setattr(tensors, "_LONG_RUN", 8)  # small tensors are cut where their storages meet, as large ones are
        run.execute(plan, source.folder / "out", source.paths, "", run.Settings(fsync=False))
    with zipfile.ZipFile(source.folder / "out/all.pt") as archive:
        assert archive.testzip() is None
    return [tensor.numpy() for tensor in torch.load(source.folder / "out/all.pt")]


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
@given(
    st.data(), st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=3), st.sampled_from([4, 70, 200, 900, 1 << 20])
)
def test_any_recipe_gives_what_numpy_does(data, shapes, window_bytes):
    with tempfile.TemporaryDirectory() as name:
        source, plan, placed = Source(Path(name)), Plan(), []
        for index, (rows, columns) in enumerate(shapes):
            array = np.arange(100 * index, 100 * index + rows * columns, dtype=np.float32).reshape(rows, columns)
            array[:, : data.draw(st.sampled_from([0, 0, columns // 2]))] = 0
            value = {WHOLE: source.draw(data.draw, array, depth=2)}
            hows = data.draw(st.lists(st.sampled_from(["whole", "half", "twice"]), min_size=1, max_size=2))
            placed += [place(plan, value, array, how) for how in hows]
        torch_write.save(plan, "all.pt", [view for view, _ in placed])
        found = execute(plan, source, window_bytes)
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


def test_joined_and_compared_shards_are_written_whole(matrix, tmp_path):
    (found,) = execute(*tied(tmp_path, matrix, matrix), window_bytes=3 * matrix[0].nbytes)
    assert found.tolist() == matrix.tolist()


def test_shards_that_span_two_storages_are_written_whole(matrix, tmp_path):
    source, plan, whole = Source(tmp_path), Plan(), Box.whole((22, 8))
    shards = [
        (Flat((11, 8), FLOAT32, Chain(source.views(*np.split(shard.ravel(), [cut])))), [(box, (0, 0))])
        for shard, cut, box in ((matrix, 24, whole.along(0, 0, 11)), (-matrix, 36, whole.along(0, 11, 22)))
    ]
    torch_write.save(plan, "all.pt", [plan.tensor(Mosaic(whole.shape, FLOAT32, shards))])
    (found,) = execute(plan, source, window_bytes=32)
    assert found.tolist() == np.vstack([matrix, -matrix]).tolist()


def test_targets_that_span_two_storages_are_written_whole(matrix, tmp_path):
    source, plan, lower = Source(tmp_path), Plan(), Box((2, 0), (11, 8))
    views = [blank((numel,), FLOAT32) for numel in (32, 40)]
    plan.place({WHOLE: source.stored(matrix)}, [Block(WHOLE, lower, (0, 0))], lower.shape, Chain(views))
    torch_write.save(plan, "all.pt", views)
    found = execute(plan, source, window_bytes=32)
    assert np.concatenate(found).tolist() == matrix[2:].ravel().tolist()


def test_reads_that_overlap_in_the_file_stay_apart(matrix, tmp_path):
    source, plan, whole = Source(tmp_path), Plan(), Box.whole((10, 16))
    stored = source.stored(matrix)
    shifted = [(stored, [(whole.along(1, 8 * row, 8 * row + 8), (row, 0))]) for row in (0, 1)]
    torch_write.save(plan, "all.pt", [plan.tensor(Mosaic(whole.shape, FLOAT32, shifted))])
    (found,) = execute(plan, source, window_bytes=32)
    assert found.tolist() == np.hstack([matrix[:-1], matrix[1:]]).tolist()


@pytest.mark.parametrize("row", [0, 5, 10])
def test_a_difference_in_any_window_is_found(row, matrix, tmp_path):
    other = matrix.copy()
    other[row, 7] += 1
    with pytest.raises(CheckpointError, match="they differ"):
        execute(*tied(tmp_path, matrix, other), window_bytes=300)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("row", [1, 5, 10])
@pytest.mark.parametrize("compared", [False, True])
def test_damage_in_any_window_is_found(row, compared, matrix, tmp_path):
    plan, source = tied(tmp_path, matrix, matrix)
    path = source.paths[-1]
    if not compared:
        plan = Plan()
        torch_write.save(plan, "all.pt", [plan.tensor(Stored(torch_read.load(path)[0]))])
    path.write_bytes(path.read_bytes().replace(matrix[row].tobytes(), (-matrix[row]).tobytes()))
    with pytest.raises(CheckpointError, match=f"{path.name} is damaged"):
        execute(plan, source, window_bytes=100)


@pytest.mark.parametrize(("kinds", "small"), [({"ext4", "xfs"}, True), ({"ext4", "lustre"}, False), ({""}, False)])
def test_windows_are_large_unless_every_file_system_is_local(kinds, small, monkeypatch):
    monkeypatch.setattr(resources, "file_systems", lambda paths: kinds)
    assert (resources.choose(2, 1 << 30, 1, []).window_bytes < 64 << 20) == small


def test_a_file_system_is_known_before_the_folder_exists():
    assert mounts.file_systems([Path("/proc/no/such/folder")]) == {"proc"}
