"""Completes a checkpoint that lacks its frozen weights, from the model that training started with."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import is_float
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, Replicas
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.tensors import Tensor


def _prefix(ours: set[str], base: Mapping[str, Tensor]) -> str:
    """What a wrapper (PEFT, Lightning) put before the base's names: the prefix under which most modules match."""
    theirs = {name.rpartition(".")[0] for name in base}
    votes: Counter[str] = Counter()
    for module in sorted(ours):
        parts = module.split(".")
        votes.update("".join(f"{p}." for p in parts[:n]) for n in range(len(parts)) if ".".join(parts[n:]) in theirs)
    best = [prefix for prefix, count in votes.items() if count == max(votes.values())]
    if len(best) > 1 and "" not in best:
        raise CheckpointError(f"The base model fits equally under {some(best)}. Save it with the checkpoint's names.")
    return "" if "" in best or not best else best[0]


# The two factors of a low-rank update, in PEFT and in DeepSpeed's OptimizedLinear.
_FACTORS = (("lora_A.default.weight", "lora_B.default.weight"), ("lora_weight_1.weight", "lora_weight_2.weight"))
_LAYER = re.compile(r"(?P<stack>.*?\.)(?P<number>\d+)\.(?P<module>.+)")


def _frozen(name: str, tensor: Tensor, checkpoint: Checkpoint) -> Parameter:
    """The base's tensor as the parameter `name`, if it fits what the checkpoint knows of that."""
    saved_dtype = checkpoint.placeholders.get(name)
    if saved_dtype is not None and is_float(saved_dtype) and not is_float(tensor.dtype):
        raise CheckpointError(f"{name} is quantised ({tensor.dtype.name}) in the base. Give the unquantised model.")
    module = name.removesuffix(".weight").removesuffix(".base_layer")
    for factors in _FACTORS:
        first, second = (checkpoint.parameters.get(f"{module}.{factor}") for factor in factors)
        if first and second and first.ndim == 2 and checkpoint.topology.tp == 1:
            shape = (second.placement.shard_shape(0, 1)[0], first.placement.shard_shape(0, 1)[1])
            stacked = len(tensor.shape) > 2  # experts
            if tensor.shape not in (shape, shape[::-1]) and not stacked:
                raise CheckpointError(
                    f"{name} is {list(tensor.shape)} in the base, and its adapter is for {list(shape)}. "
                    "Give the whole, unquantised model that training started from."
                )
    return Parameter(Kind.FROZEN, Opaque((tensor.shape,)), {WEIGHT: Replicas.of({WHOLE: tensor})})


def _in_absent_layers(modules: Collection[str], base_names: Collection[str]) -> list[str]:
    """The modules of layers of which the base has nothing, though it has these modules' weights for other layers."""
    base_modules = [found for name in base_names if (found := _LAYER.fullmatch(name.rpartition(".")[0]))]
    layers = {(found["stack"], found["number"]) for found in base_modules}
    with_weights = {(found["stack"], found["module"]) for found in base_modules}
    absent = []
    for found in filter(None, map(_LAYER.fullmatch, modules)):
        if (found["stack"], found["module"]) in with_weights and (found["stack"], found["number"]) not in layers:
            absent.append(found[0])
    return sorted(absent)


def completed(checkpoint: Checkpoint, base: Mapping[str, Tensor]) -> Checkpoint:
    """Takes only what the checkpoint lacks. Whatever stays missing is still listed in the result."""
    present = {*checkpoint.parameters, *checkpoint.aliases}
    listed = checkpoint.outline.modules
    modules = {*listed, *(name.rpartition(".")[0] for name in (*present, *checkpoint.missing))}
    modules |= {module.removesuffix(".base_layer") for module in modules}
    prefix = _prefix(modules, base)
    # Where an exclusion leaves no trace, only the list of modules tells what belongs to the model.
    may_lack = checkpoint.excluded is not None or (bool(listed) and not checkpoint.outline.records_exclusions)
    missing = set(checkpoint.missing)
    taken, unplaced = {}, []
    for name, tensor in base.items():
        module, _, leaf = (prefix + name).rpartition(".")
        own = f"{module}.base_layer.{leaf}" if f"{module}.base_layer" in modules else prefix + name
        if own in checkpoint.parameters and not (checkpoint.topology.tp > 1):
            found = checkpoint.parameters[own].placement.shard_shape(0, 1)
            if found[1:] != tensor.shape[1:]:  # a vocabulary may have grown
                raise CheckpointError(
                    f"{own} is {list(found)} here and {list(tensor.shape)} in the base. Give the right one."
                )
        elif own in missing or (may_lack and own not in present and (module in modules or not listed)):
            taken[own] = _frozen(own, tensor, checkpoint)
        elif own not in present:
            unplaced.append(name)
    for alias, name in checkpoint.aliases.items():  # the base may hold a tied weight under its other name
        if name in missing and name not in taken and (tensor_ := base.get(alias[len(prefix) :])):
            taken[name] = _frozen(name, tensor_, checkpoint)
    if not taken and checkpoint.missing:
        raise CheckpointError(f"The base model has none of {some(checkpoint.missing)}. It has {some(base)}.")
    left = tuple(name for name in checkpoint.excluded or () if name not in taken)
    occupied = {name.rpartition(".")[0].removesuffix(".base_layer") for name in (*present, *taken)}
    if absent := _in_absent_layers(modules, [prefix + name for name in base]):  # the base is only a part of a model
        empty = [f"{module}.*" for module in absent if may_lack]
        left = tuple(name for name in dict.fromkeys([*left, *empty]) if name.removesuffix(".*") not in occupied)
    else:  # a module with no tensor on either side has no weights, unless it is tied to another
        left = tuple(name for name in left if not name.endswith(".*"))
    notes = [f"Taken from the base model: {some(taken)}."] if taken else []
    notes += [f"Not part of this model, so not taken from the base: {some(unplaced)}."] if unplaced else []
    return replace(
        checkpoint,
        parameters={**checkpoint.parameters, **taken},
        placeholders={name: dtype for name, dtype in checkpoint.placeholders.items() if name not in taken},
        excluded=left or None,
    ).noting(*notes)
