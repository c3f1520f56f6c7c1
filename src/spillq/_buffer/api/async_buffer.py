"""AsyncRetryBuffer: the buffer as an event loop uses it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, Self, Unpack, cast

from spillq._buffer.api.arguments import Part, request_of
from spillq._buffer.api.async_dead_letters import AsyncDeadLetters
from spillq._buffer.api.async_lease import AsyncLease
from spillq._buffer.api.async_waiting import LoopWaker, off_loop, run
from spillq._buffer.api.buffer import RetryBuffer
from spillq._buffer.operations import browsing, closing, taking
from spillq._buffer.state import Steps
from spillq._clock import Clock
from spillq._config import ConfigSource
from spillq._errors import SpillqError
from spillq._format.chunk import Meta
from spillq._platform import sigterm
from spillq._records import Codec, Drop, Entry, EntryState, Losses, Order, PushManyResult, PushResult, Stats
from spillq._settings import BufferOptions, BufferSettings, Duration, PathLike, Size
from spillq._storage.protocol import Store


class _FastPathOnly(RetryBuffer[Any]):
    """The blocking buffer's own push and pop, cut off where they would have to wait."""

    def __init__(self, buffer: RetryBuffer[Any]) -> None:
        self._attach(buffer._engine, buffer._codec)

    def _push_in_turn(self, operation: Callable[..., Any], data: bytes, meta: Meta | None, wait: Any) -> Any:
        return operation(self._engine.state, data, meta, wait)  # steps, for the caller to run

    def pop_many(self, count: int, order: Order = "memory_first") -> list[Any]:
        return []


class AsyncRetryBuffer[T]:
    """A `RetryBuffer` whose waits are awaited. The loop never waits for the disk.

    Open it with `async with`, or with `await`. A cancelled `pop` or `lease` takes nothing; a push that is
    cancelled while it waits for room stores nothing, and one that waits for a write stays stored.
    """

    def __init__(
        self,
        directory: PathLike | None = None,
        *,
        store: Store | str | None = None,
        codec: Codec[T] | None = None,
        on_drop: Callable[[Drop], object] | None = None,
        clock: Clock | None = None,
        **settings: Unpack[BufferOptions],
    ) -> None:
        self._open: Callable[[], RetryBuffer[T]] = partial(
            RetryBuffer, directory, store=store, codec=codec, on_drop=on_drop, clock=clock, **settings
        )
        self._opening: asyncio.Future[RetryBuffer[T]] | None = None
        self._buffer: RetryBuffer[T] | None = None

    @classmethod
    def wrap(cls, buffer: RetryBuffer[T]) -> Self:
        """Share an open buffer with threads. Closing either closes both."""
        wrapper = cls()
        wrapper._buffer = buffer
        return wrapper

    @classmethod
    def in_memory(
        cls,
        *,
        codec: Codec[T] | None = None,
        on_drop: Callable[[Drop], object] | None = None,
        clock: Clock | None = None,
        **settings: Unpack[BufferOptions],
    ) -> Self:
        """A buffer with no disk tier. It is open at once."""
        return cls.wrap(RetryBuffer.in_memory(codec=codec, on_drop=on_drop, clock=clock, **settings))

    @classmethod
    def from_config(cls, source: ConfigSource = None, **overrides: Any) -> Self:
        """As `RetryBuffer.from_config`. The file is read when the buffer is opened."""
        wrapper = cls()
        wrapper._open = partial(RetryBuffer.from_config, source, **overrides)
        return wrapper

    async def open(self) -> Self:
        """Take over what earlier runs left, on a thread. Opening twice is harmless."""
        if self._buffer is None:
            self._opening = self._opening or asyncio.get_running_loop().run_in_executor(None, self._open)
            try:
                self._buffer = await asyncio.shield(self._opening)
            except Exception:
                self._opening = None
                raise
            sigterm.watch()  # only the main thread can take the signal, and this was opened on another
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def blocking(self) -> RetryBuffer[T]:
        """The same buffer, for threads."""
        if self._buffer is None:
            raise SpillqError("the buffer is not open: use `async with AsyncRetryBuffer(...)`, or await it")
        return self._buffer

    @cached_property
    def _fast(self) -> RetryBuffer[T]:
        return _FastPathOnly(self.blocking)

    async def push(
        self,
        payload: T,
        key: str | None = None,
        attrs: Mapping[str, str] | None = None,
        events: int = 1,
        wait: Duration | None = None,
    ) -> PushResult:
        result: PushResult | Steps[PushResult] = self._fast.push(payload, key, attrs, events, wait)
        if isinstance(result, PushResult):
            return result
        return await run(self._fast._engine, result, self._fast._fast_path.open)

    async def offer(
        self,
        payload: T,
        key: str | None = None,
        attrs: Mapping[str, str] | None = None,
        events: int = 1,
        wait: Duration | None = None,
    ) -> PushResult:
        steps = cast(Steps[PushResult], self._fast.offer(payload, key, attrs, events, wait))
        return await run(self._fast._engine, steps)

    async def push_many(
        self,
        payloads: Iterable[T],
        *,
        attrs: Mapping[str, str] | None = None,
        events: int = 1,
        wait: Duration | None = None,
    ) -> PushManyResult:
        return await run(self._fast._engine, self._fast._push_many(payloads, attrs, events, wait))

    async def pop(self, order: Order = "memory_first") -> T | None:
        if (value := self._fast.pop(order)) is not None:
            return value
        values = await self.pop_many(1, order)
        return values[0] if values else None

    async def pop_many(self, count: int, order: Order = "memory_first") -> list[T]:
        """With `sync_interval=0` the removal is written just after it returns: a wait could lose them."""
        return await self._fast._pop_many(LoopWaker(), count, order, waiting=False)

    async def lease(
        self,
        batch_entries: int = 500,
        batch_bytes: Size | None = 1 << 20,
        wait: Duration | None = 0,
        expires_after: Duration | None = 60,
        order: Order = "oldest_first",
        *,
        same_attrs: bool = False,
        ids: Part = None,
        owner: str | None = None,
    ) -> AsyncLease[T]:
        request = request_of(batch_entries, batch_bytes, order, wait, same_attrs=same_attrs)
        if ids is None and (lease := self.blocking._lease_at_once(AsyncLease, request, expires_after, owner)):
            return lease
        return await self.blocking._lease(AsyncLease, LoopWaker(), request, expires_after, ids, owner)

    def entries(self, state: EntryState | None = None) -> AsyncIterator[Entry[T]]:
        return off_loop(self.blocking.entries(state))

    async def get(self, id: str) -> Entry[T] | None:
        engine = self._fast._engine
        return next(self._fast._entries_of(await run(engine, browsing.get(engine.state, id)), None), None)

    async def discard(self, id: str) -> bool:
        engine = self._fast._engine
        return await run(engine, taking.discard(engine.state, id))

    @property
    def dead_letters(self) -> AsyncDeadLetters[T]:
        return AsyncDeadLetters(self.blocking.dead_letters)

    async def sync(self) -> None:
        engine = self._fast._engine
        await run(engine, closing.sync(engine.state))

    async def flush(self) -> Losses:
        engine = self._fast._engine
        return await run(engine, closing.flush(engine.state))

    async def close(self) -> Losses:
        """Persist everything, on a thread, which goes on if this is cancelled."""
        if self._opening:
            await self.open()
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self.blocking.close))

    @property
    def settings(self) -> BufferSettings:
        return self.blocking.settings

    @property
    def closed(self) -> bool:
        return self.blocking.closed

    def stats(self) -> Stats:
        return self.blocking.stats()

    def take_dropped(self) -> Losses:
        return self.blocking.take_dropped()

    def __len__(self) -> int:
        return len(self.blocking)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {'not open' if self._buffer is None else repr(self._buffer)}>"
