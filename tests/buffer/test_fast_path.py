"""The fast path gives the answers of a full turn."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from spillq import RetryBuffer
from spillq._buffer.runtime.engine import Engine
from spillq.testing import FakeClock
from tests.durability.faults import Fault
from tests.durability.harness import LONG
from tests.support import assert_balanced, drain, noise, number_of

COUNTS = "pushed", "consumed", "failed_attempts", "leased_entries", "dead_entries", "dropped"


def described(entries):
    return [(it.id.rpartition("-")[2], it.payload, it.attempts, it.last_error, it.attrs) for it in entries]


def history(buffer, clock, seed, after_each):
    """What a seeded series of calls returns."""
    rng, leases, seen = random.Random(seed), [], []

    def push():
        data = noise(len(seen), rng.choice([10, 10, 200]))
        payload, attrs = rng.choice([(data, None)] * 3 + [([data], None), (data, {"tenant": "eu"})])
        return buffer.push(payload, attrs=attrs, events=rng.choice([1, 1, 1, 3])).dropped

    def lease():
        leases.append(buffer.lease(rng.choice([1] * 9 + [3]), expires_after=rng.choice([None, 60, 60, 2])))
        return described(leases[-1]) if rng.random() < 0.5 else leases[-1].payloads

    def settle(how):
        return lambda: how(rng.choice(leases[-rng.choice([1, 1, 8]) :])) if leases else None

    calls = {
        push: rng.choice([20, 35, 200]),
        lease: 30,
        settle(lambda it: it.ack()): 20,
        settle(lambda it: it.fail(f"busy {len(seen)}")): 12,
        settle(lambda it: it.unsettled): 5,
        settle(lambda it: it.fail("later", 1)): 0.3,
        settle(lambda it: it.release()): 1,
        settle(lambda it: it.extend(5)): 0.5,
        lambda: buffer.pop("oldest_first"): 1,
        lambda: clock.advance(1): 0.5,
    }
    for call in rng.choices(list(calls), calls.values(), k=600):
        seen.append((call(), len(buffer)))
        after_each()
    stats = assert_balanced(buffer)
    return [*seen, [getattr(stats, name) for name in COUNTS], described(buffer.entries())]


@pytest.mark.parametrize("seed", range(200 if LONG else 12))
@pytest.mark.parametrize("place", ["memory", "full memory", "disk"])
def test_any_series_of_calls_has_the_same_results(tmp_path, monkeypatch, place, seed):
    def run(name, after_each):
        clock = FakeClock()
        settings = {
            "clock": clock,
            "max_attempts": 3,
            "max_memory_bytes": 1 << 20 if place == "memory" else 4000,
        }
        turns = Fault(monkeypatch, (Engine, "_take_turn"), instead=lambda: None)
        opened = (
            RetryBuffer(tmp_path / name, **settings) if place == "disk" else RetryBuffer.in_memory(**settings)
        )
        with opened as buffer:
            return history(buffer, clock, seed, lambda: after_each(buffer)), turns.hits

    (fast, turns), (slow, _) = run("fast", lambda _: None), run("slow", RetryBuffer.stats)
    for step, (one, other) in enumerate(zip(fast, slow, strict=True)):
        assert one == other, step
    assert turns < 550 or place == "disk"


def test_an_entry_that_is_leased_quickly_outlives_a_close(tmp_path):
    with RetryBuffer(tmp_path) as buffer:
        buffer.push_many([b"%d" % number for number in range(6)])
        acked, held, failed, late = (buffer.lease(1) for _ in range(4))
        assert (acked.ack(), failed.fail("busy"), late.ack()) == (1, 1, 1)
    assert held.ack() == 0
    with RetryBuffer(tmp_path) as buffer:
        assert [(it.payload, it.attempts) for it in buffer.entries()] == [
            (b"1", 0),
            (b"2", 1),
            (b"4", 0),
            (b"5", 0),
        ]


def test_threads_that_lease_singly_ack_each_entry_once(open_buffer):
    buffer = open_buffer(max_memory_bytes="64KiB", max_attempts=None)
    buffer.push_many([noise(number, 50) for number in range(6000)])

    def consume(seed):
        rng, acked = random.Random(seed), []
        while lease := buffer.lease(1):
            if rng.random() < 0.2:
                assert lease.fail("busy") == 1
            else:
                acked += [number_of(lease.payloads[0])] * lease.ack()
        return acked

    with ThreadPoolExecutor(4) as pool:
        acked = [number for part in pool.map(consume, range(4)) for number in part]
    assert (sorted(acked), drain(buffer)) == (list(range(6000)), [])
    assert assert_balanced(buffer).consumed == 6000


def test_attrs_that_change_between_pushes_are_stored_as_they_were():
    attrs = {"tenant": "eu"}
    with RetryBuffer.in_memory() as buffer:
        buffer.push(b"1", attrs=attrs)
        attrs["tenant"] = "us"
        buffer.push(b"2", attrs=attrs)
        buffer.push([3], attrs=attrs)
        buffer.push([4], attrs=attrs, events=2)
        assert [(it.payload, it.attrs["tenant"], it.events) for it in buffer.lease()] == [
            (b"1", "eu", 1),
            (b"2", "us", 1),
            ([3], "us", 1),
            ([4], "us", 2),
        ]
