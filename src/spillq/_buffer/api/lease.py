"""A batch of entries that stays in the buffer until it is acknowledged."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any, Self

from spillq._buffer.api.arguments import Part, ids_of, lifetime, packed_note, reason_of, status_of
from spillq._buffer.api.base import BufferBase
from spillq._buffer.operations import settling
from spillq._buffer.runtime.loans import Loan
from spillq._buffer.state import Cause, LeaseState, Steps
from spillq._format.chunk import Chunk
from spillq._format.entries import entries_of
from spillq._format.payload import attrs_of
from spillq._records import Entry
from spillq._settings import Duration, checked
from spillq._units import parse_duration


class LeaseBase[T]:
    """A lease's contents, and its operations as steps for a thread or an event loop to run."""

    def __init__(self, buffer: BufferBase[T], lease_state: LeaseState, taken: list[Chunk] | Loan) -> None:
        self._buffer = buffer  # which closes itself once nothing refers to it
        self._engine = buffer._engine
        self._state = self._engine.state
        self._lease_state = lease_state
        self.payloads: list[T]
        if isinstance(taken, Loan):
            if buffer._raw and not (taken.meta and taken.meta.packed):  # no chunk is made unless it is needed
                self._loan, self._retry, self._count = taken, taken.retry, 1
                self.payloads = [taken.data]  # type: ignore[list-item]
                return
            taken = [taken.chunk(taken.retry)]
        self._chunks, self._values = _, values = buffer._decode(taken, lease_state)
        self.payloads = list(chain.from_iterable(values)) if len(values) != 1 else values[0][:]
        self._count = len(self.payloads)

    @cached_property
    def _chunks(self) -> list[Chunk]:
        return [self._loan.chunk(self._retry)]

    @cached_property
    def _values(self) -> list[list[Any]]:
        return [[self._loan.data]]

    @cached_property
    def entries(self) -> list[Entry[T]]:
        epoch = self._state.follow_wall_clock()
        return [
            entry
            for chunk, values in zip(self._chunks, self._values, strict=True)
            for entry in entries_of(chunk, values, epoch, "leased", self._lease_state.owner)
        ]

    @property
    def attrs(self) -> dict[str, str]:
        """The attrs of the first entry, which with `same_attrs` are those of all."""
        return dict(attrs_of(self._chunks[0].metas[0])) if self._chunks else {}

    @property
    def size(self) -> int:
        """Payload bytes, as stored."""
        return sum(chunk.size for chunk in self._chunks)

    @property
    def events(self) -> int:
        return sum(chunk.events for chunk in self._chunks)

    @property
    def unsettled(self) -> int:
        """How many entries this lease still holds."""
        fast_path = self._engine.fast_path
        return fast_path.locked(fast_path.loans.held_by, self._lease_state)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Entry[T]]:
        return iter(self.entries)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} entries, {self.unsettled} unsettled>"

    def _own(self) -> LeaseState:
        """In a forked child the entries are the parent's, and settling them does nothing."""
        return self._lease_state if self._state is self._engine.state else LeaseState()

    def _ack_at_once(self) -> bool:
        fast_path = self._engine.fast_path
        return fast_path.locked(fast_path.loans.ack, self._lease_state, self._buffer._monotonic())

    def _fail_at_once(self, reason: object) -> bool:
        fast_path, error = self._engine.fast_path, reason_of(reason)
        return fast_path.locked(fast_path.loans.fail, self._lease_state, error, self._buffer._monotonic())

    def _ack(self, entries: Part) -> Steps[int]:
        return settling.ack(self._engine.state, self._own(), ids_of(entries))

    def _fail(self, reason: object, retry_after: Duration | None, entries: Part) -> Steps[int]:
        delay = checked("retry_after", retry_after or 0, parse_duration)
        return settling.fail(
            self._engine.state, self._own(), ids_of(entries), Cause(reason_of(reason)), delay
        )

    def _dead_letter(
        self, reason: object, status: int | str | None, problem: object, entries: Part
    ) -> Steps[int]:
        cause = Cause(reason_of(reason), status_of(status), packed_note("problem", problem))
        return settling.dead_letter(self._engine.state, self._own(), ids_of(entries), cause)

    def _save_progress(self, entry: Entry[T] | str, value: object) -> Steps[bool]:
        name = entry if isinstance(entry, str) else entry.id
        return settling.save_progress(self._engine.state, self._own(), name, packed_note("progress", value))

    def release(self, *, entries: Part = None) -> int:
        """Put entries back in their old place, with no attempt charged. This never waits."""
        return self._engine.call(settling.release, self._own(), ids_of(entries))

    def extend(self, expires_after: Duration | None) -> bool:
        """Restart the lease's time. False if it holds nothing any more. This never waits."""
        return self._engine.call(settling.extend, self._own(), lifetime("expires_after", expires_after))


class Lease[T](LeaseBase[T]):
    """Entries that are yours until you settle them or the lease expires. Falsy when it has none.

    Each way of settling takes `entries=` (entries or ids) for a part, and returns how many entries it
    applied to: none that were settled before, or that have gone back to the buffer. Settling is durable
    within `sync_interval`. Leaving a `with` block acks what is left, and an exception releases it.
    """

    def ack(self, *, entries: Part = None) -> int:
        """Remove entries for good."""
        if entries is None and self._ack_at_once():
            return 1
        return self._engine.run(self._ack(entries))

    def fail(self, reason: object, retry_after: Duration | None = None, *, entries: Part = None) -> int:
        """Put entries back with an attempt charged. After `max_attempts` they become dead letters."""
        if entries is None and retry_after is None and self._fail_at_once(reason):
            return 1
        return self._engine.run(self._fail(reason, retry_after, entries))

    def dead_letter(
        self, reason: object, *, status: int | str | None = None, problem: object = None, entries: Part = None
    ) -> int:
        """Give up on entries. `problem` is any msgpack value, such as the server's answer."""
        return self._engine.run(self._dead_letter(reason, status, problem, entries))

    def save_progress(self, entry: Entry[T] | str, value: object) -> bool:
        """Leave a msgpack value for the entry's next attempt. Durable on return, or raises StoreError."""
        return self._engine.run(self._save_progress(entry, value))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.ack()
        else:
            self.release()
