"""LoRA runs under the real Trainer and DeepSpeed. Their exports are held against PEFT's own forward pass."""

import json
import os

import peft
import pytest
import torch
import transformers
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import load_file
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import megatron_ext
from megatron_ext import CheckpointError
from support import corpus, plain, transformers4
from support.world import job, once

pytestmark = pytest.mark.mpi

SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
LLAMA = {"model_type": "llama", "intermediate_size": 24, **SIZES}
TIED_LLAMA = {**LLAMA, "tie_word_embeddings": True}
GPT2 = {"model_type": "gpt2", "bos_token_id": 0, "eos_token_id": 0, **SIZES}
MIXTRAL = {**LLAMA, "model_type": "mixtral", "num_key_value_heads": 1, "num_local_experts": 3}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
RUNS = {
    "Conv1D": (GPT2, {"target_modules": ["c_attn", "c_proj"], "lora_bias": True, "bias": "all"}),
    "DoRA on Conv1D, and a tied head": (GPT2, {"target_modules": ["c_proj", "lm_head"], "use_dora": True}),
    "DoRA on a tied embedding": (TIED_LLAMA, {"target_modules": ["embed_tokens", "o_proj"], "use_dora": True}),
    "a saved embedding": (TIED_LLAMA, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "norm"]}),
    "patterns": (
        TIED_LLAMA,
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"v_proj": 5},
            "alpha_pattern": {r"layers\.1\..*_proj": 3, "q_proj": 20},
        },
    ),
    "experts": (MIXTRAL, {"target_modules": [], "target_parameters": EXPERTS, "alpha_pattern": {"down_proj": 2}}),
}


def write_base(path, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    model.bfloat16().save_pretrained(path)


def load(path, tokens=None, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    if tokens:
        torch.manual_seed(0)
        model.resize_token_embeddings(tokens, mean_resizing=False)
        for weight in model.parameters():  # the job holds the new rows in bf16
            weight.data = weight.bfloat16().float()
    return model


def adapted(base, lora, tokens=None, adapter="default"):
    return peft.get_peft_model(load(base, tokens), peft.LoraConfig(**{"r": 3, "lora_alpha": 7, **lora}), adapter)


def fine_tune(folder, base, lora, stage=2, batches=None, **more):
    """The masters of the running job, by name."""
    arguments = transformers.TrainingArguments(
        folder / "run",
        max_steps=3,
        save_steps=3,
        learning_rate=0.02 if batches is None else 0.001,
        per_device_train_batch_size=2,
        bf16=True,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        deepspeed={
            "train_micro_batch_size_per_gpu": 2,
            "bf16": {"enabled": True},
            "zero_optimization": plain.config(stage, "bf16")["zero_optimization"],
        },
    )
    rows = [{"input_ids": row, "labels": row} for row in (plain.batch(0) if batches is None else batches)]
    trainer = transformers.Trainer(adapted(base, lora, **more), arguments, train_dataset=rows)
    trainer.train()
    unset_hf_deepspeed_config()  # or from_pretrained would go on partitioning
    return {
        name: safe_get_full_fp32_param(p).clone() for name, p in trainer.model.named_parameters() if p.requires_grad
    }


@torch.no_grad()
def logits(model):
    return model.eval()(plain.batch(1)).logits


def true_logits(base, lora, masters, **more):
    model = adapted(base, lora, **more)
    assert not model.load_state_dict(masters, strict=False).unexpected_keys
    return logits(model)


def check_exports(folder, base, lora, masters, atol=2e-5, **more):
    save, expected = folder / "run/checkpoint-3", true_logits(base, lora, masters, **more)
    assert (expected[..., :37] - logits(load(base))[..., :37]).abs().max() > 1000 * atol

    megatron_ext.export(save, folder / "adapter", format="peft")
    model = load(base)
    if "tokens" in more:
        model.resize_token_embeddings(more["tokens"])
    assert torch.equal(logits(peft.PeftModel.from_pretrained(model, folder / "adapter")), expected)

    megatron_ext.export(save, folder / "merged", format="hf", base=base, merge_lora=True)
    torch.testing.assert_close(logits(load(folder / "merged")), expected, atol=atol, rtol=0)


@pytest.mark.parametrize(("config", "lora"), RUNS.values(), ids=RUNS)
def test_the_adapter_and_the_merged_model_give_the_runs_logits(config, lora, folder):
    once(write_base, folder / "base", config)
    masters = job(2, fine_tune, folder, folder / "base", lora)[0]
    once(check_exports, folder, folder / "base", lora, masters)

    def check_bytes():
        options = {"format": "hf", "base": folder / "base", "merge_lora": True, "memory": 2000, "workers": 2}
        megatron_ext.export(folder / "run/checkpoint-3", folder / "again", **options)
        assert corpus.contents(folder / "again") == corpus.contents(folder / "merged")

    once(check_bytes)


@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"]], ids=["frozen", "trained"])
def test_a_vocabulary_that_the_job_has_grown_comes_along(saved, folder):
    lora = {"target_modules": ["q_proj"], "modules_to_save": saved}
    once(write_base, folder / "base", LLAMA)
    masters = job(2, fine_tune, folder, folder / "base", lora, tokens=40)[0]
    once(check_exports, folder, folder / "base", lora, masters, tokens=40)


def test_a_named_adapter_under_stage_3(folder):
    lora = {"target_modules": ["q_proj", "down_proj"]}
    once(write_base, folder / "base", TIED_LLAMA)
    masters = job(2, fine_tune, folder, folder / "base", lora, stage=3, adapter="mine")[0]
    once(check_exports, folder, folder / "base", lora, masters, adapter="mine")


@pytest.mark.hub
def test_a_published_model_is_fine_tuned_and_exported(folder):
    from huggingface_hub import snapshot_download

    base = once(
        snapshot_download, "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    lora = {"target_modules": "all-linear", "r": 8, "lora_alpha": 16}
    masters = job(1, fine_tune, folder, base, lora, batches=plain.batch(0))[0]
    once(check_exports, folder, base, lora, masters, atol=5e-4)

    def check_in_transformers_4():
        (found,) = transformers4.outputs((folder / "merged", "AutoModelForCausalLM", {"input_ids": plain.batch(1)}))
        torch.testing.assert_close(found, true_logits(base, lora, masters), atol=5e-4, rtol=0)

    once(check_in_transformers_4)


def test_what_would_not_give_the_runs_logits_is_refused(folder):
    once(write_base, folder / "base", LLAMA)
    once(write_base, folder / "wider", {**LLAMA, "hidden_size": 32})
    job(2, fine_tune, folder, folder / "base", {"target_modules": ["q_proj"]})
    save = folder / "run/checkpoint-3"

    def refusal(changes=None, **options):
        if changes:
            options["adapter_config"] = folder / "changed.json"
            settings = json.loads((save / "adapter_config.json").read_text())
            options["adapter_config"].write_text(json.dumps({**settings, **changes}))
        with pytest.raises(CheckpointError) as error:
            megatron_ext.export(
                save, folder / "out", **{"format": "hf", "base": folder / "base", "merge_lora": True, **options}
            )
        assert not (folder / "out").exists()
        return str(error.value)

    def check():
        assert "Give the model that training started from with --base" in refusal(base=None)
        assert "model that training started from" in refusal(base=folder / "wider")
        assert "the rank 8, and its tensors have the rank 3" in refusal({"r": 8})
        assert "changed the frozen weights" in refusal({"init_lora_weights": "pissa_niter_4"})
        assert "sets alora_invocation_tokens, which cannot be merged" in refusal({"alora_invocation_tokens": [1]})
        assert "--accept-loss unknown-layout" in refusal({"use_something_new": True})
        assert "only LORA is supported" in refusal({"peft_type": "ADALORA"})
        assert "Give --adapter default" in refusal(adapter="other")
        assert "--merge-lora" in refusal(merge_lora=False)
        os.rename(save / "adapter_config.json", folder / "adapter_config.json")
        assert "give --adapter-config" in refusal(format="peft", base=None, merge_lora=False)
        megatron_ext.export(save, folder / "out", format="peft", adapter_config=folder, dtype="bfloat16")
        written, trainers = (load_file(path / "adapter_model.safetensors") for path in (folder / "out", save))
        assert written.keys() == trainers.keys() and all(torch.equal(written[key], trainers[key]) for key in written)

    once(check)
