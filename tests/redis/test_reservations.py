"""Room that a session has promised to entries that it has yet to write."""

import pytest

from spillq import StoreError
from spillq.store import OverLimit
from tests.redis.support import block
from tests.support import eventually

RESERVED = "spillq:{default}:reserved"


def test_usage_includes_the_reservations_of_others_alone(session):
    first, second, third = session(), session(), session()
    size = first.append([block(0)], dead=False, onto=None).stored_bytes
    assert first.reserve(1000).used == size
    assert second.reserve(1 << 50).used == size + 1000
    assert third.usage().used == size + 1000 + (1 << 50)
    second.reserve(30)
    assert (first.usage().used, third.reserve(0).used) == (size + 30, size + 1030)


def test_an_append_may_use_its_own_reservation_and_not_anothers(session):
    owner, other = session(), session()
    size = owner.append([block(0)], dead=False, onto=None).stored_bytes
    owner.reserve(size)
    with pytest.raises(OverLimit):
        other.append([block(0)], dead=False, onto=None, limit=3 * size - 1)
    other.append([block(0)], dead=False, onto=None, limit=3 * size)
    owner.append([block(1)], dead=False, onto=None, limit=3 * size)


@pytest.mark.parametrize("end", [lambda it: it.reserve(0), lambda it: it.close()])
def test_an_ended_reservation_leaves_nothing(server, session, end):
    owner = session()
    owner.reserve(1000)
    end(owner)
    assert not server.client.exists(RESERVED)
    owner.close()
    assert server.client.keys() == []


@pytest.mark.parametrize("call", [lambda it: it.poll(consuming=False), lambda it: it.claim(dead=False)])
@pytest.mark.parametrize("fault", ["silence", "takeover", "data loss"])
def test_a_lapsed_reservation_returns_with_the_next_call(server, session, fault, call):
    owner, other = session(), session()
    owner.reserve(1000)
    if fault == "data loss":
        server.client.flushall()
    else:  # the server's clock cannot be faked, so the deadline is moved
        server.client.zadd("spillq:{default}:alive", {owner._run: 1})
    if fault == "takeover":
        other.claim(dead=False)
    assert other.usage().used == 0
    assert not server.client.exists(RESERVED)
    call(owner)
    assert other.usage().used == 1000


def test_a_silent_sessions_room_can_be_used_without_any_claim(session):
    session(takeover_after=0.05).reserve(10_000)
    other = session()

    def fits():
        try:
            return other.append([block(0)], dead=False, onto=None, limit=10_000)
        except OverLimit:
            return None

    eventually(fits)


def test_a_reservation_changes_on_a_full_server(server, session):
    owner, other = session(), session()
    owner.reserve(1000)
    server.client.config_set("maxmemory", 1)
    for size in (10, 2000, 0):
        owner.reserve(size)
        assert other.usage().used == size


def test_a_reservation_whose_reply_was_lost_stands(session, lose_reply):
    owner, other = session(), session()
    lose_reply("usage")
    with pytest.raises(StoreError):
        owner.reserve(1000)
    owner.poll(consuming=False)
    assert other.usage().used == 1000


def test_reserved_room_is_not_also_free(server, session):
    owner, other = session(), session()
    server.client.config_set("maxmemory", 64 << 20)
    owner.reserve(32 << 20)
    assert 56 << 20 < sum(other.usage()) < 64 << 20
