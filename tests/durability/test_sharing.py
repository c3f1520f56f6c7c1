"""One limit for several processes, lanes or hosts."""

import errno
import fcntl
import os
import stat
import threading
from contextlib import ExitStack, nullcontext

import pytest

from spillq import BufferFull, RetryBuffer, StoreError
from tests.durability.faults import Fault
from tests.durability.harness import Child, die, fill, in_child, numbers, recover
from tests.redis.conftest import server, start_server  # noqa: F401 - fixtures
from tests.support import allocated_bytes, assert_balanced, drain, eventually, noise, number_of

MIB = 1 << 20


@pytest.mark.parametrize("where", ["one lane", "a lane each", "redis"])
def test_processes_never_count_on_the_same_room(tmp_path, request, where):
    place = (
        {"store": request.getfixturevalue("server").url}
        if where == "redis"
        else {"directory": tmp_path / "b"}
    )
    lanes = [f"lane{index}" if where == "a lane each" else "default" for index in range(4)]
    settings = {**place, "when_full": "raise", "max_disk_bytes": "16MiB", "disk_limit_scope": "directory"}

    def work(index):
        buffer, accepted = RetryBuffer(name=lanes[index], **settings), []
        (tmp_path / f"{index}.open").touch()
        eventually(lambda: len(list(tmp_path.glob("*.open"))) == 4)
        with pytest.raises(BufferFull):
            for number in range(index, 400_000, 4):
                buffer.push(noise(number, 1000))
                accepted.append(str(number))
        (tmp_path / f"{index}.accepted").write_text(" ".join(accepted))
        buffer.close()

    assert [child.wait() for child in [Child(work, index) for index in range(4)]] == [0] * 4
    assert allocated_bytes(tmp_path / "b") <= 16 * MIB
    accepted = [int(word) for path in tmp_path.glob("*.accepted") for word in path.read_text().split()]
    found = []
    for lane in set(lanes):
        with RetryBuffer(name=lane, **place) as buffer:
            found += map(number_of, drain(buffer))
    assert sorted(found) == sorted(accepted)
    assert len(found) * 1000 > 12 * MIB


def test_a_reservation_counts_where_blocks_cannot_be_allocated(open_buffer, monkeypatch):
    Fault(monkeypatch, (os, "posix_fallocate"), code=errno.EOPNOTSUPP)
    settings = {"when_full": "raise", "max_disk_bytes": "4MiB", "sync_interval": None}
    first, second = open_buffer(**settings), open_buffer(**settings)
    first.push_many([bytes(1000)] * 1500)
    with pytest.raises(BufferFull):
        second.push_many([bytes(1000)] * 1500)


def test_pushes_that_may_not_be_dropped_go_on_in_memory_while_redis_is_silent(server):  # noqa: F811
    server.freeze()
    with RetryBuffer(store=f"{server.url}?timeout=1", when_full="raise") as buffer:
        eventually(lambda: buffer.stats().store_error)
        fill(buffer, range(10))
        server.thaw()
    assert assert_balanced(buffer).handed_over == 10


def test_the_room_that_a_killed_process_had_reserved_comes_back(open_buffer, tmp_path):
    settings = {"when_full": "raise", "max_disk_bytes": "4MiB", "sync_interval": None}
    survivor = open_buffer(**settings)
    Child(
        lambda: RetryBuffer(tmp_path / "buffer", **settings).push_many([bytes(1000)] * 2000) and die()
    ).wait()
    survivor.push_many([bytes(1000)] * 2000)


@pytest.mark.parametrize("memory", ["64KiB", "16MiB"])
def test_a_process_that_only_produces_feeds_one_that_consumes(open_buffer, clock, memory):
    settings = {"when_full": "block", "max_disk_bytes": "1MiB", "max_memory_bytes": memory, "clock": clock}
    producer, consumer = open_buffer(**settings), open_buffer(**settings)
    payloads, received = [noise(number, 1000) for number in range(4000)], []

    def produce():
        producer.push_many(payloads, wait=1e8)
        producer.close()

    def consume():
        clock.advance(0.3)
        received.extend(drain(consumer))
        return len(received) >= len(payloads)

    threading.Thread(target=produce, daemon=True).start()
    eventually(consume)
    assert received == payloads
    assert assert_balanced(producer).handed_over > 3000


@pytest.mark.parametrize("limit", [{}, {"max_age": 8}, {"max_entries": 10}, {"sync_interval": None}])
def test_a_trickle_reaches_the_consumer_before_any_limit_drops_it(open_buffer, clock, limit):
    producer, consumer = open_buffer(clock=clock, **limit), open_buffer(clock=clock, **limit)
    received = drain(consumer)
    fill(producer, range(5))
    for _ in range(40):
        clock.advance(1)
        eventually(lambda: clock.waiting == 2)
        received += drain(consumer)
    assert numbers(received) == list(range(5))


def test_a_producer_that_begins_to_consume_gets_back_what_nobody_took(open_buffer, clock):
    idle, producer = (
        open_buffer(clock=(own_clock := type(clock)())),
        open_buffer(max_disk_bytes="2MiB", clock=clock),
    )
    idle.pop()
    own_clock.advance(1)
    fill(producer, range(300))
    producer.sync()
    eventually(lambda: clock.advance(1) or producer.stats().handed_over == 300)
    fill(producer, range(300, 310))
    assert numbers(drain(producer)) == list(range(310))
    assert_balanced(producer)


def test_the_cost_of_one_limit_grows_with_the_lanes_and_not_with_their_square(tmp_path, clock, monkeypatch):
    looks = Fault(monkeypatch, (os, "listdir"), instead=lambda: None)

    def looks_for_each(lanes):
        before = looks.hits
        with ExitStack() as stack:
            options = {"disk_limit_scope": "directory", "clock": clock}
            buffers = [
                stack.enter_context(RetryBuffer(tmp_path / str(lanes), name=str(name), **options))
                for name in range(lanes)
            ]
            for _ in range(3):
                clock.advance(1)
                for buffer in buffers:
                    buffer.push(b"entry")
                    buffer.sync()
        return (looks.hits - before) / lanes

    assert looks_for_each(80) < 1.5 * looks_for_each(10)


def test_two_hosts_do_not_take_each_others_runs(tmp_path, monkeypatch):
    real_flock = fcntl.flock

    def flock_of_another_host(descriptor, operation):
        """NFS passes on the locks on files, and keeps those on directories to itself."""
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            real_flock(descriptor, operation)

    def on_another_host(expected):
        monkeypatch.setattr(fcntl, "flock", flock_of_another_host)
        assert recover(tmp_path)[0] == expected

    with RetryBuffer(tmp_path) as earlier:
        fill(earlier, range(5))
    with RetryBuffer(tmp_path) as buffer:
        fill(buffer, range(5, 10))
        buffer.flush()
        in_child(on_another_host, [])
    in_child(on_another_host, list(range(10)))


@pytest.mark.parametrize(
    ("mounted", "cause"),
    [
        ("nfs server:/export rw,vers=3,nolock,addr=127.0.0.1", "nolock"),
        ("nfs4 server:/export rw,local_lock=flock", "local_lock=flock"),
        ("fuse.sshfs server:/export rw,user_id=0", "fuse.sshfs"),
        ("nfs4 server:/export rw,local_lock=none", None),
    ],
)
def test_a_mount_whose_locks_stay_on_one_host_is_refused(tmp_path, monkeypatch, mounted, cause):
    device = tmp_path.stat().st_dev
    (table := tmp_path / "mounts").write_text(
        f"36 35 {os.major(device)}:{os.minor(device)} / /mnt rw - {mounted}\n"
    )
    monkeypatch.setattr("spillq._platform.mounts._MOUNTS", table)
    with pytest.raises(StoreError, match=f"other hosts do not see .{cause}") if cause else nullcontext():
        RetryBuffer(tmp_path / "buffer").close()
