"""Merging small runs, so that what a backlog costs follows its size and not the number of restarts."""

import math
from collections.abc import Iterator

from spillq._buffer.state import Log, SegmentState, State
from spillq._buffer.state.segments import Group
from spillq._buffer.worker.block_io import BlockIO, Turn
from spillq._buffer.worker.segment_reader import SegmentReader
from spillq._errors import StoreError
from spillq._format.chunk import NO_RETRIES, Chunk, Origin, Run, cost_of
from spillq._format.marks import MarkMap
from spillq._records import NOTHING, new_run_id
from spillq._storage.frame import Effort
from spillq._storage.protocol import Marks, MergedSegment, Merging, Segment, SegmentGone, SegmentKey

_FEWEST_RUNS, _MOST_RUNS = 8, 64  # in one merge
_TINY = 32 << 10  # memory cost up to which a run takes less than its own files do
_AFTER_FAILURE = 60.0


class Merger:
    def __init__(self, state: State, turn: Turn, io: BlockIO, reader: SegmentReader) -> None:
        self._state = state
        self._turn = turn
        self._io = io
        self._reader = reader
        self._session = io.session if isinstance(io.session, Merging) else None
        self._retry_at = -math.inf

    def merge_some(self) -> None:
        state, merged = self._state, []
        if not self._session or len(state.segments.runs) < 3 or state.now < self._retry_at:
            return
        with self._turn:
            if not state.segments.begin_merge(group := next(self._groups(), [])):
                return
        try:
            merged = list(map(self._reader.with_marks, self._merge(self._session, group)))
        except StoreError:  # nothing has changed
            self._retry_at = state.now + _AFTER_FAILURE
        finally:
            with self._turn:
                state.segments.end_merge(group, merged)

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

    def _merge(self, session: Merging, group: Group) -> list[Segment]:
        state, run = self._state, Run(0, new_run_id())
        chunks: dict[bool, list[Chunk]] = {}
        for log, segment in group:
            if (parts := self._read(log, segment)) is None:
                return []
            for part in [it for whole in parts for it in whole.consecutive_parts()]:
                merged = chunks.setdefault(log.dead, [])
                merged.append(_renumbered(part, run, merged[-1].end if merged else 0))
        key_id = group[0][1].key_id
        new = [self._encode(SegmentKey(run.id, dead, 0), key_id, it) for dead, it in chunks.items()]
        size = sum(len(block.data) for record in new for block in record.blocks)
        if not new or size > max(state.budget.unreserved, 0) + state.budget.kept_back:
            raise StoreError("there is no room for a merge")
        return self._io.call(lambda _: session.merge([segment.key for _, segment in group], run.id, new))

    def _read(self, log: Log, segment: SegmentState) -> list[Chunk] | None:
        try:
            parts = self._io.read_whole(segment)
        except SegmentGone as error:
            self._reader.lose(log, segment, error)
            return None
        if parts is None:
            with self._turn:
                segment.note_damage()
        return parts

    def _encode(self, key: SegmentKey, key_id: str, chunks: list[Chunk]) -> MergedSegment:
        retried = MarkMap()
        for chunk in chunks:
            if chunk.retry != NO_RETRIES:
                retried.set(chunk, chunk.retry)
        marks = Marks(NOTHING, self._io.encode_marks(key, key_id, retried)) if retried else None
        return MergedSegment(key.dead, self._io.encode(key, key_id, chunks, Effort.NORMAL), marks)


def _renumbered(part: Chunk, run: Run, start: int) -> Chunk:
    """The same entries in another run, on the wall clock, since each old run had an epoch of its own."""
    assert part.epoch is not None
    chunk = Chunk(run, start, part.payloads, part.metas, [time + part.epoch for time in part.times])
    origin = part.id_origin
    chunk.retry, chunk.origin = part.retry, Origin(origin.run, origin.shift + part.start - start)
    chunk.epoch = 0.0
    return chunk
