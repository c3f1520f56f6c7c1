"""What a server's answer means for a batch, by protocol."""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from spillq import BatchTooLarge, DeliveryError, Rejected, Unauthorized, Unavailable
from spillq._delivery.outcomes import as_hint, error_for_status, inferred
from spillq._delivery.scrubbing import scrub
from spillq.http._bodies import BodyFormat
from spillq.http._elasticsearch import bulk_error, is_bulk_answer
from spillq.http._endpoint import Response

Rules = Callable[[Response], DeliveryError | None]
"""Returns None for a delivered batch, and otherwise the error that the forwarder should see."""

PresetName = Literal["http", "otlp", "remote_write", "elasticsearch", "loki", "influx"]

_SETUP_FAULTS = (401, 403, 404, 405, 407)
_MOST_PROBLEM_BYTES = 4 << 10
_PAGE = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|!--|\?xml|html|head|body|form|title|meta)")
_LOGIN = re.compile(
    rb"""(?i)type\s*=\s*["']?password|name\s*=\s*["']?SAMLRequest"""
    rb"|<(title|h1|form)\b[^<]{0,200}\b(log|sign)[ _-]?(in|on)\b"
)


def general_rules(response: Response) -> DeliveryError | None:
    """Only a status that blames the content (400, 422) gives up on it."""
    if 200 <= response.status < 300:
        return _login_page(response) or bulk_error(response)
    retry_after = response.headers.get("retry-after")
    return error_for_status(response.status, retry_after=retry_after, problem=_problem(response))


def otlp_rules(response: Response) -> DeliveryError | None:
    """OTLP would drop the data at most statuses, such as a proxy's 500. Here only the content is refused."""
    return _setup_fault(response) or (None if 200 <= response.status < 300 else general_rules(response))


def remote_write_rules(response: Response) -> DeliveryError | None:
    """Prometheus remote write retries 429 and every 5xx. A 408 is a proxy's time-out."""
    if response.status == 415:  # the receiver wants another version of the protocol
        return _error(Unauthorized, response, ": check the Content-Type and Content-Encoding headers")
    if (error := _setup_fault(response)) or 200 <= response.status < 300:
        return error
    if response.status in (408, 429) or response.status >= 500:
        error = Unavailable(f"HTTP {response.status}", response.headers.get("retry-after"))
        error.status, error.problem = response.status, _problem(response)
        return error if response.status == 429 else as_hint(error)
    return _error(BatchTooLarge if response.status == 413 else Rejected, response)


def _bulk_rules(response: Response) -> DeliveryError | None:
    return general_rules(response) or (None if is_bulk_answer(response) else _unexpected(response))


def _line_rules(response: Response) -> DeliveryError | None:
    """Loki and InfluxDB answer 204. Loki's 260 says that it threw the lines away."""
    is_stored = response.status in (200, 202, 204) and not _PAGE.match(response.body)
    return general_rules(response) or (None if is_stored else _unexpected(response))


def _setup_fault(response: Response) -> DeliveryError | None:
    """The specifications would drop the data, but it is good, and someone can put the set-up right."""
    if 200 <= response.status < 300:
        return _login_page(response)
    if response.status < 400 or response.status in _SETUP_FAULTS:
        return _error(Unauthorized, response, ": check the URL and the credentials")
    return None


def _login_page(response: Response) -> DeliveryError | None:
    if _PAGE.match(response.body) and _LOGIN.search(response.body):
        return _error(Unauthorized, response, " with a login page: check the URL and the credentials")
    return None


def _unexpected(response: Response) -> DeliveryError:
    return as_hint(_error(Unavailable, response, " is not this protocol's answer to data that was stored"))


def _error(kind: type[DeliveryError], response: Response, remark: str = "") -> DeliveryError:
    return inferred(kind, f"HTTP {response.status}{remark}", response.status, _problem(response))


def _problem(response: Response) -> str | None:
    return scrub(response.body[:_MOST_PROBLEM_BYTES].decode(errors="replace")) or None


class Preset(NamedTuple):
    rules: Rules
    body: BodyFormat
    headers: Mapping[str, str]


PRESETS: dict[str, Preset] = {
    "http": Preset(general_rules, "ndjson", {}),
    "otlp": Preset(otlp_rules, "raw", {"content-type": "application/x-protobuf"}),
    "remote_write": Preset(
        remote_write_rules,
        "raw",
        {
            "content-type": "application/x-protobuf",
            "content-encoding": "snappy",
            "x-prometheus-remote-write-version": "0.1.0",
        },
    ),
    "elasticsearch": Preset(_bulk_rules, "elasticsearch", {}),
    "loki": Preset(_line_rules, "loki", {}),
    "influx": Preset(_line_rules, "influx", {}),
}
