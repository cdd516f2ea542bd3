"""Loads any supported checkpoint, of any topology, straight into a running engine."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import torch.distributed as dist

from megatron_ext.commands import arguments, reading
from megatron_ext.core import losses
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.parameter import Kind
from megatron_ext.formats import registry
from megatron_ext.formats.deepspeed import neutral, run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, SaveLayout
from megatron_ext.formats.deepspeed.target import adopted, special_state
from megatron_ext.live import for_job, read_parts, restore
from megatron_ext.live.changes import Changes
from megatron_ext.live.collectives import failing_together, from_all_ranks
from megatron_ext.live.matching import Allowed, Matching, check_missing, check_unused, match
from megatron_ext.live.model import Arguments, LiveModel
from megatron_ext.live.objects import materialised
from megatron_ext.options import MergeOptions, PathLike
from megatron_ext.wording import sentences

log = logging.getLogger("megatron_ext")


@dataclass(frozen=True)
class LoadReport:
    """What `load_checkpoint` did, and the trainer's own state that came with the checkpoint."""

    loaded: list[str]  # by the model's names
    missing: list[str]  # in the model and not in the checkpoint: left as they were
    unused: list[str]  # in the checkpoint and not in the model, by the checkpoint's names
    new_moments: list[str]  # trainable with no saved moments: zero, under the step count of their group
    step: int | None
    client_state: dict[str, Any] = field(repr=False)
    notes: list[str] = field(default_factory=list)


def load_checkpoint(
    engine: Any,
    checkpoint: PathLike,
    tag: str | None = None,
    *,
    rename_prefix: Mapping[str, str] | None = None,
    allow_missing: Allowed = False,
    allow_unused: Allowed = False,
    accept_loss: losses.AcceptedLosses = None,
    weights_only: bool = False,
    replicas: Literal["average", "first"] | None = None,
    trust: Literal["masters", "weights"] | None = None,
    check_crc: bool = True,
    args: Arguments = None,
    rules: PathLike | None = None,
) -> LoadReport:
    """Loads a checkpoint of any layout into the engine. Call it on every rank.

    Each rank reads its own part, and nothing changes unless all can. Unless `weights_only`, it also restores moments,
    step counts, loss scale, scheduler and each group's settings. Whatever it cannot restore is an error, unless
    `allow_missing`, `allow_unused` or `accept_loss` names it.
    """
    arguments.check({"weights_only": weights_only, "rename_prefix": rename_prefix})
    model = LiveModel(engine, args, rules, rules_serve_a_checkpoint=True)
    options: MergeOptions = {"tag": tag, "rules": rules, "replicas": replicas, "trust": trust, "check_crc": check_crc}

    # First all that can fail, while the engine stays as it is.
    changes = Changes(model)
    optimizer_updates = None
    with read_parts.new_reader() as reader:
        with failing_together():
            source = _read_index(model, checkpoint, options, weights_only)
            matching = match(model, source, rename_prefix or {})
            source = for_job.fitted(model, source, matching.saved_names, options, weights_only)
            source = source.losing(*check_missing(model, matching, allow_missing))
            check_unused(model, source, matching, allow_unused)
            notes = [sentences.sentence(note) for note in source.notes]
            notes.extend(sentences.refuse_unaccepted(source.losses, accept_loss))

            resumes_optimizer = not weights_only and source.optimizer is not None
            for name, saved_name in matching.saved_names.items():
                if name in model.local:
                    read_parts.stage(changes, name, source.parameters[saved_name], resumes_optimizer, reader)
            if resumes_optimizer:
                optimizer_updates = restore.plan_optimizer(changes, source, matching.saved_names)
                notes.extend(sentences.sentence(note) for note in optimizer_updates.notes)
                notes.extend(sentences.refuse_unaccepted(optimizer_updates.losses, accept_loss))

            model_file = _model_file_of_rank(model, source)
            client_state = _client_state(model_file)
        read_parts.check_crcs(reader)

    if not weights_only:
        with failing_together():
            restore.progress(model.engine, model_file)
    if optimizer_updates:
        optimizer_updates.apply()
    changes.commit()

    return LoadReport(
        loaded=list(matching.saved_names),
        missing=matching.missing,
        unused=matching.unused,
        new_moments=_without_saved_moments(model, source, matching) if resumes_optimizer else [],
        step=run_state.step_of(model_file),
        client_state=client_state,
        notes=_share_and_log(notes),
    )


def _read_index(model: LiveModel, path: PathLike, options: MergeOptions, weights_only: bool) -> DeepSpeedCheckpoint:
    source = reading.read(path, options, other_names=model.entries)
    if source.is_run and not isinstance(source.native, SaveLayout):
        source = adopted.as_save(registry.format_of(source).portable(source), {})
    source = neutral.as_deepspeed(source)
    if weights_only or source.optimizer is None:
        return source
    if source.optimizer.obstacle:
        raise CheckpointError(f"{sentences.sentence(source.optimizer.obstacle)} Or pass weights_only=True.")
    if optimizer := special_state.owner_of_own_layout(source):
        raise CheckpointError(
            f"The state of {optimizer} cannot be put into a running engine. Reshape the checkpoint for this job and "
            "use engine.load_checkpoint, or pass weights_only=True."
        )
    return source


def _model_file_of_rank(model: LiveModel, source: DeepSpeedCheckpoint) -> dict[str, Any]:
    """That of this pipeline stage and TP rank or, failing that, the first rank's."""
    model_files = source.native.ranks.get((model.stage, model.tp_rank))
    if model_files is None:
        return source.native.run
    return model_files[0]


def _client_state(model_file: dict[str, Any]) -> dict[str, Any]:
    saved = {key: value for key, value in model_file.items() if key not in run_state.ENGINE_KEYS}
    client_state: dict[str, Any] = materialised(saved)
    return client_state


def _without_saved_moments(model: LiveModel, source: DeepSpeedCheckpoint, matching: Matching) -> list[str]:
    trainable = [name for name, entry in model.entries.items() if entry.kind == Kind.TRAINABLE]
    return [name for name in trainable if not restore.was_trained(source, matching.saved_names.get(name))]


def _share_and_log(notes: list[str]) -> list[str]:
    """The notes of all ranks, each once. Rank 0 logs them."""
    all_notes = list(dict.fromkeys(chain.from_iterable(from_all_ranks(notes))))
    if dist.get_rank() == 0:
        for note in all_notes:
            log.warning(note)
    return all_notes
