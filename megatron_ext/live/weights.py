"""Changes weights and moments between steps. Every public function here must be called on every rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple
from zlib import crc32

import torch
import torch.distributed as dist

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.parameter import Kind
from megatron_ext.live.changes import Changes
from megatron_ext.live.collectives import failing_together, from_all_ranks
from megatron_ext.live.model import Arguments, LiveModel, Names, byte_view
from megatron_ext.options import PathLike
from megatron_ext.transforms import rename

Moments = Literal["keep", "reset"]


class Weights(dict[str, torch.Tensor]):
    """Whole tensors by name. `states` has the optimizer states that were asked for, by state and then name."""

    states: dict[str, dict[str, torch.Tensor]]


class _Key(NamedTuple):
    """One whole tensor of the job."""

    name: str
    state: str | None  # one of the optimizer's, or None for the value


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
    model = LiveModel(engine, args, rules)
    chosen = checked_selection(model, names, moments, states)
    changes = Changes(model)
    with _editing(changes, chosen, moments, states) as weights:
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
    """Edits the weights one tensor at a time. `function(name, tensor)` changes it in place or returns a new one.

    The optimizer's `states` are passed as keyword arguments for trainable tensors, to change in place.
    """
    model = LiveModel(engine, args, rules)
    changes = Changes(model)
    for name in checked_selection(model, names, moments, states):
        with _editing(changes, [name], moments, states) as weights:
            optimizer_states = {state: by_name[name] for state, by_name in weights.states.items() if by_name}
            replacement = function(name, weights[name], **optimizer_states)
            if replacement is not None:
                weights[name] = replacement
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
    checked_selection(model, (), moments)
    offered: dict[_Key, torch.Tensor] = {}
    with failing_together():
        if state_dict:
            offered = _tensors_in(state_dict, model, rename_prefix or {})
    changes = Changes(model)
    names = _stage_on_all_ranks(changes, offered)
    if moments == "reset":
        for name in names:
            changes.reset_moments(name)
    changes.commit()
    return names


def _tensors_in(
    state_dict: Mapping[str, Any], model: LiveModel, rename_prefix: Mapping[str, str]
) -> dict[_Key, torch.Tensor]:
    """The state_dict's tensors, checked, under their first names in the model."""
    renamed = rename.by_prefix(rename_prefix, state_dict)
    values = {renamed(name): value for name, value in state_dict.items()}
    if unknown := [name for name in values if not model.has(name)]:
        raise CheckpointError(f"The model has no {some(unknown)}. It has {some(model.entries)}. Nothing was changed.")
    tensors: dict[_Key, torch.Tensor] = {}
    for name, value in values.items():
        first_name = model.aliases.get(name, name)
        tensor = _checked_tensor(model, first_name, value)
        first_given = tensors.setdefault(_Key(first_name, None), tensor)
        if not torch.equal(first_given.to(tensor), tensor):
            raise CheckpointError(f"{name} is tied to {first_name}, and their new values differ. Give only one.")
    return tensors


def checked_selection(model: LiveModel, names: Names, moments: str = "keep", states: Sequence[str] = ()) -> list[str]:
    """The tensors that the user chose, once it is sure that they can be gathered, and that all ranks chose alike."""
    with failing_together():
        if moments not in ("keep", "reset"):
            raise CheckpointError(f"moments takes 'keep' or 'reset', not {moments!r}. To set them, ask for states=.")
        chosen = model.select(names)
        for name in chosen:
            model.placement(name)  # refuses a tensor that cannot be made whole
            _check_has_states(model, name, states)
    request_crc = crc32(repr((chosen, moments, list(states))).encode())
    if len(set(from_all_ranks(request_crc))) > 1:
        raise CheckpointError("The ranks asked for different tensors. Give every rank the same names, of any stage.")
    return chosen


def _check_has_states(model: LiveModel, name: str, states: Sequence[str]) -> None:
    entry = model.entries[name]
    if entry.kind != Kind.TRAINABLE:
        return
    for state in states:
        if not entry.moments:
            raise CheckpointError(f"The optimizer has no {state} for {name}. It has none before its first step.")
        if state not in entry.moments:
            raise CheckpointError(f"The optimizer has no {state} for {name}. It has {some(entry.moments)}.")


@contextmanager
def _editing(changes: Changes, names: Sequence[str], moments: str, states: Sequence[str]) -> Iterator[Weights]:
    """Lends the user's block the whole tensors, and stages those that it changed."""
    weights = _gathered(changes.model, names, states)
    originals = {key: tensor.clone() for key, tensor in _by_key(weights).items()}
    with failing_together():
        yield weights
        edited = _edited(changes.model, weights, originals, names)
    originals.clear()  # frees their memory before more is needed
    if moments == "reset":
        for name in names:
            changes.reset_moments(name)
    _stage_on_all_ranks(changes, edited)


def _gathered(model: LiveModel, names: Sequence[str], states: Sequence[str]) -> Weights:
    weights = Weights({name: model.gather(name) for name in names})
    trained = [name for name in names if model.entries[name].kind == Kind.TRAINABLE]
    weights.states = {}
    for state in states:
        weights.states[state] = {name: model.gather(name, state) for name in trained}
    return weights


def _by_key(weights: Weights) -> dict[_Key, torch.Tensor]:
    tensors = {_Key(name, None): tensor for name, tensor in weights.items()}
    for state, by_name in weights.states.items():
        for name, tensor in by_name.items():
            tensors[_Key(name, state)] = tensor
    return tensors


def _edited(
    model: LiveModel, weights: Weights, originals: dict[_Key, torch.Tensor], names: Sequence[str]
) -> dict[_Key, torch.Tensor]:
    """The tensors in which any bit has changed."""
    edited = {}
    for key, value in _by_key(weights).items():
        if key not in originals:
            raise CheckpointError(f"{key.name} is not among the chosen tensors, {some(names)}. Nothing was changed.")
        tensor = _checked_tensor(model, key.name, value).to(originals[key]).contiguous()
        if not torch.equal(byte_view(tensor), byte_view(originals[key])):
            edited[key] = tensor
    return edited


def _checked_tensor(model: LiveModel, name: str, value: Any) -> torch.Tensor:
    """A new value as a tensor. It must have the model's shape, and be floating-point just if the model's is."""
    dtype = model.entries[name].dtype
    shape = model.whole_shape(name)
    tensor = torch.as_tensor(value).detach()
    if tuple(tensor.shape) != shape or tensor.is_floating_point() != dtype.is_floating_point:
        raise CheckpointError(
            f"The new {name} is {tensor.dtype} {list(tensor.shape)}, and the model's is {dtype} {list(shape)}. "
            "Nothing was changed."
        )
    return tensor


def _stage_on_all_ranks(changes: Changes, offered: Mapping[_Key, torch.Tensor]) -> list[str]:
    """Stages each tensor as the lowest rank that offers it has it. Gives the names that any rank offered."""
    model = changes.model
    senders: dict[_Key, int] = {}
    for rank, keys in enumerate(from_all_ranks(list(offered))):
        for key in keys:
            senders.setdefault(key, rank)

    for key, sender in senders.items():
        dtype = model.entries[key.name].whole_dtype
        whole = torch.empty(model.whole_shape(key.name), dtype=dtype, device=model.engine.device)
        if dist.get_rank() == sender:
            whole.copy_(offered[key])
        if whole.numel():
            dist.broadcast(byte_view(whole), sender)
        changes.set_whole(key.name, key.state, whole)
    return list(dict.fromkeys(key.name for key in senders))
