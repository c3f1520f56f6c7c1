"""Waiting, written once as coroutines for both threads and event loops.

On a thread every wait blocks, so the coroutine never suspends and `complete` runs it in one call.
The buffer's own use `types.coroutine`, so that one which a signal keeps from starting gives no warning.
"""

import threading
from collections.abc import Awaitable, Coroutine, Generator
from typing import Any, Protocol, Self


class Waker(Protocol):
    """Called from any thread, it ends a wait. A call that comes before the wait ends it at once."""

    def __call__(self) -> None: ...

    def wait(self, seconds: float) -> Awaitable[None]: ...


class ThreadWaker:
    """Unlike `threading.Event`, it is safe to call from a signal handler."""

    __slots__ = ("_lock",)

    def __init__(self, lock: threading.Lock | None = None) -> None:
        """Under gevent, only the waiting greenlet waits, unless a real `lock` is given."""
        self._lock = lock or threading.Lock()
        self._lock.acquire()

    def __call__(self) -> None:
        try:  # noqa: SIM105 - contextlib.suppress costs more than the release
            self._lock.release()
        except RuntimeError:
            pass  # already woken

    def wait(self, seconds: float) -> Self:
        """It blocks at once, so there is no need to await the result."""
        self._lock.acquire(timeout=seconds)
        return self

    def __await__(self) -> Generator[None]:
        yield from ()


def complete[T](routine: Coroutine[Any, Any, T] | Generator[Any, Any, T]) -> T:
    try:
        routine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise AssertionError("a routine suspended on a thread")
