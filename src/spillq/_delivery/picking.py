"""Leasing the entries that the policy wants sent next."""

from collections.abc import Iterator, Sequence
from typing import Any

from spillq._buffer import Consumer, LeaseState, Request, Steps
from spillq._delivery.policy import WITNESS_RANGE, Attempt, Policy
from spillq._format.chunk import Chunk, Meta

_SCOUTED_BYTES = 8 << 20
_MOST_PARKED = 64
_PARKED_FOR = 300.0  # seconds

Pick = tuple[LeaseState, list[Chunk], Attempt]


def ids_in(chunks: Sequence[Chunk]) -> Iterator[str]:
    return (name for chunk in chunks for name in chunk.ids())


def _attrs(meta: Meta | None) -> bytes:
    return meta.attrs if meta else b""


def _trim(consumer: Consumer[Any], lease: LeaseState, chunks: list[Chunk], entries: int) -> list[Chunk]:
    kept = []
    for chunk in chunks:
        cut = chunk.start + min(entries, len(chunk))
        entries -= cut - chunk.start
        if cut < chunk.end:
            consumer.release(lease, chunk.slice(cut, chunk.end))
        if cut > chunk.start:
            kept.append(chunk.head(cut))
    return kept


class Picker:
    """A suspect that has no witness is parked in a lease, so that it does not hold up other attrs."""

    def __init__(self, consumer: Consumer[Any], policy: Policy) -> None:
        self._consumer = consumer
        self._policy = policy
        self.parked: dict[bytes, LeaseState] = {}

    def unpark(self) -> None:
        while self.parked:
            self._consumer.release(self.parked.popitem()[1])

    def pick(self) -> Steps[Pick | None]:
        policy = self._policy
        suspect, policy.trial = policy.trial, None
        if suspect and (pick := (yield from self._one(suspect, on_trial=True))):
            return pick
        memory_first = policy.memory_goes_first(disk_waiting=self._consumer.has_backlog)
        request = Request(policy.most_entries, policy.most_bytes, memory_first, same_attrs=True)
        while not self._consumer.closed:
            lease = LeaseState("forwarder")
            chunks = yield from self._consumer.take(lease, request)
            if not chunks:
                if not self.parked:
                    break
                self.unpark()
            elif parked := self.parked.pop(_attrs(chunks[0].metas[0]), None):
                self._consumer.release(lease)
                self._consumer.release(parked)
            elif not (failed := policy.failed_batches.get(next(ids_in(chunks)))):
                return self._picked(lease, chunks)
            else:
                chunks = _trim(self._consumer, lease, chunks, failed.entries)
                if not failed.needs_witness:
                    return self._picked(lease, chunks)
                try:
                    pick = yield from self._find_witness(lease, chunks[0], memory_first)
                except BaseException:
                    self._consumer.release(lease)
                    raise
                if pick:
                    return pick
                failed.patience = 1
        return None

    def _find_witness(self, lease: LeaseState, suspect: Chunk, memory_first: bool) -> Steps[Pick | None]:
        """Find a witness; or with none, park the suspect if others wait, and else try it again."""
        scout, attrs = LeaseState("forwarder"), _attrs(suspect.metas[0])
        behind = yield from self._consumer.take(scout, Request(WITNESS_RANGE, _SCOUTED_BYTES, memory_first))
        metas = (meta for chunk in behind for meta in chunk.metas)
        alike = [name for name, meta in zip(ids_in(behind), metas, strict=True) if _attrs(meta) == attrs]
        self._consumer.release(scout)
        if alike:
            witness = self._policy.choose_witness(alike)
            if pick := (yield from self._one(witness, witness_for=next(ids_in([suspect])))):
                self._consumer.release(lease)
                return pick
        self.parked = {attrs: parked for attrs, parked in self.parked.items() if parked.unsettled.chunks}
        if behind and not alike and len(self.parked) < _MOST_PARKED:
            self.parked[attrs] = lease
            self._consumer.expire_after(lease, _PARKED_FOR)
            return None
        if not alike:
            self.unpark()
        return self._picked(lease, [suspect])

    def _one(self, name: str, witness_for: str | None = None, on_trial: bool = False) -> Steps[Pick | None]:
        lease = LeaseState("forwarder")
        chunks = yield from self._consumer.take_ids(lease, [name])
        attempt = Attempt(name, 1, self._policy.backoff.round, witness_for, on_trial)
        return (lease, chunks, attempt) if chunks else None

    def _picked(self, lease: LeaseState, chunks: list[Chunk]) -> Pick:
        attempt = Attempt(next(ids_in(chunks)), lease.unsettled.entries, self._policy.backoff.round)
        return lease, chunks, attempt
