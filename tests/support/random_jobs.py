"""Models, optimizers and DeepSpeed configs that are drawn from a seed."""

import contextlib
import random
from dataclasses import dataclass, replace

import bitsandbytes as bnb
import deepspeed
import schedulefree
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from support import plain
from support.world import FusedAdam

OPTIMIZERS = {
    "AdamW": lambda groups: torch.optim.AdamW(groups, lr=0.01),
    "AMSGrad": lambda groups: torch.optim.Adam(groups, lr=0.01, amsgrad=True),
    "NAdam": lambda groups: torch.optim.NAdam(groups, lr=0.01),
    "FusedAdam": lambda groups: FusedAdam(groups, lr=0.01),
    "SGD": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9),
    "RMSprop": lambda groups: torch.optim.RMSprop(groups, lr=0.002, momentum=0.5, centered=True),
    "Adafactor": lambda groups: transformers.Adafactor(groups, lr=0.01, scale_parameter=False, relative_step=False),
    "schedule-free": lambda groups: schedulefree.AdamWScheduleFree(groups, lr=0.01),
    "bnb 32-bit": lambda groups: bnb.optim.AdamW32bit(groups, lr=0.01),
    "bnb 8-bit": lambda groups: bnb.optim.AdamW8bit(groups, lr=0.01, min_8bit_size=100),
    "bnb 8-bit SGD": lambda groups: bnb.optim.SGD8bit(groups, lr=0.05, momentum=0.9, min_8bit_size=100),
    "Muon": None,  # DeepSpeed builds it
}


@dataclass(frozen=True)
class Run:
    """What stays the same when a run moves to another job."""

    widths: tuple[int, ...]  # of the hidden state, and then inside each block
    optimizer: str
    group_count: int
    seed: int  # for what is frozen, and for each parameter's group
    frozen_share: float = 0.0
    tied: bool = False
    fp32_adapter: bool = False  # under stage 3 it stays in fp32, beside the others of its group


@dataclass(frozen=True)
class Job:
    dp: int
    stage: int
    precision: str
    round_robin: bool = False
    aligned: bool = False
    offload: bool = False
    fp32_accumulation: bool = False
    sub_group_size: int = 10**9
    zero_init: bool = False


class Model(nn.Module):
    def __init__(self, run, building):
        super().__init__()
        hidden, *inner_widths = run.widths
        with building:
            self.embed = nn.Embedding(37, hidden)
            self.blocks = nn.ModuleList(
                nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, inner), nn.GELU(), nn.Linear(inner, hidden))
                for inner in inner_widths
            )
            self.lm_head = nn.Linear(hidden, 37, bias=False)
            if run.tied:
                self.embed.weight = self.lm_head.weight
        self.adapter = Adapter(hidden) if run.fp32_adapter else nn.Identity()
        self.register_buffer("table", torch.randn(hidden))
        chance = random.Random(run.seed)
        for block in self.blocks:
            for layer in block:
                layer.requires_grad_(chance.random() >= run.frozen_share)

    def forward(self, ids):
        x = self.adapter(self.embed(ids[:, :-1]))
        x = x + 0.1 * self.table.to(x.dtype)
        for block in self.blocks:
            x = x + block(x)
        return F.cross_entropy(self.lm_head(x).float().flatten(0, 1), ids[:, 1:].flatten())


class Adapter(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.down, self.up = nn.Parameter(0.3 * torch.randn(hidden, 3)), nn.Parameter(0.3 * torch.randn(3, hidden))

    def forward(self, x):
        return x + (x.to(self.down.dtype) @ self.down @ self.up).to(x.dtype)


def groups_of(model, run):
    chance = random.Random(run.seed)
    groups = [{"params": [], "weight_decay": 0.05 * index} for index in range(run.group_count)]
    for parameter in model.parameters():
        if parameter.requires_grad:
            chance.choice(groups)["params"].append(parameter)
    return [group for group in groups if group["params"]]


def group_names(run):
    model = Model(run, contextlib.nullcontext())
    if run.optimizer == "Muon":  # DeepSpeed gives it the matrices but for embedding and head
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        matrices = [name for name, p in trained.items() if p.ndim > 1 and not name.startswith(("embed", "lm_head"))]
        matrices.sort(key=lambda name: trained[name].shape, reverse=True)
        return [group for group in (matrices, [name for name in trained if name not in matrices]) if group]
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [[names[id(parameter)] for parameter in group["params"]] for group in groups_of(model, run)]


def config(run, job):
    zero = {"round_robin_gradients": job.round_robin, "parameter_alignment": job.aligned}
    zero["sub_group_size"] = job.sub_group_size
    more = {}
    if job.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if job.fp32_accumulation:
        more["data_types"] = {"grad_accum_dtype": "fp32"}
    if run.optimizer == "Muon":
        zero["reduce_scatter"] = False
        more["optimizer"] = {"type": "Muon", "params": {"lr": 0.01, "momentum": 0.9, "torch_adam": True}}
    return plain.config(job.stage, job.precision, zero, **more)


def in_train_mode(optimizer):
    """train() leaves empty entries for the model's own parameters, which DeepSpeed then fails to save."""
    optimizer.train()
    optimizer.state.clear()
    return optimizer


def uses_zero_init(run, job):
    """An fp32 adapter needs it, as transformers builds a model, so that DeepSpeed casts nothing later."""
    return job.stage == 3 and (job.zero_init or run.fp32_adapter)


def start(run, job, seed):
    torch.manual_seed(seed)
    settings = config(run, job)
    building = contextlib.nullcontext()
    if uses_zero_init(run, job):
        building = deepspeed.zero.Init(config_dict_or_path=settings)
    model = Model(run, building)
    if run.optimizer == "Muon":
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return deepspeed.initialize(model=model, model_parameters=trained, config=settings)[0]
    optimizer = OPTIMIZERS[run.optimizer](groups_of(model, run))
    if run.optimizer == "schedule-free":
        in_train_mode(optimizer)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]


def draw(seed):
    """A run, the job that saves it, and the job that resumes it."""
    chance = random.Random(seed)
    run = Run(
        widths=tuple(chance.randint(3, 24) for _ in range(chance.randint(2, 4))),
        optimizer=chance.choice(list(OPTIMIZERS)),
        group_count=chance.randint(1, 3),
        seed=seed,
        frozen_share=chance.choice([0, 0, 0.4]),
        tied=chance.random() < 0.4,
        fp32_adapter=chance.random() < 0.25,
    )
    stages = [1, 2, 3] if run.optimizer == "Adafactor" else [0, 1, 2, 3]  # without ZeRO it is another algorithm
    source = Job(
        dp=chance.randint(1, 4),
        stage=chance.choice(stages),
        precision=chance.choice(["bf16", "bf16", "fp16", "fp32"]),
        sub_group_size=chance.choice([10**9, 150]),
    )
    if source.stage in (1, 2):
        source = replace(source, round_robin=chance.random() < 0.3, aligned=chance.random() < 0.3)
    target = replace(source, dp=chance.randint(1, 4), stage=chance.choice(stages))
    target = replace(target, sub_group_size=chance.choice([10**9, 150]))
    if source.precision != "fp32" and chance.random() < 0.25:
        target = replace(target, precision="fp16" if source.precision == "bf16" else "bf16")
    if source.stage > 0 and target.stage > 0 and chance.random() < 0.2:
        source, target = replace(source, offload=True), replace(target, offload=True)
    elif source.stage == 1 and source.precision == target.precision == "bf16" and chance.random() < 0.5:
        source = replace(source, fp32_accumulation=True, round_robin=False, aligned=False)
        target = replace(target, fp32_accumulation=target.stage == 1, round_robin=False, aligned=False)
    zero_init = chance.random() < 0.4
    return run, replace(source, zero_init=zero_init), replace(target, zero_init=zero_init)
