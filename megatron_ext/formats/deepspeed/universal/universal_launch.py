"""What to tell a trainer so that it loads a universal checkpoint rightly."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from megatron_ext.core import quoting
from megatron_ext.core.errors import choices
from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint, Form
from megatron_ext.formats.deepspeed.target import launch, local_positions
from megatron_ext.formats.deepspeed.target.padding import DIVISOR, PAD_TO
from megatron_ext.formats.deepspeed.universal import for_loader, universal_groups
from megatron_ext.formats.deepspeed.universal.for_loader import Degrees
from megatron_ext.formats.protocol import LaunchAdvice
from megatron_ext.trainers.megatron.model import BIGSCIENCE, DEEPSPEEDAI, NEOX
from megatron_ext.transforms import tensor_parallel, vocabulary

_GENERATOR_KEYS = ("rng_state", "rng_tracker_states")


def _trainer(checkpoint: DeepSpeedCheckpoint) -> str | None:
    return checkpoint.native.model.trainer if checkpoint.native.model else None


def _has_generators(checkpoint: DeepSpeedCheckpoint) -> bool:
    return any(checkpoint.native.run.get(key) for key in _GENERATOR_KEYS)


def _is_imported(checkpoint: DeepSpeedCheckpoint) -> bool:
    """Whether no trainer has run it yet, so that its schedule and optimizer settings are placeholders."""
    return (
        checkpoint.native.model is not None
        and run_state.step_of(checkpoint.native.run) == 0
        and not _has_generators(checkpoint)
    )


def _needs_new_generators(checkpoint: DeepSpeedCheckpoint) -> bool:
    """The loader deals the model files out by rank number, whatever the job's TP and PP.

    TP ranks then share an attention dropout stream, or differ in the hidden one. The deepspeedai fork mends the first.
    """
    if not _has_generators(checkpoint) or checkpoint.native.args.get("data_parallel_random_init"):
        return True
    if all(checkpoint.native.args.get(key) == 0 for key in ("attention_dropout", "hidden_dropout")):
        return False
    return _trainer(checkpoint) != DEEPSPEEDAI or checkpoint.topology.pp > 1


def _common_divisor(checkpoint: DeepSpeedCheckpoint, rows: int, degrees: list[int]) -> tuple[int, list[int]]:
    """The divisor with which the trainer pads to exactly `rows` at the most of the degrees, and those degrees."""
    own = checkpoint.native.args[DIVISOR]
    fewest_tokens = checkpoint.vocabulary.tokens or rows - own * checkpoint.topology.tp + 1

    def served(divisor: int) -> list[int]:
        return [tp for tp in degrees if rows % (divisor * tp) == 0 and divisor * tp > rows - fewest_tokens]

    candidates = [own, *(divisor for divisor in range(1, rows + 1) if rows % divisor == 0)]
    best = max(candidates, key=lambda divisor: (checkpoint.topology.tp in served(divisor), len(served(divisor))))
    return best, served(best)


def _pin_vocabulary(advice: LaunchAdvice, checkpoint: DeepSpeedCheckpoint, degrees: Degrees) -> None:
    """The loader takes the vocabulary's rows as they are, so the job must have as many."""
    rows = vocabulary.padded_size(checkpoint)
    if rows is None or for_loader.is_autotp(checkpoint):
        return
    if not vocabulary.can_pad(checkpoint):
        advice.lines.append(f"The job's vocabulary must have exactly {rows} rows.")
        return
    wanted = [degrees.tp] if degrees.tp else tensor_parallel.valid_degrees(checkpoint)
    if PAD_TO in checkpoint.native.args or _trainer(checkpoint) == BIGSCIENCE:
        served = [tp for tp in wanted if rows % tp == 0]
        divisor = checkpoint.native.args[DIVISOR] if rows % checkpoint.native.args[DIVISOR] == 0 else 1
        advice.add_flags("--pad-vocab-size-to", rows)
    else:
        divisor, served = _common_divisor(checkpoint, rows, wanted)
    advice.add_flags("--make-vocab-size-divisible-by", divisor)
    line = f"The flags keep the vocabulary at its {rows} rows for TP {choices(served)}."
    if served != wanted:
        line += " For another TP, convert with --tp."
    advice.lines.append(line)


def _start_flags(checkpoint: DeepSpeedCheckpoint) -> list[str]:
    """For a folder whose optimizer state is absent, or is not to be used."""
    if _trainer(checkpoint) == DEEPSPEEDAI:
        return ["--finetune"]
    if _is_imported(checkpoint):
        return ["--finetune", "--no-load-optim", "--override-lr-scheduler"]
    return ["--no-load-optim"]


def _for_megatron(
    advice: LaunchAdvice, checkpoint: DeepSpeedCheckpoint, degrees: Degrees, stages: list[int], save: Path
) -> None:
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
    _pin_vocabulary(advice, checkpoint, degrees)
    if checkpoint.native.zero_stage not in stages:
        advice.add_flags("--zero-stage", 1)
    if checkpoint.optimizer is None or _is_imported(checkpoint):
        advice.add_flags(*_start_flags(checkpoint))
    if _needs_new_generators(checkpoint):
        advice.add_flags("--no-load-rng")
    advice.add_flags("--universal-checkpoint", "--load", save)
    if fork := launch.fork_advice(checkpoint):
        advice.lines.append(fork)


def _for_neox(advice: LaunchAdvice, checkpoint: DeepSpeedCheckpoint, save: Path) -> None:
    """It compares its degree and padding with the saved ones, so those are the only ones that load."""
    settings: dict[str, Any] = {"model_parallel_size": checkpoint.topology.tp}
    if DIVISOR in checkpoint.native.args:
        settings[DIVISOR] = checkpoint.native.args[DIVISOR]
    if checkpoint.optimizer is None or _is_imported(checkpoint):
        settings["finetune"] = True
    if _needs_new_generators(checkpoint):
        settings["no_load_rng"] = True
    settings |= {"checkpoint": {"load_universal": True}, "load": str(save)}
    advice.lines.append(f"GPT-NeoX config: {quoting.json_line(settings)}")
    advice.lines.append("GPT-NeoX's own DeeperSpeed is older than that. With it, use reshape instead.")


def _for_engine(advice: LaunchAdvice, checkpoint: DeepSpeedCheckpoint, degrees: Degrees, target: Path) -> None:
    call = f"engine.load_checkpoint({quoting.python_string(target.parent)}, {quoting.python_string(target.name)}"
    if checkpoint.optimizer is None:
        call += ", load_optimizer_states=False"
    advice.lines.append(f"Resume with {call}).")
    if degrees.tp:
        advice.lines.append(f"Run at TP={degrees.tp}.")
    elif tensor_parallel.without_rule(checkpoint) or for_loader.is_autotp(checkpoint):
        advice.lines.append("Run without TP, or under AutoTP.")
    if checkpoint.native.modules.experts:
        advice.lines.append(f"Run at EP={degrees.ep}.")
    if (rows := vocabulary.padded_size(checkpoint)) and not for_loader.is_autotp(checkpoint):
        advice.lines.append(f"The job's vocabulary must have exactly {rows} rows.")
    if wrapper := checkpoint.wrapper:
        advice.lines.append(f"To resume under {wrapper.value}, run reshape on this folder, which puts its files back.")


def _groups_line(checkpoint: DeepSpeedCheckpoint, stages: list[int]) -> str | None:
    groups = max(checkpoint.groups, key=len, default=[])
    if checkpoint.optimizer is None or not groups:
        return None
    line = f"The optimizer must have the saved groups ({len(groups)}), in the same order"
    if checkpoint.native.modules.layers:
        line += ", on every pipeline stage"
    shared = universal_groups.shared_settings(groups)
    if 3 in stages and any(group.settings and group.settings != shared for group in groups):
        return f"{line}. Under stage 3, each keeps the weight decay that the job gives it."
    return f"{line}."


def advice_for(checkpoint: DeepSpeedCheckpoint, degrees: Degrees, stage3: bool, target: Path) -> LaunchAdvice:
    """For the checkpoint as it was written to the tag folder `target`."""
    stages = [1]
    if not checkpoint.native.modules.layers:
        stages.append(2)
    if stage3:
        stages.append(3)
    config: dict[str, Any] = {"checkpoint": {"load_universal": True}}
    if checkpoint.native.zero.form == Form.BF16:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    advice = LaunchAdvice([f"DeepSpeed config: {json.dumps(config)}"])
    advice.lines.append(f"Run under ZeRO stage {choices(stages)}, with DeepSpeed 0.20 or later.")
    if stage3 and degrees.tp is None and "tensor_model_parallel_size" in checkpoint.native.args:
        advice.lines.append("Stage 3 loads it only at TP 1.")
    if line := _groups_line(checkpoint, stages):
        advice.lines.append(line)
    if _trainer(checkpoint) == NEOX:
        _for_neox(advice, checkpoint, target.parent)
    elif "tensor_model_parallel_size" in checkpoint.native.args:
        _for_megatron(advice, checkpoint, degrees, stages, target.parent)
    else:
        _for_engine(advice, checkpoint, degrees, target)
    return advice
