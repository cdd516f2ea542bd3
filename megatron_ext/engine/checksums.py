"""CRC-32 of a storage, put together from the spans in which it was read or written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from isal.isal_zlib import crc32_combine

Key = TypeVar("Key")
_FEWEST_TO_JOIN = 64


class Span(NamedTuple):
    """Bytes of one storage, counted from its start, and their CRC."""

    start: int
    stop: int
    crc: int


def joined(spans: Iterable[Span]) -> list[Span]:
    """The spans in order, with neighbours merged. Spans that overlap stay apart, as when bytes are read twice."""
    result: list[Span] = []
    index_by_stop: dict[int, int] = {}
    for span in sorted(spans):
        index = index_by_stop.pop(span.start, len(result))
        if index == len(result):
            result.append(span)
        else:
            start, _, crc = result[index]
            result[index] = Span(start, span.stop, crc32_combine(crc, span.crc, span.stop - span.start))
        index_by_stop[span.stop] = index
    return result


def disjoint(spans: Iterable[Span]) -> list[Span]:
    """The spans joined, without those that overlap an earlier one. Of two that start together, the longer stays."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.stop)):
        if not kept or span.start >= kept[-1].stop:
            kept.append(span)
    return joined(kept)


def trimmed(spans: Iterable[Span], checksum: Callable[[int, int], Span]) -> list[Span]:
    """The spans, each without the few bytes at its start that an earlier one has. `checksum` reads those again."""
    kept: list[Span] = []
    edge = 0
    for start, stop, crc in sorted(spans, key=lambda span: (span.start, -span.stop)):
        if start >= edge:
            kept.append(Span(start, stop, crc))
        elif stop - edge > edge - start:
            kept.append(Span(edge, stop, crc ^ crc32_combine(checksum(start, edge).crc, 0, stop - edge)))
        edge = kept[-1].stop
    return kept


def gaps(spans: list[Span], nbytes: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each part of a storage that sorted, disjoint spans leave out."""
    position = 0
    for span in spans:
        if position < span.start:
            yield position, span.start
        position = span.stop
    if position < nbytes:
        yield position, nbytes


class Spans(Generic[Key]):
    """Spans by storage. Merging them as they come keeps memory flat however much is streamed."""

    def __init__(self) -> None:
        self.by_key: dict[Key, list[Span]] = {}

    def add(self, key: Key, span: Span) -> None:
        """Records one span of a storage."""
        spans = self.by_key.setdefault(key, [])
        spans.append(span)
        # Only at powers of two, so that spans which cannot be merged are not sorted again and again.
        if len(spans) >= _FEWEST_TO_JOIN and len(spans).bit_count() == 1:
            spans[:] = joined(spans)

    def extend(self, key: Key, spans: Iterable[Span]) -> None:
        """Records a storage, even if no span of it is given."""
        self.by_key.setdefault(key, [])
        for span in spans:
            self.add(key, span)

    def drain(self) -> list[tuple[Key, list[Span]]]:
        """Gives each storage with its joined spans, and forgets them."""
        drained = [(key, joined(spans)) for key, spans in self.by_key.items()]
        self.by_key = {}
        return drained
