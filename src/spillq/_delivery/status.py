"""A forwarder's counters: as users see them, as they are published, and as they are logged."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from spillq._buffer import Consumer
from spillq._clock import Throttle
from spillq._delivery.backoff import Backoff, Circuit, Pause
from spillq._delivery.classify import Verdict
from spillq._delivery.outcomes import BatchTooLarge, DeliveryError, Rejected, Unauthorized, Unavailable
from spillq._delivery.policy import Attempt
from spillq._records import NOTHING

logger = logging.getLogger("spillq")

_LOG_INTERVAL = 60.0  # seconds between lines of one kind
SendOutcome = Literal["delivered", "unavailable", "unauthorized", "rejected", "too_large", "failed"]
_OUTCOMES: dict[type[DeliveryError], SendOutcome] = {
    Unavailable: "unavailable",
    Unauthorized: "unauthorized",
    Rejected: "rejected",
    BatchTooLarge: "too_large",
}

Notifications = deque[Callable[[], object]]
"""Callbacks and log calls, queued under the lock to be made outside it."""


class Delivery(Struct, frozen=True):
    """One send. `at` is when it ended, in seconds since the epoch."""

    at: float
    duration: float
    first_id: str
    entries: int
    bytes: int
    outcome: SendOutcome
    error: str | None


class ForwarderStatus(Struct, frozen=True, kw_only=True):
    """A forwarder at one instant. Times are seconds since the epoch. docs/delivery.md defines each field."""

    circuit: Circuit
    paused: Pause | None
    closed: bool
    in_flight: int
    consecutive_failures: int
    next_attempt_at: float | None
    last_error: str | None
    last_error_at: float | None
    last_success_at: float | None
    delivered_batches: int
    delivered_entries: int
    delivered_events: int
    delivered_bytes: int
    failed_sends: int
    dead_lettered: int
    history: Sequence[Delivery]


def _outcome_of(error: DeliveryError) -> SendOutcome:
    return next((name for kind, name in _OUTCOMES.items() if isinstance(error, kind)), "failed")


class StatusTracker:
    def __init__(
        self, consumer: Consumer[Any], backoff: Backoff, history: int, notifications: Notifications
    ) -> None:
        self._consumer = consumer
        self._backoff = backoff
        self._notifications = notifications
        self.delivered = NOTHING
        self.delivered_batches = self.failed_sends = self.dead_lettered = 0
        self.last_error: str | None = None
        self.last_error_at: float | None = None
        self.last_success_at: float | None = None
        self.history: deque[Delivery] = deque(maxlen=min(history, 1 << 30))
        self._published: object = (False, None, None, False)
        self._throttle = Throttle(_LOG_INTERVAL)
        self._logged_trouble: str | None = None

    def record(self, attempt: Attempt, size: int, started_at: float, verdict: Verdict | None) -> None:
        now, outcome = self._consumer.now, _outcome_of(verdict.error) if verdict else "delivered"
        sent = now + self._consumer.epoch, now - started_at, attempt.first, attempt.entries, size
        self.history.append(Delivery(*sent, outcome, verdict.text if verdict else None))

    def note_success(self) -> None:
        self.last_success_at = self._consumer.now + self._consumer.epoch

    def note_failure(self, text: str) -> None:
        self.failed_sends += 1
        self.last_error, self.last_error_at = text, self._consumer.now + self._consumer.epoch

    def status(self, in_flight: int, *, closed: bool, history: Sequence[Delivery] = ()) -> ForwarderStatus:
        backoff = self._backoff
        next_at = max(backoff.opens_at, backoff.rate_at)
        is_waiting = self._consumer.now < next_at < math.inf and not closed
        return ForwarderStatus(
            circuit=backoff.circuit(sending=in_flight > 0),
            paused=backoff.paused,
            closed=closed,
            in_flight=in_flight,
            consecutive_failures=backoff.failures,
            next_attempt_at=next_at + self._consumer.epoch if is_waiting else None,
            last_error=self.last_error,
            last_error_at=self.last_error_at,
            last_success_at=self.last_success_at,
            delivered_batches=self.delivered_batches,
            delivered_entries=self.delivered.entries,
            delivered_events=self.delivered.events,
            delivered_bytes=self.delivered.bytes,
            failed_sends=self.failed_sends,
            dead_lettered=self.dead_lettered,
            history=history,
        )

    def publish(self) -> None:
        """Update what `spillq inspect` shows. Only trouble, or its end, is worth a write."""
        status = self.status(0, closed=False)
        summary = status.circuit != "closed", status.paused, status.last_error_at, self._backoff.failures > 0
        self._consumer.publish("delivery", status, urgent=summary != self._published)
        if summary != self._published:
            self._published = summary
            self._log_change(status)

    def _log_change(self, status: ForwarderStatus) -> None:
        if not status.consecutive_failures:
            if self._logged_trouble:
                self._logged_trouble = None
                self.log(logging.INFO, "the destination answers again")
            return
        if self._backoff.unauthorized:
            trouble = "the credentials were refused, so delivery is paused"
        elif status.circuit != "closed":
            trouble = "the destination keeps failing, so the circuit is open"
        else:
            trouble = "a send failed, and will be tried again"
        if trouble != self._logged_trouble and self.log(logging.WARNING, trouble, status.last_error):
            self._logged_trouble = trouble

    def log(self, level: int, kind: str, detail: str | None = None) -> bool:
        if not self._throttle.allows(kind, now=self._consumer.now):
            return False
        line = f"{kind}: {detail}" if detail else kind
        name = self._consumer.buffer.settings.name
        self._notifications.append(partial(logger.log, level, "forwarder of %r: %s", name, line))
        return True
