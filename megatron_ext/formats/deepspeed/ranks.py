"""Reads the model files, and from them the topology, the release and the trainer's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.containers import torch_read
from megatron_ext.containers.records import Record
from megatron_ext.containers.similar_pickles import SimilarPickles
from megatron_ext.containers.state_dicts import views_of
from megatron_ext.containers.torch_objects import as_view
from megatron_ext.core import limits
from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed import folder, read_neox_configs, run_state, saving_ranks, ulysses
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.layout import RankStates
from megatron_ext.formats.deepspeed.release import CURRENT, Release
from megatron_ext.formats.deepspeed.saving_ranks import SavingRanks
from megatron_ext.formats.protocol import Hints
from megatron_ext.storage import folders

CONFIGS = "configs"  # GPT-NeoX copies its YAML files there
_COUNTERS = ("global_steps", "global_samples", "iteration")
_NEEDS_OPTIMIZER_FILES = "Stage 3 keeps the weights in every rank's optimizer file: give the whole save."
_MAY_SHARE_ONE_NAME = (
    "If the job had load_universal on, all ranks wrote under rank 0's name: unless it has frozen weights, "
    "copy that file to the missing names."
)

_State = dict[str, Any]  # the content of one model file


class ModelRank(NamedTuple):
    """The place of a rank in the model, which all of its DP replicas share."""

    stage: int
    tp_rank: int


FIRST_RANK = ModelRank(stage=0, tp_rank=0)


@dataclass(frozen=True)
class Ranks:
    """The model files of a save, and what they tell of the run."""

    states: RankStates  # still with their weights. Empty if the save has only layer files
    topology: Topology
    release: Release
    args: dict[str, Any]  # the trainer's, with what the user supplied on top
    stage3: bool  # whether each DP rank has a model file, as in ZeRO stage 3
    notes: list[Note]
    saving: SavingRanks = field(default_factory=SavingRanks)

    @property
    def lacks_model_files(self) -> bool:
        """Whether the DP ranks of stage 3 overwrote each other's model file."""
        return self.stage3 and self.saving.model_files < self.saving.optimizer_files

    @property
    def first(self) -> _State:
        """The first rank's model file. Empty if there is none."""
        return self.state_of(FIRST_RANK) if self.states else {}

    @property
    def config(self) -> dict[str, Any]:
        """The DeepSpeed config. Empty if it was not saved."""
        return run_state.config_of(self.first)

    @property
    def has_module(self) -> bool:
        """Whether the model files hold the state_dict. A pipeline's lies in layer files."""
        return _has_module(self.first)

    @property
    def model_ranks(self) -> list[ModelRank]:
        """Those that have a model file, in the order of their numbers."""
        return [ModelRank(stage, tp_rank) for stage, tp_rank in self.states]

    def mp_rank(self, rank: ModelRank) -> int:
        """The number that follows mp_rank_ in the names of a rank's files."""
        return rank.stage * self.topology.tp + rank.tp_rank

    def file_numbers(self, rank: ModelRank, dp_rank: int) -> tuple[int, int]:
        """The numbers in the names of the files that one DP rank writes."""
        return dp_rank, self.saving.number_in_name(dp_rank, self.mp_rank(rank))

    def optimizer_path(self, listing: Listing, rank: ModelRank, dp_rank: int) -> Path:
        """The file with one rank's partition of the optimizer."""
        return listing.optimizers[self.file_numbers(rank, dp_rank)]

    def state_of(self, rank: ModelRank) -> _State:
        """A rank's model file. In stage 3, that of its first DP rank."""
        return self.states[rank][0]

    def without_layout(self) -> RankStates:
        """The model files, less what a writer makes anew from the tensors."""
        stripped: RankStates = {}
        for rank, states in self.states.items():
            stripped[rank] = [run_state.without_layout(state) for state in states]
        return stripped


@dataclass(frozen=True)
class _ModelFiles:
    """The model files in a folder, and the numbers of ranks that the first of them records."""

    paths: Mapping[tuple[int, ...], Path]  # by the DP rank and the mp_rank in their names
    stage3: bool
    first_path: Path
    first: _State
    mp: int
    dp: int
    saving: SavingRanks
    is_module_alone: bool  # whether they record no numbers of ranks, so that `mp` and `dp` follow from their names
    similar: SimilarPickles | None  # what reads the further files of stage 3, which are much like the first

    @property
    def expected(self) -> list[tuple[int, int]]:
        """Each DP rank and model-parallel rank that must have a file."""
        return [(dp_rank, mp_rank) for mp_rank in range(self.mp) for dp_rank in range(self.saving.model_files)]


def load_dict(path: Path, hints: Hints, similar: SimilarPickles | None = None) -> dict[str, Any]:
    """The content of one of DeepSpeed's files. Its tensors stay on disk."""
    state = torch_read.load(path, hints.check_crc, similar)
    if not isinstance(state, dict):
        raise DamagedError(f"{path} does not hold a dictionary, as DeepSpeed's files do. Check where it came from.")
    return state


def read(listing: Listing, hints: Hints) -> Ranks:
    """Loads the model files. Refuses them if one is missing, or if they are not of one save."""
    if not listing.models and not listing.stage3_models:
        return _from_layer_files_alone(listing, hints)
    files = _find_model_files(listing, hints)
    _refuse_missing(files, listing)

    notes = []
    if stale := _stale_files(files, listing):
        notes.append(Note.of("stale-rank-files", files=stale))
    tp = _tp_degree(files, listing)
    states = _load_states(files, tp, hints)

    release = _recorded_release(files.first, listing, hints)
    if release is None:
        notes.append(Note.of("release-not-recorded", assumed=CURRENT))
        is_current = "sparse_tensor_module_names" not in files.first  # 0.20 dropped that key
        release = replace(Release.recorded(CURRENT), guessed=not is_current)
    if files.stage3 and files.saving.model_files < files.saving.optimizer_files:
        notes.append(Note.of("model-files-share-one-name", release=str(release)))
    return Ranks(
        states=states,
        topology=Topology(tp=tp, pp=files.mp // tp, dp=files.dp),
        release=release,
        args=_trainer_arguments(files.first, listing, release, hints),
        stage3=files.stage3,
        notes=notes,
        saving=files.saving,
    )


def _from_layer_files_alone(listing: Listing, hints: Hints) -> Ranks:
    """A pipeline's weights can be read without model files."""
    if listing.optimizers or listing.experts or not listing.layers:
        listing.refuse_missing([folder.model_file(0)])
    release = Release.recorded(None)
    return Ranks(
        states={},
        topology=Topology(tp=max(1, _tp_in_layer_names(listing))),
        release=release,
        args=_trainer_arguments({}, listing, release, hints),
        stage3=False,
        notes=[],
    )


def _find_model_files(listing: Listing, hints: Hints) -> _ModelFiles:
    stage3 = not listing.models
    paths: Mapping[tuple[int, ...], Path] = listing.stage3_models
    if not stage3:
        paths = {(0, mp_rank): path for (mp_rank,), path in listing.models.items()}
    first_path = paths[min(paths)]
    similar = SimilarPickles() if stage3 and len(paths) > 1 else None
    first = load_dict(first_path, hints, similar)
    is_module_alone = not stage3 and not listing.optimizers and _is_module_alone(first)
    if is_module_alone:
        _refuse_placeholders(first, first_path)
        first = _with_sizes(first, mp=_stated_tp(first) or max(listing.models)[0] + 1)
    mp = _checked_degree(first.get("mp_world_size"), "mp_world_size", first_path)
    dp = _checked_degree(first.get("dp_world_size"), "dp_world_size", first_path)
    _checked_degree(mp * dp, "the number of GPUs", first_path)
    saving = saving_ranks.find(listing, first, mp, dp)
    first = ulysses.with_size_stated(first, saving.sequence_ranks)
    return _ModelFiles(paths, stage3, first_path, first, mp, dp, saving, is_module_alone, similar)


def _is_module_alone(state: _State) -> bool:
    """Whether a model file has weights, and no word of the job. SwissArmyTransformer writes such outside training."""
    return _has_module(state) and "mp_world_size" not in state and "dp_world_size" not in state


def _with_sizes(module_alone: _State, mp: Any) -> _State:
    return {**module_alone, "dp_world_size": 1, "mp_world_size": mp}


def _refuse_placeholders(state: _State, path: Path) -> None:
    views = list(views_of(state["module"]).values())
    placeholders = [view for view in views if view.shape == (0,)]
    if 2 * len(placeholders) >= len(views):
        raise CheckpointError(
            f"{path} holds no weights, or only the empty tensors that stand for them in ZeRO stage 3. "
            "Give the tag folder of the whole save, with its optimizer files."
        )


def _checked_degree(value: Any, what: str, path: Path) -> int:
    if type(value) is not int or not 1 <= value <= limits.RANKS:
        raise DamagedError(f"{path} gives {what} as {str(value)[:30]}; the limit is from 1 to {limits.RANKS} ranks.")
    return value


def _refuse_missing(files: _ModelFiles, listing: Listing) -> None:
    missing = []
    for dp_rank, mp_rank in files.expected:
        number = files.saving.number_in_name(dp_rank, mp_rank)
        if (dp_rank, number) not in files.paths:
            missing.append(folder.model_file(number, dp_rank if files.stage3 else None))
    if files.stage3 and not listing.optimizers:
        listing.refuse_missing(missing, _NEEDS_OPTIMIZER_FILES)
    has_only_model_files_missing = len(listing.optimizers) == files.mp * files.dp
    if files.stage3 and has_only_model_files_missing and not run_state.config_of(files.first):
        listing.refuse_missing(missing, _MAY_SHARE_ONE_NAME)
    listing.refuse_missing(missing)


def _stale_files(files: _ModelFiles, listing: Listing) -> list[str]:
    """The names of the files that an earlier save with more ranks left in the folder."""
    stale = []
    for (dp_rank, mp_rank), path in [*files.paths.items(), *listing.optimizers.items()]:
        if dp_rank >= files.dp or mp_rank >= files.mp * files.saving.sequence_ranks:
            stale.append(path.name)
    return stale


def _has_module(state: _State) -> bool:
    return isinstance(state.get("module"), dict)


def _tp_in_layer_names(listing: Listing) -> int:
    """The TP degree that the layer files' names show. 0 if they show none."""
    return max((tp_rank + 1 for _, tp_rank in listing.layers), default=0)


def _tp_degree(files: _ModelFiles, listing: Listing) -> int:
    """A pipeline's mp_world_size is TP times PP, so TP must be found elsewhere."""
    if _has_module(files.first):
        return files.mp
    path = files.first_path
    by_files = _tp_in_layer_names(listing)
    stated = _stated_tp(files.first)
    if stated is None:
        if not listing.layers:
            raise CheckpointError(f"{path} does not record its TP degree, and there are no layer files to tell.")
        stated = max(1, by_files)
    tp = _checked_degree(stated, "TP", path)
    if files.mp % tp or by_files > tp:
        raise DamagedError(
            f"{path} says TP={tp} of {files.mp} model-parallel ranks, and the layer files go up to TP={by_files}. "
            "Files of two saves are mixed: move the others away."
        )
    return tp


def _stated_tp(first: _State) -> Any:
    """The TP degree that the engine recorded, or else the trainer."""
    by_engine = run_state.section(first, run_state.DIMENSIONS).get("tp_degree")
    if by_engine is not None:
        return by_engine
    args = run_state.args_of(first)
    return args.get("tensor_model_parallel_size", args.get("model_parallel_size"))


def _load_states(files: _ModelFiles, tp: int, hints: Hints) -> RankStates:
    states: RankStates = {}
    by_path = {}
    buffer_names: list[str] = []  # of the first DP rank
    for dp_rank, mp_rank in files.expected:
        path = files.paths[dp_rank, files.saving.number_in_name(dp_rank, mp_rank)]
        state = files.first if path == files.first_path else _load_further(path, files, hints)
        if state.get("mp_world_size") != files.mp or state.get("dp_world_size") != files.dp:
            raise DamagedError(f"{path} is from another topology than {files.first_path.name}. Restore one save.")
        if dp_rank > 0:
            state = _what_may_differ(state, buffer_names)
        elif files.stage3:
            buffer_names = [name for name, view in views_of(state.get("module")).items() if view.numel]
        stage, tp_rank = divmod(mp_rank, tp)
        states.setdefault((stage, tp_rank), []).append(state)
        by_path[path] = state
    _check_same_step(by_path)
    return states


def _load_further(path: Path, files: _ModelFiles, hints: Hints) -> _State:
    """A model file after the first, completed in the same way."""
    state = load_dict(path, hints, files.similar)
    if files.is_module_alone and _is_module_alone(state):
        return _with_sizes(state, files.mp)
    return ulysses.with_size_stated(state, files.saving.sequence_ranks)


def _what_may_differ(state: _State, buffer_names: list[str]) -> _State:
    """There may be thousands of DP ranks, so only what can differ from the first one's is kept."""
    buffers = {}
    if buffer_names:
        module = state["module"]
        if not all(name in module for name in buffer_names):  # it is nested
            module = views_of(module)
        buffers = {name: as_view(module.get(name)) for name in buffer_names}
    return {
        **run_state.without_layout(state),
        "module": buffers,
        "frozen_param_fragments": state.get("frozen_param_fragments"),
    }


def _check_same_step(states: Mapping[Path, _State]) -> None:
    for counter in _COUNTERS:
        files_at: dict[float, list[str]] = {}
        for path, state in states.items():
            count = state.get(counter)
            if isinstance(count, (int, float)):
                files_at.setdefault(count, []).append(path.name)
        if len(files_at) > 1:
            counts = [f"{count} in {some(names, 4)}" for count, names in files_at.items()]
            shown = "; ".join(counts[:4])
            raise DamagedError(f"The files are from different steps: {counter} is {shown}. Restore one whole save.")


def _recorded_release(first: _State, listing: Listing, hints: Hints) -> Release | None:
    """The release that made the save. None for a recent one that is recorded nowhere."""
    version = first.get("ds_version")
    if version is None and "num_experts" in first:  # the model file of an MoE leaves the version out
        version = _version_in_optimizer_file(listing, hints)
        if version is None and "data_sampler" in first:  # a key from 0.8.0 on
            return None
    return Release.recorded(version)


def _version_in_optimizer_file(listing: Listing, hints: Hints) -> Any:
    paths = list(listing.optimizers.values())
    if not paths:
        paths = folders.matching(listing.folder, "zero/optimizer_state.pt")  # a universal checkpoint's
    if not paths:
        return None
    return load_dict(paths[0], hints).get("ds_version")


def _trainer_arguments(first: _State, listing: Listing, release: Release, hints: Hints) -> dict[str, Any]:
    """The user's arguments count before the saved ones, and those before NeoX's configuration files."""
    saved = run_state.args_of(first)
    if isinstance(first.get("args"), Record):  # Megatron's Namespace
        saved["checkpoint_version"] = first.get("checkpoint_version", 0)
    return read_neox_configs.read(listing.folder / CONFIGS, release) | saved | hints.custom.args
