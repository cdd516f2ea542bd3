"""A published model, trained in full under the real Trainer and DeepSpeed, and loaded by transformers 5 and 4.57."""

from pathlib import Path

import pytest
import torch
import transformers
from deepspeed.utils import safe_get_full_fp32_param
from safetensors import safe_open

import megatron_ext
from support import transformers4
from support.world import job, once

pytestmark = pytest.mark.mpi

VIT = transformers.ViTForImageClassification


def images():
    return torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model):
    return model.eval()(images()).logits


def fine_tune(folder, base):
    """The logits of the running job's masters."""
    arguments = transformers.TrainingArguments(
        folder / "run",
        max_steps=2,
        save_steps=2,
        learning_rate=1e-4,
        per_device_train_batch_size=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        deepspeed={
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7},
        },
    )
    rows = [{"pixel_values": image, "labels": label} for label, image in enumerate(images())]
    trainer = transformers.Trainer(VIT.from_pretrained(base), arguments, train_dataset=rows)
    trainer.train()
    model = VIT.from_pretrained(base)
    model.load_state_dict({name: safe_get_full_fp32_param(p) for name, p in trainer.model.named_parameters()})
    return logits(model)


def names(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())


def check_export(folder, base, expected):
    out = folder / "out"
    assert (logits(VIT.from_pretrained(base)) - expected).abs().max() > 0.1
    megatron_ext.export(folder / "run/checkpoint-2", out, format="hf")
    assert names(out) == names(base)
    assert torch.equal(logits(VIT.from_pretrained(out)), expected)
    (in_4,) = transformers4.outputs((out, VIT.__name__, {"pixel_values": images()}))
    torch.testing.assert_close(in_4, expected, atol=1e-4, rtol=0)


@pytest.mark.hub
def test_the_published_vit_is_fine_tuned_and_exported(folder):
    from huggingface_hub import snapshot_download

    base = once(snapshot_download, "google/vit-base-patch16-224", allow_patterns=["*.json", "model.safetensors"])
    expected = job(1, fine_tune, folder, base)[0]
    once(check_export, folder, Path(base), expected)
