"""Settings of the source's job under which DeepSpeed would not start, or would not load the target."""

from __future__ import annotations

from math import gcd
from typing import Any

from megatron_ext.core.notes import Note
from megatron_ext.formats.deepspeed import batch, run_state, ulysses
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.zero import zenflow
from megatron_ext.trainers.batch import divisors

_HPZ = "zero_hpz_partition_size"
_OFFLOADS = ("offload_optimizer", "offload_param")


def zero_changes(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> dict[str, Any]:
    """The new values that the job needs in its zero_optimization."""
    changes: dict[str, Any] = {}
    for key in _offloaded_to_nvme(source):
        changes[key] = {**_zero_section(source)[key], "device": "cpu"}
    if size := _unfit_hpz_size(source, target):
        changes[_HPZ] = gcd(size, target.topology.gpus)  # such groups still lie within one node
    return changes


def with_ulysses_size(config: dict[str, Any], target: DeepSpeedCheckpoint) -> dict[str, Any]:
    """The target's config, which states its sequence-parallel size if a reader would else infer another."""
    as_saved = {**target.native.run, "ds_config": config, "dp_world_size": target.topology.dp}
    as_saved["ds_version"] = target.native.release.text
    if ulysses.SIZE_KEY in config or ulysses.size_by_batch(as_saved) > 1:
        return {**config, ulysses.SIZE_KEY: batch.ulysses_size(target)}
    return config


def notes(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> list[Note]:
    """What the job that loads an ordinary save must change, or must keep."""
    told = notes_for_any_topology(source)
    if size := _unfit_hpz_size(source, target):
        gpus = target.topology.gpus
        told.append(Note.of("hpz-does-not-divide", size=size, gpus=gpus, valid_sizes=divisors(gpus)))
    if (size := batch.ulysses_size(source)) > 1:
        told.append(Note.of("ulysses-job", source_size=size, target_size=batch.ulysses_size(target)))
    if zenflow.has_transposed_masters(target):
        told.append(Note.of("zenflow-stays-on"))
    if source.location.other_nodes:
        told.append(Note.of("result-for-every-node"))
    return told


def notes_for_any_topology(source: DeepSpeedCheckpoint) -> list[Note]:
    """What the job must change, even if it loads a universal checkpoint."""
    if keys := _offloaded_to_nvme(source):
        return [Note.of("nvme-offload-cannot-load", keys=keys)]
    return []


def _zero_section(checkpoint: DeepSpeedCheckpoint) -> dict[str, Any]:
    return run_state.section(run_state.config_of(checkpoint.native.run), "zero_optimization")


def _offloaded_to_nvme(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    """With its optimizer there stage 3 loads nothing but swap files. With only its parameters there, it fails."""
    zero = _zero_section(checkpoint)
    return [key for key in _OFFLOADS if run_state.section(zero, key).get("device") == "nvme"]


def _unfit_hpz_size(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> int | None:
    """The size of ZeRO++'s secondary partitions, if the target's ranks cannot be grouped by it."""
    size = _zero_section(source).get(_HPZ)
    if target.native.zero_stage == 3 and type(size) is int and size > 1 and target.topology.gpus % size:
        return size
    return None
