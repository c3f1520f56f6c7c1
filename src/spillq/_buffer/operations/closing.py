"""The operations that make everything durable."""

import math

from spillq._buffer.state import moves
from spillq._buffer.state.jobs import Steps, Task, WriteReason
from spillq._buffer.state.state import State
from spillq._errors import StoreError
from spillq._records import DropReason, Losses


def sync(state: State) -> Steps[None]:
    state.ensure_open()
    yield from _let_late_pushes_in(state)
    if state.stored:
        job = yield from state.jobs.wait_for(Task.FLUSH, WriteReason.COPY, insist=True)
        if error := job.error or state.lack_of_copies():
            raise error


def flush(state: State) -> Steps[Losses]:
    state.ensure_open()
    yield from _let_late_pushes_in(state)
    if state.stored:
        began = state.now
        error = yield from empty_memory(state, dropping=state.may_drop)
        # What was written but could not be synced is neither durable nor lost.
        unsynced = min(state.live.unsynced_since, state.dead.unsynced_since) <= began
        if not state.may_drop and (error := error or state.lack_of_copies()):
            raise error
        if error and unsynced:
            raise error
    return state.ledger.take_unreported()


def _let_late_pushes_in(state: State) -> Steps[None]:
    while state.late_pushes:
        yield None


def empty_memory(state: State, *, dropping: bool) -> Steps[StoreError | None]:
    ends = [(log, log.next_seq) for log in (state.dead, state.live)]  # a dead letter may go back to memory
    error = (yield from state.jobs.wait_for(Task.FLUSH, WriteReason.FLUSH, insist=True)).error
    for log, end in ends:
        state.spill(log, end, dropping=dropping)
        if dropping:
            moves.drop_unwritten(state, log, end)
    if state.shared and not error:
        yield from state.jobs.wait_for(Task.COMMIT)  # hands over what has just left memory
    return error


def _return_leases(state: State) -> None:
    for lease in list(state.leases.active):
        state.release_all(lease)


def close(state: State) -> Steps[Losses]:
    yield from _let_late_pushes_in(state)
    state.closing = state.changed = True
    if state.stored:
        if not state.closed:
            _return_leases(state)
            yield from empty_memory(state, dropping=True)
            yield from state.jobs.wait_for(Task.CLOSE, insist=True)
    else:
        state.may_drop = False  # so that what the leases return is counted as closed, not as over the limit
        _return_leases(state)
        for log in (state.live, state.dead):
            state.evict_from_memory(log, log.next_seq, DropReason.CLOSED)
    state.closed = True
    state.ledger.warn_at = -math.inf
    return state.ledger.take_unreported()


def prepare_for_exit(state: State) -> Steps[None]:
    """Persist everything, and from now on write through: other exit hooks may still push."""
    if state.closing:
        yield from close(state)
    elif state.stored:
        state.begin_exit()
        yield from _let_late_pushes_in(state)
        if (yield from empty_memory(state, dropping=True)) or state.lack_of_copies():
            _give_up_leases_without_copies(state)
        state.ledger.warn_at = -math.inf


def _give_up_leases_without_copies(state: State) -> None:
    """They end with the process, and must not do so uncounted."""
    for lease, chunk in list(state.leases.chunks()):
        if not (log := state.live).copy_of(chunk):
            outcome = log.how_lost(chunk) if log.is_written(chunk) else DropReason.SPILL_FAILED
            state.retire_leased(lease, chunk, outcome)
