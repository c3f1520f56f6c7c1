"""Every counter, and the losses that have yet to be reported."""

import math
from enum import Enum, auto
from functools import reduce
from operator import add

from spillq._buffer.state.untold import Untold
from spillq._records import NO_LOSSES, ByReason, DropReason, Losses, Totals

_RATE_WINDOW = 60.0  # seconds over which the push rate is smoothed
_REQUESTED = (DropReason.DISCARDED, DropReason.PURGED)


class Outcome(Enum):
    """The ways out of the queue that are not drops."""

    CONSUMED = auto()
    DEAD = auto()
    REQUEUED = auto()
    HANDED_OVER = auto()
    MERGED = auto()  # into another run, which is recovered in the same turn
    MOVED_BACK = auto()  # a move was undone
    TAKEN_BACK = auto()  # its push raised


Departure = Outcome | DropReason


def _losses(by_reason: ByReason) -> Losses:
    if not by_reason:
        return NO_LOSSES
    totals = reduce(add, by_reason.values())
    return Losses(totals.entries, totals.events, totals.bytes, by_reason)


class Ledger:
    def __init__(self, now: float) -> None:
        self.pushed = self.recovered = self.consumed = self.handed_over = 0
        self.duplicates = self.refused = self.failed_attempts = 0
        self.undecided = 0  # of the pushed, those that are taken back if their write fails
        self.disk_written_bytes = self.pushed_cost = 0
        self.dropped = ByReason()
        self.dropped_entries = 0
        self.untold = Untold()  # pending entries that were dropped or became dead letters
        self.last_drop_at: float | None = None
        self.unreported = ByReason()  # in no result of a push, flush or close so far
        self.unwarned = ByReason()
        self.stored_per_cost = 1.0  # disk bytes for each byte of memory, lately
        self._untaken = ByReason()
        self._started_at = self._rated_at = now
        self._recent_cost = 0.0

    def count_pushed(self, entries: int, cost: int, now: float) -> None:
        self.pushed += entries
        self.pushed_cost += cost
        self._recent_cost = self._recent_cost * math.exp((self._rated_at - now) / _RATE_WINDOW) + cost
        self._rated_at = now

    def count_duplicate(self) -> None:
        self.duplicates += 1

    def count_refused(self, entries: int) -> None:
        self.refused += entries

    def count_undecided(self, change: int) -> None:
        self.undecided += change

    def count_failed(self, entries: int) -> None:
        self.failed_attempts += entries

    def count_left(self, outcome: Outcome, totals: Totals) -> None:
        if outcome is Outcome.CONSUMED:
            self.consumed += totals.entries
        elif outcome is Outcome.DEAD:
            self.untold.add(totals)
        elif outcome is Outcome.HANDED_OVER:
            self.handed_over += totals.entries
        elif outcome is Outcome.MERGED:
            self.recovered -= totals.entries
        elif outcome is Outcome.TAKEN_BACK:
            self.pushed -= totals.entries
            self.refused += totals.entries

    def count_written(self, cost: int, stored_bytes: int) -> None:
        weight = 0.2 if self.disk_written_bytes else 1.0
        self.stored_per_cost += weight * (stored_bytes / cost - self.stored_per_cost)
        self.disk_written_bytes += stored_bytes

    def push_rate(self, now: float) -> float:
        """Bytes of memory a second."""
        observed = _RATE_WINDOW * -math.expm1(min(self._started_at - now, -1.0) / _RATE_WINDOW)
        return self._recent_cost * math.exp((self._rated_at - now) / _RATE_WINDOW) / observed

    def count_dropped(self, reason: DropReason, totals: Totals, wall_time: float, *, dead: bool) -> None:
        self.dropped[reason] += totals
        self._untaken[reason] += totals
        self.dropped_entries += totals.entries
        self.last_drop_at = wall_time
        if not dead:
            self.untold.add(totals)
        if reason not in _REQUESTED:
            self.unreported[reason] += totals
            self.unwarned[reason] += totals

    def take_unreported(self) -> Losses:
        if not self.unreported:
            return NO_LOSSES
        taken, self.unreported = self.unreported, ByReason()
        return _losses(taken)

    def report_again(self, losses: Losses) -> None:
        for reason, totals in losses.by_reason.items():
            self.unreported[reason] += totals

    def take_dropped(self) -> Losses:
        taken, self._untaken = self._untaken, ByReason()
        return _losses(taken)

    def take_warning(self) -> str:
        """One line for all losses since the last."""
        taken, self.unwarned = self.unwarned, ByReason()
        return "dropped " + "; ".join(
            f"{totals.entries} entries ({totals.events} events, {totals.bytes} bytes): {reason}"
            for reason, totals in taken.items()
        )
