"""After a change of DP, launched as we print it, a run sees the samples and the rates that it would have seen."""

import json
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import megatron_ext
from support import plain
from support.world import job, once

pytestmark = pytest.mark.mpi
SAMPLES = 48


class Regression(nn.Module):
    """Notes the numbers of the samples that it trains on."""

    def __init__(self):
        super().__init__()
        self.line, self.seen = nn.Linear(1, 8), []

    def forward(self, number, labels=None):
        if self.training:
            self.seen += number.tolist()
        return {"loss": (self.line(number[:, None] / SAMPLES) - 1).square().mean()}


def from_all_ranks(steps):
    """Each rank gives (samples, rate) for each step."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, steps)
    return [(sorted(n for samples, _ in ranks for n in samples), ranks[0][1]) for ranks in zip(*gathered, strict=True)]


def with_trainer(folder, flags, resume=None, samples=SAMPLES, **more):
    import transformers

    model, steps = Regression(), []

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, lr_scheduler, **others):
            steps.append((model.seen[:], lr_scheduler.get_last_lr()[0]))
            model.seen.clear()

    sizes = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    arguments = transformers.TrainingArguments(
        folder,
        **{"num_train_epochs": 2, "save_steps": 5, "learning_rate": 0.01, "max_grad_norm": 0.0, "use_cpu": True},
        **{"disable_tqdm": True, "optim": "adamw_torch", "deepspeed": plain.config(2, "fp32", **sizes)},
        **{flag.removeprefix("--"): int(value) for flag, value in zip(flags[::2], flags[1::2], strict=True)},
        **more,
    )
    data = [{"number": number, "labels": 0} for number in range(samples)]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4], callbacks=[Watch()])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return from_all_ranks(steps), trainer.state.best_model_checkpoint


def refusal(*paths, command=megatron_ext.reshape, **options):
    def refused():
        with pytest.raises(megatron_ext.CheckpointError) as error:
            command(*paths, **options)
        return str(error.value)

    return once(refused)


BATCH_OF_2 = ("--per_device_train_batch_size", "2")


def test_the_trainer_goes_on_with_its_samples_and_its_schedule(folder):
    expected, _ = job(2, with_trainer, folder / "first", BATCH_OF_2)[0]
    assert len(expected) == 24
    source = folder / "first/checkpoint-5"
    assert once(megatron_ext.inspect, source).global_batch == 4
    for dp, micro, accumulation in ((1, 2, 2), (4, 1, 1)):
        target = folder / f"dp{dp}/checkpoint-5"
        flags = once(megatron_ext.reshape, source, target, dp=dp).flags
        assert flags == (BATCH_OF_2[0], str(micro), "--gradient_accumulation_steps", str(accumulation))
        # transformers 4 always takes the batch from the state. Version 5 does so only under this argument.
        found, _ = job(dp, with_trainer, target.parent, flags, target, auto_find_batch_size=True)[0]
        assert found == expected[5:]
    message = refusal(source, folder / "dp3", dp=3)
    assert "DP 1, 2 or 4 keeps it" in message and "--accept-loss global-batch" in message


def test_an_epoch_that_drops_its_last_batch_keeps_its_length(folder):
    dropping = {"samples": 50, "dataloader_drop_last": True}
    expected, _ = job(2, with_trainer, folder / "first", BATCH_OF_2, **dropping)[0]
    flags = once(megatron_ext.reshape, folder / "first/checkpoint-15", folder / "new", dp=1).flags
    assert job(1, with_trainer, folder / "second", flags, folder / "new", **dropping)[0][0] == expected[15:]
    message = refusal(folder / "first/checkpoint-15", folder / "frozen", command=megatron_ext.edit, freeze="line.bias")
    assert "could then not load its scheduler" in message


def test_the_best_checkpoint_is_one_that_the_job_can_load(folder):
    # The loss falls, so with the highest as the best, that is the first save.
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 5, "greater_is_better": True}
    best["metric_for_best_model"] = "loss"
    assert job(2, with_trainer, folder / "run", BATCH_OF_2, **best)[0][1].endswith("checkpoint-5")
    message = refusal(folder / "run/checkpoint-10", folder / "later", dp=1)
    assert "checkpoint-5, which the new job cannot use" in message and "--accept-loss best-checkpoint" in message
    flags = once(
        megatron_ext.reshape, folder / "run/checkpoint-10", folder / "later", dp=1, accept_loss="best-checkpoint"
    ).flags
    assert job(1, with_trainer, folder / "other", flags, folder / "later", **best)[0][1].endswith("other/checkpoint-15")
    once(megatron_ext.reshape, folder / "run/checkpoint-5", folder / "moved", dp=1)
    assert job(1, with_trainer, folder / "run", flags, folder / "moved", **best)[0][1] == str(folder / "moved")
    once(megatron_ext.edit, folder / "moved", folder / "edited", replace={"line.bias": torch.ones(8)})
    state = json.loads((folder / "edited/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(folder / "edited")


def with_lightning(folder, batch_size, accumulation, resume=None):
    import lightning
    from lightning.pytorch.strategies import DeepSpeedStrategy

    steps = {}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression()

        def training_step(self, batch, index):
            """Lightning starts a resumed epoch's loader afresh, so the samples go by the index that it gives."""
            start = (index * dist.get_world_size() + dist.get_rank()) * len(batch)
            numbers = torch.arange(start, start + len(batch))
            rate = self.lr_schedulers().get_last_lr()[0]
            steps.setdefault(self.global_step, ([], rate))[0].extend(numbers.tolist())
            return self.model(numbers)["loss"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    trainer = lightning.Trainer(
        strategy=DeepSpeedStrategy(stage=2, reduce_bucket_size=5000, allgather_bucket_size=5000, overlap_comm=False),
        **{"devices": dist.get_world_size(), "accumulate_grad_batches": accumulation, "max_epochs": 2},
        **{"logger": False, "enable_progress_bar": False, "enable_model_summary": False},
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=5)],
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(SAMPLES), batch_size), ckpt_path=resume)
    return from_all_ranks(list(steps.values()))


@pytest.mark.parametrize(
    ("old", "dp", "new"), [((2, 1), 1, (4, 1)), ((1, 2), 4, (1, 1))], ids=["batch", "accumulation"]
)
def test_lightning_goes_on_from_the_middle_of_an_epoch(old, dp, new, folder, lightning_on_cpu):
    expected = job(2, with_lightning, folder / "first", *old)[0]
    assert len(expected) == 24
    advice = " ".join(once(megatron_ext.reshape, folder / "first/step=5.ckpt", folder / "new.ckpt", dp=dp).launch)
    advised = re.search(r"batch_size=(\d+) .* accumulate_grad_batches=(\d+)", advice).groups()
    assert tuple(map(int, advised)) == new
    assert job(dp, with_lightning, folder / "second", *new, folder / "new.ckpt")[0] == expected[5:]
