"""The operations that take entries out, or lease them."""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

from spillq._buffer.operations.closing import sync_settled
from spillq._buffer.state import LeaseState, Log, SegmentState, State, Steps, Task
from spillq._buffer.state.overflow import UNWRITTEN_DEAD
from spillq._buffer.state.segments import Pin
from spillq._format.chunk import START, Chunk, Position
from spillq._records import DropReason

RETRY_READ = 0.5  # seconds before a store that failed to be read is asked again


class Request(Struct, frozen=True, gc=False):
    entries: int
    size: float = math.inf  # payload bytes; the first entry is taken whatever its size
    memory_first: bool = False
    same_attrs: bool = False
    wait: float = 0.0


def position_of_id(state: State, entry_id: str) -> Position | None:
    run_id, _, number = str(entry_id).rpartition("-")
    if not number.isdecimal() or len(number) >= 20:
        return None
    run = state.segments.runs.get(run_id)
    return state.segments.origins.position_of(run_id, int(number)) or (run and (run, int(number)))


def positions_of_ids(state: State, ids: Iterable[str]) -> list[Position]:
    """In delivery order, without repeats or ids that name no known run."""
    return sorted(filter(None, {position_of_id(state, entry_id) for entry_id in ids}))


def await_merge(state: State) -> Steps[None]:
    while state.segments.merging and not (yield from state.jobs.wait_for(Task.MEASURE)).error:
        pass


def pin(state: State) -> Steps[Pin]:
    yield from await_merge(state)
    return state.segments.pin()


def look_up(state: State, ids: Sequence[str]) -> Steps[tuple[list[Position], Pin]]:
    """As `positions_of_ids`, for ids that may be anywhere. The positions hold for as long as the pin."""
    pinned = yield from pin(state)
    if state.segments.origins.unread:
        positions = (position_of_id(state, entry_id) for entry_id in ids)
        known = all(it and (it[0] is state.run or state.live.disk.find(*it)) for it in positions)
        if not known and (error := (yield from state.jobs.wait_for(Task.ORIGINS)).error):
            raise error
    return positions_of_ids(state, ids), pinned


def begin_consuming(state: State) -> Steps[None]:
    state.ensure_open()
    if state.dead.unwritten_cost > UNWRITTEN_DEAD:  # those that a codec refused
        yield from state.overflow.bound_dead_letters()
    if state.ownership.note_demand():
        yield from state.jobs.wait_for(Task.CLAIM, False)


def take(state: State, lease: LeaseState, request: Request, expires_after: float) -> Steps[list[Chunk]]:
    """Fill a lease from the front of the queue, and return its chunks."""
    try:
        yield from begin_consuming(state)
        deadline = state.now + request.wait
        # Each job of the worker wakes every waiter, so waiters that asked at each wake would never rest.
        first_look, retry_at = True, -math.inf
        while not state.closing:
            due = state.now >= retry_at
            readable = yield from _fill(state, lease, request, first_look=first_look, readable=due)
            first_look = False
            if due and not readable:
                retry_at = state.now + RETRY_READ
            if lease.unsettled.chunks or state.now >= deadline:
                break
            yield min(deadline, state.next_due(), math.inf if readable else retry_at)
        chunks = hand_out(state, lease, expires_after)
    except BaseException:
        state.release_all(lease)
        raise
    if request.memory_first:  # a lease files its chunks oldest first
        chunks.sort(key=lambda chunk: chunk.run is not state.run or chunk.start < state.live.resident)
    return chunks


def hand_out(state: State, lease: LeaseState, expires_after: float, start: Position = START) -> list[Chunk]:
    if lease.unsettled.chunks:
        if expires_after < math.inf:
            state.leases.set_expiry(lease, state.now + expires_after)
        state.read_ahead(start)
    return [chunk.view() for chunk in lease.unsettled.chunks]


class Fetcher:
    """Has the worker claim and read for one take, and remembers what is not worth asking again."""

    __slots__ = ("_may_claim", "_state", "readable")

    def __init__(self, state: State, *, readable: bool = True, may_claim: bool = True) -> None:
        self._state = state
        self.readable = readable
        self._may_claim = readable and may_claim

    def should_claim(self, front: Chunk | SegmentState | None, *, memory_first: bool, idle: bool) -> bool:
        return self._may_claim and self._state.ownership.should_claim(
            front, memory_first=memory_first, idle=idle
        )

    def claim(self) -> Steps[None]:
        job = yield from self._state.jobs.wait_for(Task.CLAIM, False)
        self._may_claim, self.readable = bool(job.result), not job.error

    def load(self, segment: SegmentState, start: Position) -> Steps[None]:
        if (yield from self._state.jobs.wait_for(Task.LOAD, self._state.live, segment, start)).error:
            self._may_claim = self.readable = False


def _fill(
    state: State, lease: LeaseState, request: Request, *, first_look: bool, readable: bool
) -> Steps[bool]:
    """Take what can be had without waiting for a push. Return False if the store failed."""
    log, taken, memory_first = state.live, lease.unsettled, request.memory_first
    fetcher, attrs = Fetcher(state, readable=readable), None
    while taken.entries < request.entries and not state.closing:
        if state.settings.max_age is not None:
            state.expire()
        front = log.front(memory_first=memory_first)
        if isinstance(front, SegmentState) and not fetcher.readable:
            front = state.ownership.front_without_store()
        if fetcher.should_claim(front, memory_first=memory_first, idle=first_look and not taken.chunks):
            yield from fetcher.claim()
        elif front is None:
            break
        elif isinstance(front, SegmentState):
            yield from fetcher.load(front, START)
        else:
            end = front.end_for_count(request.entries - taken.entries)
            if request.same_attrs:
                if attrs is None:
                    meta = front.metas[front.low]
                    attrs = meta.attrs if meta else b""
                end = front.end_for_attrs(attrs, end)
            end = front.end_for_size(request.size - taken.size, end)
            if not taken.chunks:
                end = max(end, front.end_for_count(1))
            whole = end == front.end
            if end > front.start:
                state.take(lease, front.head(end))
            if not whole:
                break
    return fetcher.readable


def locate(state: State, log: Log, position: Position) -> Steps[Chunk | None]:
    """Bring one queued entry into memory, delayed or not, and return it still queued."""
    run, seq = position
    while isinstance(found := log.find(run, seq), SegmentState):
        log.disk.end_delay(found, seq, seq + 1)
        if error := (yield from state.jobs.wait_for(Task.LOAD, log, found, position, seq + 1)).error:
            raise error
    return found.slice(seq, seq + 1) if found else None


def take_ids(state: State, lease: LeaseState, ids: Sequence[str], expires_after: float) -> Steps[list[Chunk]]:
    try:
        yield from begin_consuming(state)
        positions, _pin = yield from look_up(state, ids)
        for position in positions:
            if part := (yield from locate(state, state.live, position)):
                state.ensure_open()
                state.take(lease, part)
        return hand_out(state, lease, expires_after)
    except BaseException:
        state.release_all(lease)
        raise


def discard(state: State, entry_id: str) -> Steps[bool]:
    state.ensure_open()
    positions, _pin = yield from look_up(state, [entry_id])
    part = (yield from locate(state, state.live, positions[0])) if positions else None
    if part:
        state.evict(state.live, part, DropReason.DISCARDED)
        yield from sync_settled(state)
    return part is not None
