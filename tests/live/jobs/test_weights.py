"""Changing weights inside a running job, beside the same edits in plain torch."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import megatron_ext
from megatron_ext import CheckpointError, training
from support import corpus, plain, reference
from support.megatron import Trainer, flags_of
from support.reference import assert_same
from support.world import job, once

pytestmark = pytest.mark.mpi
FC1 = "blocks.0.fc1.weight"
EDITED = [FC1, "gate.scale", "gate.table", "frozen_head.1.weight", "lm_head.weight"]


def change(name, tensor):
    tensor.mul_(-1.5)


def follow(folder, stage, precision, settings):
    """After two steps: an edit, a forward pass, a step, a save, and two steps in a new engine."""
    engine = plain.start(stage, precision, **settings)
    losses = plain.train(engine, 2)
    before = plain.weights(engine)
    with training.edit_weights(engine, EDITED, moments="reset") as whole:
        for name, tensor in whole.items():
            change(name, tensor)
        expected = {name: tensor.to(before[name].dtype) for name, tensor in whole.items()}
    assert_same(plain.weights(engine), before | expected | {"lm_head.weight": expected["embed.weight"]})
    losses += plain.train(engine, 1)
    training.save_checkpoint(engine, folder)
    engine = plain.start(stage, precision, seed=1, **settings)
    engine.load_checkpoint(folder)
    return losses + plain.train(engine, 2)


def follow_in_torch(start_up_step):
    torch.manual_seed(0)
    model = plain.Model()
    optimizer = plain.adam(model)
    if start_up_step:
        plain.step_without_gradients(optimizer)
    losses = plain.train_in_torch(model, optimizer, range(2))
    with torch.no_grad():
        for name in EDITED:
            change(name, tensor := model.state_dict(keep_vars=True)[name])
            for state in ("exp_avg", "exp_avg_sq") if tensor.requires_grad else ():
                optimizer.state[tensor][state].zero_()
    return losses + plain.train_in_torch(model, optimizer, range(2, 5))


@plain.EVERY_ENGINE
def test_an_edit_shows_at_once_and_survives_a_step_and_a_reload(stage, precision, settings, folder):
    found = job(3, follow, folder, stage, precision, settings)[0]
    expected = once(follow_in_torch, stage == 0 and precision != "fp32")
    assert expected[2] > expected[1] + 0.3
    assert found == pytest.approx(expected, abs=plain.FROM_TORCH[precision])


def snapshot(engine):
    with training.edit_weights(engine, states=["exp_avg", "exp_avg_sq"]) as whole:
        states = {(name, state): t for state, own in whole.states.items() for name, t in own.items()}
        return (
            states
            | {(name, "fp32"): t for name, t in whole.items()}
            | {(n, "weight"): t for n, t in plain.weights(engine).items()}
        )


def every_way(folder, stage):
    engine = plain.start(stage, "fp16", **plain.NO_LOSS_SCALE)
    plain.train(engine, 2)
    expected = snapshot(engine)

    def expect(name, value, **states):
        expected.update({(name, "fp32"): value, (name, "weight"): value.to(expected[name, "weight"].dtype)})
        expected.update({(name, state): tensor for state, tensor in states.items()})
        assert_same(snapshot(engine), expected)

    seen = []

    def double(name, tensor, exp_avg):
        seen.append(name)
        exp_avg.fill_(1e-4)
        return 2 * tensor

    training.map_weights(engine, double, r"blocks\.0\.fc1\.w.*", states=["exp_avg"])
    assert seen == [FC1]
    expect(FC1, 2 * expected[FC1, "fp32"], exp_avg=torch.full((19, 13), 1e-4))

    with training.edit_weights(engine, "value_head.bias") as whole:  # each rank draws another value
        whole["value_head.bias"] = torch.full((2,), 1.0 + dist.get_rank())
    expect("value_head.bias", torch.ones(2))

    given = {"policy.frozen_head.0.bias": torch.arange(13.0)} if dist.get_rank() == 1 else None
    assert training.load_state_dict(engine, given, rename_prefix={"policy.": ""}) == ["frozen_head.0.bias"]
    expect("frozen_head.0.bias", torch.arange(13.0))

    with (
        pytest.raises(ZeroDivisionError if dist.get_rank() == 1 else CheckpointError),
        training.edit_weights(engine) as whole,
    ):
        whole[FC1].zero_()
        whole[FC1] += 1 // (dist.get_rank() - 1)
    with pytest.raises((ZeroDivisionError, CheckpointError)):
        training.map_weights(engine, lambda name, t: t * (1 // (name != "value_head.bias" or dist.get_rank() != 0)) + 1)
    with (
        pytest.raises(CheckpointError, match=r"blocks\.7"),
        training.edit_weights(engine, [FC1, "blocks.7.fc1.weight"]),
    ):
        pass
    with (
        pytest.raises(CheckpointError, match="different tensors"),
        training.edit_weights(engine, EDITED[dist.get_rank()]),
    ):
        pass
    for wrong, cause in (({"nothing": torch.ones(1)}, "has no nothing"), ({FC1: torch.ones(13, 19)}, r"\[13, 19\]")):
        with pytest.raises(CheckpointError, match=cause):
            training.load_state_dict(engine, {"gate.scale": torch.zeros(1), **wrong})
    assert_same(snapshot(engine), expected)

    other = plain.Model().state_dict()
    training.load_state_dict(engine, other if dist.get_rank() == 0 else None)
    gathered = training.gather_state_dict(engine)
    path, half = (
        training.save_model(engine, folder),
        training.save_model(engine, folder / "half.safetensors", dtype=torch.float16),
    )
    if dist.get_rank() == 0:
        kept = {
            n: t.to(expected[n, "weight"].dtype).to(t.dtype) if "frozen" in n or "table" in n else t
            for n, t in other.items()
        }
        assert_same(gathered, kept)
        assert_same(load_file(path), kept)
        assert_same(load_file(half), {n: t.half() if t.is_floating_point() else t for n, t in kept.items()})
    else:
        assert gathered is None
    with pytest.raises(CheckpointError, match="overwrite"):
        training.save_model(engine, folder)
    return plain.train(engine, 2)


@pytest.mark.parametrize("stage", range(4))
def test_every_way_to_edit_and_to_fail(stage, folder):
    assert all(0 < loss < 20 for loss in job(3, every_way, folder, stage)[0])


def started(case, *flags):
    argv, settings = flags_of(case)
    return Trainer([*argv, *flags], **settings)


def edit_a_pipeline(case, folder):
    trainer = started(case, "--load", case.path).load()
    args = (
        vars(trainer.args)
        | {"checkpoint_version": 3.0}
        | ({"ds_sequence_parallel_fpdt": False} if trainer.args.blocked else {})
    )
    expected = reference.true_model(case)
    path = training.save_model(trainer.engine, folder, args=args)
    assert_same(load_file(path), expected)
    with training.edit_weights(trainer.engine, r".*(word_embeddings|query_key_value)\.weight", args=args) as whole:
        for name, tensor in whole.items():
            tensor[::3] = 0
            expected[name] = tensor.clone()
    logits = trainer.logits(case.truth["probe/input_ids"])  # which also compares masters and weights
    assert logits[..., ::3].abs().max() == 0 < logits[..., 1::3].abs().min()
    tag = training.save_checkpoint(trainer.engine, folder / "save", client_state=trainer.client_state)
    assert megatron_ext.verify(tag).problems == []
    assert_same({name: torch.tensor(array) for name, array in megatron_ext.open_checkpoint(tag).items()}, expected)
    return trainer.train([case.truth["batches/step4"]])


def test_a_tensor_parallel_pipeline_is_edited_and_saved_whole(folder):
    assert 0 < job(4, edit_a_pipeline, corpus.BLOCKED, folder)[0][0] < 20


def mend_drift(case, save):
    trainer = started(case, "--load", save, "--zero-stage", 1, "--pipeline-model-parallel-size", 1).load()
    args = vars(trainer.args) | {"checkpoint_version": 3.0}
    gaps = {}
    for key, first in case.truth.items():
        if key.startswith("tp0/") and first.dim() == 1 and "query" not in key and "to_4h" not in key:
            gap = float((first.double() - case.truth[key.replace("tp0/", "tp1/")].double()).abs().max())
            if gap:
                gaps.setdefault(key.split("/")[1], {})[key.split("/")[2]] = gap
    assert gaps and training.measure_drift(trainer.engine, args=args) == gaps
    assert training.sync_replicas(trainer.engine, "average", args=args) == gaps
    assert training.measure_drift(trainer.engine, args=args) == {}
    shards = reference.zero_shards(training.save_checkpoint(trainer.engine, save.with_name("mended")), 2)
    for name, own in gaps.items():
        for state in own:
            mean = (case.truth[f"tp0/{name}/{state}"] + case.truth[f"tp1/{name}/{state}"]) / 2
            assert all(reference.same(tensor, mean) for tensor in shards[name, state].values())


def test_drifted_layer_norms_are_measured_and_brought_back_in_step(folder):
    once(megatron_ext.reshape, corpus.DRIFTED.path, folder / "save", pp=1, zero_stage=1, for_deepspeed="current")
    job(4, mend_drift, corpus.DRIFTED, folder / "save")
