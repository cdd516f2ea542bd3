"""GPT-NeoX's Llama-style models, against the logits that the trainer computed as it saved them."""

import json

import pytest
import torch
import yaml

import megatron_ext
from megatron_ext import CheckpointError
from support import corpus, models, reference
from support.corpus import Case
from support.damage import changing

SAVES = {name: Case(root) for name, root in corpus.folders("neox").items()}
WINDOWED = SAVES["windowed-z1-tp2"]  # linear1, the blocked layout and a sliding window
EARLY = SAVES["w1w2w3-weights-tp2"]  # the interleaved layout
FP16_NOISE = 0.02  # the trainer computed in fp16. A wrong layout is off by more than 1


def exported(save, target, **options):
    megatron_ext.export(save, target, format="hf", dtype="float32", **options)
    return models.from_pretrained(target)


def logit_gap(model, case):
    logits = models.logits(model, case.truth["probe/input_ids"].long())
    return float((logits - case.truth["probe/logits"]).abs().max())


def config_of(tag):
    return yaml.safe_load((tag / "configs/model.yml").read_text())


def reconfigured(case, save, without=(), **changes):
    _, tag = case.copy(save)
    config = {key: value for key, value in config_of(tag).items() if key not in without}
    (tag / "configs/model.yml").write_text(yaml.safe_dump(config | changes))
    return tag


def forget_the_trained_names(tag):
    for path in tag.glob("mp_rank_*"):
        with changing(path) as saved:
            saved["param_shapes"] = None


def with_block_tensor(save, name, shards, **changes):
    """The early save with one more tensor in its first block."""
    tag = reconfigured(EARLY, save, **changes)
    for path, shard in zip(sorted(tag.glob("layer_02-*")), shards, strict=True):
        with changing(path) as saved:
            saved[name] = shard.half()
    return tag


@pytest.mark.parametrize(("case", "model_type"), [(WINDOWED, "mistral"), (EARLY, "llama")], ids=["today", "early"])
def test_an_export_has_the_trainers_logits(case, model_type, tmp_path):
    model = exported(case.path, tmp_path / "model")
    assert model.config.model_type == model_type
    assert logit_gap(model, case) < FP16_NOISE
    assert megatron_ext.diff(case.path, tmp_path / "model").differences == []


@pytest.mark.parametrize("case", [WINDOWED, EARLY], ids=["today", "early"])
@pytest.mark.parametrize("degrees", [{"tp": 4}, {"tp": 1, "pp": 2, "dp": 2}], ids=str)
def test_a_reshaped_save_has_the_trainers_logits(case, degrees, tmp_path):
    megatron_ext.reshape(case.path, tmp_path / "out", **degrees)
    assert megatron_ext.verify(tmp_path / "out").problems == []
    assert logit_gap(exported(tmp_path / "out", tmp_path / "model"), case) < FP16_NOISE


@pytest.mark.skipif("neox-llama-gqa" not in corpus.folders("cases"), reason="needs the larger corpus")
def test_a_layout_that_is_given_serves_where_the_configs_prove_none(tmp_path):
    case = Case(corpus.folders("cases")["neox-llama-gqa"])
    model = exported(case.path, tmp_path / "model", args={"qkv_layout": "blocked"})
    assert model.config.architectures == ["LlamaForCausalLM"]
    assert logit_gap(model, case) < FP16_NOISE


def test_a_pipeline_becomes_one_module_and_a_pipeline_again(tmp_path):
    source = reconfigured(WINDOWED, tmp_path / "save", attention_config=[[["flash"], 2]])
    megatron_ext.reshape(source, tmp_path / "whole", tp=1, zero_stage=2)
    whole = corpus.tag_folder(tmp_path / "whole")
    assert config_of(whole)["pipe_parallel_size"] == 0
    module = reference.load(whole / "mp_rank_00_model_states.pt")["module"]
    assert set(module) == {f"sequential.{name}" for name in reference.weight_shards(source)}
    assert logit_gap(exported(whole, tmp_path / "model"), WINDOWED) < FP16_NOISE

    megatron_ext.reshape(whole, tmp_path / "piped", tp=2, pp=2, zero_stage=1)
    piped = corpus.tag_folder(tmp_path / "piped")
    assert config_of(piped)["pipe_parallel_size"] == 2
    for read in (reference.weight_shards, lambda tag: reference.zero_shards(tag, tp=2)):
        before, after = read(source), read(piped)
        assert before.keys() == after.keys()
        for name, shards in before.items():
            reference.assert_same(after[name], shards)


def test_global_attention_has_its_window_only_in_a_pipeline(tmp_path):
    with pytest.raises(CheckpointError, match="sliding_window_width only in a pipeline"):
        megatron_ext.reshape(WINDOWED.path, tmp_path / "out", tp=1, zero_stage=2)
    source = reconfigured(WINDOWED, tmp_path / "save", attention_config=[[["flash"], 2]])
    megatron_ext.reshape(source, tmp_path / "whole", tp=1, zero_stage=2)
    model = exported(tmp_path / "whole", tmp_path / "model", args={"attention_config": [[["global"], 2]]})
    assert model.config.model_type == "llama"
    with pytest.raises(CheckpointError, match="in its flash layers and not in its global ones"):
        exported(tmp_path / "whole", tmp_path / "mixed", args={"attention_config": ["global", "flash"]})


def test_a_position_bias_that_a_stage_shares_keeps_its_pp(tmp_path):
    tag = with_block_tensor(tmp_path / "save", "attention.rpe.weight", [torch.ones(32, 4)] * 2, pos_emb="rpe")
    with pytest.raises(CheckpointError, match="Under pos_emb rpe"):
        megatron_ext.reshape(tag, tmp_path / "out", pp=2)


def test_a_stage_that_the_trainer_does_not_run_with_tp_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="does not run ZeRO stage 2 with TP=2"):
        megatron_ext.reshape(WINDOWED.path, tmp_path / "out", zero_stage=2)


@pytest.mark.parametrize("changes", [{"without": ["wandb_run_name"]}, {"mlp_type": "llama"}], ids=["neither", "both"])
def test_the_layout_is_asked_for_unless_the_configs_date_the_run(changes, tmp_path):
    tag = reconfigured(WINDOWED, tmp_path / "save", **changes)
    with pytest.raises(CheckpointError, match="--arg qkv_layout=blocked for GPT-NeoX from commit 96c242eb"):
        megatron_ext.reshape(tag, tmp_path / "out", tp=1)
    megatron_ext.reshape(tag, tmp_path / "out", dp=2)
    assert logit_gap(exported(tag, tmp_path / "model", args={"qkv_layout": "blocked"}), WINDOWED) < FP16_NOISE


def test_heads_that_the_early_layout_could_not_serve_prove_the_later(tmp_path):
    tag = reconfigured(EARLY, tmp_path / "save", without=["mlp_type"])
    args = {"num_attention_heads": 16, "num_kv_heads": 4}  # half a row of k for each query head
    for path in tag.glob("layer_0[23]-*"):
        with changing(path) as saved:
            saved["attention.query_key_value.weight"] = saved["attention.query_key_value.weight"][:24].clone()
    shards = reference.weight_shards(tag)["2.attention.query_key_value.weight"]
    model = exported(tag, tmp_path / "model", args=args)
    assert torch.equal(
        model.model.layers[0].self_attn.q_proj.weight, torch.cat([shards[0][:16], shards[1][:16]]).float()
    )


def test_the_window_counts_the_querys_own_token(tmp_path):
    assert exported(WINDOWED.path, tmp_path / "model").config.sliding_window == 6
    wide = reconfigured(WINDOWED, tmp_path / "wide", sliding_window_width=15)
    assert exported(wide, tmp_path / "llama").config.model_type == "llama"


def test_the_early_norm_is_noted_with_an_epsilon_that_comes_closer(tmp_path):
    result = megatron_ext.export(EARLY.path, tmp_path / "out", format="hf")
    assert any("--arg rms_norm_epsilon=1e-10 " in note for note in result.notes)
    result = megatron_ext.export(WINDOWED.path, tmp_path / "today", format="hf")
    assert not any("rms_norm_epsilon" in note for note in result.notes)


def test_without_configs_no_setting_is_assumed(tmp_path):
    _, tag = WINDOWED.copy(tmp_path / "save")
    config = config_of(tag) | {"qkv_layout": "blocked"}
    (tag / "configs/model.yml").unlink()
    needed = ["norm", "rms_norm_epsilon", "activation", "rotary_emb_base", "rotary_pct", "num_kv_heads", "qkv_layout"]
    args = {key: config[key] for key in [*needed, "pos_emb", "gpt_j_residual", "sliding_window_width"]}
    for key in needed:
        with pytest.raises(CheckpointError, match=f"--arg {key}="):
            exported(tag, tmp_path / "model", args={name: value for name, value in args.items() if name != key})
    assert logit_gap(exported(tag, tmp_path / "model", args=args), WINDOWED) < FP16_NOISE


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"activation": "geglu"}, "gated MLP with the activation 'geglu'"),
        ({"norm": "scalenorm"}, "the norm 'scalenorm'"),
        ({"gpt_j_residual": True}, "parallel_residual"),
        ({"rotary_pct": 0.4}, "rotary_fraction"),
        ({"use_qk_layernorm": True}, "use_qk_layernorm"),
        ({"moe_num_experts": 4}, "moe_num_experts"),
        ({"te_layernorm_mlp": True}, "te_layernorm_mlp"),
        ({"train_impl": "rm"}, "reward head"),
        ({"scaled_upper_triang_masked_softmax_fusion": True}, "ignores the window"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_family_computes_is_refused_by_name(changes, cause, tmp_path):
    tag = reconfigured(WINDOWED, tmp_path / "save", **changes)
    with pytest.raises(CheckpointError, match=cause):
        exported(tag, tmp_path / "model")


def test_blocks_without_attention_are_refused_by_name(tmp_path):
    megatron_ext.reshape(EARLY.path, tmp_path / "save", tp=1)
    tag = corpus.tag_folder(tmp_path / "save")
    (tag / "megatron_ext.json").unlink(missing_ok=True)
    forget_the_trained_names(tag)
    (tag / "configs/z.yml").write_text(json.dumps({"attention_config": [[["mamba"], 2]]}))
    for path in tag.glob("layer_0[23]-*"):
        torch.save({"mixer.A_log": torch.ones(8, 4).half()}, path)
    with pytest.raises(CheckpointError, match=r"mamba layers \(attention_config\)"):
        megatron_ext.reshape(tag, tmp_path / "out", tp=2)
    with pytest.raises(CheckpointError, match=r"mamba layers \(attention_config\)"):
        exported(tag, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "shape"), [("attention.qk_layernorm.scale", (8, 4)), ("attention.alibi_embed.slopes", (8,))]
)
def test_what_each_head_has_of_its_own_goes_with_the_head(name, shape, tmp_path):
    whole = torch.randn(shape).half()
    tag = with_block_tensor(tmp_path / "save", name, [shard.clone() for shard in whole.chunk(2)])
    megatron_ext.reshape(tag, tmp_path / "out", tp=4)
    shards = reference.weight_shards(corpus.tag_folder(tmp_path / "out"))[f"2.{name}"]
    reference.assert_same(shards, dict(enumerate(whole.chunk(4))))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("attention.qk_layernorm.weight", {}, "use_qk_layernorm works on a rank's heads together"),
        ("attention.qk_layernorm.scale", {"rmsnorm_fusion": True}, "use_qk_layernorm works on a rank's heads together"),
        ("attention.qk_layernorm.scale", {"te_rowparallel": True, "gpt_j_residual": True}, "over the ranks twice"),
    ],
)
def test_a_model_that_depends_on_its_tp_keeps_it(name, changes, cause, tmp_path):
    tag = with_block_tensor(tmp_path / "save", name, [torch.ones(4, 4)] * 2, **changes)
    with pytest.raises(CheckpointError, match=cause):
        megatron_ext.reshape(tag, tmp_path / "out", tp=1, args={"qkv_layout": "interleaved"})
    megatron_ext.reshape(tag, tmp_path / "out", pp=2)


def test_transformer_engines_norms_are_the_same_norms(tmp_path):
    tag = reconfigured(EARLY, tmp_path / "save", norm="te_rmsnorm")
    forget_the_trained_names(tag)
    for path in tag.glob("layer_*"):
        with changing(path) as saved:
            for name in [name for name in saved if name.endswith(".scale")]:
                saved[name.replace(".scale", ".norm.weight")] = saved.pop(name)
    assert logit_gap(exported(tag, tmp_path / "model"), EARLY) < FP16_NOISE
