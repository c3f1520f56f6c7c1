"""A `send` that follows a script, and a way to run a forwarder through fake time."""

import threading
import time
from collections import deque
from typing import Any

from spillq import ConfigError
from spillq._delivery.base import ForwarderBase, clock_of, next_send_at
from spillq._delivery.batch import BatchBase
from spillq._delivery.judging.classify import Judge
from spillq._settings import Duration, checked
from spillq._units import parse_duration
from spillq.testing.clock import FakeClock

_GLANCE = 0.0002  # real seconds


class ScriptedSender:
    """Answers each batch with the next step of its script, and with `then` once that has run out.

    A step is an exception or exception class to raise, a function to call with the batch, or a value to
    return. `batches` holds the payloads of every call, and `delivered` those of the calls that succeeded.
    """

    def __init__(self, *script: object, then: object = None) -> None:
        self.script = deque(script)
        self.then = then
        self.batches: list[list[Any]] = []
        self.delivered: list[Any] = []
        self.times: list[float] = []  # of each call, on the buffer's wall clock
        self._lock = threading.Lock()
        self._judge = Judge(None, warn=False)

    def __call__(self, batch: BatchBase[Any]) -> object:
        now = clock_of(batch).time()
        with self._lock:
            step = self.script.popleft() if self.script else self.then
            self.times.append(now)
            self.batches.append(list(batch.payloads))
        if isinstance(step, BaseException):
            raise step.with_traceback(None)
        if isinstance(step, type) and issubclass(step, BaseException):
            raise step()
        value = step(batch) if callable(step) else step
        if (verdict := self._judge.verdict_on(value, now, batch)) is None:
            self.delivered += batch.payloads
        elif verdict.items is not None:
            self.delivered += [it for index, it in enumerate(batch.payloads) if index not in verdict.items]
        return value


def let_time_pass(forwarder: ForwarderBase[Any], duration: Duration, *, patience: float = 30.0) -> None:
    """Advance the buffer's FakeClock, stopping for each send that falls due. With 0, let those due now end.

    It blocks, so from asyncio call it through `asyncio.to_thread`. It raises TimeoutError if the forwarder
    stays busy for `patience` real seconds.
    """
    clock = clock_of(forwarder)
    if not isinstance(clock, FakeClock):
        raise ConfigError("let_time_pass needs a buffer that was opened with clock=FakeClock()")
    end = clock.monotonic() + checked("duration", duration, parse_duration)
    while True:
        deadline = time.monotonic() + patience
        while (due := next_send_at(forwarder)) <= clock.monotonic():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the forwarder was still busy after {patience:g} s")
            time.sleep(_GLANCE)
        if clock.monotonic() >= end:
            return
        clock.advance_to(min(due, end))
