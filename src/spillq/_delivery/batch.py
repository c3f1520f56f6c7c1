"""What `send` is given."""

from functools import cached_property
from typing import Any

from xxhash import xxh3_128_hexdigest

from spillq._buffer import Consumer, Lease, LeaseBase, Part, Steps, ids_of
from spillq._delivery.dispatcher import Dispatcher, Flight
from spillq._delivery.scrubbing import scrub
from spillq._errors import StoreError
from spillq._ranges import RangeMap
from spillq._records import Totals
from spillq._settings import Duration


class BatchBase[T](LeaseBase[T]):
    """A lease whose settling the forwarder keeps count of."""

    def __init__(self, consumer: Consumer[T], dispatcher: Dispatcher, flight: Flight) -> None:
        super().__init__(consumer.buffer, flight.lease, flight.chunks)
        self._consumer = consumer
        self._dispatcher = dispatcher
        self._flight = flight
        flight.chunks = self._chunks  # without those that the codec rejected

    @cached_property
    def id(self) -> str:
        """The same for batches of the same entries, also after a restart: an idempotency key."""
        runs: dict[str, RangeMap[Any]] = {}
        for chunk in self._chunks:
            run, shift = chunk.id_origin
            ranges = runs.setdefault(run, RangeMap())
            for start, end in chunk.spans():
                ranges.set(start + shift, end + shift, True)
        spans = (f"{run}:{start}:{end}" for run in sorted(runs) for start, end, _ in runs[run])
        return xxh3_128_hexdigest(" ".join(spans).encode())

    @property
    def lost(self) -> Totals:
        """What this process has dropped, or made dead letters of, since the last delivered batch."""
        return self._flight.lost

    @property
    def lost_entries(self) -> int:
        return self.lost.entries

    def _ack(self, entries: Part) -> Steps[int]:
        if self._own() is not self._flight.lease:
            return super()._ack(entries)
        return self._dispatcher.ack(self._flight, ids_of(entries))

    def _fail(self, reason: object, retry_after: Duration | None, entries: Part) -> Steps[int]:
        return self._fail_with_backoff(scrub(reason), retry_after, ids_of(entries))

    def _fail_with_backoff(self, reason: str, delay: Duration | None, ids: list[str] | None) -> Steps[int]:
        if delay is None:  # or its attempts would be gone in an instant
            parts = self._consumer.select(self._own(), ids)
            attempts = max((part.retry.attempts for part in parts), default=0)
            delay = self._dispatcher.policy.delay(attempts + 1)
        self._flight.failed += 1
        return (yield from super()._fail(reason, delay, ids))

    def _dead_letter(
        self, reason: object, status: int | str | None, problem: object, entries: Part
    ) -> Steps[int]:
        return super()._dead_letter(scrub(reason), status, problem, entries)

    def release(self, *, entries: Part = None) -> int:
        """Put entries back in their old place, with no attempt charged. This never waits."""
        count = super().release(entries=entries)
        self._flight.released += count
        return count


class Batch[T](BatchBase[T], Lease[T]):
    """Entries with the same attrs, in order. What `send` returns or raises settles those it has not.

    For an API that answers for each item, settle a part with `ack`, `release`, `fail` or `dead_letter`.
    """


def ack_part(batch: Batch[Any], entries: Part) -> bool:
    """For our own senders, which go on whatever the disk does. False if the forwarder has closed."""
    try:
        return bool(batch.ack(entries=entries))
    except StoreError:  # the ack has taken effect all the same
        return True
