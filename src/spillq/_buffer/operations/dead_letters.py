"""The operations on dead letters."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from spillq._buffer.operations.admission import Mode, check_size, make_room
from spillq._buffer.operations.closing import sync_settled
from spillq._buffer.operations.taking import await_merge, locate
from spillq._buffer.state import State, Steps, Task
from spillq._errors import BufferFull, EntryTooLarge, SpillqError
from spillq._format.chunk import PACKED, Chunk, Position
from spillq._records import DropReason


class Progress(NamedTuple):
    done: int
    stopped: bool = False


def begin(state: State) -> Steps[Position]:
    """Hold the lane's dead letters until they are released. Return the position after the last."""
    state.ensure_open()
    yield from await_merge(state)
    yield from state.ownership.hold_dead_letters()
    return state.run, state.dead.next_seq


def purge(state: State, positions: Sequence[Position]) -> Steps[Progress]:
    count = 0
    for position in positions:
        if part := (yield from locate(state, state.dead, position)):
            state.evict(state.dead, part, DropReason.PURGED)
            count += 1
    yield from sync_settled(state)
    return Progress(count)


def requeue(state: State, positions: Sequence[Position]) -> Steps[Progress]:
    """Move dead letters durably, for as long as there is room. Nothing is dropped for them."""
    waiting, count = deque(positions), 0
    problem = yield from _commit(state)  # so that each has a place to go back to
    while waiting and not problem:
        first = state.live.next_seq
        moved, problem = yield from _requeue_some(state, waiting)
        if moved and (failure := (yield from _commit(state))):
            moved, problem = moved - state.moves.undo(state.live, first, state.live.next_seq), failure
        count += moved
    if problem:
        state.outbox.warn(f"not all dead letters were requeued, and the rest stay as they are: {problem}")
    return Progress(count, stopped=problem is not None)


def _requeue_some(state: State, waiting: deque[Position]) -> Steps[tuple[int, SpillqError | None]]:
    """As many as one write takes, since they need their room twice until it is durable."""
    count = cost = 0
    while waiting and cost < state.budget.batch_cost:
        try:
            if revived := (yield from _requeue_one(state, waiting.popleft())):
                count, cost = count + 1, cost + revived.cost
        except EntryTooLarge as error:
            state.outbox.warn(f"a dead letter was not requeued: {error}")
        except BufferFull as error:
            return count, error
    return count, None


def _commit(state: State) -> Steps[SpillqError | None]:
    return (yield from state.jobs.wait_for(Task.COMMIT, insist=True)).error


def _requeue_one(state: State, position: Position) -> Steps[Chunk | None]:
    while part := (yield from locate(state, state.dead, position)):
        assert part.metas[0]
        stripped = replace(part.metas[0], dead_record=b"")
        meta = stripped if stripped.cost else PACKED if stripped.packed else None
        revived = Chunk(state.run, 0, part.payloads, [meta], part.times)
        check_size(state, revived.size, revived.cost)
        # With no disk tier it already has its memory, and making room would drop dead letters.
        cost = revived.cost if state.overflow.has_disk else 0
        yield from make_room(state, 1, cost, state.now, Mode.MEMORY_ONLY)
        if isinstance(state.dead.find(*position), Chunk):
            state.moves.requeue(part, meta, revived.cost)
            return revived
    return None
