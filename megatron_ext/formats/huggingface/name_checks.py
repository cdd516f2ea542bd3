"""Refuses tensors that from_pretrained would not take as they are named.

It fills every weight whose name it does not find with random values, and only warns.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from megatron_ext.containers.weight_files import Entry
from megatron_ext.core.checkpoint import Wrapper
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.tensors import Tensor, Zeros, shard
from megatron_ext.models import hf_classes, hf_config, hf_disk_names, hf_names, hf_slots
from megatron_ext.models.family import Family
from megatron_ext.models.hf_config import Config
from megatron_ext.models.hf_table import Part
from megatron_ext.models.hf_ties import HEAD

_IN_ADAPTER = re.compile(r"\.(lora_|base_layer\.|modules_to_save\.)")


def refuse_adapters(names: Collection[str]) -> None:
    """Refuses the tensors of a PEFT model."""
    if adapters := [name for name in names if _IN_ADAPTER.search(name)]:
        raise CheckpointError(
            f"transformers has no place for {some(adapters, 2)}. "
            "--format peft writes the adapter, and --merge-lora the model with the adapter merged into it."
        )


def has_all_modules(entries: Mapping[str, Entry], parts: Sequence[Part]) -> bool:
    """Whether loading finds each of the class's several modules or inner models, as it would not under a wrapper."""
    if not parts:
        return False
    names = hf_disk_names.renamed(entries, parts)
    modules = hf_classes.top_modules(names)
    if len(modules) > 1 and modules == set(parts[0].model_class.modules):
        return True
    deeper = [f"{part.path}." for part in parts if "." in part.path]
    return bool(deeper) and all(any(name.startswith(path) for name in names) for path in deeper)


def refuse_wrapper_prefix(
    names: Collection[str], config: Config, wrapper: Wrapper | None, changes: Mapping[str, str]
) -> None:
    """Refuses names that begin with a wrapper's prefix. `changes` are the prefixes that the user has replaced."""
    prefix = hf_names.proven_prefix(config, names)
    if prefix is None:
        is_still_wrapped = wrapper == Wrapper.LIGHTNING and not changes
        prefix = hf_names.likely_prefix(names, is_still_wrapped)
    if not prefix:
        return
    if any(new.startswith(prefix) for new in changes.values()):  # the user asked for it
        return
    stripped = next((old for old, new in changes.items() if not new), "")
    in_source = stripped + prefix
    raise CheckpointError(
        f"The names begin with '{prefix}', as under a wrapper, so transformers would find none of its weights. "
        f"Pass --strip-prefix {in_source} or, if the model's own names begin so, --rename {in_source}={prefix}"
    )


def _check_against_family(
    tensors: Mapping[str, Tensor], config: Config, family: Family, lacking: Collection[str]
) -> None:
    """Reads the tensors as an import would. Zeros stand in for those that are known to be lacking."""
    architecture = hf_config.sizes_only(config, family)
    dtype = next(iter(tensors.values())).dtype
    complete = dict(tensors)
    lacking = set(lacking)
    for slot in hf_slots.slots(architecture, family):
        if slot.name in lacking:
            complete[slot.name] = Zeros(slot.placement.shape, dtype)
    try:
        hf_slots.read(complete, architecture, family)
    except CheckpointError as error:
        raise CheckpointError(f"{error} If a wrapper added a prefix, use --strip-prefix.") from error


def _check_head(head: Tensor, config: Config) -> None:
    tokens = config.get("vocab_size")
    if tokens not in (None, head.shape[0]):
        raise CheckpointError(
            f"{HEAD} has {head.shape[0]} rows, and the config a vocab_size of {tokens}. "
            "Give the trained model's config with --config."
        )


def refuse_misfits(entries: Mapping[str, Entry], config: Config, lacking: Collection[str]) -> None:
    """Refuses tensors that do not fit the config, as far as we know the model. Those in `lacking` may be absent."""
    if config.get("auto_map"):  # its own code decides what fits
        return
    tensors = {name: shard(entry.value, entry.placement) for name, entry in entries.items()}
    family = hf_config.family_in_memory(config)
    if family and config.get("architectures") in (None, [family.model_class]):
        _check_against_family(tensors, config, family, lacking)
    if HEAD in tensors and hf_names.is_causal(config):
        _check_head(tensors[HEAD], config)
