"""The edits that change shapes: new tokens, and tensors of another size. The files that record a size follow."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from dataclasses import replace

from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, well_formed
from megatron_ext.core.geometry import Shape
from megatron_ext.core.notes import Note
from megatron_ext.options import EditOptions, PathLike
from megatron_ext.storage import folders
from megatron_ext.storage.files import read_json
from megatron_ext.trainers import config_sizes, model_folder, token_tensors, tokenizer_files
from megatron_ext.trainers.config_sizes import Config, Shapes
from megatron_ext.trainers.token_tensors import TokenTensors
from megatron_ext.transforms import rename, tensor_parallel, vocabulary

_TOKENIZER = "tokenizer.json"


def check_options(options: EditOptions) -> None:
    """Refuses what no checkpoint could make right."""
    count = options["add_tokens"]
    if count is not None and not 1 <= count <= vocabulary.MOST_ROWS:
        raise CheckpointError(f"--add-tokens takes a number from 1 to {vocabulary.MOST_ROWS}, not {count}.")
    if options["token_tensors"] and count is None:
        raise CheckpointError("--token-tensors says where tokens are added. Give --add-tokens too.")


def _config(checkpoint: Checkpoint) -> Config | None:
    """The config.json that lies with the save, as the edits so far have left it."""
    path = model_folder.find_config(checkpoint, None, None)
    if path is None:
        return None
    if path in checkpoint.rewritten_files:
        return dict(json.loads(checkpoint.rewritten_files[path]))
    return read_json(path)


def _with_config(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    path = model_folder.find_config(checkpoint, None, None)
    if path is None:
        raise CheckpointError("The checkpoint has no config.json that --config could replace. Give it to 'export'.")
    text = json.dumps(config, indent=2) + "\n"
    return replace(checkpoint, rewritten_files={**checkpoint.rewritten_files, path: text})


def with_given_config(checkpoint: Checkpoint, given: PathLike | None) -> Checkpoint:
    """With the user's config.json, as it is, in place of the saved one."""
    if given is None:
        return checkpoint
    path = model_folder.find_config(checkpoint, given, None)
    assert path is not None
    with well_formed(path):
        return _with_config(checkpoint, read_json(path))


def _with_config_following(
    checkpoint: Checkpoint, options: EditOptions, change: Callable[[Config], Config]
) -> Checkpoint:
    """Changes the saved config.json, unless there is none or the user gives another."""
    config = None if options["config"] else _config(checkpoint)
    if config is None:
        return checkpoint
    changed = change(config)
    if changed == config:
        return checkpoint
    if changed.get("id2label") != config.get("id2label"):
        checkpoint = checkpoint.noting(Note.of("labels-renamed", count=config_sizes.label_count(changed)))
    return _with_config(checkpoint, changed)


def _shapes_that_stay(checkpoint: Checkpoint, dropped: Collection[str]) -> Shapes:
    return {name: shape for name, shape in token_tensors.shapes_by_name(checkpoint).items() if name not in dropped}


def _refuse_half_resized_modules(old_shapes: Shapes, new_shapes: Shapes) -> None:
    """No model could load a weight that has outgrown its bias, or PEFT's copy of it."""
    first_by_plain_name: dict[str, str] = {}
    for name, shape in new_shapes.items():
        first = first_by_plain_name.setdefault(token_tensors.plain_name(name), name)
        if old_shapes[first] == old_shapes[name] and new_shapes[first] != shape:
            raise CheckpointError(f"{first} and {name} are copies of one tensor. Give both the same new shape.")

        weight = name.removesuffix("bias") + "weight"
        if weight not in new_shapes or len(shape) != 1:
            continue
        if old_shapes[name][0] in old_shapes[weight] and shape[0] not in new_shapes[weight]:
            raise CheckpointError(
                f"{weight} would be {list(new_shapes[weight])}, and {name} {list(shape)}. Replace and --resize both."
            )


def after_resizing(
    source: Checkpoint, edited: Checkpoint, dropped: Collection[str], options: EditOptions
) -> Checkpoint:
    """Checks the shapes that --resize has let in, and brings the config up to date."""
    old_shapes = _shapes_that_stay(source, dropped)
    all_new_shapes = token_tensors.shapes_by_name(edited)
    new_shapes = {name: all_new_shapes[name] for name in old_shapes}
    resized = [name for name in old_shapes if old_shapes[name] != new_shapes[name]]
    if not resized:
        return edited.noting(Note.of("nothing-resized"))

    _refuse_half_resized_modules(old_shapes, new_shapes)
    edited = edited.noting(Note.of("tensors-resized", names=[f"{name} {list(new_shapes[name])}" for name in resized]))
    return _with_config_following(
        edited, options, lambda config: config_sizes.with_resized(config, old_shapes, new_shapes)
    )


def _tokenizer_size(checkpoint: Checkpoint) -> int | None:
    """How many ids the tokenizer has that a wrapper saved with the run."""
    save = checkpoint.location.save
    if save is None or not checkpoint.wrapper or not folders.is_file(save / _TOKENIZER):
        return None
    with well_formed(save / _TOKENIZER):
        return tokenizer_files.size({_TOKENIZER: save / _TOKENIZER})


def _true_size(checkpoint: Checkpoint, rows: int, given: int | None) -> int:
    """How many of a plain model's rows are tokens. Some models have spare rows, in which the next ids fall."""
    if given is not None:
        if not 1 <= given <= rows:
            raise CheckpointError(f"--vocab-size {given} cannot be right: the checkpoint has {rows} rows.")
        return given
    tokenizer_size = _tokenizer_size(checkpoint)
    if tokenizer_size and tokenizer_size < rows:
        raise CheckpointError(
            f"The model has {rows} rows, and its tokenizer only {tokenizer_size} tokens. Say which id the first new "
            f"token gets: --vocab-size {tokenizer_size} if the other rows are padding, or --vocab-size {rows}."
        )
    return rows


def _with_tokens_in_known_model(checkpoint: Checkpoint, rows: int, count: int, options: EditOptions) -> Checkpoint:
    """For a model whose family or rules tell the vocabulary's tensors. The target's writer pads them."""
    if options["token_tensors"]:
        raise CheckpointError("This model's vocabulary is known. Leave --token-tensors out, or add to it by --rules.")
    tokens = checkpoint.vocabulary.tokens
    if tokens is None:
        raise CheckpointError(
            f"Cannot add tokens: the checkpoint does not record how many of its {rows} rows are tokens and how many "
            "padding. Give the size of the tokenizer so far with --vocab-size."
        )

    axes = token_tensors.by_rules(checkpoint, rows).axes
    checkpoint = vocabulary.with_new_tokens(checkpoint, axes, tokens, count)
    grown = replace(checkpoint.vocabulary, tokens=tokens + count, added_tokens=count, rows_before_adding=rows)
    checkpoint = replace(checkpoint, vocabulary=grown)
    return _with_config_following(checkpoint, options, lambda config: {**config, "vocab_size": tokens + count})


def _find_in_plain_model(checkpoint: Checkpoint, dropped: Collection[str], options: EditOptions) -> TokenTensors:
    if checkpoint.topology.tp > 1:
        raise CheckpointError(
            "Cannot add tokens: how this model's vocabulary would be split is not known. "
            "Give its tensors the split 'vocabulary' in a --rules file."
        )
    shapes = _shapes_that_stay(checkpoint, dropped)
    chosen = rename.selected(options["token_tensors"], shapes)
    config = _config(checkpoint)
    return token_tensors.find(checkpoint, shapes, chosen, config_sizes.vocabulary_size(config or {}))


def _with_tokens_in_plain_model(
    checkpoint: Checkpoint, count: int, dropped: Collection[str], options: EditOptions
) -> Checkpoint:
    axes, rows = _find_in_plain_model(checkpoint, dropped, options)
    tokens = _true_size(checkpoint, rows, options["vocab_size"])
    new_rows = max(rows, tokens + count)

    checkpoint = vocabulary.with_new_tokens(checkpoint, axes, tokens, count)
    checkpoint = checkpoint.noting(Note.of("job-needs-vocabulary", rows=new_rows))
    shapes = _shapes_that_stay(checkpoint, dropped)
    return _with_config_following(
        checkpoint, options, lambda config: config_sizes.with_added_tokens(config, rows, new_rows, shapes)
    )


def with_added_tokens(checkpoint: Checkpoint, dropped: Collection[str], options: EditOptions) -> Checkpoint:
    """With the tokens of --add-tokens. Replicas must have been resolved."""
    count = options["add_tokens"]
    if count is None:
        return checkpoint
    if tensor_parallel.has_recorded_shares(checkpoint):
        raise CheckpointError("Cannot add tokens: the save records each rank's share. Reshape it to --tp 1 first.")
    if rows := vocabulary.padded_size(checkpoint):
        return _with_tokens_in_known_model(checkpoint, rows, count, options)
    return _with_tokens_in_plain_model(checkpoint, count, dropped, options)


def treats_twins_apart(source: Checkpoint, edited: Checkpoint) -> bool:
    """Whether two parameters of one shape have had their moments changed in different ways.

    Only then does it matter which of an optimizer's unnamed entries is whose.
    """
    outcomes: dict[Shape, set[Shape | None]] = {}  # by old shape: the new one, or None if the moments are untouched
    for name, old in source.parameters.items():
        new = edited.parameters[name]
        for state in old.moments:
            outcome = None if new.states[state] is old.states[state] else new.placement.shard_shape(0, 1)
            outcomes.setdefault(old.placement.shard_shape(0, 1), set()).add(outcome)
    return any(len(different) > 1 for different in outcomes.values())
