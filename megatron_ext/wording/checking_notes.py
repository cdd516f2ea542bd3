"""Notes of the commands that only read, and of the replica checks."""

NOTES: dict[str, str] = {
    # Replicas
    "replicas-differ": "{drifts.summary}",
    "replicas-kept-apart": "{drifts.summary} Each rank keeps its own; --replicas would make them agree.",
    "replicas-averaged-by-patterns": "{drifts.summary} They are averaged, as the checkpoint's own patterns ask.",
    "replicas-averaged": "{drifts.summary} Taking their mean.",
    "replicas-first-taken": "{drifts.summary} Taking the first.",
    # Weights alone
    "only-weights-saved": "There is no optimizer state, only the weights.",
    "only-weights-made-universal": "The source has no optimizer state, so only the weights are written.",
    # inspect
    "inspect-other-models": "The save holds other models too: {tags:some}. --tag shows each.",
    "inspect-no-rule": "TP cannot change without --rules for {names:some}: {reason}.",
    "inspect-no-group-settings": "The optimizer's settings (learning rate, weight decay) were not saved.",
    "inspect-blocked-qkv": "The QKV layout is blocked, which DeepSpeed's own ds_to_universal may scramble.",
    "inspect-unusual-pickles": "Its pickles name {names:some}. We never run them, but a trainer that loads it will.",
    # What verify could not check
    "unchecked-crcs": "{count} files have no CRCs that could be checked.",
    "unchecked-replicas": "{count} tensors have no rule, so any replicas among them were not compared.",
    "unchecked-weights": "Each weight is saved once, so a weight that was edited and saved again could not be told.",
    "unchecked-without-master": "{names:some3}: no master, so an edit that was saved again could not be told.",
    "unchecked-moments": (
        "Moments are saved once: they were checked for CRCs, finite values and their step, not for edits."
    ),
    "unchecked-resaved-swaps": "Two ranks' files that were swapped and then saved again could not be told.",
    "unchecked-swaps": "The files do not record their names, so two ranks' that are swapped could not be told.",
    # diff
    "diff-never-saved": "Never saved in {side}, so not compared: {names:some}.",
    "diff-no-rule": "{names:some} cannot be compared across TP degrees without a rule. Give --rules.",
    "diff-padding": "The vocabulary is padded to {rows_a} rows in A and {rows_b} in B.",
    "diff-summed-biases": "Biases that TP ranks add up agree to rounding, as dividing them by TP allows.",
    "diff-unmatched-files": "Only one side has these files, from which no run is restored: {names:some}.",
}
LOSSES: dict[str, tuple[str, str]] = {}
