"""A buffer's operations with their arguments checked, written once for a thread or an event loop to run."""

import math
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import chain, groupby
from types import coroutine
from typing import TYPE_CHECKING, Any

from spillq._buffer.api.arguments import Part, ids_of, lifetime, packed_note, reason_of, request_of, wait_of
from spillq._buffer.operations import pushing, settling, taking
from spillq._buffer.operations.browsing import PendingChunk
from spillq._buffer.runtime.engine import Engine
from spillq._buffer.state import Cause, LeaseState, Steps
from spillq._buffer.state.stats import stats_of
from spillq._errors import ConfigError, InvalidEntry
from spillq._format import payload as payloads
from spillq._format.chunk import PACKED, Chunk, Meta
from spillq._format.entries import Undecodable, entries_of, payloads_of, readable_payloads_of
from spillq._platform.waking import Waker
from spillq._records import Codec, Entry, EntryState, Losses, Order, PushManyResult, Stats
from spillq._settings import BufferSettings, Duration

if TYPE_CHECKING:
    from spillq._buffer.api.lease import LeaseBase


class BufferBase[T]:
    """What the blocking and the asyncio buffer share."""

    def _attach(self, engine: Engine, codec: Codec[T] | None) -> None:
        self._engine = engine
        self._fast_path = engine.fast_path
        self._monotonic = engine.clock.monotonic
        self._codec = codec
        self._raw = None if codec else bytes  # the type that is stored as it is

    def _open(self, engine: Engine, codec: Codec[T] | None) -> None:
        self._attach(engine, codec)
        weakref.finalize(self, engine.close_soon).atexit = False

    @property
    def settings(self) -> BufferSettings:
        return self._engine.settings

    @property
    def closed(self) -> bool:
        return self._engine.state.closing

    def stats(self) -> Stats:
        """The counts and sizes at this instant."""
        return self._engine.call(stats_of)

    def take_dropped(self) -> Losses:
        """What was lost since the last call."""
        return self._engine.call(lambda state: state.ledger.take_dropped())

    def __len__(self) -> int:
        """The pending entries: queued, delayed or leased."""
        engine = self._engine
        if engine.settings.max_age is not None or engine.postponed or engine.state.late_pushes:
            return engine.call(lambda state: state.pending)
        return self._fast_path.locked(self._fast_path.pending, engine.state)

    def __repr__(self) -> str:
        where = self._engine.store or "memory only"
        content = "closed" if self.closed else f"{len(self)} pending"
        return f"<{type(self).__name__} {self.settings.name!r} on {where}: {content}>"

    def _encode(
        self, payload: Any, key: str | None, attrs: Mapping[str, str] | None, events: int
    ) -> tuple[bytes, Meta | None]:
        data, meta = payloads.encode(payload, self._codec)
        return data, payloads.label(meta, key, attrs, events)[0]

    def _push_many(
        self,
        values: Iterable[T],
        attrs: Mapping[str, str] | None,
        events: int,
        wait: Duration | None,
        *,
        or_in_memory: bool = False,
    ) -> Steps[PushManyResult]:
        if isinstance(values, str | bytes | bytearray | Mapping):
            raise InvalidEntry(f"push_many takes a list of payloads, not one {type(values).__name__}")
        data: list[Any] = list(values)
        raw_meta, _ = payloads.label(None, None, attrs, events)
        if list(map(type, data)).count(self._raw) == len(data):  # type: ignore[arg-type]
            metas = [raw_meta] * len(data)
        else:
            packed_meta, _ = payloads.label(PACKED, None, attrs, events)
            encoded = [payloads.encode(value, self._codec) for value in data]
            data = [item for item, _ in encoded]
            metas = [packed_meta if meta else raw_meta for _, meta in encoded]
        return pushing.push_many(self._engine.state, data, metas, wait_of(wait), or_in_memory)

    def _lease_at_once[L: LeaseBase[Any]](
        self, kind: type[L], request: taking.Request, expires_after: Duration | None, owner: str | None
    ) -> L | None:
        """One entry, oldest first, if the fast path has it."""
        fast_path, now = self._fast_path, self._monotonic()
        if (
            request.entries != 1
            or request.memory_first
            or not (seconds := lifetime("expires_after", expires_after))
        ):
            return None
        taken = LeaseState(owner, now + seconds)
        loan = fast_path.locked(fast_path.loans.take, taken, now)
        return (kind(self, taken, loan) or None) if loan else None

    @coroutine
    def _lease[L: LeaseBase[Any]](
        self,
        kind: type[L],
        waker: Waker,
        request: taking.Request,
        expires_after: Duration | None,
        ids: Part,
        owner: str | None,
    ) -> Generator[Any, None, L]:
        engine, wanted = self._engine, ids_of(ids)
        if not (seconds := lifetime("expires_after", expires_after)):
            raise ConfigError("expires_after cannot be 0: give a duration, or None for no expiry")
        opener = self._fast_path.open_for_leases if request.entries == 1 else None
        while True:  # the codec may reject all that was taken
            taken = LeaseState(owner)
            if wanted is None:
                steps = taking.take(engine.state, taken, request, seconds)
            else:
                steps = taking.take_ids(engine.state, taken, wanted, seconds)
            chunks = yield from engine.drive(steps, waker, opener)
            lease = kind(self, taken, chunks)
            if taken.unsettled.chunks or len(lease) or not chunks or wanted is not None:
                return lease

    @coroutine
    def _pop_many(
        self, waker: Waker, count: int, order: Order, waiting: bool
    ) -> Generator[Any, None, list[T]]:
        engine, request = self._engine, request_of(count, None, order)
        opener = self._fast_path.open if count == 1 else None
        while True:  # the codec may reject all that was taken
            taken = LeaseState()
            if self._codec:  # they stay leased until they are decoded
                steps = taking.take(engine.state, taken, request, math.inf)
            else:
                steps = settling.pop(engine.state, taken, request, waiting)
            chunks = yield from engine.drive(steps, waker, opener)
            try:
                values = self._decode(chunks, taken if self._codec else None)[1]
                if self._codec and values:
                    finish = settling.finish_pop(engine.state, taken, waiting)
                    values = values if (yield from engine.drive(finish, waker, opener)) else []  # if closed
                if values or not chunks:
                    return list(chain.from_iterable(values))
            finally:
                if taken.unsettled.chunks:
                    engine.call(settling.release, taken, None)

    def _decode(self, chunks: list[Chunk], lease: LeaseState | None) -> tuple[list[Chunk], list[list[T]]]:
        """Decode leased or popped chunks. What the codec rejects becomes a dead letter, and is left out."""
        kept, values = [], []
        for chunk in chunks:
            decoded = payloads_of(chunk, self._codec)
            if decoded is chunk.payloads or Undecodable not in map(type, decoded):
                kept.append(chunk)
                values.append(decoded)
                continue
            low = 0
            for refusal, alike in groupby(decoded, _refusal_of):
                span = list(alike)
                part, low = chunk.slice(chunk.seq_at(low), chunk.seq_at(low + len(span))), low + len(span)
                if refusal:
                    self._engine.call(settling.bury_undecodable, lease, part, refusal)
                else:
                    kept.append(part)
                    values.append(span)
        return kept, values

    def _bury_popped(self, chunk: Chunk, index: int, error: Exception) -> None:
        part = chunk.entry_at(index)
        self._engine.call(settling.bury_undecodable, None, part, _refusal(error))

    def _entries_of(self, pending: list[PendingChunk], wanted: EntryState | None) -> Iterator[Entry[T]]:
        now, epoch = self._monotonic(), self._engine.state.follow_wall_clock()
        for chunk, lease in pending:
            state: EntryState = "leased" if lease else "delayed" if chunk.retry.not_before > now else "queued"
            if wanted in (None, state):
                values = readable_payloads_of(chunk, self._codec)
                yield from entries_of(chunk, values, epoch, state, lease.owner if lease else None)


def _refusal(error: Exception) -> Cause:
    """The reason reaches logs, so it leaves out the message, which may quote the payload."""
    reason = f"the codec rejected it with {type(error).__name__}"
    return Cause(reason, None, packed_note("problem", reason_of(error)))


def _refusal_of(value: object) -> Cause | None:
    return _refusal(value.error) if type(value) is Undecodable else None
