"""Models that were trained under transformers' names come out as save_pretrained writes them."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import megatron_ext
from megatron_ext import CheckpointError
from megatron_ext.containers import weight_files
from megatron_ext.engine.reader import Reader
from megatron_ext.models import hf_disk_names
from support import corpus, transformers4

LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
LAYERS["initializer_range"] = 0.3
ROTARY = {"rope_type": "default", "rope_theta": 37.0}
TEXT = {**LAYERS, "vocab_size": 40, "num_key_value_heads": 1, "head_dim": 8, "rope_parameters": ROTARY}
EXPERTS = {**TEXT, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
IMAGES = {**LAYERS, "image_size": 8, "patch_size": 4}
T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 2}
LLAVA = {
    "text_config": {**TEXT, "model_type": "qwen2"},
    "vision_config": {**IMAGES, "model_type": "clip_vision_model"},
    "image_token_index": 39,
    "tie_word_embeddings": True,
}
IDS = {"input_ids": torch.arange(3, 15)[None]}
PIXELS = {"pixel_values": torch.linspace(-2, 2, 192).reshape(1, 3, 8, 8)}
BOTH = {"input_ids": torch.tensor([[3, 39, 39, 39, 39, 5, 6, 7]]), **PIXELS}
PAIR = {**IDS, "decoder_input_ids": IDS["input_ids"]}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 91.0}
MODELS = {
    "mixtral": ("MixtralForCausalLM", {**TEXT, "num_local_experts": 3}, IDS),
    "qwen2_moe": ("Qwen2MoeForCausalLM", {**EXPERTS, "shared_expert_intermediate_size": 20}, IDS),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**EXPERTS, "rope_parameters": LINEAR}, IDS),
    "gpt_neox": (
        "GPTNeoXForCausalLM",
        {**LAYERS, "vocab_size": 40, "rope_parameters": {**ROTARY, "partial_rotary_factor": 0.5}},
        IDS,
    ),
    "gemma3": (
        "Gemma3ForCausalLM",
        {
            **TEXT,
            "query_pre_attn_scalar": 8,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {"sliding_attention": ROTARY, "full_attention": LINEAR},
        },
        IDS,
    ),
    "vit": ("ViTForImageClassification", {**IMAGES, "num_labels": 3}, PIXELS),
    "dinov2": ("Dinov2Model", {**IMAGES, "use_swiglu_ffn": True}, PIXELS),
    "clip tower": ("CLIPVisionModel", IMAGES, PIXELS),
    "clip": ("CLIPModel", {"text_config": {**LAYERS, "vocab_size": 40}, "vision_config": IMAGES}, IDS | PIXELS),
    "llava": ("LlavaForConditionalGeneration", LLAVA, BOTH),
    "qwen2_vl": (
        "Qwen2VLForConditionalGeneration",
        {
            "text_config": {**TEXT, "rope_parameters": {**ROTARY, "mrope_section": [1, 1, 2]}},
            "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
            "tie_word_embeddings": True,
        },
        IDS,
    ),
    "t5": ("T5ForConditionalGeneration", T5, PAIR),
    "t5 1.1": ("T5ForConditionalGeneration", {**T5, "tie_word_embeddings": False}, PAIR),
    "bert": ("BertForMaskedLM", {**LAYERS, "vocab_size": 40}, IDS),
}
HEADS = {"llava": "lm_head", "qwen2_vl": "lm_head", "t5 1.1": "lm_head", "bert": "cls.predictions.decoder"}


def tiny(kind):
    name, settings, _ = MODELS[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    return model_class(model_class.config_class(**json.loads(json.dumps(settings)), architectures=[name])).eval()


@torch.no_grad()
def output(model, inputs):
    return model.eval()(**inputs)[0]


def loaded(folder, class_name):
    model, report = getattr(transformers, class_name).from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values()), report
    return model


def save_of(state, folder):
    """What an engine without an optimizer saves."""
    (folder / "global_step0").mkdir(parents=True)
    (folder / "latest").write_text("global_step0")
    saved = {"module": state, "buffer_names": [], "optimizer": None, "param_shapes": None, "shared_params": {}}
    saved |= {"global_steps": 0, "dp_world_size": 1, "mp_world_size": 1, "ds_version": "0.14.4"}
    torch.save(saved, folder / "global_step0/mp_rank_00_model_states.pt")
    return folder


def in_memory_names(model, folder):
    model.config.save_pretrained(folder)
    return save_of(model.state_dict(), folder)


def exported(source, target, **options):
    megatron_ext.export(source, target, format="hf", dtype="float32", **options)
    return load_file(target / "model.safetensors")


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def check_outputs(expected_by_job):
    """A job is a folder, a class name and the inputs."""
    jobs, expected_outputs = zip(*expected_by_job)
    for (folder, name, inputs), in_4, expected in zip(jobs, transformers4.outputs(*jobs), expected_outputs):
        for version, found in {5: output(loaded(folder, name), inputs), 4: in_4}.items():
            assert torch.allclose(found, expected, atol=2e-4, rtol=0), (folder.name, version)


@pytest.mark.parametrize("kind", MODELS)
def test_the_tensors_are_those_of_save_pretrained(kind, tmp_path):
    model = tiny(kind)
    model.save_pretrained(tmp_path / "theirs")
    theirs = load_file(tmp_path / "theirs/model.safetensors")
    if kind in ("llava", "clip tower"):  # as for a published model
        tower = "vision_tower." if kind == "llava" else ""
        theirs = {name.replace(tower, f"{tower}vision_model.", 1): tensor for name, tensor in theirs.items()}
    if kind == "t5 1.1":  # version 4 has no head that is tied and not scaled
        theirs["lm_head.weight"] = theirs["shared.weight"]
    assert_same_tensors(exported(in_memory_names(model, tmp_path / "job"), tmp_path / "out", memory=3000), theirs)
    older_job = save_of(theirs, tmp_path / "older job")
    assert_same_tensors(exported(older_job, tmp_path / "again", config=tmp_path / "out"), theirs)

    tensors, _ = weight_files.read(tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    state = model.state_dict()
    with Reader() as reader:
        for name, tensor in hf_disk_names.in_memory(tensors, config).items():
            assert torch.equal(torch.tensor(tensor.read(reader)), state[name]), name


@pytest.mark.slow
def test_both_versions_give_the_models_output(tmp_path):
    expected = []
    for kind, (name, _, inputs) in MODELS.items():
        models = {kind: tiny(kind)}
        if kind in HEADS:
            apart = models[f"{kind} apart"] = tiny(kind)
            head = apart.get_submodule(HEADS[kind])
            head.weight = torch.nn.Parameter(torch.randn_like(head.weight))
        for label, model in models.items():
            exported(in_memory_names(model, tmp_path / "jobs" / label), tmp_path / label)
            expected.append(((tmp_path / label, name, inputs), output(model, inputs)))
    check_outputs(expected)


SAVE_IN_4 = """
import sys, torch, transformers
for folder, class_name in zip(sys.argv[1::2], sys.argv[2::2]):
    model = getattr(transformers, class_name).from_pretrained(folder)
    model.config.save_pretrained(folder + "-4")
    torch.save(model.state_dict(), folder + "-4/state.pt")
"""


@pytest.mark.slow
def test_a_job_under_version_4_gives_the_same_files(tmp_path):
    written = {
        kind: exported(in_memory_names(tiny(kind), tmp_path / "jobs" / kind), tmp_path / kind) for kind in MODELS
    }
    transformers4.python("-c", SAVE_IN_4, *(word for kind in MODELS for word in (tmp_path / kind, MODELS[kind][0])))
    for kind, (name, _, inputs) in MODELS.items():
        job = save_of(torch.load(tmp_path / f"{kind}-4/state.pt"), tmp_path / f"{kind}-4")
        assert_same_tensors(exported(job, tmp_path / f"{kind}-out"), written[kind])
        assert torch.allclose(output(loaded(tmp_path / f"{kind}-out", name), inputs), output(tiny(kind), inputs))


@pytest.mark.parametrize(
    ("kind", "keys", "value", "words"),
    [
        ("mixtral", "hidden_size", 32, "32 .hidden_size., and .* has 16"),
        ("mixtral", "num_local_experts", 4, "4 .num_local_experts."),
        ("mixtral", "num_hidden_layers", 1, "there are 2 of model.layers"),
        ("mixtral", "num_hidden_layers", 3, "model.layers.2.*lacks"),
        ("mixtral", "num_key_value_heads", 2, "num_key_value_heads times the size of a head"),
        ("qwen3_moe", "moe_intermediate_size", 16, "moe_intermediate_size"),
        ("vit", "id2label", {"0": "a", "1": "b"}, "classifier.* has 3"),
        ("t5", "d_ff", 32, "d_ff"),
        ("llava", "text_config.vocab_size", 41, "text_config.vocab_size"),
        ("llava", "vision_config.num_hidden_layers", 3, "vision_tower.encoder.layers.2.*lacks"),
    ],
)
def test_a_config_of_another_shape_is_refused(kind, keys, value, words, tmp_path):
    job = in_memory_names(tiny(kind), tmp_path / "job")
    config = json.loads((job / "config.json").read_text())
    outer, _, key = keys.rpartition(".")
    (config[outer] if outer else config)[key] = value
    (tmp_path / "other.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=words):
        exported(job, tmp_path / "out", config=tmp_path / "other.json")
    assert not (tmp_path / "out").exists()


def test_a_grown_vocabulary_is_written_into_the_bases_config(tmp_path):
    model = tiny("llava")
    model.save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(44, mean_resizing=False)
    exported(save_of(model.state_dict(), tmp_path / "job"), tmp_path / "out", base=tmp_path / "base")
    assert torch.equal(output(loaded(tmp_path / "out", MODELS["llava"][0]), BOTH), output(model, BOTH))


def test_a_head_that_only_the_language_models_config_ties_stays_tied(tmp_path):
    model = tiny("llava")
    state = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    model.config.tie_word_embeddings = False  # as version 4 wrote it
    model.config.text_config.tie_word_embeddings = True
    model.config.save_pretrained(tmp_path / "job")
    exported(save_of(state, tmp_path / "job"), tmp_path / "out")
    assert torch.equal(output(loaded(tmp_path / "out", MODELS["llava"][0]), BOTH), output(model, BOTH))


def write_model(folder, config, names):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return save_of({name: torch.ones(4, 4) for name in names}, folder)


def test_another_kind_of_remapping_is_refused_by_name(tmp_path):
    names = ["model.layers.0.linear_attn.conv1d.weight", "model.embed_tokens.weight", "lm_head.weight"]
    job = write_model(tmp_path / "job", {"model_type": "olmo_hybrid"}, names)
    with pytest.raises(CheckpointError, match=r"linear_attn\.conv1d\.weight of a olmo_hybrid model .* by Concatenate"):
        exported(job, tmp_path / "out")


def test_names_of_version_4_stay_where_version_5_would_save_others(tmp_path):
    names = ["vit.encoder.layer.0.attention.attention.key.weight", "classifier.dense.weight"]
    config = {"model_type": "vit_msn", "architectures": ["ViTMSNForImageClassification"]}
    assert exported(write_model(tmp_path / "job", config, names), tmp_path / "out").keys() == set(names)


def test_a_model_that_is_newer_than_the_table_needs_consent(tmp_path):
    names = ["body.weight", "head.weight"]
    own = write_model(tmp_path / "own", {"model_type": "mine", "transformers_version": "5.0.0"}, names)
    assert exported(own, tmp_path / "a").keys() == set(names)
    newer = write_model(tmp_path / "newer", {"model_type": "llama9", "transformers_version": "9.1.0"}, names)
    with pytest.raises(CheckpointError, match="'llama9' is newer"):
        exported(newer, tmp_path / "b")
    assert exported(newer, tmp_path / "b", accept_loss="unknown-layout").keys() == set(names)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in corpus.folders("cases") if name.startswith("hf-") and "full" in name]
)
def test_a_full_fine_tune_comes_out_as_its_job_saved_it(name, tmp_path):
    case = corpus.Case(corpus.folders("cases")[name])
    save, expected, out = case.path / "checkpoint-3", case.root / "expected", tmp_path / "out"
    assert_same_tensors(exported(save, out), load_file(expected / "model.safetensors"))
    ours, theirs = corpus.contents(out), corpus.contents(expected)
    assert ours.keys() == theirs.keys()
    assert all(ours[file] == theirs[file] for file in theirs if re.search("templ|tokenizer.json|processor", file))

    if "llava" in name:  # Trainer's own file shows a tower without its level, which version 4 cannot load
        shutil.copytree(save, tmp_path / "save", ignore=shutil.ignore_patterns("model.safetensors"))
        out = tmp_path / "with level"
        exported(tmp_path / "save", out)
    inputs = {key.removeprefix("probe/"): value for key, value in case.truth.items() if key.startswith("probe/")}
    logits = inputs.pop("logits")
    check_outputs([((out, json.loads(theirs["config.json"])["architectures"][0], inputs), logits)])
