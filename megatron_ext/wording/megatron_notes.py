"""Notes and losses from reading Megatron-Core's saves, and from taking a run to or from one of Megatron's trainers."""

_SAVE_ANEW = "Resume the run in Megatron, and save it with --dist-ckpt-optim-fully-reshardable."

NOTES: dict[str, str] = {
    "core-state-shifted": (
        "The masters of {count} of {total} tensors do not round to their weights. Megatron-Core before 0.21 writes "
        "fully_reshardable state at the wrong offsets when a buffer has several buckets, and resumes from it without a "
        "word. The weights are right: 'megatron-ckpt edit SRC DST --trust weights --reset-moments' rescues them."
    ),
    "bucket-masters-disagree": "The masters in the optimizer's buckets do not round to the weights, as of {name}.",
    "diff-by-role": "The tensors and the optimizer are compared. The two trainers have no more in common.",
    "generators-start-anew": "The random generators do not go along, so the job draws its dropout from its seed anew.",
    "training-settings-stay": "The run has trained with {settings:some}. The new job does not, unless you see to it.",
    "megatron-clips-gradients": (
        "The save does not tell how the run clipped its gradients. Megatron clips at 1.0 unless it has --clip-grad."
    ),
    "experts-are-not-balanced": (
        "The job has no load-balancing loss unless you give it --moe-aux-loss-coeff. It adds one for each layer, where "
        "transformers' router_aux_loss_coef is for all layers together."
    ),
    "batch-was-ramped-up": (
        "The run began with smaller batches (--rampup-batch-size). A job that has --train-samples and no such ramp "
        "counts fewer iterations, and so stops early. Give it --train-iters."
    ),
}

# What is lost, and what would avoid that.
LOSSES: dict[str, tuple[str, str]] = {
    # Reading the optimizer
    "buckets-hold-unknown-modules": (
        "The optimizer's flat buckets name no parameters, and the place of {names:some3} in them is not known.",
        _SAVE_ANEW,
    ),
    "buckets-fit-no-order": (
        "The optimizer's flat buckets name no parameters, and their lengths fit no order of this model's. Some may "
        "have been frozen or of another dtype, or the files are of two saves.",
        _SAVE_ANEW,
    ),
    "buckets-disagree-with-weights": (
        "The optimizer's flat buckets name no parameters, and in no known order do the masters round to the weights. "
        "The files may be of two saves.",
        _SAVE_ANEW,
    ),
    "sharding-type-unknown": ("The optimizer's state is saved in a form that is not read ({keys}).", _SAVE_ANEW),
    "core-optimizer-unread": ("The state of an optimizer with {settings:some} is not read.", ""),
    "core-groups-ambiguous": (
        "Megatron saves no group's members, and it is not known which group's settings {names:some3} had.",
        "",
    ),
    "fp8-scales-stay": ("Transformer Engine's FP8 scales have no place in another trainer's save.", ""),
    # Fitting a run to the trainer
    "megatron-has-adam": ("Megatron's jobs use Adam, so the state of this run's optimizer stays behind.", ""),
    "megatron-trains-all": (
        "The job trains every parameter. {names:some3} had no optimizer state, and would start with moments of zero.",
        "",
    ),
    "megatron-forms-its-own-groups": (
        "The job gives all matrices one set of settings, with decoupled weight decay: {settings}. Biases and norms get "
        "the same without the decay. The run has treated {names:some3} otherwise.",
        "",
    ),
    "megatron-counts-samples": (
        "Megatron finds its place in the data and the schedule by the samples consumed, and the save does not tell "
        "how many those are. It would count from 0.",
        "",
    ),
    "batch-is-still-ramping-up": (
        "The run's batch is still growing (rampup_batch_size = {ramp}). With the printed flags it has one size from "
        "now on, so give the job a ramp of its own.",
        "",
    ),
    "schedule-has-no-counterpart": (
        "The target has no counterpart of the run's learning rate schedule. The job's own is moved on to the saved "
        "position instead, so give it the same warm-up and decay.",
        "",
    ),
    "rotary-scaling-is-built-in": (
        "The model's rotary scaling has original_max_position_embeddings = {original_max_position_embeddings}, "
        "low_freq_factor = {low_freq_factor} and high_freq_factor = {high_freq_factor}. Megatron-Core has 8192, 1 and "
        "4 built in, so unless you change those in its RotaryEmbedding, it computes another function.",
        "",
    ),
}
