"""The operations that look at entries without taking them, a bounded page at a time."""

import heapq
from typing import NamedTuple

from spillq._buffer.blocks import unsettled_parts
from spillq._buffer.chunk import Chunk, Position, Run, position_of
from spillq._buffer.grants import Grant
from spillq._buffer.log import Log
from spillq._buffer.orders import Steps, Task
from spillq._buffer.state import Pin, State
from spillq._buffer.taking import look_up, pin

START: Position = (Run(-1, ""), 0)


class Sighting(NamedTuple):
    chunk: Chunk
    grant: Grant | None


def begin(state: State) -> Steps[tuple[Position, Pin]]:
    """The position after the last pending entry. Positions hold for as long as the pin."""
    pinned = yield from pin(state)
    return (state.run, state.live.next_seq), pinned


def page(
    state: State, log: Log, start: Position, end: Position, *, leased_only: bool = False
) -> Steps[tuple[list[Sighting], Position]]:
    """The next entries in [start, end), in order, and the position to go on from."""
    state.ensure_open()
    read: list[Chunk] = []
    held = None if leased_only else log.disk.after(*start)
    if held and (held.run, held.first) > start:
        end, held = min(end, (held.run, held.first)), None
    elif held:
        end = min(end, (held.run, held.end))
        if held.stored or log.disk.cached(held):
            job = yield from state.orders.finish(Task.READ, log, held, start[1], end[1])
            if job.error:
                raise job.error
            read, read_to = job.result
            end = min(end, (held.run, read_to))
    seen = [] if log.dead else [Sighting(chunk, grant) for grant, chunk in state.leases.chunks()]
    if not leased_only and start < (log.run, log.next_seq) and end[0] is log.run:
        cost = 0
        for chunk in log.memory.from_seq(start[1] if start[0] is log.run else 0):
            if chunk.start >= end[1] or (cost > state.budget.read_cost and not read):
                end = min(end, chunk.position)
                break
            cost += chunk.cost
            seen.append(Sighting(chunk, None))
    if held and not held.gone:
        seen += [Sighting(chunk, None) for chunk in log.disk.cached(held)]
        for chunk in read:
            on_disk = heapq.merge(
                *(part.within(chunk.start, chunk.end) for part in (held.unread, held.delayed))
            )
            seen += [
                Sighting(part, None)
                for low, high in on_disk
                for part in unsettled_parts(chunk, held.marks, low, high)
            ]
    sightings = []
    for chunk, grant in seen:
        low, high = max(start, chunk.position), min(end, (chunk.run, chunk.end))
        if low < high:
            part = chunk.slice(low[1], high[1])
            if not grant and (alive := part.end_for_time(state.cutoff)) > part.start:
                part = part.slice(alive, part.end)
            if part:
                sightings.append(Sighting(part, grant))
    return sorted(sightings, key=lambda sighting: position_of(sighting.chunk)), end


def get(state: State, entry_id: str) -> Steps[list[Sighting]]:
    state.ensure_open()
    positions, _pin = yield from look_up(state, [entry_id])
    if not positions:
        return []
    run, seq = position = positions[0]
    if isinstance(found := state.live.find(run, seq), Chunk):
        return [Sighting(found.slice(seq, seq + 1), None)]
    return (yield from page(state, state.live, position, (run, seq + 1), leased_only=found is None))[0]
