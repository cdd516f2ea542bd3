"""export --only and --drop: what is left loads as a model of its own, and computes what it did inside the whole."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import megatron_ext
from megatron_ext import CheckpointError
from support.classes import PIXELS, TOKENS, built
from support.reference import assert_same
from support.synthetic import saved_at_stage_0


def saved(name, folder, prefix=""):
    model = built(name)
    saved_at_stage_0(folder / "save", model.state_dict(prefix=prefix))
    model.config.save_pretrained(folder / "save")
    return model


def export(folder, **options):
    return megatron_ext.export(folder / "save", folder / "out", **{"format": "hf", **options})


def loaded(loader, folder, may_lack=()):
    model, report = getattr(transformers, loader).from_pretrained(folder / "out", output_loading_info=True)
    report["missing_keys"] = [name for name in report["missing_keys"] if not name.startswith(may_lack)]
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize(
    ("name", "options", "path", "inputs"),
    [
        ("LlamaForCausalLM", {"drop": "lm_head"}, "model", TOKENS),
        ("LlamaForCausalLM", {"only": r"model\..*", "strip_prefix": "model."}, "model", TOKENS),
        ("MixtralForCausalLM", {"only": "model"}, "model", TOKENS),
        ("BertForSequenceClassification", {"drop": "classifier"}, "bert", TOKENS),
        ("LlavaForConditionalGeneration", {"only": "model.language_model"}, "model.language_model", TOKENS),
        ("LlavaForConditionalGeneration", {"only": "model.vision_tower"}, "model.vision_tower", PIXELS),
        ("CLIPModel", {"only": "vision_model", "strip_prefix": "vision_model"}, "vision_model", PIXELS),
    ],
)
def test_auto_model_loads_a_backbone(name, options, path, inputs, tmp_path):
    inner = saved(name, tmp_path).get_submodule(path)
    export(tmp_path, **options)
    part = loaded("AutoModel", tmp_path)
    assert part.config.architectures == [type(inner).__name__]
    assert torch.equal(part(**inputs)[0], inner(**inputs)[0])


@pytest.mark.parametrize(
    ("name", "path", "inputs"), [("ViTForImageClassification", "vit", PIXELS), ("BertForMaskedLM", "bert", TOKENS)]
)
def test_an_encoder_that_never_had_a_pooler(name, path, inputs, tmp_path):
    inner = saved(name, tmp_path).get_submodule(path)
    assert any("no pooler" in note for note in export(tmp_path, only=path).notes)
    assert torch.equal(loaded("AutoModel", tmp_path, ("pooler.",))(**inputs)[0], inner(**inputs)[0])


@pytest.mark.parametrize("only", [["encoder"], ["encoder", "shared"]])
def test_the_encoder_of_t5(only, tmp_path):
    model = saved("T5ForConditionalGeneration", tmp_path)
    assert any("T5EncoderModel.from_pretrained" in note for note in export(tmp_path, only=only).notes)
    assert torch.equal(loaded("T5EncoderModel", tmp_path)(**TOKENS)[0], model.encoder(**TOKENS)[0])


def test_the_language_model_of_a_multimodal_one(tmp_path):
    model = saved("LlavaForConditionalGeneration", tmp_path)
    export(tmp_path, drop=["model.vision_tower", "model.multi_modal_projector"])
    assert torch.equal(loaded("AutoModelForCausalLM", tmp_path)(**TOKENS).logits, model(**TOKENS).logits)


def test_an_encoder_inside_the_users_own_module(tmp_path):
    model = saved("BertForSequenceClassification", tmp_path, prefix="net.")
    export(tmp_path, only="net.bert")
    assert_same(loaded("AutoModel", tmp_path).state_dict(), model.bert.state_dict())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"drop": "model.norm"}, "LlamaForCausalLM would fill model.norm.weight with random values"),
        ({"only": "model.layers"}, "transformers has no class of just"),
        ({"drop": "model.layers.1"}, r"config calls for model\.layers\.1"),
        ({"only": "encoder"}, "No tensor is named or matches 'encoder'"),
        ({"only": "model", "drop": "model"}, "leave no tensor"),
    ],
)
def test_what_would_load_with_random_weights_is_refused(options, reason, tmp_path):
    saved("LlamaForCausalLM", tmp_path)
    with pytest.raises(CheckpointError, match=reason):
        export(tmp_path, **options)
    assert not (tmp_path / "out").exists()


def test_a_state_dict_keeps_the_names(tmp_path):
    model = saved("LlamaForCausalLM", tmp_path)
    export(tmp_path, format="safetensors", only="model.layers.1", drop=".*norm.*")
    wanted = {name: value for name, value in model.state_dict().items() if ".1." in name and "norm" not in name}
    assert_same(load_file(tmp_path / "out/model.safetensors"), wanted)
