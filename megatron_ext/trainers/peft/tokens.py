"""trainable_token_indices: single rows of an embedding or a head, which PEFT trains in the place of the frozen ones."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from megatron_ext.core.dtypes import FLOAT32
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Box
from megatron_ext.core.tensors import Mosaic, Tensor, cast
from megatron_ext.trainers.peft.config import AdapterConfig


def indices_for(modules: Sequence[str], config: AdapterConfig) -> list[int]:
    """The tokens that these modules share. The config has one list, or one for each ending of a module's name."""
    indices = config.settings.get("trainable_token_indices")
    if isinstance(indices, dict):
        lists = [listed for ending, listed in indices.items() if any(name.endswith(ending) for name in modules)]
        indices = next(iter(lists), None)
    if not isinstance(indices, list) or not all(type(index) is int for index in indices):
        raise CheckpointError(
            f"{config.path} has no trainable_token_indices for {modules[0]}. "
            "Give this run's own config with --adapter-config."
        )
    return indices


def with_trained_rows(name: str, weight: Tensor, trained: Tensor, indices: Sequence[int]) -> Tensor:
    """The weight in float32, with each row of `trained` at its index."""
    rows = weight.shape[0]
    are_distinct_rows = len({index for index in indices if 0 <= index < rows}) == len(indices)
    if trained.shape != (len(indices), *weight.shape[1:]) or not are_distinct_rows:
        raise CheckpointError(
            f"{name} is {list(weight.shape)}, and the adapter has {list(trained.shape)} for {len(indices)} tokens up "
            f"to {max(indices, default=0)}. Give --base the model that training started from, resized as in the job."
        )
    whole = Box.whole(weight.shape)
    replaced = [(whole.along(0, index, index + 1), (row, 0)) for row, index in enumerate(indices)]
    edges = [-1, *sorted(indices), rows]
    between = [whole.along(0, last + 1, following) for last, following in pairwise(edges) if last + 1 < following]
    kept = [(box, box.start) for box in between]
    return Mosaic(weight.shape, FLOAT32, [(cast(weight, FLOAT32), kept), (cast(trained, FLOAT32), replaced)])
