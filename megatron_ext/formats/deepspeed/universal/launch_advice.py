"""What to tell a trainer so that it loads a universal checkpoint rightly."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.core import quoting
from megatron_ext.core.errors import choices
from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.target import launch, local_positions
from megatron_ext.formats.deepspeed.target.padding import DIVISOR, PAD_TO
from megatron_ext.formats.deepspeed.universal import for_loader, optimizer_groups
from megatron_ext.formats.deepspeed.universal.for_loader import Degrees
from megatron_ext.formats.protocol import LaunchAdvice
from megatron_ext.trainers.megatron.model import BIGSCIENCE, DEEPSPEEDAI, NEOX
from megatron_ext.transforms import tensor_parallel, vocabulary

_GENERATOR_KEYS = ("rng_state", "rng_tracker_states")


def advice_for(checkpoint: DeepSpeedCheckpoint, degrees: Degrees, stage3: bool, target: Path) -> LaunchAdvice:
    """How to resume from the checkpoint as it was written to the tag folder `target`."""
    zero_stages = [1]
    if not checkpoint.native.modules.layers:
        zero_stages.append(2)
    if stage3:
        zero_stages.append(3)

    advice = LaunchAdvice()
    advice.lines.append(f"DeepSpeed config: {json.dumps(_deepspeed_config(checkpoint))}")
    advice.lines.append(f"Run under ZeRO stage {choices(zero_stages)}, with DeepSpeed 0.20 or later.")
    if stage3 and degrees.tp is None and for_loader.has_megatron_arguments(checkpoint):
        advice.lines.append("Stage 3 loads it only at TP 1.")
    _advise_on_groups(advice, checkpoint, stage3)

    if _trainer(checkpoint) == NEOX:
        _advise_neox(advice, checkpoint, target.parent)
    elif for_loader.has_megatron_arguments(checkpoint):
        _advise_megatron(advice, checkpoint, degrees, zero_stages, target.parent)
    else:
        _advise_plain_engine(advice, checkpoint, degrees, target)
    return advice


def _deepspeed_config(checkpoint: DeepSpeedCheckpoint) -> dict[str, Any]:
    config: dict[str, Any] = {"checkpoint": {"load_universal": True}}
    if checkpoint.native.zero.form == Form.BF16:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def _advise_on_groups(advice: LaunchAdvice, checkpoint: DeepSpeedCheckpoint, stage3: bool) -> None:
    groups = max(checkpoint.groups, key=len, default=[])
    if checkpoint.optimizer is None or not groups:
        return
    line = f"The optimizer must have the saved groups ({len(groups)}), in the same order"
    if checkpoint.native.modules.layers:
        line += ", on every pipeline stage"
    line += "."
    shared = optimizer_groups.shared_settings(groups)
    if stage3 and any(group.settings and group.settings != shared for group in groups):
        line += " Under stage 3, each keeps the weight decay that the job gives it."
    advice.lines.append(line)


def _advise_plain_engine(advice: LaunchAdvice, checkpoint: DeepSpeedCheckpoint, degrees: Degrees, target: Path) -> None:
    arguments = [quoting.python_string(target.parent), quoting.python_string(target.name)]
    if checkpoint.optimizer is None:
        arguments.append("load_optimizer_states=False")
    advice.lines.append(f"Resume with engine.load_checkpoint({', '.join(arguments)}).")

    autotp = for_loader.is_autotp(checkpoint)
    if degrees.tp:
        advice.lines.append(f"Run at TP={degrees.tp}.")
    elif autotp or tensor_parallel.without_rule(checkpoint):
        advice.lines.append("Run without TP, or under AutoTP.")
    if checkpoint.native.modules.experts:
        advice.lines.append(f"Run at EP={degrees.ep}.")
    rows = vocabulary.padded_size(checkpoint)
    if rows and not autotp:
        advice.lines.append(f"The job's vocabulary must have exactly {rows} rows.")
    if wrapper := checkpoint.wrapper:
        advice.lines.append(f"To resume under {wrapper.value}, run reshape on this folder, which puts its files back.")


def _advise_neox(advice: LaunchAdvice, checkpoint: DeepSpeedCheckpoint, save_directory: Path) -> None:
    """GPT-NeoX compares its degree and padding with the saved ones, so those are the only ones that load."""
    settings: dict[str, Any] = {"model_parallel_size": checkpoint.topology.tp}
    if DIVISOR in checkpoint.native.args:
        settings[DIVISOR] = checkpoint.native.args[DIVISOR]
    if _starts_new_optimizer(checkpoint):
        settings["finetune"] = True
    if _needs_new_generators(checkpoint):
        settings["no_load_rng"] = True
    settings["checkpoint"] = {"load_universal": True}
    settings["load"] = str(save_directory)
    advice.lines.append(f"GPT-NeoX config: {quoting.json_line(settings)}")
    advice.lines.append("GPT-NeoX's own DeeperSpeed is older than that. With it, use reshape instead.")


def _advise_megatron(
    advice: LaunchAdvice,
    checkpoint: DeepSpeedCheckpoint,
    degrees: Degrees,
    zero_stages: list[int],
    save_directory: Path,
) -> None:
    _advise_on_parallelism(advice, checkpoint, degrees)
    _pin_vocabulary(advice, checkpoint, degrees)
    if checkpoint.native.zero_stage not in zero_stages:
        advice.add_flags("--zero-stage", 1)
    if _starts_new_optimizer(checkpoint):
        advice.add_flags(*_new_optimizer_flags(checkpoint))
    if _needs_new_generators(checkpoint):
        advice.add_flags("--no-load-rng")
    advice.add_flags("--universal-checkpoint", "--load", save_directory)
    if fork_line := launch.fork_advice(checkpoint):
        advice.lines.append(fork_line)


def _advise_on_parallelism(advice: LaunchAdvice, checkpoint: DeepSpeedCheckpoint, degrees: Degrees) -> None:
    if degrees.tp:
        advice.add_flags("--tensor-model-parallel-size", degrees.tp)
    if checkpoint.native.modules.module:
        advice.add_flags("--no-pipeline-parallel")
    elif _trainer(checkpoint) == DEEPSPEEDAI:
        advice.lines.append("Do not pass --no-pipeline-parallel, under which the parameters have other names.")
    if checkpoint.native.modules.experts:
        advice.add_flags("--moe-expert-parallel-size", degrees.ep)
        if checkpoint.topology.tp > 1:
            advice.add_flags("--enable-expert-tensor-parallelism")
    if local_positions.name_in(checkpoint):
        advice.add_flags("--sequence-parallel")


class _Padding(NamedTuple):
    """A value for --make-vocab-size-divisible-by, and the TP degrees at which it gives the saved number of rows."""

    divisor: int
    degrees: list[int]


def _pin_vocabulary(advice: LaunchAdvice, checkpoint: DeepSpeedCheckpoint, degrees: Degrees) -> None:
    """The loader takes the vocabulary's rows as they are, so the job must have as many."""
    rows = vocabulary.padded_size(checkpoint)
    if rows is None or for_loader.is_autotp(checkpoint):
        return
    if not vocabulary.can_pad(checkpoint):
        advice.lines.append(f"The job's vocabulary must have exactly {rows} rows.")
        return

    wanted_degrees = [degrees.tp] if degrees.tp else tensor_parallel.valid_degrees(checkpoint)
    if PAD_TO in checkpoint.native.args or _trainer(checkpoint) == BIGSCIENCE:
        advice.add_flags("--pad-vocab-size-to", rows)
        padding = _padding_to_stated_size(checkpoint, rows, wanted_degrees)
    else:
        padding = _padding_by_divisor(checkpoint, rows, wanted_degrees)
    advice.add_flags("--make-vocab-size-divisible-by", padding.divisor)

    line = f"The flags keep the vocabulary at its {rows} rows for TP {choices(padding.degrees)}."
    if padding.degrees != wanted_degrees:
        line += " For another TP, convert with --tp."
    advice.lines.append(line)


def _padding_to_stated_size(checkpoint: DeepSpeedCheckpoint, rows: int, degrees: list[int]) -> _Padding:
    """For a trainer that can be told the number of rows."""
    divisor = checkpoint.native.args[DIVISOR]
    if rows % divisor != 0:
        divisor = 1
    return _Padding(divisor, [tp for tp in degrees if rows % tp == 0])


def _padding_by_divisor(checkpoint: DeepSpeedCheckpoint, rows: int, degrees: list[int]) -> _Padding:
    """The divisor with which the trainer pads to exactly `rows`: at the saved degree, and at the most of the others."""
    saved_divisor = checkpoint.native.args[DIVISOR]
    saved_tp = checkpoint.topology.tp
    if checkpoint.vocabulary.tokens:
        most_padding_rows = rows - checkpoint.vocabulary.tokens
    else:
        most_padding_rows = saved_divisor * saved_tp - 1

    def pads_to_rows(multiple: int) -> bool:
        return rows % multiple == 0 and multiple > most_padding_rows

    divisors_of_rows = [divisor for divisor in range(1, rows + 1) if rows % divisor == 0]
    candidates = []
    for divisor in [saved_divisor, *divisors_of_rows]:
        candidates.append(_Padding(divisor, [tp for tp in degrees if pads_to_rows(divisor * tp)]))
    return max(candidates, key=lambda padding: (saved_tp in padding.degrees, len(padding.degrees)))


def _trainer(checkpoint: DeepSpeedCheckpoint) -> str | None:
    model = checkpoint.native.model
    return model.trainer if model else None


def _has_generators(checkpoint: DeepSpeedCheckpoint) -> bool:
    return any(checkpoint.native.run.get(key) for key in _GENERATOR_KEYS)


def _is_imported(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether no trainer has run it yet, so that its schedule and optimizer settings are placeholders."""
    if checkpoint.native.model is None:
        return False
    return run_state.step_of(checkpoint.native.run) == 0 and not _has_generators(checkpoint)


def _starts_new_optimizer(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether the folder's optimizer state is absent, or is not to be used."""
    return checkpoint.optimizer is None or _is_imported(checkpoint)


def _new_optimizer_flags(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    if _trainer(checkpoint) == DEEPSPEEDAI:
        return ["--finetune"]
    if _is_imported(checkpoint):
        return ["--finetune", "--no-load-optim", "--override-lr-scheduler"]
    return ["--no-load-optim"]


def _needs_new_generators(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether the job must not load the saved random generators.

    The loader deals the model files out by rank number, whatever the job's TP and PP. TP ranks then share an
    attention dropout stream, or differ in the hidden one. The deepspeedai fork mends the first.
    """
    args = checkpoint.native.args
    if not _has_generators(checkpoint) or args.get("data_parallel_random_init"):
        return True
    if args.get("attention_dropout") == 0 and args.get("hidden_dropout") == 0:
        return False
    return _trainer(checkpoint) != DEEPSPEEDAI or checkpoint.topology.pp > 1
