"""Forwarder: delivery on background threads."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Self, Unpack

from spillq._buffer import RetryBuffer
from spillq._delivery.base import ForwarderBase
from spillq._delivery.batch import Batch
from spillq._delivery.dispatcher import Dispatcher
from spillq._delivery.futures import Receipt
from spillq._delivery.judging.classify import Classifier
from spillq._delivery.status import ForwarderStatus
from spillq._errors import ConfigError
from spillq._forwarder_settings import ForwarderOptions
from spillq._platform import lifecycle
from spillq._platform.threads import start_thread_or_greenlet
from spillq._platform.waking import ThreadWaker, Waker, complete
from spillq._records import DeadLetter
from spillq._settings import Duration

_AFTER_FORK = 0.25  # seconds that a child leaves the disk alone, since most children exec or exit at once

_serving: ContextVar[object] = ContextVar("spillq.serving", default=None)  # whose thread this is


class _ThreadTurns:
    """A lock for coroutines that each have a thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class Forwarder[T](ForwarderBase[T]):
    """Drains a buffer through `send`, in the background, through any outage. It starts at once.

    `send(batch)` returns to mean delivered, or raises Unavailable, Unauthorized, Rejected or BatchTooLarge.
    `classify` maps anything else that it raises or returns onto those. `random` gives the jitter, and time
    comes from the buffer's clock. docs/delivery.md has the rules.
    """

    _batch_type = Batch
    _exit_by = 0.0

    def __init__(
        self,
        buffer: RetryBuffer[T],
        send: Callable[[Batch[T]], object],
        *,
        classify: Classifier | None = None,
        on_dead_letter: Callable[[DeadLetter[T]], object] | None = None,
        random: Callable[[], float] | None = None,
        **settings: Unpack[ForwarderOptions],
    ) -> None:
        super().__init__(buffer, send, classify, on_dead_letter, random, settings)
        for name, hook in (("send", send), ("on_dead_letter", on_dead_letter)):
            if iscoroutinefunction(hook) or iscoroutinefunction(type(hook).__call__):
                raise ConfigError(f"{name} is an async function; use spillq.aio.AsyncForwarder")
        self.buffer = buffer
        self._begin(_ThreadTurns())
        self._consumer.call(self._dispatcher.attach)
        lifecycle.register(self)
        self._start(0.0)

    def submit(
        self,
        payload: T,
        key: str | None = None,
        attrs: Mapping[str, str] | None = None,
        events: int = 1,
        wait: Duration | None = None,
    ) -> Future[Receipt]:
        """Push an entry, and return a future of how it ends. Closing ends every future."""
        return complete(self._submit(payload, key, attrs, events, wait))

    def drain(self, timeout: Duration | None = None) -> bool:
        """Wait, with no linger, until nothing is pending. False if time ran out or the forwarder closed."""
        return complete(self._drain(0 if self._is_own_thread() else timeout))

    def close(self, timeout: Duration | None = None) -> bool:
        """Deliver until the buffer is empty, a send fails or time is up (by default, `close_timeout`).

        Returns whether nothing is pending. The rest stays in the buffer, uncharged, and the buffer stays
        open. From a callback, it returns False at once and the closing goes on behind it.
        """
        self._begin_closing(timeout)
        if self._is_own_thread() or self._consumer.is_interrupting():
            return False
        try:
            return complete(self._finish_closing())
        finally:
            lifecycle.unregister(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def after_fork(self) -> None:
        """In the child: start afresh, but for a pause or a Retry-After."""
        closed, policy = self.closed, self._dispatcher.policy
        self._dispatcher.disown()
        self._begin(_ThreadTurns())
        self._dispatcher.policy.inherit(policy, self._consumer.now)
        if closed:
            self._dispatcher.stopped, self._slots = True, {}
        else:
            self._start(_AFTER_FORK)

    def begin_stopping(self) -> None:
        self._exit_by = time.monotonic() + self.settings.close_timeout
        if lifecycle.is_terminating():  # a send that began after the stop would be repeated
            self._begin_closing(None)
        else:
            self._soon(self._dispatcher.make_haste)

    def at_exit(self) -> None:
        def is_over() -> bool:
            is_done = self._consumer.call(self._dispatcher.can_do_no_more) and self._is_idle()
            return is_done or not self._slots

        if lifecycle.is_terminating():
            complete(self._wait_for_senders())
        else:  # it stays alive, since later exit hooks may still push
            complete(self._watch(is_over, self._exit_by))

    def _start(self, delay: float) -> None:
        lifecycle.watch_for_exit()
        name = f"spillq-forwarder-{self.buffer.settings.name}"
        try:
            for slot in list(self._slots):
                work = partial(self._run, self._dispatcher, slot, time.monotonic() + delay)
                start_thread_or_greenlet(name, work)
        except RuntimeError:
            self._dispatcher.stopped, self._slots = True, {}
            self._waker()
            lifecycle.unregister(self)
            raise

    def _run(self, dispatcher: Dispatcher, slot: int, start_at: float) -> None:
        if dispatcher is not self._dispatcher:  # the parent's greenlet, in a forked child
            return
        _serving.set(dispatcher)

        async def serve() -> None:
            async with self._turns:
                if (left := start_at - time.monotonic()) > 0 and not self.closed:
                    await self._waker.wait(left)
            if dispatcher is self._dispatcher:
                await self._serve(slot)

        complete(serve())
        if not self._slots:
            lifecycle.unregister(self)

    def _is_own_thread(self) -> bool:
        return _serving.get() is self._dispatcher

    def _new_waker(self) -> Waker:
        return ThreadWaker()

    async def _call(self, function: Callable[[object], object], argument: object) -> object:
        try:
            return function(argument)
        except BaseException as error:  # even SystemExit, which would end delivery in silence
            return error


def drain_unless(
    forwarder: Forwarder[Any], seconds: float, is_stalled: Callable[[ForwarderStatus], object]
) -> bool:
    """As `drain`, but give up as soon as `is_stalled` says so."""
    seconds = 0 if forwarder._is_own_thread() else seconds
    return complete(forwarder._drain(seconds, lambda drained: drained or is_stalled(forwarder.status())))
