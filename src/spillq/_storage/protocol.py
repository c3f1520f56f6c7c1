"""What the buffer needs from its persisted tier.

A store keeps *segments*: ordered groups of opaque blocks from one run. A segment is *held* by at most one
session, and only its holder reads, marks or deletes it. A session is called by one thread at a time. Any
method may raise: `SegmentGone` says that a segment will never be readable again, and every other error is
taken as passing.
"""

import struct
from collections.abc import Generator, Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple, Protocol, runtime_checkable

from msgspec import Struct

from spillq._errors import StoreError
from spillq._records import Totals

Bytes = bytes | bytearray | memoryview

_HEADER = struct.Struct(">6Q2q")  # `end` leads, so that headers sort in log order
HEADER_BYTES = _HEADER.size


class Summary(Struct, frozen=True, gc=False):
    """What a block or a segment holds: entries numbered within [first, end), possibly with gaps."""

    first: int
    end: int
    totals: Totals
    keyed: int  # entries that carry a key
    oldest_ms: int
    newest_ms: int

    def __add__(self, later: Summary) -> Summary:
        totals, keyed = self.totals + later.totals, self.keyed + later.keyed
        times = min(self.oldest_ms, later.oldest_ms), max(self.newest_ms, later.newest_ms)
        return Summary(self.first, later.end, totals, keyed, *times)

    def pack(self) -> bytes:
        counts = self.totals.entries, self.totals.events, self.totals.bytes, self.keyed
        return _HEADER.pack(self.end, self.first, *counts, self.oldest_ms, self.newest_ms)

    @classmethod
    def unpack(cls, header: Bytes) -> Summary:
        end, first, entries, events, size, keyed, oldest_ms, newest_ms = _HEADER.unpack(header)
        return cls(first, end, Totals(entries, events, size), keyed, oldest_ms, newest_ms)


class Block(NamedTuple):
    """Many entries in one checksummed value. `header` is a packed `Summary`."""

    header: bytes
    data: Bytes


def summarize(blocks: Sequence[Block]) -> Summary:
    first, *rest = (Summary.unpack(block.header) for block in blocks)
    return sum(rest, first)


class SegmentKey(NamedTuple):
    run: str
    dead: bool  # dead letters have segments, and numbers, of their own
    first: int


class Marks(NamedTuple):
    """What has become of a segment's entries: how many are `settled`, and in `data`, which."""

    settled: Totals
    data: bytes


class Segment(Struct, frozen=True):
    key: SegmentKey
    summary: Summary
    stored_bytes: int
    rank: int = 0  # runs are delivered in the order of their ranks
    key_id: str = ""  # of the key that encrypts it
    marks: Marks | None = None
    merged: bool = False  # its entries came from other runs, and keep their ids
    journal: bool = False  # it takes less room once it is rewritten

    @property
    def live(self) -> Totals:
        return self.summary.totals - self.marks.settled if self.marks else self.summary.totals


class Fate(Enum):
    """How a held segment was lost."""

    DAMAGED = "damaged"
    EVICTED = "evicted"  # another session trimmed it
    TAKEN = "taken"  # another session took it over


class SegmentGone(StoreError):
    """A segment is no longer there for this session."""

    def __init__(self, fate: Fate, detail: str) -> None:
        super().__init__(detail)
        self.fate = fate


class OverLimit(StoreError):
    """Another session has taken the room that `usage` showed."""


class Usage(NamedTuple):
    used: int  # bytes under the limit, by all sessions
    free: int | None  # room left on the medium, if that is known


class News(Struct, frozen=True):
    """What has changed through other hands."""

    lost: Mapping[SegmentKey, Fate] = {}  # each stays held until it is deleted
    claimable: bool = False  # `claim` may find something
    wanted: bool = False  # another session is consuming
    warnings: Sequence[str] = ()


class RunInfo(Struct, frozen=True):
    """One run as an onlooker sees it."""

    id: str
    key_id: str
    holder: str | None  # the live process that holds it
    segments: Sequence[Segment]
    report: bytes | None


class StoreSession(Protocol):
    """One process's use of one lane."""

    shared: bool
    """Whether segments go back to the store as soon as they hold nothing that is in memory or leased."""

    poll_interval: float
    """Seconds between calls of `poll`."""

    def survey(self) -> list[RunInfo]:
        """Describe the lane without changing it. This alone may be called before `open`."""

    def open(self, run: str, key_id: str) -> None:
        """Begin a run. `key_id` names the key that encrypts its blocks, and is empty for none."""

    def append(
        self, blocks: Sequence[Block], *, dead: bool, onto: SegmentKey | None, limit: int | None = None
    ) -> Segment:
        """Store all blocks or none: as a new held segment or, if the store likes, at the end of `onto`.

        After an error the blocks must not stay stored, since their entries are appended again. A store that
        can check its usage in the same step raises OverLimit instead of going above `limit` bytes.
        """

    def sync(self) -> None:
        """Make every earlier change durable."""

    def read(self, key: SegmentKey, start: int) -> Generator[Block]:
        """Yield the blocks that end after entry `start`. A block's data is valid until the next is taken."""

    def mark(self, key: SegmentKey, marks: Marks) -> None:
        """Replace a segment's marks."""

    def rewrite(self, key: SegmentKey, blocks: Sequence[Block]) -> int:
        """Replace a segment's blocks in one step, keeping its summary and marks. Return its stored bytes."""

    def delete(self, key: SegmentKey, *, damaged: bool) -> None:
        """Remove a segment, or forget one that was lost. A damaged one may be set aside."""

    def claim(self, *, dead: bool) -> list[Segment]:
        """Take hold of the oldest segments that nobody holds and that this session's key can read.

        With `dead`, take all such dead letters. A store may return more than was asked for.
        """

    def release(self, keys: Iterable[SegmentKey]) -> None:
        """Leave segments for any session to claim."""

    def trim(self, *, dead: bool, before_ms: int) -> Totals | None:
        """Remove the oldest segment that this session does not hold, if its entries predate `before_ms`.

        Return None if there is none. Otherwise return the loss for the caller to count, which is zero if
        somebody else will count it.
        """

    def usage(self) -> Usage:
        """The space in use. It is called at each poll, and before an append that may not fit."""

    def poll(self, *, consuming: bool) -> News:
        """Show that this session is alive, and learn what has changed."""

    def publish(self, report: bytes) -> None:
        """Leave a small status report for `survey`. It need not be durable."""

    def close(self) -> None:
        """Release everything."""


@runtime_checkable
class Reserving(Protocol):
    """A session that can keep room for entries that are accepted and not yet written."""

    def reserve(self, size: int) -> Usage:
        """Set this session's reservation, and then measure afresh. It lasts as long as the session does.

        `Usage.used` counts the reservations of all other sessions. An `append` with no `limit` has all the
        entries that the reservation is for, and may use it up.
        """


class MergedSegment(NamedTuple):
    dead: bool
    blocks: Sequence[Block]
    marks: Marks | None


@runtime_checkable
class Merging(Protocol):
    """A session in whose store each run has a cost of its own."""

    def merge(self, old: Sequence[SegmentKey], run: str, new: Sequence[MergedSegment]) -> list[Segment]:
        """In one step, replace all held segments of some runs by those of a new run in the first's place."""


@runtime_checkable
class Journaling(Protocol):
    """A session with a kind of segment that takes small appends cheaply, and that `rewrite` makes compact."""

    def begin_journal(self, blocks: Sequence[Block], *, dead: bool, limit: int) -> Segment:
        """As `append`, to a new segment of that kind."""


@runtime_checkable
class KeepingLate(Protocol):
    """A session that can keep blocks through a kill without waiting for its other calls.

    Any thread may call these two. Whoever claims the run next also gets the late blocks that begin after
    its last segment.
    """

    def write_late(self, key: SegmentKey, blocks: Sequence[Block]) -> None: ...

    def remove_late(self, key: SegmentKey) -> None: ...


@runtime_checkable
class Tallying(Protocol):
    """A session that keeps count of the losses that the receiver has yet to hear of."""

    def tally(self, balance: Totals, *, keep: bool) -> Totals:
        """Add to this session's count all that nobody holds, and the change in `balance` since the last call.

        With `keep`, return the count, which it then holds for as long as it lasts. Otherwise leave the count
        for any session, and return zero. After an error, the next call must not add the same change again.
        """


class Store(Protocol):
    """Where a buffer keeps its persisted tier."""

    def connect(self, lane: str) -> StoreSession:
        """Return a new session, without I/O. A forked child connects again, and leaves its parent's alone."""
