"""Plain models: save, reshape, and resume in stock DeepSpeed under another seed."""

import pytest
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

import megatron_ext
from support import corpus, plain, reference
from support.reference import assert_same
from support.world import FusedAdam, job, once

pytestmark = pytest.mark.mpi


def frozen(engine):
    return {name: tensor for name, tensor in plain.weights(engine).items() if "frozen" in name or "table" in name}


def go_on(engine):
    return plain.train(engine, 4), plain.settings(engine), frozen(engine)


def first_run(folder, stage, precision, **settings):
    engine = plain.start(stage, precision, **settings)
    plain.train(engine, 3)
    engine.save_checkpoint(folder, client_state={"epoch": 7})
    return go_on(engine)


def second_run(folder, stage, precision, **settings):
    engine = plain.start(stage, precision, seed=1, **settings)
    assert engine.load_checkpoint(folder)[1]["epoch"] == 7
    return go_on(engine)


def other_decay(model):
    return plain.adam(model, decay=0.5)


def check(found, expected, precision):
    assert found[0] == pytest.approx(expected[0], abs=plain.ACROSS_SIZES[precision])
    assert found[1] == expected[1]
    assert_same(found[2], expected[2])


@pytest.mark.parametrize(
    ("precision", "old", "new"),
    [
        ("bf16", (2, 2), (2, 3)),
        ("fp16", (1, 3), (1, 1)),
        ("fp16", (3, 2), (3, 3)),
        ("fp32", (3, 3), (3, 1)),
        ("bf16", (2, 2), (3, 3)),
        ("fp16", (3, 3), (1, 2)),
        ("fp32", (0, 2), (3, 3)),
        ("fp32", (2, 3), (0, 2)),
        ("fp16", (0, 2), (2, 3)),
        ("fp16", (3, 2), (0, 3)),
        ("bf16", (0, 2), (1, 3)),
    ],
    ids=lambda value: value if isinstance(value, str) else "stage{}dp{}".format(*value),
)
def test_a_job_resumes_at_another_stage_and_size(precision, old, new, folder):
    scaled = {"fp16": {"enabled": True, "loss_scale": 16}}  # which stage 0 divides by, and never applies
    fused = {"optimizer": fused_adam, **scaled} if precision == "fp16" and 0 in (old[0], new[0]) else {}
    expected = job(old[1], first_run, folder / "old", old[0], precision, **fused)[0]
    in_model_order = ["unknown-layout"] if (precision, old[0]) == ("fp32", 0) else []
    target = {"zero_stage": new[0], "dp": new[1], "accept_loss": in_model_order}
    result = once(megatron_ext.reshape, folder / "old", folder / "new", **target)
    assert any("loss scale" in note for note in result.notes) == bool(fused)
    found = job(new[1], second_run, folder / "new", new[0], precision, **(fused or {"optimizer": other_decay}))[0]
    check(found, expected, precision)


def fused_adam(model):
    groups = [{key: group[key] for key in ("params", "weight_decay")} for group in plain.adam(model).param_groups]
    return FusedAdam(groups, lr=0.01, betas=(0.9, 0.95))


def test_lost_moments_would_be_noticed(folder):
    expected = job(2, first_run, folder / "old", 2, "bf16")[0]
    once(megatron_ext.edit, folder / "old", folder / "new", reset_moments=True)
    found = job(2, second_run, folder / "new", 2, "bf16")[0]
    assert found[0] != pytest.approx(expected[0], abs=4 * plain.ACROSS_SIZES["bf16"])


@pytest.mark.parametrize(
    ("stage", "zero"),
    [
        (2, {"round_robin_gradients": True, "offload_optimizer": {"device": "cpu"}}),
        (2, {"parameter_alignment": True}),
        (3, {"sub_group_size": 100}),
    ],
    ids=["round robin", "aligned", "sub-groups"],
)
def test_layout_settings_are_followed(stage, zero, folder):
    expected = job(2, first_run, folder / "old", stage, "fp16", zero=zero)[0]
    once(megatron_ext.reshape, folder / "old", folder / "new", dp=3)
    check(job(3, second_run, folder / "new", stage, "fp16", zero=zero)[0], expected, "fp16")


def one_group(model):
    return FusedAdam([p for p in model.parameters() if p.requires_grad], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1)


def test_one_universal_folder_loads_under_every_stage(folder):
    settings = {"model": lambda: plain.Model(frozen=()), "optimizer": one_group}
    expected = job(2, first_run, folder / "old", 2, "fp16", **settings)[0]
    once(megatron_ext.to_universal, folder / "old", folder / "new/tag")
    for stage in (1, 2, 3):
        found = job(3, second_run, folder / "new", stage, "fp16", checkpoint={"load_universal": True}, **settings)[0]
        assert found[0] == pytest.approx(expected[0], abs=plain.ACROSS_SIZES["fp16"]), stage
        assert found[1] == expected[1]


def resume_old(case, folder):
    groups = case.meta["optimizer"]["groups_as_passed"]

    def optimizer(model):
        named = dict(model.named_parameters())
        return FusedAdam(
            [{"params": [named[n] for n in own], "weight_decay": 0.1} for own in groups], betas=(0.9, 0.95)
        )

    engine = plain.start(case.meta["zero_stage"], "fp16", seed=1, optimizer=optimizer)
    engine.load_checkpoint(folder)
    engine.lr_scheduler.step(engine.lr_scheduler.last_batch_iteration)  # that release saved no learning rate
    found = {}
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            found[name, "fp32"] = safe_get_full_fp32_param(parameter)
            found |= {(name, s): safe_get_full_optimizer_state(parameter, s) for s in ("exp_avg", "exp_avg_sq")}
    assert_same(found, reference.true_states(case))
    return plain.train(engine, 4)


def continue_in_torch(case):
    """From the truth. That release took a step of zero gradients at start-up, so Adam has counted to 4."""
    model, states = plain.Model(), reference.true_states(case)
    model.load_state_dict(reference.true_model(case))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), betas=(0.9, 0.95), weight_decay=0.1)
    for name, parameter in trained.items():
        optimizer.state[parameter] = {
            "step": torch.tensor(4.0),
            **{s: states[name, s].clone() for s in ("exp_avg", "exp_avg_sq")},
        }
    return plain.train_in_torch(model, optimizer, range(3, 7))


@corpus.each(lambda case: case.name.endswith("ds0.3.11"))
def test_a_save_of_2021_resumes_today(case, folder):
    once(megatron_ext.reshape, case.path, folder / "new", dp=3, for_deepspeed="current")
    assert job(3, resume_old, case, folder / "new")[0] == pytest.approx(once(continue_in_torch, case), abs=2e-3)


class Experts(plain.Model):
    def __init__(self, ep):
        super().__init__()
        self.moe = MoE(13, plain.Block(), num_experts=4, ep_size=ep, drop_tokens=False, use_rts=False)
        self.blocks.register_forward_hook(lambda module, given, x: self.moe(x)[0])


def with_experts(ep):
    def optimizer(model):
        groups = [{"params": [p for p in model.parameters() if p.requires_grad], "name": "all"}]
        return torch.optim.AdamW(split_params_into_different_moe_groups_for_optimizer(groups), lr=0.01)

    return {"model": lambda: Experts(ep), "optimizer": optimizer}


@pytest.mark.parametrize(("old", "new"), [((2, 2), (1, 3)), ((2, 2), (4, 4))], ids=["ep2 to 1", "ep2 to 4"])
def test_experts_resume_at_another_ep(old, new, folder):
    expected = job(old[1], first_run, folder / "old", 2, "fp16", **with_experts(old[0]))[0]
    once(megatron_ext.reshape, folder / "old", folder / "new", ep=new[0], dp=new[1])
    check(job(new[1], second_run, folder / "new", 2, "fp16", **with_experts(new[0]))[0], expected, "fp16")
