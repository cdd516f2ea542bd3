"""Real DeepSpeed saves a run that is drawn at random, and resumes it in another job that is drawn too.

MEGATRON_EXT_DRAWS=100-400 runs those seeds in place of the usual few.
"""

import json
import os

import pytest
import torch

import megatron_ext
from support import live_state, plain, random_jobs
from support.random_jobs import Job, Run
from support.world import job, once

pytestmark = pytest.mark.mpi

FIRST, STOP = map(int, os.environ.get("MEGATRON_EXT_DRAWS", "0-8").split("-"))
GRADIENT_POWERS = {"exp_avg": 1, "momentum_buffer": 1, "state1": 1, "exp_avg_sq": 2, "max_exp_avg_sq": 2, "state2": 2}
GRADIENT_POWERS |= {"grad_avg": 1, "square_avg": 2}
LOSS_GAPS = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 2e-2}  # other ranks and stages round and add up otherwise
EIGHT_BIT_ERROR = 0.03  # of a state's norm


def true_size(engine, run, settings):
    """The optimizer's state, less the loss scale that DeepSpeed leaves in some moments."""
    state = live_state.optimizer_state(engine)
    if settings.precision != "fp16":
        return state
    scale = getattr(engine.optimizer, "loss_scale_config", engine.optimizer).cur_scale
    for name, key in state:
        if settings.stage == 0:
            state[name, key] *= scale ** GRADIENT_POWERS.get(key, 0)
        elif run.optimizer == "Muon" and key == "momentum_buffer" and not settings.offload:
            state[name, key] /= scale
    return state


def saving(run, settings, folder):
    engine = random_jobs.start(run, settings, seed=0)
    plain.train(engine, 3)
    engine.save_checkpoint(folder)
    return true_size(engine, run, settings), plain.weights(engine), plain.train(engine, 3)


def resuming(run, settings, folder):
    engine = random_jobs.start(run, settings, seed=1)
    engine.load_checkpoint(folder)
    return true_size(engine, run, settings), plain.weights(engine), plain.train(engine, 3)


def reshaped(run, source, target, folder):
    options = {"dp": target.dp, "zero_stage": target.stage, "dtype": str(plain.PRECISIONS[target.precision])[6:]}
    if target.stage == 3:
        options["sub_group_size"] = target.sub_group_size
        if run.fp32_adapter:
            options["keep_fp32"] = r"adapter\..*"
    if run.optimizer == "Muon" and random_jobs.uses_zero_init(run, target) and source.stage != 3:
        options["zero_init"] = "blocks"
    if source.stage == 0 and source.precision == "fp32":  # its entries have no names
        options["rules"] = folder / "rules.toml"
        options["rules"].write_text(f"version = 1\ngroups = {json.dumps(random_jobs.group_names(run))}\n")
    assert megatron_ext.verify(folder / "old", rules=options.get("rules")).problems == []
    megatron_ext.reshape(folder / "old", folder / "new", fsync=False, **options)
    assert megatron_ext.verify(folder / "new").problems == []


def check_resumes(run, source, target, folder):
    state, weights, losses = job(source.dp, saving, run, source, folder / "old")[0]
    once(reshaped, run, source, target, folder)
    new_state, new_weights, new_losses = job(target.dp, resuming, run, target, folder / "new")[0]

    assert new_state.keys() == state.keys()
    is_encoded = "8-bit" in run.optimizer
    for key in {key for _, key in state}:
        names = [name for name, its_key in state if its_key == key]
        old, new = (torch.cat([side[name, key] for name in names]) for side in (state, new_state))
        if is_encoded and key in ("state1", "state2"):
            assert (new - old).norm() <= EIGHT_BIT_ERROR * old.norm(), key
        else:
            assert torch.equal(new, old), key
    for name, weight in new_weights.items():
        owner = "embed.weight" if run.tied and name == "lm_head.weight" else name
        best = state[owner, "fp32"].view(weight.shape) if (owner, "fp32") in state else weights[name]
        assert torch.equal(weight, best.to(weight.dtype)), name

    # These optimizers do not take the same step on other partitions, so only the forward pass can be compared.
    depends_on_partitions = run.optimizer == "Adafactor" or (
        run.optimizer == "schedule-free" and 3 in (source.stage, target.stage)
    )
    compared = 1 if depends_on_partitions else None
    gap = max(LOSS_GAPS[source.precision], LOSS_GAPS[target.precision], 0.01 * (is_encoded or run.optimizer == "Muon"))
    assert new_losses[:compared] == pytest.approx(losses[:compared], abs=gap)


@pytest.mark.parametrize("seed", range(FIRST, STOP))
def test_a_random_run_resumes_in_a_random_job(seed, folder):
    run, source, target = random_jobs.draw(seed)
    print(run, source, target, sep="\n")
    check_resumes(run, source, target, folder)


@pytest.mark.parametrize(
    ("optimizer", "source", "target"),
    [
        ("Muon", Job(4, 2, "bf16", round_robin=True, aligned=True), Job(3, 1, "bf16", round_robin=True, aligned=True)),
        ("Muon", Job(3, 2, "fp16"), Job(2, 3, "bf16")),
        ("Muon", Job(2, 3, "bf16", offload=True), Job(3, 2, "bf16", offload=True)),
        ("Muon", Job(2, 2, "bf16"), Job(2, 3, "bf16", zero_init=True)),
        ("Muon", Job(2, 3, "bf16", zero_init=True), Job(2, 1, "bf16")),
        ("bnb 8-bit", Job(3, 3, "bf16", sub_group_size=150), Job(2, 2, "fp16")),
        ("bnb 8-bit", Job(2, 0, "bf16"), Job(3, 3, "bf16")),
        ("Adafactor", Job(2, 3, "bf16", sub_group_size=150), Job(3, 1, "bf16")),
        ("AdamW", Job(2, 1, "bf16"), Job(2, 0, "fp16")),
        ("AdamW", Job(2, 0, "fp16"), Job(2, 2, "bf16")),
    ],
)
def test_state_of_an_unusual_shape_resumes(optimizer, source, target, folder):
    check_resumes(Run((13, 19, 23), optimizer, group_count=2, seed=0), source, target, folder)
