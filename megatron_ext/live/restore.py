"""Puts a checkpoint's run state into a running engine: step counts, settings, loss scale and scheduler."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import LossScale, Settings
from megatron_ext.core.parameter import MASTER, Kind, Scalar
from megatron_ext.formats.deepspeed import run_state, steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.live import loss_scale
from megatron_ext.live.changes import Changes
from megatron_ext.live.engine import base_optimizer, is_stage3_optimizer
from megatron_ext.live.local_tensor import MasterBuffer, ParamGroup
from megatron_ext.live.model import LiveModel
from megatron_ext.live.objects import materialised

# They say how the job's optimizer is built or implemented, not how it learns, so they are not restored.
_JOBS_OWN_KEYS = ("params", "param_names", "name", "moe", "step", "foreach", "fused", "capturable", "differentiable")


class _BufferUpdate(NamedTuple):
    buffer: MasterBuffer
    moments: list[str]  # those that it must have. Their values come with the other tensors
    scalars: dict[str, Any]


class _GroupUpdate(NamedTuple):
    group: ParamGroup
    settings: Settings


@dataclass
class _JobGroup:
    """One of the job's optimizer groups."""

    group: ParamGroup
    resumed: list[str] = field(default_factory=list)  # its parameters that the saved run trained, by their saved names


@dataclass
class OptimizerUpdates:
    """What is to change in the job's optimizer besides the values of its tensors."""

    engine: Any
    scale: LossScale | None
    buffers: list[_BufferUpdate] = field(default_factory=list)
    groups: list[_GroupUpdate] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)

    def apply(self) -> None:
        """Makes the changes. It comes before the tensors are committed, since it creates the moments that they fill."""
        for buffer_update in self.buffers:
            _update_buffer(self.engine, buffer_update)
        for group, settings in self.groups:
            for key, value in settings.items():
                _assign(group, key, value)
        if self.scale:
            loss_scale.restore(self.engine, self.scale)


def _update_buffer(engine: Any, update: _BufferUpdate) -> None:
    buffer = update.buffer
    optimizer_module = type(base_optimizer(engine)).__module__
    state = buffer.optimizer_state.setdefault(buffer.tensor, {})
    for moment in update.moments:
        if moment not in state:
            state[moment] = torch.zeros_like(buffer.tensor.data)

    for key, value in update.scalars.items():
        if key in state:
            needs_tensor = torch.is_tensor(state[key])
        else:
            needs_tensor = not optimizer_module.startswith(("deepspeed.", "apex."))
        state[key] = _scalar_tensor(value, buffer) if needs_tensor else value

    is_like_apex = "bias_correction" in buffer.group and not optimizer_module.startswith("deepspeed.")
    counts_in_group = "step" in buffer.group or is_like_apex
    if counts_in_group and "step" in update.scalars:
        _assign(buffer.group, "step", update.scalars["step"] * _counts_per_step(engine))


def _scalar_tensor(value: Any, buffer: MasterBuffer) -> torch.Tensor:
    if buffer.group.get("fused") or buffer.group.get("capturable"):
        return torch.tensor(value, dtype=torch.float32, device=buffer.tensor.device)
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _counts_per_step(engine: Any) -> int:
    """In stage 3 a count in the group advances once for each sub-group."""
    if is_stage3_optimizer(engine.optimizer):
        return len(engine.optimizer.fp32_partitioned_groups_flat)
    return 1


def _assign(group: ParamGroup, key: str, value: Any) -> None:
    if torch.is_tensor(group.get(key)):
        group[key].fill_(value)
    else:
        group[key] = value


def plan_optimizer(changes: Changes, source: DeepSpeedCheckpoint, saved_names: Mapping[str, str]) -> OptimizerUpdates:
    """Decides all that is to change in the optimizer, and changes nothing yet. The source must have optimizer state.

    Moments that the checkpoint lacks are staged in `changes` as zeros.
    """
    assert source.optimizer
    updates = OptimizerUpdates(changes.model.engine, source.optimizer.loss_scale)
    buffers = _master_buffers(changes.model)
    job_groups = _job_groups_by_id(buffers, source, saved_names)

    step_counts = steps.optimizer_steps(source)
    for buffer in buffers:
        examples = _saved_examples(buffer, job_groups[id(buffer.group)], saved_names)
        moments = _saved_moments(source, examples)
        _check_same_optimizer(buffer, moments)
        scalars = _scalars_for(buffer, source, examples, step_counts)
        if moments or buffer.state:
            updates.buffers.append(_BufferUpdate(buffer, moments, scalars))
        all_moments = {*moments, *buffer.moments}
        for name in buffer.names:
            for moment in all_moments:
                changes.default_to_zeros(name, moment)

    saved_settings = source.settings_by_name()
    for job_group in job_groups.values():
        _plan_settings(updates, job_group, saved_settings)
    return updates


def _master_buffers(model: LiveModel) -> list[MasterBuffer]:
    buffers = [local.master_buffer for local in model.local.values() if local.master_buffer]
    return list(dict.fromkeys(buffers))


def _job_groups_by_id(
    buffers: list[MasterBuffer], source: DeepSpeedCheckpoint, saved_names: Mapping[str, str]
) -> dict[int, _JobGroup]:
    job_groups: dict[int, _JobGroup] = {}
    for buffer in buffers:
        job_group = job_groups.setdefault(id(buffer.group), _JobGroup(buffer.group))
        for name in buffer.names:
            if was_trained(source, saved_names.get(name)):
                job_group.resumed.append(saved_names[name])
    return job_groups


def was_trained(source: DeepSpeedCheckpoint, saved_name: str | None) -> bool:
    """Whether the saved optimizer has a parameter. None stands for one that the checkpoint lacks."""
    return saved_name is not None and MASTER in source.parameters[saved_name].states


def _saved_examples(buffer: MasterBuffer, job_group: _JobGroup, saved_names: Mapping[str, str]) -> list[str]:
    """The saved parameters that tell what state a buffer has: its own or, if all those are new, one of its group."""
    resumed = [saved_names[name] for name in buffer.names if saved_names.get(name) in job_group.resumed]
    if resumed:
        return resumed
    return job_group.resumed[:1]


def _saved_moments(source: DeepSpeedCheckpoint, names: list[str]) -> list[str]:
    moments: list[str] = []
    for name in names:
        moments.extend(source.parameters[name].moments)
    return list(dict.fromkeys(moments))


def _check_same_optimizer(buffer: MasterBuffer, saved_moments: list[str]) -> None:
    if not saved_moments:
        return
    if buffer.moments:
        expected = buffer.moments
        fits = set(saved_moments) == set(expected)
    else:  # before its first step, only its settings tell what kind of optimizer it is
        expected = ["exp_avg"] if "betas" in buffer.group else []
        fits = set(saved_moments) >= set(expected)
    if not fits:
        raise CheckpointError(
            f"The checkpoint's optimizer keeps {', '.join(saved_moments)}, and this job's {', '.join(expected)}. "
            "Use the same optimizer, or pass weights_only=True."
        )


def _scalars_for(
    buffer: MasterBuffer, source: DeepSpeedCheckpoint, examples: list[str], step_counts: Mapping[str, Any]
) -> dict[str, Any]:
    counts = {step_counts[name] for name in examples if name in step_counts}
    if len(counts) > 1:
        raise CheckpointError(f"One buffer would hold parameters of steps {sorted(counts)}. Pass weights_only=True.")
    scalars = {}
    if examples:
        scalars = {key: scalar.value for key, scalar in source.parameters[examples[0]].scalars.items()}
    if counts:
        scalars["step"] = counts.pop()
    elif "step" in buffer.state:
        scalars["step"] = 0
    return {key: value for key, value in scalars.items() if value is not None}


def _plan_settings(
    updates: OptimizerUpdates, job_group: _JobGroup, saved_settings: Mapping[str, Settings | None]
) -> None:
    """A group gets the settings on which all its saved parameters agree."""
    if not job_group.resumed:
        updates.notes.append(Note.of("live-group-all-new"))
        return
    by_parameter = [_restorable(saved_settings.get(name) or {}, job_group.group) for name in job_group.resumed]
    shared = {}
    for key, value in by_parameter[0].items():
        if all(settings.get(key) == value for settings in by_parameter):
            shared[key] = value
    updates.groups.append(_GroupUpdate(job_group.group, shared))

    saved_keys: set[str] = set().union(*by_parameter)
    if mixed := sorted(saved_keys - set(shared)):
        updates.losses.append(Loss(LossName.OPTIMIZER_STATE, Note.of("live-group-settings-mixed", settings=mixed)))


def _restorable(saved: Settings, group: ParamGroup) -> Settings:
    """The saved settings that the job's group has too, and the one that a scheduler adds."""
    settings = {}
    for key, value in saved.items():
        if key in _JOBS_OWN_KEYS:
            continue
        if key in group or key == "initial_lr":
            settings[key] = value.value if isinstance(value, Scalar) else materialised(value)
    return settings


def never_saved(model: LiveModel, source: DeepSpeedCheckpoint) -> list[Loss]:
    """The state that this job has and the checkpoint lacks."""
    losses = []
    trains = any(entry.kind == Kind.TRAINABLE for entry in model.entries.values())
    if trains and source.optimizer is None:
        losses.append(Loss(LossName.OPTIMIZER_STATE, Note.of("live-no-optimizer-state")))
    run = source.native.run
    is_at_start = run_state.step_of(run) == 0
    if model.engine.lr_scheduler is not None and run.get("lr_scheduler") is None and not is_at_start:
        losses.append(Loss(LossName.OPTIMIZER_STATE, Note.of("live-no-scheduler-state")))
    return losses


def progress(engine: Any, model_file: dict[str, Any]) -> None:
    """Restores the schedules and counters. The scheduler comes first, since it may refuse."""
    if engine.lr_scheduler is not None and model_file.get("lr_scheduler") is not None:
        engine.lr_scheduler.load_state_dict(materialised(model_file["lr_scheduler"]))
    if model_file.get("random_ltd") and engine.random_ltd_enabled():
        engine.random_ltd_scheduler.load_state_dict(materialised(model_file["random_ltd"]))
    sampler_state = model_file.get("data_sampler")
    if sampler_state and engine.training_dataloader is not None and engine.curriculum_learning_enabled():
        engine.training_dataloader.data_sampler.load_state_dict(materialised(sampler_state))
    for counter in ("global_steps", "global_samples", "skipped_steps"):
        if counter in model_file:
            setattr(engine, counter, model_file[counter])
