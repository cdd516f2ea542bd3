"""An imported model in real DeepSpeed, beside a fine-tune in plain torch."""

import pytest
import torch
import torch.nn.functional as F

import megatron_ext
from support import core, corpus, models, plain
from support.megatron import GLOBAL_BATCH, Trainer, advised_config, learning_rate
from support.world import job, once

pytestmark = pytest.mark.mpi
LR = 3e-3  # the launch script's own
BATCHES = list(torch.randint(models.TOKENS, (4, GLOBAL_BATCH, 13), generator=torch.Generator().manual_seed(0)))


def in_torch(family, dtype, folder, start_up_step):
    model = models.tiny(family, getattr(torch, dtype))
    model.save_pretrained(folder)
    model = models.from_pretrained(folder).float()
    logits = models.logits(model, BATCHES[0])
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dim], "weight_decay": 0.1 * (dim - 1)} for dim in (2, 1)
    ]
    optimizer, losses = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95)), []
    if start_up_step:
        for group in optimizer.param_groups:
            group["lr"] = 0
        plain.step_without_gradients(optimizer)
    for step, batch in enumerate(BATCHES):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(LR, step)
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(float(loss.detach()))
    return logits, losses


def fine_tune(result, family):
    bloom = family == "bloom"
    settings = {"bigscience": bloom, "three_groups": bloom, "optimizer": "apex" if bloom else "deepspeed"}
    trainer = Trainer(
        [*result.flags, "--lr", LR],
        **settings,
        tokens=models.TOKENS,
        blocked=any("layout is blocked" in line for line in result.launch),
        config=advised_config(result),
    ).load()
    return trainer.logits(BATCHES[0]), trainer.train(BATCHES)


@pytest.mark.parametrize(
    ("family", "dtype", "stage", "tolerance"),
    [("gpt2", "float16", 0, 1e-3), ("bloom", "float16", 1, 1e-3), ("llama", "bfloat16", 1, 4e-3)],
)
def test_an_import_gives_the_logits_and_follows_torch(family, dtype, stage, tolerance, folder, monkeypatch):
    monkeypatch.setattr(models, "TOKENS", 200)  # with no padding rows, the two softmaxes are over the same tokens
    logits, losses = once(in_torch, family, dtype, folder / "model", stage == 0)
    result = once(megatron_ext.import_model, folder / "model", folder / "out", tp=2, pp=2, zero_stage=stage)
    found = job(4, fine_tune, result, family)[0]
    torch.testing.assert_close(found[0], logits, atol=1e-4, rtol=0)
    assert found[1] == pytest.approx(losses, abs=tolerance)


def go_on(result, case):
    bigscience = "--pad-vocab-size-to" in result.flags
    settings = {
        "bigscience": bigscience,
        "three_groups": bigscience,
        "optimizer": "apex" if bigscience else "deepspeed",
    }
    blocked = any("layout is blocked" in line for line in result.launch)
    trainer = Trainer(result.flags, **settings, tokens=197, blocked=blocked, config=advised_config(result)).load()
    logits = trainer.logits(case.truth["probe/input_ids"])
    return logits, trainer.train([case.truth[f"batches/step{step}"] for step in (4, 5, 6, 7)])


@pytest.mark.parametrize(
    ("case", "trainer"),
    [(core.OLDEST, "deepspeedai"), (corpus.BLOCKED, "bigscience"), (corpus.BLOCKED, "deepspeedai")],
    ids=["llama", "gpt for bigscience", "gpt"],
)
def test_megatron_cores_run_goes_on_in_either_fork(case, trainer, folder):
    source = case.path
    if case.is_megatron:
        source = once(megatron_ext.convert, source, folder / "core", to="megatron-core").path
    result = once(megatron_ext.convert, source, folder / "out", to="deepspeed", trainer=trainer, tp=2, pp=2, dp=1)
    logits, losses = job(4, go_on, result, case)[0]
    torch.testing.assert_close(logits, case.truth["probe/logits"], atol=1e-4, rtol=0)
    assert losses == pytest.approx(case.meta["losses"][3:], abs=0.005)
