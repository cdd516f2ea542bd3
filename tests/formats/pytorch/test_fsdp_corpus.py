"""Saves by FSDP and its trainers, against values from the running jobs. Results are read back with torch itself."""

import json
import re

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor

import megatron_ext
from megatron_ext import CheckpointError
from support import command, corpus, models

CASES = {name: corpus.Case(root) for name, root in corpus.folders("fsdp").items()}
AMBIGUOUS = "dcp-hf-trainer-ddp-llama-frozen-dp2"
TITAN = CASES["dcp-torchtitan0.2.2-llama-dp3"]
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
each_verl = pytest.mark.parametrize("version", [1, 2])


def trained(case):
    return list(dict.fromkeys(key.split("/")[1] for key in case.truth if key.startswith("tp0/")))


def as_float(array):
    return torch.from_numpy(array.astype("float32"))


def options_for(case, tmp_path):
    """The one save that does not tell which layer was frozen gets its groups from a rules file."""
    if case.name != AMBIGUOUS:
        return {}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**case.meta["model"]["hf_config"])
    )
    names = [name for name, _ in model.named_parameters() if name in trained(case)]
    groups = [[name for name in names if ("norm" in name) == is_norm] for is_norm in (False, True)]
    (tmp_path / "rules.toml").write_text(f"groups = {json.dumps(groups)}")
    return {"rules": tmp_path / "rules.toml"}


def assert_holds_truth(path, case, **options):
    tensors = megatron_ext.open_checkpoint(path, **options)
    assert set(tensors) == {key.removeprefix("module/") for key in case.truth if key.startswith("module/")}
    assert set(tensors.state("exp_avg")) - set(case.meta["model"]["tied"]) == set(trained(case))
    for key, expected in case.truth.items():
        kind, name, *state = key.split("/")
        if kind == "tp0":
            assert torch.equal(as_float(tensors.state(state[0])[name]), expected), key
        elif kind == "module":
            assert torch.equal(as_float(tensors[name]), expected.float()), key


@each_case
def test_it_is_read_as_the_job_held_it(case, tmp_path):
    options = options_for(case, tmp_path)
    assert_holds_truth(case.path, case, **options)
    assert megatron_ext.verify(case.path, **options).ok
    report = megatron_ext.inspect(case.path, **options)
    assert (report.step, report.optimizer["step"], report.topology["dp"]) == (3, 3, case.meta["world_size"])
    saved_groups = case.meta["optimizer"]["param_groups"]
    assert report.optimizer["groups"] == [{key: group[key] for key in ("lr", "weight_decay")} for group in saved_groups]


@each_case
@pytest.mark.parametrize("to", ["dcp", "torch", "deepspeed"])
def test_a_conversion_keeps_every_value(case, to, tmp_path):
    options = options_for(case, tmp_path)
    megatron_ext.convert(case.path, tmp_path / "out", to=to, dp=2, accept_loss="rank-state", **options)
    assert_holds_truth(tmp_path / "out", case)
    assert megatron_ext.diff(case.path, tmp_path / "out", **options).differences == []


@each_case
def test_an_export_gives_the_jobs_logits(case, tmp_path):
    transformers.AutoConfig.for_model(**case.meta["model"]["hf_config"]).save_pretrained(tmp_path / "config")
    options = {"drop": "calibration"} if case.meta["model"]["buffers"] else {}
    if case.meta["settings"]["writer"] == "lightning":
        options["strip_prefix"] = "model"
    megatron_ext.export(case.path, tmp_path / "hf", format="hf", config=tmp_path / "config", **options)
    with torch.no_grad():
        logits = models.from_pretrained(tmp_path / "hf")(case.truth["probe/input_ids"]).logits
    tolerance = 1e-5 if case.meta["precision"] == "fp32" else 0.06  # the job computed these in bf16
    assert (logits - case.truth["probe/logits"]).abs().max() < tolerance


def test_torchtitan_needs_a_config_for_its_rotary_rows(tmp_path):
    with pytest.raises(CheckpointError, match=r"torchtitan saves no config.*--config"):
        megatron_ext.convert(TITAN.path, tmp_path / "hf", to="hf")


def test_torchtitans_keys_stay_and_its_data_loader_is_a_loss_at_another_size(tmp_path):
    with pytest.raises(CheckpointError, match=r"dataloader.*--accept-loss rank-state"):
        megatron_ext.reshape(TITAN.path, tmp_path / "step-3", dp=2)
    megatron_ext.reshape(TITAN.path, tmp_path / "step-3")
    loaded = []
    for folder in (TITAN.path / "step-3", tmp_path / "step-3"):
        dcp_to_torch_save(folder, tmp_path / "whole.pt")
        loaded.append(torch.load(tmp_path / "whole.pt"))
    source, result = loaded
    assert source.keys() == result.keys() and source["optimizer"].keys() == result["optimizer"].keys()
    assert [result[key] for key in ("dataloader", "lr_scheduler", "train_state")] == [
        source[key] for key in ("dataloader", "lr_scheduler", "train_state")
    ]


def test_torchtitans_groups_get_its_own_module_order(tmp_path):
    megatron_ext.convert(TITAN.path, tmp_path / "out", to="torch", accept_loss="rank-state")
    (group,) = torch.load(tmp_path / "out/optimizer.pt")["param_groups"]
    modules = [name.split(".")[-2] for name in group["param_names"]]
    assert " ".join(modules) == "tok_embeddings wq wk wv wo w1 w2 w3 attention_norm ffn_norm norm output"


@pytest.fixture
def process_group(tmp_path):
    """A DTensor cannot be unpickled without one."""
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def local(value):
    return value._local_tensor if isinstance(value, DTensor) else value


@each_verl
@pytest.mark.usefixtures("process_group")
def test_verls_files_come_back_as_verl_wrote_them(version, tmp_path):
    source = CASES[f"dcp-verl-fsdp{version}-llama-dp3"].path / "global_step_3/actor"
    megatron_ext.reshape(source, tmp_path / "four", dp=4)
    assert json.loads((tmp_path / "four/fsdp_config.json").read_text())["world_size"] == 4
    megatron_ext.reshape(tmp_path / "four", tmp_path / "three", dp=3)
    assert corpus.contents(source).keys() == corpus.contents(tmp_path / "three").keys()

    for rank in range(3):
        names = [f"{kind}_world_size_3_rank_{rank}.pt" for kind in ("model", "optim")]
        model, optimizer = (torch.load(source / name, weights_only=False) for name in names)
        our_model, our_optimizer = (torch.load(tmp_path / "three" / name, weights_only=False) for name in names)
        assert list(our_model) == list(model)
        for name, tensor in model.items():
            assert torch.equal(local(our_model[name]), local(tensor)) and our_model[name]._spec == tensor._spec
            assert our_model[name].device_mesh.get_coordinate() == tensor.device_mesh.get_coordinate()
        for position, entry in optimizer["state"].items():
            for state, tensor in entry.items():
                assert torch.equal(local(our_optimizer["state"][position][state]), local(tensor))


def test_the_command_ends_with_the_launch_settings(tmp_path):
    printed = command.cli("convert", corpus.TRAINER.path, tmp_path / "out", "--to", "DCP", "--dp", 4).stdout
    assert '"state_dict_type": "SHARDED_STATE_DICT"' in printed and "resume_from_checkpoint" in printed
    assert "--per_device_train_batch_size 1 --gradient_accumulation_steps 1" in printed
    assert json.loads((tmp_path / "out/trainer_state.json").read_text())["train_batch_size"] == 1
    assert sorted(path.name for path in (tmp_path / "out").glob("rng*")) == [f"rng_state_{n}.pth" for n in range(4)]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "Say what to convert to"),
        ({"to": "fsdp3"}, "--to takes deepspeed"),
        ({"to": "dcp", "zero_stage": 2}, "--zero-stage does not apply to the format 'dcp'"),
        ({"to": "deepspeed", "fsdp_version": 1}, "--fsdp-version does not apply"),
        ({"to": "hf", "dp": 2}, "--dp does not apply"),
        ({"to": "dcp", "dp": 3}, "--accept-loss global-batch"),
        ({"to": "dcp", "model_key": "app"}, "keys are fixed by its trainer"),
        ({"to": "torch", "tp": 2}, "Only a sharded save"),
        ({"to": "dcp", "pp": 2}, "Leave --pp and --ep out"),
    ],
)
def test_what_does_not_apply_is_refused(options, complaint, tmp_path):
    with pytest.raises(CheckpointError, match=re.escape(complaint)):
        megatron_ext.convert(corpus.TRAINER.path, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_an_fp16_runs_loss_scale_reaches_torchs_scaler_and_comes_back(tmp_path):
    scale = megatron_ext.inspect(corpus.STAGE_2.path).optimizer["loss_scale"]
    megatron_ext.convert(corpus.STAGE_2.path, tmp_path / "torch", to="torch")
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(torch.load(tmp_path / "torch/client_state.pt", weights_only=False)["scaler"])
    assert scaler.get_scale() == scale > 1
    megatron_ext.convert(tmp_path / "torch", tmp_path / "back", to="deepspeed", zero_stage=2)
    report = megatron_ext.inspect(tmp_path / "back")
    assert (report.precision, report.optimizer["loss_scale"]) == ("float16", scale)


def test_the_newest_save_is_taken_whichever_trainer_wrote_it(tmp_path):
    megatron_ext.reshape(corpus.TRAINER.path, tmp_path / "run/checkpoint-3")
    megatron_ext.convert(corpus.TRAINER.path, tmp_path / "run/checkpoint-20", to="dcp")
    assert megatron_ext.inspect(tmp_path / "run").path == str(tmp_path / "run/checkpoint-20")
    assert megatron_ext.inspect(tmp_path / "run", tag="checkpoint-20").format == "dcp"


def test_overwriting_leaves_no_file_of_another_form(tmp_path):
    megatron_ext.convert(corpus.TRAINER.path, tmp_path / "fresh", to="torch")
    megatron_ext.convert(corpus.TRAINER.path, tmp_path / "out", to="dcp", dp=4)
    megatron_ext.convert(corpus.TRAINER.path, tmp_path / "out", to="torch", overwrite=True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(corpus.contents(tmp_path / "fresh"))
