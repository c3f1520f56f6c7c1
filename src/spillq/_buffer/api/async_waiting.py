"""How an event loop waits for the buffer."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import suppress
from itertools import islice

from spillq._buffer.runtime.engine import Engine, Opener
from spillq._buffer.state import Steps

_PAGE = 64  # entries fetched by one trip to a thread


class LoopWaker:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

    def __call__(self) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            self._loop.call_soon_threadsafe(self._woken.set)

    async def wait(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()
            self._woken.clear()


def run[T](engine: Engine, steps: Steps[T], opener: Opener = None) -> Awaitable[T]:
    return engine.drive(steps, LoopWaker(), opener)


async def off_loop[T](items: Iterator[T]) -> AsyncIterator[T]:
    """Iterate over something that reads the disk."""
    holder = [items]
    del items
    try:
        while page := await asyncio.to_thread(list, islice(holder[0], _PAGE)):
            for item in page:
                yield item
    finally:
        with suppress(RuntimeError):  # the loop is shutting down
            # Letting go of an unfinished iterator can do I/O too.
            asyncio.get_running_loop().run_in_executor(None, holder.clear)
