"""Small commits go to a journal, which is as safe as an LMDB segment, and becomes one."""

import os
import shutil
import signal

import pytest

from bench.payloads import payloads
from spillq import EncryptionKeyError, RetryBuffer, StoreError, inspect
from spillq.testing import FakeClock
from tests.cli.support import spillq
from tests.durability.faults import DAMAGE, Fault, damage, flip
from tests.durability.harness import Child, data_files, die, fill, in_child, numbers, payload, recover
from tests.support import allocated_bytes, assert_balanced, drain, eventually, noise

ACKED, COUNT = 3, 40
PENDING = list(range(ACKED, COUNT))


def leave_a_journal(directory, **settings):
    def work():
        buffer = RetryBuffer(directory, sync_interval=0, **settings)
        fill(buffer, range(COUNT))
        buffer.lease(ACKED).ack()
        die()

    assert Child(work).wait() == -signal.SIGKILL
    (path,) = data_files(directory)
    assert path.suffix == ".journal"
    return path


def suffixes(directory):
    return [path.suffix for path in data_files(directory)]


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    leave_a_journal(directory := tmp_path_factory.mktemp("healthy"))
    return directory


@pytest.fixture
def store(healthy, tmp_path):
    return shutil.copytree(healthy, tmp_path / "buffer")


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_journal_costs_at_most_itself_and_the_loss_is_counted(store, kind):
    damage(data_files(store)[0], kind)

    def check():
        live, _, stats = recover(store)
        assert live == sorted(set(live) & set(PENDING))
        assert stats.dropped["corrupt"].entries == stats.dropped_entries == len(PENDING) - len(live)
        assert recover(store)[2].recovered == 0

    in_child(check)


def test_one_flipped_bit_costs_one_commit(store):
    (path,) = data_files(store)
    flip(path, path.read_bytes().index(payload(20)) + 10)
    assert spillq("verify", store, code=1).stdout
    live, _, stats = recover(store)
    assert (live, stats.dropped["corrupt"].entries) == ([it for it in PENDING if it != 20], 1)


def test_a_payload_that_holds_a_journal_is_not_read_as_one(healthy, tmp_path):
    nested = data_files(healthy)[0].read_bytes()[:3000]

    def work():
        buffer = RetryBuffer(tmp_path, sync_interval=0)
        for data in (b"first", nested, b"last"):
            buffer.push(data)
        die()

    Child(work).wait()
    (path,) = data_files(tmp_path)
    flip(path, path.read_bytes().index(nested) - 1)
    with RetryBuffer(tmp_path) as buffer:
        assert drain(buffer) == [b"first", b"last"]


def test_the_tools_read_a_journal_where_it_lies(store):
    assert inspect(store).lanes[0].entries == len(PENDING)
    assert len(spillq("dump", store).stdout.splitlines()) == len(PENDING)
    spillq("verify", store)
    assert suffixes(store) == [".journal"]


def test_a_journal_is_encrypted(tmp_path):
    key = tmp_path / "key"
    path = leave_a_journal(tmp_path / "buffer", encryption_key_file=key)
    assert not any(payload(number)[:24] in path.read_bytes() for number in range(COUNT))
    with pytest.raises(EncryptionKeyError):
        RetryBuffer(tmp_path / "buffer")
    assert recover(tmp_path / "buffer", encryption_key_file=key)[0] == PENDING


def test_the_next_owner_folds_a_journal_into_lmdb(store, clock):
    with RetryBuffer(store, clock=clock):
        eventually(lambda: clock.advance(1) or suffixes(store) == [".mdb"])
    assert recover(store)[0] == PENDING


def test_a_fold_that_fails_leaves_the_journal_as_it_is(mount, tmp_path):
    volume = mount("4m")
    with RetryBuffer(tmp_path / "buffer", sync_interval=0, max_disk_fraction=None) as buffer:
        fill(buffer, range(COUNT))
        volume.fill()
        assert not buffer.close()
    assert suffixes(tmp_path / "buffer") == [".journal"]
    assert recover(tmp_path / "buffer")[0] == list(range(COUNT))


def test_a_push_whose_sync_failed_does_not_come_back_after_a_kill(tmp_path):
    def work():
        buffer = RetryBuffer(tmp_path, sync_interval=0)
        fill(buffer, range(5))
        Fault(pytest.MonkeyPatch(), (os, "fdatasync"), (os, "rename"), (os, "mkdir"))
        with pytest.raises(StoreError):
            fill(buffer, [5])
        die()

    assert Child(work).wait() == -signal.SIGKILL
    assert recover(tmp_path)[0] == list(range(5))


@pytest.mark.parametrize("kind", ["cut to half", "garbage", "missing"])
def test_entries_in_memory_outlive_damage_to_their_journal(tmp_path, kind):
    with RetryBuffer(tmp_path, sync_interval=0) as buffer:
        fill(buffer, range(20))
        damage(data_files(tmp_path)[0], kind)
        fill(buffer, range(20, 30))
    live, _, stats = recover(tmp_path)
    assert live[-10:] == list(range(20, 30))
    assert len(live) + stats.dropped_entries + buffer.stats().dropped_entries == 30


@pytest.mark.parametrize("log", ["q", "d"], ids=["entries", "dead letters"])
def test_a_journal_that_a_neighbour_has_evicted_is_no_failure(open_buffer, tmp_path, clock, log):
    buffer = open_buffer(sync_interval=0, clock=clock)
    fill(buffer, range(5))
    buffer.lease(1).dead_letter("refused")
    (path,) = tmp_path.rglob(f"{log}*.journal")
    path.with_suffix(".evicted").touch()
    path.unlink()
    assert buffer.lease(1).dead_letter("refused") == 1
    fill(buffer, [5])
    assert buffer.stats().store_error is None
    buffer.close()
    assert recover(tmp_path / "buffer")[:2] == ([2, 3, 4, 5], [1] if log == "d" else [0, 1])


def test_journals_count_against_the_disk_limit(open_buffer, tmp_path):
    buffer = open_buffer(sync_interval=0, max_memory_bytes="64KiB", max_disk_bytes="1MiB")
    for number in range(500):
        buffer.push(noise(number, 3000))
        assert number % 5 or allocated_bytes(tmp_path) <= 1 << 20
    stats = assert_balanced(buffer)
    assert stats.disk_entries > 180
    assert drain(buffer) == [noise(number, 3000) for number in range(stats.dropped_entries, 500)]


def test_a_trickle_is_stored_as_compactly_as_a_burst(tmp_path):
    lines = payloads("log", 160, 2500)
    with RetryBuffer(tmp_path / "burst") as buffer:
        buffer.push_many(lines)
    with RetryBuffer(tmp_path / "trickle", clock=(clock := FakeClock()), sync_interval=0) as buffer:
        for line in lines:
            buffer.push(line)
            clock.advance(0.01)
    assert set(suffixes(tmp_path / "trickle")) == {".mdb"}
    assert allocated_bytes(tmp_path / "trickle") < 1.5 * allocated_bytes(tmp_path / "burst")
    with RetryBuffer(tmp_path / "trickle") as buffer:
        assert drain(buffer) == lines


def test_marks_outlast_many_rewrites_in_place(tmp_path):
    def work():
        buffer = RetryBuffer(tmp_path, sync_interval=0)
        buffer.push_many(map(payload, range(600)))
        assert numbers([buffer.pop() for _ in range(500)]) == list(range(500))
        die()

    assert Child(work).wait() == -signal.SIGKILL
    assert recover(tmp_path)[0] == list(range(500, 600))


def test_a_deletion_that_fails_at_its_last_step_leaves_no_label_to_count_as_lost(tmp_path, monkeypatch):
    def unlink(path, real=os.unlink):
        if str(path).endswith(".evicted"):
            raise OSError("not just now")
        real(path)

    with RetryBuffer(tmp_path, sync_interval=0) as buffer:
        fill(buffer, range(3))
        assert len(drain(buffer)) == 3
        monkeypatch.setattr(os, "unlink", unlink)
    monkeypatch.undo()
    assert recover(tmp_path)[2].dropped_entries == 0
