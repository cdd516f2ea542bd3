"""The names that PEFT gives to tensors in a running job, and in an adapter's file.

A job's names begin with PREFIX. An adapted module M keeps its own tensors under M.base_layer, and one that is trained in
full under M.original_module. Everything that PEFT adds has the adapter's name in it, which the file leaves out.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.core.parameter import Kind

PREFIX = "base_model.model."
SAVED_MODULE = "modules_to_save"
MAGNITUDES = "lora_magnitude_vector"
TOKENS = "trainable_tokens_delta"

_ADDED = re.compile(rf"(?P<module>.+?)\.(?P<part>lora_\w+|{SAVED_MODULE}|{TOKENS})\.(?P<adapter>[^.]+)(?P<rest>\..+)?")
_AROUND_MODULES = re.compile(r"(?<![^.])(base_layer|original_module)\.")
_TORCH_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


class Added(NamedTuple):
    """A tensor that PEFT has added to a module."""

    module: str  # as the job names it, with any base_layer on the way
    part: str  # such as lora_A, or SAVED_MODULE
    adapter: str
    rest: str  # such as ".weight". It may be empty

    @property
    def name_in_file(self) -> str:
        """Its key in adapter_model.safetensors."""
        if self.part == SAVED_MODULE:
            return self.module + self.rest
        if self.part == MAGNITUDES:
            return f"{self.module}.{self.part}"
        return f"{self.module}.{self.part}{self.rest}"


def added(name: str) -> Added | None:
    """None for a tensor of the model itself."""
    match = _ADDED.fullmatch(without_torch_wrappers(name))
    if match is None:
        return None
    return Added(match["module"], match["part"], match["adapter"], match["rest"] or "")


def without_torch_wrappers(name: str) -> str:
    """Less what torch.compile and activation checkpointing put into it."""
    return _TORCH_WRAPPERS.sub("", name)


def in_plain_model(name: str) -> str:
    """What the model calls one of its own tensors or modules without PEFT."""
    inside = without_torch_wrappers(name).removeprefix(PREFIX)
    return _AROUND_MODULES.sub("", f"{inside}.").removesuffix(".")


def chosen_adapter(checkpoint: Checkpoint, requested: str | None) -> str:
    """The name of the adapter that the user asked for, or else of the only one that the run trains."""
    adapters = set()
    trained = set()
    for name, parameter in checkpoint.parameters.items():
        if addition := added(name):
            adapters.add(addition.adapter)
            if parameter.kind == Kind.TRAINABLE:
                trained.add(addition.adapter)
    if not adapters:
        raise CheckpointError(
            f"{checkpoint.location.folder} holds no LoRA adapter of PEFT's. Use --format hf or safetensors, "
            "without --merge-lora."
        )
    _refuse_outer_prefix(checkpoint.parameters)
    if requested in adapters:
        return str(requested)
    if requested is None and len(trained or adapters) == 1:
        return (trained or adapters).pop()
    raise CheckpointError(f"Which adapter is meant? Give --adapter {choices(sorted(adapters))}.")


def _refuse_outer_prefix(names: Collection[str]) -> None:
    """A model to which adapters were added in place has no prefix at all, and is fine."""
    for name in map(without_torch_wrappers, names):
        outer, prefix, _ = name.partition(PREFIX)
        if prefix and outer:
            raise CheckpointError(f"The names begin with '{outer}', as under a wrapper. Pass --strip-prefix {outer}")
