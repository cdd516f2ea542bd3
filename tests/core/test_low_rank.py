"""A weight plus a low-rank update, held against torch in float64."""

import numpy as np
import pytest
import torch

from megatron_ext.core.geometry import Box, bands
from megatron_ext.core.low_rank import Factors, Updated
from megatron_ext.core.tensors import InMemory
from megatron_ext.engine.reader import Reader


def lazy(tensor):
    return InMemory(tensor.numpy())


def in_windows(tensor, numel):
    whole = Box.whole(tensor.shape)
    values = np.empty(tensor.shape, tensor.dtype)
    with Reader() as reader:
        for band in bands({"": whole}, numel):
            values[band[""].within(whole)] = tensor.read(reader, band[""])
    return torch.from_numpy(values)


@pytest.mark.parametrize("rank", [1, 16, 300])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_bits_do_not_depend_on_the_window_and_are_as_close_as_float32s(rank, transposed):
    torch.manual_seed(rank)
    up, down = torch.randn(70, rank) * torch.logspace(-6, 0, 70)[:, None], torch.randn(rank, 530)
    turned = (lambda matrix: matrix.t().contiguous()) if transposed else (lambda matrix: matrix)
    weight = turned(torch.zeros(70, 530))
    updated = Updated(lazy(weight), Factors(lazy(up), lazy(down), 2.0, transposed))
    values = in_windows(updated, 10**6)
    assert all(torch.equal(in_windows(updated, numel), values) for numel in (37, 1000, 5000))
    exact = turned(2 * up.double() @ down.double())
    size = turned(2 * up.double().abs() @ down.double().abs())
    assert ((values - exact).abs() <= 2**-22 * size.amax(0 if transposed else 1, keepdim=True)).all()


def test_each_expert_has_its_own_rows_and_columns():
    weight, up, down = torch.randn(4, 6, 5), torch.randn(6, 12), torch.randn(12, 5)
    expected = weight + 0.5 * torch.einsum("ore,eri->eoi", up.view(6, 3, 4), down.view(4, 3, 5))
    updated = Updated(lazy(weight), Factors(lazy(up), lazy(down), 0.5, experts=4))
    for numel in (4, 60, 1000):
        torch.testing.assert_close(in_windows(updated, numel), expected)
