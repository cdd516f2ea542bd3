"""A run goes from one back end to another at another world size, and the real loader gets the same live state."""

import json
import shutil

import pytest
import torch

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.formats.protocol import Hints
from megatron_ext.formats.pytorch.torch_format import FORMAT
from megatron_ext.trainers.wrappers import trainer_groups
from support import corpus
from support.backends import TIED, Backends, JobFailedError

FULL = "FULL_STATE_DICT"
ONE_PROCESS = {"world": 1, "fsdp": 0, "zero_stage": 0}
FSDP1 = {"fsdp": 1, "zero_stage": 0, "state_dict_type": FULL}
FSDP2 = {"fsdp": 2, "zero_stage": 0}
TRAINER = {"writer": "trainer", "sizes": TIED}


def zero(stage):
    return {"fsdp": 0, "zero_stage": stage}


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    backends = Backends(tmp_path_factory.mktemp("backends"))
    yield backends
    backends.close()


def converted(run, tmp_path, **options):
    target = tmp_path / run.save.name
    megatron_ext.convert(run.save, target, **options)
    return target


@pytest.mark.parametrize("stage", [corpus.further(1), corpus.further(2), 3])
@pytest.mark.parametrize(
    ("options", "job"),
    [
        ({"to": "dcp", "dp": 3}, FSDP2 | {"world": 3}),
        ({"to": "dcp", "dp": 3, "fsdp_version": 1}, FSDP1 | {"world": 3}),
        ({"to": "torch"}, ONE_PROCESS),
    ],
    ids=["fsdp2", "fsdp1", "one-process"],
)
def test_trainer_leaves_deepspeed(stage, options, job, backends, tmp_path):
    run = backends.train(**TRAINER, **zero(stage))
    backends.resume(run, converted(run, tmp_path, **options), **job)


@pytest.mark.parametrize("stage", [corpus.further(1), corpus.further(2), 3])
@pytest.mark.parametrize("job", [FSDP2, FSDP1, ONE_PROCESS], ids=["fsdp2", "fsdp1", "one-process"])
def test_trainer_goes_to_deepspeed(stage, job, backends, tmp_path):
    run = backends.train(**TRAINER, **job)
    target = converted(run, tmp_path, to="deepspeed", zero_stage=stage, dp=3)
    backends.resume(run, target, world=3, **zero(stage))


def test_fsdp2_loads_a_full_state_dict_with_frozen_bf16_weights(backends, tmp_path):
    run = backends.train(writer="trainer", frozen="model.layers.0.", precision="bf16-mixed", **zero(3))
    target = converted(run, tmp_path, to="dcp", dp=3, state_dict_type="full")
    backends.resume(run, target, tolerance=0.02, world=3, state_dict_type=FULL, **FSDP2)


def test_frozen_weights_and_a_buffer_reach_stage_3(backends, tmp_path):
    run = backends.train(writer="trainer", frozen="model.layers.0.", buffer=True, **FSDP2)
    backends.resume(run, converted(run, tmp_path, to="deepspeed", dp=3), world=3, **zero(3))


def test_a_bf16_job_loads_what_does_not_record_its_precision(backends, tmp_path):
    run = backends.train(writer="trainer", precision="bf16-mixed", **FSDP2)
    backends.resume(run, converted(run, tmp_path, to="deepspeed", dp=3), tolerance=0.02, world=3, **zero(3))


def test_fsdp1_stops_at_a_sharded_save_instead_of_losing_its_moments(backends, tmp_path):
    run = backends.train(**TRAINER, **zero(2))
    with pytest.raises(JobFailedError, match="Missing key in checkpoint"):
        backends.resume(run, converted(run, tmp_path, to="dcp"), fsdp=1, zero_stage=0)
    with pytest.raises(CheckpointError, match="restore no moments from a sharded save"):
        converted(run, tmp_path / "other", to="dcp", fsdp_version=1, state_dict_type="sharded")


def test_a_sharded_save_of_fsdp1_is_rescued_as_a_full_one(backends, tmp_path):
    run = backends.train(writer="trainer", fsdp=1)
    megatron_ext.reshape(run.save, tmp_path / "full", dp=3, fsdp_version=1)
    backends.resume(run, tmp_path / "full", world=3, **FSDP1)


@pytest.mark.parametrize(("to", "job"), [("dcp", FSDP2), ("torch", ONE_PROCESS)])
def test_the_one_group_of_an_optimizer_from_the_config_becomes_trainers_two(to, job, backends, tmp_path):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}
    run = backends.train(**TRAINER, **zero(2), deepspeed_config={"optimizer": optimizer})
    resumed = backends.resume(run, converted(run, tmp_path, to=to), **job)
    assert [group["weight_decay"] for group in resumed.observed["param_groups"]] == [0.1, 0.1]


def test_deepspeeds_own_scheduler_is_a_loss_and_trainer_still_gets_the_moments(backends, tmp_path):
    settings = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    scheduler = {"type": "WarmupDecayLR", "params": settings}
    run = backends.train(**TRAINER, **zero(2), deepspeed_config={"scheduler": scheduler})
    with pytest.raises(CheckpointError, match=r"DeepSpeed's own schedulers.*--accept-loss scheduler"):
        converted(run, tmp_path, to="dcp")
    backends.resume(run, converted(run, tmp_path, to="dcp", accept_loss="scheduler"), tolerance=0.1, **FSDP2)


@pytest.mark.parametrize(
    ("source", "options", "job"),
    [
        (zero(2), {"to": "dcp"}, FSDP2),
        (zero(2), {"to": "dcp", "state_dict_type": "full"}, FSDP2 | {"state_dict_type": FULL}),
        (zero(2), {"to": "torch"}, ONE_PROCESS),
        (FSDP2, {"to": "deepspeed", "zero_stage": 2}, zero(2)),
    ],
    ids=["to-sharded", "to-full", "to-one-process", "to-deepspeed"],
)
def test_a_lora_run_under_trainer(source, options, job, backends, tmp_path):
    run = backends.train(writer="trainer", lora=True, seed_of_resumed=0, **source)
    backends.resume(run, converted(run, tmp_path, **options), **job)


def test_an_adapter_is_refused_for_fsdp1_which_does_not_even_load_its_own(backends, tmp_path):
    run = backends.train(writer="trainer", lora=True, seed_of_resumed=0, **FSDP1)
    with pytest.raises(AssertionError, match="lora_A"):
        backends.resume(run, run.save)
    with pytest.raises(CheckpointError, match="restores no adapter's weights"):
        converted(run, tmp_path, to="dcp", fsdp_version=1)
    backends.resume(run, converted(run, tmp_path, to="dcp"), fsdp=2, state_dict_type="SHARDED_STATE_DICT")


@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "qwen3"])
def test_numbered_entries_follow_the_familys_module_order(model_type, backends, tmp_path):
    run = backends.train(writer="trainer", model_type=model_type, sizes={"num_hidden_layers": 11}, **ONE_PROCESS)
    backends.resume(run, converted(run, tmp_path, to="dcp", dp=2), tolerance=1e-4, world=2, **FSDP2)


def test_rules_say_which_layer_was_frozen(backends, tmp_path):
    run = backends.train(writer="trainer", frozen="model.layers.0.", fsdp=0)
    with pytest.raises(CheckpointError, match=r"More than one assignment fits.*layers\.0.*layers\.1.*--rules"):
        converted(run, tmp_path, to="deepspeed")
    trained = list(dict.fromkeys(key.split("/")[1] for key in run.state if key.startswith("tp0/")))
    groups = [[name for name in trained if ("norm" in name) == is_norm] for is_norm in (False, True)]
    (tmp_path / "rules.toml").write_text(f"groups = {json.dumps(groups)}")
    target = converted(run, tmp_path, to="deepspeed", dp=3, rules=tmp_path / "rules.toml")
    backends.resume(run, target, world=3, **zero(3))


PLAIN = {"sizes": TIED, "frozen": "model.layers.0.", "buffer": True, "two_groups": True, "scheduler": True}
JOBS = {"torch": PLAIN, "accelerate": {"writer": "accelerate"}, "lightning": {"writer": "lightning"}}


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("writer", JOBS)
def test_other_jobs_go_to_deepspeed(writer, stage, backends, tmp_path):
    run = backends.train(**JOBS[writer], **FSDP2)
    backends.resume(run, converted(run, tmp_path, to="deepspeed", zero_stage=stage, dp=3), world=3, **zero(stage))


@pytest.mark.parametrize("writer", JOBS)
def test_other_jobs_go_to_fsdp(writer, backends, tmp_path):
    run = backends.train(**JOBS[writer], **zero(3))
    backends.resume(run, converted(run, tmp_path, to="dcp", dp=3), world=3, **FSDP2)


@pytest.mark.parametrize("writer", JOBS)
def test_other_jobs_go_to_one_process_and_back(writer, backends, tmp_path):
    run = backends.train(**JOBS[writer], **FSDP2)
    target = converted(run, tmp_path, to="torch")
    if writer == "lightning":
        target /= "last.ckpt"
    backends.resume(run, target, **ONE_PROCESS)
    megatron_ext.convert(target, tmp_path / "back.ckpt", to="dcp", dp=4)
    backends.resume(run, tmp_path / "back.ckpt", world=4)


@pytest.mark.parametrize(
    "job",
    [
        {"world": 4, "tp": 2, "sizes": {"intermediate_size": 22}},
        {"world": 4, "replicas": 2, "keys": "app.model,app.optim"},
    ],
    ids=["tp", "hsdp"],
)
def test_two_dimensional_meshes_go_to_deepspeed_and_back(job, backends, tmp_path):
    run = backends.train(**job)
    target = converted(run, tmp_path, to="deepspeed", zero_stage=1, dp=3)
    backends.resume(run, target, world=3, tp=1, replicas=1, **zero(1))
    model_key, optimizer_key = job.get("keys", "model,optimizer").split(",")
    megatron_ext.convert(target, tmp_path / "back", to="dcp", model_key=model_key, optimizer_key=optimizer_key)
    backends.resume(run, tmp_path / "back")


def test_the_order_of_fsdp1s_flat_parameters_does_not_reach_deepspeeds_buffers(backends, tmp_path):
    run = backends.train(fsdp=1, original_parameters=False)
    backends.resume(run, converted(run, tmp_path, to="deepspeed", zero_stage=2), **zero(2))


def test_pure_bf16_state_is_widened_for_deepspeed(backends, tmp_path):
    run = backends.train(precision="bf16", world=4, sizes={"num_key_value_heads": 1, "head_dim": 6})
    backends.resume(run, converted(run, tmp_path, to="deepspeed", dp=2), tolerance=0.05, world=2, **zero(3))


def test_a_universal_checkpoint_loads_and_keeps_the_trainers_files(backends, tmp_path):
    run = backends.train(**FSDP2)
    megatron_ext.convert(run.save, tmp_path / "universal/global_step3", to="universal")
    config = {"checkpoint": {"load_universal": True}}
    backends.resume(run, tmp_path / "universal", world=3, deepspeed_config=config, **zero(2))

    run = backends.train(**TRAINER, **FSDP2)
    megatron_ext.to_universal(run.save, tmp_path / "kept/global_step3")
    megatron_ext.convert(tmp_path / "kept", tmp_path / "checkpoint-3", to="dcp")
    backends.resume(run, tmp_path / "checkpoint-3")


def test_an_edit_keeps_the_form_and_the_other_moments(backends, tmp_path):
    run = backends.train(**TRAINER, **FSDP2)
    megatron_ext.edit(run.save, tmp_path / "edited", add_tokens=3, dp=3)
    resumed = backends._run(run.settings | {"world": 3, "sizes": TIED | {"vocab_size": 56}}, str(tmp_path / "edited"))
    for key, tensor in run.state.items():
        if key.startswith("tp0/"):
            assert torch.equal(resumed.state[key][: len(tensor)], tensor), key
    assert not resumed.state["tp0/model.embed_tokens.weight/exp_avg"][53:].any()


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_neox"])
def test_weights_that_save_pretrained_renames_get_the_jobs_names_back(model_type, backends, tmp_path):
    sizes = {"num_local_experts": 2, "intermediate_size": 24}
    run = backends.train(writer="trainer", model_type=model_type, sizes=sizes, **ONE_PROCESS)
    trained = list(dict.fromkeys(key.split("/")[1] for key in run.state if key.startswith("tp0/")))
    groups = [[name for name in trained if run.state[f"module/{name}"].ndim > 1]]
    groups.append([name for name in trained if name not in groups[0]])
    (tmp_path / "rules.toml").write_text(f"groups = {json.dumps(groups)}")
    backends.resume(run, converted(run, tmp_path, to="dcp", dp=2, rules=tmp_path / "rules.toml"), world=2, **FSDP2)


@pytest.mark.parametrize("writer", ["torch", "trainer"])
def test_compiled_layers_go_to_fsdp(writer, backends, tmp_path):
    run = backends.train(writer=writer, compiled=True, **zero(2))
    backends.resume(run, converted(run, tmp_path, to="dcp"), **FSDP2)


@pytest.mark.parametrize(
    ("options", "job"), [({"to": "dcp"}, FSDP2), ({"to": "deepspeed", "zero_stage": 2}, zero(2))], ids=["dcp", "zero"]
)
def test_a_parameter_that_trainer_never_had_a_gradient_for_stays_trainable(options, job, backends, tmp_path):
    run = backends.train(writer="trainer", unused=True, **ONE_PROCESS)
    backends.resume(run, converted(run, tmp_path, dp=2, **options), world=2, **job)


@pytest.mark.parametrize(("to", "job"), [("dcp", FSDP2), ("torch", ONE_PROCESS)])
def test_layers_under_checkpoint_wrapper_leave_deepspeed_and_come_back(to, job, backends, tmp_path):
    run = backends.train(writer="trainer", recomputed=True, **zero(2))
    target = converted(run, tmp_path, to=to)
    backends.resume(run, target, **job)
    megatron_ext.convert(target, tmp_path / "back", to="deepspeed", zero_stage=2, dp=2)
    backends.resume(run, tmp_path / "back")


def test_a_scheduler_that_accelerate_steps_for_each_process_is_a_loss_at_another_size(backends, tmp_path):
    run = backends.train(writer="accelerate", steps_by_process=True, **FSDP2)
    for to in ("torch", "dcp", "deepspeed"):
        with pytest.raises(CheckpointError, match=r"at 6 after 3 updates.*--accept-loss scheduler"):
            converted(run, tmp_path, to=to, dp=3)
    backends.resume(run, converted(run, tmp_path, to="deepspeed"), **zero(3))


@pytest.mark.parametrize("job", [ONE_PROCESS, FSDP2], ids=["one-process", "fsdp2"])
def test_lightnings_one_file_gives_two_groups_their_own_moments(job, backends, tmp_path):
    run = backends.train(writer="lightning", two_groups=True, **zero(2))
    backends.resume(run, converted(run, tmp_path, to="torch", dp=job.get("world", 2)) / "last.ckpt", **job)


def test_a_sharded_save_beside_an_earlier_runs_optimizer_is_refused(backends, tmp_path):
    shutil.copytree(backends.train(**TRAINER, **FSDP2).save, tmp_path / "mixed")
    shutil.copytree(backends.train(**TRAINER, **ONE_PROCESS).save, tmp_path / "mixed", dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="two saves are mixed"):
        megatron_ext.convert(tmp_path / "mixed", tmp_path / "out", to="deepspeed")


def test_an_earlier_runs_files_beside_deepspeeds_do_not_reach_the_result(backends, tmp_path):
    shutil.copytree(backends.train(**TRAINER, **FSDP2).save, tmp_path / "mixed")
    shutil.copytree(backends.train(**TRAINER, **zero(2)).save, tmp_path / "mixed", dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="is not of this save"):
        megatron_ext.convert(tmp_path / "mixed", tmp_path / "out", to="torch")


def test_trainer_decays_a_batch_norm_and_no_layer_norm(tmp_path):
    model = torch.nn.ModuleDict({"bn": torch.nn.BatchNorm1d(3), "ln": torch.nn.LayerNorm(3)})
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    torch.save(torch.optim.AdamW(model.parameters()).state_dict(), tmp_path / "optimizer.pt")
    checkpoint = FORMAT.read(tmp_path, FORMAT.find(tmp_path, None), Hints())
    assert trainer_groups.split(checkpoint) == (("bn.weight",), ("bn.bias", "ln.weight", "ln.bias"))
