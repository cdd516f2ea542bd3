"""Notes and losses from fitting a checkpoint to a DeepSpeed job, and writing it."""

_UNSCALED = "At stage 0 in fp16, DeepSpeed from 0.18.3 divides gradients by a loss scale that it never applied."
_RESCALED = _UNSCALED + " The moments are rescaled by {factor:g} and its square, to fit the target's gradients."
_INEXACT = _UNSCALED + " The moments cannot be brought to the target's size exactly: "
_KEEP_OR_RESET = "Keep the ZeRO stage and release, or start them afresh with 'edit --reset-moments'."

_SHRINKS = "The padded vocabulary shrinks from {old_rows} to {rows} rows, which moves the loss a little."
_GROWS_BY_ZEROS = (
    "The padded vocabulary grows from {old_rows} to {rows} rows. The new ones are zero, as asked, which moves the "
    "loss: a lot if logits lie far below zero, as GPT-2's do."
)
_GROWS_BY_MEANS = "The padded vocabulary grows from {old_rows} to {rows} rows. The new ones are the mean row."
_AVOIDABLY = " --padded-vocab-size keep avoids that."

_NO_PLACE_FOR_STEP = "DeepSpeed {target_release} has no place for Adam's step in this save."
_INDIVISIBLE_BATCH = "The global batch of {samples} no longer divides by DP {dp}."

NOTES: dict[str, str] = {
    # The save, its release and its ZeRO stage
    "other-engine-reshaped": "The save holds another model, {tag}. It is reshaped too.",
    "only-weights-written": "The source has no optimizer state, so only the weights are written.",
    "release-too-old": "DeepSpeed {source_release} is older than we write: writing for {target_release}.",
    "release-too-new": "DeepSpeed {target_release} is newer than we know: writing as for {newest_known}.",
    "zero-stage-changed": "The target cannot resume at stage {source_stage}: writing stage {target_stage}.",
    "stage-0-for-fused-adam": "Stage 0 is laid out for FusedAdam.",
    "stage-0-not-for-fused-adam": "Stage 0 is laid out for an optimizer other than FusedAdam.",
    "stage-3-restores-only-frozen": "Stage 3 restores {names:some3} only if your job sets requires_grad=False on them.",
    "stage-3-takes-for-buffers": "{names:some}: taken for buffers. If any is a frozen parameter, use 'edit --freeze'.",
    "adapters-may-need-fp32": (
        "If your stage 3 job builds its model under zero.Init, as transformers does, PEFT keeps the LoRA "
        "weights in fp32 and DeepSpeed will refuse this layout. Then pass --keep-fp32 '.*lora_.*'."
    ),
    # The optimizer
    "step-count-assumed": "Adam's step count was not saved. It is taken to be {step}, from the updates made.",
    "step-count-has-no-place": _NO_PLACE_FOR_STEP + " The source has none either. See --for-deepspeed.",
    "group-settings-not-saved": "The learning rate and other group settings were not saved: the job keeps its own.",
    "group-settings-rebuilt": "The optimizer's settings were not saved. They are rebuilt from the trainer's arguments.",
    "moments-scaled-up": _RESCALED,
    "moments-scaled-down": (
        _RESCALED + " That release also clips, and adds Adam's epsilon, at that size: --zero-stage 1 avoids that."
    ),
    # The vocabulary
    "vocabulary-size-not-recorded": (
        "The true vocabulary size is not recorded, so all {rows} rows are kept and the trainer needs the "
        "vocabulary flag below. With --vocab-size N you get its usual padding."
    ),
    "vocabulary-shrinks": _SHRINKS,
    "vocabulary-shrinks-avoidably": _SHRINKS + _AVOIDABLY,
    "vocabulary-grows-by-zeros": _GROWS_BY_ZEROS,
    "vocabulary-grows-by-zeros-avoidably": _GROWS_BY_ZEROS + _AVOIDABLY,
    "vocabulary-grows-by-means": _GROWS_BY_MEANS,
    "vocabulary-grows-by-means-avoidably": _GROWS_BY_MEANS + _AVOIDABLY,
    # The batch
    "batch-not-recorded": (
        "DP goes from {source_dp} to {target_dp}, and the save does not record its batch. To keep the global "
        "batch, multiply the samples that each rank takes in a step by {source_dp}/{target_dp}."
    ),
    "batch-does-not-divide": _INDIVISIBLE_BATCH + " Change the global batch, or DP.",
    "micro-batch-shrinks": (
        "The global batch of {samples} no longer divides by micro batch {old_micro} x DP {dp}. "
        "Use a micro batch of {new_micro}."
    ),
    # The ranks' run state
    "validation-logits-left-out": "{key} are left out: they were the source's, so GPT-NeoX will skip that check.",
    "generators-missorted": (
        "With over {ranks} model-parallel ranks, DeepSpeed sorts mp_rank_100 before mp_rank_11 and "
        "gives ranks each other's generator states, as it does with its own saves."
    ),
}

# What is lost, and what would avoid that.
LOSSES: dict[str, tuple[str, str]] = {
    # The layout
    "zenflow-loaded-untransposed": (
        "DeepSpeed's universal loader would give a job with ZenFlow at stage 3 its matrices untransposed.",
        "Use reshape, or load without ZenFlow.",
    ),
    "partition-may-differ": (
        "DeepSpeed {target_release} may share out the layers over the stages otherwise than {source_release} did.",
        "Give the boundaries that the trainer prints for the new degree with --pipeline-parts.",
    ),
    "frozen-weights-in-buffers": (
        "{names:some} never got a gradient. Stage {source_stage} of DeepSpeed {source_release} kept frozen "
        "parameters in the optimizer, and stage {target_stage} of {target_release} does not: if these are frozen, "
        "the sizes will not match on loading.",
        "Name the frozen ones with 'edit --freeze'.",
    ),
    "neither-trained-nor-frozen": (
        "{names:some} is neither trained nor frozen, and stage 3 would leave it at its initial values.",
        "Set requires_grad=False on it in the job, and say so with 'edit --freeze'.",
    ),
    # The optimizer
    "step-count-dropped": (_NO_PLACE_FOR_STEP, "Choose --for-deepspeed 0.6.5 or later."),
    "moment-scale-release-unknown": (
        _UNSCALED + " This save does not record its release. Its moments would stay as they are, as is right before.",
        "Keep the ZeRO stage and release.",
    ),
    "moment-scale-unknown-states": (
        _INEXACT + "we do not know how {states:some} follows the gradient.",
        _KEEP_OR_RESET,
    ),
    "moment-scale-with-weight-decay": (_INEXACT + "weight decay is mixed into them.", _KEEP_OR_RESET),
    "moment-scale-changed-lately": (
        _INEXACT + "the scale changed lately, so they mix gradients of two scales.",
        _KEEP_OR_RESET,
    ),
    # The batch
    "place-in-data-lost": (
        _INDIVISIBLE_BATCH + " With another batch, {wrapper} resumes at another place in its data and its schedule.",
        "DP {valid_degrees:choices} keeps it.",
    ),
    "epoch-length-may-change": (
        "Under dataloader_drop_last, an epoch at DP {dp} may have another number of steps.",
        "A DP that divides {samples_per_pass} keeps it.",
    ),
    # The ranks' run state
    "client-state-differs": (
        "The client state {quoted_keys:some} differs between ranks, and cannot be cut anew: ranks that go "
        "lose theirs, and new ranks get a copy of another's.",
        "Keep the degrees and the ZeRO stage.",
    ),
    "rank-files-copied": (
        "Files such as {names:some} belong to the source's ranks, and are copied as they are.",
        "Keep the degrees.",
    ),
    "generator-kind-unknown": (
        "The saved generator state is of an unknown kind, so new TP ranks would share one dropout stream.",
        "Keep the TP degree. If you go on, launch with --no-load-rng, which gives each rank a new stream.",
    ),
}
