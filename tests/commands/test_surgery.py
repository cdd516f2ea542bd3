"""New tokens and new shapes in saved runs, read back with torch.load and transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import megatron_ext
from megatron_ext import CheckpointError
from support import command, corpus, models, reference
from support.reference import assert_same

LLAVA = corpus.folders("cases").get("hf-llava-full")
VALUE_HEAD = {"value_head.weight": np.ones((5, 13), np.float32), "value_head.bias": np.ones(5, np.float32)}


def with_tokens(state, tensor, tokens, count):
    """The rows of the old tokens and the new."""
    old = tensor[:tokens]
    new_row = old.double().mean(0).to(old.dtype) if state == "fp32" else torch.zeros_like(old[0])
    return torch.cat([old, new_row.expand(count, *new_row.shape)])


def states(case, save, tp):
    return reference.merged(case, reference.zero_shards(corpus.tag_folder(save), tp))


def model_file(save):
    return reference.load(corpus.tag_folder(save) / "mp_rank_00_model_states.pt")


def refusal(source, target, **options):
    with pytest.raises(CheckpointError) as error:
        megatron_ext.edit(source, target, **options)
    assert not target.exists()
    return str(error.value)


@pytest.mark.parametrize(
    ("case", "count", "tp", "rows"),
    [
        (corpus.BLOCKED, 3, 2, 208),
        (corpus.BLOCKED, 12, 2, 224),
        (corpus.BLOCKED, 2, 1, 200),
        (corpus.LLAMA, 30, 4, 256),
        (corpus.BLOOM, 100, 2, 384),
        (corpus.NEOX, 100, 2, 512),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_megatron_pads_the_new_vocabulary_by_its_own_rule(case, count, tp, rows, tmp_path):
    tokens = case.meta["model"]["true_vocab_size"]
    megatron_ext.edit(case.path, tmp_path / "out", add_tokens=count, vocab_size=tokens, tp=tp, for_deepspeed="current")
    found = states(case, tmp_path / "out", tp)
    expected = reference.true_states(case)
    for (name, state), tensor in expected.items():
        if "word_embeddings.weight" in name or "lm_head" in name or "final_linear" in name:
            assert len(found[name, state]) == rows
            old_padding = tensor[tokens + count : rows]
            expected[name, state] = torch.cat([with_tokens(state, tensor, tokens, count), old_padding])
            found[name, state] = found[name, state][: len(expected[name, state])]
    assert_same(found, expected)

    saved = model_file(tmp_path / "out")
    args = saved["args"] if isinstance(saved["args"], dict) else vars(saved["args"])
    info = saved["universal_checkpoint_info"]
    assert (info["original_vocab_size"], info["padded_vocab_size"]) == (tokens + count, rows)
    assert args["padded_vocab_size"] == rows and args.get("pad_vocab_size_to") in (None, rows)
    assert args.get("vocab_size") in (None, tokens + count - 1)
    assert megatron_ext.verify(tmp_path / "out").problems == []


def test_an_import_gets_tokens_twice_and_is_exported(tmp_path):
    model = models.tiny("llama", torch.bfloat16)
    model.save_pretrained(tmp_path / "model")
    megatron_ext.import_model(tmp_path / "model", tmp_path / "imported", tp=2)
    megatron_ext.edit(tmp_path / "imported", tmp_path / "once", add_tokens=70)
    megatron_ext.edit(tmp_path / "once", tmp_path / "twice", add_tokens=3)
    config = json.loads((corpus.tag_folder(tmp_path / "twice") / "config.json").read_text())
    assert config["vocab_size"] == models.TOKENS + 73

    megatron_ext.export(tmp_path / "twice", tmp_path / "exported", format="hf")
    logits = models.logits(models.from_pretrained(tmp_path / "exported"))
    assert logits.shape[-1] == models.TOKENS + 73
    torch.testing.assert_close(logits[..., : models.TOKENS], models.logits(model.float()), atol=2e-2, rtol=0)


def test_a_universal_checkpoint_gets_tokens(tmp_path):
    megatron_ext.to_universal(corpus.BLOCKED.path, tmp_path / "universal/tag")
    result = megatron_ext.edit(tmp_path / "universal/tag", tmp_path / "out", add_tokens=20)
    assert "--vocab-size 216" in " ".join(result.flags)
    key = ("tied_modules.embed.word_embeddings.weight", "fp32")
    expected = with_tokens("fp32", reference.true_states(corpus.BLOCKED)[key], 197, 20)
    assert reference.same(states(corpus.BLOCKED, tmp_path / "out", 2)[key][:217], expected)


def test_spare_rows_beyond_the_tokenizer_become_the_new_tokens(tmp_path):
    case, name = corpus.TRAINER, "model.embed_tokens.weight"
    save, tag = case.copy(tmp_path / "in")
    tokenizer = {
        "model": {"vocab": {str(index): index for index in range(47)}},
        "added_tokens": [{"id": 47, "content": "<end>"}],
    }
    (tag.parent / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "--vocab-size 48 if the other rows are padding" in refusal(save, tmp_path / "out", add_tokens=5)

    done = command.cli("edit", save, tmp_path / "out", "--add-tokens", 5, "--vocab-size", 48)
    assert "resize_token_embeddings(53)" in done.stdout + done.stderr
    expected = reference.true_states(case)
    expected |= {key: with_tokens(key[1], tensor, 48, 5) for key, tensor in expected.items() if key[0] == name}
    assert_same(states(case, tmp_path / "out", 1), expected)
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == 53


@pytest.mark.skipif(LLAVA is None, reason="needs the shared corpus")
def test_a_multimodal_model_grows_in_its_text_config(tmp_path):
    megatron_ext.edit(LLAVA / "checkpoint", tmp_path / "out", add_tokens=3)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert config.text_config.vocab_size == 43
    transformers.LlavaForConditionalGeneration(config).load_state_dict(model_file(tmp_path / "out")["module"])


def test_a_tensor_that_is_only_as_large_as_the_vocabulary_must_be_ruled_out(tmp_path):
    other = {"value_head.weight": np.ones((37, 13), np.float32), "value_head.bias": np.ones(37, np.float32)}
    megatron_ext.edit(corpus.STAGE_2.path, tmp_path / "in", replace=other, resize="value_head")
    message = refusal(tmp_path / "in", tmp_path / "out", add_tokens=2)
    assert "value_head.weight, value_head.bias has a dimension of 37" in message and "--token-tensors" in message

    megatron_ext.edit(tmp_path / "in", tmp_path / "out", add_tokens=2, token_tensors="lm_head")
    weights = model_file(tmp_path / "out")["module"]
    assert [len(weights[f"{module}.weight"]) for module in ("embed", "lm_head", "value_head")] == [39, 39, 37]


def test_a_shape_that_the_config_does_not_follow_needs_a_config(tmp_path):
    save = corpus.tag_folder(corpus.TRAINER.path).parent
    config = json.loads((save / "config.json").read_text())
    shapes = {"gate_proj": (8, 24), "up_proj": (8, 24), "down_proj": (24, 8)}
    new = {
        f"model.layers.{layer}.mlp.{module}.weight": np.ones(shape, np.float32)
        for layer in range(config["num_hidden_layers"])
        for module, shape in shapes.items()
    }
    edits = {"replace": new, "resize": r".*mlp.*"}
    assert "Give the config.json of the edited model with --config" in refusal(save, tmp_path / "out", **edits)

    (tmp_path / "config.json").write_text(json.dumps({**config, "intermediate_size": 8}))
    megatron_ext.edit(save, tmp_path / "out", config=tmp_path / "config.json", **edits)
    megatron_ext.export(tmp_path / "out", tmp_path / "model", format="hf")
    assert models.from_pretrained(tmp_path / "model").model.layers[0].mlp.up_proj.weight.shape == (8, 24)


def test_an_embedding_of_ones_own_sets_the_vocabulary_size(tmp_path):
    new = np.arange(60 * 24, dtype=np.float32).reshape(60, 24)
    megatron_ext.edit(corpus.TRAINER.path, tmp_path / "out", replace={"lm_head.weight": new}, resize="lm_head")
    megatron_ext.export(tmp_path / "out", tmp_path / "model", format="hf")
    assert models.from_pretrained(tmp_path / "model").config.vocab_size == 60
    assert np.array_equal(load_file(tmp_path / "model/model.safetensors")["model.embed_tokens.weight"], new)


AUTOTP = corpus.CASES["autotp-llama-zero1-bf16-tp2dp2-ds0.20.3"]
REFUSALS = {
    "pass --resize value_head.weight": (corpus.STAGE_2, {"replace": VALUE_HEAD}),
    "pass --resize value_head.bias": (corpus.STAGE_2, {"replace": VALUE_HEAD, "resize": "value_head.weight"}),
    "Replace and --resize both": (
        corpus.STAGE_2,
        {"replace": {"value_head.weight": VALUE_HEAD["value_head.weight"]}, "resize": "value_head"},
    ),
    "it must have 1 dimensions": (
        corpus.STAGE_2,
        {"replace": {"value_head.bias": VALUE_HEAD["value_head.weight"]}, "resize": "value_head"},
    ),
    "Give the new ones with --replace": (corpus.STAGE_2, {"resize": "value_head"}),
    "Use --add-tokens": (
        corpus.LLAMA,
        {"replace": {"7.lm_head.weight": np.ones((300, 32), np.float32)}, "resize": "7.lm_head"},
    ),
    "takes a number from 1": (corpus.STAGE_2, {"add_tokens": 0}),
    "Give --add-tokens too": (corpus.STAGE_2, {"token_tensors": "embed"}),
    "Narrow --token-tensors": (corpus.STAGE_2, {"add_tokens": 1, "token_tensors": ["embed", "value_head"]}),
    "--vocab-size 38 cannot be right": (corpus.STAGE_2, {"add_tokens": 1, "vocab_size": 38}),
    "tokenizer so far with --vocab-size": (corpus.BLOOM, {"add_tokens": 1}),
    "208 rows are too few for 217 tokens": (corpus.LLAMA, {"add_tokens": 20, "padded_vocab_size": "keep"}),
    "--accept-loss unknown-layout": (  # the other block has the same shapes, and the entries have no names
        corpus.CASES["zero0-fp32-dp2-ds0.20.3"],
        {
            "replace": {
                "blocks.0.fc1.bias": np.ones(7, np.float32),
                "blocks.0.fc1.weight": np.ones((7, 13), np.float32),
            },
            "resize": "blocks.0.fc1",
        },
    ),
    "Reshape it to --tp 1 first": (AUTOTP, {"add_tokens": 1}),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_refusal_names_the_way_on(words, tmp_path):
    case, options = REFUSALS[words]
    assert words in refusal(case.path, tmp_path / "out", **options)


def test_a_head_without_a_rule_is_not_left_behind(tmp_path):
    megatron_ext.edit(corpus.LLAMA.path, tmp_path / "in", rename_prefix={"7.lm_head": "7.scores"})
    message = refusal(tmp_path / "in", tmp_path / "out", add_tokens=20)
    assert "7.scores.weight" in message and "--rules" in message


def test_autotp_gets_tokens_at_tp_1(tmp_path):
    megatron_ext.reshape(AUTOTP.path, tmp_path / "whole", tp=1)
    megatron_ext.edit(tmp_path / "whole", tmp_path / "out", add_tokens=2)
    weights = model_file(tmp_path / "out")["module"]
    assert len(weights["lm_head.weight"]) == len(weights["model.embed_tokens.weight"]) == 53
