"""Reads what engine.save_checkpoint writes."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint, Location
from megatron_ext.core.dtypes import FLOAT16, is_float
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.optimizer import OptimizerState
from megatron_ext.core.parameter import MASTER, WEIGHT, Kind, Parameter, Replicas
from megatron_ext.core.placement import Opaque, Replicated
from megatron_ext.core.tensors import Tensor, merge
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed import assemble, belonging, folder, release, stages, weights
from megatron_ext.formats.deepspeed import ranks as rank_files
from megatron_ext.formats.deepspeed.experts import Experts
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.layout import NATIVE, DeepSpeedCheckpoint, Form, SaveLayout, ZeroLayout
from megatron_ext.formats.deepspeed.ranks import Ranks, load_dict
from megatron_ext.formats.deepspeed.release import Release
from megatron_ext.formats.deepspeed.weights import TIED_MODULES, Shapes, Weights
from megatron_ext.formats.deepspeed.zero import config, groups, zenflow
from megatron_ext.formats.deepspeed.zero import read as zero_read
from megatron_ext.formats.deepspeed.zero.entry_names import Attached, Clues, attach
from megatron_ext.formats.deepspeed.zero.read import Saved
from megatron_ext.formats.protocol import Hints
from megatron_ext.models import module_state

Rank = tuple[int, int]  # pipeline stage and TP rank


def _optimizers(listing: Listing, ranks: Ranks, hints: Hints) -> dict[Rank, list[Saved]] | None:
    """Each rank's saved optimizer. Empty if there is none, and None if DeepSpeed saved only a part of it."""
    tp, dp = ranks.topology.tp, ranks.topology.dp
    mp_ranks = {rank: rank[0] * tp + rank[1] for rank in ranks.states}
    found: dict[Rank, list[Saved]] = {}
    if listing.optimizers:
        wanted = [(d, m) for m in mp_ranks.values() for d in range(dp)]
        absent = [(d, m) for d, m in wanted if (d, m) not in listing.optimizers]
        listing.refuse_missing([folder.optimizer_file(m, d, listing.bf16_prefix) for d, m in absent])
        data_first = ranks.config.get("use_data_before_expert_parallelism") is True
        for rank, m in mp_ranks.items():
            paths = [listing.optimizers[d, m] for d in range(dp)]
            files = [load_dict(path, hints) for path in paths]
            found[rank] = [zero_read.from_files(files, list(map(str, paths)), data_first)]
        return found
    if ranks.stage3:
        listing.refuse_missing([folder.optimizer_file(0, d, False) for d in range(dp)])
    ep = max((e + 1 for e, _ in listing.expert_optimizers), default=0)
    wanted = [(e, m) for m in mp_ranks.values() for e in range(ep)]
    listing.refuse_missing([folder.expert_optimizer_file(*k) for k in wanted if k not in listing.expert_optimizers])
    for rank, m in mp_ranks.items():
        paths = [listing.expert_optimizers[e, m] for e in range(ep)]
        holders = {str(p): load_dict(p, hints) for p in paths} or {folder.model_file(m): ranks.states[rank][0]}
        states = {name: state["optimizer"] for name, state in holders.items() if state.get("optimizer")}
        if any(map(zero_read.is_partial, states.values())):
            return None
        if states:
            found[rank] = [zero_read.from_model_file(state, name) for name, state in states.items()]
    if found and (bare := [folder.model_file(m) for rank, m in mp_ranks.items() if rank not in found]):
        raise DamagedError(f"{some(bare)} has no optimizer state, unlike the other ranks. Restore one whole save.")
    return found


def _guessed_stages(found: Weights, ranks: Ranks) -> list[list[list[str]]]:
    """Each way in which the trainer may have shared out the layers, the likeliest first."""
    model, pp = found.model, ranks.topology.pp
    if pp == 1:
        return [[found.order]]
    guesses = []
    if model and model.naming.skeleton:
        dtype = next((shards[0].dtype for shards in found.shards.values() if is_float(shards[0].dtype)), FLOAT16)
        with suppress(CheckpointError):
            for writer in (ranks.release, Release.recorded("0.6.0"), Release.recorded(release.CURRENT)):
                parts = stages.boundaries(model, dtype, pp, writer)
                for again in (stages.tied_again(found.modules), stages.tied_names(found.modules)):
                    guess = stages.members(found.modules, parts, stages.head_index(model), again)
                    guesses += [] if guess in guesses else [guess]
    return guesses


def _attach_all(
    saves: dict[Rank, list[Saved]],
    recorded: dict[Rank, list[Shapes]],
    found: Weights,
    ranks: Ranks,
    hints: Hints,
) -> tuple[dict[Rank, Attached], int]:
    attached: dict[Rank, Attached] = {}
    guesses, experts, ep = _guessed_stages(found, ranks), Experts(found.order), 1
    for (stage, tp_rank), saved in saves.items():
        buffers = set(ranks.states[stage, tp_rank][0].get("buffer_names") or ())
        earlier = {name for (s, _), done in attached.items() if s < stage for name in done.states}
        own = {name: shape for shapes in recorded[stage, tp_rank] for name, shape in shapes.items()}
        shards = {name: tensors[tp_rank] for name, tensors in found.shards.items()}
        if odd := [name for name, shape in own.items() if name in shards and shards[name].shape != shape]:
            raise DamagedError(f"The shape of {some(odd)} differs between weights and optimizer. Restore one save.")
        rest = [name for name in found.order if name not in earlier or name.startswith(TIED_MODULES)]
        pools = [list(own)] if own and not experts.counts else [*(guess[stage] for guess in guesses), rest]
        clues = Clues(
            label=f"mp_rank_{stage * ranks.topology.tp + tp_rank:02d} of the checkpoint",
            recorded=recorded[stage, tp_rank],
            recorded_in_order=ranks.release.since((0, 4, 3) if ranks.stage3 else (0, 4, 4)),
            stated=hints.custom.groups,
            shapes={name: shard.shape for name, shard in shards.items()} | own,
            weights={name: shard for name, shard in shards.items() if name not in earlier},
            pools=[[n for n in pool if n not in buffers and (n in shards or n in own)] for pool in pools],
            experts=experts,
            known_trainer=found.model is not None,
        )
        with Reader() as reader:
            attached[stage, tp_rank], ep = attach(saved, clues, reader)
            if attached[stage, tp_rank].mismatched and not any(a.mismatched for a in list(attached.values())[:-1]):
                reader.check_touched()  # a wrong CRC says more
        first, last = attached[stage, 0], attached[stage, tp_rank]
        if not saved[0].obstacle and (first.group_of, first.scalars) != (last.group_of, last.scalars):
            raise DamagedError(f"{clues.label} is from another step or model than TP rank 0. Restore one save.")
        if not saved[0].obstacle and list(first.states) != list(last.states):
            raise DamagedError(f"{clues.label} has its layers in another order than TP rank 0. Restore swapped files.")
    return attached, ep


def _with_dp_replicas(buffer: Parameter, by_dp_rank: list[list[Tensor]]) -> Parameter:
    """A buffer with one replica for each DP rank. If TP ranks have replicas of it too, they stay apart."""
    placement = buffer.placement
    if isinstance(placement, Replicated) and len(by_dp_rank[0]) > 1:
        placement = Opaque(tuple(shard.shape for shard in by_dp_rank[0]), "its replicas differ", replicas=True)
    replicas = [merge(placement, shards) for shards in by_dp_rank]
    return replace(buffer, placement=placement, states={WEIGHT: Replicas([replicas])}, by_dp_rank=True)


def _parameters(found: Weights, attached: dict[Rank, Attached], ranks: Ranks, hints: Hints) -> dict[str, Parameter]:
    tp, pp = ranks.topology.tp, ranks.topology.pp
    holders: dict[str, list[int]] = {}
    for stage in range(pp if attached else 0):
        for name in attached[stage, 0].states:
            if name not in holders or not stages.is_dead_copy(found.model, name):
                holders.setdefault(name, []).append(stage)
    names = [name for name in dict.fromkeys([*found.order, *holders]) if name in found.shards or name in holders]
    shards = {name: {WEIGHT: [found.shards[name]]} if name in found.shards else {} for name in names}
    for name, held in holders.items():
        for state in attached[held[0], 0].states[name]:
            if all(state in attached[stage, t].states[name] for stage in held for t in range(tp)):
                shards[name][state] = [[attached[stage, t].states[name][state] for t in range(tp)] for stage in held]
    shapes = {name: [shard.shape for shard in next(iter(shards[name].values()))[0]] for name in names}
    placer = assemble.Placer(ranks, found.model, hints.custom, shapes)
    usual = next((tensors[0].dtype for tensors in found.shards.values() if is_float(tensors[0].dtype)), FLOAT16)
    listed = {
        name for files in ranks.states.values() for s in weights.shape_lists(files[0].get("param_shapes")) for name in s
    }
    packed = module_state.packed(names)
    parameters = {}
    for name in names:
        placement = placer.place(name)
        copies = {
            state: Replicas([assemble.replicas(placement, s) for s in held]) for state, held in shards[name].items()
        }
        trained = name in holders or name in listed
        kind = Kind.TRAINABLE if trained else placer.untrained_kind(name, found.shards[name][0].dtype)
        scalars = attached[holders[name][0], 0].scalars[name] if name in holders else {}
        parameter = Parameter(
            kind,
            placement,
            copies,
            scalars,
            averaged=placer.is_averaged(name),
            packed=name in packed,
            needs_gradient=kind == Kind.FROZEN and placer.needs_gradient(name),
        )
        if name in found.by_dp_rank:
            parameter = _with_dp_replicas(parameter, found.by_dp_rank[name])
        if WEIGHT not in copies:
            parameter = parameter.derived(WEIGHT, MASTER, found.placeholders.get(name, usual))
        parameters[name] = parameter
    return parameters


def stage_lists(found: Weights, ranks: Ranks, trained: list[list[str]]) -> list[list[str]]:
    """Every stage's tensors, given those that it is known to train."""
    guesses = _guessed_stages(found, ranks)
    if not any(trained) or ranks.topology.pp == 1:
        return guesses[0] if guesses else []
    result = []
    for held in map(set, trained):
        own = [layer for layer in found.modules.layers.values() if not layer.prefix.startswith(TIED_MODULES)]
        held |= {name for layer in own if held.intersection(layer.names) for name in layer.names}
        result.append([name for name in found.order if name in held])
    everything = {name for names in trained for name in names}
    same = [g for g in guesses if [everything.intersection(names) for names in g] == list(map(set, trained))]
    return same[0] if same else result


def _partly_saved(release: Release) -> Loss:
    what = f"DeepSpeed {release} saved only one DP rank's optimizer state, so only the weights carry over."
    return Loss(LossName.OPTIMIZER_STATE, what)


def _check_stated_groups(hints: Hints, names: set[str]) -> None:
    if unknown := [name for group in hints.custom.groups for name in group if name not in names]:
        raise CheckpointError(f"The rules file's groups name {some(unknown)}, which the checkpoint lacks. Mend them.")


def _check_files_belong(listing: Listing, ranks: Ranks) -> None:
    """Files that a save with more ranks left behind are not read, and so not checked."""
    mp, dp = ranks.topology.tp * ranks.topology.pp, ranks.topology.dp
    by_rank = [*listing.optimizers.items()]
    if ranks.first.get("frozen_param_fragments"):  # without them, a copy of rank 0's model file is as good as any
        by_rank += listing.stage3_models.items()
    belonging.check_ranks([path for (dp_rank, mp_rank), path in by_rank if dp_rank < dp and mp_rank < mp])
    belonging.check_ranks([path for (mp_rank,), path in listing.models.items() if mp_rank < mp])
    belonging.check_ranks([*listing.experts.values(), *listing.expert_optimizers.values()])
    belonging.check_layers(listing.layers)
    belonging.check_recorded_ranks(ranks)


def read(location: Location, listing: Listing, hints: Hints) -> DeepSpeedCheckpoint:
    if (listing.folder / "offloaded_tensors").exists():
        raise CheckpointError(
            f"{listing.folder} was offloaded to NVMe, which is not supported: its optimizer state lies in swap "
            "files. Load it in DeepSpeed, and save it again without NVMe offload."
        )
    if listing.models and listing.stage3_models:
        raise CheckpointError(f"{listing.folder} mixes a stage 3 save with another. Move one's files away.")
    ranks = rank_files.read(listing, hints)
    if ranks.first.get("ds_autoep_layers") or ranks.first.get("autoep_layers"):
        raise CheckpointError("AutoEP checkpoints are not supported. Use DeepSpeed's ds_to_universal for this one.")
    if listing.experts and (ranks.stage3 or ranks.topology.pp > 1):
        raise CheckpointError("MoE checkpoints are supported without pipeline parallelism, in stages 0 to 2.")
    optimizers = _optimizers(listing, ranks, hints)
    saves = optimizers or {}
    recorded = {
        rank: weights.shape_lists(files[0].get("param_shapes") or (saves[rank][0].param_shapes if saves else None))
        for rank, files in ranks.states.items()
    }
    names = {n: shape for lists in reversed(recorded.values()) for shapes in lists for n, shape in shapes.items()}
    first = saves[0, 0][0] if saves else None
    zero_stage = config.stage(ranks, first.form if first else None, first.stage if first else None)
    found = weights.read(listing, ranks, names, zero_stage, hints)
    _check_stated_groups(hints, {*found.order, *found.aliases, *names})
    attached, ep = _attach_all(saves, recorded, found, ranks, hints)
    parameters = _parameters(found, attached, ranks, hints)

    optimizer, zero = None, ZeroLayout()
    position = {name: index for index, name in enumerate(dict.fromkeys([*found.order, *parameters]))}
    if first:
        every_saved = [saved for own in saves.values() for saved in own]
        zero = ZeroLayout(first.form, first.extras, counts_on_last=any(saved.counts_on_last for saved in every_saved))
        by_stage = [(saves[stage, 0][0], attached[stage, 0]) for stage in range(ranks.topology.pp)]
        stage_groups, zero = groups.from_buffers(by_stage, zero, ranks, position)
        if first.form == Form.ZERO3:
            stage_groups, zero = groups.with_dtypes_merged(stage_groups, zero, parameters, hints.custom.groups)
        optimizer = OptimizerState(
            first.scale,
            obstacle=next((saved.obstacle for saved in every_saved if saved.obstacle), None),
            losses=tuple(loss for saved in every_saved for loss in saved.losses),
            assumed_order=next((done.assumed_order for done in attached.values() if done.assumed_order), None),
        )
        if found.model and attached[0, 0].by_value and not hints.custom.groups:
            groups.check_layer_order(stage_groups, found.model, listing.folder)
    else:
        stage_groups = groups.from_shapes([recorded[rank] for rank in recorded if rank[1] == 0], ranks, position)
        ep = max([ranks.args.get("moe_expert_parallel_size") or 1, *(e + 1 for e, _ in listing.expert_optimizers)])
    notes = [*ranks.notes, *(note for done in attached.values() for note in done.notes)]
    if first and first.form == Form.ZERO3 and first.buffers and len(first.buffers[0].views[MASTER]) < ranks.topology.dp:
        notes.append("This is a MiCS save. It is written as ordinary stage 3: turn mics_shard_size off.")
    _check_files_belong(listing, ranks)
    mismatched = [*found.mismatched, *(name for done in attached.values() for name in done.mismatched)]
    layout = SaveLayout(
        release=ranks.release,
        modules=found.modules,
        args=ranks.args,
        model=found.model,
        stages=stage_lists(found, ranks, [[n for group in stage for n in group.names] for stage in stage_groups]),
        zero_stage=zero_stage,
        ranks=ranks.without_layout(),
        zero=zero,
    )
    checkpoint = Checkpoint(
        native=layout,
        location=location,
        format=NATIVE,
        topology=replace(ranks.topology, ep=ep if found.modules.experts else 1),
        parameters=parameters,
        aliases=found.aliases,
        groups=stage_groups,
        optimizer=optimizer,
        placeholders={n: d for n, d in found.placeholders.items() if n not in parameters},
        excluded=found.excluded,
        mismatched=tuple(dict.fromkeys(mismatched)),
        files=tuple(listing.paths),
        losses=tuple(config.unknown_settings(ranks)),
        unusable_optimizer=_partly_saved(ranks.release) if optimizers is None else None,
    )
    return zenflow.transposed(checkpoint).noting(*notes)
