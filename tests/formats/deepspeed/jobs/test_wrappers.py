"""DeepSpeed inside the Hugging Face Trainer, Lightning and Accelerate, and the examples."""

import runpy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import megatron_ext
from megatron_ext import training
from support import corpus, plain
from support.world import job, once

pytestmark = pytest.mark.mpi
ONE_BATCH = [{"input_ids": ids, "labels": ids} for ids in plain.batch(0)]  # so that the order of samples is no matter


def with_trainer(folder, seed, resume=None):
    import transformers

    from support import models

    config = plain.config(3, "bf16")
    arguments = transformers.TrainingArguments(
        folder,
        **{"max_steps": 7, "save_steps": 3, "logging_steps": 1, "learning_rate": 0.01, "max_grad_norm": 0.0},
        **{"use_cpu": True, "bf16": True, "seed": seed, "disable_tqdm": True, "optim": "adamw_torch"},
        per_device_train_batch_size=config["train_micro_batch_size_per_gpu"],
        deepspeed=config,
    )
    torch.manual_seed(seed)
    settings = transformers.AutoConfig.for_model("llama", **models.SETTINGS["llama"], vocab_size=37)
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_config(settings), arguments, train_dataset=ONE_BATCH
    )
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.is_deepspeed_enabled
    return [(entry["loss"], entry["learning_rate"]) for entry in trainer.state.log_history if "loss" in entry]


def test_the_trainer_resumes_on_more_processes(folder):
    expected = job(2, with_trainer, folder / "first", 0)[0]
    once(megatron_ext.reshape, folder / "first/checkpoint-3", folder / "checkpoint-3", dp=3)
    assert (folder / "checkpoint-3/rng_state_2.pth").exists()
    found = job(3, with_trainer, folder / "second", 1, str(folder / "checkpoint-3"))[0]
    assert [lr for _, lr in found] == [lr for _, lr in expected]
    assert [loss for loss, _ in found] == pytest.approx([loss for loss, _ in expected], abs=plain.ACROSS_SIZES["bf16"])


def with_lightning(folder, seed, stage, resume=None):
    import lightning
    from lightning.pytorch.strategies import DeepSpeedStrategy

    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = plain.Model()

        def training_step(self, batch, index):
            losses.append(plain.mean(loss := self.model(plain.own_batch(self.global_step))))
            return loss

        def configure_optimizers(self):
            return plain.adam(self)

    torch.manual_seed(seed)
    trainer = lightning.Trainer(
        strategy=DeepSpeedStrategy(config=plain.config(stage, "fp32")),
        devices=dist.get_world_size(),
        **{"max_epochs": 7, "logger": False, "enable_progress_bar": False, "enable_model_summary": False},
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_epochs=3)],
    )
    trainer.fit(Module(), [0], ckpt_path=resume)
    return losses


def test_lightning_resumes_on_more_processes(folder, lightning_on_cpu):
    expected = job(2, with_lightning, folder / "first", 0, 3)[0]
    once(megatron_ext.reshape, folder / "first/step=3.ckpt", folder / "new.ckpt", dp=3)
    found = job(3, with_lightning, folder / "second", 1, 3, folder / "new.ckpt")[0]
    assert found == pytest.approx(expected[3:], abs=plain.ACROSS_SIZES["fp32"])


def with_accelerate(folder):
    import accelerate

    accelerator = accelerate.Accelerator(
        deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=plain.config(3, "bf16"))
    )
    module = plain.Model()
    model, _ = accelerator.prepare(module, plain.adam(module))
    accelerator.backward(model(plain.own_batch(0)))
    with training.edit_weights(accelerator, r"embed.weight|.*_head\..*") as whole:
        for tensor in whole.values():
            tensor.zero_()
    training.save_checkpoint(accelerator, folder)
    return plain.evaluate(model)


def test_the_helpers_find_the_engine_in_accelerate(folder):
    assert job(2, with_accelerate, folder)[0] == pytest.approx(float(torch.tensor(37.0).log()))
    assert not once(lambda: megatron_ext.open_checkpoint(folder)["lm_head.weight"].any())


def example(name, folder):
    runpy.run_path(corpus.REPOSITORY / "examples" / f"{name}.py")["main"](str(folder))


def test_the_pruning_example(folder, lightning_on_cpu):
    job(2, example, "prune_in_fabric", folder)
    model = load_file(folder / "model.safetensors")
    assert {name: round(float((t == 0).float().mean()), 1) for name, t in model.items()} == {
        **{"0.weight": 0.5, "2.weight": 0.5},
        **{"0.bias": 0, "2.bias": 0},
    }


def test_the_value_head_example(folder, capsys):
    job(2, example, "resume_with_value_head", folder)
    assert "Resumed step 3: 4 tensors loaded, new: value_head.weight, value_head.bias" in once(
        lambda: capsys.readouterr().out
    )
