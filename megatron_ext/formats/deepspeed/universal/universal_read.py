"""Reads a universal checkpoint, ours or DeepSpeed's.

DeepSpeed's converter joins shards by the trainer's patterns, which can be wrong: it scrambles the blocked QKV
layout. So a tensor is first cut back into the shards that it was joined from, and then merged by our rules.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.containers import torch_read
from megatron_ext.containers.records import Record
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.errors import DamagedError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.optimizer import Group, OptimizerState, Settings
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Replicas
from megatron_ext.core.placement import WHOLE, Opaque, Placement, Replicated
from megatron_ext.core.plan import check_name
from megatron_ext.core.tensors import Chain, Flat, InMemory, Stored, Tensor, Value, WeightedSum, merge, shard, with_rows
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed import assemble, belonging, native_read, weights
from megatron_ext.formats.deepspeed import ranks as rank_files
from megatron_ext.formats.deepspeed.experts import Experts, is_expert
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.layout import UNIVERSAL, DeepSpeedCheckpoint, SaveLayout, ZeroLayout
from megatron_ext.formats.deepspeed.ranks import Ranks, load_dict
from megatron_ext.formats.deepspeed.universal import universal_index, universal_info, universal_wrapper
from megatron_ext.formats.deepspeed.universal.universal_groups import ADAM_STATES, AMSGRAD_STATE, STAGE_SETTINGS
from megatron_ext.formats.deepspeed.universal.universal_index import Index
from megatron_ext.formats.deepspeed.zero import config, groups
from megatron_ext.formats.deepspeed.zero import read as zero_read
from megatron_ext.formats.protocol import Hints
from megatron_ext.models import rules
from megatron_ext.models.rules import MisfitError, Rule
from megatron_ext.storage import folders
from megatron_ext.transforms.vocabulary import mean_row as mean_row

_LOST_MAXIMUM = Loss(
    LossName.OPTIMIZER_STATE,
    f"The run used AMSGrad, and DeepSpeed's converter dropped {AMSGRAD_STATE}. It would restart from exp_avg_sq.",
    "Use the original save.",
)


def _joined_by(saved: dict[str, Any]) -> Rule | None:
    if isinstance(sub := saved.get("sub_param_shape"), Record):
        return universal_info.fused(sub.state["shape"], sub.state["partition_dim"])
    if "cat_dim" not in saved:
        return None
    dim, parts = saved["cat_dim"], saved.get("param_n_sub_params", 1)
    rule = universal_info.fused([parts] * (dim + 1), dim) if parts > 1 else replace(rules.COLUMN, dim=dim)
    return replace(rule, role="vocabulary" if "vocab_tensor" in saved else "")


def _shaped(view: View, shape: Shape, vocabulary: bool, is_master: bool) -> Tensor | None:
    if view.shape == shape:
        return Stored(view)
    if len(view.shape) == 1 and view.contiguous and view.numel == prod(shape):  # from stage 3, or a scalar
        return Flat(shape, view.dtype, Chain([view]))
    if not vocabulary or view.shape[1:] != shape[1:] or view.shape[:1] > shape[:1]:
        return None
    # The converter cuts the padding off with a view, so the trained rows are still in the file.
    if view.contiguous and view.offset == 0 and view.storage.nbytes == prod(shape) * view.dtype.itemsize:
        return Stored(replace(view, shape=shape))
    if not is_master:
        return with_rows(Stored(view), shape[0])
    mean = mean_row(Stored(view), view.shape[0]).astype(view.dtype)
    return with_rows(Stored(view), shape[0], InMemory(np.broadcast_to(mean, shape)))


def _share(saved: Any, ep_rank: int, ep: int) -> Any:
    """An expert's file, with only that EP rank's rows."""
    view = as_view(saved.get("param")) if isinstance(saved, dict) else None
    if view is None or not view.shape or ep == 1:
        return saved
    rows = view.shape[0] // ep
    offset = view.offset + ep_rank * rows * view.strides[0]
    return {**saved, "param": replace(view, offset=offset, shape=(rows, *view.shape[1:]))}


def _copies(saved: Any, placement: Placement, shapes: list[Shape], path: Path) -> list[Value]:
    saved = saved if isinstance(saved, dict) else {"param": saved}
    view, rule, tp = as_view(saved.get("param")), _joined_by(saved), len(shapes)
    try:
        joined = (
            rule.place(shapes)
            if rule
            else rules.REPLICATED.place(shapes)
            if isinstance(placement, Opaque)
            else placement
        )
    except MisfitError:
        joined = placement
    vocabulary = any(key.startswith("vocab_") for key in saved)
    whole = _shaped(view, joined.shard_shape(0, 1), vocabulary, path.stem == MASTER) if view else None
    if whole is None or (isinstance(joined, Opaque) and tp > 1):
        raise DamagedError(
            f"{path} does not hold a tensor of shape {list(joined.shard_shape(0, 1))}. Convert it again."
        )
    value = merge(joined, [whole])
    if joined == placement:
        return [value]
    return assemble.replicas(placement, [shard(value, joined, rank, tp) for rank in range(tp)])


def _parameter(
    name: str, index: Index, experts: Experts, placer: assemble.Placer, listing: Listing, hints: Hints
) -> tuple[Parameter, list[Path]]:
    check_name(name)
    entry = index.entries[name]
    ep_rank = next(rank for rank in range(index.ep) if experts.held([name], index.ep, rank))
    stored = experts.local(name, index.ep, ep_rank)
    root = listing.folder / "zero" / stored
    paths = {path.stem: path for path in folders.entries(root) if path.suffix == ".pt"} if root.is_dir() else {}
    wanted = [MASTER, *(ADAM_STATES if entry.states is None else entry.states)]
    listing.refuse_missing([f"zero/{stored}/{state}.pt" for state in dict.fromkeys(wanted) if state not in paths])
    files = {state: torch_read.load(paths[state], hints.check_crc) for state in dict.fromkeys([*wanted, *paths])}
    belonging.check_states(paths.values())
    step = zero_read.scalar(files.pop("step")) if "step" in files else None
    if is_expert(name):
        files = {state: _share(saved, ep_rank, index.ep) for state, saved in files.items()}
    placement = placer.place(name)
    if isinstance(placement, Opaque) and index.ours and len(entry.shapes) > 1:  # it was merged by a rules file
        rule = _joined_by(files[MASTER]) if entry.shapes[0] else None
        placement = (rule or rules.REPLICATED).place(entry.shapes)
    copies = {
        state: Replicas([_copies(saved, placement, entry.shapes, paths[state])]) for state, saved in files.items()
    }
    if isinstance(placement, Replicated) and placement.summed and index.addends > 1:
        copies[MASTER] = Replicas.of({WHOLE: WeightedSum([(index.addends, copies[MASTER].first[WHOLE])])})
    parameter = Parameter(entry.kind, placement, copies, {"step": step} if step else {}, placer.is_averaged(name))
    parameter = parameter.derived(WEIGHT, MASTER, entry.dtype)
    if entry.states is not None and MASTER not in entry.states:
        del parameter.states[MASTER]
    return parameter, list(paths.values())


def _is_decayed(group: Group, parameters: dict[str, Parameter]) -> bool:
    """Megatron decays its matrices and not its vectors."""
    return any(parameters[name].ndim > 1 for name in group.names)


def _settings_by_kind(decayed: bool, saved: list[Settings | None]) -> Settings | None:
    """For a Megatron stage whose groups are not those of the one stage that was saved."""
    if not saved or saved[0] is None or decayed:
        return saved[0] if saved else None
    if saved[-1] and not saved[-1].get("weight_decay"):
        return saved[-1]
    undecayed = {"weight_decay": 0.0, "wd_mult": 0.0, "name": "no_wd_no_scale_lr"}
    return {key: undecayed.get(key, value) for key, value in saved[0].items()}


def _settings(param_groups: Any) -> list[Settings | None]:
    return [settings or None for settings in zero_read.settings_of(param_groups)]


def _groups(
    state: dict[str, Any], ranks: Ranks, index: Index, parameters: dict[str, Parameter]
) -> tuple[list[list[Group]], list[Loss]]:
    """Each stage's groups, and a loss if their settings had to be guessed."""
    recorded = [weights.shape_lists(files[0].get("param_shapes")) for (_, t), files in ranks.states.items() if t == 0]
    stages = groups.from_shapes(recorded, ranks, {name: position for position, name in enumerate(parameters)})
    if ranks.stage3:  # param_shapes lists sub-groups
        lists = [group["params"] for group in state["param_groups"]]
        stages = [[Group(None, tuple(name for i in own for name in stages[0][i].names)) for own in lists]]
    saved = _settings(state["param_groups"])
    kinds = [[_is_decayed(group, parameters) for group in own] for own in stages]
    saved_kinds = next((own for own in kinds if len(own) == len(saved)), None)
    result, losses = [], []
    for stage, own in enumerate(stages):
        if STAGE_SETTINGS in state:
            settings = _settings(state[STAGE_SETTINGS][stage])
        elif len(own) == len(saved) and (index.weights.model is None or kinds[stage] == saved_kinds):
            settings = saved
        else:
            settings = [_settings_by_kind(decayed, saved) for decayed in kinds[stage]]
            if index.weights.model is None and any(saved):
                what = f"The optimizer's settings of pipeline stage {stage} were not kept, and must be guessed."
                losses.append(Loss(LossName.OPTIMIZER_STATE, what, "Use the original save."))
        result.append([replace(group, settings=given) for group, given in zip(own, settings, strict=True)])
    return result, losses


def _restart_maxima(parameters: dict[str, Parameter], stages: list[list[Group]]) -> list[Loss]:
    """DeepSpeed's converter drops AMSGrad's running maximum. The second moment is its nearest lower bound."""
    amsgrad = [group for own in stages for group in own if (group.settings or {}).get("amsgrad") is True]
    losses = []
    for name in (name for group in amsgrad for name in group.names):
        copies = parameters[name].states
        if "exp_avg_sq" in copies and AMSGRAD_STATE not in copies:
            parameters[name] = replace(parameters[name], states={**copies, AMSGRAD_STATE: copies["exp_avg_sq"]})
            losses = [_LOST_MAXIMUM]
    return losses


def read(location: Location, listing: Listing, hints: Hints) -> DeepSpeedCheckpoint:
    state_path = listing.folder / "zero" / "optimizer_state.pt"
    state = load_dict(state_path, hints)
    ranks = rank_files.read(listing, hints)
    index = universal_index.read(listing, ranks, state, hints)
    found = index.weights
    shapes = {name: [tensor.shape for tensor in shards] for name, shards in found.shards.items()}
    shapes |= {name: entry.shapes for name, entry in index.entries.items()}
    placer = assemble.Placer(ranks, found.model, hints.custom, shapes)
    parameters, files = {}, [*listing.paths, state_path]
    experts = Experts(index.entries)
    for name in dict.fromkeys([*found.order, *index.entries]):
        if name in index.entries:
            parameters[name], paths = _parameter(name, index, experts, placer, listing, hints)
            files += paths
        elif name in found.shards:
            placement, shards = placer.place(name), found.shards[name]
            kind = placer.untrained_kind(name, shards[0].dtype)
            parameters[name] = Parameter(kind, placement, {WEIGHT: Replicas([assemble.replicas(placement, shards)])})
    if (
        ranks.stage3
        and (step := zero_read.scalar(state[zero_read.INNER]["state"].get(0, {}).get("step")))
        and step.value is not None
    ):
        parameters = {
            n: replace(p, scalars={"step": step}) if p.kind == Kind.TRAINABLE else p for n, p in parameters.items()
        }
    if any(p.scalars for p in parameters.values()):
        listing.refuse_missing([f"zero/{n}/step.pt" for n, p in parameters.items() if p.moments and not p.scalars])
    stage_groups, losses = _groups(state, ranks, index, parameters)
    losses += _restart_maxima(parameters, stage_groups)
    optimizer, zero = None, ZeroLayout()
    if index.form:
        own_state = {key: value for key, value in state.items() if key != STAGE_SETTINGS}
        saved, settings = zero_read.start(index.form, own_state, []), config.zero_section(ranks)
        optimizer = OptimizerState(saved.scale, losses=tuple(losses))
        zero = ZeroLayout(
            index.form,
            saved.extras,
            round_robin=settings.get("round_robin_gradients") is True,
            aligned=settings.get("parameter_alignment") is True,
            sub_group_size=config.sub_group_size(ranks, []),
        )
    layout = SaveLayout(
        release=ranks.release,
        modules=found.modules,
        args=ranks.args,
        model=found.model,
        stages=native_read.stage_lists(
            found, ranks, [[n for group in own for n in group.names] for own in stage_groups]
        ),
        zero_stage=index.zero_stage,
        ranks=ranks.without_layout(),
        zero=zero,
    )
    return Checkpoint(
        native=layout,
        location=universal_wrapper.restored(location),
        format=UNIVERSAL,
        topology=replace(ranks.topology, ep=index.ep),
        parameters=parameters,
        aliases=found.aliases,
        groups=stage_groups,
        optimizer=optimizer,
        placeholders={name: dtype for name, dtype in found.placeholders.items() if name not in parameters},
        excluded=found.excluded,
        files=tuple(dict.fromkeys(files)),
    ).noting(*ranks.notes)
