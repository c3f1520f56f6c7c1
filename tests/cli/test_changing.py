"""The commands that change a store."""

import os
import re
import time

import pytest

from spillq._inspect import inspect
from spillq.testing import FakeClock
from tests.cli.support import records, snapshot, spillq
from tests.durability import faults
from tests.support import drain, noise

PAYLOADS = [noise(number, 1000) for number in range(1500)]


@pytest.fixture(params=[False, True], ids=["plain", "encrypted"])
def key(request, tmp_path, monkeypatch):
    if request.param:
        monkeypatch.setenv("SPILLQ_ENCRYPTION_KEY_FILE", str(tmp_path / "key"))


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped": flip,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_verify_finds_damage_and_repair_keeps_all_the_rest(open_buffer, data, key, damage):
    with open_buffer(max_disk_bytes="8MiB") as buffer:
        buffer.push_many(PAYLOADS)
        buffer.sync()
        buffer.lease(5).ack()
    assert "1,495 entries intact, no damage" in spillq("verify", data).stdout
    victim = min(data.rglob("*.mdb"))
    DAMAGE[damage](victim)
    before = snapshot(data)

    (found,) = records("verify", data, "--json", code=1)[0]["damage"]
    assert found["file"] == str(victim) and 0 < found["lost_entries"] < 600
    survivors = 1495 - found["lost_entries"]
    assert len(records("dump", data, code=1)) == survivors
    assert snapshot(data) == before

    assert "Repaired" in spillq("verify", data, "--repair").stdout
    spillq("verify", data)
    assert inspect(data).lane().entries == survivors
    buffer = open_buffer()
    left = drain(buffer)
    assert len(left) == survivors and left == sorted(set(left) & set(PAYLOADS[5:]))
    assert not buffer.stats().dropped_entries


def test_damaged_marks_are_reported_and_repaired_without_loss(open_buffer, data):
    with open_buffer() as buffer:
        buffer.push_many([b"a", b"b"])
        buffer.flush()
        buffer.pop()
    faults.flip(next(data.rglob("*.sealed")), 30)
    assert "will repeat" in spillq("verify", data, code=1).stdout
    spillq("verify", data, "--repair")
    assert drain(open_buffer()) == [b"a", b"b"]


def test_purge_removes_just_the_old_entries(open_buffer, data, key):
    clock = FakeClock(time.time() - 3 * 86_400)
    with open_buffer(clock=clock, max_disk_bytes="8MiB") as buffer:
        buffer.push_many(PAYLOADS[:1000])
        buffer.lease(1).dead_letter("bad")
        clock.advance(2.5 * 86_400)
        buffer.push_many(PAYLOADS[1000:])
        buffer.lease(ids=[buffer.push(b"tried").id]).fail("busy", retry_after=0)
    before = snapshot(data)
    assert "Would purge 999 entries" in spillq("purge", data, "--older-than", "1d", "--dry-run").stdout
    assert snapshot(data) == before
    assert records("purge", data, "--older-than", "1d", "--json")[0]["purged"] == 999
    buffer = open_buffer()
    assert [entry.attempts for entry in buffer.entries()][-2:] == [0, 1]
    assert drain(buffer) == [*PAYLOADS[1000:], b"tried"]
    assert len(buffer.dead_letters) == 1 and not buffer.stats().dropped_entries


def test_purge_keeps_entries_from_a_clock_that_was_never_set(open_buffer, data):
    with open_buffer(clock=FakeClock(5000.0)) as buffer:
        buffer.push(b"just after boot")
    assert "Purged 0 entries" in spillq("purge", data, "--older-than", "1d").stdout


def test_a_purge_that_matches_nothing_changes_nothing(open_buffer, data):
    for number in range(8):  # enough for the next buffer to merge them
        with open_buffer() as buffer:
            buffer.push(b"%d" % number)
    next(data.rglob("*.mdb")).unlink()
    before = snapshot(data)
    assert "Purged 0 entries" in spillq("purge", data, "--older-than", "100d").stdout
    assert snapshot(data) == before


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"junk")])
def test_a_purge_that_meets_damage_says_so_and_fails(open_buffer, data, harm):
    clock = FakeClock(time.time() - 3 * 86_400)
    with open_buffer(clock=clock) as buffer:
        buffer.push(b"old")
        clock.advance(2.5 * 86_400)
        buffer.push(b"young")
    harm(next(data.rglob("*.mdb")))
    assert re.search("corrupt|damaged", spillq("purge", data, "--older-than", "1d", code=1).stderr)


def test_dead_letters_are_listed_requeued_and_purged(open_buffer, data, key):
    with open_buffer() as buffer:
        ids = buffer.push_many([b"a", b"b", b"c", b"d"]).ids
        buffer.lease().dead_letter("no such field", status=400)
    assert "no such field (400)" in spillq("dead", "list", data).stdout
    assert "Showing 1 of 4" in spillq("dead", "list", data, "-n", 1).stdout
    assert [letter["id"] for letter in records("dead", "list", data, "--json")] == ids
    assert records("dead", "purge", data, ids[0], "--json")[0]["purged"] == 1
    assert "matched no dead letter" in spillq("dead", "requeue", data, ids[0], ids[2], code=1).stderr
    assert "Requeued 2 dead letters" in spillq("dead", "requeue", data).stdout
    assert inspect(data).lane().disk_limit_bytes in (None, 1 << 30)
    assert drain(open_buffer()) == [b"c", b"b", b"d"]


CHANGES = ["dead requeue", "dead purge", "purge --older-than 0s", "verify --repair", "replay --url {url}"]


@pytest.mark.parametrize("command", CHANGES)
def test_a_command_refuses_what_a_live_process_holds_and_names_it(open_buffer, data, receiver, command):
    buffer = open_buffer()
    buffer.push_many([b"a", b"b"])
    buffer.lease(1).dead_letter("bad")
    buffer.sync()
    assert f"{os.getpid()}@" in spillq(*command.format(url=receiver.url).split(), data, code=3).stderr
    assert (len(buffer), len(buffer.dead_letters), receiver.lines) == (1, 1, [])


def test_a_commands_own_limits_never_cost_the_owner_data(open_buffer, data, receiver, monkeypatch):
    large = bytes(17 << 20)  # over the default memory limit
    with open_buffer(clock=FakeClock(time.time() - 3600), max_memory_bytes="32MiB") as buffer:
        buffer.push_many([large, *PAYLOADS])
        buffer.lease(1).dead_letter("bad")
    for name, value in {"MAX_DISK_BYTES": "1MiB", "MAX_AGE": "1s", "MAX_ENTRIES": "1"}.items():
        monkeypatch.setenv(f"SPILLQ_{name}", value)
    spillq("dead", "requeue", data)
    receiver.status_for = lambda body: 503
    spillq("replay", data, "--url", receiver.url, "--body", "raw", "--wait", "0", code=4)
    assert inspect(data).lane().entries == 1501


def test_replay_delivers_a_stranded_backlog_of_one_lane(open_buffer, data, receiver, key):
    for name in ("logs", "other"):
        with open_buffer(name=name) as buffer:
            buffer.push_many([b"%d" % number for number in range(2000)])
    assert "choose one with --lane" in spillq("replay", data, "--url", receiver.url, code=2).stderr
    result = spillq("replay", data, "--url", receiver.url, "--lane", "logs", "-H", "X-Token: a:b")
    assert "Delivered 2,000 entries" in result.stdout
    assert receiver.lines == [b"%d" % number for number in range(2000)]
    assert receiver.headers[0]["x-token"] == "a:b"
    assert [lane.entries for lane in inspect(data).lanes] == [0, 2000]


def test_a_command_refuses_to_leave_files_that_the_lanes_user_could_not_read(open_buffer, data, monkeypatch):
    open_buffer().close()
    monkeypatch.setattr(os, "geteuid", lambda: data.stat().st_uid + 1)
    assert "sudo -u" in spillq("dead", "requeue", data, code=2).stderr
