"""What export and import write under default settings is right for transformers and the trainers, or is refused."""

import json
import re
from collections import OrderedDict

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.models import hf_names
from support import corpus, models, reference, synthetic
from support.damage import changing
from support.reference import assert_same
from support.synthetic import saved_at_stage_0

EXCLUDED = corpus.CASES["zero3-bf16-excludefrozen-dp2-ds0.20.3"]
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {"num_key_value_heads": 2, "head_dim": 8}),
    "bert": ("BertForSequenceClassification", {}),
    "bare": ("BertModel", {}),
}


def tiny(kind, **changes):
    name, settings = MODELS[kind]
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(architectures=[name], **SIZES | settings | changes))


def loaded(model, folder):
    back, found = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    return back


def tokenizer_in(folder, eos):
    vocabulary = {f"t{number}" if number != eos else "<|endoftext|>": number for number in range(50)}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, [])
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("prefix", ["model.", "bert.", "net.model."])
def test_a_wrappers_prefix_is_refused_with_the_flag_that_mends_it(kind, prefix, tmp_path):
    model = tiny(kind)
    model.config.save_pretrained(tmp_path / "config")
    save = saved_at_stage_0(tmp_path / "last.ckpt", model.state_dict(prefix=prefix), "checkpoint")
    advised = ()
    for _ in range(prefix.count(".") + 1):
        try:
            megatron_ext.export(save, tmp_path / "out", format="hf", config=tmp_path / "config", strip_prefix=advised)
            break
        except CheckpointError as error:
            advised = re.search(r"Pass --strip-prefix (\S+)", str(error))[1]
    assert advised == prefix
    assert_same(loaded(model, tmp_path / "out").state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_under_its_own_names_needs_no_flag(kind, tmp_path):
    model = tiny(kind)
    model.config.save_pretrained(tmp_path / "config")
    compiled = {re.sub(r"(\.\d\.)", r"\1_orig_mod.", name): value for name, value in model.state_dict().items()}
    save = saved_at_stage_0(tmp_path / "save", compiled)
    megatron_ext.export(save, tmp_path / "out", format="hf", config=tmp_path / "config")
    assert_same(loaded(model, tmp_path / "out").state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("kind", "frozen", "named"),
    [
        ("llama", "mlp", "model.layers.0.mlp.gate_proj.weight"),
        ("llama", "lm_head", "lm_head.weight"),
        ("qwen3", "layers.1.", "model.layers.1.self_attn.q_proj.weight"),
        ("qwen3", "embed_tokens", "model.embed_tokens.weight"),
        ("qwen3", "lm_head", "lm_head.weight"),
        ("bert", "layer.0.", "bert.encoder.layer.0.*"),
    ],
)
def test_weights_that_the_config_implies_must_be_there(kind, frozen, named, tmp_path):
    model = tiny(kind)
    model.save_pretrained(tmp_path / "base")
    module = model.state_dict()
    for name in [name for name in module if frozen in name]:
        del module[name]
    save = saved_at_stage_0(tmp_path / "save", module)
    model.config.save_pretrained(save)
    with pytest.raises(
        CheckpointError, match=f"(config calls for|never saved:) {re.escape(named.rstrip('*'))}.*--base"
    ):
        megatron_ext.export(save, tmp_path / "out", format="hf")
    megatron_ext.export(save, tmp_path / "part", format="hf", allow_missing=True)
    assert_same(load_file(tmp_path / "part/model.safetensors"), module)
    megatron_ext.export(save, tmp_path / "out", format="hf", base=tmp_path / "base")
    assert_same(loaded(model, tmp_path / "out").state_dict(), model.state_dict())


def test_lacking_weights_are_seen_through_wrappers():
    model = tiny("llama", tie_word_embeddings=True)
    config = model.config.to_dict()
    names = ["base_model.model." + name.replace("k_proj.", "k_proj.base_layer.") for name in model.state_dict()]
    assert hf_names.lacking_weights(config, names) == []
    assert hf_names.lacking_weights(config, ["tied_modules.embed.word_embeddings.weight", "2.mlp.dense.weight"]) == []
    adapter = ["base_model.model.model.layers.0.self_attn.k_proj.ia3_l.default"]
    assert {*hf_names.lacking_weights(config, adapter)} == {*model.state_dict()} - {"lm_head.weight"}


def test_a_head_that_was_trained_apart_is_not_tied(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    truth = synthetic.stage_2(tmp_path / "save", [shapes.values()], 1, shapes)
    model.config.save_pretrained(tmp_path / "save")
    megatron_ext.export(tmp_path / "save", tmp_path / "out", format="hf")
    back = loaded(model, tmp_path / "out")
    assert not back.config.tie_word_embeddings
    assert_same(back.state_dict(), {name: truth[name, "fp32"] for name in shapes})


def test_a_config_from_before_the_vocabulary_grew_is_refused(tmp_path):
    save = saved_at_stage_0(tmp_path / "save", tiny("qwen3", vocab_size=52).state_dict())
    tiny("qwen3").config.save_pretrained(save)
    with pytest.raises(CheckpointError, match=r"calls for 50 \(vocab_size\), and lm_head.weight has 52"):
        megatron_ext.export(save, tmp_path / "out", format="hf")


def test_one_shard_of_a_base_leads_to_the_others_or_is_refused(tmp_path):
    truth = reference.true_model(EXCLUDED)
    shards = {name: f"model-0000{1 + ('frozen_head.1' in name)}-of-00002.safetensors" for name in truth}
    (base := tmp_path / "base").mkdir()
    for file in set(shards.values()):
        save_file({name: truth[name].clone() for name in truth if shards[name] == file}, base / file)
    first = base / "model-00001-of-00002.safetensors"
    with pytest.raises(CheckpointError, match="one shard of 2, and no index"):
        megatron_ext.export(EXCLUDED.path, tmp_path / "out", base=first)
    (base / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    megatron_ext.export(EXCLUDED.path, tmp_path / "out", base=first)
    assert_same(load_file(tmp_path / "out/model.safetensors"), truth)


def test_a_base_that_lacks_a_layer_is_refused(tmp_path):
    module = tiny("qwen3").state_dict()
    save_file({name: value for name, value in module.items() if ".1." not in name}, tmp_path / "base.safetensors")
    for name in [name for name in module if "mlp" in name]:
        del module[name]
    with pytest.raises(CheckpointError, match=r"never saved: model\.layers\.1\.mlp\.down_proj"):
        megatron_ext.export(
            saved_at_stage_0(tmp_path / "save", module), tmp_path / "out", base=tmp_path / "base.safetensors"
        )


def test_a_base_must_fit_the_adapter_beside_it(tmp_path):
    module = OrderedDict({"up.lora_weight_1.weight": torch.ones(3, 12), "up.lora_weight_2.weight": torch.ones(18, 3)})
    module._metadata = {"up": {}}
    save = saved_at_stage_0(tmp_path / "save", module)
    save_file({"up.weight": torch.ones(108)}, tmp_path / "half.safetensors")
    with pytest.raises(CheckpointError, match=r"its adapter is for \[18, 12\]"):
        megatron_ext.export(save, tmp_path / "out", base=tmp_path / "half.safetensors")


@pytest.mark.parametrize(("before", "after"), [(0, 2), ([2, 7], [2, 7]), ([0, 7], 2)])
@pytest.mark.parametrize(("imported", "tokenizer"), [(True, "tokenizer"), (False, "tokenizer/tokenizer.json")])
def test_generation_stops_at_the_tokenizers_end(before, after, imported, tokenizer, tmp_path):
    model = tiny("llama", eos_token_id=before)
    model.save_pretrained(tmp_path / "model")
    if imported:
        megatron_ext.import_model(tmp_path / "model", tmp_path / "save")
    else:
        saved_at_stage_0(tmp_path / "save", model.state_dict())
    tokenizer_in(tmp_path / "tokenizer", eos=2)
    config = None if imported else tmp_path / "model"
    megatron_ext.export(tmp_path / "save", tmp_path / "out", format="hf", tokenizer=tmp_path / tokenizer, config=config)
    back = loaded(model, tmp_path / "out")
    assert back.generation_config.eos_token_id == back.config.eos_token_id == after


@pytest.mark.parametrize("name", ["vocab.json", "tokenizer_config.json", "merges.txt"])
def test_a_part_of_a_tokenizer_is_refused(name, tmp_path):
    (tmp_path / name).write_text('{"model": 1, "a": 0}')
    with pytest.raises(CheckpointError, match="is not a whole tokenizer"):
        megatron_ext.export(corpus.BLOOM.path, tmp_path / "out", format="hf", tokenizer=tmp_path / name)


@pytest.mark.parametrize("other_config", [False, True])
def test_all_that_the_trainer_saved_of_the_tokenizer_goes_along(other_config, tmp_path):
    save, tag = corpus.TRAINER.copy(tmp_path / "save")
    tokenizer = tokenizer_in(tmp_path / "tokenizer", eos=2)
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    tokenizer.save_pretrained(tag.parent)
    for name in ("spiece.model", "tiktoken.model", "sentencepiece.bpe.model", "preprocessor_config.json"):
        (tag.parent / name).write_text("{}")
    transformers.AutoConfig.from_pretrained(tag.parent).save_pretrained(tmp_path / "config")
    megatron_ext.export(save, tmp_path / "out", format="hf", config=tmp_path / "config" if other_config else None)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template
    files = {path.name for path in (tmp_path / "out").iterdir()}
    assert {"spiece.model", "tiktoken.model", "sentencepiece.bpe.model", "preprocessor_config.json"} <= files
    assert not files & {"scheduler.pt", "trainer_state.json", "training_args.bin"}


@pytest.mark.parametrize("trace", ["loss_on_targets_only", "reweight_loss_based_on_position_frequency"])
def test_a_prefix_lm_is_not_exported_as_causal(trace, tmp_path):
    save, tag = corpus.BLOOM.copy(tmp_path / "save")
    for path in tag.glob("mp_rank_*"):
        with changing(path) as saved:
            setattr(saved["args"], trace, True)
    with pytest.raises(CheckpointError, match=f"prefix LM.*--arg {trace}=false"):
        megatron_ext.export(save, tmp_path / "out", format="hf")
    megatron_ext.export(save, tmp_path / "out", format="hf", args={trace: False})


def test_a_context_that_outgrew_the_imported_window_gets_none(tmp_path):
    models.tiny("mistral", sliding_window=32).save_pretrained(tmp_path / "model")
    megatron_ext.import_model(tmp_path / "model", tmp_path / "save")
    megatron_ext.export(tmp_path / "save", tmp_path / "out", format="hf", args={"max_position_embeddings": 64})
    assert models.from_pretrained(tmp_path / "out").config.sliding_window is None


def test_neox_reads_its_imported_settings_as_numbers(tmp_path):
    models.tiny("gpt_neox", hidden_dropout=0.25).save_pretrained(tmp_path / "model")
    result = megatron_ext.import_model(tmp_path / "model", tmp_path / "out")
    printed = result.launch[-1].partition("config: ")[2]
    for text in (printed, (corpus.tag_folder(tmp_path / "out") / "configs/model.yml").read_text()):
        assert yaml.safe_load(text) == json.loads(text)
        assert (yaml.safe_load(text)["layernorm_epsilon"], yaml.safe_load(text)["hidden_dropout"]) == (1e-5, 0.25)


def test_an_import_is_launched_with_its_own_dropout_and_a_layout_that_runs(tmp_path):
    models.tiny("llama", num_key_value_heads=8).save_pretrained(tmp_path / "model")
    flags = " ".join(megatron_ext.import_model(tmp_path / "model", tmp_path / "out").flags)
    assert "--attention-dropout 0.0 --hidden-dropout 0.0" in flags
    with pytest.raises(CheckpointError, match="cannot run rotary positions in a pipeline"):
        megatron_ext.import_model(tmp_path / "model", tmp_path / "blocked", qkv_layout="blocked")


def without_optimizer(case, save):
    _, tag = case.copy(save)
    for path in tag.glob("*optim_states.pt"):
        path.unlink()
    return tag


def projections(shards, layout, heads, head_dim):
    """The rows of q, k and v, as GPT-NeoX's attention cuts each rank's output into them."""
    pieces = []
    for _, shard in sorted(shards.items()):
        own_heads = heads // len(shards)
        rows = shard.view(1 if layout == "blocked" else own_heads, -1, shard.shape[1])
        queries = own_heads * head_dim // len(rows)
        keys = (rows.shape[1] - queries) // 2
        pieces.append([part.flatten(0, 1) for part in rows.split([queries, keys, keys], dim=1)])
    return torch.cat([torch.cat(part) for part in zip(*pieces)])


@pytest.mark.parametrize("layout", ["blocked", "interleaved"])
def test_neox_grouped_query_attention_takes_only_its_own_layouts(layout, tmp_path):
    tag = without_optimizer(corpus.NEOX, tmp_path / "save")
    heads = reference.load(tag / "mp_rank_00_model_states.pt")["args"]["num_attention_heads"]
    (tag / "configs/z.yml").write_text(f"num_kv_heads: {heads // 2}")
    for path in tag.glob("layer_*"):
        with changing(path) as saved:
            for name in [name for name in saved if "query_key_value" in name]:
                saved[name] = saved[name][: len(saved[name]) * 2 // 3].clone()
    for args in ({}, {"qkv_layout": "grouped"}):
        with pytest.raises(CheckpointError, match="qkv_layout=blocked for GPT-NeoX from commit 96c242eb"):
            megatron_ext.reshape(tag, tmp_path / "out", tp=1, args=args)
    megatron_ext.reshape(tag, tmp_path / "out", tp=1, args={"qkv_layout": layout})
    name = "2.attention.query_key_value.weight"
    before, after = (reference.weight_shards(folder)[name] for folder in (tag, corpus.tag_folder(tmp_path / "out")))
    head_dim = after[0].shape[1] // heads
    assert reference.same(projections(before, layout, heads, head_dim), projections(after, layout, heads, head_dim))


@pytest.mark.parametrize("case", [corpus.NEOX, corpus.BLOOM], ids=["neox", "bloom"])
def test_a_layout_that_the_trainer_never_had_is_refused(case, tmp_path):
    with pytest.raises(CheckpointError, match="has no QKV layout 'blocked'"):
        megatron_ext.export(case.path, tmp_path / "out", args={"qkv_layout": "blocked"})


def test_sequence_parallel_positions_are_split_by_rows(tmp_path):
    tag = without_optimizer(corpus.CASES["mds-gpt-nopipe-bf16-z2-tp2dp2"], tmp_path / "save")
    for rank, path in enumerate(sorted(tag.glob("mp_rank_*"))):
        with changing(path) as saved:
            saved["param_shapes"] = None
            positions = saved["module"]["language_model"]["embedding"]["position_embeddings"]
            whole = positions.pop("weight")
            positions["local_embeddings.weight"] = whole.chunk(2)[rank].clone()
    megatron_ext.reshape(tag, tmp_path / "four", tp=4)
    module = "language_model.embedding.position_embeddings"
    shards = reference.weight_shards(corpus.tag_folder(tmp_path / "four"))[f"{module}.local_embeddings.weight"]
    assert_same(shards, dict(enumerate(whole.chunk(4))))
    megatron_ext.export(tag, tmp_path / "model", format="hf", dtype="bfloat16")
    assert reference.same(models.from_pretrained(tmp_path / "model").transformer.wpe.weight, whole)
    megatron_ext.reshape(tag, tmp_path / "one", tp=1)
    assert_same(reference.weight_shards(corpus.tag_folder(tmp_path / "one"))[f"{module}.weight"], {0: whole})
