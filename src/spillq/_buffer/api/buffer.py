"""RetryBuffer: the buffer as threads use it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, Unpack

from spillq._buffer.api.arguments import Part, request_of, wait_of
from spillq._buffer.api.base import BufferBase
from spillq._buffer.api.dead_letters import DeadLetters
from spillq._buffer.api.lease import Lease
from spillq._buffer.api.opening import open_engine
from spillq._buffer.operations import browsing, closing, pushing, taking
from spillq._buffer.state.keys import handle_of
from spillq._clock import Clock
from spillq._config import ConfigSource, arguments_from
from spillq._format.chunk import ENTRY_OVERHEAD, START, Meta
from spillq._format.payload import decode, encode, label, unpack
from spillq._platform.waking import ThreadWaker, complete
from spillq._records import (
    NO_LOSSES,
    Codec,
    Drop,
    Entry,
    EntryState,
    Losses,
    Order,
    PushManyResult,
    PushResult,
)
from spillq._settings import BufferOptions, Duration, PathLike, Size, checked, one_of, optional
from spillq._storage.protocol import Store

_NEVER = math.inf


class RetryBuffer[T](BufferBase[T]):
    """A thread-safe, byte-bounded queue in memory, whose oldest entries spill to disk.

    Opening it takes over whatever earlier processes left in `directory`. docs/settings.md lists the
    settings. `on_drop` is called with each loss, outside the lock, on whichever thread found it.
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
        options = dict(settings) if directory is None else {**settings, "directory": directory}
        self._open(open_engine(options, store, codec, on_drop, clock, in_memory=False), codec)

    @classmethod
    def in_memory(
        cls,
        *,
        codec: Codec[T] | None = None,
        on_drop: Callable[[Drop], object] | None = None,
        clock: Clock | None = None,
        **settings: Unpack[BufferOptions],
    ) -> Self:
        """A buffer with no disk tier. It touches no file, and drops what would have spilled."""
        buffer = cls.__new__(cls)
        buffer._open(open_engine(settings, None, codec, on_drop, clock, in_memory=True), codec)
        return buffer

    @classmethod
    def from_config(cls, source: ConfigSource = None, **overrides: Any) -> Self:
        """Open the buffer that the `[buffer]` table of a TOML file, or a mapping, describes.

        Keyword arguments beat `SPILLQ_*` variables, which beat the source.
        """
        return cls(**arguments_from(source, "buffer", overrides))

    def push(
        self,
        payload: T,
        key: str | None = None,
        attrs: Mapping[str, str] | None = None,
        events: int = 1,
        wait: Duration | None = None,
    ) -> PushResult:
        """Add an entry. It is durable within `sync_interval`, and on return if that is 0.

        If a pending entry carries `key`, nothing is stored. `wait` is how long to wait for room when
        `when_full` forbids dropping. Raises InvalidEntry, EntryTooLarge, BufferFull or BufferClosed, and
        StoreError if `sync_interval` is 0 and the entry cannot be made durable.
        """
        data: Any
        if type(payload) is self._raw:
            data, meta = payload, None
        else:
            data, meta = encode(payload, self._codec)
        cost, handle = len(data) + ENTRY_OVERHEAD, None
        if attrs is not None or key is not None or events != 1:
            meta, label_cost = label(meta, key, attrs, events)
            cost += label_cost
            if key and meta:
                handle = handle_of(meta.key)
        if wait is not None:
            wait = wait_of(wait)
        fast_path = self._fast_path
        now = self._monotonic()
        lock = fast_path.lock
        try:
            # No call comes between the lock and the append, so no signal handler can run halfway through.
            if not (lock.acquire(False) or fast_path.wait_for_lock()) or now >= fast_path.until:
                pass
            elif cost > fast_path.room:
                if handle is None and (result := fast_path.push_dropping(data, meta, cost)):
                    return result
            elif handle is None or (fast_path.keys and handle not in fast_path.keys.positions):
                fast_path.room -= cost
                seq = fast_path.next_seq
                fast_path.next_seq = seq + 1
                fast_path.metas += (meta,)
                fast_path.payloads.append(data)
                if handle is not None and fast_path.keys:
                    fast_path.keys.add(handle, (fast_path.run, seq))
                return PushResult(fast_path.run_id, seq)
        finally:
            try:  # noqa: SIM105 - contextlib.suppress would cost as much as the push
                lock.release()
            except RuntimeError:
                pass  # interrupted while waiting for it
        return self._push_in_turn(pushing.push, data, meta, wait)

    def _push_in_turn(
        self, operation: Callable[..., Any], data: bytes, meta: Meta | None, wait: Any
    ) -> PushResult:
        engine, is_push = self._engine, operation is pushing.push
        if engine.is_interrupting():
            if is_push:
                pushing.check_late_push(engine.state, data, meta, self._fast_path.pending(engine.state))
            engine.state.admit_later(pushing.offer_late(engine.state, data, meta))
            engine.postpone(lambda state: None)  # shuts the fast path, and brings on a turn
            return PushResult("", 0)
        result: PushResult = engine.run(operation(engine.state, data, meta, wait), self._fast_path.open)
        return result

    def offer(
        self,
        payload: T,
        key: str | None = None,
        attrs: Mapping[str, str] | None = None,
        events: int = 1,
        wait: Duration | None = None,
    ) -> PushResult:
        """Push, for callers that cannot keep a refused entry: it is counted as dropped, and has no id.

        An entry that cannot be written through stays in memory.
        """
        return self._push_in_turn(pushing.offer, *self._encode(payload, key, attrs, events), wait_of(wait))

    def push_many(
        self,
        payloads: Iterable[T],
        *,
        attrs: Mapping[str, str] | None = None,
        events: int = 1,
        wait: Duration | None = None,
    ) -> PushManyResult:
        """Add entries in order, each with these `attrs` and `events`. One bad payload refuses them all."""
        return self._engine.run(self._push_many(payloads, attrs, events, wait))

    def pop(self, order: Order = "memory_first") -> T | None:
        """Remove and return one payload, or None. A kill may repeat the last `sync_interval` of pops."""
        fast_path = self._fast_path
        lock, index = fast_path.lock, -1
        try:
            if (lock.acquire(False) or fast_path.wait_for_lock()) and (
                fast_path.fronts_until is _NEVER or self._monotonic() < fast_path.fronts_until
            ):
                for chunk in fast_path.fronts.get(order, ()):
                    if chunk.cursor < len(chunk.payloads):
                        index = chunk.cursor
                        chunk.cursor = index + 1
                        break
        finally:
            try:  # noqa: SIM105 - as in push
                lock.release()
            except RuntimeError:
                pass
        if index >= 0:
            meta = chunk.metas[index]
            if self._raw and (meta is None or not meta.packed):
                return chunk.payloads[index]  # type: ignore[return-value]
            try:
                data = chunk.payloads[index]
                return unpack(data) if self._raw else decode(data, meta, self._codec)  # type: ignore[no-any-return]
            except Exception as error:
                self._bury_popped(chunk, index, error)
        values = self.pop_many(1, order)
        return values[0] if values else None

    def pop_many(self, count: int, order: Order = "memory_first") -> list[T]:
        """Remove and return up to `count` payloads."""
        return complete(self._pop_many(ThreadWaker(), count, order, waiting=True))

    def lease(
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
    ) -> Lease[T]:
        """Take entries that stay in the buffer, and on disk, until they are acked.

        It waits up to `wait` (None: until the buffer closes) for a first entry, which is taken whatever its
        size. `same_attrs` ends the batch where the attrs change. With `ids`, it takes just those entries that
        are queued or delayed. What is not settled within `expires_after` goes back by itself.
        """
        request = request_of(batch_entries, batch_bytes, order, wait, same_attrs=same_attrs)
        if ids is None and (lease := self._lease_at_once(Lease, request, expires_after, owner)) is not None:
            return lease
        return complete(self._lease(Lease, ThreadWaker(), request, expires_after, ids, owner))

    def entries(self, state: EntryState | None = None) -> Iterator[Entry[T]]:
        """Iterate over the pending entries, oldest first, or over those in one state, without taking them."""
        checked("state", state, optional(one_of(EntryState)))
        return iter(self.dead_letters) if state == "dead" else self._pending_entries(state)

    def _pending_entries(self, wanted: EntryState | None) -> Iterator[Entry[T]]:
        engine, state = self._engine, self._engine.state
        _pin = engine.run(taking.pin(state))  # positions hold for as long as it lives
        position, end = START, (state.run, engine.call(lambda state: state.live.next_seq))
        while position < end:
            page = browsing.page(state, state.live, position, end, leased_only=wanted == "leased")
            pending, position = engine.run(page)
            yield from self._entries_of(pending, wanted)

    def get(self, id: str) -> Entry[T] | None:
        """The pending entry with this id."""
        return next(self._entries_of(self._engine.run(browsing.get(self._engine.state, id)), None), None)

    def discard(self, id: str) -> bool:
        """Drop a queued or delayed entry, for the reason `discarded`. False if it is leased or gone."""
        return self._engine.run(taking.discard(self._engine.state, id))

    @property
    def dead_letters(self) -> DeadLetters[T]:
        return DeadLetters(self)

    def sync(self) -> None:
        """Make everything so far durable, leaving it in memory; or raise StoreError and drop nothing."""
        self._engine.run(closing.sync(self._engine.state))

    def flush(self) -> Losses:
        """Move the memory tier to disk. On return, every entry is durable or among the returned losses."""
        if self._engine.is_interrupting():
            self._engine.sync_soon()
            return NO_LOSSES
        return self._engine.run(closing.flush(self._engine.state))

    def close(self) -> Losses:
        """Persist all that is queued or leased, and return what was lost. Closing twice is harmless."""
        return self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
