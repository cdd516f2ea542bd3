"""Reads and merges checkpoints with torch.load and torch.cat, by the trainers' own conventions."""

import enum
import re
import sys
import types
from collections import defaultdict
from math import prod

import torch

# The forks pickle these two enums with their arguments.
for _module, _name, _members in (
    ("megatron.enums", "PositionEmbeddingType", "rotary absolute alibi"),
    ("megatron.core.enums", "ModelType", "encoder_or_decoder encoder_and_decoder"),
):
    for _depth in range(1, _module.count(".") + 2):
        _parent = ".".join(_module.split(".")[:_depth])
        sys.modules.setdefault(_parent, types.ModuleType(_parent))
    setattr(sys.modules[_module], _name, enum.Enum(_name, _members, module=_module))

VOCABULARY = r".*(word_embeddings|lm_head|final_linear|output_layer)\.weight"
SUMMED = r".*(attention\.dense|4h_to_h)\.bias"


def load(path, **options):
    return torch.load(path, map_location="cpu", weights_only=False, **options)


def same(a, b):
    """Bit for bit."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(*(t.detach().reshape(-1).contiguous().view(torch.uint8) for t in (a, b)))


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    assert [key for key in expected if not same(found[key], expected[key])] == []


def _fused(shards, parts):
    return torch.cat([shard.chunk(parts)[part] for part in range(parts) for shard in shards])


def merge(case, name, state, shards):
    """One tensor as the trainer holds it at TP=1."""
    if len(shards) == 1:
        return shards[0]
    if not case.is_megatron:  # AutoTP
        shape = case.truth[f"module/{name}"].shape
        dims = [dim for dim, size in enumerate(shape) if size != shards[0].shape[dim]]
        return torch.cat(shards, dims[0]) if dims else shards[0]
    model = case.meta["model"]
    if "query_key_value" in name:
        return _fused(shards, 3 if model.get("qkv_layout") == "qkv_blocks_per_tp_rank" else 1)
    if "dense_h_to_4h" in name:
        return _fused(shards, 2 if model.get("swiglu") else 1)
    if re.fullmatch(VOCABULARY, name):
        return torch.cat(shards)
    if name.endswith(("dense.weight", "4h_to_h.weight")):
        return torch.cat(shards, 1)
    if model.get("gpt_j_residual") and re.fullmatch(SUMMED, name) and state == "fp32":
        return sum(shards[1:], shards[0])
    assert "drift" in case.name or all(same(shard, shards[0]) for shard in shards), name
    return shards[0]


def merged(case, shards):
    """From {(name, state): {TP rank: tensor}}."""
    return {key: merge(case, *key, [by_rank[r] for r in sorted(by_rank)]) for key, by_rank in shards.items()}


def _overall(name, first):
    return re.sub(r"(?<=deepspeed_experts\.)\d+", lambda found: str(first + int(found[0])), name)


def true_states(case):
    """{(name, state): whole tensor} for masters and moments."""
    shards = defaultdict(dict)
    for key, tensor in case.truth.items():
        if found := re.fullmatch(r"(?:ep(\d+)/)?tp(\d+)/(.+)/(\w+)", key):
            share = case.meta["model"]["num_experts"][0] // case.meta["topology"]["ep"] if found[1] else 0
            shards[_overall(found[3], int(found[1] or 0) * share), found[4]][int(found[2])] = tensor
    return merged(case, shards)


def true_model(case):
    """The whole fp32 state_dict: masters where there are any."""
    masters = {name: tensor for (name, state), tensor in true_states(case).items() if state == "fp32"}
    model = {key.removeprefix("module/"): t for key, t in case.truth.items() if key.startswith("module/")} | masters
    model |= {alias: model[name] for alias, name in (case.meta["model"].get("tied") or {}).items()}
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in model.items()}


def _stage_3(model, ranks):
    for index, shapes in enumerate(model["param_shapes"]):
        entries = [{"fp32": r["fp32_flat_groups"][index], **r["optimizer_state_dict"]["state"][index]} for r in ranks]
        offset = 0
        for name, shape in shapes.items():
            width = -(-prod(shape) // len(ranks))
            for state in entries[0].keys() - {"step"}:
                flat = torch.cat([entry[state][offset : offset + width] for entry in entries])
                yield name, state, flat[: prod(shape)].view(shape)
            offset += width


def _stages_1_and_2(model, ranks):
    for index, shapes in enumerate(model["param_shapes"]):
        ep = len(ranks) // ranks[0]["partition_count"][index]
        for ep_rank in range(ep):
            entries = []
            for rank in ranks[ep_rank::ep]:
                base = rank["base_optimizer_state"]
                entry = base["state"][index] if isinstance(base, dict) else base[index]
                entries.append({"fp32": rank["single_partition_of_fp32_groups"][index], **entry})
            gaps = ranks[0].get("param_alignment_paddings", {index: [0] * len(shapes)})[index]
            for state in entries[0].keys() - {"step"}:
                flat, offset = torch.cat([entry[state] for entry in entries]), 0
                for (name, shape), gap in zip(shapes.items(), gaps):
                    first = ep_rank * model["num_experts"][0] // ep if ep > 1 else 0
                    yield _overall(name, first), state, flat[offset : offset + prod(shape)].view(shape)
                    offset += prod(shape) + gap


def zero_shards(folder, tp):
    """{(name, state): {TP rank: tensor}} from ZeRO files. Of tied modules, the first stage's copy."""
    shards = defaultdict(dict)
    models = sorted(folder.glob("mp_rank_*model_states.pt")) or sorted(folder.glob("zero_pp_rank_0_*model_states.pt"))
    for mp_rank, model in enumerate(map(load, models)):
        names = (f"*zero_pp_rank_{d}_mp_rank_{mp_rank:02d}_optim_states.pt" for d in range(model["dp_world_size"]))
        ranks = [load(next(folder.glob(name)))["optimizer_state_dict"] for name in names]
        for name, state, tensor in (_stage_3 if "fp32_flat_groups" in ranks[0] else _stages_1_and_2)(model, ranks):
            first = shards[name, state].setdefault(mp_rank % tp, tensor.detach())
            assert same(first, tensor), f"the stages' copies of {name} differ"
    return shards


def _flattened(tree, prefix=""):
    for key, value in tree.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def weight_shards(folder):
    """{name: {TP rank: tensor}}: the model's own tensors. A tied module goes by its layer's number."""
    shards = defaultdict(dict)
    for path in folder.glob("*model_states.pt"):
        if found := re.match(r"layer_(\d+)-model_(\d+)", path.name):
            tree, prefix, rank = load(path), f"{int(found[1])}.", int(found[2])
        else:
            tree, prefix, rank = load(path), "", int(re.search(r"mp_rank_(\d+)", path.name)[1])
            tree = tree if "expert" in path.name else tree["module"] or {}
        for name, tensor in _flattened(tree, prefix):
            shards[name][rank] = tensor
    return shards


def universal_states(folder):
    paths = (path for path in folder.glob("zero/*/*.pt") if path.stem != "step")
    return {(path.parent.name, path.stem): load(path)["param"] for path in paths}


def leaves(value, path=""):
    """Everything in a loaded file that is no container, by its path."""
    if hasattr(value, "__dict__") and not isinstance(value, (dict, torch.Tensor, enum.Enum)):
        yield f"{path}/class", type(value).__name__
        value = vars(value)
    if isinstance(value, dict) or type(value) in (list, tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, f"{path}/{key}")
    else:
        yield path, value


def tensors_in(value):
    return ((path, leaf) for path, leaf in leaves(value) if isinstance(leaf, torch.Tensor))
