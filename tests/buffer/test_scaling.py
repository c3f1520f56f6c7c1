"""Single entries in a large backlog: looked up by id, and delayed one by one."""

import random

import pytest

from spillq._buffer.worker import block_io
from tests.durability.faults import Fault
from tests.support import assert_balanced, noise, number_of

SETTINGS = {"max_memory_bytes": "256KiB", "max_disk_bytes": "64MiB"}


@pytest.mark.parametrize("method", ["get", "discard"])
def test_an_id_costs_one_block_and_its_neighbours_none(open_buffer, monkeypatch, method):
    buffer = open_buffer(**SETTINGS)
    ids = list(buffer.push_many([noise(number, 1000) for number in range(3000)]).ids)
    buffer.flush()
    blocks = Fault(monkeypatch, (block_io, "decode_block"), instead=lambda: None)
    assert all(map(getattr(buffer, method), ids[1500:1520]))
    assert 1 <= blocks.hits <= 2
    assert len(buffer.pop_many(5000)) == (3000 if method == "get" else 2980)


@pytest.mark.parametrize("spread", [0, 30])
@pytest.mark.parametrize("reopened", [False, True])
def test_many_delays_never_end_early_and_at_most_a_64th_late(open_buffer, clock, spread, reopened):
    buffer, rng, due = open_buffer(clock=clock, **SETTINGS), random.Random(1), {}
    buffer.push_many([noise(number, 100) for number in range(3000)])
    for number in range(3000):
        delay = 64 + rng.random() * spread
        assert buffer.lease(1).fail("busy", delay)
        due[number] = clock.monotonic() + delay, clock.monotonic() + delay * 65 / 64
        clock.advance(0.001)
    assert len({it.not_before for it in buffer.entries()}) < 1100
    if reopened:
        buffer.close()
        buffer = open_buffer(clock=clock, **SETTINGS)
    clock.advance(59)
    while due:
        clock.advance(0.7)
        with buffer.lease(3000) as lease:
            assert all(due.pop(number_of(it))[0] <= clock.monotonic() + 1e-6 for it in lease.payloads)
        assert all(latest > clock.monotonic() for _, latest in due.values())
    assert assert_balanced(buffer).consumed == 3000
