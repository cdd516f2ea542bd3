"""Notes and losses from reading PyTorch's own saves, and from taking a run to another trainer."""

_STATE_GROUPS = "List each group's parameters, in order, under 'groups' in a --rules file."
_NUMBERED = "The optimizer numbers its entries, and has no names for them"

NOTES: dict[str, str] = {
    "optimizer-of-other-step": "The optimizer has taken {optimizer_step} steps, and the trainer {step}.",
    "members-taken-for-frozen": (
        "The optimizer lists {names:some3} without any state, which is taken to mean frozen. If they only had no "
        "gradient, the job must freeze them before it loads."
    ),
    "frozen-are-no-members": (
        "The saved groups do not list the frozen {names:some3}. Give the job's optimizer only the parameters that "
        "require a gradient."
    ),
    "scheduler-may-step-by-process": (
        "Unless it has split_batches or step_scheduler_with_optimizer=False, Accelerate will step the scheduler {dp} "
        "times for each update, where it has stepped it once. The saved position is not scaled to that."
    ),
    "unchecked-data-files": (
        "A data file from another step of the same job would fit the index too, so such a mix cannot be ruled out."
    ),
}

# What is lost, and what would avoid that.
LOSSES: dict[str, tuple[str, str]] = {
    # Whose the optimizer's entries are
    "numbered-entries-without-order": (
        _NUMBERED + ", and the order of this model's modules is not known.",
        _STATE_GROUPS,
    ),
    "numbered-entries-ambiguous": (
        _NUMBERED + ". More than one assignment fits: entry {position} may be that of {early} or of {late}.",
        _STATE_GROUPS,
    ),
    "numbered-entries-fit-nothing": (
        _NUMBERED + ". They do not fit the model's parameters in their order.",
        _STATE_GROUPS,
    ),
    "flat-units-fit-nothing": (
        "The optimizer has FSDP1's flat units, whose lengths do not fit a unit for the root and one for each layer.",
        "Resume the run, and save it with dcp.save.",
    ),
    "group-order-not-saved": (
        "The save does not tell in which order a job gives its optimizer the parameters, and the target goes by that.",
        _STATE_GROUPS,
    ),
    # What the target has no place for
    "several-optimizers": ("The save has {count} optimizers, and only a single one can be carried over.", ""),
    "states-of-other-shapes": (
        "The optimizer's {states:some} is not a value for each element of a parameter, and cannot be carried over.",
        "",
    ),
    "optimizer-has-unowned-state": (
        "The optimizer keeps {keys:some3}, which belongs to none of its parameters, so it cannot be carried over.",
        "",
    ),
    "optimizer-has-no-counterpart": ("The state of {optimizer} is laid out for DeepSpeed, and stays behind.", ""),
    "bias-correction-is-off": ("The run has Adam's bias correction off, and other trainers always apply it.", ""),
    "further-models-left-out": ("The folder has further models or optimizers, which are left out: {names:some}.", ""),
    "further-tensors-left-out": (
        "The sharded tensors {names:some3} are not the model's, and the target has no place for them.",
        "'--to dcp' and '--to torch' keep them.",
    ),
    "frozen-or-buffer": (
        "The save does not tell whether {names:some} is a frozen parameter or a buffer, which stage 3 keeps apart. "
        "It would be taken for a buffer.",
        "Choose --zero-stage 2.",
    ),
    "fsdp-wants-all-weights": (
        "The save lacks frozen weights, and FSDP's loader stops unless the job tells it to pass over those.",
        "Add them with 'edit --replace'.",
    ),
    "client-state-has-no-place": ("The target has no place for the client state {keys:some}.", ""),
    "state-by-rank-stays": (
        "The state under {keys:some} is the source's ranks', and cannot be cut anew: the job must not load it.",
        "Keep the number of ranks.",
    ),
    # The schedule
    "scheduler-is-deepspeeds": (
        "The learning rate follows one of DeepSpeed's own schedulers. The job's scheduler is moved on to the saved "
        "step instead, so give it the same warm-up and decay.",
        "",
    ),
    "scheduler-not-saved": (
        "The save has no scheduler, without which Trainer loads no optimizer. The job's own is moved on to the saved "
        "step instead.",
        "Put scheduler.pt back.",
    ),
    "scheduler-steps-by-process": (
        "Accelerate steps the scheduler once for each process: it is at {position} after {step} updates. With {dp} it "
        "goes on from there at another pace, and a schedule whose length follows the processes is at another rate.",
        "Keep the number of ranks.",
    ),
    "data-schedule-is-deepspeeds": ("Only DeepSpeed can go on with its {keys:some}.", ""),
}
