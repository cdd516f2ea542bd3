"""Lays out a save directory with one iteration: torch_dist, with the optimizer's state fully reshardable."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from megatron_ext.containers import torch_write
from megatron_ext.containers.dcp.write import FolderWriter
from megatron_ext.containers.records import Global, Record, instance, walk
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import FLOAT16, dtype_named
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, cast_value
from megatron_ext.core.placement import Sliced
from megatron_ext.core.plan import Plan, ResultKind
from megatron_ext.core.tensors import Merged, Tensor
from megatron_ext.formats.megatron_core import adopted, finding, job, keys, layout, model, optimizer
from megatron_ext.formats.megatron_core.job import Job
from megatron_ext.formats.megatron_core.layout import Args, CoreCheckpoint, CoreLayout, Sharding
from megatron_ext.formats.protocol import LaidOut, LaunchAdvice, Target
from megatron_ext.options import ConvertOptions
from megatron_ext.storage.files import copy_file
from megatron_ext.trainers import torch_optimizer
from megatron_ext.trainers.megatron import run
from megatron_ext.trainers.megatron.trainer_settings import needed
from megatron_ext.transforms import group_settings

_CHECKPOINT_VERSION = 3.0  # 3.1 differs only in the keys of buckets, which are not written
_METADATA = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_CONTENT = {
    layout.SHARDING_TYPE: Sharding.FULL.value,
    "distrib_optim_fully_reshardable_mem_efficient": False,
    "singleton_local_shards": False,
    "chained_optim_avoid_prefix": True,
}
_WITH_EXTRA_STATE = re.compile(r"(?P<module>.*(linear_\w+|layernorm))\.weight")
_NO_STATE = [None]  # an object is saved in a list

Stack = dict[tuple[int, ...], str]  # the parameters that share a key, by their positions in it


def _whole(parameter: Parameter, state: str) -> Tensor:
    value = parameter.value(state)
    if isinstance(value, Merged) and len(value.shards) == 1 and value.placement == parameter.placement:
        return value.shards[0]
    return parameter.whole(state)


def _grid(key: str, stack: Stack, checkpoint: CoreCheckpoint) -> tuple[int, ...]:
    """The sizes of the key's new axes. Refuses an edit that has left its layers or experts unlike."""
    grid = tuple(1 + max(numbers) for numbers in zip(*stack))
    kinds = set()
    for parameter in map(checkpoint.parameters.__getitem__, stack.values()):
        kinds.add((parameter.placement, *((state, parameter.dtype(state)) for state in parameter.states)))
    is_of_layers = checkpoint.native.stacks_layers and key.startswith("decoder.layers.")
    lacks_layers = is_of_layers and grid[0] != checkpoint.native.args.get("num_layers")
    if len(stack) != prod(grid) or len(kinds) > 1 or lacks_layers:
        raise CheckpointError(
            f"Megatron-Core keeps all layers and experts of {key} in one tensor, so they must be alike. Edit them all."
        )
    return grid


def _saved_keys(key: str, state: str, sharding: Sharding | None) -> list[str]:
    """Every key under which a job may look for one state. They share its bytes.

    That serves both kinds of layers and, for a run that has done without it, a job without the distributed optimizer.
    """
    model_keys = list(dict.fromkeys([key, keys.local_key(key)]))
    if state == WEIGHT:
        return model_keys
    words: Sequence[str] = [state]
    if state == MASTER:
        words = keys.MASTER_STATES if sharding == Sharding.PLAIN else keys.MASTER_STATES[:1]
    return [f"optimizer.state.{word}.{model_key}" for word in words for model_key in model_keys]


def _add_tensors(folder: FolderWriter, checkpoint: CoreCheckpoint, tp: int) -> None:
    native = checkpoint.native
    stacks: dict[str, Stack] = defaultdict(dict)
    for name in checkpoint.parameters:
        place = keys.place_of(name, native.stacks_layers)
        stacks[place.key][place.position] = name

    for key, stack in stacks.items():
        grid = _grid(key, stack, checkpoint)
        parameters = {position: checkpoint.parameters[name] for position, name in stack.items()}
        first = next(iter(parameters.values()))
        # A rank reads all of each chunk that it needs. Experts are small, and so many that the index matters more.
        is_cut_by_rows = isinstance(first.placement, Sliced) and first.placement.dim == 0 and ".experts." not in key
        for state in first.states:
            members = {position: _whole(parameter, state) for position, parameter in parameters.items()}
            for saved_key in _saved_keys(key, state, native.sharding):
                folder.add_stack(saved_key, grid, members, tp if is_cut_by_rows else 1)

        if module := _WITH_EXTRA_STATE.fullmatch(key):
            for position in stack:
                object_key = keys.object_key(f"{module['module']}.{keys.EXTRA_STATE}", position, grid)
                if object_key not in native.objects:
                    folder.add_blob((object_key,), _NO_STATE)


def _add_objects(folder: FolderWriter, native: CoreLayout, keeps_generators: bool) -> None:
    """A module's extra state is empty but for FP8's scales. A loader wants its key all the same."""
    has_scales = native.args.get("fp8") or native.args.get("fp4")
    for key, read in {**native.objects, **(native.generators if keeps_generators else {})}.items():
        is_empty = _WITH_EXTRA_STATE.match(key.replace(keys.EXTRA_STATE, "weight")) and not has_scales
        folder.add_blob((key,), _NO_STATE if is_empty else [read()])


def is_plain(value: Any) -> bool:
    """Whether every release can unpickle it. Megatron's own classes come and go."""
    for inner, _ in walk(value):
        if isinstance(inner, Record) or (isinstance(inner, Global) and inner.module != "torch"):
            return False
    return True


def _common(checkpoint: CoreCheckpoint, args: Args, its_job: Job) -> dict[str, Any]:
    for key in ("num_layers", "hidden_size"):  # the loader compares them
        needed(args, key)
    common = {
        "args": instance("argparse", "Namespace", {key: value for key, value in args.items() if is_plain(value)}),
        "checkpoint_version": _CHECKPOINT_VERSION,
        "iteration": checkpoint.progress.step or 0,
        "content_metadata": _CONTENT
        if checkpoint.native.stacks_layers
        else {**_CONTENT, "non_homogeneous_layers": True},
        **checkpoint.native.common,
    }
    if checkpoint.optimizer:
        step = max(torch_optimizer.step_counts(checkpoint).values(), default=0)
        common["optimizer"] = optimizer.common_entry(checkpoint, step, its_job.has_expert_optimizer)
    scheduler = checkpoint.progress.scheduler
    if checkpoint.optimizer and scheduler:
        common["opt_param_scheduler"] = {**scheduler, "num_steps": 0} if checkpoint.progress.restarted else scheduler
    return common


def _result_kind(files: Collection[str]) -> ResultKind:
    (name,) = {path.partition("/")[0] for path in files if "/" in path}
    return ResultKind(
        "save directory of Megatron-Core",
        finding.is_save_directory,
        own_files=rf"{name}/({finding.OWN_FILES})|latest_train_state\.pt",
        shadows="latest",
    )


def _in_precision(checkpoint: CoreCheckpoint, requested: str | None) -> CoreCheckpoint:
    if not requested or dtype_named(requested) == checkpoint.dtype:
        return checkpoint
    dtype = dtype_named(requested)
    parameters = dict(checkpoint.parameters)
    for name, parameter in checkpoint.parameters.items():
        if parameter.kind != Kind.BUFFER and parameter.dtype() == checkpoint.dtype:
            parameters[name] = parameter.with_values({WEIGHT: cast_value(parameter.value(parameter.best), dtype, name)})
    state = checkpoint.optimizer
    if state and dtype != FLOAT16:
        state = replace(state, loss_scale=None)
    return replace(checkpoint, parameters=parameters, optimizer=state)


def _notes(checkpoint: CoreCheckpoint, its_job: Job, keeps_generators: bool) -> list[Note]:
    notes = []
    if isinstance(problem := job.micro_batch(checkpoint, its_job), Note):
        notes.append(problem)
    if checkpoint.optimizer and run.has_dropout(checkpoint.native.args) and not keeps_generators:
        notes.append(Note.of("generators-start-anew"))
    if checkpoint.optimizer is None and not checkpoint.native.is_release:
        notes.append(Note.of("only-weights-written"))
    return notes


def _advice(checkpoint: CoreCheckpoint, its_job: Job, flags: list[str], path: Path) -> LaunchAdvice:
    gpus = its_job.topology.gpus
    lines = [f"Run pretrain_gpt.py on {gpus} GPU{'s' * (gpus > 1)}, with Megatron-Core 0.16 or later."]
    if checkpoint.native.is_release:
        lines.append("The job takes the weights, and starts at iteration 0 with its own optimizer settings.")
    if checkpoint.native.args.get("num_experts") and its_job.topology.tp > 1:
        lines.append("To train experts with TP, Megatron wants --sequence-parallel.")
    return LaunchAdvice(lines, [*flags, "--load", str(path)], its_job.topology, job.bytes_per_gpu(checkpoint, its_job))


def _as_own(source: Checkpoint, options: ConvertOptions) -> adopted.Adopted:
    if not isinstance(source.native, CoreLayout):
        return adopted.adopted(source, options)
    checkpoint = model.with_optimizer_carried_over(source, minds_groups=False)
    checkpoint = group_settings.with_given(checkpoint, options.get("group_settings"))
    return adopted.Adopted(_in_precision(checkpoint, options.get("dtype")), flags=[])


def lay_out(source: Checkpoint, target: Target[ConvertOptions]) -> LaidOut:
    """Plans the files for one of Megatron-Core's checkpoints, or for a portable one that is named by its roles."""
    checkpoint, flags = _as_own(source, target.options)
    native = checkpoint.native
    its_job = job.described_by(checkpoint, target.options)
    checkpoint = job.with_vocabulary_for(checkpoint, its_job.topology.tp, target.options)
    # Each release has its own keys for generators. So they go along only where they matter, and the job is the same.
    is_same_job = its_job.topology == checkpoint.topology and its_job.keeps_pipeline
    keeps_generators = bool(native.generators) and is_same_job and run.has_dropout(native.args)
    arguments = job.arguments_for(checkpoint, its_job, keeps_generators)

    step = checkpoint.progress.step or 0
    name = layout.RELEASE if native.is_release else finding.folder_name(step)
    plan = Plan(replaces=_result_kind)
    folder = FolderWriter(plan, f"{name}/", its_job.topology.gpus)
    _add_objects(folder, native, keeps_generators)
    _add_tensors(folder, checkpoint, its_job.topology.tp)
    folder.finish()
    torch_write.save(plan, f"{name}/{layout.COMMON}", _common(checkpoint, {**native.args, **arguments.saved}, its_job))
    plan.write(f"{name}/{layout.METADATA}", json.dumps(_METADATA))
    for side_name, path in checkpoint.side_files.items():
        if path in checkpoint.rewritten_files:
            plan.write(f"{name}/{side_name}", checkpoint.rewritten_files[path])
        else:
            copy_file(plan, f"{name}/{side_name}", path)
    plan.write(layout.TRACKER, layout.RELEASE if native.is_release else str(step))
    plan.markers += [f"{name}/{layout.METADATA}", layout.TRACKER]

    checkpoint = checkpoint.also_reading(*checkpoint.side_files.values())
    checkpoint = replace(checkpoint.noting(*_notes(checkpoint, its_job, keeps_generators)), topology=its_job.topology)
    return LaidOut(plan, checkpoint, _advice(checkpoint, its_job, flags + arguments.flags, target.path))
