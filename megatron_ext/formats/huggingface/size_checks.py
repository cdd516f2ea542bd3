"""Holds a config that was not saved with the run against the sizes of the tensors, which are by names in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.errors import CheckpointError
from megatron_ext.models import hf_sizes
from megatron_ext.models.hf_sizes import Misfit
from megatron_ext.models.hf_table import Part

_VOCABULARY = "vocab_size"


def _misfits(parts: Sequence[Part], entries: Mapping[str, Entry]) -> list[Misfit]:
    shapes = {name: entry.placement.shard_shape(0, 1) for name, entry in entries.items()}
    return list(hf_sizes.misfits(parts, shapes))


def _vocabulary_misfits(parts: Sequence[Part], entries: Mapping[str, Entry]) -> list[Misfit]:
    return [misfit for misfit in _misfits(parts, entries) if misfit.size.keys == _VOCABULARY]


def follow_vocabulary(config: dict[str, Any], parts: Sequence[Part], entries: Mapping[str, Entry]) -> None:
    """Changes the base's config, in which the `parts` were found, if the job has resized the vocabulary."""
    for misfit in _vocabulary_misfits(parts, entries):
        settings = config
        holders = [config]
        for key in misfit.part.keys or ():
            settings = settings[key]
            holders.append(settings)
        for holder in holders:  # older configs repeat the size at their top
            if holder.get(_VOCABULARY) == misfit.stated:
                holder[_VOCABULARY] = misfit.found
    if misfits := _vocabulary_misfits(parts, entries):
        raise CheckpointError(
            f"The job resized the vocabulary to {misfits[0].stated}, and its frozen {misfits[0].name} was never saved. "
            f"The base's has {misfits[0].found} rows. Resize the base as the job did, and give that with --base."
        )


def _refusal(misfit: Misfit) -> CheckpointError:
    setting = ".".join((*(misfit.part.keys or ()), misfit.size.keys.replace("*", " times ")))
    name = misfit.name.replace("#", "*")
    if misfit.is_list:
        found = f"there are {misfit.found} of {name}"
    else:
        found = f"{name} has {misfit.found} along dimension {misfit.size.axis}"
    return CheckpointError(
        f"The config describes another model: it calls for {misfit.stated} ({setting}), and {found}. "
        "Give the trained model's config with --config."
    )


def refuse_other_sizes(parts: Sequence[Part], entries: Mapping[str, Entry], lacking: list[str]) -> list[str]:
    """Too few layers may be frozen ones that were never saved. Returns those, unless some are known to be `lacking`."""
    absent = []
    for misfit in _misfits(parts, entries):
        layers_for_drafts = misfit.part.config.get("num_nextn_predict_layers") or 0  # they are only in the files
        if not misfit.is_list or misfit.found > misfit.stated + layers_for_drafts:
            raise _refusal(misfit)
        if misfit.found < misfit.stated:
            absent.append(f"{misfit.name.removesuffix('#')}{misfit.stated - 1}.*")
    return lacking or absent
