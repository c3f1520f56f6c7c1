"""What the state has to tell: to `on_drop` and the log, to subscribers, and to other processes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from spillq._buffer.state.ledger import Departure, Ledger
from spillq._clock import Throttle
from spillq._format.chunk import Chunk, Run
from spillq._records import DropReason, Totals

_MOST_UNTOLD = 10_000
_WARNING_INTERVALS = {"drops": 10.0, "store": 60.0, "codec": float("inf")}


class Loss(NamedTuple):
    """A drop that `on_drop` has yet to hear of."""

    reason: DropReason
    totals: Totals
    chunks: Sequence[Chunk]
    dead: bool


class Subscriber(Protocol):
    """Told, under the lock, how pending entries end."""

    def on_departure(self, run: Run, numbers: Sequence[int], outcome: Departure) -> None: ...

    def on_dead_letters(self, part: Chunk, letters: Sequence[Chunk], reason: str) -> None: ...


class Outbox:
    def __init__(self, wants_losses: bool) -> None:
        self.wants_losses = wants_losses
        self.losses: list[Loss] = []
        self.warnings: list[str] = []
        self.subscribers: dict[Subscriber, None] = {}
        self.sections: dict[str, object] = {}  # what others add to the published report
        self.is_report_stale = False
        self.reset_throttles()

    def reset_throttles(self) -> None:
        self._throttles = {kind: Throttle(interval) for kind, interval in _WARNING_INTERVALS.items()}

    def warn(self, *messages: str) -> None:
        self.warnings += messages

    def warn_sparingly(self, kind: str, message: str, now: float) -> None:
        if self._throttles[kind].allows(now=now):
            self.warn(message)

    def warn_of_failure(self, error: Exception, now: float) -> None:
        self.is_report_stale = True
        self.warn_sparingly("store", f"the store is failing, and will be tried again: {error}", now)

    def warn_of_drops(self, ledger: Ledger, now: float) -> None:
        if self._throttles["drops"].allows(now=now):
            self.warn(ledger.take_warning())

    def add_loss(self, reason: DropReason, totals: Totals, chunks: Sequence[Chunk], *, dead: bool) -> None:
        """When `on_drop` is far behind, it hears of further losses in sum, without their ids."""
        self.is_report_stale = True
        if not self.wants_losses:
            return
        for index in range(_MOST_UNTOLD, len(self.losses)):
            if (earlier := self.losses[index]).reason is reason and earlier.dead == dead:
                self.losses[index] = earlier._replace(totals=earlier.totals + totals)
                return
        self.losses.append(Loss(reason, totals, [chunk.without_payloads() for chunk in chunks], dead))

    def take_untold(self) -> tuple[list[Loss], list[str]]:
        untold, self.losses, self.warnings = (self.losses, self.warnings), [], []
        return untold

    def subscribe(self, subscriber: Subscriber) -> None:
        self.subscribers[subscriber] = None

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self.subscribers.pop(subscriber, None)

    def tell_departure(self, run: Run, numbers: Sequence[int], outcome: Departure) -> None:
        for subscriber in self.subscribers:
            subscriber.on_departure(run, numbers, outcome)

    def publish(self, name: str, section: object, *, urgent: bool) -> None:
        """A function is called for each report. What is not urgent waits for one that is written anyway."""
        self.sections[name] = section
        self.is_report_stale |= urgent
