"""What a model that is not sharded saves and loads, in one process or under DDP."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.formats.protocol import Format, LaidOut, Target
from megatron_ext.formats.pytorch import write
from megatron_ext.formats.pytorch.common_format import PyTorchFormat
from megatron_ext.formats.pytorch.layout import TORCH, Form
from megatron_ext.options import ConvertOptions


class TorchFormat(PyTorchFormat):
    """A file of weights and an optimizer's file, or Lightning's one file with both."""

    name = TORCH
    forms = (Form.UNSHARDED,)
    options: Collection[str] = ("tp", "pp", "dp", "ep", "dtype", "group_settings")

    def lay_out(self, checkpoints: Sequence[Checkpoint], target: Target[ConvertOptions]) -> LaidOut:
        """Plans the files under the names that the job's wrapper looks for."""
        (checkpoint,) = checkpoints
        return write.lay_out(checkpoint, target, Form.UNSHARDED)


FORMAT: Format = TorchFormat()
