"""The names that PEFT gives to tensors in a running job, and in an adapter's file.

A job's names have PREFIX at their start, or after a wrapper's own.
An adapted module M keeps its own tensors under M.base_layer, and one that is trained in full under M.original_module.
Everything that PEFT adds has the adapter's name in it, which the file leaves out.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, choices, some
from megatron_ext.core.parameter import Kind
from megatron_ext.models import compiled

PREFIX = "base_model.model."
SAVED_MODULE = "modules_to_save"
MAGNITUDES = "lora_magnitude_vector"
TOKENS = "trainable_tokens_delta"

_ADDED = re.compile(rf"(?P<module>.+?)\.(?P<part>lora_\w+|{SAVED_MODULE}|{TOKENS})\.(?P<adapter>[^.]+)(?P<rest>\..+)?")
_AROUND_MODULES = re.compile(r"(?<![^.])(base_layer|original_module|token_adapter)\.")
_CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."


class Added(NamedTuple):
    """A tensor that PEFT has added to a module."""

    module: str  # as the file names it, with any base_layer on the way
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
    match = _ADDED.fullmatch(in_file(name))
    if match is None:
        return None
    return Added(match["module"], match["part"], match["adapter"], match["rest"] or "")


def in_file(name: str) -> str:
    """A job's name as an adapter's file would have it, but for the adapter's own name.

    A model to which adapters were added in place has no PREFIX in the job, and gets it in the file.
    """
    unwrapped = compiled.plain(name).replace(_CHECKPOINT_WRAPPER, "")
    return PREFIX + unwrapped.split(PREFIX, 1)[-1]


def name_in_file(name: str) -> str:
    """A job's name without the adapter's, as PEFT's state_dict has it. Any other name stays as it is."""
    addition = added(name) if name.startswith(PREFIX) else None
    return addition.name_in_file if addition else name


def in_plain_model(name: str) -> str:
    """What the model calls one of its own tensors or modules without PEFT."""
    inside = in_file(name).removeprefix(PREFIX)
    return _AROUND_MODULES.sub("", f"{inside}.").removesuffix(".")


def adapters_in(checkpoint: Checkpoint) -> list[str]:
    """The names of its adapters."""
    return sorted({addition.adapter for addition in map(added, checkpoint.parameters) if addition})


def _holders(names: Iterable[str]) -> list[str]:
    """The modules of the job's own that are PEFT models, such as PPO's policy. '' if the whole model is one."""
    plain_names = map(compiled.plain, names)
    return sorted({name.partition(PREFIX)[0].removesuffix(".") for name in plain_names if PREFIX in name})


def other_models(checkpoint: Checkpoint, modules: Iterable[str]) -> list[str]:
    """Those of the `modules` that lie beside a PEFT model in the job's wrapper, such as PPO's value model."""
    names = checkpoint.state_dict_names()
    others = []
    for module in modules:
        rest = [name for name in names if not name.startswith(f"{module}.")]
        is_inside_peft = PREFIX in f"{module}."
        if len(rest) < len(names) and _holders(rest) and not is_inside_peft:
            others.append(module)
    return others


def chosen_adapter(checkpoint: Checkpoint, requested: str | None) -> str:
    """The name of the adapter that the user asked for, or else of the only one that the run trains."""
    if len(holders := _holders(checkpoint.parameters)) > 1:
        raise CheckpointError(
            f"The run has a PEFT model in each of {some(holders)}. Leave all but one out with --drop."
        )
    adapters = adapters_in(checkpoint)
    trained = []
    for name, parameter in checkpoint.parameters.items():
        addition = added(name)
        if addition and parameter.kind == Kind.TRAINABLE and addition.adapter not in trained:
            trained.append(addition.adapter)
    if not adapters:
        raise CheckpointError(
            f"{checkpoint.location.folder} holds no LoRA adapter of PEFT's. Use --format hf or safetensors, "
            "without --merge-lora."
        )
    if requested in adapters:
        return str(requested)
    if requested is None and len(trained or adapters) == 1:
        return (trained or adapters)[0]
    raise CheckpointError(f"Which adapter is meant? Give --adapter {choices(adapters)}.")


def outside_the_model(names: Collection[str]) -> list[str]:
    """The tensors of a wrapper around the PEFT model, such as a value head."""
    outside = [name for name in names if PREFIX not in compiled.plain(name)]
    return outside if len(outside) < len(names) else []


def refuse_dropping(part: Checkpoint, dropped: Collection[str], requested: str | None) -> None:
    """Refuses if tensors of the chosen adapter are among those that were `dropped` to leave this `part`."""
    adapter = chosen_adapter(part, requested)
    holders = _holders(part.parameters)
    needed = []
    for name in dropped:
        addition = added(name)
        has_values = not name.endswith("*")  # which stands for a module of which nothing was saved
        if addition and addition.adapter == adapter and has_values and _holders([name]) == holders:
            needed.append(name)
    if needed:
        raise CheckpointError(
            f"PEFT would miss {some(needed, 3)}, which the adapter's config calls for. Keep them, or use "
            "--format safetensors."
        )
