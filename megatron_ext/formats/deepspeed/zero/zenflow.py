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
    zero = run_state.section(run_state.config_of(checkpoint.native.run), "zero_optimization")
    return checkpoint.native.zero_stage == 3 and zero.get("zenflow") is not None


def _flipped(tensor: Tensor) -> Tensor:
    return tensor.source if isinstance(tensor, Transposed) else Transposed(tensor)


def _transposed(name: str, parameter: Parameter) -> Parameter:
    if parameter.ndim < 2 or parameter.kind not in (Kind.TRAINABLE, Kind.FROZEN):
        return parameter
    if parameter.ndim > 2 or WHOLE not in parameter.placement.parts:
        raise CheckpointError(f"ZenFlow at stage 3 holds only whole vectors and matrices, and {name} is neither.")
    values = {state: {WHOLE: _flipped(parameter.value(state)[WHOLE])} for state in parameter.states}
    placement = Opaque((parameter.placement.parts[WHOLE][::-1],), "ZenFlow transposes it")
    return replace(parameter.with_values(values), placement=placement)


def transposed(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """From the saved shapes to the model's, or back. Any checkpoint without ZenFlow stays as it is."""
    if not is_configured(checkpoint):
        return checkpoint
    parameters = {name: _transposed(name, parameter) for name, parameter in checkpoint.parameters.items()}
    return replace(checkpoint, parameters=parameters)
