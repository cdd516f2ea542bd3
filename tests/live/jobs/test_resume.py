"""Saving without hanging, and loading any checkpoint into a running engine."""

import time

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

import megatron_ext
from megatron_ext import CheckpointError, training
from support import corpus, plain, reference
from support.megatron import Trainer, flags_of
from support.reference import assert_same
from support.world import FusedAdam, job, once

pytestmark = pytest.mark.mpi


def careless_saves(folder, stage):
    engine, rank = plain.start(stage), dist.get_rank()
    plain.train(engine, 1)
    training.save_checkpoint(engine, folder, "good")
    if rank == 0:
        started = time.monotonic()
        with pytest.raises(
            CheckpointError, match=r"Ranks 1, 2 did not call save_checkpoint within 1 s\. All ranks must"
        ):
            training.save_checkpoint(engine, folder, "alone", timeout=1)
        assert time.monotonic() - started < 60
    dist.barrier()
    with pytest.raises(CheckpointError, match="'step0' on rank 0, 2, 'step1' on rank 1"):
        training.save_checkpoint(engine, folder, f"step{rank % 2}")
    with pytest.raises(CheckpointError, match="Cannot write"):
        training.save_checkpoint(engine, folder, "bad", {"cannot be pickled": lambda: None})
    with pytest.raises(CheckpointError, match="overwrite"):
        training.save_checkpoint(engine, folder, "good")
    assert {path.name for path in folder.iterdir() if path.suffix != ".py"} == {"good", "latest"}
    assert (folder / "latest").read_text() == "good"
    plain.train(engine, 1)
    assert training.save_checkpoint(engine, folder) == corpus.tag_folder(folder) == folder / "global_step2"


@pytest.mark.parametrize("stage", range(4))
def test_a_careless_save_raises_and_latest_stays(stage, folder):
    job(3, careless_saves, folder, stage)
    assert once(megatron_ext.verify, folder).problems == []


def first_run(folder, stage, precision, settings):
    engine = plain.start(stage, precision, **settings)
    plain.train(engine, 3)
    training.save_checkpoint(engine, folder, client_state={"epoch": 7})
    return plain.weights(engine), plain.train(engine, 4), plain.settings(engine)


class Wrapped(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.base_model = plain.Model(**options)

    def forward(self, ids):
        return self.base_model(ids)


def second_run(folder, stage, precision, settings):
    engine = plain.start(stage, precision, 1, Wrapped, lambda model: plain.adam(model, decay=0.5), **settings)
    with pytest.raises(CheckpointError, match=r"lacks the trainable base_model\.embed\.weight.*rename_prefix"):
        training.load_checkpoint(engine, folder)
    report = training.load_checkpoint(engine, folder, rename_prefix={"": "base_model."})
    assert (report.missing, report.unused, report.new_moments, report.step) == ([], [], [], 3)
    assert report.client_state["epoch"] == 7
    weights = {name.removeprefix("base_model."): tensor for name, tensor in plain.weights(engine).items()}
    return weights, plain.train(engine, 4), plain.settings(engine)


@plain.EVERY_ENGINE
def test_a_wrapped_model_resumes_under_another_seed_size_and_stage(stage, precision, settings, folder):
    scale = {key: value for key, value in settings.items() if key == "fp16"}
    expected = job(2, first_run, folder, 2 if stage == 3 else 3, precision, scale)[0]
    found = job(3, second_run, folder, stage, precision, settings)[0]
    assert_same({n: t.float() for n, t in found[0].items()}, {n: t.float() for n, t in expected[0].items()})
    assert found[1] == pytest.approx(expected[1], abs=plain.ACROSS_SIZES[precision])
    assert found[2] == expected[2]


@pytest.mark.parametrize(("to", "stage"), [("dcp", 3), ("torch", 1)])
def test_a_job_loads_what_was_saved_for_pytorch_alone(to, stage, folder):
    expected = job(2, first_run, folder / "first", 2, "fp32", {})[0]
    once(megatron_ext.convert, folder / "first", folder / to, to=to)
    found = job(3, second_run, folder / to, stage, "fp32", {})[0]
    assert_same(found[0], expected[0])
    assert found[1] == pytest.approx(expected[1], abs=plain.ACROSS_SIZES["fp32"])


class Grown(plain.Model):
    def __init__(self):
        super().__init__(frozen=("blocks.0",))
        self.value_head, self.reward = nn.Identity(), nn.Linear(13, 1)
        self.value_head.register_forward_hook(lambda module, given, x: self.reward(x))


def other_layers_frozen(case, stage):
    engine = plain.start(stage, "fp16", 1, Grown)
    before = plain.weights(engine)
    with pytest.raises(CheckpointError, match=r"lacks the trainable reward\.weight, reward\.bias"):
        training.load_checkpoint(engine, case.path)
    assert_same(plain.weights(engine), before)
    report = training.load_checkpoint(engine, case.path, allow_missing=r"reward\..*", allow_unused=r"value_head\..*")
    thawed = case.meta["model"]["frozen"]
    assert (report.missing, report.unused) == (
        ["reward.weight", "reward.bias"],
        ["value_head.weight", "value_head.bias"],
    )
    assert report.new_moments == [*thawed, *report.missing]
    model, states = reference.true_model(case), reference.true_states(case)
    with training.edit_weights(engine, states=["exp_avg_sq"]) as whole:
        for name, moment in whole.states["exp_avg_sq"].items():
            assert reference.same(moment, states.get((name, "exp_avg_sq"), torch.zeros_like(moment))), name
            assert reference.same(whole[name], model[name] if name in model else before[name].float()), name
        assert reference.same(whole["blocks.0.fc1.weight"], model["blocks.0.fc1.weight"].half().float())
    return plain.train(engine, 2)


@pytest.mark.parametrize("stage", [1, 3])
def test_the_frozen_layers_may_have_changed(stage):
    assert all(0 < loss < 20 for loss in job(2, other_layers_frozen, corpus.STAGE_2, stage)[0])


def frozen_tie(folder, stages, seed):
    torch.manual_seed(seed)
    tied = TiedLayerSpec("shared", nn.Linear, 6, 6, bias=False)
    layers = [tied, LayerSpec(nn.Linear, 6, 7), LayerSpec(nn.Linear, 7, 6), tied]
    module = PipelineModule(layers, stages, loss_fn=nn.MSELoss(), partition_method="uniform")
    module.tied_modules.requires_grad_(False)
    config = plain.config(1, "bf16", train_micro_batch_size_per_gpu=6)
    engine = deepspeed.initialize(model=module, optimizer=plain.adam(module), config=config)[0]
    if (folder / "latest").exists():
        report = training.load_checkpoint(engine, folder)
        assert (report.missing, report.unused) == ([], ["3.weight"])
    else:
        training.save_checkpoint(engine, folder)
    return module.tied_modules["shared"].weight.detach()


def test_a_frozen_tied_layer_of_a_custom_pipeline_is_restored(folder):
    saved = job(2, frozen_tie, folder, stages=2, seed=0)[0]
    assert all(reference.same(saved, weight) for weight in job(2, frozen_tie, folder, stages=1, seed=1))


def into_a_pipeline(case, flags, live):
    argv, settings = flags_of(case)
    trainer = Trainer([*argv, *flags], **settings)
    if live:
        report = training.load_checkpoint(trainer.engine, case.path, args=trainer.args)
        assert (report.missing, report.unused, report.client_state["iteration"]) == ([], [], 3)
    else:
        trainer.load()
    return trainer.logits(case.truth["probe/input_ids"]), trainer.train(
        [case.truth[f"batches/step{n}"] for n in range(4, 8)]
    )


def test_a_legacy_bloom_loads_straight_into_a_larger_topology_as_its_reshape_does(folder):
    case = corpus.BLOOM_TP1
    flags = once(megatron_ext.reshape, case.path, folder / "out", tp=2, pp=2, dp=1, for_deepspeed="current").flags
    logits, losses = job(4, into_a_pipeline, case, flags, live=True)[0]
    torch.testing.assert_close(logits, case.truth["probe/logits"], atol=1e-4, rtol=0)
    assert losses == job(4, into_a_pipeline, case, flags, live=False)[0][1]


def one_group(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


class Renamed(plain.Model):
    def __init__(self):
        super().__init__()
        self.other_head = self._modules.pop("frozen_head")


def headless():
    model = plain.Model()
    del model.value_head
    return model


def refused_until_allowed(path, message, allowed, **settings):
    engine = plain.start(1, "fp16", 1, **settings)
    before = plain.weights(engine)
    with pytest.raises(CheckpointError, match=message):
        training.load_checkpoint(engine, path)
    assert_same(plain.weights(engine), before)
    assert engine.global_steps == 0
    training.load_checkpoint(engine, path, **allowed)
    return plain.weights(engine)["embed.weight"]


_ACCEPTED = {"accept_loss": "optimizer-state"}
_UNLIKE_JOBS = {
    "a frozen layer is renamed": (
        r"no place for the checkpoint's frozen_head\.0\.weight.*rename_prefix",
        {"rename_prefix": {"frozen_head.": "other_head."}},
        {"model": Renamed},
    ),
    "a trained layer is gone": (
        r"no place for the checkpoint's value_head\.weight.*allow_unused",
        {"allow_unused": r"value_head\..*"},
        {"model": headless},
    ),
    "two groups became one": (r"different weight_decay.*optimizer-state", _ACCEPTED, {"optimizer": one_group}),
}


@pytest.mark.parametrize(("message", "allowed", "settings"), _UNLIKE_JOBS.values(), ids=_UNLIKE_JOBS)
def test_a_job_unlike_the_saved_one_must_say_so(message, allowed, settings):
    found = job(1, refused_until_allowed, corpus.STAGE_2.path, message, allowed, **settings)[0]
    assert reference.same(found, reference.true_model(corpus.STAGE_2)["embed.weight"].half())


def test_state_that_was_never_saved_must_be_allowed(folder):
    def save(name, scheduler=True, **options):
        engine = plain.start(1, "fp16", scheduler=scheduler)
        plain.train(engine, 1)
        training.save_checkpoint(engine, folder / name, **options)
        return plain.weights(engine)["embed.weight"]

    def check(name, message, allowed):
        assert reference.same(job(1, refused_until_allowed, folder / name, message, allowed)[0], expected)

    job(1, save, "unscheduled", scheduler=False)
    job(1, refused_until_allowed, folder / "unscheduled", "no scheduler state", _ACCEPTED)
    expected = job(1, save, "adapter", exclude_frozen_parameters=True)[0]
    check("adapter", r"lacks the frozen weights or buffers frozen_head\.0\.weight", {"allow_missing": "frozen_head.*"})
    with pytest.raises(AssertionError, match=r"CheckpointError.*never saved.*frozen_head\.0\.weight"):
        once(megatron_ext.export, folder / "adapter", folder / "incomplete")
    job(1, save, "weights")
    once(lambda: next(folder.glob("weights/*/*optim_states.pt")).unlink())
    check("weights", r"no optimizer state.*weights_only=True", {"weights_only": True})


def scaled(folder, stage, scale, load):
    """With so small an epsilon, the updates do not depend on the size of the gradients."""

    def optimizer(model):
        return FusedAdam([p for p in model.parameters() if p.requires_grad], lr=0.01, betas=(0.9, 0.95), eps=1e-12)

    engine = plain.start(stage, "fp16", int(load), optimizer=optimizer, fp16={"enabled": True, **scale})
    if load:
        training.load_checkpoint(engine, folder)
    else:
        plain.train(engine, 3)
        training.save_checkpoint(engine, folder)
    return plain.train(engine, 4)


_DYNAMIC, _STATIC = {"initial_scale_power": 8}, {"loss_scale": 4}


@pytest.mark.parametrize(
    ("old", "new"),
    [((0, _DYNAMIC), (1, _DYNAMIC)), ((1, _DYNAMIC), (0, _DYNAMIC)), ((0, _DYNAMIC), (0, _STATIC))],
    ids=["from stage 0", "to stage 0", "to another scale"],
)
def test_moments_follow_the_loss_scale_that_stage_0_never_applies(old, new, folder):
    expected = job(1, scaled, folder, *old, load=False)[0]
    assert job(1, scaled, folder, *new, load=True)[0] == pytest.approx(expected, abs=plain.ACROSS_SIZES["fp16"])


def at_a_larger_tp(case):
    argv, settings = flags_of(case)
    degrees = ("--tensor-model-parallel-size", 4, "--pipeline-model-parallel-size", 1)
    trainer = Trainer([*argv, *degrees], **settings)
    report = training.load_checkpoint(trainer.engine, case.path, args=trainer.args)
    streams = report.client_state["rng_state"][0]
    table = trainer.masters()[trainer.engine.module.tied_modules["embed"].word_embeddings.weight]
    return table, streams["rng_tracker_states"]["model-parallel-rng"]


def test_new_tp_ranks_get_mean_rows_and_dropout_streams_of_their_own():
    case = corpus.BLOCKED
    tables, streams = zip(*job(4, at_a_larger_tp, case))
    table, saved = torch.cat(tables), reference.true_model(case)["tied_modules.embed.word_embeddings.weight"]
    assert len(table) > len(saved) and reference.same(table[: len(saved)], saved)
    mean = saved[: case.meta["model"]["true_vocab_size"]].mean(0)
    torch.testing.assert_close(table[len(saved) :], mean.expand(len(table) - len(saved), -1), atol=1e-5, rtol=2**-8)
    assert len({bytes(state.tolist()) for state in streams}) == 4
