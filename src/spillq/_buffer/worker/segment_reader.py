"""The worker's care of held segments: claiming, reading, expiring and evicting."""

import math
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from spillq._buffer.state import Log, SegmentState, State
from spillq._buffer.state.keys import handle_of
from spillq._buffer.worker.block_io import BlockIO, Turn
from spillq._buffer.worker.store_updates import StoreUpdates
from spillq._errors import StoreError
from spillq._format.blocks import pushed_by
from spillq._format.chunk import START, Chunk, Position
from spillq._format.grouping import join_mixed
from spillq._format.marks import MarkMap, decode_marks
from spillq._records import DropReason
from spillq._storage.frame import DamagedValue
from spillq._storage.protocol import Fate, Segment, SegmentGone

_READ_PATIENCE = 10.0  # seconds of failed reads after which a segment is passed over
_READ_POSTPONEMENT = 30.0


class SegmentReader:
    def __init__(self, state: State, turn: Turn, io: BlockIO, updates: StoreUpdates) -> None:
        self._state = state
        self._turn = turn
        self._io = io
        self._updates = updates
        self._failing_since = math.inf

    def claim(self, dead: bool) -> int:
        """Adopt segments that nobody holds. Return how many."""
        state = self._state
        try:
            self._updates.apply()  # so that what was handed over can be claimed back
            records = self._io.call(lambda session: session.claim(dead=dead))
        except StoreError:
            if not dead:
                with self._turn:
                    state.ownership.note_failed_claim()
            raise
        marked = list(map(self.with_marks, records))
        with self._turn:
            refused = [record.key for record, marks in marked if not state.segments.adopt(record, marks)]
            if not dead:
                state.ownership.note_claim(len(records) - len(refused))
        for key in refused:
            self._updates.release(key)
        return len(records) - len(refused)

    def poll(self) -> bool:
        """Learn what others have done. Return whether one of them should have what this process holds."""
        state = self._state
        consuming = state.ownership.is_consuming
        news = self._io.call(lambda session: session.poll(consuming=consuming))
        with self._turn:
            state.outbox.warn(*news.warnings)
            if news.claimable:
                state.ownership.note_claimable()
            for log in (state.live, state.dead) if news.lost else ():
                for segment in [segment for segment in log.disk.segments if segment.key in news.lost]:
                    state.segments.lose(log, segment, news.lost[segment.key])
                    self._updates.delete(segment)
        return news.wanted and not consuming

    def with_marks(self, record: Segment) -> tuple[Segment, MarkMap]:
        state, cipher = self._state, self._io.cipher_for(record.key_id)
        if record.marks and record.live.entries >= 0:
            with suppress(DamagedValue):  # without its marks, a segment repeats entries
                now, epoch = state.clock.monotonic(), state.follow_wall_clock()
                return record, decode_marks(record.key, record.marks.data, now, epoch, cipher)
        return replace(record, marks=None), MarkMap()

    def read(self, log: Log, segment: SegmentState, start: int, end: int) -> tuple[list[Chunk], int]:
        """Read from a segment. One that turns out to be lost is counted, and reads as empty."""
        try:
            return ([], end) if segment.gone else self._io.read(segment, start, end)
        except SegmentGone as error:
            self.lose(log, segment, error)
            return [], end

    def lose(self, log: Log, segment: SegmentState, error: SegmentGone) -> None:
        with self._turn:
            if error.fate is Fate.DAMAGED:
                self._state.outbox.warn(str(error))
            self._state.segments.lose(log, segment, error.fate)
            self._updates.delete(segment)

    def load(self, log: Log, segment: SegmentState, position: Position = START, until: int = 0) -> None:
        """Cache a segment's first unread entries from a position on: a batch, or those before `until`."""
        state = self._state
        with self._turn:
            span = segment.unread.first_from(position[1] if position[0] == segment.run else 0)
            is_ahead = log.disk.front(position) is not segment
            if segment.gone or not span or (is_ahead and log.disk.cache.cost >= state.budget.read_cost):
                return
            expired = segment.newest <= state.cutoff
        if expired:
            self.evict(log, segment, DropReason.EXPIRED)
            return
        start, end = span[0], min(span[1], segment.end, max(until, span[0] + 1) if until else span[1])
        try:
            chunks, reached = self.read(log, segment, start, end)
        except StoreError:
            with self._turn:
                self._failing_since = min(self._failing_since, state.now)
                if state.now - self._failing_since > _READ_PATIENCE and not state.ownership.is_remote:
                    log.disk.postpone(segment, state.now + _READ_POSTPONEMENT, state.now)
            raise
        self._failing_since, chunks = math.inf, join_mixed(chunks)
        with self._turn:
            if not segment.gone:
                state.segments.load(log, segment, start, reached, chunks)

    def evict(self, log: Log, segment: SegmentState, reason: DropReason) -> None:
        known: list[Chunk] = []
        if self._state.outbox.wants_losses and segment.live:  # even if all are in memory: a spill may come
            with suppress(StoreError):
                for chunks in self._io.read_all(segment, with_payloads=False):
                    known += chunks
        with self._turn:
            self._state.segments.retire(log, segment, reason, known)
            self._updates.delete(segment)

    def expire(self) -> None:
        state = self._state
        for log in (state.live, state.dead):
            with self._turn:
                aged = [it for it in log.disk.segments if it.unloaded and it.next_time <= state.cutoff]
            for segment in aged:
                if segment.newest <= state.cutoff:
                    self.evict(log, segment, DropReason.EXPIRED)
                else:
                    self.load(log, segment)

    def purge(self, wall_time: float) -> list[str]:
        """Drop what was pushed by then. Return the run of each segment that was left, being damaged."""
        state, log, left = self._state, self._state.live, []
        cutoff = wall_time - state.follow_wall_clock()
        for segment in [segment for segment in log.disk.segments if segment.oldest <= cutoff]:
            if segment.oldest < segment.newest <= cutoff:  # they are equal where an age is unknown
                self.evict(log, segment, DropReason.PURGED)
                continue
            chunks = None
            with suppress(SegmentGone):
                chunks = self._io.read_whole(segment)
            if chunks is None:
                left.append(segment.run.id)
            with self._turn:
                state.segments.purge(segment, pushed_by(chunks or (), wall_time))
        return left

    def _read_labels(self, segment: SegmentState) -> Iterator[list[Chunk]]:
        """A segment's entries without their payloads."""
        origins = self._state.segments.origins
        with suppress(SegmentGone):  # it is counted when it is next read
            for chunks in self._io.read_all(segment, with_payloads=False):
                with self._turn:
                    origins.learn(chunks)
                yield chunks
        with self._turn:
            origins.note_read(segment)

    def index_origins(self) -> None:
        for segment in list(self._state.segments.origins.unread):
            for _ in self._read_labels(segment):
                pass

    def index_keys(self) -> None:
        """Index the keys of claimed segments, newest first, until the index is full."""
        state = self._state
        for segment in sorted(state.segments.unindexed, key=lambda it: (it.run, it.first), reverse=True):
            found: list[tuple[int, bytes]] = []
            if len(state.keys.positions) < state.keys.limit:
                for chunks in self._read_labels(segment):
                    found += [(seq, handle_of(key)) for chunk in chunks for seq, key in chunk.keyed()]
            with self._turn:
                state.segments.index_keys(segment, found)
