"""Files that ask for too much are refused quickly, under a memory cap."""

import json
import pickle
import random
import struct
import zipfile

import numpy as np
import pytest
import torch

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.core import limits
from support import corpus, fuzz, synthetic
from support.command import COMMAND, run
from support.damage import changing

MODEL = "global_step3/mp_rank_00_model_states.pt"
CAPPED = ("sh", "-c", 'ulimit -d 1000000 && ulimit -t 30 && exec "$@"', "sh", *COMMAND)


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_mutated_files_are_refused_or_read_within_bounds(name):
    target, seeds = fuzz.TARGETS[name]
    draw = random.Random(0)
    for _ in range(4000):
        data = bytearray(seed := draw.choice(seeds))
        for _ in range(draw.choice([1, 1, 2, 6])):
            at, other = draw.randrange(len(data) + 1), draw.randrange(len(seed))
            pieces = [draw.randbytes(1), b"\xff" * 4, b"\0", b"9" * 3, b"", seed[other : other + draw.randrange(24)]]
            piece = draw.choice(pieces)
            data[at : at + draw.choice([len(piece), 1])] = piece
        target(bytes(data))


def with_pickle(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", content)
        archive.writestr("archive/data/0", bytes(16))


def tensor(offset, shape, strides):
    storage = b"(X\x07\0\0\0storagectorch\nFloatStorage\nX\x01\0\0\x000X\x03\0\0\0cpuK\x04tQ"
    numbers = b"".join(pickle.dumps(value, 2)[2:-1] for value in (offset, shape, strides, False, {}))
    return b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(" + storage + numbers + b"tR."


PICKLES = {
    "deep lists": (b"\x80\x02" + b"]" * 200_000 + b"a" * 199_999 + b".", "nested"),
    "deep marks": (b"\x80\x02" + b"(" * 200_000, "nested"),
    "a huge string": (b"\x80\x04\x8d" + struct.pack("<Q", 1 << 50), "limit"),
    "many operations": (b"\x80\x02" + b"]" * 6_000_000, "operations"),
    "a key of 2**60 paths": (b"\x80\x02})q\x00" + b"h\x00\x86q\x00" * 60 + b"Ns.", "key is too large"),
    "an offset outside": (tensor(3, (2,), (1,)), "outside its storage"),
    "a shape outside": (tensor(0, (1 << 30, 4), (4, 1)), "outside its storage"),
    "a negative stride": (tensor(0, (2,), (-1,)), "shape"),
    "too many elements": (tensor(0, (1 << 30, 1 << 30), (0, 0)), "elements"),
    "too many dimensions": (tensor(0, (1,) * 17, (1,) * 17), "16"),
}


def refused(*words):
    done = run(*CAPPED, *words, status=2)
    assert "Traceback" not in done.stderr and "Out of memory" not in done.stderr
    return done.stderr


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_past_a_limit(name, tmp_path):
    synthetic.stage_2(tmp_path / "save", [[(3,)]], 1)
    with_pickle(tmp_path / "save" / MODEL, PICKLES[name][0])
    assert PICKLES[name][1] in refused("reshape", tmp_path / "save", tmp_path / "out")


@pytest.mark.parametrize(
    ("limit", "value", "told"),
    [
        ("PICKLE_OPERATIONS", 10_000, "10,000 operations"),
        ("PICKLE_BYTES", 10_000, "its pickle is over"),
        ("OBJECT_BYTES", 1000, "memory"),
        ("TENSORS_PER_FILE", 2, "2 tensors"),
        ("ZIP_DIRECTORY_BYTES", 100, "zip directory"),
    ],
)
def test_a_sound_file_past_a_limit_is_not_called_damaged(limit, value, told, tmp_path, monkeypatch):
    synthetic.stage_2(tmp_path, [[(3,)] * 3], 1)
    with changing(tmp_path / MODEL) as saved:
        saved["indices"] = list(range(20_000))
    monkeypatch.setattr(limits, limit, value)
    for command in (megatron_ext.inspect, megatron_ext.verify):
        with pytest.raises(CheckpointError, match=f"^Cannot read .*{told}") as refusal:
            command(tmp_path)
        assert "limit" in str(refusal.value) and "damaged" not in str(refusal.value)


def test_a_big_endian_file_is_not_called_damaged(tmp_path):
    synthetic.stage_2(tmp_path, [[(3,)]], 1)
    with zipfile.ZipFile(tmp_path / MODEL, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}, 2))
        archive.writestr("archive/byteorder", "big")
    with pytest.raises(CheckpointError, match=r"^Cannot read .*big-endian"):
        megatron_ext.verify(tmp_path)


@pytest.mark.parametrize(("limit", "value"), [("TENSORS_PER_FILE", 700), ("PICKLE_OPERATIONS", 25_000)])
def test_a_result_past_a_limit_is_not_written(limit, value, tmp_path, monkeypatch):
    synthetic.stage_2(tmp_path / "save", [[(3,)] * 500], 1)
    with changing(tmp_path / "save" / MODEL) as saved:
        saved.update(frozen_param_shapes={}, frozen_param_fragments={})
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(CheckpointError, match=f"could not be read again: .* limit of {value:,}"):
        megatron_ext.edit(tmp_path / "save", tmp_path / "out", freeze="p..+")  # stage 2 saves these twice
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_large_client_state_is_carried_over(tmp_path):
    synthetic.stage_2(tmp_path / "save", [[(3,)]], 1)
    with changing(tmp_path / "save" / MODEL) as saved:
        saved.update(indices=list(range(6_000_000)), table=np.arange(1000))
    megatron_ext.reshape(tmp_path / "save", tmp_path / "out", dp=2)
    result = torch.load(tmp_path / "out" / MODEL, weights_only=False)
    assert result["indices"] == saved["indices"] and np.array_equal(result["table"], saved["table"])


def test_a_structure_of_2_to_the_60_paths_is_carried_as_it_is_shared(tmp_path):
    synthetic.stage_2(tmp_path / "save", [[(3,)]], 1)
    with changing(tmp_path / "save" / MODEL) as saved:
        saved["client"] = []
        for _ in range(60):
            saved["client"] = [saved["client"]] * 2
    run(*CAPPED, "reshape", tmp_path / "save", tmp_path / "out", "--dp", 2)
    run(*CAPPED, "diff", tmp_path / "save", tmp_path / "out")
    client = torch.load(tmp_path / "out" / MODEL)["client"]
    assert client[0] is client[1]


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda saved: saved.update(dp_world_size=10**12), "limit"),
        (lambda saved: saved.update(mp_world_size=10**12), "mp_"),
        (lambda saved: vars(saved["args"]).update(num_layers=10**12), "layer"),
        (lambda saved: vars(saved["args"]).update(tensor_model_parallel_size=10**12), "save"),
        (lambda saved: saved["param_shapes"][0].update(extra=torch.Size([10**6] * 2)), "extra"),
        (lambda saved: saved.update(param_shapes=7), "save"),
    ],
    ids=["dp", "mp", "layers", "tp", "shape", "type"],
)
def test_absurd_sizes_in_a_model_file(change, told, tmp_path):
    save, folder = corpus.BLOOM.copy(tmp_path / "save")
    for path in folder.glob("mp_rank_*"):
        with changing(path) as saved:
            change(saved)
    assert told in refused("reshape", save, tmp_path / "out", "--tp", 4, "--pp", 3)


def test_an_absurd_rank_in_a_file_name(tmp_path):
    save, folder = corpus.STAGE_2.copy(tmp_path / "save")
    path = next(folder.glob("*rank_2_*optim_states.pt"))
    path.rename(path.with_name(path.name.replace("rank_2_", f"rank_{10**12}_")))
    assert "limit" in refused("inspect", save)


def test_a_safetensors_file_or_index_that_points_outside(tmp_path):
    header = json.dumps({"a": {"dtype": "F32", "shape": [1 << 30], "data_offsets": [0, 1 << 32]}}).encode()
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    assert "truncated" in refused("inspect", tmp_path / "model")
    (tmp_path / "model/model.safetensors").rename(tmp_path / "outside.safetensors")
    (tmp_path / "model/model.safetensors.index.json").write_text('{"weight_map": {"a": "../outside.safetensors"}}')
    assert "index" in refused("inspect", tmp_path / "model")
