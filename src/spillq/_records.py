"""The values that the buffer hands to its users."""

import os
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, Literal, Protocol

from msgspec import Struct

Order = Literal["memory_first", "oldest_first"]
EntryState = Literal["queued", "delayed", "leased", "dead"]


class Codec[T](Protocol):
    """Turns typed entries into bytes (or any msgpack value) and back."""

    def encode(self, value: T, /) -> Any: ...

    def decode(self, stored: Any, /) -> T: ...


class DropReason(StrEnum):
    """Why entries left the buffer without being consumed."""

    MEMORY_FULL = "memory_full"
    DISK_FULL = "disk_full"
    MAX_ENTRIES = "max_entries"
    EXPIRED = "expired"
    SPILL_FAILED = "spill_failed"
    CORRUPT = "corrupt"
    CLOSED = "closed"
    REFUSED = "refused"
    DISCARDED = "discarded"
    PURGED = "purged"


class Totals(Struct, frozen=True, gc=False):
    """A number of entries, with the events and the payload bytes in them. Falsy when there are none."""

    entries: int = 0
    events: int = 0
    bytes: int = 0

    def __add__(self, other: Totals) -> Totals:
        return Totals(self.entries + other.entries, self.events + other.events, self.bytes + other.bytes)

    def __sub__(self, other: Totals) -> Totals:
        return Totals(self.entries - other.entries, self.events - other.events, self.bytes - other.bytes)

    def __bool__(self) -> bool:
        return self.entries > 0


NOTHING = Totals()


class ByReason(dict[DropReason, Totals]):
    """Losses by reason. A reason that has cost nothing reads as zero."""

    def __missing__(self, reason: DropReason) -> Totals:
        return NOTHING


class Losses(Struct, frozen=True):
    """What was lost, in all and by reason. Falsy when nothing was."""

    entries: int
    events: int
    bytes: int
    by_reason: Mapping[DropReason, Totals]

    def __bool__(self) -> bool:
        return self.entries > 0


NO_LOSSES = Losses(0, 0, 0, ByReason())


def new_run_id() -> str:
    return os.urandom(10).hex()


def entry_id(run: str, seq: int) -> str:
    return f"{run}-{seq}" if run else ""


class _Result(Struct, frozen=True, gc=False, kw_only=True):
    dropped: Losses = NO_LOSSES

    @property
    def dropped_entries(self) -> int:
        return self.dropped.entries

    @property
    def dropped_events(self) -> int:
        return self.dropped.events

    @property
    def dropped_bytes(self) -> int:
        return self.dropped.bytes


class PushResult(_Result, frozen=True, gc=False):
    """The outcome of a push. `dropped` holds the losses that no earlier result has reported."""

    _run: str
    _seq: int
    duplicate: bool = False

    @property
    def id(self) -> str:
        """The entry's id, or that of the pending entry that it duplicates. Empty if it has none."""
        return entry_id(self._run, self._seq)

    def __repr__(self) -> str:
        return f"PushResult(id={self.id!r}, duplicate={self.duplicate}, dropped={self.dropped})"


class PushManyResult(_Result, frozen=True, gc=False):
    """The outcome of `push_many`. `dropped` holds the losses that no earlier result has reported."""

    _run: str
    _seqs: Sequence[range]

    @property
    def ids(self) -> list[str]:
        return [entry_id(self._run, seq) for seqs in self._seqs for seq in seqs]


class Entry[T](Struct, frozen=True):
    """One entry as it was when it was read. Times are seconds since the epoch."""

    id: str
    payload: T
    key: str | None
    attrs: Mapping[str, str]
    events: int
    size: int
    created_at: float
    attempts: int
    last_error: str | None
    progress: Any
    state: EntryState
    owner: str | None
    not_before: float | None


class DeadLetter[T](Entry[T], frozen=True):
    """An entry that was given up on. `problem` is the server's own account of why."""

    reason: str
    status: int | str | None
    problem: Any
    dead_at: float


class LostEntry(Struct, frozen=True):
    """What is known of a dropped entry."""

    id: str
    key: str | None
    attrs: Mapping[str, str]
    events: int


class Drop(Struct, frozen=True):
    """One loss, as `on_drop` sees it. `lost` leaves out entries that could not be read."""

    reason: DropReason
    entries: int
    events: int
    bytes: int
    lost: Sequence[LostEntry]
    dead_letters: bool


MOST_HELD_UP = 16  # partitions that a status names


class HeldUp(Struct, frozen=True, kw_only=True):
    """A partition whose delivery is in trouble. Times are seconds since the epoch."""

    attrs: Mapping[str, str]
    reason: str  # the kind of its latest failure, as in `Delivery.outcome`
    error: str
    since: float
    failures: int  # in a row
    next_attempt_at: float | None


class Stats(Struct, frozen=True, kw_only=True):
    """The counts and sizes of one process at one instant. docs/api.md defines each field."""

    memory_entries: int
    memory_bytes: int
    memory_available_bytes: int
    disk_entries: int
    disk_bytes: int
    disk_available_bytes: int
    disk_limit_bytes: int
    disk_written_bytes: int
    leased_entries: int
    dead_entries: int
    dead_bytes: int
    oldest_age: float | None
    headroom_seconds: float | None
    pushed: int
    recovered: int
    consumed: int
    handed_over: int
    duplicates: int
    refused: int
    failed_attempts: int
    dropped_entries: int
    dropped: Mapping[DropReason, Totals]
    last_drop_at: float | None
    store_error: str | None
