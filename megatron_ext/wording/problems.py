"""What `verify` says of each fault."""

NOTES: dict[str, str] = {
    "damage-was-refused": "{refusal}",  # a refusal has its words already
    "values-not-finite": "{name}/{state} has {count} NaN or infinite values.",
    "masters-disagree-in-full": (
        "The masters of {name} disagree with the 16-bit weights in {count} values, by up to {largest_gap:.3g}."
    ),
    "replicas-of-one-differ": "Replicas differ: {drifts.worst}.",
}
LOSSES: dict[str, tuple[str, str]] = {}
