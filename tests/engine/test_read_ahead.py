"""Narrow stripes and transposed matrices are read in few calls, with the right values and with their CRCs checked."""

import numpy as np
import pytest

from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.geometry import Box, flat_boxes
from megatron_ext.core.tensors import Flat, Stored, Stripes, Transposed
from megatron_ext.core.views import View
from megatron_ext.engine.reader import Reader
from megatron_ext.storage.local_store import LocalStore
from support.recipes import Source

RANKS, TENSORS, WIDTH = 16, 700, 7


@pytest.fixture
def reads(monkeypatch):
    sizes = []
    read_range = LocalStore.read_range

    def counted(store, path, byte_offset, nbytes, buffers):
        sizes.append(nbytes)
        return read_range(store, path, byte_offset, nbytes, buffers)

    monkeypatch.setattr(LocalStore, "read_range", counted)
    return sizes


def striped(source):
    """Tensors of 10 by 11 with two elements of padding, and their values."""
    values = np.arange(TENSORS * RANKS * WIDTH, dtype=np.float32).reshape(TENSORS, RANKS, WIDTH)
    views = source.views(*(values[:, rank].flatten() for rank in range(RANKS)))
    tensors = [Flat((10, 11), FLOAT32, Stripes(views, number * WIDTH, WIDTH)) for number in range(TENSORS)]
    return tensors, values.reshape(TENSORS, -1)[:, :110].reshape(TENSORS, 10, 11)


def test_stripes_in_order_are_read_once_in_a_few_calls(reads, tmp_path):
    tensors, values = striped(Source(tmp_path))
    with Reader() as reader:
        assert np.array_equal([tensor.read(reader) for tensor in tensors], values)
        reader.check_touched()
    assert len(reads) == 2 * RANKS and sum(reads) == TENSORS * RANKS * WIDTH * 4


def test_boxes_of_stripes_in_any_order(tmp_path):
    tensors, values = striped(Source(tmp_path))
    with Reader() as reader:
        for number in np.random.default_rng(0).permutation(TENSORS):
            assert np.array_equal(tensors[number].read(reader, Box((2, 3), (9, 5))), values[number, 2:9, 3:5])
        reader.check_touched()


def test_damage_shows_in_what_was_read_ahead_before_the_spans_were_drained(tmp_path):
    source = Source(tmp_path)
    tensors, values = striped(source)
    path = source.paths[0]
    path.write_bytes(path.read_bytes().replace(values[1, 0, :4].tobytes(), bytes(16)))
    with Reader() as reader, pytest.raises(DamagedError, match="wrong CRC"):
        tensors[0].read(reader)
        reader.spans.drain()
        tensors[1].read(reader)
        reader.check_touched()


@pytest.mark.parametrize("is_saved_view", [False, True])
def test_windows_of_a_transposed_matrix_share_their_reads(is_saved_view, reads, tmp_path):
    saved = np.arange(100 * 6000, dtype=np.float32).reshape(100, 6000)
    (view,) = Source(tmp_path).views(saved.reshape(-1))
    matrix = Transposed(Stored(View.of(view.storage, saved.shape, view.offset)))
    if is_saved_view:
        matrix = Stored(View(view.storage, FLOAT32, view.offset, (6000, 100), (1, 6000)))
    windows = [flat_boxes(matrix.shape, start, min(start + 2048, saved.size)) for start in range(0, saved.size, 2048)]
    with Reader() as reader:
        pieces = [matrix.read(reader, box).reshape(-1) for boxes in windows for box in boxes]
    assert np.array_equal(np.concatenate(pieces), saved.T.reshape(-1))
    assert len(reads) < 100 * len(windows) / 20
