"""Megatron-Core's real saves, against what their jobs held."""

import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.storage import hub
from support import core, corpus, models, reference
from support.core import CORRUPT, ITERATION, MOE, OLDEST, copy_of
from support.damage import changing

FAMILY_CASE = corpus.folders("cases").get("hf-import-families")


def as_torch_loads(folder):
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in entries.items() if hasattr(e, "size")}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def with_args(folder, **changes):
    with changing(folder / "common.pt") as common:
        vars(common["args"]).update(changes)


@core.each()
def test_the_state_is_what_the_job_held(case):
    core.assert_same_states(core.states_read_from(case.path), core.states_in(case.truth))
    assert megatron_ext.verify(case.path).ok
    report = megatron_ext.inspect(case.path, gpus=4)
    assert report.topology == {key: case.meta["topology"][key] for key in ("tp", "pp", "dp", "ep")}
    assert (report.step, report.consumed_samples, report.optimizer["step"], report.warnings) == (3, 36, 3, [])
    assert report.model["vocab_size"] == case.meta["model"]["true_vocab_size"]
    assert {fit["tp"] * fit["pp"] * fit["dp"] for fit in report.fits} == {4}


@core.each()
def test_transformers_gives_the_jobs_logits(case, tmp_path):
    megatron_ext.convert(case.path, tmp_path / "out", to="hf")
    found = models.logits(models.from_pretrained(tmp_path / "out"), case.truth["probe/input_ids"])
    torch.testing.assert_close(found, case.truth["probe/logits"][..., :197], atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", [MOE, OLDEST], ids=["experts", "dense"])
def test_a_run_for_plain_torch_has_transformers_names_and_goes_on(case, tmp_path):
    megatron_ext.convert(case.path, tmp_path / "out", to="torch")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.load_state_dict(torch.load(tmp_path / "out/pytorch_model.bin"))
    saved = torch.load(tmp_path / "out/optimizer.pt")
    named = dict(model.named_parameters())
    optimizer = torch.optim.AdamW([{"params": [named[n] for n in g["param_names"]]} for g in saved["param_groups"]])
    optimizer.load_state_dict(saved)

    losses = []
    for step in (4, 5, 6):
        for group in optimizer.param_groups:
            group["lr"] = case.meta["lrs"][step - 1]
        batch = case.truth[f"batches/step{step}"]
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert losses == pytest.approx(case.meta["losses"][3:6], abs=0.01)

    megatron_ext.convert(tmp_path / "out", tmp_path / "back", to="megatron-core", accept_loss="global-batch rank-state")
    core.assert_same_states(core.states_read_from(tmp_path / "back"), core.states_in(case.truth))


def test_torch_loads_a_reshape_with_layers_and_experts_stacked(tmp_path):
    result = megatron_ext.reshape(MOE.path, tmp_path / "out", tp=2, pp=2, dp=2, ep=2)
    assert "--expert-model-parallel-size 2 --make-vocab-size-divisible-by 100" in " ".join(result.flags)
    stack = as_torch_loads(tmp_path / "out" / ITERATION)[
        "optimizer.state.exp_avg.decoder.layers.mlp.experts.experts.linear_fc1.weight"
    ]
    assert torch.equal(stack[1, 3], MOE.truth["whole/decoder.layers.1.mlp.experts.3.linear_fc1.weight/exp_avg"])
    assert megatron_ext.diff(MOE.path, tmp_path / "out").same


def test_there_and_back_keeps_all_of_the_run(tmp_path):
    megatron_ext.convert(corpus.LLAMA.path, tmp_path / "core", to="megatron-core")
    common = torch.load(tmp_path / "core" / ITERATION / "common.pt", weights_only=False)
    assert (common["args"].consumed_train_samples, common["opt_param_scheduler"]["num_steps"]) == (36, 36)
    megatron_ext.convert(tmp_path / "core", tmp_path / "back", to="deepspeed")
    assert megatron_ext.diff(corpus.LLAMA.path, tmp_path / "core").differences == []
    shards = reference.zero_shards(tmp_path / "back/global_step3", tp=2)
    reference.assert_same(reference.merged(corpus.LLAMA, shards), reference.true_states(corpus.LLAMA))


def test_shifted_state_is_named_and_only_its_weights_go_on(tmp_path):
    verdict = megatron_ext.verify(CORRUPT.path)
    assert not verdict.ok
    assert "wrong offsets" in verdict.problems[0].message
    for trust in (None, "masters", "weights"):
        with pytest.raises(CheckpointError, match="--trust weights --reset-moments"):
            megatron_ext.reshape(CORRUPT.path, tmp_path / "out", trust=trust)
    megatron_ext.export(CORRUPT.path, tmp_path / "out", trust="weights")
    for name, weight in load_file(tmp_path / "out/model.safetensors").items():
        assert torch.equal(weight, CORRUPT.truth[f"whole/{name}/fp32"].bfloat16().float())


def test_buckets_that_the_bytes_do_not_bear_out_are_refused(tmp_path):
    """Two EP ranks' buckets have the same lengths."""
    index = copy_of(MOE, tmp_path / "save") / ITERATION / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    places = metadata.storage_data
    for key in [key for key in places if key.fqn.startswith("chained_1") and "idx_0.gbuf" in key.fqn]:
        other = type(key)(key.fqn.replace("idx_0.gbuf", "idx_1.gbuf"), key.offset)
        places[key], places[other] = places[other], places[key]
    index.write_bytes(pickle.dumps(metadata))
    assert not megatron_ext.verify(tmp_path / "save").ok
    with pytest.raises(CheckpointError, match=r"in no known order.*--accept-loss optimizer-state"):
        megatron_ext.reshape(tmp_path / "save", tmp_path / "out", trust="masters")


@pytest.mark.parametrize(
    ("removed", "named"),
    [
        ("__1_0.distcp", "__1_0.distcp is missing"),
        (".metadata", "has no .metadata"),
        ("metadata.json", "has no metadata.json"),
        ("common.pt", "common.pt is missing"),
    ],
)
def test_a_missing_file_is_named(removed, named, tmp_path):
    (copy_of(OLDEST, tmp_path / "save") / ITERATION / removed).unlink()
    with pytest.raises(CheckpointError, match=named):
        megatron_ext.reshape(tmp_path / "save", tmp_path / "out")
    assert not megatron_ext.verify(tmp_path / "save").ok


def test_the_tracker_or_the_tag_chooses_the_iteration(tmp_path):
    save = copy_of(OLDEST, tmp_path / "save")
    (save / "latest_checkpointed_iteration.txt").write_text("4\r\n")
    with pytest.raises(CheckpointError, match=f"names '4', which is not there. Choose --tag {ITERATION}"):
        megatron_ext.inspect(save)
    for path, tag in [(save, "3"), (save, ITERATION), (save / ITERATION, None)]:
        assert megatron_ext.inspect(path, tag=tag).step == 3


@pytest.mark.parametrize(
    ("degrees", "named"),
    [
        ({"tp": 3}, "Choose 1, 2 or 4"),
        ({"pp": 3}, "has 2 layers"),
        ({"pp": 2, "vpp": 2}, "has 2 layers"),
        ({"vpp": 2}, "need a pipeline"),
        ({"dp": 3}, "Choose --ep 1"),
        ({"zero_stage": 1}, "does not apply"),
        ({"padded_vocab_size": 196}, "has 197 tokens"),
    ],
)
def test_a_job_that_megatron_would_not_start_is_refused(degrees, named, tmp_path):
    with pytest.raises(CheckpointError, match=named):
        megatron_ext.reshape(MOE.path, tmp_path / "out", **degrees)
    assert not (tmp_path / "out").exists()


def test_an_edit_must_leave_the_layers_alike(tmp_path):
    with pytest.raises(CheckpointError, match="must be alike"):
        megatron_ext.edit(OLDEST.path, tmp_path / "out", drop=r"decoder\.layers\.1\..*")
    result = megatron_ext.edit(OLDEST.path, tmp_path / "out", add_tokens=20, reset_step=True)
    report = megatron_ext.inspect(tmp_path / "out")
    assert (report.model["vocab_size"], report.model["padded_vocab_size"], report.step) == (217, 224, 0)
    assert "--vocab-size 216" in " ".join(result.flags)


@pytest.mark.parametrize(
    "setting", [{"rotary_interleaved": True}, {"softmax_type": "off-by-one"}, {"spec": ["a", "b"]}]
)
def test_what_changes_the_function_is_reshaped_and_not_exported(setting, tmp_path):
    with_args(copy_of(OLDEST, tmp_path / "save") / ITERATION, **setting)
    megatron_ext.reshape(tmp_path / "save", tmp_path / "out", tp=1)
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        megatron_ext.convert(tmp_path / "out", tmp_path / "model", to="hf")


@pytest.mark.parametrize(
    ("case", "named"),
    [(corpus.BLOOM, "positions = alibi"), (corpus.NEOX, "parallel_residual"), (corpus.STAGE_3, "--config")],
)
def test_what_megatron_core_cannot_express_is_refused_by_name(case, named, tmp_path):
    with pytest.raises(CheckpointError, match=named):
        megatron_ext.convert(case.path, tmp_path / "out", to="megatron-core")


def test_a_run_with_other_groups_than_megatrons_is_a_loss(tmp_path):
    groups = [{"lr": 0.5}, {"lr": 0.5, "weight_decay": 0.3}]
    with pytest.raises(CheckpointError, match=r"has treated .*layernorm.* otherwise.*--accept-loss optimizer-state"):
        megatron_ext.convert(corpus.LLAMA.path, tmp_path / "out", to="megatron-core", group_settings=groups)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "phi3", "mixtral", "qwen3_moe"])
def test_import_chooses_a_trainer_that_can_run_the_model(family, tmp_path):
    model = models.tiny(family)
    model.save_pretrained(tmp_path / "model")
    megatron_ext.import_model(tmp_path / "model", tmp_path / "out")
    assert megatron_ext.inspect(tmp_path / "out").format == (
        "native" if family in ("llama", "phi3") else "megatron-core"
    )
    assert megatron_ext.diff(tmp_path / "model", tmp_path / "out").same
    megatron_ext.export(tmp_path / "out", tmp_path / "back", format="hf")
    assert type(models.from_pretrained(tmp_path / "back")) is type(model)
    assert torch.equal(models.logits(models.from_pretrained(tmp_path / "back")), models.logits(model))


def test_import_refuses_before_it_fetches_any_weights(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"}))
    fetched = []
    monkeypatch.setattr(hub, "locate", lambda model, weights: fetched.append(weights) or tmp_path)
    with pytest.raises(CheckpointError, match=r"q_layernorm.*Choose --trainer megatron-core"):
        megatron_ext.import_model("owner/model", tmp_path / "out", trainer="deepspeedai")
    assert fetched == [False]


def test_a_rotary_scaling_that_is_not_megatrons_is_a_loss(tmp_path):
    rotary = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "rope_theta": 500.0,
    }
    model = models.tiny("llama", rope_parameters=rotary | {"original_max_position_embeddings": 16})
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(CheckpointError, match="--accept-loss rotary-scaling"):
        megatron_ext.import_model(tmp_path / "model", tmp_path / "out")
    megatron_ext.import_model(tmp_path / "model", tmp_path / "out", accept_loss="rotary-scaling")
    megatron_ext.export(tmp_path / "out", tmp_path / "back", format="hf")
    assert torch.equal(models.logits(models.from_pretrained(tmp_path / "back")), models.logits(model))


@pytest.mark.skipif(FAMILY_CASE is None, reason="needs the corpus")
@pytest.mark.parametrize("name", ["llama31", "mixtral", "phi3", "qwen2", "qwen3"])
def test_the_corpus_families(name, tmp_path):
    accepted = "rotary-scaling" if name == "llama31" else None
    megatron_ext.import_model(FAMILY_CASE / "base" / name, tmp_path / "out", tp=1, accept_loss=accepted)
    megatron_ext.export(tmp_path / "out", tmp_path / "back", format="hf")
    truth = load_file(FAMILY_CASE / "truth.safetensors")
    found = models.logits(models.from_pretrained(tmp_path / "back"), truth["probe/input_ids"])
    torch.testing.assert_close(found, truth[f"probe/logits/{name}"], atol=1e-5, rtol=0)


def test_diff_holds_a_run_under_transformers_names_against_its_conversion(tmp_path):
    megatron_ext.convert(corpus.TRAINER.path, tmp_path / "core", to="megatron-core", accept_loss="scheduler")
    assert megatron_ext.diff(corpus.TRAINER.path, tmp_path / "core").differences == []
    reset = r"decoder\.layers\.1\.mlp\.linear_fc2\.weight"
    megatron_ext.edit(tmp_path / "core", tmp_path / "edited", reset_moments=reset)
    assert len(megatron_ext.diff(tmp_path / "edited", corpus.TRAINER.path).differences) == 2
