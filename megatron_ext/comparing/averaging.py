"""The weighted mean of several checkpoints of one model, under the last one's names and at its topology."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NoReturn

from megatron_ext.comparing import alignment, names
from megatron_ext.core.checkpoint import Checkpoint, Edited
from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER, WEIGHT, Parameter, cast_value
from megatron_ext.core.tensors import Same, Tensor, Value, WeightedSum, cast, with_rows
from megatron_ext.formats import registry
from megatron_ext.models import hf_config
from megatron_ext.storage.files import read_json
from megatron_ext.trainers import model_folder
from megatron_ext.trainers.peft import names as peft_names
from megatron_ext.transforms import vocabulary

_FREE_TO_DIFFER = ("vocabulary", "max_positions")  # the shapes are compared, where these show in them


def _refuse(source: Checkpoint, last: Checkpoint, why: str) -> NoReturn:
    raise CheckpointError(
        f"{source.location.folder} and {last.location.folder} are not one model: {why}. Give saves of the same model."
    )


def _description(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """What its arguments or its config say that the model computes. Empty where they do not tell."""
    config_path = model_folder.find_config(checkpoint, None, None)
    config = read_json(config_path) if config_path else {}
    try:
        if checkpoint.trainer:
            architecture = registry.format_of(checkpoint).by_role(checkpoint).architecture
        else:
            architecture = hf_config.to_architecture(config, hf_config.family_of(config))
    except CheckpointError:  # no family of ours has it
        return {key: config[key] for key in ("model_type", "rope_theta", "rope_parameters") if key in config}
    return asdict(architecture) if architecture else {}


def _counterparts(source: Checkpoint, last: Checkpoint) -> dict[str, Parameter]:
    """The source's parameters, by the last one's names."""
    described, last_described = _description(source), _description(last)
    shared = [key for key in described if key in last_described and key not in _FREE_TO_DIFFER]
    if differing := [key for key in shared if described[key] != last_described[key]]:
        _refuse(source, last, some(f"{key} is {described[key]} and {last_described[key]}" for key in differing))
    if len({source.vocabulary.tokens, last.vocabulary.tokens} - {None}) > 1:
        _refuse(source, last, f"they have {source.vocabulary.tokens} and {last.vocabulary.tokens} tokens")

    last_side = registry.format_of(last).comparable(last)
    side = alignment.aligned(registry.format_of(source).comparable(source), last_side)
    pairs, findings = names.match(side, last_side)
    if findings.differences:
        _refuse(source, last, f"only one has {some(difference.name for difference in findings.differences)}")
    found: dict[str, Parameter] = {}
    for name, last_name in pairs:
        parameter = side.checkpoint.parameters[name]
        if found.setdefault(last_name, parameter) is not parameter:
            _refuse(source, last, f"only one ties {last_name}")
    return found


def _fitted(source: Checkpoint, last: Checkpoint, name: str, parameter: Parameter) -> Value:
    """A source's value in the shapes of the last one's. Padding rows that it lacks are the last one's own."""
    own = last.parameters[name]
    value, own_value = parameter.value(parameter.best), own.value(own.best)
    if vocabulary.is_vocabulary(own) and value.keys() == own_value.keys():
        ((part, tensor),) = value.items()
        rest = cast(own_value[part], tensor.dtype)
        tokens = last.vocabulary.tokens or source.vocabulary.tokens
        if tensor.shape[1:] == rest.shape[1:] and tokens and min(tensor.shape[0], rest.shape[0]) >= tokens:
            value = {part: with_rows(tensor, rest.shape[0], rest)}
    shapes, own_shapes = ({part: tensor.shape for part, tensor in each.items()} for each in (value, own_value))
    if shapes != own_shapes:
        hint = ". If those rows are padding, give --vocab-size" if vocabulary.is_vocabulary(own) else ""
        _refuse(source, last, f"{name} is {list(shapes.values())} and {list(own_shapes.values())}{hint}")
    return value


def _mean(name: str, last: Parameter, terms: Sequence[tuple[float, Value]]) -> Parameter:
    own_value = last.value(last.best)
    if last.packed:
        complaint = f"{name} differs between the checkpoints, and its bytes are not numbers that have a mean."
        return last.with_values(
            {WEIGHT: {part: Same([value[part] for _, value in terms], complaint) for part in own_value}}
        )

    dtype = last.dtype(last.best)
    exact_dtype = dtype if dtype.itemsize >= FLOAT32.itemsize else FLOAT32
    mean: dict[str, Tensor] = {}
    for part in own_value:
        mean[part] = WeightedSum([(weight, value[part]) for weight, value in terms if weight], exact_dtype)
    return last.with_values({MASTER: mean})


def averaged(sources: Sequence[Checkpoint], weights: Sequence[float], keeps_dtypes: bool) -> Checkpoint:
    """The last source with the mean as its values. Replicas must be resolved, and the weights add up to 1.

    With `keeps_dtypes` the mean is rounded to the dtypes that the last source's job has. Otherwise it is a master.
    """
    *earlier, last = sources
    counterparts = [_counterparts(source, last) for source in earlier] + [last.parameters]
    parameters = {}
    counts = []
    for name, parameter in last.parameters.items():
        if any(name not in each for each in counterparts):
            _refuse(earlier[0], last, f"only one has {name}")
        values = [_fitted(source, last, name, each[name]) for source, each in zip(sources, counterparts)]
        if not parameter.holds_numbers and not parameter.packed:
            counts.append(name)
            parameters[name] = parameter
            continue
        mean = _mean(name, parameter, list(zip(weights, values)))
        if keeps_dtypes and not parameter.packed:
            saved = [state for state in (WEIGHT, MASTER) if state in parameter.states]
            best = cast_value(mean.value(MASTER), parameter.dtype(parameter.best), name)
            mean = parameter.with_values({state: cast_value(best, parameter.dtype(state), name) for state in saved})
        parameters[name] = mean

    notes = [Note.of("average-takes-last", names=counts)] if counts else []
    if peft_names.adapters_in(last):
        notes.append(Note.of("average-of-adapters"))
    files = [path for source in earlier for path in source.files]
    losses = [loss for source in earlier for loss in source.losses]
    return replace(last, parameters=parameters, edited=Edited.MODEL).also_reading(*files).noting(*notes).losing(*losses)
