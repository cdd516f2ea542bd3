"""The split rules of Megatron-DeepSpeed (both forks) and GPT-NeoX, by canonical name."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.core.geometry import Shape
from megatron_ext.models import rules
from megatron_ext.models.rules import COLUMN, REPLICATED, ROW, SUMMED, VOCABULARY, MisfitError, Rule
from megatron_ext.trainers.megatron.naming import Naming

BIGSCIENCE, DEEPSPEEDAI, NEOX = "bigscience", "deepspeedai", "neox"
TRAINERS = {
    BIGSCIENCE: "bigscience-workshop/Megatron-DeepSpeed",
    DEEPSPEEDAI: "deepspeedai/Megatron-DeepSpeed",
    NEOX: "EleutherAI/gpt-neox",
}
QKV_LAYOUTS = ("grouped", "blocked")  # those that can be converted into each other
INTERLEAVED = "interleaved"  # GPT-NeoX's first layout for grouped-query attention
_NEOX_GQA_HINT = (
    f"--arg qkv_layout=blocked for GPT-NeoX from commit 96c242eb (November 2024), or {INTERLEAVED} for an earlier one"
)
FPDT = "ds_sequence_parallel_fpdt"  # came with the blocked layout, in commit 676a482c of the deepspeedai fork
WORD_EMBEDDINGS = "embedding.word_embeddings.weight"
LOCAL_POSITIONS = "embedding.position_embeddings.local_embeddings.weight"  # the deepspeedai fork's --sequence-parallel


@dataclass(frozen=True)
class Model:
    trainer: str
    naming: Naming
    tied: bool
    args: Mapping[str, Any]  # the trainer's, with what the user supplied on top

    def count(self, *keys: str) -> int | None:
        return next((v for key in keys if type(v := self.args.get(key)) is int and v > 0), None)

    @property
    def heads(self) -> int | None:
        return self.count("num_attention_heads")

    @property
    def kv_heads(self) -> int | None:
        return self.count("num_key_value_heads", "num_kv_heads", "num_attention_heads")

    @property
    def qkv_layout(self) -> str | None:
        """None where the files do not tell."""
        if self.args.get("qkv_layout") in (*QKV_LAYOUTS, INTERLEAVED):
            return str(self.args["qkv_layout"])
        if self.trainer == DEEPSPEEDAI:
            recorded = "checkpoint_version" in self.args
            return "blocked" if FPDT in self.args else "grouped" if recorded else None
        return "grouped" if self.heads == self.kv_heads else None  # NeoX has had two layouts for GQA

    @property
    def partition_method(self) -> str:
        default = "type:transformer|mlp" if self.trainer == NEOX else "type:transformer"
        return str(self.args.get("pp_partition_method") or self.args.get("pipe_partition_method") or default)

    def rule(self, name: str, shapes: Mapping[str, Shape], tp: int) -> Rule | None:
        """`shapes` are one rank's, of the whole model. Raises MisfitError if a needed fact is unknown."""
        canonical = self.naming.canonical(name) or ""
        for pattern, entry in _NEOX_TABLE if self.trainer == NEOX else _MEGATRON_TABLE:
            if re.fullmatch(pattern, canonical):
                return entry if isinstance(entry, Rule) else entry(_Context(self, name, shapes, tp))
        return None

    def table_position(self, name: str) -> tuple[int, int, int, bool]:
        """Sorts names as the trainer's state_dict has them."""
        canonical = self.naming.canonical(name) or "head."
        section, _, rest = canonical.partition(".")
        layer = int(rest.partition(".")[0]) if section == "layers" else 0
        table = _NEOX_TABLE if self.trainer == NEOX else _MEGATRON_TABLE
        found = (i for i, (pattern, _) in enumerate(table) if re.fullmatch(pattern, canonical))
        sections = ("embedding", "layers", "final_norm", "head")
        return sections.index(section), layer, next(found, len(table)), name.endswith("bias")


@dataclass(frozen=True)
class _Context:
    model: Model
    name: str
    shapes: Mapping[str, Shape]
    tp: int

    def inputs_of(self, sibling: str) -> int | None:
        """The input width, on one rank, of a linear layer in the same module."""
        shape = self.shapes.get(f"{self.name.rsplit('.', 2)[0]}.{sibling}.weight", ())
        return shape[1] if len(shape) == 2 else None

    @property
    def rows(self) -> int:
        return (self.shapes[self.name] or (0,))[0]


def _check_given_layout(model: Model) -> None:
    """Refuses a layout that the user gave, if the trainer has never had it for such a model."""
    given = model.args.get("qkv_layout")
    if given is None:
        return
    if model.trainer == NEOX and model.heads != model.kv_heads:
        possible, remedy = ["blocked", INTERLEAVED], f"Give {_NEOX_GQA_HINT}."
    elif model.trainer == DEEPSPEEDAI:
        possible, remedy = list(QKV_LAYOUTS), f"Choose {choices(QKV_LAYOUTS)}."
    else:
        possible, remedy = ["grouped"], "Leave --arg qkv_layout out or, if heads share keys, give --arg num_kv_heads=N."
    if given not in possible:
        raise CheckpointError(f"{TRAINERS[model.trainer]} has no QKV layout '{given}' for this model. {remedy}")


def _qkv(context: _Context) -> Rule:
    model = context.model
    heads, kv_heads, layout = model.heads, model.kv_heads, model.qkv_layout
    if isinstance(version := model.args.get("checkpoint_version"), (int, float)) and version < 2:
        raise MisfitError(f"checkpoint_version {version} has an older QKV order")
    _check_given_layout(model)
    if layout is None:
        hint = _NEOX_GQA_HINT if model.trainer == NEOX else "--arg qkv_layout=grouped or blocked"
        raise MisfitError(f"the QKV layout is not recorded: give {hint}")
    if heads is None or kv_heads is None:
        if layout == "blocked":
            raise MisfitError("the number of heads is not recorded: give --arg num_attention_heads=N")
        hint = "shards, and no record of its heads (to cut them finer, give --arg num_attention_heads=N)"
        return replace(COLUMN, units=context.tp, unit_name=hint)
    if context.rows * heads != (context.inputs_of("dense") or 0) * (heads + 2 * kv_heads):
        raise MisfitError(f"its shape does not fit {heads} heads and {kv_heads} key/value heads")
    return rules.qkv(heads, kv_heads, layout)


def _by_kv_heads(context: _Context) -> Rule:
    """deepspeedai's separate query and key_value layers for GQA, in the second half of 2023."""
    return replace(COLUMN, units=context.model.kv_heads or context.tp, unit_name="key/value heads")


def _mlp_input(context: _Context) -> Rule:
    """Gated or not is read from the shapes, which no flag can contradict."""
    inputs = context.inputs_of("dense_4h_to_h") or context.inputs_of("linear2")
    if context.rows == inputs:
        return COLUMN
    if inputs is None or context.rows != 2 * inputs:
        raise MisfitError("it is neither as wide as the next layer's input nor twice as wide")
    halves = ("gate", "up") if context.model.trainer == DEEPSPEEDAI else ("up", "gate")
    return replace(COLUMN, parts=tuple((half, 1) for half in halves))


def _neox_row_bias(context: _Context) -> Rule:
    """Under gpt_j_residual every rank adds its bias before the all-reduce."""
    args = context.model.args
    if "gpt_j_residual" not in args:
        raise MisfitError("there is no configs folder to tell: give --arg gpt_j_residual=true or false")
    return SUMMED if args["gpt_j_residual"] else REPLICATED


def _neox_head(context: _Context) -> Rule:
    """Version 1 could also cut the head by its inputs, and did so by default."""
    model, by_inputs = context.model, replace(VOCABULARY, dim=1)
    if context.tp > 1:
        embedding = context.shapes.get(model.naming.spell(WORD_EMBEDDINGS))
        return VOCABULARY if context.shapes[context.name] == embedding else by_inputs
    if "output_layer_parallelism" not in model.args:
        raise MisfitError("its split is not recorded: give --arg output_layer_parallelism=column or row")
    return by_inputs if model.args["output_layer_parallelism"] == "row" else VOCABULARY


_Table = list[tuple[str, Rule | Callable[[_Context], Rule]]]
_LAYER, _ANY = r"layers\.\d+\.", r"\.(weight|bias)"
_MLP = _LAYER + r"mlp\.(mlp\.|experts\.\d+\.|deepspeed_moe\.experts\.deepspeed_experts\.\d+\.)?"

# In the order of the state_dict.
_MEGATRON_TABLE: _Table = [
    (r"embedding\.word_embeddings\.weight", VOCABULARY),
    (r"embedding\.word_embeddings\.norm" + _ANY, REPLICATED),
    (re.escape(LOCAL_POSITIONS), COLUMN),
    (r"embedding\.(position|tokentype)_embeddings\.weight", REPLICATED),
    (_LAYER + "input_layernorm" + _ANY, REPLICATED),
    (_LAYER + r"self_attention\.query_key_value" + _ANY, _qkv),
    (_LAYER + r"self_attention\.(query|key_value)" + _ANY, _by_kv_heads),
    (_LAYER + r"self_attention\.dense\.weight", ROW),
    (_LAYER + r"self_attention\.dense\.bias", REPLICATED),
    (_LAYER + r"self_attention\.rotary_emb\.inv_freq", REPLICATED),
    (_LAYER + "post_attention_layernorm" + _ANY, REPLICATED),
    (_LAYER + r"mlp\.(router|coefficient|deepspeed_moe\.gate\.wg)" + _ANY, REPLICATED),
    (_MLP + "dense_h_to_4h" + _ANY, _mlp_input),
    (_MLP + r"dense_4h_to_h\.weight", ROW),
    (_MLP + r"dense_4h_to_h\.bias", REPLICATED),
    ("final_norm" + _ANY, REPLICATED),
    (r"head\.weight", VOCABULARY),
]
_NORM = r"\.(weight|bias|scale|offset|g)"
_NEOX_TABLE: _Table = [
    (r"embedding\.word_embeddings\.weight", VOCABULARY),
    (r"embedding\.(position|tokentype)_embeddings\.(weight|inv_freq)", REPLICATED),
    (_LAYER + "input_layernorm" + _NORM, REPLICATED),
    (_LAYER + r"attention\.query_key_value" + _ANY, _qkv),
    (_LAYER + r"attention\.rotary_emb\.inv_freq", REPLICATED),
    (_LAYER + r"attention\.dense\.weight", ROW),
    (_LAYER + r"attention\.dense\.bias", _neox_row_bias),
    (_LAYER + "post_attention_layernorm" + _NORM, REPLICATED),
    (_LAYER + r"mlp\.(dense_h_to_4h|linear1)" + _ANY, _mlp_input),
    (_LAYER + r"mlp\.(w1|w3)\.weight", COLUMN),
    (_LAYER + r"mlp\.(dense_4h_to_h|linear2|w2)\.weight", ROW),
    (_LAYER + r"mlp\.(dense_4h_to_h|linear2)\.bias", _neox_row_bias),
    ("final_norm" + _NORM, REPLICATED),
    (r"head\.weight", _neox_head),
]
