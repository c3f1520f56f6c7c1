"""Leasing the entries that the policy wants sent next."""

import math
from collections.abc import Iterator, Sequence

from spillq._buffer.operations import taking
from spillq._buffer.state.jobs import Steps
from spillq._buffer.state.leases import LeaseState
from spillq._buffer.state.state import State
from spillq._delivery.policy import MOST_REACH, Attempt, Policy
from spillq._format.chunk import Chunk, Meta

_SCOUTED_BYTES = 8 << 20
_MOST_PARKED = 64
_PARKED_FOR = 300.0  # seconds

Pick = tuple[LeaseState, list[Chunk], Attempt]


def ids_in(chunks: Sequence[Chunk]) -> Iterator[str]:
    return (name for chunk in chunks for name in chunk.ids())


def _attrs(meta: Meta | None) -> bytes:
    return meta.attrs if meta else b""


def _trim(state: State, lease: LeaseState, chunks: list[Chunk], entries: int) -> list[Chunk]:
    kept = []
    for chunk in chunks:
        cut = chunk.start + min(entries, len(chunk))
        entries -= cut - chunk.start
        if cut < chunk.end:
            state.release(lease, [chunk.slice(cut, chunk.end)])
        if cut > chunk.start:
            kept.append(chunk.head(cut))
    return kept


class Picker:
    """A suspect that has no witness is parked in a lease, so that it does not hold up other attrs."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.parked: dict[bytes, LeaseState] = {}

    def unpark(self, state: State) -> None:
        while self.parked:
            state.release_all(self.parked.popitem()[1])

    def pick(self, state: State) -> Steps[Pick | None]:
        policy = self._policy
        suspect, policy.trial = policy.trial, None
        if suspect and (pick := (yield from self._one(state, suspect, on_trial=True))):
            return pick
        memory_first = policy.memory_goes_first(disk_waiting=state.live.disk.entries > 0 or state.claimable)
        request = taking.Request(policy.most_entries, policy.most_bytes, memory_first, same_attrs=True)
        while not state.closing:
            lease = LeaseState("forwarder")
            chunks = yield from taking.take(state, lease, request, math.inf)
            if not chunks:
                if not self.parked:
                    break
                self.unpark(state)
            elif parked := self.parked.pop(_attrs(chunks[0].metas[0]), None):
                state.release_all(lease)
                state.release_all(parked)
            elif not (failed := policy.failed_batches.get(next(ids_in(chunks)))):
                return self._picked(lease, chunks)
            else:
                chunks = _trim(state, lease, chunks, failed.entries)
                if not failed.needs_witness:
                    return self._picked(lease, chunks)
                try:
                    pick = yield from self._look_behind(state, lease, chunks[0], memory_first)
                except BaseException:
                    state.release_all(lease)
                    raise
                if pick:
                    return pick
                failed.patience = 1
        return None

    def _look_behind(
        self, state: State, lease: LeaseState, suspect: Chunk, memory_first: bool
    ) -> Steps[Pick | None]:
        """Find a witness; or with none, park the suspect if others wait, and else try it again."""
        scout, attrs = LeaseState("forwarder"), _attrs(suspect.metas[0])
        behind = yield from taking.take(
            state, scout, taking.Request(MOST_REACH, _SCOUTED_BYTES, memory_first), math.inf
        )
        metas = (meta for chunk in behind for meta in chunk.metas)
        alike = [name for name, meta in zip(ids_in(behind), metas, strict=True) if _attrs(meta) == attrs]
        state.release_all(scout)
        if alike:
            witness = self._policy.choose_witness(alike)
            if pick := (yield from self._one(state, witness, witness_for=next(ids_in([suspect])))):
                state.release_all(lease)
                return pick
        self.parked = {attrs: parked for attrs, parked in self.parked.items() if parked.unsettled.chunks}
        if behind and not alike and len(self.parked) < _MOST_PARKED:
            self.parked[attrs] = lease
            state.leases.set_expiry(lease, state.now + _PARKED_FOR)
            return None
        if not alike:
            self.unpark(state)
        return self._picked(lease, [suspect])

    def _one(
        self, state: State, name: str, *, witness_for: str | None = None, on_trial: bool = False
    ) -> Steps[Pick | None]:
        lease = LeaseState("forwarder")
        chunks = yield from taking.take_ids(state, lease, [name], math.inf)
        attempt = Attempt(name, 1, self._policy.backoff.round, witness_for, on_trial)
        return (lease, chunks, attempt) if chunks else None

    def _picked(self, lease: LeaseState, chunks: list[Chunk]) -> Pick:
        return (
            lease,
            chunks,
            Attempt(next(ids_in(chunks)), lease.unsettled.entries, self._policy.backoff.round),
        )
