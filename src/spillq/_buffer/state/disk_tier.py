"""The disk tier as this process knows it. Its size follows the number of segments, not of entries."""

import heapq
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from itertools import chain, count
from operator import attrgetter

from spillq._buffer.state.scans import Scans
from spillq._format.chunk import START, Chunk, Position, Run, end_of
from spillq._format.chunk_list import ChunkList
from spillq._format.marks import Mark, MarkMap, Settled
from spillq._numbers import NumberSet
from spillq._ranges import RangeMap
from spillq._records import NOTHING, Totals
from spillq._storage.protocol import Segment

CACHE_BYTES = 12 << 20


class SegmentState:
    """A segment that this process holds.

    Each of its `live` entries is in exactly one place: the memory tier, a lease, a move, the cache, or
    only on disk. Those only on disk are summed in `unloaded`, and lie within `unread` or `delayed`.
    """

    def __init__(self, record: Segment, run: Run, oldest: float, newest: float) -> None:
        self.key = record.key
        self.run = run
        self.key_id = record.key_id
        self.first = record.summary.first
        self.end = record.summary.end
        self.keyed = record.summary.keyed
        self.total = record.summary.totals
        self.stored_bytes = record.stored_bytes
        self.oldest, self.newest = oldest, newest  # monotonic
        self.next_time = oldest  # about when its oldest unread entry was pushed
        self.live = record.live
        self.unloaded = NOTHING
        self.marks = MarkMap()
        self.unread = NumberSet()
        self.delayed: RangeMap[float] = RangeMap()
        self.due_spans: dict[float, tuple[int, int]] = {}  # where in `delayed` each time is to be found
        self.is_journal = record.journal
        self.claimed = False  # taken from the store, not written here
        self.compacted = NOTHING  # what was live when it was last rewritten
        self.damaged = False
        self.gone = False

    def unloaded_parts(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Of chunks that were read from it, the entries that are only on disk."""
        for chunk in chunks:
            yield from self.unread_parts(chunk)
            for start, end in self.delayed.within(chunk.start, chunk.end):
                yield from self.marks.unsettled_parts(chunk.slice(start, end))

    def unread_parts(self, chunk: Chunk) -> Iterator[Chunk]:
        bits = self.unread.bits(chunk.start, chunk.end)
        if bits.bit_count() < chunk.end - chunk.start:
            chunk = chunk.only(bits)
        return self.marks.unsettled_parts(chunk)

    def note_damage(self) -> None:
        self.damaged = True


class DiskTier:
    def __init__(self, scans: Scans) -> None:
        self._scans = scans
        self._focus = START  # where the latest take began; the cache lets go of what lies before it first
        self.segments: list[SegmentState] = []
        self.cache = ChunkList()  # read ahead, or back from a lease
        self.unloaded = NOTHING
        self.stored_bytes = 0
        self.dirty: dict[SegmentState, None] = {}  # whose marks have changed
        self.drained: dict[SegmentState, None] = {}
        self.due: list[tuple[float, int, SegmentState]] = []  # a heap of each segment's `due_spans`
        self._tickets = count()

    @property
    def entries(self) -> int:
        return self.unloaded.entries + self.cache.entries

    def add(self, segment: SegmentState) -> None:
        insort(self.segments, segment, key=attrgetter("run", "first"))
        self.stored_bytes += segment.stored_bytes

    def adopt(self, segment: SegmentState, now: float) -> None:
        self.add(segment)
        segment.claimed = True
        self._count_unloaded(segment, segment.live)
        self.offer_unsettled(segment, segment.first, segment.end, now)
        self._scans.reopen(segment.run, segment.first, segment.end)
        if not segment.live:
            self.drained[segment] = None

    def resize(self, segment: SegmentState, stored_bytes: int) -> None:
        self.stored_bytes += stored_bytes - segment.stored_bytes
        segment.stored_bytes = stored_bytes

    def forget(self, segment: SegmentState) -> tuple[Totals, list[Chunk]]:
        """Let go of a segment. Return what was only on disk, and what was cached."""
        cached = self.cached(segment)
        for chunk in cached:
            self.cache.remove(chunk)
        stored = segment.unloaded
        self._count_unloaded(segment, NOTHING - stored)
        self.resize(segment, 0)
        self.segments.remove(segment)
        self.dirty.pop(segment, None)
        self.drained.pop(segment, None)
        segment.gone = True
        if segment.due_spans:
            self.due = [item for item in self.due if item[2] is not segment]
            heapq.heapify(self.due)
        return stored, cached

    def cached(self, segment: SegmentState) -> list[Chunk]:
        return self.cache.between(segment.run, segment.first, segment.end)

    def is_all_queued(self, segment: SegmentState) -> bool:
        """Whether none of a segment's entries is in the memory tier, leased or moving."""
        return segment.live.entries == segment.unloaded.entries + sum(map(len, self.cached(segment)))

    def after(self, run: Run, seq: int) -> SegmentState | None:
        """The first segment that ends after a position."""
        index = bisect_right(self.segments, (run, seq), key=end_of)
        return self.segments[index] if index < len(self.segments) else None

    def find(self, run: Run, seq: int) -> SegmentState | None:
        segment = self.segments[0] if self.segments else None
        if segment and (segment.run is not run or segment.end <= seq):
            segment = self.after(run, seq)
        return segment if segment and segment.run == run and segment.first <= seq else None

    def first_unread(self, start: Position = START) -> tuple[SegmentState, int] | None:
        """The first entry from a position on that has to be read."""
        if self.unloaded.entries:
            segments = self.segments
            is_in_first = start < end_of(segments[0])
            for segment in segments if is_in_first else segments[bisect_right(segments, start, key=end_of) :]:
                if span := segment.unread.first_from(start[1] if segment.run == start[0] else 0):
                    return segment, span[0]
        return None

    def front(self, start: Position = START) -> Chunk | SegmentState | None:
        """The oldest chunk on offer that ends after a position, or the segment that has to be read first."""
        chunks, unread = self.cache.chunks, self.first_unread(start)
        chunk = None if not chunks else chunks[0] if start is START else self.cache.after(*start)
        if unread and not (chunk is not None and (chunk.run, chunk.end) <= (unread[0].run, unread[1])):
            return unread[0]
        return chunk

    def oldest_time(self) -> float | None:
        """Runs may overlap in time, so the first is not always the oldest."""
        on_disk = (segment.next_time for segment in self.segments if segment.unloaded.entries)
        return min(chain(on_disk, (chunk.oldest for chunk in self.cache.chunks)), default=None)

    def mark(self, segment: SegmentState, chunk: Chunk | None, mark: Mark, settled: Totals = NOTHING) -> None:
        live = segment.live - settled  # first, so that no signal handler can run between the two changes
        if chunk is not None:
            segment.marks.set(chunk, mark)
        segment.live = live
        self.dirty[segment] = None
        if segment.live.entries <= 0:
            self.drained[segment] = None

    def take_dirty(self) -> list[SegmentState]:
        dirty, self.dirty = list(self.dirty), {}
        return dirty

    def unsettle(self, segment: SegmentState, chunk: Chunk) -> None:
        self.mark(segment, chunk, chunk.retry, NOTHING - chunk.totals)
        self.drained.pop(segment, None)

    def leave_on_disk(self, segment: SegmentState, chunk: Chunk, now: float) -> None:
        """Count a chunk as only on disk."""
        segment.next_time = min(segment.next_time, chunk.oldest) if segment.unloaded else chunk.oldest
        self._count_unloaded(segment, chunk.totals)
        if chunk.retry.not_before > now:
            for start, end in chunk.spans():
                self._offer(segment, start, end, chunk.retry.not_before, now)
        else:
            segment.unread.add(chunk.numbers)

    def put_back(self, segment: SegmentState, chunk: Chunk, now: float) -> None:
        if chunk.retry.not_before > now or self.cache.cost > CACHE_BYTES:
            self.leave_on_disk(segment, chunk, now)
        else:
            self.cache.add(chunk)

    def focus_on(self, position: Position) -> None:
        self._focus = position

    def uncache(self, chunk: Chunk, now: float) -> None:
        segment = self.find(chunk.run, chunk.start)
        assert segment
        self.cache.remove(chunk)
        self.leave_on_disk(segment, chunk, now)

    def load(
        self, segment: SegmentState, start: int, end: int, chunks: list[Chunk], now: float
    ) -> list[tuple[int, int]]:
        """Cache what was read from [start, end). Return the unread ranges in it that were not there."""
        while self.cache.cost > CACHE_BYTES:
            first = self.cache.chunks[0]
            self.uncache(first if end_of(first) <= self._focus else self.cache.chunks[-1], now)
        for chunk in chunks:
            for part in segment.unread_parts(chunk):
                self._count_unloaded(segment, NOTHING - part.totals)
                self.cache.add(part)
                if not segment.delayed and (segment.unread.first_from(0) or (0,))[0] >= chunk.start:
                    segment.next_time = part.times[-1] + part.skew
            segment.unread.clear(chunk.start, chunk.end)
        absent = segment.unread.spans_within(start, end)
        for low, high in absent:
            segment.marks.ranges.set(low, high, Settled.YES)
            segment.unread.clear(low, high)
        if not segment.unloaded:  # only gaps are left
            segment.unread.clear(segment.first, segment.end)
        return absent

    def take_shortfall(self, segment: SegmentState) -> Totals:
        """What a segment should have held and did not, once all of it has been read."""
        missing = segment.unloaded
        if not missing or segment.unread or segment.delayed:
            return NOTHING
        self._count_unloaded(segment, NOTHING - missing)
        self.mark(segment, None, Settled.YES, missing)
        segment.damaged = True
        return missing

    def postpone(self, segment: SegmentState, until: float, now: float) -> None:
        """Stop offering a segment for a while, so that one unreadable file does not hold up the rest."""
        for start, end in segment.unread.spans():
            segment.unread.clear(start, end)
            self._offer(segment, start, end, until, now)

    def end_delay(self, segment: SegmentState, start: int, end: int) -> None:
        for low, high in segment.delayed.within(start, end):
            segment.delayed.clear(low, high)
            segment.unread.add(range(low, high))
            self._scans.reopen(segment.run, low, high)

    def end_delays(self, now: float) -> None:
        while self.due and self.due[0][0] <= now:
            time, _, segment = self.due[0]
            for low, high in segment.delayed.ranges_of(time, *segment.due_spans.get(time, (0, 0))):
                self.end_delay(segment, low, high)
            segment.due_spans.pop(time, None)
            heapq.heappop(self.due)

    def offer_unsettled(self, segment: SegmentState, start: int, end: int, now: float) -> None:
        """File the unsettled entries of a range as unread or delayed, as their marks say."""
        for low, high, mark in segment.marks.ranges.cover(start, end):
            if not isinstance(mark, Settled):
                self._offer(segment, low, high, mark.not_before if mark else 0.0, now)

    def _offer(self, segment: SegmentState, start: int, end: int, not_before: float, now: float) -> None:
        if not_before > now:
            segment.delayed.set(start, end, not_before)
            if not (span := segment.due_spans.get(not_before)):
                heapq.heappush(self.due, (not_before, next(self._tickets), segment))
            segment.due_spans[not_before] = (min(span[0], start), max(span[1], end)) if span else (start, end)
        else:
            segment.unread.add(range(start, end))

    def _count_unloaded(self, segment: SegmentState, change: Totals) -> None:
        segment.unloaded += change
        self.unloaded += change
