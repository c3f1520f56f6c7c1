"""A buffer's operations as steps, with their arguments checked, for a thread or an event loop to run."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, groupby
from typing import Any, Generic, TypeVar

from spillq._buffer.api.arguments import Part, ids_of, lifetime, packed_note, reason_of, wait_of
from spillq._buffer.api.lease import LeaseBase
from spillq._buffer.operations import pushing, settling, taking
from spillq._buffer.operations.browsing import PendingChunk
from spillq._buffer.runtime.engine import Engine
from spillq._buffer.state.jobs import Steps
from spillq._buffer.state.leases import LeaseState
from spillq._buffer.state.state import State
from spillq._buffer.state.stats import stats_of
from spillq._errors import ConfigError, InvalidEntry
from spillq._format import payload as payloads
from spillq._format.chunk import PACKED, Chunk, Meta
from spillq._format.entries import Undecodable, entries_of, payloads_of, readable_payloads_of
from spillq._records import (
    Codec,
    Entry,
    EntryState,
    Losses,
    PushManyResult,
    Stats,
)
from spillq._settings import BufferSettings, Duration

T = TypeVar("T")
L = TypeVar("L", bound=LeaseBase[Any])


class BufferBase(Generic[T]):
    """What the blocking and the asyncio buffer share. Nothing here waits."""

    def _attach(self, engine: Engine, codec: Codec[T] | None) -> None:
        self._engine = engine
        self._fast_path = engine.fast_path
        self._monotonic = engine.clock.monotonic
        self._codec = codec
        self._raw = None if codec else bytes  # the type that is stored as it is

    def _close_when_collected(self) -> None:
        weakref.finalize(self, self._engine.close_soon).atexit = False

    @property
    def settings(self) -> BufferSettings:
        return self._engine.settings

    @property
    def closed(self) -> bool:
        return self._engine.state.closing

    def stats(self) -> Stats:
        """The books at this instant."""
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
        self, payload: T, key: str | None, attrs: Mapping[str, str] | None, events: int
    ) -> tuple[bytes, Meta | None]:
        data, meta = (payload, None) if type(payload) is self._raw else payloads.encode(payload, self._codec)
        if key is not None or attrs is not None or events != 1:
            meta = payloads.label(meta, key, attrs, events)
        return data, meta  # type: ignore[return-value]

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
        raw_meta = payloads.label(None, None, attrs, events)
        if list(map(type, data)).count(self._raw) == len(data):  # type: ignore[arg-type]
            metas = [raw_meta] * len(data)
        else:
            packed_meta = payloads.label(PACKED, None, attrs, events)
            encoded = [payloads.encode(value, self._codec) for value in data]
            data = [item for item, _ in encoded]
            metas = [packed_meta if meta else raw_meta for _, meta in encoded]
        return pushing.push_many(self._engine.state, data, metas, wait_of(wait), or_in_memory)

    def _lease(
        self, lease_state: LeaseState, request: taking.Request, expires_after: Duration | None, ids: Part
    ) -> Steps[list[Chunk]]:
        seconds = lifetime("expires_after", expires_after)
        if not seconds:
            raise ConfigError("expires_after cannot be 0: give a duration, or None for no expiry")
        if (wanted := ids_of(ids)) is not None:
            return taking.take_ids(self._engine.state, lease_state, wanted, seconds)
        return taking.take(self._engine.state, lease_state, request, seconds)

    def _pop(self, lease_state: LeaseState, request: taking.Request, *, waiting: bool) -> Steps[list[Chunk]]:
        """Take entries. With a codec they stay in the grant, to be given up once they are decoded."""
        if self._codec:
            return taking.take(self._engine.state, lease_state, request, math.inf)
        return settling.pop(self._engine.state, lease_state, request, waiting=waiting)

    def _decode_popped(
        self, chunks: list[Chunk], lease_state: LeaseState, *, waiting: bool, single: bool
    ) -> list[T]:
        engine = self._engine
        try:
            values = self._decode(chunks, lease_state if self._codec else None)[1]
            if self._codec:
                finish = settling.finish_pop(engine.state, lease_state, waiting=waiting)
                if not engine.run(finish, open_fast_path=single):
                    return []  # all were rejected, or a close has kept them
            return list(chain.from_iterable(values))
        finally:
            if lease_state.unsettled.chunks:
                engine.call(settling.release, lease_state, None)

    def _decode(
        self, chunks: list[Chunk], lease_state: LeaseState | None
    ) -> tuple[list[Chunk], list[list[T]]]:
        """Decode leased or popped chunks. What the codec rejects becomes a dead letter, and is left out."""
        kept, values = [], []
        for chunk in chunks:
            decoded = payloads_of(chunk, self._codec)
            if decoded is chunk.payloads or Undecodable not in map(type, decoded):
                kept.append(chunk)
                values.append(decoded)
                continue
            start = chunk.start
            for refusal, alike in groupby(decoded, _refusal_of):
                span = list(alike)
                part, start = chunk.slice(start, start + len(span)), start + len(span)
                if refusal:
                    self._engine.call(settling.bury_undecodable, lease_state, part, *refusal)
                else:
                    kept.append(part)
                    values.append(span)
        return kept, values

    def _bury_popped(self, chunk: Chunk, index: int, error: Exception) -> None:
        def bury(state: State) -> None:
            part = chunk.slice(chunk.base + index, chunk.base + index + 1)
            settling.bury_undecodable(state, None, part, *_refusal(error))

        self._engine.call(bury)

    def _entries_of(self, pending: list[PendingChunk], wanted: EntryState | None) -> Iterator[Entry[T]]:
        now, epoch = self._monotonic(), self._engine.state.follow_wall_clock()
        for chunk, lease_state in pending:
            state: EntryState = (
                "leased" if lease_state else "delayed" if chunk.retry.not_before > now else "queued"
            )
            if wanted in (None, state):
                values = readable_payloads_of(chunk, self._codec)
                yield from entries_of(chunk, values, epoch, state, lease_state.owner if lease_state else None)

    def _wrap(self, kind: Callable[..., L], lease_state: LeaseState, chunks: list[Chunk]) -> L:
        return kind(self._engine, lease_state, *self._decode(chunks, lease_state), self)


def _refusal(error: Exception) -> tuple[str, bytes]:
    """A dead letter's reason and problem. The reason reaches logs, and the message may quote the payload."""
    return f"the codec rejected it with {type(error).__name__}", packed_note("problem", reason_of(error))


def _refusal_of(value: object) -> tuple[str, bytes] | None:
    return _refusal(value.error) if type(value) is Undecodable else None
