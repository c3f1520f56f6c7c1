import base64
import json
import os
from datetime import UTC, datetime

import pytest

from spillq import ConfigError, Forwarder, RetryBuffer
from spillq._delivery.outcomes import (
    BatchTooLarge,
    DeliveryError,
    Rejected,
    TimedOut,
    Unauthorized,
    Unavailable,
)
from spillq.http import HttpSender, Response, general_rules, otlp_rules, remote_write_rules
from tests.http.pages import examples, run_example
from tests.http.server import Server, make_certificate
from tests.support import assert_balanced, eventually

QUICK = {"backoff_base": 0.005, "backoff_max": 0.02, "linger": 0}


def deliver(sender, payloads, attrs=None, **settings):
    """Forward the payloads to the end, and return the dead letters."""
    with RetryBuffer.in_memory() as buffer:
        buffer.push_many(payloads, attrs=attrs)
        with Forwarder(buffer, sender, **QUICK, **settings) as forwarder:
            assert forwarder.drain(20), forwarder.status()
        assert not assert_balanced(buffer).dropped_entries
        return list(buffer.dead_letters)


def first_failure(sender):
    with RetryBuffer.in_memory() as buffer, Forwarder(buffer, sender, **QUICK) as forwarder:
        buffer.push(b"kept")
        error = eventually(lambda: forwarder.status().last_error)
        assert len(buffer) == 1
        return error


@pytest.mark.parametrize(
    ("payloads", "body"),
    [
        ([b'{"a":1}', b"plain"], b'{"a":1}\nplain\n'),
        ([b"one\n", b"two\r\n"], b"one\ntwo\n"),
        ([{"a": "x\ny"}, "text", 3, b"{}"], b'{"a":"x\\ny"}\n"text"\n3\n{}\n'),
        ([b'{\n "a": 1\n}'], b'{ "a": 1}\n'),
        ([b'{"index":{}}\n{"a":1}\n'], b'{"index":{}}\n{"a":1}\n'),
        (["\udcff", [datetime(2030, 1, 1, tzinfo=UTC)]], b'"\\udcff"\n["2030-01-01T00:00:00Z"]\n'),
    ],
)
def test_ndjson_has_a_line_for_each_record(server, payloads, body):
    assert not deliver(HttpSender(server.url + "/in?x=1"), payloads)
    [request] = server.requests
    assert (request.path, request.body) == ("/in?x=1", body)
    assert request.headers["content-type"] == "application/x-ndjson"


@pytest.mark.parametrize(("body", "bad"), [("ndjson", b"two\nlines"), ("json", b"1,2")])
def test_a_payload_that_would_pass_for_two_is_a_dead_letter(server, body, bad):
    [dead] = deliver(HttpSender(server.url, body=body), [b"1", bad, b"3"])
    assert dead.payload == bad
    assert [request.body.strip(b"[]\n") for request in server.requests] == [b"1", b"3"]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_a_large_json_array_arrives_whole(server, compression):
    records = [{"n": number, "pad": "x" * 999} for number in range(300)]
    deliver(HttpSender(server.url, body="json", compression=compression), [b'{"n":-1}', *records])
    [request] = server.requests
    assert json.loads(request.body) == [{"n": -1}, *records]
    assert request.headers["content-encoding"] == compression


def test_raw_payloads_go_in_order_and_a_refused_one_goes_once(server):
    server.script += [200, 503, 200, (400, {}, b"no good")]
    [dead] = deliver(HttpSender(server.url, body="raw"), [b"a", b"b", b"c", "d", {"e": 1}])
    assert [request.body for request in server.requests] == [b"a", b"b", b"b", b"c", b"d", b'{"e":1}']
    assert (dead.payload, dead.status, dead.problem) == (b"c", 400, "no good")
    assert len({request.peer for request in server.requests}) == 3  # a new connection after each failure
    assert len({request.headers["idempotency-key"] for request in server.requests}) == 5


def test_a_retry_repeats_its_idempotency_key(server):
    server.script += [503]
    deliver(HttpSender(server.url), [b"a", b"b", b"c"], batch_entries=2)
    first, retry, other = (request.headers["idempotency-key"] for request in server.requests)
    assert first == retry != other


def test_a_body_limit_splits_batches(server):
    server.answer = lambda request: 413 if len(request.body) > 20 else 200
    lines = [b"%04d" % number for number in range(40)]
    assert not deliver(HttpSender(server.url), lines)
    assert b"".join(request.body for request in server.accepted).split() == lines


@pytest.mark.parametrize(
    ("rules", "kind", "statuses"),
    [
        (general_rules, type(None), [200, 202, 204]),
        (general_rules, Unavailable, [302, 404, 429, 503]),
        (general_rules, DeliveryError, [500]),
        (general_rules, Rejected, [400, 422]),
        (otlp_rules, Unavailable, [415, 429, 501, 502, 503, 507, 521]),
        (otlp_rules, TimedOut, [408, 504]),
        (otlp_rules, Unauthorized, [301, 307, 401, 403, 404, 405]),
        (otlp_rules, Rejected, [400, 422]),
        (otlp_rules, DeliveryError, [500]),
        (otlp_rules, BatchTooLarge, [413]),
        (remote_write_rules, Unavailable, [408, 429, 500, 501, 503]),
        (remote_write_rules, Unauthorized, [302, 401, 404, 415]),
        (remote_write_rules, Rejected, [400, 409]),
    ],
)
def test_presets_follow_their_protocols(rules, kind, statuses):
    assert {type(rules(Response(status, {}, b""))) for status in statuses} == {kind}


@pytest.mark.parametrize("rules", ["http", "otlp", "remote_write"])
def test_retry_after_reaches_the_forwarder(server, rules, clock):
    server.script += [(429, {"Retry-After": "120"}, b"")]
    with RetryBuffer.in_memory(clock=clock) as buffer:
        buffer.push(b"a")
        with Forwarder(buffer, HttpSender(server.url, rules=rules), linger=0) as forwarder:
            eventually(lambda: forwarder.status().failed_sends)
            status = forwarder.status()
            assert 120 <= status.next_attempt_at - status.last_error_at < 150


@pytest.mark.parametrize("rules", ["http", "otlp", "remote_write", lambda response: None])
def test_a_redirect_is_neither_followed_nor_delivered(server, rules):
    server.answer = lambda request: (307, {"location": server.url + "/elsewhere"}, b"")
    assert "307" in first_failure(HttpSender(server.url, rules=rules))
    assert {request.path for request in server.requests} == {"/"}


def test_own_rules_can_read_the_answer(server):
    server.script += [(200, {}, b"busy")]
    deliver(HttpSender(server.url, rules=lambda it: Unavailable() if it.body == b"busy" else None), [b"a"])
    assert len(server.requests) == 2


def test_a_huge_answer_does_not_spoil_the_next_request(server):
    server.script += [(200, {}, b"x" * 17_000_000)]
    deliver(HttpSender(server.url), [b"a", b"b"], batch_entries=1)
    assert [request.body for request in server.requests] == [b"a\n", b"b\n"]


def test_a_silent_server_times_out(server):
    server.answer = server.hang
    assert "timed out" in first_failure(HttpSender(server.url, timeout=0.05))


def test_headers_are_fetched_for_each_try_and_attrs_can_add_to_them(server):
    tokens = iter([None, "old", "new"])
    server.answer = lambda request: 200 if request.headers["authorization"] == "Bearer new" else 401
    sender = HttpSender(
        server.url,
        headers=lambda: {"Authorization": "Bearer " + next(tokens)},
        attr_headers={"t": "X-Tenant"},
    )
    assert not deliver(sender, [b"a"], {"t": "blue", "private": "x"}, auth_probe_interval=0.01)
    assert [request.headers["x-tenant"] for request in server.requests] == ["blue", "blue"]


def test_an_attr_stays_one_header(server):
    [dead] = deliver(HttpSender(server.url, attr_headers={"t": "X-Tenant"}), [b"a"], {"t": "a\r\nb: c"})
    assert "'t'" in dead.reason
    assert not server.requests


def test_the_receiver_is_told_of_a_gap(server):
    buffer = RetryBuffer.in_memory(max_entries=2)
    with buffer, Forwarder(buffer, HttpSender(server.url), batch_entries=1, **QUICK) as forwarder:
        forwarder.pause()
        for number in range(5):
            buffer.push(number)
        forwarder.resume()
        assert forwarder.drain(20)
    assert [request.headers["spillq-lost-entries"] for request in server.requests] == ["3", None]


def test_secrets_reach_no_error_or_dead_letter(server, caplog):
    with Server() as down:
        sender = HttpSender(down.url.replace("//", "//user:canary1@") + "/canary2?key=canary3")
        assert "refused" in (error := first_failure(sender))
    server.answer = lambda request: (400, {}, f"bad {request.headers['x-team']}".encode())
    [dead] = deliver(HttpSender(server.url, headers={"X-Team": "canary4"}), [b"a"])
    assert "canary" not in f"{sender!r} {error} {dead} {caplog.text}"


def test_a_proxy_comes_from_the_argument_or_the_environment(server, monkeypatch):
    with Server().start() as proxy:
        deliver(HttpSender(server.url.replace("//", "//me:p%40ss@") + "/in", proxy=proxy.url), [b"given"])
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//via:word@"))
        deliver(HttpSender(server.url), [b"environment"])
        deliver(HttpSender(server.url, proxy=False), [b"off"])
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        deliver(HttpSender(server.url), [b"exempt"])
    given, environment = proxy.requests
    assert given.path == server.url + "/in"
    assert given.headers["authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert environment.headers["proxy-authorization"] == "Basic " + base64.b64encode(b"via:word").decode()
    assert [request.body for request in server.requests] == [b"off\n", b"exempt\n"]


def test_tls_is_verified_both_ways(tmp_path):
    pem = make_certificate(tmp_path / "all.pem")
    with Server(pem).start() as server:
        assert "CERTIFICATE_VERIFY_FAILED" in first_failure(HttpSender(server.url))
        first_failure(HttpSender(server.url, ca_file=pem))
        deliver(HttpSender(server.url, ca_file=pem, client_certificate_file=pem), [b"a"])
    assert [request.body for request in server.requests] == [b"a\n"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_connection(server):
    sender = HttpSender(server.url)
    deliver(sender, [b"before"])
    if not (pid := os.fork()):
        try:
            deliver(sender, [b"child"])
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    deliver(sender, [b"after"])
    before, child, after = (request.peer for request in server.requests)
    assert before == after != child


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"url": "user:canary@collector:80"}, "URL"),
        ({"url": "ftp://user:canary@collector"}, "URL"),
        ({"url": None}, "URL"),
        ({"body": "xml"}, "body"),
        ({"labels": {"job": "shop"}}, "loki"),
        ({"rules": "grpc"}, "rules"),
        ({"timeout": 0}, "timeout"),
        ({"compression": "zip"}, "compression"),
        ({"rules": "remote_write", "compression": "gzip"}, "snappy"),
        ({"headers": {"X-Key": "canary\nmore"}}, "X-Key"),
        ({"headers": {"X-Key: canary": ""}}, "header name"),
        ({"proxy": "ftp://relay"}, "proxy"),
        ({"ca_file": "missing.pem"}, "missing.pem"),
    ],
)
def test_bad_options_are_named_at_once(options, named):
    with pytest.raises(ConfigError, match=named) as raised:
        HttpSender(**{"url": "http://collector.invalid", **options})
    assert "canary" not in str(raised.value)


@pytest.mark.parametrize("code", examples("exporters.md"), ids=lambda code: str(len(code)))
def test_the_documented_examples_deliver(code, server, tmp_path):
    run_example(code, server.url, tmp_path)
    assert server.accepted
