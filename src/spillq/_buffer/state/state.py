"""A buffer's state, and the transitions of entries between its tiers and leases. Nothing here does I/O.

At the end of every turn:
- recovered + pushed == consumed + handed_over + memory + disk + leased + dead + dropped
- Each entry is in one place: the memory tier, the disk tier or a lease.

Within a turn, entries join their new place before they leave the old one, so that an interrupt between the
two cannot put them out of the writer's reach.

Any code may read the state. Only the methods in this folder change it, and only under the lock. Three things
need no lock, each being one atomic write: `epoch`, `late_pushes` and `jobs.busy_since`. No transition wakes
anybody: the engine does that when `wake_conditions()` has changed.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from spillq._buffer.state.budget import DiskBudget
from spillq._buffer.state.jobs import Jobs, NoJobs, NoRoom, Steps, Task, Wait
from spillq._buffer.state.keys import KeyIndex, handle_of
from spillq._buffer.state.leases import Leases, LeaseState
from spillq._buffer.state.ledger import Departure, Ledger, Outcome
from spillq._buffer.state.log import Log
from spillq._buffer.state.moves import Moves
from spillq._buffer.state.outbox import Outbox
from spillq._buffer.state.overflow import DropOverflow, SpillOverflow
from spillq._buffer.state.ownership import Local, Shared
from spillq._buffer.state.segments import Segments
from spillq._clock import Clock
from spillq._errors import BufferClosed, StoreError
from spillq._format.chunk import ENTRY_OVERHEAD, START, Chunk, Meta, Position, RetryState, Run
from spillq._records import DropReason, Totals
from spillq._settings import BufferSettings, write_delay_for
from spillq._storage.protocol import StoreSession

_OWN_RANK = 1 << 63  # after every adopted run
_CLOCK_JUMP = 1.0
_MOST_EXACT_DELAYS = 1000


class State:
    def __init__(
        self,
        settings: BufferSettings,
        clock: Clock,
        run_id: str,
        session: StoreSession | None,
        *,
        wants_losses: bool = False,
    ) -> None:
        """The session is not used. Its kind chooses the modes, once."""
        self.settings = settings
        self.clock = clock
        self.run = Run(_OWN_RANK, run_id)
        self.now = clock.monotonic()
        self.epoch = clock.time() - self.now  # added to a monotonic time gives the wall clock
        self.live = Log(self.run, dead=False)
        self.dead = Log(self.run, dead=True)
        self.leases = Leases()
        self.keys = KeyIndex(settings.max_keys)
        self.ledger = Ledger(self.now)
        self.budget = DiskBudget(settings)
        self.outbox = Outbox(wants_losses)
        self.segments = Segments(self)
        self.moves = Moves(self)
        self.jobs = (Jobs if session else NoJobs)(settings.store_timeout)
        self.overflow = SpillOverflow(self) if session else DropOverflow(self)
        self.ownership = Shared(self) if session and session.shared else Local(self)
        self.may_drop = settings.when_full == "drop_oldest"
        self.write_through = self.overflow.has_disk and settings.sync_interval == 0
        self.write_delay = write_delay_for(settings.sync_interval)
        self.closing = self.closed = self.exiting = False
        self.late_pushes: deque[Steps[None]] = deque()  # from signal handlers; each turn advances them
        self._leaving: tuple[Log, Departure, Chunk | None] | None = None  # taken out, and not yet counted

    # Looking

    @property
    def pending(self) -> int:
        return self.live.entries + self.leases.entries

    @property
    def cutoff(self) -> float:
        """Entries pushed at or before this time have expired."""
        return -math.inf if self.settings.max_age is None else self.now - self.settings.max_age

    def fullness(self) -> tuple[object, ...]:
        """It changes whenever a push that found no room may find some."""
        return self.pending, self.overflow.memory_cost(), self.dead.entries, self.budget.used, self.closing

    def wake_conditions(self) -> object:
        """It changes with anything but a job that an operation can wait for: room, entries or a time."""
        live = self.live
        offer = live.next_seq, live.memory.delayed.entries, live.disk.cache.entries, self.leases.entries
        return self.fullness(), offer, self.ownership.claimable, self.next_due(), self.jobs.completed

    def next_due(self) -> float:
        due = math.inf
        for heap in (self.leases.due, self.live.memory.due, self.live.disk.due, self.dead.disk.due):
            if heap and heap[0][0] < due:
                due = heap[0][0]
        return due

    def end_of_delay(self, delay: float) -> float:
        """Among many delays it is rounded up by at most 1/64, so that entries share their records."""
        if not delay or len(self.live.memory.due) + len(self.live.disk.due) < _MOST_EXACT_DELAYS:
            return delay and self.now + delay
        end = self.now + delay
        return end + -end % math.ldexp(1, max(math.frexp(delay)[1] - 7, -20))

    def should_write_ahead(self) -> bool:
        """Whether memory is filling, so that a spill is better prepared for than waited for."""
        limit = self.settings.max_memory_bytes
        cost = self.live.memory.cost
        filling = self.live.unwritten_cost * 8 >= limit and cost * 2 >= limit
        return cost > limit or (filling and self.settings.sync_interval is not None)

    def unwritten(self, log: Log) -> Iterator[Chunk]:
        """The entries that have yet to be written, in order, whether queued or leased."""
        return log.unwritten([] if log.dead else self.leases.unwritten(self.run, log.written))

    def leased_chunks(self) -> Iterator[Chunk]:
        return (chunk for _, chunk in self.leases.chunks())

    def is_pending(self, position: Position) -> bool:
        return self.live.is_unsettled(*position) or self.leases.find(*position) is not None

    def holder_of(self, key: bytes) -> Position | None:
        """The pending entry that carries a key."""
        handle = handle_of(key)
        position = self.keys.positions.get(handle)
        if position and not self.is_pending(position):
            del self.keys.positions[handle]
            return None
        return position

    def lack_of_copies(self, among: range | None = None) -> StoreError | None:
        """The error to raise if entries that count as written are only in memory."""
        log = self.live
        if among is None:
            lacking = log.lacks_copies(list(self.leased_chunks()))
        else:
            is_here = among and (log.memory.find(among.start) or self.leases.find(self.run, among.start))
            lacking = bool(is_here and log.may_lack_copies and not log.disk.find(self.run, among.start))
        if not lacking:
            return None
        limit = self.budget.limit
        return NoRoom(f"some entries are only in memory: the disk limit of {limit} bytes is reached")

    def ensure_open(self) -> None:
        if self.closing:
            raise BufferClosed("the buffer is closed")

    # Time, and the buffer's end

    def tick(self, now: float) -> None:
        """Begin a turn: let what has come due happen."""
        self.now = now
        has_timers = self.leases.due or self.live.memory.due or self.live.disk.due or self.dead.disk.due
        if has_timers and self.next_due() <= now:
            self.live.memory.end_delays(now)
            self.live.disk.end_delays(now)
            self.dead.disk.end_delays(now)
            for lease in self.leases.expired(now):
                self.release_all(lease)
        if self.settings.max_age is not None and not self.closing:  # no later mark would be stored
            self.expire()
        if self.late_pushes:
            self.advance_late_pushes()

    def advance_late_pushes(self) -> Wait | None:
        """Return what the first that is left waits for."""
        while self.late_pushes:
            if (wait := next(self.late_pushes[0], None)) is not None:
                return wait
            self.late_pushes.popleft()
        return None

    def expire(self) -> None:
        cutoff = self.cutoff
        for log in (self.live, self.dead):
            cached = log.disk.cache.chunks
            while cached and cached[0].oldest <= cutoff:
                self.evict(log, cached[0].head(cached[0].end_for_time(cutoff)), DropReason.EXPIRED)
            while (chunk := log.memory.oldest()) and chunk.oldest <= cutoff:
                self.evict(log, chunk.head(chunk.end_for_time(cutoff)), DropReason.EXPIRED)

    def follow_wall_clock(self) -> float:
        """Return the epoch, which moves only when the wall clock has jumped."""
        epoch = self.clock.time() - self.clock.monotonic()
        if abs(epoch - self.epoch) > _CLOCK_JUMP:
            self.epoch = epoch
        return self.epoch

    def begin_exit(self) -> None:
        self.exiting, self.write_through = True, self.overflow.has_disk

    def begin_closing(self) -> None:
        self.closing = True

    def finish_closing(self) -> None:
        self.closing = self.closed = True

    # Coming in

    def admit(self, data: bytes, meta: Meta | None) -> int:
        """Add a pushed entry that there is room for. Return its number."""
        seq = self.admit_many([data], [meta], len(data) + ENTRY_OVERHEAD)
        if meta and meta.key:
            self.keys.add(handle_of(meta.key), (self.run, seq))
        return seq

    def admit_many(self, payloads: list[bytes], metas: list[Meta | None], least_cost: int) -> int:
        first = self.live.append(payloads, metas, self.budget.block_cost - least_cost)
        self.ledger.count_pushed(*self.live.count_appended(self.now), self.now)
        return first

    def admit_later(self, push: Steps[None]) -> None:
        self.late_pushes.append(push)

    def drop_offered(self, data: bytes, meta: Meta | None) -> None:
        """Count an entry that was refused to a caller who cannot keep it."""
        refused = Chunk(Run(_OWN_RANK, ""), 0, [data], [meta], [self.now])
        self.ledger.pushed += 1
        reason = DropReason.CLOSED if self.closing else DropReason.REFUSED
        self._count_out(self.live, refused.totals, reason, [refused])

    # Leases

    def take(self, lease: LeaseState, part: Chunk) -> None:
        self.leases.add(lease, part)
        self.live.remove(part)

    def pass_on(self, lease: LeaseState, successor: LeaseState, part: Chunk) -> None:
        self.leases.add(successor, part)
        self.leases.remove(lease, part)

    def release(self, lease: LeaseState, parts: Sequence[Chunk]) -> None:
        for part in parts:
            if lost := self.live.put_back(part, self.now):
                self.retire_leased(lease, part, lost)
            else:
                self.leases.remove(lease, part)
        self.overflow.rebalance()

    def release_all(self, lease: LeaseState) -> None:
        self.release(lease, list(lease.unsettled.chunks))

    def retry_later(self, lease: LeaseState, part: Chunk, retry: RetryState) -> None:
        self.live.set_retry_state(part, retry)
        self.release(lease, [part])

    def save_progress(self, lease: LeaseState, part: Chunk, progress: bytes) -> None:
        self.live.set_retry_state(part, replace(part.retry, progress=progress))
        lease.unsettled.remove(part)  # it becomes a chunk of its own
        lease.unsettled.add(part)

    def read_ahead(self, start: Position = START) -> None:
        disk = self.live.disk
        wanted = disk.unloaded.entries and disk.cache.cost < self.budget.read_cost and not self.jobs.error
        if wanted and (unread := disk.first_unread(start)):
            self.jobs.ask(Task.LOAD, self.live, unread[0], start)

    # Going out

    def retire_leased(self, lease: LeaseState, part: Chunk, outcome: Departure) -> None:
        self._leaving = self.live, outcome, part
        self.leases.remove(lease, part)
        self.live.settle(part)
        self._count_retired(self.live, part, outcome)

    def evict(self, log: Log, part: Chunk, outcome: Departure) -> None:
        """Retire queued entries."""
        self._leaving = log, outcome, part
        log.remove(part)
        log.settle(part)
        self._count_retired(log, part, outcome)

    def evict_from_memory(self, log: Log, end: int, reason: DropReason) -> None:
        while (chunk := log.memory.oldest()) and chunk.start < end:
            self.evict(log, chunk.head(min(end, chunk.end)), reason)

    def spill(self, log: Log, end: int, *, dropping: bool = False) -> None:
        """Free memory up to `end`. Entries that lack a copy are dropped, or else the spill stops at them."""
        while (uncopied := log.spill(end, self.now)) and dropping:
            self.evict(log, uncopied, log.how_lost(uncopied))
        self.leases.cut_at(self.run, self.live.resident)
        self.ownership.note_spill()

    def _count_retired(self, log: Log, chunk: Chunk, outcome: Departure) -> None:
        if not log.dead and self.keys.positions:
            self.keys.free(chunk)
        self._count_out(log, chunk.totals, outcome, [chunk])
        if self.outbox.subscribers and not log.dead and outcome is not Outcome.DEAD:
            self.outbox.tell_departure(chunk.run, chunk.numbers, outcome)
        if log.disk.drained:
            self.jobs.wake_worker()

    def _count_out(self, log: Log, totals: Totals, outcome: Departure, chunks: Sequence[Chunk]) -> None:
        if not isinstance(outcome, DropReason):
            self.ledger.count_left(outcome, totals)
        elif totals:
            self.ledger.count_dropped(outcome, totals, self.now + self.epoch, dead=log.dead)
            self.outbox.add_loss(outcome, totals, chunks, dead=log.dead)
        self._leaving = None
