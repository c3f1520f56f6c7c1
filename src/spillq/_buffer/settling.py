"""The operations that settle a lease, or a part of one. Each returns how many entries it applied to."""

from collections.abc import Sequence

from msgspec.structs import replace

from spillq._buffer import moves
from spillq._buffer.chunk import ENTRY_OVERHEAD, Chunk, Meta, Note
from spillq._buffer.death import Death, pack_death
from spillq._buffer.grants import Grant
from spillq._buffer.log import Way
from spillq._buffer.orders import Steps, Task
from spillq._buffer.state import State
from spillq._buffer.taking import Request, bound_dead_letters, lease, positions_of_ids
from spillq._errors import StoreError


def select(state: State, grant: Grant, ids: Sequence[str] | None) -> list[Chunk]:
    """The chunks that hold just these entries, of those that the grant still has."""
    if ids is None:
        return list(grant.held.chunks)
    spans: list[tuple[Chunk, int, int]] = []
    for run, seq in positions_of_ids(state, ids):
        if spans and spans[-1][0].run is run and spans[-1][2] == seq < spans[-1][0].end:
            spans[-1] = (*spans[-1][:2], seq + 1)
        elif chunk := grant.held.find(run, seq):
            spans.append((chunk, seq, seq + 1))
    return [chunk.slice(start, end) for chunk, start, end in spans]


def _count(parts: list[Chunk]) -> int:
    return sum(map(len, parts))


def _consume(state: State, grant: Grant, ids: Sequence[str] | None) -> int:
    parts = select(state, grant, ids)
    count = 0
    for part in parts:
        count += part.end - part.start
        state.retire_leased(grant, part, Way.CONSUMED)
    return count


def ack(state: State, grant: Grant, ids: Sequence[str] | None) -> Steps[int]:
    if count := _consume(state, grant, ids):
        yield from state.settle_if_writing_through()
    return count


def pop(state: State, grant: Grant, request: Request, *, waiting: bool) -> Steps[list[Chunk]]:
    """Both halves of a pop at once, where there is no codec to reject anything between them."""
    chunks = yield from lease(state, grant, request, 0.0)  # what an interrupt leaves in it goes straight back
    yield from finish_pop(state, grant, waiting=waiting)
    return chunks


def finish_pop(state: State, grant: Grant, *, waiting: bool) -> Steps[int]:
    """As `ack`, but it never raises: the caller would be left without entries that are gone."""
    count = _consume(state, grant, None)
    if count and state.write_through and waiting:
        yield from state.orders.finish(Task.SETTLE)
    elif count and state.write_through:
        state.orders.ask(Task.SETTLE)
    return count


def release(state: State, grant: Grant, ids: Sequence[str] | None) -> int:
    parts = select(state, grant, ids)
    count = _count(parts)
    state.release(grant, parts)
    return count


def extend(state: State, grant: Grant, seconds: float) -> bool:
    if grant.held.chunks:
        state.leases.set_expiry(grant, state.now + seconds)
        state.changed = True
    return bool(grant.held.chunks)


def fail(state: State, grant: Grant, ids: Sequence[str] | None, error: str, delay: float) -> Steps[int]:
    parts = select(state, grant, ids)
    count, most = _count(parts), state.settings.max_attempts
    state.ledger.failed_attempts += count
    for part in parts:
        part.note = Note(
            part.note.attempts + 1, error, state.now + delay if delay else 0.0, part.note.progress
        )
        if most is not None and part.note.attempts >= most:
            _bury(state, grant, part, f"gave up after {part.note.attempts} attempts: {error}", None, b"")
        else:
            state.live.save_note(part)
            state.release(grant, [part])
    yield from _after_burying(state)
    return count


def dead_letter(
    state: State,
    grant: Grant,
    ids: Sequence[str] | None,
    reason: str,
    status: int | str | None,
    problem: bytes,
) -> Steps[int]:
    parts = select(state, grant, ids)
    for part in parts:
        _bury(state, grant, part, reason, status, problem)
    yield from _after_burying(state)
    return _count(parts)


def bury_undecodable(state: State, grant: Grant | None, part: Chunk, reason: str, problem: bytes) -> None:
    """Make dead letters of entries whose bytes are intact. With no grant, a pop has consumed them."""
    if grant:
        for held in select(state, grant, list(part.ids())):
            _bury(state, grant, held, reason, None, problem)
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
    if part.epoch is not None and (held := state.live.copy_of(part)):  # it was read from that segment
        state.live.disk.unsettle(held, part)
        moves.begin(state, state.live, part, first)
    else:
        state.count_out(state.live, part.totals, Way.DEAD, ())


def _bury(
    state: State, grant: Grant, part: Chunk, reason: str, status: int | str | None, problem: bytes
) -> None:
    first = _add_dead_letters(state, part, reason, status, problem)
    state.leases.remove(grant, part)
    moves.begin(state, state.live, part, first)


def _add_dead_letters(
    state: State, part: Chunk, reason: str, status: int | str | None, problem: bytes
) -> int:
    """Return the number of the first."""
    epoch, first = state.epoch if part.epoch is None else part.epoch, state.dead.next_seq
    for index, entry_id in enumerate(part.ids(), part.start - part.base):
        created_at, note = part.times[index] + epoch, part.note
        death = Death(entry_id, created_at, note.attempts, note.error, reason, status, problem)
        meta = replace(part.metas[index] or Meta(False), death=pack_death(death))
        data = part.payloads[index]
        state.append(state.dead, [data], [meta], len(data) + ENTRY_OVERHEAD)
    return first


def _after_burying(state: State) -> Steps[None]:
    yield from bound_dead_letters(state)
    yield from state.settle_if_writing_through()


def save_progress(state: State, grant: Grant, entry: str, progress: bytes) -> Steps[bool]:
    if not (parts := select(state, grant, [entry])) or not state.stored:
        return _set_progress(state, grant, entry, progress)
    budget, earlier = state.budget, parts[0].note.progress
    room = 2 * max(len(progress) - len(earlier), 0)  # marks are replaced by way of a copy
    if room * 64 > budget.unreserved:
        yield from state.orders.finish(Task.MEASURE)
    if room and room > budget.unreserved + budget.kept_back // 2:
        raise StoreError(f"the disk limit of {budget.limit} bytes leaves no room for this progress")
    if not _set_progress(state, grant, entry, progress):
        return False
    budget.promised += room
    try:
        error = (yield from state.orders.finish(Task.COMMIT)).error
    finally:
        budget.promised -= room
    budget.used += room  # an upper bound, until the next measurement
    if not error and not all(map(state.live.copy_of, select(state, grant, [entry]))):
        error = StoreError(f"the entry is only in memory: the disk limit of {budget.limit} bytes is reached")
    if error:
        _set_progress(state, grant, entry, earlier)
        raise error
    return True


def _set_progress(state: State, grant: Grant, entry: str, progress: bytes) -> bool:
    parts = select(state, grant, [entry])
    for part in parts:
        part.note = replace(part.note, progress=progress)
        expires_at = grant.expires_at
        state.leases.remove(grant, part)
        state.leases.add(grant, part)
        state.leases.set_expiry(grant, expires_at)
        state.live.save_note(part)
    return bool(parts)
