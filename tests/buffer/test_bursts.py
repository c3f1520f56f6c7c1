"""Backlogs at full size, where blocks are encoded on two cores."""

import threading

import pytest

from spillq import DropReason
from spillq._buffer.worker.two_cores import map_on_two_cores
from tests.support import assert_balanced, drain, noise


def compressible(count):
    return [noise(number, 512) + bytes(8000) for number in range(count)]


def test_a_burst_comes_back_whole_and_in_order(open_buffer):
    payloads = compressible(6000)
    with open_buffer() as buffer:
        for payload in payloads:
            buffer.push(payload)
    assert buffer.stats().disk_bytes < sum(map(len, payloads)) / 4
    assert drain(open_buffer()) == payloads


def test_one_damaged_block_costs_none_of_its_neighbours(open_buffer, tmp_path):
    payloads = compressible(1000)
    with open_buffer() as buffer:
        buffer.push_many(payloads)
    (path,) = tmp_path.rglob("*.mdb")
    data = bytearray(path.read_bytes())
    data[data.index(payloads[200][100:130])] ^= 1
    path.write_bytes(data)
    buffer = open_buffer()
    kept = drain(buffer)
    lost = assert_balanced(buffer).dropped[DropReason.CORRUPT].entries
    first = next(number for number, payload in enumerate(kept) if payload != payloads[number])
    assert first <= 200 < first + lost
    assert lost * len(payloads[0]) <= 512 << 10
    assert kept == payloads[:first] + payloads[first + lost :]


def test_an_error_on_the_second_core_reaches_the_caller():
    caller, helped = threading.current_thread(), threading.Event()
    bad = []

    def work(item):
        if threading.current_thread() is not caller:
            bad.append(item)
            helped.set()
        assert helped.wait(20)
        if item in bad:
            raise KeyError(item)

    with pytest.raises(KeyError):
        map_on_two_cores(work, range(4))
