"""The policy applied to a buffer, as steps that run under its lock. Threads and asyncio drive the same."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from spillq._buffer import RETRY_READ, Cause, Consumer, Departure, Steps
from spillq._delivery.classify import Verdict
from spillq._delivery.futures import Futures, Waiting
from spillq._delivery.outcomes import Unavailable
from spillq._delivery.picking import Pick, Picker, ids_in
from spillq._delivery.policy import Action, Policy
from spillq._delivery.scrubbing import scrub
from spillq._delivery.status import ForwarderStatus, Notifications, StatusTracker
from spillq._errors import BufferClosed, StoreError
from spillq._format.chunk import Chunk, Run
from spillq._forwarder_settings import ForwarderSettings
from spillq._records import NOTHING, Totals

_SHORTEST_LOOK, _LONGEST_LINGER_LOOK, _LONGEST_LOOK = 0.002, 0.1, 1.0
_ALL_RELEASED = Verdict(Unavailable(), "send released its whole batch")


class Wait(NamedTuple):
    """Wait until a time on the buffer's clock, and look again after at most `poll_after` real seconds.

    It is spent outside the buffer, because whatever waits inside it is woken by every push.
    """

    until: float
    poll_after: float = _LONGEST_LOOK


class Flight:
    """One batch, from its lease to its settling."""

    def __init__(self, pick: Pick, lost: Totals, now: float) -> None:
        self.lease, self.chunks, self.attempt = pick
        self.lost = lost
        self.started_at = now
        self.acked = self.released = 0
        self.futures: Waiting = []  # of the acked entries


class Dispatcher:
    def __init__(
        self,
        consumer: Consumer[Any],
        settings: ForwarderSettings,
        random: Callable[[], float],
        wake: Callable[[], object],
        on_dead: Callable[[Chunk], object] | None,
    ) -> None:
        self._consumer = consumer
        self._settings = settings
        self._wake = wake  # ends a wait
        self._on_dead = on_dead
        self.policy = Policy(settings, random)
        self.notifications: Notifications = deque()
        self.tracker = StatusTracker(consumer, self.policy.backoff, settings.history, self.notifications)
        self.futures = Futures()
        self._picker = Picker(consumer, self.policy)
        self.flights: dict[Flight, None] = {}
        self.hurry = 0  # how many callers wait for delivery, and want no linger
        self.picking = self.finishing = self.stopped = self._is_attached = False
        self._read_at = -math.inf
        self._lost_told = NOTHING

    @property
    def has_notifications(self) -> bool:
        return bool(self.notifications or self.futures.ended)

    def attach(self) -> None:
        if not (self._is_attached or self.stopped):
            self._is_attached = True
            self._consumer.subscribe(self)
            self.tracker.publish()

    def status(self) -> ForwarderStatus:
        closed = self.stopped or self._consumer.closed
        return self.tracker.status(len(self.flights), closed=closed, history=tuple(self.tracker.history))

    def ready_at(self) -> float:
        """When the next batch may be taken, if nothing changes."""
        backoff = self.policy.backoff
        if len(self.flights) >= backoff.most_in_flight:
            return math.inf
        at = max(backoff.opens_at, self._read_at)
        if self.policy.trial:
            return at
        return max(at, backoff.rate_at, self._offered_at())

    def can_do_no_more(self) -> bool:
        """Whether further delivery would have to wait for entries, or wait out a failure or a pause."""
        held_up = max(self.policy.backoff.opens_at, self._read_at) > self._consumer.now
        return not (self.flights or self.picking) and (held_up or self._offered_at() == math.inf)

    def _offered_at(self) -> float:
        since = self._consumer.waiting_since(self.policy.most_entries, self.policy.most_bytes)
        if self._picker.parked or (self.hurry and since < math.inf):
            return -math.inf
        return since + self._settings.linger

    def take(self) -> Steps[Flight | Wait | None]:
        """Wait for entries, and return the next batch, or how long to wait, or None at the end."""
        self.attach()
        try:
            if not (self._consumer.has_begun or self.stopped):
                yield from self._consumer.begin()
            while not (self.stopped or self._consumer.closed):
                if self.has_notifications:
                    return Wait(self._consumer.now)
                if (at := self.ready_at()) <= self._consumer.now:
                    if flight := (yield from self._take_now()):
                        return flight
                    continue
                self.policy.trial = None  # it proves nothing unless it follows at once
                offered_at = self._offered_at()
                if self.finishing and self.can_do_no_more():
                    break
                if offered_at == math.inf:
                    yield self._consumer.next_due()
                elif at == offered_at:  # pushes may fill the batch before the linger ends
                    lingered = self._settings.linger - (at - self._consumer.now)
                    return Wait(at, min(max(lingered / 2, _SHORTEST_LOOK), _LONGEST_LINGER_LOOK))
                else:
                    return Wait(at)
        except BufferClosed:
            pass
        self.stop()
        return None

    def _take_now(self) -> Steps[Flight | None]:
        self.picking = True
        try:
            pick = yield from self._picker.pick()
        except StoreError:
            pick = None
        finally:
            self.picking = False
        if not pick:
            if self._offered_at() < math.inf:  # there is something, and it could not be read
                self._read_at = self._consumer.now + RETRY_READ
            return None
        backoff, now = self.policy.backoff, self._consumer.now
        if self.stopped or self._consumer.closed or backoff.opens_at > now:  # while the disk was being read
            self._consumer.release(pick[0])
            self._picker.unpark()
            return None
        flight = Flight(pick, self._consumer.lost - self._lost_told, now)
        self._lost_told = self._consumer.lost
        self.flights[flight] = None
        backoff.sending(flight.attempt.entries, now)
        return flight

    def ack(self, flight: Flight, ids: Sequence[str] | None) -> Steps[int]:
        for part in self._consumer.select(flight.lease, ids):
            flight.acked += len(part)
            self.tracker.delivered += part.totals
            if self.futures.by_run:
                flight.futures += self.futures.take(part.run.id, part.start, part.end)
        return (yield from self._consumer.ack(flight.lease, ids))

    def settle(self, flight: Flight, verdict: Verdict | None, value: object) -> Steps[None]:
        """Apply the outcome of a send to what it left unsettled."""
        if flight not in self.flights:  # closing gave up on it
            return
        try:
            if verdict is None and flight.released and not (flight.acked or flight.lease.unsettled.chunks):
                verdict = _ALL_RELEASED
            if self._settings.history:
                size = sum(chunk.size for chunk in flight.chunks)
                self.tracker.record(flight.attempt, size, flight.started_at, verdict)
            if verdict:
                yield from self._failed(flight, verdict)
                return
            if flight.acked or flight.lease.unsettled.chunks or self._consumer.closed:
                self.policy.delivered(flight.attempt)
                self.tracker.delivered_batches += 1
                self.tracker.note_success()
            else:
                self.policy.settled_by_sender(flight.attempt, self._consumer.now)
            yield from self.ack(flight, None)
        except StoreError:  # the settling has taken effect, and the buffer has said why it is not durable
            pass
        finally:
            self.land(flight, value)

    def _failed(self, flight: Flight, verdict: Verdict) -> Steps[None]:
        lease, tracker, now = flight.lease, self.tracker, self._consumer.now
        if flight.acked:  # a part got through, so this failure begins a new run
            self.policy.backoff.succeeded(flight.attempt.round)
            tracker.note_success()
        tracker.note_failure(verdict.text)
        left = list(ids_in(flight.chunks))
        if lease.unsettled.entries < len(left):
            unsettled = set(ids_in(lease.unsettled.chunks))
            left = [name for name in left if name in unsettled]
        action = self.policy.failed(flight.attempt, verdict.error, left, lease.unsettled.size, now)
        if action is Action.BURY:
            yield from self._consumer.dead_letter(lease, Cause(verdict.text, verdict.status, verdict.problem))
        elif action is Action.CHARGE and not self.finishing:
            yield from self._consumer.fail(lease, verdict.text)

    def land(self, flight: Flight, value: object = None) -> None:
        """End a flight. What it still holds goes back, uncharged."""
        if flight in self.flights:
            del self.flights[flight]
            if flight.lease.unsettled.chunks:
                self._consumer.release(flight.lease)
            if not flight.acked:
                self._lost_told -= flight.lost
            self.futures.end(flight.futures, "delivered", value)
            self.tracker.publish()
            self._wake()

    def finish(self) -> None:
        """Deliver what can be delivered without waiting out a failure, and then stop."""
        if not self.finishing:
            self.make_haste()
        self.finishing = True

    def make_haste(self) -> None:
        self.hurry += 1
        self._read_at = -math.inf  # what was pushed since a failed read needs no store
        if not self._consumer.can_persist:
            self.policy.backoff.wake()  # with no working disk, this is the entries' last chance

    def stop(self) -> None:
        self.stopped = True
        for flight in list(self.flights):
            self.land(flight)
        self._picker.unpark()
        self.futures.end(self.futures.take_all(), "unsent", reason="the forwarder was closed")
        self._consumer.unsubscribe(self)
        self._wake()

    def disown(self) -> None:
        """In a forked child, end the parent's greenlets without letting them settle anything."""
        self.stopped = True
        self.flights.clear()
        self.notifications.clear()

    def on_departure(self, run: Run, start: int, end: int, outcome: Departure) -> None:
        if waiting := self.futures.take(run.id, start, end):
            self.futures.left(waiting, outcome)
            self._wake()

    def on_dead_letters(self, part: Chunk, letters: Sequence[Chunk], reason: str) -> None:
        self.tracker.dead_lettered += len(part)
        detail = f"{self.tracker.dead_lettered} so far; the latest because of {reason}"
        self.tracker.log(logging.WARNING, "entries became dead letters", scrub(detail))
        if self._on_dead:
            singles = (it.slice(seq, seq + 1) for it in letters for seq in range(it.start, it.end))
            self.notifications.extend(partial(self._on_dead, single) for single in singles)
        self.futures.end(self.futures.take(part.run.id, part.start, part.end), "dead", reason=reason)
        self._wake()
