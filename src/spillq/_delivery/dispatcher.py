"""The policy applied to a buffer, as steps that run under its lock. Threads and asyncio drive the same."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from spillq._buffer import RETRY_READ, Cause, Consumer, Departure, Steps
from spillq._delivery.futures import Futures, Waiting
from spillq._delivery.judging.classify import Verdict
from spillq._delivery.outcomes import Blame, Rejected, Unauthorized, Unavailable
from spillq._delivery.picking import Pick, Picker
from spillq._delivery.rules.policy import Action, Policy, Remainder
from spillq._delivery.scrubbing import scrub
from spillq._delivery.status import ForwarderStatus, Notifications, StatusTracker
from spillq._errors import BufferClosed, StoreError
from spillq._format.chunk import Chunk, Run
from spillq._forwarder_settings import ForwarderSettings
from spillq._records import NOTHING

_SHORTEST_LOOK, _LONGEST_LINGER_LOOK, _LONGEST_LOOK = 0.002, 0.1, 1.0
_ALL_RETURNED = Verdict(Unavailable(), "send released or failed its whole batch")


def _cause_of(verdict: Verdict) -> Cause:
    return Cause(verdict.text, verdict.status, verdict.problem)


class Wait(NamedTuple):
    """Wait until a time on the buffer's clock, and look again after at most `poll_after` real seconds.

    It is spent outside the buffer, because whatever waits inside it is woken by every push.
    """

    until: float
    poll_after: float = _LONGEST_LOOK


class Flight:
    """One batch, from its lease to its settling."""

    def __init__(self, pick: Pick, now: float) -> None:
        self.lease, self.chunks, self.attempt = pick
        self.lost = self.untold = NOTHING
        self.started_at = now
        self.acked = self.released = self.failed = 0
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
        self.tracker = StatusTracker(consumer, self.policy, settings.history, self.notifications)
        self.futures = Futures()
        self._picker = Picker(consumer, self.policy, settings)
        self.flights: dict[Flight, None] = {}
        self.hurry = 0  # how many callers wait for delivery, and want no linger
        self.picking = self.finishing = self.stopped = self._is_attached = False

    @property
    def has_notifications(self) -> bool:
        return bool(self.notifications or self.futures.ended)

    def attach(self) -> None:
        if not (self._is_attached or self.stopped):
            self._is_attached = True
            self._consumer.subscribe(self)
            self._picker.begin()
            self.tracker.publish()

    def status(self) -> ForwarderStatus:
        closed = self.stopped or self._consumer.closed
        return self.tracker.status(closed=closed, history=tuple(self.tracker.history))

    @property
    def _linger(self) -> float:
        return 0.0 if self.hurry else self._settings.linger

    def ready_at(self) -> float:
        """When the next batch may be taken, if nothing changes."""
        return self._times()[0]

    def _times(self) -> tuple[float, float]:
        """As `ready_at`, and when the wait for new entries ends."""
        if self.policy.user_paused or len(self.flights) >= self._settings.concurrency:
            return math.inf, -math.inf
        at, offered_at = self._picker.ready_at(self._linger)
        return max(at, self.policy.rate_at), offered_at

    def can_do_no_more(self) -> bool:
        """Whether further delivery would have to wait for entries, or wait out a failure or a pause."""
        if self.flights or self.picking:
            return False
        return self.policy.user_paused or self._picker.ready_at(0.0)[0] > self._consumer.now

    def take(self) -> Steps[Flight | Wait | None]:
        """Wait for entries, and return the next batch, or how long to wait, or None at the end."""
        self.attach()
        try:
            if not (self._consumer.has_begun or self.stopped):
                yield from self._consumer.begin()
            while not (self.stopped or self._consumer.closed):
                if self.has_notifications:
                    return Wait(self._consumer.now)
                at, offered_at = self._times()
                if at <= self._consumer.now:
                    return (yield from self._take_now()) or Wait(self._consumer.now)
                if self.finishing and self.can_do_no_more():
                    break
                if offered_at == math.inf and not (self.finishing and self.flights):
                    yield min(at, self._consumer.next_due())
                elif at == offered_at:  # pushes may fill the batch before the linger ends
                    lingered = self._settings.linger - (at - self._consumer.now)
                    return Wait(at, min(max(lingered / 2, _SHORTEST_LOOK), _LONGEST_LINGER_LOOK))
                else:
                    return Wait(at)
        except BufferClosed:
            pass
        self.stop()
        return None

    def take_small(self, entries: int) -> Steps[Flight | None]:
        """One more batch at once, if there is one and nothing has failed."""
        if self.picking or self.stopped or self.policy.partitions:
            return None
        self.policy.limits.dip(entries)
        with suppress(BufferClosed):
            return (yield from self._take_now())
        return None

    def _take_now(self) -> Steps[Flight | None]:
        self.picking = True
        try:
            pick = yield from self._picker.pick(self._linger)
        except StoreError:
            pick, self._picker.read_at = None, self._consumer.now + RETRY_READ
        finally:
            self.picking = False
        if not pick:
            self.tracker.publish()
            return None
        policy, now = self.policy, self._consumer.now
        held = policy.partitions.get(pick.attempt.attrs)
        has_failed = held and held.failed_turn > pick.attempt.turn
        if has_failed or self.stopped or self._consumer.closed or policy.user_paused:  # during a read
            self._consumer.release(pick.lease)
            return None
        flight = Flight(pick, now)
        flight.lost = flight.untold = self._consumer.untold.take()
        self.flights[flight] = None
        policy.sending(flight.attempt, now)
        return flight

    def ack(self, flight: Flight, ids: Sequence[str] | None) -> Steps[int]:
        for part in self._consumer.select(flight.lease, ids):
            flight.acked += part.entries
            self.tracker.delivered += part.totals
            if self.futures.by_run:
                flight.futures += self.futures.take(part.run.id, part.numbers)
        if flight.untold is not NOTHING and flight.acked:  # before the ack, so that both are stored together
            self._consumer.untold.note_told(flight.untold)
            flight.untold = NOTHING
        return (yield from self._consumer.ack(flight.lease, ids))

    def settle(self, flight: Flight, verdict: Verdict | None, value: object) -> Steps[None]:
        """Apply the outcome of a send to what it left unsettled."""
        if flight not in self.flights:  # closing gave up on it
            return
        try:
            if verdict and verdict.items is not None:
                verdict = yield from self._settle_items(flight, verdict.items)
            is_open = flight.acked or flight.lease.unsettled.chunks or self._consumer.closed
            if verdict is None and (flight.released or flight.failed) and not is_open:
                verdict = _ALL_RETURNED
            if self._settings.history:
                self.tracker.record(flight.attempt, next(flight.chunks[0].ids()), flight.started_at, verdict)
            if verdict:
                yield from self._failed(flight, verdict)
            elif is_open:
                self._note_delivery(flight, flight.acked + flight.lease.unsettled.entries)
                self.tracker.delivered_batches += 1
                yield from self.ack(flight, None)
        except StoreError:  # the settling has taken effect, and the buffer has said why it is not durable
            pass
        finally:
            self.land(flight, value)

    def _settle_items(self, flight: Flight, items: Mapping[int, Verdict]) -> Steps[Verdict | None]:
        """Settle the entries that an answer took or refused by name. Return the verdict on the others."""
        ids = [name for chunk in flight.chunks for name in chunk.ids()]
        rest = None
        with suppress(StoreError):  # as in `settle`
            yield from self.ack(flight, [name for index, name in enumerate(ids) if index not in items])
        for index, verdict in items.items():
            if isinstance(verdict.error, Rejected) and (flight.acked or verdict.error.blame is Blame.CERTAIN):
                with suppress(StoreError):
                    yield from self._consumer.dead_letter(flight.lease, _cause_of(verdict), [ids[index]])
            else:
                rest = rest or verdict
        return rest

    def _note_delivery(self, flight: Flight, entries: int) -> None:
        self.policy.delivered(flight.attempt, entries)
        self.tracker.note_success()

    def _failed(self, flight: Flight, verdict: Verdict) -> Steps[None]:
        attempt, lease, now = flight.attempt, flight.lease, self._consumer.now
        if flight.acked:
            self._note_delivery(flight, flight.acked)
        self.tracker.note_failure(verdict.text)
        unsettled, is_outage = lease.unsettled, isinstance(verdict.error, Unavailable | Unauthorized)
        if chunks := unsettled.chunks:
            end = chunks[-1].run, chunks[-1].end
            left = Remainder(chunks[0].position, end, unsettled.entries, unsettled.size, flight.released)
        elif is_outage or flight.released:  # there is nothing to blame, but still a reason to wait
            left = Remainder(attempt.start, attempt.end, attempt.entries, attempt.size)
            verdict = verdict if is_outage else verdict._replace(error=Unavailable())
        else:
            return
        action = self.policy.failed(attempt, left, verdict, now, is_full=self._consumer.refuses_entries)
        self._picker.note_failure(attempt.attrs)
        if action is Action.BURY:
            yield from self._consumer.dead_letter(lease, _cause_of(verdict))
        elif action is Action.CHARGE and not self.finishing:
            yield from self._consumer.fail(lease, _cause_of(verdict))

    def land(self, flight: Flight, value: object = None) -> None:
        """End a flight. What it still holds goes back, uncharged."""
        if flight in self.flights:
            del self.flights[flight]
            self.policy.landed(flight.attempt)
            if flight.lease.unsettled.chunks:
                self._consumer.release(flight.lease)
            if flight.untold is not NOTHING:
                self._consumer.untold.put_back(flight.untold)
                flight.untold = NOTHING
            if flight.futures:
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
        self._picker.is_closing = True
        self._picker.read_at = -math.inf  # what was pushed since a failed read needs no store
        if not self._consumer.can_persist:
            self.policy.wake()  # with no working disk, this is the entries' last chance

    def stop(self) -> None:
        self.stopped = True
        for flight in list(self.flights):
            self.land(flight)
        self._picker.end()
        self.futures.end(self.futures.take_all(), "unsent", reason="the forwarder was closed")
        self._consumer.unsubscribe(self)
        self._wake()

    def disown(self) -> None:
        """In a forked child, end the parent's greenlets without letting them settle anything."""
        self.stopped = True
        self.flights.clear()
        self.notifications.clear()

    def on_departure(self, run: Run, numbers: Sequence[int], outcome: Departure) -> None:
        if self.futures.by_run and (waiting := self.futures.take(run.id, numbers)):
            self.futures.left(waiting, outcome)
            self._wake()

    def on_dead_letters(self, part: Chunk, letters: Sequence[Chunk], reason: str) -> None:
        self.tracker.dead_lettered += len(part)
        detail = f"{self.tracker.dead_lettered} so far; the latest because of {reason}"
        self.tracker.log(logging.WARNING, "entries became dead letters", scrub(detail))
        if self._on_dead:
            singles = (it.slice(seq, seq + 1) for it in letters for seq in range(it.start, it.end))
            self.notifications.extend(partial(self._on_dead, single) for single in singles)
        self.futures.end(self.futures.take(part.run.id, part.numbers), "dead", reason=reason)
        self._wake()
