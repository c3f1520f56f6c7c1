"""What a `send` raises to say how it failed, and the readers that senders share."""

import math
import time
from contextvars import ContextVar
from datetime import UTC, timedelta
from enum import IntEnum

from spillq._errors import SpillqError

MAX_RETRY_AFTER = 3600.0  # seconds

SENDING = ContextVar("spillq_sending", default=False)
"""True in a forwarder's threads and tasks, so that a log handler can skip what sending itself logs."""


class Blame(IntEnum):
    """How strongly a failure points at the entries of the batch, and not at the destination."""

    NONE = 0  # the sender's own word, a Retry-After, or no connection
    UNLIKELY = 1  # a status such as 503, a time-out, or a connection that broke
    POSSIBLE = 2  # refused credentials, or an error that nothing explains
    LIKELY = 3  # a status such as 400 or 413
    CERTAIN = 4  # the sender's own word


class DeliveryError(SpillqError):
    """A send failed. Raised as it is, it does not say whether the batch or the destination is at fault."""

    blame = Blame.POSSIBLE
    status: int | str | None = None  # what the server said, for a dead letter
    problem: object = None

    def __init__(self, reason: object = "") -> None:
        super().__init__(reason)
        self.reason = str(reason)


class Unavailable(DeliveryError):
    """The destination cannot take anything now. The batch is kept, and no attempt is charged.

    `retry_after` is seconds, a timedelta or the value of a Retry-After header. It is capped at an hour,
    and ignored if it cannot be read.
    """

    blame = Blame.NONE

    def __init__(self, reason: object = "", retry_after: float | str | timedelta | None = None) -> None:
        super().__init__(reason)
        self.retry_after = parse_retry_after(retry_after)


class TimedOut(Unavailable):
    """No answer came in time, perhaps because the batch was too large for the destination."""

    blame = Blame.UNLIKELY


class Interrupted(Unavailable):
    """In tables only: the destination was reached and then failed, so the batch may be the cause."""


class Unauthorized(DeliveryError):
    """The credentials were refused. The batch is kept, and the forwarder pauses."""


class Rejected(DeliveryError):
    """The destination will never take some entry of this batch. `problem` is its own account of why."""

    blame = Blame.CERTAIN

    def __init__(self, reason: object = "", status: int | str | None = None, problem: object = None) -> None:
        super().__init__(reason)
        self.status = status
        self.problem = problem


class BatchTooLarge(DeliveryError):
    """The destination takes only smaller batches."""

    blame = Blame.LIKELY


class Delivered:
    """What a `classify` hook returns for an outcome that counts as success, such as "already exists"."""


_BY_STATUS: dict[int, type[DeliveryError]] = {
    **dict.fromkeys((400, 422), Rejected),
    **dict.fromkeys((401, 403, 407), Unauthorized),
    **dict.fromkeys((408, 504), TimedOut),
    **dict.fromkeys((409, 412, 414, 431, 500), DeliveryError),
    413: BatchTooLarge,
    429: Unavailable,
}


def by_name(*rows: tuple[type[DeliveryError], str]) -> dict[str, type[DeliveryError]]:
    """A table from rows that each give a kind of failure and its names, with spaces between them."""
    return {name: kind for kind, names in rows for name in names.split()}


def as_hint[E: DeliveryError](error: E) -> E:
    """Mark an error as read from a status or an exception. That is a hint, and not the sender's own word."""
    if isinstance(error, Rejected):
        error.blame = Blame.LIKELY
    elif isinstance(error, Unavailable) and error.retry_after is None:
        error.blame = Blame.UNLIKELY
    return error


def inferred(
    kind: type[DeliveryError], reason: str, status: int | str | None = None, problem: object = None
) -> DeliveryError:
    """The error that a table gives for a code. `Interrupted` stands for an outage that is only a hint."""
    error = as_hint(Unavailable(reason)) if kind is Interrupted else kind(reason)
    error.status, error.problem = status, problem
    return error if kind is Unavailable else as_hint(error)


def reworded[E: DeliveryError](error: E, reason: str, problem: object) -> E:
    error.args, error.reason, error.problem = (reason,), reason, problem
    return error


def parse_retry_after(value: object, now: float | None = None) -> float | None:
    """Seconds to wait, from seconds or an HTTP date, at most an hour. None if it is unreadable or past."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if isinstance(value, str):
        value = _seconds_in(value[:100], time.time() if now is None else now)
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        return None
    return float(min(value, MAX_RETRY_AFTER))


def _seconds_in(text: str, now: float) -> float:
    try:
        return float(text)
    except ValueError:
        from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    try:
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now
    except ValueError, OverflowError:
        return math.nan


def error_for_status(
    status: int, *, retry_after: object = None, problem: object = None, now: float | None = None
) -> DeliveryError | None:
    """What an HTTP status means for a batch; None for success.

    Only a status that blames the content is a refusal. A wrong URL, method or media type is the same for
    every entry, so it is an outage that someone can put right. A 500 may be either.
    """
    if 200 <= status < 300:
        return None
    kind, delay = _BY_STATUS.get(status, Interrupted), parse_retry_after(retry_after, now)
    if delay is not None and kind not in (Unauthorized, BatchTooLarge, Rejected):
        return Unavailable(f"HTTP {status}", delay)
    return inferred(kind, f"HTTP {status}", status, problem)
