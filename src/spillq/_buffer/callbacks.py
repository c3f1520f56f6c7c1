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


class Callbacks:
    def __init__(
        self,
        state: State,
        window: Window,
        on_drop: Callable[[Drop], object] | None,
        ask_again: Callable[[], object],
    ) -> None:
        self._state = state
        self._window = window
        self._on_drop = on_drop
        self._ask_again = ask_again  # called if another thread came while they were running
        self._running = real_lock()
        self._threads: list[int] = []  # those that run them, or are about to try
        self._missed = self._has_raised = False

    def are_running_here(self) -> bool:
        return bool(self._threads) and thread_id() in self._threads

    def run(self) -> None:
        """Run those that are due, unless another thread is at it. What they cause waits for the next call."""
        if lifecycle.is_terminating():  # the main thread must not wait for a lock that it holds itself
            self.run_in_background()
        elif not self.are_running_here():
            self._as_runner(self._run_if_free)

    def run_in_background(self) -> None:
        def work() -> None:
            with suppress(BaseException):  # a callback's sys.exit() would end only this thread
                self._as_runner(self._run_and_release)

        if (self._state.losses or self._state.warnings) and self._acquire():
            name = f"spillq-callbacks-{self._state.settings.name}"
            if not Thread.start(name, work):
                work()

    def finish(self) -> None:
        """At a stop, wait for those that are under way, and run the rest."""
        if self._wait():
            self.run()
            self._wait()

    def _wait(self) -> bool:
        terminating = lifecycle.is_terminating()
        seconds = lifecycle.CALLBACK_PATIENCE if terminating else self._state.settings.store_timeout
        if self.are_running_here() or not self._running.acquire(timeout=min(seconds, TIMEOUT_MAX)):
            return False
        self._running.release()
        return True

    def _as_runner(self, work: Callable[[], object]) -> None:
        thread = thread_id()
        try:
            self._threads.append(thread)
            work()
        finally:
            with suppress(ValueError):
                self._threads.remove(thread)

    def _run_if_free(self) -> None:
        if self._acquire():
            self._run_and_release()

    def _acquire(self) -> bool:
        self._missed = True
        return self._running.acquire(blocking=False)

    def _run_and_release(self) -> None:
        state = self._state
        try:
            self._missed, was_closed = False, state.closed
            self._run_due()
            if state.closed and not was_closed:  # there may be no next call
                self._run_due()
        except Exception:  # a logging handler raised
            pass
        finally:
            self._running.release()
        if self._missed:
            self._ask_again()

    def _run_due(self) -> None:
        losses, warnings = self._window.locked(self._state.take_untold)
        for loss in losses:
            self._report(loss)
        for warning in warnings:
            logger.warning("buffer %r: %s", self._state.settings.name, warning)

    def _report(self, loss: Loss) -> None:
        assert self._on_drop
        try:
            self._on_drop(drop_of(loss))
        except Exception:
            if not self._has_raised:
                self._has_raised = True
                logger.exception("on_drop raised; it is still called, and this is not logged again")
