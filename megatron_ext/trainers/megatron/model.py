"""A model of Megatron-DeepSpeed (either fork) or GPT-NeoX, and the rule by which its trainer cuts each tensor.

A tensor's role says how it splits. What the role leaves to the trainer, such as the order of q, k and v, is here.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple

from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.core.geometry import Shape
from megatron_ext.models import roles, rules
from megatron_ext.models.roles import Split
from megatron_ext.models.rules import MisfitError, Rule
from megatron_ext.trainers.megatron import neox, role_names
from megatron_ext.trainers.megatron.naming import SECTIONS, Naming
from megatron_ext.trainers.megatron.role_names import Module, RoleNames

BIGSCIENCE = "bigscience"
DEEPSPEEDAI = "deepspeedai"
NEOX = "neox"
MEGATRON_CORE: Final = "megatron-core"
TRAINERS = {
    BIGSCIENCE: "bigscience-workshop/Megatron-DeepSpeed",
    DEEPSPEEDAI: "deepspeedai/Megatron-DeepSpeed",
    NEOX: "EleutherAI/gpt-neox",
    MEGATRON_CORE: "NVIDIA/Megatron-LM",
}

GROUPED = "grouped"  # the rows are [key/value head][its query heads, k, v]
BLOCKED = "blocked"  # each shard is [all q, all k, all v]
# GPT-NeoX's first layout for grouped-query attention: each query head is followed by an equal slice of all k, and
# then of all v.
INTERLEAVED = "interleaved"
QKV_LAYOUTS = (GROUPED, BLOCKED)  # those that can be converted into each other
_NEOX_GQA_HINT = (
    f"--arg qkv_layout=blocked for GPT-NeoX from commit 96c242eb (November 2024), or {INTERLEAVED} for an earlier one"
)
FPDT = "ds_sequence_parallel_fpdt"  # came with the blocked layout, in commit 676a482c of the deepspeedai fork

WORD_EMBEDDINGS = roles.EMBEDDING.weight_name()
LOCAL_POSITIONS = f"{role_names.LOCAL_POSITIONS_MODULE}.weight"


def role_names_of(trainer: str) -> RoleNames:
    """What a trainer calls each role."""
    return role_names.NEOX if trainer == NEOX else role_names.MEGATRON


class StateDictPosition(NamedTuple):
    """Sorts tensors as the trainer's state_dict has them."""

    section: int
    layer: int
    module: int
    is_bias: bool


@dataclass(frozen=True)
class Model:
    """A model that one of these trainers saved, or is to load."""

    trainer: str  # a key of TRAINERS
    naming: Naming
    tied: bool  # the head is the embedding
    args: Mapping[str, Any]  # the trainer's, with what the user supplied on top

    def count(self, *keys: str) -> int | None:
        """The first of these arguments that is a positive whole number."""
        for key in keys:
            value = self.args.get(key)
            if type(value) is int and value > 0:
                return value
        return None

    @property
    def heads(self) -> int | None:
        """The number of query heads, if it is recorded."""
        return self.count("num_attention_heads")

    @property
    def kv_heads(self) -> int | None:
        """The number of key/value heads, if it is recorded."""
        return self.count("num_key_value_heads", "num_kv_heads", "num_attention_heads")

    @property
    def qkv_layout(self) -> str | None:
        """The order of q, k and v in their fused tensor. None where the files do not tell."""
        given = self.args.get("qkv_layout")
        if given in (GROUPED, BLOCKED, INTERLEAVED):
            return str(given)
        if self.trainer == DEEPSPEEDAI:
            if FPDT in self.args:
                return BLOCKED
            if "checkpoint_version" in self.args:
                return GROUPED
            return None
        if self.heads != self.kv_heads:
            return _neox_grouped_query_layout(self)
        return GROUPED

    @property
    def partition_method(self) -> str:
        """How the trainer tells DeepSpeed to share the layers among the pipeline stages."""
        for key in ("pp_partition_method", "pipe_partition_method"):
            if self.args.get(key):
                return str(self.args[key])
        return "type:transformer|mlp" if self.trainer == NEOX else "type:transformer"

    def rule(self, name: str, shapes: Mapping[str, Shape], tp: int) -> Rule | None:
        """How the trainer cuts a tensor. None if we do not know the tensor.

        `shapes` are one rank's, of the whole model. Raises MisfitError if a needed fact is unknown.
        """
        module = role_names_of(self.trainer).module_of(self.naming.canonical(name) or "")
        if module is None:
            return None
        return _rule(self, module, _Shard(name, shapes, tp))

    def table_position(self, name: str) -> StateDictPosition:
        """A key that sorts names as the trainer's state_dict has them. A name from outside the model comes last."""
        canonical = self.naming.canonical(name) or "head."
        section, _, rest = canonical.partition(".")
        layer = int(rest.partition(".")[0]) if section == "layers" else 0
        module = role_names_of(self.trainer).position(canonical)
        return StateDictPosition(SECTIONS.index(section), layer, module, name.endswith("bias"))


def _neox_grouped_query_layout(model: Model) -> str | None:
    """GPT-NeoX has had two, which have the same shapes and names. None unless the run can have had only one."""
    is_older = neox.predates_blocked_qkv(model.args)
    if is_older is not None:
        return INTERLEAVED if is_older else BLOCKED
    hidden = model.count("hidden_size")
    if hidden and model.heads and model.kv_heads:
        key_width = hidden // model.heads * model.kv_heads
        if key_width % model.heads:  # no equal slice of k can follow each query head
            return BLOCKED
    return None


@dataclass(frozen=True)
class _Shard:
    """One rank's share of the tensor whose rule is wanted."""

    name: str
    shapes: Mapping[str, Shape]  # of all that rank's tensors
    tp: int

    @property
    def shape(self) -> Shape:
        return self.shapes[self.name]

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 0

    def inputs_of(self, sibling: str) -> int | None:
        """The input width, on this rank, of another linear layer of the same attention or MLP."""
        parent = self.name.rsplit(".", 2)[0]
        shape = self.shapes.get(f"{parent}.{sibling}.weight", ())
        return shape[1] if len(shape) == 2 else None


def _rule(model: Model, module: Module, shard: _Shard) -> Rule:
    match module.split:
        case Split.REPLICATED:
            return rules.REPLICATED
        case Split.VOCABULARY:
            if model.trainer == NEOX and module.role == roles.HEAD:
                return _neox_head_rule(model, shard)
            return rules.VOCABULARY
        case Split.COLUMN:
            return rules.COLUMN
        case Split.ROW:
            return _row_rule(model, shard)
        case Split.HEADS:
            return _qkv_rule(model, shard)
        case Split.KEY_VALUE_HEADS:
            return replace(rules.COLUMN, units=model.kv_heads or shard.tp, unit_name="key/value heads")
        case Split.HEAD_NORM:
            return _head_norm_rule(model, shard)
        case Split.HALVES:
            return _mlp_input_rule(model, shard)


def _check_given_layout(model: Model) -> None:
    """Refuses a layout that the user gave, if the trainer has never had it for such a model."""
    given = model.args.get("qkv_layout")
    if given is None:
        return
    if model.trainer == NEOX and model.heads != model.kv_heads:
        possible = [BLOCKED, INTERLEAVED]
        remedy = f"Give {_NEOX_GQA_HINT}."
    elif model.trainer == DEEPSPEEDAI:
        possible = [GROUPED, BLOCKED]
        remedy = f"Choose {choices(possible)}."
    else:
        possible = [GROUPED]
        remedy = "Leave --arg qkv_layout out or, if heads share keys, give --arg num_kv_heads=N."
    if given not in possible:
        raise CheckpointError(f"{TRAINERS[model.trainer]} has no QKV layout '{given}' for this model. {remedy}")


def _known_layout(model: Model) -> str:
    """The model's QKV layout. Raises MisfitError if it is not recorded, or is none that we know."""
    version = model.args.get("checkpoint_version")
    if isinstance(version, (int, float)) and version < 2:
        raise MisfitError(f"checkpoint_version {version} has an older QKV order")
    _check_given_layout(model)
    layout = model.qkv_layout
    if layout is None:
        hint = _NEOX_GQA_HINT if model.trainer == NEOX else "--arg qkv_layout=grouped or blocked"
        raise MisfitError(f"the QKV layout is not recorded: give {hint}")
    return layout


def _qkv_rule(model: Model, shard: _Shard) -> Rule:
    layout = _known_layout(model)
    heads = model.heads
    kv_heads = model.kv_heads
    if heads is None or kv_heads is None:
        if layout == BLOCKED:
            raise MisfitError("the number of heads is not recorded: give --arg num_attention_heads=N")
        # Each shard holds whole heads, so shards can be joined, though not cut.
        hint = "shards, and no record of its heads (to cut them finer, give --arg num_attention_heads=N)"
        return replace(rules.COLUMN, units=shard.tp, unit_name=hint)

    query_width = shard.inputs_of("dense") or 0
    if shard.rows * heads != query_width * (heads + 2 * kv_heads):
        misfit = f"its shape does not fit {heads} heads and {kv_heads} key/value heads"
        if model.trainer == NEOX and "num_kv_heads" not in model.args:
            misfit += ": give --arg num_kv_heads=N"
        raise MisfitError(misfit)
    groups_by_layout = {GROUPED: kv_heads, INTERLEAVED: heads, BLOCKED: None}
    return replace(
        rules.COLUMN,
        parts=((roles.Q, heads), (roles.K, kv_heads), (roles.V, kv_heads)),
        groups=groups_by_layout[layout],
        units=kv_heads,
        unit_name="attention heads" if heads == kv_heads else "key/value heads",
        role="qkv",
    )


def _mlp_input_rule(model: Model, shard: _Shard) -> Rule:
    """Gated or not is read from the shapes, which no flag can contradict."""
    inner_width = shard.inputs_of("dense_4h_to_h") or shard.inputs_of("linear2")
    if shard.rows == inner_width:
        return rules.COLUMN
    if inner_width is None or shard.rows != 2 * inner_width:
        raise MisfitError("it is neither as wide as the next layer's input nor twice as wide")
    if model.trainer == DEEPSPEEDAI:
        return replace(rules.COLUMN, parts=((roles.GATE, 1), (roles.UP, 1)))
    return replace(rules.COLUMN, parts=((roles.UP, 1), (roles.GATE, 1)))


def _head_norm_rule(model: Model, shard: _Shard) -> Rule:
    """Only GPT-NeoX's own RMSNorm takes each head by itself. With the other norms, TP is part of what is computed."""
    if shard.name.endswith(".scale") and not model.args.get("rmsnorm_fusion"):
        return rules.COLUMN
    raise MisfitError("this use_qk_layernorm works on a rank's heads together, so another TP is another model")


def _row_rule(model: Model, shard: _Shard) -> Rule:
    if model.args.get("te_rowparallel") and model.args.get("gpt_j_residual"):
        raise MisfitError("te_rowparallel under gpt_j_residual sums over the ranks twice, so TP changes the model")
    if shard.name.endswith(".bias"):
        return _row_bias_rule(model)
    return rules.ROW


def _row_bias_rule(model: Model) -> Rule:
    """Under GPT-NeoX's gpt_j_residual every rank adds its bias before the all-reduce, so their sum counts."""
    if model.trainer != NEOX:
        return rules.REPLICATED
    if "gpt_j_residual" not in model.args:
        raise MisfitError("there is no configs folder to tell: give --arg gpt_j_residual=true or false")
    return rules.SUMMED if model.args["gpt_j_residual"] else rules.REPLICATED


def _neox_head_rule(model: Model, shard: _Shard) -> Rule:
    """Version 1 could also cut the head by its inputs, and did so by default."""
    if shard.tp > 1:
        embedding_shape = shard.shapes.get(model.naming.spell(WORD_EMBEDDINGS))
        is_cut_by_inputs = shard.shape != embedding_shape
    elif "output_layer_parallelism" in model.args:
        is_cut_by_inputs = model.args["output_layer_parallelism"] == "row"
    else:
        raise MisfitError("its split is not recorded: give --arg output_layer_parallelism=column or row")
    if is_cut_by_inputs:
        return replace(rules.VOCABULARY, dim=1)
    return rules.VOCABULARY
