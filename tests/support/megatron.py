"""A small Megatron-DeepSpeed trainer: the real PipelineEngine, real tensor parallelism, and the forks' flags and names.

Weights and the activations between layers are 16-bit. Within a layer it computes in fp32.
"""

import argparse
import json
import math

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

from support import reference  # noqa: F401 (it provides the enums in the forks' pickles)
from support.world import ApexAdam, FusedAdam

GLOBAL_BATCH = 12
OPTIMIZERS = {"apex": ApexAdam, "deepspeed": FusedAdam, "torch": torch.optim.AdamW}


def parse(flags, **settings):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    values = {
        **dict.fromkeys(("num-layers", "hidden-size", "num-attention-heads", "num-key-value-heads", "zero-stage"), 0),
        **dict.fromkeys(("ffn-hidden-size", "max-position-embeddings", "pad-vocab-size-to", "kv-channels"), 0),
        **dict.fromkeys(("tensor-model-parallel-size", "pipeline-model-parallel-size"), 1),
        "make-vocab-size-divisible-by": 128,
        "rotary-position-embeddings-theta": 10000,
        "layernorm-epsilon": 1e-5,
        "normalization": "layernorm",
        "position-embedding-type": "absolute",
        "pp-partition-method": "type:transformer",
        "load": "",
        "lr": 1e-2,
    }
    for name, default in values.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    for name in (
        *("fp16", "bf16", "swiglu", "embed-layernorm", "disable-bias-linear", "use-rotary-position-embeddings"),
        *("untie-embeddings-and-output-weights", "no-bias-gelu-fusion", "finetune", "no-load-optim"),
        *("override-lr-scheduler", "universal-checkpoint"),
    ):
        parser.add_argument(f"--{name}", action="store_true")
    args = parser.parse_known_args(list(map(str, flags)), argparse.Namespace(**settings))[0]
    args.tp, args.pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    args.dtype = torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else torch.float32
    args.ffn_hidden_size = args.ffn_hidden_size or 4 * args.hidden_size
    args.num_key_value_heads = args.num_key_value_heads or args.num_attention_heads
    unit = args.make_vocab_size_divisible_by * args.tp
    args.padded = args.pad_vocab_size_to or -(-args.tokens // unit) * unit
    return args


def flags_of(case):
    """The flags and settings with which a case of the corpus was trained."""
    meta, bigscience = case.meta, not case.name.startswith("mds-")
    argv = meta["argv"] if bigscience else meta["argv"].split()
    optimizer = "apex" if bigscience else "torch" if "torch" in meta["optimizer"]["class"] else "deepspeed"
    return argv, {
        "bigscience": bigscience,
        "three_groups": case.name.startswith("bloom"),
        "tokens": meta["model"]["true_vocab_size"],
        "blocked": meta["model"].get("qkv_layout") == "qkv_blocks_per_tp_rank",
        "optimizer": optimizer,
        "config": {"data_types": meta["ds_config"]["data_types"]} if "data_types" in meta["ds_config"] else {},
    }


def advised_config(result):
    """The part of the DeepSpeed config that a command prints, less what --zero-stage sets."""
    line = next(line for line in result.launch if line.startswith("DeepSpeed config: "))
    return {key: value for key, value in json.loads(line.partition(": ")[2]).items() if key != "zero_optimization"}


class _Sum(torch.autograd.Function):
    """Adds up over the TP ranks, going forwards or going backwards."""

    @staticmethod
    def forward(context, x, args, forwards):
        context.args, context.forwards, x = args, forwards, x.clone()
        if forwards:
            dist.all_reduce(x, group=args.group)
        return x

    @staticmethod
    def backward(context, grad):
        if not context.forwards:
            dist.all_reduce(grad := grad.contiguous().clone(), group=context.args.group)
        return grad, None, None


def _parameter(args, *shape, dim=None):
    shape = [size // args.tp if index == dim else size for index, size in enumerate(shape)]
    parameter = nn.Parameter(torch.randn(shape))
    parameter.tensor_model_parallel = parameter.model_parallel = dim is not None
    return parameter


class Linear(nn.Module):
    def __init__(self, args, inputs, outputs, dim, bias=True):
        super().__init__()
        self.args, self.dim = args, dim
        self.weight = _parameter(args, outputs, inputs, dim=dim)
        biased = bias and not args.disable_bias_linear
        self.bias = _parameter(args, outputs, dim=None if dim else 0) if biased else None

    def forward(self, x):
        x = F.linear(x if self.dim else _Sum.apply(x, self.args, False), self.weight.float())
        x = _Sum.apply(x, self.args, True) if self.dim else x
        return x if self.bias is None else x + self.bias.float()


class Norm(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.epsilon, self.weight = args.layernorm_epsilon, _parameter(args, args.hidden_size)
        self.bias = _parameter(args, args.hidden_size) if args.normalization == "layernorm" else None

    def forward(self, x):
        if self.bias is None:
            return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.epsilon).to(x.dtype)
        return F.layer_norm(x.float(), self.weight.shape, self.weight.float(), self.bias.float(), self.epsilon).to(
            x.dtype
        )


def _table(args, rows, dim):
    module = nn.Module()
    module.weight = _parameter(args, rows, args.hidden_size, dim=dim)
    return module


def _all_logits(args, x):
    width = x.shape[-1]
    return _Sum.apply(F.pad(x, (args.tp_rank * width, (args.tp - 1 - args.tp_rank) * width)), args, True)


class EmbeddingPipe(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args, self.word_embeddings = args, _table(args, args.padded, 0)
        if args.embed_layernorm and args.stage == 0:
            self.word_embeddings.norm = Norm(args)
        if args.position_embedding_type == "absolute" and not args.use_rotary_position_embeddings:
            self.position_embeddings = _table(args, args.max_position_embeddings, None)

    @property
    def word_embeddings_weight(self):
        return self.word_embeddings.weight

    def forward(self, ids):
        weight = self.word_embeddings.weight
        own = ids - self.args.tp_rank * len(weight)
        inside = (own >= 0) & (own < len(weight))
        x = _Sum.apply(weight.float()[own * inside] * inside[..., None], self.args, True)
        if hasattr(self.word_embeddings, "norm"):
            x = self.word_embeddings.norm(x)
        if hasattr(self, "position_embeddings"):
            x = x + self.position_embeddings.weight[: ids.shape[1]].float()
        return x.to(weight.dtype)

    def head(self, x):
        x = F.linear(_Sum.apply(x.float(), self.args, False), self.word_embeddings.weight.float())
        return _all_logits(self.args, x)


class LMHeadPipe(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args, self.lm_head = args, Linear(args, args.hidden_size, args.padded, 0, bias=False)

    def forward(self, x):
        return _all_logits(self.args, self.lm_head(x.float()))


class Attention(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args, self.width = args, args.hidden_size // args.num_attention_heads
        self.query_key_value = Linear(
            args, args.hidden_size, args.hidden_size + 2 * args.num_key_value_heads * self.width, 0
        )
        self.dense = Linear(args, args.hidden_size, args.hidden_size, 1)

    def rotated(self, x):
        frequencies = self.args.rotary_position_embeddings_theta ** (-torch.arange(0, self.width, 2) / self.width)
        angles = torch.outer(torch.arange(x.shape[2]), frequencies).repeat(1, 2)
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    def forward(self, x):
        args, fused, (batch, length, _) = self.args, self.query_key_value(x), x.shape
        heads, groups = args.num_attention_heads // args.tp, args.num_key_value_heads // args.tp
        if args.blocked:
            parts = fused.view(batch, length, -1, self.width).split([heads, groups, groups], 2)
        else:
            parts = fused.view(batch, length, groups, -1, self.width).split([heads // groups, 1, 1], 3)
        q, k, v = (part.reshape(batch, length, -1, self.width).transpose(1, 2) for part in parts)
        if args.use_rotary_position_embeddings:
            q, k = self.rotated(q), self.rotated(k)
        mask = torch.full((length, length), -math.inf).triu(1)
        if args.position_embedding_type == "alibi":
            slopes = 2 ** (-8 * (args.tp_rank * heads + 1 + torch.arange(heads)) / args.num_attention_heads)
            mask = mask + slopes[:, None, None] * torch.arange(length)
        k, v = (t.repeat_interleave(heads // groups, 1) for t in (k, v))
        x = (q @ k.transpose(2, 3) / self.width**0.5 + mask).softmax(-1) @ v
        return self.dense(x.transpose(1, 2).flatten(2))


class ParallelTransformerLayerPipe(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args, self.input_layernorm, self.self_attention = args, Norm(args), Attention(args)
        self.post_attention_layernorm, self.mlp = Norm(args), nn.Module()
        self.mlp.dense_h_to_4h = Linear(args, args.hidden_size, args.ffn_hidden_size * (1 + args.swiglu), 0)
        self.mlp.dense_4h_to_h = Linear(args, args.ffn_hidden_size, args.hidden_size, 1)

    def forward(self, given):
        x = given.float()
        x = x + self.self_attention(self.input_layernorm(x))
        inner = self.mlp.dense_h_to_4h(self.post_attention_layernorm(x))
        if self.args.swiglu:
            inner = F.silu(inner.chunk(2, -1)[0]) * inner.chunk(2, -1)[1]
        else:
            inner = F.gelu(inner, approximate="none" if self.args.no_bias_gelu_fusion else "tanh")
        return (x + self.mlp.dense_4h_to_h(inner)).to(given.dtype)


def _layers(args):
    def nothing(x):
        return x

    blocks = [LayerSpec(ParallelTransformerLayerPipe, args)] * args.num_layers
    tied = {"tied_weight_attr": "word_embeddings_weight"}
    first = TiedLayerSpec("embed", EmbeddingPipe, args, **tied)
    last = TiedLayerSpec("embed", EmbeddingPipe, args, forward_fn=EmbeddingPipe.head, **tied)
    if args.untie_embeddings_and_output_weights:
        first, last = LayerSpec(EmbeddingPipe, args), LayerSpec(LMHeadPipe, args)
    blocks = [nothing, *blocks, nothing] if args.bigscience else blocks
    return [nothing, first, *blocks, LayerSpec(Norm, args), last, *[nothing] * (args.dtype != torch.float32)]


class Cosine:
    """Megatron's scheduler, which counts samples and refuses a checkpoint of another schedule."""

    def __init__(self, optimizer, args):
        self.optimizer, self.args, self.samples, self.saved = optimizer, args, 0, {}
        self.step(0)

    def step(self, increment):
        self.samples += increment
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(self.args.lr, self.samples // GLOBAL_BATCH)

    def state_dict(self):
        return {**self.saved, "max_lr": self.args.lr, "num_steps": self.samples}

    def load_state_dict(self, state):
        assert self.args.override_lr_scheduler or state["max_lr"] == self.args.lr
        self.samples, self.saved = 0, state
        self.step(state["num_steps"])


def learning_rate(top, step):
    return top * (0.1 + 0.45 * (1 + math.cos(math.pi * step / 20)))


def _groups(args, module):
    matrices, vectors = ([p for p in module.parameters() if p.dim() == dim] for dim in (2, 1))
    half = len(matrices) // 2 if args.three_groups else 0
    groups = [{"params": matrices[:half]}, {"params": matrices[half:]}, {"params": vectors, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


class Trainer:
    def __init__(self, flags, **settings):
        self.args = args = parse(flags, **settings)
        dp = dist.get_world_size() // args.tp // args.pp
        topology = PipeModelDataParallelTopology(num_pp=args.pp, num_mp=args.tp, num_dp=dp)
        args.stage, self.dp_rank, args.tp_rank = topology.get_coord(dist.get_rank())
        args.group = dist.new_subgroups_by_enumeration(topology.get_axis_comm_lists("model"))[0]
        module = PipelineModule(
            _layers(args),
            topology=topology,
            partition_method=args.pp_partition_method,
            loss_fn=lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        ).to(args.dtype)
        optimizer = OPTIMIZERS[args.optimizer](_groups(args, module), lr=args.lr, betas=(0.9, 0.95), weight_decay=0.1)
        config = {
            "train_batch_size": GLOBAL_BATCH,
            "train_micro_batch_size_per_gpu": GLOBAL_BATCH // dp,
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": args.zero_stage, "reduce_bucket_size": 500_000},
            "zero_allow_untested_optimizer": True,
            "fp16": {"enabled": args.fp16, "initial_scale_power": 8},
            "bf16": {"enabled": args.bf16},
            "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
            "checkpoint": {"load_universal": args.universal_checkpoint},
            **args.config,
        }
        self.engine = deepspeed.initialize(
            model=module, optimizer=optimizer, lr_scheduler=Cosine(optimizer, args), config=config
        )[0]

    def load(self):
        """As each fork's load_checkpoint calls the engine."""
        args, options = self.args, {"load_optimizer_states": not self.args.no_load_optim}
        if args.finetune and not args.bigscience:
            options = {"load_optimizer_states": False, "load_lr_scheduler_states": False, "load_module_only": True}
        path, state = self.engine.load_checkpoint(args.load, **options)
        assert path
        self.client_state = {key: state[key] for key in ("args", "checkpoint_version") if key in state}
        if not args.universal_checkpoint:
            saved = vars(state["args"])
            assert (saved["tensor_model_parallel_size"], saved["pipeline_model_parallel_size"]) == (args.tp, args.pp)
            assert saved["padded_vocab_size"] == args.padded
        return self

    def masters(self):
        wrapper = self.engine.optimizer
        if not hasattr(wrapper, "fp32_groups_flat"):
            found = {p: safe_get_full_fp32_param(p) for p in self.engine.module.parameters()}
            return {p: p.data if master is None else master for p, master in found.items()}
        pieces = (
            flat.split([p.numel() for p in own]) for own, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat)
        )
        return {p: t.view(p.shape) for own, held in zip(wrapper.fp16_groups, pieces) for p, t in zip(own, held)}

    @torch.no_grad()
    def logits(self, x):
        """In fp32 from the masters, as the corpus records them."""
        masters = self.masters()
        weights = {p: p.data for p in masters}
        names = {parameter: name for name, parameter in self.engine.module.named_parameters()}
        for parameter, master in masters.items():
            dead = self.args.stage > 0 and "position_embeddings" in names[parameter]  # no layer file fills it
            assert dead or torch.equal(master.to(parameter.dtype), parameter)
            parameter.data = master
        for stage in range(self.args.pp):
            passed = [self.engine.module(x) if stage == self.args.stage else None]
            dist.broadcast_object_list(passed, stage * dist.get_world_size() // self.args.pp)
            x = passed[0]
        for parameter, weight in weights.items():
            parameter.data = weight
        return x

    def train(self, batches):
        own = [batch.chunk(self.engine.dp_world_size)[self.dp_rank] for batch in batches]
        return [float(self.engine.train_batch(iter([(batch[:, :-1], batch[:, 1:])]))) for batch in own]
