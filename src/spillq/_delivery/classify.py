"""From whatever `send` raised or returned to a kind of failure, or none. No client library is imported."""

import errno
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NamedTuple

import msgspec

from spillq._buffer import LeaseBase, packed_note, status_of
from spillq._delivery.aws import error_for_aws
from spillq._delivery.outcomes import (
    Delivered,
    DeliveryError,
    Rejected,
    Unauthorized,
    Unavailable,
    error_for_status,
)
from spillq._delivery.scrubbing import scrub
from spillq._errors import InvalidEntry

Classification = DeliveryError | Delivered | type[DeliveryError] | type[Delivered] | None
Classifier = Callable[[Any], Classification]

_MOST_CAUSES = 8
_MOST_PROBLEM_BYTES = 64 << 10
_SUCCESS_STATUSES = range(200, 209)
_FAILURE_STATUSES = frozenset((*range(300, 309), *range(400, 600)))


_CLASSES: tuple[tuple[type[DeliveryError], str, str], ...] = (
    (Unavailable, "builtins", "ConnectionError TimeoutError"),
    (Unavailable, "socket", "gaierror herror"),
    (Unavailable, "ssl", "SSLError"),
    (Unavailable, "http", "BadStatusLine IncompleteRead ImproperConnectionState"),
    (Unavailable, "urllib", "URLError"),
    (Unavailable, "asyncio", "IncompleteReadError"),
    (Unavailable, "smtplib", "SMTPServerDisconnected SMTPConnectError"),
    (Unavailable, "requests", "ConnectionError Timeout ChunkedEncodingError RetryError TooManyRedirects"),
    (Unavailable, "httpx", "TimeoutException NetworkError RemoteProtocolError ProxyError TooManyRedirects"),
    (Unavailable, "urllib3", "PoolError TimeoutError ProtocolError SSLError ProxyError"),
    (Unavailable, "aiohttp", "ClientConnectionError ClientPayloadError"),
    (Unavailable, "botocore", "ConnectionError HTTPClientError IncompleteReadError"),
    (Unauthorized, "botocore", "NoCredentialsError PartialCredentialsError CredentialRetrievalError"),
    (Unauthorized, "botocore", "TokenRetrievalError UnauthorizedSSOTokenError"),
)
_BY_CLASS = {(package, name): kind for kind, package, names in _CLASSES for name in names.split()}
_NETWORK_DOWN = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL}


class Verdict(NamedTuple):
    """A failure, in the form in which it is stored and logged."""

    error: DeliveryError
    text: str
    status: int | str | None = None
    problem: bytes = b""
    items: Mapping[int, "Verdict"] | None = None
    """If not None, only the entries at these indices of `batch.payloads` failed. The rest were delivered."""


class Judge:
    """Classifies the outcomes of one forwarder's sends."""

    def __init__(self, hook: Classifier | None) -> None:
        self._hook = hook

    def verdict_on(self, outcome: object, now: float, batch: LeaseBase[Any] | None = None) -> Verdict | None:
        return verdict_on(outcome, self._hook, now, batch)


def verdict_on(
    outcome: object, hook: Classifier | None, now: float, batch: LeaseBase[Any] | None = None
) -> Verdict | None:
    """Classify an outcome, with the user's hook first. None means delivered. This never raises."""
    try:
        chosen = hook(outcome) if hook else None
        found = chosen() if isinstance(chosen, type) else chosen
        if isinstance(found, Delivered):
            return None
        if found is not None and not isinstance(found, DeliveryError):
            raise TypeError(f"it returned a {type(found).__name__}, not a DeliveryError, Delivered or None")
        error = found or default_classify(outcome, now)
        if error is None and batch is not None:
            error = _of_bare_status(outcome, batch)
        return None if error is None else _verdict(error, outcome)
    except Exception as cause:
        return Verdict(DeliveryError(), f"classify failed with {_describe(cause)}")


def _verdict(error: DeliveryError, outcome: object) -> Verdict:
    text = scrub(error) or _describe(outcome if isinstance(outcome, BaseException) else error)
    if not isinstance(error, Rejected):
        return Verdict(error, text)
    try:
        problem = packed_note("problem", error.problem)
    except InvalidEntry:
        problem = packed_note("problem", scrub(error.problem))
    return Verdict(error, text, status_of(error.status), problem)


def _describe(error: BaseException) -> str:
    return scrub(f"{type(error).__name__}: {scrub(error)}".removesuffix(": "))


def default_classify(outcome: object, now: float) -> DeliveryError | None:
    if outcome is None or outcome is True:
        return None
    if not isinstance(outcome, BaseException):
        return _of_value(outcome, now)
    cause: BaseException | None = outcome
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        if error := _of_exception(cause, now):
            return error
        cause = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__cause__
    return DeliveryError(_describe(outcome))


def _of_exception(error: BaseException, now: float) -> DeliveryError | None:
    if isinstance(error, DeliveryError):
        return error
    response = getattr(error, "response", None)
    if found := error_for_aws(response, now) or _of_response(response, now) or _of_response(error, now):
        return found
    for base in type(error).__mro__:
        if kind := _BY_CLASS.get((base.__module__.partition(".")[0], base.__name__)):
            return kind(_describe(error))
    if isinstance(error, OSError) and error.errno in _NETWORK_DOWN:
        return Unavailable(_describe(error))
    return None


def _of_value(value: Any, now: float) -> DeliveryError | None:
    if value is False or value is NotImplemented:
        return DeliveryError(f"send returned {value}")
    if isinstance(value, Future) and value.done() and not value.cancelled():
        return default_classify(value.exception() or value.result(), now)
    if isinstance(value, Future | Awaitable | GeneratorType | AsyncGeneratorType | map | filter):
        if isinstance(value, CoroutineType):
            value.close()
        return Unavailable(f"send returned a {type(value).__name__} that nobody waited for")
    if isinstance(value, Enum):
        if type(value).__name__ == "HTTPStatus":
            return error_for_status(value.value)
        failed = any(word in str(value.name).upper() for word in ("FAIL", "ERROR", "TIMEOUT", "RETRY"))
        return DeliveryError(f"send returned {type(value).__name__}.{value.name}") if failed else None
    if isinstance(value, list | tuple):  # an answer for each item, or a response with its body
        failures = (default_classify(item, now) for item in value if not isinstance(item, list | tuple))
        return next(filter(None, failures), None)
    if isinstance(code := getattr(value, "returncode", None), int) and code:
        return DeliveryError(f"send returned the exit status {code}")
    return error_for_aws(value, now) or _of_response(value, now)


def _of_bare_status(value: object, batch: LeaseBase[Any]) -> Unavailable | None:
    """A number may be a count after all, so whatever the status, it blames no entry."""
    if isinstance(value, Future):  # it has succeeded, or it would have been classified already
        value = value.result()
    items = value if isinstance(value, list | tuple) else (value,)
    numbers = [item for item in items if isinstance(item, int) and not isinstance(item, bool)]
    failures = [number for number in numbers if number not in _SUCCESS_STATUSES]
    if not failures or not _FAILURE_STATUSES.issuperset(failures) or sum(numbers) in _counts_of(batch):
        return None
    return Unavailable(
        f"send returned {failures[0]:d}, which is taken for an HTTP status;"
        " return the response, or None if the batch was delivered"
    )


def _counts_of(batch: LeaseBase[Any]) -> set[int]:
    """Exact figures, since any range around its size would ack the statuses that fall in it."""
    entries, sizes = len(batch), [batch.size]
    with suppress(Exception):  # payloads can be anything
        texts = [item if isinstance(item, bytes) else str(item) for item in batch.payloads]
        sizes.append(sum(map(len, texts)))
        sizes.append(sum(len(text.encode() if isinstance(text, str) else text) for text in texts))
        sizes.append(sum(len(msgspec.json.encode(item)) for item in batch.payloads))
    # None; separators; line ends; a compact JSON array; CRLF or a spaced array; length prefixes.
    framings = 0, entries - 1, entries, entries + 1, 2 * entries, 4 * entries
    return {entries, batch.events, *(size + framing for size in sizes for framing in framings)}


def _of_response(response: object, now: float) -> DeliveryError | None:
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    if not isinstance(status, int) or not 100 <= status < 600 or 200 <= status < 300:
        return None
    headers = getattr(response, "headers", None)
    retry_after = headers and (headers.get("Retry-After") or headers.get("retry-after"))
    return error_for_status(status, retry_after=retry_after, problem=_problem_in(response), now=now)


def _problem_in(response: object) -> object:
    """The body, if the client has read it already: reading it here could block."""
    body = getattr(response, "_content", None) or getattr(response, "_body", None)
    if not isinstance(body, bytes):
        return None
    try:
        return msgspec.json.decode(body[:_MOST_PROBLEM_BYTES])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return scrub(body[:_MOST_PROBLEM_BYTES].decode(errors="replace"))
