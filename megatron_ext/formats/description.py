"""What a format tells `inspect` about a checkpoint, beyond the neutral fields. The dicts are printed by --json."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypedDict

from megatron_ext.core.notes import Note


class StageSummary(TypedDict):
    """What one pipeline stage holds."""

    layer_files: list[int]
    transformer_layers: list[int]
    parameters: int


class Fit(TypedDict):
    """A topology for a given number of GPUs."""

    tp: int
    pp: int
    dp: int
    ep: int
    bytes_per_gpu: int
    batch_divides: bool  # whether the run can keep its global batch and its micro batch


@dataclass(frozen=True)
class Description:
    """A format leaves out what its checkpoints do not have."""

    model: dict[str, object]  # its "family", and whatever sizes are known
    valid_degrees: dict[str, list[int]]  # for "tp", "pp" and "ep"
    bytes_per_gpu: int  # of weights and optimizer state, on the fullest
    fits: list[Fit] | None  # None unless a number of GPUs was given
    backend: str | None = None  # what saved it, if that was not DeepSpeed
    deepspeed_release: str | None = None
    zero_stage: int | None = None
    consumed_samples: float | None = None
    optimizer_wrapper: str | None = None  # the class that the trainer put around the optimizer
    optimizer_step: int | None = None
    stages: list[StageSummary] = field(default_factory=list)
    oddities: list[Note] = field(default_factory=list)


def finite_number(value: object) -> float | None:
    """The value if JSON can hold it as a number. A pickle may have anything in its place."""
    if isinstance(value, (int, float)) and abs(value) < float("inf"):
        return value
    return None
