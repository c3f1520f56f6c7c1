"""Deadlines, fresh starts and proxies."""

import select
import socket
import sys
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest

from spillq import ConfigError, Forwarder, RetryBuffer, Unavailable
from spillq._delivery.outcomes import Blame, TimedOut
from spillq.http import HttpSender
from spillq.http._endpoint import Endpoint
from tests.http.server import Server, make_certificate
from tests.http.test_sender import QUICK, deliver, first_failure
from tests.support import eventually


@pytest.fixture
def listen():
    """Runs a function for each connection, and returns the address."""
    servers = []

    def start(talk):
        class Handler(BaseRequestHandler):
            def handle(self):
                with suppress(OSError):
                    talk(self.request)

        servers.append(server := ThreadingTCPServer(("127.0.0.1", 0), Handler))
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"127.0.0.1:{server.server_address[1]}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def trickling(opening, rest=b"x" * 10_000):
    def talk(peer):
        peer.recv(1 << 16)
        peer.sendall(opening)
        threading.Thread(target=drain, args=(peer,), daemon=True).start()
        for byte in rest:
            threading.Event().wait(0.05)
            peer.sendall(bytes([byte]))

    def drain(peer):
        with suppress(OSError):
            while peer.recv(1 << 20):
                pass

    return talk


def post(address, body=b"a", timeout=0.2):
    return Endpoint(f"http://{address}", timeout=timeout).post(body, {})


@pytest.mark.parametrize(
    "opening",
    [b"HTTP/1.1 200 OK\r\nx-padding: ", b'HTTP/1.1 200 OK\r\ncontent-length: 99999\r\n\r\n{"took":'],
)
def test_an_answer_that_trickles_times_out(listen, opening):
    with pytest.raises(TimedOut):
        post(listen(trickling(opening)))


@pytest.mark.parametrize("status", [200, 503])
def test_the_status_decides_if_the_rest_could_not_change_it(listen, status):
    address = listen(trickling(b"HTTP/1.1 %d X\r\ncontent-length: 99999\r\n\r\n" % status))
    assert post(address, timeout=1).status == status


def test_a_larger_request_has_longer(listen):
    address = listen(trickling(b"", b"HTTP/1.1 204 No Content\r\n\r\n"))
    assert post(address, bytes(2 << 20), timeout=1).status == 204
    with pytest.raises(TimedOut):
        post(address, timeout=1)


def test_only_a_request_that_began_can_point_at_its_entries(listen):
    with Server() as down, pytest.raises(Unavailable) as refused:
        post(f"127.0.0.1:{down.server_port}")
    with pytest.raises(Unavailable) as broken:
        post(listen(lambda peer: peer.recv(1 << 16) and peer.recv(0)), timeout=20)
    assert (refused.value.blame, broken.value.blame) == (Blame.NONE, Blame.UNLIKELY)


@pytest.mark.parametrize("answer", [b"", b"ok", b"x" * 200_000], ids=len)
def test_a_connection_that_works_is_kept(server, answer):
    server.answer = lambda request: (200, {}, answer)
    deliver(HttpSender(server.url), [b"a", b"b", b"c"], batch_entries=1)
    assert len({request.peer for request in server.requests}) == 1


@pytest.mark.parametrize("status", [400, 401, 404, 503])
def test_the_try_after_a_failure_has_a_new_connection(server, status):
    server.answer = lambda request: status if request.peer == server.requests[0].peer else 200
    assert not deliver(HttpSender(server.url), [b"a", b"b"], auth_probe_interval=0.01)
    assert b"".join(request.body for request in server.accepted) == b"a\nb\n"


def test_the_try_after_a_failure_reads_the_tls_files_again(tmp_path):
    ours = tmp_path / "ours.pem"
    with Server(make_certificate(tmp_path / "theirs.pem")).start() as server:
        sender = HttpSender(server.url, ca_file=make_certificate(ours), client_certificate_file=ours)
        with RetryBuffer.in_memory() as buffer, Forwarder(buffer, sender, **QUICK) as forwarder:
            buffer.push(b"a")
            eventually(lambda: forwarder.status().failed_sends)
            ours.write_text("half written")
            eventually(lambda: "ours.pem" in forwarder.status().last_error)
            (tmp_path / "theirs.pem").replace(ours)
            assert forwarder.drain(20)
    assert [request.body for request in server.accepted] == [b"a\n"]


@pytest.mark.parametrize(
    ("exempt", "direct"),
    [("a.test, 127.0.0.0/8", True), ("127.0.0.1/8", True), ("10.0.0.0/8,::/0,x/y", False)],
)
def test_no_proxy_takes_ranges(server, monkeypatch, exempt, direct):
    with Server().start() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", exempt)
        deliver(HttpSender(server.url), [b"a"])
    assert (len(server.requests), len(proxy.requests)) == (direct, not direct)


def test_a_socks_proxy_is_used(server, listen, monkeypatch):
    asked = []

    def relay(peer):
        peer.recv(16)
        peer.sendall(b"\5\0")
        asked.append(int.from_bytes(peer.recv(16)[-2:]))
        peer.sendall(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(server.server_address) as far:
            while data := (source := select.select([peer, far], [], [])[0][0]).recv(1 << 16):
                (far if source is peer else peer).sendall(data)

    monkeypatch.setenv("ALL_PROXY", f"socks5://{listen(relay)}")
    deliver(HttpSender(server.url), [b"a"])
    assert (asked, server.accepted[0].body) == ([server.server_port], b"a\n")


def test_a_socks_proxy_without_its_package_is_not_bypassed(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "socks", None)
    proxy = server.url.replace("http", "socks5")
    with pytest.raises(ConfigError, match="PySocks"):
        HttpSender(server.url, proxy=proxy)
    monkeypatch.setenv("ALL_PROXY", proxy)
    assert "PySocks" in first_failure(HttpSender(server.url))
    assert not server.requests
