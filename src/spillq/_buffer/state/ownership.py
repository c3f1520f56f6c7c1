"""Which of a store's segments this process holds: all that it can get, or only those that it is using."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from spillq._buffer.state.disk_tier import SegmentState
from spillq._buffer.state.jobs import Steps, Task
from spillq._buffer.state.log import Log
from spillq._format.chunk import Chunk

if TYPE_CHECKING:
    from spillq._buffer.state.state import State

_LONGEST_WITH_PRODUCER = 30.0  # seconds for which entries wait in a process that consumes nothing
_IDLE_CONSUMER = 30.0  # seconds after which a shared store gets back what was claimed


class Ownership:
    """What both modes have in common. A method that does nothing here is a rule of only one of them."""

    is_remote = False  # the store may be down, and each failure may cost a whole time-out
    pools_segments = False  # segments that nobody is using lie in the store, held by no process

    def __init__(self, state: State) -> None:
        self._state = state
        self.claimable = state.overflow.has_disk  # a claim may find something
        self.consumed_at: float | None = None  # when entries were last asked for
        self.dead_readers = 0

    @property
    def is_consuming(self) -> bool:
        return self.consumed_at is not None

    @property
    def may_miss_older(self) -> bool:
        """Whether the store may have entries that come before those held here."""
        return self.pools_segments and self.claimable

    def note_demand(self) -> bool:
        """A consumer wants entries. Return whether to claim first."""
        self.consumed_at = self._state.now
        return False

    def note_claim(self, adopted: int) -> None:
        self.claimable = False

    def note_failed_claim(self) -> None: ...

    def note_claimable(self) -> None:
        self.claimable = True

    def note_spill(self) -> None: ...

    def give_back(self) -> None:
        """Have what was claimed go back to the store, once."""

    def expect_new_segments(self) -> None:
        """Others may have stored entries since the last poll."""

    def should_claim(self, front: Chunk | SegmentState | None, *, memory_first: bool, idle: bool) -> bool:
        """Whether to claim before taking from the front. An `idle` consumer has just come, and has none."""
        return False

    def front_without_store(self) -> Chunk | None:
        """What to offer in place of a segment that cannot be read."""
        return None

    def may_adopt(self, log: Log, segment: SegmentState) -> bool:
        return True

    def hold_dead_letters(self) -> Steps[None]:
        self.dead_readers += 1
        yield from ()

    def release_dead_letters(self) -> Steps[None]:
        self.dead_readers = max(self.dead_readers - 1, 0)
        if not self._state.closing:
            yield from self.return_unused()

    def return_unused(self) -> Steps[None]:
        yield from ()

    def unused(self, log: Log) -> Iterator[SegmentState]:
        """The segments to give back to the store."""
        return iter(())

    def should_hand_over_own(self) -> bool:
        """Whether what a process that only produces has pushed should wait no longer for a consumer."""
        state, settings = self._state, self._state.settings
        own = [segment for segment in state.live.disk.segments if not segment.claimed]
        first = state.live.memory.oldest()
        oldest = own[0].oldest if own else first.oldest if first else state.now
        aged = state.now - oldest > min(_LONGEST_WITH_PRODUCER, (settings.max_age or math.inf) / 8)
        ample = len(own) > 1 or state.live.unwritten_cost > state.budget.segment_bytes
        return ample or aged or 2 * state.pending >= (settings.max_entries or math.inf)


class Local(Ownership):
    """A directory: whole runs are claimed at open and when their process ends, and then kept."""

    def note_demand(self) -> bool:
        first_time, self.consumed_at = self.consumed_at is None, self._state.now
        return first_time and self.claimable


class Shared(Ownership):
    """A server such as Redis: segments are claimed on demand, and go back as soon as they are unused."""

    is_remote = pools_segments = True
    _is_giving_back = False

    def note_claim(self, adopted: int) -> None:
        self.claimable = adopted > 0
        self.consumed_at = self._state.now  # a lease that has waited for long is still a consumer

    def note_failed_claim(self) -> None:
        self.claimable = False  # memory is delivered without asking again until a poll gets through

    def note_spill(self) -> None:
        self._state.jobs.wake_worker()

    def give_back(self) -> None:
        self._is_giving_back = True
        self._state.jobs.wake_worker()

    def expect_new_segments(self) -> None:
        self.claimable = True

    def should_claim(self, front: Chunk | SegmentState | None, *, memory_first: bool, idle: bool) -> bool:
        log = self._state.live
        if front is None or not self.claimable:
            return front is None and (self.claimable or idle)
        if isinstance(front, SegmentState):
            return not self._has_claimed_up_to(front)
        if front.run is log.run and log.memory.find(front.start):
            return not memory_first
        segment = log.disk.find(front.run, front.start)
        return not (segment and self._has_claimed_up_to(segment))

    def _has_claimed_up_to(self, segment: SegmentState) -> bool:
        """A run's segments are claimed in order, so none that comes before a claimed one is still free."""
        later = self._state.live.disk.after(segment.run, segment.end)
        return segment.claimed or bool(later and later.run == segment.run and later.claimed)

    def front_without_store(self) -> Chunk | None:
        return self._state.live.memory.first_ready()  # a server that is down must not hold up memory

    def may_adopt(self, log: Log, segment: SegmentState) -> bool:
        """Not if some of its entries are here already, as after a takeover that this process outlived."""
        run, other = segment.run, log.disk.after(segment.run, segment.first)
        in_memory = run is log.run and segment.end > log.resident
        on_disk = other and other.run == run and other.first < segment.end
        leases = () if log.dead else self._state.leases.active
        leased = any(lease.unsettled.between(run, segment.first, segment.end) for lease in leases)
        return not (in_memory or on_disk or leased)

    def hold_dead_letters(self) -> Steps[None]:
        self.dead_readers += 1
        if error := (yield from self._state.jobs.wait_for(Task.CLAIM, True)).error:
            self.dead_readers -= 1
            raise error

    def return_unused(self) -> Steps[None]:
        yield from self._state.jobs.wait_for(Task.COMMIT)

    def unused(self, log: Log) -> Iterator[SegmentState]:
        state = self._state
        if log.dead and self.dead_readers:
            return
        asked_at = -math.inf if self.consumed_at is None else self.consumed_at
        idle = log.dead or state.closing or state.now - asked_at > _IDLE_CONSUMER
        if self._is_giving_back and not log.dead:
            idle, self._is_giving_back = True, False
        if (last := log.disk.find(log.run, log.resident)) and last.unloaded:
            state.spill(log, last.end)  # or its spilled part would wait for the rest
        for segment in list(log.disk.segments):
            untouched = not segment.claimed and segment.live.entries == segment.unloaded.entries
            if segment.live and (log.disk.is_all_queued(segment) if idle else untouched):
                yield segment
