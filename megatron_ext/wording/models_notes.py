"""Notes and losses: models."""

NOTES: dict[str, str] = {
    "export-keeps-padding": "The true vocabulary size is not recorded, so all {rows} rows stay. See --vocab-size.",
    "imported-config-outgrown": (
        "The model no longer fits its imported config ({differences:some}), so a new one is written."
    ),
    "special-token-ids-unknown": (
        "The checkpoint does not know its special tokens' ids. --tokenizer or --config adds them."
    ),
    "export-lacks-configured-weights": "The result lacks weights that its config calls for: {names:some12}.",
    "head-untied-in-config": "The head was trained apart from the embedding, so the config no longer ties them.",
    "scaled-head-apart": (
        "The head was trained apart from the embedding, and its input is scaled. Load the result with transformers 5: "
        "version 4 has no config for such a T5."
    ),
    "tower-without-level": (
        "The CLIP tower has the names that it has in {folder}. transformers 4 finds its weights in neither folder."
    ),
    "neox-epsilon-outside-root": (
        "This run's RMSNorm added its epsilon of {epsilon} after the square root. transformers adds it before, as "
        "GPT-NeoX has since May 2025. --arg rms_norm_epsilon={squared:g} comes closer to the run's own logits."
    ),
}
LOSSES: dict[str, tuple[str, str]] = {
    "model-newer-than-table": (
        "We know transformers' models up to version {version}, and '{model_type}' is newer. Its tensors would keep "
        "their names and shapes in memory, which save_pretrained may change.",
        "Upgrade megatron-ext, or use --format safetensors and load_state_dict.",
    ),
}
