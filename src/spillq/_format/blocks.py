"""Chunks as stored blocks. docs/disk-format.md gives the layout."""

import math
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, starmap
from operator import lt
from typing import Annotated

import msgspec
from msgspec import Struct

from spillq._clock import CLOCK_UNSET_MS
from spillq._format.chunk import Chunk, Meta, Origin, Run, chunk_of, is_uniform
from spillq._records import NOTHING
from spillq._storage import frame
from spillq._storage.cipher import Cipher
from spillq._storage.frame import DamagedValue, Effort, context_of, unframe
from spillq._storage.protocol import Block, SegmentKey, Summary

_LENGTH = struct.Struct(">I")
MALFORMED = (msgspec.DecodeError, struct.error, UnicodeDecodeError, RecursionError)
Count = Annotated[int, msgspec.Meta(ge=0)]
_MOST_RANGES = 8  # of a block that is read as one chunk for each
_WIDEST_SPAN = 1 << 16  # of a sparse chunk, which bounds the size of its bits


class _Index(Struct, array_like=True, omit_defaults=True):
    epoch: float  # added to a time gives seconds since the epoch
    ranges: list[tuple[Count, Count]]
    times: list[float]
    metas: list[Meta | None]  # just one, if all entries have the same
    origins: list[Origin] = []  # in a merged run, one for each range


_encoder = msgspec.msgpack.Encoder()
_index_decoder = msgspec.msgpack.Decoder(_Index)
_payloads_decoder = msgspec.msgpack.Decoder(list[bytes])


def encode_block(
    key: SegmentKey, chunks: Sequence[Chunk], epoch: float, effort: Effort, cipher: Cipher | None
) -> Block:
    """Encode chunks that are in order, and whose columns hold nothing else. `epoch` is for new ones."""
    epoch = epoch if chunks[0].epoch is None else chunks[0].epoch
    index = _Index(epoch, [], [], [])
    payloads: list[bytes] = []
    totals, origin = NOTHING, None
    for chunk in chunks:
        spans = chunk.spans()
        if index.ranges and index.ranges[-1][1] == chunk.start and chunk.origin == origin:
            index.ranges[-1] = index.ranges[-1][0], spans.pop(0)[1]
        index.ranges += spans
        if origin := chunk.origin:
            index.origins += [origin] * len(spans)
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
    except MALFORMED as error:
        raise DamagedValue(f"it is malformed: {error}") from error
    metas = index.metas * count if len(index.metas) == 1 else index.metas
    if (
        len(index.metas) > 1 and not summary.keyed
    ):  # equal ones become one object, which is quicker to compare
        known: dict[Meta | None, Meta | None] = {}
        metas = list(map(known.setdefault, metas, metas, strict=False))
    if not count == len(payloads) == len(metas) == sum(max(end - start, 0) for start, end in index.ranges):
        raise DamagedValue("its columns differ in length")
    if len(index.origins) not in (0, len(index.ranges)):
        raise DamagedValue("its origins do not match its ranges")
    cut = _by_range if index.origins or len(index.ranges) <= _MOST_RANGES else _by_span
    chunks = list(cut(run, index, payloads, metas))
    floor = summary.first
    for chunk in chunks:
        if not floor <= chunk.start < chunk.end <= summary.end:
            raise DamagedValue("its entries are out of order")
        chunk.epoch, floor = index.epoch, chunk.end
    if not chunks or not math.isfinite(index.epoch + index.times[0] + index.times[-1]):
        raise DamagedValue("it has no entries, or impossible times")
    if with_payloads and sum((chunk.totals for chunk in chunks), NOTHING) != summary.totals:
        raise DamagedValue("it does not hold what its header says")
    return chunks


def _by_range(run: Run, index: _Index, payloads: list[bytes], metas: list[Meta | None]) -> Iterator[Chunk]:
    low = 0
    for number, (start, end) in enumerate(index.ranges):
        high = low + max(end - start, 0)
        if len(index.ranges) == 1:
            chunk = Chunk(run, start, payloads, metas, index.times)
        else:
            chunk = Chunk(run, start, payloads[low:high], metas[low:high], index.times[low:high])
        chunk.origin, low = index.origins[number] if index.origins else None, high
        yield chunk


def _by_span(run: Run, index: _Index, payloads: list[bytes], metas: list[Meta | None]) -> Iterator[Chunk]:
    """For the entries that some partitions have left behind, which are seldom neighbours."""
    seqs = list(chain.from_iterable(starmap(range, index.ranges)))
    if not all(map(lt, seqs, islice(seqs, 1, None), strict=False)):
        raise DamagedValue("its entries are out of order")
    low = 0
    while low < len(seqs):
        high = bisect_left(seqs, seqs[low] + _WIDEST_SPAN, low)
        yield chunk_of(run, seqs[low:high], payloads[low:high], metas[low:high], index.times[low:high])
        low = high


def pushed_by(chunks: Iterable[Chunk], wall_time: float) -> list[Chunk]:
    """The heads of decoded chunks up to a time. Entries from a clock that was never set have no known age."""
    heads = []
    for chunk in chunks:
        epoch = chunk.epoch or 0.0
        count = bisect_right(chunk.times, wall_time - epoch)
        if count and (chunk.times[0] + epoch) * 1000 > CLOCK_UNSET_MS:
            heads.append(chunk.head(chunk.end_for_count(count)))
    return heads
