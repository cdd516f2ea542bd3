"""Completes a checkpoint that lacks its frozen weights, from the model that training started with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from megatron_ext.errors import CheckpointError, some
from megatron_ext.formats.checkpoint import WEIGHT, Checkpoint, Kind, Parameter
from megatron_ext.placement import WHOLE, Opaque
from megatron_ext.tensors import Tensor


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


def completed(checkpoint: Checkpoint, base: Mapping[str, Tensor]) -> Checkpoint:
    """Takes only what the checkpoint lacks. Whatever stays missing is still listed in the result."""
    present = {*checkpoint.parameters, *checkpoint.aliases}
    listed = checkpoint.modules.module.module_names if checkpoint.modules.module else []
    modules = {*listed, *(name.rpartition(".")[0] for name in (*present, *checkpoint.missing))}
    modules |= {module.removesuffix(".base_layer") for module in modules}
    prefix = _prefix(modules, base)
    # Below stage 2 an exclusion leaves no trace, and only the list of modules tells what belongs to the model.
    may_lack = checkpoint.excluded is not None or (bool(listed) and (checkpoint.zero_stage or 0) < 2)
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
        elif own in checkpoint.placeholders or (may_lack and own not in present and (module in modules or not listed)):
            taken[own] = Parameter(Kind.FROZEN, Opaque((tensor.shape,)), {WEIGHT: [[{WHOLE: tensor}]]})
        elif own not in present:
            unplaced.append(name)
    for alias, name in checkpoint.aliases.items():  # the base may hold a tied weight under its other name
        if name in checkpoint.placeholders and name not in taken and (tensor_ := base.get(alias[len(prefix) :])):
            taken[name] = Parameter(Kind.FROZEN, Opaque((tensor_.shape,)), {WEIGHT: [[{WHOLE: tensor_}]]})
    if not taken and checkpoint.missing:
        raise CheckpointError(f"The base model has none of {some(checkpoint.missing)}. It has {some(base)}.")
    # A module with no tensor on either side has no weights, unless it is tied to another.
    left = tuple(name for name in checkpoint.excluded or () if not name.endswith(".*") and name not in taken)
    notes = [f"Taken from the base model: {some(taken)}."] if taken else []
    notes += [f"Not part of this model, so not taken from the base: {some(unplaced)}."] if unplaced else []
    return replace(
        checkpoint,
        parameters={**checkpoint.parameters, **taken},
        placeholders={name: dtype for name, dtype in checkpoint.placeholders.items() if name not in taken},
        excluded=left or None,
    ).noting(*notes)
