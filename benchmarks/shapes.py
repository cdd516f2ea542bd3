"""Writes checkpoints that have many tensors, ranks or layers and few bytes, with torch.save and transformers."""

from __future__ import annotations

import argparse
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

SHAPE = torch.Size([16, 16])
MOST_SAVED_TENSORS = 200_000  # above this, further ranks' model files are renamed copies, which is far quicker


def _model_file(trained: list[str], frozen: list[str], ranks: int, rank: int) -> dict[str, Any]:
    width = -(-SHAPE.numel() // ranks)
    module = OrderedDict((name, torch.empty(0, dtype=torch.bfloat16)) for name in [*trained, *frozen])
    return {
        "module": module | {"norm.running_mean": torch.ones(8)},
        "buffer_names": ["norm.running_mean"],
        "optimizer": None,
        "param_shapes": [OrderedDict((name, torch.Size(list(SHAPE))) for name in trained)],
        "frozen_param_shapes": OrderedDict((name, torch.Size(list(SHAPE))) for name in frozen),
        "shared_params": {},
        "frozen_param_fragments": OrderedDict((name, torch.rand(width).bfloat16()) for name in frozen),
        "lr_scheduler": None,
        "skipped_steps": 0,
        "global_steps": 3,
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "ds_config": {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}},
        "ds_version": "0.20.3",
        "global_rank": rank,
    }


def _optimizer_file(tensors: int, ranks: int) -> dict[str, Any]:
    numel = tensors * -(-SHAPE.numel() // ranks)
    state = {"step": 3, "exp_avg": torch.rand(numel), "exp_avg_sq": torch.rand(numel)}
    settings = {"lr": 0.1, "betas": (0.9, 0.95), "params": [0]}
    saved = {
        "zero_stage": 3,
        "partition_count": ranks,
        "optimizer_state_dict": {"state": {0: state}, "param_groups": [settings]},
        "fp32_flat_groups": [torch.rand(numel)],
    }
    return {"optimizer_state_dict": saved, "ds_version": "0.20.3"}


def stage_3(save: Path, tensors: int, ranks: int, frozen_tensors: int = 0) -> None:
    """A stage 3 save whose model files differ in the rank's number."""
    torch.manual_seed(0)
    names = [
        f"model.layers.{number // 1000}.experts.{number % 1000}.weight" for number in range(tensors + frozen_tensors)
    ]
    folder = save / "global_step3"
    folder.mkdir(parents=True)
    previous = folder
    for rank in range(ranks):
        path = folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
        if tensors * ranks > MOST_SAVED_TENSORS and len(path.name) == len(previous.name):
            path.write_bytes(previous.read_bytes().replace(previous.stem.encode(), path.stem.encode()))
        else:
            torch.save(_model_file(names[:tensors], names[tensors:], ranks, rank), path)
        previous = path
        torch.save(_optimizer_file(tensors, ranks), folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    (save / "latest").write_text(folder.name)


def gpt2(folder: Path, layers: int, width: int) -> None:
    """A GPT-2, whose matrices transformers stores transposed."""
    import transformers

    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=4, vocab_size=128, n_positions=16)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def transposed(folder: Path, width: int) -> None:
    """A state_dict whose one matrix was saved as a transposed view."""
    folder.mkdir(parents=True)
    torch.save({"weight": torch.rand(width, width).T}, folder / "pytorch_model.bin")


if __name__ == "__main__":
    kinds: dict[str, Any] = {"stage_3": stage_3, "gpt2": gpt2, "transposed": transposed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("sizes", type=int, nargs="+")
    arguments = parser.parse_args()
    kinds[arguments.kind](arguments.folder, *arguments.sizes)
