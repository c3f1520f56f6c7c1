"""What the lanes of a directory take, when one limit covers them all.

If each lane measured all the others at every turn, the cost would grow with the square of their number. So
the sessions of a process share one census, and take it anew only when it could be wrong by enough to matter.
"""

import math
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spillq._platform.files import list_directory
from spillq._platform.threads import real_lock
from spillq._storage.lmdb.lane import Lane

_LANES_A_SECOND = 8  # how fast an idle process goes round them

_by_directory: weakref.WeakValueDictionary[tuple[int, Path], DirectoryUsage] = weakref.WeakValueDictionary()


class DirectoryUsage:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = real_lock()
        self._lanes: dict[str, Lane] = {}
        self._used: dict[str, int] = {}
        self._taken_at = -math.inf
        self._unseen = 0  # bytes appended here since then; other processes are taken to be as busy

    @classmethod
    def of(cls, directory: Path) -> DirectoryUsage:
        return _by_directory.setdefault((os.getpid(), directory), cls(directory))

    def count_append(self, size: int) -> None:
        self._unseen += size

    def outdate(self) -> None:
        self._taken_at = -math.inf

    def used_beside(self, lane: str, own: int, limit: float) -> int:
        """Note what one lane takes, and return what the others do."""
        with self._lock:
            lanes, room = len(self._used) + 1, limit - sum(self._used.values())
            too_old = time.monotonic() - self._taken_at > lanes / _LANES_A_SECOND
            if too_old or self._unseen > max(min(room / (8 * lanes), limit / 64), 0):
                self._taken_at, self._unseen = time.monotonic(), 0
                self._used = {it.path.name: it.used() for it in self._lanes_beside(lane)}
            self._used[lane] = own
            return sum(self._used.values()) - own

    @contextmanager
    def lanes_beside(self, lane: str) -> Iterator[list[Lane]]:
        with self._lock:
            yield self._lanes_beside(lane)

    def _lanes_beside(self, lane: str) -> list[Lane]:
        self._lanes = {
            name: self._lanes.get(name) or Lane(self._directory / name)
            for name in list_directory(self._directory)
            if name in self._lanes or os.access(self._directory / name, os.R_OK | os.W_OK | os.X_OK)
        }
        return [it for name, it in self._lanes.items() if name != lane]
