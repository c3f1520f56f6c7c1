"""Keeping `sync_interval` against a kill when the worker is late.

The worker may be waiting for an fsync, or for the GIL, which beside busy threads it does at every system
call. So a second thread puts the overdue entries in a late file, with three system calls and no fsync.
"""

import math
from collections.abc import Callable
from contextlib import suppress

from spillq._buffer.state import Log, State
from spillq._buffer.worker.block_io import BlockIO, Turn, group_into_blocks
from spillq._format.blocks import encode_block
from spillq._format.chunk import Chunk
from spillq._format.grouping import clusters_of, interleave
from spillq._platform.threads import real_lock
from spillq._platform.waking import ThreadWaker
from spillq._storage.frame import Effort
from spillq._storage.protocol import KeepingLate, SegmentKey

_SHORTEST_WAIT, _LONGEST_WAIT = 0.005, 3600.0
_GRACE = 0.2  # the share of the time allowed for a write after which the worker counts as late


class Standby:
    def __init__(self, state: State, turn: Turn, io: BlockIO, session: KeepingLate) -> None:
        self._state = state
        self._io = io
        self._session = session
        self._turn = turn
        self._delay = state.write_delay + _GRACE * ((state.settings.sync_interval or 0) - state.write_delay)
        self.wake = ThreadWaker(real_lock())
        self._lock = real_lock()  # from planning a file to having written it
        self._files: dict[SegmentKey, int] = {}  # each with the end of its entries

    def serve(
        self, is_idle: Callable[[], bool], is_over: Callable[[], bool], wake_worker: Callable[[], None]
    ) -> None:
        """The thread's life, in real time whatever the buffer's clock. `wake` ends its idleness."""
        self.wake.wait(-1)
        while not is_over():
            idle, seconds = is_idle(), self._step()
            if self._state.jobs.wants_worker:  # by something that fell due in its turn
                wake_worker()
            wait = min(max(min(seconds, self._state.write_delay), _SHORTEST_WAIT), _LONGEST_WAIT)
            self.wake.wait(-1 if idle and seconds == math.inf else wait)

    def _step(self) -> float:
        """Keep what is overdue. Return the seconds until the next look, or infinity if nothing waits."""
        state = self._state
        with self._lock:
            with self._turn:
                waits = [(log, self._due_at(log) - state.now) for log in (state.live, state.dead)]
                plans = [(log, self._plan(log)) for log, wait in waits if wait <= 0]
            for log, groups in plans:
                with suppress(Exception):  # the worker meets a failing disk too, and reports it
                    self._write(log, groups)
        return min(wait if wait > 0 else self._delay for _, wait in waits)

    def _waiting(self, log: Log) -> list[Chunk]:
        start = max((end for key, end in self._files.items() if key.dead == log.dead), default=0)
        unwritten = self._state.unwritten(log) if log.unwritten_cost else ()
        return [chunk for chunk in unwritten if chunk.start >= start]

    def _due_at(self, log: Log) -> float:
        waiting = self._waiting(log)
        return waiting[0].oldest + self._delay if waiting else math.inf

    def _plan(self, log: Log) -> list[list[Chunk]]:
        state, budget, waiting = self._state, self._state.budget, self._waiting(log)
        failing = state.jobs.error and state.jobs.busy_since == math.inf
        if failing or sum(chunk.cost for chunk in waiting) > budget.unreserved + budget.kept_back // 2:
            return []
        # A block must lie wholly before or after the end of the segments, wherever a kill leaves that.
        copies = [copy for cluster in clusters_of(waiting) for copy in interleave(cluster)]
        sides = [[it for it in copies if (it.start < log.writing_to) is side] for side in (True, False)]
        groups = [list(group) for side in sides for group in group_into_blocks(side, budget.block_cost)]
        for group in groups:
            log.note_late_block(group[0].start, group[-1].end)
        self._files[SegmentKey(state.run.id, log.dead, copies[0].start)] = copies[-1].end
        budget.charge(sum(chunk.cost for chunk in waiting))
        return groups

    def _write(self, log: Log, groups: list[list[Chunk]]) -> None:
        if groups:
            key = SegmentKey(self._state.run.id, log.dead, groups[0][0].start)
            epoch, cipher = self._state.follow_wall_clock(), self._io.cipher_for(self._io.key_id)
            blocks = [encode_block(key, group, epoch, Effort.NONE, cipher) for group in groups]
            self._session.write_late(key, blocks)

    def clear(self) -> None:
        """Remove the files whose entries have all been written or have left. The worker calls it."""
        state = self._state
        for key, end in list(self._files.items()):
            log = state.dead if key.dead else state.live
            with self._lock:
                with self._turn:
                    if (first := next(state.unwritten(log), None)) and first.start < end:
                        continue
                self._io.call(lambda _, key=key: self._session.remove_late(key))  # type: ignore[misc]
                with self._turn:
                    log.forget_late_blocks(key.first, end)
                del self._files[key]
