import os

import pytest

from spillq import RetryBuffer, StoreError
from spillq.redis import RedisStore
from spillq.redis._server import Link
from tests.redis.server import MISSING, PROGRAM, RedisServer


@pytest.fixture
def start_server(tmp_path_factory):
    if not PROGRAM:
        pytest.skip(MISSING)
    started = []

    def start(*options, **settings):
        started.append(RedisServer(tmp_path_factory.mktemp("redis"), *options, **settings))
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def host(start_server):
    """Opens buffers on a store or URL, and closes them before the servers stop."""
    opened = []

    def open_(store, **settings):
        opened.append(RetryBuffer(store=store, **settings))
        return opened[-1]

    yield open_
    for buffer in opened:
        buffer.close()


@pytest.fixture
def session(server):
    opened = []

    def begin(**options):
        opened.append(RedisStore(server.url, **options).connect("default"))
        opened[-1].open(os.urandom(10).hex(), "")
        return opened[-1]

    yield begin
    for one in opened:
        one.close()


@pytest.fixture
def lose_reply(monkeypatch):
    """Has the server carry out the next call of an operation, and the caller see an error."""
    doomed, run = set(), Link.run

    def lossy(link, script, keys, operation, *arguments):
        reply = run(link, script, keys, operation, *arguments)
        if operation in doomed:
            doomed.remove(operation)
            raise StoreError("the reply was lost")
        return reply

    monkeypatch.setattr(Link, "run", lossy)
    return doomed.add
