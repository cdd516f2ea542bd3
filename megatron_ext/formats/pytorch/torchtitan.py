"""torchtitan's Llama, which has names of its own and keeps each rotary pair in two adjacent rows."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError
from megatron_ext.core.parameter import Parameter
from megatron_ext.core.placement import WHOLE
from megatron_ext.core.stacks import RowsReordered
from megatron_ext.models import module_order
from megatron_ext.transforms import rename

TRAINER = "torchtitan"
_QUERY, _KEY = "layers.{}.attention.wq", "layers.{}.attention.wk"
# transformers' name for each module, in torchtitan's order.
_MODULES = {
    "tok_embeddings": "model.embed_tokens",
    _QUERY: "model.layers.{}.self_attn.q_proj",
    _KEY: "model.layers.{}.self_attn.k_proj",
    "layers.{}.attention.wv": "model.layers.{}.self_attn.v_proj",
    "layers.{}.attention.wo": "model.layers.{}.self_attn.o_proj",
    "layers.{}.feed_forward.w1": "model.layers.{}.mlp.gate_proj",
    "layers.{}.feed_forward.w2": "model.layers.{}.mlp.down_proj",
    "layers.{}.feed_forward.w3": "model.layers.{}.mlp.up_proj",
    "layers.{}.attention_norm": "model.layers.{}.input_layernorm",
    "layers.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "norm": "model.norm",
    "output": "lm_head",
}
_FREQUENCIES = "freqs_cis"  # early releases save them. They follow from the model's settings
_LAYER = re.compile(r"(?<=^layers\.)\d+")


def _module_of(name: str) -> str:
    return _LAYER.sub("{}", name.removesuffix(".weight"))


def is_llama(names: Collection[str]) -> bool:
    """Whether a model has just these modules. Its Qwen3 has more, and another order of the rotary rows."""
    return {_module_of(name) for name in names if name != _FREQUENCIES} == set(_MODULES)


def in_module_order(names: Collection[str]) -> list[str]:
    """A Llama's names, as model.parameters() has them."""
    return module_order.sorted_by(list(_MODULES), names)


def _transformers_name(name: str) -> str | None:
    if name == _FREQUENCIES:
        return None
    layer = _LAYER.search(name)
    return _MODULES[_module_of(name)].format(layer and layer[0]) + ".weight"


def _with_halves_apart(parameter: Parameter, head_dim: int) -> Parameter:
    """transformers has each head's even rows first, and then its odd ones. The moments move with them."""
    order = [*range(0, head_dim, 2), *range(1, head_dim, 2)]
    values = {state: {WHOLE: RowsReordered(parameter.whole(state), order)} for state in parameter.states}
    return parameter.with_values(values)


def as_transformers(checkpoint: Checkpoint) -> Checkpoint:
    """The same Llama as transformers has it. Only its config tells how wide a head is."""
    if checkpoint.config is None:
        raise CheckpointError("torchtitan saves no config. Give that of the same model in transformers with --config.")
    config = checkpoint.config.settings
    heads = config.get("num_attention_heads")
    query_rows = checkpoint.parameters[f"{_QUERY.format(0)}.weight"].placement.shard_shape(0, 1)[0]
    if type(heads) is not int or heads < 1 or query_rows % (2 * heads):
        raise CheckpointError(f"--config describes another model: {query_rows} rows of wq are not {heads} heads.")

    parameters = dict(checkpoint.parameters)
    for name, parameter in checkpoint.parameters.items():
        if _module_of(name) in (_QUERY, _KEY):
            parameters[name] = _with_halves_apart(parameter, query_rows // heads)
    return rename.renamed(replace(checkpoint, parameters=parameters, trainer=None), _transformers_name)
