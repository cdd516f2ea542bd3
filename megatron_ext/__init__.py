"""Reshape, convert, edit and verify training checkpoints. The names below are the public API; see docs/api.md."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# A name's module is imported on its first use, so that a command loads only what it needs.
_MODULE_OF = {
    "CheckpointError": "core.errors",
    "Comparison": "commands.diff",
    "Listing": "commands.listing",
    "Report": "commands.inspect",
    "Result": "commands.writing",
    "Statistics": "commands.stats",
    "Tensors": "commands.mapping",
    "Verdict": "commands.verify",
    "average": "commands.average",
    "convert": "commands.convert",
    "diff": "commands.diff",
    "edit": "commands.edit",
    "export": "commands.export",
    "import_model": "commands.import_model",
    "inspect": "commands.inspect",
    "last_good": "commands.listing",
    "list_checkpoints": "commands.listing",
    "open_checkpoint": "commands.mapping",
    "reshape": "commands.reshape",
    "stats": "commands.stats",
    "to_universal": "commands.universal",
    "verify": "commands.verify",
}
__all__ = list(_MODULE_OF)

if TYPE_CHECKING:
    from megatron_ext.commands.average import average as average
    from megatron_ext.commands.convert import convert as convert
    from megatron_ext.commands.diff import Comparison as Comparison
    from megatron_ext.commands.diff import diff as diff
    from megatron_ext.commands.edit import edit as edit
    from megatron_ext.commands.export import export as export
    from megatron_ext.commands.import_model import import_model as import_model
    from megatron_ext.commands.inspect import Report as Report
    from megatron_ext.commands.inspect import inspect as inspect
    from megatron_ext.commands.listing import Listing as Listing
    from megatron_ext.commands.listing import last_good as last_good
    from megatron_ext.commands.listing import list_checkpoints as list_checkpoints
    from megatron_ext.commands.mapping import Tensors as Tensors
    from megatron_ext.commands.mapping import open_checkpoint as open_checkpoint
    from megatron_ext.commands.reshape import reshape as reshape
    from megatron_ext.commands.stats import Statistics as Statistics
    from megatron_ext.commands.stats import stats as stats
    from megatron_ext.commands.universal import to_universal as to_universal
    from megatron_ext.commands.verify import Verdict as Verdict
    from megatron_ext.commands.verify import verify as verify
    from megatron_ext.commands.writing import Result as Result
    from megatron_ext.core.errors import CheckpointError as CheckpointError
else:  # a type checker that saw __getattr__ would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'megatron_ext' has no attribute '{name}'")
        module = import_module(f"megatron_ext.{_MODULE_OF[name]}")
        return getattr(module, name)
