"""A signal handler that runs, or raises, at each point where the interpreter would let it."""

import sys
from contextlib import suppress
from functools import partial
from itertools import count

import pytest

from spillq import BufferFull, RetryBuffer
from spillq.testing import FakeClock
from tests.durability.harness import LONG, fill, numbers, payload, recover
from tests.support import assert_balanced, drain

STRIDE = 1 if LONG else 41

pytestmark = pytest.mark.timeout(1200 if LONG else 120)


class Workload:
    """Each kind of call, with enough entries to spill. `owed` holds what must still be there."""

    def __init__(self, directory):
        self.clock, self.owed = FakeClock(), set()
        self.buffer = RetryBuffer(directory, max_memory_bytes="40KiB", clock=self.clock)
        self.push(range(30))

    def push(self, wanted, **options):
        for number in wanted:
            self.buffer.push(payload(number), **options)
            self.owed.add(number)

    def run(self):
        buffer = self.buffer
        self.push(range(30, 42))
        self.push([42], key="k", attrs={"a": "b"})
        buffer.push_many([payload(43), payload(44)])
        self.owed |= {43, 44}
        for order in ("oldest_first", "memory_first"):
            lease = buffer.lease(6, order=order)
            first, second, third, *_ = lease.entries
            self.owed.discard(int(first.payload[:8]))
            lease.ack(entries=first)
            lease.fail("later", entries=second)
            lease.dead_letter("never", entries=third)
            lease.release()
        self.owed -= {0, 1, 2, 3, 4, 5, 6}  # what is popped is in no one's care until it is returned
        for _ in range(3):
            buffer.pop("oldest_first")
        self.push(range(45, 48))
        buffer.lease(1).release()
        first, second, third = (buffer.lease(1) for _ in range(3))
        self.owed -= set(numbers(first.payloads + third.payloads))
        third.ack()
        second.fail("later")
        first.ack()
        buffer.lease(1).fail("again")
        buffer.lease(1).release()


def interrupt_at(point, work, handler):
    """Run `handler` at that point of `work`. Return where that was, or None if the work ended first."""
    seen, where = 0, None

    def profile(frame, event, _):
        nonlocal seen, where
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("spillq"):
            seen += 1
            if seen == point:
                sys.setprofile(None)
                where = f"{point}: {frame.f_code.co_qualname}, line {frame.f_lineno}"
                handler()

    sys.setprofile(profile)
    try:
        work()
    except SystemExit:
        pass
    finally:
        sys.setprofile(None)
    return where


def interrupt_everywhere(tmp_path, handler):
    """Yield a workload for each point at which `handler(load)` was run."""
    for point in count(1, STRIDE):
        directory = tmp_path / str(point)
        load = Workload(directory)
        load.where = interrupt_at(point, load.run, partial(handler, load))
        if not load.where:
            load.buffer.close()
            assert point > 500
            return
        yield directory, load


def assert_nothing_is_lost(directory, load):
    assert not load.buffer.close(), load.where
    live, dead, stats = recover(directory)
    assert not load.owed - {*live, *dead}, load.where
    assert len(live) == len(set(live)) and not stats.dropped_entries, load.where


def test_an_exit_at_any_point_loses_nothing(tmp_path, caplog):
    for directory, load in interrupt_everywhere(tmp_path, lambda load: sys.exit()):
        assert_nothing_is_lost(directory, load)
        assert not caplog.records, load.where


def test_the_buffer_goes_on_working_after_an_interrupt_is_caught(tmp_path):
    for _, load in interrupt_everywhere(tmp_path, lambda load: sys.exit()):
        with load.buffer as buffer:
            fill(buffer, range(100, 140))
            assert_balanced(buffer)
            load.clock.advance(61)  # the interrupted call may have left a lease
            found = numbers(drain(buffer))
            dead = numbers([letter.payload for letter in buffer.dead_letters])
            assert found == sorted(set(found)), load.where
            assert load.owed | set(range(100, 140)) <= {*found, *dead}, load.where
            stats = assert_balanced(buffer)
            assert (len(buffer), stats.memory_bytes, stats.dropped_entries) == (0, 0, 0), load.where


@pytest.mark.parametrize("limit", [{"max_memory_bytes": 2000}, {"max_entries": 10}])
def test_an_interrupted_eviction_counts_nothing_as_consumed(limit):
    for point in count(1):
        drops = []
        with RetryBuffer.in_memory(on_drop=drops.append, **limit) as buffer:
            buffer.push_many([bytes(100)] * 10)
            if not (where := interrupt_at(point, partial(buffer.push_many, [bytes(104)] * 5), sys.exit)):
                break
            stats, kept = assert_balanced(buffer), drain(buffer)
            assert stats.consumed == 0 and "corrupt" not in stats.dropped, where
            assert kept.count(bytes(100)) + stats.dropped_entries == 10, where
    assert point > 50


@pytest.mark.parametrize("handler", [sys.exit, None], ids=["exits", "pushes"])
def test_interrupted_pushes_into_full_memory_keep_the_books(handler):
    def push(buffer, wanted):
        for number in wanted:
            buffer.push(b"%08d" % number)

    for point in count(1):
        with RetryBuffer.in_memory(max_memory_bytes=1040, clock=FakeClock()) as buffer:
            push(buffer, range(12))
            work = partial(push, buffer, range(12, 16))
            if not (where := interrupt_at(point, work, handler or partial(push, buffer, [99]))):
                break
            push(buffer, [100])
            stats, kept = assert_balanced(buffer), drain(buffer)
            assert (stats.consumed, set(kept) >= {b"00000011", b"00000100"}) == (0, True), where
            assert len(set(kept)) == len(kept) == stats.pushed - stats.dropped_entries == 10, where
            assert handler or stats.pushed == 18, where
    assert point > 20


@pytest.mark.parametrize("held", [0, 1, 2])
@pytest.mark.parametrize("limit", [{"max_entries": 2}, {"max_memory_bytes": 2 * (96 + 8)}])
def test_a_push_from_a_handler_meets_the_same_limits(limit, held):
    def push(buffer, accepted, count):
        for _ in range(count):
            with suppress(BufferFull):
                buffer.push(b"12345678")
                accepted.append(b"12345678")

    for point in count(1):
        with RetryBuffer.in_memory(when_full="raise", clock=(clock := FakeClock()), **limit) as buffer:
            push(buffer, accepted := [], held)
            clock.advance(1)
            where = interrupt_at(
                point, partial(push, buffer, accepted, 1), partial(push, buffer, accepted, 6)
            )
            assert len(buffer) == len(accepted) <= 2, where
            assert assert_balanced(buffer).dropped_entries == 0, where
        if not where:
            break
    assert point > 10


def push_from_handler(load):
    load.buffer.push(payload(999))
    load.buffer.flush()
    load.owed.add(999)


def close_from_handler(load):
    load.buffer.close()
    sys.exit()


@pytest.mark.parametrize("handler", [push_from_handler, close_from_handler])
def test_a_handler_may_use_the_buffer(tmp_path, handler):
    for directory, load in interrupt_everywhere(tmp_path, handler):
        assert_nothing_is_lost(directory, load)
