"""to-universal: one folder of whole tensors that DeepSpeed cuts for any topology as it loads."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from megatron_ext.commands import reading, writing
from megatron_ext.commands.options import PathLike, WriteOptions, check
from megatron_ext.commands.writing import Result
from megatron_ext.errors import CheckpointError, some
from megatron_ext.families.megatron import DEEPSPEEDAI
from megatron_ext.formats import universal_write
from megatron_ext.formats.checkpoint import Checkpoint, Group, Kind
from megatron_ext.formats.source import well_formed
from megatron_ext.placement import Replicated
from megatron_ext.planner.plan import Plan
from megatron_ext.transforms import regroup, retarget, tensor_parallel, vocabulary

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _losses(checkpoint: Checkpoint, groups: list[Group]) -> list[str]:
    """What DeepSpeed's universal loader will not bring back, though the folder has it."""
    parameters, model, found = checkpoint.parameters, checkpoint.model, []
    if frozen := [name for name, p in parameters.items() if p.kind in (Kind.FROZEN, Kind.UNTRAINED)]:
        found.append(f"does not restore frozen weights ({some(frozen)}), and says nothing")
    if checkpoint.modules.layers and (buffers := [name for name, p in parameters.items() if p.kind == Kind.BUFFER]):
        found.append(f"does not restore a pipeline's buffers ({some(buffers)})")
    if not checkpoint.modules.layers and checkpoint.optimizer:
        if differing := universal_write.shared_settings(groups)[1]:
            found.append(f"cannot restore per-group settings ({some(differing)}) under stage 3: the job keeps its own")
        if any(p.moments and sorted(p.moments) != ["exp_avg", "exp_avg_sq"] for p in parameters.values()):
            found.append("knows only Adam's states under stage 3")
        if (
            any(p.scalars.get("step") and p.scalars["step"].dtype is not None for p in parameters.values())
            and len(groups) > 1
        ):
            found.append("gives all groups one step tensor under stage 3, so torch's Adam then counts too fast")
    if checkpoint.modules.experts:
        found.append("gives every EP rank the first experts, so this folder is right only at EP=1")
    if any(isinstance(p.placement, Replicated) and p.placement.summed for p in parameters.values()):
        found.append(
            "gives every TP rank the whole of the biases that they add up, so this folder is right only at TP=1"
        )
    if model and (unknown := list(tensor_parallel.without_rule(checkpoint))):
        found.append(f"will cut {some(unknown)} along dimension 0 if TP splits them, since they have no rule")
    if (
        model
        and model.trainer != DEEPSPEEDAI
        and any(checkpoint.args.get(key) for key in ("attention_dropout", "hidden_dropout"))
    ):
        found.append("gives new TP ranks one dropout stream, unless you launch with --no-load-rng")
    return [f"DeepSpeed's universal loader {loss}. 'reshape' has no such limit." for loss in found]


def _refuse_losses(checkpoint: Checkpoint) -> None:
    if not checkpoint.ranks:
        raise CheckpointError("A universal checkpoint needs the mp_rank_* files, and there are none. Use reshape.")
    extra = {
        key
        for p in checkpoint.parameters.values()
        for key, s in p.scalars.items()
        if key != "step" and s.value is not None
    }
    if extra:
        raise CheckpointError(
            f"The universal format has no place for the optimizer's {some(sorted(extra))}. Use reshape."
        )
    layers = checkpoint.modules.layers.values()
    if objects := [name for layer in layers for name, holds in layer.objects.items() if holds]:
        raise CheckpointError(f"The universal format has no place for {some(objects)}. Use reshape.")


def to_universal(
    source: PathLike,
    target: PathLike,
    *,
    qkv_layout: Literal["grouped", "blocked"] | None = None,
    trim_vocab: bool = False,
    **options: Unpack[WriteOptions],
) -> Result:
    """Writes the tag folder `target`, and latest_universal beside it."""
    check(options, WriteOptions)
    checkpoint, path = writing.open_pair(source, target, options)
    _refuse_losses(checkpoint)
    tensor_parallel.check(checkpoint, 1, "convert to universal")
    padded, true = vocabulary.padded_size(checkpoint), vocabulary.true_size(checkpoint)
    if trim_vocab and padded and not true:
        raise CheckpointError("--trim-vocab needs the true size, which is not recorded. Give --vocab-size.")
    with well_formed(checkpoint.location.folder):
        checkpoint = retarget.for_universal(reading.merged(checkpoint, options), qkv_layout)
        scheme = regroup.scheme(checkpoint) if checkpoint.topology.pp > 1 else None
        groups = scheme(list(checkpoint.parameters)) if scheme else next(iter(checkpoint.groups), [])
        plan = Plan()
        universal_write.write(
            plan, tensor_parallel.coarsened(checkpoint), groups, path.name, true if trim_vocab else None
        )
    notes = [*_losses(checkpoint, groups), *reading.missing_note(checkpoint)]
    if checkpoint.optimizer is None:
        notes.append("There is no optimizer state: the masters are the 16-bit weights. Load without optimizer states.")
    lines = ['DeepSpeed config: {"checkpoint": {"load_universal": true}}, with ZeRO stage 1 or higher.']
    if padded and not trim_vocab and padded != true:
        lines.append(f"Padding rows are kept, so pad the vocabulary to {padded} rows or more (or use --trim-vocab).")
    flags = (
        ("--universal-checkpoint", "--load", str(path.parent))
        if "tensor_model_parallel_size" in checkpoint.args
        else ()
    )
    result = writing.finish(plan, checkpoint.noting(*notes), path, ("to-universal", qkv_layout, trim_vocab), options)
    return replace(result, flags=flags, launch=tuple(lines))
