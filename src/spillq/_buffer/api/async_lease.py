"""Leases whose settling is awaited."""

from typing import Self

from spillq._buffer.api.arguments import Part
from spillq._buffer.api.async_waiting import run
from spillq._buffer.api.lease import LeaseBase
from spillq._records import Entry
from spillq._settings import Duration


class AsyncLease[T](LeaseBase[T]):
    """A `Lease` for asyncio. Settling takes effect before its first wait, so cancelling cannot undo it.

    Leaving an `async with` block acks what is left; an exception or a cancellation releases it.
    """

    async def ack(self, *, entries: Part = None) -> int:
        if entries is None and self._ack_at_once():
            return 1
        return await run(self._engine, self._ack(entries))

    async def fail(self, reason: object, retry_after: Duration | None = None, *, entries: Part = None) -> int:
        if entries is None and retry_after is None and self._fail_at_once(reason):
            return 1
        return await run(self._engine, self._fail(reason, retry_after, entries))

    async def dead_letter(
        self, reason: object, *, status: int | str | None = None, problem: object = None, entries: Part = None
    ) -> int:
        return await run(self._engine, self._dead_letter(reason, status, problem, entries))

    async def save_progress(self, entry: Entry[T] | str, value: object) -> bool:
        return await run(self._engine, self._save_progress(entry, value))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.ack()
        else:
            self.release()
