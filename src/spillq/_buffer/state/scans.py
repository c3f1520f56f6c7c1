"""Where a consumer of only some partitions need not look again."""

from spillq._format.chunk import END, START, Chunk, Position, Run
from spillq._ranges import SpanMap


class Scan:
    """The positions at which nothing is queued that it wants. Entries that return there reopen them."""

    __slots__ = ("attrs", "passed")

    def __init__(self, attrs: bytes | None = None) -> None:
        self.attrs = attrs  # of its one partition; None for all that have no scan of their own
        self.passed: SpanMap[Position, bool] = SpanMap()

    def first_from(self, start: Position) -> Position:
        """Where to look next."""
        span = self.passed.first_from(start)
        return span[1] if span and span[0] == start else start

    def pass_to(self, start: Position, end: Position) -> Position:
        """Note that nothing wanted lies in [start, end). Return where to look next."""
        return self.passed.set(start, end, True)

    def split_off(self, attrs: bytes | None) -> Scan:
        scan = Scan(attrs)
        scan.passed = self.passed.copy()
        return scan

    def take_back(self, other: Scan) -> None:
        """Look wherever another scan would have."""
        for start, end, is_passed in other.passed.cover(START, END):
            if not is_passed:
                self.passed.clear(start, end)


class Scans:
    def __init__(self) -> None:
        self._by_attrs: dict[bytes | None, list[Scan]] = {}

    def add(self, scan: Scan) -> None:
        self._by_attrs.setdefault(scan.attrs, []).append(scan)

    def drop(self, scan: Scan) -> None:
        if others := [it for it in self._by_attrs.pop(scan.attrs, ()) if it is not scan]:
            self._by_attrs[scan.attrs] = others

    def reopen(self, run: Run, start: int, end: int, attrs: bytes | None = None) -> None:
        """Entries are on offer again, or for the first time: of one partition, or of any."""
        for key in self._by_attrs if attrs is None else (None, attrs):
            for scan in self._by_attrs.get(key, ()):
                scan.passed.clear((run, start), (run, end))

    def reopen_for(self, chunk: Chunk) -> None:
        if self._by_attrs:
            self.reopen(chunk.run, chunk.start, chunk.end, chunk.attrs)

    def reopen_all(self) -> None:
        for scans in self._by_attrs.values():
            for scan in scans:
                scan.passed.clear(START, END)
