"""What happens at each limit, and how losses are counted."""

import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest

from spillq import BufferClosed, BufferFull, ConfigError, DropReason, RetryBuffer, StoreError, Totals, inspect
from spillq._format.chunk import ENTRY_OVERHEAD, LABEL_OVERHEAD
from spillq._storage.lmdb.store import LmdbSession
from tests.durability.faults import Fault
from tests.support import allocated_bytes, assert_balanced, drain, eventually, noise, number_of

MIB = 1 << 20
SMALL = {"max_memory_bytes": "64KiB", "max_disk_bytes": "1MiB"}


def test_every_loss_is_counted_everywhere(caplog, clock):
    drops = []
    cost = 10 + ENTRY_OVERHEAD + LABEL_OVERHEAD + 4
    buffer = RetryBuffer.in_memory(max_memory_bytes=100 * cost, on_drop=drops.append, clock=clock)
    results = [buffer.push(bytes(10), key=f"{number:04}", events=3) for number in range(1000)]
    expected = {DropReason.MEMORY_FULL: Totals(900, 2700, 9000)}
    assert sum(result.dropped_entries for result in results) == 900
    assert (results[-1].dropped_events, results[-1].dropped_bytes) == (3, 10)
    assert assert_balanced(buffer).dropped == expected
    assert buffer.stats().last_drop_at == clock.time()
    assert buffer.take_dropped().by_reason == expected
    assert not buffer.take_dropped()
    lost = [(entry.id, entry.key) for drop in drops for entry in drop.lost]
    assert lost == [(result.id, f"{number:04}") for number, result in enumerate(results[:900])]
    assert len(caplog.records) == 1
    clock.advance(10)
    buffer.stats()
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    assert "899 entries" in caplog.messages[1]
    buffer.close()


def test_a_callback_may_raise_and_may_use_the_buffer():
    def on_drop(drop):
        buffer.stats()
        buffer.push(b"about a drop")
        raise RuntimeError

    with RetryBuffer.in_memory(max_memory_bytes=1000, on_drop=on_drop) as buffer:
        for _ in range(50):
            buffer.push(b"x")
        assert assert_balanced(buffer).pushed > 50


@pytest.mark.parametrize("sync_interval", [None, 0, 1])
def test_the_disk_limit_holds_and_the_oldest_go(open_buffer, tmp_path, sync_interval):
    drops = []
    buffer = open_buffer(**SMALL, sync_interval=sync_interval, on_drop=drops.append)
    count, reported, ids = 1500, 0, []
    for number in range(count):
        result = buffer.push(noise(number, 2100), attrs={"n": str(number)})
        ids.append(result.id)
        reported += result.dropped_entries
        if number % 25 == 0:
            assert allocated_bytes(tmp_path / "buffer" / "default") <= MIB
    reported += buffer.close().entries
    stats = assert_balanced(buffer)
    assert reported == stats.dropped[DropReason.DISK_FULL].entries == stats.dropped_entries
    lost = [(entry.id, entry.attrs["n"]) for drop in drops for entry in drop.lost]
    assert lost == [(ids[number], str(number)) for number in range(reported)]
    kept = drain(open_buffer(**SMALL))
    assert kept == [noise(number, 2100) for number in range(reported, count)]
    room_each = 4096 if sync_interval == 0 else 2100  # a commit of its own takes a whole page
    assert len(kept) * room_each > MIB / 2


def test_the_fraction_of_free_space_can_be_the_limit(open_buffer, tmp_path):
    volume = os.statvfs(tmp_path)
    buffer = open_buffer(
        max_memory_bytes="64KiB", max_disk_fraction=2 * MIB / (volume.f_bavail * volume.f_frsize)
    )
    buffer.push_many(noise(number, 1000) for number in range(6000))
    stats = assert_balanced(buffer)
    assert stats.disk_limit_bytes == pytest.approx(2 * MIB, rel=0.2)
    assert stats.dropped[DropReason.DISK_FULL].entries > 3000
    assert allocated_bytes(tmp_path / "buffer") < 2.5 * MIB


def test_a_resident_entry_outlives_its_evicted_copy(open_buffer):
    buffer = open_buffer(max_memory_bytes="8MiB", max_disk_bytes="1MiB")
    payloads = [noise(number, 1000) for number in range(4000)]
    buffer.push_many(payloads)
    with pytest.raises(StoreError, match="only in memory"):
        buffer.sync()
    assert drain(buffer) == payloads
    buffer.sync()
    assert assert_balanced(buffer).dropped_entries == 0


@pytest.mark.parametrize(("settle", "dropped"), [("ack", 0), ("release", 5)])
def test_an_entry_evicted_while_leased_is_dropped_only_if_it_comes_back(open_buffer, settle, dropped):
    buffer = open_buffer(**SMALL)
    buffer.push_many(noise(number, 1000) for number in range(200))
    lease = buffer.lease(5)
    buffer.push_many(noise(number, 1000) for number in range(200, 3000))
    buffer.flush()
    buffer.take_dropped()
    assert getattr(lease, settle)() == 5
    assert buffer.take_dropped().entries == dropped
    assert_balanced(buffer)


@pytest.mark.parametrize("entries", [742, 756])  # the close has to write several batches of evicted copies
def test_a_close_that_cannot_store_all_of_memory_drops_the_oldest(open_buffer, clock, entries):
    buffer = open_buffer(max_disk_bytes="1MiB", clock=clock)
    for number in range(entries):
        buffer.push(noise(number, 1000))
        clock.advance(1)
        with suppress(StoreError):
            buffer.sync()
    dropped = buffer.close().entries
    assert [number_of(it) for it in drain(open_buffer())] == list(range(dropped, entries))


def test_a_disk_that_a_trickle_has_filled_stays_full(open_buffer, tmp_path, clock):
    buffer, stored, failed_syncs = open_buffer(max_disk_bytes="1MiB", clock=clock), [], 0
    for number in range(1500):
        buffer.push(noise(number, 1000))
        clock.advance(1)
        try:
            buffer.sync()
        except StoreError:
            failed_syncs += 1
        if number % 20 == 0:
            stored.append(inspect(tmp_path / "buffer").lane().entries)
    full = stored.index(max(stored))
    assert min(stored[full:]) > 0.7 * max(stored) > 200
    assert failed_syncs > 500
    dropped = buffer.close().entries
    assert [number_of(it) for it in drain(open_buffer())] == list(range(dropped, 1500))
    assert 1500 - dropped > 0.7 * max(stored)


def test_saved_progress_is_within_the_disk_limit(open_buffer, tmp_path):
    buffer, saved = open_buffer(max_disk_bytes="4MiB"), []
    buffer.push_many([b"entry"] * 30)
    lease = buffer.lease()
    for number, entry in enumerate(lease):
        with suppress(StoreError):
            lease.save_progress(entry, noise(number, 900_000))
            saved.append(noise(number, 900_000))
        assert allocated_bytes(tmp_path / "buffer") <= 4 * MIB
    assert lease.save_progress(lease.entries[0], saved[0])
    assert not buffer.close()
    neighbour = open_buffer(name="other", disk_limit_scope="directory", max_disk_bytes="4MiB")
    assert neighbour.stats().disk_available_bytes < 4 * MIB - len(saved) * 900_000
    assert [entry.progress for entry in open_buffer().entries()] == saved + [None] * (30 - len(saved))


def test_mostly_settled_segments_are_rewritten_before_live_entries_are_evicted(open_buffer, tmp_path):
    buffer = open_buffer(max_memory_bytes="1MiB", max_disk_bytes="2MiB")
    kept = []
    for round_ in range(60):
        payloads = [noise(round_ * 100 + number, 1000) for number in range(100)]
        buffer.push_many(payloads)
        buffer.sync()
        assert buffer.pop_many(92) == payloads[:92]
        kept += payloads[92:]
        buffer.flush()
        assert allocated_bytes(tmp_path / "buffer" / "default") <= 2 * MIB
    assert not buffer.close()
    reopened = open_buffer()
    assert drain(reopened) == kept
    assert buffer.stats().dropped_entries == reopened.stats().dropped_entries == 0


def test_dead_letters_are_evicted_before_live_entries(open_buffer):
    drops = []
    buffer = open_buffer(max_memory_bytes="64KiB", max_disk_bytes="4MiB", on_drop=drops.append)
    buffer.push_many(noise(number, 1000) for number in range(2000))
    buffer.lease(1900, None, order="memory_first").dead_letter("no")
    buffer.flush()
    buffer.push_many(noise(number, 1000) for number in range(2000, 4500))
    buffer.close()
    assert drops
    assert all(drop.dead_letters for drop in drops)
    assert assert_balanced(buffer).disk_entries == 2600


def test_in_memory_dead_letters_share_the_memory_limit():
    buffer = RetryBuffer.in_memory(max_memory_bytes=20_000)
    buffer.push_many([bytes(904)] * 10)
    buffer.lease(5).dead_letter("no")
    buffer.push_many([bytes(904)] * 15)
    stats = assert_balanced(buffer)
    assert (stats.dead_entries, stats.memory_entries, stats.dropped_entries) == (0, 20, 5)


def fill_until_full(buffer):
    for number in range(100_000):
        try:
            buffer.push(noise(number, 1000), wait=0)
        except BufferFull:
            return number
    raise AssertionError("the buffer never filled")


@pytest.mark.parametrize("memory", ["64KiB", "16MiB"])
def test_raise_refuses_the_new_entry_and_loses_nothing(open_buffer, tmp_path, memory):
    options = {"max_memory_bytes": memory, "max_disk_bytes": "1MiB", "when_full": "raise"}
    buffer = open_buffer(**options)
    accepted = fill_until_full(buffer)
    assert accepted > 600
    assert not buffer.close()
    assert allocated_bytes(tmp_path / "buffer" / "default") <= MIB
    reopened = open_buffer(**options)
    assert [number_of(payload) for payload in drain(reopened)] == list(range(accepted))
    assert fill_until_full(reopened) > 600


def test_raise_counts_on_compression_only_once_it_has_happened(open_buffer):
    buffer = open_buffer(max_disk_bytes="1MiB", when_full="raise")
    for _ in range(5000):
        buffer.push(bytes(1000))
    assert not buffer.close()


def test_under_raise_a_batch_is_all_or_nothing(open_buffer):
    buffer = open_buffer(**SMALL, when_full="raise")
    with pytest.raises(BufferFull) as caught:
        buffer.push_many(noise(number, 1000) for number in range(2000))
    assert caught.value.accepted == len(buffer) == 0
    assert buffer.stats().refused == 2000


def test_offer_counts_a_refusal_as_a_drop():
    buffer = RetryBuffer.in_memory(max_memory_bytes=1000, max_entries=1, when_full="raise")
    results = [buffer.offer(payload, events=4) for payload in (b"first", b"second", bytes(2000))]
    assert [(bool(result.id), result.dropped_events) for result in results] == [
        (True, 0),
        (False, 4),
        (False, 4),
    ]
    assert assert_balanced(buffer).dropped[DropReason.REFUSED].entries == 2


def test_a_lease_keeps_its_room_when_nothing_may_be_dropped():
    buffer = RetryBuffer.in_memory(max_memory_bytes=11_000, when_full="raise")
    accepted = fill_until_full(buffer)
    lease = buffer.lease()
    assert fill_until_full(buffer) == 0
    lease.release()
    assert len(drain(buffer)) == accepted


@pytest.mark.parametrize("ending", ["room", "timeout", "close"])
def test_block_waits_for_room(open_buffer, clock, ending):
    buffer = open_buffer(**SMALL, when_full="block", clock=clock)
    accepted = fill_until_full(buffer)
    with ThreadPoolExecutor() as pool:
        push = pool.submit(buffer.push, noise(accepted, 60_000), wait=30)
        eventually(lambda: clock.waiting > 1)
        assert not push.done()
        if ending == "room":
            buffer.pop_many(400, "oldest_first")
            assert push.result(20).id
        elif ending == "timeout":
            clock.advance(30)
            assert isinstance(push.exception(20), BufferFull)
        else:
            buffer.close()
            assert isinstance(push.exception(20), BufferClosed)
    assert assert_balanced(buffer).dropped_entries == 0


def test_a_blocking_producer_hands_everything_to_a_consumer(open_buffer):
    buffer = open_buffer(**SMALL, when_full="block")
    payloads = [noise(number, 1000) for number in range(5000)]
    producer = threading.Thread(target=buffer.push_many, args=(payloads,))
    producer.start()
    received = []
    while len(received) < len(payloads):
        with buffer.lease(wait=20) as lease:
            assert lease
            received += lease.payloads
    producer.join()
    assert received == payloads


@pytest.mark.parametrize("memory", ["2KiB", "1MiB"])
def test_max_entries_drops_exactly_the_oldest(open_buffer, memory):
    buffer = open_buffer(max_entries=100, max_memory_bytes=memory)
    for number in range(300):
        buffer.push(noise(number, 20))
        assert len(buffer) == min(number + 1, 100)
    buffer.push_many(noise(number, 20) for number in range(300, 550))
    assert assert_balanced(buffer).dropped == {DropReason.MAX_ENTRIES: Totals(450, 450, 9000)}
    assert [number_of(payload) for payload in drain(buffer)] == list(range(450, 550))


def test_max_entries_drops_delayed_entries_on_disk_first(open_buffer):
    buffer = open_buffer(max_entries=3)
    buffer.push_many([b"a", b"b"])
    buffer.flush()
    buffer.lease().fail("later", retry_after=3600)
    buffer.push_many([b"c", b"d"])
    assert [entry.payload for entry in buffer.entries()] == [b"b", b"c", b"d"]
    assert drain(buffer) == [b"c", b"d"]


@pytest.mark.parametrize("where", ["memory", "disk", "restart"])
def test_max_age_drops_exactly_the_expired(open_buffer, clock, where):
    buffer = open_buffer(max_age="1h", clock=clock)
    for payload in (b"old", b"older than the limit soon", b"young"):
        buffer.push(payload)
        clock.advance(1000)
    if where == "disk":
        buffer.flush()
    elif where == "restart":
        buffer.close()
        buffer = open_buffer(max_age="1h", clock=clock)
    clock.advance(601)
    assert buffer.pop() == b"older than the limit soon"
    clock.advance(2000)
    assert buffer.pop() is None
    assert assert_balanced(buffer).dropped == {DropReason.EXPIRED: Totals(2, 2, 8)}


def test_expired_entries_and_dead_letters_leave_the_disk_with_no_consumer(open_buffer, clock, tmp_path):
    buffer = open_buffer(max_age=60, clock=clock, max_memory_bytes="64KiB")
    buffer.push_many(noise(number, 1000) for number in range(500))
    buffer.lease(50).dead_letter("no")
    buffer.flush()
    clock.advance(62)
    eventually(lambda: buffer.stats().dropped[DropReason.EXPIRED].entries == 500)
    eventually(lambda: allocated_bytes(tmp_path) < 64 << 10)


@pytest.fixture
def disk(monkeypatch):
    """Makes appends fail while `disk["failing"]` is true."""
    switch = {"failing": True}

    def fail():
        if switch["failing"]:
            raise OSError(28, "No space left on device")

    Fault(monkeypatch, (LmdbSession, "append"), (LmdbSession, "begin_journal"), instead=fail)
    return switch


def test_a_failed_spill_drops_what_it_was_moving_and_admits_the_new_entry(open_buffer, disk):
    buffer = open_buffer(max_memory_bytes=10_000)
    results = [buffer.push(noise(number, 904)) for number in range(11)]
    assert results[-1].dropped.by_reason == {DropReason.SPILL_FAILED: Totals(5, 5, 5 * 904)}
    assert "No space" in assert_balanced(buffer).store_error
    disk["failing"] = False
    assert not buffer.flush()
    assert [number_of(payload) for payload in drain(buffer)] == list(range(5, 11))


def test_when_nothing_may_be_dropped_a_failing_disk_is_a_full_one(open_buffer, disk):
    buffer = open_buffer(max_memory_bytes=11_000, when_full="raise")
    assert fill_until_full(buffer) == 10
    with pytest.raises(StoreError, match="No space"):
        buffer.flush()
    assert len(drain(buffer)) == 10


def test_a_spill_does_not_drop_entries_whose_copies_can_be_written_again(open_buffer, tmp_path, clock):
    buffer = open_buffer(max_memory_bytes="1MiB", max_disk_bytes="4MiB", clock=clock)
    payloads = [noise(number, 1000) for number in range(1500)]
    buffer.push_many(payloads[:900])
    buffer.sync()
    first = min(tmp_path.rglob("*.mdb"))
    first.with_suffix(".evicted").touch()
    first.unlink()
    with mock.patch.object(LmdbSession, "append", side_effect=OSError("not just now")), suppress(StoreError):
        buffer.sync()
    buffer.push_many(payloads[900:])
    assert drain(buffer) == payloads


@pytest.mark.parametrize("how", ["deleted", "evicted"])
def test_entries_in_memory_get_new_copies_when_there_is_room(open_buffer, tmp_path, how):
    buffer = open_buffer(max_disk_bytes="4MiB")
    payloads = [noise(number, 1000) for number in range(1500)]
    buffer.push_many(payloads)
    buffer.lease(3).fail("busy")
    lease = buffer.lease(10)
    buffer.sync()
    segments = sorted(tmp_path.rglob("*.mdb"))
    for path in (segments[0], segments[2], segments[3]):
        if how == "evicted":
            path.with_suffix(".evicted").touch()
        path.unlink()
    lease.ack(entries=lease.entries[5:])
    assert not buffer.close()
    reopened = open_buffer()
    assert [entry.attempts for entry in reopened.entries()][:4] == [1, 1, 1, 0]
    assert drain(reopened) == payloads[:5] + payloads[10:]
    assert reopened.stats().dropped_entries == 0


@pytest.mark.parametrize("key", [None, "key"])
def test_a_bad_wait_is_refused_whichever_way_the_push_would_go(clock, key):
    buffer = RetryBuffer.in_memory(clock=clock)
    for _ in range(3):
        with pytest.raises(ConfigError, match="wait"):
            buffer.push(b"x", key=key, wait="garbage")
        buffer.push(b"x")
    assert len(buffer) == 3


@pytest.mark.parametrize("when_full", ["drop_oldest", "raise"])
def test_a_lane_that_is_full_of_dead_letters_requeues_them_without_loss(open_buffer, when_full):
    buffer = open_buffer(max_memory_bytes="64KiB", max_disk_bytes="2MiB", when_full=when_full)
    for low in range(0, 3000, 50):
        buffer.push_many(noise(number, 1000) for number in range(low, low + 50))
        buffer.lease().dead_letter("refused")
        buffer.sync()
    letters, dropped = [letter.payload for letter in buffer.dead_letters], buffer.stats().dropped_entries
    assert dropped and buffer.dead_letters.requeue() > 1000
    found = drain(buffer)
    buffer.dead_letters.requeue()  # small writes take more pages, so the last may have found no room
    assert found + drain(buffer) == letters
    assert assert_balanced(buffer).dropped_entries == dropped


def test_requeueing_stops_at_max_entries_and_drops_nothing(open_buffer, caplog):
    buffer = open_buffer(max_entries=3)
    buffer.push_many([b"a", b"b"])
    buffer.lease().dead_letter("refused")
    buffer.push_many([b"c", b"d"])
    assert buffer.dead_letters.requeue() == 1
    assert (drain(buffer), [it.payload for it in buffer.dead_letters]) == ([b"c", b"d", b"a"], [b"b"])
    assert eventually(lambda: "max_entries=3" in caplog.text)
