"""What a decoder-only transformer computes, in words that neither a trainer nor transformers owns.

These are its sizes and settings. Which tensors it has is for its family to say: see models/.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_ext.core import limits
from megatron_ext.core.errors import CheckpointError, choices, over_limit

Limits = Mapping[str, tuple[Any, ...]]  # for some fields or properties, the values that can be expressed

DEFAULT_MAX_POSITIONS = 2048
DEFAULT_ROTARY_BASE = 10000

_LARGEST_SIZE = 1 << 31
_LARGEST_COUNTS = {
    "layers": limits.LAYERS,
    "hidden": _LARGEST_SIZE,
    "heads": limits.LAYERS,
    "kv_heads": _LARGEST_SIZE,
    "head_dim": _LARGEST_SIZE,
    "ffn": _LARGEST_SIZE,
    "vocabulary": _LARGEST_SIZE,
    "max_positions": _LARGEST_SIZE,
}


class RotaryScaling(NamedTuple):
    """How Llama 3.1 stretches its long rotary waves. The fields have transformers' names."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Architecture:
    """The sizes and settings of one model. They come from files that anyone may have written, so they are checked."""

    layers: int
    hidden: int  # the width of the residual stream
    heads: int  # query heads
    kv_heads: int  # key/value heads, each of which serves an equal share of the query heads
    head_dim: int
    ffn: int  # the MLP's inner width. If the MLP is gated, that of each half. With experts, that of each
    vocabulary: int  # the embedding's rows
    max_positions: int = DEFAULT_MAX_POSITIONS
    positions: str = "learned"  # or "alibi" or "rotary"
    rotary_base: float = DEFAULT_ROTARY_BASE
    rotary_fraction: float = 1.0  # the share of each head that is rotated
    norm: str = "layernorm"  # or "rmsnorm"
    epsilon: float = 1e-5  # the norms'
    activation: str = "gelu_tanh"  # or "gelu", "relu" or "swiglu"
    qkv_bias: bool = True
    output_bias: bool = True  # on the attention's output projection
    mlp_bias: bool = True
    tied: bool = True  # the head is the embedding
    embedding_norm: bool = False  # a norm follows the embedding
    parallel_residual: bool = False  # attention and MLP both read the block's input
    residual_after_norm: bool = False  # the residual is taken from the norm's output, not its input
    sliding_window: int | None = None  # how many tokens a query sees, its own included. None for all before it
    rotary_scaling: RotaryScaling | None = None
    qk_norm: bool = False  # each head's query and key pass through a norm
    experts: int = 0  # in every layer, in place of the one MLP
    experts_per_token: int = 0
    renormalised_routing: bool = True  # the weights of a token's experts add up to 1

    def __post_init__(self) -> None:
        for name, largest in _LARGEST_COUNTS.items():
            count = getattr(self, name)
            if type(count) is not int or not 0 < count <= largest:
                shown = repr(count)[:40]
                raise CheckpointError(f"The model's {name} is {shown}, not a count. Check its configuration.")
        for name in ("rotary_base", "rotary_fraction", "epsilon"):
            number = getattr(self, name)
            if type(number) not in (int, float) or not 0 < number < 1e30:
                raise CheckpointError(f"The model's {name} is not a positive number. Check its configuration.")
        if not all(type(number) in (int, float) and number > 0 for number in self.rotary_scaling or ()):
            raise CheckpointError("The model's rotary scaling is not four positive numbers. Check its configuration.")
        self._check_experts()
        if self.heads % self.kv_heads:
            raise CheckpointError(f"{self.heads} heads cannot share {self.kv_heads} key/value heads. Check the model.")

    def _check_experts(self) -> None:
        counts = (self.experts_per_token, self.experts)
        if counts == (0, 0):
            return
        if any(type(count) is not int for count in counts) or not 0 < self.experts_per_token <= self.experts:
            raise CheckpointError(f"The model takes {counts[0]!r} of {counts[1]!r} experts. Check its configuration.")
        if self.layers * self.experts > limits.EXPERTS:
            raise over_limit(f"a model of {self.layers} times {self.experts} experts", f"{limits.EXPERTS:,} experts")

    @property
    def query_width(self) -> int:
        """The width of all query heads together."""
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        """The width of all key heads together, which is also that of the value heads."""
        return self.kv_heads * self.head_dim

    @property
    def grouped_query(self) -> bool:
        """Whether several query heads share a key/value head."""
        return self.heads != self.kv_heads

    @property
    def heads_fill_hidden(self) -> bool:
        """Whether the query heads together are as wide as the residual stream."""
        return self.query_width == self.hidden

    @property
    def ffn_is_4x(self) -> bool:
        """Whether the MLP is four times as wide as the residual stream."""
        return self.ffn == 4 * self.hidden

    @property
    def biases(self) -> str:
        """Which linear layers have a bias: 'all', 'none', or a list such as 'qkv+output'."""
        has_bias = {"qkv": self.qkv_bias, "output": self.output_bias, "mlp": self.mlp_bias}
        if all(has_bias.values()):
            return "all"
        if not any(has_bias.values()):
            return "none"
        return "+".join(layer for layer in has_bias if has_bias[layer])

    def beyond(self, allowed: Limits) -> list[str]:
        """What these limits cannot express, in phrases for a refusal."""
        phrases = []
        for name, allowed_values in allowed.items():
            value = getattr(self, name)
            if value not in allowed_values:
                phrases.append(f"{name} = {value} (it has only {choices(allowed_values)})")
        return phrases
