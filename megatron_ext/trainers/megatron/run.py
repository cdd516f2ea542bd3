"""A run as all of Megatron's trainers conduct it: Adam, with weight decay on the matrices and on nothing else.

Their jobs form the optimizer's groups themselves. So a run from elsewhere must fit this, or lose something.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import FLOAT32, DType
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Settings
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, cast_value
from megatron_ext.core.tensors import Zeros
from megatron_ext.trainers import torch_optimizer
from megatron_ext.trainers.megatron import schedule
from megatron_ext.trainers.megatron.arguments import Arguments
from megatron_ext.trainers.megatron.schedule import Schedule
from megatron_ext.transforms import optimizer_state

# The arguments that mean the same to each trainer, and that describe neither the model nor the optimizer.
_SHARED_SETTINGS = ("seq_length", "attention_dropout", "hidden_dropout", "clip_grad", "seed", "tokenizer_type")
_SHARED_SWITCHES = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
RAMP = "rampup_batch_size"  # the first batch, its increment, and the samples after which it is whole
COUNTS = ("consumed_valid_samples", "train_iters", "train_samples")
_ADAM_KEYS = ("lr", "betas", "eps", "weight_decay")


def shared_settings(args: Mapping[str, Any]) -> dict[str, Any]:
    """Of a trainer's arguments, those that go along to another."""
    named = {**args, "clip_grad": args.get("gradient_clipping", args.get("clip_grad"))}  # DeepSpeed's word
    shared = {key: named[key] for key in (*_SHARED_SETTINGS, *COUNTS) if isinstance(named.get(key), (int, float, str))}
    return shared | {key: args[key] for key in (*_SHARED_SWITCHES, RAMP) if args.get(key)}


def add_flags(arguments: Arguments, settings: Mapping[str, Any]) -> None:
    """Those of the shared settings that a job is to be given. Each trainer has its own words for tokenizers."""
    arguments.add_all({key: settings.get(key) for key in _SHARED_SETTINGS if key != "tokenizer_type"})
    for key in filter(settings.get, _SHARED_SWITCHES):
        arguments.add_switch(key, True)


def has_dropout(settings: Mapping[str, Any]) -> bool:
    """Whether the run's generators matter."""
    return any(settings.get(key) for key in ("attention_dropout", "hidden_dropout", "moe_input_jitter_eps"))


def is_decayed(parameter: Parameter) -> bool:
    """Biases and norms are not."""
    return parameter.ndim > 1


@dataclass(frozen=True)
class Adam:
    """The optimizer of a run, without its tensors."""

    decayed: Settings  # the matrices' lr, betas, eps and weight_decay. The others' weight_decay is 0
    step: int
    schedule: Schedule  # if the source's is none of Megatron's: a constant one, which the job must override
    keeps_schedule: bool

    def settings(self, is_for_matrices: bool) -> Settings:
        """One of the two groups, as FusedAdam saves it."""
        weight_decay = self.decayed["weight_decay"] if is_for_matrices else 0.0
        return {**self.decayed, "weight_decay": weight_decay, "bias_correction": True, "step": self.step}

    def arguments(self) -> dict[str, Any]:
        """The trainer's arguments that describe it."""
        beta1, beta2 = self.decayed["betas"]
        rates = {"lr": self.schedule["max_lr"], "min_lr": self.schedule["min_lr"]}
        averages = {"adam_beta1": beta1, "adam_beta2": beta2, "adam_eps": self.decayed["eps"]}
        decay = {"weight_decay": self.schedule["end_wd"]}
        if self.keeps_schedule and self.schedule["wd_incr_style"] != "constant":  # the first step has the job's own
            decay |= {
                "start_weight_decay": self.schedule["start_wd"],
                "end_weight_decay": self.schedule["end_wd"],
                "weight_decay_incr_style": self.schedule["wd_incr_style"],
            }
        return rates | decay | averages


def _lost(code: str, **facts: object) -> Loss:
    return Loss(LossName.OPTIMIZER_STATE, Note.of(code, **facts))


def _is_adams(checkpoint: Checkpoint) -> bool:
    groups = checkpoint.groups[0]
    if any(group.settings is None for group in groups):
        raise CheckpointError(
            "Megatron restores the learning rate and other settings from the checkpoint, and this elastic save has "
            "none. Give them with --group-settings."
        )
    moments = {moment for parameter in checkpoint.parameters.values() for moment in parameter.moments}
    has_adams_settings = all(torch_optimizer.is_adam(group.settings or {}) for group in groups)
    return has_adams_settings and moments <= set(torch_optimizer.ADAM_MOMENTS)


def _misfits(checkpoint: Checkpoint, adam: Adam) -> list[Loss]:
    """What the job would do otherwise than the run did."""
    settings_by_name = checkpoint.settings_by_name()
    counts = torch_optimizer.step_counts(checkpoint)
    frozen = []
    regrouped = []
    for name, parameter in checkpoint.parameters.items():
        settings = settings_by_name.get(name)
        if parameter.kind != Kind.TRAINABLE or not settings:
            frozen.append(name)
            continue
        in_job = adam.settings(is_decayed(parameter))
        is_coupled = settings["weight_decay"] and settings.get("decoupled_weight_decay") is False
        differs = any(settings[key] != in_job[key] for key in _ADAM_KEYS) or counts.get(name, 0) != adam.step
        if differs or is_coupled or settings.get("maximize") or not settings.get("bias_correction", True):
            regrouped.append(name)

    losses = []
    if frozen:
        losses.append(_lost("megatron-trains-all", names=frozen))
    if regrouped:
        losses.append(_lost("megatron-forms-its-own-groups", names=regrouped, settings=adam.settings(True)))
    return losses


def _adam_of(checkpoint: Checkpoint) -> Adam:
    """With the settings of the group that has the most elements."""

    def numel(names: tuple[str, ...]) -> int:
        return sum(checkpoint.parameters[name].numel for name in names)

    settings = max(checkpoint.groups[0], key=lambda group: numel(group.names)).settings
    assert settings
    decayed = {key: settings[key] for key in _ADAM_KEYS}
    step = max(torch_optimizer.step_counts(checkpoint).values(), default=0)
    if schedule.is_megatrons(checkpoint.progress.scheduler):
        kept = checkpoint.progress.scheduler
        if kept["wd_incr_style"] == "constant":  # the job sets each group's from it, and the group's may be the user's
            kept = kept | dict.fromkeys(("start_wd", "end_wd"), decayed["weight_decay"])
        return Adam(decayed, step, kept, keeps_schedule=True)

    saved = checkpoint.progress.scheduler if isinstance(checkpoint.progress.scheduler, dict) else {}
    constant = {
        "max_lr": settings.get("initial_lr") or saved.get("start_lr") or settings["lr"],
        "min_lr": saved.get("min_lr", 0.0),
        "lr_warmup_steps": 0,
        "lr_decay_steps": 1,
        "lr_decay_style": "constant",
        "num_steps": checkpoint.progress.samples or 0,
    }
    return Adam(decayed, step, constant | schedule.constant_decay(decayed["weight_decay"]), keeps_schedule=False)


def _with_samples(checkpoint: Checkpoint) -> Checkpoint:
    """Megatron finds its place in the data and in the schedule by the samples that it has consumed."""
    progress = checkpoint.progress
    if progress.samples is not None:
        return checkpoint
    if progress.step is None or progress.global_batch is None:
        return checkpoint.losing(Loss(LossName.GLOBAL_BATCH, Note.of("megatron-counts-samples")))
    return replace(checkpoint, progress=replace(progress, samples=progress.step * progress.global_batch))


def _without_ramp(checkpoint: Checkpoint) -> Checkpoint:
    """The job is given one batch size, since Megatron-Core 0.21 has dropped the ramp."""
    if RAMP not in checkpoint.trainer_settings:
        return checkpoint
    ramp = [int(number) for number in checkpoint.trainer_settings[RAMP]]
    if (checkpoint.progress.samples or 0) < ramp[-1]:
        return checkpoint.losing(Loss(LossName.GLOBAL_BATCH, Note.of("batch-is-still-ramping-up", ramp=ramp)))
    return checkpoint.noting(Note.of("batch-was-ramped-up"))


def fitted(checkpoint: Checkpoint) -> tuple[Checkpoint, Adam | None]:
    """A portable run's optimizer, or None if only its weights can go along. What does not fit is recorded as lost."""
    if not checkpoint.is_run:
        return checkpoint, None
    checkpoint = optimizer_state.carried_over(checkpoint)
    if keys := list(checkpoint.client_state):
        checkpoint = checkpoint.losing(Loss(LossName.RANK_STATE, Note.of("client-state-has-no-place", keys=keys)))
    if checkpoint.optimizer is None or not checkpoint.groups:
        notes = [] if checkpoint.unusable_optimizer else [Note.of("only-weights-written")]
        return checkpoint.noting(*notes), None
    if not _is_adams(checkpoint):
        return torch_optimizer.left_behind(checkpoint, _lost("megatron-has-adam")), None

    checkpoint = _without_ramp(_with_samples(checkpoint))
    adam = _adam_of(checkpoint)
    checkpoint = checkpoint.losing(*_misfits(checkpoint, adam))
    if not adam.keeps_schedule:
        checkpoint = checkpoint.losing(Loss(LossName.SCHEDULER, Note.of("schedule-has-no-counterpart")))
    return checkpoint, adam


def trained(name: str, parameter: Parameter, dtype: DType, step: int) -> Parameter:
    """With a weight in the job's precision, and with the master and both moments in fp32. Missing moments are zero."""
    master = cast_value(parameter.value(parameter.best), FLOAT32)
    values = {WEIGHT: parameter.value(WEIGHT), MASTER: master}
    if parameter.dtype() != dtype:
        values[WEIGHT] = cast_value(parameter.value(parameter.best), dtype, name)
    for moment in torch_optimizer.ADAM_MOMENTS:
        if moment in parameter.states:
            values[moment] = cast_value(parameter.value(moment), FLOAT32)
        else:
            values[moment] = {part: Zeros(tensor.shape, FLOAT32) for part, tensor in master.items()}
    return torch_optimizer.with_count(Parameter(Kind.TRAINABLE, parameter.placement, {}).with_values(values), step)
