"""Loads any supported checkpoint, of any topology, straight into a running engine."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist

from megatron_ext import measure, patterns
from megatron_ext.commands import reading
from megatron_ext.commands.options import MergeOptions, PathLike
from megatron_ext.containers.checksums import Spans
from megatron_ext.containers.reader import Reader, Stamp
from megatron_ext.dtypes import BY_NAME
from megatron_ext.errors import CheckpointError, some
from megatron_ext.formats import run_state
from megatron_ext.formats.checkpoint import MASTER, WEIGHT, Checkpoint, Kind, Parameter
from megatron_ext.geometry import flat_boxes
from megatron_ext.live import restore
from megatron_ext.live.engine import tied_layers
from megatron_ext.live.model import Arguments, Changes, LiveModel
from megatron_ext.live.objects import materialised, to_torch
from megatron_ext.live.together import agreed, from_all
from megatron_ext.placement import Opaque, Placement, Replicated
from megatron_ext.tensors import Tensor, Value, cast, merge, shard
from megatron_ext.transforms import optimizer, rename, replicas, vocabulary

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


def _match(model: LiveModel, checkpoint: Checkpoint, changes: Mapping[str, str]) -> dict[str, str]:
    """The checkpoint's parameter for each of the model's: renamed, as it is, or as another trainer names it."""
    names = {**{name: name for name in checkpoint.parameters}, **checkpoint.aliases}
    new_name = rename.by_prefix(changes, names)
    spelling, saved = (owner.model.naming if owner.model else None for owner in (model, checkpoint))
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


def _padded_as(model: LiveModel, checkpoint: Checkpoint, matched: dict[str, str]) -> Checkpoint:
    for name, own in matched.items():
        parameter = checkpoint.parameters[own]
        if vocabulary.is_vocabulary(parameter) and getattr(parameter.placement, "dim", 0) == 0:
            rows = sum(shape[0] for shape in model.entries[name].shapes.values())
            return vocabulary.repad(checkpoint, model.tp, rows, None)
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


def _refuse_missing(
    model: LiveModel, missing: list[str], unused: list[str], allowed: bool | str | Sequence[str]
) -> None:
    excused = [".*"] if allowed is True else [allowed] if isinstance(allowed, str) else allowed or []
    lacking = [
        name
        for name in missing
        if model.entries[name].kind == Kind.TRAINABLE
        and not any(name == p or patterns.matches(p, name) for p in excused)
    ]
    if lacking:
        spare = f" It has {some(unused)}, which matched nothing: see rename_prefix=." if unused else ""
        raise CheckpointError(
            f"The checkpoint lacks the trainable {some(lacking)}.{spare} If they are new, list them in "
            "allow_missing=. Nothing was changed."
        )


def load_checkpoint(
    engine: Any,
    checkpoint: PathLike,
    tag: str | None = None,
    *,
    rename_prefix: Mapping[str, str] | None = None,
    allow_missing: bool | str | Sequence[str] = False,
    weights_only: bool = False,
    replicas: Literal["average", "first"] | None = None,
    trust: Literal["masters", "weights"] | None = None,
    check_crc: bool = True,
    args: Arguments = None,
    rules: PathLike | None = None,
) -> LoadReport:
    """Call it on every rank. Each reads its own part, and nothing changes unless all can.

    Unless `weights_only`, it also restores moments, step counts, loss scale, scheduler and each group's settings.
    """
    model = LiveModel(engine, args, rules)
    options: MergeOptions = {"tag": tag, "rules": rules, "replicas": replicas, "trust": trust, "check_crc": check_crc}
    changes = Changes(model)
    with Reader(16 * measure.WINDOW) as reader:
        with agreed():
            source, matched = _opened(model, checkpoint, options, rename_prefix or {}, weights_only)
            missing = [name for name in model.entries if name not in matched]
            used = set(matched.values())
            unused = [name for name in source.parameters if name not in used]
            _refuse_missing(model, missing, unused, allow_missing)
            resumes = not weights_only and source.optimizer is not None
            for name, own in matched.items():
                if name in model.local:
                    _stage(changes, name, source.parameters[own], resumes, reader)
            updates = restore.plan(changes, source, matched) if resumes else None
            state = source.ranks.get((model.stage, model.tp_rank), [source.run])[0]
            client = materialised({k: v for k, v in state.items() if k not in run_state.ENGINE_KEYS})
        _check_crcs(reader)
    notes = [*source.notes, *(updates.notes if updates else ())]
    if not weights_only:
        with agreed():
            notes += restore.progress(model.engine, state)
    if updates:
        updates.apply()
    changes.commit()
    if stale := [name for name in missing if model.entries[name].kind != Kind.TRAINABLE]:
        notes.append(
            f"The checkpoint lacks the frozen weights or buffers {some(stale)}. They keep their present values."
        )
    notes = list(dict.fromkeys(note for own in from_all(notes) for note in own))
    for note in notes if dist.get_rank() == 0 else ():
        log.warning(note)
    trained = [name for name, entry in model.entries.items() if entry.kind == Kind.TRAINABLE]
    fresh = [n for n in trained if resumes and (n not in matched or MASTER not in source.parameters[matched[n]].copies)]
    return LoadReport(list(matched), missing, unused, fresh, run_state.step_of(state), client, notes)


def _opened(
    model: LiveModel, path: PathLike, options: MergeOptions, changes: Mapping[str, str], weights_only: bool
) -> tuple[Checkpoint, dict[str, str]]:
    source = reading.read(path, options)
    if source.optimizer and source.optimizer.obstacle and not weights_only:
        raise CheckpointError(f"{source.optimizer.obstacle} So does weights_only=True.")
    matched = _match(model, source, changes)
    apart = list(source.parameters) if source.topology.tp == model.tp else []
    source = replicas.divide_sums(reading.merged(source, options, apart, moments=not weights_only), model.tp)
    source = source if weights_only else optimizer.with_settings(source, None)
    return _padded_as(model, source, matched), matched
