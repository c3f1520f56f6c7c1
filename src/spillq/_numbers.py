"""Sets of entry numbers, which stay small when the numbers are scattered, as one partition's are.

*Bits* are an int whose bit `i` says whether `start + i` is in a set.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from operator import sub

from spillq._ranges import RangeMap

PAGE = 2048  # numbers whose bits are kept together

_AS_FLAGS = bytes.maketrans(b"01", b"\0\1")
_ONES = re.compile(b"\1+")


def bits_of(numbers: Sequence[int]) -> int:
    """Of numbers in order, from the first."""
    last = numbers[-1]
    digits = bytearray(b"0") * (last - numbers[0] + 1)
    for number in numbers:
        digits[last - number] = 49
    return int(digits, 2)


def flags_of(bits: int, width: int = 0) -> bytes:
    """One byte, 0 or 1, for each bit."""
    return f"{bits:0{width}b}".encode().translate(_AS_FLAGS)[::-1]


def spans_of(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """Numbers in order, as ranges of consecutive ones."""
    ends = [number + 1 for number in numbers]
    gaps = list(map(sub, numbers[1:], ends, strict=False))
    return list(
        zip([numbers[0], *compress(numbers[1:], gaps)], [*compress(ends, gaps), ends[-1]], strict=True)
    )


def _ones(count: int) -> int:
    return (1 << count) - 1


class Bitmap:
    __slots__ = ("pages",)

    def __init__(self, pages: dict[int, int] | None = None) -> None:
        self.pages = pages or {}  # by their first numbers; none is zero

    def __contains__(self, number: int) -> bool:
        offset = number % PAGE
        return bool(self.pages.get(number - offset, 0) >> offset & 1)

    def add(self, start: int, bits: int) -> None:
        page = start - start % PAGE
        bits <<= start - page
        while bits:
            if part := bits & _WHOLE_PAGE:
                self.pages[page] = self.pages.get(page, 0) | part
            page, bits = page + PAGE, bits >> PAGE

    def clear(self, start: int, end: int) -> None:
        for page in self._pages_within(start, end):
            cleared = _ones(min(end - page, PAGE)) ^ _ones(max(start - page, 0))
            if left := self.pages[page] & ~cleared:
                self.pages[page] = left
            else:
                del self.pages[page]

    def bits(self, start: int, end: int) -> int:
        first = start - start % PAGE
        bits = sum(self.pages[page] << page - first for page in self._pages_within(start, end))
        return bits and bits >> start - first & _ones(end - start)

    def first_from(self, start: int) -> int | None:
        for page in sorted(page for page in self.pages if page + PAGE > start):
            low = max(page, start)
            if bits := self.pages[page] >> low - page:
                return low + (bits & -bits).bit_length() - 1
        return None

    def spans(self) -> Iterator[tuple[int, int]]:
        for page, bits in sorted(self.pages.items()):
            yield from ((page + it.start(), page + it.end()) for it in _ONES.finditer(flags_of(bits)))

    def _pages_within(self, start: int, end: int) -> list[int]:
        wanted = range(start - start % PAGE, end, PAGE) if start < end else range(0)
        fewer: Iterable[int] = wanted if len(wanted) < len(self.pages) else self.pages
        return [page for page in fewer if page in wanted and page in self.pages]


_WHOLE_PAGE = _ones(PAGE)


class NumberSet:
    """Ranges where numbers come in runs, and a bitmap where they do not."""

    __slots__ = ("_ranges", "_scattered")

    def __init__(self) -> None:
        self._ranges: RangeMap[bool] = RangeMap()
        self._scattered = Bitmap()

    def __bool__(self) -> bool:
        return bool(self._scattered.pages or self._ranges)

    def __contains__(self, number: int) -> bool:
        return bool(self._ranges.get(number)) or number in self._scattered

    def add(self, numbers: Sequence[int]) -> None:
        if isinstance(numbers, range):
            self._ranges.set(numbers.start, numbers.stop, True)
        else:
            self._scattered.add(numbers[0], bits_of(numbers))

    def clear(self, start: int, end: int) -> None:
        self._ranges.clear(start, end)
        if self._scattered.pages:
            self._scattered.clear(start, end)

    def bits(self, start: int, end: int) -> int:
        ranges = sum(_ones(high - low) << low - start for low, high in self._ranges.within(start, end))
        return ranges | self._scattered.bits(start, end)

    def first_from(self, start: int) -> tuple[int, int] | None:
        """The first number from `start` on, and the end of the stretch that it begins."""
        found = self._ranges.first_from(start)
        first = self._scattered.first_from(start) if self._scattered.pages else None
        if first is None or (found and found[0] < first):
            return found
        return first, max(self._scattered.pages) + PAGE

    def spans(self) -> list[tuple[int, int]]:
        return [*((start, end) for start, end, _ in self._ranges), *self._scattered.spans()]

    def spans_within(self, start: int, end: int) -> list[tuple[int, int]]:
        if (first := self.first_from(start)) is None or first[0] >= end:
            return []
        return [(max(low, start), min(high, end)) for low, high in self.spans() if low < end and start < high]
