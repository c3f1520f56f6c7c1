"""Calling `on_drop` and the log: outside the lock, one at a time, and never in the worker's way."""

import logging
from collections.abc import Callable
from contextlib import suppress
from threading import TIMEOUT_MAX

from spillq._buffer.runtime.fast_path import FastPath
from spillq._buffer.state import State
from spillq._buffer.state.outbox import Loss
from spillq._format.entries import LostEntries
from spillq._platform import lifecycle
from spillq._platform.threads import RLock, Thread
from spillq._records import Drop

logger = logging.getLogger("spillq")


class Callbacks:
    def __init__(
        self,
        state: State,
        fast_path: FastPath,
        on_drop: Callable[[Drop], object] | None,
        ask_again: Callable[[], object],
    ) -> None:
        self._state = state
        self._fast_path = fast_path
        self._on_drop = on_drop
        self._ask_again = ask_again  # called if another thread came while they were running
        self._lock = RLock()
        self._started = False  # a thread is on its way, or at it
        self._missed = self._has_raised = self._is_stuck = False

    def are_running_here(self) -> bool:
        return bool(self._lock._is_owned())

    def run(self) -> None:
        """Run those that are due, unless another thread is at it. What they cause waits for the next call."""
        if lifecycle.is_terminating():  # a callback may want a lock that the interrupted code holds
            self.run_in_background()
        elif self._run(patience=0) and self._missed:
            self._ask_again()

    def run_in_background(self) -> None:
        if not (self._state.outbox.losses or self._state.outbox.warnings):
            return
        self._missed = True
        if not self._started:
            self._started = True
            self._start(patience=0)

    def finish(self) -> None:
        """At a stop, wait for those that are under way, and run the rest."""
        if not lifecycle.is_terminating():
            self._run(min(self._state.settings.store_timeout, TIMEOUT_MAX))
        elif not self._is_stuck and (thread := self._start(lifecycle.CALLBACK_PATIENCE)):
            self._is_stuck = not thread.join(lifecycle.CALLBACK_PATIENCE)

    def _start(self, patience: float) -> Thread | None:
        def work() -> None:
            ran = True
            with suppress(BaseException):  # a callback's sys.exit() would end only this thread
                ran = self._run(patience)
            self._started = False
            if self._missed and ran:
                self._ask_again()

        if not (thread := Thread.start(f"spillq-callbacks-{self._state.settings.name}", work)):
            work()
        return thread

    def _run(self, patience: float) -> bool:
        """Return whether this thread had its turn."""
        if self.are_running_here():
            return False
        state, lock = self._state, self._lock
        self._missed = True
        try:
            if not lock.acquire(timeout=patience):
                return False
            self._missed, was_closed = False, state.closed
            self._run_due()
            if state.closed and not was_closed:  # there may be no next call
                self._run_due()
        except Exception:  # a logging handler raised
            pass
        finally:
            try:  # noqa: SIM105 - contextlib.suppress is a call, where an interrupt could land
                lock.release()
            except RuntimeError:
                pass  # it was not had
        return True

    def _run_due(self) -> None:
        losses, warnings = self._fast_path.locked(self._state.outbox.take_untold)
        for loss in losses:
            self._report(loss)
        for warning in warnings:
            logger.warning("buffer %r: %s", self._state.settings.name, warning)

    def _report(self, loss: Loss) -> None:
        assert self._on_drop
        counts = loss.totals.entries, loss.totals.events, loss.totals.bytes
        try:
            self._on_drop(Drop(loss.reason, *counts, LostEntries(loss.chunks), loss.dead))
        except Exception:
            if not self._has_raised:
                self._has_raised = True
                logger.exception("on_drop raised; it is still called, and this is not logged again")
