"""Entries on their way between the queue and the dead letters.

A move takes effect at once in memory. On disk, the old place is given up only when the new one is durable,
so a kill may leave an entry in both and never in neither. If the new place cannot be written, it is undone.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from spillq._buffer.state.log import Log, Move, Outcome
from spillq._buffer.state.state import State
from spillq._format.blocks import Settled
from spillq._format.chunk import Chunk
from spillq._records import DropReason

_SECOND_TRY = 300.0  # seconds until an entry whose dead letter found no room is offered again


def begin(state: State, source: Log, part: Chunk, first: int) -> None:
    """Retire entries that have been taken out of their place, and copied to the other log from `first`."""
    outcome = Outcome.REQUEUED if source.dead else Outcome.DEAD
    if segment := source.copy_of(part):
        state.moves[Move(source, segment, part, first)] = None
        state.count_retired(source, part, outcome)
    else:
        state.retire(source, part, outcome)
        state.moved_since = min(state.moved_since, part.oldest)  # its `sync_interval` began with its push


def finish(state: State, moves: Iterable[Move]) -> None:
    """Give up the old places of moves whose new ones are durable."""
    for move in moves:
        if move in state.moves:
            del state.moves[move]
            if not move.segment.gone:
                part = move.part
                move.source.disk.mark(move.segment, part.start, part.end, Settled.YES, part.totals)


def can_all_be_undone(state: State, letters: Sequence[Chunk]) -> bool:
    """Whether these dead letters still have their old places, so that no other need be evicted for them."""
    start, end = letters[0].start, letters[-1].end
    spans = (
        (it.first, it.first + len(it.part))
        for it in list(state.moves)
        if not (it.source.dead or it.segment.gone)
    )
    return sum(max(min(high, end) - max(low, start), 0) for low, high in spans) >= sum(map(len, letters))


def undo(state: State, target: Log, start: int, end: int) -> int:
    """Send back the entries that moved to [start, end), if they are still in memory. Return how many."""
    count = 0
    for move in [it for it in state.moves if it.source is not target and start <= it.first < end]:
        source, part = move.source, move.part
        copies = target.memory.between(move.first, move.first + len(part))
        if move.segment.gone or sum(map(len, copies)) < len(part):
            continue
        if target.dead:
            part.retry = replace(part.retry, not_before=state.now + _SECOND_TRY)
        source.put_back(part, state.now)
        del state.moves[move]
        for copy in copies:
            state.evict(target, copy, Outcome.MOVED_BACK)
        if target.dead:
            state.index_keys(part)
        count += len(part)
    return count


def drop_unwritten(state: State, log: Log, end: int) -> None:
    """Free the memory of entries that could not be written. Those that have an older place go back to it."""
    undo(state, log, log.written, end)
    state.evict_from_memory(log, end, DropReason.SPILL_FAILED)
