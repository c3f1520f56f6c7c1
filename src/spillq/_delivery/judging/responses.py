"""What an HTTP response means, whichever client it comes from."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from spillq._delivery.judging.elasticsearch import error_for_bulk
from spillq._delivery.outcomes import DeliveryError, Unavailable, error_for_status, parse_retry_after
from spillq._delivery.scrubbing import scrub

_MOST_PROBLEM_BYTES = 64 << 10
_BULK_HEAD = 200  # bytes, within which a bulk answer says whether it has errors
_HAS_ERRORS = re.compile(rb'"errors"\s*:\s*true')
_LOGIN = re.compile(r"log[-_]?[io]n|sign[-_]?in|auth|sso|saml|portal", re.IGNORECASE)


def status_in(response: object) -> int | None:
    for holder, name in (response, "status_code"), (response, "status"), (_meta(response), "status"):
        if isinstance(status := getattr(holder, name, None), int) and 100 <= status < 600:
            return status
    return None


def error_for_response(response: object, now: float) -> DeliveryError | None:
    if (status := status_in(response)) is None:
        return None
    delay = parse_retry_after(_header(response, "Retry-After"), now)
    if _went_astray(response):
        return Unavailable(f"HTTP {status} came from a page that the request was redirected to", delay)
    body = _body_of(response)
    if 200 <= status < 300:
        if isinstance(body, bytes) and _HAS_ERRORS.search(body, 0, _BULK_HEAD):
            body = _decoded(body)
        return error_for_bulk(body) if isinstance(body, Mapping) else None
    problem = _decoded(body[:_MOST_PROBLEM_BYTES]) if isinstance(body, bytes) else body
    return error_for_status(status, retry_after=delay, problem=problem)


def _meta(response: object) -> object:
    """Elasticsearch's client keeps the status and the headers apart from the body."""
    return getattr(response, "meta", None)


def _header(response: object, name: str) -> Any:
    headers = getattr(response, "headers", None) or getattr(_meta(response), "headers", None)
    return (headers.get(name) or headers.get(name.lower())) if hasattr(headers, "get") and headers else None


def _body_of(response: object) -> object:
    """The body, if the client has read it already: reading it here could block."""
    for name in (
        ("_content", "_body", "body") if isinstance(response, BaseException) else ("_content", "_body")
    ):
        if isinstance(body := getattr(response, name, None), bytes | str | Mapping) and body:
            return body.encode(errors="replace") if isinstance(body, str) else body
    return None


def _decoded(body: bytes) -> object:
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return scrub(body[:_MOST_PROBLEM_BYTES].decode(errors="replace"))


def _went_astray(response: Any) -> bool:
    """Whether a redirect led to a web page, or made the client drop the request's body."""
    hops = [(status_in(hop), _method_of(hop)) for hop in _history_of(response)]
    if not hops and getattr(response, "_method", None) != "GET":
        return False
    is_page = "html" in str(_header(response, "Content-Type"))
    if not hops:  # urllib keeps no history
        return is_page and bool(_LOGIN.search(str(getattr(response, "url", "")).split("/", 3)[-1]))
    # 303 says that the request was processed, and where to read of it.
    dropped = any(status in (301, 302) and method != "GET" for status, method in hops)
    return is_page or (dropped and _method_of(response) == "GET")


def _history_of(response: object) -> list[object]:
    history = getattr(response, "history", None) or getattr(getattr(response, "retries", None), "history", ())
    hops = history if isinstance(history, list | tuple) else ()
    return [hop for hop in hops if status_in(hop) in range(300, 400)]


def _method_of(response: object) -> object:
    return getattr(response, "method", None) or getattr(getattr(response, "request", None), "method", None)
