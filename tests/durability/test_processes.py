"""Several processes in one directory, and fork."""

import gc
import os
import signal
import threading
import time
from contextlib import ExitStack

import psutil
import pytest

from spillq import RetryBuffer
from spillq._storage.lmdb import datafile
from spillq.testing import FakeClock
from tests.durability.faults import Fault
from tests.durability.harness import SMALL, Child, data_files, fill, in_child, numbers, recover, run_quietly
from tests.support import allocated_bytes, assert_balanced, drain, eventually, noise, number_of

MIB = 1 << 20
SEGMENT = 128 << 10


@pytest.fixture
def start(tmp_path):
    """Starts a child that does its work and then idles, keeping what the work returned."""
    children = []

    def start_(work):
        ready = tmp_path / f"ready-{len(children)}"

        def idle():
            _kept = work()
            ready.touch()
            time.sleep(120)

        children.append(child := Child(idle))
        eventually(ready.exists)
        return child

    yield start_
    for child in children:
        if psutil.pid_exists(child.pid):
            child.kill()


def producer(directory, wanted, **settings):
    buffer = RetryBuffer(directory, **settings)
    fill(buffer, wanted)
    buffer.flush()
    return buffer


def collect(buffer, clock, count):
    found = []
    eventually(lambda: clock.advance(1) or found.extend(drain(buffer)) or len(found) >= count)
    return numbers(found)


def test_a_survivor_takes_over_from_the_dead_and_not_from_the_living(open_buffer, tmp_path, start, clock):
    directory = tmp_path / "buffer"
    survivor = open_buffer(clock=clock)
    assert survivor.pop() is None
    # Each starts before the next has anything to take, and holds its run.
    workers = [start(lambda n=n: producer(directory, range(n, n + 10))) for n in (0, 10, 20)]
    workers[1].kill()
    assert collect(survivor, clock, 10) == list(range(10, 20))
    workers[0].kill(), workers[2].kill()
    assert sorted(collect(survivor, clock, 20)) == [*range(10), *range(20, 30)]
    assert assert_balanced(survivor).recovered == 30


def test_racing_successors_share_out_the_backlog_without_repeats(tmp_path):
    directory = tmp_path / "buffer"
    for buffer in [producer(directory, range(n, n + 10)) for n in range(0, 120, 10)]:
        buffer.close()

    def found():
        return [int(word) for path in tmp_path.glob("got-*") for word in path.read_text().split()]

    def succeed(index):
        """None leaves early, since one that has yet to pop hands what it took over to the others."""

        def take():
            file.write(b"".join(b"%d " % number for number in numbers(drain(buffer))))
            return len(found()) >= 120

        with RetryBuffer(directory) as buffer, open(tmp_path / f"got-{index}", "wb", buffering=0) as file:
            eventually(take)
            assert len(buffer) == assert_balanced(buffer).dead_entries == 0

    assert [child.wait() for child in [Child(succeed, index) for index in range(4)]] == [0] * 4
    assert sorted(found()) == list(range(120))


def test_a_second_open_in_one_process_gets_a_run_of_its_own(open_buffer, tmp_path):
    first = open_buffer()
    fill(first, [1])
    first.flush()
    (tmp_path / "link").symlink_to("buffer")
    assert recover(tmp_path / "link")[0] == []
    assert numbers(drain(first)) == [1]


def test_a_process_that_only_produces_hands_over_what_it_adopted(open_buffer, tmp_path, clock):
    producer(tmp_path / "buffer", range(300), **SMALL).close()
    master = open_buffer(clock=clock)
    assert len(master) == 300
    worker = open_buffer(clock=clock)
    assert collect(worker, clock, 300) == list(range(300))
    assert assert_balanced(master).handed_over == 300


def flood(buffer, count, first=0):
    for number in range(first, first + count):
        buffer.push(noise(number, 3000))
    buffer.flush()


@pytest.mark.parametrize("scope", ["lane", "directory"])
def test_the_limit_holds_for_all_processes_together(tmp_path, scope):
    def work(index):
        name = "default" if scope == "lane" else f"lane{index}"
        with RetryBuffer(tmp_path, name=name, disk_limit_scope=scope, **SMALL) as buffer:
            for low in range(0, 900, 30):
                flood(buffer, 30, index * 1000 + low)
                assert allocated_bytes(tmp_path) <= 2 * MIB + 4 * SEGMENT
            assert set(assert_balanced(buffer).dropped) <= {"disk_full"}

    assert [child.wait() for child in [Child(work, index) for index in range(4)]] == [0] * 4
    kept = []
    for lane in os.listdir(tmp_path):
        with RetryBuffer(tmp_path, name=lane) as buffer:
            kept += drain(buffer)
            assert set(buffer.stats().dropped) <= {"disk_full"}
    assert all(data == noise(number_of(data), 3000) for data in kept)
    assert len(set(kept)) == len(kept) > MIB / 3000


@pytest.mark.parametrize(("idlers", "each"), [(1, 550), (16, 30)])
def test_idle_workers_cannot_keep_the_whole_limit(tmp_path, clock, idlers, each):
    with ExitStack() as stack:
        *idle, busy = [
            stack.enter_context(RetryBuffer(tmp_path, clock=clock, **SMALL)) for _ in range(idlers + 1)
        ]
        for buffer in idle:
            flood(buffer, each)
        clock.advance(5)
        flood(busy, 400)
        assert len(drain(busy)) == 400
        for buffer in idle:
            buffer.flush()
        dropped = sum(assert_balanced(buffer).dropped["disk_full"].entries for buffer in idle)
        assert dropped > 0
        assert dropped + sum(len(drain(buffer)) for buffer in idle) == idlers * each


def test_a_segment_that_is_evicted_during_an_append_loses_only_its_old_entries(
    open_buffer, tmp_path, monkeypatch
):
    buffer = open_buffer()
    fill(buffer, range(5))
    buffer.flush()
    (path,) = data_files(tmp_path / "buffer")

    def evict():
        race.on = False
        path.with_suffix(".evicted").touch()
        path.unlink()

    race = Fault(monkeypatch, (datafile, "write_blocks"), instead=evict)
    fill(buffer, range(5, 8))
    assert buffer.close().by_reason["disk_full"].entries == 5
    assert recover(tmp_path / "buffer")[0] == [5, 6, 7]


def test_a_forked_child_starts_empty_and_leaves_the_parent_alone(open_buffer, tmp_path):
    buffer = open_buffer(**SMALL)
    fill(buffer, range(200))
    lease = buffer.lease(5)

    def work():
        assert len(buffer) == 0 and buffer.pop() is None
        assert lease.ack() == 0
        fill(buffer, range(200, 400))
        assert assert_balanced(buffer).pushed == 200
        buffer.close()
        gc.collect()

    in_child(work)
    assert lease.release() == 5
    buffer.close()
    assert recover(tmp_path / "buffer")[0] == list(range(400))


def test_a_child_that_exits_normally_writes_nothing_of_the_parents(tmp_path):
    source = """
        IMPORTS
        buffer = RetryBuffer(directory, sync_interval=None)
        fill(buffer, range(5))
        buffer.flush()
        fill(buffer, range(5, 10))
        if not (child := os.fork()):
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert buffer.pop("oldest_first") == payload(0)
    """
    run_quietly(tmp_path, source)
    assert recover(tmp_path / "buffer")[0] == list(range(1, 10))


def test_a_child_does_not_keep_the_lock_of_a_parent_that_was_killed(tmp_path, start):
    def work():
        buffer = producer(tmp_path / "buffer", range(10))
        (tmp_path / "pid").write_text(str(Child(lambda: ((tmp_path / "up").touch(), time.sleep(60))).pid))
        return buffer

    start(work).kill()
    try:
        eventually((tmp_path / "up").exists)
        assert recover(tmp_path / "buffer")[0] == list(range(10))
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


@pytest.mark.skipif(not psutil.LINUX, reason="needs /proc")
@pytest.mark.parametrize("generations", [0, 1])
def test_a_fork_in_the_middle_of_io_inherits_no_open_or_mapped_segment(tmp_path, generations):
    buffer = RetryBuffer(tmp_path / "buffer", **SMALL)

    def check():
        held = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
        with open("/proc/self/maps") as maps:
            assert ".mdb" not in " ".join(held) + maps.read()
        assert buffer.push(b"x").id and buffer.pop() == b"x"

    def fork_while_busy():
        stop = threading.Event()

        def churn():
            while not stop.is_set():
                flood(buffer, 60)
                drain(buffer)

        thread = threading.Thread(target=churn)
        thread.start()
        try:
            for _ in range(25):
                in_child(check)
        finally:
            stop.set()
            thread.join()

    with buffer:
        in_child(fork_while_busy) if generations else fork_while_busy()


def test_ids_differ_between_parent_and_child(tmp_path):
    with RetryBuffer(tmp_path / "buffer", clock=FakeClock()) as buffer:
        in_child(lambda: (tmp_path / "id").write_text(buffer.push(b"x").id))
        assert buffer.push(b"x").id != (tmp_path / "id").read_text()


def test_a_fork_while_another_thread_reads_a_lease_leaves_the_child_able_to_read_one(tmp_path):
    source = """
        import threading
        IMPORTS
        from spillq.testing import FakeClock
        inside, forked = threading.Event(), threading.Event()
        class SlowClock(FakeClock):
            def time(self):
                if threading.current_thread().name == "reader":
                    inside.set()
                    forked.wait()
                return super().time()
        buffer = RetryBuffer.in_memory(clock=SlowClock())
        fill(buffer, [1])
        lease = buffer.lease()
        threading.Thread(target=lambda: lease.entries, name="reader").start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(10)
            fill(buffer, [2])
            os._exit(len(buffer.lease().entries) != 1)
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
        buffer.pop(), lease.ack()
    """
    run_quietly(tmp_path, source)
