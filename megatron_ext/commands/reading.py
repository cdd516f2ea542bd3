"""The first step of every command: open the source as the options say."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from megatron_ext.commands import arguments
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Hints, KeptRanks
from megatron_ext.models import custom, given_settings
from megatron_ext.options import MergeOptions, PathLike, ReadOptions
from megatron_ext.storage.files import read_rules
from megatron_ext.transforms import masters, optimizer_state, replicas, vocabulary
from megatron_ext.wording import sentences


def hints(options: ReadOptions) -> Hints:
    """What the options say about the source, checked and parsed."""
    arguments.check(options)
    description = custom.Custom()
    rules_path = options.get("rules")
    if rules_path is not None:
        description = custom.parse(read_rules(rules_path), str(rules_path))

    trainer_settings = given_settings.parsed(options.get("args") or {})
    description = replace(description, args=description.args | trainer_settings)
    return Hints(options.get("tag"), description, options.get("check_crc", Hints.check_crc))


def _open(source: PathLike, source_hints: Hints, options: ReadOptions) -> Checkpoint:
    checkpoint = registry.read(arguments.source_path(source, options), source_hints)
    return vocabulary.with_true_size(checkpoint, options.get("vocab_size"))


def _tensor_names(checkpoint: Checkpoint) -> list[str]:
    return [*checkpoint.parameters, *checkpoint.missing]


def read(source: PathLike, options: ReadOptions, other_names: Collection[str] = ()) -> Checkpoint:
    """Opens a source. Each rule must match one of its tensors, or one of `other_names` that the rules also serve."""
    options = arguments.tidied(options)
    source_hints = hints(options)
    checkpoint = _open(source, source_hints, options)
    if checkpoint.is_run:  # otherwise its tensors are whole, and no rule is used
        source_hints.custom.check_applies([*_tensor_names(checkpoint), *other_names])
    return checkpoint


def read_both(a: PathLike, b: PathLike, options: ReadOptions, tag_b: str | None) -> tuple[Checkpoint, Checkpoint]:
    """Opens two sources that share the options. A rule may serve either."""
    options = arguments.tidied(options)
    hints_a = hints(options)
    checkpoint_a = _open(a, hints_a, options)
    hints_b = hints({**options, "tag": tag_b})
    checkpoint_b = _open(b, hints_b, options)
    if checkpoint_a.is_run or checkpoint_b.is_run:
        hints_a.custom.check_applies([*_tensor_names(checkpoint_a), *_tensor_names(checkpoint_b)])
    return checkpoint_a, checkpoint_b


def other_engines(checkpoint: Checkpoint, options: ReadOptions) -> list[Checkpoint]:
    """Opens the other models of a save that holds several."""
    save = checkpoint.location.home_of_tags
    return [read(save, {**options, "tag": tag}) for tag in checkpoint.other_engines]


def merged(
    checkpoint: Checkpoint,
    options: MergeOptions,
    kept: KeptRanks | None = None,
    *,
    moments: bool = True,
    made_whole: Collection[str] = (),
) -> Checkpoint:
    """With one value for each tensor: masters agree with weights, and replicas with each other.

    Replicas may stay apart on the `kept` ranks, but for the parameters that are to be `made_whole`.
    """
    if checkpoint.other_engines:
        tags = sorted([checkpoint.location.folder.name, *checkpoint.other_engines])
        raise CheckpointError(
            f"{checkpoint.location.save} holds several models. Choose one with --tag: {choices(tags)}."
        )
    for keyword in ("replicas", "trust"):
        if options.get(keyword) is not None:
            arguments.check_choice(keyword, options.get(keyword))

    checkpoint = masters.reconcile(checkpoint, options.get("trust"))
    if not moments:
        checkpoint = optimizer_state.without_moments(checkpoint)

    kept = kept or KeptRanks()
    may_stay_apart: set[str] = set()
    if kept.tp:
        may_stay_apart = set(checkpoint.parameters) - set(made_whole)
    return replicas.resolve(checkpoint, options.get("replicas"), may_stay_apart, kept.dp)


def loss_notes(checkpoint: Checkpoint) -> list[str]:
    """For a command that writes nothing: what the save lacks or does not tell, and a writing command may refuse."""
    losses = list(checkpoint.losses)
    if checkpoint.optimizer:
        losses += checkpoint.optimizer.losses
        losses += checkpoint.optimizer.losses_if_cut
        if checkpoint.optimizer.assumed_order:
            losses.append(checkpoint.optimizer.assumed_order)
    if checkpoint.unusable_optimizer:
        losses.append(checkpoint.unusable_optimizer)
    return [sentences.what_is_lost(loss) for loss in losses]
