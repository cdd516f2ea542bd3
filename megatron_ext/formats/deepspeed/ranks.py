"""Reads the model files, and from them the topology."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_ext.containers import torch_read
from megatron_ext.containers.records import Record
from megatron_ext.containers.state_dicts import views_of
from megatron_ext.core import limits
from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.errors import CheckpointError, DamagedError, some
from megatron_ext.formats.deepspeed import folder, run_state
from megatron_ext.formats.deepspeed.folder import Listing
from megatron_ext.formats.deepspeed.layout import RankStates
from megatron_ext.formats.deepspeed.release import CURRENT, Release
from megatron_ext.formats.protocol import Hints
from megatron_ext.storage import folders
from megatron_ext.storage.files import read_small

CONFIGS = "configs"  # GPT-NeoX copies its YAML files there
# They hold only what differs from its defaults. Without them, none of these may be assumed.
_NEOX_DEFAULTS = {"gpt_j_residual": False, "pos_emb": "learned", "rotary_pct": 1.0, "bias_gelu_fusion": False}
_COUNTERS = ("global_steps", "global_samples", "iteration")


@dataclass(frozen=True)
class Ranks:
    states: RankStates  # still with their weights
    topology: Topology
    release: Release
    args: dict[str, Any]
    stage3: bool
    notes: list[str]

    @property
    def first(self) -> dict[str, Any]:
        return self.states[0, 0][0] if self.states else {}

    @property
    def config(self) -> dict[str, Any]:
        return run_state.config_of(self.first)

    def without_layout(self) -> RankStates:
        return {rank: [run_state.without_layout(state) for state in files] for rank, files in self.states.items()}


def load_dict(path: Path, hints: Hints) -> dict[str, Any]:
    state = torch_read.load(path, hints.check_crc)
    if not isinstance(state, dict):
        raise DamagedError(f"{path} does not hold a dictionary, as DeepSpeed's files do. Check where it came from.")
    return state


def _degree(value: Any, what: str, path: Path) -> int:
    if type(value) is not int or not 1 <= value <= limits.RANKS:
        raise DamagedError(f"{path} gives {what} as {str(value)[:30]}; the limit is from 1 to {limits.RANKS} ranks.")
    return value


def _neox_config(tag_folder: Path, release: Release) -> dict[str, Any]:
    import yaml

    settings: dict[str, Any] = {}
    for path in folders.files_under(tag_folder / CONFIGS):
        if path.suffix in (".yml", ".yaml", ".json"):
            try:
                text = read_small(path).decode("utf-8-sig")
                loaded = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
            except (ValueError, yaml.YAMLError, RecursionError) as error:
                raise CheckpointError(f"Cannot parse {path}: {error}. Mend it, or move it away.") from error
            if isinstance(loaded, dict):
                settings |= {str(key).replace("-", "_"): value for key, value in loaded.items()}
    head = "column" if release.since((0, 8, 0)) else "row"  # DeeperSpeed 0.3.15 goes with NeoX version 1
    return {**_NEOX_DEFAULTS, "output_layer_parallelism": head, **settings} if settings else {}


def _arguments(first: dict[str, Any], listing: Listing, release: Release, hints: Hints) -> dict[str, Any]:
    args = run_state.args_of(first)
    if isinstance(first.get("args"), Record):
        args["checkpoint_version"] = first.get("checkpoint_version", 0)
    config = _neox_config(listing.folder, release) if (listing.folder / CONFIGS).is_dir() else {}
    return config | args | hints.custom.args


def _tensor_parallel(first: dict[str, Any], mp: int, listing: Listing, path: Path) -> int:
    if isinstance(first.get("module"), dict):
        return mp
    args = run_state.args_of(first)
    by_files = max((rank + 1 for _, rank in listing.layers), default=0)
    stated = (
        run_state.section(first, run_state.DIMENSIONS).get("tp_degree"),
        args.get("tensor_model_parallel_size", args.get("model_parallel_size")),
        by_files or (1 if listing.layers else None),
    )
    tp = next((_degree(degree, "TP", path) for degree in stated if degree is not None), None)
    if tp is None:
        raise CheckpointError(f"{path} does not record its TP degree, and there are no layer files to tell.")
    if mp % tp or by_files > tp:
        raise DamagedError(
            f"{path} says TP={tp} of {mp} model-parallel ranks, and the layer files go up to TP={by_files}. "
            "Files of two saves are mixed: move the others away."
        )
    return tp


def _check_steps(loaded: dict[Path, dict[str, Any]]) -> None:
    for key in _COUNTERS:
        by_value: dict[Any, list[str]] = {}
        for path, state in loaded.items():
            if isinstance(state.get(key), (int, float)):
                by_value.setdefault(state[key], []).append(path.name)
        if len(by_value) > 1:
            found = "; ".join(f"{value} in {some(names, 4)}" for value, names in list(by_value.items())[:4])
            raise DamagedError(f"The files are from different steps: {key} is {found}. Restore one whole save.")


def _release(first: dict[str, Any], listing: Listing, hints: Hints, notes: list[str]) -> Release:
    """The model file of an MoE leaves the version out."""
    text = first.get("ds_version")
    if text is None and "num_experts" in first:
        others = [*listing.optimizers.values()][:1] or list(listing.folder.glob("zero/optimizer_state.pt"))
        text = next((load_dict(path, hints).get("ds_version") for path in others), None)
        if text is None and "data_sampler" in first:  # from 0.8.0
            notes.append(f"The DeepSpeed release is not recorded. It is taken to be {CURRENT}; see --for-deepspeed.")
            is_recent = "sparse_tensor_module_names" not in first  # 0.20 dropped that key
            return replace(Release.recorded(CURRENT), guessed=not is_recent)
    return Release.recorded(text)


def read(listing: Listing, hints: Hints) -> Ranks:
    stage3 = not listing.models and bool(listing.stage3_models)
    paths: dict[tuple[int, ...], Path] = (
        listing.stage3_models if stage3 else {(0, mp): path for (mp,), path in listing.models.items()}
    )
    if not paths:
        if listing.optimizers or listing.experts or not listing.layers:
            listing.refuse_missing([folder.model_file(0)])
        tp = max(1, *(rank + 1 for _, rank in listing.layers))
        release = Release.recorded(None)
        return Ranks({}, Topology(tp), release, _arguments({}, listing, release, hints), False, [])
    first_path = paths[min(paths)]
    first = load_dict(first_path, hints)
    mp, dp = (_degree(first.get(key), key, first_path) for key in ("mp_world_size", "dp_world_size"))
    _degree(mp * dp, "the number of GPUs", first_path)
    wanted = [(d, m) for m in range(mp) for d in range(dp if stage3 else 1)]
    listing.refuse_missing([folder.model_file(m, d if stage3 else None) for d, m in wanted if (d, m) not in paths])
    stale = [p.name for (d, m), p in [*paths.items(), *listing.optimizers.items()] if d >= dp or m >= mp]
    notes = [f"Ignoring {some(stale)}: left by a save with more ranks."] if stale else []
    tp = _tensor_parallel(first, mp, listing, first_path)

    states: RankStates = {}
    loaded = {}
    holds_tensors = stage3 and any(view.numel for view in views_of(first.get("module")).values())
    for d, m in wanted:
        state = first if paths[d, m] == first_path else load_dict(paths[d, m], hints)
        if (state.get("mp_world_size"), state.get("dp_world_size")) != (mp, dp):
            raise DamagedError(f"{paths[d, m]} is from another topology than {first_path.name}. Restore one save.")
        if d > 0:  # there may be thousands of ranks, so only what can differ from rank 0's is kept
            module = views_of(state["module"]) if holds_tensors else {}
            state = {
                **run_state.without_layout(state),
                "module": {name: view for name, view in module.items() if view.numel},
                "frozen_param_fragments": state.get("frozen_param_fragments"),
            }
        states.setdefault(divmod(m, tp), []).append(state)
        loaded[paths[d, m]] = state
    _check_steps(loaded)
    release = _release(first, listing, hints, notes)
    return Ranks(states, Topology(tp, mp // tp, dp), release, _arguments(first, listing, release, hints), stage3, notes)
