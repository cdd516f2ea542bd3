"""Joins the EP ranks' shares into whole stacks after reading, and cuts the stacks into shares before writing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from megatron_ext.core.errors import DamagedError
from megatron_ext.core.geometry import Box, Shape, with_dim
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note, distinct
from megatron_ext.core.optimizer import Group
from megatron_ext.core.parameter import WEIGHT, Parameter
from megatron_ext.core.placement import WHOLE, Opaque
from megatron_ext.core.tensors import Mosaic, Tensor
from megatron_ext.formats.deepspeed import experts
from megatron_ext.formats.deepspeed.autoep import metadata
from megatron_ext.formats.deepspeed.autoep.layers import StackedLayer
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

_NO_TP = "AutoEP's experts are not written folded with tensor parallelism"


def joined(checkpoint: DeepSpeedCheckpoint, has_stated_groups: bool) -> DeepSpeedCheckpoint:
    """The checkpoint with one parameter for each stack, and at AutoEP's degree. Without AutoEP nothing changes."""
    native = checkpoint.native
    if not native.modules.stacked:
        return checkpoint
    ep = metadata.read(native.run)[0].ep
    shares_by_name: dict[str, list[Parameter]] = {}
    for name, parameter in checkpoint.parameters.items():
        shares_by_name.setdefault(experts.stack_of(name), []).append(parameter)

    parameters = {name: shares[0] for name, shares in shares_by_name.items()}
    for name in native.modules.stacks:
        shares = shares_by_name.get(name, [])
        _check_alike(name, shares, ep)
        checkpoint = _minding_scalars(checkpoint, shares)
        parameters[name] = _joined_parameter(shares)

    groups_by_stage = []
    for groups in checkpoint.groups:
        groups_by_stage.append([replace(group, names=_stack_names(group.names)) for group in groups])
    ranks = {}
    for rank, states in native.ranks.items():
        ranks[rank] = [metadata.left_out(state) for state in states]
    checkpoint = replace(
        checkpoint,
        topology=replace(checkpoint.topology, ep=ep),
        parameters=parameters,
        groups=groups_by_stage,
        mismatched=_stack_names(checkpoint.mismatched),
    )
    if native.zero_stage == 3 and not has_stated_groups:
        checkpoint = _doubting_place_of_routers(checkpoint)
    return checkpoint.with_native(ranks=ranks, stages=[list(_stack_names(names)) for names in native.stages])


def _doubting_place_of_routers(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """Stage 3 lists a group dtype by dtype. That hides whether AutoEP put the routers last, as it does in some jobs."""
    routers = tuple(layer.router for layer in checkpoint.native.modules.stacked)
    for group in checkpoint.groups[0]:
        dtypes = {checkpoint.parameters[name].dtype() for name in group.names}
        if len(dtypes) > 1 and any(name.startswith(routers) for name in group.names):
            loss = Loss(LossName.UNKNOWN_LAYOUT, Note.of("routers-saved-by-dtype"))
            return checkpoint.with_native(zero=replace(checkpoint.native.zero, order_unknown=loss))
    return checkpoint


def _stack_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(experts.stack_of(name) for name in names))


def _check_alike(name: str, shares: Sequence[Parameter], ep: int) -> None:
    forms = set()
    for share in shares:
        dtypes = frozenset((state, share.dtype(state)) for state in share.states)
        forms.add((dtypes, share.scalars.get("step")))
    if len(shares) != ep or len(forms) != 1:
        raise DamagedError(f"The {ep} EP ranks did not all save {name} with the same state. Restore one whole save.")


def _minding_scalars(checkpoint: DeepSpeedCheckpoint, shares: Sequence[Parameter]) -> DeepSpeedCheckpoint:
    """A stack has one set of scalars, so those of all but the first share are lost if they differ."""
    optimizer = checkpoint.optimizer
    if optimizer is None or all(share.scalars == shares[0].scalars for share in shares):
        return checkpoint
    loss = Loss(LossName.RANK_STATE, Note.of("scalars-differ-by-ep-rank"))
    losses = tuple(distinct([*optimizer.losses_if_cut, loss]))
    return replace(checkpoint, optimizer=replace(optimizer, losses_if_cut=losses))


def _joined_parameter(shares: Sequence[Parameter]) -> Parameter:
    tensors = {}
    for state in shares[0].states:
        tensors[state] = _concatenated([share.whole(state) for share in shares])
    return _holding(shares[0], tensors)


def _concatenated(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    if len(tensors) == 1:
        return first
    shape = with_dim(first.shape, 0, first.shape[0] * len(tensors))
    origin = (0,) * len(shape)
    sources = []
    for ep_rank, tensor in enumerate(tensors):
        sources.append((tensor, [(_share_box(shape, len(tensors), ep_rank), origin)]))
    return Mosaic(shape, first.dtype, sources)


def _holding(parameter: Parameter, tensors: dict[str, Tensor]) -> Parameter:
    """The parameter with these tensors, of another shape, for its states."""
    values = {state: {WHOLE: tensor} for state, tensor in tensors.items()}
    return replace(parameter.with_values(values), placement=Opaque((tensors[WEIGHT].shape,), _NO_TP))


def _share_box(shape: Shape, ep: int, ep_rank: int) -> Box:
    local_count = shape[0] // ep
    return Box.whole(shape).along(0, ep_rank * local_count, (ep_rank + 1) * local_count)


def cut(checkpoint: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The checkpoint with a parameter for each EP rank's share of each stack. Without AutoEP nothing changes."""
    stacks = set(checkpoint.native.modules.stacks)
    if not stacks:
        return checkpoint
    ep = checkpoint.topology.ep
    parameters = {}
    for name, parameter in checkpoint.parameters.items():
        if name not in stacks:
            parameters[name] = parameter
            continue
        for ep_rank in range(ep):
            parameters[experts.share_name(name, ep_rank)] = _share(parameter, ep, ep_rank)

    groups_by_stage = []
    for groups in checkpoint.groups:
        groups_by_stage.append([_group_of_shares(group, stacks, ep) for group in groups])
    return replace(checkpoint, parameters=parameters, groups=groups_by_stage)


def _group_of_shares(group: Group, stacks: set[str], ep: int) -> Group:
    return replace(group, names=tuple(experts.with_shares(group.names, stacks, ep)))


def _share(stack: Parameter, ep: int, ep_rank: int) -> Parameter:
    tensors: dict[str, Tensor] = {}
    for state in stack.states:
        whole = stack.whole(state)
        box = _share_box(whole.shape, ep, ep_rank)
        tensors[state] = Mosaic(box.shape, whole.dtype, [(whole, [(Box.whole(box.shape), box.start)])])
    return _holding(stack, tensors)


def whole_shapes(checkpoint: DeepSpeedCheckpoint) -> dict[StackedLayer, list[Shape]]:
    """The shapes of each layer's whole stacks, in a checkpoint that has been cut."""
    shapes: dict[StackedLayer, list[Shape]] = {}
    for layer in checkpoint.native.modules.stacked:
        shapes[layer] = []
        for stack in layer.stacks:
            shape = checkpoint.parameters[experts.share_name(stack, 0)].placement.parts[WHOLE]
            shapes[layer].append(with_dim(shape, 0, shape[0] * checkpoint.topology.ep))
    return shapes
