"""Experts at another EP, and stage 0's numbered entries in another topology. Real DeepSpeed saves and resumes each."""

import re
from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import TiedLayerSpec
from deepspeed.utils import groups, safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import load_file
from torch import nn

import megatron_ext
from support import plain
from support.world import job, once

pytestmark = pytest.mark.mpi

MOMENTS = ("exp_avg", "exp_avg_sq")
ADAM = {"type": "AdamW", "params": {"lr": 0.01, "betas": [0.9, 0.95], "torch_adam": True}}
SIZES = {"vocab_size": 37, "hidden_size": 8, "intermediate_size": 7, "num_hidden_layers": 2, "use_cache": False}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2}
LATENT = {"q_lora_rank": 4, "kv_lora_rank": 4, "qk_rope_head_dim": 2, "qk_nope_head_dim": 2, "v_head_dim": 4}
DEEPSEEK = {"n_routed_experts": 4, "moe_intermediate_size": 5, "first_k_dense_replace": 1, **LATENT}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 5, "shared_expert_intermediate_size": 6},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 5},
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": {**DEEPSEEK, "n_group": 2, "topk_group": 1},
}


def refusal(command, *paths, **options):
    def refused():
        with pytest.raises(megatron_ext.CheckpointError) as error:
            command(*paths, **options)
        assert not paths[-1].exists()
        return str(error.value)

    return once(refused)


def loss_of(output, labels):
    return F.cross_entropy(getattr(output, "logits", output).float().flatten(0, 1), labels.flatten())


def train(engine, steps):
    losses = []
    for _ in range(steps):
        if isinstance(engine, deepspeed.PipelineEngine):
            ids = plain.batch(engine.global_steps).chunk(engine.dp_world_size)[engine.grid.get_data_parallel_rank()]
            losses.append(float(engine.train_batch(iter([(ids[:, :-1].contiguous(), ids[:, 1:].contiguous())]))))
            continue
        ids = plain.own_batch(engine.global_steps)
        engine.backward(loss := loss_of(engine(ids[:, :-1]), ids[:, 1:]))
        engine.step()
        losses.append(plain.mean(loss))
    return losses


def states_of(engine, parameter):
    if not parameter.requires_grad:
        with deepspeed.zero.GatheredParameters([parameter]):
            return {"frozen": parameter.detach().clone()}
    if engine.zero_optimization():
        moments = {state: safe_get_full_optimizer_state(parameter, state) for state in MOMENTS}
        return {"fp32": safe_get_full_fp32_param(parameter), **moments}
    master = parameter
    if hasattr(engine.optimizer, "fp32_groups"):
        pairs = zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups)
        (master,) = [m for weights, masters in pairs for w, m in zip(weights, masters) if w is parameter]
    return {"fp32": master, **{state: engine.optimizer.state[master][state] for state in MOMENTS}}


def live_state(engine):
    """This rank's masters and moments. Each expert has its own entry, under its number in the whole model."""
    if getattr(engine.optimizer, "_hp_optimizer_states_linked", False):  # it links them before all groups have any
        engine.optimizer._relink_hp_params_optimizer_state()
    found = {}
    for name, parameter in engine.module.named_parameters():
        if 0 in getattr(parameter, "ds_shape", parameter.shape):
            continue
        ep = groups._get_expert_parallel_world_size(parameter.group_name) if ".experts." in name else 1
        first = groups._get_expert_parallel_rank(parameter.group_name) * 4 // ep if ep > 1 else 0
        for state, tensor in states_of(engine, parameter).items():
            if numbered := re.fullmatch(r"(.*deepspeed_experts\.)(\d+)(.*)", name):
                found[f"{numbered[1]}{first + int(numbered[2])}{numbered[3]}", state] = tensor.tolist()
            elif ".experts." in name:
                found |= {(f"{name}.{first + n}", state): matrix.tolist() for n, matrix in enumerate(tensor)}
            else:
                found[name, state] = tensor.tolist()
    return found


def saving(start, folder):
    torch.manual_seed(0)
    engine = start()
    train(engine, 2)
    engine.save_checkpoint(folder)
    return live_state(engine), train(engine, 2)


def loading(start, folder):
    torch.manual_seed(1)
    engine = start()
    engine.load_checkpoint(folder)
    return live_state(engine), train(engine, 2)


def run(size, function, start, folder):
    """The state of all ranks together, and the losses that follow."""
    results = job(size, function, start, folder)
    return {key: value for state, _ in results for key, value in state.items()}, results[0][1]


def assert_resumes(expected, size, start, folder, tolerance):
    assert once(lambda: megatron_ext.verify(folder).problems) == []
    state, losses = run(size, loading, start, folder)
    assert state.keys() == expected[0].keys()
    assert [key for key in state if state[key] != expected[0][key]] == []
    assert losses == pytest.approx(expected[1], abs=tolerance)


def reshape(source, target, **options):
    once(lambda: megatron_ext.reshape(source, target, **options) and None)


# AutoEP


def autoep(ep, stage, precision="bf16", family="mixtral", optimizer=None, **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES, **HEADS, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    preset = family.replace("qwen2", "qwen3")
    settings["expert_parallel"] = {"enabled": True, "autoep_size": ep, "preset_model": preset, "use_grouped_mm": False}
    if optimizer:
        given = {"optimizer": optimizer(model)}
    else:
        given = {"model_parameters": list(model.parameters())}
        settings["optimizer"] = ADAM
    return deepspeed.initialize(model=model, config=plain.config(stage, precision, **settings), **given)[0]


def test_autoep_goes_through_every_stage(folder):
    settings = {"zero": {"sub_group_size": 100}}
    expected = run(4, saving, partial(autoep, 2, 3, **settings), folder / "saved")
    source = folder / "saved"
    for dp, ep, stage in ((4, 2, 2), (1, 1, 0), (4, 4, 3)):
        target = folder / f"stage{stage}"
        reshape(source, target, dp=dp, ep=ep, zero_stage=stage)
        assert_resumes(expected, dp, partial(autoep, ep, stage, **settings), target, 0.02)
        source = target

    once(megatron_ext.export, folder / "saved", folder / "weights", dtype="float32")
    stack = load_file(folder / "weights/model.safetensors")["model.layers.1.mlp.experts.w2"]
    assert stack.tolist() == [expected[0][f"model.layers.1.mlp.experts.w2.{n}", "fp32"] for n in range(4)]
    assert "Choose --ep 1 or 2" in refusal(megatron_ext.reshape, source, folder / "no", dp=6, ep=3)
    assert "AutoEP is not written as a universal" in refusal(megatron_ext.to_universal, source, folder / "no")
    assert "no place for frozen experts" in refusal(megatron_ext.edit, source, folder / "no", freeze=".*w1")


def test_autoep_keeps_the_groups_that_hold_experts_among_the_rest(folder):
    start = partial(autoep, stage=3, precision="fp32", optimizer=plain.adam)
    expected = run(2, saving, partial(start, 2), folder / "old")
    reshape(folder / "old", folder / "new", dp=3, ep=1)
    assert_resumes(expected, 3, partial(start, 1), folder / "new", 1e-4)
    assert "not marked 'moe'" in refusal(megatron_ext.reshape, folder / "old", folder / "no", zero_stage=2)


def test_routers_in_fp32_need_their_order_to_leave_stage_3(folder):
    def saved_with_order():
        engine = autoep(1, 3, family="deepseek_v3")
        train(engine, 2)
        engine.save_checkpoint(folder / "old")
        names = [name for name, _ in engine.module.named_parameters() if ".experts." not in name]
        (folder / "rules.toml").write_text(f"groups = [{sorted(names, key=lambda name: 'router' in name)}]")
        return live_state(engine), train(engine, 2)

    (expected,) = job(1, saved_with_order)
    assert "hides their place" in refusal(megatron_ext.reshape, folder / "old", folder / "new", zero_stage=2)
    reshape(folder / "old", folder / "new", zero_stage=2, rules=folder / "rules.toml")
    assert_resumes(expected, 1, partial(autoep, 1, 2, family="deepseek_v3"), folder / "new", 0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_computes_the_logits_of_an_exported_autoep_model(family, folder):
    def saved_logits():
        engine = autoep(1, 0, "fp32", family)
        train(engine, 1)
        engine.save_checkpoint(folder / "save")
        engine.module.config.save_pretrained(folder / "save")
        return engine(plain.batch(9)).logits.detach()

    def exported_logits():
        megatron_ext.export(folder / "save", folder / "hf", format="hf", dtype="float32")
        options = {"output_loading_info": True, "experts_implementation": "eager"}
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf", **options)
        assert not any(report.values())
        return model(plain.batch(9)).logits.detach()

    torch.testing.assert_close(job(1, saved_logits)[0], once(exported_logits), atol=1e-4, rtol=0)


# deepspeed.moe


class Mixture(nn.Module):
    def __init__(self, ep):
        super().__init__()
        expert = nn.Sequential(nn.Linear(8, 11), nn.GELU(), nn.Linear(11, 8))
        self.norm = nn.LayerNorm(8)
        self.mlp = MoE(8, expert, num_experts=4, ep_size=ep, drop_tokens=False, use_rts=False)
        with torch.random.fork_rng(), torch.no_grad():  # they start as copies of one another
            torch.manual_seed(1 + dist.get_rank() % ep)
            for parameter in self.mlp.deepspeed_moe.experts.parameters():
                parameter.add_(torch.randn_like(parameter) / 10)

    def forward(self, x):
        return x + self.mlp(self.norm(x))[0]


def moe(ep, stage, precision, size=178956971, by_kind=True):
    model = nn.Sequential(nn.Embedding(37, 8), Mixture(ep), Mixture(ep), nn.Linear(8, 37, bias=False))
    dense = [{"params": list(model.parameters()), "name": "all"}]
    if by_kind:
        dense = [{"params": [p for p in model.parameters() if p.ndim == n], "name": str(n)} for n in (2, 1)]
    optimizer = torch.optim.AdamW(split_params_into_different_moe_groups_for_optimizer(dense, size), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    config = plain.config(stage, precision)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def test_numbered_entries_of_experts_move_to_another_ep(folder):
    expected = run(2, saving, partial(moe, 2, 0, "fp32"), folder / "old")
    reshape(folder / "old", folder / "new", ep=1)
    assert_resumes(expected, 2, partial(moe, 1, 0, "fp32"), folder / "new", 1e-4)


def test_a_group_size_that_the_save_leaves_open_is_asked_for(folder):
    start = partial(moe, stage=2, precision="fp32", size=700, by_kind=False)
    expected = run(2, saving, partial(start, 2), folder / "old")
    message = refusal(megatron_ext.reshape, folder / "old", folder / "no", ep=1)
    assert "from 684 to 771" in message and "--expert-group-size" in message
    reshape(folder / "old", folder / "new", ep=1, expert_group_size=700)
    assert_resumes(expected, 2, partial(start, 1), folder / "new", 1e-4)


# Custom pipelines


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.down = nn.Linear(8, inner), nn.Linear(inner, 8)
        self.nothing, self.no_rows = nn.Parameter(torch.zeros(0)), nn.Parameter(torch.zeros(0, 8))
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


def pipeline(pp, stage=0, blocks=2, inner=11, frozen=(), optimizer=plain.adam):
    layers = [nn.Embedding(37, 8), *(Block(inner) for _ in range(blocks)), nn.Linear(8, 37, bias=False)]
    for index in frozen:
        layers[index].requires_grad_(False)
    model = deepspeed.PipelineModule(layers, pp, loss_fn=loss_of, partition_method="uniform")
    batch = plain.GLOBAL_BATCH * pp // dist.get_world_size()
    config = plain.config(stage, "fp32", train_micro_batch_size_per_gpu=batch)
    return deepspeed.initialize(model=model, optimizer=optimizer(model), config=config)[0]


@pytest.mark.parametrize("frozen", [(), (0,)])
def test_a_custom_pipeline_at_stage_0_moves_to_another_pp(frozen, folder):
    expected = run(2, saving, partial(pipeline, 2, frozen=frozen), folder / "old")
    reshape(folder / "old", folder / "new", pp=1, dp=2)
    assert_resumes(expected, 2, partial(pipeline, 1, frozen=frozen), folder / "new", 1e-5)


def test_empty_parameters_leave_the_optimizer_under_zero_and_come_back(folder):
    expected = run(1, saving, partial(pipeline, 1), folder / "old")
    reshape(folder / "old", folder / "one", zero_stage=1, accept_loss="unknown-layout")
    assert_resumes(expected, 1, partial(pipeline, 1, stage=1), folder / "one", 1e-5)
    reshape(folder / "one", folder / "zero", zero_stage=0, pipeline_parts=[0, 2, 4])
    assert_resumes(expected, 2, partial(pipeline, 2), folder / "zero", 1e-5)


def tied_pipeline():
    tied = partial(TiedLayerSpec, "embed", nn.Embedding, 37, 8)
    layers = [tied(), Block(11), Block(11), tied(forward_fn=lambda embed, x: F.linear(x, embed.weight))]
    model = deepspeed.PipelineModule(layers, 2, loss_fn=loss_of, partition_method="uniform")
    config = plain.config(0, "fp32", train_micro_batch_size_per_gpu=plain.GLOBAL_BATCH)
    return deepspeed.initialize(model=model, optimizer=plain.adam(model), config=config)[0]


def test_tied_layers_at_stage_0_are_refused_by_name(folder):
    job(2, saving, tied_pipeline, folder / "old")
    assert "This pipeline has tied layers" in refusal(megatron_ext.reshape, folder / "old", folder / "new", pp=1)


def sorted_by_name(model):
    return torch.optim.AdamW([parameter for _, parameter in sorted(model.named_parameters())], lr=0.01)


def square_pipeline(pp):
    """Sorted by name, its entries have the shapes that they have in the model's order."""
    layers = [nn.Embedding(37, 37), *(nn.Linear(37, 37, bias=False) for _ in range(11))]
    model = deepspeed.PipelineModule(layers, pp, loss_fn=loss_of, partition_method="uniform")
    config = plain.config(0, "fp32", train_micro_batch_size_per_gpu=plain.GLOBAL_BATCH)
    return deepspeed.initialize(model=model, optimizer=sorted_by_name(model), config=config)[0]


def test_entries_that_may_be_sorted_by_name_need_their_order(folder):
    expected = run(2, saving, partial(square_pipeline, 2), folder / "old")
    message = refusal(megatron_ext.reshape, folder / "old", folder / "new", pp=1)
    assert "have one shape" in message and "--accept-loss unknown-layout" in message
    names = sorted(f"{layer}.weight" for layer in range(12))
    once((folder / "rules.toml").write_text, f"groups = [{names}]")
    reshape(folder / "old", folder / "new", pp=1, rules=folder / "rules.toml")
    assert_resumes(expected, 1, partial(square_pipeline, 1), folder / "new", 1e-5)
