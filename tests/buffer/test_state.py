"""The state's transitions, with no engine, thread or store: the tests play the worker's part."""

import math
from types import SimpleNamespace

import pytest

from spillq import BufferSettings, DropReason
from spillq._buffer.state import Cause, LeaseState, Outcome, SegmentState, State, Task
from spillq._format.chunk import ENTRY_OVERHEAD, Meta, RetryState
from spillq._format.marks import MarkMap
from spillq._records import NOTHING
from spillq._storage.protocol import Fate, Segment, SegmentKey, Summary, Totals
from spillq.testing import FakeClock

COST = 4 + ENTRY_OVERHEAD


def state_with(entries, store="local", **settings):
    session = store and SimpleNamespace(shared=store == "shared")
    state = State(BufferSettings(**settings), FakeClock(), "own", session)
    for number in range(entries):
        state.admit(b"%04d" % number, None)
    return state


def record(state, run, first, end, totals, dead=False):
    now = int(state.clock.time() * 1000)
    return Segment(SegmentKey(run, dead, first), Summary(first, end, totals, 0, now, now), 4096)


def write(state, log):
    planned = log.begin_write(state.unwritten(log), 1 << 30)
    totals = sum((chunk.totals for chunk in planned), NOTHING)
    stored = record(state, "own", planned[0].start, planned[-1].end, totals, log.dead)
    state.segments.record_write(log, planned, stored)
    return log.disk.segments[-1]


def take(state, count):
    lease, front = LeaseState(), state.live.front(memory_first=True)
    state.take(lease, part := front.head(front.start + count))
    return lease, part


def places(state):
    """Entries in memory, on disk, leased and dead. Each call also checks that none is unaccounted for."""
    ledger = state.ledger
    found = state.live.memory.entries, state.live.disk.entries, state.leases.entries, state.dead.entries
    left = ledger.consumed + ledger.handed_over + ledger.dropped_entries
    assert ledger.recovered + ledger.pushed == sum(found) + left
    return found


def test_a_write_copies_and_only_a_spill_frees_memory():
    state = state_with(10)
    state.spill(state.live, 4)
    assert places(state) == (10, 0, 0, 0)  # nothing is written yet
    write(state, state.live)
    assert (places(state), state.live.unwritten_cost) == ((10, 0, 0, 0), 0)
    state.spill(state.live, 4)
    assert places(state) == (6, 4, 0, 0)
    assert isinstance(state.live.front(memory_first=False), SegmentState)


def test_a_failed_write_leaves_the_entries_to_be_written():
    state = state_with(10)
    state.segments.record_write(
        state.live, state.live.begin_write(state.unwritten(state.live), 1 << 30), None
    )
    assert (state.live.written, state.live.unwritten_cost, state.live.disk.segments) == (0, 10 * COST, [])


def test_an_ack_during_a_write_is_marked_in_the_new_segment():
    state = state_with(10)
    planned = state.live.begin_write(state.unwritten(state.live), 1 << 30)
    state.retire_leased(*take(state, 3), Outcome.CONSUMED)
    state.segments.record_write(state.live, planned, record(state, "own", 0, 10, planned[0].totals))
    (segment,) = state.live.disk.take_dirty()
    assert (segment.live.entries, state.live.unwritten_cost, places(state)) == (7, 0, (7, 0, 0, 0))


def test_an_expired_lease_goes_back_to_the_front():
    state = state_with(5)
    lease, _ = take(state, 2)
    state.leases.set_expiry(lease, state.now + 60)
    state.tick(state.now + 59)
    assert places(state) == (3, 0, 2, 0)
    state.tick(state.now + 1)
    assert (places(state), state.live.front(memory_first=False).start) == ((5, 0, 0, 0), 0)


def test_a_delayed_entry_is_passed_over_until_it_is_due():
    state = state_with(2)
    state.retry_later(*take(state, 1), RetryState(1, "busy", state.now + 5))
    assert (state.live.front(memory_first=False).start, state.next_due()) == (1, state.now + 5)
    state.tick(state.now + 5)
    assert (state.live.front(memory_first=False).retry.attempts, state.next_due()) == (1, math.inf)


@pytest.mark.parametrize(
    ("fate", "reason"), [(Fate.EVICTED, DropReason.DISK_FULL), (Fate.DAMAGED, DropReason.CORRUPT)]
)
def test_a_lost_segment_costs_only_the_entries_that_have_left_memory(fate, reason):
    state = state_with(10)
    segment = write(state, state.live)
    state.spill(state.live, 4)
    state.segments.lose(state.live, segment, fate)
    assert (places(state), state.ledger.dropped[reason].entries) == ((6, 0, 0, 0), 4)
    assert state.lack_of_copies()
    state.spill(state.live, 10)
    assert places(state) == (6, 0, 0, 0)
    state.spill(state.live, 10, dropping=True)
    assert (places(state), state.ledger.dropped[reason].entries) == ((0, 0, 0, 0), 10)


def test_a_dead_letters_old_place_is_kept_until_its_move_is_finished():
    state = state_with(3)
    segment = write(state, state.live)
    state.moves.bury(*take(state, 1), Cause("refused"), RetryState())
    assert (places(state), segment.live.entries) == ((2, 0, 0, 1), 3)
    begun = state.moves.begin_writing()
    write(state, state.dead)
    state.moves.finish(begun)
    assert (places(state), segment.live.entries) == ((2, 0, 0, 1), 2)


def test_a_dead_letter_that_cannot_be_written_is_pending_again():
    state = state_with(3)
    write(state, state.live)
    state.moves.bury(*take(state, 1), Cause("refused"), RetryState())
    state.moves.drop_unwritten(state.dead, state.dead.next_seq)
    assert (places(state), state.ledger.dropped_entries) == ((3, 0, 0, 0), 0)


def test_a_key_is_taken_for_as_long_as_its_entry_is_pending():
    state = state_with(0)
    seq = state.admit(b"data", Meta(False, key=b"order"))
    lease, part = take(state, 1)
    assert state.holder_of(b"order") == (state.run, seq)
    state.retire_leased(lease, part, Outcome.CONSUMED)
    assert state.holder_of(b"order") is None


def test_with_no_store_dead_letters_are_dropped_before_pending_entries():
    state = state_with(4, store=None, max_memory_bytes=10 * COST)
    state.moves.bury(*take(state, 1), Cause("refused"), RetryState())
    state.overflow.rebalance(7 * COST)
    assert places(state) == (3, 0, 0, 0)
    state.overflow.rebalance(8 * COST)
    assert (places(state), state.live.front(memory_first=False).start) == ((2, 0, 0, 0), 2)


@pytest.mark.parametrize(("store", "returned"), [("local", 0), ("shared", 1)])
def test_only_a_shared_store_gets_spilled_segments_back(store, returned):
    state = state_with(10, store)
    write(state, state.live)
    assert list(state.ownership.unused(state.live)) == []
    state.spill(state.live, 10)
    assert len(list(state.ownership.unused(state.live))) == returned


def test_a_shared_store_is_asked_for_older_entries_until_it_has_none():
    state = state_with(1, "shared")
    front = state.live.front(memory_first=False)
    assert state.ownership.should_claim(front, memory_first=False, idle=True)
    assert not state.ownership.should_claim(front, memory_first=True, idle=True)
    state.ownership.note_claim(0)
    assert not state.ownership.should_claim(front, memory_first=False, idle=True)


def test_a_segment_whose_entries_are_here_already_is_not_adopted():
    state = state_with(10, "shared")
    assert not state.segments.adopt(record(state, "own", 0, 10, Totals(10, 10, 40)), MarkMap())
    assert state.segments.adopt(record(state, "other", 0, 10, Totals(10, 10, 40)), MarkMap())
    assert places(state) == (10, 10, 0, 0)


def complete_a_job(state, lease):
    state.jobs.ask(Task.MEASURE)
    state.jobs.complete(next(state.jobs.begin_round())[1], None, None)


CHANGES = {
    "a push": lambda state, lease: state.admit(b"data", None),
    "a release": lambda state, lease: state.release_all(lease),
    "an ack": lambda state, lease: state.retire_leased(lease, *lease.unsettled.chunks, Outcome.CONSUMED),
    "a new expiry": lambda state, lease: state.leases.set_expiry(lease, state.now + 1),
    "the end of a delay": lambda state, lease: state.tick(state.now + 5),
    "an adoption": lambda state, lease: state.segments.adopt(record(state, "x", 0, 1, Totals(1)), MarkMap()),
    "a job's end": complete_a_job,
    "closing": lambda state, lease: state.begin_closing(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_wake_conditions_change_with_all_that_can_be_waited_for_and_not_with_time(change):
    state = state_with(2)
    state.retry_later(*take(state, 1), RetryState(1, "busy", state.now + 5))
    lease, _ = take(state, 1)
    before = state.wake_conditions()
    state.tick(state.now + 1)
    assert state.wake_conditions() == before
    CHANGES[change](state, lease)
    assert state.wake_conditions() != before
