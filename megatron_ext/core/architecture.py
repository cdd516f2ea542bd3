"""What a decoder-only transformer computes, in words that neither a trainer nor transformers owns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_ext.core import limits
from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.core.geometry import Shape

Limits = Mapping[str, tuple[Any, ...]]  # for some fields or properties, the values that can be expressed


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocabulary: int
    max_positions: int = 2048
    positions: str = "learned"  # or "alibi" or "rotary"
    rotary_base: float = 10000
    rotary_fraction: float = 1.0
    norm: str = "layernorm"  # or "rmsnorm"
    epsilon: float = 1e-5
    activation: str = "gelu_tanh"  # or "gelu", "relu" or "swiglu"
    qkv_bias: bool = True
    output_bias: bool = True
    mlp_bias: bool = True
    tied: bool = True
    embedding_norm: bool = False
    parallel_residual: bool = False
    residual_after_norm: bool = False

    def __post_init__(self) -> None:
        for key in ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocabulary", "max_positions"):
            value = getattr(self, key)
            if type(value) is not int or not 0 < value <= (limits.LAYERS if key in ("layers", "heads") else 1 << 31):
                raise CheckpointError(f"The model's {key} is {repr(value)[:40]}, not a count. Check its configuration.")
        for key in ("rotary_base", "rotary_fraction", "epsilon"):
            if type(getattr(self, key)) not in (int, float) or not 0 < getattr(self, key) < 1e30:
                raise CheckpointError(f"The model's {key} is not a positive number. Check its configuration.")
        if self.heads % self.kv_heads:
            raise CheckpointError(f"{self.heads} heads cannot share {self.kv_heads} key/value heads. Check the model.")

    @property
    def grouped_query(self) -> bool:
        return self.heads != self.kv_heads

    @property
    def heads_fill_hidden(self) -> bool:
        return self.heads * self.head_dim == self.hidden

    @property
    def ffn_is_4x(self) -> bool:
        return self.ffn == 4 * self.hidden

    @property
    def biases(self) -> str:
        kinds = [kind for kind in ("qkv", "output", "mlp") if getattr(self, f"{kind}_bias")]
        return "all" if len(kinds) == 3 else "+".join(kinds) or "none"

    def beyond(self, allowed: Limits) -> list[str]:
        """What these limits cannot express."""
        return [
            f"{key} = {getattr(self, key)} (it has only {choices(values)})"
            for key, values in allowed.items()
            if getattr(self, key) not in values
        ]

    def tensors(self) -> dict[str, dict[str, Shape]]:
        """Each parameter's parts, by canonical name, in the model's order."""
        h, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        found: dict[str, dict[str, Shape]] = {"embedding.word_embeddings.weight": {"": (self.vocabulary, h)}}

        def add(name: str, rows: dict[str, int], columns: Shape, bias: bool) -> None:
            found[f"{name}.weight"] = {part: (size, *columns) for part, size in rows.items()}
            if bias:
                found[f"{name}.bias"] = {part: (size,) for part, size in rows.items()}

        def add_norm(name: str) -> None:
            add(name, {"": h}, (), self.norm == "layernorm")

        if self.embedding_norm:
            add_norm("embedding.word_embeddings.norm")
        if self.positions == "learned":
            add("embedding.position_embeddings", {"": self.max_positions}, (h,), False)
        halves = ("gate", "up") if self.activation == "swiglu" else ("",)
        for layer in (f"layers.{index}" for index in range(self.layers)):
            add_norm(f"{layer}.input_layernorm")
            add(f"{layer}.self_attention.query_key_value", {"q": queries, "k": keys, "v": keys}, (h,), self.qkv_bias)
            add(f"{layer}.self_attention.dense", {"": h}, (queries,), self.output_bias)
            add_norm(f"{layer}.post_attention_layernorm")
            add(f"{layer}.mlp.dense_h_to_4h", dict.fromkeys(halves, self.ffn), (h,), self.mlp_bias)
            add(f"{layer}.mlp.dense_4h_to_h", {"": h}, (self.ffn,), self.mlp_bias)
        add_norm("final_norm")
        if not self.tied:
            add("head", {"": self.vocabulary}, (h,), False)
        return found
