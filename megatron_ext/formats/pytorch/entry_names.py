"""Whose an optimizer's entries are, where it only numbers them, and the order of each group."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.geometry import Shape
from megatron_ext.core.notes import Note
from megatron_ext.core.tensors import Tensor
from megatron_ext.formats.pytorch.saved import EntryKey, SavedOptimizer
from megatron_ext.models import compiled, module_order

Shapes = Mapping[str, Shape]

CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."  # it is in the names of named_parameters, and not of state_dict


def is_numbered(optimizer: SavedOptimizer) -> bool:
    """Whether it has positions in place of names."""
    return any(isinstance(key, int) for keys in optimizer.members for key in keys)


def _shape_of(optimizer: SavedOptimizer, key: EntryKey) -> Shape | None:
    """That of an entry's moments. None if it has none, as a frozen parameter has not."""
    tensors = [value for state, value in optimizer.entries.get(key, {}).items() if state != "step"]
    return max((tensor.shape for tensor in tensors if isinstance(tensor, Tensor)), key=len, default=None)


def named(optimizer: SavedOptimizer, names_by_group: Sequence[Sequence[str]]) -> SavedOptimizer:
    """With these names for its groups' members."""
    entries: dict[EntryKey, dict[str, object]] = {}
    for keys, names in zip(optimizer.members, names_by_group):
        entries.update({name: optimizer.entries[key] for key, name in zip(keys, names) if key in optimizer.entries})
    return replace(optimizer, entries=entries, members=[list(names) for names in names_by_group], is_in_order=True)


def as_stated(optimizer: SavedOptimizer, groups: Sequence[Sequence[str]], shapes: Shapes) -> SavedOptimizer:
    """With the groups of the rules file, if they can be right."""
    stated = [name for names in groups for name in names]
    if unknown := [name for name in stated if name not in shapes]:
        raise CheckpointError(f"The rules file's groups name {some(unknown)}, which the checkpoint lacks. Mend them.")
    if len(set(stated)) < len(stated):
        raise CheckpointError("The rules file's groups name a parameter twice. Mend them.")
    if not is_numbered(optimizer):
        return _in_stated_order(optimizer, groups)

    sizes = [len(keys) for keys in optimizer.members]
    if [len(names) for names in groups] != sizes:
        raise CheckpointError(
            f"The optimizer's groups have {some(sizes)} parameters, and the rules file's {some(map(len, groups))}. "
            "List each group's, in the order in which the optimizer was given them."
        )
    for key, name in zip((key for keys in optimizer.members for key in keys), stated):
        if (shape := _shape_of(optimizer, key)) not in (None, shapes[name]):
            raise CheckpointError(
                f"The rules file's groups have {name}, of shape {list(shapes[name])}, where the optimizer has moments "
                f"of shape {list(shape or ())}. Mend their order."
            )
    return named(optimizer, groups)


def _in_stated_order(optimizer: SavedOptimizer, groups: Sequence[Sequence[str]]) -> SavedOptimizer:
    settings = {key: settings for keys, settings in zip(optimizer.members, optimizer.settings) for key in keys}
    for names in groups:
        if not names or any(name not in settings or settings[name] != settings[names[0]] for name in names):
            raise CheckpointError(f"The rules file's group of {some(names, 3)} is none of the optimizer's. Mend it.")
    if left_out := settings.keys() - {name for names in groups for name in names}:
        raise CheckpointError(f"The rules file's groups lack {some(sorted(map(str, left_out)))}. Add them.")
    members: list[list[EntryKey]] = [list(names) for names in groups]
    return replace(optimizer, members=members, settings=[settings[names[0]] for names in groups], is_in_order=True)


def by_recorded_names(optimizer: SavedOptimizer, known: Collection[str]) -> SavedOptimizer | None:
    """With the names that it was given along with the parameters, if the model has those. A wrapper's are taken off."""
    if optimizer.names is None:
        return None
    names = [name.replace(CHECKPOINT_WRAPPER, "") for name in optimizer.names]
    if not all(name in known for name in names):
        names = [compiled.plain(name).removeprefix("module.") for name in names]
    if not all(name in known for name in names):
        return None
    remaining = iter(names)
    return named(optimizer, [[next(remaining) for _ in keys] for keys in optimizer.members])


def _first_fit(wanted: Iterable[Shape | None], candidates: Iterable[str], shapes: Shapes) -> list[str]:
    """For each shape in turn, the next candidate that has it. It is too short if they run out."""
    remaining = iter(candidates)
    names = []
    for shape in wanted:
        name = next((name for name in remaining if shape in (None, shapes[name])), None)
        if name is None:
            break
        names.append(name)
    return names


def by_position(optimizer: SavedOptimizer, shapes: Shapes) -> SavedOptimizer | Note:
    """With names, or else why it has none. `shapes` are the parameters', in the model's order, which each group keeps.

    A group may skip parameters. So it is matched from the front and from the back, and the two must agree.
    """
    names_by_group = []
    for keys in optimizer.members:
        wanted = [_shape_of(optimizer, key) for key in keys]
        from_front = _first_fit(wanted, shapes, shapes)
        from_back = _first_fit(reversed(wanted), reversed(list(shapes)), shapes)[::-1]
        if len(from_front) < len(keys):
            return Note.of("numbered-entries-fit-nothing")
        for key, early, late in zip(keys, from_front, from_back):
            if early != late:
                return Note.of("numbered-entries-ambiguous", position=key, early=early, late=late)
        names_by_group.append(from_front)

    assigned = [name for names in names_by_group for name in names]
    if len(set(assigned)) < len(assigned):
        return Note.of("numbered-entries-fit-nothing")
    return named(optimizer, names_by_group)


def has_root_first(names: Sequence[str], shapes: Shapes) -> bool:
    """Whether a group may be in the order of FSDP1's flat parameters, and not in that of model.parameters().

    Those of the root come first, and with them the final norm, which a model has after its layers.
    """
    in_layer = [module_order.layer_of(name) is not None for name in names]
    if not any(in_layer) or not all(in_layer[in_layer.index(True) :]):
        return False
    outside_layers = [name for name in shapes if module_order.layer_of(name) is None]
    before = names[: in_layer.index(True)]
    return len(before) == len(outside_layers) and any(len(shapes[name]) == 1 for name in before)
