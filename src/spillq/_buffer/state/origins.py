"""Where the entries of merged runs are, by the ids that they had before and keep."""

from collections.abc import Iterable

from spillq._buffer.state.disk_tier import SegmentState
from spillq._format.chunk import Chunk, Origin, Position, Run
from spillq._ranges import RangeMap


class Origins:
    """It learns of a block when that is read, and an id that it does not know has the rest read."""

    def __init__(self) -> None:
        self.unread: dict[SegmentState, None] = {}
        self._by_run: dict[Run, RangeMap[Origin]] = {}
        self._by_origin: dict[str, list[tuple[range, Run, int]]] = {}

    def learn(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            if origin := chunk.origin:
                known = self._by_run.setdefault(chunk.run, RangeMap())
                if not known.get(chunk.start):
                    known.set(chunk.start, chunk.end, origin)
                    numbers = range(chunk.start + origin.shift, chunk.end + origin.shift)
                    self._by_origin.setdefault(origin.run, []).append((numbers, chunk.run, origin.shift))

    def note_read(self, segment: SegmentState) -> None:
        self.unread.pop(segment, None)

    def forget(self, run: Run) -> None:
        for name in {origin.run for _, _, origin in self._by_run.pop(run, ())}:
            if others := [span for span in self._by_origin.pop(name) if span[1] != run]:
                self._by_origin[name] = others

    def position_of(self, run_id: str, number: int) -> Position | None:
        for numbers, run, shift in self._by_origin.get(run_id, ()):
            if number in numbers:
                return run, number - shift
        return None

    def id_parts(self, run: Run, seq: int) -> tuple[str, int]:
        origin = self._by_run[run].get(seq) if run in self._by_run else None
        return (origin.run, seq + origin.shift) if origin else (run.id, seq)
