"""8-bit optimizer state, held against bitsandbytes' own code books and a plain search."""

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch

from megatron_ext.core.block_codes import BlockCode, Decoded, Encoded, SavedBlocks
from megatron_ext.core.dtypes import FLOAT32, UINT8
from megatron_ext.core.geometry import Box
from megatron_ext.core.tensors import Chain, EndToEnd, Flat, InMemory, Stretch
from megatron_ext.core.views import Storage, View
from megatron_ext.engine.reader import Reader

BOOKS = {
    "signed": bnb.create_dynamic_map(signed=True),
    "unsigned": bnb.create_dynamic_map(signed=False),
    "crowded": torch.linspace(0.99, 1, 256),
}
EVERY_BOOK = pytest.mark.parametrize("book", BOOKS.values(), ids=BOOKS)


def saved(array, path):
    path.write_bytes(array.tobytes())
    return View.of(Storage(array.dtype, array.size, str(path)), array.shape)


@EVERY_BOOK
def test_each_value_gets_the_nearest_code(book):
    bounds = ((book[:-1] + book[1:]) / 2).numpy()
    spread = np.random.default_rng(0).uniform(-1, 1, 100_000).astype(FLOAT32) ** 7
    values = np.concatenate(
        [spread, book.numpy(), bounds, np.nextafter(bounds, FLOAT32.type(2)), [0, -0.0]], dtype=FLOAT32
    )
    codes = BlockCode(book.numpy().tobytes(), 256).nearest_codes(values)
    assert np.array_equal(codes, torch.bucketize(torch.from_numpy(values), torch.from_numpy(bounds)))


@pytest.mark.parametrize("block", [256, 2048])
@pytest.mark.parametrize("box", [Box((0, 0), (70, 100)), Box((3, 17), (66, 58))], ids=["whole", "columns"])
def test_a_parameter_across_two_partitions_decodes_as_in_bitsandbytes(block, box, tmp_path):
    book, blocks, views, expected = BOOKS["signed"], {}, [], []
    for rank in range(2):
        codes, state = bnb.quantize_blockwise(torch.randn(4100), code=book, blocksize=block)
        expected.append(bnb.dequantize_blockwise(codes, state))
        views.append(saved(codes.numpy(), tmp_path / f"codes{rank}"))
        scales = saved(state.absmax.numpy(), tmp_path / f"scales{rank}")
        blocks[views[-1].storage] = SavedBlocks(BlockCode(book.numpy().tobytes(), block), views[-1], scales)
    with Reader() as reader:
        values = Decoded(Flat((70, 100), UINT8, Chain(views), 301), blocks).read(reader, box)
    assert np.array_equal(values, torch.cat(expected)[301:7301].view(70, 100).numpy()[box.within(Box.whole((70, 100)))])


def test_encoding_is_as_close_as_bitsandbytes_own():
    book, matrix = BOOKS["signed"], torch.randn(30, 41)
    values = torch.cat([torch.zeros(300), matrix.flatten()[5:1205], torch.zeros(36)])
    stretches = [Stretch(300, 1500, InMemory(matrix.numpy()), 5)]
    with Reader() as reader:
        rows = Encoded(EndToEnd(1536, FLOAT32, stretches), BlockCode(book.numpy().tobytes(), 256)).read(reader)
    codes, scales = torch.from_numpy(rows[:, :256].flatten()), torch.from_numpy(rows[:, 256:].flatten().view(FLOAT32))
    their_codes, theirs = bnb.quantize_blockwise(values, code=book, blocksize=256)
    assert torch.equal(scales, values.view(6, 256).abs().amax(1))
    error = (bnb.dequantize_blockwise(codes, absmax=scales, code=book, blocksize=256) - values).abs()
    assert (error <= (bnb.dequantize_blockwise(their_codes, theirs) - values).abs() + 1e-6).all()
