"""Optimizer state that does not simply follow its parameter to another rank: 8-bit, factored, Muon's, a rank's own.

If the target's ranks hold just what the source's did, each gets a copy of its state. Otherwise it is cut anew.
"""

from __future__ import annotations

from dataclasses import replace

from megatron_ext.core.checkpoint import Edited
from megatron_ext.core.dtypes import FLOAT16, FLOAT32
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import Parameter, cast_value
from megatron_ext.core.tensors import WeightedSum
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.target.optimizer_settings import all_groups, lacks_settings
from megatron_ext.formats.deepspeed.zero import muon
from megatron_ext.formats.deepspeed.zero.write import PARTITIONED_FORMS
from megatron_ext.transforms import optimizer_state

_SHAPED_FORMS = (Form.SHAPED, Form.PLAIN)  # the optimizer sees each parameter in its own shape


def for_target(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint, may_copy: bool) -> DeepSpeedCheckpoint:
    """The target with each rank's state as it was saved, or else ready to be cut anew.

    `may_copy` is False if the moments are no longer those that were saved.
    """
    target = _with_muon_scale(source, target)
    if may_copy and _has_same_partitions(source, target):
        return target
    target = optimizer_state.cut_anew(target.with_native(zero=replace(target.native.zero, as_saved={})))
    if target.native.zero.form in _SHAPED_FORMS and source.native.zero.form not in _SHAPED_FORMS:
        target = without_unfactored_moments(target)
    if not _is_encoded(target):
        return target
    if lacks_settings(target):
        raise CheckpointError("DeepSpeed cannot load 8-bit moments in the elastic form. Give --group-settings.")
    return target.noting(Note.of("moments-encoded-anew"))


def for_universal(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The checkpoint with its state as DeepSpeed's universal loader can take it: cut like the masters, in floats."""
    if _has_muon_momentum(checkpoint):
        raise CheckpointError(
            "DeepSpeed's universal loader cuts Muon's momentum like the masters, and stages 1 and 2 keep it in whole "
            "matrices. Use reshape."
        )
    checkpoint = optimizer_state.cut_anew(checkpoint)
    if _is_encoded(checkpoint):
        return checkpoint.noting(Note.of("moments-decoded"))
    return checkpoint


def owner_of_own_layout(checkpoint: DeepSpeedCheckpoint) -> str | None:
    """The optimizer's name, if a running one may keep its moments otherwise than as floats beside each master."""
    if _has_muon_momentum(checkpoint):
        return "Muon"
    if any("state1" in parameter.states for parameter in checkpoint.parameters.values()):
        return "bitsandbytes' optimizers"
    return None


def _is_encoded(checkpoint: DeepSpeedCheckpoint) -> bool:
    return any(parameter.encodings and parameter.moments for parameter in checkpoint.parameters.values())


def uses_muon(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether DeepSpeed's Muon updates any of its groups."""
    return any(muon.is_muon(group.settings) for group in all_groups(checkpoint))


def _with_muon_momentum(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    names = []
    for name, settings in checkpoint.settings_by_name().items():
        if muon.is_muon(settings) and muon.MOMENTUM in checkpoint.parameters[name].states:
            names.append(name)
    return names


def _has_muon_momentum(checkpoint: DeepSpeedCheckpoint) -> bool:
    return bool(_with_muon_momentum(checkpoint))


def _has_same_partitions(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> bool:
    """Whether each rank's optimizer would hold the very tensors that it did."""
    zero = source.native.zero
    if not zero.as_saved or source.edited != Edited.NOTHING:
        return False
    topology = target.topology
    if zero.form not in PARTITIONED_FORMS:
        topology = replace(topology, dp=source.topology.dp)
    elif len(zero.as_saved[0]) != topology.dp or zero.sub_group_size != target.native.zero.sub_group_size:
        return False
    if (topology, target.native.zero, target.native.release) != (source.topology, zero, source.native.release):
        return False
    if target.groups != source.groups:
        return False
    return all(
        _lies_alike(parameter, target.parameters[name], zero.form) for name, parameter in source.parameters.items()
    )


def _lies_alike(old: Parameter, new: Parameter, form: Form | None) -> bool:
    if form == Form.ZERO3 and old.dtype() != new.dtype():  # it sorts parameters into sub-groups by dtype
        return False
    return old.placement == new.placement and all(new.states.get(state) is old.states[state] for state in old.moments)


def _is_adafactor(parameter: Parameter) -> bool:
    """transformers' has its RMS beside the second moment, which torch's calls the variance."""
    return "RMS" in parameter.scalars or "variance" in parameter.states


def without_unfactored_moments(target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Adafactor factors the second moment of a matrix, unless it gets it as part of a flat partition."""
    parameters = dict(target.parameters)
    names = [name for name, parameter in parameters.items() if parameter.ndim > 1 and _is_adafactor(parameter)]
    if not names:
        return target
    for name in names:
        parameters[name] = replace(optimizer_state.values_alone(parameters[name]), scalars={})
    loss = Loss(LossName.OPTIMIZER_STATE, Note.of("state-would-be-factored", names=names))
    return replace(target, parameters=parameters).losing(loss)


def _scale_in_muon_momentum(checkpoint: DeepSpeedCheckpoint) -> float:
    """Under ZeRO, Muon gets gradients that still have the loss scale in them, unless it is offloaded."""
    zero = checkpoint.native.zero
    scale = checkpoint.optimizer.loss_scale if checkpoint.optimizer else None
    if scale is None or checkpoint.dtype != FLOAT16 or zero.offloaded or zero.form not in PARTITIONED_FORMS:
        return 1.0
    return float(scale.value)


def _with_muon_scale(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    names = _with_muon_momentum(target)
    factor = _scale_in_muon_momentum(target) / _scale_in_muon_momentum(source)
    if not names or factor == 1:
        return target
    parameters = dict(target.parameters)
    for name in names:
        momentum = cast_value(parameters[name].value(muon.MOMENTUM), FLOAT32)  # torch's loader makes it so anyway
        scaled = {part: WeightedSum([(factor, tensor)]) for part, tensor in momentum.items()}
        parameters[name] = parameters[name].with_values({muon.MOMENTUM: scaled})
    return replace(target, parameters=parameters).noting(Note.of("muon-momentum-rescaled", factor=factor))
