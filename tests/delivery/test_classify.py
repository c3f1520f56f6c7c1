"""The default classifier against the real clients, on loopback."""

import socket
import subprocess
import urllib.request
from concurrent.futures import Future
from datetime import timedelta
from email.utils import formatdate
from enum import Enum
from http import HTTPStatus

import botocore.config
import botocore.exceptions
import botocore.session
import httpx
import pytest
import requests
import urllib3
from opentelemetry.sdk.trace.export import SpanExportResult

from spillq import BatchTooLarge, Delivered, DeliveryError, Rejected, RetryBuffer, Unauthorized, Unavailable
from spillq._delivery.judging.classify import Judge
from spillq._delivery.outcomes import TimedOut, parse_retry_after
from spillq._delivery.scrubbing import scrub
from spillq.testing import ScriptedSender, let_time_pass
from tests.delivery.receiver import Receiver
from tests.delivery.verdicts import verdict_on

NOW = 1_800_000_000.0


def post_with_requests(url, timeout):
    with requests.Session() as session:
        session.trust_env = False
        return session.post(url, b"[]", timeout=timeout)


def post_with_httpx(url, timeout):
    return httpx.post(url, content=b"[]", timeout=timeout, trust_env=False, verify=False)


CLIENTS = {
    "urllib": lambda url, timeout: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, b"[]", timeout
    ),
    "urllib3": lambda url, timeout: urllib3.request("POST", url, body=b"[]", timeout=timeout, retries=0),
    "requests": post_with_requests,
    "requests, raising": lambda url, timeout: post_with_requests(url, timeout).raise_for_status(),
    "httpx": post_with_httpx,
    "httpx, raising": lambda url, timeout: post_with_httpx(url, timeout).raise_for_status(),
}


def error_of(call, *arguments):
    try:
        outcome = call(*arguments)
    except Exception as error:
        outcome = error
    verdict = verdict_on(outcome, None, NOW)
    return verdict and verdict.error


def kind_of(outcome):
    return type(error_of(lambda: outcome))


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.mark.parametrize("client", CLIENTS)
def test_statuses(receiver, client):
    expected = {
        204: type(None),
        400: Rejected,
        401: Unauthorized,
        404: Unavailable,
        413: BatchTooLarge,
        429: Unavailable,
        500: DeliveryError,
        503: Unavailable,
        504: TimedOut,
    }
    for receiver.status, kind in expected.items():
        assert type(error_of(CLIENTS[client], receiver.url, 20)) is kind
    receiver.reply_headers = {"Retry-After": formatdate(NOW + 90, usegmt=True)}
    assert error_of(CLIENTS[client], receiver.url, 20).retry_after == 90


@pytest.mark.parametrize("client", ["urllib3", "requests", "httpx, raising"])
def test_a_refusal_keeps_the_problem_document(receiver, client):
    receiver.status, receiver.body = 422, b'{"title": "too old"}'
    error = error_of(CLIENTS[client], receiver.url, 20)
    assert (error.status, error.problem) == (422, {"title": "too old"})


@pytest.mark.parametrize("client", ["urllib", "urllib3", "requests", "httpx"])
def test_refused_silent_and_dropped_connections(receiver, client):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/?token=hunter2"
        refused = error_of(CLIENTS[client], url, 0.5)
        silent.listen()
        timed_out = error_of(CLIENTS[client], url, 0.05)
    receiver.replies_to_lose = 1
    for error in (refused, timed_out, error_of(CLIENTS[client], receiver.url, 20)):
        assert type(error) is (TimedOut if error is timed_out else Unavailable)
        assert "hunter2" not in str(error)


def test_botocore(receiver):
    config = botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy")
    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    client = botocore.session.Session().create_client(
        "kinesis", "eu-west-1", endpoint_url=receiver.url, config=config, **keys
    )

    def put(status, body):
        receiver.status, receiver.body = status, body.encode()
        records = [{"Data": b"x", "PartitionKey": "a"}]
        return type(error_of(lambda: client.put_records(StreamName="s", Records=records)))

    expected = {
        "ProvisionedThroughputExceededException": Unavailable,
        "KMSThrottlingException": Unavailable,
        "ResourceNotFoundException": Unavailable,
        "ExpiredTokenException": Unauthorized,
        "ValidationException": Rejected,
        "SomethingNew": DeliveryError,
    }
    assert {code: put(400, f'{{"__type": "{code}"}}') for code in expected} == expected
    assert put(503, "{}") is Unavailable
    assert put(200, '{"FailedRecordCount": 1}') is DeliveryError
    assert put(200, '{"FailedRecordCount": 0}') is type(None)
    receiver.replies_to_lose = 1
    assert put(200, "{}") is Unavailable
    assert kind_of(botocore.exceptions.NoCredentialsError()) is Unauthorized


def test_a_returned_failure_is_never_a_success():
    async def forgotten():
        pass

    failed = Future()
    failed.set_exception(ValueError())
    failures = [False, SpanExportResult.FAILURE, forgotten(), (n for n in ()), Future(), failed, ValueError()]
    failures += [HTTPStatus.BAD_GATEWAY, httpx.codes.GONE, subprocess.CompletedProcess([], 1), [True, False]]
    assert all(verdict_on(value, None, NOW) for value in failures)
    successes = [None, True, 0, "ok", {}, [], SpanExportResult.SUCCESS, HTTPStatus.OK]
    assert not any(verdict_on(value, None, NOW) for value in successes)


def finished(result):
    future = Future()
    future.set_result(result)
    return future


@pytest.mark.parametrize(
    "status",
    [302, 400, 401, 413, 422, 500, 503, 522, (503, ""), (7, 503), [201, 429], finished(503)],
    ids=lambda status: type(status).__name__,
)
def test_a_bare_failure_status_is_an_outage(buffer, forward, status):
    sender = ScriptedSender(then=status)
    buffer.push_many(range(10))
    forwarder = forward(buffer, sender)
    let_time_pass(forwarder, "10m")
    assert [entry.attempts for entry in buffer.entries()] == [0] * 10
    assert "HTTP status" in forwarder.status().last_error
    sender.then = 200
    let_time_pass(forwarder, "1m")
    assert (forwarder.status().delivered_entries, list(buffer.dead_letters)) == (10, [])


def acked(*sends):
    """For each `(payloads, result)` of one sender in turn, whether the result counted as delivered."""
    judge, found = Judge(None), []
    for payloads, result in sends:
        with RetryBuffer.in_memory() as buffer:
            buffer.push_many(payloads)
            with buffer.lease(len(payloads)) as batch:
                found.append(judge.verdict_on(result, NOW, batch) is None)
    return found


def test_no_failing_status_is_acked_even_if_the_batch_has_that_many_entries_or_bytes():
    statuses = [int(status) for status in (*HTTPStatus, 499, 522) if status >= 300]
    sends = [(payloads, it) for it in statuses for payloads in ([0] * it, [b"x" * it])]
    assert acked(([0], 200), ([0] * 200, 200), ([0], 0), *sends) == [True] * 3 + [False] * len(sends)
    assert not any(acked(*(([0], number) for number in range(400, 600))))


def test_a_sender_that_has_returned_a_count_is_believed():
    assert acked(([0] * 500, 500), ([0] * 250, 250), ([0] * 500, 500)) == [False, True, True]
    assert acked(([b"x" * 30], 31), ([b"x" * 502], 503), ([0, 0], [401, 402])) == [True] * 3
    assert acked(([b"x" * 449], 450), ([b"x" * 502], 503)) == [True, True]


def test_a_sender_may_return_its_length_on_success_and_a_status_on_failure():
    assert acked(([0] * 7, 7), ([0] * 500, 503), ([0] * 7, 500)) == [True, False, False]


@pytest.mark.parametrize(
    ("payload", "count"),
    [
        (0, len),
        (0, lambda batch: batch.events),
        (b"x", lambda batch: len(b"".join(batch.payloads)) + 3),
        (b"x", lambda batch: (len(batch), "rows")),
    ],
)
def test_a_sender_that_counts_repeats_only_its_first_batch(buffer, forward, payload, count):
    sender = ScriptedSender(then=count)
    buffer.push_many([payload] * 5000)
    let_time_pass(forward(buffer, sender), "1m")
    assert len(buffer) == len(buffer.dead_letters) == 0
    assert sum(map(len, sender.batches)) <= 5000 + 4 * 500


def test_a_sender_that_returns_the_length_gets_a_backlog_once_and_in_order(buffer, forward):
    buffer.push_many(range(5000))
    assert forward(buffer, sender := ScriptedSender(then=len)).drain(10)
    assert [it for batch in sender.batches for it in batch] == list(range(5000))


@pytest.mark.parametrize("entries", [500, 1500])
def test_a_status_of_500_for_500_entries_is_not_acked(buffer, forward, entries):
    buffer.push_many(range(entries))
    let_time_pass(forward(buffer, lambda batch: 500), "10m")
    assert len(buffer) == entries


@pytest.mark.parametrize("value", [0, 7, 150, 200, 204, 350, 600, [404, 7]])
def test_other_numbers_are_delivered(buffer, forward, value):
    buffer.push(1)
    let_time_pass(forward(buffer, lambda batch: value), 0)
    assert len(buffer) == 0


def test_an_enum_is_read_by_its_name():
    good = Enum("Code", "NO_ERROR NoError ERR_OK ERROR_NONE TRANSFERRED")
    bad = Enum("Code", "ERROR ERR_FULL SERVERERROR NO_ERROR_BUDGET UNAVAILABLE NOT_OK TIMED_OUT")
    assert {kind_of(member) for member in good} == {type(None)}
    assert {kind_of(member) for member in bad} == {DeliveryError}


class Ticket:
    pass


@pytest.mark.parametrize(
    ("result", "hook", "warnings"),
    [(Ticket(), None, 1), ([Ticket()], None, 1), (Ticket(), lambda outcome: Delivered, 0)]
    + [(plain, None, 0) for plain in (None, "id", b"", 1.5, 7, {"id": 1}, ["a"], SpanExportResult.SUCCESS)],
)
def test_an_unknown_type_is_delivered_with_one_warning(buffer, forward, caplog, result, hook, warnings):
    buffer.push_many(range(3))
    let_time_pass(forward(buffer, lambda batch: result, classify=hook, batch_entries=1), 0)
    assert (len(buffer), len(caplog.messages)) == (0, warnings)
    assert all("test_classify.Ticket" in line and "classify hook" in line for line in caplog.messages)


def test_a_wrapped_error_is_known_by_its_cause():
    wrapper = RuntimeError("upload failed")
    wrapper.__cause__ = ConnectionResetError()
    assert kind_of(wrapper) is kind_of(ExceptionGroup("", [wrapper])) is Unavailable
    wrapper.__cause__ = wrapper
    assert kind_of(wrapper) is DeliveryError


def test_the_hook_comes_first_and_the_default_after(buffer, forward):
    def classify(outcome):
        return {KeyError: Rejected, FileExistsError: Delivered}.get(type(outcome))

    buffer.push_many(range(3))
    sender = ScriptedSender(KeyError("time"), FileExistsError, False)
    let_time_pass(forward(buffer, sender, classify=classify, batch_entries=1), 1)
    assert sender.batches == [[0], [1], [2], [2]]
    assert [letter.reason for letter in buffer.dead_letters] == ["KeyError: 'time'"]


@pytest.mark.parametrize("hook", [lambda outcome: True, lambda outcome: 1 / 0, lambda outcome: ValueError])
def test_a_broken_hook_acks_nothing(hook):
    assert verdict_on(None, hook, NOW).text.startswith("classify failed")


def test_a_problem_that_cannot_be_stored_still_buries(buffer, forward):
    buffer.push(1)
    assert forward(buffer, ScriptedSender(Rejected("no", problem={1, 2}))).drain(10)
    assert [letter.problem for letter in buffer.dead_letters] == ["{1, 2}"]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(" 7 ", 7), (b"1.5", 1.5), (timedelta(minutes=1), 60), ("9" * 400, 3600), (formatdate(NOW + 5), 5)]
    + [(value, None) for value in ("soon", "", "-1", "nan", True, None, formatdate(NOW - 5))],
)
def test_retry_after(value, seconds):
    assert parse_retry_after(value, NOW) == seconds


@pytest.mark.parametrize(
    "text",
    [
        "redis://:hunter2@host/0",
        "https://bob:p@hunter2@host/",
        "https://bob:a/hunter2@host/",
        "https://bob:" + "hunter2" * 500 + "@host/",
        "Max retries exceeded with url: /v1?k=hunter2 (Caused by x)",
        "{'Authorization': 'Token hunter2'}",
        "Bearer hunter2hunter2",
        "Invalid header value b'Bearer hunter2\\n'",
        '{"api_key": "hunter2"}',
        "password=hunter2",
    ],
)
def test_secrets_are_scrubbed(text):
    assert "hunter2" not in scrub(text)


def test_error_text_is_one_short_printable_line():
    assert scrub("why?\r\n\x1b[2J\ud800") == "why? ?[2J?"
    assert len(scrub("x" * 10**7)) == 300
