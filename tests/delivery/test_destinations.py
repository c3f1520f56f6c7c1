"""Destinations that are used side by side never get each other's data."""

import asyncio
import logging
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import httpx
import pytest

from spillq import ConfigError, Forwarder, RetryBuffer
from spillq.aio import AsyncForwarder
from spillq.http import HttpSender
from spillq.logging import BufferHandler
from tests.http.server import plain_environment, server, stored_bytes  # noqa: F401
from tests.support import eventually

WORKER = """
import os, sys
from spillq import ConfigError, Forwarder, RetryBuffer
from spillq.http import HttpSender

buffer = RetryBuffer(sys.argv[1])
try:
    Forwarder(buffer, HttpSender(sys.argv[2]))
except ConfigError:
    sys.exit(print("refused"))
if sys.argv[3:] and os.fork():
    os._exit(0)
buffer.push(b"theirs")
buffer.sync()
print("started", flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.fixture
def url(server):  # noqa: F811
    server.answer = lambda request: 503 if request.path.startswith("/down") else 200
    return server.url


@pytest.fixture
def got(server):  # noqa: F811
    return lambda path: b"".join(it.body for it in server.accepted if it.path == path)


@pytest.fixture
def worker(tmp_path):
    def start(*arguments):
        command = [sys.executable, "-W", "ignore", "-c", WORKER, tmp_path / "buffer", *arguments]
        return running.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True))

    with ExitStack() as running:
        yield start


def post(url, batch):
    HttpSender(url)(batch)


def closure(url):
    return lambda batch: post(url, batch)


class Client:
    def __init__(self, url):
        self.sender = HttpSender(url)

    def send(self, batch):
        self.sender(batch)


@pytest.mark.parametrize("make", [HttpSender, closure, partial(partial, post), lambda url: Client(url).send])
@pytest.mark.parametrize("one_buffer", [True, False])
def test_a_second_destination_is_refused_and_the_same_one_is_not(open_buffer, url, got, make, one_buffer):
    first = open_buffer()
    second = first if one_buffer else open_buffer()
    with Forwarder(first, make(url + "/a")):
        with pytest.raises(ConfigError, match="name="):
            Forwarder(second, make(url + "/b"))
        with Forwarder(second, make(url + "/a/")):
            second.push(b"x")
    assert (got("/a") + got("/a/"), got("/b")) == (b"x\n", b"")


@pytest.mark.parametrize(
    "pair",
    [
        lambda url: (lambda batch: None, lambda batch: True),
        lambda url: (print, HttpSender(url)),
        lambda url: [HttpSender(f"{url}?db={name}") for name in "ab"],
        lambda url: [HttpSender(url, headers={"X-Scope-OrgID": name}) for name in "ab"],
        lambda url: [HttpSender(url, headers={"X-Api-Key": name}) for name in "ab"],
    ],
)
def test_other_differences_are_seen_and_closing_ends_the_claim(url, pair):
    one, other = pair(url)
    with RetryBuffer.in_memory() as buffer:
        with Forwarder(buffer, one), pytest.raises(ConfigError, match="another destination"):
            Forwarder(buffer, other)
        Forwarder(buffer, other).close()


def test_names_tell_apart_what_looks_the_same(open_buffer):
    async def start():
        AsyncForwarder(open_buffer(), [].append, destination="b")

    with Forwarder(open_buffer(), [].append, destination="a"), pytest.raises(ConfigError, match="name="):
        asyncio.run(start())


def test_of_two_processes_that_start_together_one_is_refused(worker, url):
    workers = [worker(url + "/down/a"), worker(url + "/down/b")]
    assert sorted(it.stdout.readline() for it in workers) == ["refused\n", "started\n"]


def test_a_daemon_keeps_its_lane_and_after_its_end_a_corrected_url_gets_the_backlog(
    worker, open_buffer, url, got, tmp_path
):
    daemon = worker(url.replace("//", "//me:canary@") + "/down?token=canary", "fork")
    assert (daemon.stdout.readline(), daemon.wait()) == ("started\n", 0)
    with open_buffer() as buffer:
        Forwarder(buffer, HttpSender(url + "/down?token=rotated")).close()
        with pytest.raises(ConfigError, match="destination="):
            Forwarder(buffer, HttpSender(url + "/new"))
    assert b"canary" not in stored_bytes(tmp_path) + str(list(tmp_path.rglob("*"))).encode()
    daemon.communicate()
    assert eventually(lambda: worker(url + "/new").stdout.readline() == "started\n")
    eventually(lambda: got("/new") == b"theirs\n" * 2)


def test_a_rolling_deploy_that_names_its_destination_takes_the_backlog_over(worker, open_buffer, url, got):
    old = worker(url + "/down")
    assert old.stdout.readline() == "started\n"
    with Forwarder(open_buffer(), HttpSender(url + "/new"), destination="logs"):
        old.kill()
        assert eventually(lambda: got("/new")) == b"theirs\n"


def log(handler, message):
    handler.handle(logging.makeLogRecord({"msg": message}))
    return handler


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_log_handlers_keep_their_own_backlogs_through_a_restart(server, got, tmp_path, order):  # noqa: F811
    def start(name):
        return BufferHandler(directory=tmp_path / "logs", url=f"{server.url}/{name}")

    server.answer = lambda request: 503
    for handler in [log(start(name), f"for {name}") for name in "ab"]:
        handler.close()
    server.answer = lambda request: 200
    for name in order:
        start(name).close()
    assert [(got(f"/{name}").count(b"for "), f"for {name}".encode() in got(f"/{name}")) for name in "ab"] == [
        (1, True)
    ] * 2


def test_a_log_handler_with_a_corrected_url_gets_the_backlog(url, got, tmp_path):
    log(BufferHandler(directory=tmp_path / "logs", url=url + "/down"), "kept").close()
    BufferHandler(directory=tmp_path / "logs", url=url + "/new").close()
    assert b"kept" in got("/new")


class HttpxUser:
    def __init__(self, url):
        self.client = httpx.Client(base_url=url)

    def send(self, batch):
        return self.client.post("/", json=batch.payloads)


@pytest.mark.parametrize(
    "sender",
    [lambda url, it: HttpSender(f"{url}/?token={it}"), lambda url, it: HttpxUser(f"{url}/{it}").send],
)
def test_a_token_in_the_query_and_the_url_of_a_client_tell_destinations_apart(open_buffer, url, sender):
    with Forwarder(buffer := open_buffer(), sender(url, "a")):
        Forwarder(buffer, sender(url, "a")).close()
        with pytest.raises(ConfigError):
            Forwarder(buffer, sender(url, "b"))
