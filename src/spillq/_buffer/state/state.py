"""All that a buffer knows, and the moves that keep its books balanced. Nothing here blocks or does I/O.

At the end of every turn:
    recovered + pushed == consumed + handed_over + memory + disk + leased + dead + dropped

Where entries change hands they join their new place before they leave the old one, so that an interrupt
between the two cannot put them out of the writer's reach.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from spillq._buffer.state.budget import DiskBudget
from spillq._buffer.state.disk_tier import SegmentState
from spillq._buffer.state.jobs import Jobs, NoRoom, Steps, Task
from spillq._buffer.state.keys import KeyIndex, handle_of
from spillq._buffer.state.leases import Leases, LeaseState
from spillq._buffer.state.ledger import Ledger
from spillq._buffer.state.log import Departure, Log, Move, Outcome
from spillq._buffer.state.origins import Origins
from spillq._clock import Clock
from spillq._errors import BufferClosed, StoreError
from spillq._format.chunk import ENTRY_OVERHEAD, Chunk, Meta, Position, Run
from spillq._records import DropReason, Totals
from spillq._settings import BufferSettings

_OWN_RANK = 1 << 63  # after every adopted run
_CLOCK_JUMP = 1.0
_STORE_WARNING_INTERVAL = 60.0
_MOST_UNTOLD = 10_000
_LONGEST_LEAD = 0.25  # seconds allowed for a write, so that it is done when sync_interval is up


class Loss(NamedTuple):
    """A drop that `on_drop` has yet to hear of."""

    reason: DropReason
    totals: Totals
    chunks: Sequence[Chunk]
    dead: bool


Observer = Callable[[Run, int, int, Departure], None]
"""Told, under the lock, how the pending entries in [start, end) of a run left."""


class Pin:
    """While one lives, entries keep their positions: no runs are merged."""


class State:
    def __init__(self, settings: BufferSettings, clock: Clock, run_id: str, *, stored: bool) -> None:
        self.settings = settings
        self.clock = clock
        self.stored = stored  # there is a disk tier
        self.shared = False  # see StoreSession.shared
        self.run = Run(_OWN_RANK, run_id)
        self.runs = {run_id: self.run}
        self.now = clock.monotonic()
        self.epoch = clock.time() - self.now  # added to a monotonic time gives the wall clock
        self.live = Log(self.run, dead=False)
        self.dead = Log(self.run, dead=True)
        self.leases = Leases()
        self.keys = KeyIndex(settings.max_keys)
        self.unindexed: dict[SegmentState, None] = {}  # claimed segments whose keys have not been read
        self.origins = Origins()
        self.pins: weakref.WeakSet[Pin] = weakref.WeakSet()
        self.merging = False
        self.ledger = Ledger(self.now)
        self.budget = DiskBudget(settings)
        self.jobs = Jobs(settings.store_timeout)
        self.may_drop = settings.when_full == "drop_oldest"
        self.write_through = stored and settings.sync_interval == 0
        interval = settings.sync_interval or 1.0
        self.write_delay = interval - min(interval / 2, _LONGEST_LEAD)
        self.closing = self.closed = self.exiting = False
        self.changed = False  # waiting operations should look again
        self.consumed_at: float | None = None  # when entries were last asked for
        self.claimable = stored
        self.dead_readers = 0
        self.requeued_to = 0  # entries before this must be durable before their dead letters go
        self.moves: dict[Move, None] = {}
        self.moved_since = math.inf  # when the oldest entry was pushed that moved before it was written
        self.late_pushes: deque[Steps[None]] = deque()  # from signal handlers; each turn advances them
        self.leaving: tuple[Log, Departure, Chunk | None] | None = None  # taken out, and not yet counted
        self.losses: list[Loss] = []
        self.warnings: list[str] = []
        self._warn_of_store_at = -math.inf
        self.wants_losses = self.codec_has_refused = False
        self.abandoned = False  # the worker is to close the buffer
        self.observers: list[Observer] = []
        self.reports: dict[str, object] = {}  # what others add to the published status
        self.report_changed = False

    @property
    def pending(self) -> int:
        return self.live.entries + self.leases.entries

    @property
    def memory_cost(self) -> int:
        """What counts against the memory limit."""
        if self.stored:
            return self.live.memory.cost
        # With nowhere to spill, a lease keeps its room unless its entries may be dropped when they return.
        return self.live.memory.cost + self.dead.memory.cost + (0 if self.may_drop else self.leases.cost)

    def ensure_open(self) -> None:
        if self.closing:
            raise BufferClosed("the buffer is closed")

    def begin_exit(self) -> None:
        self.exiting, self.write_through = True, self.stored

    def settle_if_writing_through(self) -> Steps[None]:
        if self.write_through:
            error = (yield from self.jobs.wait_for(Task.SETTLE)).error
            if error and self.settings.sync_interval == 0:
                raise StoreError(f"it has taken effect, but could not be made durable: {error}") from error

    def tick(self, now: float) -> None:
        """Let what has come due happen."""
        self.now = now
        if (
            self.leases.due or self.live.memory.due or self.live.disk.due or self.dead.disk.due
        ) and self.next_due() <= now:
            self.changed = True
            self.live.memory.end_delays(now)
            self.live.disk.end_delays(now)
            self.dead.disk.end_delays(now)
            for lease in self.leases.expired(now):
                self.release_all(lease)
        if self.settings.max_age is not None and not self.closing:  # no later mark would be stored
            self.expire()

    def next_due(self) -> float:
        due = math.inf
        for heap in (self.leases.due, self.live.memory.due, self.live.disk.due, self.dead.disk.due):
            if heap and heap[0][0] < due:
                due = heap[0][0]
        return due

    def follow_wall_clock(self) -> float:
        """Return the epoch, which moves only when the wall clock has jumped."""
        epoch = self.clock.time() - self.clock.monotonic()
        if abs(epoch - self.epoch) > _CLOCK_JUMP:
            self.epoch = epoch
        return self.epoch

    @property
    def cutoff(self) -> float:
        """Entries pushed at or before this time have expired."""
        return -math.inf if self.settings.max_age is None else self.now - self.settings.max_age

    def expire(self) -> None:
        cutoff = self.cutoff
        for log in (self.live, self.dead):
            cached = log.disk.cache.chunks
            while cached and cached[0].oldest <= cutoff:
                self.evict(log, cached[0].head(cached[0].end_for_time(cutoff)), DropReason.EXPIRED)
            while (chunk := log.memory.oldest()) and chunk.oldest <= cutoff:
                self.evict(log, chunk.head(chunk.end_for_time(cutoff)), DropReason.EXPIRED)

    def append(
        self, log: Log, payloads: list[bytes], metas: list[Meta | None], least_cost: int
    ) -> tuple[int, int]:
        """Add entries that there is room for. Return the number of the first, and their cost."""
        if log.memory.tail_intake + least_cost > self.budget.block_cost:
            log.memory.close_tail()  # a chunk lies in one block, so it must not outgrow one
        tail = log.memory.tail
        first = tail.end
        tail.metas += metas
        tail.payloads += payloads
        return first, self.count_appended(log, self.now)[1]

    def count_appended(self, log: Log, time: float) -> tuple[int, int]:
        entries, cost = log.memory.count_new(time)
        log.unwritten_cost += cost
        self.changed = True
        return entries, cost

    def push(self, data: bytes, meta: Meta | None) -> int:
        seq, cost = self.append(self.live, [data], [meta], len(data) + ENTRY_OVERHEAD)
        self.ledger.count_pushed(1, cost, self.now)
        if meta and meta.key:
            self.keys.add(handle_of(meta.key), (self.run, seq))
        return seq

    def index_keys(self, chunk: Chunk) -> None:
        """Index the keys of entries that have come back, unless others have them by now."""
        for seq, key in chunk.keyed():
            if not self.holder_of(key):
                self.keys.add(handle_of(key), (chunk.run, seq))

    def holder_of(self, key: bytes) -> Position | None:
        """The pending entry that carries a key."""
        handle = handle_of(key)
        position = self.keys.positions.get(handle)
        if position and not self._is_pending(position):
            del self.keys.positions[handle]
            return None
        return position

    def _is_pending(self, position: Position) -> bool:
        return self.live.is_unsettled(*position) or self.leases.find(*position) is not None

    def should_write_ahead(self) -> bool:
        """Whether memory is filling, so that a spill is better prepared for than waited for."""
        limit = self.settings.max_memory_bytes
        cost = self.live.memory.cost
        filling = self.live.unwritten_cost * 8 >= limit and cost * 2 >= limit
        return cost > limit or (filling and self.settings.sync_interval is not None)

    def leased_unwritten(self, log: Log) -> list[Chunk]:
        return [] if log.dead else self.leases.unwritten(self.run, log.written)

    def leased_chunks(self) -> Iterator[Chunk]:
        return (chunk for _, chunk in self.leases.chunks())

    def lack_of_copies(self, among: range | None = None) -> StoreError | None:
        """The error to raise if entries that count as written are only in memory."""
        log = self.live
        if among is None:
            log.may_lack_copies = log.may_lack_copies and any(log.without_copies(self.leased_chunks()))
            lacking = log.may_lack_copies or any(
                log.is_written(chunk)
                and not log.copy_of(chunk)
                and log.how_lost(chunk) is not Outcome.HANDED_OVER
                for chunk in self.leased_chunks()
            )
        else:
            lacking = bool(
                among
                and log.may_lack_copies
                and not log.disk.find(self.run, among.start)
                and (log.memory.find(among.start) or self.leases.find(self.run, among.start))
            )
        limit = self.budget.limit
        return (
            NoRoom(f"some entries are only in memory: the disk limit of {limit} bytes is reached")
            if lacking
            else None
        )

    def retire(self, log: Log, chunk: Chunk, outcome: Departure) -> None:
        """Count entries that have been taken out of their tier or lease for good."""
        log.settle(chunk)
        self.count_retired(log, chunk, outcome)

    def retire_leased(self, lease: LeaseState, part: Chunk, outcome: Departure) -> None:
        self.leaving = self.live, outcome, part
        self.leases.remove(lease, part)
        self.retire(self.live, part, outcome)

    def count_retired(self, log: Log, chunk: Chunk, outcome: Departure) -> None:
        if not log.dead and self.keys.positions:
            self.keys.free(chunk)
        self.count_out(log, chunk.totals, outcome, [chunk])
        if self.observers:
            self.tell_observers(log, chunk.run, chunk.start, chunk.end, outcome)
        if log.disk.drained:
            self.jobs.wants_worker = True

    def count_out(self, log: Log, totals: Totals, outcome: Departure, chunks: Sequence[Chunk]) -> None:
        self.changed = True
        if isinstance(outcome, DropReason):
            self._count_dropped(log, totals, outcome, chunks)
        elif outcome is Outcome.CONSUMED:
            self.ledger.consumed += totals.entries
        elif outcome is Outcome.DEAD and not log.dead:
            self.ledger.lost += totals
        elif outcome is Outcome.HANDED_OVER:
            self.ledger.handed_over += totals.entries
        elif outcome is Outcome.MERGED:
            self.ledger.recovered -= totals.entries
        elif outcome is Outcome.TAKEN_BACK:
            self.ledger.pushed -= totals.entries
            self.ledger.refused += totals.entries
        self.leaving = None

    def _count_dropped(self, log: Log, totals: Totals, reason: DropReason, chunks: Sequence[Chunk]) -> None:
        if totals.entries:
            self.ledger.count_dropped(reason, totals, self.now + self.epoch)
            self.report_changed = True
            if not log.dead:
                self.ledger.lost += totals
            if self.wants_losses:
                self._keep_for_callback(
                    Loss(reason, totals, [c.without_payloads() for c in chunks], log.dead)
                )

    def _keep_for_callback(self, loss: Loss) -> None:
        """When `on_drop` is far behind, it hears of further losses in sum, without their ids."""
        for index in range(_MOST_UNTOLD, len(self.losses)):
            if (earlier := self.losses[index]).reason is loss.reason and earlier.dead == loss.dead:
                self.losses[index] = earlier._replace(totals=earlier.totals + loss.totals)
                return
        self.losses.append(loss)

    def warn_of_store(self, message: str) -> None:
        if self.now >= self._warn_of_store_at:
            self._warn_of_store_at = self.now + _STORE_WARNING_INTERVAL
            self.warnings.append(message)

    def take_untold(self) -> tuple[list[Loss], list[str]]:
        untold, self.losses, self.warnings = (self.losses, self.warnings), [], []
        return untold

    def tell_observers(self, log: Log, run: Run, start: int, end: int, outcome: Departure) -> None:
        if not log.dead:
            for observer in self.observers:
                observer(run, start, end, outcome)

    def evict(self, log: Log, part: Chunk, outcome: Departure) -> None:
        """Retire queued entries."""
        self.leaving = log, outcome, part
        log.remove(part)
        self.retire(log, part, outcome)

    def evict_from_memory(self, log: Log, end: int, reason: DropReason) -> None:
        while (chunk := log.memory.oldest()) and chunk.start < end:
            self.evict(log, chunk.head(min(end, chunk.end)), reason)

    def shed_memory(self, room: int) -> None:
        """With no disk tier, drop just enough to leave this much room: dead letters first."""
        excess = self.memory_cost + room - self.settings.max_memory_bytes
        for log in (self.dead, self.live) if self.may_drop else (self.dead,):
            while excess > 0 and (chunk := log.memory.oldest()):
                part = chunk.head(chunk.end_for_cost(excess))
                excess -= part.cost
                self.evict(log, part, DropReason.MEMORY_FULL)

    def spill(self, log: Log, end: int, *, dropping: bool = False) -> None:
        """Free memory up to `end`. Entries that lack a copy are dropped, or else the spill stops at them."""
        while (uncopied := log.spill(end, self.now)) and dropping:
            self.evict(log, uncopied, log.how_lost(uncopied))
        self.changed = True
        self.jobs.wants_worker |= self.shared

    def rebalance(self) -> None:
        """Get back within the memory limit after entries have returned, as far as that needs no waiting."""
        excess = self.memory_cost - self.settings.max_memory_bytes
        if excess > 0 and not self.stored:
            self.shed_memory(0)
        elif excess > 0:
            self.spill(self.live, self.live.spill_point(excess))
            self.jobs.wants_worker = True

    def take(self, lease: LeaseState, part: Chunk) -> None:
        self.leases.add(lease, part)
        self.live.remove(part)
        self.changed = True

    def release(self, lease: LeaseState, parts: Sequence[Chunk]) -> None:
        for part in parts:
            if lost := self.live.put_back(part, self.now):
                self.retire_leased(lease, part, lost)
            else:
                self.leases.remove(lease, part)
        self.changed = True
        self.rebalance()

    def release_all(self, lease: LeaseState) -> None:
        self.release(lease, list(lease.unsettled.chunks))

    def rewind(self, log: Log) -> None:
        """Arrange for entries in memory or leased to be written again, if their copies are gone."""
        log.rewind([] if log.dead else self.leased_chunks())
        self.leases.recheck_unwritten()

    def read_ahead(self) -> None:
        disk = self.live.disk
        if disk.unloaded.entries and disk.cache.cost < self.budget.read_cost and not self.jobs.error:
            segment = disk.first_unread()
            if segment:
                self.jobs.ask(Task.LOAD, self.live, segment, None)

    def forget_segment(self, log: Log, segment: SegmentState) -> tuple[Totals, list[Chunk]]:
        self.unindexed.pop(segment, None)
        self.origins.unread.pop(segment, None)
        return log.disk.forget(segment)

    def forget_ended_runs(self) -> None:
        """Let go of what is known of the runs that have nothing left here."""
        if len(self.runs) > 1:
            present = {self.run, *(chunk.run for chunk in self.leased_chunks())}
            present.update(segment.run for log in (self.live, self.dead) for segment in log.disk.segments)
            for run in [run for run in self.runs.values() if run not in present]:
                del self.runs[run.id]
                self.origins.forget(run)
                self.live.forget_run(run)
                self.dead.forget_run(run)

    def lose(self, log: Log, segment: SegmentState, outcome: Departure, known: Sequence[Chunk] = ()) -> None:
        """Count out a segment's queued entries. `known` is what could be read of those only on disk."""
        log.note_loss(segment, outcome)
        ranges = [(start, end) for part in (segment.unread, segment.delayed) for start, end, _ in part]
        self.leaving = log, outcome, None
        stored, cached = self.forget_segment(log, segment)
        details = [
            chunk.slice(start, end)
            for chunk in known
            for part in (segment.unread, segment.delayed)
            for start, end in part.within(chunk.start, chunk.end)
        ]
        self.count_out(log, sum((chunk.totals for chunk in cached), stored), outcome, [*cached, *details])
        for start, end in ranges + [(chunk.start, chunk.end) for chunk in cached]:
            self.tell_observers(log, segment.run, start, end, outcome)
        self.keys.forget_oldest_while(lambda position: not self._is_pending(position))
