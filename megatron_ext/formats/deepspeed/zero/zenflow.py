"""ZenFlow keeps every matrix transposed, so that the columns which it selects lie together.

Stage 3 transposes the parameters themselves, and saves them so. Stages 1 and 2 transpose them only inside the flat
buffers, and only before 0.20.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.tensors import Flat, Tensor, Transposed, cast
from megatron_ext.engine.piecewise import sampled_gap
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed import release, run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.ranks import Ranks
from megatron_ext.formats.deepspeed.zero.matching.clues import Match

_SAMPLE_NUMEL = 1 << 15  # at each end of a weight: whole rows, which cross every column that was selected


def is_on(model_file: dict[str, Any]) -> bool:
    """Whether the run that saved a model file uses ZenFlow."""
    zero = run_state.section(run_state.config_of(model_file), "zero_optimization")
    return zero.get("zenflow") is not None


def has_transposed_masters(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether the job's optimizer holds the matrices transposed."""
    return _transposes_parameters(checkpoint) or _transposes_flat_buffers(checkpoint)


def _transposes_parameters(checkpoint: DeepSpeedCheckpoint) -> bool:
    return checkpoint.native.zero_stage == 3 and is_on(checkpoint.native.run)


def _transposes_flat_buffers(checkpoint: DeepSpeedCheckpoint) -> bool:
    native = checkpoint.native
    return native.zero_stage in (1, 2) and is_on(native.run) and not native.release.since(release.ROW_MAJOR_ZENFLOW)


def transposed(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Turns stage 3's matrices from their saved shapes to the model's, or back. Without ZenFlow nothing changes."""
    if not _transposes_parameters(checkpoint):
        return checkpoint
    parameters = {}
    for name, parameter in checkpoint.parameters.items():
        if parameter.kind not in (Kind.TRAINABLE, Kind.FROZEN) or parameter.ndim < 2:
            parameters[name] = parameter
        else:
            parameters[name] = _transposed_parameter(name, parameter)
    return replace(checkpoint, parameters=parameters)


def as_in_flat_buffers(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The checkpoint from which to write the optimizer's files of stage 1 or 2. Without ZenFlow nothing changes."""
    if not _transposes_flat_buffers(checkpoint):
        return checkpoint
    parameters = dict(checkpoint.parameters)
    for name, parameter in checkpoint.parameters.items():
        if parameter.kind == Kind.TRAINABLE and parameter.ndim == 2:
            parameters[name] = _transposed_parameter(name, parameter)
    return replace(checkpoint, parameters=parameters)


def in_model_order(match: Match, ranks: Ranks) -> Match:
    """What was read from the flat buffers of stage 1 or 2, with each matrix row by row.

    Its masters need not round to the weights: between two full steps, ZenFlow updates the weights alone.
    """
    if ranks.stage3 or not is_on(ranks.first):
        return match
    if ranks.release.since(release.ROW_MAJOR_ZENFLOW):
        return replace(match, mismatched=[])
    states = {name: _read_by_columns(by_state) for name, by_state in match.states.items()}
    return replace(match, states=states, mismatched=[])


def dropped_updates(source: DeepSpeedCheckpoint) -> list[Loss]:
    """For a target that holds only masters: the loss if ZenFlow has taken the source's weights beyond them."""
    if not is_on(source.native.run) or source.optimizer is None or not source.optimizer.has_weights:
        return []
    with Reader() as reader:
        if any(_is_ahead_of_master(parameter, reader) for parameter in source.parameters.values()):
            return [Loss(LossName.OPTIMIZER_STATE, Note.of("zenflow-updates-dropped"))]
    return []


def _is_ahead_of_master(parameter: Parameter, reader: Reader) -> bool:
    if MASTER not in parameter.states:
        return False
    masters = parameter.value(MASTER)
    for part, weight in parameter.value(WEIGHT).items():
        if sampled_gap([cast(masters[part], weight.dtype), weight], _SAMPLE_NUMEL, reader).count:
            return True
    return False


def _read_by_columns(by_state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = dict(by_state)
    for state, tensor in by_state.items():
        if isinstance(tensor, Flat) and len(tensor.shape) == 2:
            tensors[state] = Transposed(Flat(tensor.shape[::-1], tensor.dtype, tensor.line, tensor.offset))
    return tensors


def _transposed_parameter(name: str, parameter: Parameter) -> Parameter:
    if parameter.ndim > 2 or WHOLE not in parameter.placement.parts:
        raise CheckpointError(f"ZenFlow is supported only for whole vectors and matrices, and {name} is neither.")

    values = {}
    for state in parameter.states:
        matrix = parameter.value(state)[WHOLE]
        values[state] = {WHOLE: _transposed_matrix(matrix)}
    rows, columns = parameter.placement.parts[WHOLE]
    placement = Opaque(((columns, rows),), "ZenFlow transposes it")
    return replace(parameter.with_values(values), placement=placement)


def _transposed_matrix(matrix: Tensor) -> Tensor:
    if isinstance(matrix, Transposed):
        return matrix.source
    return Transposed(matrix)
