"""The operations that settle a lease, or a part of one. Each returns how many entries it applied to."""

from collections.abc import Sequence

from spillq._buffer.operations.closing import sync_settled
from spillq._buffer.operations.taking import Request, positions_of_ids, take
from spillq._buffer.state import Cause, LeaseState, Outcome, State, Steps, Task
from spillq._errors import StoreError
from spillq._format.chunk import Chunk, shared_retry_state


def select(state: State, lease: LeaseState, ids: Sequence[str] | None) -> list[Chunk]:
    """The chunks that hold just these entries, of those that the lease still has."""
    if ids is None:
        return list(lease.unsettled.chunks)
    spans: list[tuple[Chunk, int, int]] = []
    for run, seq in positions_of_ids(state, ids):
        if spans and spans[-1][0].run is run and spans[-1][2] == seq < spans[-1][0].end:
            spans[-1] = (*spans[-1][:2], _after(spans[-1][0], seq))
        elif chunk := lease.unsettled.find(run, seq):
            spans.append((chunk, seq, _after(chunk, seq)))
    return [chunk.slice(start, end) for chunk, start, end in spans]


def _after(chunk: Chunk, seq: int) -> int:
    return chunk.seq_at(chunk.index_of(seq) + 1)


def _select_consecutive(state: State, lease: LeaseState, ids: Sequence[str] | None) -> list[Chunk]:
    """Delays and moves are kept by range."""
    return [part for chunk in select(state, lease, ids) for part in chunk.consecutive_parts()]


def _consume(state: State, lease: LeaseState, ids: Sequence[str] | None) -> int:
    parts = select(state, lease, ids)
    count = 0
    for part in parts:
        count += part.entries
        state.retire_leased(lease, part, Outcome.CONSUMED)
    return count


def ack(state: State, lease: LeaseState, ids: Sequence[str] | None) -> Steps[int]:
    if count := _consume(state, lease, ids):
        yield from sync_settled(state)
    return count


def pop(state: State, lease: LeaseState, request: Request, waiting: bool) -> Steps[list[Chunk]]:
    """Both halves of a pop at once, where there is no codec to reject anything between them."""
    chunks = yield from take(state, lease, request, 0.0)  # what an interrupt leaves in it goes straight back
    yield from finish_pop(state, lease, waiting)
    return chunks


def finish_pop(state: State, lease: LeaseState, waiting: bool) -> Steps[int]:
    """As `ack`, but it never raises: the caller would be left without entries that are gone."""
    count = _consume(state, lease, None)
    if count and state.write_through and waiting:
        yield from state.jobs.wait_for(Task.SYNC_SETTLED)
    elif count and state.write_through:
        state.jobs.ask(Task.SYNC_SETTLED)
    return count


def release(state: State, lease: LeaseState, ids: Sequence[str] | None) -> int:
    parts = select(state, lease, ids)
    count = sum(map(len, parts))
    state.release(lease, parts)
    return count


def extend(state: State, lease: LeaseState, seconds: float) -> bool:
    if lease.unsettled.chunks:
        state.leases.set_expiry(lease, state.now + seconds)
    return bool(lease.unsettled.chunks)


def fail(
    state: State, lease: LeaseState, ids: Sequence[str] | None, cause: Cause, delay: float
) -> Steps[int]:
    if not (parts := _select_consecutive(state, lease, ids)):
        return 0
    count, most = sum(map(len, parts)), state.settings.max_attempts
    state.ledger.count_failed(count)
    for part in parts:
        attempts, not_before = part.retry.attempts + 1, state.end_of_delay(delay)
        retry = shared_retry_state(attempts, cause.reason, not_before, part.retry.progress)
        if most is not None and attempts >= most:
            last = cause._replace(reason=f"gave up after {attempts} attempts: {cause.reason}")
            state.moves.bury(lease, part, last, retry)
        else:
            state.retry_later(lease, part, retry)
    yield from state.overflow.bound_dead_letters()
    yield from sync_settled(state)
    return count


def dead_letter(state: State, lease: LeaseState, ids: Sequence[str] | None, cause: Cause) -> Steps[int]:
    if not (parts := _select_consecutive(state, lease, ids)):
        return 0
    for part in parts:
        state.moves.bury(lease, part, cause, part.retry)
    yield from state.overflow.bound_dead_letters()
    yield from sync_settled(state)
    return sum(map(len, parts))


def bury_undecodable(state: State, lease: LeaseState | None, part: Chunk, cause: Cause) -> None:
    """Make dead letters of entries whose bytes are intact. With no lease, a pop has consumed them."""
    if lease:
        for leased in _select_consecutive(state, lease, list(part.ids())):
            state.moves.bury(lease, leased, cause, leased.retry)
    else:
        for popped in part.consecutive_parts():
            state.moves.bury_popped(popped, cause)
    warning = f"an entry has become a dead letter, as will any like it: {cause.reason}"
    state.outbox.warn_sparingly("codec", warning, state.now)
    state.overflow.rebalance()


def save_progress(state: State, lease: LeaseState, entry: str, progress: bytes) -> Steps[bool]:
    if not (parts := select(state, lease, [entry])) or not state.overflow.has_disk:
        return _set_progress(state, lease, entry, progress)
    budget, earlier = state.budget, parts[0].retry.progress
    room = 2 * max(len(progress) - len(earlier), 0)  # marks are replaced by way of a copy
    if room * 64 > budget.unreserved:
        yield from state.jobs.wait_for(Task.MEASURE)
    if room and room > budget.unreserved + budget.kept_back // 2:
        raise StoreError(f"{budget.why_full} for this progress")
    if not _set_progress(state, lease, entry, progress):
        return False
    budget.promise(room)
    try:
        error = (yield from state.jobs.wait_for(Task.COMMIT)).error
    finally:
        budget.promise(-room)
    budget.charge(room)
    if not error and not all(map(state.live.copy_of, select(state, lease, [entry]))):
        error = StoreError(f"the entry is only in memory: the disk limit of {budget.limit} bytes is reached")
    if error:
        _set_progress(state, lease, entry, earlier)
        raise error
    return True


def _set_progress(state: State, lease: LeaseState, entry: str, progress: bytes) -> bool:
    parts = select(state, lease, [entry])
    for part in parts:
        state.save_progress(lease, part, progress)
    return bool(parts)
