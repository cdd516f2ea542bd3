"""The samples that a run takes in each step, and how another number of replicas takes the same."""

from __future__ import annotations

from dataclasses import dataclass
from math import isqrt

_SUGGESTED_DEGREES = 6  # how many


@dataclass(frozen=True)
class Batch:
    """How the samples of one step are shared out."""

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
        return shared_out(self.samples, replicas, largest_micro=self.micro)


def shared_out(samples: int, replicas: int, largest_micro: int) -> Batch:
    """The global batch in as few forward passes as the largest micro batch allows."""
    per_replica = samples // replicas
    micro = max(size for size in divisors(per_replica) if size <= largest_micro)
    return Batch(micro, per_replica // micro, replicas)


def divisors(number: int) -> list[int]:
    """All that divide a number, in rising order."""
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    large = [number // divisor for divisor in small]
    return sorted(set(small + large))


def nearest_degrees(samples: int, replicas: int) -> list[int]:
    """The numbers of replicas nearest to this one that can share these samples."""
    by_distance = sorted(divisors(samples), key=lambda degree: abs(degree - replicas))
    return sorted(by_distance[:_SUGGESTED_DEGREES])
