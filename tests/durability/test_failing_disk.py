"""A disk that is full, fails, hangs or is deleted."""

import errno
import os
import shutil
import signal
import threading
import time
from contextlib import suppress

import pytest

from spillq import BufferFull, RetryBuffer, StoreError
from spillq._storage.lmdb import datafile
from spillq._storage.lmdb.segment import SegmentFiles
from spillq._storage.lmdb.store import LmdbSession
from spillq.testing import FakeClock
from tests.durability.faults import BLOCK_WRITES, Fault
from tests.durability.harness import (
    PATIENCE,
    SMALL,
    Child,
    data_files,
    die,
    fill,
    in_child,
    numbers,
    recover,
    run_quietly,
)
from tests.support import allocated_bytes, assert_balanced, drain, eventually, noise, number_of


class InjectedDisk:
    """Nothing that needs space works: not even a new name."""

    def __init__(self, path, monkeypatch, code):
        calls = [
            (os, name)
            for name in ("write", "pwrite", "mkdir", "rename", "replace", "link", "posix_fallocate")
        ]
        self.path, self._fault = path, Fault(monkeypatch, (datafile, "write_blocks"), *calls, code=code)
        self.free()

    def fill(self):
        self._fault.on = True

    def free(self):
        self._fault.on = False


@pytest.fixture
def real_disk(mount):
    return mount("2m")


@pytest.fixture(params=["tmpfs", "ENOSPC", "EDQUOT"])
def disk(request, tmp_path, monkeypatch):
    if request.param == "tmpfs":
        return request.getfixturevalue("real_disk")
    return InjectedDisk(tmp_path, monkeypatch, getattr(errno, request.param))


def open_on(disk, **settings):
    return RetryBuffer(disk.path / "buffer", **{**SMALL, "max_disk_fraction": None, **settings})


def test_pushes_go_on_with_counted_drops_and_spilling_resumes(disk, clock, caplog):
    with open_on(disk, clock=clock) as buffer:
        fill(buffer, range(200))
        buffer.flush()
        disk.fill()
        fill(buffer, range(200, 500))
        stats = assert_balanced(buffer)
        assert stats.dropped["spill_failed"].entries == stats.dropped_entries > 200
        assert stats.memory_bytes <= 64 << 10 and stats.store_error
        assert eventually(lambda: caplog.text.count("the store is failing")) == 1
        disk.free()
        clock.advance(2)
        eventually(lambda: buffer.stats().store_error is None)
        fill(buffer, range(500, 700))
        assert buffer.stats().dropped_entries == stats.dropped_entries
    assert recover(disk.path / "buffer")[0] == [*range(200), *range(200 + stats.dropped_entries, 700)]


@pytest.mark.parametrize("restart", [False, True])
def test_the_backlog_drains_once_and_frees_its_space(disk, restart):
    buffer = open_on(disk)
    fill(buffer, range(600))
    buffer.flush()
    if restart:
        buffer.close()
    disk.fill()
    with open_on(disk) if restart else buffer as buffer:
        found = []
        while lease := buffer.lease(25):
            found += numbers(lease.payloads)
            lease.ack()
            with suppress(StoreError):
                buffer.sync()
        assert found == list(range(600))
        eventually(lambda: not data_files(disk.path / "buffer"))
    disk.free()
    assert recover(disk.path / "buffer")[2].recovered == 0


def test_a_dead_letter_that_cannot_be_written_stays_pending(disk):
    def work(ending):
        buffer = open_on(disk)
        disk.fill()
        buffer.lease(1).ack()
        buffer.lease(1000, None).dead_letter("refused")
        with suppress(StoreError):
            buffer.sync()
        die() if ending == "kill" else buffer.close()

    for ending in ("kill", "close"):
        with open_on(disk) as buffer:
            buffer.dead_letters.purge()
            drain(buffer)
            fill(buffer, range(400))
        assert Child(work, ending).wait() in (0, -signal.SIGKILL)
        disk.free()
        with open_on(disk, clock=FakeClock(time.time() + 600)) as buffer:
            found = numbers([it.payload for it in (*buffer.entries(), *buffer.dead_letters)])
            assert set(found) >= set(range(1, 400))
            assert buffer.stats().dropped_entries == 0


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_requeueing_destroys_nothing(disk, ending):
    def work():
        buffer = open_on(disk)
        disk.fill()
        assert buffer.dead_letters.requeue() == len(buffer) < 400
        assert assert_balanced(buffer).dead_entries == 400 - len(buffer)
        die() if ending == "kill" else buffer.close()

    with open_on(disk) as buffer:
        fill(buffer, range(400))
        buffer.lease(1000, None).dead_letter("refused")
    assert Child(work).wait() in (0, -signal.SIGKILL)
    disk.free()
    live, dead, stats = recover(disk.path / "buffer")
    assert (sorted(live + dead), stats.dropped_entries) == (list(range(400)), 0)


def test_a_buffer_opens_on_a_full_disk(disk):
    disk.fill()
    with open_on(disk) as buffer:
        fill(buffer, range(10))
        assert numbers(buffer.pop_many(2)) == [0, 1]
        disk.free()
    assert recover(disk.path / "buffer")[0] == list(range(2, 10))


def test_close_returns_what_found_no_room(disk):
    buffer = open_on(disk, sync_interval=None)
    fill(buffer, range(10))
    disk.fill()
    assert buffer.close().by_reason["spill_failed"].entries == 10
    disk.free()


def test_nothing_is_dropped_when_dropping_is_forbidden(disk):
    with open_on(disk, when_full="raise") as buffer:
        disk.fill()
        with pytest.raises(BufferFull):
            fill(buffer, range(2000))
        with suppress(StoreError):
            buffer.flush()
        accepted = len(buffer)
        disk.free()
    assert recover(disk.path / "buffer")[0] == list(range(accepted)) != []


@pytest.mark.parametrize("fraction", [0.5, None])
def test_overfilling_a_small_volume_is_survived_and_counted(real_disk, fraction):
    def work():
        with open_on(real_disk, max_disk_bytes="1GiB", max_disk_fraction=fraction) as buffer:
            for number in range(1500):
                buffer.push(noise(number, 3000))
            assert not fraction or allocated_bytes(real_disk.path) <= 1 << 20
            found = drain(buffer)
            assert found == [noise(number, 3000) for number in sorted(map(number_of, found))]
            assert len(found) == 1500 - assert_balanced(buffer).dropped_entries > 200

    in_child(work)


def test_a_disk_that_cannot_delete_does_not_evict_one_segment_after_another(open_buffer, monkeypatch):
    buffer = open_buffer(**SMALL)
    buffer.push_many(noise(number, 3000) for number in range(1000))
    buffer.flush()
    stored = buffer.stats().disk_entries
    fault = Fault(monkeypatch, (os, "unlink"), (os, "rename"), code=errno.EROFS)
    buffer.push_many(noise(number, 3000) for number in range(1000))
    fault.on = False
    assert buffer.stats().disk_entries > stored - 50


def test_what_a_failed_write_left_behind_is_not_delivered_twice(open_buffer, monkeypatch, tmp_path):
    buffer = open_buffer(sync_interval=None)
    fill(buffer, range(10))
    fault = Fault(
        monkeypatch, (SegmentFiles, "_relabel"), instead=lambda: setattr(stuck, "on", True) or 1 / 0
    )
    (stuck := Fault(monkeypatch, (os, "unlink"))).on = False
    with pytest.raises(StoreError):
        buffer.sync()
    fault.on = stuck.on = False
    assert numbers(buffer.pop_many(3)) == [0, 1, 2]
    buffer.close()
    assert recover(tmp_path / "buffer")[0] == list(range(3, 10))


def test_a_read_only_volume_is_a_clear_error(real_disk):
    real_disk.remount("ro")
    with pytest.raises(StoreError, match="Read-only file system"):
        open_on(real_disk)


@pytest.mark.parametrize("sync_interval", [1, 0])
@pytest.mark.parametrize("pattern", [".", "default", "default/v2-*"])
def test_a_deleted_directory_costs_what_was_only_there(open_buffer, tmp_path, clock, pattern, sync_interval):
    buffer = open_buffer(clock=clock, sync_interval=sync_interval, **SMALL)
    fill(buffer, range(20))
    buffer.flush()
    fill(buffer, range(20, 30))
    buffer.sync()
    directory = tmp_path / "buffer"
    shutil.rmtree(directory if pattern == "." else next(directory.glob(pattern)))
    fill(buffer, range(30, 200))
    buffer.close()
    assert assert_balanced(buffer).dropped_entries == 20
    assert recover(directory)[0] == list(range(20, 200))


def test_an_idle_buffer_notices_a_deleted_directory(open_buffer, tmp_path, clock):
    buffer = open_buffer(clock=clock)
    fill(buffer, range(5))
    buffer.sync()
    shutil.rmtree(tmp_path / "buffer")
    eventually(lambda: clock.advance(1) or data_files(tmp_path / "buffer"))
    assert not buffer.close()
    assert recover(tmp_path / "buffer")[0] == list(range(5))


@pytest.fixture
def hang(monkeypatch):
    answer = threading.Event()
    fault = Fault(monkeypatch, *BLOCK_WRITES, (datafile, "verify"), instead=answer.wait)
    fault.on, fault.end = False, answer.set
    yield fault
    answer.set()


def set_timeout(buffer, seconds):
    """A short one is only for while the disk hangs, since a real disk can be slow too."""
    buffer._engine.state.jobs._store_timeout = seconds


def test_a_hung_disk_fails_after_the_timeout_and_is_used_again_when_it_answers(open_buffer, hang, tmp_path):
    buffer = open_buffer(store_timeout=0.5, **SMALL)
    hang.on = True
    fill(buffer, range(300))
    stats = assert_balanced(buffer)
    assert "has not answered" in stats.store_error
    assert stats.dropped["spill_failed"].entries > 200
    hang.end()
    eventually(lambda: buffer.stats().store_error is None)
    set_timeout(buffer, PATIENCE)
    buffer.close()
    assert recover(tmp_path / "buffer")[0] == list(range(buffer.stats().dropped_entries, 300))


def test_a_hung_disk_holds_up_neither_lease_nor_close(open_buffer, hang):
    buffer = open_buffer()
    fill(buffer, range(5))
    buffer.flush()
    set_timeout(buffer, 1)
    hang.on = True
    assert not buffer.lease()
    fill(buffer, range(5, 8))
    assert numbers([buffer.pop()]) == [5]
    assert buffer.close().by_reason["spill_failed"].entries == 2


def test_a_hung_disk_does_not_hold_up_opening(open_buffer, monkeypatch):
    with open_buffer() as earlier:
        fill(earlier, range(5))
    answer = threading.Event()
    Fault(monkeypatch, (os, "listdir"), instead=answer.wait)
    try:
        buffer = open_buffer(store_timeout=0.2)
        fill(buffer, [5])
        assert numbers([buffer.pop()]) == [5]
        assert "has not answered" in buffer.stats().store_error
    finally:
        answer.set()
    eventually(lambda: len(buffer) == 5)


def test_a_hung_disk_does_not_hold_up_the_exit(tmp_path):
    source = """
        import logging, threading
        IMPORTS
        logging.disable()
        buffer = RetryBuffer(directory, store_timeout=0.2)
        os.fsync = lambda descriptor: threading.Event().wait()
        fill(buffer, range(5))
    """
    run_quietly(tmp_path, source)


def test_a_slow_poll_does_not_starve_writing(open_buffer, clock, monkeypatch):
    buffer = open_buffer(clock=clock)
    slow = Fault(monkeypatch, (LmdbSession, "poll"), instead=lambda: clock.advance(2))
    clock.advance(1)
    eventually(lambda: slow.hits)
    fill(buffer, range(5))
    eventually(lambda: buffer.stats().disk_bytes)
    slow.on = False


def test_entries_whose_copies_were_evicted_are_stored_once_there_is_room(open_buffer, tmp_path):
    buffer = open_buffer(max_disk_bytes="1MiB")
    fill(buffer, range(10))
    held = buffer.lease(expires_after=None)
    buffer.push_many([noise(number, 4000) for number in range(500)])
    with pytest.raises(StoreError, match="only in memory"):
        buffer.sync()
    assert len(drain(buffer)) == 500 and held.unsettled == 10
    assert not buffer.close()
    assert recover(tmp_path / "buffer")[0] == list(range(10))
