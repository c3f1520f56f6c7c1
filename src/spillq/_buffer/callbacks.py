"""Calling `on_drop` and the log: outside the lock, one at a time, and never in the worker's way."""

import logging
from collections.abc import Callable
from contextlib import suppress
from threading import TIMEOUT_MAX

from spillq._buffer import lifecycle
from spillq._buffer.state import Loss, State
from spillq._buffer.views import drop_of
from spillq._buffer.window import Window
from spillq._records import Drop
from spillq._threads import Thread, real_lock, thread_id

logger = logging.getLogger("spillq")

_PATIENCE_AFTER_SIGTERM = 2.0  # seconds; a callback may want a lock that the interrupted code holds


class Callbacks:
    def __init__(self, state: State, window: Window, on_drop: Callable[[Drop], object] | None) -> None:
        self._state = state
        self._window = window
        self._on_drop = on_drop
        self._running = real_lock()
        self._runner: int | None = None
        self._has_raised = False

    @property
    def _are_due(self) -> bool:
        return bool(self._state.losses or self._state.warnings)

    def run(self) -> None:
        """Run those that are due, unless another call is at it. What they cause waits for the next call."""
        if lifecycle.is_terminating():
            self.run_in_background()
        elif self._running.acquire(blocking=False):
            self._run_and_release()

    def run_in_background(self, then: Callable[[], object] = lambda: None) -> None:
        """As `run`, on a thread of their own. It calls `then` if more have fallen due by its end."""

        def work() -> None:
            with suppress(BaseException):  # a callback's sys.exit() would end only this thread
                self._run_and_release()
            if self._are_due:
                then()

        if self._are_due and self._running.acquire(blocking=False):
            name = f"spillq-callbacks-{self._state.settings.name}"
            if not Thread.start(name, work):
                work()

    def finish(self) -> None:
        """At a stop, wait for those that are under way, and run the rest."""
        if self._wait():
            self.run()
            self._wait()

    def _wait(self) -> bool:
        seconds = (
            _PATIENCE_AFTER_SIGTERM if lifecycle.is_terminating() else self._state.settings.store_timeout
        )
        if self._runner == thread_id() or not self._running.acquire(timeout=min(seconds, TIMEOUT_MAX)):
            return False
        self._running.release()
        return True

    def _run_and_release(self) -> None:
        state = self._state
        was_closed = state.closed
        try:
            self._runner = thread_id()
            losses, warnings = self._window.locked(state.take_untold)
            for loss in losses:
                self._report(loss)
            for warning in warnings:
                logger.warning("buffer %r: %s", state.settings.name, warning)
        except Exception:  # a logging handler raised
            pass
        finally:
            self._runner = None
            self._running.release()
        if state.closed and not was_closed:  # there may be no next call
            self.run()

    def _report(self, loss: Loss) -> None:
        assert self._on_drop
        try:
            self._on_drop(drop_of(loss))
        except Exception:
            if not self._has_raised:
                self._has_raised = True
                logger.exception("on_drop raised; it is still called, and this is not logged again")
