"""The order of the worker's writes: what has to be durable before what, and what to do when one fails."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress

from spillq._buffer.state import moves
from spillq._buffer.state.jobs import NoRoom, TooLarge, WriteReason
from spillq._buffer.state.state import State
from spillq._buffer.worker.segment_reader import SegmentReader, Turn
from spillq._buffer.worker.space import Space
from spillq._buffer.worker.standby import Standby
from spillq._buffer.worker.store_updates import StoreUpdates
from spillq._buffer.worker.writer import Writer
from spillq._errors import StoreError
from spillq._storage.protocol import SegmentGone


class Commits:
    def __init__(
        self,
        state: State,
        writer: Writer,
        space: Space,
        reader: SegmentReader,
        updates: StoreUpdates,
        standby: Standby | None,
        turn: Turn,
    ) -> None:
        self._state = state
        self._writer = writer
        self._space = space
        self._reader = reader
        self._updates = updates
        self._standby = standby
        self._turn = turn
        self.retry_at = -math.inf  # when a failing store is next written to unasked

    def _write(self, write: Callable[[], None], reason: WriteReason) -> None:
        """Write live entries. One that is too large for the disk does not hold up those behind it."""
        patient = True
        while True:
            try:
                self._write_or_retry(write)
                break
            except StoreError as error:
                state = self._state
                if state.budget.reserved and not (
                    state.shared or state.requeued_to or isinstance(error, NoRoom)
                ):
                    self._writer.write_into_reservation()
                    break
                # A copy that may not evict has to wait for the spill, which may.
                gives_up = (
                    (reason is not WriteReason.COPY or isinstance(error, TooLarge))
                    if isinstance(error, NoRoom)
                    else patient
                )
                if not (gives_up and self._pass_over_large_entry()):
                    raise
                patient = not state.shared  # each try may take a whole time-out
        self.retry_at = -math.inf
        if self._standby:
            self._standby.clear()

    def _write_or_retry(self, write: Callable[[], None]) -> None:
        """If a working store fails, look for what has changed and try once more."""
        try:
            write()
        except NoRoom:
            raise
        except StoreError as error:
            if (self._state.jobs.error or self._state.shared) and not isinstance(error, SegmentGone):
                raise
            self._reader.poll()
            write()

    def _pass_over_large_entry(self) -> bool:
        state, log = self._state, self._state.live
        with self._turn():
            first = next(log.unwritten(state.leased_unwritten(log)), None)
            large = first and state.budget.batch_cost < first.cost < log.unwritten_cost
            if not (first and large and (state.may_drop or state.closing)) or first.start < state.requeued_to:
                return False
            log.pass_over(first)
            return True

    def write_batch(self, reason: WriteReason) -> None:
        self._write(lambda: self._writer.write_batch(self._state.live, reason), reason)

    def write_ahead(self) -> None:
        """Prepare for a spill, or make the one that returning entries have made overdue."""
        state, limit = self._state, self._state.settings.max_memory_bytes
        overfull = state.memory_cost > limit
        self.write_batch(WriteReason.SPILL if overfull else WriteReason.COPY)
        if overfull and state.live.may_lack_copies:
            self.replace_lost_copies()
            with self._turn():
                end = min(state.live.spill_point(state.memory_cost - limit), state.live.written)
                state.spill(state.live, end, dropping=state.may_drop)
                if state.live.resident < end and (error := state.lack_of_copies()):
                    raise error

    def write_all(self, reason: WriteReason = WriteReason.COPY) -> None:
        state = self._state
        with self._turn():
            end = state.live.next_seq
        self._write(lambda: self._writer.write_to(state.live, end, reason), reason)

    def commit(self, reason: WriteReason = WriteReason.COPY) -> None:
        try:
            self.write_all(reason)
        finally:
            self.tidy(True, sync=True, reason=reason)

    def sync_written(self) -> None:
        self.tidy(True, sync=True)

    def replace_lost_copies(self, *, last_chance: bool = False) -> None:
        if self._state.live.may_lack_copies:
            with suppress(StoreError):  # the entries are still in memory, and the next poll tries again
                self.delete_drained()  # a lost segment's name is used again
                self._writer.recopy(last_chance=last_chance)
            with self._turn():
                if error := self._state.lack_of_copies():
                    self._state.warn_of_store(f"{error}. A kill would lose them")

    def flush(self, reason: WriteReason) -> None:
        try:
            self._reader.poll()
            self.delete_drained()  # first, since on a full disk the commit needs their room
        except StoreError:
            if self._state.shared:  # one time-out is enough
                raise
        try:
            self.commit(reason)
        finally:
            self.replace_lost_copies(last_chance=reason is WriteReason.FLUSH)
        if self._state.live.disk.dirty:  # the notes of entries that were written again
            self.sync_written()
        self.delete_drained()

    def tidy(self, marks: bool, *, sync: bool = False, reason: WriteReason = WriteReason.COPY) -> None:
        """Store what has left or moved."""
        with ExitStack() as last:  # whatever fails: a full disk must drain, and what was written be synced
            if sync or marks:
                last.callback(self._writer.sync)
            last.callback(self._store_updates, marks)
            if sync or (marks and self._state.moves):
                self._finish_moves(reason)

    def _store_updates(self, marks: bool) -> None:
        state, updates = self._state, self._updates
        if self._standby:
            self._standby.clear()
        with self._turn():
            for log in (state.live, state.dead):
                if len(log.disk.drained) > state.write_through or state.closing:
                    updates.collect_drained(log)
                if state.shared:
                    updates.collect_leaving(log)
                if marks:
                    updates.collect_marks(log)
        updates.apply()

    def _finish_moves(self, reason: WriteReason) -> None:
        """Make entries durable in the log that they moved to, and only then give up their old places."""
        state, requeued_to = self._state, -1
        with self._turn():
            begun, state.moved_since = list(state.moves), math.inf
            if not (begun or state.requeued_to or state.dead.unwritten_cost):
                return
        while requeued_to != state.requeued_to:  # a dead letter may be requeued before it is written
            requeued_to = state.requeued_to
            self._writer.write_to(state.live, requeued_to, reason)
            with self._turn():
                end = state.dead.next_seq
            self._write_dead_letters(end, reason)
        self._writer.sync()
        with self._turn():
            moves.finish(state, begun)
            if state.requeued_to == requeued_to:
                state.requeued_to = 0

    def _write_dead_letters(self, end: int, reason: WriteReason) -> None:
        """At the limit, the old places of those that are written make room for the next."""
        state, log = self._state, self._state.dead
        while True:
            try:
                return self._writer.write_to(log, end, reason)
            except StoreError:
                with self._turn():
                    written = [
                        it
                        for it in state.moves
                        if not it.source.dead and it.first + len(it.part) <= log.written
                    ]
                if not written or state.requeued_to:
                    raise
            self._writer.sync()
            with self._turn():
                moves.finish(state, () if state.requeued_to else written)
            self.delete_drained()

    def delete_drained(self) -> None:
        if self._standby:
            self._standby.clear()
        with self._turn():
            self._updates.collect_drained(self._state.live)
        self._updates.apply()
        self._space.measure()
