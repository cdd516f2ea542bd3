"""Trains, saves and resumes a tiny transformers model under FSDP, DeepSpeed or neither, with the real libraries.

A job takes 3 AdamW steps, saves, records its live state and takes 4 more steps. Every step has the same 12 sequences at
any world size from 1 to 4. This program reads one request from each line of its input, and forks the ranks for it, so
that the libraries are imported once. support/backends.py is the other end.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.metadata
import json
import os
import re
import sys
import traceback
import types

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", DS_ACCELERATOR="cpu")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

SAVED_STEP, LAST_STEP, GLOBAL_BATCH, LENGTH = 3, 7, 12, 9
LR, WEIGHT_DECAY = 0.01, 0.1
MOMENTS = ("exp_avg", "exp_avg_sq")
SIZES = {
    "vocab_size": 53,
    "hidden_size": 16,
    "intermediate_size": 23,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "use_cache": False,
}
SAVE_PATHS = {
    "torch": "checkpoint",
    "trainer": "checkpoint/checkpoint-3",
    "accelerate": "checkpoint",
    "lightning": "checkpoint/step3.ckpt",
}


@dataclasses.dataclass
class Settings:
    writer: str = "torch"  # a key of SAVE_PATHS
    world: int = 2
    fsdp: int = 2  # the FSDP version; 0 for one process, DDP or DeepSpeed
    precision: str = "fp32"  # or "bf16-mixed" (fp32 parameters), or "bf16" (parameters and moments too)
    model_type: str = "llama"
    sizes: dict = dataclasses.field(default_factory=dict)  # changes to SIZES
    seed: int = 0
    frozen: str = ""  # parameters whose names start with this are not trained
    buffer: bool = False  # add a persistent int64 buffer
    unused: bool = False  # add a trainable parameter that never gets a gradient
    compiled: bool = False  # wrap each layer's MLP in torch.compile
    recomputed: bool = False  # wrap each layer's MLP in checkpoint_wrapper
    two_groups: bool = False  # vectors get no weight decay and twice the learning rate. Not for Trainer and Accelerate
    steps_by_process: bool = False  # Accelerate's default for its scheduler
    # Writer "torch" only.
    tp: int = 1
    replicas: int = 1  # above 1 for HSDP
    scheduler: bool = False  # also save a scheduler and the step number
    keys: str = "model,optimizer"  # where the two state dicts go; a dot nests them
    threads: int = 1  # files per rank
    # Writers "trainer" and "accelerate" only.
    state_dict_type: str = "SHARDED_STATE_DICT"
    zero_stage: int = 0  # above 0, the job runs under DeepSpeed
    deepspeed_config: dict = dataclasses.field(default_factory=dict)  # further sections
    original_parameters: bool = True  # FSDP1's use_orig_params
    lora: bool = False
    seed_of_resumed: int = 1


def inner_optimizer(optimizer, settings):
    """torch's own, from inside those of Accelerate and DeepSpeed."""
    while hasattr(optimizer, "optimizer"):
        if hasattr(optimizer, "_lazy_init_hp_params_optimizer_state") and settings.zero_stage < 3:
            optimizer._hp_optimizer_states_linked = False  # point each parameter at its part of the current moments
            optimizer._lazy_init_hp_params_optimizer_state()
        optimizer = optimizer.optimizer
    return optimizer


def deepspeed_config(settings):
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # it would need a compiler
    return {
        "zero_optimization": {"stage": settings.zero_stage, "reduce_bucket_size": 5000},
        "train_micro_batch_size_per_gpu": GLOBAL_BATCH // settings.world,
        "bf16": {"enabled": settings.precision != "fp32"},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,
        **settings.deepspeed_config,
    }


def clean(name):
    return re.sub(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.", "", name)


def join_ranks(tensor):
    """Every rank's flat piece of an FSDP1 tensor, end to end. A rank that has none passes None."""
    pieces = [None] * dist.get_world_size()
    dist.all_gather_object(pieces, None if tensor is None else tensor.detach().flatten().clone())
    pieces = [piece for piece in pieces if piece is not None]
    assert pieces, "the optimizer has no state for a trained parameter on any rank"
    return torch.cat(pieces)


class Job:
    """One rank's part in a run: the model and data it starts from, and what it observed."""

    def __init__(self, settings, config, source=None):
        self.settings, self.config, self.source = settings, config, source
        self.path = source or SAVE_PATHS[settings.writer]
        generator = torch.Generator().manual_seed(settings.seed)
        self.tokens = torch.randint(config.vocab_size, (LAST_STEP + 1, GLOBAL_BATCH, LENGTH), generator=generator)
        self.losses, self.state, self.facts = {}, {}, {}

    def build(self):
        """The unwrapped model. A resumed job starts from other weights, so a load that does nothing shows."""
        torch.manual_seed(self.settings.seed + bool(self.source) * self.settings.seed_of_resumed)
        dtype = torch.bfloat16 if self.settings.precision == "bf16" else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=dtype)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                torch.nn.init.normal_(parameter, 1, 0.1)
            parameter.requires_grad_(not (self.settings.frozen and name.startswith(self.settings.frozen)))
        if self.settings.buffer:
            model.register_buffer("calibration", torch.randint(1000, (5,)))
        if self.settings.unused:
            model.pooler = torch.nn.Linear(3, 5, bias=False)
        if self.settings.compiled:
            for layer in model.model.layers:
                layer.mlp = torch.compile(layer.mlp, backend="eager")
        if self.settings.recomputed:
            for layer in model.model.layers:
                layer.mlp = checkpoint_wrapper(layer.mlp)
        if self.settings.lora:
            import peft

            torch.manual_seed(bool(self.source))
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
        return self.index(model)

    def index(self, model):
        """Remember shapes and ties before any wrapper hides them."""
        first = {id(parameter): clean(name) for name, parameter in model.named_parameters()}
        self.owners = {clean(name): first.get(id(value)) for name, value in model.state_dict(keep_vars=True).items()}
        self.shapes = {
            clean(name): getattr(parameter, "ds_shape", parameter.shape) for name, parameter in model.named_parameters()
        }
        return model

    def batch(self, step):
        tp = self.settings.tp
        return self.tokens[step].chunk(self.settings.world // tp)[int(os.environ["RANK"]) // tp]

    def record(self, step, loss):
        loss = loss.detach().double().clone()
        if dist.is_initialized():
            dist.all_reduce(loss)
        self.losses[step] = loss.item() / self.settings.world

    def whole_tensors(self, model, optimizer):
        """Yield (name, state, whole tensor) from the live parameters and optimizer, using no checkpoint code."""
        for name, parameter in model.named_parameters():
            name, states = clean(name), ("fp32", *MOMENTS) if parameter.requires_grad else ("frozen",)
            if name.startswith("pooler."):  # the unused one
                states = ("fp32",)
            for state in states:
                if self.settings.zero_stage:
                    yield name, state, deepspeed_tensor(parameter, state)
                    continue
                tensor = optimizer.state.get(parameter, {}).get(state) if state in MOMENTS else parameter
                if name.endswith("_flat_param"):
                    pieces = join_ranks(tensor)[: sum(parameter._numels)].split(parameter._numels)
                    for inner, piece in zip(parameter._fqns, pieces):
                        yield name.removesuffix("_flat_param") + clean(inner), state, piece
                elif self.settings.fsdp == 1:
                    yield name, state, join_ranks(tensor)
                else:
                    assert tensor is not None, f"the optimizer has no {state} for {name}"
                    yield name, state, tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    @torch.no_grad()
    def observe(self, model, optimizer, forward=None):
        """Record the state at the saved step, under the keys of truth.safetensors."""
        weights = {}
        optimizer = inner_optimizer(optimizer, self.settings)
        for name, state, tensor in self.whole_tensors(model, optimizer):
            tensor = tensor.detach().reshape(self.shapes[name])
            if state != "frozen":
                self.state[f"tp0/{name}/{state}"] = tensor.float().clone()
            if state not in MOMENTS:
                weights[name] = tensor
        buffers = {clean(name): buffer for name, buffer in model.named_buffers()}
        for name, owner in self.owners.items():
            self.state[f"module/{name}"] = (weights[owner] if owner else buffers[name]).clone()
        unused = {0} if self.settings.unused else set()
        self.facts["adam_steps"] = sorted({int(state["step"]) for state in optimizer.state.values() if state} - unused)
        self.facts["param_groups"] = [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in optimizer.param_groups
        ]
        if not self.source:
            self.state["probe/input_ids"] = ids = self.tokens[0, :2, :7].clone()
            self.state["probe/logits"] = (forward(ids) if forward else model(ids).logits).float().clone()
            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def loop(self, model, optimizer, save, load, scheduler=None, backward=torch.Tensor.backward, forward=None):
        """The training loop of the writers that have none of their own."""

        def train(steps):
            for step in steps:
                ids = self.batch(step)
                logits = forward(ids) if forward else model(ids).logits
                loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())
                backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                if scheduler:
                    scheduler.step()
                self.record(step, loss)

        if self.source:
            load()
        else:
            train(range(1, SAVED_STEP + 1))
            save()
        self.observe(model, getattr(optimizer, "optimizers", [optimizer])[0], forward)
        train(range(SAVED_STEP + 1, LAST_STEP + 1))


def shard(model, mesh, precision):
    policy = (
        MixedPrecisionPolicy(torch.bfloat16, torch.float32) if precision == "bf16-mixed" else MixedPrecisionPolicy()
    )
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def wrap_fsdp1(model, **options):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def adam(model, settings):
    groups = [{"params": list(model.parameters())}]  # frozen ones too: they are listed, and have no state
    if settings.two_groups:
        groups = [
            {"params": [p for p in model.parameters() if p.ndim > 1]},
            {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0, "lr": 2 * LR},
        ]
    return torch.optim.AdamW(groups, lr=LR, weight_decay=WEIGHT_DECAY)


def decay(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)


def run_engine(job, model, optimizer, scheduler):
    import deepspeed

    config = deepspeed_config(job.settings)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)

    def load():
        assert engine.load_checkpoint(job.path)[0] and engine.global_steps == SAVED_STEP

    stepper = types.SimpleNamespace(step=engine.step, zero_grad=lambda: None, optimizer=engine.optimizer)
    save = functools.partial(engine.save_checkpoint, job.path)
    job.loop(model, stepper, save, load, backward=engine.backward, forward=lambda ids: engine(ids).logits)


def run_unwrapped(job, model, optimizer, scheduler):
    def load():
        model.load_state_dict(torch.load(f"{job.path}/pytorch_model.bin"))
        optimizer.load_state_dict(torch.load(f"{job.path}/optimizer.pt"))
        if scheduler:
            scheduler.load_state_dict(torch.load(f"{job.path}/scheduler.pt"))

    job.loop(model, optimizer, None, load, scheduler)


def run_torch(job):
    settings, model = job.settings, job.build()
    if settings.fsdp == 0:
        pass
    elif settings.fsdp == 1:
        model = wrap_fsdp1(model, use_orig_params=settings.original_parameters)
    elif settings.tp > 1:
        mesh = init_device_mesh("cpu", (settings.world // settings.tp, settings.tp), mesh_dim_names=("dp", "tp"))
        columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
        for layer in model.model.layers:
            plan = {name: ColwiseParallel() for name in columns}
            plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
            parallelize_module(layer, mesh["tp"], plan)
        shard(model, mesh["dp"], settings.precision)
    elif settings.replicas > 1:
        shape = (settings.replicas, settings.world // settings.replicas)
        shard(model, init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")), settings.precision)
    else:
        shard(model, init_device_mesh("cpu", (settings.world,)), settings.precision)

    optimizer = adam(model, settings)
    scheduler = decay(optimizer) if settings.scheduler else None
    if settings.zero_stage:
        return run_engine(job, model, optimizer, scheduler)
    if not settings.fsdp:
        return run_unwrapped(job, model, optimizer, scheduler)
    paths = [key.split(".") for key in settings.keys.split(",")]

    def collect():
        state = {"scheduler": scheduler, "step": SAVED_STEP} if scheduler else {}
        for (*parents, last), value in zip(paths, get_state_dict(model, optimizer)):
            functools.reduce(lambda node, key: node.setdefault(key, {}), parents, state)[last] = value
        return state

    def save():
        dcp.save(collect(), storage_writer=dcp.FileSystemWriter(job.path, thread_count=settings.threads))

    def load():
        dcp.load(state := collect(), checkpoint_id=job.path)
        weights, moments = (functools.reduce(dict.get, path, state) for path in paths)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    job.loop(model, optimizer, save, load, scheduler)


def let_accelerate_shard_on_cpu(job):
    """accelerate turns FSDP and DeepSpeed on only where it finds several accelerators."""
    from accelerate import DistributedType, PartialState

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.wait_for_everyone = lambda _: dist.barrier()
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def deepspeed_tensor(parameter, state):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if state == "frozen":
        with importlib.import_module("deepspeed").zero.GatheredParameters(parameter):
            return parameter.clone()
    return safe_get_full_fp32_param(parameter) if state == "fp32" else safe_get_full_optimizer_state(parameter, state)


def run_trainer(job):
    settings, options = job.settings, {}
    if settings.zero_stage:
        automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
        options["deepspeed"] = deepspeed_config(settings) | dict.fromkeys(automatic, "auto")
    elif settings.fsdp:
        options["fsdp"] = True
        options["fsdp_config"] = {"version": settings.fsdp, "state_dict_type": settings.state_dict_type}
        if settings.fsdp == 1:
            options["fsdp_config"]["sync_module_states"] = False
            # FSDP1 frees or reuses a buffer once it has offloaded it, and on a CPU that made no copy.
            torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
            torch.Tensor.cpu = lambda tensor: tensor.clone()
    if options:
        let_accelerate_shard_on_cpu(job)
    arguments = transformers.TrainingArguments(
        output_dir="checkpoint",
        max_steps=LAST_STEP,
        per_device_train_batch_size=GLOBAL_BATCH // settings.world,
        train_sampling_strategy="sequential",
        learning_rate=LR,
        weight_decay=WEIGHT_DECAY,
        bf16=settings.precision == "bf16-mixed",
        use_cpu=not options,
        save_steps=SAVED_STEP,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to="none",
        **options,
    )

    def observe():
        job.observe(trainer.model, trainer.optimizer)

    class Observer(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            if job.source:
                observe()

        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == SAVED_STEP and not job.source

        def on_save(self, args, state, control, **kwargs):
            observe()

    class Trainer(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            job.record(self.state.global_step + 1, loss)
            return loss

    rows = [{"input_ids": ids, "labels": ids} for ids in job.tokens[1:].flatten(0, 1)]
    trainer = Trainer(job.build(), arguments, train_dataset=rows, callbacks=[Observer()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=job.source)


def run_accelerate(job):
    from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin

    settings, options = job.settings, {"cpu": True}
    if settings.zero_stage:
        let_accelerate_shard_on_cpu(job)
        config = deepspeed_config(settings) | {"gradient_accumulation_steps": 1}
        options = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config)}
    elif settings.fsdp:
        let_accelerate_shard_on_cpu(job)
        options = {
            "fsdp_plugin": FullyShardedDataParallelPlugin(
                fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type=settings.state_dict_type
            )
        }
    accelerator = Accelerator(step_scheduler_with_optimizer=settings.steps_by_process, **options)
    model = job.build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=WEIGHT_DECAY)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, decay(optimizer))
    save, load = (functools.partial(call, job.path) for call in (accelerator.save_state, accelerator.load_state))
    module = getattr(model, "module", model)
    job.loop(module, optimizer, save, load, scheduler, accelerator.backward, lambda ids: model(ids).logits)


def run_lightning(job):
    import lightning
    from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy

    strategy = "auto"
    if job.settings.zero_stage:
        # Lightning refuses DeepSpeed without CUDA, though nothing else in its strategy needs it.
        cpu = lightning.pytorch.accelerators.CPUAccelerator
        lightning.pytorch.strategies.deepspeed.CUDAAccelerator = cpu
        cpu.get_parallel_devices = staticmethod(lambda count: [torch.device("cpu", index) for index in range(count)])
        strategy = DeepSpeedStrategy(config=deepspeed_config(job.settings))
    elif job.settings.fsdp:
        strategy = ModelParallelStrategy(data_parallel_size=job.settings.world, tensor_parallel_size=1)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.build()

        def configure_model(self):
            if job.settings.fsdp:
                shard(self.model, self.device_mesh["data_parallel"], job.settings.precision)

        def configure_optimizers(self):
            optimizer = adam(self, job.settings)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay(optimizer), "interval": "step"}}

        def forward(self, ids):
            return self.model(ids)

        def training_step(self, _):
            ids = job.batch(self.global_step + 1)
            loss = self.model(ids, labels=ids).loss
            job.record(self.global_step + 1, loss)
            return loss

        def on_train_start(self):
            if job.source:
                job.observe(self, self.trainer.optimizers[0])

        def on_train_batch_end(self, *_):
            if self.global_step == SAVED_STEP and not job.source:
                self.trainer.save_checkpoint(job.path)
                job.observe(self, self.trainer.optimizers[0])

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=job.settings.world,
        strategy=strategy,
        max_steps=LAST_STEP,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    trainer.fit(job.index(Module()), torch.utils.data.DataLoader(range(100)), ckpt_path=job.source)


WRITERS = {"torch": run_torch, "trainer": run_trainer, "accelerate": run_accelerate, "lightning": run_lightning}


def rank_main(rank, job, folder):
    world = job.settings.world
    os.chdir(folder)
    os.environ["RANK"] = str(rank)
    if world > 1 or job.settings.fsdp or job.settings.zero_stage:
        os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world)
    WRITERS[job.settings.writer](job)
    if rank == 0:
        torch.save({"losses": job.losses, "state": job.state, **job.facts}, "observed.pt")
    if dist.is_initialized():
        dist.barrier()


def launch(folder, settings, source):
    """Runs a job in a new folder, where it leaves its checkpoint, its config.json and what rank 0 has observed."""
    settings = Settings(**settings)
    config = transformers.AutoConfig.for_model(settings.model_type, **SIZES | settings.sizes)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    arguments = (Job(settings, config, source), folder)
    torch.multiprocessing.start_processes(rank_main, arguments, settings.world, start_method="fork")


def serve():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for module in ("transformers.trainer", "transformers.models.llama.modeling_llama", "deepspeed", "lightning"):
        importlib.import_module(module)
    for line in sys.stdin:
        try:
            launch(**json.loads(line))
            failure = None
        except Exception:
            failure = traceback.format_exc()
        print(json.dumps(failure), file=replies)


if __name__ == "__main__":
    serve()
