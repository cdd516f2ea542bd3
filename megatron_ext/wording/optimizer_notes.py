"""Notes and losses: optimizer state that is not one plain value for each element, and a change of precision."""

_STARTS_AFRESH = "so it cannot be cut for other ranks or another stage: the state of its group would start afresh."
_KEEP_LAYOUT = "A reshape that keeps the degrees and the form of the ZeRO stage copies it."

NOTES: dict[str, str] = {
    "moments-encoded-anew": (
        "The 8-bit moments are decoded and encoded anew, since their blocks move with the partitions. That rounds them "
        "once more, as the optimizer does in each step."
    ),
    "moments-decoded": "The 8-bit moments are written in 32 bits, and bitsandbytes goes on with them in 32 bits.",
    "muon-without-zero-init": (
        "Muon's matrices are in the order of a job that builds its model as the source's did, without zero.Init. "
        "If you add zero.Init, reshape with --zero-init '.*'."
    ),
    "muon-momentum-rescaled": (
        "In fp16, DeepSpeed's Muon keeps the loss scale in its momentum unless the optimizer is offloaded. "
        "The momentum is rescaled by {factor:g}, to fit the target's gradients."
    ),
    "precision-changed": "The weights go from {old} to {new}. Trained ones are rounded from their masters.",
    "precision-rounds-untrained": "{names:some3}: no master exists, so the {old} values are rounded to {new}.",
    "loss-scale-starts": "The loss scale starts at {scale:g}. As in any new fp16 run, the first steps may be skipped.",
}

LOSSES: dict[str, tuple[str, str]] = {
    "state-not-per-element": (
        "The optimizer's '{key}' is not one number for each element, " + _STARTS_AFRESH,
        _KEEP_LAYOUT,
    ),
    "state-of-unknown-type": (
        "The optimizer's '{key}' is neither a tensor nor a number, " + _STARTS_AFRESH,
        _KEEP_LAYOUT,
    ),
    "state-differs-by-rank": ("The optimizer's '{key}' differs from rank to rank, " + _STARTS_AFRESH, _KEEP_LAYOUT),
    "state-would-be-factored": (
        "Without ZeRO, Adafactor keeps factored moments for matrices such as {names:some3}, and under ZeRO it kept one "
        "for each element: their state would start afresh.",
        "Choose DeepSpeed's stage 1, 2 or 3.",
    ),
    "settings-of-own-partition": (
        "Each rank worked out the optimizer's {keys:some} from its own partition, so they cannot be cut anew: "
        "every rank would get the first one's.",
        _KEEP_LAYOUT,
    ),
    "muon-copies-differ": (
        "Ranks differ in their copies of Muon's momentum for {names:some3}, as they do under reduce_scatter. "
        "Cut anew, each element would come from the rank that owns it.",
        _KEEP_LAYOUT,
    ),
}
