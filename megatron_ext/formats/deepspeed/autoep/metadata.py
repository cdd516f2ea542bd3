"""What a model file records of its AutoEP layers. It all follows from the stacks and the topology."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from megatron_ext.core.checkpoint import Topology
from megatron_ext.core.errors import CheckpointError, DamagedError
from megatron_ext.core.geometry import Shape, strides_of, with_dim
from megatron_ext.formats.deepspeed import experts, run_state
from megatron_ext.formats.deepspeed.autoep.layers import StackedLayer
from megatron_ext.formats.deepspeed.run_state import UNIVERSAL_INFO, section

_LAYERS = "ds_autoep_layers"
_LAYERS_KEYS = (_LAYERS, "autoep_layers")  # the loader falls back on the second
_PATTERNS = "expert_parameter_patterns"
_STACK_PATTERN = r".*\.experts\.w[123]$"
_IN_FILES = "per_expert_files"
_IN_PARTITIONS = "zero3_partitioned"
_VERSION = 1  # of the placement, of the affine maps and of stage 3's form alike
_MOST_EXPERTS = 1 << 16  # in one layer, so that a damaged count cannot exhaust memory


class RecordedLayer(NamedTuple):
    """What the reader needs of one layer's record."""

    layer: StackedLayer
    expert_count: int
    ep: int
    is_partitioned: bool  # its weights lie in stage 3's optimizer files, and in no files of their own


def is_autoep(state: dict[str, Any]) -> bool:
    """Whether this is the model file of a run under AutoEP."""
    return bool(_records(state))


def read(state: dict[str, Any]) -> list[RecordedLayer]:
    """The AutoEP layers that a model file lists. Empty for any other model."""
    layers = [_recorded_layer(record) for record in _records(state)]
    if len({recorded.ep for recorded in layers}) > 1:
        raise DamagedError(f"{_LAYERS} gives its layers different EP degrees, which AutoEP never saves. Restore it.")
    return layers


def _records(state: dict[str, Any]) -> Any:
    for key in _LAYERS_KEYS:
        if state.get(key):
            return state[key]
    return []


def _recorded_layer(record: Any) -> RecordedLayer:
    numbers = ("moe_layer_id", "num_experts", "num_local_experts", "ep_size")
    has_numbers = isinstance(record, dict) and all(type(record.get(key)) is int for key in numbers)
    if not has_numbers or not isinstance(record.get("module_path"), str):
        raise DamagedError(f"An AutoEP layer in {_LAYERS} lacks its path or its sizes. Restore the model file.")
    layer = StackedLayer(record["moe_layer_id"], record["module_path"])
    count = record["num_experts"]
    ep = record["ep_size"]
    if not 0 < ep <= count <= _MOST_EXPERTS or record["num_local_experts"] * ep != count:
        raise DamagedError(f"The EP ranks of AutoEP's {layer.path} do not add up to its experts. Restore the save.")

    if record.get("expert_placement") not in (None, _placement(count, ep)):
        raise CheckpointError(
            f"The experts of {layer.path} are not shared out in equal, consecutive runs, and we read no other AutoEP "
            "placement. Use DeepSpeed's ds_to_universal for this one."
        )
    is_partitioned = record.get("checkpoint_format") == _IN_PARTITIONS
    if is_partitioned and record.get("checkpoint_format_version") != _VERSION:
        raise CheckpointError("This AutoEP save is in a newer stage 3 form than this release reads. Upgrade.")
    return RecordedLayer(layer, count, ep, is_partitioned)


def left_out(state: dict[str, Any]) -> dict[str, Any]:
    """A model file without the records, which a writer makes anew. Their key stays, to keep its place."""
    stripped = dict(state)
    for key in _LAYERS_KEYS:
        if key in stripped:
            stripped[key] = None
    if info := section(state, UNIVERSAL_INFO):
        stripped[UNIVERSAL_INFO] = {key: value for key, value in info.items() if key not in (_LAYERS, _PATTERNS)}
    return stripped


def written(
    state: dict[str, Any], shapes: dict[StackedLayer, list[Shape]], topology: Topology, dp_rank: int, stage3: bool
) -> dict[str, Any]:
    """One DP rank's model file with the records of its layers. `shapes` has those of each layer's whole stacks."""
    data_first = experts.is_data_first(run_state.config_of(state))
    ep_rank = experts.ep_rank_of(dp_rank, topology.dp, topology.ep, data_first)
    holders = experts.holders(topology.dp, topology.ep, ep_rank, data_first)

    records = []
    for layer, stack_shapes in shapes.items():
        count = stack_shapes[0][0]
        local_count = count // topology.ep
        maps = {name: _affine_map(shape, topology.ep) for name, shape in zip(layer.stacks, stack_shapes)}
        record = {
            "moe_layer_id": layer.number,
            "module_path": layer.path,
            "num_experts": count,
            "num_local_experts": local_count,
            "ep_size": topology.ep,
            "expert_placement": _placement(count, topology.ep),
            "affine_maps": {"version": _VERSION, "params": maps},
            "expert_key_prefix": layer.inside("experts"),
            "checkpoint_format": _IN_PARTITIONS if stage3 else _IN_FILES,
            "checkpoint_format_version": _VERSION if stage3 else None,
            "ep_group_name": experts.group_name(topology.ep),
            "ep_rank": ep_rank,
            "expert_data_parallel_rank": holders.index(dp_rank),
            "expert_data_parallel_world_size": len(holders),
            "global_expert_start": ep_rank * local_count,
            "global_expert_end": (ep_rank + 1) * local_count,
        }
        records.append(record)
    info = {**section(state, UNIVERSAL_INFO), _PATTERNS: [_STACK_PATTERN], _LAYERS: records}
    return {**state, _LAYERS: records, UNIVERSAL_INFO: info}


def _placement(expert_count: int, ep: int) -> dict[str, Any]:
    """Which experts each EP rank holds."""
    local_count = expert_count // ep
    ranks = []
    for ep_rank in range(ep):
        first = ep_rank * local_count
        ranks.append({"rank": ep_rank, "experts": list(range(first, first + local_count))})
    return {"version": _VERSION, "num_experts": expert_count, "ep_size": ep, "ranks": ranks}


def _affine_map(shape: Shape, ep: int) -> dict[str, Any]:
    """Where each EP rank's share lies in the whole stack. DeepSpeed's universal converter goes by it."""
    share_shape = with_dim(shape, 0, shape[0] // ep)
    ranks = {}
    for ep_rank in range(ep):
        piece = {
            "shape": list(share_shape),
            "source": [ep_rank * prod(share_shape), list(strides_of(shape))],
            "dest": [0, list(strides_of(share_shape))],
            "locations": [ep_rank],
        }
        ranks[ep_rank] = {"shard_shape": list(share_shape), "pieces": [piece]}
    return {"logical_shape": list(shape), "ranks": ranks}
