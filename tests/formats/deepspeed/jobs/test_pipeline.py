"""The forks' checkpoints in real DeepSpeed, as they are and at other topologies."""

import pytest
import torch

import megatron_ext
from megatron_ext.training import resave_in_new_format
from support import command, corpus, reference
from support.megatron import Trainer, advised_config, flags_of
from support.world import job, once

pytestmark = pytest.mark.mpi


def resume(case, *flags, **changes):
    argv, settings = flags_of(case)
    trainer = Trainer([*argv, *flags], **settings | changes).load()
    logits = trainer.logits(case.truth["probe/input_ids"])
    return logits, trainer.train([case.truth[f"batches/step{step}"] for step in range(4, 8)])


def check(case, results):
    """Old DeepSpeed clipped by TP rank 0's norm alone, so a right trainer follows those runs for one step only."""
    logits, losses = results[0]
    torch.testing.assert_close(logits, case.truth["probe/logits"], atol=1e-4, rtol=0)
    steps = 1 if "fp16" in case.name and "tp2" in case.name and not case.name.startswith("mds") else 4
    tolerance = 4e-3 if case.name.startswith("mds") else 1e-3
    assert losses[:steps] == pytest.approx(case.meta["losses"][3 : 3 + steps], abs=tolerance)


def size(case):
    return case.meta["topology"]["tp"] * case.meta["topology"]["pp"] * case.meta["topology"]["dp"]


@corpus.each(lambda case: case in (corpus.BLOOM, corpus.BLOOM_TP1, corpus.BLOCKED))
def test_the_trainer_reproduces_the_forks(case):
    check(case, results := job(size(case), resume, case, "--load", case.path))
    if case == corpus.BLOOM_TP1:  # at its own topology, where fp16 is rounded as it was
        assert results[0][1] == pytest.approx(case.meta["losses"][3:], abs=1e-4)


def reshaped(case, folder, tp, pp, dp, **options):
    options |= {"tp": tp, "pp": pp, "dp": dp, "for_deepspeed": "current", "padded_vocab_size": "keep"}
    return once(megatron_ext.reshape, case.path, folder / "out", **options)


@pytest.mark.parametrize(
    ("case", "degrees"),
    [
        (corpus.BLOOM, (4, 3, 1)),
        (corpus.BLOOM, (1, 1, 3)),
        (corpus.BLOOM_TP1, (4, 2, 1)),
        (corpus.BLOOM_TP1, (2, 2, 2)),
        (corpus.CASES["gpt2-tr1-fp16-z1-ds042git-tp2pp2dp2"], (4, 1, 1)),
        (corpus.BLOCKED, (4, 1, 2)),
        (corpus.BLOCKED, (1, 4, 1)),
        (corpus.LLAMA, (4, 1, 1)),
        (corpus.LLAMA, (1, 4, 2)),
    ],
    ids=lambda value: getattr(value, "name", None) or "tp{}pp{}dp{}".format(*value),
)
def test_a_reshaped_checkpoint_resumes(case, degrees, folder):
    result = reshaped(case, folder, *degrees)
    check(case, job(degrees[0] * degrees[1] * degrees[2], resume, case, *result.flags, config=advised_config(result)))


@corpus.each(lambda case: case.name.startswith(("bloom", "mds-gpt")) and not case.name.startswith("bloom-bf16"))
def test_every_case_resumes_at_tp1_pp2_dp2(case, folder):
    result = reshaped(case, folder, 1, 2, 2)
    if "fp16-z0" in case.name:
        assert any("--zero-stage 1 avoids that" in note for note in result.notes)
        check(case, job(4, resume, case, *result.flags, config=advised_config(result)))
        result = reshaped(case, folder / "advised", 1, 2, 2, zero_stage=1)
    check(case, job(4, resume, case, *result.flags, config=advised_config(result)))


@corpus.each(lambda case: case.name.startswith("bloom-bf16"))
def test_a_bf16_bloom_resumes_alike_at_two_topologies(case, folder):
    """By step 6, bf16 rounding takes even the real fork 0.0014 from its own record. So two runs are compared."""
    runs = []
    for tp, pp, dp in ((2, 2, 1), (1, 2, 2)):
        result = reshaped(case, folder / str(tp), tp, pp, dp, **case.options)
        runs.append(job(4, resume, case, *result.flags, config=advised_config(result))[0])
    assert runs[1][1] == pytest.approx(runs[0][1], abs=1e-3)
    if case != corpus.DRIFTED:
        torch.testing.assert_close(runs[1][0], case.truth["probe/logits"], atol=1e-4, rtol=0)
        assert runs[1][1][:2] == pytest.approx(case.meta["losses"][3:5], abs=1e-3)


def test_a_converted_qkv_layout_suits_the_other_commit(folder):
    result = reshaped(corpus.BLOCKED, folder, 4, 1, 1, qkv_layout="grouped")
    check(corpus.BLOCKED, job(4, resume, corpus.BLOCKED, *result.flags, blocked=False))
    logits, _ = job(4, resume, corpus.BLOCKED, *result.flags)[0]
    assert (logits - corpus.BLOCKED.truth["probe/logits"]).abs().max() > 0.5


def degrees(tp, pp):
    return "--tensor-model-parallel-size", tp, "--pipeline-model-parallel-size", pp


@pytest.mark.parametrize(
    ("case", "pp"), [(corpus.BLOOM_TP1, 2), (corpus.BLOCKED, 3), (corpus.LLAMA, 3)], ids=["bloom", "blocked", "llama"]
)
def test_stock_deepspeed_loads_our_universal_at_a_larger_tp_and_pp(case, pp, folder):
    result = once(megatron_ext.to_universal, case.path, folder / "tag")
    check(case, job(4 * pp, resume, case, *degrees(4, pp), *result.flags, config=advised_config(result)))


def resave(case, source, target):
    argv, settings = flags_of(case)
    trainer = Trainer([*argv, *degrees(1, 1), "--load", source], **settings).load()
    with pytest.raises(megatron_ext.CheckpointError, match="is the source"):
        resave_in_new_format([trainer.engine], source, source)
    with pytest.raises(SystemExit) as ending:
        resave_in_new_format([trainer.engine], source, target, exit_after=True)
    assert ending.value.code == 0


@pytest.mark.parametrize(("case", "pp"), [(corpus.BLOOM, 3), (corpus.BLOOM_TP1, 2)], ids=["tp2pp2", "tp1pp1"])
def test_the_four_steps(case, pp, folder):
    small, new, universal = folder / "small", folder / "new", folder / "universal/global_step3"
    shrink = ("--target_tp", 1, "--target_pp", 1, "--target_dp", 2)
    once(command.script, "deepspeed_to_deepspeed", "--input_folder", case.path, "--output_folder", small, *shrink)
    job(2, resave, case, small, new)
    saved = reference.load(new / "global_step3/zero_pp_rank_0_mp_rank_00_optim_states.pt")
    assert saved["optimizer_state_dict"]["param_slice_mappings"]
    assert once(megatron_ext.diff, case.path, new).differences == []
    once(command.script, "ds_to_universal", "--input", new / "global_step3", "--output", universal)
    check(case, job(4 * pp, resume, case, *degrees(4, pp), "--universal-checkpoint", "--load", universal.parent))
