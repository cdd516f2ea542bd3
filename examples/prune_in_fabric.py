"""Prunes the smallest weights every few steps, under ZeRO stage 3 in Lightning Fabric.

torchrun --nproc-per-node 2 examples/prune_in_fabric.py OUTPUT
"""

import os
import sys

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DeepSpeedStrategy

from megatron_ext.training import map_weights, save_model


def prune(name: str, weight: torch.Tensor) -> None:
    weight[weight.abs() <= weight.abs().median()] = 0


def main(output: str) -> None:
    strategy = DeepSpeedStrategy(stage=3, reduce_bucket_size=10**6, allgather_bucket_size=10**6)
    fabric = Fabric(strategy=strategy, devices=int(os.environ["LOCAL_WORLD_SIZE"]), precision="bf16-true")
    fabric.launch()
    model = torch.nn.Sequential(torch.nn.Linear(16, 33), torch.nn.GELU(), torch.nn.Linear(33, 1))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-2))

    for step in range(1, 13):
        x = torch.randn(8, 16, device=fabric.device)
        fabric.backward((model(x) - x[:, :1]).square().mean())
        optimizer.step()
        if step % 4 == 0:
            map_weights(model, prune, r".*\.weight", moments="reset")  # on every rank

    save_model(model, output)


if __name__ == "__main__":
    main(sys.argv[1])
