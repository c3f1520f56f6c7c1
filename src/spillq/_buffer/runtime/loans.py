"""The fast path for leases of one entry.

A *loan* is an entry that has changed hands since the last turn. Most are leased and acked before the next,
which then counts them in bulk, as it does fast pops. It tells the state of the others one by one.

Each method runs under the lock. No call comes between its changes, so no signal handler can run halfway.
"""

import math
from bisect import insort
from collections.abc import Container
from operator import attrgetter

from msgspec import Struct

from spillq._buffer.state import LeaseState, Outcome, State
from spillq._format.chunk import START, Chunk, Meta, RetryState, Run

_position_of = attrgetter("like.run", "seq")
_NO_CHUNK = Chunk(Run(0, ""), 0, [], [], [])


class Loan(Struct, eq=False):
    like: Chunk  # has what the entry shares with its neighbours
    seq: int
    data: bytes
    meta: Meta | None
    time: float
    retry: RetryState
    holder: LeaseState | None = None  # the lease that has it, for all that the state knows

    def chunk(self, retry: RetryState) -> Chunk:
        chunk = Chunk(self.like.run, self.seq, [self.data], [self.meta], [self.time]).like(self.like)
        chunk.retry = retry
        return chunk


class Loans:
    def __init__(self) -> None:
        self.until = -math.inf  # when a turn is due
        self.out: dict[LeaseState, Loan] = {}  # by leases that the state has yet to hear of
        self.settled: dict[LeaseState, None] = {}  # leases of the state's that have given up their entry
        self._back: list[Loan] = []  # failed, and on offer before the front
        self._failures = 0
        self._front = self._like = _NO_CHUNK
        self._known: Container[LeaseState] = ()
        self._most_attempts = 0.0
        self._opened_at = 0.0
        self._may_expire = False
        self._memory_from = START
        self._room = 0

    def open(self, state: State, front: Chunk, until: float, room: int) -> None:
        """`room` is the memory that entries may take which come back from the state's leases."""
        self._room, self._memory_from = room, (state.run, state.live.resident)
        self._front, self._like = front, Chunk(front.run, front.start, [], [], []).like(front)
        self._known, self._opened_at = state.leases.active, state.now
        self._most_attempts = state.settings.max_attempts or math.inf
        self._may_expire = state.settings.max_age is not None
        front.cursor, self.until = front.low, until

    @property
    def change_in_pending(self) -> int:
        taken = self._front.cursor - self._front.low
        return len(self.out) + len(self._back) - len(self.settled) - taken

    def held_by(self, lease: LeaseState) -> int:
        return 1 if lease in self.out else 0 if lease in self.settled else lease.unsettled.entries

    def take(self, lease: LeaseState, now: float) -> Loan | None:
        if now >= self.until:
            return None
        if self._back:
            loan = self._back[0]
            del self._back[0]
        else:
            front = self._front
            if (index := front.cursor) >= len(front.payloads):
                return None
            time = front.times[index] if index < len(front.times) else self._opened_at  # a fast push
            seq = front.seq_at(index)
            loan = Loan(self._like, seq, front.payloads[index], front.metas[index], time, front.retry)
            if front.cursor != index:  # a signal handler has taken it
                return None
            front.cursor = index + 1
        self.out[lease] = loan
        if lease.expires_at < self.until:
            self.until = lease.expires_at
        return loan

    def ack(self, lease: LeaseState, now: float) -> bool:
        if now >= self.until:
            return False
        if lease in self.out:
            del self.out[lease]
        elif lease.unsettled.entries == 1 and lease in self._known and lease not in self.settled:
            self.settled[lease] = None
        else:
            return False
        return True

    def fail(self, lease: LeaseState, error: str, now: float) -> bool:
        """Only where the entry is offered again at once."""
        loan = self.out.get(lease) or self._loan_from(lease)
        if not loan or (attempts := loan.retry.attempts + 1) >= self._most_attempts:
            return False
        retry = RetryState(attempts, error, 0.0, loan.retry.progress)
        if now >= self.until or lease in self.settled or (lease is not loan.holder and lease not in self.out):
            return False
        if lease is loan.holder:
            self.settled[lease] = None
        else:
            del self.out[lease]
        loan.retry = retry
        self._failures += 1
        insort(self._back, loan, key=_position_of)
        return True

    def _loan_from(self, lease: LeaseState) -> Loan | None:
        if lease.unsettled.entries != 1 or lease not in self._known or self._may_expire:
            return None
        chunk = lease.unsettled.chunks[0]
        if chunk.position >= self._memory_from:
            self._room -= chunk.cost
        if chunk.position > self._like.position or self._room < 0:
            return None
        columns = chunk.payloads[chunk.low], chunk.metas[chunk.low], chunk.times[chunk.low]
        return Loan(chunk, chunk.start, *columns, chunk.retry, lease)

    def close(self, state: State) -> None:
        """If an interrupt cuts this short, the remaining entries stay where they were, and are repeated."""
        front, back, failures = self._front, self._back, self._failures
        if front is _NO_CHUNK:
            return
        self.until, self._front, self._back, self._failures = -math.inf, _NO_CHUNK, [], 0
        try:
            state.ledger.count_failed(failures)
            failed = {LeaseState(): loan for loan in back}
            _lease_or_consume(state, front, self.out | failed)
            for lease in self.settled:
                for acked in list(lease.unsettled.chunks):
                    state.retire_leased(lease, acked, Outcome.CONSUMED)
            for lease in failed:  # last, since entries that return may cause a spill
                state.release_all(lease)
        finally:
            self.out, self.settled = {}, {}


def _lease_or_consume(state: State, front: Chunk, loans: dict[LeaseState, Loan]) -> None:
    """Give each loan to its lease. All else that was taken from the front has been acked."""
    source = front.view()
    start, end = source.start, source.seq_at(front.cursor)
    for lease, loan in sorted(loans.items(), key=lambda item: item[1].seq):
        if loan.holder:
            state.pass_on(loan.holder, lease, part := loan.holder.unsettled.chunks[0])
        else:
            if start < loan.seq:
                state.evict(state.live, source.slice(start, loan.seq), Outcome.CONSUMED)
            state.take(lease, part := loan.chunk(source.retry))
            start = source.seq_at(source.index_of(loan.seq) + 1)
        if loan.retry is not part.retry:
            state.live.set_retry_state(part, loan.retry)
        state.leases.set_expiry(lease, lease.expires_at)
    if start < end:
        state.evict(state.live, source.slice(start, end), Outcome.CONSUMED)
