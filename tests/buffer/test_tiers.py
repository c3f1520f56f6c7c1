"""Spilling, order, write-behind and reopening."""

import asyncio
import os
import stat

import pytest

from spillq import BufferClosed, ConfigError, DropReason, EntryTooLarge, RetryBuffer, StoreError
from spillq._format.chunk import ENTRY_OVERHEAD
from spillq._storage.lmdb.store import LmdbStore
from spillq.aio import AsyncRetryBuffer
from tests.durability.faults import BLOCK_WRITES, Fault
from tests.support import allocated_bytes, assert_balanced, drain, eventually, noise, number_of

SIZE = 1000 - ENTRY_OVERHEAD  # so that an entry costs 1000


def fill(buffer, count, start=0):
    return [buffer.push(noise(number, SIZE)) for number in range(start, start + count)]


def stored_entries(directory):
    runs = LmdbStore(directory).connect("default").survey()
    return sum(segment.live.entries for run in runs for segment in run.segments)


@pytest.mark.parametrize(("ratio", "spilled"), [(0, 1), (0.25, 3), (0.5, 5), (1, 10)])
def test_a_spill_moves_the_flush_ratio(open_buffer, ratio, spilled):
    buffer = open_buffer(max_memory_bytes=10_000, flush_ratio=ratio)
    fill(buffer, 10)
    assert buffer.stats().disk_entries == 0
    fill(buffer, 1, 10)
    stats = assert_balanced(buffer)
    assert (stats.disk_entries, stats.memory_entries) == (spilled, 11 - spilled)
    assert stats.memory_bytes + stats.memory_available_bytes == 10_000


def test_a_spill_moves_what_a_large_entry_needs(open_buffer):
    buffer = open_buffer(max_memory_bytes=10_000, flush_ratio=0.1)
    fill(buffer, 10)
    buffer.push(bytes(7000))
    assert buffer.stats().disk_entries == 8


@pytest.mark.parametrize("buried", [False, True], ids=["released", "a dead letter that finds no room"])
def test_entries_that_a_spill_has_cut_through_come_back_whole(open_buffer, monkeypatch, clock, buried):
    buffer = open_buffer(max_memory_bytes=10_000, sync_interval=None, clock=clock)
    fill(buffer, 10)
    full = Fault(monkeypatch, *BLOCK_WRITES)
    full.on = False

    async def lease_while_a_push_waits_to_spill_five():
        push = asyncio.create_task(AsyncRetryBuffer.wrap(buffer).push(noise(10, SIZE)))
        await asyncio.sleep(0)
        buffer.sync()
        lease = buffer.lease(8)
        full.on = buried
        assert not buried or lease.dead_letter("refused", problem=bytes(450_000))
        await push
        return lease

    lease = asyncio.run(lease_while_a_push_waits_to_spill_five())
    if buried:
        buffer.lease(1).dead_letter(
            "refused", problem=bytes(900_000)
        )  # too much to keep, so the rest go back
        full.on = False
        clock.advance(301)
    lease.release()
    found = [number_of(*buffer.pop_many(1, "oldest_first")) for _ in range(len(buffer))]
    assert found == [number for number in range(11) if not (buried and number == 8)]
    assert assert_balanced(buffer).dropped_entries == 0


def test_pop_takes_memory_first_and_oldest_first_is_fifo(open_buffer):
    buffer = open_buffer(max_memory_bytes=10_000)
    fill(buffer, 12)
    assert number_of(buffer.pop(order="oldest_first")) == 0
    assert [number_of(buffer.pop()) for _ in range(11)] == [*range(5, 12), 1, 2, 3, 4]
    assert buffer.pop() is None


def test_in_memory_drops_only_what_is_needed_and_touches_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer = RetryBuffer.in_memory(max_memory_bytes=10_000, flush_ratio=0.9)
    results = fill(buffer, 12)
    assert [result.dropped_entries for result in results] == [0] * 10 + [1, 1]
    assert not buffer.flush()
    assert number_of(buffer.pop()) == 2
    assert buffer.lease(2)
    lost = buffer.close()
    assert (lost.entries, lost.bytes, list(lost.by_reason)) == (9, 9 * SIZE, [DropReason.CLOSED])
    assert_balanced(buffer)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("limits", "size", "named"),
    [
        ({"max_memory_bytes": 10_000}, 10_001, "max_memory_bytes"),
        ({"max_disk_bytes": "1MiB"}, 600_000, "max_disk_bytes"),
    ],
)
def test_an_entry_that_is_too_large_evicts_nothing(open_buffer, limits, size, named):
    buffer = open_buffer(**limits)
    fill(buffer, 5)
    with pytest.raises(EntryTooLarge, match=named):
        buffer.push(bytes(size))
    with pytest.raises(EntryTooLarge, match=named):
        buffer.push_many([b"small", bytes(size)])
    stats = assert_balanced(buffer)
    assert (stats.memory_entries, stats.dropped_entries, stats.refused) == (5, 0, 2)


def test_the_largest_entry_allowed_survives_a_restart(open_buffer):
    with open_buffer(max_disk_bytes="1MiB") as buffer:
        buffer.push(noise(1, 512 << 10))
    assert open_buffer(max_disk_bytes="1MiB").pop() == noise(1, 512 << 10)


def test_close_persists_queued_and_leased_entries_in_order(open_buffer):
    buffer = open_buffer(max_memory_bytes=10_000)
    ids = [result.id for result in fill(buffer, 25)]
    lease = buffer.lease(3, order="memory_first")
    assert not buffer.close()
    assert lease.ack() == 0
    second = open_buffer()
    ids += [result.id for result in fill(second, 2, 25)]
    second.close()
    third = open_buffer()
    assert third.stats().recovered == len(third) == 27
    assert [entry.id for entry in third.entries()] == ids
    assert [number_of(payload) for payload in drain(third)] == list(range(27))


def test_ids_are_not_reused_after_a_complete_drain(open_buffer):
    ids = set()
    for _ in range(3):
        with open_buffer() as buffer:
            ids.add(buffer.push(b"x").id)
            buffer.pop()
    assert len(ids) == 3


def test_a_closed_buffer_refuses_work(open_buffer):
    buffer = open_buffer()
    buffer.push(b"x")
    buffer.close()
    for call in (lambda: buffer.push(b"x"), buffer.pop, buffer.lease, buffer.flush):
        with pytest.raises(BufferClosed):
            call()
    assert not buffer.close()
    assert buffer.offer(b"late").dropped.by_reason[DropReason.CLOSED].entries == 1


def test_a_forgotten_buffer_closes_itself(tmp_path):
    RetryBuffer(tmp_path, sync_interval=None).push(b"kept")
    with RetryBuffer(tmp_path) as buffer:
        assert eventually(buffer.pop) == b"kept"


def test_files_are_private(tmp_path):
    umask = os.umask(0)
    try:
        with RetryBuffer(tmp_path / "a" / "b") as buffer:
            fill(buffer, 5)
            buffer.flush()
            buffer.pop()
            buffer.lease(1).dead_letter("no")
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_write_behind_copies_entries_that_stay_in_memory(open_buffer, clock, tmp_path):
    buffer = open_buffer(clock=clock, sync_interval=5)
    fill(buffer, 4)
    lease = buffer.lease(1)
    clock.advance(5)
    eventually(lambda: stored_entries(tmp_path / "buffer") == 4)
    stats = assert_balanced(buffer)
    assert (stats.memory_entries, stats.disk_entries) == (3, 0)
    lease.ack()
    buffer.pop()
    clock.advance(5)
    eventually(lambda: stored_entries(tmp_path / "buffer") == 2)


def test_a_healthy_pipeline_writes_nothing(open_buffer, clock, tmp_path):
    buffer = open_buffer(clock=clock)
    for number in range(500):
        buffer.push(noise(number, 100))
        clock.advance(0.1)
        assert buffer.pop() == noise(number, 100)
    assert buffer.stats().disk_written_bytes == 0
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) == 0


def test_without_a_sync_interval_only_a_spill_writes(open_buffer, clock):
    buffer = open_buffer(clock=clock, sync_interval=None, max_memory_bytes=10_000)
    fill(buffer, 10)
    clock.advance(3600)
    buffer.pop()
    fill(buffer, 1)
    assert buffer.stats().disk_written_bytes == 0
    fill(buffer, 1)
    assert buffer.stats().disk_written_bytes > 0


def test_space_goes_back_as_the_backlog_drains(open_buffer, tmp_path):
    buffer = open_buffer(max_memory_bytes="100KiB", max_disk_bytes="8MiB")
    fill(buffer, 5000)
    assert allocated_bytes(tmp_path) > 4 << 20
    buffer.pop_many(2500, "oldest_first")
    eventually(lambda: allocated_bytes(tmp_path) < 3.2 * (1 << 20))
    drain(buffer)
    eventually(lambda: allocated_bytes(tmp_path) < 64 << 10)
    assert buffer.stats().disk_bytes == 0


def test_lanes_are_independent(open_buffer):
    first, second = open_buffer(name="a"), open_buffer(name="b")
    first.push(b"a")
    first.close()
    assert second.pop() is None
    assert open_buffer(name="a").pop() == b"a"


def test_oldest_age_covers_both_tiers(open_buffer, clock):
    buffer = open_buffer(clock=clock)
    assert buffer.stats().oldest_age is None
    buffer.push(b"old")
    buffer.flush()
    clock.advance(30)
    buffer.push(b"new")
    clock.advance(5)
    assert buffer.stats().oldest_age == pytest.approx(35)
    buffer.pop(order="oldest_first")
    assert buffer.stats().oldest_age == pytest.approx(5)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("max_memory_bytes", -1),
        ("max_memory_bytes", 0),
        ("max_memory_bytes", True),
        ("max_disk_bytes", "64 monkeys"),
        ("max_disk_bytes", 1000),
        ("flush_ratio", 1.1),
        ("flush_ratio", float("nan")),
        ("max_disk_fraction", 0),
        ("sync_interval", -1),
        ("max_entries", 0),
        ("max_age", "soon"),
        ("when_full", "explode"),
        ("name", "../elsewhere"),
        ("name", "/etc"),
        ("name", ""),
        ("codec", 3),
        ("on_drop", "print"),
        ("max_memroy_bytes", 5),
    ],
)
def test_a_bad_setting_is_named_and_creates_nothing(tmp_path, setting, value):
    with pytest.raises(ConfigError, match=setting):
        RetryBuffer(tmp_path / "buffer", **{setting: value})
    assert os.listdir(tmp_path) == []


def test_a_directory_is_required_and_must_be_usable(tmp_path):
    with pytest.raises(ConfigError, match="directory"):
        RetryBuffer(None)
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="file"):
        RetryBuffer(tmp_path / "file")


def test_bad_arguments_are_named():
    buffer = RetryBuffer.in_memory()
    buffer.push(b"x")
    for named, call in {
        "order": lambda: buffer.pop("newest_first"),
        "batch_bytes": lambda: buffer.lease(batch_bytes="lots"),
        "wait": lambda: buffer.lease(wait=-1),
        "expires_after": lambda: buffer.lease(expires_after=0),
        "entries": lambda: buffer.pop_many(-1),
        "state": lambda: buffer.entries("lost"),
    }.items():
        with pytest.raises(ConfigError, match=named):
            call()
    assert len(buffer) == 1
