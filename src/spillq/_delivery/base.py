"""All of a forwarder but its way of waiting: the loop, draining and closing, written once."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from random import Random
from typing import Any, Self

from spillq._buffer import Consumer, RetryBuffer, Steps, lifetime
from spillq._clock import Clock
from spillq._config import ConfigSource, arguments_from, resolve
from spillq._delivery.batch import BatchBase
from spillq._delivery.claims import Claim
from spillq._delivery.destinations import Destination
from spillq._delivery.dispatcher import Dispatcher, Flight, Wait
from spillq._delivery.futures import Receipt
from spillq._delivery.judging.bare_numbers import TELLING_LENGTH, MayBeCount
from spillq._delivery.judging.classify import Classifier, Judge
from spillq._delivery.outcomes import SENDING
from spillq._delivery.scrubbing import scrub
from spillq._delivery.status import ForwarderStatus, Notifications, logger
from spillq._errors import BufferClosed, ConfigError
from spillq._format.chunk import Chunk
from spillq._forwarder_settings import ForwarderSettings
from spillq._platform.waking import Waker
from spillq._records import DeadLetter
from spillq._settings import Duration

_LOOK = 0.05  # real seconds between a waiting caller's looks at what others may have done to the buffer
_AFTER_A_BUG = 1.0


def _tell_next(notifications: Notifications) -> object:
    try:
        callback = notifications.popleft()
    except IndexError:  # another thread was quicker
        return None
    return callback()


class ForwarderBase[T](ABC):
    _batch_type: type[BatchBase[Any]]

    def __init__(
        self,
        buffer: RetryBuffer[T],
        send: Callable[[Any], object],
        classify: Classifier | None,
        on_dead_letter: Callable[[DeadLetter[T]], object] | None,
        random: Callable[[], float] | None,
        options: Mapping[str, object],
    ) -> None:
        self.settings = resolve(ForwarderSettings, options)
        if not isinstance(buffer, RetryBuffer):
            raise ConfigError(f"buffer cannot be a {type(buffer).__name__}: give a RetryBuffer")
        hooks = {"send": send, "classify": classify, "on_dead_letter": on_dead_letter, "random": random}
        for name, hook in hooks.items():
            if not callable(hook) and (hook is not None or name == "send"):
                raise ConfigError(f"{name} cannot be a {type(hook).__name__}: it must be callable")
        if buffer.closed:
            raise BufferClosed("the buffer is closed")
        self._consumer = Consumer(buffer)
        self._send = send
        self._judge = Judge(classify)
        self._on_dead_letter = on_dead_letter
        self._random = random
        self._callback_failed = False
        self._claim: Claim | None = None

    @classmethod
    def from_config(cls, source: ConfigSource, buffer: Any, send: Any, **overrides: Any) -> Self:
        """Start the forwarder that the `[forwarder]` table of a TOML file, or a mapping, describes."""
        return cls(buffer, send, **arguments_from(source, "forwarder", overrides))

    @abstractmethod
    def _new_waker(self) -> Waker: ...

    @abstractmethod
    async def _call(self, function: Callable[[Any], object], argument: object) -> object:
        """Call the user's code, and return what it returned or raised."""

    def _begin(self, turns: AbstractAsyncContextManager[None]) -> None:
        self._consumer = Consumer(self._consumer.buffer)
        self._turns = turns  # one slot at a time takes a batch, or waits for one
        self._waker = self._new_waker()
        on_dead = self._report_dead if self._on_dead_letter else None
        random = self._random or Random().random
        self._dispatcher = Dispatcher(self._consumer, self.settings, random, self._waker, on_dead)
        self._watchers: dict[Waker, None] = {}
        self._slots: dict[int, None] = dict.fromkeys(range(self.settings.concurrency))  # live senders
        self._busy: dict[object, None] = {}  # whoever is between taking a notification and having made it
        self._deadline = math.inf  # in real time
        if not self._claim:  # a forked child has its parent's
            destination = Destination.of(self._send, self.settings.destination)
            self._claim = Claim(self, self._consumer.buffer, destination)

    @property
    def closed(self) -> bool:
        return self._dispatcher.stopped or self._dispatcher.finishing or self._consumer.closed

    def status(self) -> ForwarderStatus:
        return self._consumer.call(self._dispatcher.status)

    def wake(self) -> None:
        """End a back-off, as when the network is back. It shortens no pause and no Retry-After."""
        self._change(self._dispatcher.policy.wake)

    def pause(self) -> None:
        """Begin no send until `resume()`. Sends under way go on."""
        self._change(self._dispatcher.policy.pause)

    def resume(self) -> None:
        """End a pause, whether `pause()` or refused credentials began it, and any back-off."""
        self._change(self._dispatcher.policy.resume)

    def __repr__(self) -> str:
        policy = self._dispatcher.policy
        doing = "paused" if policy.paused else f"{policy.failures} failures in a row"
        doing = "closed" if self.closed else doing
        return f"<{type(self).__name__} of {self._consumer.buffer.settings.name!r}: {doing}>"

    def _change(self, change: Callable[[], object]) -> None:
        def apply() -> None:
            change()
            self._dispatcher.tracker.publish()

        self._soon(apply)

    def _soon(self, change: Callable[[], object]) -> None:
        """Make a change that is safe to ask for from a signal handler."""
        self._consumer.soon(change)
        self._waker()

    async def _serve(self, slot: int) -> None:
        """The life of one thread or task."""
        SENDING.set(True)
        dispatcher = self._dispatcher
        try:
            while not dispatcher.stopped:
                try:
                    await self._deliver_next()
                except Exception:
                    with suppress(Exception):
                        logger.exception("the forwarder met an unexpected error")
                    if self.closed:
                        break
                    await self._new_waker().wait(_AFTER_A_BUG)
        finally:
            if dispatcher is self._dispatcher:  # or this is the parent's greenlet, in a forked child
                await self._end_serving(slot)

    async def _end_serving(self, slot: int) -> None:
        self._consumer.call(self._dispatcher.stop)
        try:
            await self._tell()
        finally:
            give_up_lane(self)
            self._slots.pop(slot, None)
            self._wake_watchers()

    async def _deliver_next(self) -> None:
        consumer, dispatcher, waker = self._consumer, self._dispatcher, self._waker
        async with self._turns:
            if dispatcher is not self._dispatcher:
                return
            if dispatcher.finishing and time.monotonic() >= self._deadline:
                consumer.call(dispatcher.stop)
            step = await consumer.drive(dispatcher.take(), waker)
            if isinstance(step, Wait):
                await self._tell()
                await waker.wait(min(consumer.clock.timeout(step.until, waker), step.poll_after))
        if isinstance(step, Flight):
            await self._see_through(step)

    async def _see_through(self, flight: Flight) -> None:
        dispatcher = self._dispatcher
        self._busy[flight] = None
        try:
            await self._deliver(flight)
            if dispatcher.has_notifications:
                await self._tell()
        finally:
            self._busy.pop(flight, None)
            if flight in dispatcher.flights:
                self._consumer.call(dispatcher.land, flight)
            if self._watchers:
                self._wake_watchers()

    async def _deliver(self, flight: Flight) -> None:
        consumer, dispatcher = self._consumer, self._dispatcher
        batch = self._batch_type(consumer, dispatcher, flight)
        if batch.payloads:  # unless the codec rejected them all
            outcome = await self._call(self._send, batch)
            verdict = self._judge.verdict_on(outcome, consumer.clock.time(), batch)
            if verdict and isinstance(verdict.error, MayBeCount):
                if other := await consumer.drive(dispatcher.take_small(TELLING_LENGTH), self._new_waker()):
                    await self._see_through(other)
                verdict = self._judge.verdict_on(outcome, consumer.clock.time(), batch)
            steps = dispatcher.settle(flight, verdict, None if verdict else outcome)
            await consumer.drive(steps, self._new_waker())

    async def _tell(self) -> None:
        """Run the callbacks that are due, outside the lock."""
        notifications, token = self._dispatcher.notifications, object()
        if not self._dispatcher.has_notifications:
            return
        self._busy[token] = None
        try:
            while notifications:
                error = await self._call(_tell_next, notifications)
                if isinstance(error, BaseException) and not self._callback_failed:
                    self._callback_failed = True
                    with suppress(Exception):
                        text = f"{type(error).__name__}: {scrub(error)}"
                        logger.error("a callback raised %s; this is not logged again", text)
        finally:
            self._dispatcher.futures.complete()
            self._busy.pop(token, None)

    def _report_dead(self, chunk: Chunk) -> object:
        assert self._on_dead_letter
        return self._on_dead_letter(self._consumer.decode_dead_letter(chunk))

    def _wake_watchers(self) -> None:
        for waker in list(self._watchers):
            waker()

    async def _watch(self, is_over: Callable[[], bool], deadline: float) -> None:
        """Deadlines are in real time, whatever the buffer's clock: they are promises to the caller."""
        waker = self._new_waker()
        self._watchers[waker] = None
        try:
            while not is_over() and (left := deadline - time.monotonic()) > 0:
                await waker.wait(min(left, _LOOK))
        finally:
            self._watchers.pop(waker, None)

    def _is_idle(self) -> bool:
        return not (self._busy or self._dispatcher.has_notifications or self._dispatcher.flights)

    async def _drain(self, timeout: Duration | None, is_over: Callable[[bool], object] | None = None) -> bool:
        """`is_over` is asked at each look, and told whether the buffer is drained."""
        consumer, dispatcher = self._consumer, self._dispatcher
        deadline = time.monotonic() + lifetime("timeout", timeout)
        drained = False

        def hurry(change: int) -> None:
            dispatcher.hurry += change
            if change > 0 and not dispatcher.stopped and time.monotonic() < deadline:
                consumer.expect_new_segments()

        def look() -> bool:
            nonlocal drained
            drained = consumer.call(consumer.is_drained)
            over = is_over(drained) if is_over else drained and self._is_idle()
            return bool(over) or dispatcher.stopped or consumer.closed

        consumer.call(hurry, 1)
        try:
            self._waker()
            await self._watch(look, deadline)
        finally:
            consumer.call(hurry, -1)
        return drained

    def _begin_closing(self, timeout: Duration | None) -> None:
        seconds = self.settings.close_timeout if timeout is None else lifetime("timeout", timeout)
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._soon(self._dispatcher.finish)

    async def _wait_for_senders(self) -> None:
        await self._watch(lambda: not self._slots, self._deadline)

    async def _finish_closing(self) -> bool:
        try:
            await self._wait_for_senders()
        finally:
            self._consumer.call(self._dispatcher.stop)
            self._dispatcher.futures.complete()
        return self._consumer.call(self._consumer.is_drained)

    async def _submit(
        self, payload: T, key: str | None, attrs: Mapping[str, str] | None, events: int, wait: Duration | None
    ) -> Future[Receipt]:
        push = self._consumer.prepare_push(payload, key, attrs, events, wait)
        future: Future[Receipt] = Future()
        future.set_running_or_notify_cancel()  # so that it cannot be cancelled: the entry would still be sent
        consumer, dispatcher = self._consumer, self._dispatcher

        def steps() -> Steps[None]:
            if self.closed:
                raise BufferClosed("the forwarder is closed")
            dispatcher.attach()
            yield from push(partial(dispatcher.futures.watch, future))
            if dispatcher.stopped:  # while the push waited
                dispatcher.stop()

        await consumer.drive(steps(), self._new_waker())
        dispatcher.futures.complete()  # those of entries that this push dropped, even while a send hangs
        return future


def next_send_at(forwarder: ForwarderBase[Any]) -> float:
    """For tests on a fake clock: when the forwarder next has work, which is now while it is busy."""
    consumer, dispatcher = forwarder._consumer, forwarder._dispatcher

    def look() -> float:
        if dispatcher.stopped:
            return math.inf
        if dispatcher.picking or not forwarder._is_idle() or not consumer.has_begun:
            return consumer.now
        return min(dispatcher.ready_at(), consumer.next_due())

    return consumer.call(look)


def give_up_lane(forwarder: ForwarderBase[Any]) -> None:
    """Let another destination have it."""
    if forwarder._claim:
        forwarder._claim.release()


def clock_of(user: ForwarderBase[Any] | BatchBase[Any]) -> Clock:
    return user._consumer.clock
