"""URLs, clients, passwords, forks and clusters."""

import logging
import os
import subprocess
import sys
import traceback

import pytest
import redis
import redis.asyncio

from spillq import ConfigError, RetryBuffer, StoreError
from spillq.redis import RedisStore
from tests.redis.support import numbered
from tests.support import drain, eventually, free_port

SECRET = "hunter2secret"


def rendered(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "url",
    [
        f"http://:{SECRET}@127.0.0.1",
        f"redis://user:{SECRET}/x@127.0.0.1",
        f"redis://user:1#{SECRET}@127.0.0.1",
        f"redis://user:1?{SECRET}@127.0.0.1",
        f"redis://user:[{SECRET}]@127.0.0.1:port",
        f"redis://user:{SECRET}",
        f"redis://:{SECRET}@127.0.0.1/first",
        f"redis://:{SECRET}@127.0.0.1?colour=red",
        f"redis://:{SECRET}@127.0.0.1?takeover_after=soon",
        f"redis://:{SECRET}@127.0.0.1".encode(),
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(ConfigError) as caught:
        RedisStore(url)
    assert SECRET not in rendered(caught.value)


@pytest.mark.parametrize(
    ("name", "value"), [("prefix", "a{b}"), ("prefix", ""), ("timeout", 0), ("takeover_after", float("inf"))]
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ConfigError, match=name):
        RedisStore("redis://127.0.0.1", **{name: value})


@pytest.mark.parametrize(
    "arguments",
    [{}, {"url": "redis://127.0.0.1", "client": redis.Redis()}, {"client": redis.asyncio.Redis()}],
)
def test_it_needs_a_url_or_a_blocking_client(arguments):
    with pytest.raises(ConfigError, match="client"):
        RedisStore(**arguments)


@pytest.mark.parametrize(
    ("url", "location"),
    [
        (f"rediss://user:{SECRET}@127.0.0.1:7000/2", "rediss://127.0.0.1:7000/2"),
        (f"redis://[::1]?password={SECRET}", "redis://[::1]:6379/0"),
        (f"unix://:{SECRET}@/run/redis.sock?db=1", "unix:///run/redis.sock?db=1"),
    ],
)
def test_a_store_shows_its_address_alone(url, location):
    store = RedisStore(url)
    assert (str(store), repr(store)) == (location, f"RedisStore({location!r}, prefix='spillq')")


def test_an_argument_beats_the_query():
    store = RedisStore("redis://127.0.0.1?prefix=a&timeout=1m&takeover_after=5", prefix="b")
    assert (store.prefix, store.timeout, store.takeover_after) == ("b", 60, 5)


def test_a_missing_extra_is_named():
    program = "import sys; sys.modules['redis'] = None; import spillq; spillq.RetryBuffer(store='redis://127.0.0.1')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "`redis` extra" in result.stderr


@pytest.mark.parametrize("fault", ["wrong password", "down", "no such command"])
def test_the_password_reaches_no_log_or_message(start_server, host, caplog, fault):
    caplog.set_level(logging.DEBUG)
    renames = ("--rename-command", "AUTH", "", "--rename-command", "HELLO", "")
    server = start_server(*renames) if fault == "no such command" else start_server(password="right")
    if fault == "down":
        server.kill()
    buffer = host(f"redis://user:{SECRET}@127.0.0.1:{server.port}")
    buffer.push(b"x")
    with pytest.raises(StoreError) as caught:
        buffer.sync()
    eventually(lambda: "the store is failing" in caplog.text)
    assert SECRET not in rendered(caught.value) + caplog.text + repr(buffer) + repr(buffer.stats())


def test_a_users_client_lends_its_settings_and_is_left_as_it_was(start_server, host):
    server = start_server(password=SECRET)
    client = redis.Redis("127.0.0.1", server.port, 3, SECRET, decode_responses=True, socket_timeout=99)
    with host(RedisStore(client=client)) as buffer:
        buffer.push_many(numbered(0, 10))
    assert client.type("spillq:{default}:live") == "stream"
    assert client.connection_pool.connection_kwargs["socket_timeout"] == 99
    assert drain(host(RedisStore(client=client))) == numbered(0, 10)


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_config_names_the_store(server, protocol):
    config = {"buffer": {"store": f"{server.url}?protocol={protocol}"}}
    with RetryBuffer.from_config(config) as buffer:
        buffer.push({"a": 1})
    with RetryBuffer.from_config(config) as buffer:
        assert drain(buffer) == [{"a": 1}]


def test_a_user_may_be_confined_to_the_prefix_and_denied_info(server, host):
    server.client.execute_command("ACL SETUSER app on >pw ~spillq:* +@all -@dangerous")
    url = f"redis://app:pw@127.0.0.1:{server.port}"
    with host(url) as buffer:
        buffer.push(b"x")
    assert drain(host(url)) == [b"x"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_a_run_and_a_connection_of_its_own(server, host):
    buffer = host(server.url)
    buffer.push(b"parent")
    buffer.sync()
    if not (child := os.fork()):
        try:
            buffer.push(b"child")
            os._exit(buffer.close().entries)
        finally:
            os._exit(99)
    assert os.waitpid(child, 0)[1] == 0
    assert drain(host(server.url)) == [b"child"]
    buffer.sync()
    assert drain(buffer) == [b"parent"]


def test_a_lane_keeps_to_one_cluster_slot(start_server, host):
    server = start_server("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    server.client.execute_command("CONFIG SET cluster-announce-ip 127.0.0.1")
    server.client.execute_command("CLUSTER ADDSLOTSRANGE 0 16383")
    eventually(lambda: server.client.cluster("info")["cluster_state"] == "ok")
    with pytest.raises(ConfigError, match="socket_timeout"):
        RedisStore(client=redis.RedisCluster("127.0.0.1", server.port, socket_timeout=None))
    store = RedisStore(client=redis.RedisCluster("127.0.0.1", server.port, socket_timeout=5))
    with host(store, name="}{") as buffer:
        buffer.push_many(numbered(0, 10))
        buffer.lease(1).dead_letter("no")
    keys = server.client.keys()
    assert len(keys) > 4
    assert len({server.client.cluster("keyslot", key) for key in keys}) == 1
    assert store.lanes() == ["}{"]
    assert drain(host(store, name="}{")) == numbered(1, 10)
