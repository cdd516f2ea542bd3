"""The trainer's arguments on their way to the target.

A checkpoint has them three times. `native.args` is the one to read, and `changed` is the only way to change it, which
keeps `native.model.args` in step. The copies in the ranks' model files stay the source's until `RankCopies` makes
them anew at the end.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.containers.records import Record
from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.batch import sequence_parallel
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint
from megatron_ext.formats.deepspeed.target import deepspeed_config, precision
from megatron_ext.trainers.megatron.model import FPDT

COUNTERS = ("iteration", "curr_iteration", "consumed_train_samples", "consumed_valid_samples", "consumed_train_tokens")
CONFIG_COPIES = ("deepspeed_configuration", "deepspeed_config_dict")  # where Megatron keeps the DeepSpeed config
# The ranks' copies take these only if the writer has changed them. What the user supplied is not saved otherwise.
VOCABULARY_AND_PIPELINE = (
    "vocab_size",
    "original_vocab_size",
    "padded_vocab_size",
    "pad_vocab_size_to",
    "make_vocab_size_divisible_by",
    "pp_partition_method",
    "no_pipeline_parallel",
    "ds_pipeline_enabled",
)


def changed(
    checkpoint: DeepSpeedCheckpoint,
    changes: Mapping[str, Any],
    *,
    dropping: Collection[str] = (),
    unsaved: Mapping[str, Any] | None = None,
) -> DeepSpeedCheckpoint:
    """The checkpoint with some of the trainer's arguments dropped, and then some set.

    `unsaved` has facts that the model must know, and for which the trainer has no argument.
    """

    def edited(args: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in args.items() if key not in dropping}
        return {**kept, **changes}

    model = checkpoint.native.model
    if model is not None:
        model_args = edited(model.args)
        model_args.update(unsaved or {})
        model = replace(model, args=model_args)
    return checkpoint.with_native(args=edited(checkpoint.native.args), model=model)


def for_job(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> DeepSpeedCheckpoint:
    """The target with its own degrees and ZeRO stage among its arguments."""
    return changed(target, _job_arguments(source, target))


def _job_arguments(source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> dict[str, Any]:
    """Under those names that this trainer has."""
    topology = target.topology
    args: dict[str, Any] = {
        "tensor_model_parallel_size": topology.tp,
        "model_parallel_size": topology.tp,
        "pipeline_model_parallel_size": topology.pp,
        "transformer_pipeline_model_parallel_size": topology.pp,
        "data_parallel_size": topology.dp // sequence_parallel(target),
        "world_size": topology.gpus,
    }
    if target.native.zero_stage != source.native.zero_stage:
        args["zero_stage"] = target.native.zero_stage
    if target.dtype != source.dtype:
        args.update(precision.trainer_arguments(target.dtype))
    if target.native.modules.experts:
        args["moe_expert_parallel_size"] = topology.ep
        if topology.tp > 1:
            args["enable_expert_tensor_parallelism"] = True
    return {key: value for key, value in args.items() if key in target.native.args}


class RankCopies:
    """Makes the `args` in each model file follow the target's, which must have been through `for_job`."""

    def __init__(self, source: DeepSpeedCheckpoint, target: DeepSpeedCheckpoint) -> None:
        self._source = source
        self._target = target
        self._common = {key: target.native.args[key] for key in self._followed_keys() if key in target.native.args}

    def _followed_keys(self) -> list[str]:
        keys = list(_job_arguments(self._source, self._target))
        for key in VOCABULARY_AND_PIPELINE:
            if self._target.native.args.get(key) != self._source.native.args.get(key):
                keys.append(key)
        if self._target.progress.restarted:
            keys.extend(COUNTERS)
        return keys

    def for_rank(self, state: dict[str, Any], stage: int, tp_rank: int) -> dict[str, Any]:
        """The model file `state` with the arguments of this rank of the target."""
        saved = run_state.args_of(state)
        topology = self._target.topology
        rank = stage * topology.dp * topology.tp + tp_rank

        changes = {**self._common, "rank": rank}
        if saved.get("local_rank") is not None:
            changes["local_rank"] = self._local_rank(rank)
        for key in CONFIG_COPIES:
            changes[key] = deepspeed_config.for_target(saved.get(key), self._source, self._target)

        # No key is added here, since GPT-NeoX compares every one on loading.
        args = {key: changes.get(key, value) for key, value in saved.items()}
        is_namespace = isinstance(state.get("args"), Record)
        return run_state.with_args(state, self._with_qkv_arguments(args, is_namespace))

    def _local_rank(self, rank: int) -> int:
        """Takes the target's nodes to be as large as the source's, unless that ran on a single one."""
        saved_args = [run_state.args_of(states[0]) for states in self._source.native.ranks.values()]
        if all(args.get("rank") == args.get("local_rank") for args in saved_args):
            return rank
        gpus_per_node: int = 1 + max(args["local_rank"] for args in saved_args)
        return rank % gpus_per_node

    def _with_qkv_arguments(self, args: dict[str, Any], is_namespace: bool) -> dict[str, Any]:
        """These tell the QKV layout by being there. Megatron's Namespace also gets the layout that the user gave."""
        prefixes = (FPDT, "qkv_layout") if is_namespace else (FPDT,)
        others = {key: value for key, value in args.items() if not key.startswith(prefixes)}
        qkv_args = {key: value for key, value in self._target.native.args.items() if key.startswith(prefixes)}
        return {**others, **qkv_args}
