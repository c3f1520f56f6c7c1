"""Dead letters, read on a thread."""

import asyncio
from collections.abc import AsyncIterator

from spillq._buffer.api.arguments import Part, ids_of
from spillq._buffer.api.async_waiting import off_loop
from spillq._buffer.api.dead_letters import DeadLetters
from spillq._records import DeadLetter


class AsyncDeadLetters[T]:
    """`DeadLetters` for asyncio. A `requeue` or `purge` that is cancelled still runs to its end."""

    def __init__(self, letters: DeadLetters[T]) -> None:
        self._letters = letters

    def __aiter__(self) -> AsyncIterator[DeadLetter[T]]:
        return off_loop(iter(self._letters))

    async def count(self) -> int:
        return await asyncio.to_thread(len, self._letters)

    async def requeue(self, entries: Part = None) -> int:
        return await asyncio.to_thread(self._letters.requeue, ids_of(entries))

    async def purge(self, entries: Part = None) -> int:
        return await asyncio.to_thread(self._letters.purge, ids_of(entries))
