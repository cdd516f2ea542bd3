"""Our universal checkpoints in DeepSpeed's own loader: right, or stopped."""

import argparse

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.checkpoint import ds_to_universal
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn

import megatron_ext
from megatron_ext import CheckpointError
from support import corpus, models, plain, reference
from support.megatron import GLOBAL_BATCH, Trainer, advised_config
from support.world import FusedAdam, job, once

pytestmark = pytest.mark.mpi
UNIVERSAL = {"checkpoint": {"load_universal": True}}


def refusal(source, target, **options):
    with pytest.raises(CheckpointError) as raised:
        megatron_ext.to_universal(source, target, **options)
    assert not target.exists()
    return str(raised.value)


class Small(nn.Module):
    """Its temperature is a scalar, unless a shape is given."""

    def __init__(self, shape=()):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(37, 13), plain.Block(), nn.Linear(13, 37)
        self.temperature = nn.Parameter(torch.full(shape, 1.5))

    def forward(self, ids):
        logits = self.head(self.block(self.embed(ids[:, :-1]))) * self.temperature
        return F.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten())


def two_groups(make=torch.optim.AdamW, second=None, **options):
    def optimizer(model):
        parameters = list(model.parameters())
        groups = [{"params": parameters[:3]}, {"params": parameters[3:], "weight_decay": 0.0, **(second or {})}]
        return make(groups, lr=0.01, weight_decay=0.1, **options)

    return {"model": Small, "optimizer": optimizer, "scheduler": False}


def first_run(folder, stage, steps, **settings):
    engine = plain.start(stage, "fp32", **settings)
    plain.train(engine, steps)
    engine.save_checkpoint(folder)
    return plain.train(engine, 3)


def second_run(folder, stage, **settings):
    engine = plain.start(stage, "fp32", seed=1, **UNIVERSAL, **settings)
    engine.load_checkpoint(folder)
    return plain.train(engine, 3)


def follows(expected):
    return pytest.approx(expected, abs=plain.ACROSS_SIZES["fp32"])


@pytest.mark.parametrize(
    ("settings", "steps"),
    [(two_groups(fused=True), 2), (two_groups(fused=True), 0), (two_groups(FusedAdam), 0)],
    ids=["torch", "torch at step 0", "deepspeed at step 0"],
)
def test_two_groups_with_a_scalar_load_under_stages_2_and_3(settings, steps, folder):
    expected = job(1, first_run, folder / "old", 2, steps, **settings)[0]
    once(megatron_ext.to_universal, folder / "old", folder / "new/tag")
    for stage in (2, 3):
        assert job(2, second_run, folder / "new", stage, **settings)[0] == follows(expected), stage


@pytest.mark.parametrize(
    ("settings", "reason"),
    [(two_groups(), "one step tensor"), (two_groups(FusedAdam, {"lr": 0.1}), "its own lr")],
    ids=["step", "lr"],
)
def test_stage_3_stops_unless_its_loss_was_accepted(settings, reason, folder):
    expected = job(1, first_run, folder / "old", 2, 2, **settings)[0]
    result = once(megatron_ext.to_universal, folder / "old", folder / "new/tag")
    assert reason in " ".join(result.notes) and "stage 1 or 2," in " ".join(result.launch)
    assert job(1, second_run, folder / "new", 2, **settings)[0] == follows(expected)
    with pytest.raises(AssertionError, match=r"len\(self.ckpt_list\) > 0"):
        job(1, second_run, folder / "new", 3, **settings)
    once(megatron_ext.to_universal, folder / "old", folder / "accepted/tag", accept_loss="optimizer-state")
    assert job(1, second_run, folder / "accepted", 3, **settings)[0][0] == follows(expected[0])


def test_a_lost_amsgrad_maximum_is_refused_or_restarted(folder):
    settings = two_groups(amsgrad=True) | {"model": lambda: Small((1,))}  # DeepSpeed's converter takes no scalar
    expected = job(1, first_run, folder / "old", 2, 1, **settings)[0]

    def convert():
        arguments = argparse.Namespace(
            **{"input_folder": str(corpus.tag_folder(folder / "old")), "output_folder": str(folder / "upstream/tag")},
            **{"num_extract_workers": 1, "num_merge_workers": 1, "keep_temp_folder": False},
            **{"strict": True, "inject_missing_state": False},
        )
        ds_to_universal.main(arguments)
        with pytest.raises(CheckpointError, match=r"dropped max_exp_avg_sq.*--accept-loss optimizer-state"):
            megatron_ext.reshape(folder / "upstream", folder / "new")
        megatron_ext.reshape(folder / "upstream", folder / "new", accept_loss="optimizer-state")

    def resume():
        engine = plain.start(2, "fp32", seed=1, **settings)
        engine.load_checkpoint(folder / "new")
        return plain.train(engine, 3)

    once(convert)
    assert job(1, resume)[0] == follows(expected)  # after one step, the maximum is the second moment


class WithExperts(Small):
    def __init__(self, ep):
        super().__init__()
        self.moe = MoE(13, plain.Block(), num_experts=4, ep_size=ep, drop_tokens=False, use_rts=False)
        self.block.register_forward_hook(lambda module, given, x: self.moe(x)[0])


def with_experts(ep):
    def optimizer(model):
        groups = [{"params": list(model.parameters()), "name": "all"}]
        return torch.optim.AdamW(split_params_into_different_moe_groups_for_optimizer(groups), lr=0.01)

    return {"model": lambda: WithExperts(ep), "optimizer": optimizer}


def test_experts_load_at_the_named_degree_and_at_no_other(folder):
    expected = job(2, first_run, folder / "old", 2, 2, **with_experts(2))[0]
    assert "--ep 1, 2 or 4" in once(refusal, folder / "old", folder / "unnamed")
    for ep, other in ((1, 2), (2, 1)):
        once(megatron_ext.to_universal, folder / "old", folder / f"ep{ep}/tag", ep=ep)
        assert job(2, second_run, folder / f"ep{ep}", 2, **with_experts(ep))[0] == follows(expected), ep
        with pytest.raises(AssertionError, match=r"not divisible by ep_size|deepspeed_experts\..*full param numel"):
            job(2, second_run, folder / f"ep{ep}", 2, **with_experts(other))


def summed_bias(folder, name, shape):
    """What the loader gives a TP rank of a pipeline with that one parameter."""

    def layer():
        module = nn.Module()
        module.attention = nn.Module()
        module.attention.dense = nn.Linear(1, *shape)
        del module.attention.dense.weight
        return module

    topology = PipeModelDataParallelTopology(num_pp=1, num_mp=dist.get_world_size(), num_dp=1)
    module = PipelineModule([nn.Identity(), nn.Identity(), layer()], topology=topology, partition_method="uniform")
    config = plain.config(1, "fp16", train_micro_batch_size_per_gpu=plain.GLOBAL_BATCH, **UNIVERSAL)
    engine = deepspeed.initialize(model=module, optimizer=FusedAdam(module.parameters()), config=config)[0]
    engine.load_checkpoint(folder)
    bias = module.get_parameter(name)
    return safe_get_full_fp32_param(bias), safe_get_full_optimizer_state(bias, "exp_avg")


def test_summed_biases_add_up_at_the_named_degree(folder):
    name, truth = "2.attention.dense.bias", reference.true_states(corpus.NEOX)
    assert "Name the job's with --tp" in once(refusal, corpus.NEOX.path, folder / "unnamed")
    once(megatron_ext.to_universal, corpus.NEOX.path, folder / "tag", tp=2)
    masters, moments = zip(*job(2, summed_bias, folder, name, truth[name, "fp32"].shape))
    assert reference.same(sum(masters), truth[name, "fp32"])
    assert all(reference.same(moment, truth[name, "exp_avg"]) for moment in moments)


BATCH = torch.randint(models.TOKENS, (GLOBAL_BATCH, 13), generator=torch.Generator().manual_seed(0))


def gpt2_with_low_logits(folder):
    """As in the published model, all logits lie near -100, so that one zero row takes the whole softmax."""
    model = models.tiny("gpt2")
    with torch.no_grad():
        model.transformer.wte.weight[:, 0] = 5
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, -20
    model.save_pretrained(folder)
    return float(F.cross_entropy(models.logits(model, BATCH[:, :-1]).flatten(0, 1), BATCH[:, 1:].flatten()))


def first_loss(*flags, result):
    blocked = any("layout is blocked" in line for line in result.launch)
    settings = {"bigscience": False, "three_groups": False, "optimizer": "deepspeed", "blocked": blocked}
    trainer = Trainer(flags, **settings, tokens=models.TOKENS, config=advised_config(result))
    trainer.load()
    return trainer.train([BATCH])[0]


def test_a_gpt2_keeps_its_loss_or_does_not_load(folder):
    expected = once(gpt2_with_low_logits, folder / "model")
    imported = once(megatron_ext.import_model, folder / "model", folder / "old", padded_vocab_size=200, zero_stage=1)
    launch = (*imported.flags, "--tensor-model-parallel-size", 2)
    for name, options in {"any": {}, "named": {"tp": 2}, "trimmed": {"tp": 2, "trim_vocab": True}}.items():
        result = once(megatron_ext.to_universal, folder / "old", folder / name / "tag", **options)
        found = job(2, first_loss, *launch, *result.flags, result=result)[0]
        assert found == pytest.approx(expected, abs=3 / models.TOKENS), name  # at most 3 mean rows join the softmax
    with pytest.raises(AssertionError, match=r"word_embeddings\.weight.*full param numel"):
        job(2, first_loss, *launch, *result.flags, "--make-vocab-size-divisible-by", 128, result=result)


def pipeline(stages, layers, optimizer, **settings):
    torch.manual_seed(len(settings))
    module = PipelineModule(layers, stages, loss_fn=nn.MSELoss(), partition_method="uniform")
    config = plain.config(1, "fp32", train_micro_batch_size_per_gpu=plain.GLOBAL_BATCH, **settings)
    return deepspeed.initialize(model=module, optimizer=optimizer(module), config=config)[0]


def test_a_pipelines_buffer_is_refused(folder):
    layers = [LayerSpec(nn.Linear, 6, 6), LayerSpec(nn.BatchNorm1d, 6)]
    job(1, lambda: pipeline(1, layers, plain.adam).save_checkpoint(folder / "old"))
    message = once(refusal, folder / "old", folder / "tag")
    assert "1.running_mean" in message and "'reshape'" in message and "--accept-loss frozen-weights" in message


def test_stages_whose_groups_differ_keep_their_own_settings(folder):
    layers = [LayerSpec(nn.Linear, 6, 6), LayerSpec(nn.LayerNorm, 6)]  # the second stage has only the second group

    def settings(load):
        engine = pipeline(2, layers, plain.adam, **(UNIVERSAL if load else {}))
        engine.load_checkpoint(folder / "new") if load else engine.save_checkpoint(folder / "old")
        return plain.settings(engine), {name: tensor.tolist() for name, tensor in plain.weights(engine).items()}

    expected = job(2, settings, load=False)
    once(megatron_ext.to_universal, folder / "old", folder / "new/tag")
    assert job(2, settings, load=True) == expected
    optimizer = once(lambda: megatron_ext.inspect(folder / "new").optimizer)
    assert [group["weight_decay"] for group in optimizer["groups"]] == [0.1, 0.0]
