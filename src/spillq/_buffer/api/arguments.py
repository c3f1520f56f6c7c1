"""The arguments of a buffer's and a lease's methods, checked and put in the form that operations take."""

import math
from collections.abc import Iterable
from typing import Any, get_args

from spillq._buffer.operations import taking
from spillq._errors import InvalidEntry
from spillq._format.payload import pack
from spillq._records import Entry, Order
from spillq._settings import Duration, Size, above_zero, checked, one_of, optional
from spillq._units import parse_count, parse_duration, parse_size

Part = Iterable[Entry[Any] | str] | Entry[Any] | str | None
MAX_TEXT = 2_000  # characters kept of a reason
MAX_NOTE_BYTES = 1 << 20  # for a problem document, and for progress
_ORDERS = get_args(Order)


def ids_of(entries: Part) -> list[str] | None:
    if entries is None:
        return None
    if isinstance(entries, Entry | str):
        entries = [entries]
    return [entry if isinstance(entry, str) else entry.id for entry in entries]


def lifetime(name: str, value: Duration | None) -> float:
    """Seconds, where None and infinity mean for ever."""
    if (type(value) is int or type(value) is float) and 0 <= value < 1e9:
        return value
    seconds = None if value == math.inf else checked(name, value, optional(parse_duration))
    return math.inf if seconds is None else seconds


def wait_of(wait: Duration | None) -> float | None:
    return None if wait is None else lifetime("wait", wait)


def request_of(
    entries: int, size: Size | None, order: Order, wait: Duration | None = 0, *, same_attrs: bool = False
) -> taking.Request:
    if order not in _ORDERS:
        checked("order", order, one_of(Order))
    if type(entries) is not int or entries < 0:
        entries = checked("the number of entries", entries, parse_count)
    if size is not None and (type(size) is not int or size <= 0):
        size = checked("batch_bytes", size, above_zero(parse_size))
    seconds = 0.0 if wait == 0 else lifetime("wait", wait)
    return taking.Request(entries, size or math.inf, order == "memory_first", same_attrs, seconds)


def reason_of(reason: object) -> str:
    return str(reason)[:MAX_TEXT].encode(errors="backslashreplace").decode()


def status_of(status: object) -> int | str | None:
    if status is None:
        return None
    return int(status) if isinstance(status, int) and abs(status) < 1 << 63 else reason_of(status)


def packed_note(name: str, value: object) -> bytes:
    data = b"" if value is None else pack(value)
    if len(data) > MAX_NOTE_BYTES:
        raise InvalidEntry(f"{name} takes {len(data)} bytes, and may take at most {MAX_NOTE_BYTES}")
    return data
