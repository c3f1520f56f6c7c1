"""Leases, dead letters and keys."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from spillq import DropReason, RetryBuffer
from tests.support import assert_balanced, drain, eventually, noise


@pytest.fixture(params=["memory only", "memory", "disk"])
def buffer(request, open_buffer, clock):
    """Holds a to e."""
    buffer = (
        RetryBuffer.in_memory(clock=clock) if request.param == "memory only" else open_buffer(clock=clock)
    )
    buffer.push_many(list("abcde"))
    if request.param == "disk":
        buffer.flush()
    with buffer:
        yield buffer
        assert_balanced(buffer)


def test_leaving_a_block_acks_and_an_exception_releases(buffer):
    with pytest.raises(OSError, match="send"), buffer.lease(2):
        raise OSError("send failed")
    with buffer.lease(2) as lease:
        assert [(entry.payload, entry.attempts) for entry in lease] == [("a", 0), ("b", 0)]
    assert drain(buffer) == list("cde")
    assert not buffer.lease()


def test_parts_are_settled_by_themselves(buffer):
    with buffer.lease() as lease:
        a, b, c, d, _ = lease.entries
        assert lease.release(entries=[d, b.id]) == 2
        assert lease.fail("busy", entries=a) == 1
        assert lease.dead_letter("bad", entries=[c, a]) == 1
        assert lease.unsettled == 1
    assert [(e.payload, e.attempts, e.last_error) for e in buffer.entries()] == [
        ("a", 1, "busy"),
        ("b", 0, None),
        ("d", 0, None),
    ]


def test_a_late_ack_cannot_remove_what_someone_else_holds(buffer, clock):
    slow = buffer.lease(2, expires_after=10)
    clock.advance(10)
    second = buffer.lease(2)
    assert [(entry.payload, entry.attempts) for entry in second] == [("a", 0), ("b", 0)]
    assert slow.ack() == 0
    assert not slow.extend(10)
    second.release()
    assert drain(buffer) == list("abcde")


def test_an_extended_lease_does_not_expire(buffer, clock):
    lease = buffer.lease(expires_after=10)
    clock.advance(9)
    assert lease.extend(10)
    clock.advance(9)
    assert buffer.pop() is None
    assert lease.ack() == 5


def test_a_delayed_entry_is_passed_over_and_then_regains_its_place(buffer, clock):
    buffer.lease(1).fail("later", retry_after="1m")
    assert [(e.payload, e.not_before) for e in buffer.entries("delayed")] == [("a", clock.time() + 60)]
    assert buffer.pop() == "b"
    clock.advance(60)
    assert drain(buffer) == list("acde")


def test_a_lease_on_ids_has_an_owner(buffer):
    ids = [entry.id for entry in buffer.entries()]
    assert buffer.lease(ids=[ids[3], ids[1], "no-such-1", "junk"], owner="replayer").payloads == ["b", "d"]
    assert not buffer.lease(ids=[ids[1]])
    assert [(e.payload, e.owner) for e in buffer.entries("leased")] == [("b", "replayer"), ("d", "replayer")]
    assert buffer.get(ids[1]).state == "leased"
    assert not buffer.discard(ids[1])
    assert buffer.discard(ids[2])
    assert buffer.stats().dropped[DropReason.DISCARDED].entries == 1
    assert [entry.payload for entry in buffer.entries("queued")] == ["a", "e"]


def test_the_last_attempt_makes_a_dead_letter(buffer):
    for _ in range(5):
        buffer.lease(1).fail("refused")
    (letter,) = buffer.entries("dead")
    assert (letter.payload, letter.attempts, letter.last_error) == ("a", 5, "refused")
    assert buffer.dead_letters.requeue() == 1
    assert [(entry.payload, entry.attempts) for entry in buffer.entries()][-1] == ("a", 0)
    assert len(buffer.dead_letters) == 0


def test_a_batch_is_bounded_in_bytes_but_never_empty():
    buffer = RetryBuffer.in_memory()
    buffer.push_many([bytes(size) for size in (500, 40, 40, 40)])
    assert [buffer.lease(batch_bytes=100).size for _ in range(3)] == [500, 80, 40]


def test_same_attrs_ends_a_batch_where_they_change():
    buffer = RetryBuffer.in_memory()
    for attrs in ({"a": "1", "b": "2"}, {"b": "2", "a": "1"}, None, {}, {"a": "1", "b": "2"}):
        buffer.push(b"x", attrs=attrs)
    assert [len(buffer.lease(same_attrs=True)) for _ in range(3)] == [2, 2, 1]


@pytest.mark.parametrize("ending", ["push", "release", "delay", "expiry", "timeout", "close"])
def test_a_waiting_lease_is_woken(clock, ending):
    buffer = RetryBuffer.in_memory(clock=clock)
    buffer.push("held")
    held = buffer.lease(expires_after=20 if ending == "expiry" else None)
    if ending == "delay":
        held.fail("later", retry_after=20)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(buffer.lease, wait=30)
        eventually(lambda: clock.waiting)
        actions = {"push": lambda: buffer.push("held"), "release": held.release, "close": buffer.close}
        actions.get(ending, lambda: clock.advance(30 if ending == "timeout" else 20))()
        assert waiting.result(20).payloads == ([] if ending in ("timeout", "close") else ["held"])


def test_attempts_delays_and_progress_survive_a_restart(open_buffer, clock):
    with open_buffer(clock=clock) as buffer:
        buffer.push_many(["a", "b"])
        lease = buffer.lease(1)
        assert lease.save_progress(lease.entries[0], {"offset": 3})
        lease.fail("busy \udc80", retry_after=100)
    clock.advance(50)
    buffer = open_buffer(clock=clock)
    assert drain(buffer) == ["b"]
    clock.advance(51)
    (entry,) = buffer.lease()
    assert (entry.payload, entry.attempts, entry.progress) == ("a", 1, {"offset": 3})
    assert entry.last_error.startswith("busy")


def test_dead_letters_survive_a_restart_whole(open_buffer, clock):
    with open_buffer(clock=clock) as buffer:
        first = buffer.push({"n": 1}, key="k", attrs={"t": "a"}, events=2)
        buffer.push(b"second")
        clock.advance(5)
        buffer.lease().dead_letter("bad field", status=422, problem={"title": "Invalid", "fields": ["n"]})
    buffer = open_buffer(clock=clock)
    letter, other = buffer.dead_letters
    assert (letter.id, letter.payload, letter.key, letter.attrs) == (first.id, {"n": 1}, "k", {"t": "a"})
    assert (letter.reason, letter.status, letter.problem["fields"]) == ("bad field", 422, ["n"])
    assert letter.dead_at - letter.created_at == pytest.approx(5)
    assert buffer.dead_letters.purge([other]) == 1
    assert buffer.dead_letters.requeue([letter.id]) == 1
    assert buffer.push(b"again", key="k").duplicate
    assert_balanced(buffer)
    buffer.close()
    buffer = open_buffer(clock=clock)
    assert [(e.payload, e.events) for e in buffer.entries()] == [({"n": 1}, 2)]
    assert list(buffer.dead_letters) == []


def test_many_dead_letters_are_paged_and_requeued_in_order(open_buffer):
    buffer = open_buffer(max_memory_bytes="64KiB", max_disk_bytes="4MiB")
    buffer.push_many(range(5000))
    while lease := buffer.lease():
        lease.dead_letter("no")
    assert [letter.payload for letter in buffer.dead_letters] == list(range(5000))
    assert buffer.dead_letters.requeue() == 5000
    assert drain(buffer) == list(range(5000))


@pytest.mark.parametrize("key", ["short", "long" * 100])
def test_a_pending_key_is_a_duplicate_until_it_is_settled(open_buffer, key):
    buffer = open_buffer()
    first = buffer.push("one", key=key)
    lease = buffer.lease()
    for _ in range(2):
        again = buffer.push("two", key=key)
        assert (again.duplicate, again.id) == (True, first.id)
    lease.release()
    buffer.close()
    buffer = open_buffer()
    buffer.push("no key")
    assert buffer.push("two", key=key).id == first.id
    assert drain(buffer) == ["one", "no key"]
    assert not buffer.push("three", key=key).duplicate
    assert buffer.pop() == "three"
    assert not buffer.push("four", key=key).duplicate


def test_no_key_and_an_empty_key_never_match():
    buffer = RetryBuffer.in_memory()
    assert not any(buffer.push(b"x", key=key).duplicate for key in (None, None, "", ""))


def test_only_the_newest_keys_are_kept(open_buffer):
    with open_buffer(max_keys=3) as buffer:
        for key in "abcde":
            buffer.push(key, key=key)
    buffer = open_buffer(max_keys=3)
    assert [buffer.push(key, key=key).duplicate for key in "edcb"] == [True, True, True, False]


def test_an_evicted_entry_frees_its_key(open_buffer):
    buffer = open_buffer(max_memory_bytes="64KiB", max_disk_bytes="1MiB")
    buffer.push(b"first", key="k")
    buffer.push_many(noise(number, 1000) for number in range(2000))
    assert not buffer._engine.state.keys.positions  # or a long outage would fill the index with dead keys
    assert not buffer.push(b"second", key="k").duplicate


def test_an_entry_that_expired_on_disk_frees_its_key(open_buffer, clock):
    buffer = open_buffer(max_age=60, clock=clock)
    buffer.push("old", key="k")
    buffer.flush()
    clock.advance(61)
    assert not buffer.push("new", key="k").duplicate
    assert drain(buffer) == ["new"]


def test_the_oldest_age_covers_every_lease(open_buffer, clock):
    buffer = open_buffer(clock=clock)
    buffer.push(b"old")
    clock.advance(1000)
    buffer.push(b"new")
    old, new = buffer.lease(1), buffer.lease(1)
    old.release()
    assert (buffer.lease(1).payloads, new.payloads) == ([b"old"], [b"new"])
    assert buffer.stats().oldest_age == 1000


def test_the_oldest_age_covers_runs_that_overlapped(open_buffer, clock):
    first, second = open_buffer(clock=clock), open_buffer(clock=clock)
    second.push(b"old")
    clock.advance(1000)
    first.push(b"new")
    first.close(), second.close()
    assert open_buffer(clock=clock).stats().oldest_age == pytest.approx(1000, abs=0.01)
