"""reshape: an ordinary checkpoint for another topology, ZeRO stage or release."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, reading, writing
from megatron_ext.commands.writing import Result
from megatron_ext.formats import registry
from megatron_ext.options import PathLike, ReshapeOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


def reshape(source: PathLike, target: PathLike, **options: Unpack[ReshapeOptions]) -> Result:
    """Writes the save directory `target`, which the unmodified trainer loads at the new tp, pp, dp and ep."""
    options = arguments.with_defaults(options, ReshapeOptions)
    destination = writing.begin(target, options)
    writer = registry.named(registry.NATIVE)

    first = writing.read_source(source, destination)
    others = reading.other_engines(first, options)
    first = replace(first, other_engines=())  # all are taken, so the user need not choose

    checkpoints = []
    for checkpoint in (first, *others):
        kept_ranks = writer.kept_ranks(checkpoint, destination)
        checkpoints.append(reading.merged(checkpoint, options, kept_ranks))

    laid_out = writing.lay_out(writer, checkpoints, destination)
    return writing.run(laid_out, destination, "reshape")
