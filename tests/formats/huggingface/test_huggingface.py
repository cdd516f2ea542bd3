"""Export and import, judged by transformers."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import megatron_ext
from megatron_ext import CheckpointError
from support import command, corpus, models, reference
from support.reference import assert_same


def check_logits(case, folder):
    found = models.logits(models.from_pretrained(folder), case.truth["probe/input_ids"])
    assert found.shape[-1] == case.meta["model"]["true_vocab_size"]
    torch.testing.assert_close(found, case.truth["probe/logits"][..., : found.shape[-1]], atol=1e-4, rtol=0)


@corpus.each(lambda case: case.is_megatron and "moe" not in case.name and "drift" not in case.name)
def test_an_export_gives_the_trainers_logits(case, tmp_path):
    size = {} if case.name.startswith("mds") else {"vocab_size": case.meta["model"]["true_vocab_size"]}
    megatron_ext.export(case.path, tmp_path / "out", format="hf", max_shard_size=40_000, **size)
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    check_logits(case, tmp_path / "out")


@corpus.each(lambda case: case in (corpus.BLOOM, corpus.BLOCKED, corpus.LLAMA, corpus.NEOX))
def test_a_universal_checkpoint_is_exported(case, tmp_path):
    megatron_ext.to_universal(case.path, tmp_path / "tag", tp=2, vocab_size=case.meta["model"]["true_vocab_size"])
    command.script("deepspeed_to_transformers", "--input_folder", tmp_path / "tag", "--output_folder", tmp_path / "out")
    check_logits(case, tmp_path / "out")


def test_a_trainers_checkpoint_is_exported(tmp_path):
    megatron_ext.export(corpus.TRAINER.path, tmp_path / "out", format="hf")
    assert_same(models.from_pretrained(tmp_path / "out").state_dict(), reference.true_model(corpus.TRAINER))


def test_an_unknown_vocabulary_keeps_its_padding_unless_a_tokenizer_tells(tmp_path):
    assert any(
        "--vocab-size" in note for note in megatron_ext.export(corpus.BLOOM.path, tmp_path / "a", format="hf").notes
    )
    assert models.from_pretrained(tmp_path / "a").config.vocab_size == corpus.BLOOM.truth["probe/logits"].shape[-1]
    tokenizer = transformers.GPT2Tokenizer({"<|endoftext|>": 0, **{f"t{n}": n for n in range(1, 203)}}, [])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    megatron_ext.export(corpus.BLOOM.path, tmp_path / "b", format="hf", tokenizer=tmp_path / "tokenizer")
    check_logits(corpus.BLOOM, tmp_path / "b")
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "b")) == 203
    assert models.from_pretrained(tmp_path / "b").config.eos_token_id == 0


def there_and_back(source, folder, first, then, dtype="float32"):
    megatron_ext.import_model(source, folder / "imported", **first)
    megatron_ext.reshape(folder / "imported", folder / "reshaped", **then)
    megatron_ext.export(folder / "reshaped", folder / "exported", format="hf", dtype=dtype)
    return models.from_pretrained(folder / "exported")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("gpt2", "bloom", "llama", "mistral", "gpt_neox")),
        ("gpt2", {"trainer": "bigscience", "for_deepspeed": "0.6.0"}),
        ("gpt2", {"qkv_layout": "grouped", "zero_stage": 0}),
        ("qwen2", {"add_zero_biases": True}),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_comes_back_bit_for_bit(family, options, dtype, tmp_path):
    models.tiny(family, getattr(torch, dtype)).save_pretrained(tmp_path / "model", max_shard_size="30KB")
    model = models.from_pretrained(tmp_path / "model")
    back = there_and_back(
        tmp_path / "model", tmp_path, {"tp": 2, "pp": 2, "dp": 3, **options}, {"tp": 4, "pp": 1}, dtype
    )
    assert type(back) is type(model)
    assert_same(back.state_dict(), model.state_dict())
    assert reference.same(models.logits(back.float()), models.logits(model.float()))
    assert megatron_ext.verify(tmp_path / "imported").problems == []


def test_masters_equal_the_weights_and_moments_are_zero(tmp_path):
    model = models.tiny("llama", torch.bfloat16)
    model.config.save_pretrained(tmp_path / "model")
    torch.save(model.state_dict(), tmp_path / "model/pytorch_model.bin")
    command.script("hf_to_deepspeed", "--input", tmp_path / "model", "--output", tmp_path / "out", "--target_tp", 2)
    folder = corpus.tag_folder(tmp_path / "out")
    shards, weights = reference.zero_shards(folder, 2), reference.weight_shards(folder)
    assert set(shards) == {(name, state) for name in weights for state in ("fp32", "exp_avg", "exp_avg_sq")}
    for (name, state), by_rank in shards.items():
        for rank, tensor in by_rank.items():
            assert reference.same(tensor, weights[name][rank].float() if state == "fp32" else torch.zeros_like(tensor))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0}}, "rotary scaling 'yarn'"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "rotary scaling is not four"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("mistral", {"sliding_window": 8}, "sliding window of 8"),
        ("llama", {"model_type": "mamba"}, "'mamba' is not supported"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantised"),
        ("llama", {"hidden_act": "relu2"}, "relu2"),
        ("llama", {"num_hidden_layers": 3}, "model.layers.3"),
        ("llama", {"num_hidden_layers": 5}, "layers.4"),
        ("llama", {"intermediate_size": 64}, "mlp"),
        ("llama", {"hidden_size": "wide"}, "model"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("qwen2", {}, "--add-zero-biases"),
    ],
)
def test_what_the_trainer_cannot_express_is_refused(family, changes, cause, tmp_path):
    models.tiny(family).save_pretrained(tmp_path / "model")
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(CheckpointError, match=re.escape(cause)):
        megatron_ext.import_model(tmp_path / "model", tmp_path / "out", trainer="deepspeedai")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("name", ["v_head.weight", "lm_head.weight"])
def test_a_leftover_tensor_or_a_false_tie_is_refused(name, tmp_path):
    models.tiny("gpt2").save_pretrained(tmp_path / "model")
    path = tmp_path / "model/model.safetensors"
    save_file(load_file(path) | {name: torch.ones(models.TOKENS, 32)}, path)
    with pytest.raises(CheckpointError, match=name):
        megatron_ext.import_model(tmp_path / "model", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_experts_and_unknown_models_are_not_exported_as_something_else(tmp_path):
    assert "experts" in command.refusal("export", corpus.MOE.path, tmp_path / "out", "--format", "hf")
    assert "--config" in command.refusal("export", corpus.STAGE_3.path, tmp_path / "out", "--format", "hf")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "degrees", "dtype"),
    [
        ("openai-community/gpt2", {"tp": 4, "pp": 4}, "float32"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"tp": 3, "pp": 2}, "bfloat16"),
        ("EleutherAI/pythia-70m", {"tp": 2}, "float16"),
    ],
)
def test_a_published_model_comes_back_bit_for_bit(name, degrees, dtype, large_folder):
    back = there_and_back(name, large_folder, degrees, {"tp": 1, "pp": 3, "dp": 2}, dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert_same(back.state_dict(), model.state_dict())
    assert reference.same(models.logits(back.float()), models.logits(model.float()))
