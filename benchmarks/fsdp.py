"""Makes the benchmarks' FSDP checkpoints, in the folders that Accelerate has, and runs the peers on them.

python fsdp.py save FOLDER                        400M parameters, saved by torch itself on four ranks
python fsdp.py sparse|narrow FOLDER MODEL RANKS   a large model's index, over files with holes or tiny chunks
python fsdp.py dcp_to_torch_save|merge_fsdp_weights SOURCE TARGET
"""

from __future__ import annotations

import io
import pickle
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

RANKS = 4
MOMENTS = ("exp_avg", "exp_avg_sq")
ITEM_OVERHEAD_BYTES = 1577


class Llama(NamedTuple):
    layers: int
    hidden: int
    key_width: int
    ffn: int
    vocabulary: int

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield "model.embed_tokens.weight", (self.vocabulary, self.hidden)
        for layer in range(self.layers):
            rows_by_module = {"q": self.hidden, "k": self.key_width, "v": self.key_width, "o": self.hidden}
            for module, rows in rows_by_module.items():
                yield f"model.layers.{layer}.self_attn.{module}_proj.weight", (rows, self.hidden)
            yield f"model.layers.{layer}.mlp.gate_proj.weight", (self.ffn, self.hidden)
            yield f"model.layers.{layer}.mlp.up_proj.weight", (self.ffn, self.hidden)
            yield f"model.layers.{layer}.mlp.down_proj.weight", (self.hidden, self.ffn)
            yield f"model.layers.{layer}.input_layernorm.weight", (self.hidden,)
            yield f"model.layers.{layer}.post_attention_layernorm.weight", (self.hidden,)
        yield "model.norm.weight", (self.hidden,)
        yield "lm_head.weight", (self.vocabulary, self.hidden)


MODELS = {
    "400m": Llama(22, 1024, 1024, 3584, 32000),
    "8b": Llama(32, 4096, 1024, 14336, 128256),
    "70b": Llama(80, 8192, 1024, 28672, 128256),
}


def group_of(names: list[str]) -> dict[str, Any]:
    return {**torch.optim.AdamW([torch.zeros(1)]).state_dict()["param_groups"][0], "params": names}


def save_rank(rank: int, folder: Path, store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}/store", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(rank)

    def sharded(shape: tuple[int, ...]) -> DTensor:
        return DTensor.from_local(torch.rand(shape[0] // RANKS, *shape[1:]), mesh, [Shard(0)])

    shapes = dict(MODELS["400m"].shapes())
    model = {name: sharded(shape) for name, shape in shapes.items()}
    dcp.state_dict_saver.save({"model": model}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    state = {}
    for name, shape in shapes.items():
        state[name] = {"step": torch.tensor(3.0), **{moment: sharded(shape) for moment in MOMENTS}}
    optimizer = {"state": state, "param_groups": [group_of(list(shapes))]}
    dcp.state_dict_saver.save({"optimizer": optimizer}, checkpoint_id=folder / "optimizer_0")


def item_of(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@cache
def chunk_item(shape: tuple[int, ...]) -> bytes:
    return item_of(torch.rand(shape))


def write_index(folder: Path, model: Llama, ranks: int, is_sparse: bool) -> None:
    """One folder with torch's own index. A narrow model has the rows of the true one, and two columns."""
    folder.mkdir(parents=True)
    files = [(folder / f"__{rank}_0.distcp").open("wb") for rank in range(ranks)]
    index = metadata.Metadata({}, planner_data={}, storage_data={})

    def add_item(key: str, start: torch.Size | None, rank: int, item: bytes | int) -> None:
        position = files[rank].tell()
        if isinstance(item, int):
            files[rank].seek(item, io.SEEK_CUR)
        else:
            files[rank].write(item)
        place = filesystem._StorageInfo(f"__{rank}_0.distcp", position, files[rank].tell() - position)
        index.storage_data[metadata.MetadataIndex(key, start, rank)] = place

    def add_tensor(path: tuple[str, ...], shape: tuple[int, ...]) -> None:
        key = ".".join(path)
        chunks = []
        for rank in range(ranks if shape else 1):
            size = torch.Size([shape[0] // ranks, *shape[1:]] if shape else [])
            start = torch.Size([rank * size[0], 0][: len(size)] if shape else [])
            chunks.append(metadata.ChunkStorageMetadata(start, size))
            if not shape:
                add_item(key, start, rank, item_of(torch.tensor(3.0)))
            else:
                add_item(key, start, rank, 4 * prod(size) + ITEM_OVERHEAD_BYTES if is_sparse else chunk_item(size))
        properties = metadata.TensorProperties(torch.float32)
        index.state_dict_metadata[key] = metadata.TensorStorageMetadata(properties, torch.Size(shape), chunks)
        index.planner_data[key] = path

    shapes = {name: shape if is_sparse else (shape[0], 2)[: len(shape)] for name, shape in model.shapes()}
    for name, shape in shapes.items():
        add_tensor(("model", name), shape)
        add_tensor(("optimizer", "state", name, "step"), ())
        for moment in MOMENTS:
            add_tensor(("optimizer", "state", name, moment), shape)
    for setting, value in group_of(list(shapes)).items():
        key = f"optimizer.param_groups.0.{setting}"
        index.state_dict_metadata[key] = metadata.BytesStorageMetadata()
        index.planner_data[key] = ("optimizer", "param_groups", 0, setting)
        add_item(key, None, 0, item_of(value))

    for file in files:
        file.truncate()
        file.close()
    (folder / ".metadata").write_bytes(pickle.dumps(index))


def main(command: str, *words: str) -> None:
    if command == "save":
        with tempfile.TemporaryDirectory() as store:
            torch.multiprocessing.start_processes(save_rank, (Path(words[0]), store), RANKS, start_method="fork")  # type: ignore[attr-defined, no-untyped-call]
    elif command == "dcp_to_torch_save":
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        dcp_to_torch_save(*words)
    elif command == "merge_fsdp_weights":
        import accelerate

        accelerate.utils.merge_fsdp_weights(*words)
    else:
        write_index(Path(words[0]), MODELS[words[1]], int(words[2]), is_sparse=command == "sparse")


if __name__ == "__main__":
    main(*sys.argv[1:])
