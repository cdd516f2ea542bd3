"""Each kind of damage to a DCP folder is named, by `verify` and by a conversion. torch loads some without a word."""

import dataclasses
import pickle
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import megatron_ext
from megatron_ext import CheckpointError
from support import command, corpus

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SOURCE = corpus.folders("fsdp")["dcp-fsdp2-llama-frozen-tied-dp3"] / "checkpoint"
VERL = corpus.folders("fsdp")["dcp-verl-fsdp2-llama-dp3"] / "checkpoint/global_step_3/actor"
KEY = "model.model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def save(tmp_path):
    return shutil.copytree(SOURCE, tmp_path / "save", copy_function=shutil.copyfile)


def change_index(save, change):
    index = pickle.loads((save / ".metadata").read_bytes())
    change(index)
    (save / ".metadata").write_bytes(pickle.dumps(index))


def places_of(index, key):
    return [place for item, place in index.storage_data.items() if item.fqn == key]


def remove_file(save):
    (save / "__1_0.distcp").unlink()


def remove_index(save):
    (save / ".metadata").unlink()


def cut_file(save):
    (save / "__2_0.distcp").write_bytes((save / "__2_0.distcp").read_bytes()[:-100])


def cut_index(save):
    (save / ".metadata").write_bytes((save / ".metadata").read_bytes()[:-100])


def leave_hole(save):
    change_index(save, lambda index: index.state_dict_metadata[KEY].chunks.pop(1))


def overlap(save):
    def grow(index):
        index.state_dict_metadata[KEY].chunks[0].sizes = torch.Size([9, 16])

    change_index(save, grow)


def flip_bit(save):
    place = places_of(pickle.loads((save / ".metadata").read_bytes()), KEY)[1]
    content = bytearray((save / place.relative_path).read_bytes())
    data_start = content.index(b"data/0", place.offset) + 100
    content[data_start] ^= 1
    (save / place.relative_path).write_bytes(content)


def take_other_index(save):
    dcp.save({"model": {"weight": torch.ones(3)}}, checkpoint_id=save.parent / "other")
    shutil.copy(save.parent / "other/.metadata", save)


def point_at_other_item(save):
    def change(index):
        other = places_of(index, "model.model.norm.weight")[0]
        vars(places_of(index, KEY)[1]).update(dataclasses.asdict(other))

    change_index(save, change)


def point_outside(save):
    change_index(save, lambda index: vars(places_of(index, KEY)[0]).update(relative_path="../secret"))


DAMAGE = {
    remove_file: "__1_0.distcp is missing",
    remove_index: "has no .metadata",
    cut_file: "the file was truncated",
    cut_index: ".metadata is damaged",
    leave_hole: f"the chunks of {KEY} leave a hole at element [8, 0]",
    overlap: f"the chunks of {KEY} overlap at element [8, 0]",
    flip_bit: "wrong CRC",
    take_other_index: ".metadata is from another save",
    point_at_other_item: f"chunk of {KEY}",
    point_outside: "no file in its folder",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_and_nothing_is_written(damage, save, tmp_path):
    damage(save)
    assert any(DAMAGE[damage] in problem.message for problem in megatron_ext.verify(save).problems)
    with pytest.raises(CheckpointError, match=re.escape(DAMAGE[damage])):
        megatron_ext.convert(save, tmp_path / "out/result", to="deepspeed")
    assert not list(tmp_path.glob("out/*"))


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_neither_the_index_nor_a_blob_runs_code(tmp_path):
    state = {"model": {"weight": torch.ones(3)}, "hook": Command(tmp_path / "ran")}
    dcp.save(state, checkpoint_id=tmp_path / "save")
    change_index(tmp_path / "save", lambda index: setattr(index, "storage_meta", Command(tmp_path / "ran")))
    command.cli("convert", tmp_path / "save", tmp_path / "out", "--to", "dcp")
    assert megatron_ext.verify(tmp_path / "out").ok and not (tmp_path / "ran").exists()


def test_an_optimizer_from_another_step_of_trainer_is_refused(tmp_path):
    megatron_ext.convert(corpus.TRAINER.path, tmp_path / "save", to="torch")
    optimizer = torch.load(tmp_path / "save/optimizer.pt")
    for entry in optimizer["state"].values():
        entry["step"] += 500
    torch.save(optimizer, tmp_path / "save/optimizer.pt")
    with pytest.raises(CheckpointError, match=r"has taken 503 steps, and the trainer 3\. Files of two saves"):
        megatron_ext.convert(tmp_path / "save", tmp_path / "out", to="dcp")


@pytest.mark.parametrize(
    ("renames", "complaint"),
    [({1: 9}, "rank_1.pt is missing"), ({0: 9, 1: 0, 9: 1}, "files were swapped")],
    ids=["missing", "swapped"],
)
def test_verls_files_are_checked(renames, complaint, tmp_path):
    save = shutil.copytree(VERL, tmp_path / "actor", copy_function=shutil.copyfile)
    for old, new in renames.items():
        (save / f"optim_world_size_3_rank_{old}.pt").rename(save / f"optim_world_size_3_rank_{new}.pt")
    assert complaint in megatron_ext.verify(save).problems[0].message
