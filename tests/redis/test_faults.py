"""Servers that are down, frozen, full or forgetful, replies that are lost, and holders that stall."""

import os

import pytest
import redis

from spillq import DropReason, StoreError
from spillq.redis import RedisStore
from spillq.redis._server import Link
from spillq.store import Fate, Marks, OverLimit, SegmentGone, Totals
from spillq.testing import FakeClock
from tests.redis.support import block, numbered, stored, stored_entries
from tests.support import assert_balanced, drain, eventually, number_of

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def test_a_server_that_is_down_at_the_start_is_used_once_it_is_up(server, host):
    server.kill()
    buffer = host(server.url)
    buffer.push_many(numbered(0, 10))
    assert buffer.lease(5).ack() == 5
    eventually(lambda: buffer.stats().store_error)
    server.start()
    eventually(lambda: stored_entries(server.url) == 5 and not buffer.stats().store_error)


def test_an_outage_costs_counted_drops_and_ends_by_itself(start_server, host):
    server = start_server(*DURABLE)
    buffer = host(server.url, max_memory_bytes="64KiB")
    buffer.push_many(numbered(0, 1000))
    buffer.flush()
    server.kill()
    buffer.push_many(numbered(1000, 2000))
    lost = assert_balanced(buffer).dropped[DropReason.SPILL_FAILED].entries
    assert 0 < lost < 1000
    assert buffer.pop_many(10, "oldest_first") == numbered(1000 + lost, 1010 + lost)
    server.start()
    eventually(lambda: stored_entries(server.url) == 1990 - lost)
    buffer.flush()
    assert drain(buffer) == numbered(0, 1000) + numbered(1010 + lost, 2000)
    assert assert_balanced(buffer).dropped_entries == lost


def test_memory_is_delivered_in_an_outage_although_claimed_segments_are_unread(start_server, host):
    server = start_server(*DURABLE)
    buffer = host(server.url, max_disk_bytes="1MiB")
    buffer.push_many(numbered(0, 2000))
    buffer.flush()
    delivered = buffer.pop_many(1, "oldest_first")
    buffer.push(b"99999999")
    server.kill()
    delivered += drain(buffer)
    assert b"99999999" in delivered
    assert buffer.stats().disk_entries > 0
    server.start()
    eventually(lambda: delivered.extend(drain(buffer)) or len(delivered) >= 2001)
    assert sorted(map(number_of, delivered)) == [*range(2000), 99999999]


@pytest.mark.parametrize("own_client", [False, True])
def test_a_frozen_server_holds_a_push_up_for_a_bounded_time(server, host, own_client):
    client = redis.Redis("127.0.0.1", server.port, socket_timeout=None)
    store = RedisStore(client=client, timeout=0.2) if own_client else server.url + "?timeout=200ms"
    buffer = host(store, max_memory_bytes="64KiB", store_timeout=600)
    server.freeze()
    buffer.push_many(numbered(0, 1000))  # without the time-out, this would outlast the test's own
    stats = assert_balanced(buffer)
    assert "Timeout" in stats.store_error
    assert buffer.pop("oldest_first") == numbered(stats.dropped_entries, 1000)[0]
    server.thaw()
    eventually(lambda: stored_entries(server.url) == 999 - stats.dropped_entries)


def test_a_server_out_of_memory_refuses_spills_and_still_drains(server, host):
    producer, consumer = host(server.url, max_memory_bytes="64KiB"), host(server.url)
    producer.push_many(numbered(0, 1000))
    producer.flush()
    server.client.config_set("maxmemory", 1)
    producer.push_many(numbered(1000, 2000))
    lost = assert_balanced(producer).dropped[DropReason.SPILL_FAILED].entries
    assert 0 < lost == producer.stats().dropped_entries
    assert drain(consumer) == numbered(0, 1000)
    eventually(lambda: not stored(server.url))
    server.client.config_set("maxmemory", 0)
    assert eventually(lambda: stored_entries(server.url) == 1000 - lost)


def test_the_limit_leaves_half_of_a_bounded_servers_free_memory(start_server, host, caplog):
    server = start_server("--maxmemory", "16mb", "--maxmemory-policy", "allkeys-lru")
    buffer = host(server.url)
    buffer.sync()
    assert 4 << 20 < buffer.stats().disk_limit_bytes < 8 << 20
    eventually(lambda: "noeviction" in caplog.text)


def test_after_a_server_loses_its_data_memory_is_written_again(server, host, caplog):
    buffer = host(server.url, clock=FakeClock())  # so that no poll comes before the next write
    buffer.push_many(numbered(0, 100))
    buffer.sync()
    server.kill()
    server.start()
    buffer.push_many(numbered(100, 200))
    assert not buffer.close()
    assert drain(host(server.url)) == numbered(0, 200)
    assert "has lost data" in caplog.text


def test_a_spill_that_is_first_to_find_the_data_lost_drops_nothing(server, host):
    buffer = host(server.url, clock=FakeClock(), max_memory_bytes="256KiB", sync_interval=None)
    buffer.push_many(numbered(0, 100))
    buffer.sync()
    server.client.flushall()
    for payload in numbered(100, 2000):
        buffer.push(payload)
    buffer.close()
    assert assert_balanced(buffer).dropped_entries == 0
    assert drain(host(server.url)) == numbered(0, 2000)


def test_many_lost_segments_are_written_again_in_order(server, host):
    payloads = [b"%06d" % number + os.urandom(20_000) for number in range(1200)]
    buffer = host(server.url, clock=FakeClock(), max_memory_bytes="64MiB", sync_interval=None)
    buffer.push_many(payloads[:1000])
    buffer.sync()
    server.client.flushall()
    buffer.push_many(payloads[1000:])
    assert not buffer.close()
    heir, found = host(server.url), []
    while lease := heir.lease(50):
        found += lease.payloads
        lease.ack()
    assert [payload[:6] for payload in found] == [payload[:6] for payload in payloads]


@pytest.mark.parametrize("damage", [b"", b"\x91\x92junk"])
def test_a_damaged_segment_is_counted_and_the_rest_is_delivered(server, host, damage):
    producer = host(server.url)
    for start in (0, 10):
        producer.push_many(numbered(start, start + 10))
        producer.flush()
    name = f"live:0:{stored(server.url)[0].key.run}"
    whole = server.client.hget("spillq:{default}:blocks", name)
    server.client.hset("spillq:{default}:blocks", name, damage or whole[:-1] + bytes([whole[-1] ^ 1]))
    consumer = host(server.url)
    assert drain(consumer) == numbered(10, 20)
    assert assert_balanced(consumer).dropped[DropReason.CORRUPT].entries == 10


@pytest.mark.parametrize("consumed", [0, 4])
def test_an_append_whose_reply_was_lost_is_stored_once(server, host, lose_reply, consumed):
    buffer = host(server.url, clock=FakeClock())
    buffer.push_many(numbered(0, 10))
    lose_reply("append")
    with pytest.raises(StoreError):
        buffer.sync()
    buffer.pop_many(consumed)
    buffer.push_many(numbered(10, 20))
    assert not buffer.close()
    assert drain(host(server.url)) == numbered(consumed, 20)


def test_a_call_that_arrives_after_a_later_one_is_refused(server, session, monkeypatch):
    owner, delayed, run = session(), [], Link.run

    def delay(*arguments):
        delayed.append(arguments)
        raise StoreError("timed out")

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(Link, "run", delay)
        owner.append([block(0)], dead=False, onto=None)
    owner.usage()
    with pytest.raises(StoreError, match="overtaken"):
        run(*delayed[0])
    assert not stored(server.url)


@pytest.mark.parametrize("operation", ["claim", "trim"])
def test_what_an_unanswered_call_took_is_not_stranded(session, lose_reply, operation):
    owner, other = session(), session()
    segment = owner.append([block(0)], dead=False, onto=None)
    owner.close()
    lose_reply(operation)
    with pytest.raises(StoreError):
        other.claim(dead=False) if operation == "claim" else other.trim(dead=False, before_ms=2)
    assert [(it.key, it.live) for it in other.claim(dead=False)] == [(segment.key, segment.live)]


def test_an_append_checks_the_limit_in_the_same_step(server, session):
    first, second = session(), session()
    limit = first.append([block(0)], dead=False, onto=None).stored_bytes * 2
    second.append([block(0)], dead=False, onto=None, limit=limit)
    with pytest.raises(OverLimit):
        first.append([block(1)], dead=False, onto=None, limit=limit)
    assert first.usage().used == limit


def test_a_stalled_holder_cannot_touch_what_was_taken_over(server, session):
    stalled, heir = session(takeover_after=0.05), session()
    blocks = [block(0)]
    key = stalled.append(blocks, dead=False, onto=None).key
    assert [it.key for it in eventually(lambda: heir.claim(dead=False))] == [key]
    stalled.delete(key, damaged=False)
    stalled.release([key])
    stalled._held.add(key)  # so that it is the server that refuses
    for change in (lambda: stalled.mark(key, Marks(Totals(1), b"")), lambda: stalled.rewrite(key, blocks)):
        stalled._lost.clear()
        with pytest.raises(SegmentGone) as caught:
            change()
        assert caught.value.fate is Fate.TAKEN
    stalled.close()
    assert stored_entries(server.url) == 1
    assert list(heir.read(key, 0)) == blocks


def test_a_claim_leaves_out_what_the_session_believes_it_holds(session):
    stalled, heir = session(takeover_after=0.05), session()
    key = stalled.append([block(0)], dead=False, onto=None).key
    eventually(lambda: heir.claim(dead=False))
    heir.close()
    assert stalled.claim(dead=False) == []
    assert stalled.poll(consuming=True).lost == {key: Fate.TAKEN}
    stalled.delete(key, damaged=False)
    assert [it.key for it in stalled.claim(dead=False)] == [key]


def test_after_an_outage_the_others_get_time_to_come_back(server, session, lose_reply):
    slow, quick = session(takeover_after=0.01), session()
    slow.append([block(0)], dead=False, onto=None)
    lose_reply("poll")
    with pytest.raises(StoreError):
        quick.poll(consuming=True)
    eventually(lambda: not any(run.holder for run in quick.survey() if run.segments))
    assert quick.claim(dead=False) == []
    assert len(session().claim(dead=False)) == 1


def test_a_host_that_stalled_hands_over_what_was_delivered_meanwhile(server, host):
    clock = FakeClock()  # while it stands still, the buffer shows no sign of life
    stalled, heir = host(RedisStore(server.url, takeover_after=0.05), clock=clock), host(server.url)
    stalled.push_many(numbered(0, 10))
    stalled.sync()
    assert eventually(lambda: drain(heir)) == numbered(0, 10)
    heir.close()
    stalled.push(b"new")
    clock.advance(0.1)
    eventually(lambda: stalled.stats().handed_over == 10)
    assert drain(stalled) == [b"new"]
    assert assert_balanced(stalled).dropped_entries == 0


def test_a_lease_that_outlived_a_takeover_does_not_settle_an_entry_twice(server, host):
    clock = FakeClock()
    with host(server.url) as producer:
        producer.push_many(numbered(0, 10))
    stalled, heir = host(RedisStore(server.url, takeover_after=0.05), clock=clock), host(server.url)
    old = stalled.lease(5)
    eventually(lambda: heir.lease(1))
    heir.close()
    stalled.sync()
    assert not stalled.lease()
    old.ack()
    assert drain(stalled) == numbered(0, 10)
    assert assert_balanced(stalled).dropped_entries == 0
