"""What FSDP saves and loads."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.formats.protocol import Format, LaidOut, Target
from megatron_ext.formats.pytorch import write
from megatron_ext.formats.pytorch.common_format import PyTorchFormat
from megatron_ext.formats.pytorch.layout import DCP, Form
from megatron_ext.options import ConvertOptions


class DcpFormat(PyTorchFormat):
    """A distributed checkpoint, a full state dict under Trainer or Accelerate, or verl's files."""

    name = DCP
    forms = (Form.SHARDED, Form.FULL, Form.BY_RANK)
    options: Collection[str] = (
        *("tp", "pp", "dp", "ep", "dtype", "group_settings"),
        *("state_dict_type", "fsdp_version", "model_key", "optimizer_key"),
    )

    def lay_out(self, checkpoints: Sequence[Checkpoint], target: Target[ConvertOptions]) -> LaidOut:
        """Plans the save in the form that the job's loader restores in full."""
        (checkpoint,) = checkpoints
        return write.lay_out(checkpoint, target, write.fsdp_form(checkpoint, target.options))


FORMAT: Format = DcpFormat()
