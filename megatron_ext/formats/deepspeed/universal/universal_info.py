"""universal_checkpoint_info: the split rules that a trainer saves for DeepSpeed's converter."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from math import prod
from typing import Any

from megatron_ext.containers.torch_objects import checked_shape
from megatron_ext.core import patterns
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Box, Shape, strides_of
from megatron_ext.core.placement import WHOLE, Block, Opaque, Placement, Recorded, Replicated, Sliced
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.run_state import UNIVERSAL_INFO, section
from megatron_ext.formats.deepspeed.weights import TIED_MODULES
from megatron_ext.models import rules
from megatron_ext.models.rules import MisfitError, Rule

VERSION_KEY = "universal_checkpoint_version"
AVERAGE = "parameter_to_average_patterns"
REPLICATED = "tp_replicated_parameter_patterns"
ROW = "parameter_with_row_parallelism_patterns"
VOCABULARY = "vocabulary_parameter_patterns"
TIED = "pipeline_replicated_parameter_patterns"
TWO_PARTS = "parameter_with_2_sub_params_cat_dim_0"
SUB_PARAMS = "parameter_with_sub_params"
WIDTHS = "sub_param_shard_widths"
TRUE_SIZE_UNKNOWN = "original_vocab_size_includes_padding"  # ours: the converter needs some size
_AUTOTP_KEYS = ("affine_map", "autotp_unsupported_parameter_patterns")


def listed(info: dict[str, Any], key: str, name: str) -> bool:
    return any(patterns.starts(pattern, name) for pattern in info.get(key) or () if isinstance(pattern, str))


def is_autotp(info: dict[str, Any], config: dict[str, Any]) -> bool:
    size = section(config, "tensor_parallel").get("autotp_size")
    return any(key in info for key in _AUTOTP_KEYS) or (type(size) is int and size > 1)


def _lookup(table: dict[str, Any], name: str) -> Any:
    exact = f"^{re.escape(name)}$"  # how AutoTP spells them, which spares trying every pattern
    return table[exact] if exact in table else next((v for k, v in table.items() if patterns.starts(k, name)), None)


def _index(address: Sequence[Any], shape: Shape, extent: Shape) -> Shape:
    offset, strides = operator.index(address[0]), address[1]
    if len(extent) != len(shape) or any(n > 1 and a != b for n, a, b in zip(extent, strides, strides_of(shape))):
        raise MisfitError("its affine map is not made of plain boxes")
    index = tuple(offset // stride % max(size, 1) for stride, size in zip(strides_of(shape), shape))
    if not 0 <= offset < prod(shape) or any(not 0 <= n <= size - i for i, n, size in zip(index, extent, shape)):
        raise MisfitError("its affine map points outside the tensor")
    return index


def _from_affine_map(entry: dict[str, Any], shapes: Sequence[Shape]) -> Placement:
    whole, ranks = checked_shape(entry["logical_shape"]), {int(rank): value for rank, value in entry["ranks"].items()}
    shards = []
    for rank, shape in enumerate(shapes):
        blocks = []
        for piece in ranks[rank]["pieces"]:
            extent = checked_shape(piece["shape"])
            if piece.get("scale", 1) != 1:
                raise MisfitError("its affine map scales it")
            if prod(extent):
                box = Box.whole(extent).moved((0,) * len(extent), _index(piece["source"], whole, extent))
                blocks.append(Block(WHOLE, box, _index(piece["dest"], shape, extent)))
        if sum(block.box.numel for block in blocks) != prod(shape):
            raise MisfitError("its affine map does not fit its shards")
        shards.append((shape, tuple(blocks)))
    boxes = [block.box for _, blocks in shards for block in blocks]
    if all(box.shape == whole for box in boxes) and all(shape == whole for shape in shapes):
        return Replicated(whole)
    if sum(box.numel for box in boxes) != prod(whole) or any(a.intersect(b) for a, b in combinations(boxes, 2)):
        raise MisfitError("its affine map has parts that several ranks share")
    return Recorded(whole, tuple(shards))


def fused(shape: Sequence[Any], dim: int) -> Rule:
    """From a SubparamShape, which lists the parts' sizes along dim or, in old saves, counts them."""
    shares = shape[dim] if isinstance(shape[dim], (tuple, list)) else [1] * min(shape[dim], 1024)
    return replace(rules.COLUMN, dim=dim, parts=tuple((str(i), share) for i, share in enumerate(shares)))


def placement(info: dict[str, Any], name: str, shapes: Sequence[Shape], autotp: bool) -> Placement | None:
    """DeepSpeed takes an unlisted tensor to be cut along dimension 0. That holds by design only for AutoTP."""
    if (why := _lookup(section(info, _AUTOTP_KEYS[1]), name)) is not None:
        raise MisfitError(f"DeepSpeed marks it as not convertible ({str(why)[:100]})")
    affine = section(info, "affine_map")
    if entry := _lookup(section(affine, "params"), name):
        if affine.get("version", 1) != 1:
            raise CheckpointError(f"Affine map version {affine['version']} is newer than this release. Upgrade.")
        return _from_affine_map(entry, shapes)
    if listed(info, REPLICATED, name) or listed(info, AVERAGE, name):
        return rules.REPLICATED.place(shapes)
    for sub in info.get(SUB_PARAMS) or ():
        if listed(sub, "patterns", name):
            if autotp and (widths := _lookup(section(info, WIDTHS), name)):
                return rules.side_by_side(shapes, sub["partition_dim"], widths)
            return fused(sub["shape"], sub["partition_dim"]).place(shapes)
    for key, rule in ((TWO_PARTS, fused([2], 0)), (ROW, rules.ROW), (VOCABULARY, rules.VOCABULARY)):
        if listed(info, key, name):
            return rules.side_by_side(shapes, rule.dim) if autotp and key != TWO_PARTS else rule.place(shapes)
    return rules.side_by_side(shapes, 0) if autotp and REPLICATED in info else None


def _pattern(name: str, others: Sequence[str]) -> str:
    """One pattern for all layers, as the trainers write them, if it catches no tensor with another rule."""
    general = re.sub(r"(^|(?<=\.))\d+(?=\.)", r"\\d+", name)
    safe = re.fullmatch(r"[\w.]+", name) and not any(re.match(general, other) for other in others)
    return general if safe else f"{re.escape(name)}$"


def sub_param_shape(place: Sliced, found: list[str]) -> dict[str, Any]:
    """The fields of DeepSpeed's SubparamShape."""
    sizes = tuple(size for _, size in place.sizes) if place.depends_on_tp else (place.shape[place.dim],)
    shape = (*place.shape[: place.dim], sizes, *place.shape[place.dim + 1 :])
    return {"patterns": found, "shape": shape, "partition_dim": place.dim}


def describe(checkpoint: DeepSpeedCheckpoint, vocabulary: tuple[int, int] | None) -> dict[str, Any]:
    """Metadata for the checkpoint as it is now. `vocabulary` is the true and the padded size."""
    old, tp = section(checkpoint.native.run, UNIVERSAL_INFO), checkpoint.topology.tp
    kinds: dict[Any, list[str]] = {}
    for name, parameter in checkpoint.parameters.items():
        place = parameter.placement
        kind: str | Sliced | None = None
        if isinstance(place, Replicated) or (isinstance(place, Opaque) and place.replicas):
            kind = AVERAGE if parameter.averaged else REPLICATED
        elif isinstance(place, Sliced) and (place.depends_on_tp or place.dim > 1):
            halves = place.dim == 0 and len(place.sizes) == 2 and place.sizes[0][1] == place.sizes[1][1]
            kind = TWO_PARTS if halves else replace(place, role="")
        elif isinstance(place, Sliced):
            kind = ROW if place.dim == 1 else VOCABULARY if place.role == "vocabulary" else None
        kinds.setdefault(kind, []).append(name)

    def patterns_of(names: list[str]) -> list[str]:
        chosen = set(names)
        others = [name for name in checkpoint.parameters if name not in chosen]
        first = {re.sub(r"\d+", "", name): name for name in reversed(names)}
        general = {key: _pattern(name, others) for key, name in first.items()}
        found = ((name, general[re.sub(r"\d+", "", name)]) for name in names)
        return list(dict.fromkeys(p if re.match(p, name) else f"{re.escape(name)}$" for name, p in found))

    info: dict[str, Any] = {VERSION_KEY: old.get(VERSION_KEY, 0.2)}
    if vocabulary:
        info["original_vocab_size"], info["padded_vocab_size"] = vocabulary
    info[VOCABULARY] = patterns_of(kinds.get(VOCABULARY, [])) if vocabulary else []
    if checkpoint.native.modules.layers:
        info[TIED] = patterns_of([name for name in checkpoint.parameters if name.startswith(TIED_MODULES)])
    if tp > 1:
        info |= {key: patterns_of(kinds.get(key, [])) for key in (REPLICATED, ROW)}
    if AVERAGE in kinds:
        info[AVERAGE] = patterns_of(kinds[AVERAGE])
    info[TWO_PARTS] = patterns_of(kinds.get(TWO_PARTS, []))
    for place, names in kinds.items():
        if isinstance(place, Sliced):
            info.setdefault(SUB_PARAMS, []).append(sub := sub_param_shape(place, patterns_of(names)))
            for pattern in sub["patterns"]:
                info.setdefault(WIDTHS, {})[pattern] = [[size // tp] * tp for size in sub["shape"][place.dim]]
    ours = (TIED, TRUE_SIZE_UNKNOWN, AVERAGE, REPLICATED, ROW, SUB_PARAMS, WIDTHS, *_AUTOTP_KEYS)
    return info | {key: value for key, value in old.items() if key not in info and key not in ours}
