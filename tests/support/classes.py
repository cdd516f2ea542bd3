"""Tiny models of several of transformers' classes, with inputs for them."""

import torch
import transformers

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 50}
VISION = {**SIZES, "image_size": 8, "patch_size": 4}
T5 = {"vocab_size": 50, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 2, "num_heads": 2}
LLAVA = {
    "text_config": {"model_type": "llama", **TEXT, "rope_theta": 300.0},
    "vision_config": {"model_type": "clip_vision_model", **VISION},
    "image_token_index": 3,
}
MODELS = {
    "LlamaForCausalLM": {**TEXT, "tie_word_embeddings": True},
    "MixtralForCausalLM": {**TEXT, "num_key_value_heads": 2, "num_local_experts": 3},
    "BertForSequenceClassification": TEXT,
    "BertForMaskedLM": TEXT,
    "ViTForImageClassification": VISION,
    "T5ForConditionalGeneration": T5,
    "LlavaForConditionalGeneration": LLAVA,
    "CLIPModel": {"text_config": TEXT, "vision_config": VISION},
}
TOKENS = {"input_ids": torch.arange(10).view(2, 5) + 4}
PIXELS = {"pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8)}


def built(name, **changes):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(architectures=[name], **MODELS[name] | changes)).eval()
