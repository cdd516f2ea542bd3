"""Targets for fuzzing the readers. Each either refuses its input or gives views that lie inside the file.

A long run, guided by coverage:   cd tests && python -m support.fuzz torch -max_total_time=600
"""

import argparse
import collections
import io
import math
import pickle
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import safetensors.torch
import torch

with ExitStack() as _stack:
    if __name__ == "__main__":
        import atheris

        _stack.enter_context(atheris.instrument_imports(include=["megatron_ext"]))
    from megatron_ext.containers import safetensors as safetensors_read
    from megatron_ext.containers import torch_read, torch_write, unpickle
    from megatron_ext.containers.dcp import index_read, tiling
    from megatron_ext.containers.records import walk
    from megatron_ext.containers.torch_objects import as_view
    from megatron_ext.core.dtypes import FLOAT32
    from megatron_ext.core.errors import MalformedError
    from megatron_ext.core.geometry import span_of
    from megatron_ext.core.views import Storage, View


def _check(root, size):
    for value, _ in walk(root):
        with suppress(MalformedError):
            value = as_view(value)
        if isinstance(value, View) and value.numel:
            end = (value.offset + span_of(value.shape, value.strides)) * value.dtype.itemsize
            assert end <= value.storage.nbytes and value.storage.byte_offset + value.storage.nbytes <= size


def read_torch(data):
    with suppress(MalformedError):
        _check(torch_read.parse(io.BytesIO(data), len(data), "fuzz", check_crc=False).root, len(data))


def read_safetensors(data):
    with suppress(MalformedError):
        _check(safetensors_read.parse(io.BytesIO(data), len(data), "fuzz"), len(data))


def read_pickle(data):
    """Whatever is read can also be written."""
    with suppress(MalformedError):
        root = unpickle.load(io.BytesIO(data), lambda identifier: Storage(FLOAT32, 16))
        _check(root, 64)
        torch_write.archive(root)


def read_dcp_index(data):
    with suppress(MalformedError):
        for key, entry in index_read.parse(data).tensors.items():
            tiling.check(key, entry)
            assert entry.sizes.astype(object).prod(axis=1).sum() == math.prod(entry.shape)


def _dcp_index():
    """The start of a real one, with a few tensors and blobs."""
    folder = Path(__file__).parents[1] / "data/fsdp/dcp-fsdp2-llama-frozen-tied-dp3/checkpoint"
    index = pickle.loads((folder / ".metadata").read_bytes())
    keys = list(index.state_dict_metadata)[::30]
    index.state_dict_metadata = {key: index.state_dict_metadata[key] for key in keys}
    index.planner_data = {key: index.planner_data[key] for key in keys}
    index.storage_data = {item: place for item, place in index.storage_data.items() if item.fqn in keys}
    return pickle.dumps(index)


def _saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


_TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(3, dtype=torch.bfloat16)}
_DATA = {"args": argparse.Namespace(n=1, x=0.5), "more": [{1, 2}, b"\xff", (None, True), 2**70, frozenset([3])]}
_ALL = collections.OrderedDict(
    **_DATA, **_TENSORS, t=_TENSORS["a"].T, p=torch.nn.Parameter(torch.ones(2)), s=torch.Size([2])
)
_ZIP = _saved(_ALL)
TARGETS = {
    "torch": (read_torch, [_ZIP, _saved(_ALL, _use_new_zipfile_serialization=False)]),
    "safetensors": (read_safetensors, [safetensors.torch.save(_TENSORS)]),
    "dcp": (read_dcp_index, [_dcp_index()]),
    "pickle": (read_pickle, [_ZIP[_ZIP.index(b"\x80\x02c") :], pickle.dumps(_DATA, 5)]),
}

if __name__ == "__main__":
    target, seeds = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as folder:
        for number, seed in enumerate(seeds):
            Path(folder, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], folder, "-timeout=10", "-rss_limit_mb=2048", *sys.argv[2:]], target)
        atheris.Fuzz()
