"""Chunks as the records that users see. Decoding happens here, outside the lock."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from spillq._format.chunk import Chunk, Meta, is_uniform, position_of
from spillq._format.dead_record import unpack_dead_record
from spillq._format.payload import attrs_of, decode, key_of, unpack
from spillq._records import Codec, DeadLetter, Entry, EntryState, LostEntry


class Undecodable:
    """Stands for a payload that the codec rejected."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def payloads_of(chunk: Chunk, codec: Codec[Any] | None) -> list[Any]:
    """Decode a chunk whose columns hold nothing else."""
    if not codec and is_uniform(chunk.metas):
        if not (meta := chunk.metas[0]) or not meta.packed:
            return chunk.payloads
        with suppress(Exception):  # the loop finds which
            return list(map(unpack, chunk.payloads))
    values = []
    for data, meta in zip(chunk.payloads, chunk.metas, strict=True):
        try:
            values.append(decode(data, meta, codec))
        except Exception as error:
            values.append(Undecodable(error))
    return values


def readable_payloads_of(chunk: Chunk, codec: Codec[Any] | None) -> list[Any]:
    """As `payloads_of`, with what is stored in place of each that cannot be decoded."""
    values = payloads_of(chunk, codec)
    if not any(type(value) is Undecodable for value in values):
        return values
    stored = readable_payloads_of(chunk, None) if codec else chunk.payloads
    return [raw if type(value) is Undecodable else value for value, raw in zip(values, stored, strict=True)]


def entries_of(
    chunk: Chunk, payloads: Sequence[Any], epoch: float, state: EntryState, owner: str | None = None
) -> Iterator[Entry[Any]]:
    retry = chunk.retry
    not_before = retry.not_before + epoch if state == "delayed" else None
    epoch = epoch if chunk.epoch is None else chunk.epoch
    columns = chunk.ids(), payloads, chunk.payloads, chunk.metas, chunk.times
    for name, payload, data, meta, time in zip(*columns, strict=True):
        labels = payload, key_of(meta), attrs_of(meta), meta.events if meta else 1, len(data)
        if meta and meta.dead_record:
            dead_record = unpack_dead_record(meta.dead_record)
            history = dead_record.created_at, dead_record.attempts, dead_record.last_error, None
            problem = unpack(dead_record.problem) if dead_record.problem else None
            verdict = dead_record.reason, dead_record.status, problem, time + epoch
            yield DeadLetter(dead_record.id, *labels, *history, "dead", None, None, *verdict)
        else:
            progress = unpack(retry.progress) if retry.progress else None
            history = time + epoch, retry.attempts, retry.error, progress
            yield Entry(name, *labels, *history, state, owner, not_before)


class LostEntries(Sequence[LostEntry]):
    """Built on first use, since most callbacks only count."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = sorted(chunks, key=position_of)

    @cached_property
    def _entries(self) -> list[LostEntry]:
        return [
            LostEntry(_first_id(name, meta), key_of(meta), attrs_of(meta), meta.events if meta else 1)
            for chunk in self._chunks
            for name, meta in zip(chunk.ids(), chunk.metas[chunk.low :], strict=False)
        ]

    def __len__(self) -> int:
        return sum(map(len, self._chunks))

    def __getitem__(self, index: Any) -> Any:
        return self._entries[index]

    def __repr__(self) -> str:
        return f"<{len(self)} lost entries>"


def _first_id(name: str, meta: Meta | None) -> str:
    return unpack_dead_record(meta.dead_record).id if meta and meta.dead_record else name
