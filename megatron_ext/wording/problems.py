"""What `verify` says of each fault."""

NOTES: dict[str, str] = {
    "masters-disagree-in-samples": "The masters of {names:some} disagree with the 16-bit weights.",
    "frozen-copies-disagree": (
        "The frozen {names:some} in 'module' disagrees with its copy in 'frozen_param_fragments'."
    ),
    "trainer-scheduler-at-other-step": "{path} is at step {trainer_step}, and scheduler.pt beside it at {other_step}.",
    "trainer-engine-at-other-step": (
        "{path} is at step {trainer_step}, and the model files and their folder at {other_step}."
    ),
    "damage-was-refused": "{refusal}",  # a refusal has its words already
    "values-not-finite": "{name}/{state} has {count} NaN or infinite values.",
    "masters-disagree-in-full": (
        "The masters of {name} disagree with the 16-bit weights in {count} values, by up to {largest_gap:.3g}."
    ),
    "replicas-of-one-differ": "Replicas differ: {drifts.worst}.",
}
LOSSES: dict[str, tuple[str, str]] = {}
