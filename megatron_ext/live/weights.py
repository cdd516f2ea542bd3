"""Changes weights and moments between steps. Every function here must be called on every rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal
from zlib import crc32

import torch
import torch.distributed as dist

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.parameter import Kind
from megatron_ext.core.placement import Replicated
from megatron_ext.live.collectives import agreed, from_all
from megatron_ext.live.model import Arguments, Changes, LiveModel, as_integers
from megatron_ext.options import PathLike
from megatron_ext.transforms import rename

Names = str | Sequence[str] | None
Moments = Literal["keep", "reset"]
Key = tuple[str, str | None]  # a name, and an optimizer state or None for the value


class Weights(dict[str, torch.Tensor]):
    """Whole tensors by name. `states` has the optimizer states that were asked for, by state and then name."""

    states: dict[str, dict[str, torch.Tensor]]


def _prepared(model: LiveModel, names: Names, moments: str, states: Sequence[str]) -> list[str]:
    with agreed():
        if moments not in ("keep", "reset"):
            raise CheckpointError(f"moments takes 'keep' or 'reset', not {moments!r}. To set them, ask for states=.")
        chosen = model.select(names)
        for name in chosen:
            model.placement(name)
            entry = model.entries[name]
            if entry.kind == Kind.TRAINABLE and (absent := [state for state in states if state not in entry.moments]):
                has = f"It has {some(entry.moments)}." if entry.moments else "It has none before its first step."
                raise CheckpointError(f"The optimizer has no {absent[0]} for {name}. {has}")
    if len(set(from_all(crc32(repr((chosen, moments, list(states))).encode())))) > 1:
        raise CheckpointError("The ranks asked for different tensors. Give every rank the same names, of any stage.")
    return chosen


def _checked(model: LiveModel, key: Key, value: Any) -> torch.Tensor:
    name, entry = key[0], model.entries[key[0]]
    shape = model.placement(name).shard_shape(0, 1)
    tensor = torch.as_tensor(value).detach()
    if tuple(tensor.shape) != shape or tensor.is_floating_point() != entry.dtype.is_floating_point:
        raise CheckpointError(
            f"The new {name} is {tensor.dtype} {list(tensor.shape)}, and the model's is {entry.dtype} {list(shape)}. "
            "Nothing was changed."
        )
    return tensor


def _share(changes: Changes, mine: Mapping[Key, torch.Tensor]) -> list[str]:
    """Stages each tensor as the lowest rank that offers it has it. Gives the names that were offered."""
    model = changes.model
    owners: dict[Key, int] = {}
    for rank, keys in enumerate(from_all(list(mine))):
        owners |= {key: rank for key in keys if key not in owners}
    for (name, state), rank in owners.items():
        shape, dtype = model.placement(name).shard_shape(0, 1), model.entries[name].whole_dtype
        whole = torch.empty(shape, dtype=dtype, device=model.engine.device)
        if rank == dist.get_rank():
            whole.copy_(mine[name, state])
        if whole.numel():
            dist.broadcast(as_integers(whole), rank)
        changes.set(name, state, whole)
    return list(dict.fromkeys(name for name, _ in owners))


@contextmanager
def _editing(changes: Changes, names: Sequence[str], moments: str, states: Sequence[str]) -> Iterator[Weights]:
    model, weights = changes.model, Weights()
    weights.update({name: model.gather(name) for name in names})
    trained = [name for name in names if model.entries[name].kind == Kind.TRAINABLE]
    weights.states = {state: {name: model.gather(name, state) for name in trained} for state in states}

    def everything() -> dict[Key, Any]:
        held = [(None, weights), *weights.states.items()]
        return {(name, state): value for state, own in held for name, value in own.items()}

    before = {key: tensor.clone() for key, tensor in everything().items()}
    changed = {}
    with agreed():
        yield weights
        for key, value in everything().items():
            if key not in before:
                raise CheckpointError(f"{key[0]} is not among the chosen tensors, {some(names)}. Nothing was changed.")
            tensor = _checked(model, key, value).to(before[key]).contiguous()
            if not torch.equal(as_integers(tensor), as_integers(before[key])):
                changed[key] = tensor
    before.clear()
    for name in names if moments == "reset" else ():
        changes.reset_moments(name)
    _share(changes, changed)


@contextmanager
def edit_weights(
    engine: Any,
    names: Names = None,
    *,
    moments: Moments = "keep",
    states: Sequence[str] = (),
    args: Arguments = None,
    rules: PathLike | None = None,
) -> Iterator[Weights]:
    """Gives every rank the chosen tensors whole, in float32, to change in place or to replace.

    On exit all copies on all ranks take the version of the lowest rank that changed a tensor. If the block raises
    on any rank, it raises on all and nothing changes.
    """
    changes = Changes(LiveModel(engine, args, rules))
    with _editing(changes, _prepared(changes.model, names, moments, states), moments, states) as weights:
        yield weights
    changes.commit()


def map_weights(
    engine: Any,
    function: Callable[..., torch.Tensor | None],
    names: Names = None,
    *,
    moments: Moments = "keep",
    states: Sequence[str] = (),
    args: Arguments = None,
    rules: PathLike | None = None,
) -> None:
    """edit_weights one tensor at a time. `function(name, tensor)` changes it in place or returns a new one.

    The optimizer's `states` are passed as keyword arguments for trainable tensors, to change in place.
    """
    changes = Changes(LiveModel(engine, args, rules))
    for name in _prepared(changes.model, names, moments, states):
        with _editing(changes, [name], moments, states) as weights:
            result = function(name, weights[name], **{s: own[name] for s, own in weights.states.items() if own})
            if result is not None:
                weights[name] = result
    changes.commit()


def load_state_dict(
    engine: Any,
    state_dict: Mapping[str, Any] | None,
    *,
    rename_prefix: Mapping[str, str] | None = None,
    moments: Moments = "keep",
    args: Arguments = None,
    rules: PathLike | None = None,
) -> list[str]:
    """Sets whole tensors, all or some. One rank may give them and the others None. Gives the names that were set."""
    model = LiveModel(engine, args, rules)
    _prepared(model, (), moments, ())
    changes = Changes(model)
    mine: dict[Key, torch.Tensor] = {}
    with agreed():
        new_name = rename.by_prefix(rename_prefix or {}, state_dict) if state_dict else str
        given = {new_name(name): value for name, value in (state_dict or {}).items()}
        if unknown := [name for name in given if name not in model.entries and name not in model.aliases]:
            raise CheckpointError(
                f"The model has no {some(unknown)}. It has {some(model.entries)}. Nothing was changed."
            )
        for name, value in given.items():
            key = (model.aliases.get(name, name), None)
            tensor = _checked(model, key, value)
            if not torch.equal(mine.setdefault(key, tensor).to(tensor), tensor):
                raise CheckpointError(f"{name} is tied to {key[0]}, and their new values differ. Give only one.")
    names = _share(changes, mine)
    for name in names if moments == "reset" else ():
        changes.reset_moments(name)
    changes.commit()
    return names


def _drift(
    model: LiveModel, names: Names, settle: Callable[[str, str | None, list[torch.Tensor]], None]
) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for name in _prepared(model, names, "keep", ()):
        entry = model.entries[name]
        for state in (
            (entry.best, *entry.moments) if isinstance(model.placement(name), Replicated) and model.tp > 1 else ()
        ):
            if not model.is_summed(name, state):
                copies = [model.gather(name, state, rank) for rank in range(model.tp)]
                if any(not torch.equal(as_integers(copy), as_integers(copies[0])) for copy in copies):
                    gap = max(float((copy.double() - copies[0].double()).abs().max()) for copy in copies)
                    found.setdefault(name, {})[state] = gap
                    settle(name, None if state == entry.best else state, copies)
    return found


def measure_drift(
    engine: Any, names: Names = None, *, args: Arguments = None, rules: PathLike | None = None
) -> dict[str, dict[str, float]]:
    """For each replicated tensor whose TP ranks disagree, the largest difference from rank 0, by state."""
    return _drift(LiveModel(engine, args, rules), names, lambda name, state, copies: None)


def sync_replicas(
    engine: Any,
    how: Literal["average", "first"],
    names: Names = None,
    *,
    args: Arguments = None,
    rules: PathLike | None = None,
) -> dict[str, dict[str, float]]:
    """Brings drifted replicas back in step, moments included. Gives the drift that there was."""
    if how not in ("average", "first"):
        raise CheckpointError(f"how takes 'average' or 'first', not {how!r}.")
    changes = Changes(LiveModel(engine, args, rules))

    def settle(name: str, state: str | None, copies: list[torch.Tensor]) -> None:
        mean = how == "average" and copies[0].is_floating_point()
        changes.set(name, state, sum(copies[1:], copies[0]) / len(copies) if mean else copies[0])

    found = _drift(changes.model, names, settle)
    changes.commit()
    return found
