"""Saves of unusual kinds, from users' reports: each job is refused, or real DeepSpeed resumes its result exactly.

The cases and the script that resumes them lie in the larger corpus. jobs/test_unusual_jobs.py makes its own.
"""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import megatron_ext
from megatron_ext import CheckpointError
from support import corpus, reference
from support.command import cli, run
from support.corpus import Case

CASES = {name: Case(root) for name, root in corpus.folders("cases").items() if not name.startswith("hf-")}
RESUME = corpus.SHARED / "trainers/deepspeed_cases.py"

DP3, STAGE_2, STAGE_3 = {"dp": 3}, {"zero_stage": 2}, {"zero_stage": 3}
RESUMED = {
    "adafactor-z2": [DP3],
    "bnb-adam32-z2": [DP3, STAGE_3],
    "bnb-adam8-z2": [DP3, STAGE_3],
    "compiled-layers-z2": [DP3],
    "extra-state-z2": [STAGE_3],
    "extra-state-z3": [STAGE_2, DP3],
    "mics-z3": [DP3, STAGE_2],
    "mixed-dtype-z2": [{**STAGE_3, "keep_fp32": ".*lora_.*"}],
    "mixed-dtype-z3": [STAGE_2, DP3],
    "moe-frozen-experts-z2": [{"ep": 2}],
    "muon-z2": [DP3, STAGE_3],
    "muon-z3": [DP3, {**STAGE_2, **DP3}],
    "nvme-z3": [DP3, STAGE_2],
    "partial-offload-z3": [{**STAGE_2, "accept_loss": "optimizer-state"}],
    "prodigy-z2": [{"zero_stage": 1}],
    "qlora-bf16-storage-z3": [STAGE_2, DP3],
    "qlora-z2": [STAGE_3],
    "qlora-z3": [STAGE_2, DP3],
    "quantised-frozen-z2": [STAGE_3, DP3],
    "rank0-model-file-z3": [DP3, STAGE_2],
    "schedule-free-eval-z1": [DP3],
    "schedule-free-train-z1": [DP3],
    "two-engines": [DP3],
    "ulysses-z3": [DP3, STAGE_2],
}
REFUSED = [
    ("prodigy-z2", DP3, "d_numerator, d_denom, d_hat from its own partition.*--accept-loss rank-state"),
    ("qlora-bf16-storage-z3", {"dtype": "float16"}, "4-bit weights .* are packed into bfloat16"),
    ("ema-shards-z3", DP3, "'ema' differs between ranks.*--accept-loss rank-state"),
    ("ema-shards-z3", STAGE_2, "'ema' differs between ranks.*--accept-loss rank-state"),
    ("partial-offload-z3", STAGE_2, "moments of .*weight.* were never saved.*--accept-loss optimizer-state"),
    ("partial-offload-z3", DP3, "were never saved.*--accept-loss optimizer-state"),
]


def with_case(*names):
    return pytest.mark.parametrize("case", [CASES[n] for n in names if n in CASES], ids=lambda case: case.name)


def masters(case):
    return {key.split("/")[1]: tensor for key, tensor in case.truth.items() if key.endswith("/fp32")}


def module_entries(case):
    return {key.removeprefix("module/"): tensor for key, tensor in case.truth.items() if key.startswith("module/")}


@pytest.mark.parametrize("names", [list(RESUMED)] if RESUME.exists() else [], ids=["all"] if RESUME.exists() else [])
def test_deepspeed_resumes_the_results(names, tmp_path):
    jobs = []
    for name in names:
        for target in RESUMED[name]:
            out = tmp_path / str(len(jobs))
            megatron_ext.reshape(CASES[name].path, out, **target)
            assert megatron_ext.verify(out).problems == []
            degrees = {"stage": target.get("zero_stage"), "world_size": target.get("dp"), "ep": target.get("ep")}
            jobs.append({"case": str(CASES[name].root), "checkpoint": str(out), "no_offload": True, **degrees})
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    done = run(sys.executable, RESUME, "batch", tmp_path / "jobs.json", timeout=1500)
    assert done.stdout.count(": 0 of ") == len(jobs)


@pytest.mark.parametrize(("name", "target", "complaint"), [row for row in REFUSED if row[0] in CASES])
def test_what_would_be_lost_is_refused_by_name(name, target, complaint, tmp_path):
    with pytest.raises(CheckpointError, match=complaint):
        megatron_ext.reshape(CASES[name].path, tmp_path / "out", **target)
    assert list(tmp_path.iterdir()) == []


@with_case("ema-shards-z3")
def test_each_rank_keeps_its_client_state_at_the_same_degree(case, tmp_path):
    megatron_ext.reshape(case.path, tmp_path / "out")
    for path in corpus.tag_folder(case.path).glob("*model_states.pt"):
        saved = (reference.load(folder / path.name)["ema"] for folder in (path.parent, corpus.tag_folder(tmp_path)))
        reference.assert_same(*(dict(reference.tensors_in(ema)) for ema in saved))


@with_case(
    "prodigy-z2",
    "schedule-free-eval-z1",
    "muon-z2",
    "bnb-adam8-z2",
    "zenflow-z3",
    "extra-state-z3",
    "mixed-dtype-z3",
    "qlora-z3",
    "qlora-bf16-storage-z3",
)
def test_an_export_has_the_masters_and_the_bytes_of_packed_weights(case, tmp_path):
    assert megatron_ext.verify(case.path).problems == []
    megatron_ext.export(case.path, tmp_path / "out")
    model, entries = load_file(tmp_path / "out/model.safetensors"), module_entries(case)
    reference.assert_same({name: model[name] for name in masters(case)}, masters(case))
    packed = [name.partition(".quant_state")[0] for name in entries if ".quant_state" in name]
    assert bool(packed) == case.name.startswith("qlora")
    reference.assert_same({name: model[name] for name in packed}, {name: entries[name] for name in packed})


@with_case("zenflow-z3")
def test_only_zenflow_at_stage_3_gets_transposed_matrices(case, tmp_path):
    for stage, saved_form in ((2, lambda t: t), (3, lambda t: t.t())):
        megatron_ext.reshape(case.path, tmp_path / str(stage), dp=3, zero_stage=stage)
        shards = reference.zero_shards(corpus.tag_folder(tmp_path / str(stage)), 1)
        found = {name: by_rank[0] for (name, state), by_rank in shards.items() if state == "fp32"}
        reference.assert_same(found, {name: saved_form(t).contiguous() for name, t in masters(case).items()})


@with_case("sharded-base-lora-z2")
def test_weights_that_were_saved_in_part_come_from_the_base(case, tmp_path):
    with pytest.raises(CheckpointError, match=r"only in part: blocks\.0\.up\.weight"):
        megatron_ext.export(case.path, tmp_path / "out")
    save_file(module_entries(case), tmp_path / "base.safetensors")
    megatron_ext.export(case.path, tmp_path / "out", base=tmp_path / "base.safetensors")
    expected = {name: tensor.float() for name, tensor in module_entries(case).items()} | masters(case)
    reference.assert_same(load_file(tmp_path / "out/model.safetensors"), expected)


@with_case("schedule-free-train-z1")
def test_a_schedule_free_export_is_what_the_optimizer_evaluates(case, tmp_path):
    import schedulefree

    saved = reference.load(next(case.path.rglob("*optim_states.pt")))["optimizer_state_dict"]
    weights = {name: torch.nn.Parameter(tensor.clone()) for name, tensor in masters(case).items()}
    optimizer = schedulefree.AdamWScheduleFree(
        weights.values(), betas=saved["base_optimizer_state"]["param_groups"][0]["betas"]
    )
    optimizer.train()
    for name, weight in weights.items():
        optimizer.state[weight]["z"] = case.truth[f"tp0/{name}/z"]
    optimizer.eval()
    megatron_ext.export(case.path, tmp_path / "out")
    model = load_file(tmp_path / "out/model.safetensors")
    for name, weight in weights.items():
        torch.testing.assert_close(model[name], weight.detach(), rtol=3e-7, atol=1e-8)
        assert not torch.equal(model[name], masters(case)[name])


@with_case("two-engines")
def test_no_command_passes_over_a_second_engine(case, tmp_path):
    for command in (megatron_ext.export, megatron_ext.to_universal, megatron_ext.edit):
        with pytest.raises(CheckpointError, match=r"several models.*--tag: pytorch_model or pytorch_model_1"):
            command(case.path, tmp_path / "out")
    assert any("other models too: pytorch_model" in line for line in megatron_ext.inspect(case.path).warnings)
    megatron_ext.reshape(case.path, tmp_path / "both", dp=3)
    assert megatron_ext.diff(case.path, tmp_path / "both").differences == []
    megatron_ext.reshape(case.path, tmp_path / "one", tag="pytorch_model_1")
    assert megatron_ext.diff(case.path, tmp_path / "one").differences == ["pytorch_model: only in A"]
    next(tmp_path.glob("both/pytorch_model/*rank_2*")).unlink()
    assert "is missing" in megatron_ext.verify(tmp_path / "both").problems[0].message


@with_case("neox-fusedadam-step")
def test_every_new_group_gets_the_count_that_fused_adam_keeps_in_its_last_entry(case, tmp_path):
    megatron_ext.reshape(case.path, tmp_path / "piped", tp=1, pp=2, dp=1)
    files = [reference.load(path)["optimizer"] for path in sorted(tmp_path.glob("piped/*/mp_rank_*"))]
    assert [own["state"][group["params"][-1]]["step"] for own in files for group in own["param_groups"]] == [3, 3]
    assert megatron_ext.verify(tmp_path / "piped").problems == []
    megatron_ext.reshape(case.path, tmp_path / "zero", zero_stage=1)
    saved = reference.load(next(tmp_path.glob("zero/*/*optim_states.pt")))["optimizer_state_dict"]
    assert [entry["step"] for entry in saved["base_optimizer_state"]["state"].values()] == [3]


@with_case("neox-validation-logits")
def test_validation_logits_stay_only_where_the_trainer_will_compute_the_same(case, tmp_path):
    def logits(folder):
        return reference.load(max(corpus.tag_folder(folder).glob("mp_rank_*"))).get("checkpoint_validation_logits")

    megatron_ext.reshape(case.path, tmp_path / "dp", dp=2)
    assert torch.equal(logits(tmp_path / "dp"), logits(case.path))
    megatron_ext.reshape(case.path, tmp_path / "tp", tp=1, pp=1, dp=1)
    megatron_ext.edit(case.path, tmp_path / "edited", function=lambda name, array: array / 2)
    assert logits(tmp_path / "tp") is None and logits(tmp_path / "edited") is None


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("hf-qwen3-tied-lora", "Hugging Face Trainer, Qwen3, LoRA r=2, base weights not saved"),
        ("hf-mixtral-full", "Hugging Face Trainer, Mixtral"),
        ("qlora-z2", "a PyTorch module, QLoRA r=3"),
    ]
    if CASES
    else [],
)
def test_inspect_names_a_save_as_its_user_would(name, named):
    assert f"Model      {named}\n" in cli("inspect", corpus.folders("cases")[name] / "checkpoint").stdout


@pytest.mark.skipif("muon-z2" not in CASES, reason="needs the larger corpus")
def test_muon_under_a_wrapper_must_say_how_stage_3_builds_the_model(tmp_path):
    save, _ = CASES["muon-z2"].copy(tmp_path / "last.ckpt")
    with pytest.raises(CheckpointError, match=r"Give --zero-init '\.\*' for all"):
        megatron_ext.reshape(save, tmp_path / "out", zero_stage=3)
    orders = []
    for built in ("none", ".*"):
        megatron_ext.reshape(save, tmp_path / built, zero_stage=3, zero_init=built)
        model_file = next((tmp_path / built).rglob("zero_pp_rank_0_*_model_states.pt"))
        orders.append([tuple(shape) for shape in reference.load(model_file)["param_shapes"][0].values()])
    assert orders[0] == sorted(orders[1], reverse=True) != orders[1]
