"""Running steps from a coroutine, so that one routine serves threads and event loops.

On a thread every wait blocks, so the coroutine never suspends and `complete` runs it in one call.
"""

import threading
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

from spillq._buffer.runtime.engine import Done, Engine
from spillq._buffer.state.jobs import Steps
from spillq._clock import Signal

T = TypeVar("T")


class Waker(Protocol):
    """Rung from any thread. A ring that comes before the wait ends it at once."""

    def __call__(self) -> None: ...

    async def wait(self, seconds: float) -> None: ...


class ThreadWaker:
    def __init__(self) -> None:
        self._signal = Signal()

    def __call__(self) -> None:
        self._signal()

    async def wait(self, seconds: float) -> None:
        self._signal.wait(seconds)


class ThreadTurns:
    """A lock for coroutines that each have a thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


async def drive(engine: Engine, steps: Steps[T], waker: Waker, *, open_fast_path: bool = False) -> T:
    """Run an operation to its end. If it is cancelled, it puts back whatever it had taken."""
    try:
        while not isinstance(outcome := engine.advance(steps, waker, open_fast_path=open_fast_path), Done):
            await waker.wait(outcome)
    except BaseException:
        engine.abandon(steps, waker)
        raise
    value: T = outcome.value
    return value


def complete(routine: Coroutine[Any, Any, T]) -> T:
    try:
        routine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise AssertionError("a routine suspended on a thread")
