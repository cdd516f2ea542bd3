"""Notes and losses of universal checkpoints, and of loading into a running job."""

_LOADER = "DeepSpeed's universal loader"
_RESHAPE = "'reshape' has no such limit."
_USE_ORIGINAL = "Use the original save."

# Stage 3's loader has three flaws, which come in any combination. Each combination is a note if that stage's model
# file is left out, and a loss if the user would rather have it.
_SETTINGS = "cannot give each group its own {settings:some}"
_COUNTS = "gives all groups one step count"
_TENSOR = "gives all groups and sub-groups one step tensor, in which torch's Adam then counts too fast"
_STAGE_3_FLAWS = {
    "universal-stage-3-settings": _SETTINGS,
    "universal-stage-3-counts": _COUNTS,
    "universal-stage-3-tensor": _TENSOR,
    "universal-stage-3-settings-counts": f"{_SETTINGS}, and {_COUNTS}",
    "universal-stage-3-settings-tensor": f"{_SETTINGS}, and {_TENSOR}",
    "universal-stage-3-counts-tensor": f"{_COUNTS}, and {_TENSOR}",
    "universal-stage-3-settings-counts-tensor": f"{_SETTINGS}, and {_COUNTS}, and {_TENSOR}",
}
_LEFT_OUT = "The folder loads under ZeRO stage 1 or 2 only. Stage 3's model file is left out, since that loader"

_LACKS_FROZEN = "The checkpoint lacks the frozen weights or buffers {names:some}, which keep their present values."
_ALLOW_MISSING = "If they are new, or the job has them from its base model, list them in allow_missing=."
_WEIGHTS_ONLY = "To start a new run from its weights, pass weights_only=True."

NOTES: dict[str, str] = {
    "universal-stage-3-cannot-cut": f"{_LEFT_OUT} cuts tensors only for AutoTP. For stage 3 use --tp 1, or reshape.",
    "universal-stage-3-only-adam": (
        f"{_LEFT_OUT} restores Adam's two moments, and no other optimizer's state. {_RESHAPE}"
    ),
    "live-group-all-new": "A group holds only new parameters. It keeps its own settings, and starts at step 0.",
}

LOSSES: dict[str, tuple[str, str]] = {
    # Writing a universal checkpoint.
    "universal-loader-skips-weights": (
        f"{_LOADER} skips frozen weights, extra state, and the buffers of pipelines and experts. "
        "The job would keep its initial {names:some}.",
        _RESHAPE,
    ),
    "universal-stage-groups-differ": (
        f"{_LOADER} gives every pipeline stage the same list of optimizer groups, and the stages' groups differ "
        "in {settings:some}. The job would keep its initial values.",
        _RESHAPE,
    ),
    "universal-cut-without-rule": (
        "If the job's TP splits {names:some}, DeepSpeed's universal loader cuts along dimension 0, "
        "since no rule is known.",
        "Give a --rules file, or --tp 1 if the job has no TP.",
    ),
    # Reading one that DeepSpeed's converter wrote.
    "universal-amsgrad-maximum-dropped": (
        "The run used AMSGrad, and DeepSpeed's converter dropped max_exp_avg_sq. It would restart from exp_avg_sq.",
        _USE_ORIGINAL,
    ),
    "universal-stage-settings-guessed": (
        "The optimizer's settings of pipeline stage {stage} were not kept, and must be guessed.",
        _USE_ORIGINAL,
    ),
    # Loading into a running job.
    "live-frozen-missing": (_LACKS_FROZEN, _ALLOW_MISSING),
    "live-frozen-missing-with-unused": (
        _LACKS_FROZEN + " It has {unused:some}, which matched nothing: see rename_prefix=.",
        _ALLOW_MISSING,
    ),
    "live-objects-not-restored": (
        "Only tensors are restored, so the model would keep its present {names:some}.",
        "Use reshape and DeepSpeed's own load.",
    ),
    "live-no-optimizer-state": (
        "The checkpoint has no optimizer state, so the job keeps the moments that it has.",
        _WEIGHTS_ONLY,
    ),
    "live-no-scheduler-state": (
        "The checkpoint has no scheduler state, so the job's schedule stays where it is.",
        _WEIGHTS_ONLY,
    ),
    "live-group-settings-mixed": (
        "A group holds parameters that were saved with different {settings:some999}, and keeps its own.",
        "Group the parameters as the saved run did.",
    ),
}

for _code, _flaws in _STAGE_3_FLAWS.items():
    NOTES[_code] = f"{_LEFT_OUT} {_flaws}. For stage 3 use reshape, or pass --accept-loss optimizer-state."
    LOSSES[_code] = (f"Under stage 3, {_LOADER} {_flaws}.", "")
