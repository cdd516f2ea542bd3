"""Under default settings a command gives the right result, or is refused with the way on."""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.core.losses import LossName
from megatron_ext.formats.deepspeed.zero import config
from support import command, corpus, models, reference, synthetic
from support.damage import changing

ELASTIC = corpus.CASES["zero2-bf16-elastic-dp3-ds0.20.3"]
EXCLUDING = corpus.CASES["zero3-bf16-excludefrozen-dp2-ds0.20.3"]


def refused(write, source, target, complaint, **options):
    with pytest.raises(CheckpointError, match=complaint):
        write(source, target, **options)
    assert not list(target.parent.glob(f"*{target.name}*"))


def test_a_loss_is_accepted_by_its_own_name_alone(tmp_path):
    words = ("reshape", corpus.TRAINER.path, tmp_path / "out", "--dp", 5)
    assert "--accept-loss global-batch" in command.refusal(*words)
    assert "--accept-loss global-batch" in command.refusal(*words, "--dry-run", "--accept-loss", "rank-state")
    assert "not 'batch'" in command.refusal(*words, "--accept-loss", "batch")
    assert list(tmp_path.iterdir()) == []
    done = command.cli(*words, "--accept-loss", "rank-state", "--accept-loss", "global-batch")
    assert "Accepted loss (global-batch)" in done.stderr


def test_the_manual_lists_every_loss():
    manual = (corpus.REPOSITORY / "docs/safety.md").read_text()
    table = manual.partition("## Losses")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `([a-z-]+)` \|", table, re.MULTILINE) == [name.value for name in LossName]


def test_new_vocabulary_rows_leave_the_loss_where_logits_lie_far_below_zero(tmp_path):
    model = models.tiny("gpt2")
    with torch.no_grad():  # as in the published GPT-2
        model.transformer.wte.weight[:, 0] = 5
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, -20
    ids = torch.arange(24).view(2, 12) * 7
    hidden = model.transformer(ids).last_hidden_state.detach().flatten(0, 1)
    assert models.logits(model, ids).max() < -90
    expected = F.cross_entropy(models.logits(model, ids).flatten(0, 1), ids.flatten())
    model.save_pretrained(tmp_path / "model")
    megatron_ext.import_model(tmp_path / "model", tmp_path / "start")

    def loss(**options):
        megatron_ext.reshape(tmp_path / "start", tmp_path / "wider", tp=4, overwrite=True, **options)
        shards = reference.weight_shards(corpus.tag_folder(tmp_path / "wider"))["1.word_embeddings.weight"]
        table = torch.cat([shards[rank] for rank in range(4)])
        assert len(table) == models.TOKENS + 3
        return F.cross_entropy(hidden @ table.T, ids.flatten())

    assert 0 <= loss() - expected <= torch.tensor(1 + 3 / models.TOKENS).log()
    assert loss(new_rows="zero") > 90


def test_one_edited_value_stops_every_command_until_a_copy_is_trusted(tmp_path):
    truth = synthetic.stage_2(tmp_path / "save", [[(300, 100)]], dp=2)
    with changing(tmp_path / "save/global_step3/mp_rank_00_model_states.pt") as saved:
        saved["module"]["p0"][100, 7] = 3
    for write, options in (
        (megatron_ext.export, {}),
        (megatron_ext.to_universal, {}),
        (megatron_ext.reshape, {"zero_stage": 3}),
        (megatron_ext.reshape, {"dp": 3}),
    ):
        refused(write, tmp_path / "save", tmp_path / "out", "masters of p0 disagree.*--trust", **options)
    for trust, value in (("weights", 3), ("masters", truth["p0", "fp32"][100, 7])):
        megatron_ext.export(tmp_path / "save", tmp_path / trust, trust=trust)
        assert load_file(tmp_path / trust / "model.safetensors")["p0"][100, 7] == value


def test_a_frozen_weight_that_is_edited_in_one_of_its_two_copies_is_noticed(tmp_path):
    save, folder = corpus.STAGE_2.copy(tmp_path / "save")
    with changing(folder / "mp_rank_00_model_states.pt") as saved:
        saved["module"]["frozen_head.1.weight"] = saved["module"]["frozen_head.1.weight"] + 1
    assert [problem.subject for problem in megatron_ext.verify(save).problems] == ["frozen_head.1.weight"]
    refused(megatron_ext.export, save, tmp_path / "out", "frozen_param_fragments")


def test_a_save_without_its_frozen_weights_says_so_in_every_stage(tmp_path):
    megatron_ext.reshape(EXCLUDING.path, tmp_path / "one", zero_stage=1)
    megatron_ext.reshape(tmp_path / "one", tmp_path / "zero", zero_stage=0)
    for save in ("one", "zero"):
        refused(megatron_ext.export, tmp_path / save, tmp_path / "model", "never saved.*frozen_head")
    refused(megatron_ext.edit, EXCLUDING.path, tmp_path / "out", "all frozen weights or none", freeze=r"value_head\..*")


def test_a_config_shows_what_stage_1_left_out(tmp_path):
    model = models.tiny("llama")
    trained = {name: tensor.shape for name, tensor in model.state_dict().items() if ".mlp." not in name}
    synthetic.stage_2(tmp_path / "two", [list(trained.values())], dp=1, names=list(trained))
    megatron_ext.reshape(tmp_path / "two", tmp_path / "one", zero_stage=1)
    model.config.save_pretrained(tmp_path / "one")
    refused(megatron_ext.export, tmp_path / "one", tmp_path / "model", r"never saved.*layers\.0\.mlp")


def test_weights_from_before_an_edit_are_left_out(tmp_path):
    save, folder = corpus.STAGE_2.copy(tmp_path / "save")
    megatron_ext.export(save, tmp_path / "model")
    shutil.copy(tmp_path / "model/model.safetensors", folder)
    megatron_ext.edit(save, tmp_path / "edited", replace={"value_head.bias": torch.ones(2)})
    megatron_ext.reshape(save, tmp_path / "reshaped", dp=2)
    assert [path.parts[-3] for path in tmp_path.glob("*ed/*/model.safetensors")] == ["reshaped"]


def test_an_optimizer_ahead_of_the_model_files_is_refused(tmp_path):
    save, folder = corpus.STAGE_3.copy(tmp_path / "save")
    for path in folder.glob("*optim_states.pt"):
        with changing(path) as saved:
            for entry in saved["optimizer_state_dict"]["optimizer_state_dict"]["state"].values():
                entry["step"] += 100
    for write in (megatron_ext.reshape, megatron_ext.export):
        refused(write, save, tmp_path / "out", "optimizer is at step 103, and the model files at 3")


@pytest.mark.parametrize("rate", [None, 0.5])
def test_an_optimizer_that_lags_is_refused_only_if_the_scheduler_disagrees_too(rate, tmp_path):
    save, folder = corpus.STAGE_3.copy(tmp_path / "save")
    for path in folder.glob("*model_states.pt"):
        with changing(path) as saved:
            saved["global_steps"] += 100
            if rate:
                saved["lr_scheduler"] = {"_last_lr": [rate]}
    verdict, counts = megatron_ext.verify(save), "optimizer is at step 3, and the model files at 103"
    if rate:
        assert counts in verdict.problems[0].message
        refused(megatron_ext.reshape, save, tmp_path / "out", counts)
    else:
        assert verdict.ok and counts in " ".join(verdict.notes)
        assert counts in " ".join(megatron_ext.reshape(save, tmp_path / "out").notes)


def test_layers_that_are_swapped_on_all_tp_ranks_are_noticed(tmp_path):
    save, folder = corpus.NEOX.copy(tmp_path / "save")
    for path in folder.glob("layer_02-*"):
        other = path.with_name(path.name.replace("layer_02", "layer_03"))
        ours, theirs = reference.load(path), reference.load(other)
        torch.save(theirs, path)
        torch.save(ours, other)
    assert "layer files are swapped" in megatron_ext.verify(save).problems[0].message


def test_trainers_own_files_are_verified(tmp_path):
    save, folder = corpus.TRAINER.copy(tmp_path / "save")
    path = folder.with_name("trainer_state.json")
    text = path.read_text()
    for content in (text[:-20], json.dumps({**json.loads(text), "global_step": 9})):
        path.write_text(content)
        assert "trainer_state.json" in megatron_ext.verify(save).problems[0].message
        refused(megatron_ext.reshape, save, tmp_path / "out", r"trainer_state\.json")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_nan_is_found_in_eight_bits(dtype, tmp_path):
    save_file({"w": torch.tensor([1, float("nan")]).to(dtype)}, tmp_path / "model.safetensors")
    assert [problem.kind for problem in megatron_ext.verify(tmp_path).problems] == ["not finite"]


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"lr": "fast"}, "lr as 'fast'"),
        ({"lr": -1}, "lr as -1"),
        ({"lr": True}, "lr as True"),
        ({"lr": 0.1, "betas": 0.9}, "a list of 2 numbers"),
        ({"lr": 0.1, "betas": [0.9, 1.5]}, "a list of 2 numbers"),
        ({"lr": 0.1, "amsgrad": "no"}, "true or false"),
        ({"lr": 0.1, "weight_decy": 0.1}, "Did you mean 'weight_decay'"),
        ({}, "has no lr"),
    ],
)
def test_group_settings_that_cannot_be_meant_are_refused(given, complaint, tmp_path):
    refused(megatron_ext.reshape, ELASTIC.path, tmp_path / "out", complaint, zero_stage=3, group_settings=[given] * 2)


def test_a_layout_setting_that_we_do_not_know_is_not_passed_over(tmp_path):
    save, folder = corpus.STAGE_2.copy(tmp_path / "save")
    with changing(folder / "mp_rank_00_model_states.pt") as saved:
        saved["ds_config"]["zero_optimization"]["column_major"] = True
    for write in (megatron_ext.reshape, megatron_ext.export):
        refused(write, save, tmp_path / "out", "column_major.*--accept-loss unknown-layout")


def test_every_setting_of_the_current_release_is_known():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    keys = {field.alias or name for name, field in DeepSpeedZeroConfig.model_fields.items()}
    assert {key.removeprefix("stage3_") for key in keys} <= config.KNOWN_KEYS


def test_files_of_single_ranks_are_not_passed_over(tmp_path):
    save, folder = corpus.STAGE_2.copy(tmp_path / "save")
    torch.save({"position": 5}, folder / "loader_rank0.pt")
    refused(megatron_ext.reshape, save, tmp_path / "out", r"loader_rank0\.pt.*--accept-loss rank-state", dp=2)
    megatron_ext.reshape(save, tmp_path / "out", zero_stage=1)


def test_generators_that_new_ranks_would_share_are_refused(tmp_path):
    save, folder = corpus.BLOOM.copy(tmp_path / "save")
    for path in folder.glob("mp_rank_*"):
        with changing(path) as saved:
            saved["args"].attention_dropout = 0.1
            saved["rng_tracker_states"] = {"model-parallel-rng": torch.arange(40, dtype=torch.uint8)}
    refused(megatron_ext.reshape, save, tmp_path / "out", "--accept-loss random-streams", tp=4)
    assert "--no-load-rng" in megatron_ext.reshape(save, tmp_path / "out", tp=4, accept_loss="random-streams").flags


def test_an_old_optimizer_that_may_hold_frozen_weights_needs_them_named(tmp_path):
    case = corpus.CASES["zero3-fp16-frozeninopt-dp2-ds0.7.2"]
    refused(megatron_ext.reshape, case.path, tmp_path / "out", "frozen_head.*edit --freeze", for_deepspeed="current")
    megatron_ext.edit(case.path, tmp_path / "out", freeze="frozen_head.*", for_deepspeed="current")
    megatron_ext.reshape(case.path, tmp_path / "same", dp=3)


@pytest.mark.parametrize(
    ("case", "options", "complaint"),
    [
        (corpus.BLOOM, {"pp": 6}, "hangs"),
        (corpus.BLOOM_TP1, {"pp": 3, "for_deepspeed": "current"}, "3, 3, 1 optimizer groups"),
        (corpus.LLAMA, {"qkv_layout": "blocked"}, "cannot run this model's grouped-query"),
        (corpus.BLOCKED, {"pp": 3, "pp_partition_method": "uniform"}, "fork has no --pp-partition-method"),
    ],
)
def test_what_the_trainer_cannot_run_is_refused_whatever_is_accepted(case, options, complaint, tmp_path):
    everything = [name.value for name in LossName]
    refused(megatron_ext.reshape, case.path, tmp_path / "out", complaint, accept_loss=everything, **options)


def test_a_pipeline_that_hangs_is_not_offered():
    assert megatron_ext.inspect(corpus.BLOOM.path).valid["pp"] == [1, 2, 3]


def test_stage_0_is_refused_where_deepspeed_missorts_the_ranks(tmp_path):
    models.tiny("gpt2", num_hidden_layers=13).save_pretrained(tmp_path / "model")
    degrees = {"tp": 8, "pp": 13, "dry_run": True}
    refused(megatron_ext.import_model, tmp_path / "model", tmp_path / "out", "--zero-stage 1", zero_stage=0, **degrees)
    megatron_ext.import_model(tmp_path / "model", tmp_path / "out", zero_stage=1, **degrees)


def test_gpt_neox_is_told_its_partition_method(tmp_path):
    result = megatron_ext.reshape(corpus.NEOX.path, tmp_path / "out", pp=2, pp_partition_method="uniform")
    assert '"pipe_partition_method": "uniform"' in result.launch[-1]


def test_no_release_is_advised_that_rounds_the_rotary_frequencies(tmp_path):
    models.tiny("llama", torch.bfloat16).save_pretrained(tmp_path / "model")

    def advice(stage, release):
        options = {"zero_stage": stage, "for_deepspeed": release, "dry_run": True}
        return megatron_ext.import_model(tmp_path / "model", tmp_path / "out", **options).launch[0]

    assert advice(2, "0.18.2").startswith("Run on 1 GPU with DeepSpeed 0.19.2 or later")
    assert advice(1, "0.18.2") == "Run on 1 GPU with DeepSpeed 0.18.2."
    assert advice(2, "current") == "Run on 1 GPU with DeepSpeed 0.20.3."


def test_ranks_of_our_own_output_that_are_swapped_are_noticed(tmp_path):
    megatron_ext.reshape(corpus.STAGE_3.path, tmp_path / "save", dp=2)
    first, second = tmp_path.glob("save/*/*optim_states.pt")
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)
    assert "two files are swapped" in megatron_ext.verify(tmp_path / "save").problems[0].message


def test_a_plateau_scheduler_counts_otherwise_and_a_state_from_another_step_is_noticed(tmp_path):
    save, folder = corpus.TRAINER.copy(tmp_path / "save")
    torch.save({"last_epoch": 1, "patience": 10}, folder.with_name("scheduler.pt"))
    assert megatron_ext.verify(save).ok
    path = folder.with_name("trainer_state.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "global_step": 103}))
    refused(megatron_ext.reshape, save, tmp_path / "out", "at step 103, and the model files and their folder at 3")
    megatron_ext.export(save, tmp_path / "model")


def test_another_model_of_the_same_shapes_is_an_engine_and_a_copy_is_not(tmp_path):
    save, folder = corpus.STAGE_2.copy(tmp_path / "save")
    shutil.copytree(folder, save / "best")
    megatron_ext.to_universal(folder, save / f"{folder.name}_universal", accept_loss="frozen-weights")
    megatron_ext.export(save, tmp_path / "model")
    megatron_ext.edit(save, tmp_path / "edited", replace={"value_head.bias": torch.ones(2)})
    corpus.tag_folder(tmp_path / "edited").rename(save / "model2")
    folder.rename(save / "model1")
    (save / "latest").write_text("model1")
    refused(megatron_ext.export, save, tmp_path / "out", "--tag: model1 or model2")


def test_swapped_states_of_a_universal_checkpoint_are_noticed(tmp_path):
    megatron_ext.to_universal(corpus.LLAMA.path, tmp_path / "tag")
    master = next(tmp_path.glob("tag/zero/*/exp_avg.pt")).with_name("fp32.pt")
    shutil.copyfile(master.with_name("exp_avg.pt"), master)
    refused(megatron_ext.export, tmp_path / "tag", tmp_path / "out", r"was written as exp_avg\.pt")
