"""Admission: what fits, and how room is made for what does not. Every way in goes by these rules."""

import math
from enum import Enum, auto

from msgspec import Struct

from spillq._buffer.state import SegmentState, State, Steps, Task
from spillq._buffer.state.overflow import DropOverflow
from spillq._errors import BufferFull, EntryTooLarge
from spillq._format.chunk import ENTRY_OVERHEAD, START, Chunk
from spillq._records import DropReason

_RECHECK = 0.25  # seconds between a blocked push's looks at a disk that other programs may free


class Mode(Enum):
    """On which terms entries are let in."""

    DROPPING = auto()  # the oldest make room for them
    RESERVING = auto()  # only if they are sure of room on disk too
    MEMORY_ONLY = auto()  # only if they fit in memory: the caller has them elsewhere, should the disk fail


_DROPPING, _RESERVING = Mode.DROPPING, Mode.RESERVING  # an enum's members are slow to look up


def mode_of(state: State) -> Mode:
    return _DROPPING if state.may_drop else _RESERVING


class Room(Struct, gc=False):
    """What can be added at once, by each limit. Memory and disk are in memory cost."""

    entries: float
    memory: int
    disk: float

    @property
    def cost(self) -> int:
        """Entries that cost no more than this in all are within every limit."""
        return int(min(self.memory, self.disk, self.entries * ENTRY_OVERHEAD))


def room_of(state: State, mode: Mode) -> Room:
    settings = state.settings
    return Room(
        math.inf if settings.max_entries is None else settings.max_entries - state.pending,
        settings.max_memory_bytes - state.overflow.memory_cost(),
        state.overflow.disk_room() if mode is _RESERVING else math.inf,
    )


def check_size(state: State, size: int, cost: int) -> None:
    settings = state.settings
    if cost > settings.max_memory_bytes:
        limit = f"max_memory_bytes={settings.max_memory_bytes}, with its overhead of {cost - size}"
    elif size > state.overflow.largest_payload:
        limit = f"half of max_disk_bytes={settings.max_disk_bytes}"
    else:
        return
    state.ledger.count_refused(1)
    raise EntryTooLarge(f"an entry of {size} bytes exceeds {limit}; split it, or raise the limit")


def deadline_of(state: State, wait: float | None) -> float:
    if wait is None:
        wait = state.settings.block_timeout if state.settings.when_full == "block" else 0.0
    return state.now + wait


def limit_in_the_way(state: State, room: Room, entries: int, cost: int) -> str | None:
    """The limit that only a consumer can make room under, where nothing may be dropped."""
    if entries > room.entries:
        return f"max_entries={state.settings.max_entries} is reached"
    if cost > room.memory + state.overflow.freeable_cost():
        return f"max_memory_bytes={state.settings.max_memory_bytes} is reached"
    return None


def refuse(state: State, why: str) -> BufferFull:
    state.ledger.count_refused(1)
    return BufferFull(f"the buffer is full: {why}")


def make_room(
    state: State, entries: int, cost: int, deadline: float, mode: Mode, *, check_only: bool = False
) -> Steps[None]:
    """Return, in the same turn, once the entries fit within every limit; or raise BufferFull.

    Each round deals with one limit. Others take turns while it waits, so the next looks at all of them again.
    """
    dropping, overflow = mode is _DROPPING, state.overflow
    spill_to = 0  # the end of a spill that waits for its entries to be written
    may_load = True
    while True:
        state.ensure_open()
        room = room_of(state, mode)
        if full := not dropping and limit_in_the_way(state, room, entries, cost):
            pass
        elif entries > room.entries and (unread := _drop_oldest(state, entries - room.entries, may_load)):
            may_load = not (yield from state.jobs.wait_for(Task.LOAD, state.live, unread, START)).error
        elif isinstance(overflow, DropOverflow):
            return overflow.rebalance(cost)
        elif cost > room.disk:
            error = (yield from state.jobs.wait_for(Task.RESERVE, cost)).error
            full = error is not None and cost > room_of(state, mode).disk and str(error)
        elif check_only or (not spill_to and cost <= room.memory):
            return
        else:
            spill_to, error = yield from overflow.free_memory(cost, spill_to, dropping)
            if error and not dropping and cost > room_of(state, mode).memory:
                full = f"memory is full and cannot spill: {error}"
        if full:
            yield from _wait_or_refuse(state, deadline, full)


def _wait_or_refuse(state: State, deadline: float, why: str) -> Steps[None]:
    if state.now >= deadline:
        raise refuse(state, why)
    # Another blocked push's try wakes this one too; trying again for that would keep both busy.
    until, seen = min(deadline, state.now + _RECHECK), state.fullness()
    while state.now < until and state.fullness() == seen:
        yield until


def _drop_oldest(state: State, surplus: float, may_load: bool) -> SegmentState | None:
    """Drop up to this many of the oldest queued entries. Return a segment that has to be read first."""
    log, count = state.live, int(surplus)
    while count > 0:
        front = log.disk.front()
        if front is None and log.disk.unloaded:  # all that is on disk is delayed, and it is still the oldest
            front = next(segment for segment in log.disk.segments if segment.unloaded)
            if front.delayed and may_load:
                start, end, _ = next(iter(front.delayed))
                log.disk.end_delay(front, start, min(end, start + count))
        if isinstance(front, SegmentState) and may_load:
            return front
        chunk = front if isinstance(front, Chunk) else log.memory.oldest()
        if not chunk:
            break
        part = chunk.head(chunk.end_for_count(count))
        count -= len(part)
        state.evict(log, part, DropReason.MAX_ENTRIES)
        state.read_ahead()
    return None
