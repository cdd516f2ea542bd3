"""Completes a checkpoint that lacks its frozen weights, from the model that training started with."""

from __future__ import annotations

import re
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
from megatron_ext.models import module_kinds
from megatron_ext.models.derived import is_derived
from megatron_ext.models.hf_config import Config
from megatron_ext.transforms import base_names
from megatron_ext.transforms.base_names import Fitted, JobModules, module_of, unwrapped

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


@dataclass(frozen=True)
class _Model:
    """What the checkpoint tells of the model that it was saved from."""

    saved: set[str]  # the names that have values
    missing: set[str]  # the names that are known to lack them
    modules: JobModules
    lists_modules: bool  # whether `modules` also has those of which nothing was saved
    may_lack_more: bool  # whether weights may be absent that are not in `missing`

    @staticmethod
    def of(checkpoint: Checkpoint) -> _Model:
        saved = {*checkpoint.parameters, *checkpoint.aliases}
        missing = set(checkpoint.missing)
        modules = JobModules({*checkpoint.outline.modules, *map(module_of, saved | missing)})

        # Where an exclusion leaves no trace, only the list of modules tells what belongs to the model.
        lists_modules = bool(checkpoint.outline.modules)
        may_hide_exclusions = lists_modules and not checkpoint.outline.records_exclusions
        may_lack_more = checkpoint.excluded is not None or may_hide_exclusions
        return _Model(saved, missing, modules, lists_modules, may_lack_more)

    def lacks(self, name: str) -> bool:
        """Whether one of the base's tensors belongs to this model, and was not saved."""
        if name in self.missing:
            return True
        if name in self.saved or not self.may_lack_more or is_derived(name):  # a buffer is saved if the model keeps it
            return False
        return not self.lists_modules or not module_of(name) or self.modules.has_module_for(name)


def _check_same_shape(name: str, parameter: Parameter, base_tensor: Tensor) -> None:
    """A tensor that both have shows whether it is the right base. Its rows may differ: a vocabulary may have grown."""
    shape = parameter.placement.shard_shape(0, 1)
    is_one_row = shape[:1] == (1,) == base_tensor.shape[:1]  # such as BART's final_logits_bias, which grows sideways
    if shape[1:] != base_tensor.shape[1:] and not is_one_row:
        raise CheckpointError(
            f"{name} is {list(shape)} here and {list(base_tensor.shape)} in the base. Give the right one."
        )


def check_fits_adapter(name: str, base_tensor: Tensor, checkpoint: Checkpoint) -> None:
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
                "Give the whole, unquantised model that training started from, resized as in the job."
            )


def _as_frozen(name: str, base_tensor: Tensor, checkpoint: Checkpoint) -> Parameter:
    """The base's tensor as the parameter `name`, if it fits what the checkpoint knows of that."""
    saved_dtype = checkpoint.placeholders.get(name)
    if saved_dtype is not None and is_float(saved_dtype) and not is_float(base_tensor.dtype):
        raise CheckpointError(
            f"{name} is quantised ({base_tensor.dtype.name}) in the base. Give the unquantised model."
        )
    return Parameter(Kind.FROZEN, Opaque((base_tensor.shape,)), {WEIGHT: Replicas.of({WHOLE: base_tensor})})


def _kind_of(name: str, checkpoint: Checkpoint) -> Kind | None:
    """None for a tensor that was not saved."""
    return checkpoint.parameters[name].kind if name in checkpoint.parameters else None


def _with_tied_names(base: Fitted, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The base's tensors under all their names. Its files hold a tied weight once."""
    tensors = dict(base.tensors)
    ties = [*base.ties.items(), *checkpoint.aliases.items()]
    for tied, source in ties:
        if tied in tensors:
            tensors.setdefault(source, tensors[tied])
    for tied, source in ties:
        # A placeholder beside a trained weight may be tied to that, in a save that records no ties.
        is_stale = tied in checkpoint.placeholders and _kind_of(source, checkpoint) == Kind.TRAINABLE
        if source in tensors and not is_stale:
            tensors.setdefault(tied, tensors[source])
    return tensors


def _tied_to_saved(base: Fitted, checkpoint: Checkpoint, model: _Model) -> dict[str, str]:
    """The excluded weights that were saved all the same: DeepSpeed leaves only the first name of a tied one out."""
    aliases = {}
    for pair in base.ties.items():
        for name, other in (pair, pair[::-1]):
            is_saved_frozen = _kind_of(other, checkpoint) not in (None, Kind.TRAINABLE)
            if is_saved_frozen and name not in checkpoint.placeholders and model.lacks(name):
                aliases[name] = other
    return aliases


class _Taken(NamedTuple):
    """What a checkpoint gains, under its own names."""

    parameters: dict[str, Parameter]
    aliases: dict[str, str]


def _take(checkpoint: Checkpoint, model: _Model, base: Fitted) -> _Taken:
    """The base's tensors that the checkpoint lacks. Those that are one tensor in the base stay tied."""
    taken = _Taken({}, _tied_to_saved(base, checkpoint, model))
    first_names: dict[Tensor, str] = {}
    for name, tensor in _with_tied_names(base, checkpoint).items():
        if name in checkpoint.parameters and checkpoint.topology.tp == 1:
            _check_same_shape(name, checkpoint.parameters[name], tensor)
        elif name in taken.aliases or not model.lacks(name):
            continue
        elif tensor in first_names and name not in checkpoint.aliases.values():
            taken.aliases[name] = first_names[tensor]
        else:
            first_names[tensor] = name
            taken.parameters[name] = _as_frozen(name, tensor, checkpoint)
    return taken


def _modules_of_absent_layers(model: _Model, base_names: Iterable[str]) -> list[str]:
    """The modules of layers of which the base has nothing, though it has these modules' weights for other layers."""
    layers_in_base = set()
    modules_with_weights = set()
    for name in base_names:
        if match := _IN_LAYER.fullmatch(unwrapped(module_of(name))):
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
    checkpoint: Checkpoint, model: _Model, base: Fitted, taken: Collection[str], left_over: Collection[str]
) -> tuple[str, ...]:
    """Where weights are still missing, now that those of the base are taken."""
    complete = {*model.saved, *taken}
    filled_modules = {unwrapped(module_of(name)) for name in complete if not name.endswith(".bias")}
    excluded = []
    for name in checkpoint.excluded or ():
        # PEFT's base layer need not call its tensor 'weight': fused experts do not.
        is_filled = name.endswith(f"{_BASE_LAYER}.weight") and unwrapped(module_of(name)) in filled_modules
        if name not in complete and not is_filled and not name.endswith(_ANY_TENSOR):
            excluded.append(name)
    if not model.may_lack_more:
        return tuple(excluded)

    # Of a module with no tensor on either side, only the name and its like in other layers tell whether it had any.
    occupied = set(JobModules(map(module_of, (*complete, *excluded, *checkpoint.placeholders))))
    empty = [module for module in sorted(model.modules) if module not in occupied]
    replaced = tuple(f"{module_of(module)}." for module in model.modules if module.endswith(".modules_to_save"))
    in_absent_layers = set(_modules_of_absent_layers(model, base.tensors))
    left_over_modules = {module_of(name).rpartition(".")[2] for name in left_over}
    for module in empty:
        if module.startswith(replaced) or ".lora_" in module or ".trainable_tokens_" in module:
            continue
        if module in in_absent_layers or module_kinds.has_weights(module.rpartition(".")[2], left_over_modules):
            excluded.append(module + _ANY_TENSOR)
    return tuple(excluded)


class Completed(NamedTuple):
    """A checkpoint with the weights of its base."""

    checkpoint: Checkpoint
    taken: list[str]  # the parameters that came from the base
    saved_through_ties: list[str]  # the frozen weights that the save has all the same
    in_base: dict[str, Tensor]  # all of the base's tensors, under the job's names


def completed(checkpoint: Checkpoint, base_tensors: Mapping[str, Tensor], config: Config) -> Completed:
    """With the weights that it lacks, and only those, from a base model. Whatever stays missing is still listed.

    `config` is the base's, or empty.
    """
    model = _Model.of(checkpoint)
    base = base_names.fitted(base_tensors, config, model.modules)
    taken = _take(checkpoint, model, base)
    taken_names = {*taken.parameters, *taken.aliases}
    if not taken_names and checkpoint.missing:
        raise CheckpointError(f"The base model has none of {some(checkpoint.missing)}. It has {some(base_tensors)}.")

    saved_through_ties = list(_tied_to_saved(base, checkpoint, model).values())
    in_base = _with_tied_names(base, checkpoint)
    used = {*model.saved, *taken_names}
    left_over = [name for name in base.tensors if name not in used and not is_derived(name)]
    order = dict.fromkeys([*checkpoint.state_dict_names(), *taken.parameters, *taken.aliases])
    checkpoint = replace(
        checkpoint,
        outline=replace(checkpoint.outline, order=tuple(order)),
        parameters={**checkpoint.parameters, **taken.parameters},
        aliases={**checkpoint.aliases, **taken.aliases},
        placeholders={name: dtype for name, dtype in checkpoint.placeholders.items() if name not in taken_names},
        excluded=_still_excluded(checkpoint, model, base, taken_names, left_over) or None,
    )
    if taken.parameters:
        checkpoint = checkpoint.noting(Note.of("taken-from-base", names=list(taken.parameters)))
    if left_over:
        names = [unwrapped(name).removeprefix(base.prefix) for name in left_over]
        checkpoint = checkpoint.noting(Note.of("not-taken-from-base", names=names))
    return Completed(checkpoint, list(taken.parameters), saved_through_ties, in_base)
