"""What a server's answer means for a batch, by protocol."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from spillq import BatchTooLarge, DeliveryError, Rejected, Unauthorized, Unavailable
from spillq._delivery.outcomes import error_for_status
from spillq._delivery.scrubbing import scrub
from spillq.http._bodies import BodyFormat
from spillq.http._endpoint import Response

Rules = Callable[[Response], DeliveryError | None]
"""Returns None for a delivered batch, and otherwise the error that the forwarder should see."""

PresetName = Literal["http", "otlp", "remote_write"]

_SETUP_FAULTS = (401, 403, 404, 405, 407)


def general_rules(response: Response) -> DeliveryError | None:
    """Only a status that blames the content (400, 422) gives up on it."""
    if 200 <= response.status < 300:
        return None
    retry_after = response.headers.get("retry-after")
    return error_for_status(response.status, retry_after=retry_after, problem=_problem(response))


def otlp_rules(response: Response) -> DeliveryError | None:
    """OTLP retries 429, 502, 503 and 504, and nothing else."""
    return _by_specification(response, retry=response.status in (429, 502, 503, 504))


def remote_write_rules(response: Response) -> DeliveryError | None:
    """Prometheus remote write retries 429 and every 5xx."""
    if response.status == 415:  # the receiver wants another version of the protocol
        return Unauthorized("HTTP 415: check the Content-Type and Content-Encoding headers")
    return _by_specification(response, retry=response.status == 429 or response.status >= 500)


def _by_specification(response: Response, *, retry: bool) -> DeliveryError | None:
    status = response.status
    if 200 <= status < 300:
        return None
    if retry:
        return Unavailable(f"HTTP {status}", response.headers.get("retry-after"))
    # The specifications would drop these too, but the fault is in the set-up and the data is good.
    if status < 400 or status in _SETUP_FAULTS:
        return Unauthorized(f"HTTP {status}: check the URL and the credentials")
    if status == 413:
        return BatchTooLarge("HTTP 413")
    return Rejected(f"HTTP {status}", status, _problem(response))


def _problem(response: Response) -> str | None:
    return scrub(response.body.decode(errors="replace")) or None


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
}
