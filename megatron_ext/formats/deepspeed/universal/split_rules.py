"""universal_checkpoint_info: the split rules that a trainer saves for DeepSpeed's converter.

Most of its keys name a way to split, and list regular expressions for the tensors that are split so. `placement`
reads these rules, and `describe` writes them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from megatron_ext.core import patterns
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.geometry import Shape
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.placement import Opaque, Placement, Replicated, Sliced
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.run_state import UNIVERSAL_INFO, section
from megatron_ext.formats.deepspeed.universal import affine_map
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

# Only AutoTP writes these.
_AFFINE_MAP = "affine_map"
_UNSUPPORTED = "autotp_unsupported_parameter_patterns"

# They describe the source's layout, so they are not passed on even where the target has nothing to put under them.
_LAYOUT_KEYS = (TIED, TRUE_SIZE_UNKNOWN, AVERAGE, REPLICATED, ROW, SUB_PARAMS, WIDTHS, _AFFINE_MAP, _UNSUPPORTED)

_MAX_PARTS = 1024  # a bound on what a file can make us build


def listed(info: dict[str, Any], key: str, name: str) -> bool:
    """Whether one of the patterns under `key` matches the start of a tensor's name."""
    listed_patterns = info.get(key) or ()
    return any(isinstance(pattern, str) and patterns.starts(pattern, name) for pattern in listed_patterns)


def is_autotp(info: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether the split rules or the DeepSpeed config show that the job ran under AutoTP."""
    if _AFFINE_MAP in info or _UNSUPPORTED in info:
        return True
    autotp_size = section(config, "tensor_parallel").get("autotp_size")
    return type(autotp_size) is int and autotp_size > 1


def equal_parts_rule(part_count: int, dim: int) -> Rule:
    """The rule for a tensor that is cut along `dim`, where each shard has a slice of each of some equal parts."""
    if part_count > 1:
        return _fused_rule([1] * min(part_count, _MAX_PARTS), dim)
    return replace(rules.COLUMN, dim=dim)


def sub_param_rule(fields: dict[str, Any]) -> Rule:
    """The rule that a SubparamShape describes. It lists the parts' sizes or, in old saves, counts them."""
    shape = fields["shape"]
    dim = fields["partition_dim"]
    if isinstance(shape[dim], (tuple, list)):
        return _fused_rule(shape[dim], dim)
    return _fused_rule([1] * min(shape[dim], _MAX_PARTS), dim)


def _fused_rule(part_sizes: Sequence[int], dim: int) -> Rule:
    parts = tuple((str(number), size) for number, size in enumerate(part_sizes))
    return replace(rules.COLUMN, dim=dim, parts=parts)


def sub_param_fields(place: Sliced, name_patterns: list[str]) -> dict[str, Any]:
    """The fields of the SubparamShape that describes a placement to DeepSpeed."""
    part_sizes: tuple[int, ...] = (place.shape[place.dim],)
    if place.depends_on_tp:
        part_sizes = tuple(size for _part, size in place.sizes)
    shape = (*place.shape[: place.dim], part_sizes, *place.shape[place.dim + 1 :])
    return {"patterns": name_patterns, "shape": shape, "partition_dim": place.dim}


def placement(info: dict[str, Any], name: str, shapes: Sequence[Shape], autotp: bool) -> Placement | None:
    """How the saved rules split a tensor whose shards have these shapes. None if they do not say."""
    reason = _look_up(section(info, _UNSUPPORTED), name)
    if reason is not None:
        raise MisfitError(f"DeepSpeed marks it as not convertible ({str(reason)[:100]})")

    maps = section(info, _AFFINE_MAP)
    if tensor_map := _look_up(section(maps, "params"), name):
        if maps.get("version", 1) != 1:
            raise CheckpointError(f"Affine map version {maps['version']} is newer than this release. Upgrade.")
        return affine_map.placement(tensor_map, shapes)

    if listed(info, REPLICATED, name) or listed(info, AVERAGE, name):
        return rules.REPLICATED.place(shapes)

    for sub_params in info.get(SUB_PARAMS) or ():
        if listed(sub_params, "patterns", name):
            if autotp and (widths := _look_up(section(info, WIDTHS), name)):
                return rules.side_by_side(shapes, sub_params["partition_dim"], widths)
            return sub_param_rule(sub_params).place(shapes)

    if listed(info, TWO_PARTS, name):
        return equal_parts_rule(2, dim=0).place(shapes)

    for key, rule in ((ROW, rules.ROW), (VOCABULARY, rules.VOCABULARY)):
        if listed(info, key, name):
            if autotp:
                return rules.side_by_side(shapes, rule.dim)
            return rule.place(shapes)

    # DeepSpeed takes an unlisted tensor to be cut along dimension 0. That holds by design only for AutoTP.
    if autotp and REPLICATED in info:
        return rules.side_by_side(shapes, 0)
    return None


def _look_up(value_by_pattern: dict[str, Any], name: str) -> Any:
    exact = f"^{re.escape(name)}$"  # how AutoTP spells them, which spares trying every pattern
    if exact in value_by_pattern:
        return value_by_pattern[exact]
    for pattern, value in value_by_pattern.items():
        if patterns.starts(pattern, name):
            return value
    return None


def describe(checkpoint: DeepSpeedCheckpoint, vocabulary: tuple[int, int] | None) -> dict[str, Any]:
    """The split rules for the checkpoint as it is now. `vocabulary` is the true and the padded size."""
    saved_info = section(checkpoint.native.run, UNIVERSAL_INFO)
    tp = checkpoint.topology.tp
    all_names = checkpoint.parameters.keys()
    names_by_split: dict[str | Sliced | None, list[str]] = {}
    for name, parameter in checkpoint.parameters.items():
        names_by_split.setdefault(_split_of(parameter), []).append(name)

    def patterns_under(key: str) -> list[str]:
        return _patterns_for(names_by_split.get(key, []), all_names)

    info: dict[str, Any] = {VERSION_KEY: saved_info.get(VERSION_KEY, 0.2)}
    if vocabulary:
        info["original_vocab_size"], info["padded_vocab_size"] = vocabulary
        info[VOCABULARY] = patterns_under(VOCABULARY)
    else:
        info[VOCABULARY] = []
    if checkpoint.native.modules.layers:
        tied_names = [name for name in all_names if name.startswith(TIED_MODULES)]
        info[TIED] = _patterns_for(tied_names, all_names)
    if tp > 1:
        info[REPLICATED] = patterns_under(REPLICATED)
        info[ROW] = patterns_under(ROW)
    if AVERAGE in names_by_split:
        info[AVERAGE] = patterns_under(AVERAGE)
    info[TWO_PARTS] = patterns_under(TWO_PARTS)
    for split, names in names_by_split.items():
        if isinstance(split, Sliced):
            _add_sub_params(info, split, _patterns_for(names, all_names), tp)

    for key, value in saved_info.items():
        if key not in _LAYOUT_KEYS:
            info.setdefault(key, value)
    return info


def _split_of(parameter: Parameter) -> str | Sliced | None:
    """The key that lists the parameter, or its placement if that takes a SubparamShape. None if it goes unlisted."""
    place = parameter.placement
    if isinstance(place, Replicated) or (isinstance(place, Opaque) and place.replicas):
        return AVERAGE if parameter.averaged else REPLICATED
    if not isinstance(place, Sliced):
        return None
    if place.depends_on_tp or place.dim > 1:
        if place.dim == 0 and _has_two_equal_parts(place):
            return TWO_PARTS
        return replace(place, role="")
    if place.dim == 1:
        return ROW
    if place.role == "vocabulary":
        return VOCABULARY
    return None


def _has_two_equal_parts(place: Sliced) -> bool:
    sizes = [size for _part, size in place.sizes]
    return len(sizes) == 2 and sizes[0] == sizes[1]


def _add_sub_params(info: dict[str, Any], place: Sliced, name_patterns: list[str], tp: int) -> None:
    fields = sub_param_fields(place, name_patterns)
    info.setdefault(SUB_PARAMS, []).append(fields)
    part_sizes = fields["shape"][place.dim]
    for pattern in name_patterns:
        info.setdefault(WIDTHS, {})[pattern] = [[size // tp] * tp for size in part_sizes]


def _patterns_for(names: list[str], all_names: Collection[str]) -> list[str]:
    """Patterns that match these tensors, and no others."""
    chosen = set(names)
    other_names = [name for name in all_names if name not in chosen]
    pattern_by_stem: dict[str, str] = {}  # names that differ only in their numbers have one stem
    name_patterns = []
    for name in names:
        stem = re.sub(r"\d+", "", name)
        if stem not in pattern_by_stem:
            pattern_by_stem[stem] = _pattern_for_all_layers(name, other_names)
        pattern = pattern_by_stem[stem]
        if not re.match(pattern, name):
            pattern = _exact_pattern(name)
        name_patterns.append(pattern)
    return list(dict.fromkeys(name_patterns))


def _pattern_for_all_layers(name: str, other_names: Sequence[str]) -> str:
    """One pattern for all layers, as the trainers write them, if it catches no tensor with another rule."""
    if not re.fullmatch(r"[\w.]+", name):
        return _exact_pattern(name)
    any_layer = re.sub(r"(^|(?<=\.))\d+(?=\.)", r"\\d+", name)
    if any(re.match(any_layer, other) for other in other_names):
        return _exact_pattern(name)
    return any_layer


def _exact_pattern(name: str) -> str:
    return f"{re.escape(name)}$"
