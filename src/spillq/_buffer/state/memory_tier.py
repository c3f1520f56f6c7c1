"""The memory tier: the newest entries of this run."""

import heapq
from collections.abc import Iterator
from itertools import takewhile

from spillq._buffer.state.scans import Scans
from spillq._format.chunk import Chunk, Run, position_of, weigh
from spillq._format.chunk_list import ChunkList


class MemoryTier:
    """Pushes go to `tail`, which is sealed into `ready` before anything but its head is touched."""

    def __init__(self, run: Run, scans: Scans) -> None:
        self.run = run
        self._scans = scans
        self.tail = Chunk(run, 0, [], [], [])
        self.tail_intake = 0  # the cost of all that its columns hold, popped entries included
        self.ready = ChunkList()
        self.delayed = ChunkList()
        self.due: list[tuple[float, int, int]] = []  # a heap of the delayed ranges

    @property
    def entries(self) -> int:
        return self.ready.entries + self.delayed.entries + self.tail.entries

    @property
    def cost(self) -> int:
        return self.ready.cost + self.delayed.cost + self.tail.cost

    @property
    def size(self) -> int:
        return self.ready.size + self.delayed.size + self.tail.size

    def count_new(self, time: float) -> tuple[int, int]:
        """Take account of what was added to the tail's columns. Return how many entries, and their cost."""
        tail = self.tail
        low, high = tail.low + tail.entries, len(tail.payloads)
        tail.times[low:] = [time] * (high - low)
        events, size, cost = weigh(tail.payloads[low:], tail.metas[low:])
        tail.end, tail.entries = tail.seq_at(high), high - tail.low
        tail.events += events
        tail.size += size
        tail.cost += cost
        self.tail_intake += cost
        return high - low, cost

    def close_tail(self) -> None:
        tail = self.tail
        if tail.payloads:
            if tail.start < tail.end:
                self.ready.add(tail)
            self.tail, self.tail_intake = Chunk(self.run, tail.end, [], [], []), 0

    def first_ready(self, seq: int = 0) -> Chunk | None:
        """The first chunk on offer that ends after an entry."""
        if not self.ready.chunks or self.ready.chunks[-1].end <= seq:
            self.close_tail()
        return self.ready.after(self.run, seq)

    def oldest(self) -> Chunk | None:
        tail, delayed = self.tail, self.delayed.chunks
        first = self.ready.chunks[0] if self.ready.chunks else tail if tail.start < tail.end else None
        return delayed[0] if delayed and (first is None or delayed[0].start < first.start) else first

    def add(self, chunk: Chunk, now: float) -> None:
        if chunk.retry.not_before > now:
            self.delayed.add(chunk)
            heapq.heappush(self.due, (chunk.retry.not_before, chunk.start, chunk.end))
        else:
            self.ready.add(chunk)

    def remove(self, part: Chunk) -> None:
        if part.start >= self.tail.start:
            if part.start == self.tail.start and part is not self.tail:
                self.tail.advance(part)
                return
            self.close_tail()
        delayed = self.delayed.chunks and self.delayed.find(self.run, part.start)
        (self.delayed if delayed else self.ready).remove(part)
        if not self.delayed.chunks:
            self.due.clear()

    def find(self, seq: int) -> Chunk | None:
        if self.tail.start <= seq < self.tail.end:
            return self.tail
        return self.ready.find(self.run, seq) or self.delayed.find(self.run, seq)

    def from_seq(self, seq: int) -> Iterator[Chunk]:
        """The chunks that end after an entry, in order."""
        self.close_tail()
        ready = self.ready.from_position(self.run, seq)
        if not self.delayed.chunks:
            return ready
        return heapq.merge(ready, self.delayed.from_position(self.run, seq), key=position_of)

    def between(self, start: int, end: int) -> list[Chunk]:
        """Slices of the entries in [start, end)."""
        chunks = takewhile(lambda chunk: chunk.start < end, self.from_seq(start)) if start < end else ()
        parts = [chunk.slice(max(chunk.start, start), min(chunk.end, end)) for chunk in chunks]
        return [part for part in parts if part]

    def end_delays(self, now: float) -> None:
        while self.due and self.due[0][0] <= now:
            _, start, end = heapq.heappop(self.due)
            for chunk in self.delayed.between(self.run, start, end):
                if chunk.retry.not_before <= now:
                    self.ready.add(chunk)
                    self.delayed.remove(chunk)
                    self._scans.reopen_for(chunk)
