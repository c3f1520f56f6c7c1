"""The receiver hears of each loss once, whichever process had it."""

import os
import signal
import subprocess
import sys

import pytest

from spillq import Forwarder, Rejected, RetryBuffer, Totals, Unavailable
from spillq.store import LmdbStore
from spillq.testing import ScriptedSender, let_time_pass
from tests.support import eventually


def hear(buffer):
    """Deliver the backlog and one more entry. Return what each batch said was lost, if anything."""
    heard = []
    with Forwarder(buffer, lambda batch: heard.append(batch.lost), linger=0) as forwarder:
        buffer.push(b"new")
        assert forwarder.drain(10)
    return [lost for lost in heard if lost]


def lose(buffer, count):
    """With `max_entries=10`."""
    for _ in range(10 - len(buffer) + count):
        buffer.push(b"12345", events=2)


def lost(count):
    return Totals(count, 2 * count, 5 * count)


def files_in(tmp_path):
    return [path for path in (tmp_path / "buffer/default").rglob("*") if path.is_file()]


def test_losses_with_no_forwarder_are_told_after_a_restart_and_only_once(open_buffer, tmp_path):
    with open_buffer(max_entries=10) as buffer:
        lose(buffer, 3)
    for expected in ([lost(3)], []):
        with open_buffer() as buffer:
            assert hear(buffer) == expected
    assert not files_in(tmp_path)


def test_a_dead_letter_is_told_after_its_run_has_gone(open_buffer):
    with open_buffer() as buffer, Forwarder(buffer, ScriptedSender(Rejected("no"))) as forwarder:
        buffer.push(b"12345", events=2)
        assert forwarder.drain(10)
        buffer.dead_letters.purge()
    assert hear(open_buffer()) == [lost(1)]


def test_a_second_forwarder_does_not_tell_it_again(clock):
    with RetryBuffer.in_memory(clock=clock, max_entries=10) as buffer:
        lose(buffer, 3)
        buffer.pop()
        assert (hear(buffer), hear(buffer)) == ([lost(3)], [])


def test_restarts_in_an_outage_add_up_and_leave_no_more_files(open_buffer, clock, tmp_path):
    descriptors = len(os.listdir("/dev/fd"))
    for number in range(1, 13):  # enough for runs to be merged
        with open_buffer(clock=clock, max_entries=10 * number) as buffer:
            with Forwarder(buffer, ScriptedSender(then=Unavailable()), linger=0) as forwarder:
                let_time_pass(forwarder, 0)  # or the oldest may be leased, and so safe from the limit
                buffer.push_many([b"12345"] * 11)
                let_time_pass(forwarder, "2s")
            assert buffer.stats().dropped_entries == 1
    assert list(tmp_path.glob("buffer/default/*-merged"))
    assert len(list(tmp_path.glob("buffer/default/*.lost"))) == 1
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert hear(open_buffer()) == [Totals(12, 12, 60)]


def test_what_closing_drops_is_told(open_buffer):
    buffer = open_buffer(max_disk_bytes="1MiB", sync_interval=None)
    buffer.push_many([os.urandom(1000) for _ in range(2000)])
    dropped = buffer.close().entries
    assert dropped
    assert [it.entries for it in hear(open_buffer())] == [dropped]


def test_a_live_producer_s_losses_are_told_by_one_of_its_neighbours(open_buffer, clock, forward):
    heard = []
    consumers = [open_buffer(clock=clock) for _ in range(2)]
    forwarders = [forward(buffer, lambda batch: heard.append(batch.lost.entries)) for buffer in consumers]
    producer = open_buffer(max_entries=10)
    lose(producer, 3)
    producer.sync()

    def deliver():
        clock.advance(1)
        for forwarder in forwarders:
            forwarder.buffer.push(b"new")
            assert forwarder.drain(10)
        return sum(heard)

    eventually(deliver)
    producer.close()
    assert deliver() == 3
    for buffer in consumers:
        buffer.close()
    assert hear(open_buffer()) == []


def test_a_neighbour_leaves_alone_what_a_forwarder_is_trying_to_tell(open_buffer, clock):
    first, second, heard = open_buffer(clock=clock, max_entries=10), open_buffer(), []

    def send(batch):
        if batch.payloads[0] != b"new":
            raise Unavailable
        heard.append(batch.lost)

    with Forwarder(first, send) as forwarder:
        lose(first, 3)
        let_time_pass(forwarder, "2s")
        first.sync()
        with Forwarder(second, send) as neighbour:
            assert neighbour.submit(b"new").result(10)
    assert heard == [Totals()]
    first.close()
    second.close()
    assert hear(open_buffer()) == [lost(3)]


def test_a_store_that_keeps_no_tally_tells_the_losses_of_this_process(tmp_path):
    class Plain(LmdbStore):
        def connect(self, lane):
            session = super().connect(lane)
            del session.tally
            return session

    with RetryBuffer(store=Plain(tmp_path), max_entries=10) as buffer:
        lose(buffer, 3)
        buffer.sync()
        buffer.pop()
        assert hear(buffer) == [lost(3)]


ENDINGS = {
    "exit": ("", 0),
    "sigterm": ("os.kill(os.getpid(), 15); time.sleep(30)", -signal.SIGTERM),
    "kill": ("buffer.sync(); os.kill(os.getpid(), 9)", -signal.SIGKILL),
}


def run(tmp_path, program, ending, first=""):
    code, status = ENDINGS[ending]
    source = f"{first}\nimport os, time\nfrom spillq import *\n{program}\n{code}"
    done = subprocess.run([sys.executable, "-c", source], cwd=tmp_path, capture_output=True, timeout=60)
    assert done.returncode == status, done.stderr


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_that_ends_leaves_what_it_has_not_told(tmp_path, open_buffer, ending):
    program = """
buffer = RetryBuffer("buffer", max_entries=10)
for _ in range(15): buffer.push(b"told")
buffer.sync()
forwarder = Forwarder(buffer, lambda batch: None)
forwarder.drain()
forwarder.pause()
for _ in range(13): buffer.push(b"12345", events=2)
"""
    run(tmp_path, program, ending)
    assert hear(open_buffer()) == [lost(3)]


def test_a_kill_hides_no_loss_when_writing_through(tmp_path, open_buffer):
    program = """
buffer = RetryBuffer("buffer", max_entries=10, sync_interval=0)
for _ in range(13): buffer.push(b"12345", events=2)
os.kill(os.getpid(), 9)
"""
    run(tmp_path, program, "kill")
    assert hear(open_buffer()) == [lost(3)]


def test_what_a_late_exit_hook_loses_is_told(tmp_path, open_buffer):
    program = """
def late():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    for _ in range(3): buffer.push(b"12345", events=2)
buffer = RetryBuffer("buffer")
buffer.push(b"kept")
"""
    run(tmp_path, program, "exit", first="import atexit, resource; atexit.register(lambda: late())")
    assert hear(open_buffer()) == [lost(3)]


@pytest.mark.parametrize("ending", ["exit", "sigterm"])
def test_what_the_end_of_a_process_drops_is_told(tmp_path, open_buffer, ending):
    program = """
import resource
buffer = RetryBuffer("buffer", sync_interval=None)
for _ in range(3): buffer.push(b"12345", events=2)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # no file can take a byte
"""
    run(tmp_path, program, ending)
    assert hear(open_buffer()) == [lost(3)]
