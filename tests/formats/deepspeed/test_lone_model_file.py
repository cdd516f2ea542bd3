"""A model file that has nothing but `module`, and any model file that is given by its path."""

import shutil

import pytest
import torch

import megatron_ext
from support import corpus, reference
from support.corpus import STAGE_2, STAGE_3
from support.variants import exported, refused, told

MODEL = "mp_rank_00_model_states.pt"
TP2 = corpus.CASES["mds-gpt-nopipe-bf16-z2-tp2dp2"]


def module_of(case, name=MODEL):
    return reference.load(corpus.tag_folder(case.path) / name)["module"]


def widened(module):
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in module.items()}


@pytest.mark.parametrize("given", ["", MODEL], ids=["folder", "file"])
def test_a_file_with_only_the_module(given, tmp_path):
    (tmp_path / "lone").mkdir()
    torch.save({"module": module_of(STAGE_2)}, tmp_path / "lone" / MODEL)
    source = tmp_path / "lone" / given
    assert megatron_ext.verify(source).problems == []
    megatron_ext.inspect(source)
    reference.assert_same(exported(source, tmp_path / "model"), widened(module_of(STAGE_2)))

    megatron_ext.reshape(source, tmp_path / "out", dp=2, for_deepspeed="current")
    saved = reference.load(corpus.tag_folder(tmp_path / "out") / MODEL)
    reference.assert_same(saved["module"], module_of(STAGE_2))
    assert (saved["dp_world_size"], saved["mp_world_size"], saved["global_steps"]) == (2, 1, 0)
    assert megatron_ext.diff(source, tmp_path / "out").differences == []


def test_the_folder_around_a_lone_file_is_no_part_of_it(tmp_path):
    shutil.copyfile(corpus.tag_folder(STAGE_2.path) / MODEL, tmp_path / MODEL)
    (tmp_path / "letter.txt").write_text("unrelated")
    reference.assert_same(exported(tmp_path / MODEL, tmp_path / "model"), widened(module_of(STAGE_2)))
    assert not any("letter" in name for name in megatron_ext.reshape(tmp_path / MODEL, tmp_path / "out").files)


def test_a_file_inside_its_save_gives_its_own_weights(tmp_path):
    path = corpus.tag_folder(STAGE_2.path) / MODEL
    assert "For the masters" in told(megatron_ext.export(path, tmp_path / "dry", dry_run=True))
    reference.assert_same(exported(path, tmp_path / "model"), widened(module_of(STAGE_2)))
    with refused("optimizer's state beside it is left out. Give .*global_step3 to keep it"):
        megatron_ext.reshape(path, tmp_path / "out")


def test_one_shard_stands_for_the_whole_model(tmp_path):
    _, folder = TP2.copy(tmp_path / "save")
    for path in folder.glob("*optim_states.pt"):
        path.unlink()
    second = folder / "mp_rank_01_model_states.pt"
    reference.assert_same(exported(second, tmp_path / "by file"), exported(folder, tmp_path / "by folder"))
    second.unlink()
    with refused("mp_rank_01_model_states.pt is missing"):
        megatron_ext.export(folder / MODEL, tmp_path / "out")


def test_a_file_of_stage_3_needs_its_save(tmp_path):
    name = f"zero_pp_rank_0_{MODEL}"
    path = corpus.tag_folder(STAGE_3.path) / name
    reference.assert_same(exported(path, tmp_path / "model"), reference.true_model(STAGE_3))

    (tmp_path / "lone").mkdir()
    with refused("Stage 3 keeps the weights in every rank's optimizer file"):
        megatron_ext.export(shutil.copyfile(path, tmp_path / "lone" / name), tmp_path / "out")
    torch.save({"module": module_of(STAGE_3, name)}, tmp_path / MODEL)
    with refused("only the empty tensors that stand for them"):
        megatron_ext.export(tmp_path / MODEL, tmp_path / "out")
