"""Another program takes the room on the volume."""

import os
from contextlib import suppress

import pytest

from spillq import BufferFull, RetryBuffer, StoreError
from spillq._storage.lmdb import datafile
from tests.durability.faults import Fault
from tests.support import allocated_bytes, assert_balanced, drain, eventually, noise, number_of

MIB = 1 << 20
SIZE = 1000
BACKLOG = 15_000
SEGMENT = 2 * MIB // SIZE  # entries; a sixteenth of half the volume


@pytest.fixture
def volume(mount, open_buffer):
    volume = mount("64m")
    with open_buffer() as buffer:
        buffer.push_many(noise(number, SIZE) for number in range(BACKLOG))
    return volume


def sync_if_possible(buffer):
    with suppress(StoreError):
        buffer.sync()


@pytest.mark.parametrize("leaving", [0, 5 * MIB])
@pytest.mark.parametrize("opened", ["before", "after"])
def test_nothing_is_lost_while_new_entries_fit_in_memory(volume, open_buffer, clock, leaving, opened):
    if opened == "after":
        volume.fill(leaving)
    buffer = open_buffer(clock=clock)
    for number in range(BACKLOG, BACKLOG + 10):
        volume.fill(leaving)
        buffer.push(noise(number, 15))
        clock.advance(2)
        sync_if_possible(buffer)
    buffer.push_many(noise(number, SIZE) for number in range(BACKLOG + 10, BACKLOG + 12_000))
    sync_if_possible(buffer)
    assert buffer.stats().store_error
    volume.free()
    assert not buffer.close()
    assert [number_of(it) for it in drain(open_buffer())] == list(range(BACKLOG + 12_000))


@pytest.mark.parametrize("leaving", [0, 5 * MIB])
@pytest.mark.parametrize("refills", [False, True])
def test_no_more_is_dropped_than_was_pushed_plus_a_segment(volume, open_buffer, leaving, refills):
    buffer, before = open_buffer(max_memory_bytes="1MiB"), allocated_bytes(volume.path / "buffer")
    volume.fill(leaving)
    sync_if_possible(buffer)
    for pushed in range(200, 8001, 200):
        buffer.push_many(noise(BACKLOG + number, SIZE) for number in range(pushed - 200, pushed))
        if refills:
            volume.fill(leaving)
        assert assert_balanced(buffer).dropped_entries <= pushed + SEGMENT
        assert allocated_bytes(volume.path / "buffer") <= before + 2 * MIB
    buffer.close()
    volume.free()
    kept = [number_of(it) for it in drain(open_buffer())]
    assert len(kept) == BACKLOG + 8000 - buffer.stats().dropped_entries >= BACKLOG - SEGMENT
    if not refills:  # the oldest made room, though the close gives no segment for less than that
        assert kept == list(range(kept[0], kept[-1] + 1)) and kept[-1] > BACKLOG + 8000 - SEGMENT


@pytest.mark.parametrize("each", [1, 300])
def test_restarts_neither_eat_the_backlog_nor_pass_the_limit(volume, open_buffer, each):
    before, dropped = allocated_bytes(volume.path / "buffer"), 0
    volume.fill(leaving=8 * MIB)
    for run in range(1, 31):
        buffer = open_buffer()
        buffer.push_many(noise(BACKLOG + run * each + number, SIZE) for number in range(each))
        dropped += buffer.close().entries
        assert dropped <= run * each + SEGMENT
        assert allocated_bytes(volume.path / "buffer") <= before + 2 * MIB
    assert each > 1 or not dropped
    assert len(drain(open_buffer())) == BACKLOG + 30 * each - dropped


def test_the_limit_comes_down_as_the_backlog_drains(volume, open_buffer, clock):
    volume.fill(leaving=4 * MIB)
    buffer = open_buffer(clock=clock)
    assert buffer.stats().disk_limit_bytes > 14 * MIB
    drain(buffer)
    eventually(lambda: clock.advance(1) or buffer.stats().disk_limit_bytes < 10 * MIB)


@pytest.mark.parametrize("takes", ["all blocks", "each block that is freed", "all inodes"])
@pytest.mark.parametrize("sync_interval", [None, 1])
def test_room_that_a_push_was_promised_cannot_be_taken(mount, open_buffer, monkeypatch, takes, sync_interval):
    volume, accepted = mount("32m", "nr_inodes=200"), []
    buffer = open_buffer(when_full="raise", sync_interval=sync_interval, max_disk_fraction=None)
    with suppress(BufferFull):
        for number in range(25_000):
            if number == 3000:
                volume.use_up_inodes() if takes == "all inodes" else volume.fill()
                greed = Fault(monkeypatch, (datafile, "write_blocks"), (os, "pwrite"), instead=volume.fill)
                greed.on = takes == "each block that is freed"
            buffer.push(payload := noise(number, SIZE))
            accepted.append(payload)
    assert not buffer.close()
    assert 3000 <= len(accepted) < 25_000 and drain(open_buffer()) == accepted


@pytest.mark.parametrize("fraction", [0.5, None])
@pytest.mark.parametrize("small", [1000, 50_000])
def test_an_entry_that_cannot_be_written_costs_only_itself(mount, tmp_path, fraction, small):
    mount("24m" if fraction else "12m")
    payloads = [noise(number, 20) for number in range(small + 10)]
    buffer = RetryBuffer(tmp_path / "buffer", max_disk_fraction=fraction)
    buffer.push_many(payloads[:10])
    buffer.push(os.urandom(13 * MIB))
    buffer.push_many(payloads[10:])
    buffer.close()
    assert assert_balanced(buffer).dropped_entries == 1
    with RetryBuffer(tmp_path / "buffer") as reopened:
        assert drain(reopened) == payloads


def test_such_an_entry_is_stored_in_its_place_once_there_is_room(mount, open_buffer):
    volume = mount("64m")
    volume.fill(leaving=24 * MIB)
    buffer, payloads = open_buffer(), [b"before", os.urandom(13 * MIB), b"after"]
    buffer.push_many(payloads)
    with pytest.raises(StoreError):
        buffer.sync()
    volume.free()
    assert not buffer.close()
    assert drain(open_buffer()) == payloads
