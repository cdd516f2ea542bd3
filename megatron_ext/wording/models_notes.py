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
    "neox-epsilon-outside-root": (
        "This run's RMSNorm added its epsilon of {epsilon} after the square root. transformers adds it before, as "
        "GPT-NeoX has since May 2025. --arg rms_norm_epsilon={squared:g} comes closer to the run's own logits."
    ),
}
LOSSES: dict[str, tuple[str, str]] = {}
