"""Resumes a policy's checkpoint inside a larger model with a new value head, on any number of ranks.

torchrun --nproc-per-node 2 examples/resume_with_value_head.py OUTPUT
"""

import sys
from typing import Any

import deepspeed
import torch
from torch import nn

from megatron_ext.training import load_checkpoint, save_checkpoint


def policy() -> nn.Module:
    model = nn.Sequential(nn.Linear(16, 33), nn.GELU(), nn.Linear(33, 4))
    model[2].requires_grad_(False)
    return model


def start(model: nn.Module, stage: int) -> Any:
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6},
        "bf16": {"enabled": True},
    }
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def main(output: str) -> None:
    engine = start(policy(), stage=2)
    for _ in range(3):
        engine.backward(engine(torch.randn(8, 16, dtype=torch.bfloat16, device=engine.device)).square().mean())
        engine.step()
    save_checkpoint(engine, output, timeout=60)  # on every rank, or it raises

    engine = start(nn.ModuleDict({"base_model": policy(), "value_head": nn.Linear(4, 1)}), stage=3)
    report = load_checkpoint(engine, output, rename_prefix={"": "base_model."}, allow_missing=r"value_head\..*")
    if engine.global_rank == 0:
        print(f"Resumed step {report.step}: {len(report.loaded)} tensors loaded, new: {', '.join(report.missing)}")


if __name__ == "__main__":
    main(sys.argv[1])
