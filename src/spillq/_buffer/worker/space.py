"""The worker's care of disk room: measuring, reserving and freeing it."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from spillq._buffer.state import Log, NoRoom, SegmentState, State, TooLarge
from spillq._buffer.state.budget import PAGE, bytes_for
from spillq._buffer.worker.block_io import BlockIO, Turn
from spillq._buffer.worker.segment_reader import SegmentReader
from spillq._buffer.worker.store_updates import StoreUpdates
from spillq._errors import StoreError
from spillq._format.chunk import cost_of
from spillq._records import DropReason
from spillq._storage.frame import Effort
from spillq._storage.protocol import Block, Reserving, Usage

FILE_OVERHEAD = 6 * PAGE

_FOREVER_MS = 1 << 62
_LEAST_AHEAD, _MOST_AHEAD = 256 << 10, 16 << 20  # bytes reserved for pushes that have yet to come
_SECONDS_AHEAD = 3
_MOST_RECLAIMED = 4  # segments in one upkeep, so that commits are not late


class Space:
    def __init__(
        self, state: State, turn: Turn, io: BlockIO, reader: SegmentReader, updates: StoreUpdates
    ) -> None:
        self._state = state
        self._io = io
        self._reader = reader
        self._updates = updates
        self._turn = turn
        self._reserving = io.session if isinstance(io.session, Reserving) else None
        self._announced = 0  # the reservation as the store has it, which shrinks later than the budget's
        self._live_before: dict[SegmentState, int] = {}  # at the last look for room to reclaim
        self._unmeasured = 0  # bytes written since the disk was last measured

    def measure(self) -> None:
        self._apply(self._io.call(lambda session: session.usage()))

    def _apply(self, usage: Usage) -> None:
        self._unmeasured = 0
        with self._turn:
            self._state.budget.note_usage(usage, self._state.live.unwritten_cost)

    def announce(self, size: int) -> None:
        """Set the reservation, and measure what every process has at this moment."""
        if not (reserving := self._reserving):
            self.measure()
            return
        usage = self._io.call(lambda _: reserving.reserve(size))
        self._announced = size
        self._apply(usage)

    def reserve(self, cost: int = 0) -> bool:
        """Keep room for the unwritten entries, `cost` more, and if it can be had, the next seconds' pushes.

        A process announces first and looks afterwards, so that no two can count on the same room.
        """
        state, budget = self._state, self._state.budget
        needed = bytes_for(state.live.unwritten_cost + cost)
        if needed > budget.available:
            self.announce(self._announced)
        if not self._reserving or needed > budget.available:
            return needed <= budget.available
        self.announce(wanted := needed + max(self._ahead(needed), min(needed, self._spare(needed))))
        with self._turn:
            granted = int(min(wanted, budget.available, budget.free))
            budget.reserve(granted if granted >= needed else 0, state.live.unwritten_cost)
        if budget.reserved != wanted:
            self.announce(budget.reserved or 0)
        return granted >= needed

    def _spare(self, needed: int) -> int:
        """What may be reserved beyond the need, leaving most of the room to other processes."""
        budget = self._state.budget
        return min(max(int(min(budget.available, budget.free)) - needed, 0) // 4, _MOST_AHEAD)

    def _ahead(self, needed: int) -> int:
        expected = int(self._state.ledger.push_rate(self._state.now) * _SECONDS_AHEAD)
        return min(max(expected, _LEAST_AHEAD), self._spare(needed))

    def tend_reservation(self) -> None:
        """Keep ahead of the pushes, so that they need not wait, and give back what is not needed."""
        state, budget = self._state, self._state.budget
        if state.may_drop or not self._reserving:
            return
        with self._turn:
            needed = bytes_for(state.live.unwritten_cost)
            ahead, reserved = self._ahead(needed), budget.reserved or 0
            if reserved > 2 * needed + 4 * ahead:
                budget.reserve(reserved := needed + ahead)
        with suppress(StoreError):  # a push that needs the room asks again
            if ahead > PAGE and reserved < needed + ahead // 2 and not state.closing:
                self.reserve()
            elif self._announced - reserved > budget.kept_back // 4:
                self.announce(reserved)

    def make_room(self, size: int, victims: Sequence[Log] = (), *, urgent: bool = False) -> None:
        """Free disk space until `size` unreserved bytes fit, or raise NoRoom.

        It may evict from `victims`; where others have taken the room, only if the need is `urgent`.
        """
        budget = self._state.budget
        # Far from the limit, the last poll's figure will do; measuring gives up the GIL many times.
        self._unmeasured += size
        is_slight = 0 < self._unmeasured <= min(budget.unreserved // 64, budget.kept_back)
        if is_slight and not self._state.ownership.pools_segments:
            return
        if size <= budget.unreserved:
            self.measure()
        if size > budget.unreserved:
            self.announce(self._announced)  # nothing is evicted on a figure that may be stale
        while size > budget.unreserved:
            hopeless = size > budget.unreserved + budget.used
            spared = hopeless or (budget.is_squeezed and not urgent)
            if not self._free_something(() if spared else victims):
                raise (TooLarge if hopeless else NoRoom)(budget.why_full)
            self.measure()

    def _free_something(self, victims: Sequence[Log]) -> bool:
        """Cheapest loss first."""
        state = self._state
        with self._turn:
            self._updates.collect_drained(state.live)
            self._updates.collect_drained(state.dead)
        if self._delete_pending():
            return True
        freed = (
            (state.dead in victims and self._evict_oldest(state.dead))
            or self._compact(state.live, _is_sparse)
            or self.fold_journal()
            or (state.live in victims and self._evict_oldest(state.live))
        )
        self._delete_pending()
        return freed

    def _delete_pending(self) -> bool:
        """Return whether there was anything to delete. If that fails, evicting more would free nothing."""
        updates = self._updates
        any_gone = updates.would_free_room
        try:
            updates.apply()
        except StoreError:
            if updates.would_free_room:
                raise
        return any_gone

    def _evict_oldest(self, log: Log) -> bool:
        """Evict the lane's oldest segment of this kind, whichever process holds it."""
        own = log.disk.segments[0] if log.disk.segments else None
        before_ms = int((own.newest + self._state.follow_wall_clock()) * 1000) if own else _FOREVER_MS
        if own and self._state.ownership.pools_segments and not own.claimed:
            before_ms += 2  # stored times are rounded up, and what was handed over is older
        if self.trim(log, before_ms, DropReason.DISK_FULL):
            return True
        if own:
            self._reader.evict(log, own, DropReason.DISK_FULL)
        return own is not None

    def trim(self, log: Log, before_ms: int, reason: DropReason) -> bool:
        lost = self._io.call(lambda session: session.trim(dead=log.dead, before_ms=before_ms))
        if lost:
            with self._turn:
                self._state.segments.count_trimmed(log, lost, reason)
        return lost is not None

    def reclaim(self) -> None:
        """Give back the room of entries that have overtaken others, as when one partition is held up."""
        state, log, before = self._state, self._state.live, self._live_before
        with self._turn:
            overtaken = (it for it in log.disk.segments if it.marks.is_patchy and it is not log.growing)
            self._live_before = now = {it: it.live.entries for it in overtaken if _is_sparse(it)}
        at_rest = {segment for segment in now if now[segment] == before.get(segment)}
        for _ in range(min(len(at_rest), _MOST_RECLAIMED)):
            if state.jobs.asked or state.closing or state.exiting or state.jobs.error:
                break
            self._compact(log, lambda segment: segment in at_rest and _is_sparse(segment))

    def fold_journal(self, *, even_growing: bool = False) -> bool:
        """Rewrite a journal's many small blocks as full ones. Return whether there was one to try."""

        def is_due(segment: SegmentState) -> bool:
            is_finished = even_growing or segment not in (state.live.growing, state.dead.growing)
            return bool(segment.is_journal and is_finished and segment.live and not segment.compacted)

        state = self._state
        return self._compact(state.live, is_due) or self._compact(state.dead, is_due)

    def _compact(self, log: Log, is_worth_it: Callable[[SegmentState], bool]) -> bool:
        """Rewrite one segment in full blocks, without its settled entries."""
        state = self._state
        with self._turn:
            segment = next(filter(is_worth_it, log.disk.segments), None)
            if not segment:
                return False
            log.begin_compaction(segment)
            marks = segment.marks.copy()
            self._updates.collect_marks(log)
        with suppress(StoreError):  # eviction is the way out that needs no space
            self._updates.apply()  # first, or after a kill the removed entries would count as lost
            blocks: list[Block] = []
            for kept in self._io.read_unsettled(segment, marks):
                blocks += self._io.encode(segment.key, segment.key_id, kept, Effort.NORMAL)
            fits = not segment.is_journal or self._has_room_to_fold(segment, size_of(blocks) + FILE_OVERHEAD)
            if blocks and fits and not segment.damaged:  # what could not be read is set aside, never left out
                stored_bytes = self._io.call(lambda session: session.rewrite(segment.key, blocks))
                with self._turn:
                    state.segments.record_rewrite(log, segment, stored_bytes)
        return True

    def _has_room_to_fold(self, journal: SegmentState, size: int) -> bool:
        """Both forms exist for a moment. The new one may be a little larger only while room is plentiful."""
        budget = self._state.budget
        slack = journal.stored_bytes // 8 + FILE_OVERHEAD if 2 * budget.unreserved > budget.limit else 0
        return size <= min(journal.stored_bytes + slack, budget.unreserved + budget.kept_back)


def size_of(blocks: Sequence[Block]) -> int:
    """The most that they add to a segment."""
    return sum([len(block.data) + PAGE for block in blocks])


def _is_sparse(segment: SegmentState) -> bool:
    is_half_settled = 2 * cost_of(segment.live) < cost_of(segment.compacted or segment.total)
    return is_half_settled and segment.stored_bytes > 8 * PAGE
