"""reshape: an ordinary checkpoint for another topology, ZeRO stage or release."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from megatron_ext.commands import reading, writing
from megatron_ext.commands.writing import Result
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Target
from megatron_ext.options import (
    PathLike,
    ReshapeOptions,
    check,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


def reshape(source: PathLike, target: PathLike, **options: Unpack[ReshapeOptions]) -> Result:
    """Writes the save directory `target`, which the unmodified trainer loads at the new tp, pp, dp and ep."""
    check(options, ReshapeOptions)
    first, path = writing.open_pair(source, target, options)
    writer, wanted = registry.named(registry.NATIVE), Target(path, options)
    engines = [replace(first, other_engines=()), *reading.other_engines(first, options)]
    engines = [reading.merged(engine, options, writer.kept_ranks(engine, wanted)) for engine in engines]
    return writing.write(writer, engines, wanted, "reshape")
