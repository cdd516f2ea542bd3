"""Puts a checkpoint's run state into a running engine: step counts, settings, loss scale and scheduler."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.optimizer import LossScale, Settings
from megatron_ext.core.parameter import MASTER, Kind, Scalar
from megatron_ext.formats.deepspeed import release, run_state, steps
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.target import moment_scale
from megatron_ext.live.engine import Buffer, base_optimizer
from megatron_ext.live.model import Changes, LiveModel
from megatron_ext.live.objects import materialised

# They say how the job's optimizer is built or implemented, not how it learns.
_OWN_KEYS = ("params", "param_names", "name", "moe", "step", "foreach", "fused", "capturable", "differentiable")
_SCALE_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass
class Updates:
    engine: Any
    scale: LossScale | None
    entries: list[tuple[Buffer, list[str], dict[str, Any]]] = field(default_factory=list)  # moments and scalars
    settings: list[tuple[dict[str, Any], Settings]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)

    def apply(self) -> None:
        base, wrapper = base_optimizer(self.engine), self.engine.optimizer
        home = type(base).__module__
        for buffer, moments, scalars in self.entries:
            entry = buffer.state.setdefault(buffer.tensor, {})
            entry.update({state: torch.zeros_like(buffer.tensor.data) for state in moments if state not in entry})
            on_device = buffer.group.get("fused") or buffer.group.get("capturable")
            for key, value in scalars.items():
                if torch.is_tensor(entry[key]) if key in entry else not home.startswith(("deepspeed.", "apex.")):
                    value = torch.tensor(
                        value, dtype=torch.float32, device=buffer.tensor.device if on_device else "cpu"
                    )
                entry[key] = value
            like_apex = "bias_correction" in buffer.group and not home.startswith("deepspeed.")
            if "step" in scalars and ("step" in buffer.group or like_apex):
                # In stage 3 a count in the group advances once for each sub-group.
                calls = (
                    len(wrapper.fp32_partitioned_groups_flat) if hasattr(wrapper, "fp32_partitioned_groups_flat") else 1
                )
                _assign(buffer.group, "step", scalars["step"] * calls)
        for group, settings in self.settings:
            for key, value in settings.items():
                _assign(group, key, value)
        if self.scale and _takes_scale(self.engine, self.scale):
            scaler = _scaler(self.engine)
            for key in _SCALE_KEYS:
                saved = {**self.scale.history, "cur_scale": self.scale.value}
                if key in saved and hasattr(scaler, key):
                    setattr(scaler, key, saved[key])


def _scaler(engine: Any) -> Any:
    """The object whose attributes hold the loss scale."""
    wrapper = engine.optimizer
    return getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", wrapper)


def _takes_scale(engine: Any, scale: LossScale) -> bool:
    """A dynamic scale goes on from the saved one. A static one, there or here, is the job's to choose."""
    if not scale.dynamic or not engine.fp16_enabled():
        return False
    return all(getattr(owner, "dynamic_loss_scale", True) for owner in (engine.optimizer, _scaler(engine)))


def _divides_by_unapplied_scale(engine: Any) -> bool:
    import deepspeed

    if not Release.recorded(deepspeed.__version__).since(release.UNSCALED_STAGE_0):
        return False
    return bool(engine.fp16_enabled() and engine.zero_optimization_stage() == 0)


def for_gradients_of(engine: Any, source: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """With moments of the size of this engine's gradients, which in fp16 at stage 0 depends on its loss scale."""
    saved = source.optimizer
    if saved is None or engine.optimizer is None:
        return source
    if not _divides_by_unapplied_scale(engine):
        return moment_scale.rescaled(source, unscaled_target=False)
    own_scale = _scaler(engine).cur_scale
    if saved.loss_scale and (_takes_scale(engine, saved.loss_scale) or saved.loss_scale.value == own_scale):
        return moment_scale.rescaled(source, unscaled_target=True)
    # The job keeps its own scale. So: to the true size, as under ZeRO, and from there to the job's.
    true = moment_scale.rescaled(source, unscaled_target=False).with_native(zero_stage=1)
    static = replace(saved, loss_scale=LossScale(own_scale, dynamic=False))
    fitted = moment_scale.rescaled(replace(true, optimizer=static), unscaled_target=True)
    return fitted.with_native(zero_stage=source.native.zero_stage)


def never_saved(model: LiveModel, source: DeepSpeedCheckpoint) -> list[Loss]:
    """The state that this job has and the checkpoint lacks."""
    lacking = []
    if source.optimizer is None and any(entry.kind == Kind.TRAINABLE for entry in model.entries.values()):
        lacking.append("The checkpoint has no optimizer state, so the job keeps the moments that it has.")
    at_start = run_state.step_of(source.native.run) == 0
    if model.engine.lr_scheduler is not None and source.native.run.get("lr_scheduler") is None and not at_start:
        lacking.append("The checkpoint has no scheduler state, so the job's schedule stays where it is.")
    remedy = "To start a new run from its weights, pass weights_only=True."
    return [Loss(LossName.OPTIMIZER_STATE, what, remedy) for what in lacking]


def _assign(group: dict[str, Any], key: str, value: Any) -> None:
    if torch.is_tensor(group.get(key)):
        group[key].fill_(value)
    else:
        group[key] = value


def _usable(saved: Settings, group: dict[str, Any]) -> Settings:
    keys = (key for key in saved if key not in _OWN_KEYS and (key in group or key == "initial_lr"))
    return {key: saved[key].value if isinstance(saved[key], Scalar) else materialised(saved[key]) for key in keys}


def plan(changes: Changes, source: DeepSpeedCheckpoint, matched: Mapping[str, str]) -> Updates:
    """Decides everything first. Moments that the checkpoint lacks are staged as zeros."""
    assert source.optimizer
    model, counts, settings = changes.model, steps.optimizer_steps(source), source.settings_by_name()
    updates = Updates(model.engine, source.optimizer.loss_scale)
    buffers = list(dict.fromkeys(local.buffer for local in model.local.values() if local.buffer))
    survivors: dict[int, list[str]] = {}  # by group, under the checkpoint's names
    for buffer in buffers:
        own = [matched[name] for name in buffer.names if name in matched]
        survivors.setdefault(id(buffer.group), []).extend(n for n in own if MASTER in source.parameters[n].states)
    for buffer in buffers:
        in_group = survivors[id(buffer.group)]
        own = [matched[name] for name in buffer.names if matched.get(name) in in_group] or in_group[:1]
        moments = list(dict.fromkeys(state for name in own for state in source.parameters[name].moments))
        expected = buffer.moments or (["exp_avg"] if "betas" in buffer.group else [])
        if moments and (not set(expected) <= set(moments) or (buffer.moments and set(moments) != set(expected))):
            raise CheckpointError(
                f"The checkpoint's optimizer keeps {', '.join(moments)}, and this job's {', '.join(expected)}. "
                "Use the same optimizer, or pass weights_only=True."
            )
        if len(found := {counts[name] for name in own if name in counts}) > 1:
            raise CheckpointError(f"One buffer would hold parameters of steps {sorted(found)}. Pass weights_only=True.")
        scalars = {key: scalar.value for key, scalar in source.parameters[own[0]].scalars.items()} if own else {}
        scalars |= {"step": found.pop()} if found else {"step": 0} if "step" in buffer.entry else {}
        if moments or buffer.entry:
            updates.entries.append((buffer, moments, {k: v for k, v in scalars.items() if v is not None}))
        for name in buffer.names:
            for state in {*moments, *buffer.moments}:
                changes.parts.setdefault((name, state), None)
    for group in {id(buffer.group): buffer.group for buffer in buffers}.values():
        options = [_usable(settings.get(name) or {}, group) for name in survivors[id(group)]]
        shared = {
            key: value for key, value in (options or [{}])[0].items() if all(o.get(key) == value for o in options)
        }
        updates.settings.append((group, shared))
        if mixed := sorted({key for option in options for key in option} - set(shared)):
            what = f"A group holds parameters that were saved with different {', '.join(mixed)}, and keeps its own."
            updates.losses.append(Loss(LossName.OPTIMIZER_STATE, what, "Group the parameters as the saved run did."))
        elif not options:
            updates.notes.append("A group holds only new parameters. It keeps its own settings, and starts at step 0.")
    return updates


def progress(engine: Any, state: dict[str, Any]) -> None:
    """Restores the schedules and counters. The scheduler comes first, since it may refuse."""
    if engine.lr_scheduler is not None and state.get("lr_scheduler") is not None:
        engine.lr_scheduler.load_state_dict(materialised(state["lr_scheduler"]))
    if state.get("random_ltd") and engine.random_ltd_enabled():
        engine.random_ltd_scheduler.load_state_dict(materialised(state["random_ltd"]))
    if state.get("data_sampler") and engine.training_dataloader is not None and engine.curriculum_learning_enabled():
        engine.training_dataloader.data_sampler.load_state_dict(materialised(state["data_sampler"]))
    for key in ("global_steps", "global_samples", "skipped_steps"):
        if key in state:
            setattr(engine, key, state[key])
