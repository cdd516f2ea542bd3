"""Fits a checkpoint to DeepSpeed's universal loader, and to the degrees at which the job will run it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import Kind, Parameter, Scalar
from megatron_ext.core.placement import Replicated
from megatron_ext.core.tensors import Zeros
from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.experts import Experts
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import padding, regroup
from megatron_ext.formats.deepspeed.target.run_state_writer import restate
from megatron_ext.formats.deepspeed.universal import universal_groups, universal_info
from megatron_ext.formats.deepspeed.universal.universal_groups import ADAM_STATES, AMSGRAD_STATE
from megatron_ext.transforms import replicas, tensor_parallel, vocabulary


@dataclass(frozen=True)
class Degrees:
    """Those of the job that will load the folder."""

    tp: int | None  # None if the folder is not made for one degree
    ep: int


def is_autotp(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Such a job cuts the tensors by its own rules, for any degree."""
    info = run_state.section(checkpoint.native.run, run_state.UNIVERSAL_INFO)
    return universal_info.is_autotp(info, run_state.config_of(checkpoint.native.run))


def _is_summed(parameter: Parameter) -> bool:
    return isinstance(parameter.placement, Replicated) and parameter.placement.summed


def _tensor_degree(checkpoint: DeepSpeedCheckpoint, tp: int | None) -> int | None:
    if is_autotp(checkpoint):
        return None
    if tp is None:
        if summed := [name for name, parameter in checkpoint.parameters.items() if _is_summed(parameter)]:
            raise CheckpointError(
                f"The TP ranks add up their {some(summed, 2)}, and DeepSpeed's universal loader gives each rank the "
                "same value, so a folder is right at only one degree. Name the job's with --tp, or use reshape."
            )
        return None
    if tp > 1 and len(tensor_parallel.without_rule(checkpoint)) == len(checkpoint.parameters):
        raise CheckpointError(
            f"Cannot use TP={tp}: no tensor of this model has a rule. Describe it in a --rules file or, if the job "
            "uses AutoTP, leave --tp out."
        )
    tensor_parallel.check(checkpoint, tp)
    return tp


def _expert_degree(checkpoint: DeepSpeedCheckpoint, ep: int | None) -> int:
    if not checkpoint.native.modules.experts:
        if ep not in (None, 1):
            raise CheckpointError(f"Cannot use EP={ep}: there are no experts. Leave --ep out.")
        return 1
    counts = Experts(checkpoint.parameters).counts.values()
    valid = [degree for degree in range(1, min(counts) + 1) if all(count % degree == 0 for count in counts)]
    if ep is None and checkpoint.topology.ep > 1:
        raise CheckpointError(
            "DeepSpeed's universal loader finds an expert by its number on its own rank, so a folder is right at only "
            f"one expert-parallel degree. Name the job's with --ep {choices(valid)}, or use reshape."
        )
    if ep not in (None, *valid):
        raise CheckpointError(f"Cannot use EP={ep}: it must divide the experts. Choose --ep {choices(valid)}.")
    return ep or 1


def degrees_for(checkpoint: DeepSpeedCheckpoint, tp: int | None, ep: int | None) -> Degrees:
    """Checks the degrees that the user named, and asks for those on which the folder depends."""
    for flag, degree in (("--tp", tp), ("--ep", ep)):
        if degree is not None and (type(degree) is not int or degree < 1):
            raise CheckpointError(f"{flag} must be a whole number of 1 or more, not {degree}.")
    tensor_parallel.check(checkpoint, 1, "convert to universal")
    return Degrees(_tensor_degree(checkpoint, tp), _expert_degree(checkpoint, ep))


def _vocabulary_rows(checkpoint: DeepSpeedCheckpoint, tp: int, trim: bool) -> int | None:
    """The fewest that `tp` ranks can share, of the tokens' rows or of all the trained ones."""
    rows = vocabulary.padded_size(checkpoint)
    if rows is None:
        return None
    if trim:
        rows = checkpoint.vocabulary.tokens
    if rows is None:
        raise CheckpointError("--trim-vocab needs the true size, which is not recorded. Give --vocab-size.")
    return rows + -rows % tp


def _check_experts(checkpoint: DeepSpeedCheckpoint, ep: int) -> None:
    """One folder holds a tensor of each EP rank, so all of them must have the same states."""
    experts = Experts(checkpoint.parameters)
    for name in experts.held(checkpoint.parameters, ep, 0):
        peers = [checkpoint.parameters[experts.overall(name, ep, rank)] for rank in range(ep)]
        if len({(peer.kind, peer.placement) for peer in peers}) > 1:
            raise CheckpointError(
                f"The EP ranks would differ in the shape of their {name}, or in whether they train it. "
                "Choose --ep 1, or use reshape."
            )


def at_degrees(source: DeepSpeedCheckpoint, degrees: Degrees, trim_vocab: bool) -> DeepSpeedCheckpoint:
    """With the vocabulary, experts' groups, summed biases and model files of a job at those degrees."""
    trims = trim_vocab and vocabulary.padded_size(source) is not None
    tp = degrees.tp or (1 if trims else source.topology.tp)
    topology = replace(source.topology, tp=tp, ep=degrees.ep)
    if topology == source.topology and not trims:
        return replicas.divide_sums(source, tp)
    _check_experts(source, degrees.ep)
    checkpoint = padding.repad(source, tp, _vocabulary_rows(source, tp, trims), None)
    checkpoint = regroup.for_experts(checkpoint, tp, degrees.ep)
    checkpoint = replicas.divide_sums(checkpoint, tp)
    return restate(source, replace(checkpoint, topology=topology))


def _first_state(group: Group) -> tuple[list[str], dict[str, Scalar]]:
    """The moments and the count with which the group's optimizer starts. Only Adam's are known."""
    settings = group.settings or {}
    if not universal_groups.counts_in_integers(settings) and "amsgrad" not in settings:
        return [], {}
    moments = list(ADAM_STATES)
    if settings.get("amsgrad"):
        moments.append(AMSGRAD_STATE)
    if universal_groups.counts_in_integers(settings):
        return moments, {"step": Scalar(0)}
    return moments, {"step": Scalar(0.0, FLOAT32)}


def _with_zeros(parameter: Parameter, moments: list[str], scalars: dict[str, Scalar]) -> Parameter:
    zeros = {part: Zeros(shape, FLOAT32) for part, shape in parameter.placement.parts.items()}
    return replace(parameter.with_values(dict.fromkeys(moments, zeros)), scalars=scalars)


def with_all_moments(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """A parameter that has had no update gets zero moments, since the loader wants the same files for a whole group."""
    if checkpoint.optimizer is None:
        return checkpoint
    parameters = dict(checkpoint.parameters)
    for group in (group for stage in checkpoint.groups for group in stage):
        trained = [name for name in group.names if parameters[name].kind == Kind.TRAINABLE]
        moments, scalars = _first_state(group)
        if peer := next((parameters[name] for name in trained if parameters[name].moments), None):
            moments, scalars = peer.moments, peer.scalars
        for name in trained:
            if moments and not parameters[name].moments:
                parameters[name] = _with_zeros(parameters[name], moments, scalars)
    return replace(checkpoint, parameters=parameters)
