"""Time, passed in so that tests can replace it."""

import math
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


class Throttle:
    """Lets each kind of message through once in an interval; by default, only once."""

    def __init__(self, interval: float = math.inf) -> None:
        self._interval = interval
        self._next_at: dict[object, float] = {}

    def allows(self, kind: object = None, *, now: float = 0.0) -> bool:
        if now < self._next_at.get(kind, -math.inf):
            return False
        self._next_at[kind] = now + self._interval
        return True
