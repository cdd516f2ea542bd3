"""ZenFlow at stage 3 transposes every matrix as it starts, and saves it so."""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.parameter import Kind, Parameter
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.tensors import Tensor, Transposed
from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint


def is_configured(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether the run uses ZenFlow at stage 3."""
    config = run_state.config_of(checkpoint.native.run)
    zero = run_state.section(config, "zero_optimization")
    return checkpoint.native.zero_stage == 3 and zero.get("zenflow") is not None


def transposed(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Turns the matrices from their saved shapes to the model's, or back. Without ZenFlow nothing changes."""
    if not is_configured(checkpoint):
        return checkpoint
    parameters = {name: _transposed_parameter(name, parameter) for name, parameter in checkpoint.parameters.items()}
    return replace(checkpoint, parameters=parameters)


def _transposed_parameter(name: str, parameter: Parameter) -> Parameter:
    if parameter.ndim < 2 or parameter.kind not in (Kind.TRAINABLE, Kind.FROZEN):
        return parameter
    if parameter.ndim > 2 or WHOLE not in parameter.placement.parts:
        raise CheckpointError(f"ZenFlow at stage 3 holds only whole vectors and matrices, and {name} is neither.")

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
