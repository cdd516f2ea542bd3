"""average: the mean of several checkpoints of one model, as a model or as a checkpoint to resume from."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from megatron_ext.commands import arguments, export, reading, writing
from megatron_ext.commands.writing import Result
from megatron_ext.comparing import averaging
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, well_formed
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import KeptRanks, Target
from megatron_ext.options import AverageOptions, ExportOptions, PathLike, WriteOptions, declaration
from megatron_ext.trainers.peft import saved_adapter
from megatron_ext.transforms import schedule_free, tensor_parallel

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _shares(given: Sequence[float] | None, count: int) -> list[float]:
    """Each source's, adding up to 1."""
    if count < 2:
        raise CheckpointError("An average needs two checkpoints or more, and then DST.")
    weights = [1.0] * count if given is None else list(map(float, given))
    if len(weights) != count:
        raise CheckpointError(f"--weights has {len(weights)} numbers for {count} checkpoints. Give one for each.")
    if not all(0 <= weight < math.inf for weight in weights) or not 0 < sum(weights) < math.inf:
        raise CheckpointError("--weights takes numbers of 0 or more, of which one is above 0.")
    return [weight / math.fsum(weights) for weight in weights]


def _whole(source: PathLike, destination: Target[AverageOptions], with_optimizer: bool) -> Checkpoint:
    """With one value for each tensor."""
    checkpoint = writing.read_source(source, destination, may_be_model=not with_optimizer)
    tensor_parallel.check(checkpoint, 1, "average")
    if not with_optimizer:
        return export.for_evaluation(checkpoint, destination.options)
    if schedule_free.in_train_mode(checkpoint):
        raise CheckpointError("A schedule-free optimizer keeps an average of its own. Leave --keep-optimizer out.")
    return reading.merged(checkpoint, destination.options, KeptRanks())


def _refuse_options_for_a_model(options: AverageOptions) -> None:
    for option in declaration.declared_in(ExportOptions):
        is_for_model = option.keyword not in WriteOptions.__annotations__
        if is_for_model and options.get(option.keyword) not in (option.default, []):
            raise CheckpointError(f"{option.flags[0].name} is for a model. Leave it or --keep-optimizer out.")


def average(sources: Sequence[PathLike], target: PathLike, **options: Unpack[AverageOptions]) -> Result:
    """Writes the mean of the sources' weights, as `export` would write the last of them.

    With `keep_optimizer` it writes the last source's checkpoint, with the mean for its weights and masters.
    """
    options = arguments.with_defaults(options, AverageOptions)
    paths = [sources] if isinstance(sources, (str, os.PathLike)) else list(sources)
    shares = _shares(options["weights"], len(paths))
    keeps_optimizer = options["keep_optimizer"]
    if keeps_optimizer:
        _refuse_options_for_a_model(options)
    options = cast(AverageOptions, export.checked_options(options))
    destination = writing.begin(target, options)

    checkpoints = [_whole(path, destination, with_optimizer=False) for path in paths[:-1]]
    last = _whole(paths[-1], destination, with_optimizer=keeps_optimizer)
    with well_formed(last.location.folder):
        mean = averaging.averaged([*checkpoints, last], shares, keeps_dtypes=keeps_optimizer)
    command = f"average of {[str(each.location.folder) for each in (*checkpoints, last)]}"
    if not keeps_optimizer:
        return export.exported(mean, destination, command)

    job = Target(destination.path, {key: options.get(key) for key in WriteOptions.__annotations__})
    mean = saved_adapter.after_edit(mean, last)
    return writing.run(writing.lay_out(registry.format_to_resume(last), [mean], job), destination, command)
