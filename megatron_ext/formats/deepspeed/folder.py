"""Finds the tag folder, and sorts its files by their names."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from megatron_ext.core import limits
from megatron_ext.core.checkpoint import Location
from megatron_ext.core.errors import CheckpointError, DamagedError, NotFoundError, some
from megatron_ext.storage.files import RESTORE, read_small
from megatron_ext.storage.folders import entries

_N = r"(\d+)"
_PATTERNS = {
    "models": rf"mp_rank_{_N}_model_states\.pt",
    "stage3_models": rf"zero_pp_rank_{_N}_mp_rank_{_N}_model_states\.pt",
    "optimizers": rf"(?:bf16_|fp16_)?zero_pp_rank_{_N}_mp_rank_{_N}_?optim_states\.pt",
    "layers": rf"layer_{_N}(?:-model_{_N})?-model_states\.pt",
    "experts": rf"(?:layer_{_N}_)?expert_{_N}_mp_rank_{_N}_model_states\.pt",
    "expert_optimizers": rf"expp_rank_{_N}_mp_rank_{_N}_optim_states\.pt",
}
ANY_FILE = "|".join(_PATTERNS.values())
_FOLDERS_SEARCHED = 1000  # in each folder, for saves that lie deeper than its own entries
ABSENT = -1  # stands for a number that a file's name leaves out


def model_file(mp_rank: int, dp_rank: int | None = None) -> str:
    prefix = "" if dp_rank is None else f"zero_pp_rank_{dp_rank}_"
    return f"{prefix}mp_rank_{mp_rank:02d}_model_states.pt"


def optimizer_file(mp_rank: int, dp_rank: int, bf16: bool) -> str:
    return f"{'bf16_' if bf16 else ''}zero_pp_rank_{dp_rank}_mp_rank_{mp_rank:02d}_optim_states.pt"


def layer_file(index: int, tp_rank: int) -> str:
    return f"layer_{index:02d}{'' if tp_rank == ABSENT else f'-model_{tp_rank:02d}'}-model_states.pt"


def expert_file(layer: int, expert: int, mp_rank: int) -> str:
    return f"{'' if layer == ABSENT else f'layer_{layer}_'}expert_{expert}_{model_file(mp_rank)}"


def expert_optimizer_file(ep_rank: int, mp_rank: int) -> str:
    return f"expp_rank_{ep_rank}_mp_rank_{mp_rank:02d}_optim_states.pt"


@dataclass
class Listing:
    """Paths by the numbers in their names."""

    folder: Path
    models: dict[tuple[int, ...], Path] = field(default_factory=dict)
    stage3_models: dict[tuple[int, ...], Path] = field(default_factory=dict)
    optimizers: dict[tuple[int, ...], Path] = field(default_factory=dict)
    layers: dict[tuple[int, ...], Path] = field(default_factory=dict)
    experts: dict[tuple[int, ...], Path] = field(default_factory=dict)
    expert_optimizers: dict[tuple[int, ...], Path] = field(default_factory=dict)
    others: list[Path] = field(default_factory=list)

    @property
    def paths(self) -> list[Path]:
        return [path for kind in _PATTERNS for path in getattr(self, kind).values()]

    @property
    def bf16_prefix(self) -> bool:
        return any(path.name.startswith("bf16_") for path in self.optimizers.values())

    def refuse_missing(self, names: list[str]) -> None:
        if names:
            verb = "is" if len(names) == 1 else "are"
            raise DamagedError(f"{some(names, 12)} {verb} missing from {self.folder}. {RESTORE}")


def list_files(folder: Path) -> Listing:
    listing = Listing(folder)
    for path in entries(folder):
        for kind, pattern in _PATTERNS.items():
            if found := re.fullmatch(pattern, path.name, re.ASCII):
                key = tuple(ABSENT if number is None else int(number) for number in found.groups())
                if max(key) >= limits.RANKS:
                    raise CheckpointError(f"{path} is numbered over the limit of {limits.RANKS}. Move it away.")
                if (other := getattr(listing, kind).setdefault(key, path)) != path:
                    raise CheckpointError(
                        f"{folder} holds both {other.name} and {path.name}: two saves are mixed. Move one away."
                    )
                break
        else:
            listing.others.append(path)
    return listing


def is_tag_folder(path: Path) -> bool:
    if not path.is_dir() or not os.access(path, os.R_OK):
        return False
    return any(re.fullmatch(ANY_FILE, p.name) for p in entries(path)) or (path / "zero/optimizer_state.pt").exists()


def _tagged(save: Path, tag: str, origin: str) -> Location:
    inside = tag and "\0" not in tag and len(tag) < 256 and ".." not in Path(tag).parts and tag[0] != "/"
    if not inside or not is_tag_folder(save / tag):
        tags = [path.name for path in entries(save) if is_tag_folder(path)]
        remedy = f"Choose with --tag from {some(tags)}." if tags else "There is no other checkpoint there."
        raise DamagedError(f"{origin} names '{tag[:100]}', which is not a checkpoint in {save}. {remedy}")
    return Location(save / tag, save)


def _saves_below(path: Path, depth: int) -> list[Path]:
    if is_tag_folder(path) or (path / "latest").is_file():
        return [path]
    if depth == 0 or not os.access(path, os.R_OK):
        return []
    folders = [entry for entry in entries(path) if entry.is_dir() and not entry.name.startswith(".")]
    saves = [save for folder in folders[:_FOLDERS_SEARCHED] for save in _saves_below(folder, depth - 1)]
    return saves + [save for folder in folders[_FOLDERS_SEARCHED:] for save in _saves_below(folder, 0)]


def _newest(saves: list[Path]) -> list[Path]:
    """Narrows a Trainer's or Lightning's saves to the one that they would resume from."""
    if len({save.parent for save in saves}) == 1:
        if all(re.fullmatch(r"checkpoint-\d+", save.name) for save in saves):
            return [max(saves, key=lambda save: int(save.name.partition("-")[2]))]
        # A second run in the same folder writes last-v1.ckpt, and leaves the first run's last.ckpt.
        return [save for save in saves if re.fullmatch(r"last(-v\d+)?\.ckpt", save.name)] or saves
    return saves


def locate(path: Path, tag: str | None) -> Location:
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise NotFoundError(f"{path} {problem}. Give a save directory or a tag folder.")
    path = Path(os.path.abspath(path))
    if is_tag_folder(path) and tag in (None, path.name):
        marked = any((path.parent / name).is_file() for name in ("latest", "latest_universal"))
        return Location(path, path.parent if marked else None)
    if tag is not None:
        return _tagged(path, tag, "--tag")
    for name in ("latest", "latest_universal"):
        if (path / name).is_file():
            return _tagged(path, read_small(path / name).decode("utf-8-sig", "replace").strip(), str(path / name))
    saves = _newest(_saves_below(path, 4))
    if not saves:
        raise NotFoundError(f"{path} holds no DeepSpeed checkpoint. Give a save directory or a tag folder.")
    if len(saves) > 1:
        found = some(save.relative_to(path) for save in saves)
        raise CheckpointError(f"{path} has no 'latest' and holds {found}. Give one of them, or use --tag.")
    chosen = locate(saves[0], None)
    return Location(chosen.folder, chosen.save, f"{path} has no 'latest'; reading {chosen.folder}.")


def is_universal(tag_folder: Path) -> bool:
    """Whether it holds whole tensors. An ordinary save's optimizer files beside them count first."""
    return (tag_folder / "zero").is_dir() and not list_files(tag_folder).optimizers
