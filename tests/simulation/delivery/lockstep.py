"""One thread and one clock for the loop, the forwarder and the buffer's worker."""

import asyncio
import math
import selectors
from unittest import mock

from spillq._buffer.runtime.engine import Engine
from spillq.testing import FakeClock

_MOST_TURNS = 20_000  # of the loop, at one instant


class Spinning(Exception):
    pass


class Clock(FakeClock):
    """It starts at zero, and says when the next wait on it ends."""

    def __init__(self):
        super().__init__()
        self._began, self._ends = self.monotonic(), {}

    @property
    def now(self):
        return self.monotonic() - self._began

    def timeout(self, until, wake):
        self._ends[wake] = until
        return super().timeout(until, wake)

    def advance_towards(self, time):
        self._ends = {wake: end for wake, end in self._ends.items() if self.monotonic() < end < math.inf}
        self.advance_to(min([math.nextafter(time + self._began, math.inf), *self._ends.values()]))


class _Selector(selectors.SelectSelector):
    """A loop asks its selector to wait just when no task can run."""

    def __init__(self):
        super().__init__()
        self.still, self._turns = None, 0

    def select(self, timeout=None):
        self._turns += 1
        if timeout != 0:
            if not self.still or self.still.done():
                raise Spinning("every task waits for another")
            self._turns = 0
            self.still.set_result(None)
        elif self._turns > _MOST_TURNS:
            self._turns = 0
            raise Spinning("the forwarder is busy without sending or waiting")
        return []


class Loop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        self._watch = _Selector()
        super().__init__(self._watch)
        self.time, self.call_soon_threadsafe = clock.monotonic, self.call_soon

    def stillness(self):
        self._watch.still = self.create_future()
        return self._watch.still


def no_worker_thread():
    """A buffer that has none does the worker's jobs on the thread that asks for them."""
    return mock.patch.object(Engine, "_start_worker", lambda _: None)


def do_chores(buffer):
    """What the worker does unasked: spilling, copying, compacting and deleting."""
    buffer._engine._step(buffer._engine._worker)
