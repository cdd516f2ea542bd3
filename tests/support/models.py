"""Tiny transformers models with every value random, so that no two tensors can be mixed up unnoticed."""

import torch
import transformers

_SIZES = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 8, "max_position_embeddings": 32}
_LLAMA = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 4}
SETTINGS = {
    "gpt2": {**_SIZES, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "bloom": {"hidden_size": 32, "n_layer": 4, "n_head": 8},
    "llama": {**_LLAMA, "rope_theta": 500},
    "mistral": {**_LLAMA, "sliding_window": None},
    "qwen2": {**_LLAMA, "tie_word_embeddings": True},
    "gpt_neox": {**_SIZES, "intermediate_size": 128, "rotary_pct": 0.5},
    "qwen3": {**_LLAMA, "head_dim": 8},
    "phi3": {**_LLAMA, "pad_token_id": 0},
    "mixtral": {**_LLAMA, "num_local_experts": 4},
    "qwen3_moe": {**_LLAMA, "head_dim": 8, "moe_intermediate_size": 12, "num_experts": 4, "num_experts_per_tok": 2},
}
TOKENS = 197


def tiny(family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    settings = {"vocab_size": TOKENS, "bos_token_id": 1, "eos_token_id": 2, **SETTINGS[family], **changes}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(dtype).eval()


def from_pretrained(folder):
    model, found = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert {key: value for key, value in found.items() if value} == {}
    return model


@torch.no_grad()
def logits(model, ids=None):
    return model(torch.arange(24).view(2, 12) * 7 if ids is None else ids).logits
