"""edit: changes tensors, shapes, names, moments, the step or what is frozen, and may reshape in the same pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from megatron_ext.commands import arguments, new_values, reading, surgery, writing
from megatron_ext.commands.convert import described
from megatron_ext.commands.writing import Result
from megatron_ext.core.checkpoint import Checkpoint, Edited
from megatron_ext.core.errors import CheckpointError, some
from megatron_ext.core.tensors import Tensor
from megatron_ext.formats import registry
from megatron_ext.formats.protocol import Format, Target
from megatron_ext.options import EditOptions, PathLike, Patterns
from megatron_ext.storage import scratch
from megatron_ext.trainers.peft import saved_adapter
from megatron_ext.transforms import edits, freezing, optimizer_state, rename, tensor_parallel, vocabulary

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class _Selection:
    """Which tensors each edit concerns, with every pattern turned into the source's names."""

    replaced: set[str]  # a tied tensor under the name that holds its values
    resizable: list[str]  # those that may be replaced by a tensor of another shape
    computed: list[str]  # those that go through the user's function
    frozen: list[str]
    unfrozen: list[str]
    reset: list[str]  # those whose moments become zero
    dropped: set[str]
    with_new_prefix: Callable[[str], str]

    def new_name(self, name: str) -> str | None:
        """None if the tensor is dropped."""
        if name in self.dropped:
            return None
        return self.with_new_prefix(name)


def _matching_parameters(checkpoint: Checkpoint, patterns: Patterns) -> list[str]:
    """The parameters that the patterns match, by their own names or by those of their ties."""
    matches = rename.selected(patterns, [*checkpoint.parameters, *checkpoint.aliases])
    owners = dict.fromkeys(checkpoint.aliases.get(name, name) for name in matches)
    return [name for name in owners if name in checkpoint.parameters]


def _select(checkpoint: Checkpoint, replaced_names: Collection[str], options: EditOptions) -> _Selection:
    computed = []
    if options["function"]:
        computed = _matching_parameters(checkpoint, options["function_of"])

    reset_patterns = options["reset_moments"] or ()
    if reset_patterns is True:
        reset_patterns = ".*"

    all_names = [*checkpoint.parameters, *checkpoint.aliases, *checkpoint.placeholders]
    return _Selection(
        replaced={checkpoint.aliases.get(name, name) for name in replaced_names},
        resizable=_matching_parameters(checkpoint, options["resize"]),
        computed=computed,
        frozen=_matching_parameters(checkpoint, options["freeze"]),
        unfrozen=_matching_parameters(checkpoint, options["unfreeze"]),
        reset=_matching_parameters(checkpoint, reset_patterns),
        dropped=set(rename.selected(options["drop"], all_names)),
        with_new_prefix=rename.by_prefix(options["rename_prefix"] or {}, all_names),
    )


def _refuse_impossible(checkpoint: Checkpoint, selection: _Selection, options: EditOptions) -> None:
    unfrozen = set(selection.unfrozen)
    contradictory = [name for name in selection.frozen if name in unfrozen]
    if contradictory:
        raise CheckpointError(f"{some(contradictory)} would be both frozen and unfrozen. Narrow the patterns.")
    if options["resize"] and selection.replaced.isdisjoint(selection.resizable):
        raise CheckpointError("--resize matches no saved tensor that is replaced. Give the new ones with --replace.")
    if options["reset_step"] and checkpoint.wrapper:
        raise CheckpointError(
            f"{checkpoint.wrapper.value} keeps counts of its own, so the step cannot be reset. Export the model."
        )
    if checkpoint.topology.tp > 1:
        without_rule = set(tensor_parallel.without_rule(checkpoint))
        unmergeable = [name for name in selection.computed if name in without_rule]
        if unmergeable:
            raise CheckpointError(
                f"{some(unmergeable)} cannot be made whole without a rule. Describe it in a --rules file."
            )


def _without_discarded_copies(checkpoint: Checkpoint, selection: _Selection) -> Checkpoint:
    """What is replaced or dropped need not agree from rank to rank, nor with its master."""
    tied = set(checkpoint.aliases.values())  # their values may live on under another name
    discarded = selection.replaced | (selection.dropped - tied)

    parameters = dict(checkpoint.parameters)
    for name in discarded & set(parameters):
        parameters[name] = parameters[name].first_copy(keep_moments=name in selection.replaced)
    mismatched = tuple(name for name in checkpoint.mismatched if name not in discarded)
    return replace(checkpoint, parameters=parameters, mismatched=mismatched)


def _merged(
    checkpoint: Checkpoint, selection: _Selection, writer: Format, destination: Target[EditOptions]
) -> Checkpoint:
    """With one value for each tensor that stays."""
    remaining = {name: parameter for name, parameter in checkpoint.parameters.items() if name not in selection.dropped}
    kept_ranks = writer.kept_ranks(replace(checkpoint, parameters=remaining), destination)

    checkpoint = _without_discarded_copies(checkpoint, selection)
    made_whole = {*selection.replaced, *selection.computed}
    return reading.merged(checkpoint, destination.options, kept_ranks, made_whole=made_whole)


def _with_structure_edited(checkpoint: Checkpoint, selection: _Selection, options: EditOptions) -> Checkpoint:
    """All edits but those of values."""
    resets_only_some = selection.reset and options["reset_moments"] is not True
    if selection.frozen or selection.unfrozen or selection.dropped or resets_only_some:
        checkpoint = optimizer_state.carried_over(checkpoint)  # these must know whose each of its entries is

    if selection.frozen:
        checkpoint = freezing.frozen(checkpoint, selection.frozen)
    if selection.unfrozen:
        checkpoint = freezing.unfrozen(checkpoint, selection.unfrozen, options["into_group"])
    checkpoint = edits.with_zero_moments(checkpoint, set(selection.reset))
    if options["reset_step"]:
        checkpoint = edits.at_step_zero(checkpoint)

    changes_names = selection.dropped or options["rename_prefix"]
    if changes_names:
        checkpoint = rename.renamed(checkpoint, selection.new_name)

    changes_values = selection.replaced or options["function"] or options["add_tokens"]
    if changes_names or changes_values or options["reset_step"]:
        return replace(checkpoint, edited=Edited.MODEL)
    return replace(checkpoint, edited=Edited.OPTIMIZER)


def _read(source: PathLike, destination: Target[EditOptions]) -> Checkpoint:
    """With new tokens, --vocab-size applies to any model, and is checked once their tensors are known."""
    options = destination.options.copy()
    if options["add_tokens"]:
        options["vocab_size"] = None
    checkpoint = writing.read_source(source, replace(destination, options=options))
    if options["add_tokens"] and vocabulary.padded_size(checkpoint):
        return vocabulary.with_true_size(checkpoint, destination.options["vocab_size"])
    return checkpoint


def _with_replacements(
    checkpoint: Checkpoint, tensors: Mapping[str, Tensor], selection: _Selection, options: EditOptions
) -> Checkpoint:
    edited = edits.with_tensors(checkpoint, tensors, selection.resizable)
    if not selection.resizable:
        return edited
    return surgery.after_resizing(checkpoint, edited, selection.dropped, options)


def edit(source: PathLike, target: PathLike, **options: Unpack[EditOptions]) -> Result:
    """Writes `target` in the source's format. All names and patterns are those of the source.

    Tensors are replaced and go through `function` first. Then come new tokens, freezing, resetting, dropping and
    renaming.
    `function(name, array)` gets each whole tensor in `function_of`, in float32. It may change the array in place, or
    return a new one.
    """
    options = arguments.with_defaults(options, EditOptions)
    surgery.check_options(options)
    destination = writing.begin(target, options)

    checkpoint = _read(source, destination)
    writer = registry.format_to_resume(checkpoint)
    arguments.refuse_unused(options, [*writer.options, "config"], described(writer))
    replacements = new_values.given(options["replace"], options["check_crc"])
    checkpoint = checkpoint.also_reading(*replacements.files)
    selection = _select(checkpoint, replacements.tensors, options)
    _refuse_impossible(checkpoint, selection, options)

    unedited = _merged(checkpoint, selection, writer, destination)
    checkpoint = _with_replacements(unedited, replacements.tensors, selection, options)
    command = f"edit, replacing {sorted(replacements.fingerprints.items())}"

    with ExitStack() as until_written:
        if options["function"]:
            scratch_file = until_written.enter_context(scratch.file_beside(destination.path))
            results = new_values.computed(checkpoint, selection.computed, options["function"], scratch_file)
            checkpoint = edits.with_tensors(checkpoint, results.tensors)
            command += f", computing {sorted(results.fingerprints.items())}"
        checkpoint = surgery.with_added_tokens(checkpoint, selection.dropped, options)
        if options["resize"] or options["add_tokens"]:
            minds_order = surgery.treats_twins_apart(unedited, checkpoint)
            checkpoint = optimizer_state.carried_over(checkpoint, minds_order=minds_order)
        checkpoint = surgery.with_given_config(checkpoint, options["config"])
        checkpoint = _with_structure_edited(checkpoint, selection, options)
        checkpoint = saved_adapter.after_edit(checkpoint, unedited)

        laid_out = writing.lay_out(writer, [checkpoint], destination)
        return writing.run(laid_out, destination, command)
