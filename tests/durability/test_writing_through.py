"""With `sync_interval=0`, a call that returns is durable, and otherwise it raises."""

import errno
import logging
import os
import signal
import subprocess

import pytest

from spillq import Forwarder, RetryBuffer, StoreError
from spillq._storage.lmdb import datafile
from spillq.logging import BufferHandler
from tests.durability.faults import Fault
from tests.durability.harness import SMALL, Child, die, fill, numbers, payload, recover, write_program
from tests.redis.conftest import server, start_server  # noqa: F401 - fixtures
from tests.support import assert_balanced, drain


@pytest.fixture
def read_only(monkeypatch):
    writes = (datafile, "write_blocks"), (os, "write"), (os, "pwrite"), (os, "rename"), (os, "mkdir")
    fault = Fault(monkeypatch, *writes, code=errno.EROFS)
    fault.on = False
    return fault


@pytest.mark.parametrize("fault", ["full", "out of inodes", "read-only"])
@pytest.mark.parametrize("fraction", [0.5, None])
def test_each_push_that_returned_is_found_after_a_kill(mount, tmp_path, read_only, fault, fraction):
    volume = mount("4m", "nr_inodes=64")
    returned, told = os.pipe()

    def work():
        buffer = RetryBuffer(tmp_path / "buffer", sync_interval=0, max_disk_fraction=fraction, **SMALL)
        fill(buffer, range(5))
        read_only.on = fault == "read-only"
        volume.use_up_inodes() if fault == "out of inodes" else fault == "full" and volume.fill()
        count = 5
        with pytest.raises(StoreError, match="could not be made durable"):
            for count in range(5, 500):
                buffer.push(payload(count))
        assert (len(buffer), assert_balanced(buffer).dropped_entries) == (count, 0)
        read_only.on = False
        os.write(told, b"%d" % count)
        die()

    assert Child(work).wait() == -signal.SIGKILL
    volume.free()
    assert recover(tmp_path / "buffer")[0] == list(range(int(os.read(returned, 20))))
    os.close(returned), os.close(told)


def test_a_push_raises_while_redis_is_down(server):  # noqa: F811
    with RetryBuffer(store=server.url, sync_interval=0) as buffer:
        server.kill()
        with pytest.raises(StoreError, match="could not be made durable"):
            buffer.push(b"refused")
        assert buffer.offer(b"kept").id
        assert drain(buffer) == [b"kept"]


def test_a_push_that_raised_can_be_repeated_and_an_offer_stays_in_memory(open_buffer, read_only, tmp_path):
    buffer = open_buffer(sync_interval=0)
    read_only.on = True
    with pytest.raises(StoreError, match="Read-only"):
        buffer.push(payload(0), key="once")
    with pytest.raises(StoreError) as caught:
        buffer.push_many([payload(1), payload(2)])
    assert caught.value.accepted == len(buffer) == 0
    assert buffer.offer(payload(3)).id
    stats = assert_balanced(buffer)
    assert (stats.pushed, stats.refused, stats.dropped_entries) == (1, 3, 0)
    read_only.on = False
    assert not buffer.push(payload(4), key="once").duplicate
    buffer.close()
    assert recover(tmp_path / "buffer")[0] == [3, 4]


def test_a_batch_says_how_much_of_it_is_durable(mount, open_buffer, tmp_path):
    mount("2m")
    buffer = open_buffer(sync_interval=0, max_disk_fraction=None)
    with pytest.raises(StoreError) as caught:
        buffer.push_many(map(payload, range(5000)))
    assert not buffer.close()
    assert recover(tmp_path / "buffer")[0] == list(range(caught.value.accepted)) != []


@pytest.mark.parametrize(
    "settle",
    [
        lambda buffer, lease: lease.ack(),
        lambda buffer, lease: lease.fail("busy"),
        lambda buffer, lease: lease.dead_letter("refused"),
        lambda buffer, lease: lease.release() and buffer.discard(lease.entries[0].id),
    ],
)
def test_a_settling_that_is_not_durable_raises(open_buffer, read_only, settle):
    buffer = open_buffer(sync_interval=0)
    fill(buffer, range(3))
    lease = buffer.lease(1)
    read_only.on = True
    with pytest.raises(StoreError, match="could not be made durable"):
        settle(buffer, lease)
    assert lease.unsettled == 0
    assert numbers(drain(buffer))[-2:] == [1, 2]
    read_only.on = False


def test_settling_after_a_close_does_nothing(open_buffer):
    buffer = open_buffer(sync_interval=0)
    fill(buffer, [0])
    lease = buffer.lease(1)
    buffer.close()
    assert (lease.fail("busy"), lease.dead_letter("refused"), lease.ack(), lease.release()) == (0, 0, 0, 0)


def test_a_forwarder_and_a_handler_go_on_from_memory(open_buffer, read_only, caplog):
    buffer, sent = open_buffer(sync_interval=0), []
    fill(buffer, [0])
    read_only.on = True
    BufferHandler(buffer).handle(logging.makeLogRecord({"name": "app", "msg": "kept"}))
    with Forwarder(buffer, lambda batch: sent.extend(batch.payloads), batch_entries=1) as forwarder:
        assert forwarder.drain(20)
    assert (sent[0], sent[1]["message"], len(sent)) == (payload(0), "kept", 2)
    assert "unexpected" not in caplog.text
    read_only.on = False


def test_what_a_late_exit_hook_pushes_to_a_failing_disk_is_counted(tmp_path):
    source = """
        import atexit, logging
        atexit.register(lambda: buffer.push(b"late"))
        IMPORTS
        from spillq._storage.lmdb import datafile
        logging.disable()
        buffer = RetryBuffer(directory, on_drop=lambda drop: print(drop.entries))
        datafile.write_blocks = None
        fill(buffer, range(5))
        held = buffer.lease(2)
    """
    done = subprocess.run(write_program(tmp_path, source), capture_output=True, text=True, check=True)
    assert (sum(map(int, done.stdout.split())), done.stderr) == (6, "")
