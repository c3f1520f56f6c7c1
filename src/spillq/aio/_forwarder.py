"""AsyncForwarder: delivery in tasks of the running loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Self, Unpack

from spillq import DeadLetter, Receipt, RetryBuffer, SpillqError, Unavailable
from spillq._buffer.aio import AsyncLease, AsyncRetryBuffer, LoopWaker
from spillq._delivery.base import ForwarderBase
from spillq._delivery.batch import BatchBase
from spillq._delivery.dispatcher import Flight
from spillq._delivery.judging.classify import Classifier
from spillq._forwarder_settings import ForwarderOptions
from spillq._platform.waking import Waker
from spillq._settings import Duration

_running: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


class AsyncBatch[T](BatchBase[T], AsyncLease[T]):
    """A `Batch` for an async `send`."""


class AsyncForwarder[T](ForwarderBase[T]):
    """A `Forwarder` with an async `send`. It starts at once, on the running loop.

    `send` and `on_dead_letter` are called on the loop, and what they return is awaited if it can be.
    """

    _batch_type = AsyncBatch

    def __init__(
        self,
        buffer: AsyncRetryBuffer[T] | RetryBuffer[T],
        send: Callable[[AsyncBatch[T]], object],
        *,
        classify: Classifier | None = None,
        on_dead_letter: Callable[[DeadLetter[T]], object] | None = None,
        random: Callable[[], float] | None = None,
        **settings: Unpack[ForwarderOptions],
    ) -> None:
        blocking = buffer.blocking if isinstance(buffer, AsyncRetryBuffer) else buffer
        super().__init__(blocking, send, classify, on_dead_letter, random, settings)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise SpillqError("an AsyncForwarder needs a running event loop; threads use Forwarder") from None
        self.buffer = buffer if isinstance(buffer, AsyncRetryBuffer) else AsyncRetryBuffer.wrap(buffer)
        self._calls: set[asyncio.Future[object]] = set()
        self._begin(asyncio.Lock())
        self._consumer.call(self._dispatcher.attach)
        name = f"spillq-forwarder-{blocking.settings.name}"
        self._tasks = [loop.create_task(self._serve(slot), name=name) for slot in self._slots]
        _running.update(self._tasks)
        for slot, task in enumerate(self._tasks):
            task.add_done_callback(partial(self._ended, slot))

    async def submit(
        self,
        payload: T,
        key: str | None = None,
        attrs: Mapping[str, str] | None = None,
        events: int = 1,
        wait: Duration | None = None,
    ) -> asyncio.Future[Receipt]:
        """Push an entry, and return a future of how it ends. Cancelling the future leaves the entry."""
        return asyncio.wrap_future(await self._submit(payload, key, attrs, events, wait))

    async def drain(self, timeout: Duration | None = None) -> bool:
        """As `Forwarder.drain`."""
        return await self._drain(0 if self._is_own_task() else timeout)

    async def close(self, timeout: Duration | None = None) -> bool:
        """As `Forwarder.close`. A send that outlasts the time, or the closing's caller, is cancelled."""
        self._begin_closing(timeout)
        if self._is_own_task():
            return False
        try:
            return await self._finish_closing()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.sleep(0)  # lets the sends see it, and the futures end

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _ended(self, slot: int, task: asyncio.Task[None]) -> None:
        _running.discard(task)
        if slot in self._slots:  # cancelled before it began
            del self._slots[slot]
            self._consumer.call(self._dispatcher.stop)
            self._dispatcher.futures.complete()

    def _is_own_task(self) -> bool:
        return asyncio.current_task() in (*self._tasks, *self._calls)

    def _new_waker(self) -> Waker:
        return LoopWaker()

    async def _deliver(self, flight: Flight) -> None:
        await super()._deliver(flight)
        await asyncio.sleep(0)  # a send that never waits must not starve the loop

    async def _call(self, function: Callable[[object], object], argument: object) -> object:
        try:
            result = function(argument)
        except (Exception, asyncio.CancelledError) as error:
            return error
        return await self._await_apart(result) if inspect.isawaitable(result) else result

    async def _await_apart(self, awaitable: Awaitable[object]) -> object:
        """In a task of its own, so that the user's code can neither fake our cancellation nor swallow it."""
        ours, theirs = asyncio.current_task(), asyncio.ensure_future(awaitable)
        assert ours
        self._calls.add(theirs)
        cancels_before = ours.cancelling()
        try:
            outcome = await theirs
        except (Exception, asyncio.CancelledError) as error:
            outcome = error
        finally:
            self._calls.discard(theirs)
        interrupted = isinstance(theirs, asyncio.Task) and theirs.cancelling()
        if not ours.cancelling():
            if interrupted and not isinstance(outcome, BaseException):
                return Unavailable("it returned after its task was cancelled, so it may not have finished")
            return outcome
        # If our cancellation did not surface here, it went to the call, which may have used uncancel().
        swallowed = ours.cancelling() > cancels_before and not isinstance(outcome, asyncio.CancelledError)
        if interrupted or swallowed or theirs.cancelled():
            raise asyncio.CancelledError
        ours.cancel()  # the call had ended by itself: settle its outcome, and stop at the next wait
        return theirs.exception() or theirs.result()
