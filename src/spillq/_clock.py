"""Time, passed in so that tests can replace it."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

CLOCK_UNSET_MS = 1_577_836_800_000  # a time before 2020 comes from a clock that was never set

_LONGEST_WAIT = 86_400.0  # locks and event loops refuse time-outs near infinity


class Clock(Protocol):
    """A source of time. `spillq.testing.FakeClock` is one that tests move by hand."""

    def monotonic(self) -> float:
        """Seconds on a clock that never jumps. Every wait and age uses it."""

    def time(self) -> float:
        """Seconds since the epoch. Only stored and reported times use it."""

    def timeout(self, until: float, wake: Callable[[], object]) -> float:
        """Real seconds to wait for monotonic time `until`. The clock may end the wait by calling `wake`."""


class SystemClock:
    """The machine's clocks."""

    monotonic = staticmethod(time.monotonic)
    time = staticmethod(time.time)

    def timeout(self, until: float, wake: Callable[[], object]) -> float:
        return min(max(until - self.monotonic(), 0.0), _LONGEST_WAIT)


class Signal:
    """Wakes one waiting thread. Unlike `threading.Event`, it is safe to set from a signal handler."""

    __slots__ = ("_lock",)

    def __init__(self, lock: "threading.Lock | None" = None) -> None:
        """Under gevent, only the waiting greenlet waits, unless a real `lock` is given."""
        self._lock = lock or threading.Lock()
        self._lock.acquire()

    def __call__(self) -> None:
        try:  # noqa: SIM105 - contextlib.suppress costs more than the release
            self._lock.release()
        except RuntimeError:
            pass  # already set

    def wait(self, seconds: float) -> None:
        self._lock.acquire(timeout=seconds)
