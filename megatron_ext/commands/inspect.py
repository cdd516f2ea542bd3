"""inspect: what a checkpoint is, what it can become, and what is odd about it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from megatron_ext.commands import arguments, printed, reading
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, well_formed
from megatron_ext.core.notes import Note
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import Kind
from megatron_ext.formats import registry
from megatron_ext.formats.description import Description, Fit, StageSummary, finite_number
from megatron_ext.options import PathLike, ReadOptions, check
from megatron_ext.storage import folders
from megatron_ext.trainers import run_summary
from megatron_ext.trainers.run_summary import RunSummary
from megatron_ext.transforms import masters, replicas, tensor_parallel, whole_model
from megatron_ext.wording import sentences
from megatron_ext.wording.drifts import Drifts

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Writer(TypedDict):
    """The programs that saved the checkpoint, as far as it tells."""

    deepspeed: str | None  # the release
    trainer: str | None
    backend: str | None  # what saved it, if that was not DeepSpeed


class GroupSummary(TypedDict):
    """One of the optimizer's parameter groups."""

    lr: float | None
    weight_decay: float | None


class OptimizerSummary(TypedDict):
    """The optimizer, without its tensors."""

    wrapper: str | None  # the class that the trainer put around it
    states: list[str]  # the names of its moments
    bits: int | None  # 8 if any of them is kept in blocks of 8-bit codes
    step: int | None
    loss_scale: float | None
    groups: list[GroupSummary]


class Sizes(TypedDict):
    """How large the model and its files are."""

    tensors: int
    parameters: int  # elements, without those of buffers
    trainable_parameters: int
    files: int
    bytes: int
    bytes_per_gpu: int


@dataclass(frozen=True)
class Report:
    """What `inspect` has found. dataclasses.asdict gives what --json prints."""

    path: str
    format: str
    writer: Writer
    topology: dict[str, int]  # the degrees "tp", "pp", "dp" and "ep"
    zero_stage: int | None
    precision: str
    model: dict[str, Any]  # its "family", and whatever sizes are known
    step: int | None
    consumed_samples: float | None
    optimizer: OptimizerSummary | None
    sizes: Sizes
    stages: list[StageSummary]
    valid: dict[str, list[int]]  # the degrees that "tp", "pp" and "ep" can take
    warnings: list[str]
    fits: list[Fit] | None = None
    version: int = 1
    global_batch: int | None = None
    run: RunSummary | None = None

    def __repr__(self) -> str:
        return printed.report(self)


def _writer(checkpoint: Checkpoint, description: Description) -> Writer:
    trainer = checkpoint.trainer
    if trainer is None and checkpoint.wrapper:
        trainer = checkpoint.wrapper.value
    return Writer(deepspeed=description.deepspeed_release, trainer=trainer, backend=description.backend)


def _group(group: Group) -> GroupSummary:
    settings = group.settings or {}
    return GroupSummary(lr=finite_number(settings.get("lr")), weight_decay=finite_number(settings.get("weight_decay")))


def _optimizer(checkpoint: Checkpoint, description: Description) -> OptimizerSummary | None:
    if checkpoint.optimizer is None:
        return None
    moments = set()
    for parameter in checkpoint.parameters.values():
        moments.update(parameter.moments)
    loss_scale = checkpoint.optimizer.loss_scale
    groups_of_fullest_stage = max(checkpoint.groups, key=len, default=[])
    return OptimizerSummary(
        wrapper=description.optimizer_wrapper,
        states=sorted(moments),
        bits=8 if any(parameter.encodings for parameter in checkpoint.parameters.values()) else None,
        step=description.optimizer_step,
        loss_scale=finite_number(loss_scale.value) if loss_scale else None,
        groups=[_group(group) for group in groups_of_fullest_stage],
    )


def _sizes(checkpoint: Checkpoint, description: Description) -> Sizes:
    parameters = checkpoint.parameters.values()
    return Sizes(
        tensors=len(parameters),
        parameters=sum(parameter.numel for parameter in parameters if parameter.kind != Kind.BUFFER),
        trainable_parameters=sum(parameter.numel for parameter in parameters if parameter.kind == Kind.TRAINABLE),
        files=len(checkpoint.files),
        bytes=sum(folders.size_of(path) for path in checkpoint.files),
        bytes_per_gpu=description.bytes_per_gpu,
    )


def _notes_on_save(checkpoint: Checkpoint) -> list[Note]:
    """What reading has found: gaps, files of two saves, and other models."""
    notes = [*checkpoint.notes, *whole_model.missing_note(checkpoint)]
    notes += masters.mismatch_notes(checkpoint, checkpoint.mismatched)
    for fault in registry.format_of(checkpoint).faults(checkpoint):
        notes.append(fault.why)
    if checkpoint.other_engines:
        notes.append(Note.of("inspect-other-models", tags=checkpoint.other_engines))
    return notes


def _notes_on_tensors(checkpoint: Checkpoint) -> list[Note]:
    """What would stand in the way of another TP degree."""
    notes = []
    if drifts := replicas.sampled_drifts(checkpoint):
        notes.append(Note.of("replicas-differ", drifts=Drifts(drifts)))
    reasons_by_name = tensor_parallel.without_rule(checkpoint)
    could_use_tp = checkpoint.trainer is not None or checkpoint.topology.tp > 1
    if reasons_by_name and could_use_tp:
        first_reason = next(iter(reasons_by_name.values()))
        notes.append(Note.of("inspect-no-rule", names=list(reasons_by_name), reason=first_reason))
    return notes


def _notes_on_optimizer(checkpoint: Checkpoint) -> list[Note]:
    """The gravest thing that its state lacks, if it lacks any."""
    if checkpoint.optimizer is None:
        return [] if checkpoint.unusable_optimizer else [Note.of("only-weights-saved")]
    if checkpoint.optimizer.obstacle:
        return [checkpoint.optimizer.obstacle]
    for groups in checkpoint.groups:
        if any(group.settings is None for group in groups):
            return [Note.of("inspect-no-group-settings")]
    return []


def _warnings(checkpoint: Checkpoint, description: Description) -> list[str]:
    return [
        *map(sentences.sentence, _notes_on_save(checkpoint)),
        *reading.loss_notes(checkpoint),
        *map(sentences.sentence, _notes_on_tensors(checkpoint)),
        *map(sentences.sentence, _notes_on_optimizer(checkpoint)),
        *map(sentences.sentence, description.oddities),
    ]


def inspect(checkpoint: PathLike, *, gpus: int | None = None, **options: Unpack[ReadOptions]) -> Report:
    """Describes a checkpoint, from its index and samples of its data. With `gpus`, lists the topologies for them."""
    check(options, ReadOptions)
    arguments.check({"gpus": gpus})
    if gpus is not None and gpus < 1:
        raise CheckpointError(f"--gpus must be 1 or more, not {gpus}.")
    source = reading.read(checkpoint, options)
    with well_formed(source.location.folder):
        description = registry.format_of(source).describe(source, gpus)
        return Report(
            path=str(source.location.folder),
            format=source.format if source.is_run else registry.STATE_DICT,
            writer=_writer(source, description),
            topology=asdict(source.topology),
            zero_stage=description.zero_stage,
            precision=source.dtype.name,
            model=description.model,
            step=source.progress.step,
            consumed_samples=description.consumed_samples,
            optimizer=_optimizer(source, description),
            sizes=_sizes(source, description),
            stages=description.stages,
            valid=description.valid_degrees,
            warnings=_warnings(source, description),
            fits=description.fits,
            global_batch=source.progress.global_batch,
            run=run_summary.summary(source),
        )
