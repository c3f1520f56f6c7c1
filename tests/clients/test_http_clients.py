"""Failures of each phase of a request, and redirects, as each HTTP client reports them."""

import asyncio
import socket
import threading
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import aiohttp
import httpx
import pytest
import requests
import urllib3
from elasticsearch import Elasticsearch
from influxdb_client import InfluxDBClient
from influxdb_client.client.write_api import SYNCHRONOUS

from tests.clients.support import NOW, as_json, aws_client, closed_port, judged, name_of, outcome_of
from tests.delivery.verdicts import verdict_on
from tests.http.server import _Handler

PAGE = 200, {"content-type": "text/html"}, b"<form>Sign in</form>"


def with_aiohttp(url, timeout):
    async def post():
        limits = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        async with aiohttp.ClientSession(timeout=limits) as session, session.post(url, data=b"1") as response:
            await response.read()
            return response

    return asyncio.run(post())


def with_elasticsearch(url, timeout):
    with Elasticsearch(url, request_timeout=timeout, max_retries=0) as client:
        return client.index(index="logs", document={})


def with_influxdb(url, timeout):
    with InfluxDBClient(url, token="made-up", org="none", timeout=timeout * 1000) as client:
        return client.write_api(SYNCHRONOUS).write("bucket", record="m value=1")


PLAIN = {
    "aiohttp": with_aiohttp,
    "httpx": lambda url, timeout: httpx.post(
        url, content=b"1", timeout=timeout, follow_redirects=True, verify=False
    ),
    "requests": lambda url, timeout: requests.post(url, b"1", timeout=timeout),
    "urllib": lambda url, timeout: urllib.request.build_opener().open(url, b"1", timeout),
    "urllib3": lambda url, timeout: urllib3.request(
        "POST", url, body=b"1", timeout=timeout, retries=urllib3.Retry(connect=0, read=0, other=0)
    ),
}
CLIENTS = {
    **PLAIN,
    "botocore": lambda url, timeout: aws_client("lambda", url, timeout).invoke(FunctionName="f"),
    "elasticsearch": with_elasticsearch,
    "influxdb": with_influxdb,
}


@contextmanager
def replying(reply):
    """Reads what one client sends, answers with these bytes, and hangs up."""

    def serve():
        with listener.accept()[0] as connection:
            connection.recv(1 << 16)
            connection.sendall(reply)
            connection.shutdown(socket.SHUT_WR)
            with suppress(ConnectionError):
                while connection.recv(1 << 16):  # closing on unread bytes would reset the connection
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("client", CLIENTS)
def test_each_phase_of_a_request_fails_in_its_own_way(client):
    post = CLIENTS[client]
    with closed_port() as port:
        assert judged(post, f"http://127.0.0.1:{port}", 20) == "Unavailable"
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, ExitStack() as waiting:
        address = listener.getsockname()
        timeout = 1 if client == "aiohttp" else 0.05  # its timer can beat a connection that has been made
        assert judged(post, f"http://127.0.0.1:{address[1]}", timeout) == "TimedOut"
        for _ in range(4):  # once its queue is full, a listener ignores those who connect
            other = waiting.enter_context(socket.socket())
            other.setblocking(False)
            other.connect_ex(address)
        assert judged(post, f"http://127.0.0.1:{address[1]}", 0.05) == "Unavailable"
    for reply in b"", b"220 this is not HTTP\r\n\r\n":
        with replying(reply) as url:
            assert judged(post, url, 20) == "Interrupted"


@pytest.mark.parametrize("client", CLIENTS)
def test_retry_after_is_obeyed(server, client):
    server.answer = lambda request: as_json({}, 503, **{"Retry-After": "30"})
    verdict = verdict_on(outcome_of(CLIENTS[client], server.url, 20), None, NOW)
    assert (name_of(verdict), verdict.error.retry_after) == ("Unavailable", 30)


@pytest.mark.parametrize("client", ["aiohttp", "elasticsearch", "influxdb"])
def test_a_refusal_carries_what_the_server_said(server, client):
    server.answer = lambda request: as_json({"message": "too old"}, 400)
    verdict = verdict_on(outcome_of(CLIENTS[client], server.url, 20), None, NOW)
    assert (name_of(verdict), verdict.status, verdict.error.problem) == (
        "Rejected",
        400,
        {"message": "too old"},
    )


@pytest.fixture
def redirect(server, monkeypatch):
    def get(handler):
        handler.headers["content-length"] = handler.headers["content-length"] or "0"
        handler.do_POST()

    def follow(client, status, path, page):
        server.script += [(status, {"location": path}, b""), page]
        return judged(PLAIN[client], server.url, 20)

    monkeypatch.setattr(_Handler, "do_GET", get, raising=False)
    return follow


@pytest.mark.parametrize("client", PLAIN)
@pytest.mark.parametrize("status", [302, 303])
def test_a_login_page_is_not_a_delivery(redirect, client, status):
    assert redirect(client, status, "/login", PAGE) == "Unavailable"


@pytest.mark.parametrize("client", ["aiohttp", "httpx", "requests"])
def test_a_redirect_delivers_only_if_the_body_went_along_or_was_processed(redirect, client):
    assert redirect(client, 301, "/v2", as_json([])) == "Unavailable"
    assert redirect(client, 307, "/sso", PAGE) == "Unavailable"
    assert redirect(client, 307, "/v2", as_json([])) == "Delivered"
    assert redirect(client, 303, "/receipt", as_json([])) == "Delivered"


@pytest.mark.parametrize("client", PLAIN)
def test_a_page_that_no_redirect_led_to_is_a_delivery(server, client):
    server.script.append(PAGE)
    assert judged(PLAIN[client], server.url + "/login", 20) == "Delivered"
