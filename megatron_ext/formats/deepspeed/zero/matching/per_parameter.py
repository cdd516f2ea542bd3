"""Matches a stage 0 optimizer that has one entry for each parameter, and mostly knows them only by number."""

from __future__ import annotations

from megatron_ext.core.dtypes import is_float
from megatron_ext.core.errors import CheckpointError, DamagedError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.losses import Loss, LossName
from megatron_ext.core.notes import Note
from megatron_ext.core.parameter import MASTER
from megatron_ext.core.tensors import Stored, Tensor
from megatron_ext.engine.reader import Reader
from megatron_ext.formats.deepspeed.experts import is_expert
from megatron_ext.formats.deepspeed.layout import Form
from megatron_ext.formats.deepspeed.zero.matching import unnamed
from megatron_ext.formats.deepspeed.zero.matching.clues import Clues, ExpertRank, Match, NamedBuffer
from megatron_ext.formats.deepspeed.zero.matching.evidence import rounds_to
from megatron_ext.formats.deepspeed.zero.matching.unnamed import Assignment
from megatron_ext.formats.deepspeed.zero.saved_optimizer import Buffer, SavedOptimizer
from megatron_ext.wording.reading_notes import LIST_THE_GROUPS


def add_matches(match: Match, saved: SavedOptimizer, clues: Clues, expert_rank: ExpertRank, reader: Reader) -> None:
    """Adds to `match` the state of every parameter that one EP rank trains."""
    entries = _Entries(saved, clues, expert_rank, reader)
    assignment = entries.by_listed_names()
    if assignment is None:
        assignment = entries.by_model_order()
        has_evidence = saved.form != Form.PLAIN and bool(clues.weights)
        is_unproved = not has_evidence and not clues.is_known_trainer
        if assignment is not None and is_unproved and match.assumed_order is None:
            match.assumed_order = entries.risk_of_other_order(assignment)

    if assignment is None and saved.form == Form.SHAPED:
        assignment = entries.by_masters_alone()
        if assignment is None:
            raise DamagedError(
                f"{clues.label} numbers its optimizer's entries, and they match the parameters in no one way. "
                f"If no weight was changed by hand: {LIST_THE_GROUPS}"
            )
        match.by_value = True

    if assignment is None:  # there are no masters, so the weights are still whole
        saved.give_up_moments(Note.of("entries-not-matched", mp_rank=clues.mp_rank))
        return
    if assignment.assumption and not match.assumed_order:
        match.notes.append(assignment.assumption)

    for entry, name in sorted(assignment.names.items()):
        buffer = saved.buffers[entry]
        if expert_rank.ep_rank == 0:
            match.buffers.append(NamedBuffer(buffer, [name]))
        if not entries.fits(entry, name):
            match.mismatched.append(name)
        match.add(name, buffer, entries.states_of(entry, name))


def fits_in_shape(buffer: Buffer, shape: Shape | None, weight: Tensor | None) -> bool:
    """Whether an entry can be that of a parameter with this shape, and with this weight if one was saved."""
    if any(views[0].shape != shape for views in buffer.views.values()):
        return False
    return weight is None or is_float(weight.dtype)


def described(saved: SavedOptimizer) -> unnamed.OptimizerEntries:
    """An optimizer's entries, as the search for their names needs them."""
    groups: unnamed.OptimizerEntries = [[] for _ in saved.settings]
    for buffer in saved.buffers:
        settings = saved.settings[buffer.group] or {}
        is_vector = None
        if buffer.views:
            is_vector = all(len(views[0].shape) == 1 for views in buffer.views.values())
        groups[buffer.group].append(unnamed.Entry(bool(settings.get("weight_decay")), is_vector))
    return groups


class _Entries:
    """One optimizer's entries, by their numbers, and the ways to tell whose they are."""

    def __init__(self, saved: SavedOptimizer, clues: Clues, expert_rank: ExpertRank, reader: Reader) -> None:
        self._saved = saved
        self._buffers = saved.buffers
        self._clues = clues
        self._expert_rank = expert_rank
        self._reader = reader
        self._has_any_tensors = any(buffer.views for buffer in saved.buffers)
        self._is_moe_group = [bool(settings and settings.get("moe")) for settings in saved.settings]
        self._marks_experts = any(self._is_moe_group) and bool(clues.experts.counts)
        self._verdicts: dict[tuple[int, str], bool] = {}

    def fits(self, entry: int, name: str) -> bool:
        """Whether an entry can be this parameter's, by its shape and, if it has a master, by its values."""
        if not self._fits_in_shape(entry, name):
            return False
        views = self._buffers[entry].views
        if MASTER not in views or name not in self._clues.weights:
            return True
        if (entry, name) not in self._verdicts:
            master = Stored(views[MASTER][0])
            self._verdicts[entry, name] = rounds_to(master, self._clues.weights[name], self._reader)
        return self._verdicts[entry, name]

    def _fits_in_shape(self, entry: int, name: str) -> bool:
        """Where groups are marked 'moe', they hold the experts and nothing else."""
        buffer = self._buffers[entry]
        if self._marks_experts and self._is_moe_group[buffer.group] != is_expert(name):
            return False
        return fits_in_shape(buffer, self._clues.shapes.get(name), self._clues.weights.get(name))

    def by_listed_names(self) -> Assignment | None:
        """The names that the user's rules file lists, or else those that torch saved, if they fit the shapes."""
        stated = self._stated_lists()
        for listed in stated or [self._expert_rank.global_names(self._saved.param_names)]:
            names = dict(enumerate(listed))
            one_for_each = len(set(listed)) == len(listed) == len(self._buffers)
            if one_for_each and all(self._fits_in_shape(entry, name) for entry, name in names.items()):
                return Assignment(names)
        if stated and self._saved.form == Form.PLAIN:
            raise CheckpointError(
                f"The rules file's groups do not fit {self._clues.label}: its optimizer has {len(self._buffers)} "
                f"entries, and they list {len(stated[0])} parameters, or some in another order than the shapes "
                "allow. Mend them."
            )
        return None

    def _stated_lists(self) -> list[list[str]]:
        """This rank's part of the user's groups, which list the experts of all EP ranks or those of one."""
        stated_names = self._clues.stated_names
        readings = [self._expert_rank.among(stated_names), self._expert_rank.global_names(stated_names)]
        pools = [set(pool) for pool in self._clues.pools]
        lists = []
        for pool in (set[str]().union(*pools), *pools):
            for names in readings:
                if listed := [name for name in names if name in pool]:
                    lists.append(listed)
        return lists

    def by_model_order(self) -> Assignment | None:
        """The only assignment that keeps the model's order within each group, if there is just one."""
        for entries in self._groupings():
            for pool in self._clues.pools:
                shapes = {name: self._clues.shapes[name] for name in self._expert_rank.among(pool)}
                assignment = unnamed.assign([entries], shapes, self.fits)
                if assignment is not None:
                    return assignment
        return None

    def _groupings(self) -> list[unnamed.OptimizerEntries]:
        """The groups as saved, and as they may have been before DeepSpeed split the experts at max_group_size."""
        groupings = [described(self._saved)]
        for keeps_vectors_apart in (False, True):
            joined = self._with_experts_joined(groupings[0], keeps_vectors_apart)
            if joined not in groupings:
                groupings.append(joined)
        return groupings

    def _with_experts_joined(
        self, groups: unnamed.OptimizerEntries, keeps_vectors_apart: bool
    ) -> unnamed.OptimizerEntries:
        settings = self._saved.settings
        joined = groups[:1]
        for index, group in enumerate(groups[1:], start=1):
            goes_on = self._is_moe_group[index] and settings[index] == settings[index - 1]
            kinds_before = {entry.is_vector for entry in joined[-1]}
            if keeps_vectors_apart and kinds_before.isdisjoint(entry.is_vector for entry in group):
                goes_on = False
            if goes_on:
                joined[-1] = joined[-1] + group
            else:
                joined.append(group)
        return joined

    def by_masters_alone(self) -> Assignment | None:
        """An assignment in any order, if the masters' values leave no doubt."""
        pool = self._expert_rank.among(self._clues.pools[-1])
        names = {}
        for entry in range(len(self._buffers)):
            candidates = [name for name in pool if self.fits(entry, name)]
            if len(candidates) == 1:
                names[entry] = candidates[0]
        if len(set(names.values())) != len(self._buffers):
            return None
        return Assignment(names)

    def risk_of_other_order(self, assignment: Assignment) -> Loss | None:
        """Without masters, only its shape tells whose an entry is. None if that is enough."""
        shapes = self._clues.shapes
        any_pool = dict.fromkeys(name for pool in self._clues.pools for name in pool)
        names_by_shape: dict[Shape, list[str]] = {}
        for name in self._expert_rank.among(any_pool):
            names_by_shape.setdefault(shapes[name], []).append(name)

        for entry, name in assignment.names.items():
            alike = names_by_shape.get(shapes[name], [])
            if self._buffers[entry].views and len(alike) > 1:
                return Loss(LossName.UNKNOWN_LAYOUT, Note.of("entry-order-assumed", names=alike))
        return None

    def states_of(self, entry: int, name: str) -> dict[str, Tensor]:
        """An entry's master and moments. If the optimizer has no masters, the weight stands for its own."""
        views_by_state = self._saved.usable_views(self._buffers[entry])
        states: dict[str, Tensor] = {state: Stored(views[0]) for state, views in views_by_state.items()}
        # An empty entry among filled ones is of a parameter that the optimizer never updated.
        is_uncut = self._buffers[entry].group in self._saved.uncut_groups
        is_trained = bool(states) or is_uncut or not self._has_any_tensors
        if self._saved.form == Form.PLAIN and name in self._clues.weights and is_trained:
            states[MASTER] = self._clues.weights[name]
        return states
