"""What `inspect` returns. Sizes are bytes, ages are seconds, and times are seconds since the epoch."""

from collections.abc import Mapping

from msgspec import Struct

from spillq._records import DropReason, HeldUp, Stats, Totals


class DeliveryStatus(Struct, frozen=True, kw_only=True):
    """What a process's forwarder last said of itself."""

    circuit: str | None = None
    paused: str | None = None
    last_error: str | None = None
    last_error_at: float | None = None
    last_success_at: float | None = None
    next_attempt_at: float | None = None
    failed_sends: int = 0
    held_up_partitions: int = 0
    held_up: list[HeldUp] = []


class RunStatus(Struct, frozen=True, kw_only=True):
    """What one open or fork of a buffer has stored, and its last report."""

    id: str
    owner: str | None  # the live process that holds it
    entries: int
    dead_entries: int
    disk_bytes: int
    encrypted: bool
    reported_at: float | None
    stats: Stats | None
    delivery: DeliveryStatus | None


class LaneStatus(Struct, frozen=True, kw_only=True):
    """One lane, over all its processes. docs/cli.md defines each field."""

    name: str
    owners: list[str]
    entries: int
    events: int
    bytes: int
    stranded_entries: int
    dead_entries: int
    dead_bytes: int
    disk_bytes: int
    oldest_age: float | None
    encrypted: bool
    limit: str | None
    disk_limit_bytes: int | None
    headroom_seconds: float | None
    dropped_entries: int
    dropped: Mapping[DropReason, Totals]
    last_drop_at: float | None
    store_error: str | None
    delivery: DeliveryStatus | None
    runs: list[RunStatus]
    unreadable_files: list[str] = []


class Inspection(Struct, frozen=True):
    """Every lane of a store at one time. `location` never holds a password."""

    location: str
    at: float
    lanes: list[LaneStatus]

    def lane(self, name: str = "default") -> LaneStatus:
        """The lane of this name, or KeyError."""
        return {lane.name: lane for lane in self.lanes}[name]
