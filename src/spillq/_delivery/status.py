"""A forwarder's counters: as users see them, as they are published, and as they are logged."""

import heapq
import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from spillq._buffer import Consumer
from spillq._clock import Throttle
from spillq._delivery.judging.classify import Verdict
from spillq._delivery.outcomes import BatchTooLarge, DeliveryError, Rejected, Unauthorized, Unavailable
from spillq._delivery.rules.policy import Attempt, Circuit, Partition, Pause, Policy
from spillq._delivery.scrubbing import shown_attrs
from spillq._format.payload import unpack
from spillq._records import MOST_HELD_UP, NOTHING, HeldUp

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
    held_up_partitions: int = 0
    held_up: Sequence[HeldUp] = ()


def _outcome_of(error: DeliveryError) -> SendOutcome:
    return next((name for kind, name in _OUTCOMES.items() if isinstance(error, kind)), "failed")


class StatusTracker:
    def __init__(
        self, consumer: Consumer[Any], policy: Policy, history: int, notifications: Notifications
    ) -> None:
        self._consumer = consumer
        self._policy = policy
        self._notifications = notifications
        self.delivered = NOTHING
        self.delivered_batches = self.failed_sends = self.dead_lettered = 0
        self.last_error: str | None = None
        self.last_error_at: float | None = None
        self._success_at: float | None = None
        self.history: deque[Delivery] = deque(maxlen=min(history, 1 << 30))
        self._published: object = None
        self._throttle = Throttle(_LOG_INTERVAL)
        self._logged_trouble: str | None = None

    def record(self, attempt: Attempt, first_id: str, started_at: float, verdict: Verdict | None) -> None:
        now, outcome = self._consumer.now, _outcome_of(verdict.error) if verdict else "delivered"
        sent = now + self._consumer.epoch, now - started_at, first_id, attempt.entries, attempt.size
        self.history.append(Delivery(*sent, outcome, verdict.text if verdict else None))

    def note_success(self) -> None:
        self._success_at = self._consumer.now

    def note_failure(self, text: str) -> None:
        self.failed_sends += 1
        self.last_error, self.last_error_at = text, self._consumer.now + self._consumer.epoch

    def status(self, *, closed: bool, history: Sequence[Delivery] = ()) -> ForwarderStatus:
        policy = self._policy
        held_up = [partition for partition in policy.partitions.values() if partition.is_held_up]
        opens_at = min(map(policy.opens_at, policy.partitions.values()), default=-math.inf)
        next_at = max(opens_at if policy.failures else -math.inf, policy.rate_at)
        longest = heapq.nsmallest(MOST_HELD_UP, held_up, key=lambda partition: partition.since)
        return ForwarderStatus(
            circuit=policy.circuit(),
            paused=policy.paused,
            closed=closed,
            in_flight=policy.in_flight,
            consecutive_failures=policy.failures,
            next_attempt_at=None if closed else self._wall_time(next_at),
            last_error=self.last_error,
            last_error_at=self.last_error_at,
            last_success_at=None if self._success_at is None else self._success_at + self._consumer.epoch,
            delivered_batches=self.delivered_batches,
            delivered_entries=self.delivered.entries,
            delivered_events=self.delivered.events,
            delivered_bytes=self.delivered.bytes,
            failed_sends=self.failed_sends,
            dead_lettered=self.dead_lettered,
            history=history,
            held_up_partitions=len(held_up),
            held_up=tuple(map(self._describe, longest)),
        )

    def _wall_time(self, at: float) -> float | None:
        is_waiting = self._consumer.now < at < math.inf and not self._policy.user_paused
        return at + self._consumer.epoch if is_waiting else None

    def _describe(self, partition: Partition) -> HeldUp:
        attrs = unpack(partition.attrs) if partition.attrs else {}
        return HeldUp(
            attrs=attrs,
            reason=_outcome_of(partition.error),
            error=partition.error_text,
            since=partition.since + self._consumer.epoch,
            failures=partition.backoff.failures,
            next_attempt_at=self._wall_time(max(self._policy.opens_at(partition), partition.search.work_at)),
        )

    def _section(self) -> ForwarderStatus:
        """The status for the report, which is not encrypted."""
        status = self.status(closed=False)
        is_secret = bool(self._consumer.buffer.settings.encryption_key_file)
        held_up = [replace(it, attrs={} if is_secret else shown_attrs(it.attrs)) for it in status.held_up]
        return replace(status, in_flight=0, held_up=held_up)

    def publish(self) -> None:
        """Update what `spillq inspect` shows. Only trouble, or its end, is worth a write."""
        policy = self._policy
        is_open = policy.failures > 0 and policy.circuit() != "closed"
        summary = is_open, policy.paused, self.last_error_at, policy.failures > 0, len(policy.partitions)
        if summary != self._published:
            is_urgent, self._published = self._published is not None, summary
            self._consumer.publish("delivery", self._section, urgent=is_urgent)
            self._log_change(is_open)

    def _log_change(self, is_open: bool) -> None:
        policy = self._policy
        if not policy.failures:
            if self._logged_trouble and not any(it.backoff.failures for it in policy.partitions.values()):
                self._logged_trouble = None
                self.log(logging.INFO, "the destination answers again")
            return
        if policy.unauthorized:
            trouble = "the credentials were refused, so delivery is paused"
        elif is_open:
            trouble = "the destination keeps failing, so the circuit is open"
        else:
            trouble = "a send failed, and will be tried again"
        if trouble != self._logged_trouble and self.log(logging.WARNING, trouble, self.last_error):
            self._logged_trouble = trouble

    def log(self, level: int, kind: str, detail: str | None = None) -> bool:
        if not self._throttle.allows(kind, now=self._consumer.now):
            return False
        line = f"{kind}: {detail}" if detail else kind
        name = self._consumer.buffer.settings.name
        self._notifications.append(partial(logger.log, level, "forwarder of %r: %s", name, line))
        return True
