"""Chunks as stored blocks, and retry states as stored marks. docs/disk-format.md gives the layout."""

import math
import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import Annotated

import msgspec
from msgspec import Struct

from spillq._clock import CLOCK_UNSET_MS
from spillq._format.chunk import NO_RETRIES, Chunk, Meta, Origin, RetryState, Run, is_uniform
from spillq._ranges import RangeMap
from spillq._records import NOTHING
from spillq._storage import frame
from spillq._storage.cipher import Cipher
from spillq._storage.frame import DamagedValue, Effort, context_of, unframe
from spillq._storage.protocol import Block, SegmentKey, Summary

_LENGTH = struct.Struct(">I")
_MALFORMED = (msgspec.DecodeError, struct.error, UnicodeDecodeError, RecursionError)
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Settled(Enum):
    """The mark of an entry that has left the buffer."""

    YES = True


Mark = RetryState | Settled


class _Index(Struct, array_like=True, omit_defaults=True):
    epoch: float  # added to a time gives seconds since the epoch
    ranges: list[tuple[_Count, _Count]]
    times: list[float]
    metas: list[Meta | None]  # just one, if all entries have the same
    origins: list[Origin] = []  # in a merged run, one for each range


class _StoredMark(Struct, array_like=True, omit_defaults=True):
    start: int
    end: int
    attempts: int = -1  # -1 for settled
    error: str | None = None
    due_at: float = 0.0
    delay: float = 0.0  # what was left of it, which bounds the wait if the clock goes back
    progress: bytes = b""


_encoder = msgspec.msgpack.Encoder()
_index_decoder = msgspec.msgpack.Decoder(_Index)
_payloads_decoder = msgspec.msgpack.Decoder(list[bytes])
_marks_decoder = msgspec.msgpack.Decoder(list[_StoredMark])


def encode_block(
    key: SegmentKey, chunks: Sequence[Chunk], epoch: float, effort: Effort, cipher: Cipher | None
) -> Block:
    """Encode chunks that are in order, and whose columns hold nothing else. `epoch` is for new ones."""
    epoch = epoch if chunks[0].epoch is None else chunks[0].epoch
    index = _Index(epoch, [], [], [])
    payloads: list[bytes] = []
    totals = NOTHING
    for chunk in chunks:
        continues = index.ranges and index.ranges[-1][1] == chunk.start
        if chunk.origin and not (continues := continues and index.origins[-1] == chunk.origin):
            index.origins.append(chunk.origin)
        index.ranges.append((index.ranges.pop()[0] if continues else chunk.start, chunk.end))
        index.times += chunk.times
        index.metas += chunk.metas
        payloads += chunk.payloads
        totals += chunk.totals
    if is_uniform(index.metas):
        del index.metas[1:]
    keyed = sum(1 for meta in index.metas if meta and meta.key)
    oldest = math.floor((min(chunk.times[0] for chunk in chunks) + epoch) * 1000)
    newest = math.ceil((max(chunk.times[-1] for chunk in chunks) + epoch) * 1000)
    header = Summary(chunks[0].start, chunks[-1].end, totals, keyed, oldest, newest).pack()
    packed_index = _encoder.encode(index)
    body = bytearray(frame.PREFIX_BYTES) + _LENGTH.pack(len(packed_index)) + packed_index
    _encoder.encode_into(payloads, body, -1)
    return Block(header, frame.finish_frame(body, context_of(key, header), effort, cipher))


def decode_block(
    key: SegmentKey, run: Run, block: Block, cipher: Cipher | None, with_payloads: bool = True
) -> list[Chunk]:
    """Decode a block, or raise DamagedValue. Without payloads, only its start is unpacked."""
    context = context_of(key, block.header)
    try:
        body = memoryview(unframe(block.data, context, cipher, limit=None if with_payloads else _LENGTH.size))
        index_end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
        if not with_payloads:
            body = memoryview(unframe(block.data, context, cipher, limit=index_end))
        index = _index_decoder.decode(body[_LENGTH.size : index_end])
        count = len(index.times)
        payloads = _payloads_decoder.decode(body[index_end:]) if with_payloads else [b""] * count
        summary = Summary.unpack(block.header)
    except _MALFORMED as error:
        raise DamagedValue(f"it is malformed: {error}") from error
    metas = index.metas * count if len(index.metas) == 1 else index.metas
    if not count == len(payloads) == len(metas) == sum(end - start for start, end in index.ranges):
        raise DamagedValue("its columns differ in length")
    if len(index.origins) not in (0, len(index.ranges)):
        raise DamagedValue("its origins do not match its ranges")
    chunks: list[Chunk] = []
    low, floor = 0, summary.first
    for start, end in index.ranges:
        if not floor <= start < end <= summary.end:
            raise DamagedValue("its entries are out of order")
        high = low + end - start
        if len(index.ranges) == 1:
            chunk = Chunk(run, start, payloads, metas, index.times)
        else:
            chunk = Chunk(run, start, payloads[low:high], metas[low:high], index.times[low:high])
        chunk.epoch, chunk.origin = index.epoch, index.origins[len(chunks)] if index.origins else None
        chunks.append(chunk)
        low, floor = high, end
    if not chunks or not math.isfinite(index.epoch + index.times[0] + index.times[-1]):
        raise DamagedValue("it has no entries, or impossible times")
    if with_payloads and sum((chunk.totals for chunk in chunks), NOTHING) != summary.totals:
        raise DamagedValue("it does not hold what its header says")
    return chunks


def unsettled_parts(chunk: Chunk, marks: RangeMap[Mark], start: int, end: int) -> Iterator[Chunk]:
    """What is left of a decoded chunk within [start, end), each part with its retry state."""
    for low, high, mark in marks.cover(max(start, chunk.start), min(end, chunk.end)):
        if not isinstance(mark, Settled):
            part = chunk if (low, high) == (chunk.start, chunk.end) else chunk.slice(low, high)
            part.retry = mark or NO_RETRIES
            yield part


def pushed_by(chunks: Iterable[Chunk], wall_time: float) -> list[Chunk]:
    """The heads of decoded chunks up to a time. Entries from a clock that was never set have no known age."""
    heads = []
    for chunk in chunks:
        epoch = chunk.epoch or 0.0
        count = bisect_right(chunk.times, wall_time - epoch)
        if count and (chunk.times[0] + epoch) * 1000 > CLOCK_UNSET_MS:
            heads.append(chunk.head(chunk.start + count))
    return heads


def _marks_context(key: SegmentKey) -> bytes:
    return context_of(key, b"marks %d" % key.first)


def encode_marks(
    key: SegmentKey, marks: Sequence[tuple[int, int, Mark]], now: float, epoch: float, cipher: Cipher | None
) -> bytes:
    stored = []
    for start, end, mark in marks:
        if isinstance(mark, Settled):
            stored.append(_StoredMark(start, end))
        else:
            delay = max(mark.not_before - now, 0.0) if mark.not_before else 0.0
            due_at = mark.not_before + epoch if delay else 0.0
            stored.append(_StoredMark(start, end, mark.attempts, mark.error, due_at, delay, mark.progress))
    return frame.frame_bytes(_encoder.encode(stored), _marks_context(key), cipher)


def decode_marks(
    key: SegmentKey, data: bytes, now: float, epoch: float, cipher: Cipher | None
) -> RangeMap[Mark]:
    try:
        stored = _marks_decoder.decode(unframe(data, _marks_context(key), cipher))
    except _MALFORMED as error:
        raise DamagedValue(f"it is malformed: {error}") from error
    marks: RangeMap[Mark] = RangeMap()
    for mark in stored:
        delay = min(mark.due_at - epoch - now, mark.delay)
        retry = RetryState(mark.attempts, mark.error, now + delay if delay > 0 else 0.0, mark.progress)
        marks.set(mark.start, mark.end, Settled.YES if mark.attempts < 0 else retry)
    return marks
