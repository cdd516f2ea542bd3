"""to-universal: one folder of whole tensors that DeepSpeed cuts for any topology as it loads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megatron_ext.commands import reading, writing
from megatron_ext.commands.writing import Result
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Target
from megatron_ext.options import (
    PathLike,
    UniversalOptions,
    check,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


def to_universal(source: PathLike, target: PathLike, **options: Unpack[UniversalOptions]) -> Result:
    """Writes the tag folder `target`, and latest_universal beside it. `tp` and `ep` are those of the job to come."""
    check(options, UniversalOptions)
    checkpoint, path = writing.open_pair(source, target, options)
    writer, wanted = registry.named(registry.UNIVERSAL), Target(path, options)
    checkpoint = reading.merged(checkpoint, options, writer.kept_ranks(checkpoint, wanted))
    return writing.write(writer, [checkpoint], wanted, "to-universal")
