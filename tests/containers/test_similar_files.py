"""Files that are nearly the same are parsed only where they differ, and each still reads as it does alone."""

import argparse
import re
import zipfile
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.containers import pickler, torch_read, unpickle
from megatron_ext.containers.records import walk
from megatron_ext.containers.similar_pickles import SimilarPickles
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.views import View

NAMES = [f"layers.{number}.weight" for number in range(200)]


def model_file(rank, **client_state):
    config = {"zero_optimization": {"stage": 3}}
    module = OrderedDict((name, torch.empty(0)) for name in NAMES)
    module["norm"] = {"mean": torch.full((3,), float(rank))}
    module._metadata = {"": {"version": 1}}
    return {
        "module": module,
        "param_shapes": [{name: torch.Size([4, 4]) for name in NAMES}],
        "shared_params": {} if rank else {"head": NAMES[0]},
        "frozen_param_fragments": {name: torch.full((2,), float(rank)) for name in NAMES[:50]},
        "ds_config": config,
        "args": argparse.Namespace(rank=rank * 100, config=config),
        **client_state,
        "log": [{"step": step} for step in range(300)],
    }


def saved(folder, contents):
    paths = [folder / f"rank_{rank * 7}.pt" for rank in range(len(contents))]
    for path, content in zip(paths, contents):
        torch.save(content, path)
    return paths


def facts(root):
    """All that was read, and where each tensor with elements lies."""
    content, storages = pickler.dump(root)
    return content, [(storage.path, storage.byte_offset, storage.crc) for storage in storages if storage.numel]


def check_read_as_alone(paths):
    similar = SimilarPickles()
    together = [torch_read.load(path, similar=similar) for path in paths]
    assert [facts(root) for root in together] == [facts(torch_read.load(path)) for path in paths]


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        records = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in records.items():
            if content is not None:
                archive.writestr(name, content)


def on_gpu(path, number):
    """torch writes the device out for each storage."""

    def change(name, content):
        if not name.endswith("data.pkl"):
            return content
        _, index = re.search(rb"(X\x03\0\0\0cpu)q(.)", content, re.DOTALL).groups()
        device = b"X\x06\0\0\0cuda:%dq" % number + index
        content = content.replace(b"X\x03\0\0\0cpuq" + index, device)
        return re.sub(b"h" + re.escape(index) + rb"(?=K.t)", lambda _: device, content, flags=re.DOTALL)

    rewrite(path, change)


@pytest.mark.parametrize("has_gpus", [False, True])
def test_further_ranks_take_few_operations(has_gpus, tmp_path, monkeypatch):
    paths = saved(tmp_path, [model_file(rank, generator=[torch.full((9,), rank)]) for rank in range(6)])
    if has_gpus:
        for number, path in enumerate(paths):
            on_gpu(path, number)
    check_read_as_alone(paths)

    machines = []
    start = unpickle.Machine.__init__
    monkeypatch.setattr(unpickle.Machine, "__init__", lambda *args: (machines.append(args[0]), start(*args))[1])
    similar = SimilarPickles()
    for path in paths:
        torch_read.load(path, similar=similar)
    assert len(machines) == len(paths)
    assert all(machine.operations < machines[0].operations / 20 for machine in machines[2:])


VALUES = st.recursive(
    st.sampled_from([0, 300, "a", "b", None, b"x"]) | st.integers(0, 3).map(lambda size: torch.rand(size % 3)),
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data(), st.lists(VALUES, min_size=1, max_size=3))
def test_any_files_read_and_are_pickled_as_they_are_alone(tmp_path_factory, data, pool):
    value = st.sampled_from(pool) | st.lists(st.sampled_from(pool), max_size=2)
    contents = data.draw(st.lists(st.fixed_dictionaries(dict.fromkeys("abc", value)), min_size=2, max_size=4))
    paths = saved(tmp_path_factory.mktemp("ranks"), contents)
    check_read_as_alone(paths)

    similar, dumps = SimilarPickles(), pickler.SimilarDumps()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pickler, "_LONG_PART_BYTES", 0)
        for path in paths:
            root = torch_read.load(path, similar=similar)
            assert dumps.dump(root) == pickler.dump(root)


def test_a_list_that_goes_on_in_the_next_file_stays_short_in_the_first(tmp_path):
    check_read_as_alone(saved(tmp_path, [{"done": [], "step": 1}, {"done": ["step"], "step": 1}]))


def test_a_buffer_that_the_client_state_holds_too_lies_in_each_file(tmp_path):
    contents = [model_file(1) for _ in range(3)]
    paths = saved(tmp_path, [content | {"again": [content["module"]["norm"]]} for content in contents])
    similar = SimilarPickles()
    for path in paths:
        root = torch_read.load(path, similar=similar)
        assert as_view(root["again"][0]["mean"]).storage.path == str(path)
        views = [value for value, _ in walk(root) if isinstance(value, View) and value.numel]
        assert {view.storage.path for view in views} == {str(path)}


@pytest.mark.parametrize(
    ("record", "content", "told"),
    [("data/17", None, "data/17 is missing"), ("data/17", b"1234", "has a size"), ("data/210", b"", "has 0 bytes")],
)
def test_a_wrong_record_of_a_further_file_is_damage(record, content, told, tmp_path):
    first, second = saved(tmp_path, [model_file(1), model_file(2)])
    rewrite(second, lambda name, old: content if name.endswith(record) else old)
    similar = SimilarPickles()
    torch_read.load(first, similar=similar)
    with pytest.raises(DamagedError, match=told):
        torch_read.load(second, similar=similar)


def test_a_broken_header_of_a_placeholder_is_damage(tmp_path):
    first, second = saved(tmp_path, [model_file(1), model_file(2)])
    with zipfile.ZipFile(second) as archive:
        byte_offset = archive.getinfo(f"{second.stem}/data/17").header_offset
    with open(second, "r+b") as file:
        file.seek(byte_offset)
        file.write(b"\0")
    similar = SimilarPickles()
    torch_read.load(first, similar=similar)
    with pytest.raises(DamagedError, match="data/17 is corrupt"):
        torch_read.load(second, similar=similar)
