"""The disk tier as this process knows it. Its size follows the number of segments, not of entries."""

import heapq
from bisect import bisect_right, insort
from itertools import chain, count

from spillq._buffer.blocks import Mark, Settled, unsettled_parts
from spillq._buffer.chunk import Chunk, ChunkList, Position, Run
from spillq._ranges import RangeMap
from spillq._records import NOTHING, Totals
from spillq._storage.protocol import Segment

CACHE_BYTES = 8 << 20


class Held:
    """A segment that this process holds.

    Each of its `live` entries is in exactly one place: the memory tier, a lease, a move, the cache, or
    only on disk. Those only on disk are summed in `stored`, and lie within `unread` or `delayed`.
    """

    def __init__(self, segment: Segment, run: Run, oldest: float, newest: float) -> None:
        self.key = segment.key
        self.run = run
        self.key_id = segment.key_id
        self.first = segment.summary.first
        self.end = segment.summary.end
        self.keyed = segment.summary.keyed
        self.written = segment.summary.totals
        self.stored_bytes = segment.stored_bytes
        self.oldest, self.newest = oldest, newest  # monotonic
        self.next_time = oldest  # about when its oldest unread entry was pushed
        self.live = segment.live
        self.stored = NOTHING
        self.marks: RangeMap[Mark] = RangeMap()
        self.unread: RangeMap[bool] = RangeMap()
        self.delayed: RangeMap[float] = RangeMap()
        self.claimed = False  # taken from the store, not written here
        self.compacted = NOTHING  # what was live when it was last rewritten
        self.damaged = False
        self.gone = False


def _start_of(held: Held) -> Position:
    return held.run, held.first


def _end_of(held: Held) -> Position:
    return held.run, held.end


class Backlog:
    def __init__(self) -> None:
        self.segments: list[Held] = []
        self.cache = ChunkList()  # read ahead, or back from a lease
        self.stored = NOTHING
        self.stored_bytes = 0
        self.dirty: dict[Held, None] = {}  # whose marks have changed
        self.drained: dict[Held, None] = {}
        self.due: list[tuple[float, int, Held, int, int]] = []  # a heap of the delayed ranges
        self._tickets = count()

    @property
    def entries(self) -> int:
        return self.stored.entries + self.cache.entries

    def add(self, held: Held) -> None:
        insort(self.segments, held, key=_start_of)
        self.stored_bytes += held.stored_bytes

    def adopt(self, held: Held, now: float) -> None:
        self.add(held)
        held.claimed = True
        self._store(held, held.live)
        self.offer_unsettled(held, held.first, held.end, now)
        if not held.live:
            self.drained[held] = None

    def resize(self, held: Held, stored_bytes: int) -> None:
        self.stored_bytes += stored_bytes - held.stored_bytes
        held.stored_bytes = stored_bytes

    def forget(self, held: Held) -> tuple[Totals, list[Chunk]]:
        """Let go of a segment. Return what was only on disk, and what was cached."""
        cached = self.cached(held)
        for chunk in cached:
            self.cache.remove(chunk)
        stored = held.stored
        self._store(held, NOTHING - stored)
        self.resize(held, 0)
        self.segments.remove(held)
        self.dirty.pop(held, None)
        self.drained.pop(held, None)
        held.gone = True
        if held.delayed:
            self.due = [item for item in self.due if item[2] is not held]
            heapq.heapify(self.due)
        return stored, cached

    def cached(self, held: Held) -> list[Chunk]:
        return self.cache.between(held.run, held.first, held.end)

    def is_all_queued(self, held: Held) -> bool:
        """Whether none of a segment's entries is in the memory tier, leased or moving."""
        return held.live.entries == held.stored.entries + sum(map(len, self.cached(held)))

    def after(self, run: Run, seq: int) -> Held | None:
        """The first segment that ends after a position."""
        index = bisect_right(self.segments, (run, seq), key=_end_of)
        return self.segments[index] if index < len(self.segments) else None

    def find(self, run: Run, seq: int) -> Held | None:
        held = self.segments[0] if self.segments else None
        if held and (held.run is not run or held.end <= seq):
            held = self.after(run, seq)
        return held if held and held.run == run and held.first <= seq else None

    def first_unread(self) -> Held | None:
        if self.stored.entries:
            for held in self.segments:
                if held.unread:
                    return held
        return None

    def front(self) -> Chunk | Held | None:
        """The oldest chunk on offer, or the segment that has to be read to get it."""
        held = self.first_unread()
        if self.cache.chunks:
            chunk = self.cache.chunks[0]
            if not held or (chunk.run, chunk.start) < (held.run, held.unread.first()[0]):
                return chunk
        return held

    def oldest_time(self) -> float | None:
        """Runs may overlap in time, so the first is not always the oldest."""
        on_disk = (held.next_time for held in self.segments if held.stored.entries)
        return min(chain(on_disk, (chunk.oldest for chunk in self.cache.chunks)), default=None)

    def mark(self, held: Held, start: int, end: int, mark: Mark, settled: Totals = NOTHING) -> None:
        live = held.live - settled  # first, so that no signal handler can run between the two changes
        held.marks.set(start, end, mark)
        held.live = live
        self.dirty[held] = None
        if held.live.entries <= 0:
            self.drained[held] = None

    def unsettle(self, held: Held, chunk: Chunk) -> None:
        self.mark(held, chunk.start, chunk.end, chunk.note, NOTHING - chunk.totals)
        self.drained.pop(held, None)

    def shelve(self, held: Held, chunk: Chunk, now: float) -> None:
        """Count a chunk as only on disk."""
        held.next_time = min(held.next_time, chunk.oldest) if held.stored else chunk.oldest
        self._store(held, chunk.totals)
        self._offer(held, chunk.start, chunk.end, chunk.note.not_before, now)

    def put_back(self, held: Held, chunk: Chunk, now: float) -> None:
        if chunk.note.not_before > now or self.cache.cost > CACHE_BYTES:
            self.shelve(held, chunk, now)
        else:
            self.cache.add(chunk)

    def uncache(self, chunk: Chunk, now: float) -> None:
        held = self.find(chunk.run, chunk.start)
        assert held
        self.cache.remove(chunk)
        self.shelve(held, chunk, now)

    def load(
        self, held: Held, start: int, end: int, chunks: list[Chunk], now: float
    ) -> list[tuple[int, int]]:
        """Cache what was read from [start, end). Return the unread ranges in it that were not there."""
        while self.cache.cost > CACHE_BYTES:
            self.uncache(self.cache.chunks[-1], now)
        for chunk in chunks:
            for low, high in held.unread.within(chunk.start, chunk.end):
                for part in unsettled_parts(chunk, held.marks, low, high):
                    self._store(held, NOTHING - part.totals)
                    self.cache.add(part)
                    if not held.delayed and not held.unread.within(held.first, low):
                        held.next_time = part.times[-1] + part.skew
                held.unread.clear(low, high)
        absent = held.unread.within(start, end)
        for low, high in absent:
            held.marks.set(low, high, Settled.YES)
            held.unread.clear(low, high)
        if not held.stored:  # only gaps are left
            held.unread.clear(held.first, held.end)
        return absent

    def take_shortfall(self, held: Held) -> Totals:
        """What a segment should have held and did not, once all of it has been read."""
        missing = held.stored
        if not missing or held.unread or held.delayed:
            return NOTHING
        self._store(held, NOTHING - missing)
        self.mark(held, 0, 0, Settled.YES, missing)
        held.damaged = True
        return missing

    def postpone(self, held: Held, until: float, now: float) -> None:
        """Stop offering a segment for a while, so that one unreadable file does not hold up the rest."""
        for start, end, _ in list(held.unread):
            held.unread.clear(start, end)
            self._offer(held, start, end, until, now)

    def end_delay(self, held: Held, start: int, end: int) -> None:
        for low, high in held.delayed.within(start, end):
            held.delayed.clear(low, high)
            held.unread.set(low, high, True)

    def end_delays(self, now: float) -> None:
        while self.due and self.due[0][0] <= now:
            _, _, held, start, end = heapq.heappop(self.due)
            for low, high, due in held.delayed.cover(start, end):
                if due is not None and due <= now:
                    self.end_delay(held, low, high)

    def offer_unsettled(self, held: Held, start: int, end: int, now: float) -> None:
        """File the unsettled entries of a range as unread or delayed, as their marks say."""
        for low, high, mark in held.marks.cover(start, end):
            if not isinstance(mark, Settled):
                self._offer(held, low, high, mark.not_before if mark else 0.0, now)

    def _offer(self, held: Held, start: int, end: int, not_before: float, now: float) -> None:
        if not_before > now:
            held.delayed.set(start, end, not_before)
            heapq.heappush(self.due, (not_before, next(self._tickets), held, start, end))
        else:
            held.unread.set(start, end, True)

    def _store(self, held: Held, change: Totals) -> None:
        held.stored += change
        self.stored += change
