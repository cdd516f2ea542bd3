"""Makes a LoRA run of a Llama with real DeepSpeed and PEFT, or merges it as PEFT's manual does."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import peft
import torch
import transformers

SIZES = {  # hidden size, and layers
    "0.4b": (1024, 24),
    "3b": (3072, 24),
}


def generate(size: str, folder: Path) -> None:
    """Writes the base in bf16, and a stage 2 save with its adapter as Trainer leaves them."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    hidden, layers = SIZES[size]
    config = transformers.LlamaConfig(
        hidden_size=hidden, intermediate_size=3 * hidden, num_hidden_layers=layers, num_attention_heads=16
    )
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    base.save_pretrained(folder / "base")
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, lora)
    model.save_pretrained(folder / "run")

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    settings = {"train_batch_size": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    torch.distributed.init_process_group("gloo", f"file://{folder.absolute()}/rendezvous", rank=0, world_size=1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    engine.save_checkpoint(str(folder / "run"), exclude_frozen_parameters=True)


def merge(folder: Path, target: Path) -> None:
    """The peer."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.bfloat16)
    peft.PeftModel.from_pretrained(base, folder / "run").merge_and_unload().save_pretrained(target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--generate", choices=SIZES)
    choice.add_argument("--merge-into", type=Path)
    arguments = parser.parse_args()
    if arguments.generate:
        generate(arguments.generate, arguments.folder)
    else:
        merge(arguments.folder, arguments.merge_into)
