"""Completes a checkpoint that lacks its frozen weights, from the model that training started with."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.dtypes import is_float
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import WEIGHT, Kind, Parameter, Replicas
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.tensors import Tensor
from megatron_ext.models import compiled

_BASE_LAYER = ".base_layer"  # where PEFT puts the module that it adapts
_ANY_TENSOR = ".*"  # after a module's name in `excluded`: whichever tensors it may have had
_IN_LAYER = re.compile(r"(?P<stack>.*?\.)(?P<number>\d+)\.(?P<module>.+)")  # such as model.layers.3.mlp.up_proj


class _Factors(NamedTuple):
    """The names of the two factors of a low-rank update, inside the module that they adapt."""

    down: str  # of shape [rank, inputs]
    up: str  # of shape [outputs, rank]


_ADAPTERS = (
    _Factors("lora_A.default.weight", "lora_B.default.weight"),  # PEFT
    _Factors("lora_weight_1.weight", "lora_weight_2.weight"),  # DeepSpeed's OptimizedLinear
)


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _wrapper_prefix(modules: Collection[str], base_names: Iterable[str]) -> str:
    """What a wrapper (PEFT, Lightning) put before the base's names: the prefix under which most modules match."""
    base_modules = {_module_of(compiled.plain(name)) for name in base_names}
    votes: Counter[str] = Counter()
    for module in sorted({compiled.plain(module) for module in modules}):
        prefix = ""
        for part in module.split("."):
            if module[len(prefix) :] in base_modules:
                votes[prefix] += 1
            prefix += f"{part}."
    if not votes:
        return ""

    most_votes = max(votes.values())
    best = [prefix for prefix, count in votes.items() if count == most_votes]
    if "" in best:
        return ""
    if len(best) > 1:
        raise CheckpointError(f"The base model fits equally under {some(best)}. Save it with the checkpoint's names.")
    return best[0]


@dataclass(frozen=True)
class _Model:
    """What the checkpoint tells of the model that it was saved from."""

    saved: set[str]  # the names that have values
    missing: set[str]  # the names that are known to lack them
    modules: set[str]
    lists_modules: bool  # whether `modules` also has those of which nothing was saved
    may_lack_more: bool  # whether weights may be absent that are not in `missing`
    prefix: str  # stands before the base's names
    compiled_modules: set[str]  # those that torch.compile has put into the names

    @staticmethod
    def of(checkpoint: Checkpoint, base_names: Iterable[str]) -> _Model:
        saved = {*checkpoint.parameters, *checkpoint.aliases}
        missing = set(checkpoint.missing)
        modules = set(checkpoint.outline.modules)
        modules |= {_module_of(name) for name in saved | missing}
        modules |= {module.removesuffix(_BASE_LAYER) for module in modules}

        # Where an exclusion leaves no trace, only the list of modules tells what belongs to the model.
        lists_modules = bool(checkpoint.outline.modules)
        may_hide_exclusions = lists_modules and not checkpoint.outline.records_exclusions
        may_lack_more = checkpoint.excluded is not None or may_hide_exclusions
        prefix = _wrapper_prefix(modules, base_names)
        return _Model(saved, missing, modules, lists_modules, may_lack_more, prefix, compiled.wrappers_in(modules))

    def placed(self, base_name: str) -> str:
        """The name of one of the base's tensors inside this model's wrappers."""
        return compiled.wrapped(self.prefix + base_name, self.compiled_modules)

    def name_for(self, base_name: str) -> str:
        """The checkpoint's name for one of the base's tensors."""
        module, _, leaf = self.placed(base_name).rpartition(".")
        if module + _BASE_LAYER in self.modules:
            return f"{module}{_BASE_LAYER}.{leaf}"
        return self.placed(base_name)

    def lacks(self, base_name: str) -> bool:
        """Whether one of the base's tensors belongs to this model, and was not saved."""
        name = self.name_for(base_name)
        if name in self.missing:
            return True
        if name in self.saved or not self.may_lack_more:
            return False
        return not self.lists_modules or _module_of(self.placed(base_name)) in self.modules


def _check_same_shape(name: str, parameter: Parameter, base_tensor: Tensor) -> None:
    """A tensor that both have shows whether it is the right base. Its rows may differ: a vocabulary may have grown."""
    shape = parameter.placement.shard_shape(0, 1)
    if shape[1:] != base_tensor.shape[1:]:
        raise CheckpointError(
            f"{name} is {list(shape)} here and {list(base_tensor.shape)} in the base. Give the right one."
        )


def _check_fits_adapter(name: str, base_tensor: Tensor, checkpoint: Checkpoint) -> None:
    """A low-rank update has the shape of the weight that it adapts, or that of its transpose."""
    is_stack_of_experts = len(base_tensor.shape) > 2
    if is_stack_of_experts or checkpoint.topology.tp != 1:
        return
    module = name.removesuffix(".weight").removesuffix(_BASE_LAYER)
    for factors in _ADAPTERS:
        down = checkpoint.parameters.get(f"{module}.{factors.down}")
        up = checkpoint.parameters.get(f"{module}.{factors.up}")
        if down is None or up is None or down.ndim != 2:
            continue
        outputs = up.placement.shard_shape(0, 1)[0]
        inputs = down.placement.shard_shape(0, 1)[1]
        if base_tensor.shape not in ((outputs, inputs), (inputs, outputs)):
            raise CheckpointError(
                f"{name} is {list(base_tensor.shape)} in the base, and its adapter is for {[outputs, inputs]}. "
                "Give the whole, unquantised model that training started from."
            )


def _as_frozen(name: str, base_tensor: Tensor, checkpoint: Checkpoint) -> Parameter:
    """The base's tensor as the parameter `name`, if it fits what the checkpoint knows of that."""
    saved_dtype = checkpoint.placeholders.get(name)
    if saved_dtype is not None and is_float(saved_dtype) and not is_float(base_tensor.dtype):
        raise CheckpointError(
            f"{name} is quantised ({base_tensor.dtype.name}) in the base. Give the unquantised model."
        )
    _check_fits_adapter(name, base_tensor, checkpoint)
    return Parameter(Kind.FROZEN, Opaque((base_tensor.shape,)), {WEIGHT: Replicas.of({WHOLE: base_tensor})})


def _take(checkpoint: Checkpoint, model: _Model, base: Mapping[str, Tensor]) -> dict[str, Parameter]:
    """The base's tensors that the checkpoint lacks, under the checkpoint's names."""
    taken = {}
    for base_name, base_tensor in base.items():
        name = model.name_for(base_name)
        if name in checkpoint.parameters and checkpoint.topology.tp == 1:
            _check_same_shape(name, checkpoint.parameters[name], base_tensor)
        elif model.lacks(base_name):
            taken[name] = _as_frozen(name, base_tensor, checkpoint)

    for alias, name in checkpoint.aliases.items():  # the base may hold a tied weight under its other name
        base_name = compiled.plain(alias)[len(model.prefix) :]
        if name in model.missing and name not in taken and base_name in base:
            taken[name] = _as_frozen(name, base[base_name], checkpoint)
    return taken


def _modules_of_absent_layers(model: _Model, base_names: Iterable[str]) -> list[str]:
    """The modules of layers of which the base has nothing, though it has these modules' weights for other layers."""
    layers_in_base = set()
    modules_with_weights = set()
    for base_name in base_names:
        if match := _IN_LAYER.fullmatch(_module_of(model.placed(base_name))):
            layers_in_base.add((match["stack"], match["number"]))
            modules_with_weights.add((match["stack"], match["module"]))

    absent = []
    for module in sorted(model.modules):
        match = _IN_LAYER.fullmatch(module)
        if match is None or (match["stack"], match["number"]) in layers_in_base:
            continue
        if (match["stack"], match["module"]) in modules_with_weights:
            absent.append(module)
    return absent


def _still_excluded(
    checkpoint: Checkpoint, model: _Model, base_names: Iterable[str], taken: Collection[str]
) -> tuple[str, ...]:
    """Where weights may still be missing, now that those of the base are taken."""
    excluded = [name for name in checkpoint.excluded or () if name not in taken]
    absent_modules = _modules_of_absent_layers(model, base_names)
    if not absent_modules:
        # A module with no tensor on either side has no weights, unless it is tied to another.
        return tuple(name for name in excluded if not name.endswith(_ANY_TENSOR))

    # The base is only a part of a model, so that a module without tensors may well lack them.
    if model.may_lack_more:
        excluded += [module + _ANY_TENSOR for module in absent_modules]
    filled_modules = {_module_of(name).removesuffix(_BASE_LAYER) for name in (*model.saved, *taken)}
    return tuple(name for name in dict.fromkeys(excluded) if name.removesuffix(_ANY_TENSOR) not in filled_modules)


def completed(checkpoint: Checkpoint, base: Mapping[str, Tensor]) -> Checkpoint:
    """With the weights that it lacks, and only those, from `base`. Whatever stays missing is still listed."""
    model = _Model.of(checkpoint, base)
    taken = _take(checkpoint, model, base)
    if not taken and checkpoint.missing:
        raise CheckpointError(f"The base model has none of {some(checkpoint.missing)}. It has {some(base)}.")

    checkpoint = replace(
        checkpoint,
        parameters={**checkpoint.parameters, **taken},
        placeholders={name: dtype for name, dtype in checkpoint.placeholders.items() if name not in taken},
        excluded=_still_excluded(checkpoint, model, base, taken) or None,
    )
    if taken:
        checkpoint = checkpoint.noting(Note.of("taken-from-base", names=list(taken)))
    foreign = [name for name in base if model.name_for(name) not in model.saved and not model.lacks(name)]
    if foreign:
        checkpoint = checkpoint.noting(Note.of("not-taken-from-base", names=foreign))
    return checkpoint
