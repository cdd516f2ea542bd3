"""The samples that planning compares are the elements that they claim to be."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.tensors import Flat, InMemory, Stored, Stripes
from megatron_ext.core.views import View
from megatron_ext.engine import piecewise
from megatron_ext.engine.reader import Reader
from support.recipes import SIZES, Source


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data(), st.tuples(SIZES, SIZES), st.integers(1, 12), st.sampled_from([1, 5, 1000]))
def test_exactly_the_sampled_elements_are_compared(data, shape, numel, window):
    array = np.arange(1, 1 + shape[0] * shape[1], dtype=np.float32).reshape(shape)
    starts = data.draw(st.lists(st.integers(0, array.size - 1), max_size=3))
    sampled = np.zeros(array.size, bool)
    for start in (0, *starts, max(0, array.size - numel)):
        sampled[start : start + numel] = True
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch, Reader(256) as reader:
        patch.setattr(piecewise, "WINDOW", window)
        tensor = Source(Path(name)).draw(data.draw, array, depth=2)
        for changed, count in ((sampled, sampled.sum()), (~sampled, 0)):
            other = InMemory(array + changed.reshape(shape) / np.float32(2))
            found = piecewise.sampled_gap([tensor, other], numel, reader, starts)
            assert (found.count, found.largest) == (count, 0.5 if count else 0)


def test_samples_follow_offsets_strides_and_stripes(tmp_path):
    values = np.arange(30, dtype=np.float32)
    low, high = Source(tmp_path).views(values, values + 100)
    later = [View.of(view.storage, (20,), 4) for view in (low, high)]
    expected = {
        Stored(View.of(low.storage, (2, 3), 7)): [8, 9, 10, 12],
        Stored(View(low.storage, FLOAT32, 7, (2, 3), (1, 2))): [9, 11, 8, 12],
        Flat((2, 3), FLOAT32, Stripes(later, 5, 3)): [10, 11, 109, 111],
    }
    with Reader() as reader:
        assert [tensor.sample(reader, [(1, 4), (5, 6)]).tolist() for tensor in expected] == list(expected.values())


def test_a_sampled_storage_can_be_checked_for_damage(tmp_path):
    source, values = Source(tmp_path), np.arange(30, dtype=np.float32)
    tensor, path = source.stored(values), source.paths[0]
    path.write_bytes(path.read_bytes().replace(values[20:].tobytes(), (-values[20:]).tobytes()))
    with Reader() as reader, pytest.raises(DamagedError, match="wrong CRC"):
        assert tensor.sample(reader, [(0, 2)]).tolist() == [0, 1]
        reader.check_touched()
