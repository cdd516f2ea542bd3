"""Optimizer state that is tied to the ranks that saved it: copied if they stay, and otherwise a loss to accept."""

import re

import bitsandbytes as bnb
import prodigyopt
import pytest
import schedulefree
import torch
import transformers
from safetensors.torch import load_file

import megatron_ext
from megatron_ext import CheckpointError, training
from support import live_state, plain, random_jobs
from support.random_jobs import Job, Run
from support.reference import assert_same
from support.world import job, once

pytestmark = pytest.mark.mpi


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def prodigy(model):
    return prodigyopt.Prodigy(trained(model), lr=1.0, d0=0.001)


def adafactor(model):
    return transformers.Adafactor(trained(model), lr=0.01, scale_parameter=False, relative_step=False)


def ademamix(model):
    return bnb.optim.AdEMAMix32bit(trained(model), lr=0.01)


def adam_8bit(model):
    return bnb.optim.AdamW8bit(trained(model), lr=0.01, min_8bit_size=100)


def schedule_free(model):
    return random_jobs.in_train_mode(schedulefree.AdamWScheduleFree(trained(model), lr=0.01))


def saving(folder, stage, precision, optimizer, mode="train"):
    engine = plain.start(stage, precision, optimizer=optimizer, scheduler=False)
    plain.train(engine, 3)
    set_mode(engine, mode)
    engine.save_checkpoint(folder)
    return going_on(engine)


def resuming(folder, stage, precision, optimizer):
    engine = plain.start(stage, precision, seed=1, optimizer=optimizer, scheduler=False)
    engine.load_checkpoint(folder)
    return going_on(engine)


def set_mode(engine, mode):
    getattr(getattr(engine.optimizer, "optimizer", None), mode, lambda: None)()


def going_on(engine):
    state = live_state.optimizer_state(engine)
    set_mode(engine, "train")
    return state, plain.train(engine, 3)


def refusal(command, *paths, **options):
    def refused():
        with pytest.raises(CheckpointError) as error:
            command(*paths, **options)
        assert not paths[-1].exists()
        return str(error.value)

    return once(refused)


def masters(state):
    return {key: values for key, values in state.items() if key[1] == "fp32"}


@pytest.mark.parametrize(
    ("optimizer", "stage", "precision", "same", "other", "told"),
    [
        (prodigy, 2, "bf16", {"zero_stage": 1}, {"dp": 3}, "d_numerator.*own partition.*--accept-loss rank-state"),
        (ademamix, 2, "bf16", {}, {"dp": 3}, "'state1' is not one number for each.*--accept-loss optimizer-state"),
        (
            adafactor,
            0,
            "bf16",
            {"dp": 2},
            {"zero_stage": 2},
            "'exp_avg_sq_row' is not one.*--accept-loss optimizer-state",
        ),
    ],
)
def test_state_that_cannot_be_cut_is_copied_or_lost_by_name(optimizer, stage, precision, same, other, told, folder):
    state, losses = job(2, saving, folder / "old", stage, precision, optimizer)[0]
    assert once(megatron_ext.verify, folder / "old").problems == []
    once(megatron_ext.reshape, folder / "old", folder / "same", **same)
    assert once(megatron_ext.diff, folder / "old", folder / "same").differences == []
    new_state, new_losses = job(2, resuming, folder / "same", same.get("zero_stage", stage), precision, optimizer)[0]
    assert_same(new_state, state)
    assert new_losses == losses

    message = refusal(megatron_ext.reshape, folder / "old", folder / "other", **other)
    assert re.search(told, message), message
    once(megatron_ext.reshape, folder / "old", folder / "other", **other, accept_loss=told.split()[-1])
    assert once(megatron_ext.diff, folder / "old", folder / "other").differences != []
    settings = (other.get("zero_stage", stage), precision, optimizer)
    new_state, new_losses = job(other.get("dp", 2), resuming, folder / "other", *settings)[0]
    assert_same(masters(new_state), masters(state))
    assert new_losses[0] == pytest.approx(losses[0], abs=plain.ACROSS_SIZES[precision])
    assert new_losses[-1] < losses[0] + 0.5


def test_prodigys_sums_from_one_rank_are_not_given_to_two(folder):
    job(1, saving, folder / "old", 2, "bf16", prodigy)
    assert "d_numerator from its own partition" in refusal(megatron_ext.reshape, folder / "old", folder / "new", dp=2)


def test_adafactor_in_fp32_changes_dp_though_its_entries_have_no_names(folder):
    state, losses = job(2, saving, folder / "old", 0, "fp32", adafactor)[0]
    once(megatron_ext.reshape, folder / "old", folder / "new", dp=3)
    new_state, new_losses = job(3, resuming, folder / "new", 0, "fp32", adafactor)[0]
    assert_same(new_state, state)
    assert new_losses == pytest.approx(losses, abs=plain.ACROSS_SIZES["fp32"])


def test_adafactor_is_not_given_moments_that_it_would_factor(folder):
    _, losses = job(2, saving, folder / "old", 2, "bf16", adafactor)[0]
    assert "keeps factored moments" in refusal(megatron_ext.reshape, folder / "old", folder / "new", zero_stage=0)
    once(megatron_ext.reshape, folder / "old", folder / "new", zero_stage=0, accept_loss="optimizer-state")
    assert job(2, resuming, folder / "new", 0, "bf16", adafactor)[0][1][0] == losses[0]


def test_8_bit_moments_are_rounded_again_only_if_their_blocks_move(folder):
    state, losses = job(2, saving, folder / "old", 2, "bf16", adam_8bit)[0]
    assert once(megatron_ext.reshape, folder / "old", folder / "same", zero_stage=1).notes == ()
    new_state, new_losses = job(2, resuming, folder / "same", 1, "bf16", adam_8bit)[0]
    assert_same(new_state, state)
    assert new_losses == losses

    results = [
        once(megatron_ext.reshape, folder / "old", folder / name, dp=3, memory=memory, workers=workers)
        for name, memory, workers in (("small", 1 << 20, 2), ("large", 1 << 27, 1))
    ]
    assert "encoded anew" in results[0].notes[0]
    assert all(
        (folder / "small" / name).read_bytes() == (folder / "large" / name).read_bytes() for name in results[0].files
    )


def test_a_running_engine_does_not_take_state_that_it_keeps_in_its_own_way(folder):
    def loading(run):
        engine = random_jobs.start(run, Job(2, 2, "bf16"), seed=0)
        plain.train(engine, 1)
        engine.save_checkpoint(folder / run.optimizer)
        with pytest.raises(CheckpointError, match="cannot be put into a running engine"):
            training.load_checkpoint(engine, folder / run.optimizer)

    for optimizer in ("Muon", "bnb 8-bit"):
        job(2, loading, Run((13, 19), optimizer, group_count=1, seed=0))
    assert "whole matrices. Use reshape" in refusal(megatron_ext.to_universal, folder / "Muon", folder / "new")


@pytest.mark.parametrize("stage", [0, 1])
def test_a_schedule_free_save_in_eval_mode_is_sound(stage, folder):
    state, losses = job(2, saving, folder / "old", stage, "bf16", schedule_free, "eval")[0]
    assert once(megatron_ext.verify, folder / "old").problems == []
    once(megatron_ext.export, folder / "old", folder / "model")
    model = load_file(folder / "model/model.safetensors")
    assert_same({key: model[key[0]].flatten() for key in masters(state)}, masters(state))
    once(megatron_ext.reshape, folder / "old", folder / "new", dp=3)
    new_state, new_losses = job(3, resuming, folder / "new", stage, "bf16", schedule_free)[0]
    assert_same(new_state, state)
    assert new_losses == pytest.approx(losses, abs=plain.ACROSS_SIZES["bf16"])


def test_an_edit_moves_a_schedule_free_optimizers_iterate_with_the_weight(folder):
    job(2, saving, folder / "old", 1, "bf16", schedule_free)
    edits = {"replace": {"value_head.bias": torch.ones(2).numpy()}, "reset_moments": r"blocks\.0\..*"}
    once(megatron_ext.edit, folder / "old", folder / "new", **edits)
    state, _ = job(2, resuming, folder / "new", 1, "bf16", schedule_free)[0]
    for name, is_restarted in (
        ("value_head.bias", True),
        ("blocks.0.fc1.weight", True),
        ("blocks.1.fc1.weight", False),
    ):
        assert torch.equal(state[name, "z"], state[name, "fp32"]) == is_restarted


def test_a_run_that_moves_to_fp16_gets_a_loss_scale_that_adapts(folder):
    def scaler(path):
        engine = plain.start(2, "fp16", scheduler=False)
        engine.load_checkpoint(path)
        return engine.optimizer.loss_scaler.cur_scale, engine.optimizer.loss_scaler.dynamic

    job(2, saving, folder / "old", 2, "bf16", plain.adam)
    assert job(2, scaler, folder / "old")[0] != (256, True)
    result = once(megatron_ext.reshape, folder / "old", folder / "new", dtype="fp16")
    assert '"fp16": {"enabled": true}, "bf16": {"enabled": false}' in "".join(result.launch)
    assert job(2, scaler, folder / "new")[0] == (256, True)
    assert "not from bfloat16 to float32" in refusal(megatron_ext.reshape, folder / "old", folder / "32", dtype="fp32")
