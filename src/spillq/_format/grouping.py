"""Taking a chunk apart by attrs, and putting interleaved chunks together again."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import accumulate, chain, groupby, pairwise, repeat
from operator import attrgetter, itemgetter
from typing import Any

from spillq._format.chunk import Chunk, SparseChunk, chunk_of, is_uniform

_traits_of = attrgetter("retry", "epoch", "skew", "origin")
_NEARBY = 32
_JOINED_COST = 2 << 20

Columns = Sequence[Sequence[Any]]


def _columns_of(chunk: Chunk) -> Columns:
    whole = chunk.head(chunk.end)
    return whole.numbers, whole.payloads, whole.metas, whole.times


def _pick(columns: Columns, indexes: Sequence[int]) -> list[list[Any]]:
    if len(indexes) == 1:
        return [[column[indexes[0]]] for column in columns]
    pick = itemgetter(*indexes)
    return [list(pick(column)) for column in columns]


def _gathered_column(index: int) -> Any:
    return property(lambda chunk: chunk._gather()[index])


class GroupedChunk(SparseChunk):
    """A queued chunk of several partitions, any of which can leave at a cost that ignores the others.

    `groups` says which entries are left, as indexes into the columns of the chunk that it was made from.
    Its own columns are gathered only if something else reads them.
    """

    seqs, payloads, metas, times = map(_gathered_column, range(4))

    def __init__(self, chunk: Chunk, columns: Columns, groups: dict[bytes, list[int]]) -> None:
        self.run, self.start, self.end, self.low = chunk.run, chunk.start, chunk.end, 0
        self.entries, self.events, self.size, self.cost = chunk.entries, chunk.events, chunk.size, chunk.cost
        self.like(chunk)
        self.groups = groups
        self._source = columns
        self._offered: Chunk | None = None
        self._gathered: Columns | None = None

    def _gather(self) -> Columns:
        if self._gathered is None:
            self._gathered = _pick(self._source, sorted(chain.from_iterable(self.groups.values())))
        return self._gathered

    @property
    def oldest(self) -> float:
        time: float = self._source[3][self._source_index(self.start)]
        return time + self.skew

    def has(self, seq: int) -> bool:
        if not self.start <= seq < self.end:
            return False
        return self.first_of(self._attrs_at(self._source_index(seq)), seq) == seq

    def head(self, end: int) -> Chunk:
        return self.slice(self.start, end)

    def view(self) -> Chunk:
        return self.head(self.end)

    def reweigh(self) -> None:
        self._gathered = None
        if self.groups:
            self.start, self.end = self.seqs[0], self.seqs[-1] + 1
            super().reweigh()
        else:
            self.end, self.entries = self.start, 0

    def first_of(self, attrs: bytes, start: int) -> int | None:
        """The number of a partition's first entry from `start` on."""
        group = self.groups.get(attrs, ())
        at = self._skip(group, start)
        return self._source[0][group[at]] if at < len(group) else None

    def first_other_than(self, excluded: Container[bytes], start: int) -> tuple[int, bytes] | None:
        """The number and the attrs of the first entry from `start` on whose attrs are not excluded."""
        seqs, low = self._source[0], self._source_index(max(start, self.start))
        if start <= self.start and (attrs := self._attrs_at(low)) not in excluded:
            return self.start, attrs
        for index in range(low, min(low + _NEARBY, len(seqs))):  # quicker than a look at every group
            if (attrs := self._attrs_at(index)) not in excluded and self.first_of(attrs, start) == seqs[
                index
            ]:
                return seqs[index], attrs
        firsts = ((self.first_of(attrs, start), attrs) for attrs in self.groups if attrs not in excluded)
        return min(((seq, attrs) for seq, attrs in firsts if seq is not None), default=None)

    def part_of(self, attrs: bytes, start: int, end: int, most_entries: int) -> Chunk | None:
        """A partition's first entries within [start, end). They stay here until `without` takes them out."""
        group = self.groups.get(attrs)
        if not group:
            return None
        low = self._skip(group, start)
        high = min(low + most_entries, len(group) if end >= self.end else self._skip(group, end))
        if low >= high:
            return None
        if high - low == 1:
            (seqs, payloads, metas, times), at = self._source, group[low]
            part = Chunk(self.run, seqs[at], [payloads[at]], [metas[at]], [times[at]])
        else:
            part = chunk_of(self.run, *_pick(self._source, group[low:high]))
        self._offered = part.like(self)
        part.attrs = attrs
        return part

    def without(self, part: Chunk) -> list[Chunk]:
        if part is not self._offered:
            return self.view().without(part)
        assert part.attrs is not None
        self._offered, group = None, self.groups[part.attrs]
        if part.entries == len(group):
            del self.groups[part.attrs]
            last = group[-1]
        else:
            low = self._skip(group, part.start)
            last = group[low + part.entries - 1]
            del group[low : low + part.entries]
        self.subtract(part)
        if part.start == self.start:
            self.start = self._source[0][self._first_index(last + 1 if part.entries == 1 else None)]
        if part.end == self.end:
            self.end = self._source[0][max(map(itemgetter(-1), self.groups.values()))] + 1
        self._gathered = None
        return [self]

    def _first_index(self, guess: int | None) -> int:
        """The guess spares a look at every group, where each entry has attrs of its own."""
        if guess is not None and (group := self.groups.get(self._attrs_at(guess))) and group[0] == guess:
            return guess
        return min(self.groups.values())[0]

    def _attrs_at(self, index: int) -> bytes:
        meta = self._source[2][index]
        return meta.attrs if meta else b""

    def _source_index(self, seq: int) -> int:
        seqs = self._source[0]
        return seq - seqs.start if isinstance(seqs, range) else bisect_left(seqs, seq)

    def _skip(self, group: Sequence[int], seq: int) -> int:
        """How many of a group's entries come before `seq`."""
        return bisect_left(group, self._source_index(seq)) if seq > self.start else 0


def grouped(chunk: Chunk) -> Chunk:
    """The chunk itself with its `attrs` known, or else its entries as a GroupedChunk."""
    if chunk.attrs is not None or isinstance(chunk, GroupedChunk):
        return chunk
    if is_uniform(metas := chunk.metas[chunk.low :]):
        chunk.attrs = metas[0].attrs if metas[0] else b""
        return chunk
    groups: defaultdict[bytes, list[int]] = defaultdict(list)
    for index, meta in enumerate(metas):
        groups[meta.attrs if meta else b""].append(index)
    if len(groups) == 1:
        [chunk.attrs] = groups
        return chunk
    return GroupedChunk(chunk, _columns_of(chunk), groups)


def join_mixed(chunks: Iterable[Chunk]) -> list[Chunk]:
    """Make one chunk of new neighbours whose attrs vary, so that a batch comes in fewer parts."""
    joined: list[Chunk] = []
    for chunk in chunks:
        last = joined[-1] if joined else None
        is_next = last is not None and last.end == chunk.start and type(last) is type(chunk) is Chunk
        is_alike = last and is_next and last.cost < _JOINED_COST and _traits_of(last) == _traits_of(chunk)
        if last and is_alike and not is_uniform(chunk.metas):
            last.extend(chunk)
        else:
            joined.append(chunk)
    return joined


def clusters_of(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Chunks of one run, in order of their starts, with those that interleave kept together."""
    cluster: list[Chunk] = []
    end = 0
    for chunk in chunks:
        if cluster and chunk.start >= end:
            yield cluster
            cluster = []
        cluster.append(chunk)
        end = max(end, chunk.end)
    if cluster:
        yield cluster


def interleave(cluster: Sequence[Chunk]) -> list[Chunk]:
    """The same entries, each once, as new chunks that do not overlap."""
    if len(cluster) == 1:
        return [cluster[0].slice(cluster[0].start, cluster[0].end)]
    traits = list(map(_traits_of, cluster))
    models = (repeat(traits.index(mine), len(chunk)) for mine, chunk in zip(traits, cluster, strict=True))
    columns = [list(chain.from_iterable(column)) for column in zip(*map(_columns_of, cluster), strict=True)]
    index_of = dict(zip(columns[0], range(len(columns[0])), strict=True))
    order = list(map(index_of.__getitem__, sorted(index_of)))
    *columns, model_of = _pick([*columns, list(chain.from_iterable(models))], order)
    cuts = list(accumulate((len(list(alike)) for _, alike in groupby(model_of)), initial=0))
    merged = []
    for low, high in pairwise(cuts):
        chunk = chunk_of(cluster[0].run, *(column[low:high] for column in columns)).like(
            cluster[model_of[low]]
        )
        chunk.attrs = None
        merged.append(chunk)
    return merged
