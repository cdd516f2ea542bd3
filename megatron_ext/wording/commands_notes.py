"""Notes and losses of the commands and the transforms."""

NOTES: dict[str, str] = {
    "average-takes-last": "{names:some3} holds whole numbers, so it is taken from the last checkpoint.",
    "average-of-adapters": (
        "An adapter's two matrices are averaged each by itself, which is not the mean of their products. For that, "
        "export each checkpoint with --merge-lora, and average those."
    ),
    "other-adapters-left-out": "The save has other adapters too, which are left out: {adapters:some}. See --adapter.",
    "merged-into-unquantised": (
        "The run trained on quantised weights. The adapter is merged into the base's unquantised ones, so the logits "
        "are those of that base with the adapter."
    ),
    "part-needs-its-class": "Load this part with {name}.from_pretrained. AutoModel would build more around it.",
    "part-has-no-pooler": "The model has no pooler, so {name} makes up a random one. Hidden states do not use it.",
    "labels-unnamed": (
        "The head has {count} labels, and no file of the run names them. --config can give their names."
    ),
    # Writing
    "source-links-left-out": "Nothing is taken from these links in the source: {links:some}.",
    "marker-will-change": "{marker} named '{old_tag}', and will name '{new_tag}'.",
    # Edits
    "learning-rate-stays": (
        "The saved learning rate stays. It applies to the first step, unless the scheduler sets it on loading."
    ),
    "tokens-added": (
        "Tokens {first} to {last} are new in {names:some12}: each is the mean of the old ones, with zero moments. "
        "No tokenizer is changed, so add them to the job's."
    ),
    "job-needs-vocabulary": (
        "The job must build its model with {rows} rows before it resumes. In transformers: "
        "model.resize_token_embeddings({rows})."
    ),
    "tensors-resized": "These have zero moments, and the job must build them in their new shapes: {names:some12}.",
    "nothing-resized": "No shape changes, so all moments stay. --reset-moments-of sets them to zero.",
    "labels-renamed": "config.json now has {count} labels, named from LABEL_0 on. --config gives one with your names.",
    "unfrozen-join-group": "Unfrozen parameters join group {group}, in the model's order, with zero moments.",
    # The whole model
    "taken-from-base": "Taken from the base model: {names:some}.",
    "not-taken-from-base": "Not part of this model, so not taken from the base: {names:some}.",
    "non-tensors-left-out": "Left out, since they are not tensors: {names:some}.",
    "result-lacks-frozen-weights": "The result lacks frozen weights that were never saved: {names:some12}.",
    "result-lacks-unnamed-frozen-weights": (
        "The result lacks frozen weights that were never saved: the save used exclude_frozen_parameters."
    ),
    "job-must-load-frozen-weights": (
        "Frozen weights were never saved: {names:some12}. The job must load them from its base model first."
    ),
    "job-must-load-unnamed-frozen-weights": (
        "Frozen weights were never saved. The job must load them from its base model first."
    ),
    "schedule-free-averaged": (
        "The schedule-free optimizer was in train mode. The result holds its average, as optimizer.eval() gives it."
    ),
}
LOSSES: dict[str, tuple[str, str]] = {
    "frozen-only-in-adapter-file": (
        "The adapter's file is out of date after the edit, and is left out. Only it holds the frozen {names:some}.",
        "Nothing is lost if the job took them from its base model unchanged.",
    ),
    "resized-rows-never-saved": (
        "The run has {tokens} tokens, and the base {rows} rows in {names:some}. The job's own were frozen, and never "
        "saved.",
        "Resize the base model as the job did, save it, and give that with --base.",
    ),
    "base-has-other-values": (
        "The frozen {name} has other values in the save than in the base, so training started from another model.",
        "Give that one with --base. A chat model and the model that it was tuned from are easily confused.",
    ),
    "unknown-lora-settings": (
        "The adapter's config sets {keys:some}. We do not know whether that changes how it is merged.",
        "--format peft needs no such knowledge.",
    ),
}
