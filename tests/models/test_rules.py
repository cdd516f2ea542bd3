"""Rules files, for tensors that no family table knows."""

import pytest
import torch

import megatron_ext
from megatron_ext import CheckpointError
from support import corpus, reference
from support.damage import changing

RULES = r"""
version = 1

[[rule]]
match = '\d+\.adapter\.gated'
split = "column"
parts = 2

[[rule]]
match = '\d+\.adapter\.down'
split = "row"

[[rule]]
match = '\d+\.adapter\.scale'
split = "replicated"
"""
GATE, UP, DOWN, SCALE = (torch.arange(float(start), start + 32).view(4, 8).half() for start in (0, 32, 64, 96))


def shards(rank, tp):
    gated = torch.cat([GATE.chunk(tp)[rank], UP.chunk(tp)[rank]])
    return {"adapter.gated": gated, "adapter.down": DOWN.chunk(tp, 1)[rank].clone(), "adapter.scale": SCALE}


@pytest.fixture
def save(tmp_path):
    path, folder = corpus.BLOOM.copy(tmp_path / "save")
    for rank in range(2):
        with changing(folder / f"layer_04-model_{rank:02d}-model_states.pt") as saved:
            saved.update(shards(rank, 2))
    return path


def test_an_unknown_tensor_stops_only_a_tp_change(save, tmp_path):
    with pytest.raises(CheckpointError, match=r"4\.adapter\.gated.*--rules"):
        megatron_ext.reshape(save, tmp_path / "out", tp=4)
    megatron_ext.reshape(save, tmp_path / "out", pp=3, dp=1)
    weights = reference.weight_shards(corpus.tag_folder(tmp_path / "out"))
    assert all(reference.same(weights[f"4.{n}"][rank], t) for rank in range(2) for n, t in shards(rank, 2).items())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rules_describe_it(encoding, save, tmp_path):
    (tmp_path / "rules.toml").write_text(RULES, encoding, newline="\r\n")
    megatron_ext.reshape(save, tmp_path / "out", tp=4, rules=tmp_path / "rules.toml")
    weights = reference.weight_shards(corpus.tag_folder(tmp_path / "out"))
    assert all(reference.same(weights[f"4.{n}"][rank], t) for rank in range(4) for n, t in shards(rank, 4).items())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "version = 2", "reads version 1"),
        ('split = "row"', 'split = "rows"', "needs split"),
        ('split = "row"', 'spilt = "row"', "unknown key 'spilt'"),
        ('split = "row"', 'split = "replicated"', "adapter.down.*--replicas"),
        ("parts = 2", "parts = 3", "adapter.gated"),
        ("parts = 2", "dim = 5", "adapter.gated"),
        (r"'\d+\.adapter\.down'", r'"\d+\.adapter\.down"', "single quotes"),
        (r"adapter\.down", "(", "regular expression"),
        (r"\d+\.adapter\.down", r"(.*){30}\1\d", "took over 1 s"),
    ],
)
def test_wrong_rules_are_refused(old, new, cause, save, tmp_path):
    (tmp_path / "rules.toml").write_text(RULES.replace(old, new))
    with pytest.raises(CheckpointError, match=cause):
        megatron_ext.reshape(save, tmp_path / "out", tp=4, rules=tmp_path / "rules.toml")
    assert not (tmp_path / "out").exists()
