"""Entries in bulk, kept as columns."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, compress
from operator import attrgetter
from typing import NamedTuple, Self, cast

from msgspec import Struct

from spillq._numbers import flags_of, spans_of
from spillq._records import Totals, entry_id

ENTRY_OVERHEAD = 96  # a bytes object's header, a time stamp and three list slots
LABEL_OVERHEAD = 160  # more for an entry with a key, attrs or an event count


class Run(NamedTuple):
    """The entries of one open or fork. Runs sort in delivery order."""

    rank: int
    id: str


Position = tuple[Run, int]
START: Position = (Run(-1, ""), 0)
END: Position = (Run(1 << 64, ""), 0)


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
shared_retry_state = lru_cache(maxsize=256)(RetryState)  # entries that fail alike need only one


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
    """Entries [start, end) of one run, which share a retry state. Entry `start` has the column index `low`.

    Chunks split, and merge only where they interleave. So a chunk lies in one segment.
    """

    def __init__(
        self,
        run: Run,
        start: int,
        payloads: list[bytes],
        metas: list[Meta | None],
        times: list[float],
        weight: tuple[int, int, int] | None = None,
    ) -> None:
        self.run = run
        self.low = 0
        self.entries = len(payloads)
        self.start = start
        self.end = start + self.entries
        self.payloads = payloads
        self.metas = metas
        self.times = times
        self.events, self.size, self.cost = weight or weigh(payloads, metas)
        self.retry = NO_RETRIES
        self.origin: Origin | None = None
        self.epoch: float | None = None  # added to a time gives the wall clock; None for this process's
        self.skew = 0.0  # added to a time gives this process's monotonic clock
        self.attrs: bytes | None = None  # those of every entry, once they are known to be equal
        self.cursor = 0  # the next column index that a fast pop takes

    def __len__(self) -> int:
        return self.entries

    @property
    def position(self) -> Position:
        return self.run, self.start

    @property
    def totals(self) -> Totals:
        return Totals(self.entries, self.events, self.size)

    @property
    def oldest(self) -> float:
        return self.times[self.low] + self.skew

    @property
    def numbers(self) -> Sequence[int]:
        return range(self.start, self.end)

    def spans(self) -> list[tuple[int, int]]:
        """Its numbers, as ranges of consecutive ones."""
        return [(self.start, self.end)]

    def has(self, seq: int) -> bool:
        return self.start <= seq < self.end

    def index_of(self, seq: int) -> int:
        """The column index of the first entry from `seq` on."""
        return seq - self.start + self.low

    def seq_at(self, index: int) -> int:
        """The number of the entry at a column index, or `end` just past the last."""
        return index - self.low + self.start

    def end_for_count(self, count: int) -> int:
        return self.seq_at(self.low + count) if count < self.entries else self.end

    @property
    def id_origin(self) -> Origin:
        return self.origin or Origin(self.run.id, 0)

    def ids(self) -> Iterator[str]:
        run, shift = self.id_origin
        return (entry_id(run, number + shift) for number in self.numbers)

    def like(self, model: Chunk) -> Self:
        """Take on all that the entries of a chunk share."""
        self.retry, self.epoch, self.skew, self.origin = model.retry, model.epoch, model.skew, model.origin
        self.attrs = model.attrs
        return self

    def slice(self, start: int, end: int) -> Chunk:
        low, high = start - self.start + self.low, end - self.start + self.low
        weight = (self.events, self.size, self.cost) if start == self.start and end == self.end else None
        payloads, metas, times = self.payloads[low:high], self.metas[low:high], self.times[low:high]
        return Chunk(self.run, start, payloads, metas, times, weight).like(self)

    def entry_at(self, index: int) -> Chunk:
        """One entry of the columns, even one that has left."""
        return self.slice(seq := self.seq_at(index), seq + 1)

    def head(self, end: int) -> Chunk:
        """The entries before `end`, with columns that hold nothing else."""
        return self if end == self.end and not self.low else self.slice(self.start, end)

    def cut_at(self, run: Run, seq: int) -> list[Chunk]:
        """This chunk, or its two parts if it has entries on both sides of a position."""
        if self.start < seq < self.end and self.run == run:
            return [self.slice(self.start, seq), self.slice(seq, self.end)]
        return [self]

    def only(self, bits: int) -> Chunk:
        """The entries whose bits are set, counting from `start`."""
        flags = flags_of(bits, self.end - self.start)
        numbers = self.numbers
        if not isinstance(numbers, range):
            flags = bytes([flags[number - self.start] for number in numbers])
        whole = self.head(self.end)
        if 0 not in flags:
            return whole
        payloads, metas = list(compress(whole.payloads, flags)), list(compress(whole.metas, flags))
        times = list(compress(whole.times, flags))
        return chunk_of(self.run, list(compress(numbers, flags)), payloads, metas, times).like(self)

    def consecutive_parts(self) -> list[Chunk]:
        return [self]

    def view(self) -> Chunk:
        """A second chunk over the same columns, which stays as it is when this one is split."""
        twin = object.__new__(type(self))
        twin.run, twin.low, twin.entries = self.run, self.low, self.entries
        twin.start, twin.end = self.start, self.end
        twin.payloads, twin.metas, twin.times = self.payloads, self.metas, self.times
        twin.events, twin.size, twin.cost = self.events, self.size, self.cost
        return twin.like(self)

    def without_payloads(self) -> Chunk:
        twin = self.view()
        twin.payloads, twin.times = [], []
        return twin

    def without(self, part: Chunk) -> list[Chunk]:
        """What is left once a slice is taken out. It may be this chunk, changed."""
        if part.start != self.start:
            sides = (self.start, part.start), (part.end, self.end)
            return [self.slice(start, end) for start, end in sides if start < end]
        self.advance(part)
        return [self]

    def advance(self, head: Chunk) -> None:
        low = self.low + head.entries
        self.start, self.low = self.seq_at(low), low
        self.subtract(head)

    def extend(self, following: Chunk) -> None:
        self.payloads += following.payloads
        self.metas += following.metas
        self.times += following.times
        self.end, self.entries = following.end, self.entries + following.entries
        self.events += following.events
        self.size += following.size
        self.cost += following.cost

    def subtract(self, part: Chunk) -> None:
        self.entries -= part.entries
        self.events -= part.events
        self.size -= part.size
        self.cost -= part.cost

    def reweigh(self) -> None:
        """Work out the sums again, after an interrupt."""
        high = self.index_of(self.end)
        self.entries = high - self.low
        self.events, self.size, self.cost = weigh(self.payloads[self.low : high], self.metas[self.low : high])

    def end_for_cost(self, cost: int) -> int:
        """The end of the shortest head that costs at least this much, or of the whole chunk."""
        if cost >= self.cost:
            return self.end
        index = self.low
        while cost > 0:
            cost -= entry_cost(self.payloads[index], self.metas[index])
            index += 1
        return self.seq_at(index)

    def end_for_size(self, size: float, end: int) -> int:
        """The end of the longest head before `end` whose payloads fit in `size` bytes."""
        if self.size <= size:
            return end
        sizes = accumulate(map(len, self.payloads[self.low : self.index_of(end)]))
        return self.seq_at(self.low + bisect_right(list(sizes), size))

    def end_for_attrs(self, attrs: bytes, end: int) -> int:
        """The end of the longest head before `end` whose entries all have these attrs."""
        metas = self.metas[self.low : self.index_of(end)]
        if metas and is_uniform(metas):
            metas = metas[:1]
        for index, meta in enumerate(metas, self.low):
            if (meta.attrs if meta else b"") != attrs:
                return self.seq_at(index)
        return end

    def end_for_time(self, cutoff: float) -> int:
        """The end of the entries pushed at or before `cutoff`."""
        high = self.low + self.entries
        return self.seq_at(bisect_right(self.times, cutoff, self.low, high, key=self.skew.__add__))

    def keyed(self) -> Iterator[tuple[int, bytes]]:
        metas = self.metas[self.low : self.low + self.entries]
        if not is_uniform(metas) or (metas[0] and metas[0].key):
            pairs = zip(self.numbers, metas, strict=True)
            yield from ((seq, meta.key) for seq, meta in pairs if meta and meta.key)


class SparseChunk(Chunk):
    """Some of the entries in [start, end), such as one partition's. The column `seqs` says which."""

    def __init__(
        self, run: Run, seqs: list[int], payloads: list[bytes], metas: list[Meta | None], times: list[float]
    ) -> None:
        super().__init__(run, seqs[0], payloads, metas, times)
        self.seqs, self.end = seqs, seqs[-1] + 1

    @property
    def numbers(self) -> Sequence[int]:
        return self.seqs[self.low :] if self.low else self.seqs

    def spans(self) -> list[tuple[int, int]]:
        return spans_of(self.numbers)

    def has(self, seq: int) -> bool:
        return seq == self.start or (self.start < seq < self.end and self.seq_at(self.index_of(seq)) == seq)

    def index_of(self, seq: int) -> int:
        return bisect_left(self.seqs, seq, self.low)

    def seq_at(self, index: int) -> int:
        return self.seqs[index] if index < len(self.seqs) else self.end

    def slice(self, start: int, end: int) -> Chunk:
        cut = slice(self.index_of(start), self.index_of(end))
        return chunk_of(self.run, self.seqs[cut], self.payloads[cut], self.metas[cut], self.times[cut]).like(
            self
        )

    def view(self) -> Chunk:
        twin = cast(SparseChunk, super().view())
        twin.seqs = self.seqs
        return twin

    def entry_at(self, index: int) -> Chunk:
        cut = slice(index, index + 1)
        return Chunk(self.run, self.seqs[index], self.payloads[cut], self.metas[cut], self.times[cut]).like(
            self
        )

    def consecutive_parts(self) -> list[Chunk]:
        return [self.slice(start, end) for start, end in self.spans()]


def chunk_of(
    run: Run, seqs: list[int], payloads: list[bytes], metas: list[Meta | None], times: list[float]
) -> Chunk:
    if seqs and seqs[-1] - seqs[0] >= len(seqs):
        return SparseChunk(run, seqs, payloads, metas, times)
    return Chunk(run, seqs[0] if seqs else 0, payloads, metas, times)


position_of, end_of = attrgetter("run", "start"), attrgetter("run", "end")
