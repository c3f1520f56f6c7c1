"""Chunks in delivery order, with their sums."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import islice

from spillq._format.chunk import Chunk, Run, end_of, position_of
from spillq._format.grouping import interleave


class ChunkList:
    """No two of its chunks overlap: those that would are merged."""

    __slots__ = ("chunks", "cost", "entries", "size")

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.entries = self.size = self.cost = 0

    def add(self, chunk: Chunk) -> None:
        chunks = self.chunks
        if not chunks or (chunks[-1].run, chunks[-1].end) <= (chunk.run, chunk.start):
            chunks.append(chunk)
        else:
            low = self._index(chunk.run, chunk.start)
            high = bisect_left(chunks, (chunk.run, chunk.end), low, key=position_of)
            chunks[low:high] = interleave([*chunks[low:high], chunk]) if low < high else [chunk]
        self.entries += chunk.entries
        self.size += chunk.size
        self.cost += chunk.cost

    def remove(self, part: Chunk) -> None:
        """Take out a listed chunk, or a part of one."""
        chunks = self.chunks
        is_first = part.start < chunks[0].end and chunks[0].run == part.run
        index = 0 if is_first else self._index(part.run, part.start)
        if part.entries == chunks[index].entries:
            del chunks[index]
        else:
            chunks[index : index + 1] = chunks[index].without(part)
        self.entries -= part.entries
        self.size -= part.size
        self.cost -= part.cost

    def replace(self, chunk: Chunk, *parts: Chunk) -> None:
        """Keep the entries of a listed chunk in another form."""
        index = self._index(chunk.run, chunk.start)
        self.chunks[index : index + 1] = parts

    def cut_at(self, run: Run, seq: int) -> None:
        """Leave no chunk with entries on both sides of a position."""
        if (chunk := self.after(run, seq)) and chunk.position < (run, seq):
            self.replace(chunk, *chunk.cut_at(run, seq))

    def after(self, run: Run, seq: int) -> Chunk | None:
        """The first chunk that ends after a position."""
        chunks = self.chunks
        if chunks and chunks[0].run is run and seq < chunks[0].end:
            return chunks[0]
        index = self._index(run, seq)
        return chunks[index] if index < len(chunks) else None

    def find(self, run: Run, seq: int) -> Chunk | None:
        chunk = self.after(run, seq) if self.chunks else None
        return chunk if chunk is not None and chunk.run == run and chunk.has(seq) else None

    def from_position(self, run: Run, seq: int) -> Iterator[Chunk]:
        """The chunks that end after a position."""
        return islice(self.chunks, self._index(run, seq), None)

    def between(self, run: Run, start: int, end: int) -> list[Chunk]:
        """The chunks that overlap [start, end)."""
        return self.chunks[self._index(run, start) : bisect_left(self.chunks, (run, end), key=position_of)]

    def _index(self, run: Run, seq: int) -> int:
        return bisect_right(self.chunks, (run, seq), key=end_of)
