"""Notes and losses: reading DeepSpeed's own saves."""

LIST_THE_GROUPS = "List the optimizer's groups in a --rules file."
_BOTH_STEPS = "The optimizer is at step {optimizer_step}, and the model files at {engine_step}"
_ONE_MATCH = "The optimizer's entries have no names. They match in one way only"

NOTES: dict[str, str] = {
    # The save as a whole
    "stale-rank-files": "Ignoring {files:some}: left by a save with more ranks.",
    "release-not-recorded": "The DeepSpeed release is not recorded. It is taken to be {assumed}; see --for-deepspeed.",
    "mics-save": "This is a MiCS save. It is written as ordinary stage 3: turn mics_shard_size off.",
    # Step counts
    "optimizer-ahead": _BOTH_STEPS + ".",
    "optimizer-behind-with-other-rate": _BOTH_STEPS + ", where the scheduler has another learning rate.",
    "optimizer-behind": (
        _BOTH_STEPS + ". That is sound if the run was once resumed without its optimizer. "
        "If it never was, files of two saves are mixed."
    ),
    # What was assumed to give names to an optimizer's entries
    "entries-matched-by-layer": _ONE_MATCH + ", if a layer's weight and bias are frozen together.",
    "entries-matched-by-layer-and-decay": (
        _ONE_MATCH + ", if a layer's weight and bias are frozen together, and biases are not decayed."
    ),
    # Why it is unknown whose the moments are
    "entries-not-matched": (
        "mp_rank_{mp_rank:02d} of the checkpoint numbers its optimizer's entries, "
        "and they match the parameters in no one way. " + LIST_THE_GROUPS
    ),
    "experts-out-of-order": "The optimizer has the experts in another order than the model has.",
}

LOSSES: dict[str, tuple[str, str]] = {
    "one-rank-of-optimizer-saved": (
        "DeepSpeed {release} saved only one DP rank's optimizer state, so only the weights carry over.",
        "",
    ),
    "moments-never-saved": (
        "The moments of {names:some} were never saved, as under partial offload. They would start from zero.",
        "",
    ),
    "optimizer-key-differs-by-rank": (
        "The optimizer's '{key}' differs from rank to rank, and every rank would get the first one's.",
        "",
    ),
    "unknown-zero-settings": (
        "The run set {keys:some} in zero_optimization. We do not know whether that changes what is saved.",
        "",
    ),
    "entry-order-assumed": (
        "The optimizer's entries have no names, and {names:some3} have one shape. If each group was not "
        "in the model's order (sorted by name, say), they get each other's moments.",
        LIST_THE_GROUPS,
    ),
    "group-saved-by-dtype": (
        "Stage 3 saved the group of {name} dtype by dtype, and not in the model's order, so the "
        "order that other stages need is unknown. Parameters could get each other's masters and moments.",
        LIST_THE_GROUPS,
    ),
}
