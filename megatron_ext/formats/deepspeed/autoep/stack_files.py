"""Below stage 3 each expert has a file, with its matrix of each stack under the key STACK.NUMBER."""

from __future__ import annotations

from megatron_ext.containers import torch_write
from megatron_ext.containers.state_dicts import views_of
from megatron_ext.core.errors import DamagedError, some
from megatron_ext.core.geometry import Box
from megatron_ext.core.parameter import WEIGHT, Parameter
from megatron_ext.core.placement import WHOLE, Block
from megatron_ext.core.plan import Plan, blank
from megatron_ext.core.tensors import Chain, Flat, Tensor
from megatron_ext.core.views import View
from megatron_ext.formats.deepspeed import experts, folder
from megatron_ext.formats.deepspeed.autoep.metadata import RecordedLayer
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.ranks import load_dict
from megatron_ext.formats.protocol import Hints


def read_shares(listing: Listing, recorded: RecordedLayer, hints: Hints) -> dict[str, Tensor]:
    """The weights of every EP rank's share of a layer's stacks. Refuses a save that lacks an expert's file."""
    local_count = recorded.expert_count // recorded.ep
    shares: dict[str, Tensor] = {}
    for stack, matrices in _matrices_by_stack(listing, recorded, hints).items():
        for ep_rank in range(recorded.ep):
            held = matrices[ep_rank * local_count : (ep_rank + 1) * local_count]
            shape = (local_count, *held[0].shape)
            shares[experts.share_name(stack, ep_rank)] = Flat(shape, held[0].dtype, Chain(held))
    return shares


def _matrices_by_stack(listing: Listing, recorded: RecordedLayer, hints: Hints) -> dict[str, list[View]]:
    layer = recorded.layer
    numbers = [(layer.number, expert, 0) for expert in range(recorded.expert_count)]
    listing.refuse_missing([folder.expert_file(*key) for key in numbers if key not in listing.experts])

    matrices: dict[str, list[View]] = {stack: [] for stack in layer.stacks}
    for expert, key in enumerate(numbers):
        path = listing.experts[key]
        views = views_of(load_dict(path, hints))
        keys = [f"{stack}.{expert}" for stack in layer.stacks]
        if set(views) != set(keys):
            raise DamagedError(
                f"{path} holds {some(views)}, and not {some(keys)}. "
                "Restore the files under their own names, from one save."
            )
        for stack, earlier in matrices.items():
            view = views[f"{stack}.{expert}"]
            first = earlier[0] if earlier else view
            if not view.contiguous or (view.shape, view.dtype) != (first.shape, first.dtype):
                raise DamagedError(f"{path} has its {stack} in another form than the other experts. Restore one save.")
            earlier.append(view)
    return matrices


def write(plan: Plan, checkpoint: DeepSpeedCheckpoint, tag: str) -> None:
    """Plans every expert's file. `checkpoint` has its stacks in shares."""
    for layer in checkpoint.native.modules.stacked:
        contents: dict[int, dict[str, View]] = {}
        for stack in layer.stacks:
            matrices = []
            for ep_rank in range(checkpoint.topology.ep):
                matrices += _planned_matrices(plan, checkpoint.parameters[experts.share_name(stack, ep_rank)])
            for expert, matrix in enumerate(matrices):
                contents.setdefault(expert, {})[f"{stack}.{expert}"] = matrix
        for expert, content in contents.items():
            torch_write.save(plan, f"{tag}/{folder.expert_file(layer.number, expert, 0)}", content)


def _planned_matrices(plan: Plan, share: Parameter) -> list[View]:
    """A target tensor for the weight of each expert in a share."""
    weight = share.value(WEIGHT)
    shape = weight[WHOLE].shape
    matrices = []
    for index in range(shape[0]):
        matrix = blank(shape[1:], share.dtype())
        box = Box.whole(shape).along(0, index, index + 1)
        block = Block(WHOLE, box, origin=(0,) * len(shape))
        plan.place(weight, [block], box.shape, Chain([matrix]))
        matrices.append(matrix)
    return matrices
