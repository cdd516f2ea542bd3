"""Saves that are legitimate but unlike the corpus, and sources that could be misread without a word."""

import json
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file, save_file

import megatron_ext
from megatron_ext import CheckpointError
from support import corpus, models, reference, synthetic
from support.damage import changing
from support.reference import assert_same

MODEL = "global_step3/mp_rank_00_model_states.pt"


def exported(save, **options):
    megatron_ext.export(save, save.with_name("model"), **options)
    return load_file(save.with_name("model") / "model.safetensors")


def test_an_empty_tensor_is_exported(tmp_path):
    truth = synthetic.stage_2(tmp_path / "save", [[(0, 3), (2,)]], 2)
    assert_same(exported(tmp_path / "save"), {name: truth[name, "fp32"] for name in ("p0", "p1")})


def test_a_checkpoint_wrappers_names_are_matched(tmp_path):
    name = "q._checkpoint_wrapped_module.weight"
    truth = synthetic.stage_2(tmp_path / "save", [[(3, 2)]], 2, [name])
    with changing(tmp_path / "save" / MODEL) as saved:
        saved["module"] = {"q.weight": saved["module"][name]}
    megatron_ext.reshape(tmp_path / "save", tmp_path / "out", dp=3, zero_stage=3)
    saved = reference.load(tmp_path / "out/global_step3/zero_pp_rank_0_mp_rank_00_model_states.pt")
    assert (list(saved["module"]), list(saved["param_shapes"][0])) == (["q.weight"], [name])
    assert_same(exported(tmp_path / "out"), {"q.weight": truth[name, "fp32"]})


def test_a_base_fills_what_stage_1_left_out_without_a_trace(tmp_path):
    truth = synthetic.stage_2(tmp_path / "two", [[(2,)]], 1, ["adapter.weight"])
    megatron_ext.reshape(tmp_path / "two", tmp_path / "save", zero_stage=1)
    with changing(tmp_path / "save" / MODEL) as saved:
        saved["module"] = OrderedDict(saved["module"])
        saved["module"]._metadata = {"": {}, "body": {}, "adapter": {}}
    save_file(base := {"body.weight": torch.ones(3)}, tmp_path / "base.safetensors")
    found = exported(tmp_path / "save", base=tmp_path / "base.safetensors")
    assert_same(found, base | {"adapter.weight": truth["adapter.weight", "fp32"]})


def test_shaped_masters_in_any_order_are_found_by_value(tmp_path):
    truth = synthetic.stage_2(tmp_path / "save", [[(3, 2)] * 3], 1)
    with changing(tmp_path / "save" / MODEL) as saved:
        saved["module"] = dict(reversed(saved["module"].items()))
    megatron_ext.reshape(tmp_path / "save", tmp_path / "zero", zero_stage=0, for_deepspeed="current")
    assert reference.load(tmp_path / "zero" / MODEL)["optimizer"]["dynamic_loss_scale"] is False
    megatron_ext.to_universal(tmp_path / "zero", tmp_path / "tag")
    assert_same(reference.universal_states(tmp_path / "tag"), truth)


def test_a_frozen_layer_is_not_taken_for_the_tied_module(tmp_path):
    save, folder = corpus.BLOOM.copy(tmp_path / "save")
    for path in folder.glob("layer_01-*"):
        torch.save({key: t + 1 for key, t in reference.load(path).items()}, str(path).replace("layer_01", "layer_02"))
    with pytest.raises(CheckpointError, match="Layers 1 and 2 differ"):
        megatron_ext.inspect(save)
    for path in folder.glob("layer_02-*"):
        torch.save({key: t[:2].clone() for key, t in reference.load(path).items()}, path)
    megatron_ext.reshape(save, tmp_path / "out", dp=1)
    assert_same(*(reference.load(tag / path.name) for tag in (folder, corpus.tag_folder(tmp_path / "out"))))


def test_a_frozen_tied_embedding_is_read(tmp_path):
    megatron_ext.edit(corpus.BLOOM.path, tmp_path / "save", freeze=r"tied_modules\..*")
    expected = {n: t.half().float() if "tied" in n else t for n, t in reference.true_model(corpus.BLOOM).items()}
    assert_same(exported(tmp_path / "save"), expected)


@pytest.mark.parametrize("frozen", [r"3\.mlp\..*", r"tied_modules\..*word_embeddings.weight|4\..*"])
def test_blooms_groups_are_halved_with_the_frozen_matrices_counted(frozen, tmp_path):
    megatron_ext.edit(corpus.BLOOM.path, tmp_path / "frozen", freeze=frozen)
    megatron_ext.reshape(tmp_path / "frozen", tmp_path / "found", pp=1)
    megatron_ext.reshape(corpus.BLOOM.path, tmp_path / "reshaped", pp=1)
    megatron_ext.edit(tmp_path / "reshaped", tmp_path / "expected", freeze=frozen)
    for path in corpus.tag_folder(tmp_path / "expected").glob("*.pt"):
        pair = (path, corpus.tag_folder(tmp_path / "found") / path.name)
        assert_same(*(dict(reference.tensors_in(reference.load(file))) for file in pair))


def test_experts_keep_their_release_and_are_frozen_alike_on_all_ranks(tmp_path):
    megatron_ext.reshape(corpus.MOE.path, tmp_path / "out")
    assert list(corpus.contents(tmp_path / "out")) == list(corpus.contents(corpus.MOE.path))
    with pytest.raises(CheckpointError, match="same experts"):
        megatron_ext.edit(corpus.MOE.path, tmp_path / "frozen", freeze=r".*deepspeed_experts\.1\..*")


@pytest.mark.parametrize("write", [megatron_ext.reshape, megatron_ext.to_universal])
def test_a_given_qkv_layout_is_recorded(write, tmp_path):
    write(corpus.BLOCKED.path, tmp_path / "out", args={"qkv_layout": "grouped"})
    assert megatron_ext.inspect(tmp_path / "out").model["qkv_layout"] == "grouped"


def test_a_stage_from_another_step_is_refused(tmp_path):
    save, folder = corpus.BLOOM.copy(tmp_path / "save")
    for ranks in ("[23]", "[01]"):
        for path in folder.glob(f"zero_*_mp_rank_0{ranks}_*"):
            with changing(path) as saved:
                for group in saved["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]:
                    group["step"] += 100
        assert "104" in megatron_ext.verify(save).problems[0].message
        if ranks == "[23]":
            with pytest.raises(CheckpointError, match="different steps"):
                megatron_ext.to_universal(save, tmp_path / "tag")


def test_each_step_file_keeps_its_own_count_and_type(tmp_path):
    steps = [3, 3.0, torch.tensor(3.0), torch.tensor(3), torch.tensor(2.0), 2, torch.tensor(3.0)]
    synthetic.stage_2(tmp_path / "save", [[(4,)]] * len(steps), 1)
    with changing(next((tmp_path / "save").rglob("*optim_states.pt"))) as saved:
        for state, step in zip(saved["optimizer_state_dict"]["base_optimizer_state"]["state"].values(), steps):
            state["step"] = step
    megatron_ext.to_universal(tmp_path / "save", tmp_path / "tag")
    found = [reference.load(tmp_path / f"tag/zero/p{number}/step.pt") for number in range(len(steps))]
    assert repr(found) == repr(steps)


def test_a_lost_step_file_or_tp_rank_is_named(tmp_path):
    save, folder = corpus.BLOOM.copy(tmp_path / "save")
    megatron_ext.to_universal(save, tmp_path / "tag")
    (tmp_path / "tag/zero/8.bias/step.pt").unlink()
    assert "8.bias/step.pt" in megatron_ext.verify(tmp_path / "tag").problems[0].message
    for path in folder.iterdir():
        if "-model_00-" not in path.name:
            path.unlink()
    assert "other ranks are missing" in megatron_ext.verify(save).problems[0].message


def test_other_spellings_in_a_config_are_honoured(tmp_path):
    rope = {"rope_scaling": {"rope_type": "default", "rope_theta": 333}}
    for family, changes, flag in (("gpt2", {"num_attention_heads": 4}, "heads 4"), ("llama", rope, "theta 333")):
        models.tiny(family).save_pretrained(tmp_path / family)
        config = tmp_path / family / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        assert flag in " ".join(megatron_ext.import_model(tmp_path / family, tmp_path / "out", dry_run=True).flags)


def test_neoxs_config_follows_the_padding(tmp_path):
    models.tiny("gpt_neox").save_pretrained(tmp_path / "model")
    megatron_ext.import_model(tmp_path / "model", tmp_path / "two", tp=2)
    megatron_ext.reshape(tmp_path / "two", tmp_path / "four", tp=4)
    config = json.loads(next(tmp_path.glob("four/*/configs/model.yml")).read_text())
    assert config["make_vocab_size_divisible_by"] * 4 == 200
