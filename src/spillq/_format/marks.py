"""What has become of a segment's entries, in memory and as stored. docs/disk-format.md gives the layout."""

from collections.abc import Iterator
from enum import Enum
from itertools import chain, starmap

import msgspec
from msgspec import Struct

from spillq._format.blocks import MALFORMED, Count
from spillq._format.chunk import NO_RETRIES, Chunk, RetryState, shared_retry_state
from spillq._numbers import Bitmap, bits_of
from spillq._ranges import RangeMap
from spillq._storage import frame
from spillq._storage.cipher import Cipher
from spillq._storage.frame import DamagedValue, context_of, unframe
from spillq._storage.protocol import SegmentKey


class Settled(Enum):
    """The mark of an entry that has left the buffer."""

    YES = True


Mark = RetryState | Settled


class MarkMap:
    """Marks for ranges of entries. Over them lie the settled entries that were scattered among others."""

    __slots__ = ("ranges", "scattered")

    def __init__(self) -> None:
        self.ranges: RangeMap[Mark] = RangeMap()
        self.scattered = Bitmap()

    def __bool__(self) -> bool:
        return bool(self.ranges or self.scattered.pages)

    @property
    def is_patchy(self) -> bool:
        """Whether entries have left from among others, and not only from the front."""
        return bool(self.scattered.pages) or len(self.ranges) > 2

    def copy(self) -> MarkMap:
        twin = MarkMap()
        twin.ranges, twin.scattered = self.ranges.copy(), Bitmap(self.scattered.pages.copy())
        return twin

    def is_settled(self, seq: int) -> bool:
        return self.ranges.get(seq) is Settled.YES or seq in self.scattered

    def set(self, chunk: Chunk, mark: Mark) -> None:
        if mark is not Settled.YES:
            for start, end in chunk.spans():
                self.ranges.set(start, end, mark)
                self.scattered.clear(start, end)
        elif chunk.entries == chunk.end - chunk.start:
            self.ranges.set(chunk.start, chunk.end, mark)
        else:
            self.scattered.add(chunk.start, bits_of(chunk.numbers))

    def unsettled_parts(self, chunk: Chunk) -> Iterator[Chunk]:
        """What is left of a decoded chunk, each part with its retry state."""
        if self.scattered.pages and (settled := self.scattered.bits(chunk.start, chunk.end)):
            chunk = chunk.only(settled ^ (1 << chunk.end - chunk.start) - 1)
        is_thin = len(self.ranges) > 16 * chunk.entries  # most marks are about entries that it lacks
        spans = chunk.spans() if is_thin else [(chunk.start, chunk.end)]
        for low, high, mark in chain.from_iterable(starmap(self.ranges.cover, spans)):
            if not isinstance(mark, Settled):
                part = chunk if (low, high) == (chunk.start, chunk.end) else chunk.slice(low, high)
                part.retry = mark or NO_RETRIES
                if part:
                    yield part


class _StoredMark(Struct, array_like=True, omit_defaults=True):
    start: Count
    end: int
    attempts: int | bytes = -1  # -1 for settled, or the bits of those that are
    error: str | None = None
    due_at: float = 0.0
    delay: float = 0.0  # what was left of it, which bounds the wait if the clock goes back
    progress: bytes = b""


_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(list[_StoredMark])


def _context(key: SegmentKey) -> bytes:
    return context_of(key, b"marks %d" % key.first)


def encode_marks(
    key: SegmentKey, marks: MarkMap, now: float, epoch: float, cipher: Cipher | None, *, brief: bool = False
) -> bytes:
    """`brief` leaves out the errors' text."""
    stored = []
    for start, end, mark in marks.ranges:
        if isinstance(mark, Settled):
            stored.append(_StoredMark(start, end))
        else:
            delay = max(mark.not_before - now, 0.0) if mark.not_before else 0.0
            due_at, error = mark.not_before + epoch if delay else 0.0, None if brief else mark.error
            stored.append(_StoredMark(start, end, mark.attempts, error, due_at, delay, mark.progress))
    for start, bits in marks.scattered.pages.items():
        width = bits.bit_length()
        stored.append(_StoredMark(start, start + width, bits.to_bytes((width + 7) // 8)))
    return frame.frame_bytes(_encoder.encode(stored), _context(key), cipher)


def decode_marks(key: SegmentKey, data: bytes, now: float, epoch: float, cipher: Cipher | None) -> MarkMap:
    try:
        stored = _decoder.decode(unframe(data, _context(key), cipher))
    except MALFORMED as error:
        raise DamagedValue(f"it is malformed: {error}") from error
    marks = MarkMap()
    for mark in stored:
        if isinstance(mark.attempts, bytes):
            marks.scattered.add(mark.start, int.from_bytes(mark.attempts))
            continue
        delay = min(mark.due_at - epoch - now, mark.delay)
        retry = shared_retry_state(
            mark.attempts, mark.error, now + delay if delay > 0 else 0.0, mark.progress
        )
        marks.ranges.set(mark.start, mark.end, Settled.YES if mark.attempts < 0 else retry)
    return marks
