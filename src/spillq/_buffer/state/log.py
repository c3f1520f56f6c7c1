"""One log with two frontiers, which joins a memory tier to a disk tier.

Every unsettled entry of this run below `written` has been stored, and every one from `resident` up is in
memory or leased; resident <= written. Writing moves the first frontier and spilling the second, so the
disk tier is always the older one. An entry between the two may lack its copy: that was evicted or lost, or
the entry was too large to write.
"""

import heapq
import math
from collections.abc import Iterable, Iterator
from itertools import chain

from spillq._buffer.state.disk_tier import DiskTier, SegmentState
from spillq._buffer.state.ledger import Departure, Outcome
from spillq._buffer.state.memory_tier import MemoryTier
from spillq._buffer.state.scans import Scans
from spillq._format.chunk import END, NO_RETRIES, Chunk, Meta, Position, RetryState, Run, position_of
from spillq._format.chunk_list import ChunkList
from spillq._format.grouping import GroupedChunk, clusters_of, grouped, interleave
from spillq._format.marks import Mark, Settled
from spillq._ranges import RangeMap
from spillq._records import NOTHING, DropReason, Totals
from spillq._storage.protocol import Segment

_SMALL_CACHE = 1 << 20


class Log:
    def __init__(self, run: Run, *, dead: bool) -> None:
        self.run = run
        self.dead = dead
        self.scans = Scans()
        self.memory = MemoryTier(run, self.scans)
        self.disk = DiskTier(self.scans)
        self.written = self.resident = 0
        self.unwritten_cost = 0
        self.unsynced_since = math.inf  # when the oldest entry was pushed that is written but not durable
        self.may_lack_copies = False
        self.growing: SegmentState | None = None
        self._late_blocks: RangeMap[int] = RangeMap()  # those in late files, each to its first entry
        self._writing_from = self.writing_to = 0
        self._marked_while_writing: list[tuple[Chunk, Mark, Totals, int]] = []
        self._lost: dict[Run, RangeMap[Departure]] = {}  # segments lost to anything but the disk limit

    @property
    def next_seq(self) -> int:
        return self.memory.tail.end

    @property
    def entries(self) -> int:
        return self.memory.entries + self.disk.entries

    def is_written(self, chunk: Chunk) -> bool:
        return chunk.start < self.written or chunk.run is not self.run

    def copy_of(self, chunk: Chunk) -> SegmentState | None:
        """The segment that has a chunk's entries."""
        return self.disk.find(chunk.run, chunk.start) if self.is_written(chunk) else None

    def front(self, *, memory_first: bool) -> Chunk | SegmentState | None:
        """The next chunk to offer, or the segment that has to be read to get it."""
        if memory_first:
            return self.memory.first_ready() or self.disk.front()
        return self.disk.front() or self.memory.first_ready()

    def front_from(self, position: Position) -> Chunk | SegmentState | None:
        """As `front`, oldest first, for the entries from a position on."""
        run, seq = position
        if run is self.run and seq >= self.resident:
            return self.memory.first_ready(seq)
        front = self.disk.front(position)
        return self.memory.first_ready() if front is None else front

    def first_offered(self, position: Position, front: Chunk | SegmentState) -> Position:
        """Where the entries from a position on may begin, given what `front_from` says."""
        if isinstance(front, Chunk):
            return max(position, front.position)
        unread, cached = self.disk.first_unread(position), self.disk.cache.after(*position)
        assert unread
        return max(position, min((front.run, unread[1]), cached.position if cached else END))

    def group(self, chunk: Chunk) -> Chunk:
        """Have a chunk on offer know its partitions. Return it as it is now listed."""
        if (listed := grouped(chunk)) is not chunk:
            self._queue_of(chunk).replace(chunk, listed)
        return listed

    def pass_by(self, chunk: Chunk, now: float) -> None:
        """Make a chunk on offer take less memory, since it will stay for a while."""
        queue = self._queue_of(chunk)
        if queue is self.disk.cache and queue.cost > _SMALL_CACHE:
            self.disk.uncache(chunk, now)
        elif isinstance(chunk, GroupedChunk):
            queue.replace(chunk, chunk.view())

    def _queue_of(self, chunk: Chunk) -> ChunkList:
        is_resident = chunk.run is self.run and chunk.start >= self.resident
        return self.memory.ready if is_resident else self.disk.cache

    def extents(self) -> Iterator[tuple[Run, int, int, int]]:
        """Roughly where the queued entries lie: each stretch's run, start and end, and how many it has."""
        for segment in self.disk.segments:
            end = min(segment.end, self.resident) if segment.run is self.run else segment.end
            if end > segment.first:
                yield segment.run, segment.first, end, min(segment.live.entries, end - segment.first)
        if oldest := self.memory.oldest():
            yield self.run, oldest.start, self.next_seq, self.memory.entries

    def find(self, run: Run, seq: int) -> Chunk | SegmentState | None:
        """The chunk that holds a queued entry, or the segment that may."""
        if run is self.run and (chunk := self.memory.find(seq)):
            return chunk
        if chunk := self.disk.cache.find(run, seq):
            return chunk
        segment = self.disk.find(run, seq)
        return segment if segment and (seq in segment.unread or segment.delayed.get(seq)) else None

    def is_unsettled(self, run: Run, seq: int) -> bool:
        """Whether an entry that was not seen to leave is still queued or leased, and not lost unread."""
        if run is self.run and seq >= self.resident:
            return True
        segment = self.disk.find(run, seq)
        return segment is not None and not segment.marks.is_settled(seq)

    def append(self, payloads: list[bytes], metas: list[Meta | None], most_intake: int) -> int:
        """Add entries, for `count_appended` to count. Return the number of the first."""
        if self.memory.tail_intake > most_intake:
            self.memory.close_tail()  # a chunk lies in one block, so it must not outgrow one
        tail = self.memory.tail
        tail.metas += metas
        tail.payloads += payloads
        return tail.end

    def count_appended(self, time: float) -> tuple[int, int]:
        entries, cost = self.memory.count_new(time)
        self.unwritten_cost += cost
        return entries, cost

    def remove(self, part: Chunk) -> None:
        """Take queued entries out of their tier."""
        if part.run is self.run and part.start >= self.resident:
            self.memory.remove(part)
        else:
            self.disk.cache.remove(part)

    def put_back(self, chunk: Chunk, now: float) -> Departure | None:
        """Return leased entries to their place, or say how that place was lost."""
        chunk = chunk.head(chunk.end)  # lets go of the payloads that were settled before these
        if chunk.run is self.run and chunk.start >= self.resident:
            self.memory.add(chunk, now)
        elif segment := self.disk.find(chunk.run, chunk.start):
            self.disk.put_back(segment, chunk, now)
        else:
            return self.how_lost(chunk)
        self.scans.reopen_for(chunk)
        return None

    def settle(self, chunk: Chunk) -> None:
        """Record that entries have left for good."""
        if not self.is_written(chunk):
            self.unwritten_cost -= chunk.cost
        self._mark(chunk, Settled.YES, chunk.totals)

    def set_retry_state(self, chunk: Chunk, retry: RetryState) -> None:
        chunk.retry = retry
        self._mark(chunk, retry, NOTHING)

    def _mark(self, chunk: Chunk, mark: Mark, settled: Totals) -> None:
        written = self.is_written(chunk)
        if written and (segment := self.disk.find(chunk.run, chunk.start)):
            self.disk.mark(segment, chunk, mark, settled)
        elif chunk.run is self.run and self._writing_from <= chunk.start < self.writing_to:
            cost = chunk.cost if settled and not written else 0
            self._marked_while_writing.append((chunk.without_payloads(), mark, settled, cost))

    def spill_point(self, cost: int) -> int:
        """The entry up to which a spill must go to free this much."""
        end = self.resident
        for chunk in self.memory.from_seq(0):
            if cost <= 0:
                break
            end = max(end, chunk.end_for_cost(cost))
            cost -= chunk.cost
        return end

    def spill(self, end: int, now: float) -> Chunk | None:
        """Free the written entries before `end`. Stop at any that have no copy, and return those."""
        end = min(end, self.written)
        while (chunk := self.memory.oldest()) and chunk.start < end:
            part = chunk if chunk.end <= end else chunk.head(end)
            if not (segment := self.disk.find(part.run, part.start)):
                self.resident = max(self.resident, part.start)
                return part
            self.memory.remove(part)
            self.disk.leave_on_disk(segment, part, now)
        self.resident = max(self.resident, end)
        return None

    def unwritten(self, leased: Iterable[Chunk]) -> Iterator[Chunk]:
        """The entries that have no copy on disk, as chunks in order of their starts."""
        in_order = sorted(leased, key=position_of)
        return heapq.merge(self.memory.from_seq(self.written), in_order, key=position_of)

    def begin_write(self, unwritten: Iterable[Chunk], most_cost: int) -> list[Chunk]:
        """Copy out the next entries to write. `end_write` must follow."""
        planned: list[Chunk] = []
        self._writing_from = self.writing_to = self.written
        for cluster in clusters_of(unwritten):
            most_cost -= sum(chunk.cost for chunk in cluster)
            if planned and most_cost < 0 and not self._would_cut_late_block(cluster[0]):
                break
            planned += interleave(cluster)
            self.writing_to = planned[-1].end
        if not planned:
            self.written, self.unwritten_cost = self.next_seq, 0
        return planned

    def note_late_block(self, start: int, end: int) -> None:
        self._late_blocks.set(start, end, start)

    def forget_late_blocks(self, start: int, end: int) -> None:
        self._late_blocks.clear(start, end)

    def _would_cut_late_block(self, following: Chunk) -> bool:
        """After a kill, a block of a late file is taken whole or not at all."""
        first = self._late_blocks.get(following.start)
        return first is not None and first < self.writing_to

    def pass_over(self, chunk: Chunk) -> None:
        """Leave the first unwritten chunk without a copy, so that those behind it can be written."""
        self.written, self.growing, self.may_lack_copies = chunk.end, None, True
        self.unwritten_cost -= chunk.cost

    def without_copies(self, leased: Iterable[Chunk]) -> Iterator[Chunk]:
        """The written entries in memory or leased that no segment has."""
        chunks = chain(self.memory.from_seq(0), leased)
        return (it for it in chunks if self.is_written(it) and not self.disk.find(it.run, it.start))

    def lacks_copies(self, leased: list[Chunk]) -> bool:
        self.may_lack_copies = self.may_lack_copies and any(self.without_copies(leased))
        lost = (chunk for chunk in leased if self.is_written(chunk) and not self.copy_of(chunk))
        return self.may_lack_copies or any(self.how_lost(it) is not Outcome.HANDED_OVER for it in lost)

    def begin_recopy(
        self, leased: Iterable[Chunk], room: int, most_cost: int, tried: set[int]
    ) -> list[Chunk]:
        """As `begin_write`, for entries that lack a copy. Where `room` may run out, the newest go first."""
        here = (chunk for chunk in leased if chunk.run is self.run and chunk.start >= self.resident)
        clusters = clusters_of(sorted(self.without_copies(here), key=position_of))
        lacking = [cluster for cluster in clusters if cluster[0].start not in tried]
        if 2 * sum(chunk.cost for cluster in lacking for chunk in cluster) > room:
            lacking.reverse()
        planned: list[Chunk] = []
        most_cost = min(most_cost, room)
        for cluster in lacking:
            most_cost -= sum(chunk.cost for chunk in cluster)
            following = self.disk.after(self.run, cluster[0].start)
            if planned and (most_cost < 0 or following is not self.disk.after(self.run, planned[0].start)):
                break  # segments never overlap
            planned += interleave(cluster)
        if planned:
            planned.sort(key=position_of)
            self._writing_from, self.writing_to = planned[0].start, planned[-1].end
        return planned

    def end_write(self, planned: list[Chunk], record: Segment | None) -> None:
        """Record where the planned entries were stored, or with None that they were not."""
        marked, self._marked_while_writing, self.writing_to = self._marked_while_writing, [], 0
        if not record:
            return
        oldest, newest = planned[0].oldest, planned[-1].times[-1]
        segment = self.growing
        if segment and not segment.gone and segment.key == record.key:
            segment.live += record.summary.totals - segment.total
            segment.total, segment.keyed = record.summary.totals, record.summary.keyed
            if segment.marks:  # lets them merge across a gap
                segment.marks.ranges.set(segment.end, planned[0].start, Settled.YES)
            segment.end, segment.newest = record.summary.end, newest
            self.disk.resize(segment, record.stored_bytes)
            self.disk.drained.pop(segment, None)
        else:
            segment = self.growing = SegmentState(record, self.run, oldest, newest)
            self.disk.add(segment)
        if planned[0].start >= self.written:
            self.written = planned[-1].end
            self.unwritten_cost -= sum(chunk.cost for chunk in planned)
        else:
            self.growing = None  # it fills a gap
            self._lost.get(self.run, RangeMap()).clear(segment.first, segment.end)
        self.unsynced_since = min(self.unsynced_since, oldest)
        for chunk in planned:
            if chunk.retry is not NO_RETRIES:
                self.disk.mark(segment, chunk, chunk.retry)
        for chunk, mark, settled, cost in marked:
            self.unwritten_cost += cost
            self.disk.mark(segment, chunk, mark, settled)

    def stop_growing(self) -> None:
        """The next write begins a new segment."""
        self.growing = None

    def begin_compaction(self, segment: SegmentState) -> None:
        segment.compacted = segment.live
        if self.growing is segment:
            self.growing = None

    def note_synced(self) -> None:
        self.unsynced_since = math.inf

    def note_loss(self, segment: SegmentState, how: Departure) -> None:
        """Remember how a segment was lost, for those of its entries that are in memory or leased."""
        self.may_lack_copies |= segment.run is self.run and segment.end > self.resident
        if how is not DropReason.DISK_FULL and segment.live.entries > segment.unloaded.entries:
            self._lost.setdefault(segment.run, RangeMap()).set(segment.first, segment.end, how)

    def forget_run(self, run: Run) -> None:
        self._lost.pop(run, None)

    def how_lost(self, chunk: Chunk) -> Departure:
        lost = self._lost.get(chunk.run)
        return (lost and lost.get(chunk.start)) or DropReason.DISK_FULL
