"""The first step of every command: open the source as the options say."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from megatron_ext.commands import arguments
from megatron_ext.core.checkpoint import Checkpoint
from megatron_ext.core.errors import CheckpointError, choices
from megatron_ext.formats import registry as any_format
from megatron_ext.formats.protocol import Hints, KeptRanks
from megatron_ext.models import custom, given_settings
from megatron_ext.options import MergeOptions, PathLike, ReadOptions
from megatron_ext.transforms import masters, replicas, vocabulary
from megatron_ext.wording import sentences


def hints(options: ReadOptions) -> Hints:
    """What the options say about the source, checked and parsed."""
    arguments.check(options)
    described = custom.Custom()
    if (path := options.get("rules")) is not None:
        try:
            described = custom.parse(Path(path).read_bytes(), str(path))
        except OSError as error:
            raise CheckpointError(f"Cannot read the rules file {path}: {error.strerror}. Check the path.") from error
    described = replace(described, args=described.args | given_settings.parsed(options.get("args") or {}))
    return Hints(options.get("tag"), described, options.get("check_crc", True))


def _read(source: PathLike, options: ReadOptions, given: Hints) -> Checkpoint:
    return vocabulary.with_true_size(any_format.read(Path(source), given), options.get("vocab_size"))


def _names(checkpoint: Checkpoint) -> list[str]:
    return [*checkpoint.parameters, *checkpoint.missing]


def read(source: PathLike, options: ReadOptions, other_names: Collection[str] = ()) -> Checkpoint:
    """Opens a source. Each rule must match one of its tensors, or one of `other_names` that the rules also serve."""
    given = hints(options)
    checkpoint = _read(source, options, given)
    if checkpoint.is_run:  # its tensors are whole, and no rule is used
        given.custom.check_applies([*_names(checkpoint), *other_names])
    return checkpoint


def read_both(a: PathLike, b: PathLike, options: ReadOptions, tag_b: str | None) -> tuple[Checkpoint, Checkpoint]:
    """Opens two sources that share the options. A rule may serve either."""
    options_b: ReadOptions = {**options, "tag": tag_b}
    given = hints(options)
    first, second = _read(a, options, given), _read(b, options_b, hints(options_b))
    if first.is_run or second.is_run:
        given.custom.check_applies([*_names(first), *_names(second)])
    return first, second


def merged(
    checkpoint: Checkpoint,
    options: MergeOptions,
    kept: KeptRanks | None = None,
    *,
    moments: bool = True,
    made_whole: Collection[str] = (),
) -> Checkpoint:
    """With one value for each tensor. Replicas may stay apart on the `kept` ranks, but for those to be `made_whole`."""
    if checkpoint.other_engines:
        tags = choices(sorted([checkpoint.location.folder.name, *checkpoint.other_engines]))
        raise CheckpointError(f"{checkpoint.location.save} holds several models. Choose one with --tag: {tags}.")
    for key, allowed in (("replicas", ("average", "first")), ("trust", ("masters", "weights"))):
        if options.get(key) not in (None, *allowed):
            raise CheckpointError(f"--{key} takes {allowed[0]} or {allowed[1]}, not {options.get(key)}.")
    checkpoint = masters.reconcile(checkpoint, options.get("trust"))
    if not moments:
        parameters = {
            name: replace(p, states={state: held for state, held in p.states.items() if state not in p.moments})
            for name, p in checkpoint.parameters.items()
        }
        checkpoint = replace(checkpoint, parameters=parameters)
    kept = kept or KeptRanks()
    apart = set(checkpoint.parameters) - set(made_whole) if kept.tp else set()
    return replicas.resolve(checkpoint, options.get("replicas"), apart, kept.dp)


def other_engines(checkpoint: Checkpoint, options: ReadOptions) -> list[Checkpoint]:
    """The other models of a save that holds several."""
    save = checkpoint.location.folder.parent
    return [read(save, {**options, "tag": tag}) for tag in checkpoint.other_engines]


def loss_notes(checkpoint: Checkpoint) -> list[str]:
    """For a command that writes nothing: what the save lacks or does not tell, and a writing command may refuse."""
    optimizer, known = checkpoint.optimizer, list(checkpoint.losses)
    if optimizer:
        known += filter(None, [*optimizer.losses, optimizer.assumed_order])
    if checkpoint.unusable_optimizer:
        known.append(checkpoint.unusable_optimizer)
    return [sentences.what_is_lost(loss) for loss in known]
