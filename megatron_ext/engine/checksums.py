"""CRC-32 of a storage, put together from the spans in which it was read or written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from isal.isal_zlib import crc32_combine

Key = TypeVar("Key")


class Span(NamedTuple):
    """Bytes of one storage, counted from its start."""

    start: int
    stop: int
    crc: int


def joined(spans: Iterable[Span]) -> list[Span]:
    """Sorted, with neighbours merged. Spans that overlap stay apart."""
    result: list[Span] = []
    for span in sorted(spans):
        if result and result[-1].stop == span.start:
            last = result.pop()
            span = Span(last.start, span.stop, crc32_combine(last.crc, span.crc, span.stop - span.start))
        result.append(span)
    return result


def disjoint(spans: Iterable[Span]) -> list[Span]:
    """Without the spans that overlap an earlier one."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.stop)):
        if not kept or span.start >= kept[-1].stop:
            kept.append(span)
    return joined(kept)


def gaps(spans: list[Span], nbytes: int) -> Iterator[tuple[int, int]]:
    """What sorted, disjoint spans leave out."""
    for start, stop in zip([0, *(span.stop for span in spans)], [*(span.start for span in spans), nbytes]):
        if start < stop:
            yield start, stop


class Spans(Generic[Key]):
    """Spans by storage. Merging as they come keeps memory flat however much is streamed."""

    def __init__(self) -> None:
        self.by_key: dict[Key, list[Span]] = {}

    def add(self, key: Key, span: Span) -> None:
        spans = self.by_key.setdefault(key, [])
        spans.append(span)
        if len(spans) >= 64 and len(spans).bit_count() == 1:
            spans[:] = joined(spans)

    def extend(self, key: Key, spans: Iterable[Span]) -> None:
        self.by_key.setdefault(key, [])
        for span in spans:
            self.add(key, span)

    def drain(self) -> list[tuple[Key, list[Span]]]:
        drained = [(key, joined(spans)) for key, spans in self.by_key.items()]
        self.by_key = {}
        return drained
