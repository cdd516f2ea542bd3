"""Fits a checkpoint to DeepSpeed's universal loader, and to the degrees at which the job will run it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import Kind, Parameter, Scalar
from megatron_ext.core.placement import Replicated
from megatron_ext.core.tensors import Zeros
from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.experts import Experts
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import expert_groups, padding
from megatron_ext.formats.deepspeed.target.run_state_writer import with_run_state
from megatron_ext.formats.deepspeed.universal import optimizer_groups, split_rules
from megatron_ext.formats.deepspeed.universal.optimizer_groups import ADAM_STATES, AMSGRAD_STATE
from megatron_ext.transforms import replicas, tensor_parallel, vocabulary


@dataclass(frozen=True)
class Degrees:
    """The tensor- and expert-parallel degrees of the job that will load the folder."""

    tp: int | None  # None if the folder is not made for one degree
    ep: int


def is_autotp(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether the job uses AutoTP, which cuts the tensors by its own rules, for any degree."""
    run = checkpoint.native.run
    info = run_state.section(run, run_state.UNIVERSAL_INFO)
    return split_rules.is_autotp(info, run_state.config_of(run))


def has_megatron_arguments(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether the trainer takes Megatron's command line, on which the user can choose a TP degree."""
    return "tensor_model_parallel_size" in checkpoint.native.args


def degrees_for(checkpoint: DeepSpeedCheckpoint, tp: int | None, ep: int | None) -> Degrees:
    """Checks the degrees that the user named, and asks for those on which the folder depends."""
    _check_is_degree("--tp", tp)
    _check_is_degree("--ep", ep)
    tensor_parallel.check(checkpoint, 1, "convert to universal")
    return Degrees(_tensor_degree(checkpoint, tp), _expert_degree(checkpoint, ep))


def _check_is_degree(flag: str, degree: int | None) -> None:
    if degree is None:
        return
    if type(degree) is not int or degree < 1:
        raise CheckpointError(f"{flag} must be a whole number of 1 or more, not {degree}.")


def _tensor_degree(checkpoint: DeepSpeedCheckpoint, tp: int | None) -> int | None:
    if is_autotp(checkpoint):
        return None
    if tp is None:
        _refuse_summed_biases(checkpoint)
        return None
    if tp > 1 and len(tensor_parallel.without_rule(checkpoint)) == len(checkpoint.parameters):
        raise CheckpointError(
            f"Cannot use TP={tp}: no tensor of this model has a rule. Describe it in a --rules file or, if the job "
            "uses AutoTP, leave --tp out."
        )
    tensor_parallel.check(checkpoint, tp)
    return tp


def _refuse_summed_biases(checkpoint: DeepSpeedCheckpoint) -> None:
    summed = [name for name, parameter in checkpoint.parameters.items() if _is_summed(parameter)]
    if summed:
        raise CheckpointError(
            f"The TP ranks add up their {some(summed, 2)}, and DeepSpeed's universal loader gives each rank the "
            "same value, so a folder is right at only one degree. Name the job's with --tp, or use reshape."
        )


def _is_summed(parameter: Parameter) -> bool:
    return isinstance(parameter.placement, Replicated) and parameter.placement.summed


def _expert_degree(checkpoint: DeepSpeedCheckpoint, ep: int | None) -> int:
    if not checkpoint.native.modules.experts:
        if ep not in (None, 1):
            raise CheckpointError(f"Cannot use EP={ep}: there are no experts. Leave --ep out.")
        return 1
    valid = _valid_expert_degrees(checkpoint)
    if ep is None and checkpoint.topology.ep > 1:
        raise CheckpointError(
            "DeepSpeed's universal loader finds an expert by its number on its own rank, so a folder is right at only "
            f"one expert-parallel degree. Name the job's with --ep {choices(valid)}, or use reshape."
        )
    if ep is None:
        return 1
    if ep not in valid:
        raise CheckpointError(f"Cannot use EP={ep}: it must divide the experts. Choose --ep {choices(valid)}.")
    return ep


def _valid_expert_degrees(checkpoint: DeepSpeedCheckpoint) -> list[int]:
    experts_per_layer = Experts(checkpoint.parameters).counts.values()
    valid = []
    for degree in range(1, min(experts_per_layer) + 1):
        if all(count % degree == 0 for count in experts_per_layer):
            valid.append(degree)
    return valid


def at_degrees(source: DeepSpeedCheckpoint, degrees: Degrees, trim_vocab: bool) -> DeepSpeedCheckpoint:
    """The checkpoint with the vocabulary, experts' groups, summed biases and model files of a job at those degrees."""
    trims = trim_vocab and vocabulary.padded_size(source) is not None
    if degrees.tp is not None:
        tp = degrees.tp
    elif trims:
        tp = 1
    else:
        tp = source.topology.tp
    topology = replace(source.topology, tp=tp, ep=degrees.ep)
    if topology == source.topology and not trims:
        return replicas.divide_sums(source, tp)

    _check_ep_ranks_are_alike(source, degrees.ep)
    target = padding.repad(source, tp, _vocabulary_rows(source, tp, trims), None)
    target = expert_groups.regrouped(target, tp, degrees.ep)
    target = replicas.divide_sums(target, tp)
    return with_run_state(source, replace(target, topology=topology))


def _vocabulary_rows(checkpoint: DeepSpeedCheckpoint, tp: int, trim: bool) -> int | None:
    """The fewest that `tp` ranks can share and that hold the tokens' rows or, without `trim`, all trained ones."""
    rows = vocabulary.padded_size(checkpoint)
    if rows is None:
        return None
    if trim:
        rows = checkpoint.vocabulary.tokens
        if rows is None:
            raise CheckpointError("--trim-vocab needs the true size, which is not recorded. Give --vocab-size.")
    padding_rows = -rows % tp
    return rows + padding_rows


def _check_ep_ranks_are_alike(checkpoint: DeepSpeedCheckpoint, ep: int) -> None:
    """One folder holds a tensor of each EP rank, so all of them must have the same states."""
    experts = Experts(checkpoint.parameters)
    for name in experts.held(checkpoint.parameters, ep, 0):
        peers = [checkpoint.parameters[experts.overall(name, ep, ep_rank)] for ep_rank in range(ep)]
        variants = {(peer.kind, peer.placement) for peer in peers}
        if len(variants) > 1:
            raise CheckpointError(
                f"The EP ranks would differ in the shape of their {name}, or in whether they train it. "
                "Choose --ep 1, or use reshape."
            )


class _GroupState(NamedTuple):
    """What the optimizer keeps for each parameter of one group."""

    moments: list[str]
    scalars: dict[str, Scalar]


def with_all_moments(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Gives zero moments to parameters that have had no update: the loader wants the same files for a whole group."""
    if checkpoint.optimizer is None:
        return checkpoint
    parameters = dict(checkpoint.parameters)
    for group in optimizer_groups.all_groups(checkpoint):
        trained = [name for name in group.names if parameters[name].kind == Kind.TRAINABLE]
        state = _state_of_group(group, [parameters[name] for name in trained])
        if not state.moments:
            continue
        for name in trained:
            if not parameters[name].moments:
                parameters[name] = _with_zero_moments(parameters[name], state)
    return replace(checkpoint, parameters=parameters)


def _state_of_group(group: Group, trained: list[Parameter]) -> _GroupState:
    for parameter in trained:
        if parameter.moments:
            return _GroupState(parameter.moments, parameter.scalars)
    return _initial_state(group)


def _initial_state(group: Group) -> _GroupState:
    """The moments and the count with which the group's optimizer starts. Only Adam's are known."""
    settings = group.settings or {}
    if optimizer_groups.counts_in_integers(settings):
        step = Scalar(0)
    elif "amsgrad" in settings:  # torch's Adam
        step = Scalar(0.0, FLOAT32)
    else:
        return _GroupState([], {})
    moments = list(ADAM_STATES)
    if settings.get("amsgrad"):
        moments.append(AMSGRAD_STATE)
    return _GroupState(moments, {"step": step})


def _with_zero_moments(parameter: Parameter, state: _GroupState) -> Parameter:
    zeros = {part: Zeros(shape, FLOAT32) for part, shape in parameter.placement.parts.items()}
    parameter = parameter.with_values(dict.fromkeys(state.moments, zeros))
    return replace(parameter, scalars=state.scalars)
