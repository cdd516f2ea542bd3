"""The options of every command. docs/commands.md describes them for users.

To add one, add a key to a TypedDict in keywords.py. Its check, its default and its flag follow from that.
`megatron-ckpt --help` imports this package, so nothing in it imports numpy at the top.
"""

from megatron_ext.options.declaration import check
from megatron_ext.options.keywords import (
    AverageOptions,
    ConvertOptions,
    DiffOptions,
    DTypeName,
    EditOptions,
    ExportOptions,
    ImportOptions,
    InspectOptions,
    MergeOptions,
    PathLike,
    Patterns,
    ReadOptions,
    ReshapeOptions,
    RunOptions,
    TargetOptions,
    UniversalOptions,
    WriteOptions,
)

__all__ = [
    "AverageOptions",
    "ConvertOptions",
    "DTypeName",
    "DiffOptions",
    "EditOptions",
    "ExportOptions",
    "ImportOptions",
    "InspectOptions",
    "MergeOptions",
    "PathLike",
    "Patterns",
    "ReadOptions",
    "ReshapeOptions",
    "RunOptions",
    "TargetOptions",
    "UniversalOptions",
    "WriteOptions",
    "check",
]
