"""The only caller of the store. It plans under the lock, does I/O outside it, and applies under it."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from spillq._buffer.archive import Archive
from spillq._buffer.orders import Task
from spillq._buffer.report import encode_report
from spillq._buffer.shelves import Shelves, Turn
from spillq._buffer.state import State
from spillq._buffer.updates import Updates
from spillq._buffer.writer import NoRoom, Writer
from spillq._errors import StoreError
from spillq._records import DropReason
from spillq._storage.cipher import Cipher
from spillq._storage.protocol import SegmentGone, StoreSession

_RETRY = 1.0  # seconds between a failing store's unasked tries
_ERROR_WARNING_INTERVAL = 60.0


class Worker:
    def __init__(self, state: State, session: StoreSession, cipher: Cipher | None, turn: Turn) -> None:
        self._state = state
        self._turn = turn
        self._archive = Archive(session, cipher, state.orders)
        self._updates = Updates(state, self._archive)
        self._shelves = Shelves(state, self._archive, self._updates, turn)
        self._writer = Writer(state, self._archive, self._shelves, self._updates, turn)
        self._tasks: dict[Task, Callable[..., Any]] = {
            Task.WRITE: lambda: self._write(lambda: self._writer.write_batch(state.live)),
            Task.COMMIT: self._commit,
            Task.FLUSH: self._flush,
            Task.ROOM: self._make_room,
            Task.LOAD: self._shelves.load,
            Task.READ: self._shelves.read,
            Task.CLAIM: self._shelves.claim,
            Task.KEYS: self._shelves.index_keys,
            Task.CLOSE: self.close,
        }
        self.opened = self.stopped = False
        self.look_at = math.inf  # when to look again at what users have done since the last look
        self._poll_at = self._retry_at = self._warn_at = -math.inf
        self._failed: Callable[..., Any] | None = None  # what `orders.error` came from
        state.shared = session.shared

    def open(self) -> None:
        state = self._state
        self._archive.call(lambda session: session.open(state.run.id, self._archive.key_id))
        self.opened = True
        self._writer.measure()

    def recover(self) -> None:
        """Open, and adopt what earlier runs left."""
        try:
            self.open()
            self._shelves.claim(False)
            self._poll()
        finally:
            self._state.orders.busy_since = math.inf

    def step(self) -> float:
        """Do what there is to do, and return when to step again."""
        state, orders = self._state, self._state.orders
        with self._turn():
            orders.kick = False
            asked = list(orders.jobs)
        for order in asked:
            with self._turn():
                job = orders.jobs.pop(order)
            result, error = self._attempt(self._tasks[order[0]], *order[1:])
            with self._turn():
                job.done, job.result, job.error = True, result, error
                state.changed = True
        if self.stopped:
            return math.inf
        return self._do_chores()

    def _do_chores(self) -> float:
        state = self._state
        with self._turn():
            now = state.now
            looking = now >= self.look_at
            if looking:
                self.look_at = math.inf
            may_write = now >= self._retry_at
            commit = may_write and now >= self._commit_at()
            ahead = may_write and state.should_write_ahead()
            marks = may_write and (looking or bool(self._updates.pending))
            # Writing through would otherwise make and delete a file for each entry.
            drained = len(state.live.disk.drained) > state.write_through or bool(state.dead.disk.drained)
            tidy = marks or (may_write and (drained or state.shared))
        if now >= self._poll_at:
            self._poll_at = now + self._archive.session.poll_interval
            self._attempt(self._upkeep)
        if commit:  # also after a poll, which may be so slow that the next is always due
            self._attempt(self._commit if state.settings.sync_interval is not None else self._sync_written)
        elif ahead:
            self._attempt(self._tasks[Task.WRITE])
        if tidy:
            self._attempt(self._tidy, marks)
        with self._turn():
            write_at = state.now if state.should_write_ahead() else self._commit_at()
            return min(max(write_at, self._retry_at), self._poll_at, self.look_at, state.next_due())

    def _commit_at(self) -> float:
        """When the oldest entry that is not durable has to be made so."""
        state = self._state
        oldest = min(state.live.unsynced_since, state.dead.unsynced_since)
        for log in (state.dead,) if state.settings.sync_interval is None else (state.dead, state.live):
            if log.unwritten_cost and (chunk := next(log.unwritten(state.leased_unwritten(log)), None)):
                oldest = min(oldest, chunk.oldest)
        return oldest + state.write_delay

    def _attempt(self, action: Callable[..., Any], *arguments: object) -> tuple[Any, StoreError | None]:
        state, orders = self._state, self._state.orders
        if self.stopped:
            return None, StoreError("the buffer is closed")
        orders.busy_since = time.monotonic()
        try:
            if not self.opened and action != self.close:
                self.open()
            result = action(*arguments)
            if self._failed and action in (self._failed, self._flush) and not state.shared:
                self._failed = orders.error = None
            return result, None
        except Exception as cause:
            error = cause if isinstance(cause, StoreError) else StoreError(f"unexpected {cause!r}")
            with self._turn():
                orders.failed(error, time.monotonic() - orders.busy_since)
                self._failed, self._retry_at = action, state.now + _RETRY
                state.report_changed = True
                if state.now >= self._warn_at:
                    self._warn_at = state.now + _ERROR_WARNING_INTERVAL
                    state.warnings.append(f"the store is failing, and will be tried again: {error}")
            return None, error
        finally:
            orders.busy_since = math.inf

    def _write(self, write: Callable[[], None]) -> None:
        """Write; if a working store fails, look for what has changed and try once more."""
        try:
            write()
        except NoRoom:
            raise
        except StoreError as error:
            if (self._state.orders.error or self._state.shared) and not isinstance(error, SegmentGone):
                raise
            self._poll()
            write()
        self._retry_at = -math.inf

    def _commit(self) -> None:
        state = self._state
        with self._turn():
            end = state.live.next_seq
        try:
            self._write(lambda: self._writer.write_to(state.live, end))
        finally:
            self._sync_written()

    def _sync_written(self) -> None:
        self._tidy(True, sync=True)

    def _replace_lost_copies(self) -> None:
        if self._state.live.has_lost_copies and not self._state.shared:
            with suppress(StoreError):  # the entries are still in memory, and the next poll tries again
                self._delete_drained()  # a lost segment's name is used again
                self._writer.recopy()

    def _flush(self) -> None:
        self._poll()
        self._replace_lost_copies()
        self._commit()
        self._delete_drained()

    def _tidy(self, marks: bool, *, sync: bool = False, adopted: bool = False) -> None:
        """Store what has left. An entry that moved between the logs is made durable in its new one first."""
        state, updates = self._state, self._updates
        with self._turn():
            for log in (state.live, state.dead):
                if len(log.disk.drained) > state.write_through or state.closing:
                    updates.collect_drained(log)
                if state.shared or adopted:
                    updates.collect_leaving(log, adopted=adopted)
                if marks:
                    updates.collect_marks(log)
            moved = not self._are_moves_durable()
        with ExitStack() as last:  # whatever fails: a full disk must drain, and what was written be synced
            if sync or marks:
                last.callback(self._writer.sync)
            last.callback(updates.apply)
            if moved and (sync or updates.pending):
                self._write_moved()

    def _are_moves_durable(self) -> bool:
        state = self._state
        return not (state.requeued_to or state.dead.unwritten_cost or state.dead.unsynced_since < math.inf)

    def _write_moved(self) -> None:
        state, requeued_to = self._state, -1
        while requeued_to != state.requeued_to:  # a dead letter may be requeued before it is written
            requeued_to = state.requeued_to
            self._writer.write_to(state.live, requeued_to)
            with self._turn():
                end = state.dead.next_seq
            try:
                self._writer.write_to(state.dead, end)
            except NoRoom:
                with self._turn():  # dead letters never displace live entries
                    state.evict_from_memory(state.dead, end, DropReason.DISK_FULL)
        self._writer.sync()
        with self._turn():
            if state.requeued_to == requeued_to:
                state.requeued_to = 0

    def _delete_drained(self) -> None:
        state = self._state
        with self._turn():
            if self._are_moves_durable():
                self._updates.collect_drained(state.live)
        self._updates.apply()
        self._writer.measure()

    def _make_room(self, cost: int) -> None:
        state = self._state
        with suppress(NoRoom):
            self._writer.write_to(state.live, state.live.next_seq)
            self._writer.make_room(state.budget.bytes_for(cost), evict_live=False)

    def _poll(self) -> bool:
        """Learn what others have done. Return whether one of them should have what was adopted."""
        state = self._state
        consuming = state.consumed_at is not None
        news = self._archive.call(lambda session: session.poll(consuming=consuming))
        with self._turn():
            state.warnings += news.warnings
            if news.claimable and not state.claimable:
                state.claimable = state.changed = True
            for log in (state.live, state.dead) if news.lost else ():
                for held in [held for held in log.disk.segments if held.key in news.lost]:
                    self._shelves.lose(log, held, news.lost[held.key])
        return news.wanted and not consuming

    def _upkeep(self) -> None:
        state = self._state
        wanted = self._poll()
        if wanted:
            self._tidy(False, adopted=True)
        elif state.claimable and state.consumed_at is not None and not state.shared:
            self._shelves.claim(False)
        if state.settings.max_age is not None:
            self._shelves.expire()
            cutoff_ms = int((state.cutoff + state.follow_wall_clock()) * 1000)
            for log in (state.live, state.dead) if state.shared else ():
                while self._writer.trim(log, cutoff_ms, DropReason.EXPIRED):
                    pass
        self._replace_lost_copies()
        if state.live.disk.dirty or state.dead.disk.dirty:
            self.look_at = min(self.look_at, state.now + state.write_delay)
        self._delete_drained()
        if not (state.live.unwritten_cost or state.live.disk.stored) or state.shared:
            state.orders.error = None
        self._publish()

    def _publish(self) -> None:
        state = self._state
        if state.report_changed:
            with self._turn():
                state.report_changed = False
                report = encode_report(state)
            with suppress(StoreError):  # it is only news
                self._archive.call(lambda session: session.publish(report))

    def close(self) -> None:
        try:
            if self.opened and self._state.closing:
                self._publish()
        finally:
            self.stopped = True
            self._archive.call(lambda session: session.close())
