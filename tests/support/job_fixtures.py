"""Fixtures for the tests in the folders named jobs, which run under mpirun."""

import shutil

import pytest
import torch

from support import world


@pytest.fixture
def folder():
    """The same on every rank."""
    path = world.shared_folder()
    yield path
    world.once(lambda: None)  # waits for the ranks that still read there
    world.once(shutil.rmtree, path)


@pytest.fixture
def lightning_on_cpu(monkeypatch):
    """Lightning refuses DeepSpeed without CUDA, though nothing else in its strategy needs it."""
    from lightning import fabric, pytorch

    for package in (fabric, pytorch):
        monkeypatch.setattr(package.strategies.deepspeed, "CUDAAccelerator", package.accelerators.CPUAccelerator)
        numbered = staticmethod(lambda count: [torch.device("cpu", index) for index in range(count)])
        monkeypatch.setattr(package.accelerators.CPUAccelerator, "get_parallel_devices", numbered)
