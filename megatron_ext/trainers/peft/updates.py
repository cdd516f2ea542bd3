"""Finds the weight that each pair of LoRA matrices updates, and which way round they fit it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from math import prod
from typing import NamedTuple

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.low_rank import Factors
from megatron_ext.core.tensors import Tensor
from megatron_ext.trainers.peft import names
from megatron_ext.trainers.peft.config import AdapterConfig

Parts = Mapping[str, Tensor]  # what PEFT has added to one module, by keys such as "lora_A.weight"

_LINEAR = ("lora_A.weight", "lora_B.weight")
_EMBEDDING = ("lora_embedding_A", "lora_embedding_B")
_BIAS = "lora_B.bias"
_MAGNITUDES = (f"{names.MAGNITUDES}.weight", names.MAGNITUDES)  # and as PEFT had it before 0.12
_ORDER_IN_EXPERTS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")


class Update(NamedTuple):
    """What an adapter does to one weight."""

    factors: Factors
    magnitudes: Tensor | None  # DoRA's length for each output
    bias: Tensor | None  # added to the layer's own, times the scale


def by_weight(
    parts_by_module: Mapping[str, Parts], weights: Mapping[str, Tensor], config: AdapterConfig
) -> dict[str, Update]:
    """Each update, by its weight's name in the plain model. Modules are named as in the job."""
    wrappers_by_module: dict[str, list[Parts]] = {}
    for job_module in sorted(parts_by_module, key=len, reverse=True):  # of nested wrappers, the innermost is first
        wrappers_by_module.setdefault(names.in_plain_model(job_module), []).append(parts_by_module[job_module])

    updates = {}
    for module, wrappers in wrappers_by_module.items():
        targets = _targeted_parameters(module, weights, config)
        if not targets:
            name = weight_of(module, weights)
            updates[name] = _on_layer(name, wrappers[0], weights, config)
        elif len(targets) == len(wrappers):
            updates.update(_on_parameters(dict(zip(targets, wrappers)), weights, config))
        else:
            raise CheckpointError(
                f"{config.path} targets {some(targets)}, and {module} has {len(wrappers)} adapters. "
                "Give this run's own config with --adapter-config."
            )
    return updates


def _matrices(module: str, parts: Parts) -> tuple[Tensor, Tensor]:
    """A and B. Refuses anything beside them that we would not merge."""
    for keys in (_LINEAR, _EMBEDDING):
        if set(keys) <= set(parts) <= {*keys, _BIAS, *_MAGNITUDES}:
            return parts[keys[0]], parts[keys[1]]
    raise CheckpointError(f"{module} has {some(parts)}, which is no LoRA that can be merged here. Use --format peft.")


def _misfit(name: str, weight: Tensor, down: Tensor, up: Tensor) -> CheckpointError:
    return CheckpointError(
        f"{name} is {list(weight.shape)}, and its adapter's matrices are {list(up.shape)} and {list(down.shape)}. "
        "Give --base the whole, unquantised model that training started from, resized as in the job."
    )


def weight_of(module: str, weights: Collection[str]) -> str:
    """The name of the weight that an adapter on this layer updates."""
    for name in (f"{module}.weight", f"{module}.in_proj_weight"):  # the second is nn.MultiheadAttention's
        if name in weights:
            return name
    raise CheckpointError(f"There is an adapter on {module}, and no {module}.weight. Give the model's own with --base.")


def _on_layer(name: str, parts: Parts, weights: Mapping[str, Tensor], config: AdapterConfig) -> Update:
    """For the weight of a linear layer, an embedding or a convolution."""
    module = name.rpartition(".")[0]
    down, up = _matrices(module, parts)
    weight = weights[name]
    if len(up.shape) > 2 and up.shape[1] < down.shape[0]:
        raise CheckpointError(
            f"{module} is a grouped convolution, and its adapter mixes the groups. Use --format peft."
        )
    shape = (up.shape[0], *down.shape[1:])
    if _EMBEDDING[0] in parts:
        transposed = True
    elif len(shape) == 2 and shape[0] == shape[1]:
        transposed = _is_square_conv1d(module, weights, config)
    else:
        transposed = len(shape) == 2 and weight.shape != shape
    if weight.shape != (shape[::-1] if transposed else shape) or prod(up.shape[1:]) != down.shape[0]:
        raise _misfit(name, weight, down, up)

    factors = Factors(up, down, config.scale(module, down.shape[0]), transposed)
    magnitudes = next((parts[key] for key in _MAGNITUDES if key in parts), None)
    return Update(factors, magnitudes, parts.get(_BIAS))


def _is_square_conv1d(module: str, weights: Mapping[str, Tensor], config: AdapterConfig) -> bool:
    """Whether a square layer is GPT-2's Conv1D, whose weight is [inputs, outputs] and which always has a bias.

    PEFT goes by the layer's class, and the config keeps only the last layer's answer. So its neighbours count first.
    """
    if f"{module}.bias" not in weights:
        return False
    parent = module.rpartition(".")[0]
    for name, weight in weights.items():
        sibling = name.removesuffix(".weight")
        bias = weights.get(f"{sibling}.bias")
        is_oblong = len(weight.shape) == 2 and weight.shape[0] != weight.shape[1]
        if bias is not None and is_oblong and sibling.rpartition(".")[0] == parent:
            return bias.numel == weight.shape[1]
    return bool(config.settings.get("fan_in_fan_out"))


def _targeted_parameters(module: str, weights: Mapping[str, Tensor], config: AdapterConfig) -> list[str]:
    """The module's own tensors that target_parameters names, in the order in which PEFT wraps them."""
    endings = config.settings.get("target_parameters") or ()
    targets = set()
    for ending in endings:
        name = f"{module}.{ending.rpartition('.')[2]}"
        if name in weights and f".{name}".endswith(f".{ending}"):
            targets.add(name)
    if len(targets) < 2:
        return list(targets)
    in_order = [f"{module}.{leaf}" for leaf in _ORDER_IN_EXPERTS if f"{module}.{leaf}" in targets]
    if len(in_order) < len(targets):
        raise CheckpointError(
            f"The save does not tell which adapter is on which of {some(targets)}. Use --format peft."
        )
    return in_order


def _on_parameters(
    parts_by_name: Mapping[str, Parts], weights: Mapping[str, Tensor], config: AdapterConfig
) -> dict[str, Update]:
    """For one module's bare matrices, or its stacks of experts. Those lie all the same way round."""
    matrices = {name: _matrices(name, parts) for name, parts in parts_by_name.items()}
    ways_round = {False, True}
    for name, (down, up) in matrices.items():
        shape = (up.shape[0], down.shape[1])
        ways_round &= _ways_that_fit(weights[name], shape)
        if not ways_round:
            raise _misfit(name, weights[name], down, up)
    if len(ways_round) > 1:
        raise CheckpointError(
            f"{some(matrices)} is square, so nothing shows which way round its update goes. Use --format peft."
        )

    transposed = ways_round.pop()
    updates = {}
    for name, (down, up) in matrices.items():
        experts = weights[name].shape[0] if len(weights[name].shape) == 3 else None
        scale = config.scale(name, down.shape[0] // (experts or 1))
        updates[name] = Update(Factors(up, down, scale, transposed, experts), None, None)
    return updates


def _ways_that_fit(weight: Tensor, shape: tuple[int, int]) -> set[bool]:
    """Whether an update of this shape fits as it is (False) or transposed (True)."""
    if len(weight.shape) == 2:
        return {False} if weight.shape == shape else set()
    return {transposed for transposed in (False, True) if weight.shape[1:] == (shape[::-1] if transposed else shape)}
