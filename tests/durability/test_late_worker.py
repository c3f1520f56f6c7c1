"""A kill costs the last `sync_interval`, however long the worker is held up."""

import os
import signal
import threading

import pytest

from spillq import RetryBuffer
from spillq._storage.lmdb import names
from spillq._storage.lmdb.late import read_late
from spillq.store import SegmentKey
from spillq.testing import FakeClock
from tests.durability.faults import BLOCK_WRITES, Fault, damage
from tests.durability.harness import SMALL, Child, die, fill, numbers, recover
from tests.support import drain, eventually

INTERVAL = 0.05  # the second thread looks in real time
FSYNC, COMMIT = [(os, "fsync")], BLOCK_WRITES


class HeldUp:
    """A buffer whose worker is stuck in one call."""

    def __init__(self, directory, patch, call, **settings):
        self.directory, self.clock, self.answer = directory, FakeClock(), threading.Event()
        self.buffer = RetryBuffer(directory, clock=self.clock, sync_interval=INTERVAL, **settings)
        fill(self.buffer, range(10))
        if call == COMMIT:
            self.buffer.sync()  # from then on, each commit syncs itself
        stuck = Fault(patch, *call, instead=self.answer.wait)
        fill(self.buffer, range(10, 20))
        self.clock.advance(INTERVAL)
        eventually(lambda: stuck.hits)

    def late_files(self):
        return sorted(self.directory.rglob("*.late"))

    def push_and_wait(self, wanted):
        fill(self.buffer, wanted)
        self.clock.advance(INTERVAL)
        eventually(lambda: any(self._ends_with(path, wanted[-1]) for path in self.late_files()))

    def _ends_with(self, path, number):
        """A reader can see the start of a write before its end, so only intact blocks count."""
        key = SegmentKey(names.parse_run(path.parent.name).id, False, int(path.stem[1:]))
        return any(summary.end == number + 1 for summary, _ in read_late(str(path.parent), key))


@pytest.mark.parametrize("call", [FSYNC, COMMIT], ids=["fsync", "commit"])
@pytest.mark.parametrize("encrypted", [False, True])
def test_entries_outlive_a_kill_that_comes_before_the_disk_has_answered(tmp_path, call, encrypted):
    settings = {"encryption_key_file": tmp_path / "key" if encrypted else None}

    def work():
        held_up = HeldUp(tmp_path / "buffer", pytest.MonkeyPatch(), call, **settings)
        held_up.push_and_wait(range(20, 30))
        held_up.buffer.lease(25, None)
        held_up.push_and_wait(range(30, 40))
        assert encrypted != (b"00000039" in held_up.late_files()[-1].read_bytes())
        die()

    assert Child(work).wait() == -signal.SIGKILL
    assert recover(tmp_path / "buffer", **settings)[0] == list(range(40))
    assert not list(tmp_path.glob("buffer/*/*"))


@pytest.mark.parametrize("writes", [1, 2, 3])
def test_a_kill_while_the_worker_catches_up_repeats_and_loses_nothing(tmp_path, writes):
    def work():
        patch = pytest.MonkeyPatch()
        held_up = HeldUp(tmp_path, patch, COMMIT, max_disk_bytes=SMALL["max_disk_bytes"])
        for low in range(20, 320, 20):
            fill(held_up.buffer, range(low, low + 20))
            held_up.buffer.lease(7, order="memory_first")  # cuts the chunks
            if low % 100 == 0:
                held_up.clock.advance(INTERVAL)
        held_up.push_and_wait(range(320, 330))
        later = Fault(patch, *COMMIT, instead=lambda: later.hits == writes and die())
        held_up.answer.set()
        held_up.buffer.sync()

    assert Child(work).wait() == -signal.SIGKILL
    assert recover(tmp_path)[0] == list(range(330))


def test_the_late_files_are_gone_once_the_worker_has_caught_up(tmp_path, monkeypatch):
    held_up = HeldUp(tmp_path, monkeypatch, FSYNC)
    with held_up.buffer as buffer:
        held_up.push_and_wait(range(20, 30))
        assert numbers(buffer.pop_many(25, "oldest_first")) == list(range(25))
        held_up.answer.set()
        buffer.sync()
        assert not held_up.late_files()
    assert recover(tmp_path)[0] == list(range(25, 30))


@pytest.mark.parametrize("kind", ["cut to half", "bit flipped", "garbage", "now a directory", "now a pipe"])
def test_a_damaged_late_file_costs_only_its_own_entries(tmp_path, kind):
    def work():
        HeldUp(tmp_path, pytest.MonkeyPatch(), FSYNC).push_and_wait(range(20, 30))
        die()

    Child(work).wait()
    damage(max(tmp_path.rglob("*.late")), kind)
    with RetryBuffer(tmp_path) as buffer:
        assert numbers(drain(buffer))[:20] == list(range(20))
