"""The worker's loop: callers' jobs, and its own chores. It plans under the lock, and does I/O outside it."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from spillq._buffer.state import NoRoom, State, Task
from spillq._buffer.state.budget import bytes_for
from spillq._buffer.state.stats import take_report
from spillq._buffer.worker.block_io import BlockIO, Turn
from spillq._buffer.worker.commits import Commits
from spillq._buffer.worker.merger import Merger
from spillq._buffer.worker.segment_reader import SegmentReader
from spillq._buffer.worker.space import Space
from spillq._buffer.worker.standby import Standby
from spillq._buffer.worker.store_updates import StoreUpdates
from spillq._buffer.worker.tally import Tally
from spillq._buffer.worker.writer import Writer
from spillq._errors import StoreError
from spillq._records import DropReason
from spillq._storage.cipher import Cipher
from spillq._storage.protocol import KeepingLate, Reserving, StoreSession

_RETRY = 1.0  # seconds between a failing store's unasked tries
_MOST_FOLDED = 8  # journals in one upkeep, which is more than writing through can fill


class Worker:
    def __init__(self, state: State, turn: Turn, session: StoreSession, cipher: Cipher | None) -> None:
        self._state = state
        self._turn = turn
        self._io = io = BlockIO(state, turn, session, cipher)
        self._tally = Tally(state, turn, io)
        self._updates = updates = StoreUpdates(state, turn, io, self._tally)
        self._reader = reader = SegmentReader(state, turn, io, updates)
        self._space = space = Space(state, turn, io, reader, updates)
        self._merger = Merger(state, turn, io, reader)
        self.standby = None
        if state.settings.sync_interval and isinstance(session, KeepingLate):
            self.standby = Standby(state, turn, io, session)
        writer = Writer(state, turn, io, space, updates)
        self._commits = Commits(state, turn, writer, space, reader, updates, self.standby)
        self._tasks: dict[Task, Callable[..., Any]] = {
            Task.WRITE: self._commits.write_batch,
            Task.RECOPY: self._commits.replace_lost_copies,
            Task.COMMIT: self._commits.commit,
            Task.SYNC_SETTLED: self._commits.sync_written,
            Task.FLUSH: self._commits.flush,
            Task.RESERVE: self._reserve,
            Task.MEASURE: self._space.measure,
            Task.LOAD: self._reader.load,
            Task.READ: self._reader.read,
            Task.CLAIM: self._reader.claim,
            Task.KEYS: self._reader.index_keys,
            Task.ORIGINS: self._reader.index_origins,
            Task.PURGE: self._reader.purge,
            Task.TALLY: self._tally.collect,
            Task.CLOSE: self.close,
        }
        self.opened = self.stopped = self._has_seen_exit = False
        self.recheck_at = math.inf  # when to look again at what users have done since the last look
        self._poll_at = -math.inf
        self._failed: Callable[..., Any] | None = None  # what `jobs.error` came from
        if not state.may_drop and isinstance(session, Reserving):
            state.budget.reserve(0)

    def recheck_soon(self) -> None:
        """Users have been at work since the last look."""
        self.recheck_at = min(self.recheck_at, self._state.now + self._state.write_delay)

    def open(self) -> None:
        self._io.call(lambda session: session.open(self._state.run.id, self._io.key_id))
        self.opened = True

    def recover(self) -> None:
        """Open, and adopt what earlier runs left."""
        try:
            self.open()
            self._reader.claim(False)
            self._space.measure()
            self._merger.merge_some()  # here too, since a short job may end before the first upkeep does
            self._reader.poll()
            self._space.tend_reservation()
        finally:
            self._state.jobs.note_busy(False)

    def step(self) -> float:
        """Do what there is to do, and return when to step again."""
        jobs = self._state.jobs
        with self._turn:
            round_ = jobs.begin_round()
            begun = next(round_, None)
        while begun:
            (task, *arguments), job = begun
            result, error = self._attempt(self._tasks[task], *arguments)
            with self._turn:
                jobs.complete(job, result, error)
                begun = next(round_, None)
        return math.inf if self.stopped else self._do_chores()

    def _do_chores(self) -> float:
        state = self._state
        with self._turn:
            now = state.now
            looking = now >= self.recheck_at
            if looking:
                self.recheck_at = math.inf
            may_write = now >= self._commits.retry_at
            commit = may_write and now >= self._commit_at()
            ahead = may_write and state.should_write_ahead()
            marks = may_write and (looking or bool(self._updates.pending))
            # Writing through would otherwise make and delete a file for each entry.
            drained = len(state.live.disk.drained) > state.write_through or bool(state.dead.disk.drained)
            tidy = marks or (may_write and (drained or state.ownership.pools_segments))
            if not (commit or ahead or tidy or state.exiting or now >= self._poll_at):
                return self._next_step_at()
        if commit:
            never_copies = state.settings.sync_interval is None
            self._attempt(self._commits.sync_written if never_copies else self._commits.commit)
        if state.exiting and not self._has_seen_exit:  # a poll could find a loss that nobody lives to report
            self._has_seen_exit, self._poll_at = True, now + self._io.session.poll_interval
        if now >= self._poll_at:
            self._poll_at = now + self._io.session.poll_interval
            self._attempt(self._upkeep)
        if ahead and (not commit or state.live.memory.cost > state.settings.max_memory_bytes):
            self._attempt(self._commits.write_ahead)
        if tidy:
            self._attempt(self._commits.tidy, marks)
        with self._turn:
            return self._next_step_at()

    def _next_step_at(self) -> float:
        state = self._state
        write_at = state.now if state.should_write_ahead() else self._commit_at()
        return min(max(write_at, self._commits.retry_at), self._poll_at, self.recheck_at, state.next_due())

    def _commit_at(self) -> float:
        """When the oldest entry that is not durable has to be made so."""
        state = self._state
        oldest = min(state.live.unsynced_since, state.dead.unsynced_since, state.moves.unwritten_since)
        for log in (state.dead,) if state.settings.sync_interval is None else (state.dead, state.live):
            if log.unwritten_cost and (chunk := next(state.unwritten(log), None)):
                oldest = min(oldest, chunk.oldest)
        return oldest + state.write_delay

    def _attempt(self, action: Callable[..., Any], *arguments: object) -> tuple[Any, StoreError | None]:
        state, jobs = self._state, self._state.jobs
        if self.stopped:
            return None, StoreError("the buffer is closed")
        jobs.note_busy(True)
        is_remote = state.ownership.is_remote  # then only a write or a poll shows that it works again
        try:
            if not self.opened and action != self.close:
                self.open()
                self._space.measure()
            result = action(*arguments)
            if self._failed and action in (self._failed, self._commits.flush) and not is_remote:
                with self._turn:
                    self._failed = None
                    jobs.note_recovery()
            return result, None
        except Exception as cause:
            error = cause if isinstance(cause, StoreError) else StoreError(f"unexpected {cause!r}")
            if action == self._reserve and isinstance(error, NoRoom):  # a limit, and not a fault
                return None, error
            with self._turn:
                if is_remote:
                    state.budget.stop_reserving()  # pushes go on in memory while a server is down
                reading = is_remote or action in (self._reader.load, self._reader.read)
                jobs.note_failure(error, reading=reading)
                self._failed, self._commits.retry_at = action, state.now + _RETRY
                state.outbox.warn_of_failure(error, state.now)
            return None, error
        finally:
            jobs.note_busy(False)

    def _reserve(self, cost: int) -> None:
        """Reserve room for a push, or raise NoRoom."""
        state, space = self._state, self._space
        if space.reserve(cost):
            return
        # Entries take less room than they had reserved.
        self._commits.write_all()
        if space.reserve(cost):
            return
        if not (state.ownership.pools_segments or state.ownership.is_consuming) and self._reader.poll():
            self._hand_over(out_of_room=True)
        space.make_room(bytes_for(cost) - (state.budget.reserved or 0), (state.dead,))
        if not space.reserve(cost):
            raise NoRoom(state.budget.why_full)

    def _hand_over(self, *, out_of_room: bool) -> None:
        with self._turn:
            with_own = out_of_room or self._state.ownership.should_hand_over_own()
        # First, so that nothing is left to fail halfway.
        (self._commits.commit if with_own else self._commits.sync_written)()
        with self._turn:
            self._updates.collect_for_consumer(with_own=with_own)
        self._updates.apply()

    def _upkeep(self) -> None:
        state, ownership = self._state, self._state.ownership
        if self._reader.poll():
            self._hand_over(out_of_room=False)
        elif ownership.claimable and ownership.is_consuming and not ownership.pools_segments:
            self._reader.claim(False)
        self._tally.collect()
        if state.settings.max_age is not None:
            self._reader.expire()
            cutoff_ms = int((state.cutoff + state.follow_wall_clock()) * 1000)
            for log in (state.live, state.dead) if ownership.pools_segments else ():
                while self._space.trim(log, cutoff_ms, DropReason.EXPIRED):
                    pass
        self._commits.replace_lost_copies()
        if state.live.disk.dirty or state.dead.disk.dirty or state.moves.begun:
            self.recheck_soon()
        self._commits.delete_drained()  # which leaves no update pending
        self._merger.merge_some()
        for _ in range(_MOST_FOLDED):
            if state.exiting or state.jobs.error or not self._space.fold_journal():
                break
        self._space.reclaim()
        self._space.tend_reservation()
        with self._turn:
            state.budget.lower_ceiling()
            state.segments.forget_ended_runs()
            needs_store = state.live.unwritten_cost or state.dead.unwritten_cost or state.live.disk.unloaded
            if ownership.is_remote or not needs_store:
                state.jobs.note_recovery()
        self._publish()

    def _publish(self) -> None:
        if self._state.outbox.is_report_stale:
            with self._turn:
                report = take_report(self._state)
            with suppress(StoreError):  # it is only news
                self._io.call(lambda session: session.publish(report))

    def close(self) -> None:
        try:
            if self.opened and self._state.closing:
                self._tally.save()
                self._publish()
        finally:
            self.stopped = True
            self._io.call(lambda session: session.close())
