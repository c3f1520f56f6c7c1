"""Stored entries, read without holding them, and their form as JSON."""

import json
import math
from base64 import b64encode
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from spillq import Entry
from spillq._cli.holding import cipher_for
from spillq._cli.output import count, progress, warn
from spillq._format.payload import pack
from spillq._inspect.place import Place
from spillq._inspect.scanning import entries_in, read_segment, segments_of


class Listing:
    """The entries of a directory's lanes, oldest first. Damage is reported, counted and passed over."""

    def __init__(self, place: Place, lanes: list[str], key_file: Path | None, *, dead: bool) -> None:
        assert place.directory
        self._ciphers = {lane: cipher_for(place, lane, key_file) for lane in lanes}
        sites = ((lane, site) for lane in lanes for site in segments_of(place.directory / lane))
        self._sites = [(lane, site) for lane, site in sites if site.key.dead == dead]
        self.damaged = False

    def read(self, *, with_bar: bool) -> Iterator[tuple[str, Entry[Any]]]:
        total = sum(site.stored_bytes for _, site in self._sites)
        with progress("Reading", total, wanted=with_bar) as advance:
            for lane, site in self._sites:
                contents = read_segment(site, self._ciphers[lane])
                if contents.problems:
                    self.damaged = True
                    warn(f"{site.path}: {'; '.join(contents.problems)}; {count(contents.lost)} left out")
                for entry in entries_in(contents):
                    yield lane, entry
                advance(site.stored_bytes)


_encode: Callable[[object], str] = json.JSONEncoder(check_circular=False).encode


def json_line(lane: str, entry: Entry[Any]) -> str:
    """One line of ASCII, so that no stored character reaches a terminal raw."""
    record = {"lane": lane, **asdict(entry)}
    del record["owner"]  # of a lease, which is not stored
    for name in ("progress", "problem"):
        if record.get(name) is not None:
            record[name] = _shown(record[name])[0]
    record["payload"], record["encoding"] = _shown(entry.payload)
    return _encode(record) + "\n"


def _shown(value: object) -> tuple[object, str]:
    if isinstance(value, bytes):
        try:
            return value.decode(), "utf-8"
        except UnicodeDecodeError:
            return b64encode(value).decode(), "base64"
    try:
        return _plain(value, depth=100), "json"
    except RecursionError:
        return b64encode(pack(value)).decode(), "msgpack-base64"


def _plain(value: object, depth: int) -> object:
    if not depth:
        raise RecursionError
    if isinstance(value, dict):
        return {it if isinstance(it, str) else repr(it): _plain(value[it], depth - 1) for it in value}
    if isinstance(value, list):
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, bytes):
        return {"base64": b64encode(value).decode()}
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, int) and value.bit_length() > 4096:  # Python refuses to print such in decimal
        return hex(value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return repr(value)
