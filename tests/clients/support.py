"""Runs one call of a real client, and says how it was judged."""

import json
import socket
from contextlib import contextmanager

import botocore.config
import botocore.session

from spillq import RetryBuffer, Unavailable
from spillq._delivery.outcomes import Blame, TimedOut
from tests.delivery.verdicts import verdict_on

NOW = 1_800_000_000.0


def outcome_of(call, *arguments):
    try:
        return call(*arguments)
    except Exception as error:
        return error


def name_of(verdict):
    """`Interrupted` is an outage that the batch may have caused."""
    if verdict is None:
        return "Delivered"
    error = verdict.error
    assert not verdict.text.startswith("classify failed"), verdict.text
    assert error.blame is not Blame.CERTAIN, "what is inferred is only a hint"
    if isinstance(error, Unavailable) and not isinstance(error, TimedOut):
        return "Unavailable" if error.blame is Blame.NONE else "Interrupted"
    return type(error).__name__


def judged(call, *arguments):
    return name_of(verdict_on(outcome_of(call, *arguments), None, NOW))


def verdict_for(payloads, send):
    with RetryBuffer.in_memory() as buffer:
        buffer.push_many(payloads)
        with buffer.lease(len(payloads)) as batch:
            return verdict_on(outcome_of(send, batch), None, NOW, batch)


def items_of(verdict):
    return verdict.items and {index: name_of(item) for index, item in verdict.items.items()}


def as_json(body, status=200, **headers):
    return status, {"content-type": "application/json", **headers}, json.dumps(body).encode()


def aws_client(service, url, timeout=20):
    config = botocore.config.Config(
        retries={"total_max_attempts": 1},
        proxies={},
        defaults_mode="legacy",
        inject_host_prefix=False,
        read_timeout=timeout,
        connect_timeout=timeout,
    )
    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    return botocore.session.Session().create_client(
        service, "eu-west-1", endpoint_url=url, config=config, **keys
    )


@contextmanager
def closed_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
