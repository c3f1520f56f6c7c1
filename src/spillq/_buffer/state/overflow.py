"""What becomes of entries when memory is full: they spill to the store or, with no store, are dropped."""

import math
from typing import TYPE_CHECKING

from spillq._buffer.state.jobs import Steps, Task, WriteReason
from spillq._errors import StoreError
from spillq._format.chunk import Chunk
from spillq._records import DropReason

if TYPE_CHECKING:
    from spillq._buffer.state.state import State

UNWRITTEN_DEAD = 4 << 20  # memory that dead letters may take while they wait for the disk


class SpillOverflow:
    has_disk = True

    def __init__(self, state: State) -> None:
        self._state = state
        self.largest_payload = state.settings.max_disk_bytes // 2

    def memory_cost(self) -> int:
        """What counts against the memory limit."""
        return self._state.live.memory.cost

    def freeable_cost(self) -> float:
        """The memory that can be freed without dropping a pending entry."""
        return math.inf

    def next_victim(self) -> Chunk | None:
        return None

    def disk_room(self) -> float:
        """The cost of further entries that are sure of room on disk."""
        return self._state.budget.most_unwritten_cost - self._state.live.unwritten_cost

    def free_memory(self, cost: int, end: int, dropping: bool) -> Steps[tuple[int, StoreError | None]]:
        """Take one step towards room for `cost`. Return the next step's `end` (0 for none), and any error."""
        state, log, error = self._state, self._state.live, None
        limit, ratio = state.settings.max_memory_bytes, state.settings.flush_ratio
        end = end or log.spill_point(max(log.memory.cost + cost - limit, math.ceil(ratio * limit)))
        if end > log.written:
            state.jobs.note_outrun()
            reason = WriteReason.SPILL if dropping else WriteReason.COPY
            if not (error := (yield from state.jobs.wait_for(Task.WRITE, reason)).error):
                return end, None
        elif log.may_lack_copies:
            yield from state.jobs.wait_for(Task.RECOPY)
        state.spill(log, end, dropping=dropping)
        if error and dropping:
            state.moves.drop_unwritten(log, end)
        return 0, error or (state.lack_of_copies() if log.resident < end else None)

    def rebalance(self) -> None:
        """Get back within the memory limit after entries have returned, as far as that needs no waiting."""
        state = self._state
        if (excess := state.live.memory.cost - state.settings.max_memory_bytes) > 0:
            state.spill(state.live, state.live.spill_point(excess))
            state.jobs.wake_worker()

    def bound_dead_letters(self) -> Steps[None]:
        state, log = self._state, self._state.dead
        if log.memory.cost > UNWRITTEN_DEAD and (yield from state.jobs.wait_for(Task.SYNC_SETTLED)).error:
            state.moves.drop_unwritten(log, log.spill_point(log.memory.cost - UNWRITTEN_DEAD // 2))

    def flush(self, *, dropping: bool) -> Steps[StoreError | None]:
        state = self._state
        ends = [(log, log.next_seq) for log in (state.dead, state.live)]  # dead letters may go back to memory
        error = (yield from state.jobs.wait_for(Task.FLUSH, WriteReason.FLUSH, insist=True)).error
        for log, end in ends:
            state.spill(log, end, dropping=dropping)
            if dropping:
                state.moves.drop_unwritten(log, end)
        if not error:
            yield from state.ownership.return_unused()
        return error

    def prepare_for_exit(self) -> Steps[None]:
        """Leases that have no copy end with the process, and must not do so uncounted."""
        state, log = self._state, self._state.live
        state.ownership.give_back()
        if not ((yield from self.flush(dropping=True)) or state.lack_of_copies()):
            return
        for lease, chunk in list(state.leases.chunks()):
            if not log.copy_of(chunk):
                outcome = log.how_lost(chunk) if log.is_written(chunk) else DropReason.SPILL_FAILED
                state.retire_leased(lease, chunk, outcome)

    def close(self) -> Steps[None]:
        for lease in list(self._state.leases.active):
            self._state.release_all(lease)
        yield from self.flush(dropping=True)
        yield from self._state.jobs.wait_for(Task.CLOSE, insist=True)


class DropOverflow:
    """Nothing waits here. Dead letters share the memory limit, and are dropped first."""

    has_disk = False
    largest_payload = math.inf

    def __init__(self, state: State) -> None:
        self._state = state
        self._has_dropped = False

    def next_victim(self) -> Chunk | None:
        """Once after each drop, the entries that are next to go, if nothing else has to be done for that."""
        state, memory = self._state, self._state.live.memory
        has_dropped, self._has_dropped = self._has_dropped, False
        if not has_dropped or state.outbox.wants_losses or state.outbox.subscribers:
            return None
        if (
            state.dead.entries
            or state.settings.max_entries
            or state.settings.max_age
            or state.next_due() < math.inf
        ):
            return None
        return memory.first_ready()

    def memory_cost(self) -> int:
        state = self._state
        leased = 0 if state.may_drop else state.leases.cost  # they need their room when they return
        return state.live.memory.cost + state.dead.memory.cost + leased

    def freeable_cost(self) -> float:
        return self._state.dead.memory.cost

    def disk_room(self) -> float:
        return math.inf

    def rebalance(self, room: int = 0) -> None:
        state = self._state
        excess = self.memory_cost() + room - state.settings.max_memory_bytes
        for log in (state.dead, state.live) if state.may_drop else (state.dead,):
            while excess > 0 and (chunk := log.memory.oldest()):
                part = chunk.head(chunk.end_for_cost(excess))
                excess -= part.cost
                state.evict(log, part, DropReason.MEMORY_FULL)
                self._has_dropped = state.may_drop

    def bound_dead_letters(self) -> Steps[None]:
        self.rebalance()
        yield from ()

    def flush(self, *, dropping: bool) -> Steps[StoreError | None]:
        yield from ()
        return None

    def prepare_for_exit(self) -> Steps[None]:
        if pending := self._state.pending:  # they stay, since a later exit hook may still take them
            self._state.outbox.warn(f"the program is ending with {pending} entries that are only in memory")
        yield from ()

    def close(self) -> Steps[None]:
        state = self._state
        for lease, chunk in list(state.leases.chunks()):
            state.retire_leased(lease, chunk, DropReason.CLOSED)
        for log in (state.live, state.dead):
            state.evict_from_memory(log, log.next_seq, DropReason.CLOSED)
        yield from ()
