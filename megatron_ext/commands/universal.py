"""to-universal: one folder of whole tensors that DeepSpeed cuts for any topology as it loads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, writing
from megatron_ext.commands.convert import converted
from megatron_ext.commands.writing import Result
from megatron_ext.formats import registry
from megatron_ext.options import PathLike, UniversalOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


def to_universal(source: PathLike, target: PathLike, **options: Unpack[UniversalOptions]) -> Result:
    """Writes the tag folder `target`, and latest_universal beside it. `tp` and `ep` are those of the job to come."""
    options = arguments.with_defaults(options, UniversalOptions)
    return converted(source, writing.begin(target, options), registry.UNIVERSAL, "to-universal")
