"""Who holds which entries, and until when."""

import heapq
import math
from collections.abc import Iterator
from itertools import count

from spillq._format.chunk import Chunk, Run
from spillq._format.chunk_list import ChunkList


class LeaseState:
    """The unsettled entries of one lease."""

    __slots__ = ("expires_at", "owner", "unsettled")

    def __init__(self, owner: str | None = None, expires_at: float = math.inf) -> None:
        self.owner = owner
        self.unsettled = ChunkList()
        self.expires_at = expires_at


class Leases:
    def __init__(self) -> None:
        self.active: dict[LeaseState, None] = {}  # oldest first
        self.entries = self.cost = 0
        self.due: list[tuple[float, int, LeaseState]] = []  # a heap, which may hold stale items
        self._maybe_unwritten: dict[LeaseState, None] = {}
        self._maybe_resident: dict[LeaseState, None] = {}
        self._tickets = count()

    def add(self, lease: LeaseState, chunk: Chunk) -> None:
        self.active[lease] = self._maybe_unwritten[lease] = self._maybe_resident[lease] = None
        lease.unsettled.add(chunk)
        self.entries += chunk.entries
        self.cost += chunk.cost

    def remove(self, lease: LeaseState, part: Chunk) -> None:
        self.entries -= part.entries
        self.cost -= part.cost
        lease.unsettled.remove(part)
        if not lease.unsettled.chunks:
            del self.active[lease]
            self._maybe_unwritten.pop(lease, None)
            self._maybe_resident.pop(lease, None)
            if not self.active:
                self.due.clear()

    def cut_at(self, run: Run, resident: int) -> None:
        """A chunk goes back to one tier, so none may lie on both sides of where memory begins."""
        for lease in list(self._maybe_resident):
            lease.unsettled.cut_at(run, resident)
            if lease.unsettled.after(run, resident) is None:
                del self._maybe_resident[lease]

    def set_expiry(self, lease: LeaseState, at: float) -> None:
        lease.expires_at = at
        if len(self.due) > 2 * len(self.active) + 64:
            self.due = [item for item in self.due if item[2] in self.active and item[2].expires_at == item[0]]
            heapq.heapify(self.due)
        if at < math.inf:
            heapq.heappush(self.due, (at, next(self._tickets), lease))

    def expired(self, now: float) -> Iterator[LeaseState]:
        while self.due and self.due[0][0] <= now:
            lease = heapq.heappop(self.due)[2]
            if lease.expires_at <= now:
                yield lease

    def chunks(self) -> Iterator[tuple[LeaseState, Chunk]]:
        return ((lease, chunk) for lease in self.active for chunk in lease.unsettled.chunks)

    def find(self, run: Run, seq: int) -> tuple[LeaseState, Chunk] | None:
        for lease in self.active:
            if chunk := lease.unsettled.find(run, seq):
                return lease, chunk
        return None

    def unwritten(self, run: Run, written: int) -> list[Chunk]:
        """The leased chunks from entry `written` on, at a cost that ignores the leases before it."""
        found = []
        for lease in list(self._maybe_unwritten):
            if chunks := list(lease.unsettled.from_position(run, written)):
                found += chunks
            else:
                del self._maybe_unwritten[lease]
        return found
