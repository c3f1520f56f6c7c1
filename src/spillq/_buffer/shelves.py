"""The worker's care of held segments: claiming, reading, expiring and evicting."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress

from msgspec.structs import replace

from spillq._buffer.archive import Archive
from spillq._buffer.backlog import Held
from spillq._buffer.blocks import Mark, Settled, decode_marks
from spillq._buffer.chunk import Chunk, Run
from spillq._buffer.keys import handle_of
from spillq._buffer.log import Exit, Log, Way
from spillq._buffer.state import State
from spillq._buffer.updates import Updates
from spillq._clock import CLOCK_UNSET_MS
from spillq._errors import StoreError
from spillq._ranges import RangeMap
from spillq._records import DropReason
from spillq._storage.frame import DamagedValue
from spillq._storage.protocol import Fate, Segment, SegmentGone

Turn = Callable[[], AbstractContextManager[object]]

_EXITS: dict[Fate, Exit] = {
    Fate.DAMAGED: DropReason.CORRUPT,
    Fate.EVICTED: DropReason.DISK_FULL,
    Fate.TAKEN: Way.HANDED_OVER,
}

_CLOCK_SLACK = 0.05  # seconds by which another process may find a segment expired before this one does
_READ_PATIENCE = 10.0  # seconds of failed reads after which a segment is passed over
_READ_POSTPONEMENT = 30.0


class Shelves:
    def __init__(self, state: State, archive: Archive, updates: Updates, turn: Turn) -> None:
        self._state = state
        self._archive = archive
        self._turn = turn
        self._updates = updates
        self._failing_since = math.inf

    def claim(self, dead: bool) -> int:
        """Adopt segments that nobody holds. Return how many."""
        state = self._state
        try:
            self._updates.apply()  # so that what was handed over can be claimed back
            segments = self._archive.call(lambda session: session.claim(dead=dead))
        except StoreError:
            if state.shared and not dead:
                with self._turn():  # memory is delivered without asking again until a poll gets through
                    state.claimable = False
            raise
        marked = [self.with_marks(segment) for segment in segments]
        with self._turn():
            adopted = sum(self.adopt(segment, marks) for segment, marks in marked)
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
        news = self._archive.call(lambda session: session.poll(consuming=consuming))
        with self._turn():
            state.warnings += news.warnings
            if news.claimable and not state.claimable:
                state.claimable = state.changed = True
            for log in (state.live, state.dead) if news.lost else ():
                for held in [held for held in log.disk.segments if held.key in news.lost]:
                    self.lose(log, held, news.lost[held.key])
        return news.wanted and not consuming

    def with_marks(self, segment: Segment) -> tuple[Segment, RangeMap[Mark]]:
        state, cipher = self._state, self._archive.cipher_for(segment.key_id)
        if segment.marks and segment.live.entries >= 0:
            with suppress(DamagedValue):  # without its marks, a segment repeats entries
                now, epoch = state.clock.monotonic(), state.follow_wall_clock()
                return segment, decode_marks(segment.key, segment.marks.data, now, epoch, cipher)
        return replace(segment, marks=None), RangeMap()

    def adopt(self, segment: Segment, marks: RangeMap[Mark]) -> bool:
        state, summary = self._state, segment.summary
        run = state.runs.setdefault(segment.key.run, Run(segment.rank, segment.key.run))
        epoch = state.follow_wall_clock()
        # Where the stored time cannot be right, the age counts from now.
        newest = min(summary.newest_ms / 1000 - epoch, state.now)
        newest = newest if summary.newest_ms > CLOCK_UNSET_MS else state.now
        oldest = min(summary.oldest_ms / 1000 - epoch, newest)
        held = Held(segment, run, oldest if summary.oldest_ms > CLOCK_UNSET_MS else newest, newest)
        held.marks = marks
        log = state.dead if segment.key.dead else state.live
        if state.shared and self._overlaps(log, held):
            self._updates.release(held)
            return False
        log.disk.adopt(held, state.now)
        state.ledger.recovered += held.live.entries
        if held.keyed and not log.dead:
            state.unindexed[held] = None
        if segment.merged and not log.dead:
            state.origins.unread[held] = None
        self._count_shortfall(log, held)
        return True

    def _overlaps(self, log: Log, held: Held) -> bool:
        """Whether some of its entries are here already, as after a takeover that this process outlived."""
        if held.run is log.run and held.end > log.resident:
            return True
        other = log.disk.after(held.run, held.first)
        if other and other.run == held.run and other.first < held.end:
            return True
        grants = () if log.dead else self._state.leases.grants
        return any(grant.held.between(held.run, held.first, held.end) for grant in grants)

    def _count_shortfall(self, log: Log, held: Held) -> None:
        self._state.count_out(log, log.disk.take_shortfall(held), DropReason.CORRUPT, ())

    def read(self, log: Log, held: Held, start: int, end: int) -> tuple[list[Chunk], int]:
        """Read from a segment. One that turns out to be lost is counted, and reads as empty."""
        state = self._state
        if not held.gone:
            try:
                return self._archive.read(held, start, end, state.budget.read_cost, state.follow_wall_clock())
            except SegmentGone as error:
                with self._turn():
                    if error.fate is Fate.DAMAGED:
                        state.warnings.append(str(error))
                    self.lose(log, held, error.fate)
        return [], end

    def lose(self, log: Log, held: Held, fate: Fate) -> None:
        """Under the lock, count a segment that was lost through other hands."""
        state = self._state
        held.damaged = fate is Fate.DAMAGED
        if fate is Fate.TAKEN and held.run is log.run:
            state.spill(log, held.end, dropping=True)  # whoever took the copies delivers them
        expired = fate is Fate.EVICTED and held.newest <= state.cutoff + _CLOCK_SLACK
        state.lose(log, held, DropReason.EXPIRED if expired else _EXITS[fate])
        self._updates.delete(held)
        if fate is Fate.DAMAGED:
            state.rewind(log)

    def load(self, log: Log, held: Held, seq: int | None) -> None:
        """Cache a segment's unread entries from `seq`, or from the first."""
        state = self._state
        with self._turn():
            ranges = [] if held.gone else held.unread.within(held.first if seq is None else seq, held.end)
            front = log.disk.front() is held
            if not ranges or (seq is None and not front and log.disk.cache.cost >= state.budget.read_cost):
                return
            expired = held.newest <= state.cutoff
        if expired:
            self.evict(log, held, DropReason.EXPIRED)
            return
        start, end = ranges[0]
        try:
            chunks, reached = self.read(log, held, start, end)
        except StoreError:
            with self._turn():
                self._failing_since = min(self._failing_since, state.now)
                if state.now - self._failing_since > _READ_PATIENCE and not state.shared:
                    log.disk.postpone(held, state.now + _READ_POSTPONEMENT, state.now)
            raise
        self._failing_since = math.inf
        with self._turn():
            if not held.gone:
                state.origins.learn(chunks)
                for low, high in log.disk.load(held, start, reached, chunks, state.now):
                    state.tell_observers(log, held.run, low, high, DropReason.CORRUPT)
                self._count_shortfall(log, held)

    def evict(self, log: Log, held: Held, reason: DropReason) -> None:
        state = self._state
        known: list[Chunk] = []
        if state.wants_losses and held.live:  # not just the stored ones: a spill may add to those meanwhile
            with suppress(StoreError):
                for chunks in self._archive.read_all(
                    held, state.budget.read_cost, state.epoch, with_payloads=False
                ):
                    known += chunks
        with self._turn():
            state.lose(log, held, reason, known)
            self._updates.delete(held)

    def expire(self) -> None:
        state = self._state
        for log in (state.live, state.dead):
            with self._turn():
                aged = [held for held in log.disk.segments if held.stored and held.next_time <= state.cutoff]
            for held in aged:
                if held.newest <= state.cutoff:
                    self.evict(log, held, DropReason.EXPIRED)
                else:
                    self.load(log, held, None)

    def _read_labels(self, held: Held) -> Iterator[list[Chunk]]:
        """A segment's entries without their payloads."""
        state = self._state
        with suppress(SegmentGone):  # it is counted when it is next read
            for chunks in self._archive.read_all(
                held, state.budget.read_cost, state.epoch, with_payloads=False
            ):
                with self._turn():
                    state.origins.learn(chunks)
                yield chunks
        with self._turn():
            state.origins.unread.pop(held, None)

    def index_origins(self) -> None:
        for held in list(self._state.origins.unread):
            for _ in self._read_labels(held):
                pass

    def index_keys(self) -> None:
        """Index the keys of claimed segments, newest first, until the index is full."""
        state = self._state
        for held in sorted(state.unindexed, key=lambda held: (held.run, held.first), reverse=True):
            found: list[tuple[int, bytes]] = []
            if len(state.keys.positions) < state.keys.limit:
                for chunks in self._read_labels(held):
                    found += [(seq, handle_of(key)) for chunk in chunks for seq, key in chunk.keyed()]
            with self._turn():
                parts = (move.part for move in state.moves if move.held is held)
                moving = {seq for part in parts for seq in range(part.start, part.end)}
                for seq, handle in reversed(found):
                    if held.marks.get(seq) is not Settled.YES and seq not in moving:
                        state.keys.add_older(handle, (held.run, seq))
                state.unindexed.pop(held, None)
