"""demo: grows a real BLOOM-era checkpoint, and shows that nothing changed."""

from __future__ import annotations

from pathlib import Path

import megatron_ext
from megatron_ext.cli import messages, running
from megatron_ext.storage import scratch

# Written by bigscience-workshop/Megatron-DeepSpeed under DeepSpeed 0.6.0, before slice mappings existed.
SOURCE = Path(megatron_ext.__file__).parent / "demo_checkpoint"


def grow_and_compare(keep: Path | None) -> megatron_ext.Comparison:
    """Runs inspect, reshape and diff, and prints each as if it were typed. The result stays only in `keep`."""
    with scratch.folder() as scratch_folder:
        target = keep or scratch_folder / "bloom-tp4-pp3"

        messages.say("$ megatron-ckpt inspect BLOOM")
        messages.show(megatron_ext.inspect(SOURCE))

        messages.say("", "$ megatron-ckpt reshape BLOOM GROWN --tp 4 --pp 3 --dp 1")
        running.write(megatron_ext.reshape, SOURCE, target, tp=4, pp=3, dp=1, distributed=False)

        messages.say("", "$ megatron-ckpt diff BLOOM GROWN")
        comparison = megatron_ext.diff(SOURCE, target)
        messages.show(comparison)
        return comparison
