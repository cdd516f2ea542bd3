"""demo: takes real checkpoints to other GPUs and other trainers, and shows that nothing changed."""

from __future__ import annotations

from pathlib import Path

import megatron_ext
from megatron_ext.cli import messages, running
from megatron_ext.storage import scratch

# Written by bigscience-workshop/Megatron-DeepSpeed under DeepSpeed 0.6.0, before slice mappings existed.
BLOOM = Path(megatron_ext.__file__).parent / "demo_checkpoint"
LLAMA = BLOOM.with_name("demo_llama")  # written by deepspeedai/Megatron-DeepSpeed


def _are_same(a: Path, b: Path, as_typed: str) -> bool:
    messages.say("", f"$ megatron-ckpt diff {as_typed}")
    comparison = megatron_ext.diff(a, b)
    messages.show(comparison)
    return comparison.same


def _change_trainers(folder: Path) -> bool:
    messages.say("$ megatron-ckpt inspect LLAMA")
    messages.show(megatron_ext.inspect(LLAMA))

    messages.say("", "$ megatron-ckpt convert LLAMA CORE --to megatron-core --tp 1 --pp 2 --dp 4")
    core = folder / "core"
    running.write(megatron_ext.convert, LLAMA, core, to="megatron-core", tp=1, pp=2, dp=4, distributed=False)
    is_same = _are_same(LLAMA, core, "LLAMA CORE")

    messages.say("", "$ megatron-ckpt convert CORE FSDP --to dcp --dp 6")
    running.write(megatron_ext.convert, core, folder / "fsdp", to="dcp", dp=6, distributed=False)
    return is_same


def _grow(target: Path) -> bool:
    messages.say("", "$ megatron-ckpt reshape BLOOM GROWN --tp 4 --pp 3 --dp 1")
    running.write(megatron_ext.reshape, BLOOM, target, tp=4, pp=3, dp=1, distributed=False)
    return _are_same(BLOOM, target, "BLOOM GROWN")


def run(keep: Path | None) -> bool:
    """Prints each command as if it were typed, and tells whether all was the same. GROWN stays only in `keep`."""
    with scratch.folder() as folder:
        return all([_change_trainers(folder), _grow(keep or folder / "bloom-tp4-pp3")])
