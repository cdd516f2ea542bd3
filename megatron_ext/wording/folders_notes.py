"""Notes and losses: the folders around a save, and a model's folder."""

NOTES: dict[str, str] = {
    "save-chosen-without-latest": "{path} has no 'latest'; reading {folder}.",
    "stale-weight-file-left-out": "{name} holds the weights from before the edit and is left out. 'export' makes it.",
    "whole-model-only-16-bit": "Only 16-bit values exist for the whole model.",
    "some-weights-only-16-bit": "Only 16-bit values exist for {names:some}.",
}
LOSSES: dict[str, tuple[str, str]] = {
    "best-checkpoint-cleared": (
        "Trainer's best checkpoint so far is {best}, which the new job cannot use at its end. The record of "
        "it and of its metric would be cleared, so that the best later save is chosen.",
        "",
    ),
}
