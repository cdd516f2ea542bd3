"""Makes the benchmarks' Megatron-Core checkpoints: torch's own index, and the optimizer in dp_reshardable buckets.

python megatron_core.py FOLDER MODEL    every value of 400m is 1. The files of 59b and 235b are zeros, in holes
"""

from __future__ import annotations

import argparse
import io
import json
import pickle
import sys
import zipfile
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise, product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fsdp import item_of
from torch.distributed.checkpoint import filesystem, metadata

Shape = tuple[int, ...]
LAYER = "decoder.layers."
EXPERTS = f"{LAYER}mlp.experts.experts."


class Job(NamedTuple):
    layers: int
    hidden: int
    heads: int
    groups: int
    head_width: int
    ffn: int
    vocabulary: int
    experts: int
    tp: int
    pp: int
    dp: int
    ep: int

    def layer(self) -> Iterator[tuple[str, Shape, int | None]]:
        """Each key of a layer in the order of registration, with its shape and the dimension that TP cuts."""
        yield f"{LAYER}self_attention.linear_proj.weight", (self.hidden, self.heads * self.head_width), 1
        yield f"{LAYER}self_attention.linear_qkv.layer_norm_weight", (self.hidden,), None
        rows = (self.heads + 2 * self.groups) * self.head_width
        yield f"{LAYER}self_attention.linear_qkv.weight", (rows, self.hidden), 0
        if self.experts:
            yield f"{LAYER}pre_mlp_layernorm.weight", (self.hidden,), None
            yield f"{LAYER}mlp.router.weight", (self.experts, self.hidden), None
        else:
            yield f"{LAYER}mlp.linear_fc1.layer_norm_weight", (self.hidden,), None
            yield f"{LAYER}mlp.linear_fc1.weight", (2 * self.ffn, self.hidden), 0
            yield f"{LAYER}mlp.linear_fc2.weight", (self.hidden, self.ffn), 1


JOBS = {
    "400m": Job(22, 1024, 16, 16, 64, 3584, 32000, experts=0, tp=2, pp=2, dp=4, ep=1),
    "235b": Job(94, 4096, 64, 4, 128, 1536, 151936, experts=128, tp=2, pp=2, dp=256, ep=32),
}
JOBS["59b"] = JOBS["235b"]._replace(experts=32, ep=8, dp=64)  # a quarter of the chunks


@lru_cache(maxsize=16)
def ones(shape: Shape, dtype: torch.dtype) -> bytes:
    return item_of(torch.ones(shape, dtype=dtype))


@cache
def around_zeros(shape: Shape, dtype: torch.dtype) -> tuple[bytes, bytes]:
    """What an item has before its data, and after it."""
    item = item_of(torch.zeros(shape, dtype=dtype))
    with zipfile.ZipFile(io.BytesIO(item)) as archive, archive.open("archive/data/0") as data:
        start = data._fileobj.tell()  # type: ignore[attr-defined]
    return item[:start], item[start + prod(shape) * dtype.itemsize :]


class Writer:
    def __init__(self, folder: Path, ranks: int, is_sparse: bool) -> None:
        self.folder, self.is_sparse = folder, is_sparse
        self.sizes = [0] * ranks
        self.index = metadata.Metadata({}, planner_data={}, storage_data={})

    def add(self, key: str, whole: Shape, start: Shape, shape: Shape, dtype: torch.dtype) -> None:
        """One chunk. The ranks take turns."""
        entry = metadata.TensorStorageMetadata(metadata.TensorProperties(dtype), torch.Size(whole), [])
        chunks = self.index.state_dict_metadata.setdefault(key, entry).chunks  # type: ignore[union-attr]
        chunks.append(metadata.ChunkStorageMetadata(torch.Size(start), torch.Size(shape)))
        rank = len(self.index.storage_data) % len(self.sizes)
        path = self.folder / f"__{rank}_0.distcp"
        path.touch()
        with path.open("r+b") as file:
            position = file.seek(self.sizes[rank])
            if self.is_sparse:
                head, tail = around_zeros(shape, dtype)
                file.write(head)
                file.seek(prod(shape) * dtype.itemsize, io.SEEK_CUR)
                file.write(tail)
            else:
                file.write(ones(shape, dtype))
            self.sizes[rank] = file.tell()
        place = filesystem._StorageInfo(path.name, position, self.sizes[rank] - position)
        self.index.storage_data[metadata.MetadataIndex(key, torch.Size(start), len(chunks))] = place

    def add_weight(self, key: str, grid: Shape, shape: Shape, dim: int | None, cuts: int) -> None:
        cuts = 1 if dim is None else cuts * (2 if key.endswith("fc1.weight") else 1)
        piece = tuple(size // cuts if axis == dim else size for axis, size in enumerate(shape))
        for *position, cut in product(*map(range, grid), range(cuts)):
            start = [cut * size if axis == dim else 0 for axis, size in enumerate(piece)]
            self.add(key, grid + shape, (*position, *start), (1,) * len(grid) + piece, torch.bfloat16)

    def add_bucket(self, prefix: str, numels: list[int], dp: int) -> None:
        """With a chunk for each parameter, and for each DP rank that has a part of it. None needs padding."""
        ends = [sum(numels[-count:]) for count in range(1, len(numels) + 1)]
        total = ends[-1]
        edges = sorted({*ends, *range(0, total, -(-total // dp))})
        for (start, stop), state in product(pairwise(edges), ("param", "exp_avg", "exp_avg_sq")):
            key = f"{prefix}.gbuf_idx_0.dtype_param_torch:bfloat16.bucket_idx_0.{state}"
            self.add(key, (total,), (start,), (stop - start,), torch.float32)


def common_state(job: Job) -> dict[str, Any]:
    args = argparse.Namespace(
        num_layers=job.layers,
        hidden_size=job.hidden,
        num_attention_heads=job.heads,
        group_query_attention=True,
        num_query_groups=job.groups,
        kv_channels=job.head_width,
        num_experts=job.experts or None,
        tensor_model_parallel_size=job.tp,
        pipeline_model_parallel_size=job.pp,
        expert_model_parallel_size=job.ep,
        expert_tensor_parallel_size=1,
        world_size=job.tp * job.pp * job.dp,
    )
    adam = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "step": 3}
    groups = [adam | {"wd_mult": multiple, "weight_decay": 0.1 * multiple} for multiple in (1.0, 0.0)]
    return {"args": args, "iteration": 3, "optimizer": {"optimizer": {"param_groups": groups}}}


def main(save: Path, job: Job) -> None:
    folder = save / "iter_0000003"
    folder.mkdir(parents=True)
    writer = Writer(folder, job.tp * job.pp * job.dp, is_sparse=job.experts > 0)
    writer.add_weight("embedding.word_embeddings.weight", (), (job.vocabulary, job.hidden), 0, job.tp)
    writer.add_weight("output_layer.weight", (), (job.vocabulary, job.hidden), 0, job.tp)
    writer.add_weight("decoder.final_layernorm.weight", (), (job.hidden,), None, 1)
    for key, shape, dim in job.layer():
        writer.add_weight(key, (job.layers,), shape, dim, job.tp)

    in_layer = [prod(shape) // (1 if dim is None else job.tp) for _, shape, dim in job.layer()]
    table = job.vocabulary * job.hidden // job.tp
    for stage, rank in product(range(job.pp), range(job.tp)):
        numels = (
            [table] * (stage == 0) + in_layer * (job.layers // job.pp) + [job.hidden, table] * (stage == job.pp - 1)
        )
        chain = "chained_0." * (job.ep > 1)
        writer.add_bucket(f"{chain}optimizer.distributed.dp_group_idx_{stage * job.tp + rank}", numels, job.dp)

    if job.experts:
        writer.add_weight(f"{EXPERTS}linear_fc1.weight", (job.layers, job.experts), (2 * job.ffn, job.hidden), 0, 1)
        writer.add_weight(f"{EXPERTS}linear_fc2.weight", (job.layers, job.experts), (job.hidden, job.ffn), 1, 1)
        numels = [2 * job.ffn * job.hidden, job.ffn * job.hidden] * (job.experts // job.ep) * (job.layers // job.pp)
        for rank in range(job.pp * job.ep):
            writer.add_bucket(f"chained_1.optimizer.distributed.dp_group_idx_{rank}", numels, job.tp * job.dp // job.ep)

    (folder / ".metadata").write_bytes(pickle.dumps(writer.index))
    torch.save(common_state(job), folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))
    (save / "latest_checkpointed_iteration.txt").write_text("3")


if __name__ == "__main__":
    main(Path(sys.argv[1]), JOBS[sys.argv[2]])
