"""What lies around the rank files: markers, configs, and the files of Hugging Face's Trainer and Lightning."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from megatron_ext.containers import torch_read, torch_write
from megatron_ext.core import output
from megatron_ext.core.checkpoint import Edited, Location, Wrapper
from megatron_ext.core.plan import Plan
from megatron_ext.formats.deepspeed import folder, result_kinds, run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.ranks import CONFIGS
from megatron_ext.storage import folders
from megatron_ext.storage.files import copy_file, read_small
from megatron_ext.trainers.megatron.model import DEEPSPEEDAI
from megatron_ext.trainers.wrappers import rng

FIXED_TAGS = (Wrapper.ACCELERATE, Wrapper.LIGHTNING)  # they look for the tag folder by its name
ITERATION = "latest_checkpointed_iteration.txt"
MANIFEST = "megatron_ext.json"
MODEL_FILES = r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_WEIGHT_FILES = rf"{MODEL_FILES}|.*\.(safetensors|gguf)(\.index\.json)?"
_RNG_FILE = r"rng_state(?:_(\d+))?\.pth|random_states_(\d+)\.pkl"
_OURS = r"\..*\.(partial|ranks-[\d-]+)"


def wrapper_tag(location: Location) -> str:
    """The name by which a wrapper looks for the tag folder. A universal folder keeps it with the wrapper's files."""
    if location.save is not None and location.save.parent == location.folder:
        return read_small(location.save / "latest").decode(errors="replace").strip()
    return location.folder.name


def wrapper(location: Location) -> Wrapper | None:
    save = location.save
    if save is None:
        return None
    if (save / "trainer_state.json").is_file():
        return Wrapper.TRAINER
    if (save / "random_states_0.pkl").is_file():
        return Wrapper.ACCELERATE
    return Wrapper.LIGHTNING if save.suffix == ".ckpt" or wrapper_tag(location) == "checkpoint" else None


def _is_save(path: Path) -> bool:
    return folder.is_tag_folder(path) or (path / "latest").is_file()


def in_tag_folder(location: Location) -> list[Path]:
    others = folder.list_files(location.folder).others
    kept = (
        p for p in others if p.name not in ("zero", MANIFEST) and not re.fullmatch(_OURS, p.name) and not _is_save(p)
    )
    return [file for path in kept for file in folders.files_under(path)]


def in_save_directory(location: Location) -> list[Path]:
    """A wrapper's folder belongs to one save. Any other save directory is shared, and only scripts are taken."""
    if location.save is None:
        return []
    paths = folders.entries(location.save)
    if not wrapper(location):
        return [path for path in paths if path.name in ("zero_to_fp32.py", "zero_to_torch.py") and path.is_file()]
    kept = (p for p in paths if not p.name.startswith("latest") and not re.fullmatch(_OURS, p.name) and not _is_save(p))
    return [file for path in kept for file in folders.files_under(path)]


def _rng_files(plan: Plan, paths: list[Path], ranks: int) -> None:
    """One for each new rank. Ranks that were seeded alike stay so, and ranks that were not get new streams."""
    by_rank = {int(found[1] or found[2] or 0): p for p in paths if (found := re.fullmatch(_RNG_FILE, p.name))}
    old = [by_rank[rank] for rank in sorted(by_rank)]
    trainer = old[0].suffix == ".pth"
    states = [torch_read.load(path) for path in old[:2]] if ranks > len(old) else []
    keys = ("cpu", "cuda", "torch_manual_seed", "torch_cuda_manual_seed")
    alike = len({rng.content(state.get(keys[0], state.get(keys[2]))) for state in states}) < 2
    for rank in range(ranks):
        name = f"random_states_{rank}.pkl" if not trainer else f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"
        if rank < len(old) or alike:
            copy_file(plan, name, old[rank % len(old)])
        else:
            torch_write.save(
                plan, name, {key: rng.reseeded(v, rank) if key in keys else v for key, v in states[0].items()}
            )


def copy_tag_folder(
    plan: Plan, checkpoint: DeepSpeedCheckpoint, prefix: str, leaving_out: Collection[Path] = ()
) -> None:
    """GPT-NeoX's configs get the new degrees and padding, since its own tools read them there."""
    root, topology = checkpoint.location.folder, checkpoint.topology
    numbers = {"model_parallel_size": topology.tp, "pipe_parallel_size": topology.pp}
    if type(divisor := checkpoint.native.args.get("make_vocab_size_divisible_by")) is int:
        numbers["make_vocab_size_divisible_by"] = divisor
    method = checkpoint.native.args.get("pp_partition_method")
    for path in in_tag_folder(checkpoint.location):
        name = prefix + path.relative_to(root).as_posix()
        if path.parent == root / CONFIGS and path.suffix in (".yml", ".yaml", ".json"):
            text = read_small(path)
            for key, number in numbers.items():
                pattern = rb"\b(%s[\"']?\s*:\s*)[1-9]\d*" % key.replace("_", "[-_]").encode()
                text = re.sub(pattern, rb"\g<1>%d" % number, text)
            if isinstance(method, str):
                pattern = rb"\b(pipe[-_]partition[-_]method[\"']?\s*:\s*)(\"[^\"]*\"|'[^']*'|[^\s,}]+)"
                text = re.sub(pattern, lambda found: found[1] + json.dumps(method).encode(), text)
            plan.add(name, output.literal(text))
        elif path not in leaving_out:
            copy_file(plan, name, path)


def _holds_weights(path: Path) -> bool:
    return re.fullmatch(_WEIGHT_FILES, path.name) is not None


def write(plan: Plan, checkpoint: DeepSpeedCheckpoint, tag: str, rewritten: Mapping[str, str]) -> list[str]:
    """Completes a save directory. `rewritten` has new text for some of its files. Gives notes for the user."""
    location, stale = checkpoint.location, []
    if checkpoint.is_run:
        if checkpoint.edited == Edited.MODEL:
            stale = list(filter(_holds_weights, [*in_tag_folder(location), *in_save_directory(location)]))
        copy_tag_folder(plan, checkpoint, f"{tag}/", stale)
    paths = in_save_directory(location)
    generators = [path for path in paths if path.parent == location.save and re.fullmatch(_RNG_FILE, path.name)]
    if generators:
        _rng_files(plan, generators, checkpoint.topology.gpus)
    for path in paths:
        assert location.save
        name = path.relative_to(location.save).as_posix()
        if name in rewritten:
            plan.write(name, rewritten[name])
        elif path not in generators and path not in stale:
            copy_file(plan, name, path)
    tracked = location.save is not None and (location.save / ITERATION).is_file()
    if tracked or (
        checkpoint.native.model and checkpoint.native.model.trainer == DEEPSPEEDAI and checkpoint.native.ranks
    ):
        plan.write(ITERATION, str(run_state.step_of(checkpoint.native.run) or 0))
        plan.markers.append(ITERATION)
    plan.write("latest", tag)
    plan.markers.append("latest")
    plan.replaces = result_kinds.save_directory
    return [f"{path.name} holds the weights from before the edit and is left out. 'export' makes it." for path in stale]
