"""Leasing the entries of one partition from among those of others."""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from spillq._buffer.operations.taking import Fetcher, begin_consuming, hand_out
from spillq._buffer.state import LeaseState, SegmentState, State, Steps
from spillq._buffer.state.disk_tier import CACHE_BYTES
from spillq._buffer.state.scans import Scan
from spillq._format.chunk import Chunk, Position, Run
from spillq._format.grouping import GroupedChunk

# A batch is filled from as far behind its first entry as the cache reaches. It ends sooner after this many
# entries of other partitions in a row, where a chunk counts for several.
_LONGEST_GAP, _CHUNK_GAP = 4096, 8

Head = tuple[Chunk, Position]  # the first wanted entry, and the chunk that it is in


class Wanted(NamedTuple):
    """The entries within [start, stop) of the scan's partition, or else of the first that is not excluded."""

    scan: Scan
    start: Position
    stop: Position
    entries: int
    size: int  # payload bytes; the first entry is taken whatever its size
    excluded: Container[bytes] = ()
    looks_ahead: bool = True  # beyond the chunk that the batch begins in
    in_one_order: bool = False  # overtake nothing: end the batch where the attrs change
    may_claim: bool = True  # from a store that hosts share


class Found:
    """What a take got, and what it saw on its way."""

    __slots__ = ("chunks", "interleaved", "is_exhausted", "is_readable", "partition", "passed_by")

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.partition = b""  # its attrs
        self.is_exhausted = False  # with no chunks and without this, there is more to look through
        self.is_readable = True
        self.interleaved = 1  # about how many partitions are interleaved here
        self.passed_by: dict[bytes, Position] = {}  # each partition that was passed by, and how far


def take_partition(state: State, lease: LeaseState, wanted: Wanted) -> Steps[Found]:
    found = Found()
    try:
        yield from begin_consuming(state)
        fetcher = Fetcher(state, may_claim=wanted.may_claim)
        if head := (yield from _find_head(state, wanted, fetcher, found)):
            yield from _gather(state, lease, wanted, fetcher, found.partition, *head)
            found.chunks = hand_out(state, lease, math.inf, head[1])
        found.is_readable = fetcher.readable
    except BaseException:
        state.release_all(lease)
        raise
    return found


def _find_head(state: State, wanted: Wanted, fetcher: Fetcher, found: Found) -> Steps[Head | None]:
    """Find the first wanted entry. It gives up sooner than read twice, so that other work gets its turn."""
    log, scan, start, has_read = state.live, wanted.scan, wanted.start, False
    while not state.closing:
        if state.settings.max_age is not None:
            state.expire()
        front = log.front_from(at := scan.first_from(start))
        first = (state.run, log.next_seq) if front is None else log.first_offered(at, front)
        if first > at and scan.pass_to(at, first) != first:
            continue
        if fetcher.should_claim(front, memory_first=False, idle=False):
            if has_read and found.passed_by:
                break
            has_read = True
            yield from fetcher.claim()
        elif front is None or first >= wanted.stop:
            found.is_exhausted = fetcher.readable
            break
        elif isinstance(front, Chunk):
            if head := _head_in(state, front, first, wanted, found):
                found.is_exhausted = head[1] >= wanted.stop
                return None if found.is_exhausted else head
        elif not fetcher.readable:
            if not state.ownership.front_without_store():
                break
            start = state.run, log.resident
        elif has_read and found.passed_by:
            break
        else:
            has_read = True
            log.disk.focus_on(at)
            yield from fetcher.load(front, at)
    return None


def _head_in(state: State, chunk: Chunk, start: Position, wanted: Wanted, found: Found) -> Head | None:
    """The first wanted entry of a chunk. With none, the chunk is passed by."""
    (run, low), attrs, seq = start, wanted.scan.attrs, None
    chunk = chunk if wanted.in_one_order else state.live.group(chunk)
    if not isinstance(chunk, GroupedChunk):
        meta = chunk.metas[index := chunk.index_of(low)]
        present: Iterable[bytes] = [its := meta.attrs if meta else b""]
        if its == attrs or (attrs is None and its not in wanted.excluded):
            seq, attrs = chunk.seq_at(index), its
    else:
        present, found.interleaved = chunk.groups, len(chunk.groups)
        if attrs is not None:
            seq = chunk.first_of(attrs, low)
        elif first := chunk.first_other_than(wanted.excluded, low):
            seq, attrs = first
    if seq != low:
        end = run, chunk.end if seq is None else seq
        wanted.scan.pass_to(start, end)
        found.passed_by |= dict.fromkeys(present, end)
    if seq is None or attrs is None:
        state.live.pass_by(chunk, state.now)
        return None
    found.partition = attrs
    return chunk, (run, seq)


def _gather(
    state: State,
    lease: LeaseState,
    wanted: Wanted,
    fetcher: Fetcher,
    attrs: bytes,
    chunk: Chunk,
    head: Position,
) -> Steps[None]:
    taken, (run, low), left_behind, gap = lease.unsettled, head, 0, 0
    while True:
        high = min(wanted.stop, end := (run, chunk.end))[1]
        part = _part_of(chunk, attrs, low, high, wanted.entries - taken.entries)
        is_last = (chunk.attrs is None and not wanted.looks_ahead) or (
            wanted.in_one_order and not (part and part.end == high)
        )
        if part is not None and part.size > (room := wanted.size - taken.size):
            fitting = part.index_of(part.end_for_size(room, part.end))
            part, is_last = (
                _part_of(chunk, attrs, low, high, fitting if taken.chunks else max(fitting, 1)),
                True,
            )
        left_behind += chunk.cost
        if part is None:
            gap += chunk.entries + _CHUNK_GAP
        else:
            gap, left_behind = 0, left_behind - part.cost
            state.take(lease, part)
        if is_last or taken.entries >= wanted.entries or gap >= _LONGEST_GAP or left_behind >= CACHE_BYTES:
            return
        state.live.disk.focus_on(head)
        if (following := (yield from _chunk_from(state, fetcher, end, wanted.stop))) is None:
            return
        chunk = following if wanted.in_one_order else state.live.group(following)
        run, low = max(end, chunk.position)


def _chunk_from(state: State, fetcher: Fetcher, start: Position, stop: Position) -> Steps[Chunk | None]:
    while not state.closing:
        front = state.live.front_from(start)
        if front is not None and state.live.first_offered(start, front) >= stop:
            break
        if fetcher.should_claim(front, memory_first=False, idle=False):
            yield from fetcher.claim()
        elif not isinstance(front, SegmentState):
            return front
        elif fetcher.readable:
            yield from fetcher.load(front, start)
        else:
            break
        if state.settings.max_age is not None:
            state.expire()
    return None


def _part_of(chunk: Chunk, attrs: bytes, start: int, end: int, most_entries: int) -> Chunk | None:
    if isinstance(chunk, GroupedChunk):
        return chunk.part_of(attrs, start, end, most_entries)
    low = chunk.index_of(start)
    end = chunk.seq_at(min(low + most_entries, chunk.index_of(end)))
    if chunk.attrs is None:
        part = chunk.slice(start, end)
        return part.head(part.end_for_attrs(attrs, part.end)) or None
    if chunk.attrs != attrs:
        return None
    return (chunk.head(end) if low == chunk.low else chunk.slice(start, end)) or None


def end_of_stride(state: State, start: Position, stop: Position, most: float, share: float) -> Position:
    """Where a stride ends that skips about a share of the entries in [start, stop), and at most `most`.

    The entries of a stretch may be crowded into a part of it, so the share also holds for their positions.
    """
    extents = list(_extents(state, start, stop))
    places = share * sum(high - low for _, low, high, _ in extents)
    entries = min(most, share * sum(density * (high - low) for _, low, high, density in extents))
    for run, low, high, density in extents if entries >= 1 else ():
        if (skipped := min(places, entries / density if density else math.inf)) < high - low:
            return run, low + int(skipped)
        places, entries = places - (high - low), entries - density * (high - low)
    return start


def _extents(state: State, start: Position, stop: Position) -> Iterable[tuple[Run, int, int, float]]:
    for run, first, end, entries in state.live.extents():
        low, high = max(start, (run, first)), min(stop, (run, end))
        if low < high:
            yield run, low[1], high[1], entries / (end - first)
