"""What the store has yet to hear of held segments: their marks, deletions and hand-overs."""

from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from spillq._buffer.state import Log, Outcome, SegmentState, State
from spillq._buffer.worker.block_io import BlockIO, Turn
from spillq._buffer.worker.tally import Tally
from spillq._errors import StoreError
from spillq._format.marks import MarkMap
from spillq._records import Totals
from spillq._storage.protocol import Marks, SegmentGone, SegmentKey


class Afterwards(Enum):
    KEEP = auto()
    RELEASE = auto()
    DELETE = auto()


class Update(NamedTuple):
    then: Afterwards
    segment: SegmentState | None = None  # None for one that was never adopted
    settled: Totals | None = None
    marks: MarkMap = MarkMap()


class StoreUpdates:
    """All but `apply` runs under the lock."""

    def __init__(self, state: State, turn: Turn, io: BlockIO, tally: Tally) -> None:
        self._state = state
        self._turn = turn
        self._io = io
        self._tally = tally
        self.pending: dict[SegmentKey, Update] = {}

    @property
    def would_free_room(self) -> bool:
        return any(update.segment and update.segment.gone for update in self.pending.values())

    def delete(self, segment: SegmentState) -> None:
        self.pending[segment.key] = Update(Afterwards.DELETE, segment)

    def release(self, key: SegmentKey) -> None:
        self.pending[key] = Update(Afterwards.RELEASE)

    def collect_drained(self, log: Log) -> None:
        """Let go of the segments with nothing left in them."""
        for segment in list(log.disk.drained):
            self._state.segments.forget(log, segment)
            self.delete(segment)

    def collect_marks(self, log: Log) -> None:
        for segment in log.disk.take_dirty():
            self.pending[segment.key] = _with_marks(Afterwards.KEEP, segment)

    def collect_for_consumer(self, *, with_own: bool) -> None:
        """Hand over what a process that only produces has. A run goes whole or not at all."""
        state, live = self._state, self._state.live
        if state.ownership.is_consuming or state.ownership.dead_readers or state.moves.begun:
            return
        with_own &= not (live.may_lack_copies or state.dead.unwritten_cost)
        if with_own:
            state.spill(live, live.written)
        for log in (live, state.dead):
            self.collect_drained(log)
            for segment in [segment for segment in log.disk.segments if segment.claimed or with_own]:
                self.hand_over(log, segment)

    def hand_over(self, log: Log, segment: SegmentState) -> None:
        unsaved = segment in log.disk.dirty or segment.key in self.pending
        self.pending[segment.key] = (_with_marks if unsaved else Update)(Afterwards.RELEASE, segment)
        self._state.segments.retire(log, segment, Outcome.HANDED_OVER)
        if not log.dead:
            self._state.ownership.note_claimable()

    def apply(self) -> None:
        """Tell the store. What fails is kept for next time, and does not hold up the deletions."""
        self._tally.save()  # first, so that a kill cannot leave entries gone and uncounted
        failure = None
        for key, update in sorted(
            self.pending.items(), key=lambda item: item[1].then is not Afterwards.DELETE
        ):
            try:
                self._apply_one(key, update)
                del self.pending[key]
            except StoreError as error:
                failure = error
                if self._state.ownership.is_remote:
                    break
        if failure:
            raise failure

    def _apply_one(self, key: SegmentKey, update: Update) -> None:
        segment, budget, io = update.segment, self._state.budget, self._io
        if segment and update.then is Afterwards.DELETE:
            with suppress(SegmentGone):
                io.call(lambda session: session.delete(key, damaged=segment.damaged))
        if segment and update.settled is not None:
            data = io.encode_marks(key, segment.key_id, update.marks)
            if len(data) > max(budget.unreserved, 0) + segment.stored_bytes // 32:  # keep the disk limit
                data = io.encode_marks(key, segment.key_id, update.marks, brief=True)
            marks = Marks(update.settled, data)
            with suppress(SegmentGone):  # the next poll or read counts it
                io.call(lambda session: session.mark(key, marks))
            with self._turn:
                budget.charge(len(data))
        if update.then is Afterwards.RELEASE:
            io.call(lambda session: session.release([key]))


def _with_marks(then: Afterwards, segment: SegmentState) -> Update:
    return Update(then, segment, segment.total - segment.live, segment.marks.copy())
