"""The operations that make everything durable."""

from spillq._buffer.state import State, Steps, Task, WriteReason
from spillq._errors import StoreError
from spillq._records import Losses


def sync(state: State) -> Steps[None]:
    state.ensure_open()
    yield from _let_late_pushes_in(state)
    job = yield from state.jobs.wait_for(Task.FLUSH, WriteReason.COPY, insist=True)
    if error := job.error or state.lack_of_copies():
        raise error


def sync_settled(state: State) -> Steps[None]:
    """When writing through, wait until it is durable that entries have left or moved."""
    if state.write_through:
        error = (yield from state.jobs.wait_for(Task.SYNC_SETTLED)).error
        if error and state.settings.sync_interval == 0:
            raise StoreError(f"it has taken effect, but could not be made durable: {error}") from error


def flush(state: State) -> Steps[Losses]:
    state.ensure_open()
    yield from _let_late_pushes_in(state)
    began = state.now
    error = yield from state.overflow.flush(dropping=state.may_drop)
    # What was written but could not be synced is neither durable nor lost.
    unsynced = min(state.live.unsynced_since, state.dead.unsynced_since) <= began
    if not state.may_drop and (error := error or state.lack_of_copies()):
        raise error
    if error and unsynced:
        raise error
    return state.ledger.take_unreported()


def close(state: State) -> Steps[Losses]:
    yield from _let_late_pushes_in(state)
    state.begin_closing()
    if not state.closed:
        yield from state.overflow.close()
    state.finish_closing()
    state.outbox.reset_throttles()
    return state.ledger.take_unreported()


def prepare_for_exit(state: State) -> Steps[None]:
    """Persist everything, and from now on write through: other exit hooks may still push."""
    if state.closing:
        yield from close(state)
    else:
        state.begin_exit()
        yield from _let_late_pushes_in(state)
        yield from state.overflow.prepare_for_exit()
        yield from tally_if_exiting(state)
        state.outbox.reset_throttles()


def tally_if_exiting(state: State) -> Steps[None]:
    """Store the count of what has just been dropped, since the worker may get no other turn."""
    if state.exiting and not state.closing and state.ledger.untold.needs_tally(keep=True):
        yield from state.jobs.wait_for(Task.TALLY, insist=True)


def _let_late_pushes_in(state: State) -> Steps[None]:
    while (wait := state.advance_late_pushes()) is not None:
        yield wait
