"""What we write is loaded by real Megatron-Core, and what that writes is read."""

import json
import re

import pytest
import torch
import transformers

import megatron_ext
from support import core, corpus, models, reference
from support.core import MOE, NEW, OLD, OLDEST

# Another topology adds up in another order, in bf16. Moments of zero are off by 0.04 and more.
LOSS_TOLERANCE = 0.005
IDS = torch.arange(32).view(2, 16) * 5 % 190
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 500000.0}
MDS_NAMES = {
    r"(tied_modules\.embed|1)\.(\w+_embeddings)": r"embedding.\2",
    r"input_layernorm\.": "self_attention.linear_qkv.layer_norm_",
    r"post_attention_layernorm\.": "mlp.linear_fc1.layer_norm_",
    r"query_key_value": "linear_qkv",
    r"self_attention\.dense": "self_attention.linear_proj",
    r"dense_h_to_4h": "linear_fc1",
    r"dense_4h_to_h": "linear_fc2",
    r"\d+\.lm_head": "output_layer",
    r"^\d+\.(?=weight|bias)": "decoder.final_layernorm.",
    r"^\d+(?=\.)": lambda layer: f"decoder.layers.{int(layer[0]) - 2}",
}


def assert_goes_on(case, run, expected=None):
    core.assert_same_states(core.states_in(run["recorded"]), expected or core.states_in(case.truth))
    assert "weights_unlike_their_masters" not in run
    assert run["steps"] == [4, 5, 6, 7]
    assert run["lrs"] == pytest.approx(case.meta["lrs"][3:], rel=1e-12)
    assert run["losses"] == pytest.approx(case.meta["losses"][3:], abs=LOSS_TOLERANCE)


def another_topology(case):
    degrees = case.meta["topology"]
    if degrees["ep"] > 1:
        return {"tp": 1, "pp": 2, "dp": 1, "ep": 1} if degrees["dp"] == 2 else {"dp": 4, "ep": 4}
    return {"tp": 1, "pp": 3 - degrees["pp"], "dp": 2} if degrees["tp"] == 2 else {"tp": 2, "pp": 1, "dp": 1}


def sweep(cases, always):
    """All are written in one form, and test_core_saves.py reads each. So a few do unless the run is exhaustive."""
    cases = [case for case in cases if case is not core.CORRUPT]
    params = [pytest.param(c, id=c.name) if re.search(always, c.name) else corpus.further(c, c.name) for c in cases]
    return pytest.mark.parametrize("case", params)


@sweep(core.CASES.values(), always="modelspace|moe-dpr|plain")
def test_each_case_resumes_at_another_topology(case, tmp_path):
    result = megatron_ext.reshape(case.path, tmp_path / "out", **another_topology(case))
    assert_goes_on(case, core.resume(case, result))


@sweep([case for case in core.CASES.values() if "moe" not in case.name], always="modelspace")
def test_and_in_an_older_release(case, tmp_path):
    result = megatron_ext.reshape(case.path, tmp_path / "out", **another_topology(case))
    assert_goes_on(case, core.resume(case, result, "--optimizer", "distributed", release=OLD))


SHARED_EXPERT = "--qk-layernorm --moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate"
BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 1000"
TIED = {"untie_embeddings_and_output_weights": False, "add_bias_linear": True, "num_layers": 4}
# How a job is saved, and what it is then reshaped to.
JOBS = {
    "uneven stages": (
        {"like": OLDEST, "pp": 2, "model": TIED, "save_flags": "--decoder-first-pipeline-num-layers 1"},
        {"pp": 2, "vpp": 2},
    ),
    "shared expert, stages, local": (
        {"like": MOE, "pp": 2, "dp": 2, "ep": 2, "flags": SHARED_EXPERT, "save_flags": f"--layers local {BUCKETS}"},
        {"pp": 1, "dp": 1, "ep": 1},
    ),
    "a dense layer among the experts": ({"like": MOE, "flags": "--moe-layer-freq [0,1]"}, {"dp": 2, "ep": 2}),
    "by rank, with buckets and chunks": (
        {"like": OLDEST, "pp": 2, "vpp": 2, "dp": 2, "model": TIED, "save_flags": f"--ckpt-format torch {BUCKETS}"},
        {"tp": 2, "pp": 1, "dp": 1},
    ),
    "by rank, with experts": ({"like": MOE, "dp": 2, "ep": 2, "save_flags": "--ckpt-format torch"}, {"ep": 1}),
    "more TP ranks than key heads": ({"like": OLDEST, "tp": 4}, {"tp": 1}),
    "a rate for the embedding": ({"like": OLDEST, "pp": 2, "flags": "--decoupled-lr 0.005"}, {"pp": 1}),
    "fp16": ({"like": OLDEST, "dtype": "fp16", "flags": "--initial-loss-scale 16 --loss-scale-window 2"}, {"dp": 2}),
}


USUAL_JOBS = ("uneven stages", "by rank, with experts", "fp16")


@pytest.mark.parametrize("kind", [kind if kind in USUAL_JOBS else corpus.further(kind) for kind in JOBS])
def test_other_jobs_are_read_and_resume(kind, tmp_path):
    settings, degrees = JOBS[kind]
    case = core.new_case(tmp_path / "case", **settings)
    assert megatron_ext.verify(case.path).ok
    run = core.resume(case, megatron_ext.reshape(case.path, tmp_path / "out", **degrees))
    assert_goes_on(case, run)
    assert run["loss_scale"] == case.meta["loss_scale"]


def test_experts_load_in_local_layers_too(tmp_path):
    result = megatron_ext.reshape(MOE.path, tmp_path / "out", dp=1, ep=1)
    assert_goes_on(MOE, core.resume(MOE, result, "--layers", "local"))


def test_a_reshape_keeps_the_dropout_of_the_same_job(tmp_path):
    case = core.new_case(tmp_path / "case", OLDEST, flags="--hidden-dropout 0.3", tp=2)
    run = core.resume(case, megatron_ext.reshape(case.path, tmp_path / "out"))
    assert run["losses"] == case.meta["losses"][3:]


def test_the_rescue_of_shifted_state_resumes_from_the_right_weights(tmp_path):
    case = core.CORRUPT
    result = megatron_ext.edit(case.path, tmp_path / "out", trust="weights", reset_moments=True, pp=1, dp=1)
    run = core.resume(case, result)
    expected = core.states_in(case.truth)
    expected = {key: t.bfloat16().float() if key[1] == "fp32" else torch.zeros_like(t) for key, t in expected.items()}
    core.assert_same_states(core.states_in(run["recorded"]), expected)
    assert run["losses"][0] == pytest.approx(case.meta["losses"][3], abs=LOSS_TOLERANCE)


def in_cores_names(case):
    states = {}
    for (name, state), tensor in reference.true_states(case).items():
        for pattern, replacement in MDS_NAMES.items():
            name = re.sub(pattern, replacement, name)
        states[name, state] = tensor
    return states


@pytest.mark.parametrize("release", [NEW, OLD])
@corpus.each(lambda case: re.match("mds-(llama-gqa|gpt)-bf16", case.name))
def test_megatron_deepspeeds_run_goes_on_with_the_printed_flags_alone(case, release, tmp_path):
    result = megatron_ext.convert(case.path, tmp_path / "out", to="megatron-core", tp=1, pp=2, dp=1)
    run = core.resume(case, result, *["--bare"] * (release == NEW), release=release)
    assert_goes_on(case, run, in_cores_names(case))


def test_a_run_goes_on_in_fp32(tmp_path):
    case = corpus.LLAMA
    result = megatron_ext.convert(case.path, tmp_path / "out", to="megatron-core", tp=1, pp=1, dtype="float32")
    assert_goes_on(case, core.resume(case, result, "--bare"), in_cores_names(case))


FAMILIES = {
    "gpt2": ("gpt2", {}, {"tp": 1, "pp": 2}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 16384}, {}),
    "mistral": ("mistral", {"sliding_window": 5}, {}),
    "qwen2": ("qwen2", {}, {"tp": 2}),
    "qwen3": ("qwen3", {}, {"tp": 2}),
    "phi3": ("phi3", {"sliding_window": 7, "partial_rotary_factor": 0.5}, {}),
    "mixtral": ("mixtral", {}, {"dp": 2, "ep": 2}),
    "qwen3_moe": ("qwen3_moe", {}, {}),
    "qwen3_moe, renormalised": ("qwen3_moe", {"norm_topk_prob": True}, {}),
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_gives_the_same_logits_in_both_directions(kind, tmp_path):
    family, changes, degrees = FAMILIES[kind]
    models.tiny(family, torch.bfloat16, vocab_size=200, **changes).save_pretrained(tmp_path / "model")
    result = megatron_ext.convert(tmp_path / "model", tmp_path / "out", to="megatron-core", **degrees)
    in_megatron = core.logits(result, IDS)
    expected = models.logits(models.from_pretrained(tmp_path / "model").float(), IDS)
    torch.testing.assert_close(in_megatron, expected, atol=1e-4, rtol=0)

    (tmp_path / "out/release/config.json").unlink()  # so that only Megatron's arguments tell the model
    megatron_ext.convert(tmp_path / "out", tmp_path / "back", to="hf")
    torch.testing.assert_close(
        models.logits(models.from_pretrained(tmp_path / "back"), IDS), in_megatron, atol=1e-4, rtol=0
    )


@pytest.mark.hub
def test_a_published_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt").input_ids
    expected = models.logits(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids)
    result = megatron_ext.convert(name, tmp_path / "out", to="megatron-core")
    torch.testing.assert_close(core.logits(result, ids, "--vocab-size", 49152), expected, atol=1e-3, rtol=0)
    megatron_ext.convert(tmp_path / "out", tmp_path / "back", to="hf", dtype="bfloat16")
    assert torch.equal(models.logits(models.from_pretrained(tmp_path / "back").float(), ids), expected)


def test_trainers_run_goes_on_in_megatron_core(tmp_path):
    case = corpus.TRAINER
    with pytest.raises(megatron_ext.CheckpointError, match="--accept-loss scheduler"):
        megatron_ext.convert(case.path, tmp_path / "out", to="megatron-core")
    result = megatron_ext.convert(case.path, tmp_path / "out", to="megatron-core", dp=1, accept_loss="scheduler")
    assert "--override-opt-param-scheduler" in result.flags
    (tmp_path / "case").mkdir()
    sizes = {"model": OLDEST.meta["model"] | {"true_vocab_size": 51}, "optimizer": {"global_batch_size": 4}}
    (tmp_path / "case/meta.json").write_text(json.dumps(OLDEST.meta | sizes))
    run = core.resume(corpus.Case(tmp_path / "case"), result, "--bare", "--seq-length", 16, "--lr-decay-iters", 10)

    loaded = core.states_in(run["recorded"])
    for (name, state), tensor in reference.true_states(case).items():
        if found := re.fullmatch(r"model\.(layers\.\d\.)self_attn\.k_proj\.weight", name):
            by_group = loaded[f"decoder.{found[1]}self_attention.linear_qkv.weight", state].view(2, 4, 6, 24)
            assert torch.equal(by_group[:, 2].flatten(0, 1), tensor)
        elif found := re.fullmatch(r"model\.(layers\.\d\.)mlp\.up_proj\.weight", name):
            assert torch.equal(loaded[f"decoder.{found[1]}mlp.linear_fc1.weight", state][37:], tensor)
    assert run["steps"] == [4, 5, 6, 7]
    assert run["lrs"][0] == pytest.approx(0.007)  # the job's own linear decay, at the saved step
    megatron_ext.export(case.path, tmp_path / "model", format="hf")
    expected = models.logits(models.from_pretrained(tmp_path / "model"), run["recorded"]["probe/input_ids"])
    torch.testing.assert_close(run["recorded"]["probe/logits"], expected, atol=1e-4, rtol=0)
