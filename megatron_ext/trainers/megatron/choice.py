"""Which trainer can run a model, and in which precision."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from megatron_ext.core.architecture import Architecture
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import FLOAT32, TRAINING_DTYPES, DType, dtype_named
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.tensors import Zeros
from megatron_ext.models import roles
from megatron_ext.trainers.megatron import arguments, core_names
from megatron_ext.trainers.megatron.model import TRAINERS


def _with_all_biases(architecture: Architecture) -> Architecture:
    return replace(architecture, qkv_bias=True, output_bias=True, mlp_bias=True)


def able_trainer(
    architecture: Architecture, names: Collection[str], candidates: Sequence[str], adds_biases: bool
) -> str:
    """The first that can express the model or, if none can, the first of all."""
    if adds_biases:
        architecture = _with_all_biases(architecture)
    able = [trainer for trainer in candidates if not arguments.beyond(architecture, names, trainer)]
    return (able or candidates)[0]


def refuse_inexpressible(architecture: Architecture, names: Collection[str], trainer: str, adds_biases: bool) -> None:
    """Names what the trainer lacks, and what would help. `names` are the tensors' neutral ones."""
    if trainer not in TRAINERS:
        raise CheckpointError(f"--trainer takes {choices(TRAINERS)}, not {trainer}.")
    if adds_biases:
        architecture = _with_all_biases(architecture)
    beyond = arguments.beyond(architecture, names, trainer)
    if not beyond:
        return

    remedies = []
    if not arguments.beyond(_with_all_biases(architecture), names, trainer):
        remedies.append("--add-zero-biases gives the same function, with biases that then train too.")
    if able := [other for other in TRAINERS if not arguments.beyond(architecture, names, other)]:
        remedies.append(f"Choose --trainer {choices(able)}.")
    remedy = " ".join(remedies) or "It is not approximated."
    raise CheckpointError(f"The {trainer} trainer cannot express {some(beyond)}. {remedy}")


def for_trainer(model: Checkpoint, trainer: str, adds_biases: bool) -> Checkpoint:
    """A model that is named by its roles, once it is sure that the trainer can express it.

    With `adds_biases` it has the same function, and a bias of zeros on each linear layer of a block that had none.
    """
    assert model.architecture
    refuse_inexpressible(model.architecture, model.parameters, trainer, adds_biases)
    if not adds_biases:
        return model
    architecture = _with_all_biases(model.architecture)
    parameters = dict(model.parameters)
    for name, parts in roles.shapes(core_names.ROLES, architecture).items():
        if name not in parameters:
            parameters[name] = Parameter.of_parts({part: Zeros(shape, model.dtype) for part, shape in parts.items()})
    return replace(model, parameters=parameters, architecture=architecture)


def training_dtype(model: Checkpoint, requested: str | None) -> DType:
    """The user's, else the run's, else the model's own if one can train in that."""
    if requested:
        return dtype_named(requested)
    return model.compute_dtype or TRAINING_DTYPES.get(model.dtype.name, FLOAT32)
