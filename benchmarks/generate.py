"""Writes a synthetic Megatron-DeepSpeed checkpoint of any size, in constant memory.

The layout is spelt out here and owes nothing to the package's formats; only its zip writer is used.
"""

from __future__ import annotations

import argparse
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from isal.isal_zlib import crc32, crc32_combine

from megatron_ext.containers import torch_write
from megatron_ext.containers.records import Global, Size, instance
from megatron_ext.core.dtypes import BFLOAT16, FLOAT32, UINT8, Array, DType
from megatron_ext.core.views import Storage, View

Shapes = dict[str, tuple[int, ...]]
EMBED = "tied_modules.embed."
# Without these keys it is a save of BF16_Optimizer, which cuts Muon's momentum like any other moment.
ZERO_OPTIMIZER_KEYS = {"loss_scaler": instance("deepspeed.runtime.fp16.loss_scaler", "LossScaler", {"cur_scale": 1.0})}
POOL = np.random.default_rng(0).standard_normal(1 << 22, np.float32)


@dataclass(frozen=True)
class Spec:
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    tp: int
    pp: int
    dp: int
    bloom: bool = False  # as BigScience's fork saved under DeepSpeed 0.6; otherwise as deepspeedai's does today
    optimizer: str = "adam"  # or "8-bit" for bitsandbytes' Adam, or "muon"


MODELS = {
    "40m": Spec(8, 512, 8, 25_600, 2, 2, 4),
    "400m": Spec(28, 1024, 16, 50_688, 2, 2, 4),
    "400m-8-bit": Spec(28, 1024, 16, 50_688, 2, 2, 4, optimizer="8-bit"),
    "400m-muon": Spec(28, 1024, 16, 50_688, 2, 2, 4, optimizer="muon"),
    "4b": Spec(32, 3200, 32, 50_688, 2, 2, 4),
    "bloom-176b": Spec(70, 14336, 112, 250_880, 4, 12, 8, bloom=True),
}


def _block(spec: Spec) -> Shapes:
    h, part = spec.hidden, spec.hidden // spec.tp
    shapes: Shapes = {}
    for name, shape in (
        ("input_layernorm", (h,)),
        ("self_attention.query_key_value", (3 * part, h)),
        ("self_attention.dense", (h, part)),
        ("post_attention_layernorm", (h,)),
        ("mlp.dense_h_to_4h", (4 * part, h)),
        ("mlp.dense_4h_to_h", (h, 4 * part)),
    ):
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _layers(spec: Spec) -> dict[int, Shapes]:
    h, first = spec.hidden, 2 + spec.bloom
    extra: Shapes = {"position_embeddings.weight": (2048, h)}
    if spec.bloom:
        extra = {"word_embeddings.norm.weight": (h,), "word_embeddings.norm.bias": (h,)}
    return {
        1: {"word_embeddings.weight": (spec.vocabulary // spec.tp, h), **extra},
        **{first + index: _block(spec) for index in range(spec.layers)},
        first + spec.layers + spec.bloom: {"weight": (h,), "bias": (h,)},
    }


def _groups(spec: Spec, stage: int) -> list[Shapes]:
    layers = _layers(spec)
    shapes: Shapes = {}
    if stage in (0, spec.pp - 1):
        shapes |= {EMBED + key: shape for key, shape in layers[1].items() if stage == 0 or ".norm." not in key}
    per_stage = (spec.layers + 2 * spec.bloom) // spec.pp  # BLOOM counts each embedding as a layer
    for position, index in enumerate(list(layers)[1:], start=spec.bloom):
        if min(position // per_stage, spec.pp - 1) == stage:
            shapes |= {f"{index}.{key}": shape for key, shape in layers[index].items()}
    matrices: list[tuple[str, tuple[int, ...]]] = [(name, shape) for name, shape in shapes.items() if len(shape) == 2]
    half = len(matrices) // 2 if spec.bloom else 0
    vectors: Shapes = {name: shape for name, shape in shapes.items() if len(shape) == 1}
    return [group for group in (dict(matrices[:half]), dict(matrices[half:]), vectors) if group]


def _values(name: str, state: str, tp_rank: int, start: int, stop: int) -> Iterator[Array]:
    """A stretch of the random pool. It depends on the rank only for tensors that TP cuts."""
    cut = (
        name.endswith(("word_embeddings.weight", "dense.weight", "4h_to_h.weight"))
        or "_to_4h" in name
        or "query" in name
    )
    position = crc32(f"{name} {state} {tp_rank * cut}".encode()) + start
    while start < stop:
        chunk = POOL[position % len(POOL) :][: stop - start]
        yield chunk
        position, start = position + len(chunk), start + len(chunk)


def _crc_of_zeros(nbytes: int) -> int:
    crc, block, size = 0, crc32(b"\0"), 1
    while nbytes:
        crc = crc32_combine(crc, block, size) if nbytes & 1 else crc
        block, size, nbytes = crc32_combine(block, block, size), 2 * size, nbytes >> 1
    return crc


class _File:
    def __init__(self, sparse: bool) -> None:
        self.sparse = sparse
        self.contents: dict[Storage, list[Iterator[Array]]] = {}

    def tensor(self, shape: tuple[int, ...], dtype: DType, pieces: list[Iterator[Array]]) -> View:
        view = View.of(Storage(dtype, prod(shape)), shape)
        self.contents[view.storage] = [] if self.sparse else pieces
        return view

    def save(self, path: Path, root: Any) -> None:
        output, crcs = torch_write.archive(root), []
        with open(path, "wb") as file:
            file.writelines(output.head)
            if output.trailers is None:
                return
            for index, (byte_offset, storage) in enumerate(output.extents):
                crc = 0
                for chunk in (chunk for piece in self.contents[storage] for chunk in piece):
                    data = chunk.astype(storage.dtype, copy=False).view(UINT8).data
                    crc = crc32(data, crc)
                    file.write(data)
                rest = byte_offset + storage.nbytes - file.tell()
                crcs.append(crc32_combine(crc, _crc_of_zeros(rest), rest))
                file.seek(byte_offset + storage.nbytes)
                file.write(output.trailers.after(index, crcs[-1]))
            file.write(output.trailers.tail(crcs))


Held = dict[str, tuple[int, int, int]]  # of each parameter on a rank: its range there, and where that lies


def _held_values(held: Held, state: str, tp_rank: int) -> list[Iterator[Array]]:
    return [_values(name, state, tp_rank, start, stop) for name, (start, stop, _) in held.items()]


def _entry(spec: Spec, group: Shapes, held: Held, numel: int, tp_rank: int, file: _File) -> dict[str, View]:
    """One rank's moments for one group. Only matrices get 8 bits or Muon."""
    are_matrices = len(next(iter(group.values()))) == 2
    if spec.optimizer == "muon" and are_matrices:
        whole = [_values(name, "momentum", tp_rank, 0, prod(group[name])) for name in held]
        return {"momentum_buffer": file.tensor((sum(prod(group[name]) for name in held),), BFLOAT16, whole)}
    states = ("state1", "state2") if spec.optimizer == "8-bit" else ("exp_avg", "exp_avg_sq")
    if spec.optimizer != "8-bit" or not are_matrices:
        return {state: file.tensor((numel,), FLOAT32, _held_values(held, state, tp_rank)) for state in states}

    entry = {}
    magnitudes = np.logspace(-7, 0, 128)
    books = {"1": np.concatenate([-magnitudes[::-1], magnitudes]), "2": np.logspace(-7, 0, 256)}
    for number, book in books.items():
        codes = [(chunk.view(np.uint32) for chunk in piece) for piece in _held_values(held, number, tp_rank)]
        block_count = -(-numel // 256)
        entry[f"state{number}"] = file.tensor((numel,), UINT8, list(map(iter, codes)))
        entry[f"qmap{number}"] = file.tensor((256,), FLOAT32, [iter([book])])
        entry[f"absmax{number}"] = file.tensor((block_count,), FLOAT32, [iter([np.ones(block_count)])])
    return entry


def _optimizer_file(spec: Spec, groups: list[Shapes], tp_rank: int, dp_rank: int, file: _File) -> dict[str, Any]:
    masters, states, mappings, paddings = [], [], [], []
    for group in groups:
        numel = sum(map(prod, group.values()))
        size = 2 * -(-numel // (2 * spec.dp))
        held, offset = {}, -dp_rank * size
        for name, shape in group.items():
            if (start := max(0, -offset)) < (stop := min(prod(shape), size - offset)):
                held[name] = (start, stop, offset + start)
            offset += prod(shape)
        masters.append(file.tensor((size,), FLOAT32, _held_values(held, "fp32", tp_rank)))
        states.append(_entry(spec, group, held, size, tp_rank, file))
        address = ("deepspeed.utils.tensor_fragment", "fragment_address")
        mappings.append(
            OrderedDict((n, instance(*address, {"numel": b - a, "start": at})) for n, (a, b, at) in held.items())
        )
        paddings.append(size * spec.dp - numel if dp_rank == spec.dp - 1 else 0)
    settings = {"lr": 1e-4, "bias_correction": True, "betas": (0.9, 0.95), "eps": 1e-8, "step": 1000}
    decays = [0.1 * (len(next(iter(group.values()))) == 2) for group in groups]
    param_groups = [{**settings, "weight_decay": decay, "params": [index]} for index, decay in enumerate(decays)]
    if spec.optimizer == "muon":
        param_groups = [{**group, "use_muon": bool(group["weight_decay"])} for group in param_groups]
    saved = {
        **({} if spec.optimizer == "adam" else ZERO_OPTIMIZER_KEYS),
        "clip_grad": 1.0,
        "single_partition_of_fp32_groups": masters,
        "base_optimizer_state": {
            "state": dict(enumerate(states)),
            "param_groups": param_groups,
        },
        "partition_count": [spec.dp] * len(groups),
        "ds_version": _version(spec),
    }
    newer = {"group_paddings": paddings, "param_slice_mappings": mappings}
    return {"optimizer_state_dict": saved | ({"groups_padding": paddings} if spec.bloom else newer)}


def _version(spec: Spec) -> str:
    return "0.6.3" if spec.bloom else "0.20.3"


def _model_file(spec: Spec, groups: list[Shapes]) -> dict[str, Any]:
    args: dict[str, Any] = {
        "num_layers": spec.layers,
        "hidden_size": spec.hidden,
        "num_attention_heads": spec.heads,
        "tensor_model_parallel_size": spec.tp,
        "pipeline_model_parallel_size": spec.pp,
        "data_parallel_size": spec.dp,
        "make_vocab_size_divisible_by": 128,
        "padded_vocab_size": spec.vocabulary,
        "params_dtype": Global("torch", "bfloat16"),
        "zero_stage": 0 if spec.bloom else 1,
    }
    info = {
        "universal_checkpoint_version": 0.2,
        "original_vocab_size": spec.vocabulary - 100,
        "padded_vocab_size": spec.vocabulary,
        "vocabulary_parameter_patterns": [f"{EMBED}word_embeddings.weight"],
        "pipeline_replicated_parameter_patterns": [
            f"{EMBED}word_embeddings.weight",
            f"{EMBED}position_embeddings.weight",
        ],
        "tp_replicated_parameter_patterns": [
            r"\d+.(\w+_layernorm.)?(weight|bias)",
            r".*position_emb",
            r".*(dense|4h_to_h).bias",
        ],
        "parameter_with_row_parallelism_patterns": [r".*(dense|4h_to_h).weight"],
    }
    if spec.bloom:
        args |= {"pad_vocab_size_to": spec.vocabulary, "pp_partition_method": "type:transformer|embedding"}
    else:
        args |= {"no_pipeline_parallel": False, "untie_embeddings_and_output_weights": False}
    return {
        "module": None,
        "buffer_names": [],
        "optimizer": None,
        "param_shapes": [OrderedDict((name, Size(shape)) for name, shape in group.items()) for group in groups],
        **({} if spec.bloom else {"frozen_param_shapes": None, "shared_params": {}, "frozen_param_fragments": None}),
        "lr_scheduler": None,
        "skipped_steps": 0,
        "global_steps": 1000,
        "dp_world_size": spec.dp,
        "mp_world_size": spec.tp * spec.pp,
        "ds_config": {"bf16": {"enabled": True}, "zero_optimization": {"stage": args["zero_stage"]}},
        "ds_version": _version(spec),
        "args": instance("argparse", "Namespace", args),
        "checkpoint_version": 3.0,
        "iteration": 1000,
        **({} if spec.bloom else {"universal_checkpoint_info": info}),
    }


def generate(spec: Spec, save: Path, sparse: bool = False) -> Path:
    """Gives the tag folder. Sparse files are all zeros, with the right CRCs, and take no disk space."""
    folder = save / "global_step1000"
    folder.mkdir(parents=True)
    for tp_rank in range(spec.tp):
        for index, shapes in _layers(spec).items():
            file, prefix = _File(sparse), EMBED if index == 1 else f"{index}."
            tensors = {
                key: file.tensor(shape, BFLOAT16, [_values(prefix + key, "fp32", tp_rank, 0, prod(shape))])
                for key, shape in shapes.items()
            }
            file.save(folder / f"layer_{index:02d}-model_{tp_rank:02d}-model_states.pt", OrderedDict(tensors))
        for stage in range(spec.pp):
            groups, rank = _groups(spec, stage), f"mp_rank_{stage * spec.tp + tp_rank:02d}"
            _File(sparse).save(folder / f"{rank}_model_states.pt", _model_file(spec, groups))
            for dp_rank in range(spec.dp):
                file = _File(sparse)
                saved = _optimizer_file(spec, groups, tp_rank, dp_rank, file)
                file.save(folder / f"bf16_zero_pp_rank_{dp_rank}_{rank}_optim_states.pt", saved)
    (save / "latest").write_text(folder.name)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sparse", action="store_true")
    arguments = parser.parse_args()
    generate(MODELS[arguments.model], arguments.folder, arguments.sparse)
