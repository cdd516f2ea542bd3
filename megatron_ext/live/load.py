"""Loads any supported checkpoint, of any topology, straight into a running engine."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist

from megatron_ext.commands import arguments, reading
from megatron_ext.core import losses
from megatron_ext.core.dtypes import BY_NAME
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import flat_boxes
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter
from megatron_ext.core.placement import Opaque, Placement, Replicated
from megatron_ext.core.tensors import Tensor, Value, cast, merge, shard
from megatron_ext.engine import measure
from megatron_ext.engine.checksums import Spans
from megatron_ext.engine.reader import Reader, Stamp
from megatron_ext.formats.deepspeed import neutral, run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import optimizer, padding, rank_state
from megatron_ext.formats.deepspeed.target.run_state_writer import restate
from megatron_ext.formats.protocol import KeptRanks
from megatron_ext.live import restore, unmatched
from megatron_ext.live.collectives import agreed, from_all
from megatron_ext.live.engine import tied_layers
from megatron_ext.live.model import Arguments, Changes, LiveModel
from megatron_ext.live.objects import materialised, to_torch
from megatron_ext.live.unmatched import Allowed
from megatron_ext.options import MergeOptions, PathLike
from megatron_ext.transforms import optimizer_state, rename, replicas, vocabulary
from megatron_ext.wording import sentences

log = logging.getLogger("megatron_ext")


@dataclass(frozen=True)
class LoadReport:
    loaded: list[str]  # by the model's names
    missing: list[str]  # in the model and not in the checkpoint: left as they were
    unused: list[str]  # in the checkpoint and not in the model, by the checkpoint's names
    new_moments: list[str]  # trainable with no saved moments: zero, under the step count of their group
    step: int | None
    client_state: dict[str, Any] = field(repr=False)
    notes: list[str] = field(default_factory=list)


def _match(model: LiveModel, checkpoint: DeepSpeedCheckpoint, changes: Mapping[str, str]) -> dict[str, str]:
    """The checkpoint's parameter for each of the model's: renamed, as it is, or as another trainer names it."""
    names = {**{name: name for name in checkpoint.parameters}, **checkpoint.aliases}
    new_name = rename.by_prefix(changes, names)
    spelling = model.model.naming if model.model else None
    saved = checkpoint.native.model.naming if checkpoint.native.model else None
    offered: dict[str, str] = {}  # by any of the model's names, aliases too
    for name, own in names.items():
        canonical = saved.canonical(name) if saved else None
        options = [spelling.spell(canonical)] if spelling and canonical else [new_name(name), name]
        found = next((option for option in options if option in model.entries or option in model.aliases), None)
        if found and own in checkpoint.parameters and offered.setdefault(found, own) != own:
            raise CheckpointError(
                f"Both {offered[found]} and {name} would be loaded into {found}. Change the prefixes."
            )
    matched = {model.aliases[name]: own for name, own in offered.items() if name in model.aliases} | offered
    for in_file, name in tied_layers(model.engine).items():  # only the optimizer names them, and not if frozen
        if in_file in checkpoint.parameters and in_file not in matched:
            matched.setdefault(name, in_file)
    return {name: matched[name] for name in model.entries if name in matched}


def _padded_as(model: LiveModel, checkpoint: DeepSpeedCheckpoint, matched: dict[str, str]) -> DeepSpeedCheckpoint:
    for name, own in matched.items():
        parameter = checkpoint.parameters[own]
        if vocabulary.is_vocabulary(parameter) and getattr(parameter.placement, "dim", 0) == 0:
            rows = sum(shape[0] for shape in model.entries[name].shapes.values())
            return padding.repad(checkpoint, model.tp, rows, None)
    return checkpoint


def _shard(model: LiveModel, name: str, parameter: Parameter, state: str) -> Tensor:
    """This TP rank's tensor. The job's own rule comes first, since it may fuse the parts in another order."""
    saved, live, place = parameter.placement, model.known_placement(name), (model.tp_rank, model.tp)
    value, shape = parameter.value(state), model.entries[name].shapes[model.tp_rank]
    options: list[tuple[Value, Placement]] = (
        [(value, live)] if live.parts == saved.parts and not isinstance(live, Opaque) else []
    )
    options += [(value, saved)] if not saved.obstacle(model.tp) else []
    if not saved.obstacle(1) and not live.obstacle(1) and saved.shard_shape(0, 1) == live.shard_shape(0, 1):
        options.append((merge(live, [parameter.whole(state)]), live))
    if not saved.obstacle(1) and saved.shard_shape(0, 1) == shape and not isinstance(live, Opaque):
        options.append(({"": parameter.whole(state)}, Replicated(shape)))
    for own, placement in options:
        if placement.shard_shape(*place) == shape:
            return shard(own, placement, *place)
    found = saved.obstacle(model.tp) or f"the checkpoint's is {list(saved.shard_shape(*place))}"
    raise CheckpointError(f"{name} is {list(shape)} on a rank of this job, and {found}. Nothing was changed.")


def _read_part(tensor: Tensor, start: int, stop: int, reader: Reader) -> torch.Tensor:
    array, position = np.empty(stop - start, tensor.dtype), 0
    for box in (window for piece in flat_boxes(tensor.shape, start, stop) for window in measure.windows(piece)):
        reader.recycle()
        tensor.read(reader, box, array[position : position + box.numel].reshape(box.shape))
        position += box.numel
    return to_torch(array)


def _stage(changes: Changes, name: str, parameter: Parameter, with_moments: bool, reader: Reader) -> None:
    model = changes.model
    local, dtype = model.local[name], BY_NAME[str(model.entries[name].dtype).removeprefix("torch.")]
    origins = {WEIGHT: WEIGHT if parameter.dtype() == dtype else parameter.best}
    if local.buffer:
        origins |= {MASTER: parameter.best} | {state: state for state in parameter.moments if with_moments}
    for state, origin in origins.items():
        tensor = _shard(model, name, parameter, origin)
        tensor = cast(tensor, dtype, name) if state == WEIGHT else tensor
        changes.parts[name, state] = _read_part(tensor, *local.span(state), reader)


def _check_crcs(reader: Reader) -> None:
    """Each storage is checked by one rank, from the spans that all have read."""
    spans: Spans[Stamp] = Spans()
    for entries in from_all(reader.spans.drain()):
        for key, own in entries:
            spans.extend(key, own)
    with agreed():
        for key, own in sorted(spans.drain())[dist.get_rank() :: dist.get_world_size()]:
            reader.check(key, own)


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
    """Call it on every rank. Each reads its own part, and nothing changes unless all can.

    Unless `weights_only`, it also restores moments, step counts, loss scale, scheduler and each group's settings.
    Whatever it cannot restore is an error, unless `allow_missing`, `allow_unused` or `accept_loss` names it.
    """
    arguments.check({"weights_only": weights_only, "rename_prefix": rename_prefix})
    model = LiveModel(engine, args, rules, rules_serve_a_checkpoint=True)
    options: MergeOptions = {"tag": tag, "rules": rules, "replicas": replicas, "trust": trust, "check_crc": check_crc}
    changes = Changes(model)
    with Reader(16 * measure.WINDOW) as reader:
        with agreed():
            source, matched = _opened(model, checkpoint, options, rename_prefix or {}, weights_only)
            missing = [name for name in model.entries if name not in matched]
            used = set(matched.values())
            unused = [name for name in source.parameters if name not in used]
            source = source.losing(*unmatched.check_missing(model, missing, unused, allow_missing))
            unmatched.check_unused(model, source, unused, allow_unused)
            notes = [*map(sentences.sentence, source.notes), *sentences.refuse_unaccepted(source.losses, accept_loss)]
            resumes = not weights_only and source.optimizer is not None
            for name, own in matched.items():
                if name in model.local:
                    _stage(changes, name, source.parameters[own], resumes, reader)
            updates = restore.plan(changes, source, matched) if resumes else None
            if updates:
                notes += [*updates.notes, *sentences.refuse_unaccepted(updates.losses, accept_loss)]
            state = source.native.ranks.get((model.stage, model.tp_rank), [source.native.run])[0]
            client = materialised({k: v for k, v in state.items() if k not in run_state.ENGINE_KEYS})
        _check_crcs(reader)
    if not weights_only:
        with agreed():
            restore.progress(model.engine, state)
    if updates:
        updates.apply()
    changes.commit()
    notes = list(dict.fromkeys(note for own in from_all(notes) for note in own))
    for note in notes if dist.get_rank() == 0 else ():
        log.warning(note)
    trained = [name for name, entry in model.entries.items() if entry.kind == Kind.TRAINABLE]
    fresh = [n for n in trained if resumes and (n not in matched or MASTER not in source.parameters[matched[n]].states)]
    return LoadReport(list(matched), missing, unused, fresh, run_state.step_of(state), client, notes)


def _with_optimizer_state(model: LiveModel, source: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """With moments and settings as this job needs them, and with what it cannot get back recorded as lost."""
    source = optimizer.with_settings(optimizer_state.carried_over(source), None)
    source = restore.for_gradients_of(model.engine, source)
    return source.losing(*restore.never_saved(model, source))


def _with_run_state_for(
    model: LiveModel, source: DeepSpeedCheckpoint, padded: DeepSpeedCheckpoint
) -> DeepSpeedCheckpoint:
    """With a client state for each of the job's TP ranks and stages, so that none shares another's dropout stream."""
    pp = model.engine.num_stages if model.engine.pipeline_parallelism else 1
    topology = replace(source.topology, tp=model.tp, pp=pp)
    if topology == source.topology:
        return padded
    return restate(source, replace(padded, topology=topology).with_native(stages=[]))


def _as_this_job(model: LiveModel, source: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The source with the running job's degrees and ZeRO stage."""
    pp = model.engine.num_stages if model.engine.pipeline_parallelism else 1
    topology = replace(source.topology, tp=model.tp, pp=pp, dp=dist.get_world_size() // (model.tp * pp))
    return replace(source, topology=topology).with_native(zero_stage=int(model.engine.zero_optimization_stage()))


def _on_dp_rank(source: DeepSpeedCheckpoint, dp_rank: int, policy: str | None) -> DeepSpeedCheckpoint:
    """With the client state that this rank of stage 3 saved and, unless they are to agree, its own buffers."""
    ranks = {rank: [states[dp_rank % len(states)]] for rank, states in source.native.ranks.items()}
    parameters = dict(source.parameters)
    for name, parameter in source.parameters.items():
        if parameter.by_dp_rank and policy is None:
            parameters[name] = replace(parameter.with_values({WEIGHT: parameter.weight_on(dp_rank)}), by_dp_rank=False)
    return replace(source, parameters=parameters).with_native(ranks=ranks)


def _opened(
    model: LiveModel, path: PathLike, options: MergeOptions, changes: Mapping[str, str], weights_only: bool
) -> tuple[DeepSpeedCheckpoint, dict[str, str]]:
    source = neutral.as_deepspeed(reading.read(path, options, other_names=model.entries))
    if source.optimizer and source.optimizer.obstacle and not weights_only:
        raise CheckpointError(f"{sentences.sentence(source.optimizer.obstacle)} So does weights_only=True.")
    matched = _match(model, source, changes)
    kept = KeptRanks(tp=source.topology.tp == model.tp)
    job = _as_this_job(model, source)
    if not weights_only:
        source = source.losing(*rank_state.client_state_losses(source, job))
    if job.topology == source.topology and job.native.zero_stage == source.native.zero_stage == 3:
        source = _on_dp_rank(source, dist.get_rank(model.engine.optimizer.dp_process_group), options.get("replicas"))
    source = replicas.divide_sums(reading.merged(source, options, kept, moments=not weights_only), model.tp)
    if objects := source.native.modules.objects:
        what = f"Only tensors are restored, so the model would keep its present {some(objects)}."
        source = source.losing(Loss(LossName.FROZEN_WEIGHTS, what, "Use reshape and DeepSpeed's own load."))
    if weights_only:
        return _padded_as(model, source, matched), matched
    source = _with_optimizer_state(model, source)
    return _with_run_state_for(model, source, _padded_as(model, source, matched)), matched
