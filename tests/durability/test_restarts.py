"""Many short runs in one outage, as a cron job makes them."""

import os
import resource
import shutil
import signal
from itertools import count

import psutil
import pytest

from spillq import Forwarder, RetryBuffer, inspect
from spillq._storage.lmdb.store import LmdbSession
from spillq.testing import FakeClock
from tests.cli.conftest import receiver  # noqa: F401 - a fixture
from tests.cli.support import records, spillq
from tests.durability.faults import Fault, damage, kill_at_step
from tests.durability.harness import LONG, Child, data_files, fill, in_child, numbers, payload, recover
from tests.support import allocated_bytes, assert_balanced, drain, eventually

RUNS = 10_000 if LONG else 400


def runs_in(directory):
    return len(list(directory.glob("*/v*")))


def leave_unmerged(directory, runs, push=fill, **settings):
    """As 0.1.0 left them: each in a directory of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LmdbSession, "claim", lambda *_, **__: [])
        patch.setattr(LmdbSession, "survey", lambda _: [])
        for number in range(runs):
            with RetryBuffer(directory, **settings) as buffer:
                push(buffer, [number])
    assert runs_in(directory) == runs


def limit_descriptors(spare):
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + spare,) * 2)


def test_ids_in_a_merged_run_hold_after_its_dead_letters_are_read(tmp_path):
    ids = {}

    def push(buffer, wanted):
        ids.update((buffer.push(payload(number)).id, number) for number in range(len(ids), len(ids) + 3))
        buffer.lease(ids=buffer.push(b"dead").id).dead_letter("refused")

    leave_unmerged(tmp_path, 20, push)
    RetryBuffer(tmp_path).close()
    assert list(tmp_path.glob("*/*-merged"))
    with RetryBuffer(tmp_path) as buffer:
        assert buffer.dead_letters.requeue() == 20
        assert [numbers(buffer.lease(ids=name).payloads) for name in ids] == [[it] for it in ids.values()]


@pytest.mark.timeout(1200)
def test_what_a_backlog_costs_does_not_grow_with_the_runs(tmp_path):
    directory, ids, descriptors = tmp_path / "buffer", [], []
    before = psutil.Process().num_fds()
    for number in range(RUNS):
        with RetryBuffer(directory) as buffer:
            ids.append(buffer.push(b"run %d " % number * 10).id)
            descriptors.append(psutil.Process().num_fds() - before)
        assert runs_in(directory) < 32
    assert max(descriptors) < 16
    assert allocated_bytes(directory) < 400_000 + RUNS * 200
    with RetryBuffer(directory) as buffer:
        expected = [(name, b"run %d " % number * 10) for number, name in enumerate(ids)]
        assert [(entry.id, entry.payload) for entry in buffer.entries()] == expected
        assert assert_balanced(buffer).recovered == RUNS
    assert [record["id"] for record in records("dump", directory)] == ids


def test_a_consumer_that_outlives_them_keeps_them_merged(open_buffer, tmp_path, clock):
    consumer = open_buffer(clock=clock)
    assert not consumer.lease()
    for number in range(60):
        with open_buffer() as job:
            fill(job, [number])
        eventually(lambda pending=number + 1: clock.advance(1) or len(consumer) == pending)
        consumer.lease().release()
    eventually(lambda: clock.advance(1) or runs_in(tmp_path / "buffer") < 12)
    assert assert_balanced(consumer).recovered == 60
    assert numbers(drain(consumer)) == list(range(60))


@pytest.mark.parametrize("hard_links", [True, False])
def test_more_runs_than_descriptors_are_all_replayed(tmp_path, receiver, monkeypatch, hard_links):  # noqa: F811
    leave_unmerged(tmp_path, 150, lambda buffer, numbers: buffer.push(b"%d" % numbers[0]))
    Fault(monkeypatch, (os, "link")).on = not hard_links

    def work():
        limit_descriptors(spare=24 if hard_links else 90)
        for _ in range(1 if hard_links else 10):
            try:
                return spillq("replay", tmp_path, "--url", receiver.url)
            except AssertionError:  # it has said that entries are left
                continue
        pytest.fail("entries are left")

    in_child(work)
    assert receiver.lines == [b"%d" % number for number in range(150)]


def test_replay_says_so_when_a_run_could_not_be_taken_over(tmp_path, receiver, monkeypatch):  # noqa: F811
    leave_unmerged(tmp_path, 2)
    monkeypatch.setattr(LmdbSession, "_adopt", lambda *_: [])
    assert "Still on disk: 2" in spillq("replay", tmp_path, "--url", receiver.url, code=4).stdout


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_merge_keeps_everything_about_an_entry(tmp_path, encrypted):
    clock, directory = FakeClock(), tmp_path / "buffer"
    settings = {"clock": clock, "encryption_key_file": tmp_path / "key" if encrypted else None}

    def use(buffer, numbers):
        (number,) = numbers
        clock.advance(10)
        for part in range(4):
            buffer.push({"run": number}, key=f"{number}-{part}", attrs={"part": str(part)}, events=3)
        lease = buffer.lease()
        acked, failed, dead, _ = lease.entries
        lease.ack(entries=acked)
        lease.save_progress(failed, number)
        lease.fail("busy", retry_after=10_000, entries=failed)
        lease.dead_letter("refused", status=400, entries=dead)
        lease.release()
        entries.extend(buffer.entries())
        letters.extend(buffer.dead_letters)

    entries, letters = [], []
    leave_unmerged(directory, 20, use, **settings)
    with RetryBuffer(directory, **settings):
        assert runs_in(directory) == 2
    for look in (
        lambda buffer: (list(buffer.entries()), list(buffer.dead_letters)) == (entries, letters),
        lambda buffer: buffer.get(entries[7].id) == entries[7],
        lambda buffer: buffer.push(b"again", key=entries[7].key).id == entries[7].id,
        lambda buffer: [it.id for it in buffer.lease(ids=[entries[8].id])] == [entries[8].id],
        lambda buffer: buffer.discard(entries[9].id) and not buffer.get(entries[9].id),
        lambda buffer: (lease := buffer.lease()).ack(entries=lease.entries[1::2]) == 9,
        lambda buffer: buffer.dead_letters.requeue(letters[3]) == 1,
    ):
        with RetryBuffer(directory, **settings) as buffer:
            assert look(buffer)
            assert assert_balanced(buffer).dropped.keys() <= {"discarded"}


def test_a_batch_has_the_same_id_after_a_merge(tmp_path, monkeypatch):
    leave_unmerged(tmp_path, 10)
    ids = []

    def send(batch):
        ids.append(batch.id)
        raise ConnectionError

    for merging in (False, True):
        with monkeypatch.context() as patch:
            Fault(patch, (LmdbSession, "merge")).on = not merging
            with RetryBuffer(tmp_path) as buffer, Forwarder(buffer, send):
                pass
        assert runs_in(tmp_path) == (1 if merging else 10)
    assert len(ids) >= 2 and len(set(ids)) == 1


def test_a_damaged_run_is_left_out_of_a_merge_and_counted(tmp_path):
    leave_unmerged(tmp_path, 20)
    damage(data_files(tmp_path)[15], "zeroed")
    with RetryBuffer(tmp_path, clock=(clock := FakeClock())) as buffer:
        eventually(lambda: clock.advance(1) or runs_in(tmp_path) < 8)
        assert numbers(drain(buffer)) == [*range(15), *range(16, 20)]
        assert assert_balanced(buffer).dropped["corrupt"].entries == 1


def test_a_kill_at_any_step_of_a_merge_leaves_each_entry_once(tmp_path):
    start, directory = tmp_path / "start", tmp_path / "killed"

    def use(buffer, numbers):
        fill(buffer, [100 + numbers[0], *numbers])
        buffer.lease(1).dead_letter("refused")

    def work(step):
        Fault(pytest.MonkeyPatch(), (LmdbSession, "merge"), instead=lambda: kill_at_step(step))
        RetryBuffer(directory, clock=FakeClock()).close()

    leave_unmerged(start, 8, use)
    for step in count(1, 1 if LONG else 3):
        shutil.copytree(start, directory)
        code = Child(work, step).wait()
        live, dead, stats = recover(directory)
        assert (live, dead, stats.dropped_entries) == (list(range(8)), list(range(100, 108)), 0), step
        shutil.rmtree(directory)
        if code != -signal.SIGKILL:
            break
    assert code == 0 and step > 50


def test_runs_that_share_a_lock_are_held_and_are_freed_by_a_kill(tmp_path, monkeypatch):
    leave_unmerged(tmp_path, 7, lambda buffer, numbers: buffer.push(payload(numbers[0])))

    def work():
        with RetryBuffer(tmp_path) as holder:
            assert (len(holder), recover(tmp_path)[0]) == (7, [])
            assert inspect(tmp_path).lane().stranded_entries == 0
            os.kill(os.getpid(), signal.SIGKILL)

    assert Child(work).wait() == -signal.SIGKILL
    assert recover(tmp_path)[0] == list(range(7))
    assert not list(tmp_path.glob("*/*"))
