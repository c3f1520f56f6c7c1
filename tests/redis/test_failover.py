"""A name that moves to another server while the connections to the old one stay open."""

import pytest
import redis

from spillq import StoreError
from spillq.redis import RedisStore
from spillq.testing import FakeClock
from tests.redis.proxy import Proxy
from tests.redis.support import numbered, stored_entries
from tests.support import assert_balanced, drain, eventually


@pytest.mark.parametrize("own_client", [False, True])
def test_after_a_primary_is_demoted_the_buffer_resumes_on_the_new_one(start_server, host, own_client):
    old = start_server("--repl-diskless-sync-delay", "0")
    new = start_server("--replicaof", "127.0.0.1", str(old.port), "--repl-diskless-sync-delay", "0")
    with Proxy(old) as name:
        store = RedisStore(client=redis.Redis.from_url(name.url)) if own_client else name.url
        buffer = host(store, max_memory_bytes="64KiB")
        buffer.push_many(numbered(0, 1000))
        buffer.flush()
        eventually(lambda: new.client.info("replication")["master_link_status"] == "up")
        eventually(lambda: stored_entries(new.url) == 1000)
        new.client.replicaof("NO", "ONE")
        name.target = new
        old.client.replicaof("127.0.0.1", new.port)
        buffer.push_many(numbered(1000, 1010))
        eventually(lambda: stored_entries(new.url) == 1010)
        buffer.push_many(numbered(1010, 2000))
        assert drain(buffer) == numbered(0, 2000)
        assert assert_balanced(buffer).dropped_entries == 0
        buffer.close()


@pytest.mark.parametrize(
    "fault", ["CONFIG SET min-replicas-to-write 1", "CONFIG SET maxmemory 1", "ACL SETUSER default -evalsha"]
)
def test_the_try_after_any_refusal_connects_afresh(start_server, host, fault):
    old, new = start_server(), start_server()
    with Proxy(old) as name:
        buffer = host(name.url, clock=FakeClock())
        buffer.sync()
        old.client.execute_command(fault)
        buffer.push(b"x")
        with pytest.raises(StoreError):
            buffer.sync()
        name.target = new
        buffer.sync()
        assert stored_entries(new.url) == 1
        buffer.close()
