"""--base, for jobs whose model is not simply the base's class under transformers 5."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import megatron_ext
from megatron_ext import CheckpointError
from support import transformers4
from support.classes import PIXELS, TEXT, TOKENS, VISION, built
from support.reference import assert_same
from support.synthetic import saved_at_stage_0

QUERIES = {"target_modules": ["q_proj"]}


def lora_run(folder, loader, lora, tokens=None, **options):
    """Saves a model with a random adapter as DeepSpeed does under exclude_frozen_parameters."""
    model = getattr(transformers, loader).from_pretrained(folder / "base", **options)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "init_lora_weights": False, **lora})).eval()
    module = model.state_dict()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data += 0.01 * torch.randn_like(parameter)
        else:
            del module[name]
    saved_at_stage_0(folder / "save", module)
    model.peft_config["default"].save_pretrained(folder / "save")
    return model


def merge(folder, **options):
    options = {"format": "hf", "base": folder / "base", "merge_lora": True, **options}
    return megatron_ext.export(folder / "save", folder / "out", **options)


def assert_computes_alike(loader, folder, model, inputs):
    merged, report = getattr(transformers, loader).from_pretrained(folder / "out", output_loading_info=True)
    assert not any(report.values()), report
    assert merged.config.architectures == [type(model.get_base_model()).__name__]
    torch.testing.assert_close(merged(**inputs)[0], model(**inputs)[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("loader", "task", "labels"),
    [
        ("AutoModelForSequenceClassification", "SEQ_CLS", 1),
        ("AutoModelForTokenClassification", "TOKEN_CLS", 5),
        ("AutoModel", "FEATURE_EXTRACTION", 2),
    ],
)
def test_a_language_model_was_tuned_for_another_task(loader, task, labels, tied, tmp_path):
    built("LlamaForCausalLM", tie_word_embeddings=tied, pad_token_id=0).save_pretrained(tmp_path / "base")
    model = lora_run(tmp_path, loader, {**QUERIES, "task_type": task}, num_labels=labels)
    notes = merge(tmp_path).notes
    assert_computes_alike(loader, tmp_path, model, TOKENS)
    assert any("not taken from the base: lm_head.weight" in note for note in notes) != tied


def test_an_image_classifier_got_other_labels(tmp_path):
    built("ViTForImageClassification", num_labels=7).save_pretrained(tmp_path / "base")
    lora = {**QUERIES, "modules_to_save": ["classifier"]}
    model = lora_run(tmp_path, "AutoModelForImageClassification", lora, num_labels=3, ignore_mismatched_sizes=True)
    merge(tmp_path)
    assert_computes_alike("AutoModelForImageClassification", tmp_path, model, PIXELS)


def test_a_classifier_started_from_a_bare_encoder(tmp_path):
    built("BertForSequenceClassification").bert.save_pretrained(tmp_path / "base")
    model = lora_run(tmp_path, "AutoModelForSequenceClassification", {"task_type": "SEQ_CLS"}, num_labels=3)
    merge(tmp_path)
    assert_computes_alike("AutoModelForSequenceClassification", tmp_path, model, TOKENS)


@pytest.mark.parametrize("output", ["hf", "safetensors"])
def test_a_frozen_layer_that_the_job_made_up_is_missed(output, tmp_path):
    built("BertForMaskedLM").save_pretrained(tmp_path / "base")
    lora_run(tmp_path, "AutoModelForSequenceClassification", {"task_type": "SEQ_CLS"})
    with pytest.raises(CheckpointError, match=r"never saved: base_model\.model\.bert\.pooler\.dense"):
        merge(tmp_path, format=output)


def test_weights_that_find_no_place_leave_no_gap_unnoticed(tmp_path):
    built("MixtralForCausalLM").save_pretrained(tmp_path / "base")
    lora_run(tmp_path, "AutoModelForCausalLM", QUERIES)
    (tmp_path / "base/config.json").unlink()  # only that tells how the experts are fused
    with pytest.raises(CheckpointError, match=r"never saved: .*layers\.0\.mlp\.experts"):
        merge(tmp_path, format="safetensors", merge_lora=False)


def test_a_quantised_base_is_not_merged_into(tmp_path):
    built("LlamaForCausalLM").save_pretrained(tmp_path / "base")
    lora_run(tmp_path, "AutoModelForCausalLM", QUERIES)
    weights = load_file(tmp_path / "base/model.safetensors")
    weights |= {name: value.to(torch.float8_e4m3fn) for name, value in weights.items() if "q_proj" in name}
    save_file(weights, tmp_path / "base/model.safetensors")
    with pytest.raises(CheckpointError, match="is quantised"):
        merge(tmp_path)
    config = json.loads((tmp_path / "base/config.json").read_text())
    (tmp_path / "base/config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(CheckpointError, match="describes a quantised model"):
        merge(tmp_path)


def test_a_token_that_the_job_set_in_a_frozen_embedding_comes_along(tmp_path):
    built("LlamaForCausalLM", tie_word_embeddings=False).save_pretrained(tmp_path / "base")
    model = lora_run(tmp_path, "AutoModelForCausalLM", QUERIES)
    model.get_input_embeddings().weight[5] = 1
    model.save_pretrained(tmp_path / "save", save_embedding_layers=True)
    merge(tmp_path)
    assert_computes_alike("AutoModelForCausalLM", tmp_path, model, TOKENS)
    with pytest.raises(CheckpointError, match=r"Only it holds the frozen .*embed_tokens.*--accept-loss frozen-weights"):
        megatron_ext.edit(tmp_path / "save", tmp_path / "edited", reset_step=True)


@pytest.mark.parametrize(
    ("tokens", "lora"),
    [
        (47, QUERIES),
        (53, {"target_modules": ["embed_tokens", "lm_head"]}),
        (53, {**QUERIES, "trainable_token_indices": [52, 4, 50]}),
    ],
    ids=["fewer", "adapted", "single rows"],
)
def test_the_job_resized_a_frozen_vocabulary(tokens, lora, tmp_path):
    built("LlamaForCausalLM", tie_word_embeddings=False).save_pretrained(tmp_path / "base")
    model = lora_run(tmp_path, "AutoModelForCausalLM", lora, tokens)
    model.save_pretrained(tmp_path / "save")
    merge(tmp_path)
    assert_computes_alike("AutoModelForCausalLM", tmp_path, model, TOKENS)


def test_barts_bias_grows_with_its_vocabulary(tmp_path):
    sizes = {"vocab_size": 50, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes)).save_pretrained(tmp_path / "base")
    model = lora_run(tmp_path, "AutoModelForSeq2SeqLM", QUERIES, tokens=53)
    model.save_pretrained(tmp_path / "save")
    merge(tmp_path)
    assert_computes_alike("AutoModelForSeq2SeqLM", tmp_path, model, TOKENS)


def test_the_job_saved_its_adapter_in_another_folder(tmp_path):
    built("LlamaForCausalLM", tie_word_embeddings=False).save_pretrained(tmp_path / "base")
    model = lora_run(tmp_path, "AutoModelForCausalLM", QUERIES, tokens=53)
    (tmp_path / "save/adapter_config.json").unlink()
    model.save_pretrained(tmp_path / "adapter")
    merge(tmp_path, adapter_config=tmp_path / "adapter")
    assert_computes_alike("AutoModelForCausalLM", tmp_path, model, TOKENS)


def test_no_part_of_an_adapter_is_dropped(tmp_path):
    built("LlamaForCausalLM").save_pretrained(tmp_path / "base")
    lora_run(tmp_path, "AutoModelForCausalLM", {**QUERIES, "modules_to_save": ["lm_head"]})
    with pytest.raises(CheckpointError, match=r"PEFT would miss .*lm_head\.modules_to_save"):
        megatron_ext.export(tmp_path / "save", tmp_path / "adapter", format="peft", only=".*lora_.*")


def test_a_policy_was_trained_beside_a_value_model(tmp_path):
    built("LlamaForCausalLM").save_pretrained(tmp_path / "base")
    job = torch.nn.ModuleDict()
    for name in ("policy", "value_model"):
        job[name] = lora_run(tmp_path, "AutoModelForCausalLM", QUERIES)
        shutil.rmtree(tmp_path / "save")
    saved_at_stage_0(tmp_path / "save", {name: p.data for name, p in job.named_parameters() if p.requires_grad})
    job["policy"].save_pretrained(tmp_path / "save")

    with pytest.raises(CheckpointError, match="a PEFT model in each of policy, value_model"):
        megatron_ext.export(tmp_path / "save", tmp_path / "adapter", format="peft")
    megatron_ext.export(tmp_path / "save", tmp_path / "adapter", format="peft", drop="value_model")
    assert_same(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "save")))
    merge(tmp_path, drop="value_model")
    assert_computes_alike("AutoModelForCausalLM", tmp_path, job["policy"], TOKENS)


def write_vocabulary(folder, tokens):
    (folder / "vocab.json").write_text(json.dumps({f"t{number}": number for number in range(tokens)}))


def test_added_tokens_whose_rows_no_file_holds_are_missed(tmp_path):
    built("LlamaForCausalLM", tie_word_embeddings=False).save_pretrained(tmp_path / "base")
    lora_run(tmp_path, "AutoModelForCausalLM", QUERIES, tokens=53)
    write_vocabulary(tmp_path / "save", 53)
    with pytest.raises(CheckpointError, match=r"has 53 tokens, and the base 50 rows .*--accept-loss frozen-weights"):
        merge(tmp_path)
    write_vocabulary(tmp_path / "base", 53)  # as in Gemma 3, whose tokenizer has a token without a row
    merge(tmp_path)


@pytest.mark.parametrize("saved", ["lm_head", "embed_tokens"])
def test_one_resized_side_shows_that_the_other_is_missing(saved, tmp_path):
    built("LlavaForConditionalGeneration").save_pretrained(tmp_path / "base")
    lora_run(tmp_path, "LlavaForConditionalGeneration", {**QUERIES, "modules_to_save": [saved]}, tokens=53)
    with pytest.raises(CheckpointError, match="has 53 tokens, and the base 50 rows"):
        merge(tmp_path)


def test_a_saved_tied_embedding_tells_another_base_from_a_rounded_one(tmp_path):
    base = built("LlamaForCausalLM")
    base.save_pretrained(tmp_path / "base")
    lora_run(tmp_path, "AutoModelForCausalLM", QUERIES, dtype=torch.bfloat16)
    merge(tmp_path)
    base.lm_head.weight.data *= 1.05
    base.save_pretrained(tmp_path / "base")
    with pytest.raises(CheckpointError, match=r"lm_head\.weight has other values in the save than in the base"):
        merge(tmp_path, overwrite=True)


@pytest.mark.parametrize("indices", [[9, 4, 5], {"embed_tokens": [9, 4], "lm_head": [7]}], ids=["shared", "apart"])
def test_single_tokens_of_a_tied_embedding_were_trained(indices, tmp_path):
    built("LlamaForCausalLM").save_pretrained(tmp_path / "base")
    model = lora_run(tmp_path, "AutoModelForCausalLM", {**QUERIES, "trainable_token_indices": indices})
    merge(tmp_path)
    assert_computes_alike("AutoModelForCausalLM", tmp_path, model, TOKENS)


def test_a_frozen_matrix_comes_from_the_jobs_adapter_file(tmp_path):
    built("LlamaForCausalLM").save_pretrained(tmp_path / "base")
    lora = {"target_modules": ["q_proj", "embed_tokens"], "init_lora_weights": "mica"}
    model = lora_run(tmp_path, "AutoModelForCausalLM", lora)
    with pytest.raises(CheckpointError, match=r"lora_embedding_B\.default was frozen, and never saved"):
        megatron_ext.export(tmp_path / "save", tmp_path / "adapter", format="peft")
    model.save_pretrained(tmp_path / "save")
    megatron_ext.export(tmp_path / "save", tmp_path / "adapter", format="peft")
    assert_same(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "save")))
    merge(tmp_path)
    assert_computes_alike("AutoModelForCausalLM", tmp_path, model, TOKENS)


def test_torchs_multihead_attention_was_adapted(tmp_path):
    transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)).save_pretrained(tmp_path / "base")
    model = lora_run(tmp_path, "SiglipVisionModel", {"target_modules": ["attention"]})
    merge(tmp_path)
    merged = transformers.SiglipVisionModel.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged(**PIXELS).pooler_output, model(**PIXELS).pooler_output, atol=1e-5, rtol=0)


def test_the_job_loaded_only_the_language_model_of_a_multimodal_base(tmp_path):
    text = {**TEXT, "head_dim": 8, "num_key_value_heads": 2, "layer_types": ["full_attention"] * 2}
    vision = {"hidden_size": 16, "intermediate_size": 24, "depth": 1, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    model = lora_run(tmp_path, "AutoModelForCausalLM", QUERIES)
    merge(tmp_path)
    assert_computes_alike("AutoModelForCausalLM", tmp_path, model, {**TOKENS, "use_cache": False})


_STATE_DICTS_IN_4 = """
import sys, torch, transformers
for folder in sys.argv[1:]:
    model = getattr(transformers, folder.split("/")[-1]).from_pretrained(f"{folder}/base")
    torch.save(model.state_dict(), f"{folder}/in_memory.pt")
"""


@pytest.mark.slow
def test_jobs_under_transformers_4_had_other_names(tmp_path):
    folders = [
        tmp_path / name for name in ("LlavaForConditionalGeneration", "MixtralForCausalLM", "ViTForImageClassification")
    ]
    for folder in folders:
        model = built(folder.name)
        saved_at_stage_0(folder / "first", model.state_dict())
        model.config.save_pretrained(folder / "first")
        megatron_ext.export(folder / "first", folder / "base", format="hf")
    transformers4.python("-c", _STATE_DICTS_IN_4, *folders)

    for folder in folders:
        module = torch.load(folder / "in_memory.pt")
        whole = dict(module)
        for name in list(module)[1:]:
            del module[name]
        saved_at_stage_0(folder / "save", module)
        megatron_ext.export(folder / "save", folder / "out", base=folder / "base")
        assert_same(load_file(folder / "out/model.safetensors"), whole)
