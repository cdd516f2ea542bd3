"""For `verify`: a save's files, what can be wrong between them, and what they cannot show."""

from __future__ import annotations

from pathlib import Path

from megatron_ext.containers import weight_files
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.notes import Note
from megatron_ext.core.problems import Fault, FaultKind
from megatron_ext.formats.deepspeed import folder, side_files, steps, swapped_files
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.storage import folders


def tensor_files(location: Location) -> list[Path]:
    """The rank files, a universal checkpoint's tensors, the side files that can hold tensors, and swap files."""
    listing = folder.list_save(location)
    files = [
        *listing.paths,
        *listing.copies,
        *folders.files_under(location.folder / "zero"),
        *side_files.all_paths(location),
    ]
    return [path for path in files if path.suffix in weight_files.SUFFIXES] + folder.swap_files(location)


def faults(checkpoint: DeepSpeedCheckpoint) -> list[Fault]:
    """What shows that the optimizer's files and the model files are from two saves."""
    if disagreement := steps.disagreement(checkpoint):
        return [Fault(FaultKind.STRUCTURE, str(checkpoint.location.folder), disagreement)]
    return []


def unchecked(checkpoint: DeepSpeedCheckpoint) -> list[Note]:
    """At stage 3 all DP ranks' files have the same shapes, so only the name inside a file says whose it is."""
    if folder.swap_files(checkpoint.location):
        return [Note.of("unchecked-swap-files")]
    if checkpoint.native.zero_stage != 3 or checkpoint.topology.dp == 1:
        return []
    if all(swapped_files.saved_as(path) for path in checkpoint.files):
        return [Note.of("unchecked-resaved-swaps")]
    return [Note.of("unchecked-swaps")]
