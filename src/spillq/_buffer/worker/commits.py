"""The order of the worker's writes: what has to be durable before what, and what to do when one fails."""

import math
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from spillq._buffer.state import NoRoom, State, TooLarge, WriteReason
from spillq._buffer.worker.block_io import Turn
from spillq._buffer.worker.segment_reader import SegmentReader
from spillq._buffer.worker.space import Space
from spillq._buffer.worker.standby import Standby
from spillq._buffer.worker.store_updates import StoreUpdates
from spillq._buffer.worker.writer import Writer
from spillq._errors import StoreError
from spillq._storage.protocol import SegmentGone


class Commits(Struct, eq=False):
    _state: State
    _turn: Turn
    _writer: Writer
    _space: Space
    _reader: SegmentReader
    _updates: StoreUpdates
    _standby: Standby | None
    retry_at: float = -math.inf  # when a failing store is next written to unasked

    def _write(self, write: Callable[[], None], reason: WriteReason) -> None:
        """Write live entries. One that is too large for the disk does not hold up those behind it."""
        state, is_remote, patient = self._state, self._state.ownership.is_remote, True
        while True:
            try:
                self._write_or_retry(write)
                break
            except NoRoom as error:
                # A copy that may not evict has to wait for the spill, which may.
                is_final = reason is not WriteReason.COPY or isinstance(error, TooLarge)
                if not (is_final and self._pass_over_large_entry()):
                    raise
            except StoreError:
                if state.budget.reserved and not (is_remote or state.moves.requeued_to):
                    self._writer.write_into_reservation()
                    break
                if not (patient and self._pass_over_large_entry()):
                    raise
            patient = not is_remote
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
            is_worth_it = not (self._state.jobs.error or self._state.ownership.is_remote)
            if not (is_worth_it or isinstance(error, SegmentGone)):
                raise
            self._reader.poll()
            self.replace_lost_copies()
            write()

    def _pass_over_large_entry(self) -> bool:
        state, log = self._state, self._state.live
        with self._turn:
            first = next(state.unwritten(log), None)
            large = first and state.budget.batch_cost < first.cost < log.unwritten_cost
            may_lose = state.may_drop or state.closing
            if not (first and large and may_lose) or first.start < state.moves.requeued_to:
                return False
            log.pass_over(first)
            return True

    def write_batch(self, reason: WriteReason) -> None:
        self._write(lambda: self._writer.write_batch(self._state.live, reason), reason)

    def write_ahead(self) -> None:
        """Prepare for a spill, or make the one that returning entries have made overdue."""
        state, limit = self._state, self._state.settings.max_memory_bytes
        overfull = state.live.memory.cost > limit
        self.write_batch(WriteReason.SPILL if overfull else WriteReason.COPY)
        if overfull and state.live.may_lack_copies:
            self.replace_lost_copies()
            with self._turn:
                end = min(state.live.spill_point(state.live.memory.cost - limit), state.live.written)
                state.spill(state.live, end, dropping=state.may_drop)
                if state.live.resident < end and (error := state.lack_of_copies()):
                    raise error

    def write_all(self, reason: WriteReason = WriteReason.COPY) -> None:
        state, end = self._state, self._state.live.next_seq  # the turn that began this has counted all pushes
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
            with self._turn:
                if error := self._state.lack_of_copies():
                    warning = f"{error}. A kill would lose them"
                    self._state.outbox.warn_sparingly("store", warning, self._state.now)

    def flush(self, reason: WriteReason) -> None:
        try:
            self._reader.poll()
            self.delete_drained()  # first, since on a full disk the commit needs their room
        except StoreError:
            if self._state.ownership.is_remote:
                raise
        self.replace_lost_copies()  # before newer entries, since a server hands them out in that order
        try:
            self.commit(reason)
        finally:
            self.replace_lost_copies(last_chance=reason is WriteReason.FLUSH)
        if self._state.live.disk.dirty:  # the retry states of entries that were written again
            self.sync_written()
        self.delete_drained()
        while (self._state.closing or self._state.exiting) and self._space.fold_journal(even_growing=True):
            pass

    def tidy(self, marks: bool, *, sync: bool = False, reason: WriteReason = WriteReason.COPY) -> None:
        """Store what has left or moved."""
        try:
            if sync or (marks and self._state.moves.begun):
                self._finish_moves(reason)
        finally:  # whatever fails: a full disk must drain, and what was written be synced
            try:
                self._store_updates(marks)
            finally:
                if sync or marks:
                    self._writer.sync()

    def _store_updates(self, marks: bool) -> None:
        state, updates = self._state, self._updates
        if self._standby:
            self._standby.clear()
        with self._turn:
            for log in (state.live, state.dead):
                if len(log.disk.drained) > state.write_through or state.closing:
                    updates.collect_drained(log)
                for segment in state.ownership.unused(log):
                    updates.hand_over(log, segment)
                if marks:
                    updates.collect_marks(log)
        updates.apply()

    def _finish_moves(self, reason: WriteReason) -> None:
        """Make entries durable in the log that they moved to, and only then give up their old places."""
        state, requeued_to = self._state, -1
        moves = state.moves
        if not (
            moves.begun or moves.requeued_to or state.dead.unwritten_cost or moves.unwritten_since < math.inf
        ):
            return
        with self._turn:
            begun = moves.begin_writing()
        while requeued_to != state.moves.requeued_to:  # a dead letter may be requeued before it is written
            requeued_to = state.moves.requeued_to
            self._writer.write_to(state.live, requeued_to, reason)
            with self._turn:
                end = state.dead.next_seq
            self._write_dead_letters(end, reason)
        self._writer.sync()
        with self._turn:
            state.moves.finish(begun, requeued_to)

    def _write_dead_letters(self, end: int, reason: WriteReason) -> None:
        """At the limit, the old places of those that are written make room for the next."""
        state, log = self._state, self._state.dead
        while True:
            try:
                return self._writer.write_to(log, end, reason)
            except StoreError:
                with self._turn:
                    written = [it for it in state.moves.begun if not it.source.dead and it.end <= log.written]
                if not written or state.moves.requeued_to:
                    raise
            self._writer.sync()
            with self._turn:
                state.moves.finish(() if state.moves.requeued_to else written)
            self.delete_drained()

    def delete_drained(self) -> None:
        if self._standby:
            self._standby.clear()
        with self._turn:
            self._updates.collect_drained(self._state.live)
        self._updates.apply()
        self._space.measure()
