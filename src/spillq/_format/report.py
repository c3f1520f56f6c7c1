"""The status that a process publishes for onlookers."""

from typing import Any

import msgspec
from msgspec import Struct

from spillq._records import Stats


class Report(Struct, frozen=True):
    """One process's status, as it last published it."""

    at: float
    stats: Stats
    max_memory_bytes: int
    max_disk_bytes: int
    max_disk_fraction: float | None
    sections: dict[str, Any]
    max_entries: int | None = None
    max_age: float | None = None
    disk_ceiling: int = 0


def decode_report(data: bytes | None) -> Report | None:
    """Read a published report. It is not written atomically, so it may be unreadable."""
    try:
        return msgspec.json.decode(data or b"", type=Report)
    except msgspec.DecodeError, UnicodeDecodeError:
        return None
