"""Keeps a lane to one destination at a time, since whoever shares a lane inherits the others' backlog.

A claim is an empty file beside the lane, named for the destination, which its users hold a shared lock on.
A run's report would come a second too late for two processes that start together. The file outlasts the
lock, and then says whom the backlog was for.
"""

import re
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from spillq._buffer import RetryBuffer, overview_of
from spillq._delivery.destinations import Destination
from spillq._errors import ConfigError
from spillq._platform.files import list_directory, remove_file
from spillq._platform.locks import PathLock, SharedLock
from spillq._platform.threads import Overdue, within
from spillq._storage.lmdb.store import LmdbStore

_FILE = re.compile(r"\.(.+)\.([0-9a-f]*-[0-9a-f]*-[0-9a-f]*)\.destination")
_TURN_TRIES, _TURN_PAUSE = 200, 0.005

_claims: set[weakref.ref[Claim]] = set()


class Trace(NamedTuple):
    """A claim's file."""

    path: str
    lane: str
    destination: Destination

    def is_live(self) -> bool:
        return SharedLock.is_held(self.path)


@contextmanager
def traces_in(directory: Path) -> Iterator[list[Trace]]:
    """Nobody else looks or claims until the block ends."""
    for _ in range(_TURN_TRIES):
        if (turn := PathLock.on_directory(str(directory))) or not directory.is_dir():
            break
        time.sleep(_TURN_PAUSE)
    try:
        matches = filter(None, map(_FILE.fullmatch, list_directory(directory)))
        yield [Trace(f"{directory}/{it[0]}", it[1], Destination.from_label(it[2])) for it in matches]
    finally:
        if turn:
            turn.close()


class Hold:
    """The lock on a claim's file. A forked child keeps it, as it keeps the forwarder."""

    def __init__(self, directory: Path, lane: str, destination: Destination, traces: list[Trace]) -> None:
        self._lock = SharedLock(f"{directory}/.{lane}.{destination.label}.destination")
        for trace in traces:
            if trace.lane == lane and not trace.is_live():  # the backlog is this destination's now
                remove_file(trace.path)

    def close(self) -> None:
        self._lock.close()


class _Owner(Protocol):
    @property
    def closed(self) -> bool: ...


class Claim:
    """One forwarder's. Raises ConfigError if another destination has the lane."""

    def __init__(self, owner: _Owner, buffer: RetryBuffer[Any], destination: Destination) -> None:
        store, lane = overview_of(buffer).store, buffer.settings.name
        directory = store.directory if isinstance(store, LmdbStore) else None
        self._owner, self._destination = weakref.ref(owner), destination
        self._place = directory or id(buffer), lane
        self._holds: list[Hold] = []
        if any(destination.differs_from(it) for it in destinations_here(*self._place)):
            raise refusal(lane, "another forwarder")
        if directory:  # a server's lane is a fleet's, whose hosts may each have an address of their own
            with suppress(OSError, Overdue):  # delivery must go on whatever the disk does
                within(buffer.settings.store_timeout, lambda: self._hold(directory, lane))
        _claims.add(weakref.ref(self, _claims.discard))

    def _hold(self, directory: Path, lane: str) -> None:
        with traces_in(directory) as traces:
            if any(it.is_live() for it in rivals(traces, lane, self._destination)):
                raise refusal(lane, "another process, perhaps one that was forked from this,")
            self._holds.append(Hold(directory, lane, self._destination, traces))

    def release(self) -> None:
        _claims.discard(weakref.ref(self))
        for hold in self._holds:
            hold.close()


def destinations_here(place: object, lane: str) -> list[Destination]:
    """Those of this process's open forwarders. It ends the claims of closed ones that are still sending."""
    found = []
    for claim in filter(None, (reference() for reference in _claims.copy())):
        if (owner := claim._owner()) is None or owner.closed:
            claim.release()
        elif claim._place == (place, lane):
            found.append(claim._destination)
    return found


def rivals(traces: list[Trace], lane: str, destination: Destination) -> list[Trace]:
    return [it for it in traces if it.lane == lane and destination.differs_from(it.destination)]


def refusal(lane: str, by: str) -> ConfigError:
    return ConfigError(
        f"{by} sends the lane {lane!r} to another destination, and each would get the other's entries. Give"
        " each destination its own buffer and lane, such as name='backup'. If it is the same destination and"
        " account, as when a deploy changes its URL, give it a name, such as destination='main'"
    )
