"""The worker's writing: batches of blocks, and what each may cost in room."""

from contextlib import suppress

from spillq._buffer.state import Log, NoRoom, SegmentState, State, WriteReason
from spillq._buffer.state.budget import PAGE, cost_for
from spillq._buffer.worker.block_io import BlockIO, Turn
from spillq._buffer.worker.space import FILE_OVERHEAD, Space, size_of
from spillq._buffer.worker.store_updates import StoreUpdates
from spillq._errors import StoreError
from spillq._format.chunk import Chunk, cost_of
from spillq._storage.frame import Effort
from spillq._storage.protocol import Block, Journaling, OverLimit, Segment, SegmentKey

_COPY = WriteReason.COPY
_NO_LIMIT = 1 << 60
_FAR_BEHIND = 12 << 20  # bytes of memory that wait to be written
_MOST_SEGMENT_ENTRIES = 100_000  # these bound the work of reading, and the loss from evicting, one segment
_MOST_SEGMENT_WRITES = 2_000
_SMALL_COMMIT = 64 << 10  # memory cost up to which a copy goes to a journal
_LARGEST_JOURNAL = 1 << 20


class Writer:
    def __init__(self, state: State, turn: Turn, io: BlockIO, space: Space, updates: StoreUpdates) -> None:
        self._state = state
        self._io = io
        self._space = space
        self._updates = updates
        self._turn = turn
        self._writes = {False: 0, True: 0}  # to each log's growing segment
        self._journaling = io.session if isinstance(io.session, Journaling) else None

    def write_to(self, log: Log, end: int, reason: WriteReason) -> None:
        while log.written < end:
            self.write_batch(log, reason)

    def write_batch(self, log: Log, reason: WriteReason) -> None:
        state = self._state
        with self._turn:
            planned = log.begin_write(state.unwritten(log), state.budget.batch_cost)
            behind = state.jobs.is_outrun() or log.unwritten_cost > _FAR_BEHIND
        if planned:
            self._write(log, planned, reason, behind=behind)
            self._space.tend_reservation()

    def write_into_reservation(self) -> None:
        """Write all that was promised room at once, since that uses the reservation up."""
        state, log = self._state, self._state.live
        with self._turn:
            planned = log.begin_write(state.unwritten(log), _NO_LIMIT)
            reserved = state.budget.reserved or 0
            state.budget.reserve(0)
        try:
            if planned:
                self._write(log, planned, WriteReason.RESERVED, behind=False)
        except StoreError:
            with self._turn:
                state.budget.reserve(reserved)
            raise
        self._space.announce(0)

    def recopy(self, *, last_chance: bool) -> None:
        """Write the entries in memory that have no copy, as far as that evicts nothing.

        Until their last chance they leave the room that an eviction frees, or they would only be evicted
        again, and cut the newer entries into tiny segments.
        """
        state, log, budget = self._state, self._state.live, self._state.budget
        tried: set[int] = set()
        while True:
            with self._turn:
                spare = budget.unreserved - (0 if last_chance else 2 * budget.segment_bytes)
                room = cost_for(spare) - log.unwritten_cost
                if room <= 0:
                    return
                planned = log.begin_recopy(state.leased_chunks(), room, budget.batch_cost, tried)
                if not planned:
                    return
                tried.update(chunk.start for chunk in planned)
                cost = sum(chunk.cost for chunk in planned)
                if cost > room and not last_chance:
                    log.end_write(planned, None)
                    continue
                log.stop_growing()
            try:
                self._write(log, planned, WriteReason.RECOPY, behind=False)
            except StoreError:
                if cost <= budget.batch_cost:  # a large entry costs only itself
                    raise
            self.sync()
            self._space.measure()

    def _write(self, log: Log, planned: list[Chunk], reason: WriteReason, *, behind: bool) -> None:
        state = self._state
        record = None
        try:
            key = SegmentKey(state.run.id, log.dead, planned[0].start)
            journaling = self._journal_for(log, reason)
            effort = self._effort(log, is_journal=bool(journaling), behind=behind)
            blocks = self._io.encode(key, self._io.key_id, planned, effort, hurry=behind)
            size = size_of(blocks)
            while record is None:
                with suppress(OverLimit):  # another host took the room first
                    limit = self._find_room(log, planned, size + FILE_OVERHEAD, reason)
                    record = self._append(log, blocks, size, limit, journaling)
        finally:
            with self._turn:
                state.segments.record_write(log, planned, record)

    def _journal_for(self, log: Log, reason: WriteReason) -> Journaling | None:
        is_last = self._state.closing or self._state.exiting
        is_small = reason is _COPY and log.unwritten_cost <= _SMALL_COMMIT
        return self._journaling if is_small and not is_last else None

    def _effort(self, log: Log, *, is_journal: bool, behind: bool) -> Effort:
        if is_journal and log.unwritten_cost <= PAGE:
            return Effort.NONE  # it is compressed later, with its neighbours
        budget = self._state.budget
        return Effort.QUICK if behind and 2 * budget.used < budget.limit else Effort.NORMAL

    def _find_room(self, log: Log, planned: list[Chunk], size: int, reason: WriteReason) -> int | None:
        """Return the limit that the store is to check, or None for the whole reservation. Or raise NoRoom."""
        state, budget, space = self._state, self._state.budget, self._space
        moving = log.dead or bool(state.moves.requeued_to)
        if reason is WriteReason.RESERVED:
            return None
        if reason is WriteReason.RECOPY:
            space.make_room(size)
            return budget.limit
        if not (state.may_drop or moving):
            if (size := size - (budget.reserved or 0)) <= 0:
                return _NO_LIMIT
            size -= budget.kept_back  # marks may have taken what these entries were promised
        elif log.dead or (reason is WriteReason.FLUSH and budget.is_squeezed):
            size -= budget.kept_back // 2  # a few entries are not worth a segment
        try:
            space.make_room(size, self._victims(log, planned, reason), urgent=reason is not WriteReason.COPY)
        except NoRoom:
            if not moving:
                raise
            # The entries take room twice until a whole segment of them has moved.
            space.make_room(size - budget.kept_back // 2 - budget.segment_bytes)
            return budget.limit + budget.segment_bytes
        return budget.limit

    def _victims(self, log: Log, planned: list[Chunk], reason: WriteReason) -> tuple[Log, ...]:
        """What may be evicted for a write."""
        state = self._state
        if reason is WriteReason.COPY and state.moves.requeued_to:
            return ()
        if log.dead and state.moves.can_all_be_undone(planned):
            return ()
        return (state.dead, state.live) if state.may_drop and not log.dead else (state.dead,)

    def _can_grow(self, log: Log, segment: SegmentState, size: int) -> bool:
        most_bytes = self._state.budget.segment_bytes
        # What is kept back from the limit has to hold a journal's rewritten form.
        room = min(most_bytes // 2, _LARGEST_JOURNAL) if segment.is_journal else most_bytes
        return (
            not segment.gone
            and segment.end <= log.written
            and segment.stored_bytes + size <= room
            and segment.total.entries < _MOST_SEGMENT_ENTRIES
            and cost_of(segment.total) < 8 * most_bytes
            and self._writes[log.dead] < _MOST_SEGMENT_WRITES
        )

    def _append(
        self, log: Log, blocks: list[Block], size: int, limit: int | None, journaling: Journaling | None
    ) -> Segment:
        segment = log.growing
        is_suited = segment and (segment.is_journal or not journaling)
        onto = segment.key if segment and is_suited and self._can_grow(log, segment, size) else None
        if journaling and not onto and limit is not None:
            record = self._io.call(lambda _: journaling.begin_journal(blocks, dead=log.dead, limit=limit))
        else:
            record = self._io.call(lambda it: it.append(blocks, dead=log.dead, onto=onto, limit=limit))
        if record.key == onto:
            self._writes[log.dead] += 1
        else:
            self._writes[log.dead] = 0
            self._updates.pending.pop(record.key, None)  # it has replaced a lost segment of that name
        return record

    def sync(self) -> None:
        state = self._state
        self._io.call(lambda session: session.sync())
        with self._turn:
            state.live.note_synced()
            state.dead.note_synced()
