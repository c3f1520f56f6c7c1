"""The policy applied to a buffer, as steps that run under its lock. Threads and asyncio drive the same."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from spillq._buffer.operations import settling, taking
from spillq._buffer.state.jobs import Steps
from spillq._buffer.state.log import Departure, Outcome
from spillq._buffer.state.state import Observer, State
from spillq._delivery.classify import Verdict
from spillq._delivery.futures import Futures, Waiting
from spillq._delivery.history import Delivery, outcome_of
from spillq._delivery.outcomes import Unavailable
from spillq._delivery.picking import Pick, Picker, ids_in
from spillq._delivery.policy import Action, Policy
from spillq._delivery.scrubbing import scrub
from spillq._delivery.status import ForwarderStatus, Notifications, StatusTracker
from spillq._errors import BufferClosed, StoreError
from spillq._format.chunk import Chunk, Run
from spillq._format.dead_record import unpack_dead_record
from spillq._forwarder_settings import ForwarderSettings
from spillq._records import NOTHING, Totals

_SHORTEST_LOOK, _LONGEST_LINGER_LOOK, _LONGEST_LOOK = 0.002, 0.1, 1.0
_ALL_RELEASED = Verdict(Unavailable(), "send released its whole batch")


class Wait(NamedTuple):
    """Wait until a time on the buffer's clock, and look again after at most `look` real seconds.

    A rest is spent outside the buffer, because whatever waits inside it is woken by every push.
    """

    until: float
    look: float = _LONGEST_LOOK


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
        settings: ForwarderSettings,
        random: Callable[[], float],
        wake: Callable[[], object],
        on_dead: Callable[[Chunk], object] | None,
    ) -> None:
        self._settings = settings
        self._wake = wake  # ends a rest
        self._on_dead = on_dead
        self.policy = Policy(settings, random)
        self.notifications: Notifications = deque()
        self.tracker = StatusTracker(self.policy.backoff, settings.history, self.notifications)
        self.futures = Futures()
        self._picker = Picker(self.policy)
        self.flights: dict[Flight, None] = {}
        self.hurry = 0  # how many callers wait for delivery, and want no linger
        self.picking = self.finishing = self.stopped = False
        self._observer: Observer | None = None
        self._read_at = -math.inf
        self._lost_told = NOTHING

    @property
    def has_notifications(self) -> bool:
        return bool(self.notifications or self.futures.ended)

    def attach(self, state: State) -> None:
        if not self._observer and not self.stopped:
            self._observer = partial(self._observe, state)
            state.observers.append(self._observer)
            self.tracker.publish(state)

    def status(self, state: State) -> ForwarderStatus:
        state.follow_wall_clock()
        closed = self.stopped or state.closing
        return self.tracker.status(
            state, len(self.flights), closed=closed, history=tuple(self.tracker.history)
        )

    def is_drained(self, state: State) -> bool:
        """A shared store holds entries that `pending` leaves out, and may hold some while it cannot say."""
        return not (state.pending or state.claimable or (state.shared and state.jobs.error))

    def ready_at(self, state: State) -> float:
        """When the next batch may be taken, if nothing changes."""
        backoff = self.policy.backoff
        if len(self.flights) >= backoff.most_in_flight:
            return math.inf
        at = max(backoff.opens_at, self._read_at)
        if self.policy.trial:
            return at
        return max(at, backoff.rate_at, self._offered_at(state))

    def can_do_no_more(self, state: State) -> bool:
        """Whether further delivery would have to wait for entries, or wait out a failure or a pause."""
        held_up = max(self.policy.backoff.opens_at, self._read_at) > state.now
        return not (self.flights or self.picking) and (held_up or self._offered_at(state) == math.inf)

    def _offered_at(self, state: State) -> float:
        live, settings = state.live, state.settings
        front = live.front(memory_first=False)
        if self._picker.parked or (state.shared and state.claimable):
            return -math.inf
        if front is None:
            return math.inf
        if (
            not isinstance(front, Chunk)
            or live.disk.entries
            or self.hurry
            or live.memory.entries >= self.policy.most_entries
            or live.memory.size >= self.policy.most_bytes
            or state.memory_cost * 4 >= settings.max_memory_bytes  # lingering must cause no spill or drop
            or state.pending * 2 >= (settings.max_entries or math.inf)
        ):
            return -math.inf
        return front.oldest + self._settings.linger

    def take(self, state: State) -> Steps[Flight | Wait | None]:
        """Wait for entries, and return the next batch, or how long to rest, or None at the end."""
        self.attach(state)
        try:
            if state.consumed_at is None and not self.stopped:
                yield from taking.begin_consuming(state)
            while not (self.stopped or state.closing):
                if self.has_notifications:
                    return Wait(state.now)
                if (at := self.ready_at(state)) <= state.now:
                    if flight := (yield from self._take_now(state)):
                        return flight
                    continue
                self.policy.trial = None  # it proves nothing unless it follows at once
                offered_at = self._offered_at(state)
                if self.finishing and self.can_do_no_more(state):
                    break
                if offered_at == math.inf:
                    yield state.next_due()
                elif at == offered_at:  # pushes may fill the batch before the linger ends
                    lingered = self._settings.linger - (at - state.now)
                    return Wait(at, min(max(lingered / 2, _SHORTEST_LOOK), _LONGEST_LINGER_LOOK))
                else:
                    return Wait(at)
        except BufferClosed:
            pass
        self.stop(state)
        return None

    def _take_now(self, state: State) -> Steps[Flight | None]:
        self.picking = True
        try:
            pick = yield from self._picker.pick(state)
        except StoreError:
            pick = None
        finally:
            self.picking = False
        if not pick:
            if self._offered_at(state) < math.inf:  # there is something, and it could not be read
                self._read_at = state.now + taking.RETRY_READ
            return None
        backoff = self.policy.backoff
        if self.stopped or state.closing or backoff.opens_at > state.now:  # while the disk was being read
            state.release_all(pick[0])
            self._picker.unpark(state)
            return None
        flight = Flight(pick, state.ledger.lost - self._lost_told, state.now)
        self._lost_told = state.ledger.lost
        self.flights[flight] = None
        backoff.sending(flight.attempt.entries, state.now)
        return flight

    def ack(self, state: State, flight: Flight, ids: Sequence[str] | None) -> Steps[int]:
        for part in settling.select(state, flight.lease, ids):
            flight.acked += len(part)
            self.tracker.delivered += part.totals
            if self.futures.by_run:
                flight.futures += self.futures.take(part.run.id, part.start, part.end)
        return (yield from settling.ack(state, flight.lease, ids))

    def settle(self, state: State, flight: Flight, verdict: Verdict | None, value: object) -> Steps[None]:
        """Apply the outcome of a send to what it left unsettled."""
        if flight not in self.flights:  # closing gave up on it
            return
        try:
            if verdict is None and flight.released and not (flight.acked or flight.lease.unsettled.chunks):
                verdict = _ALL_RELEASED
            self._record(state, flight, verdict)
            if verdict:
                yield from self._failed(state, flight, verdict)
                return
            if flight.acked or flight.lease.unsettled.chunks or state.closing:
                self.policy.delivered(flight.attempt)
                self.tracker.delivered_batches += 1
                self.tracker.last_success_at = state.now + state.epoch
            else:
                self.policy.declined(flight.attempt, state.now)
            yield from self.ack(state, flight, None)
        except StoreError:  # the settling has taken effect, and the buffer has said why it is not durable
            pass
        finally:
            self.land(state, flight, value)

    def _failed(self, state: State, flight: Flight, verdict: Verdict) -> Steps[None]:
        lease, tracker = flight.lease, self.tracker
        if flight.acked:  # a part got through, so this failure begins a new run
            self.policy.backoff.succeeded(flight.attempt.round)
            tracker.last_success_at = state.now + state.epoch
        tracker.failed_sends += 1
        tracker.last_error, tracker.last_error_at = verdict.text, state.now + state.epoch
        left = list(ids_in(flight.chunks))
        if lease.unsettled.entries < len(left):
            unsettled = set(ids_in(lease.unsettled.chunks))
            left = [name for name in left if name in unsettled]
        action = self.policy.failed(flight.attempt, verdict.error, left, lease.unsettled.size, state.now)
        if action is Action.BURY:
            yield from settling.dead_letter(state, lease, None, verdict.text, verdict.status, verdict.problem)
        elif action is Action.CHARGE and not self.finishing:
            yield from settling.fail(state, lease, None, verdict.text, 0.0)

    def _record(self, state: State, flight: Flight, verdict: Verdict | None) -> None:
        now = state.now + state.follow_wall_clock()
        if self._settings.history:
            batch = flight.attempt.first, flight.attempt.entries, sum(chunk.size for chunk in flight.chunks)
            outcome = (outcome_of(verdict.error), verdict.text) if verdict else (outcome_of(None), None)
            self.tracker.history.append(Delivery(now, state.now - flight.started_at, *batch, *outcome))

    def land(self, state: State, flight: Flight, value: object = None) -> None:
        """End a flight. What it still holds goes back, uncharged."""
        if flight in self.flights:
            del self.flights[flight]
            if flight.lease.unsettled.chunks:
                state.release_all(flight.lease)
            if not flight.acked:
                self._lost_told -= flight.lost
            self.futures.end(flight.futures, "delivered", value)
            self.tracker.publish(state)
            self._wake()

    def finish(self, state: State) -> None:
        """Deliver what can be delivered without waiting out a failure, and then stop."""
        if not self.finishing:
            self.make_haste(state)
        self.finishing = True

    def make_haste(self, state: State) -> None:
        self.hurry += 1
        self._read_at = -math.inf  # what was pushed since a failed read needs no store
        if not state.stored or state.jobs.error:
            self.policy.backoff.wake()  # with no working disk, this is the entries' last chance

    def stop(self, state: State) -> None:
        self.stopped = True
        for flight in list(self.flights):
            self.land(state, flight)
        self._picker.unpark(state)
        self.futures.end(self.futures.take_all(), "unsent", reason="the forwarder was closed")
        if self._observer in state.observers:
            state.observers.remove(self._observer)
        self._wake()

    def disown(self) -> None:
        """In a forked child, end the parent's greenlets without letting them settle anything."""
        self.stopped = True
        self.flights.clear()
        self.notifications.clear()

    def _observe(self, state: State, run: Run, start: int, end: int, outcome: Departure) -> None:
        if outcome is Outcome.DEAD:
            self._buried(state, run, start, end)
        elif waiting := self.futures.take(run.id, start, end):
            self.futures.left(waiting, outcome)
            self._wake()

    def _buried(self, state: State, run: Run, start: int, end: int) -> None:
        """The entries have just become the newest dead letters."""
        first = state.dead.next_seq - (end - start)
        letters = [part.slice(max(first, part.start), part.end) for part in state.dead.memory.from_seq(first)]
        meta = letters[0].metas[0]
        assert meta
        reason = unpack_dead_record(meta.dead_record).reason
        self.tracker.dead_lettered += end - start
        detail = f"{self.tracker.dead_lettered} so far; the latest because of {reason}"
        self.tracker.log(state, logging.WARNING, "entries became dead letters", scrub(detail))
        if self._on_dead:
            for part in letters:
                singles = (part.slice(seq, seq + 1) for seq in range(part.start, part.end))
                self.notifications.extend(partial(self._on_dead, single) for single in singles)
        self.futures.end(self.futures.take(run.id, start, end), "dead", reason=reason)
        self._wake()
