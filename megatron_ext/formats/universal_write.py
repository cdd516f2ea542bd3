"""Lays out a universal checkpoint that DeepSpeed loads under stage 1, 2 and 3."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import cache
from typing import Any

from megatron_ext import release
from megatron_ext.containers import torch_write
from megatron_ext.containers.output import Output
from megatron_ext.containers.records import instance
from megatron_ext.dtypes import FLOAT32, DType, is_float
from megatron_ext.formats import folder, native_write, result_kinds, run_state, side_files, steps, universal_info
from megatron_ext.formats.checkpoint import MASTER, WEIGHT, Checkpoint, Form, Group, Kind, Scalar, cast_value
from megatron_ext.formats.zero import loss_scale
from megatron_ext.formats.zero.read import INNER
from megatron_ext.formats.zero.write import RankWriter, saved_scalar, saved_settings
from megatron_ext.placement import Placement, Sliced
from megatron_ext.planner.plan import Plan, blank, check_name
from megatron_ext.release import Release

MANIFEST_VERSION = 1


def _hints(placement: Placement) -> dict[str, Any]:
    """How the loader is to cut the whole tensor. With none, it gives every rank all of it."""
    if not isinstance(placement, Sliced):
        return {}
    hints: dict[str, Any] = {"cat_dim": placement.dim}
    if placement.depends_on_tp and len({size for _, size in placement.sizes}) == 1:
        hints["param_n_sub_params"] = len(placement.sizes)
    elif placement.depends_on_tp:
        fields = universal_info.sub_param_shape(placement, [])
        hints = {"sub_param_shape": instance("deepspeed.checkpoint.universal_checkpoint", "SubparamShape", fields)}
    return hints | ({"vocab_tensor": True} if placement.role == "vocabulary" and placement.dim == 0 else {})


def _step(checkpoint: Checkpoint, name: str, count: int) -> Scalar:
    """As it was saved. A count from the group becomes a tensor, the one type that every Adam accepts."""
    return checkpoint.parameters[name].scalars.get("step", Scalar(count, FLOAT32))


def _tensor_file(placement: Placement, dtype: DType, rows: int | None) -> Output:
    hints, view = _hints(placement), blank(placement.shard_shape(0, 1), dtype)
    if rows and hints.get("vocab_tensor"):  # as DeepSpeed does it: the rest stays in the file
        view = replace(view, shape=(rows, *view.shape[1:]))
    return torch_write.archive({**hints, "param": view})


def _tensors(plan: Plan, checkpoint: Checkpoint, counts: dict[str, int], rows: int | None) -> None:
    tensor_file = cache(_tensor_file)  # most differ only in their data
    step_files: dict[tuple[Scalar, str], Output] = {}
    for name in (*checkpoint.parameters, *checkpoint.aliases):
        parameter = checkpoint.parameters.get(checkpoint.aliases.get(name, name))
        if parameter is None:
            continue
        check_name(name)
        values = {MASTER: parameter.value(parameter.best)}
        if parameter.best == WEIGHT and is_float(parameter.dtype()) and parameter.dtype().itemsize < 4:
            values[MASTER] = cast_value(values[MASTER], FLOAT32)
        if name in checkpoint.parameters:
            values |= {state: parameter.value(state) for state in parameter.moments}
        for state, value in values.items():
            check_name(f"{state}.pt")
            view = plan.shard(value, parameter.placement)
            file = tensor_file(parameter.placement, view.dtype, rows)
            plan.add(f"zero/{name}/{state}.pt", file.holding(view.storage))
        if name in counts:
            step = _step(checkpoint, name, counts[name])
            key = step, repr(step.value)  # 1 and 1.0 are equal, but are not saved alike
            if key not in step_files:
                step_files[key] = torch_write.archive(saved_scalar(step))
            plan.add(f"zero/{name}/step.pt", step_files[key])


def shared_settings(groups: list[Group]) -> tuple[dict[str, Any], list[str]]:
    """The settings that all groups have in common, and the keys of the rest."""
    settings = [group.settings or {} for group in groups] or [{}]
    keys = dict.fromkeys(key for own in settings for key in own)
    common = {
        key: settings[0][key]
        for key in keys
        if all(key in own and own[key] == settings[0].get(key) for own in settings)
    }
    return common, [key for key in keys if key not in common]


def _optimizer_state(checkpoint: Checkpoint, groups: list[Group], counts: dict[str, int]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    if optimizer := checkpoint.optimizer:
        if optimizer.scale:
            config = run_state.config_of(checkpoint.run)
            state |= loss_scale.as_object(optimizer.scale, config, Release.recorded(release.CURRENT))
        state |= optimizer.extras
    state["ds_version"] = checkpoint.release.text
    state["param_groups"] = [{**saved_settings(group.settings), "params": [i]} for i, group in enumerate(groups)]
    # Stage 3 gives group 0's settings to every group. It is shown only those that all groups share.
    first = next(iter(counts), None)
    state[INNER] = {
        "state": {0: {"step": saved_scalar(_step(checkpoint, first, counts[first])) if first else 0}},
        "param_groups": [
            {**saved_settings(shared_settings(groups)[0]), "params": [i]} for i in range(max(1, len(groups)))
        ],
    }
    return state


def _manifest(checkpoint: Checkpoint) -> str:
    """What the universal format has no place for. With it, converting back loses nothing."""
    tp, modules, optimizer = checkpoint.topology.tp, checkpoint.modules, checkpoint.optimizer
    tensors = {
        name: {
            "kind": parameter.kind.value,
            "dtype": parameter.dtype().name,
            "shapes": [parameter.placement.shard_shape(rank, tp) for rank in range(tp)],
            "states": [state for state in parameter.copies if state != WEIGHT],
        }
        for name, parameter in checkpoint.parameters.items()
    }
    manifest = {
        "version": MANIFEST_VERSION,
        "optimizer": optimizer and optimizer.form.value,
        "zero_stage": checkpoint.zero_stage,
        "layers": [[index, layer.prefix, layer.names] for index, layer in modules.layers.items()],
        "tp_in_layer_names": modules.tp_in_names,
        "experts": [[*key, expert.names] for key, expert in modules.experts.items()],
        "aliases": checkpoint.aliases,
        "unsaved": {name: dtype.name for name, dtype in checkpoint.placeholders.items()},
        "excluded": checkpoint.excluded,
        "tensors": tensors,
    }
    return json.dumps(manifest, separators=(",", ":")) + "\n"


def _model_files(plan: Plan, checkpoint: Checkpoint) -> None:
    """Always with param_shapes, and never with an optimizer inside."""
    optimizer = checkpoint.optimizer
    if optimizer and optimizer.form != Form.BF16:
        optimizer = replace(optimizer, form=Form.ZERO)
    ranks = {rank: [{**states[0], "param_shapes": None}] for rank, states in checkpoint.ranks.items()}
    plain = replace(checkpoint, optimizer=optimizer, zero_stage=1, ranks=ranks)
    for stage, tp_rank in ranks:
        state = native_write.model_files(RankWriter(plan, plain, stage, tp_rank), None)[0]
        plan.save(folder.model_file(stage * checkpoint.topology.tp + tp_rank), state)
        if module := checkpoint.modules.module:  # stage 3 looks for another name, and reads only the buffers
            hollow = native_write.placeholders(checkpoint)
            module = native_write.filled(plan, checkpoint, module, tp_rank, hollow)
            plan.save(folder.model_file(tp_rank, 0), {**state, "module": module})


def write(plan: Plan, checkpoint: Checkpoint, groups: list[Group], tag: str, vocabulary_rows: int | None) -> None:
    """`groups` are the optimizer's as a single stage would have them: the loader goes by position."""
    counts = steps.optimizer_steps(checkpoint) if checkpoint.optimizer else {}
    counts = {name: count for name, count in counts.items() if checkpoint.parameters[name].kind == Kind.TRAINABLE}
    _tensors(plan, checkpoint, counts, vocabulary_rows)
    plan.save("zero/optimizer_state.pt", _optimizer_state(checkpoint, groups, counts))
    _model_files(plan, checkpoint)
    plan.write(side_files.MANIFEST, _manifest(checkpoint))
    side_files.copy_tag_folder(plan, checkpoint, "")
    for path in side_files.in_save_directory(checkpoint.location):
        if path.name in ("config.json", "generation_config.json") and path.name not in plan.files:
            plan.copy_file(path.name, path)
    plan.beside["latest_universal"] = tag.encode()
    plan.replaces = result_kinds.universal_checkpoint
