"""Finds the tag folder, and sorts its files by their names.

A *save directory* holds a *tag folder* for each save, and a file 'latest' with the newest one's name.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_ext.core import limits
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.errors import CheckpointError, DamagedError, NotFoundError, some
from megatron_ext.core.notes import Note
from megatron_ext.formats import search
from megatron_ext.storage import folders
from megatron_ext.storage.files import RESTORE, read_text
from megatron_ext.storage.folders import absolute
from megatron_ext.trainers.wrappers import recognition

LATEST = "latest"
LATEST_UNIVERSAL = "latest_universal"
_MARKERS = (LATEST, LATEST_UNIVERSAL)
UNIVERSAL_TENSORS = "zero"  # the folder of a universal checkpoint's whole tensors
UNIVERSAL_STATE = f"{UNIVERSAL_TENSORS}/optimizer_state.pt"
SWAPPED_TENSORS = "offloaded_tensors"  # the folder of what stage 3 had offloaded to NVMe
SWAP_SUFFIX = ".tensor.swp"
ABSENT = -1  # stands for a number that a file's name leaves out

# The names of rank files, by the field of `Listing` that they go into.
_PATTERNS = {
    "models": r"mp_rank_(\d+)_model_states\.pt",
    "stage3_models": r"zero_pp_rank_(\d+)_mp_rank_(\d+)_model_states\.pt",
    "optimizers": r"(?:bf16_|fp16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt",
    "layers": r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt",
    "experts": r"(?:layer_(\d+)_)?expert_(\d+)_mp_rank_(\d+)_model_states\.pt",
    "expert_optimizers": r"expp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt",
}
ANY_FILE = "|".join(_PATTERNS.values())
_MODEL_FILE = f"{_PATTERNS['models']}|{_PATTERNS['stage3_models']}"

_GATHER = "If each node saved to its own disk, put the nodes' folders side by side in one folder, and give that."


FilesByNumbers = dict[tuple[int, ...], Path]


def model_file(mp_rank: int, dp_rank: int | None = None) -> str:
    """The name of a model file. Under stage 3 each DP rank has one, and DeepSpeed calls that rank 'pp'."""
    name = f"mp_rank_{mp_rank:02d}_model_states.pt"
    if dp_rank is None:
        return name
    return f"zero_pp_rank_{dp_rank}_{name}"


def optimizer_file(mp_rank: int, dp_rank: int, bf16: bool) -> str:
    """The name of the file with one rank's partition of the optimizer."""
    name = f"zero_pp_rank_{dp_rank}_mp_rank_{mp_rank:02d}_optim_states.pt"
    if bf16:
        return f"bf16_{name}"
    return name


def layer_file(index: int, tp_rank: int) -> str:
    """The name of the file with one pipeline layer's weights."""
    if tp_rank == ABSENT:
        return f"layer_{index:02d}-model_states.pt"
    return f"layer_{index:02d}-model_{tp_rank:02d}-model_states.pt"


def expert_file(layer: int, expert: int, mp_rank: int) -> str:
    """The name of the file with one expert's weights."""
    name = f"expert_{expert}_{model_file(mp_rank)}"
    if layer == ABSENT:
        return name
    return f"layer_{layer}_{name}"


def expert_optimizer_file(ep_rank: int, mp_rank: int) -> str:
    """The name of the optimizer file that each expert-parallel rank writes."""
    return f"expp_rank_{ep_rank}_mp_rank_{mp_rank:02d}_optim_states.pt"


@dataclass
class Listing:
    """A tag folder's files, by the numbers in their names."""

    folder: Path
    models: FilesByNumbers = field(default_factory=dict)  # (MP rank,)
    stage3_models: FilesByNumbers = field(default_factory=dict)  # (DP rank, MP rank)
    optimizers: FilesByNumbers = field(default_factory=dict)  # (DP rank, MP rank)
    layers: FilesByNumbers = field(default_factory=dict)  # (layer, TP rank)
    experts: FilesByNumbers = field(default_factory=dict)  # (MoE layer, expert, MP rank)
    expert_optimizers: FilesByNumbers = field(default_factory=dict)  # (EP rank, MP rank)
    others: list[Path] = field(default_factory=list)  # all that is no rank file
    copies: dict[Path, Path] = field(default_factory=dict)  # a later node's file -> the one that is listed instead

    @property
    def paths(self) -> list[Path]:
        """All rank files."""
        paths: list[Path] = []
        for kind in _PATTERNS:
            paths += getattr(self, kind).values()
        return paths

    @property
    def bf16_prefix(self) -> bool:
        """Whether the optimizer files' names start with bf16_."""
        return any(path.name.startswith("bf16_") for path in self.optimizers.values())

    def refuse_missing(self, names: list[str], advice: str = _GATHER) -> None:
        """Refuses the save for lacking these files, if there are any. `advice` is for a cause other than damage."""
        if names:
            verb = "is" if len(names) == 1 else "are"
            raise DamagedError(f"{some(names, 12)} {verb} missing from {self.folder}. {RESTORE} {advice}")

    def add_node(self, node: Listing) -> None:
        """Adds the rank files that a further node has of the same save."""
        for kind in _PATTERNS:
            files: FilesByNumbers = getattr(self, kind)
            for numbers, path in getattr(node, kind).items():
                if numbers in files:
                    self.copies[path] = files[numbers]
                else:
                    files[numbers] = path


def list_save(location: Location) -> Listing:
    """The rank files to read: those of all nodes.

    A model file that the user gave stands for the model's weights, which only stage 3 keeps in the optimizer's files.
    """
    listing = list_files(location.folder)
    for node in location.other_nodes:
        listing.add_node(list_files(node.folder))
    if location.file and location.file in listing.models.values():
        return replace(listing, optimizers={}, stage3_models={})
    return listing


def list_files(folder: Path) -> Listing:
    """Sorts a tag folder's files by kind, and refuses two files for one rank."""
    listing = Listing(folder)
    for path in folders.entries(folder):
        _add_to(listing, path)
    return listing


def _add_to(listing: Listing, path: Path) -> None:
    for kind, pattern in _PATTERNS.items():
        match = re.fullmatch(pattern, path.name, re.ASCII)
        if not match:
            continue
        numbers = tuple(int(number) for number in match.groups(default=ABSENT))
        if max(numbers) >= limits.RANKS:
            raise CheckpointError(f"{path} is numbered over the limit of {limits.RANKS}. Move it away.")
        files: FilesByNumbers = getattr(listing, kind)
        if numbers in files:
            raise CheckpointError(
                f"{listing.folder} holds both {files[numbers].name} and {path.name}: two saves are mixed. "
                "Move one away."
            )
        files[numbers] = path
        return
    listing.others.append(path)


def swap_files(location: Location) -> list[Path]:
    """The files that hold what stage 3 had offloaded to NVMe, on all nodes."""
    files = []
    for part in location.parts:
        files += folders.files_under(part.folder / SWAPPED_TENSORS)
    return [path for path in files if path.name.endswith(SWAP_SUFFIX)]


def is_tag_folder(path: Path) -> bool:
    """Whether the path is a folder of rank files, or of a universal checkpoint."""
    if not folders.is_listable(path):
        return False
    if any(re.fullmatch(ANY_FILE, entry.name) for entry in folders.entries(path)):
        return True
    return folders.exists(path / UNIVERSAL_STATE)


def is_save(path: Path) -> bool:
    """Whether the path is a tag folder or a save directory."""
    return is_tag_folder(path) or folders.is_file(path / LATEST) or _is_link_as_marker(path / LATEST)


def is_universal(tag_folder: Path) -> bool:
    """Whether it holds whole tensors. An ordinary save's optimizer files beside them count first."""
    return folders.is_folder(tag_folder / UNIVERSAL_TENSORS) and not list_files(tag_folder).optimizers


def locate(path: Path, tag: str | None) -> Location:
    """The checkpoint that the user means by a tag folder, a save directory, or a folder with one save below it.

    A model file leads to the folder that it lies in.
    """
    if path.name in _MARKERS and _is_link_as_marker(path):
        return _through_link(path, tag)
    if path.name == LATEST and folders.is_file(path):
        return locate(path.parent, tag)
    if folders.is_file(path) and re.fullmatch(_MODEL_FILE, path.name, re.ASCII):
        return _around_file(absolute(path), tag)
    if not folders.is_folder(path):
        problem = "is a file" if folders.exists(path) else "does not exist"
        raise NotFoundError(f"{path} {problem}. Give a save directory or a tag folder.")
    path = absolute(path)
    if is_tag_folder(path) and tag in (None, path.name):
        if _marker_in(path.parent):
            return Location(path, save=path.parent)
        return Location(path)
    if tag is not None:
        return _tagged(path, tag, named_by="--tag")
    if marker := _marker_in(path):
        if _is_link_as_marker(marker):
            return _through_link(marker, None)
        latest_tag = read_text(marker).strip()
        return _tagged(path, latest_tag, named_by=str(marker))
    return _only_save_below(path)


def _around_file(path: Path, tag: str | None) -> Location:
    if tag not in (None, path.parent.name):
        raise CheckpointError(f"{path} is a file, so there is no tag to choose. Give a save directory, or no --tag.")
    return replace(locate(path.parent, None), file=path)


def _marker_in(save: Path) -> Path | None:
    """The file that names the newest tag, or the link that stands in for it."""
    for name in _MARKERS:
        if folders.is_file(save / name) or _is_link_as_marker(save / name):
            return save / name
    return None


def _is_link_as_marker(path: Path) -> bool:
    """Many job scripts keep 'latest' as a link to the newest save."""
    return folders.is_link(path) and not folders.is_file(path)


def _through_link(marker: Path, tag: str | None) -> Location:
    """The checkpoint that the link leads to, under its own name."""
    linked = folders.real_path(marker)
    if not folders.is_folder(linked) or _is_link_as_marker(_marker_in(linked) or linked):
        raise DamagedError(f"{marker} is a link that leads to no checkpoint. Give the tag folder, or use --tag.")
    return locate(linked, tag)


def _tagged(save: Path, tag: str, named_by: str) -> Location:
    if _stays_inside(tag) and is_tag_folder(save / tag):
        return Location(save / tag, save)
    tags = [path.name for path in folders.entries(save) if is_tag_folder(path)]
    remedy = f"Choose with --tag from {some(tags)}." if tags else "There is no other checkpoint there."
    raise DamagedError(f"{named_by} names '{tag[:100]}', which is not a checkpoint in {save}. {remedy}")


def _stays_inside(tag: str) -> bool:
    """Whether a tag, which may come from a file, is a possible path inside the save directory."""
    if not 0 < len(tag) < 256 or "\0" in tag:
        return False
    return not tag.startswith("/") and ".." not in Path(tag).parts


def _only_save_below(path: Path) -> Location:
    saves = recognition.newest(search.saves_below(path, is_save))
    if not saves:
        raise NotFoundError(f"{path} holds no checkpoint. Give a save directory or a tag folder.")
    if len(saves) > 1:
        names = some(save.relative_to(path) for save in saves)
        raise CheckpointError(f"{path} has no 'latest' and holds {names}. Give one of them, or use --tag.")
    chosen = locate(saves[0], None)
    note = Note.of("save-chosen-without-latest", path=path, folder=chosen.folder)
    return replace(chosen, note=note)
