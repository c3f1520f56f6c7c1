"""What the store has yet to hear of held segments: their marks, deletions and hand-overs."""

import math
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from spillq._buffer.state.disk_tier import SegmentState
from spillq._buffer.state.log import Log, Outcome
from spillq._buffer.state.state import State
from spillq._buffer.worker.block_io import BlockIO
from spillq._errors import StoreError
from spillq._format.blocks import Mark, Settled, encode_marks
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

    segment: SegmentState
    then: Then
    settled: Totals | None = None
    marks: list[tuple[int, int, Mark]] = []  # noqa: RUF012 - never changed


class StoreUpdates:
    def __init__(self, state: State, io: BlockIO) -> None:
        self._state = state
        self._io = io
        self.pending: dict[SegmentKey, Update] = {}

    def delete(self, segment: SegmentState) -> None:
        self.pending[segment.key] = Update(segment, Then.DELETE)

    def release(self, segment: SegmentState) -> None:
        self.pending[segment.key] = Update(segment, Then.RELEASE)

    def collect_drained(self, log: Log) -> None:
        """Under the lock, let go of the segments with nothing left in them."""
        for segment in list(log.disk.drained):
            self._state.forget_segment(log, segment)
            self.delete(segment)

    def collect_marks(self, log: Log) -> None:
        """Under the lock, note the marks that have changed."""
        for segment in log.disk.dirty:
            self.pending[segment.key] = _marks_update(segment, Then.KEEP)
        log.disk.dirty.clear()

    def collect_leaving(self, log: Log) -> None:
        """Under the lock, give a shared store the segments that this process has no more use for."""
        state = self._state
        idle = self._is_idle(log)
        if log.dead and not idle:
            return
        if (last := log.disk.find(log.run, log.resident)) and last.unloaded:
            state.spill(log, last.end)  # or its spilled part would wait for the rest
        for segment in list(log.disk.segments):
            unused = (
                log.disk.is_all_queued(segment)
                if idle
                else not segment.claimed and segment.live.entries == segment.unloaded.entries
            )
            if unused and segment.live:
                self._hand_over(log, segment)

    def should_hand_over_own(self) -> bool:
        """Under the lock, whether what a process that only produces has pushed should wait no longer."""
        state, settings = self._state, self._state.settings
        own = [segment for segment in state.live.disk.segments if not segment.claimed]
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
            for segment in [segment for segment in log.disk.segments if segment.claimed or with_own]:
                self._hand_over(log, segment)

    def _hand_over(self, log: Log, segment: SegmentState) -> None:
        unsaved = segment in log.disk.dirty or segment.key in self.pending
        self.pending[segment.key] = (
            _marks_update(segment, Then.RELEASE) if unsaved else Update(segment, Then.RELEASE)
        )
        self._state.lose(log, segment, Outcome.HANDED_OVER)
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
                del self.pending[update.segment.key]
            except StoreError as error:
                failure = error
                if self._state.shared:
                    break  # one time-out is enough
        if failure:
            raise failure

    def _apply_one(self, update: Update) -> None:
        segment, state, io = update.segment, self._state, self._io
        if update.then is Then.DELETE:
            with suppress(SegmentGone):
                io.call(lambda session: session.delete(segment.key, damaged=segment.damaged))
            return
        if update.settled is not None:
            cipher = io.cipher_for(segment.key_id)
            data = encode_marks(
                segment.key, update.marks, state.clock.monotonic(), state.follow_wall_clock(), cipher
            )
            if (
                len(data) > max(state.budget.unreserved, 0) + segment.stored_bytes // 32
            ):  # keep the disk limit
                brief = [
                    (start, end, mark if isinstance(mark, Settled) else replace(mark, error=None))
                    for start, end, mark in update.marks
                ]
                data = encode_marks(segment.key, brief, state.clock.monotonic(), state.epoch, cipher)
            marks = Marks(update.settled, data)
            with suppress(SegmentGone):  # the next poll or read counts it
                io.call(lambda session: session.mark(segment.key, marks))
            state.budget.used += len(data)  # an upper bound, until the next measurement
        if update.then is Then.RELEASE:
            io.call(lambda session: session.release([segment.key]))


def _marks_update(segment: SegmentState, then: Then) -> Update:
    return Update(segment, then, segment.total - segment.live, list(segment.marks))
