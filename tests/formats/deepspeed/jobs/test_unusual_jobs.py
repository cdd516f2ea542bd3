"""Jobs whose saves a plain copy of the tensors would get wrong. Each is resumed by DeepSpeed, or refused by name."""

import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import load_file
from torch import nn

import megatron_ext
from megatron_ext import training
from support import plain
from support.reference import assert_same
from support.world import FusedAdam, job, once

pytestmark = pytest.mark.mpi


def refusal(command, *paths, **options):
    def refused():
        with pytest.raises(megatron_ext.CheckpointError) as error:
            command(*paths, **options)
        assert not paths[-1].exists()
        return str(error.value)

    return once(refused)


def saving(folder, *args, client_state=dict, look=lambda engine: plain.train(engine, 4), save=None, **settings):
    engine = plain.start(*args, **settings)
    plain.train(engine, 3)
    engine.save_checkpoint(folder, client_state=client_state(), **(save or {}))
    return look(engine)


def loading(folder, *args, look=lambda engine: plain.train(engine, 4), **settings):
    engine = plain.start(*args, seed=1, **settings)
    engine.load_checkpoint(folder)
    return look(engine)


def optimizer_state(engine):
    trained = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
    masters = {(name, "fp32"): safe_get_full_fp32_param(p).clone() for name, p in trained.items()}
    states = [(name, state) for name in trained for state in ("exp_avg", "exp_avg_sq")]
    return masters | {
        (name, state): safe_get_full_optimizer_state(trained[name], state).clone() for name, state in states
    }


def sorted_by_name(model):
    return torch.optim.AdamW([p for _, p in sorted(model.named_parameters()) if p.requires_grad], lr=0.01)


class Alike(nn.Module):
    """Its parameters have one shape, and the order of their names is not the model's."""

    def __init__(self):
        super().__init__()
        self.c, self.a, self.b = (nn.Parameter(scale * torch.randn(37, 37)) for scale in (1, 0.1, 0.5))

    def forward(self, ids):
        return nn.functional.cross_entropy((self.c[ids[:, 0]] @ self.a @ self.b).float(), ids[:, 1])


def test_entries_without_names_need_their_order(folder):
    job_settings = {"model": Alike, "optimizer": sorted_by_name}
    expected = job(2, saving, folder / "old", 0, "fp32", **job_settings)[0]
    message = refusal(megatron_ext.reshape, folder / "old", folder / "new", zero_stage=2)
    assert "c, a, b have one shape" in message and "--accept-loss unknown-layout" in message
    assert "have one shape" in refusal(megatron_ext.edit, folder / "old", folder / "new", reset_moments="a")
    for groups, complaint in (('"a", "b", "cc"', "groups name cc"), ('"a", "b"', "groups do not fit")):
        once((folder / "rules.toml").write_text, f"groups = [[{groups}]]")
        assert complaint in refusal(megatron_ext.reshape, folder / "old", folder / "new", rules=folder / "rules.toml")
    once(megatron_ext.export, folder / "old", folder / "model")
    once(megatron_ext.reshape, folder / "old", folder / "same", dp=3)
    assert job(3, loading, folder / "same", 0, "fp32", **job_settings)[0] == pytest.approx(expected, abs=1e-5)
    assert "have one shape" in refusal(megatron_ext.reshape, folder / "same", folder / "new", zero_stage=2)
    once((folder / "rules.toml").write_text, 'groups = [["a", "b", "c"]]')
    once(megatron_ext.reshape, folder / "old", folder / "new", zero_stage=2, rules=folder / "rules.toml")
    assert job(2, loading, folder / "new", 2, "fp32", **job_settings)[0] == pytest.approx(expected, abs=1e-5)


def one_fused_group(model):
    return FusedAdam([p for p in model.parameters() if p.requires_grad], lr=0.01, betas=(0.9, 0.95))


def test_the_count_in_fused_adams_last_entry_is_the_whole_groups(folder):
    expected = job(2, saving, folder / "old", 0, "fp32", optimizer=one_fused_group)[0]
    for stage in (0, 1):
        once(megatron_ext.reshape, folder / "old", folder / str(stage), zero_stage=stage, accept_loss="unknown-layout")
        found = job(2, loading, folder / str(stage), stage, "fp32", optimizer=one_fused_group)[0]
        assert found == pytest.approx(expected, abs=plain.ACROSS_SIZES["fp32"])


def test_moments_from_two_loss_scales_are_refused(folder):
    doubling = {"fp16": {"enabled": True, "initial_scale_power": 2, "loss_scale_window": 1}}
    job(1, saving, folder / "old", 0, "fp16", optimizer=one_fused_group, **doubling)
    message = refusal(megatron_ext.reshape, folder / "old", folder / "new", zero_stage=1)
    assert "the scale changed lately" in message and "--accept-loss optimizer-state" in message
    once(megatron_ext.reshape, folder / "old", folder / "same", dp=2)
    once(megatron_ext.edit, folder / "old", folder / "afresh", zero_stage=1, reset_moments=True)


class Normalised(plain.Model):
    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(8)

    def forward(self, ids):
        return super().forward(ids) + self.statistics(ids[:, 1:].float()).sin().mean()


def running_mean(engine):
    return engine.module.statistics.running_mean.clone()


def loaded_in_job(folder, **options):
    engine = plain.start(3, "fp32", seed=1, model=Normalised)
    report = training.load_checkpoint(engine, folder, **options)
    return running_mean(engine), report.client_state["mine"]


def test_stage_3_ranks_keep_their_own_buffers_and_client_state(folder):
    settings = {"model": Normalised, "look": running_mean}
    own = job(2, saving, folder / "old", 3, "fp32", client_state=lambda: {"mine": dist.get_rank()}, **settings)
    assert not torch.equal(*own)
    once(megatron_ext.reshape, folder / "old", folder / "same")
    assert_same(*(dict(enumerate(means)) for means in (job(2, loading, folder / "same", 3, "fp32", **settings), own)))
    for rank, (mean, mine) in enumerate(job(2, loaded_in_job, folder / "old")):
        assert torch.equal(mean, own[rank]) and mine == rank
    for command, options in ((megatron_ext.reshape, {"dp": 3}), (megatron_ext.export, {})):
        message = refusal(command, folder / "old", folder / "new", **options)
        assert "between DP ranks" in message and "--replicas average" in message
    message = refusal(megatron_ext.reshape, folder / "old", folder / "new", dp=3, replicas="average")
    assert "'mine' differs between ranks" in message and "--accept-loss rank-state" in message
    once(megatron_ext.reshape, folder / "old", folder / "new", dp=3, replicas="average", accept_loss="rank-state")
    for mean in job(3, loading, folder / "new", 3, "fp32", **settings):
        assert torch.equal(mean, (own[0] + own[1]) / 2)
    once(megatron_ext.reshape, folder / "old", folder / "first", replicas="first")
    assert any("running_mean" in line for line in once(megatron_ext.diff, folder / "old", folder / "first").differences)


class Calibrated(nn.Linear):
    """With a quantised frozen weight, and extra state."""

    def __init__(self):
        super().__init__(13, 2)
        self.codes = nn.Parameter(torch.randint(256, (13,), dtype=torch.uint8), requires_grad=False)
        self.gain = torch.rand(2)

    def forward(self, x):
        return super().forward(x * (self.codes / 256).to(x.dtype)) * self.gain.to(x.dtype)

    def get_extra_state(self):
        return self.gain

    def set_extra_state(self, state):
        self.gain = state


def calibrated():
    model = plain.Model()
    model.value_head = Calibrated()
    return model


def test_quantised_weights_and_extra_state_go_to_stage_3_and_back(folder):
    expected = job(2, saving, folder / "2", 2, "fp32", model=calibrated)[0]
    for source, target, stage in (("2", "3", 3), ("3", "back", 2)):
        once(megatron_ext.reshape, folder / source, folder / target, zero_stage=stage, dp=3)
        found = job(3, loading, folder / target, stage, "fp32", model=calibrated)[0]
        assert found == pytest.approx(expected, abs=plain.ACROSS_SIZES["fp32"])


FP32_NORMS = {"data_types": {"keep_in_fp32_modules": ["blocks.*.norm"]}}


def one_group(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def test_a_group_of_two_dtypes_goes_to_stage_2_and_back(folder):
    settings = {"optimizer": one_group, "look": optimizer_state}
    expected = job(2, saving, folder / "3", 3, "bf16", **settings, **FP32_NORMS)[0]
    once(megatron_ext.reshape, folder / "3", folder / "2", zero_stage=2)

    def saved_again(engine):
        engine.save_checkpoint(folder / "again")
        return optimizer_state(engine)

    assert_same(job(2, loading, folder / "2", 2, "bf16", optimizer=one_group, look=saved_again)[0], expected)
    once(megatron_ext.reshape, folder / "again", folder / "back", zero_stage=3, dp=3, keep_fp32=r"blocks\.\d\.norm\..*")
    assert_same(job(3, loading, folder / "back", 3, "bf16", **settings, **FP32_NORMS)[0], expected)


def test_a_group_of_two_dtypes_in_an_order_of_its_own_is_refused(folder):
    job(2, saving, folder / "3", 3, "bf16", optimizer=sorted_by_name, **FP32_NORMS)
    assert "dtype by dtype" in refusal(megatron_ext.reshape, folder / "3", folder / "2", zero_stage=2)
    once(megatron_ext.reshape, folder / "3", folder / "wider", dp=3)


def without_value_head(model):
    named = model.named_parameters()
    return torch.optim.AdamW([p for name, p in named if p.requires_grad and "value_head" not in name], lr=0.01)


def test_stage_3_would_not_restore_a_parameter_that_is_neither_trained_nor_frozen(folder):
    job(1, saving, folder / "old", 2, "fp32", optimizer=without_value_head)
    message = refusal(megatron_ext.reshape, folder / "old", folder / "new", zero_stage=3)
    assert "value_head.weight, value_head.bias is neither" in message and "--accept-loss frozen-weights" in message


def test_a_block_that_stage_1_left_out_is_missed(folder):
    excluding = {"save": {"exclude_frozen_parameters": True}, "look": plain.weights}
    job(1, saving, folder / "old", 1, "fp32", model=lambda: plain.Model(frozen=["blocks.0.fc1"]), **excluding)
    assert "blocks.0.fc1.weight" in refusal(megatron_ext.export, folder / "old", folder / "model")
    once(megatron_ext.export, folder / "old", folder / "model", allow_missing=True)
    assert "blocks.1.fc1.weight" in once(load_file, folder / "model/model.safetensors")


class FrozenExperts(plain.Model):
    def __init__(self, ep):
        super().__init__()
        self.moe = MoE(13, nn.Linear(13, 13), num_experts=2, ep_size=ep, k=1, use_rts=False, drop_tokens=False)
        for expert in self.moe.deepspeed_moe.experts.deepspeed_experts:
            nn.init.normal_(expert.weight).requires_grad_(False)

    def forward(self, ids):
        return super().forward(ids) + self.moe(self.embed(ids))[0].square().mean()


def with_experts(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(split_params_into_different_moe_groups_for_optimizer({"params": trained, "name": "all"}))


def expert_weights(engine):
    return [expert.weight.detach().clone() for expert in engine.module.moe.deepspeed_moe.experts.deepspeed_experts]


def test_each_ep_rank_gets_its_own_frozen_experts(folder):
    settings = {"optimizer": with_experts, "look": expert_weights}
    experts = job(2, saving, folder / "old", 2, "fp32", model=lambda: FrozenExperts(1), **settings)[0]
    once(megatron_ext.reshape, folder / "old", folder / "new", ep=2)
    found = job(2, loading, folder / "new", 2, "fp32", model=lambda: FrozenExperts(2), **settings)
    assert_same({rank: own[0] for rank, own in enumerate(found)}, dict(enumerate(experts)))


def two_engines(folder, seed, load):
    engines = {
        "actor": plain.start(2, "fp32", seed),
        "critic": plain.start(2, "fp32", seed, model=Alike, optimizer=one_group),
    }
    for tag, engine in engines.items():
        if load:
            engine.load_checkpoint(folder, tag)
        else:
            plain.train(engine, 3)
            engine.save_checkpoint(folder, tag)
    return [loss for engine in engines.values() for loss in plain.train(engine, 3)]


def test_two_models_under_tags_of_their_own_are_both_reshaped(folder):
    expected = job(2, two_engines, folder / "old", 0, load=False)[0]
    once(megatron_ext.reshape, folder / "old", folder / "new", dp=3)
    assert job(3, two_engines, folder / "new", 1, load=True)[0] == pytest.approx(expected, abs=1e-5)
    assert "--tag: actor or critic" in refusal(megatron_ext.export, folder / "old", folder / "model")
