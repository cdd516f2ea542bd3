"""How each trainer names and numbers the layers of the same decoder-only model.

A *canonical* name is free of that numbering: embedding.*, layers.N.*, final_norm.* or head.*. What follows the
section is still in the trainer's own words, which role_names.py turns into a neutral name.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

SECTIONS = ("embedding", "layers", "final_norm", "head")  # the first word of a canonical name, in the model's order
TIED = "tied_modules.embed."  # a PipelineModule's prefix for an embedding that also serves as the head

_EMBEDDING_TYPE = "EmbeddingPipe"
_BLOCK_TYPE = "ParallelTransformerLayerPipe"
_NUMBERED = re.compile(r"(?P<number>\d{1,6})\.(?P<rest>.+)")


@dataclass(frozen=True)
class Skeleton:
    """A PipelineModule's layer types around the blocks. The head follows the final norm."""

    before: tuple[str, ...]
    after: tuple[str, ...]  # ends with the final norm
    head: str  # the type of an untied head. Empty if the trainer has none
    norm_prefix: str = ""  # before the final norm's tensors, within its layer
    head_prefix: str = "lm_head."
    casts_back: bool = True  # a 16-bit model ends with a layer that casts its output to float32


# bigscience-workshop, and deepspeedai until its rebase of July 2023
TRANSPOSING = Skeleton(
    before=("_to_float16", _EMBEDDING_TYPE, "<lambda>"),
    after=("undo", "MixedFusedLayerNorm"),
    head="",
)
DEEPSPEEDAI = Skeleton(
    before=("_to_float16", _EMBEDDING_TYPE),
    after=("MixedFusedLayerNorm",),
    head="LMHeadPipe",
)
NEOX = Skeleton(
    before=(_EMBEDDING_TYPE, "_pre_transformer_block"),
    after=("_post_transformer_block", "NormPipe"),
    head="ParallelLinearPipe",
    norm_prefix="norm.",
    head_prefix="final_linear.",
    casts_back=False,
)


@dataclass(frozen=True)
class Naming:
    """The prefixes of one model's names, section by section."""

    embedding: str
    blocks: str  # followed by a number
    first_block: int  # the number that layer 0 has
    layers: int
    final_norm: str
    head: str
    skeleton: Skeleton | None = None  # for a PipelineModule

    def _prefixes_outside_blocks(self) -> dict[str, str]:
        return {"embedding": self.embedding, "final_norm": self.final_norm, "head": self.head}

    def canonical(self, name: str) -> str | None:
        """The canonical form of one of the model's own names. None if it lies in no section."""
        for section, prefix in self._prefixes_outside_blocks().items():
            if name.startswith(prefix):
                return f"{section}.{name.removeprefix(prefix)}"
        if not name.startswith(self.blocks):
            return None
        in_block = _NUMBERED.fullmatch(name.removeprefix(self.blocks))
        if in_block is None:
            return None
        layer = int(in_block["number"]) - self.first_block
        if not 0 <= layer < self.layers:
            return None
        return f"layers.{layer}.{in_block['rest']}"

    def spell(self, canonical: str) -> str:
        """The model's own name for a canonical one."""
        section, _, rest = canonical.partition(".")
        if section != "layers":
            return self._prefixes_outside_blocks()[section] + rest
        layer, _, rest = rest.partition(".")
        return f"{self.blocks}{int(layer) + self.first_block}.{rest}"


@dataclass(frozen=True)
class Indices:
    """Positions in a PipelineModule."""

    embedding: int
    blocks: range
    final_norm: int
    head: int

    def with_files(self, tied: bool) -> set[int]:
        """The layers that must have been saved in a file of their own."""
        saved = {self.embedding, *self.blocks, self.final_norm}
        if not tied:
            saved.add(self.head)
        return saved


def indices(skeleton: Skeleton, layers: int) -> Indices:
    """Where the sections of a model with so many blocks lie in its PipelineModule."""
    first_block = len(skeleton.before)
    blocks = range(first_block, first_block + layers)
    head = blocks.stop + len(skeleton.after)
    return Indices(embedding=skeleton.before.index(_EMBEDDING_TYPE), blocks=blocks, final_norm=head - 1, head=head)


def layer_types(skeleton: Skeleton, layers: int, tied: bool, low_precision: bool) -> list[str]:
    """The type of each layer of the PipelineModule, by which DeepSpeed shares them among the stages."""
    types = list(skeleton.before)
    types += [_BLOCK_TYPE] * layers
    types += skeleton.after
    types.append(_EMBEDDING_TYPE if tied else skeleton.head)
    if skeleton.casts_back and low_precision:
        types.append("float16_to_fp32")
    return types


def pipeline(skeleton: Skeleton, layers: int, tied: bool) -> Naming:
    """The names in a PipelineModule, which begin with the index of their layer."""
    index = indices(skeleton, layers)
    return Naming(
        embedding=TIED if tied else f"{index.embedding}.",
        blocks="",
        first_block=index.blocks.start,
        layers=layers,
        final_norm=f"{index.final_norm}.{skeleton.norm_prefix}",
        head=f"{index.head}.{skeleton.head_prefix}",
        skeleton=skeleton,
    )


def language_model(layers: int) -> Naming:
    """The names in the deepspeedai fork under --no-pipeline-parallel."""
    return Naming(
        embedding="language_model.embedding.",
        blocks="language_model.encoder.layers.",
        first_block=0,
        layers=layers,
        final_norm="language_model.encoder.final_layernorm.",
        head="language_model.output_layer.",
    )


def sequential(layers: int) -> Naming:
    """The names in GPT-NeoX with pipe_parallel_size 0."""
    index = indices(NEOX, layers)
    return Naming(
        embedding=f"sequential.{index.embedding}.",
        blocks="sequential.",
        first_block=index.blocks.start,
        layers=layers,
        final_norm=f"sequential.{index.final_norm}.{NEOX.norm_prefix}",
        head=f"sequential.{index.head}.{NEOX.head_prefix}",
    )
