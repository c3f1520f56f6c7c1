"""The transitions of whole segments: adopted, written, loaded, merged and lost."""

import weakref
from collections.abc import Sequence
from itertools import starmap
from typing import TYPE_CHECKING

from spillq._buffer.state.disk_tier import SegmentState
from spillq._buffer.state.ledger import Departure, Outcome
from spillq._buffer.state.log import Log
from spillq._buffer.state.origins import Origins
from spillq._clock import CLOCK_UNSET_MS
from spillq._format.chunk import Chunk, Run
from spillq._format.marks import MarkMap
from spillq._records import DropReason, Totals
from spillq._storage.protocol import Fate, Segment

if TYPE_CHECKING:
    from spillq._buffer.state.state import State

_CLOCK_SLACK = 0.05  # seconds by which another process may find a segment expired before this one does
_DEPARTURES: dict[Fate, Departure] = {
    Fate.DAMAGED: DropReason.CORRUPT,
    Fate.EVICTED: DropReason.DISK_FULL,
    Fate.TAKEN: Outcome.HANDED_OVER,
}

Group = list[tuple[Log, SegmentState]]


class Pin:
    """While one lives, entries keep their positions: no runs are merged."""


class Segments:
    def __init__(self, state: State) -> None:
        self._state = state
        self.runs = {state.run.id: state.run}
        self.origins = Origins()
        self.unindexed: dict[SegmentState, None] = {}  # those whose keys have not been read
        self.merging = False
        self._pins: weakref.WeakSet[Pin] = weakref.WeakSet()

    def adopt(self, record: Segment, marks: MarkMap) -> bool:
        """Take on a claimed segment. False if it has to go back."""
        state, summary = self._state, record.summary
        run = self.runs.setdefault(record.key.run, Run(record.rank, record.key.run))
        epoch = state.follow_wall_clock()
        # Where the stored time cannot be right, the age counts from now.
        newest = min(summary.newest_ms / 1000 - epoch, state.now)
        newest = newest if summary.newest_ms > CLOCK_UNSET_MS else state.now
        oldest = min(summary.oldest_ms / 1000 - epoch, newest)
        segment = SegmentState(record, run, oldest if summary.oldest_ms > CLOCK_UNSET_MS else newest, newest)
        segment.marks = marks
        log = state.dead if record.key.dead else state.live
        if not state.ownership.may_adopt(log, segment):
            return False
        log.disk.adopt(segment, state.now)
        state.ledger.recovered += segment.live.entries
        if segment.keyed and not log.dead:
            self.unindexed[segment] = None
        if record.merged and not log.dead:
            self.origins.unread[segment] = None
        state._count_out(log, log.disk.take_shortfall(segment), DropReason.CORRUPT, ())
        return True

    def record_write(self, log: Log, planned: list[Chunk], record: Segment | None) -> None:
        """End what `log.begin_write` began. With no record, the write failed."""
        state, before = self._state, log.disk.stored_bytes
        log.end_write(planned, record)
        if record:
            growth = max(log.disk.stored_bytes - before, 0)
            state.budget.count_written(growth, state.live.unwritten_cost)
            state.ledger.count_written(sum(chunk.cost for chunk in planned), growth)
            state.jobs.note_recovery()
            state.outbox.is_report_stale = True
            if log.dead:
                state.spill(log, log.written)
            state.overflow.rebalance()

    def record_rewrite(self, log: Log, segment: SegmentState, stored_bytes: int) -> None:
        log.disk.resize(segment, stored_bytes)
        segment.is_journal = False
        self._state.ledger.disk_written_bytes += stored_bytes

    def load(self, log: Log, segment: SegmentState, start: int, end: int, chunks: list[Chunk]) -> None:
        """Cache what was read from [start, end), and count what should have been there as corrupt."""
        state = self._state
        if not log.dead:  # dead letters have numbers of their own
            self.origins.learn(chunks)
        for low, high in log.disk.load(segment, start, end, chunks, state.now):
            if not log.dead:
                state.outbox.tell_departure(segment.run, range(low, high), DropReason.CORRUPT)
        state._count_out(log, log.disk.take_shortfall(segment), DropReason.CORRUPT, ())

    def purge(self, segment: SegmentState, parts: Sequence[Chunk]) -> None:
        """Drop pending entries that were read from a segment, of which nothing is loaded."""
        state, log = self._state, self._state.live
        for part in parts:
            log.disk.end_delay(segment, part.start, part.end)
            self.load(log, segment, part.start, part.end, [part])
            state.evict(log, part, DropReason.PURGED)

    def index_keys(self, segment: SegmentState, keys: list[tuple[int, bytes]]) -> None:
        """Index the handles that were read from a segment, of the entries that are still pending."""
        parts = (move.part for move in self._state.moves.begun if move.segment is segment)
        moving = {seq for part in parts for seq in part.numbers}
        for seq, handle in reversed(keys):
            if not segment.marks.is_settled(seq) and seq not in moving:
                self._state.keys.add_older(handle, (segment.run, seq))
        self.unindexed.pop(segment, None)

    def pin(self) -> Pin:
        self._pins.add(pin := Pin())
        return pin

    def begin_merge(self, group: Group) -> bool:
        """From here on, only the worker can reach their entries. False if somebody relies on their places."""
        self.merging = bool(group) and not (self._pins or self._state.ownership.dead_readers)
        for log, segment in group if self.merging else ():
            for chunk in log.disk.cached(segment):
                log.disk.uncache(chunk, self._state.now)
        return self.merging

    def end_merge(self, group: Group, merged: Sequence[tuple[Segment, MarkMap]]) -> None:
        """With nothing `merged`, the merge failed, and the group stays."""
        self.merging = False
        if merged:
            for log, segment in group:
                self.retire(log, segment, Outcome.MERGED)
            if any(segment.keyed for _, segment in group):
                self._state.keys.forget_runs({segment.run for _, segment in group})
            for record, marks in merged:
                self.adopt(record, marks)
            self.forget_ended_runs()

    def lose(self, log: Log, segment: SegmentState, fate: Fate) -> None:
        """Retire a segment that was lost through other hands."""
        state = self._state
        segment.damaged = fate is Fate.DAMAGED
        if fate is Fate.TAKEN and segment.run is log.run:
            state.spill(log, segment.end, dropping=True)  # whoever took the copies delivers them
        expired = fate is Fate.EVICTED and segment.newest <= state.cutoff + _CLOCK_SLACK
        self.retire(log, segment, DropReason.EXPIRED if expired else _DEPARTURES[fate])

    def retire(
        self, log: Log, segment: SegmentState, outcome: Departure, known: Sequence[Chunk] = ()
    ) -> None:
        """Count out a segment's queued entries. `known` is what could be read of those only on disk."""
        state = self._state
        log.note_loss(segment, outcome)
        state._leaving = log, outcome, None
        unloaded, cached = self.forget(log, segment)
        details = segment.unloaded_parts(known)
        state._count_out(log, sum((chunk.totals for chunk in cached), unloaded), outcome, [*cached, *details])
        if state.outbox.subscribers and not log.dead:
            spans = segment.unread.spans() + segment.delayed.within(segment.first, segment.end)
            for numbers in [*starmap(range, spans), *(chunk.numbers for chunk in cached)]:
                state.outbox.tell_departure(segment.run, numbers, outcome)
        state.keys.forget_oldest_while(lambda position: not state.is_pending(position))

    def count_trimmed(self, log: Log, lost: Totals, reason: DropReason) -> None:
        """Count a segment that was removed from the store without being claimed."""
        self._state.ledger.recovered += lost.entries
        self._state._count_out(log, lost, reason, ())

    def forget(self, log: Log, segment: SegmentState) -> tuple[Totals, list[Chunk]]:
        self.unindexed.pop(segment, None)
        self.origins.note_read(segment)
        return log.disk.forget(segment)

    def forget_ended_runs(self) -> None:
        """Let go of what is known of the runs that have nothing left here."""
        state = self._state
        if len(self.runs) > 1:
            present = {state.run, *(chunk.run for chunk in state.leased_chunks())}
            present.update(segment.run for log in (state.live, state.dead) for segment in log.disk.segments)
            for run in [run for run in self.runs.values() if run not in present]:
                del self.runs[run.id]
                self.origins.forget(run)
                state.live.forget_run(run)
                state.dead.forget_run(run)
