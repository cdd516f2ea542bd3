"""Muon's momentum, which stages 1 and 2 do not cut like the masters.

Muon orthogonalises whole matrices. So there a rank keeps, whole and end to end, the momentum of every matrix of which
it owns a part. With the optimizer offloaded, under BF16_Optimizer and in the other stages it is an ordinary moment.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from megatron_ext.core.errors import DamagedError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.optimizer import Settings
from megatron_ext.core.tensors import Chain, Flat, Same, Tensor
from megatron_ext.core.views import View
from megatron_ext.engine.piecewise import sampled_gap
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed.zero.order import piece_numel

MOMENTUM = "momentum_buffer"
_SAMPLE_NUMEL = 1024


class Matrix(NamedTuple):
    """A parameter of a group's flat buffer."""

    name: str
    shape: Shape
    start: int

    @property
    def numel(self) -> int:
        """How many elements it has."""
        return prod(self.shape)


class Momenta(NamedTuple):
    """The momentum of one group's matrices."""

    by_name: dict[str, Tensor]
    is_whole: bool  # False if it was cut like the masters
    differing: list[str]  # the matrices of which two ranks have different copies


def is_muon(settings: Settings | None) -> bool:
    """Whether DeepSpeed's Muon updates a group, and not the Adam beside it."""
    return bool(settings and settings.get("use_muon"))


def matrices_by_rank(matrices: Sequence[Matrix], rank_count: int) -> list[list[Matrix]]:
    """The matrices that reach into each rank's piece of the buffer."""
    numel = piece_numel(matrices[-1].start + matrices[-1].numel, rank_count)
    by_rank: list[list[Matrix]] = [[] for _ in range(rank_count)]
    for matrix in matrices:
        if matrix.numel:
            last_element = matrix.start + matrix.numel - 1
            for rank in range(matrix.start // numel, last_element // numel + 1):
                by_rank[rank].append(matrix)
    return by_rank


def read(saved: Sequence[View | None], matrices: Sequence[Matrix], is_offloaded: bool, reader: Reader) -> Momenta:
    """Finds each matrix in what the ranks saved. Sizes tell the two forms apart or, if both fit, `is_offloaded`."""
    by_rank = matrices_by_rank(matrices, len(saved))
    views = [view for view in saved if view]
    saved_numels = [view.numel if view else 0 for view in saved]
    may_be_whole = saved_numels == [sum(matrix.numel for matrix in held) for held in by_rank]
    numel = piece_numel(matrices[-1].start + matrices[-1].numel, len(saved))
    may_be_cut = saved_numels == [numel] * len(saved)

    is_uniform = all(view.dtype == views[0].dtype and view.contiguous for view in views)
    if not is_uniform or not (may_be_whole or may_be_cut):
        raise DamagedError(f"Muon's momentum does not fit the group of {matrices[0].name}. Restore one whole save.")
    if may_be_whole and not (may_be_cut and is_offloaded):
        return _from_whole_matrices(saved, by_rank, numel, reader)
    line = Chain(views)
    by_name: dict[str, Tensor] = {name: Flat(shape, views[0].dtype, line, start) for name, shape, start in matrices}
    return Momenta(by_name, is_whole=False, differing=[])


class _Copy(NamedTuple):
    """One rank's momentum of a matrix."""

    whole: Tensor
    owned: View  # the elements whose masters that rank has


def _from_whole_matrices(
    saved: Sequence[View | None], by_rank: list[list[Matrix]], numel: int, reader: Reader
) -> Momenta:
    copies_by_matrix: dict[Matrix, list[_Copy]] = {}
    for rank, (view, held) in enumerate(zip(saved, by_rank)):
        if view is None:
            continue
        offset = 0
        for matrix in held:
            owned_start = max(0, rank * numel - matrix.start)
            owned_stop = min(matrix.numel, (rank + 1) * numel - matrix.start)
            owned = View.of(view.storage, (owned_stop - owned_start,), view.offset + offset + owned_start)
            whole = Flat(matrix.shape, view.dtype, Chain([view]), offset)
            copies_by_matrix.setdefault(matrix, []).append(_Copy(whole, owned))
            offset += matrix.numel

    momenta = Momenta({}, is_whole=True, differing=[])
    for matrix, copies in copies_by_matrix.items():
        wholes = [copy.whole for copy in copies]
        if len(copies) == 1:
            momenta.by_name[matrix.name] = wholes[0]
        elif sampled_gap(wholes, _SAMPLE_NUMEL, reader).count == 0:
            complaint = f"Two ranks' copies of Muon's momentum for {matrix.name} differ. Restore one whole save."
            momenta.by_name[matrix.name] = Same(wholes, complaint)
        else:  # as when gradients were scattered: only an element's owner then got all ranks' sum of it
            momenta.by_name[matrix.name] = Flat(matrix.shape, wholes[0].dtype, Chain([copy.owned for copy in copies]))
            momenta.differing.append(matrix.name)
    return momenta
