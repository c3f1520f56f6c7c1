"""Entries on their way between the queue and the dead letters.

A move takes effect at once in memory. On disk, the old place is given up only when the new one is durable,
so a kill may leave an entry in both and never in neither. If the new place cannot be written, it is undone.
"""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from spillq._buffer.state.disk_tier import SegmentState
from spillq._buffer.state.keys import handle_of
from spillq._buffer.state.leases import LeaseState
from spillq._buffer.state.ledger import Outcome
from spillq._buffer.state.log import Log
from spillq._format.chunk import ENTRY_OVERHEAD, Chunk, Meta, RetryState
from spillq._format.dead_record import DeadRecord, pack_dead_record
from spillq._format.marks import Settled
from spillq._records import DropReason

if TYPE_CHECKING:
    from spillq._buffer.state.state import State

_SECOND_TRY = 300.0  # seconds until an entry whose dead letter found no room is offered again


class Cause(NamedTuple):
    """Why entries become dead letters."""

    reason: str
    status: int | str | None = None
    problem: bytes = b""


class Move(Struct, eq=False):
    """Entries that have left `source` for the other log, from entry `first`, and are still in `segment`."""

    source: Log
    segment: SegmentState
    part: Chunk
    first: int

    @property
    def end(self) -> int:
        return self.first + len(self.part)


class Moves:
    def __init__(self, state: State) -> None:
        self._state = state
        self.begun: dict[Move, None] = {}
        self.requeued_to = 0  # entries before this must be durable before their dead letters go
        self.unwritten_since = math.inf  # when the oldest entry was pushed that moved before it was written

    def bury(self, lease: LeaseState, part: Chunk, cause: Cause, retry: RetryState) -> None:
        part.retry = retry
        first = self._add_dead_letters(part, cause)
        self._state.leases.remove(lease, part)
        self._begin(self._state.live, part, first)
        self._tell_buried(part, first, cause)

    def bury_popped(self, part: Chunk, cause: Cause) -> None:
        """Make dead letters of entries that a pop has counted as consumed."""
        state, first = self._state, self._add_dead_letters(part, cause)
        state.ledger.consumed -= len(part)
        if part.epoch is not None and (segment := state.live.copy_of(part)):  # it was read from that segment
            state.live.disk.unsettle(segment, part)
            self._begin(state.live, part, first)
        else:
            state._count_out(state.live, part.totals, Outcome.DEAD, ())
        self._tell_buried(part, first, cause)

    def requeue(self, letter: Chunk, meta: Meta | None, cost: int) -> None:
        seq = self._append(self._state.live, letter.payloads[0], meta, cost)
        self._index_keys(Chunk(self._state.run, seq, letter.payloads, [meta], letter.times))
        self.requeued_to = seq + 1
        self._state.dead.remove(letter)
        self._begin(self._state.dead, letter, seq)

    def begin_writing(self) -> list[Move]:
        """Return the moves that `finish` can end once both logs are durable."""
        self.unwritten_since = math.inf
        return list(self.begun)

    def finish(self, moves: Iterable[Move], requeued_to: int = 0) -> None:
        """Give up the old places of moves whose new ones are durable."""
        for move in moves:
            if move in self.begun:
                del self.begun[move]
                if not move.segment.gone:
                    part = move.part
                    move.source.disk.mark(move.segment, part, Settled.YES, part.totals)
        if self.requeued_to == requeued_to:
            self.requeued_to = 0

    def can_all_be_undone(self, letters: Sequence[Chunk]) -> bool:
        """Whether these dead letters still have their old places, so that none need be evicted for them."""
        start, end = letters[0].start, letters[-1].end
        undoable = (move for move in list(self.begun) if not (move.source.dead or move.segment.gone))
        covered = sum(max(min(it.end, end) - max(it.first, start), 0) for it in undoable)
        return covered >= sum(map(len, letters))

    def undo(self, target: Log, start: int, end: int) -> int:
        """Send back the entries that moved to [start, end), if they are still in memory. Return how many."""
        state, count = self._state, 0
        for move in [it for it in self.begun if it.source is not target and start <= it.first < end]:
            part, copies = move.part, target.memory.between(move.first, move.end)
            if move.segment.gone or sum(map(len, copies)) < len(part):
                continue
            if target.dead:
                part.retry = replace(part.retry, not_before=state.now + _SECOND_TRY)
            for side in part.cut_at(state.run, move.source.resident):
                move.source.put_back(side, state.now)
            del self.begun[move]
            for copy in copies:
                state.evict(target, copy, Outcome.MOVED_BACK)
            if target.dead:
                self._index_keys(part)
            count += len(part)
        return count

    def drop_unwritten(self, log: Log, end: int) -> None:
        """Free the memory of entries that could not be written. Those with an older place go back to it."""
        self.undo(log, log.written, end)
        self._state.evict_from_memory(log, end, DropReason.SPILL_FAILED)

    def _add_dead_letters(self, part: Chunk, cause: Cause) -> int:
        """Return the number of the first."""
        state, retry = self._state, part.retry
        epoch, first = state.epoch if part.epoch is None else part.epoch, state.dead.next_seq
        for index, entry_id in enumerate(part.ids(), part.low):
            record = DeadRecord(entry_id, part.times[index] + epoch, retry.attempts, retry.error, *cause)
            meta = replace(part.metas[index] or Meta(False), dead_record=pack_dead_record(record))
            self._append(state.dead, part.payloads[index], meta, len(part.payloads[index]) + ENTRY_OVERHEAD)
        return first

    def _append(self, log: Log, data: bytes, meta: Meta | None, least_cost: int) -> int:
        seq = log.append([data], [meta], self._state.budget.block_cost - least_cost)
        log.count_appended(self._state.now)
        return seq

    def _begin(self, source: Log, part: Chunk, first: int) -> None:
        """Retire entries that have been taken out of their place, and copied to the other log at `first`."""
        if segment := source.copy_of(part):
            self.begun[Move(source, segment, part, first)] = None
        else:
            source.settle(part)
            self.unwritten_since = min(self.unwritten_since, part.oldest)
        self._state._count_retired(source, part, Outcome.REQUEUED if source.dead else Outcome.DEAD)

    def _tell_buried(self, part: Chunk, first: int, cause: Cause) -> None:
        for subscriber in self._state.outbox.subscribers:
            subscriber.on_dead_letters(
                part, self._state.dead.memory.between(first, first + len(part)), cause.reason
            )

    def _index_keys(self, chunk: Chunk) -> None:
        """Index the keys of entries that have come back, unless others have them by now."""
        for seq, key in chunk.keyed():
            if not self._state.holder_of(key):
                self._state.keys.add(handle_of(key), (chunk.run, seq))
