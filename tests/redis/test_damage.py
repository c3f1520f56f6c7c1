"""What cannot be read is set aside on the server."""

import pytest

from spillq import DropReason, StoreError
from spillq.redis._layout import pack_blocks, pack_marks, unpack_blocks
from spillq.store import Block, Marks, OverLimit, Totals
from spillq.testing import FakeClock
from tests.redis.support import block, numbered, stored
from tests.support import assert_balanced, drain, eventually

BLOCKS, DAMAGED = "spillq:{default}:blocks", "spillq:{default}:damaged"
FOREVER = 1 << 60


def set_aside(owner, first=0):
    segment = owner.append([block(first)], dead=False, onto=None)
    owner.delete(segment.key, damaged=True)
    return segment


def test_stored_blocks_can_be_measured_and_sliced():
    first, second = unpack_blocks(b"\x92\x92\xc4\x01a\xc4\x03bcd\x92\xc4\x01e\xc4\x02fg")
    assert (len(first.data), bytes(first.data[1:]), second) == (3, b"cd", Block(b"e", b"fg"))


@pytest.mark.parametrize("spoil", [lambda data: b"\xc1" + data[1:], lambda data: data[:-4] + b"junk"])
def test_what_a_buffer_cannot_read_is_kept_and_a_warning_says_where(server, host, caplog, spoil):
    with host(server.url) as producer:
        producer.push_many(numbered(0, 10))
    name = f"live:0:{stored(server.url)[0].key.run}"
    spoiled = spoil(server.client.hget(BLOCKS, name))
    server.client.hset(BLOCKS, name, spoiled)
    consumer = host(server.url)
    assert drain(consumer) == []
    assert assert_balanced(consumer).dropped[DropReason.CORRUPT].entries == 10
    eventually(lambda: DAMAGED in caplog.text)
    assert server.client.hmget(DAMAGED, "1:name", "1:blocks") == [name.encode(), spoiled]
    assert not stored(server.url)


def test_a_segment_is_set_aside_once_with_its_summary_and_marks_on_a_full_server(server, session):
    owner, blocks, marks = session(), [block(0), block(1)], Marks(Totals(1), b"marks")
    segment = owner.append(blocks, dead=False, onto=None)
    owner.mark(segment.key, marks)
    before = owner.usage().used
    server.client.config_set("maxmemory", 1)
    for _ in range(2):
        owner.delete(segment.key, damaged=True)
    kept = server.client.hmget(DAMAGED, "1:blocks", "1:summary", "1:marks")
    assert kept == [pack_blocks(blocks), segment.summary.pack(), pack_marks(marks)]
    assert owner.usage().used == before


def test_it_counts_against_the_limit_until_its_key_is_deleted(server, session):
    owner = session()
    size = set_aside(owner).stored_bytes
    with pytest.raises(OverLimit):
        owner.append([block(1)], dead=False, onto=None, limit=2 * size - 1)
    server.client.delete(DAMAGED)
    assert owner.usage().used == 0


def test_it_is_trimmed_before_dead_letters_and_not_counted_again(server, session):
    owner, other = session(), session()
    letter = owner.append([block(0)], dead=True, onto=None)
    owner.release([letter.key])
    for _ in range(2):  # the same name twice, as when a lost copy is written again
        size = set_aside(owner).stored_bytes
    assert other.trim(dead=False, before_ms=FOREVER) is None
    for left in (2, 1):
        assert other.trim(dead=True, before_ms=FOREVER) == Totals()
        assert other.usage().used == left * size
    assert not server.client.exists(DAMAGED)
    assert other.trim(dead=True, before_ms=FOREVER) == letter.live


def test_it_expires_only_when_its_entries_would_have(server, host):
    clock = FakeClock()
    with host(server.url, clock=clock) as producer:
        producer.push(b"x")
    server.client.hset(BLOCKS, f"live:0:{stored(server.url)[0].key.run}", b"junk")
    consumer = host(server.url, clock=clock, max_age="1h")
    assert drain(consumer) == []
    for _ in range(3):
        clock.advance(60)
        consumer.sync()
    assert server.client.exists(DAMAGED)
    clock.advance(3600)
    eventually(lambda: not server.client.exists(DAMAGED))


def test_the_warning_outlives_a_lost_reply_and_the_process(session, lose_reply):
    owner = session()
    lose_reply("delete")
    with pytest.raises(StoreError):
        set_aside(owner)
    owner.close()
    assert [DAMAGED in text for text in session().poll(consuming=False).warnings] == [True]


def test_a_segment_without_blocks_leaves_nothing(server, session):
    owner, other = session(), session()
    key = owner.append([block(0)], dead=False, onto=None).key
    other.trim(dead=False, before_ms=FOREVER)
    owner.delete(key, damaged=True)
    assert (owner.usage().used, server.client.exists(DAMAGED)) == (0, 0)
