"""The short queue in which spans or log records gather before they are encoded together."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import TIMEOUT_MAX
from typing import Any

from spillq._platform import lifecycle, sigterm
from spillq._platform.threads import Thread, real_lock
from spillq._platform.waking import ThreadWaker

_BATCH = 512
_CROWDED = 2048  # items, from which the program waits for the encoder
_FULL = 8192  # from which items are dropped; it gets there only while the buffer takes nothing
_STUCK = 1.0  # seconds without progress, after which the program waits no longer
_PAUSE = 0.002
_SHARE, _LONGEST_DELAY = 0.2, 1.0  # of `sync_interval`; the buffer begins its write after another 0.75


class Handover:
    def __init__(
        self,
        export: Callable[[list[Any]], object],
        drop: Callable[[int, str], object],
        sync_interval: float | None,
    ) -> None:
        self._export, self._drop = export, drop
        self._delay = min(_SHARE * (sync_interval or 1.0), _LONGEST_DELAY)
        self._is_direct = sync_interval == 0 or lifecycle.is_exiting()
        self.after_fork()

    def after_fork(self) -> None:
        """What is queued is the parent's to export. The thread is started by the first item."""
        self._queue: deque[Any] = deque()
        self._draining, self._starting = real_lock(), real_lock()
        self._wake = ThreadWaker(real_lock())
        self._thread: Thread | None = None
        self._is_due = False
        self._stuck_at = math.inf

    @property
    def is_used(self) -> bool:
        return bool(self._queue or self._thread)

    def add(self, item: Any) -> None:
        sigterm.watch()  # a stop may come before the buffer is next called
        queue = self._queue
        if self._is_direct:
            self._pass_on([item])
        elif len(queue) < _CROWDED or self._wait_for_room():
            queue.append(item)
            if not self._is_due or len(queue) == _BATCH:
                self._schedule()
        else:
            self._drop(1, "the buffer takes nothing, and the queue in front of it is full")

    def _schedule(self) -> None:
        self._is_due = True
        if self._starting.acquire(False):
            self._thread = Thread.start("spillq-handover", self._serve)
            self._is_direct |= not self._thread
        self._wake()
        if self._is_direct:
            self.drain()

    def _wait_for_room(self) -> bool:
        self._stuck_at = min(self._stuck_at, time.monotonic() + _STUCK)
        self._wake()
        if not (self._thread and self._thread.is_current()):
            while len(self._queue) >= _CROWDED and time.monotonic() < self._stuck_at:
                time.sleep(_PAUSE)
        return len(self._queue) < _FULL

    def _serve(self) -> None:
        while not self._is_direct:
            self._wake.wait(TIMEOUT_MAX)
            if len(self._queue) < _BATCH and not self._is_direct:
                self._wake.wait(self._delay)
            self.drain()

    def drain(self) -> None:
        """Pass on all that is queued by now."""
        with self._draining:
            self._is_due = False
            for left in range(len(self._queue), 0, -_BATCH):
                self._pass_on(self._take(min(left, _BATCH)))
                self._stuck_at = math.inf

    def _take(self, count: int) -> list[Any]:
        items = []
        with suppress(IndexError):  # a stop has given up on the rest
            for _ in range(count):
                items.append(self._queue.popleft())
        return items

    def _pass_on(self, items: list[Any]) -> None:
        try:
            self._export(items)
        except Exception as error:  # from a subclass of the exporter
            self._drop(len(items), f"export raised {type(error).__name__}")

    def stop(self) -> None:
        """From now on, pass each item on as it comes."""
        self._is_direct = True
        self._wake()

    def give_up(self) -> None:
        if items := self._take(len(self._queue)):
            self._drop(len(items), "the buffer did not take them before the stop")
