"""The layers that AutoEP has replaced, and the names of their tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from megatron_ext.core.errors import CheckpointError, some

STACKS = ("w1", "w2", "w3")


@dataclass(frozen=True)
class StackedLayer:
    """One MoE layer whose experts are stacked."""

    number: int  # in the names of its experts' files
    path: str  # of its module. Empty if it is the whole model

    def inside(self, key: str) -> str:
        """The model's name for something in this layer."""
        if not self.path:
            return key
        return f"{self.path}.{key}"

    @property
    def router(self) -> str:
        """How the names of its router's tensors begin."""
        return self.inside("router.")

    @property
    def stacks(self) -> list[str]:
        """The names of its three parameters of experts."""
        return [self.inside(f"experts.{stack}") for stack in STACKS]

    def renamed(self, rename: Callable[[str], str | None]) -> StackedLayer:
        """Under the path that its stacks get. Refuses names that DeepSpeed would not look for."""
        new_names = [rename(name) for name in self.stacks]
        path = (new_names[0] or "").removesuffix("experts.w1").removesuffix(".")
        layer = StackedLayer(self.number, path)
        if layer.stacks != new_names:
            raise CheckpointError(
                f"AutoEP loads {some(self.stacks)} together, and under these endings. Keep all three, and rename "
                "only the layer that holds them."
            )
        return layer
