"""How each trainer names and numbers the layers of the same decoder-only model.

A *canonical* name is the same under all of them: embedding.*, layers.N.*, final_norm.* or head.*.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

TIED = "tied_modules.embed."
_BLOCK = "ParallelTransformerLayerPipe"


@dataclass(frozen=True)
class Skeleton:
    """A PipelineModule's layer types around the blocks. The head follows the final norm."""

    before: tuple[str, ...]
    after: tuple[str, ...]  # ends with the final norm
    head: str
    norm_prefix: str = ""
    head_prefix: str = "lm_head."
    casts_back: bool = True


# bigscience-workshop, and deepspeedai until its rebase of July 2023
TRANSPOSING = Skeleton(("_to_float16", "EmbeddingPipe", "<lambda>"), ("undo", "MixedFusedLayerNorm"), "")
DEEPSPEEDAI = Skeleton(("_to_float16", "EmbeddingPipe"), ("MixedFusedLayerNorm",), "LMHeadPipe")
NEOX = Skeleton(
    ("EmbeddingPipe", "_pre_transformer_block"),
    ("_post_transformer_block", "NormPipe"),
    "ParallelLinearPipe",
    norm_prefix="norm.",
    head_prefix="final_linear.",
    casts_back=False,
)


@dataclass(frozen=True)
class Naming:
    embedding: str
    blocks: str  # followed by a number
    first_block: int
    layers: int
    final_norm: str
    head: str
    skeleton: Skeleton | None = None  # for a PipelineModule

    def canonical(self, name: str) -> str | None:
        for section in ("embedding", "final_norm", "head"):
            if name.startswith(prefix := getattr(self, section)):
                return f"{section}.{name[len(prefix) :]}"
        found = re.fullmatch(r"(\d{1,6})\.(.+)", name[len(self.blocks) :]) if name.startswith(self.blocks) else None
        if found and 0 <= int(found[1]) - self.first_block < self.layers:
            return f"layers.{int(found[1]) - self.first_block}.{found[2]}"
        return None

    def spell(self, canonical: str) -> str:
        section, _, rest = canonical.partition(".")
        if section != "layers":
            return f"{getattr(self, section)}{rest}"
        number, _, rest = rest.partition(".")
        return f"{self.blocks}{int(number) + self.first_block}.{rest}"


@dataclass(frozen=True)
class Indices:
    """Positions in a PipelineModule."""

    embedding: int
    blocks: range
    final_norm: int
    head: int

    def with_files(self, tied: bool) -> set[int]:
        return {self.embedding, *self.blocks, self.final_norm} | (set() if tied else {self.head})


def indices(skeleton: Skeleton, layers: int) -> Indices:
    blocks = range(len(skeleton.before), len(skeleton.before) + layers)
    head = blocks.stop + len(skeleton.after)
    return Indices(skeleton.before.index("EmbeddingPipe"), blocks, head - 1, head)


def layer_types(skeleton: Skeleton, layers: int, tied: bool, low_precision: bool) -> list[str]:
    head = "EmbeddingPipe" if tied else skeleton.head
    tail = ["float16_to_fp32"] if skeleton.casts_back and low_precision else []
    return [*skeleton.before, *[_BLOCK] * layers, *skeleton.after, head, *tail]


def pipeline(skeleton: Skeleton, layers: int, tied: bool) -> Naming:
    at = indices(skeleton, layers)
    embedding = TIED if tied else f"{at.embedding}."
    norm, head = f"{at.final_norm}.{skeleton.norm_prefix}", f"{at.head}.{skeleton.head_prefix}"
    return Naming(embedding, "", at.blocks.start, layers, norm, head, skeleton)


def language_model(layers: int) -> Naming:
    """--no-pipeline-parallel."""
    embedding, encoder, head = (f"language_model.{part}." for part in ("embedding", "encoder", "output_layer"))
    return Naming(embedding, f"{encoder}layers.", 0, layers, f"{encoder}final_layernorm.", head)


def sequential(layers: int) -> Naming:
    """GPT-NeoX with pipe_parallel_size 0."""
    at = indices(NEOX, layers)
    norm, head = f"sequential.{at.final_norm}.norm.", f"sequential.{at.head}.final_linear."
    return Naming("sequential.0.", "sequential.", at.blocks.start, layers, norm, head)
