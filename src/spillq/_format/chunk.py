"""Entries in bulk: runs of consecutive entries kept as columns, and ordered lists of them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, islice
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from spillq._records import Totals, entry_id

ENTRY_OVERHEAD = 96  # a bytes object's header, a time stamp and three list slots
LABEL_OVERHEAD = 160  # more for an entry with a key, attrs or an event count


class Run(NamedTuple):
    """The entries of one open or fork. Runs sort in delivery order."""

    rank: int
    id: str


Position = tuple[Run, int]


class Origin(NamedTuple):
    """Whose ids the entries of a merged run keep: entry `seq` has the number `seq + shift` of `run`."""

    run: str
    shift: int


class Meta(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    """What an entry has beside its payload. Plain bytes with nothing else have None instead."""

    packed: bool  # the payload is msgpack
    events: int = 1
    attrs: bytes = b""
    key: bytes = b""
    dead_record: bytes = b""  # why it is a dead letter

    @property
    def cost(self) -> int:
        size = len(self.attrs) + len(self.key) + len(self.dead_record)
        return size + LABEL_OVERHEAD if size or self.events != 1 else 0


PACKED = Meta(True)


class RetryState(Struct, frozen=True, gc=False):
    """What has happened to an entry since it was pushed."""

    attempts: int = 0
    error: str | None = None
    not_before: float = 0.0  # monotonic; 0 for no delay
    progress: bytes = b""


NO_RETRIES = RetryState()


def entry_cost(data: bytes, meta: Meta | None) -> int:
    return len(data) + ENTRY_OVERHEAD + (meta.cost if meta else 0)


def cost_of(totals: Totals) -> int:
    """The memory cost of entries, leaving out their keys and attrs."""
    return totals.bytes + totals.entries * ENTRY_OVERHEAD


def is_uniform(metas: list[Meta | None]) -> bool:
    return metas[0] == metas[-1] and metas.count(metas[0]) == len(metas)


def weigh(payloads: list[bytes], metas: list[Meta | None]) -> tuple[int, int, int]:
    """The events, payload bytes and memory cost of some entries."""
    count = len(payloads)
    size = len(payloads[0]) if count == 1 else sum(map(len, payloads))
    cost = size + count * ENTRY_OVERHEAD
    if count == 1 or (count and is_uniform(metas)):
        meta = metas[0]
        return (count * meta.events, size, cost + count * meta.cost) if meta else (count, size, cost)
    for meta in metas:
        if meta:
            count += meta.events - 1
            cost += meta.cost
    return count, size, cost


class Chunk:
    """Entries [start, end) of one run, which share a retry state. Column index 0 is entry `base`.

    Chunks split and never merge, and a block is made of whole chunks, so a chunk lies in one block.
    """

    def __init__(
        self, run: Run, start: int, payloads: list[bytes], metas: list[Meta | None], times: list[float]
    ) -> None:
        self.run = run
        self.base = self.start = start
        self.end = start + len(payloads)
        self.payloads = payloads
        self.metas = metas
        self.times = times
        self.events, self.size, self.cost = weigh(payloads, metas)
        self.retry = NO_RETRIES
        self.origin: Origin | None = None
        self.epoch: float | None = None  # added to a time gives the wall clock; None for this process's
        self.skew = 0.0  # added to a time gives this process's monotonic clock
        self.cursor = 0  # the next column index that a fast pop takes

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def position(self) -> Position:
        return self.run, self.start

    @property
    def totals(self) -> Totals:
        return Totals(self.end - self.start, self.events, self.size)

    @property
    def oldest(self) -> float:
        return self.times[self.start - self.base] + self.skew

    @property
    def id_range(self) -> tuple[str, range]:
        """The run and the numbers in its entries' ids."""
        run, shift = self.origin or (self.run.id, 0)
        return run, range(self.start + shift, self.end + shift)

    def ids(self) -> Iterator[str]:
        run, numbers = self.id_range
        return (entry_id(run, number) for number in numbers)

    def slice(self, start: int, end: int) -> "Chunk":
        low, high = start - self.base, end - self.base
        part = Chunk(self.run, start, self.payloads[low:high], self.metas[low:high], self.times[low:high])
        part.retry, part.epoch, part.skew, part.origin = self.retry, self.epoch, self.skew, self.origin
        return part

    def head(self, end: int) -> "Chunk":
        """The entries before `end`, with columns that hold nothing else."""
        return self if end == self.end and self.start == self.base else self.slice(self.start, end)

    def view(self) -> "Chunk":
        """A second chunk over the same columns, which stays as it is when this one is split."""
        twin = Chunk.__new__(Chunk)
        twin.run, twin.base, twin.start, twin.end = self.run, self.base, self.start, self.end
        twin.payloads, twin.metas, twin.times = self.payloads, self.metas, self.times
        twin.events, twin.size, twin.cost = self.events, self.size, self.cost
        twin.retry, twin.epoch, twin.skew, twin.origin = self.retry, self.epoch, self.skew, self.origin
        return twin

    def without_payloads(self) -> "Chunk":
        twin = self.view()
        twin.payloads, twin.times = [], []
        return twin

    def advance(self, head: "Chunk") -> None:
        self.start = head.end
        self.events -= head.events
        self.size -= head.size
        self.cost -= head.cost

    def end_for_cost(self, cost: int) -> int:
        """The end of the shortest head that costs at least this much, or of the whole chunk."""
        if cost >= self.cost:
            return self.end
        seq = self.start
        while cost > 0:
            cost -= entry_cost(self.payloads[seq - self.base], self.metas[seq - self.base])
            seq += 1
        return seq

    def end_for_size(self, size: float, end: int) -> int:
        """The end of the longest head before `end` whose payloads fit in `size` bytes."""
        if self.size <= size:
            return end
        sizes = accumulate(map(len, self.payloads[self.start - self.base : end - self.base]))
        return self.start + bisect_right(list(sizes), size)

    def end_for_attrs(self, attrs: bytes, end: int) -> int:
        """The end of the longest head before `end` whose entries all have these attrs."""
        metas = self.metas[self.start - self.base : end - self.base]
        if metas and is_uniform(metas):
            metas = metas[:1]
        for offset, meta in enumerate(metas):
            if (meta.attrs if meta else b"") != attrs:
                return self.start + offset
        return end

    def end_for_time(self, cutoff: float) -> int:
        """The end of the entries pushed at or before `cutoff`."""
        low, high = self.start - self.base, self.end - self.base
        return self.base + bisect_right(self.times, cutoff, low, high, key=self.skew.__add__)

    def keyed(self) -> Iterator[tuple[int, bytes]]:
        metas = self.metas[self.start - self.base : self.end - self.base]
        if not is_uniform(metas) or (metas[0] and metas[0].key):
            yield from ((seq, meta.key) for seq, meta in enumerate(metas, self.start) if meta and meta.key)


position_of, end_of = attrgetter("run", "start"), attrgetter("run", "end")


class ChunkList:
    """Chunks in delivery order, with their sums."""

    __slots__ = ("chunks", "cost", "entries", "size")

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.entries = self.size = self.cost = 0

    def add(self, chunk: Chunk) -> None:
        chunks = self.chunks
        if not chunks or (chunks[-1].run, chunks[-1].start) < (chunk.run, chunk.start):
            chunks.append(chunk)
        else:
            chunks.insert(self._index(chunk.run, chunk.start), chunk)
        self.entries += chunk.end - chunk.start
        self.size += chunk.size
        self.cost += chunk.cost

    def remove(self, part: Chunk) -> None:
        """Take out a listed chunk, or a slice of one."""
        chunks = self.chunks
        is_first = chunks[0].start == part.start and chunks[0].run == part.run
        index = 0 if is_first else self._index(part.run, part.start)
        chunk = chunks[index]
        if part.start == chunk.start and part.end < chunk.end:
            chunk.advance(part)
        elif part.start == chunk.start:
            del chunks[index]
        else:
            sides = (chunk.start, part.start), (part.end, chunk.end)
            chunks[index : index + 1] = [chunk.slice(start, end) for start, end in sides if start < end]
        self.entries -= part.end - part.start
        self.size -= part.size
        self.cost -= part.cost

    def find(self, run: Run, seq: int) -> Chunk | None:
        if self.chunks and (chunk := self.chunks[0]).run is run and seq < chunk.end:
            return chunk if chunk.start <= seq else None
        index = self._index(run, seq)
        if index < len(self.chunks) and (chunk := self.chunks[index]).run == run and chunk.start <= seq:
            return chunk
        return None

    def from_position(self, run: Run, seq: int) -> Iterator[Chunk]:
        """The chunks that end after a position."""
        return islice(self.chunks, self._index(run, seq), None)

    def between(self, run: Run, start: int, end: int) -> list[Chunk]:
        """The chunks that overlap [start, end)."""
        return self.chunks[self._index(run, start) : bisect_left(self.chunks, (run, end), key=position_of)]

    def _index(self, run: Run, seq: int) -> int:
        return bisect_right(self.chunks, (run, seq), key=end_of)
