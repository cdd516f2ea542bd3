"""What to-universal refuses, advises and carries along. jobs/test_universal.py has DeepSpeed's loader."""

import json
import shutil

import pytest
import torch

import megatron_ext
from megatron_ext import CheckpointError
from support import command, corpus, reference, synthetic
from support.damage import changing
from support.reference import assert_same


def saved_groups(save):
    """Each model-parallel rank's learning rates and decays."""
    paths = sorted(corpus.tag_folder(save).glob("*zero_pp_rank_0_*optim_states.pt"))
    states = [reference.load(path)["optimizer_state_dict"]["base_optimizer_state"] for path in paths]
    return [[(group["lr"], group["weight_decay"]) for group in state["param_groups"]] for state in states]


def test_every_group_of_a_pipeline_keeps_its_settings_there_and_back(tmp_path):
    settings = [{"lr": 0.25}, {"lr": 0.5, "weight_decay": 0.01}]
    megatron_ext.reshape(corpus.BLOCKED.path, tmp_path / "old", group_settings=settings)
    megatron_ext.to_universal(tmp_path / "old", tmp_path / "universal/tag")
    megatron_ext.reshape(tmp_path / "universal", tmp_path / "back")
    assert saved_groups(tmp_path / "back") == [[(0.25, 0.1), (0.5, 0.01)]] * 4


def test_frozen_weights_are_refused_unless_accepted(tmp_path):
    message = command.refusal("to-universal", corpus.STAGE_2.path, tmp_path / "tag")
    assert "frozen_head.0.weight" in message and "--accept-loss frozen-weights" in message
    assert "gate.table" not in message and not list(tmp_path.iterdir())
    megatron_ext.to_universal(corpus.STAGE_2.path, tmp_path / "tag", accept_loss="frozen-weights")


@pytest.mark.parametrize(
    ("case", "options"), [(corpus.MOE, {"ep": 2}), (corpus.MOE, {"ep": 4, "tp": 2}), (corpus.NEOX, {"tp": 4})]
)
def test_a_folder_for_named_degrees_converts_back(case, options, tmp_path):
    megatron_ext.to_universal(case.path, tmp_path / "universal/tag", **options)
    megatron_ext.reshape(tmp_path / "universal", tmp_path / "back", tp=1, ep=1, zero_stage=1, padded_vocab_size="keep")
    shards = reference.zero_shards(corpus.tag_folder(tmp_path / "back"), 1)
    assert_same(reference.merged(case, shards), reference.true_states(case))


@pytest.mark.parametrize(
    ("case", "flags", "message"),
    [
        (corpus.MOE, ("--ep", 3), "Choose --ep 1, 2 or 4"),
        (corpus.BLOOM, ("--ep", 2), "there are no experts"),
        (corpus.BLOOM, ("--tp", 3), "Cannot use TP=3"),
        (corpus.BLOOM, ("--tp", 0), "1 or more"),
        (corpus.TRAINER, ("--tp", 2), "AutoTP"),
    ],
)
def test_degrees_that_cannot_be_are_refused(case, flags, message, tmp_path):
    assert message in command.refusal("to-universal", case.path, tmp_path / "tag", *flags)


def test_gpt_neox_is_told_the_degree_and_padding_that_it_compares(tmp_path):
    result = megatron_ext.to_universal(corpus.NEOX.path, tmp_path / "tag", tp=4)
    advised = json.loads(next(line for line in result.launch if line.startswith("GPT-NeoX config")).partition(": ")[2])
    saved = reference.load(tmp_path / "tag/mp_rank_03_model_states.pt")["args"]
    assert result.flags == () and saved["model_parallel_size"] == advised["model_parallel_size"] == 4
    assert saved["make_vocab_size_divisible_by"] == advised["make_vocab_size_divisible_by"]
    assert saved["padded_vocab_size"] == 4 * advised["make_vocab_size_divisible_by"] == 256


@pytest.mark.parametrize("case", [corpus.BLOOM, corpus.BLOCKED], ids=["bigscience", "deepspeedai"])
def test_a_job_with_dropout_is_told_not_to_load_the_generators(case, tmp_path):
    def flags(**args):
        return megatron_ext.to_universal(case.path, tmp_path / "tag", dry_run=True, args=args).flags

    assert "--no-load-rng" not in flags()
    assert "--no-load-rng" in flags(hidden_dropout=0.1)


def test_a_tensor_without_a_rule_is_not_left_to_the_loaders_guess(tmp_path):
    megatron_ext.reshape(corpus.CASES["mds-gpt-nopipe-bf16-z2-tp2dp2"].path, tmp_path / "old", tp=1)
    path = corpus.tag_folder(tmp_path / "old") / "mp_rank_00_model_states.pt"
    with changing(path) as saved:
        del saved["universal_checkpoint_info"]
        encoder, name = saved["module"]["language_model"]["encoder"], "layers.0.mlp.dense_4h_to_h.bias"
        renamed = {key.replace(name, "layers.0.mlp.extra"): tensor for key, tensor in encoder.items()}
        saved["module"]["language_model"]["encoder"] = renamed
        saved["param_shapes"] = [
            {key.replace(name, "layers.0.mlp.extra"): shape for key, shape in group.items()}
            for group in saved["param_shapes"]
        ]
    for optimizer in path.parent.glob("*optim_states.pt"):
        with changing(optimizer) as saved:
            saved["optimizer_state_dict"].pop("param_slice_mappings", None)
    with pytest.raises(CheckpointError, match=r"mlp\.extra.*dimension 0.*--tp 1.*unknown-layout"):
        megatron_ext.to_universal(tmp_path / "old", tmp_path / "tag")
    with pytest.raises(CheckpointError, match=r"mlp\.extra cannot be merged or split"):
        megatron_ext.to_universal(tmp_path / "old", tmp_path / "tag", tp=2)
    assert megatron_ext.to_universal(tmp_path / "old", tmp_path / "tag", tp=1).flags[1] == "1"


def test_a_group_with_two_step_counts_is_refused(tmp_path):
    save, folder = corpus.CASES["zero0-fp32-dp2-ds0.20.3"].copy(tmp_path / "save")
    with changing(folder / "mp_rank_00_model_states.pt") as saved:
        saved["optimizer"]["state"][1]["step"] -= 1
    with pytest.raises(CheckpointError, match="one step count for each optimizer group"):
        megatron_ext.to_universal(save, tmp_path / "tag")


def test_a_trainers_files_go_there_and_back(tmp_path):
    def beside_the_tag(save):
        tag = corpus.tag_folder(save)
        return {name: content for name, content in corpus.contents(tag.parent).items() if tag.name not in name}

    megatron_ext.to_universal(corpus.TRAINER.path, tmp_path / "universal/tag")
    shutil.move(tmp_path / "universal/tag", tmp_path / "moved")
    megatron_ext.to_universal(tmp_path / "moved", tmp_path / "again/tag")
    megatron_ext.reshape(tmp_path / "again", tmp_path / "back")
    assert {"trainer_state.json", "scheduler.pt", "rng_state_1.pth"} < set(beside_the_tag(corpus.TRAINER.path))
    assert beside_the_tag(tmp_path / "back") == beside_the_tag(corpus.TRAINER.path)
    assert not [path for path in corpus.tag_folder(tmp_path / "back").iterdir() if path.suffix != ".pt"]


def test_padding_rows_that_are_gone_from_the_file_come_back_as_the_mean_row(tmp_path):
    name, tokens = "tied_modules.embed.word_embeddings.weight", corpus.BLOCKED.meta["model"]["true_vocab_size"]
    megatron_ext.to_universal(corpus.BLOCKED.path, tmp_path / "tag")
    with changing(tmp_path / f"tag/zero/{name}/fp32.pt") as saved:
        saved["param"] = rows = saved["param"][:tokens].clone()
    megatron_ext.to_universal(tmp_path / "tag", tmp_path / "again/tag")
    found = reference.universal_states(tmp_path / "again/tag")[name, "fp32"]
    torch.testing.assert_close(found[tokens:], rows.mean(0).expand(len(found) - tokens, -1))


def test_the_weights_of_every_group_are_reached_where_the_groups_are_unknown(tmp_path):
    """The loader walks a job's groups and the saved ones in step, and ends with the shorter list."""
    synthetic.stage_2(tmp_path / "save", [[(2,), (3,)], [(4,)]], 1)
    next((tmp_path / "save").rglob("*optim_states.pt")).unlink()
    with changing(next((tmp_path / "save").rglob("*model_states.pt"))) as saved:
        saved["param_shapes"] = None
    megatron_ext.to_universal(tmp_path / "save", tmp_path / "tag", accept_loss="frozen-weights")
    assert len(reference.load(tmp_path / "tag/zero/optimizer_state.pt")["param_groups"]) == 3
