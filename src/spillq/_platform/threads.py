"""Real threads and locks, even where gevent has patched them.

The buffer's own threads wait for the disk, which would stop every greenlet, and they must not live on in a
forked child, as greenlets do.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from typing import Any

RLock: Callable[[], Any] = _thread.RLock  # gevent leaves this one alone


def _is_patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("_thread"))


def _unpatched(name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original("_thread", name) if monkey and _is_patched() else vars(_thread)[name]


def real_lock() -> _thread.LockType:
    lock: _thread.LockType = _unpatched("allocate_lock")()
    return lock


def thread_id() -> int:
    return int(_unpatched("get_ident")())


def start_bare_thread(work: Callable[[], object]) -> None:
    """Unknown to `threading`, whose locks it does not take. Raises RuntimeError if none is to be had."""
    _unpatched("start_new_thread")(work, ())


def start_thread_or_greenlet(name: str, work: Callable[[], object]) -> None:
    """For users' code, which expects the kind that the rest of its program runs on."""
    if _is_patched():  # `Thread.start` would run the event loop, which a child must not do in mid-fork
        _thread.start_new_thread(work, ())
    else:
        threading.Thread(target=work, name=name, daemon=True).start()


class Thread:
    """A daemon thread."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work
        self._id: int | None = None
        self._running = real_lock()
        self._running.acquire()

    @classmethod
    def start(cls, name: str, work: Callable[[], object]) -> Thread | None:
        """None if the interpreter is exiting, or out of threads."""
        thread = cls(work)
        try:
            if _is_patched():
                start_bare_thread(thread._run)
            else:
                start_thread_or_greenlet(name, thread._run)
        except RuntimeError:
            return None
        return thread

    def _run(self) -> None:
        self._id = thread_id()
        try:
            self._work()
        finally:
            self._id = None
            del self._work
            self._running.release()

    def is_current(self) -> bool:
        return self._id == thread_id()

    def join(self, seconds: float = -1) -> bool:
        """Wait for its end, and return whether that has come."""
        if self.is_current() or not self._running.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            return False
        self._running.release()
        return True


class Overdue(Exception):
    """The work has not ended in time, and goes on."""


def within[T](seconds: float, work: Callable[[], T]) -> T:
    """Do work that may hang, and raise Overdue if it does."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    if not (thread := Thread.start("spillq-disk", run)):
        return work()
    if not thread.join(seconds):
        raise Overdue
    if errors:
        raise errors.pop()
    return results[0]
