"""A buffer as a forwarder sees it: look, lease, settle and subscribe."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from spillq._buffer.api.arguments import wait_of
from spillq._buffer.api.buffer import RetryBuffer
from spillq._buffer.operations import partitions, pushing, settling, taking
from spillq._buffer.state import Cause, LeaseState, Steps, Task
from spillq._buffer.state.outbox import Subscriber
from spillq._buffer.state.scans import Scan
from spillq._format.chunk import Chunk, Position
from spillq._format.entries import entries_of, readable_payloads_of
from spillq._platform.waking import Waker
from spillq._records import PushResult
from spillq._settings import Duration


class Consumer[T]:
    """From "Look" on, everything needs the buffer's lock: use it within `call`, `soon` or `drive`."""

    def __init__(self, buffer: RetryBuffer[T]) -> None:
        self.buffer = buffer
        self._engine = buffer._engine
        self._state = self._engine.state  # a forked child needs a new consumer
        self.clock = self._engine.clock
        self.untold = self._state.ledger.untold  # needs the lock too
        self.is_interrupting = self._engine.is_interrupting

    def call[*Ts, R](self, action: Callable[[*Ts], R], *arguments: *Ts) -> R:
        return self._engine.call(lambda _: action(*arguments))

    def soon(self, action: Callable[[], object]) -> None:
        """As `call`, but safe in a signal handler, where it takes effect at the next turn."""
        (self._engine.postpone if self.is_interrupting() else self._engine.call)(lambda _: action())

    def drive[R](self, steps: Steps[R], waker: Waker) -> Awaitable[R]:
        return self._engine.drive(steps, waker)

    def prepare_push(
        self, payload: T, key: str | None, attrs: Mapping[str, str] | None, events: int, wait: Duration | None
    ) -> Callable[[Callable[[Position, str], object]], Steps[PushResult]]:
        """Encode an entry. The result pushes it, and tells its argument the entry's position and id."""
        data, meta = self.buffer._encode(payload, key, attrs, events)
        return partial(pushing.push, self._engine.state, data, meta, wait_of(wait), False)

    def decode_dead_letter(self, letter: Chunk) -> Any:
        return next(entries_of(letter, readable_payloads_of(letter, self.buffer._codec), self.epoch, "dead"))

    @property
    def closed(self) -> bool:
        return self._engine.state.closing

    @property
    def epoch(self) -> float:
        """Added to a time on the buffer's clock, it gives seconds since the epoch."""
        return self._state.follow_wall_clock()

    # Look

    @property
    def now(self) -> float:
        return self._state.now

    @property
    def has_begun(self) -> bool:
        return self._state.ownership.is_consuming and not self.untold.awaits_tally

    @property
    def has_backlog(self) -> bool:
        return self._state.live.disk.entries > 0 or self._state.ownership.claimable

    @property
    def can_persist(self) -> bool:
        return self._state.overflow.has_disk and not self._state.jobs.error

    @property
    def refuses_entries(self) -> bool:
        """Whether pushes are refused until an entry leaves the queue, if only as a dead letter."""
        state = self._state
        return not state.may_drop and state.pending >= (state.settings.max_entries or math.inf)

    def is_drained(self) -> bool:
        state = self._state
        cannot_say = state.ownership.is_remote and state.jobs.error
        return not (state.pending or state.ownership.claimable or cannot_say)

    def next_due(self) -> float:
        """When a delay or a lease next ends."""
        return self._state.next_due()

    @property
    def is_remote(self) -> bool:
        return self._state.ownership.is_remote

    @property
    def may_miss_older(self) -> bool:
        return self._state.ownership.may_miss_older

    @property
    def memory_start(self) -> Position:
        return self._state.run, self._state.live.resident

    @property
    def end(self) -> Position:
        """Where the next entry will be pushed."""
        return self._state.run, self._state.live.next_seq

    def waiting_since(self, start: Position, most_entries: int, most_bytes: int) -> float:
        """When the next entry was pushed: infinity if there is none, and -infinity if it should not wait."""
        state, memory, settings = self._state, self._state.live.memory, self._state.settings
        if start[0] is not state.run or start[1] < state.live.resident:
            if state.live.disk.front(start):
                return -math.inf
            start = self.memory_start
        if (front := memory.first_ready(start[1])) is None:
            return math.inf
        # Entries before the start are held up, so they fill no batch, and haste frees none of their room.
        waiting = min(state.live.next_seq - max(start[1], front.start), memory.entries)
        share = waiting / memory.entries
        fills_batch = waiting >= most_entries or memory.size * share >= most_bytes
        nears_spill = state.overflow.memory_cost() * share * 4 >= settings.max_memory_bytes
        nears_drop = state.pending * 2 >= (settings.max_entries or math.inf)
        return -math.inf if fills_batch or nears_spill or nears_drop else front.oldest

    def shows_other_attrs(self, attrs: bytes) -> bool:
        """Whether an entry with other attrs is queued, as far as can be seen without reading."""
        live = self._state.live
        live.memory.close_tail()
        chunks = (*live.disk.cache.chunks, *live.memory.ready.chunks)
        return any(chunk.attrs != attrs and live.group(chunk).attrs != attrs for chunk in chunks)

    def end_of_stride(self, start: Position, stop: Position, most: float, share: float) -> Position:
        return partitions.end_of_stride(self._state, start, stop, most, share)

    def expect_new_segments(self) -> None:
        self._state.ownership.expect_new_segments()

    # Lease, with no expiry

    def begin(self) -> Steps[None]:
        yield from taking.begin_consuming(self._state)
        yield from self._state.jobs.wait_for(Task.TALLY)  # so that the first batch has what other runs lost
        self.untold.await_tally(False)

    def take(self, lease: LeaseState, wanted: partitions.Wanted) -> Steps[partitions.Found]:
        return partitions.take_partition(self._state, lease, wanted)

    def begin_scan(self, scan: Scan) -> Scan:
        self._state.live.scans.add(scan)
        return scan

    def end_scan(self, scan: Scan) -> None:
        self._state.live.scans.drop(scan)

    def give_back(self) -> None:
        """Let other hosts have the segments that were claimed and are not in use."""
        self._state.ownership.give_back()

    def restart_scans(self) -> None:
        self._state.live.scans.reopen_all()

    # Settle

    def select(self, lease: LeaseState, ids: Sequence[str] | None) -> list[Chunk]:
        return settling.select(self._state, lease, ids)

    def ack(self, lease: LeaseState, ids: Sequence[str] | None) -> Steps[int]:
        return settling.ack(self._state, lease, ids)

    def fail(self, lease: LeaseState, cause: Cause) -> Steps[int]:
        return settling.fail(self._state, lease, None, cause, 0.0)

    def dead_letter(self, lease: LeaseState, cause: Cause, ids: Sequence[str] | None = None) -> Steps[int]:
        return settling.dead_letter(self._state, lease, ids, cause)

    def release(self, lease: LeaseState) -> None:
        self._state.release_all(lease)

    # Subscribe

    def subscribe(self, subscriber: Subscriber) -> None:
        self._state.outbox.subscribe(subscriber)
        self.untold.await_tally(True)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._state.outbox.unsubscribe(subscriber)

    def publish(self, name: str, section: object, *, urgent: bool = False) -> None:
        """Add a section to the report that other processes see."""
        self._state.outbox.publish(name, section, urgent=urgent)
