"""What the store has yet to hear of held segments: their marks, deletions and hand-overs."""

import math
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from spillq._buffer.archive import Archive
from spillq._buffer.backlog import Held
from spillq._buffer.blocks import Mark, Settled, encode_marks
from spillq._buffer.log import Log, Way
from spillq._buffer.state import State
from spillq._errors import StoreError
from spillq._records import Totals
from spillq._storage.protocol import Marks, SegmentGone, SegmentKey

_LONGEST_WITH_PRODUCER = 30.0
_IDLE_CONSUMER = 30.0  # seconds after which a shared store gets back what was claimed


class Then(Enum):
    KEEP = auto()
    RELEASE = auto()
    DELETE = auto()


class Update(NamedTuple):
    """A change that the store has yet to hear of."""

    held: Held
    then: Then
    settled: Totals | None = None
    marks: list[tuple[int, int, Mark]] = []  # noqa: RUF012 - never changed


class Updates:
    def __init__(self, state: State, archive: Archive) -> None:
        self._state = state
        self._archive = archive
        self.pending: dict[SegmentKey, Update] = {}

    def delete(self, held: Held) -> None:
        self.pending[held.key] = Update(held, Then.DELETE)

    def release(self, held: Held) -> None:
        self.pending[held.key] = Update(held, Then.RELEASE)

    def collect_drained(self, log: Log) -> None:
        """Under the lock, let go of the segments with nothing left in them."""
        for held in list(log.disk.drained):
            self._state.forget_segment(log, held)
            self.delete(held)

    def collect_marks(self, log: Log) -> None:
        """Under the lock, note the marks that have changed."""
        for held in log.disk.dirty:
            self.pending[held.key] = _marks_update(held, Then.KEEP)
        log.disk.dirty.clear()

    def collect_leaving(self, log: Log) -> None:
        """Under the lock, give a shared store the segments that this process has no more use for."""
        state = self._state
        idle = self._is_idle(log)
        if log.dead and not idle:
            return
        if (last := log.disk.find(log.run, log.resident)) and last.stored:
            state.spill(log, last.end)  # or its spilled part would wait for the rest
        for held in list(log.disk.segments):
            unused = (
                log.disk.is_all_queued(held)
                if idle
                else not held.claimed and held.live.entries == held.stored.entries
            )
            if unused and held.live:
                self._hand_over(log, held)

    def should_hand_over_own(self) -> bool:
        """Under the lock, whether what a process that only produces has pushed should wait no longer."""
        state, settings = self._state, self._state.settings
        own = [held for held in state.live.disk.segments if not held.claimed]
        first = state.live.memory.oldest()
        oldest = own[0].oldest if own else first.oldest if first else state.now
        aged = state.now - oldest > min(_LONGEST_WITH_PRODUCER, (settings.max_age or math.inf) / 8)
        ample = len(own) > 1 or state.live.unwritten_cost > state.budget.segment_bytes
        return ample or aged or 2 * state.pending >= (settings.max_entries or math.inf)

    def collect_for_consumer(self, *, with_own: bool) -> None:
        """Under the lock, hand over what a process that only produces has. A run goes whole or not at all."""
        state, live = self._state, self._state.live
        if state.consumed_at is not None or state.dead_readers or state.moves:
            return
        with_own &= not (live.may_lack_copies or state.dead.unwritten_cost)
        if with_own:
            state.spill(live, live.written)
        for log in (live, state.dead):
            self.collect_drained(log)
            for held in [held for held in log.disk.segments if held.claimed or with_own]:
                self._hand_over(log, held)

    def _hand_over(self, log: Log, held: Held) -> None:
        unsaved = held in log.disk.dirty or held.key in self.pending
        self.pending[held.key] = _marks_update(held, Then.RELEASE) if unsaved else Update(held, Then.RELEASE)
        self._state.lose(log, held, Way.HANDED_OVER)
        self._state.claimable |= not log.dead

    def _is_idle(self, log: Log) -> bool:
        state = self._state
        if log.dead:
            return not state.dead_readers
        return state.consumed_at is None or state.now - state.consumed_at > _IDLE_CONSUMER or state.closing

    def apply(self) -> None:
        """Tell the store. What fails is kept for next time, and does not hold up the deletions."""
        failure = None
        for update in sorted(self.pending.values(), key=lambda update: update.then is not Then.DELETE):
            try:
                self._apply_one(update)
                del self.pending[update.held.key]
            except StoreError as error:
                failure = error
                if self._state.shared:
                    break  # one time-out is enough
        if failure:
            raise failure

    def _apply_one(self, update: Update) -> None:
        held, state, archive = update.held, self._state, self._archive
        if update.then is Then.DELETE:
            with suppress(SegmentGone):
                archive.call(lambda session: session.delete(held.key, damaged=held.damaged))
            return
        if update.settled is not None:
            cipher = archive.cipher_for(held.key_id)
            data = encode_marks(
                held.key, update.marks, state.clock.monotonic(), state.follow_wall_clock(), cipher
            )
            if len(data) > max(state.budget.unreserved, 0) + held.stored_bytes // 32:  # keep the disk limit
                brief = [
                    (start, end, mark if isinstance(mark, Settled) else replace(mark, error=None))
                    for start, end, mark in update.marks
                ]
                data = encode_marks(held.key, brief, state.clock.monotonic(), state.epoch, cipher)
            marks = Marks(update.settled, data)
            with suppress(SegmentGone):  # the next poll or read counts it
                archive.call(lambda session: session.mark(held.key, marks))
            state.budget.used += len(data)  # an upper bound, until the next measurement
        if update.then is Then.RELEASE:
            archive.call(lambda session: session.release([held.key]))


def _marks_update(held: Held, then: Then) -> Update:
    return Update(held, then, held.written - held.live, list(held.marks))
