"""The samples that a run takes in each step, and how another DP takes the same."""

from __future__ import annotations

from dataclasses import dataclass
from math import isqrt
from typing import Any

from megatron_ext.formats.deepspeed import run_state
from megatron_ext.formats.deepspeed.layout import DeepSpeedCheckpoint

_LARGEST = 1 << 24  # samples in a step


@dataclass(frozen=True)
class Batch:
    micro: int  # samples in one forward pass of one rank
    accumulation: int  # forward passes in a step
    replicas: int  # ranks that take samples of their own

    @property
    def samples(self) -> int:
        """The global batch."""
        return self.micro * self.accumulation * self.replicas

    def on(self, replicas: int, keep_accumulation: bool = False) -> Batch | None:
        """The same global batch on this many replicas, or None if it does not divide.

        The micro batch does not grow, since it may not fit in memory, unless the accumulation is to be kept.
        """
        if self.samples % replicas:
            return None
        per_replica = self.samples // replicas
        if keep_accumulation and per_replica % self.accumulation == 0:
            return Batch(per_replica // self.accumulation, self.accumulation, replicas)
        return _shared_out(self.samples, replicas, self.micro)


def _shared_out(samples: int, replicas: int, largest_micro: int) -> Batch:
    per_replica = samples // replicas
    micro = max(size for size in divisors(per_replica) if size <= largest_micro)
    return Batch(micro, per_replica // micro, replicas)


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def sequence_parallel(checkpoint: DeepSpeedCheckpoint) -> int:
    """DeepSpeed-Ulysses ranks count as data parallel to ZeRO, and not to Megatron."""
    size = checkpoint.native.args.get("ds_sequence_parallel_size")
    return size if type(size) is int and size > 1 else 1


def replicas_of(checkpoint: DeepSpeedCheckpoint) -> int:
    return max(1, checkpoint.topology.dp // sequence_parallel(checkpoint))


def _count(*values: Any) -> int | None:
    return next((value for value in values if type(value) is int and 0 < value < _LARGEST), None)


def global_size(checkpoint: DeepSpeedCheckpoint) -> int | None:
    """The global batch, as it was stated or as it follows from the micro batch."""
    config, args = run_state.config_of(checkpoint.native.run), checkpoint.native.args
    if stated := _count(args.get("global_batch_size"), config.get("train_batch_size")):
        return stated
    micro, steps = micro_size(checkpoint), _count(config.get("gradient_accumulation_steps"))
    return _count(micro * steps * replicas_of(checkpoint)) if micro and steps else None


def micro_size(checkpoint: DeepSpeedCheckpoint) -> int | None:
    config, args = run_state.config_of(checkpoint.native.run), checkpoint.native.args
    key = "train_micro_batch_size_per_gpu"
    return _count(args.get("micro_batch_size"), config.get(key), args.get(key))


def of(checkpoint: DeepSpeedCheckpoint) -> Batch | None:
    """None if the save does not record it, or if its global batch does not divide by its own DP."""
    samples, replicas = global_size(checkpoint), replicas_of(checkpoint)
    if samples is None or samples % replicas:
        return None
    return _shared_out(samples, replicas, micro_size(checkpoint) or 1)
