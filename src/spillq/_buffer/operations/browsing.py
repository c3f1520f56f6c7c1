"""The operations that look at entries without taking them, a bounded page at a time."""

from spillq._buffer.operations.taking import look_up
from spillq._buffer.state import LeaseState, Log, SegmentState, State, Steps, Task
from spillq._format.chunk import Chunk, Position

PendingChunk = tuple[Chunk, LeaseState | None]


def page(
    state: State, log: Log, start: Position, end: Position, *, leased_only: bool = False
) -> Steps[tuple[list[PendingChunk], Position]]:
    """The next entries in [start, end), in order, and the position to go on from."""
    state.ensure_open()
    read: list[Chunk] = []
    segment = None if leased_only else log.disk.after(*start)
    if segment and (segment.run, segment.first) > start:
        end, segment = min(end, (segment.run, segment.first)), None
    elif segment:
        end = min(end, (segment.run, segment.end))
        if segment.unloaded or log.disk.cached(segment):
            job = yield from state.jobs.wait_for(Task.READ, log, segment, start[1], end[1])
            if job.error:
                raise job.error
            read, read_to = job.result
            end = min(end, (segment.run, read_to))
    seen: list[PendingChunk] = [] if log.dead else [(chunk, lease) for lease, chunk in state.leases.chunks()]
    if not leased_only and start < (log.run, log.next_seq) and end[0] is log.run:
        cost = 0
        for chunk in log.memory.from_seq(start[1] if start[0] is log.run else 0):
            if chunk.start >= end[1] or (cost > state.budget.read_cost and not read):
                end = min(end, chunk.position)
                break
            cost += chunk.cost
            seen.append((chunk, None))
    if segment and not segment.gone:
        seen += [(it, None) for it in (*log.disk.cached(segment), *segment.unloaded_parts(read))]
    pending: list[PendingChunk] = []
    for chunk, lease in seen:
        low, high = max(start, chunk.position), min(end, (chunk.run, chunk.end))
        if low < high:
            part = chunk.slice(low[1], high[1])
            if not lease and (alive := part.end_for_time(state.cutoff)) > part.start:
                part = part.slice(alive, part.end)
            if part:
                pending += [(it, lease) for it in part.consecutive_parts()]
    return sorted(pending, key=lambda it: it[0].position), end


def get(state: State, entry_id: str) -> Steps[list[PendingChunk]]:
    state.ensure_open()
    positions, _pin = yield from look_up(state, [entry_id])
    if not positions:
        return []
    run, seq = position = positions[0]
    if isinstance(found := state.live.find(run, seq), SegmentState) and seq in found.unread:
        yield from state.jobs.wait_for(
            Task.LOAD, state.live, found, position, seq + 1
        )  # its neighbours may follow
        state.ensure_open()
    if isinstance(found := state.live.find(run, seq), Chunk):
        return [(part, None)] if (part := found.slice(seq, seq + 1)).oldest > state.cutoff else []
    return (yield from page(state, state.live, position, (run, seq + 1), leased_only=found is None))[0]
