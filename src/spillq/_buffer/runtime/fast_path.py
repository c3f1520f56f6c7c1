"""The fast path in and out.

A full turn costs several microseconds. So a push or pop ends its turn by opening the fast path: limits within
which the next ones need only take the lock and touch a list. The next turn closes it and does their
bookkeeping in bulk, before anything can read the state.
"""

import math
import time
from collections.abc import Callable
from functools import lru_cache

from spillq._buffer.operations.admission import mode_of, room_of
from spillq._buffer.runtime.loans import Loans
from spillq._buffer.state import Departure, Outcome, State
from spillq._buffer.state.keys import KeyIndex
from spillq._format.chunk import ENTRY_OVERHEAD, Chunk, Meta
from spillq._platform.threads import RLock
from spillq._records import ByReason, DropReason, Losses, PushResult, Totals

_TIME_STEP = 0.001  # pushes in one opening share a time stamp, so it lasts no longer than this
_POLITE_TRIES = 50
_SHUT: dict[str, tuple[Chunk, ...]] = {"memory_first": (), "oldest_first": ()}


@lru_cache(maxsize=1024)
def _dropped_for_memory(entries: int, events: int, size: int) -> Losses:
    return Losses(entries, events, size, ByReason({DropReason.MEMORY_FULL: Totals(entries, events, size)}))


class FastPath:
    """Entries leave it in one of three ways at a time: popped, leased, or dropped to make room."""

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
        self.loans = Loans()
        self.victim: Chunk | None = None  # what fast pushes may drop from

    def locked[*Ts, T](self, action: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Call with the lock held. Since Python 3.14, an interrupt as `with` begins could leave it held."""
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
        dropped = self.victim.cursor - self.victim.low if self.victim is not None else 0
        return state.pending + pushed - popped - dropped + self.loans.change_in_pending

    def push_dropping(self, data: bytes, meta: Meta | None, cost: int) -> PushResult | None:
        """Under the lock, make room for an entry at the victim's expense, and add it."""
        if (victim := self.victim) is None:
            return None
        seq, room, payloads = self.next_seq, self.room, victim.payloads
        start = index = victim.cursor
        events = size = 0
        while room < cost:
            if index == len(payloads):
                return None
            length, other = len(payloads[index]), victim.metas[index]
            room += length + ENTRY_OVERHEAD + (other.cost if other else 0)
            events += other.events if other else 1
            size += length
            index += 1
        result = PushResult(self.run_id, seq, dropped=_dropped_for_memory(index - start, events, size))
        if self.next_seq != seq or self.room < 0:  # a signal handler has been here
            return None
        self.room, self.next_seq, victim.cursor = room - cost, seq + 1, index
        self.metas += (meta,)
        self.payloads.append(data)
        return result

    def close(self, state: State) -> None:
        self.room, self.fronts = -1, _SHUT
        log = state.live
        tail = log.memory.tail
        if len(tail.payloads) > tail.low + tail.entries:
            state.ledger.count_pushed(*log.count_appended(self.opened_at), self.opened_at)
        while self._open_fronts:
            _retire_taken(state, self._open_fronts.pop(), Outcome.CONSUMED)
        if (victim := self.victim) is not None:
            self.victim = None
            _retire_taken(state, victim, DropReason.MEMORY_FULL)
            state.ledger.take_unreported()  # each push has reported its own
        self.loans.close(state)
        self.is_open = False

    def open(self, state: State) -> None:
        if not self._open_for_pushes(state):
            return
        if self.room >= 0 and (victim := state.overflow.next_victim()) is not None:
            self._open_for_pushes(state)  # the victim may have been the tail
            victim.cursor, self.room = victim.low, room_of(state, mode_of(state)).memory
            self.victim = victim
        elif state.ownership.consumed_at is not None:
            self.fronts, self.fronts_until, self._open_fronts = _fronts_of(state)

    def open_for_leases(self, state: State) -> None:
        if self._open_for_pushes(state):
            fronts, until, _ = _fronts_of(state)
            spare = room_of(state, mode_of(state)).memory - max(self.room, 0)
            for front in fronts["oldest_first"]:
                self.loans.open(state, front, until, spare)

    def _open_for_pushes(self, state: State) -> bool:
        """Return whether the fast path may be used at all."""
        if state.write_through or state.closing or state.late_pushes:
            return False
        self.is_open, self.opened_at, self.until = True, state.now, state.now + _TIME_STEP
        memory = state.live.memory
        if memory.tail_intake >= state.budget.block_cost:
            memory.close_tail()
        if not state.ledger.unreported:
            tail = memory.tail
            self.keys = None if state.segments.unindexed else state.keys
            self.payloads, self.metas, self.next_seq = tail.payloads, tail.metas, tail.end
            self.room = min(room_of(state, mode_of(state)).cost, state.budget.block_cost - memory.tail_intake)
        return True


def _retire_taken(state: State, chunk: Chunk, outcome: Departure) -> None:
    if chunk.cursor > chunk.low:
        state.evict(state.live, chunk.slice(chunk.start, chunk.seq_at(chunk.cursor)), outcome)


def _fronts_of(state: State) -> tuple[dict[str, tuple[Chunk, ...]], float, list[Chunk]]:
    """For each order, the chunks to take from in turn; until when that holds; and all those chunks."""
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
    fronts = {
        "memory_first": (near, *far) if near is memory.tail else (near,),
        "oldest_first": (near,) if disk is None and not unclaimed else far,
    }
    return fronts, until, [*far, near]
