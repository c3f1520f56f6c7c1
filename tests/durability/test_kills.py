"""SIGKILL before each change that a piece of work makes to the file system."""

import shutil
import signal
import threading
import time
from itertools import count

import pytest

from spillq import RetryBuffer
from spillq._storage.lmdb.segment import SegmentFiles
from spillq.testing import FakeClock
from tests.durability.faults import Fault, kill_at_step
from tests.durability.harness import SMALL, Child, Journal, data_files, die, fill, payload, recover
from tests.support import allocated_bytes, drain, eventually, noise, number_of

TIGHT = {**SMALL, "max_disk_bytes": "1MiB"}


def open_(directory, **settings):
    return RetryBuffer(directory, clock=FakeClock(), **{**SMALL, **settings})


def kill_at_every_step(tmp_path, work, prepare=None):
    """Yield the directory and journal after each kill, and last after a run that ends by itself."""
    start, directory = tmp_path / "start", tmp_path / "killed"
    start.mkdir()
    if prepare:
        assert Child(lambda: prepare(start / "buffer", Journal(start / "journal"))).wait() == 0
    for step in count(1):
        shutil.copytree(start, directory)
        journal = Journal(directory / "journal")
        journal.note("opening")
        code = Child(work, directory / "buffer", journal, lambda step=step: kill_at_step(step)).wait()
        assert code in (0, -signal.SIGKILL)
        yield directory / "buffer", journal
        journal.close()
        shutil.rmtree(directory)
        if code == 0:
            assert step > 5
            return


def backlog(directory, journal):
    """What a killed process leaves: sealed and open segments, marks and dead letters."""
    buffer = open_(directory)
    journal.push(buffer, range(250))
    journal.flush(buffer)
    journal.ack(buffer, 5)
    journal.bury(buffer, 5)
    journal.flush(buffer)
    assert len(data_files(directory)) > 1


def first_open(directory, journal, arm):
    arm()
    with open_(directory) as buffer:
        journal.push(buffer, range(3))
        journal.flush(buffer)


def spill_and_roll(directory, journal, arm):
    buffer = open_(directory)
    journal.push(buffer, range(90))
    journal.flush(buffer)
    arm()
    journal.push(buffer, range(90, 200))
    journal.flush(buffer)
    assert len(data_files(directory)) > 1


def write_through(directory, journal, arm):
    buffer = open_(directory, sync_interval=0)
    arm()
    for number in range(3):
        journal.push(buffer, [number])
    journal.ack(buffer, 1)
    journal.ack(buffer, 1)


def fold_at_close(directory, journal, arm):
    buffer = open_(directory, sync_interval=0)
    journal.push(buffer, range(8))
    journal.ack(buffer, 2)
    journal.bury(buffer, 1)
    arm()
    buffer.close()
    assert [path.suffix for path in data_files(directory)] == [".mdb"]


def fill_a_journal(directory, journal, arm):
    buffer = open_(directory, sync_interval=0)
    for number in count():
        journal.push(buffer, [number])
        if data_files(directory)[0].stat().st_size == 64 << 10:
            break
    arm()
    while len(data_files(directory)) == 1:
        journal.push(buffer, [number := number + 1])


def take_over_and_ack(directory, journal, arm):
    arm()
    with open_(directory) as buffer:
        for _ in range(3):
            journal.ack(buffer, 90)
            journal.flush(buffer)


def dead_letter(directory, journal, arm):
    buffer = open_(directory)
    arm()
    journal.bury(buffer, 170)  # more than a segment, which is then deleted
    journal.flush(buffer)


def requeue(directory, journal, arm):
    buffer = open_(directory)
    arm()
    assert buffer.dead_letters.requeue() == 5
    journal.flush(buffer)


def requeue_before_the_dead_letters_are_written(directory, journal, arm):
    buffer = open_(directory)
    journal.bury(buffer, 10)
    assert buffer.dead_letters.requeue(list(buffer.dead_letters)[5:]) == 10
    arm()
    oldest = data_files(directory)[0]
    journal.ack(buffer, 170)
    eventually(lambda: not oldest.exists())
    journal.flush(buffer)


def sparse_backlog(directory, journal):
    buffer = open_(directory, **TIGHT)
    journal.push(buffer, range(900))
    journal.flush(buffer)
    journal.ack(buffer, 900, keep=lambda number: number % 5 == 0)
    journal.flush(buffer)


def compact(directory, journal, arm):
    buffer = open_(directory, **TIGHT)
    rewrites = Fault(pytest.MonkeyPatch(), (SegmentFiles, "rewrite"), instead=lambda: None)
    reads = Fault(pytest.MonkeyPatch(), (SegmentFiles, "read"), instead=lambda: reads.hits == 1 and arm())
    for low in range(1000, 2000, 20):
        if not rewrites.hits:
            journal.push(buffer, range(low, low + 20))
            journal.flush(buffer)
    assert rewrites.hits


@pytest.mark.parametrize(
    ("work", "prepare"),
    [
        (first_open, None),
        (spill_and_roll, None),
        (write_through, None),
        (fold_at_close, None),
        (fill_a_journal, None),
        (take_over_and_ack, backlog),
        (dead_letter, backlog),
        (requeue, backlog),
        (requeue_before_the_dead_letters_are_written, backlog),
        (compact, sparse_backlog),
    ],
)
def test_no_step_loses_a_durable_entry(tmp_path, work, prepare):
    owed = 0
    for directory, journal in kill_at_every_step(tmp_path, work, prepare):
        live, dead, stats = recover(directory)
        owed += journal.check(live, dead)
        assert stats.dropped_entries == 0
        assert not data_files(directory)
        assert not list(directory.rglob("*.tmp")) + list(directory.rglob("*.gone"))
    assert owed


@pytest.mark.parametrize("victim", ["default", "neighbour"])
def test_a_killed_eviction_costs_only_the_oldest_entries(tmp_path, victim):
    def prepare(directory, journal):
        with open_(directory, name=victim, **TIGHT) as buffer:
            buffer.push_many([noise(number, 4000) for number in range(180)])
            assert not buffer.flush()

    def work(directory, journal, arm):
        buffer = open_(directory, disk_limit_scope="directory", **TIGHT)
        arm()
        buffer.push_many([noise(number, 4000) for number in range(180, 210)])
        buffer.flush()

    for directory, _ in kill_at_every_step(tmp_path, work, prepare):
        assert allocated_bytes(directory) <= 1 << 20
        with RetryBuffer(directory, name=victim) as buffer:
            payloads, dropped = drain(buffer), buffer.stats().dropped
        first = number_of(payloads[0])
        assert first < 70 and len(payloads) >= 180 - first
        assert payloads == [noise(number, 4000) for number in range(first, first + len(payloads))]
        assert set(dropped) <= {"disk_full"}
        if victim == "neighbour":
            assert dropped["disk_full"].entries == first
    assert first > 0


def test_an_entry_is_durable_once_the_sync_interval_has_passed(tmp_path):
    def work():
        clock = FakeClock()
        buffer = RetryBuffer(tmp_path, clock=clock)
        fill(buffer, range(50))
        lease = buffer.lease(10)
        clock.advance(1)
        eventually(lambda: buffer.stats().disk_bytes)
        assert lease.unsettled == 10
        die()

    assert Child(work).wait() == -signal.SIGKILL
    assert recover(tmp_path)[0] == list(range(50))


def test_a_kill_repeats_entries_under_the_same_ids(tmp_path):
    def work():
        buffer = open_(tmp_path / "buffer")
        (tmp_path / "ids").write_text(" ".join(buffer.push_many([b"a", b"b"]).ids))
        buffer.flush()
        buffer.lease(1).ack()
        die()

    assert Child(work).wait() == -signal.SIGKILL
    with RetryBuffer(tmp_path / "buffer") as buffer:
        assert [entry.id for entry in buffer.entries()] == (tmp_path / "ids").read_text().split()


def test_concurrent_pushers_share_commits_and_each_push_is_kept(tmp_path):
    def work():
        buffer = RetryBuffer(tmp_path, sync_interval=0)
        slow = (SegmentFiles, "create"), (SegmentFiles, "extend")
        commits = Fault(pytest.MonkeyPatch(), *slow, instead=lambda: time.sleep(0.02))
        threads = [threading.Thread(target=fill, args=(buffer, range(n, 160, 16))) for n in range(16)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert commits.hits <= 80
        die()

    assert Child(work).wait() == -signal.SIGKILL
    assert sorted(recover(tmp_path)[0]) == list(range(160))


def test_a_kill_while_the_key_is_created_leaves_a_whole_key_or_none(tmp_path):
    def work(directory, journal, arm):
        arm()
        open_(directory, encryption_key_file=directory.parent / "keys" / "key")

    for directory, _ in kill_at_every_step(tmp_path, work):
        with RetryBuffer(directory, encryption_key_file=directory.parent / "keys" / "key") as buffer:
            buffer.push(payload(1))
