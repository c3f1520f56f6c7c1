"""The operations that settle a lease, or a part of one. Each returns how many entries it applied to."""

from collections.abc import Sequence

from msgspec.structs import replace

from spillq._buffer.operations.taking import Request, bound_dead_letters, positions_of_ids, take
from spillq._buffer.state import moves
from spillq._buffer.state.jobs import Steps, Task
from spillq._buffer.state.leases import LeaseState
from spillq._buffer.state.log import Outcome
from spillq._buffer.state.state import State
from spillq._errors import StoreError
from spillq._format.chunk import ENTRY_OVERHEAD, Chunk, Meta, RetryState
from spillq._format.dead_record import DeadRecord, pack_dead_record


def select(state: State, lease: LeaseState, ids: Sequence[str] | None) -> list[Chunk]:
    """The chunks that hold just these entries, of those that the grant still has."""
    if ids is None:
        return list(lease.unsettled.chunks)
    spans: list[tuple[Chunk, int, int]] = []
    for run, seq in positions_of_ids(state, ids):
        if spans and spans[-1][0].run is run and spans[-1][2] == seq < spans[-1][0].end:
            spans[-1] = (*spans[-1][:2], seq + 1)
        elif chunk := lease.unsettled.find(run, seq):
            spans.append((chunk, seq, seq + 1))
    return [chunk.slice(start, end) for chunk, start, end in spans]


def _count(parts: list[Chunk]) -> int:
    return sum(map(len, parts))


def _consume(state: State, lease: LeaseState, ids: Sequence[str] | None) -> int:
    parts = select(state, lease, ids)
    count = 0
    for part in parts:
        count += part.end - part.start
        state.retire_leased(lease, part, Outcome.CONSUMED)
    return count


def ack(state: State, lease: LeaseState, ids: Sequence[str] | None) -> Steps[int]:
    if count := _consume(state, lease, ids):
        yield from state.settle_if_writing_through()
    return count


def pop(state: State, lease: LeaseState, request: Request, *, waiting: bool) -> Steps[list[Chunk]]:
    """Both halves of a pop at once, where there is no codec to reject anything between them."""
    chunks = yield from take(state, lease, request, 0.0)  # what an interrupt leaves in it goes straight back
    yield from finish_pop(state, lease, waiting=waiting)
    return chunks


def finish_pop(state: State, lease: LeaseState, *, waiting: bool) -> Steps[int]:
    """As `ack`, but it never raises: the caller would be left without entries that are gone."""
    count = _consume(state, lease, None)
    if count and state.write_through and waiting:
        yield from state.jobs.wait_for(Task.SETTLE)
    elif count and state.write_through:
        state.jobs.ask(Task.SETTLE)
    return count


def release(state: State, lease: LeaseState, ids: Sequence[str] | None) -> int:
    parts = select(state, lease, ids)
    count = _count(parts)
    state.release(lease, parts)
    return count


def extend(state: State, lease: LeaseState, seconds: float) -> bool:
    if lease.unsettled.chunks:
        state.leases.set_expiry(lease, state.now + seconds)
        state.changed = True
    return bool(lease.unsettled.chunks)


def fail(state: State, lease: LeaseState, ids: Sequence[str] | None, error: str, delay: float) -> Steps[int]:
    parts = select(state, lease, ids)
    count, most = _count(parts), state.settings.max_attempts
    state.ledger.failed_attempts += count
    for part in parts:
        part.retry = RetryState(
            part.retry.attempts + 1, error, state.now + delay if delay else 0.0, part.retry.progress
        )
        if most is not None and part.retry.attempts >= most:
            _bury(state, lease, part, f"gave up after {part.retry.attempts} attempts: {error}", None, b"")
        else:
            state.live.save_retry_state(part)
            state.release(lease, [part])
    yield from _after_burying(state)
    return count


def dead_letter(
    state: State,
    lease: LeaseState,
    ids: Sequence[str] | None,
    reason: str,
    status: int | str | None,
    problem: bytes,
) -> Steps[int]:
    parts = select(state, lease, ids)
    for part in parts:
        _bury(state, lease, part, reason, status, problem)
    yield from _after_burying(state)
    return _count(parts)


def bury_undecodable(
    state: State, lease: LeaseState | None, part: Chunk, reason: str, problem: bytes
) -> None:
    """Make dead letters of entries whose bytes are intact. With no grant, a pop has consumed them."""
    if lease:
        for leased in select(state, lease, list(part.ids())):
            _bury(state, lease, leased, reason, None, problem)
    else:
        _bury_popped(state, part, reason, problem)
    if not state.codec_has_refused:
        state.codec_has_refused = True
        state.warnings.append(f"an entry has become a dead letter, as will any like it: {reason}")
    if not state.stored:
        state.shed_memory(0)


def _bury_popped(state: State, part: Chunk, reason: str, problem: bytes) -> None:
    first = _add_dead_letters(state, part, reason, None, problem)
    state.ledger.consumed -= len(part)
    if part.epoch is not None and (segment := state.live.copy_of(part)):  # it was read from that segment
        state.live.disk.unsettle(segment, part)
        moves.begin(state, state.live, part, first)
    else:
        state.count_out(state.live, part.totals, Outcome.DEAD, ())


def _bury(
    state: State, lease: LeaseState, part: Chunk, reason: str, status: int | str | None, problem: bytes
) -> None:
    first = _add_dead_letters(state, part, reason, status, problem)
    state.leases.remove(lease, part)
    moves.begin(state, state.live, part, first)


def _add_dead_letters(
    state: State, part: Chunk, reason: str, status: int | str | None, problem: bytes
) -> int:
    """Return the number of the first."""
    epoch, first = state.epoch if part.epoch is None else part.epoch, state.dead.next_seq
    for index, entry_id in enumerate(part.ids(), part.start - part.base):
        created_at, retry = part.times[index] + epoch, part.retry
        dead_record = DeadRecord(entry_id, created_at, retry.attempts, retry.error, reason, status, problem)
        meta = replace(part.metas[index] or Meta(False), dead_record=pack_dead_record(dead_record))
        data = part.payloads[index]
        state.append(state.dead, [data], [meta], len(data) + ENTRY_OVERHEAD)
    return first


def _after_burying(state: State) -> Steps[None]:
    yield from bound_dead_letters(state)
    yield from state.settle_if_writing_through()


def save_progress(state: State, lease: LeaseState, entry: str, progress: bytes) -> Steps[bool]:
    if not (parts := select(state, lease, [entry])) or not state.stored:
        return _set_progress(state, lease, entry, progress)
    budget, earlier = state.budget, parts[0].retry.progress
    room = 2 * max(len(progress) - len(earlier), 0)  # marks are replaced by way of a copy
    if room * 64 > budget.unreserved:
        yield from state.jobs.wait_for(Task.MEASURE)
    if room and room > budget.unreserved + budget.kept_back // 2:
        raise StoreError(f"the disk limit of {budget.limit} bytes leaves no room for this progress")
    if not _set_progress(state, lease, entry, progress):
        return False
    budget.promised += room
    try:
        error = (yield from state.jobs.wait_for(Task.COMMIT)).error
    finally:
        budget.promised -= room
    budget.used += room  # an upper bound, until the next measurement
    if not error and not all(map(state.live.copy_of, select(state, lease, [entry]))):
        error = StoreError(f"the entry is only in memory: the disk limit of {budget.limit} bytes is reached")
    if error:
        _set_progress(state, lease, entry, earlier)
        raise error
    return True


def _set_progress(state: State, lease: LeaseState, entry: str, progress: bytes) -> bool:
    parts = select(state, lease, [entry])
    for part in parts:
        part.retry = replace(part.retry, progress=progress)
        expires_at = lease.expires_at
        state.leases.remove(lease, part)
        state.leases.add(lease, part)
        state.leases.set_expiry(lease, expires_at)
        state.live.save_retry_state(part)
    return bool(parts)
