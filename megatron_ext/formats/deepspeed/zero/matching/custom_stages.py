"""Which layers each stage of a custom pipeline held, told from the numbered entries of a stage 0 optimizer.

One stage's entries fit any layers that are built like its own. Those of all stages together may fit in one way only,
since each stage goes on where the one before it ends.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from megatron_ext.core.notes import Note
from megatron_ext.core.tensors import Stored, Tensor, Zeros
from megatron_ext.engine.piecewise import sampled_gap
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.ranks import FIRST_RANK, ModelRank, Ranks
from megatron_ext.formats.deepspeed.stage_guesses import NamesByStage
from megatron_ext.formats.deepspeed.weights import Weights
from megatron_ext.formats.deepspeed.zero.matching import per_parameter, unnamed
from megatron_ext.formats.deepspeed.zero.optimizer_files import SavedByRank
from megatron_ext.formats.deepspeed.zero.saved_optimizer import SavedOptimizer

_SAMPLE_NUMEL = 1024


def guesses(saved: SavedByRank, weights: Weights, ranks: Ranks, stated_names: Collection[str]) -> list[NamesByStage]:
    """The parameters in each stage's optimizer, if they can be told. `stated_names` are in the user's groups.

    An optimizer with tied layers is marked as having no usable moments: nothing at stage 0 tells which layers they are.
    """
    if not saved or saved[FIRST_RANK][0].form != Form.PLAIN:  # masters tell whose they are by their values
        return []
    optimizers = [saved[ModelRank(stage, 0)][0] for stage in range(ranks.topology.pp)]
    if _have_tied_entries(optimizers):
        optimizers[0].give_up_moments(Note.of("entries-of-tied-layers"))
        return []

    buffer_names: set[str] = set()
    for rank in ranks.model_ranks:
        buffer_names.update(ranks.state_of(rank).get("buffer_names") or ())
    names = [name for name in weights.order if name in weights.shards and name not in buffer_names]

    entry_counts = [len(optimizer.buffers) for optimizer in optimizers]
    if stated_names:
        stated = set(stated_names)
        return _by_counts([name for name in names if name in stated], entry_counts)
    if by_counts := _by_counts(names, entry_counts):
        return by_counts

    buffers = [buffer for optimizer in optimizers for buffer in optimizer.buffers]

    def fits(entry: int, name: str) -> bool:
        weight = weights.shards[name][0]
        return per_parameter.fits_in_shape(buffers[entry], weight.shape, weight)

    entries = [per_parameter.described(optimizer) for optimizer in optimizers]
    shapes = {name: weights.shards[name][0].shape for name in names}
    assignment = unnamed.assign(entries, shapes, fits)
    if assignment is None:
        return []
    assigned = set(assignment.names.values())
    return _by_counts([name for name in names if name in assigned], entry_counts)


def _have_tied_entries(optimizers: Sequence[SavedOptimizer]) -> bool:
    """Tied layers lead their group on each stage that has them, and get the same gradients on all."""
    earlier: list[Tensor] = []
    with Reader() as reader:
        for optimizer in optimizers:
            leading = [moment for moment in _leading_moments(optimizer) if not _looks_zero(moment, reader)]
            if any(_look_alike(moment, other, reader) for moment in leading for other in earlier):
                return True
            earlier += leading
    return False


def _leading_moments(optimizer: SavedOptimizer) -> list[Tensor]:
    """One moment of each group's first entry that has any."""
    by_group: dict[int, Tensor] = {}
    for buffer in optimizer.buffers:
        for views in buffer.views.values():
            if views[0].numel:
                by_group.setdefault(buffer.group, Stored(views[0]))
    return list(by_group.values())


def _looks_zero(moment: Tensor, reader: Reader) -> bool:
    return _look_alike(moment, Zeros(moment.shape, moment.dtype), reader)


def _look_alike(moment: Tensor, other: Tensor, reader: Reader) -> bool:
    if (moment.shape, moment.dtype) != (other.shape, other.dtype):
        return False
    return sampled_gap([moment, other], _SAMPLE_NUMEL, reader).count == 0


def _by_counts(names: list[str], entry_counts: list[int]) -> list[NamesByStage]:
    """Gives each stage as many of the names as it has entries. No guess unless that takes all, in whole layers."""
    if sum(entry_counts) != len(names):
        return []
    names_by_stage = []
    start = 0
    for count in entry_counts:
        if 0 < start < len(names) and _layer_of(names[start - 1]) == _layer_of(names[start]):
            return []
        names_by_stage.append(names[start : start + count])
        start += count
    return [names_by_stage]


def _layer_of(name: str) -> str:
    return name.partition(".")[0]
