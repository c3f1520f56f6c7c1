"""Elasticsearch and Loki, against servers that answer as they do; and what no rules may ack."""

import json
from collections import Counter
from datetime import UTC, datetime

import pytest

from spillq import Forwarder, RetryBuffer
from spillq._delivery.outcomes import Blame
from spillq.http import HttpSender, Response
from spillq.http._rules import PRESETS
from tests.http.test_sender import QUICK, deliver, first_failure

JSON = {"content-type": "application/json"}
LOGIN = b'<!DOCTYPE html><html><title>Acme</title><form><input name="p" type="password"></form></html>'


class Bulk:
    """Stores each document, unless `status_for` gives it a failure."""

    def __init__(self, server, status_for=lambda document: 201):
        self.stored, self.ids, self.status_for = [], set(), status_for
        server.answer = self

    def __call__(self, request):
        lines = [json.loads(line) for line in request.body.splitlines()]
        items = [self.item(*pair) for pair in zip(lines[::2], lines[1::2], strict=True)]
        errors = any("error" in result for item in items for result in item.values())
        return 200, JSON, json.dumps({"took": 1, "errors": errors, "items": items}).encode()

    def item(self, action, document):
        [(name, target)] = action.items()
        status = 409 if target.get("_id") in self.ids else self.status_for(document)
        result = {"_index": "logs" * 50, "status": status}
        if status == 201:
            self.stored.append(document)
            self.ids.add(target.get("_id", ""))
        else:
            result["error"] = {"type": f"type_{status}", "reason": f"because of {document}"}
        return {name: result}


def failing_once(statuses):
    return lambda document: 400 if document.get("bad") else statuses.pop(document["n"], 201)


@pytest.mark.parametrize("rules", ["elasticsearch", "http"])
def test_a_long_bulk_answer_is_settled_by_item(server, rules):
    bulk = Bulk(server, failing_once({7: 429, 498: 503}))
    documents = [{"n": number, "bad": number == 499} for number in range(500)]
    pairs = [b'{"index":{}}\n' + json.dumps(it).encode() for it in documents]
    [dead] = deliver(HttpSender(server.url, rules=rules), pairs if rules == "http" else documents)
    assert sorted(it["n"] for it in bulk.stored) == list(range(499))
    assert sum(request.body.count(b"\n") for request in server.requests) == 2 * 502
    assert (dead.status, dead.problem["reason"]) == (400, "because of {'n': 499, 'bad': True}")


def test_each_kind_of_payload_becomes_a_document(server):
    bulk = Bulk(server, lambda document: 400 if "bad" in document else 201)
    own = b'{"index":{"_index":"other"}}\n{"a":3}\n{"create":{}}\n{"a":4}\n'
    payloads = [{"a": 1}, b'{\n"a": 2}', own, {"bad": 1}, b"plain \xff", "two\nlines", b'{"delete":{}}']
    [dead] = deliver(HttpSender(server.url, rules="elasticsearch"), payloads)
    assert dead.payload == {"bad": 1}
    found = [it.get("a") or it.get("message") or it for it in bulk.stored]
    assert found == [1, 2, 3, 4, "plain \\xff", "two\nlines", {"delete": {}}]
    assert datetime.fromisoformat(bulk.stored[4]["@timestamp"]) <= datetime.now(UTC)


def test_a_lost_bulk_answer_stores_nothing_twice(server):
    bulk = Bulk(server)
    server.answer = lambda request: (bulk(request), 504)[len(server.requests) == 1]
    assert not deliver(HttpSender(server.url, rules="elasticsearch"), [{"n": 1}, {"n": 2}])
    assert bulk.stored == [{"n": 1}, {"n": 2}]


def test_items_that_all_fail_alike_may_be_an_outage(server):
    bulk = Bulk(server, lambda document: 400 if len(server.requests) == 1 else 201)
    assert not deliver(HttpSender(server.url, rules="elasticsearch"), [{"n": n} for n in range(20)])
    assert len(bulk.stored) == 20


@pytest.mark.parametrize("rules", ["elasticsearch", "http"])
@pytest.mark.parametrize(
    "answer",
    [
        b'{"took":1,"errors":true}',
        b'{"took":1,"errors":true,"items":[{"index":{"sta',
        b'{"items":[{"index":{"status":429,"error":{}}}]}',
    ],
)
def test_a_bulk_answer_that_does_not_match_the_request_acks_nothing(server, rules, answer):
    server.script.append((200, JSON, answer))
    Bulk(server)
    assert not deliver(HttpSender(server.url, rules=rules), [b'{"index":{}}\n{}'] * 2)
    assert server.requests[1].body == server.requests[0].body


@pytest.mark.parametrize("rules", PRESETS)
def test_a_login_page_is_not_delivery(server, rules):
    server.answer = lambda request: (200, {"content-type": "text/html"}, LOGIN)
    assert "login page" in first_failure(HttpSender(server.url, rules=rules))


@pytest.mark.parametrize(
    "answer", [b"OK", b"<html><title>Thanks</title><a>Log in</a></html>", b'{"errors":[],"items":3}', b"{"]
)
def test_other_answers_of_200_are_delivery(server, answer):
    server.answer = lambda request: (200, {"content-type": "text/html"}, answer)
    assert not deliver(HttpSender(server.url), [b"a"])
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("rules", "status", "answer"),
    [("elasticsearch", 200, b"{}"), ("loki", 260, b"blocked"), ("influx", 200, b"<html>Welcome</html>")],
)
def test_a_success_that_the_protocol_does_not_give_is_not_delivery(server, rules, status, answer):
    server.answer = lambda request: (status, {}, answer)
    assert str(status) in first_failure(HttpSender(server.url, rules=rules))


@pytest.mark.parametrize("rules", PRESETS)
def test_a_status_is_only_a_hint(rules):
    def judge(status):
        return PRESETS[rules].rules(Response(status, {}, b"why"))

    assert all(judge(status).blame < Blame.CERTAIN for status in range(300, 600))
    assert (judge(429).blame, judge(503).blame) == (Blame.NONE, Blame.UNLIKELY)


def test_a_function_makes_the_body(server):
    sender = HttpSender(server.url, body=lambda batch: ",".join(batch.payloads), compression="gzip")
    deliver(sender, ["a", "b"])
    assert [request.body for request in server.requests] == [b"a,b"]


def moment(nanoseconds):
    return datetime.fromtimestamp(nanoseconds // 10**9, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Loki:
    """Its distributor refuses old and long lines, and then its ingester those that are too far behind."""

    def __init__(self, server, *, oldest=0, behind=0):
        self.got, self.oldest, self.behind = Counter(), oldest * 1e9, behind * 1e9
        server.answer = self

    def __call__(self, request):
        [stream] = json.loads(request.body)["streams"]
        self.labels, invalid, valid = stream["stream"], Counter(), []
        for time, line in ((int(time), line) for time, line in stream["values"]):
            if time < self.oldest:
                invalid[f"entry for stream '{{}}' has timestamp too old: {moment(time)}, oldest accept"] += 1
            elif len(line) > 20:
                invalid[f"Max entry size '20' bytes exceeded for stream '{{}}', length '{len(line)}'"] += 1
            else:
                valid.append((time, line))
        self.got.update(line for time, line in valid if time >= self.behind)
        if late := [time for time, _ in valid if time < self.behind]:
            listed = [f"entry with timestamp {it} ignored, reason: 'entry too far behind',\n" for it in late]
            total = f"user 'fake', total ignored: {len(late)} out of {len(valid)} for stream: {{}}"
            return 400, {}, "".join([*listed[:10], total]).encode()
        texts = [f"{count} errors like: " * (invalid.total() > 1) + text for text, count in invalid.items()]
        return (400, {}, "; ".join(texts).encode()) if invalid else 204


def send_to_loki(server, clock, lines):
    """Push a line each half second. Return the dead letters."""
    with RetryBuffer.in_memory(clock=clock) as buffer:
        for line in lines:
            buffer.push(line)
            clock.advance(0.5)
        with Forwarder(buffer, HttpSender(server.url, rules="loki"), **QUICK) as forwarder:
            while not forwarder.drain(0.01):
                clock.advance(1)
        return list(buffer.dead_letters)


@pytest.mark.parametrize(
    ("limit", "stale", "long", "said"),
    [("behind", 25, 0, "too far behind"), ("oldest", 25, 3, "too old"), ("oldest", 0, 1, "Max entry size")],
)
def test_loki_gets_each_line_once_and_refused_ones_are_dead_letters(server, clock, limit, stale, long, said):
    loki = Loki(server, **{limit: clock.time() + stale / 2 - 0.1})
    lines = [f"line {number}" + "!" * 20 * (40 <= number < 40 + long) for number in range(60)]
    dead = send_to_loki(server, clock, lines)
    refused = lines[:stale] + lines[40 : 40 + long]
    assert sorted(it.payload for it in dead) == sorted(refused)
    assert loki.got == Counter(line for line in lines if line not in refused)
    assert said in dead[0].problem


def test_a_refusal_that_loki_hides_behind_another_is_not_acked(server, clock):
    loki = Loki(server, behind=clock.time() + 0.4)
    lines = ["late", "good", "long" * 10, "fine"]
    assert {it.payload for it in send_to_loki(server, clock, lines)} == {"late", "long" * 10}
    assert set(loki.got) == {"good", "fine"}


def test_loki_gets_labels_and_times_that_are_distinct_and_survive_a_retry(server):
    loki = Loki(server)
    server.script.append(503)
    sender = HttpSender(
        server.url, rules="loki", labels={"job": "shop"}, attr_headers={"org": "X-Scope-OrgID"}
    )
    deliver(sender, [b"same", b"same", {"a": 1}], {"org": "blue", "k8s.pod": "p1"})
    first, retry = server.requests
    assert first.body == retry.body and retry.headers["x-scope-orgid"] == "blue"
    assert (loki.labels, loki.got) == ({"job": "shop", "k8s_pod": "p1"}, {"same": 2, '{"a":1}': 1})
    assert len({time for time, _ in json.loads(retry.body)["streams"][0]["values"]}) == 3
