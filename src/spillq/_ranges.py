"""A map from half-open ranges to values, whose size follows the number of ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import compress, count, repeat
from operator import eq
from typing import Any, Self


class SpanMap[K: Any, V]:
    """Disjoint ranges in order. Neighbours with equal values are merged."""

    __slots__ = ("_ends", "_starts", "_values")

    def __init__(self) -> None:
        self._starts: list[K] = []
        self._ends: list[K] = []
        self._values: list[V] = []

    def __iter__(self) -> Iterator[tuple[K, K, V]]:
        return zip(self._starts, self._ends, self._values, strict=True)

    def __len__(self) -> int:
        return len(self._starts)

    def copy(self) -> Self:
        twin = type(self)()
        twin._starts, twin._ends, twin._values = self._starts[:], self._ends[:], self._values[:]
        return twin

    def first_from(self, point: K) -> tuple[K, K] | None:
        """The first range that ends after a point, cut to begin no earlier."""
        index = bisect_right(self._ends, point)
        return (max(self._starts[index], point), self._ends[index]) if index < len(self._ends) else None

    def get(self, point: K) -> V | None:
        index = bisect_right(self._ends, point)
        if index < len(self._starts) and self._starts[index] <= point:
            return self._values[index]
        return None

    def set(self, start: K, end: K, value: V) -> K:
        """Map a range. Return its end, once it is merged with its neighbours."""
        if start >= end:
            return end
        starts, ends, values = self._starts, self._ends, self._values
        if ends and ends[-1] == start and values[-1] == value:  # settling in order
            ends[-1] = end
            return end
        low = high = self.clear(start, end)
        if low and ends[low - 1] == start and values[low - 1] == value:
            low -= 1
            start = starts[low]
        if high < len(starts) and starts[high] == end and values[high] == value:
            end = ends[high]
            high += 1
        starts[low:high], ends[low:high], values[low:high] = (start,), (end,), (value,)
        return end

    def clear(self, start: K, end: K) -> int:
        """Unmap a range, and return the index at which it would stand."""
        starts, ends, values = self._starts, self._ends, self._values
        low, high = bisect_right(ends, start), bisect_left(starts, end)
        if low >= high or start >= end:
            return low
        head = [(starts[low], start, values[low])] if starts[low] < start else []
        tail = [(end, ends[high - 1], values[high - 1])] if ends[high - 1] > end else []
        kept = head + tail
        starts[low:high], ends[low:high], values[low:high] = zip(*kept, strict=True) if kept else ((), (), ())
        return low + len(head)

    def cover(self, start: K, end: K) -> list[tuple[K, K, V | None]]:
        """Cut a range wherever its value changes. Unmapped parts have the value None."""
        parts: list[tuple[K, K, V | None]] = []
        for index in range(bisect_right(self._ends, start), bisect_left(self._starts, end)):
            low, high = max(self._starts[index], start), min(self._ends[index], end)
            if start < low:
                parts.append((start, low, None))
            parts.append((low, high, self._values[index]))
            start = high
        if start < end:
            parts.append((start, end, None))
        return parts

    def ranges_of(self, value: V, start: K, end: K) -> list[tuple[K, K]]:
        """The whole ranges with this value that overlap a range."""
        near = slice(bisect_right(self._ends, start), bisect_left(self._starts, end))
        found = compress(count(near.start), map(eq, self._values[near], repeat(value), strict=False))
        return [(self._starts[index], self._ends[index]) for index in found]

    def within(self, start: K, end: K) -> list[tuple[K, K]]:
        """The mapped parts of a range."""
        return [(low, high) for low, high, value in self.cover(start, end) if value is not None]


class RangeMap[V](SpanMap[int, V]):
    __slots__ = ()
