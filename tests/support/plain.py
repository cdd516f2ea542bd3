"""The corpus's plain model, with frozen, tied and odd-sized parameters and buffers, on a real DeepSpeed engine."""

import math

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

GLOBAL_BATCH = 12
# At stage 0, DeepSpeed 0.20.3 divides the gradients by a loss scale that it has not applied.
NO_LOSS_SCALE = {"fp16": {"enabled": True, "loss_scale": 1}}
PRECISIONS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.kernel = nn.Parameter(torch.ones(1)), nn.Parameter(0.3 * torch.randn(13, 1, 3))
        self.register_buffer("table", torch.randn(7))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("scratch", torch.zeros(3), persistent=False)

    def forward(self, x):
        self.calls += 1
        mixed = F.conv1d(F.pad(x.float().transpose(1, 2), (2, 0)), self.kernel.float(), groups=13).transpose(1, 2)
        return (x + self.scale * mixed + 0.1 * self.table.mean()).to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc1, self.fc2 = nn.LayerNorm(13), nn.Linear(13, 19), nn.Linear(19, 13)

    def forward(self, x):
        return x + self.fc2(F.gelu(self.fc1(self.norm(x))))


class Model(nn.Module):
    def __init__(self, frozen=("frozen_head",)):
        super().__init__()
        self.embed, self.gate, self.blocks = nn.Embedding(37, 13), Gate(), nn.Sequential(Block(), Block())
        self.frozen_head = nn.Sequential(nn.LayerNorm(13), nn.Linear(13, 5))
        self.value_head, self.lm_head = nn.Linear(13, 2), nn.Linear(13, 37, bias=False)
        self.embed.weight = self.lm_head.weight
        for name in frozen:
            self.get_submodule(name).requires_grad_(False)

    def forward(self, ids):
        """The loss, to which every parameter contributes."""
        x = self.blocks(self.gate(self.embed(ids[:, :-1])))
        heads = self.frozen_head(x).float().square().mean() + self.value_head(x).float().square().mean()
        return F.cross_entropy(self.lm_head(x).float().flatten(0, 1), ids[:, 1:].flatten()) + heads


def batch(step):
    return torch.randint(37, (GLOBAL_BATCH, 9), generator=torch.Generator().manual_seed(step))


def adam(model, lr=0.01, decay=0.1):
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices, vectors = (
        [p for p in trained if (len(getattr(p, "ds_shape", p.shape)) > 1) == wide] for wide in (True, False)
    )
    groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95))


def config(stage, precision, zero=None, **more):
    buckets = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000, "stage3_prefetch_bucket_size": 5000}
    return {
        "train_batch_size": GLOBAL_BATCH,
        "train_micro_batch_size_per_gpu": GLOBAL_BATCH // dist.get_world_size(),
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 20, **buckets, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 8},
        "bf16": {"enabled": precision == "bf16"},
        **more,
    }


def start(stage, precision="bf16", seed=0, model=Model, optimizer=adam, scheduler=True, **settings):
    torch.manual_seed(seed)
    module = model()
    if scheduler:
        warm_up = {"warmup_min_lr": 0.005, "warmup_max_lr": 0.01, "warmup_num_steps": 10}
        settings["scheduler"] = {"type": "WarmupLR", "params": warm_up}
    return deepspeed.initialize(model=module, optimizer=optimizer(module), config=config(stage, precision, **settings))[
        0
    ]


def own_batch(step):
    return batch(step).chunk(dist.get_world_size())[dist.get_rank()]


def mean(loss):
    dist.all_reduce(total := loss.detach().float().clone())
    return float(total) / dist.get_world_size()


@torch.no_grad()
def evaluate(engine, step=0):
    return mean(engine(own_batch(step)))


def train(engine, steps):
    """The losses. The engine's own count picks the batches."""
    losses = []
    for _ in range(steps):
        engine.backward(loss := engine(own_batch(engine.global_steps)))
        engine.step()
        losses.append(mean(loss))
    return losses


def train_in_torch(model, optimizer, steps):
    """The same in one process, with WarmupLR's rate as it stands after the steps before."""
    losses = []
    for step in steps:
        for group in optimizer.param_groups:
            group["lr"] = 0.005 * (1 + math.log10(max(1, step)))
        optimizer.zero_grad()
        (loss := model(batch(step))).backward()
        optimizer.step()
        losses.append(float(loss.detach()))
    return losses


def weights(engine):
    """What the forward pass uses, as DeepSpeed itself gathers it."""
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: tensor.detach().clone() for name, tensor in engine.module.state_dict().items()}


def settings(engine):
    return [(group["lr"], group["weight_decay"]) for group in engine.optimizer.param_groups]


def step_without_gradients(optimizer):
    """As DeepSpeed's 16-bit wrappers for stage 0 do when they start."""
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()


_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
_ENGINES = {
    **{f"stage {stage} {p}": (stage, p, {}) for stage in range(4) for p in PRECISIONS},
    "stage 0 fp16": (0, "fp16", NO_LOSS_SCALE),
    "BF16_Optimizer": (1, "bf16", {"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage 2 offload": (2, "fp16", {"zero": {**_OFFLOAD, "round_robin_gradients": True}}),
    "stage 3 offload": (3, "fp16", {"zero": {**_OFFLOAD, "offload_param": {"device": "cpu"}, "sub_group_size": 100}}),
}
EVERY_ENGINE = pytest.mark.parametrize(("stage", "precision", "settings"), _ENGINES.values(), ids=_ENGINES)
FROM_TORCH = {"fp32": 1e-5, "fp16": 3e-3, "bf16": 1e-2}  # how far a loss of about 5 may lie from fp32 torch's
# Another number of ranks rounds and adds up the gradients differently. Lost moments move the losses by over 0.02.
ACROSS_SIZES = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 5e-3}
