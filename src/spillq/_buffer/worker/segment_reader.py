"""The worker's care of held segments: claiming, reading, expiring and evicting."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress

from msgspec.structs import replace

from spillq._buffer.state.disk_tier import SegmentState
from spillq._buffer.state.keys import handle_of
from spillq._buffer.state.log import Departure, Log, Outcome
from spillq._buffer.state.state import State
from spillq._buffer.worker.block_io import BlockIO
from spillq._buffer.worker.store_updates import StoreUpdates
from spillq._clock import CLOCK_UNSET_MS
from spillq._errors import StoreError
from spillq._format.blocks import Mark, Settled, decode_marks
from spillq._format.chunk import Chunk, Run
from spillq._ranges import RangeMap
from spillq._records import DropReason
from spillq._storage.frame import DamagedValue
from spillq._storage.protocol import Fate, Segment, SegmentGone

Turn = Callable[[], AbstractContextManager[object]]

_DEPARTURES: dict[Fate, Departure] = {
    Fate.DAMAGED: DropReason.CORRUPT,
    Fate.EVICTED: DropReason.DISK_FULL,
    Fate.TAKEN: Outcome.HANDED_OVER,
}

_CLOCK_SLACK = 0.05  # seconds by which another process may find a segment expired before this one does
_READ_PATIENCE = 10.0  # seconds of failed reads after which a segment is passed over
_READ_POSTPONEMENT = 30.0


class SegmentReader:
    def __init__(self, state: State, io: BlockIO, updates: StoreUpdates, turn: Turn) -> None:
        self._state = state
        self._io = io
        self._turn = turn
        self._updates = updates
        self._failing_since = math.inf

    def claim(self, dead: bool) -> int:
        """Adopt segments that nobody holds. Return how many."""
        state = self._state
        try:
            self._updates.apply()  # so that what was handed over can be claimed back
            segments = self._io.call(lambda session: session.claim(dead=dead))
        except StoreError:
            if state.shared and not dead:
                with self._turn():  # memory is delivered without asking again until a poll gets through
                    state.claimable = False
            raise
        marked = [self.with_marks(record) for record in segments]
        with self._turn():
            adopted = sum(self.adopt(record, marks) for record, marks in marked)
            if not dead:
                state.claimable = state.shared and adopted > 0
                if state.shared:  # a lease that has waited for long is still a consumer
                    state.consumed_at = state.now
            state.changed = True
        return adopted

    def poll(self) -> bool:
        """Learn what others have done. Return whether one of them should have what this process holds."""
        state = self._state
        consuming = state.consumed_at is not None
        news = self._io.call(lambda session: session.poll(consuming=consuming))
        with self._turn():
            state.warnings += news.warnings
            if news.claimable and not state.claimable:
                state.claimable = state.changed = True
            for log in (state.live, state.dead) if news.lost else ():
                for segment in [segment for segment in log.disk.segments if segment.key in news.lost]:
                    self.lose(log, segment, news.lost[segment.key])
        return news.wanted and not consuming

    def with_marks(self, record: Segment) -> tuple[Segment, RangeMap[Mark]]:
        state, cipher = self._state, self._io.cipher_for(record.key_id)
        if record.marks and record.live.entries >= 0:
            with suppress(DamagedValue):  # without its marks, a segment repeats entries
                now, epoch = state.clock.monotonic(), state.follow_wall_clock()
                return record, decode_marks(record.key, record.marks.data, now, epoch, cipher)
        return replace(record, marks=None), RangeMap()

    def adopt(self, record: Segment, marks: RangeMap[Mark]) -> bool:
        state, summary = self._state, record.summary
        run = state.runs.setdefault(record.key.run, Run(record.rank, record.key.run))
        epoch = state.follow_wall_clock()
        # Where the stored time cannot be right, the age counts from now.
        newest = min(summary.newest_ms / 1000 - epoch, state.now)
        newest = newest if summary.newest_ms > CLOCK_UNSET_MS else state.now
        oldest = min(summary.oldest_ms / 1000 - epoch, newest)
        segment = SegmentState(record, run, oldest if summary.oldest_ms > CLOCK_UNSET_MS else newest, newest)
        segment.marks = marks
        log = state.dead if record.key.dead else state.live
        if state.shared and self._overlaps(log, segment):
            self._updates.release(segment)
            return False
        log.disk.adopt(segment, state.now)
        state.ledger.recovered += segment.live.entries
        if segment.keyed and not log.dead:
            state.unindexed[segment] = None
        if record.merged and not log.dead:
            state.origins.unread[segment] = None
        self._count_shortfall(log, segment)
        return True

    def _overlaps(self, log: Log, segment: SegmentState) -> bool:
        """Whether some of its entries are here already, as after a takeover that this process outlived."""
        if segment.run is log.run and segment.end > log.resident:
            return True
        other = log.disk.after(segment.run, segment.first)
        if other and other.run == segment.run and other.first < segment.end:
            return True
        active = () if log.dead else self._state.leases.active
        return any(lease.unsettled.between(segment.run, segment.first, segment.end) for lease in active)

    def _count_shortfall(self, log: Log, segment: SegmentState) -> None:
        self._state.count_out(log, log.disk.take_shortfall(segment), DropReason.CORRUPT, ())

    def read(self, log: Log, segment: SegmentState, start: int, end: int) -> tuple[list[Chunk], int]:
        """Read from a segment. One that turns out to be lost is counted, and reads as empty."""
        state = self._state
        if not segment.gone:
            try:
                return self._io.read(segment, start, end, state.budget.read_cost, state.follow_wall_clock())
            except SegmentGone as error:
                with self._turn():
                    if error.fate is Fate.DAMAGED:
                        state.warnings.append(str(error))
                    self.lose(log, segment, error.fate)
        return [], end

    def lose(self, log: Log, segment: SegmentState, fate: Fate) -> None:
        """Under the lock, count a segment that was lost through other hands."""
        state = self._state
        segment.damaged = fate is Fate.DAMAGED
        if fate is Fate.TAKEN and segment.run is log.run:
            state.spill(log, segment.end, dropping=True)  # whoever took the copies delivers them
        expired = fate is Fate.EVICTED and segment.newest <= state.cutoff + _CLOCK_SLACK
        state.lose(log, segment, DropReason.EXPIRED if expired else _DEPARTURES[fate])
        self._updates.delete(segment)
        if fate is Fate.DAMAGED:
            state.rewind(log)

    def load(self, log: Log, segment: SegmentState, seq: int | None) -> None:
        """Cache a segment's unread entries from `seq`, or from the first."""
        state = self._state
        with self._turn():
            ranges = (
                []
                if segment.gone
                else segment.unread.within(segment.first if seq is None else seq, segment.end)
            )
            front = log.disk.front() is segment
            if not ranges or (seq is None and not front and log.disk.cache.cost >= state.budget.read_cost):
                return
            expired = segment.newest <= state.cutoff
        if expired:
            self.evict(log, segment, DropReason.EXPIRED)
            return
        start, end = ranges[0]
        try:
            chunks, reached = self.read(log, segment, start, end)
        except StoreError:
            with self._turn():
                self._failing_since = min(self._failing_since, state.now)
                if state.now - self._failing_since > _READ_PATIENCE and not state.shared:
                    log.disk.postpone(segment, state.now + _READ_POSTPONEMENT, state.now)
            raise
        self._failing_since = math.inf
        with self._turn():
            if not segment.gone:
                state.origins.learn(chunks)
                for low, high in log.disk.load(segment, start, reached, chunks, state.now):
                    state.tell_observers(log, segment.run, low, high, DropReason.CORRUPT)
                self._count_shortfall(log, segment)

    def evict(self, log: Log, segment: SegmentState, reason: DropReason) -> None:
        state = self._state
        known: list[Chunk] = []
        if (
            state.wants_losses and segment.live
        ):  # not just the stored ones: a spill may add to those meanwhile
            with suppress(StoreError):
                for chunks in self._io.read_all(
                    segment, state.budget.read_cost, state.epoch, with_payloads=False
                ):
                    known += chunks
        with self._turn():
            state.lose(log, segment, reason, known)
            self._updates.delete(segment)

    def expire(self) -> None:
        state = self._state
        for log in (state.live, state.dead):
            with self._turn():
                aged = [
                    segment
                    for segment in log.disk.segments
                    if segment.unloaded and segment.next_time <= state.cutoff
                ]
            for segment in aged:
                if segment.newest <= state.cutoff:
                    self.evict(log, segment, DropReason.EXPIRED)
                else:
                    self.load(log, segment, None)

    def _read_labels(self, segment: SegmentState) -> Iterator[list[Chunk]]:
        """A segment's entries without their payloads."""
        state = self._state
        with suppress(SegmentGone):  # it is counted when it is next read
            for chunks in self._io.read_all(
                segment, state.budget.read_cost, state.epoch, with_payloads=False
            ):
                with self._turn():
                    state.origins.learn(chunks)
                yield chunks
        with self._turn():
            state.origins.unread.pop(segment, None)

    def index_origins(self) -> None:
        for segment in list(self._state.origins.unread):
            for _ in self._read_labels(segment):
                pass

    def index_keys(self) -> None:
        """Index the keys of claimed segments, newest first, until the index is full."""
        state = self._state
        for segment in sorted(
            state.unindexed, key=lambda segment: (segment.run, segment.first), reverse=True
        ):
            found: list[tuple[int, bytes]] = []
            if len(state.keys.positions) < state.keys.limit:
                for chunks in self._read_labels(segment):
                    found += [(seq, handle_of(key)) for chunk in chunks for seq, key in chunk.keyed()]
            with self._turn():
                parts = (move.part for move in state.moves if move.segment is segment)
                moving = {seq for part in parts for seq in range(part.start, part.end)}
                for seq, handle in reversed(found):
                    if segment.marks.get(seq) is not Settled.YES and seq not in moving:
                        state.keys.add_older(handle, (segment.run, seq))
                state.unindexed.pop(segment, None)
