"""reshape: an ordinary checkpoint for another topology, ZeRO stage or release."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, writing
from megatron_ext.commands.convert import converted
from megatron_ext.commands.writing import Result
from megatron_ext.options import PathLike, ReshapeOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


def reshape(source: PathLike, target: PathLike, **options: Unpack[ReshapeOptions]) -> Result:
    """Writes `target` in the source's format, which the unmodified trainer loads at the new tp, pp, dp and ep."""
    options = arguments.with_defaults(options, ReshapeOptions)
    return converted(source, writing.begin(target, options), None, "reshape")
