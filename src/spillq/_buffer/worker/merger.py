"""Merging small runs, so that what a backlog costs follows its size and not the number of restarts."""

import math
import os
from collections.abc import Iterator

from spillq._buffer.state.disk_tier import SegmentState
from spillq._buffer.state.log import Log, Outcome
from spillq._buffer.state.state import State
from spillq._buffer.worker.block_io import BlockIO
from spillq._buffer.worker.segment_reader import SegmentReader, Turn
from spillq._buffer.worker.store_updates import StoreUpdates
from spillq._errors import StoreError
from spillq._format.blocks import Mark, encode_marks, unsettled_parts
from spillq._format.chunk import NO_RETRIES, Chunk, Origin, Run, cost_of
from spillq._records import NOTHING
from spillq._storage.frame import Effort
from spillq._storage.protocol import Marks, MergedSegment, Merging, SegmentKey

_FEWEST_RUNS, _MOST_RUNS = 8, 64  # in one merge
_TINY = 32 << 10  # memory cost up to which a run takes less than its own files do
_AFTER_FAILURE = 60.0

Group = list[tuple[Log, SegmentState]]


class Merger:
    def __init__(
        self, state: State, io: BlockIO, reader: SegmentReader, updates: StoreUpdates, turn: Turn
    ) -> None:
        self._state = state
        self._io = io
        self._reader = reader
        self._updates = updates
        self._turn = turn
        self._session = io.session if isinstance(io.session, Merging) else None
        self._retry_at = -math.inf

    def merge_some(self) -> None:
        state = self._state
        if not self._session or len(state.runs) < 3 or state.now < self._retry_at or self._updates.pending:
            return
        with self._turn():
            group = [] if state.pins or state.dead_readers else next(self._groups(), [])
            for log, segment in group:  # from here on, only the worker can reach their entries
                for chunk in log.disk.cached(segment):
                    log.disk.uncache(chunk, state.now)
            state.merging = bool(group)
        try:
            if group:
                self._merge(self._session, group)
        except StoreError:  # nothing has changed
            self._retry_at = state.now + _AFTER_FAILURE
        finally:
            state.merging = False

    def _groups(self) -> Iterator[Group]:
        """Neighbouring runs that are worth merging, newest first.

        A run joins newer ones only if it is not much larger than they are, so that an entry is rewritten
        only a few times.
        """
        state = self._state
        by_run: dict[Run, Group] = {}
        for log in (state.live, state.dead):
            for segment in log.disk.segments:
                by_run.setdefault(segment.run, []).append((log, segment))
        runs: list[Group] = []
        total = 0
        for run in sorted(by_run.keys() - {state.run}, reverse=True):
            segments = by_run[run]
            cost = sum(cost_of(segment.live) for _, segment in segments)
            idle = all(not segment.damaged and log.disk.is_all_queued(segment) for log, segment in segments)
            alike = idle and (not runs or segments[0][1].key_id == runs[0][0][1].key_id)
            overflows = total + cost > state.budget.batch_cost or len(runs) == _MOST_RUNS
            if runs and (not alike or overflows or cost > max(2 * total, _TINY)):
                half_full = 2 * total >= state.budget.batch_cost
                if len(runs) >= (2 if half_full and overflows else _FEWEST_RUNS):
                    yield [record for segments in reversed(runs) for record in segments]
                runs, total = [], 0
            if idle and cost <= state.budget.batch_cost:
                runs.append(segments)
                total += cost
        if len(runs) >= _FEWEST_RUNS:
            yield [record for segments in reversed(runs) for record in segments]

    def _merge(self, session: Merging, group: Group) -> None:
        state, run = self._state, Run(0, os.urandom(10).hex())
        chunks: dict[bool, list[Chunk]] = {}
        for log, segment in group:
            if (parts := self._read(log, segment)) is None:
                return
            for part in parts:
                merged = chunks.setdefault(log.dead, [])
                merged.append(_renumbered(part, run, merged[-1].end if merged else 0))
        new = [
            self._encode(SegmentKey(run.id, dead, 0), group[0][1].key_id, it) for dead, it in chunks.items()
        ]
        size = sum(len(block.data) for record in new for block in record.blocks)
        if not new or size > max(state.budget.unreserved, 0) + state.budget.kept_back:
            raise StoreError("there is no room for a merge")
        segments = self._io.call(lambda _: session.merge([segment.key for _, segment in group], run.id, new))
        marked = [self._reader.with_marks(record) for record in segments]
        with self._turn():
            for log, segment in group:
                state.lose(log, segment, Outcome.MERGED)
            if any(segment.keyed for _, segment in group):
                state.keys.forget_runs({segment.run for _, segment in group})
            for record, marks in marked:
                self._reader.adopt(record, marks)
            state.forget_ended_runs()

    def _read(self, log: Log, segment: SegmentState) -> list[Chunk] | None:
        """A segment's unsettled entries, or None if they are not all there."""
        parts: list[Chunk] = []
        start = segment.first
        while start < segment.end:
            chunks, start = self._reader.read(log, segment, start, segment.end)
            parts += (part for it in chunks for part in unsettled_parts(it, segment.marks, it.start, it.end))
        segment.damaged |= not segment.gone and sum((part.totals for part in parts), NOTHING) != segment.live
        return None if segment.gone or segment.damaged else parts

    def _encode(self, key: SegmentKey, key_id: str, chunks: list[Chunk]) -> MergedSegment:
        state, io = self._state, self._io
        blocks = io.encode(key, key_id, chunks, 0.0, state.budget.block_cost, Effort.NORMAL)
        notes: list[tuple[int, int, Mark]] = [
            (it.start, it.end, it.retry) for it in chunks if it.retry != NO_RETRIES
        ]
        now, epoch = state.clock.monotonic(), state.follow_wall_clock()
        marks = Marks(NOTHING, encode_marks(key, notes, now, epoch, io.cipher_for(key_id)))
        return MergedSegment(key.dead, blocks, marks if notes else None)


def _renumbered(part: Chunk, run: Run, start: int) -> Chunk:
    """The same entries in another run, on the wall clock, since each old run had an epoch of its own."""
    assert part.epoch is not None
    chunk = Chunk(run, start, part.payloads, part.metas, [time + part.epoch for time in part.times])
    origin = part.origin or Origin(part.run.id, 0)
    chunk.retry, chunk.origin = part.retry, Origin(origin.run, origin.shift + part.start - start)
    return chunk
