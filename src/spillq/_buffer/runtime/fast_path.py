"""The fast path in and out.

A full turn costs several microseconds. So a push or pop ends its turn by opening the fast path: limits within
which the next ones need only take the lock and touch a list. The next turn closes it and does their
bookkeeping in bulk, before anything can read the state.
"""

import math
import time
from collections.abc import Callable

from spillq._buffer.operations.admission import mode_of, room_of
from spillq._buffer.state import Outcome, State
from spillq._buffer.state.keys import KeyIndex
from spillq._format.chunk import Chunk, Meta
from spillq._platform.threads import RLock

_TIME_STEP = 0.001  # pushes in one opening share a time stamp, so it lasts no longer than this
_POLITE_TRIES = 50
_SHUT: dict[str, tuple[Chunk, ...]] = {"memory_first": (), "oldest_first": ()}


class FastPath:
    def reset(self, state: State) -> None:
        # Re-entrant, so that a signal handler or finalizer that interrupts a turn is noticed, not hung.
        self.lock = RLock()
        self.run, self.run_id = state.run, state.run.id
        self.keys: KeyIndex | None = None  # None while a key cannot be checked without reading the disk
        self.is_open = False
        self.room = -1  # memory cost that fast pushes may still add
        self.until = self.opened_at = state.now
        self.next_seq = 0
        self.payloads: list[bytes] = []
        self.metas: list[Meta | None] = []
        self.fronts = _SHUT  # for each order, the chunks that fast pops take from, in turn
        self.fronts_until = math.inf
        self._open_fronts: list[Chunk] = []

    def locked[*Ts, T](self, action: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Call with the lock held. An interrupt as `with` begins could leave it held."""
        lock = self.lock
        try:
            if not lock.acquire(False):
                self.wait_for_lock()
            return action(*arguments)
        finally:
            try:  # noqa: SIM105 - contextlib.suppress is a call, where an interrupt could land
                lock.release()
            except RuntimeError:
                pass  # interrupted while waiting for it

    def wait_for_lock(self) -> bool:
        """Take the lock after finding it busy.

        A thread that blocks on a lock is handed it before it has the GIL, so the next one blocks too, and
        from then on every call costs a thread switch. Stepping aside for the holder avoids that convoy.
        """
        for _ in range(_POLITE_TRIES):
            time.sleep(0)
            if self.lock.acquire(False):
                return True
        return bool(self.lock.acquire())

    def pending(self, state: State) -> int:
        """Under the lock, the number of pending entries, with the fast calls that are not yet counted."""
        tail = state.live.memory.tail
        pushed = len(tail.payloads) - tail.low - tail.entries
        popped = sum(chunk.cursor - chunk.low for chunk in self._open_fronts)
        return state.pending + pushed - popped

    def close(self, state: State) -> None:
        self.room, self.fronts = -1, _SHUT
        log = state.live
        tail = log.memory.tail
        if len(tail.payloads) > tail.low + tail.entries:
            state.ledger.count_pushed(*log.count_appended(self.opened_at), self.opened_at)
        while self._open_fronts:
            chunk = self._open_fronts.pop()
            if chunk.cursor > chunk.low:
                state.evict(log, chunk.slice(chunk.start, chunk.seq_at(chunk.cursor)), Outcome.CONSUMED)
        self.is_open = False

    def open(self, state: State) -> None:
        if state.write_through or state.closing or state.late_pushes:
            return
        self.is_open = True
        memory = state.live.memory
        if memory.tail_intake >= state.budget.block_cost:
            memory.close_tail()
        if not state.ledger.unreported:
            self._open_for_pushes(state)
        if state.ownership.consumed_at is not None:
            self._open_for_pops(state)

    def _open_for_pushes(self, state: State) -> None:
        memory, tail = state.live.memory, state.live.memory.tail
        room = min(room_of(state, mode_of(state)).cost, state.budget.block_cost - memory.tail_intake)
        self.keys = None if state.segments.unindexed else state.keys
        self.payloads, self.metas, self.next_seq = tail.payloads, tail.metas, tail.end
        self.opened_at, self.until = state.now, state.now + _TIME_STEP
        self.room = room

    def _open_for_pops(self, state: State) -> None:
        memory, disk = state.live.memory, state.live.disk.front()
        near = memory.ready.chunks[0] if memory.ready.chunks else memory.tail
        far = (disk,) if isinstance(disk, Chunk) else ()
        unclaimed = state.ownership.may_miss_older
        if unclaimed and far:
            segment = state.live.disk.find(far[0].run, far[0].start)
            far = far if segment and segment.claimed else ()
        until = state.next_due()
        for chunk in (near, *far):
            chunk.cursor = chunk.low
            if (max_age := state.settings.max_age) is not None:
                until = min(until, (chunk.oldest if chunk else state.now) + max_age)
        self._open_fronts = [*far, near]
        self.fronts_until = until
        self.fronts = {
            "memory_first": (near, *far) if near is memory.tail else (near,),
            "oldest_first": (near,) if disk is None and not unclaimed else far,
        }
