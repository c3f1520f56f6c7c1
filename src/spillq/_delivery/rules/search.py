"""One troubled partition's search for evidence: is it the destination, or these entries?

The search follows up failures at once, and ends in a wait when it finds no evidence:

1. A batch that fails is halved, until one entry fails alone.
2. A *sweep* then tries the entries behind that one singly, at growing strides, until one gets through.
3. New sends go on from there: the *front*. In turn with them, the entries that were passed are *rechecked*.

The invariants:
- Only an entry that fails alone is convicted.
- Short of the sender's own word, it must have failed or been passed before a success, and nothing newer may
  have failed since. Up to FEW refusals between two successes are believed without that, and in a
  buffer that is full, one more after each sweep.
- Entries are overtaken only by a sweep, and every wait is followed by a try of the oldest that failed.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from spillq._delivery.outcomes import Blame
from spillq._delivery.rules.backoff import Allowance
from spillq._format.chunk import END, START, Position

FEW = 8

_STRIKES = 3  # failures that nothing explains, after which a batch is suspected
_LONE_STRIKES = 5  # more for one entry, since a sweep overtakes it
_FIRST_LOOK = 8  # the same for failures that look like an outage; then again after twice as many
_SINGLE_STEPS = 16  # of a sweep, before it begins to skip entries
_STRIDE_SHARE = 16  # a stride skips this part of what is left, as a strict receiver may refuse it later
_GOLDEN = 0.618034
_REGROWTH = 4
_MOST_RANGES = 32
_ANY_NUMBER = 1 << 30
_FAILURES_AT_ONCE, _FAILURE_INTERVAL = 200, 12.0


class Allowances:
    """The sends that may fail while nothing gets through. Rechecks have their own, or they would take all."""

    def __init__(self, shared: Allowances | None = None) -> None:
        self.sweeps: Allowance = Allowance(
            _FAILURES_AT_ONCE, _FAILURE_INTERVAL, shared.sweeps if shared else None
        )
        self.rechecks: Allowance = Allowance(
            _FAILURES_AT_ONCE, _FAILURE_INTERVAL, shared.rechecks if shared else None
        )

    def refill(self) -> None:
        self.sweeps.refill()
        self.rechecks.refill()


class Plan(NamedTuple):
    """The next send: the first entries within [start, stop)."""

    start: Position
    stop: Position
    entries: int
    is_recheck: bool = False


class Failure(NamedTuple):
    """What a send left unsettled, and why."""

    start: Position
    end: Position
    entries: int
    blame: Blame
    is_small: bool = False  # few entries were waiting with these
    is_timeout: bool = False
    answer: object = None  # equal for failures that read the same


class Next(Enum):
    GO_ON = auto()
    CONVICT = auto()  # and go on
    WAIT = auto()


class Evidence:
    """What the destination has shown, and how many entries may be convicted on it.

    An outage can begin at any moment. So convictions come in rounds that double. Between two rounds lies
    a success, or a pause in which a newer entry could have failed.
    """

    __slots__ = ("_balance", "_left", "_round", "convicted", "covers", "usable_at")

    def __init__(self) -> None:
        self.covers = START  # the entries before it had failed, or been passed, before the latest success
        self.usable_at = -math.inf
        self.convicted = 0  # since the latest success, on hints
        self._left = self._round = FEW
        self._balance = 0  # rechecked entries that were convicted, less those that got through

    def renew(self, covers: Position) -> None:
        self.covers, self.usable_at, self.convicted = covers, -math.inf, 0
        self._left = max(self._left, FEW)

    def acquit(self, entries: int) -> None:
        self._balance -= entries
        self._left = self._round = FEW

    def begin_range(self) -> None:
        self._balance, self._left = 0, max(self._left, FEW)

    def convicts(self, failure: Failure, now: float) -> bool:
        return failure.end <= self.covers and self._left > 0 and now >= self.usable_at

    def use(self, pause_ends: float) -> None:
        self._left -= 1
        self._balance += 1
        if not self._left and self._balance > 0:
            self._left = self._round = 2 * self._round
            self.usable_at = pause_ends


class Sweep:
    __slots__ = ("_phase", "doubts", "end", "has_passed", "limit", "misses", "start")

    def __init__(self, start: Position, number: int = 0) -> None:
        self._phase = (
            number * _GOLDEN % 1
        )  # so that each sweep tries entries between those of the earlier ones
        self.start = self.end = start  # of the entries that have failed
        self.limit = END  # the partition has no entry from here on
        self.misses = 0
        self.doubts = 0  # the misses that looked like an outage
        self.has_passed = False  # some entry within them is still queued

    @property
    def skips(self) -> bool:
        return self.misses >= _SINGLE_STEPS

    def stride(self, chance: float) -> tuple[float, float]:
        """The most entries to skip: a number, and a share of those that are left."""
        jitter = 1 - chance / 8
        return 2.0 ** min(self.misses - _SINGLE_STEPS - self._phase, 60) * jitter, jitter / _STRIDE_SHARE


class Search:
    def __init__(self, floor: Position, shared: Allowances, delay: Callable[[int], float]) -> None:
        self.floor = floor  # where the front begins
        self.sweep: Sweep | None = None
        self.evidence = Evidence()
        self.is_on = False  # failures are followed up at once
        self.is_failing = False  # the front is
        self.is_idle = False  # the front has no entries
        self._delay = delay
        self._allowed = Allowances(shared)
        self._front = Plan(floor, END, _ANY_NUMBER)
        self._before: Plan | None = None  # the front as it was when a search began that has found nothing yet
        self._failed_to = START  # the end of what has failed since the last wait
        self._waits = self._strikes = self._reach = 0
        self._look_at = _FIRST_LOOK  # the number of waits
        self._recheck_waits = _FIRST_LOOK  # left, before rechecks go past failures that look like an outage
        self._blame = Blame.CERTAIN  # of the latest failure
        self._is_small = False
        self._answer: object = None
        self._steady, self._steady_enough = 0, _STRIKES
        self._newest, self._has_news = START, True
        self._ranges: list[Plan] = []  # to recheck, the last first
        self._has_kept = False  # entries before the floor need another recheck
        self._recheck_at = -math.inf
        self._rounds = self._vain_sweeps = self._given_way = 0
        self._is_rechecks_turn = False

    @property
    def is_over(self) -> bool:
        """Whether the partition can be treated like any other."""
        return not (self.is_failing or self.has_passed or self.evidence.convicted or self._front.stop != END)

    @property
    def has_passed(self) -> bool:
        return bool(self._ranges or self._has_kept)

    @property
    def front_entries(self) -> int:
        return self._front.entries

    @property
    def work_at(self) -> float:
        """When there is something to send, leaving the back-off aside."""
        return self._recheck_due if self.is_idle else -math.inf

    @property
    def _recheck_due(self) -> float:
        return max(self._recheck_at, self.evidence.usable_at) if self.has_passed else math.inf

    def note_entries(self, end: Position) -> None:
        """The partition may have entries before a position that the front has not seen."""
        self.is_idle = False
        if end > self._newest:
            self._newest, self._has_news = end, True

    def plan(self, now: float) -> Plan:
        has_turn = not self.is_on if self.is_failing else self._is_rechecks_turn or self.is_idle
        if has_turn and now >= self._recheck_due:
            if not self._ranges:
                self._has_kept = False
                self._add_range(START, self.floor)
            return self._ranges[-1]
        return Plan(self.sweep.end, END, 1) if self.sweep else self._front

    def _add_range(self, start: Position, stop: Position) -> None:
        self._ranges.append(Plan(start, stop, 1, is_recheck=True))
        if len(self._ranges) > _MOST_RANGES:  # the next round looks through all that was passed
            self._has_kept = True
            del self._ranges[0]
        self._recheck_at = -math.inf
        self.evidence.begin_range()

    def delivered(self, plan: Plan, start: Position, end: Position, entries: int) -> None:
        self._is_rechecks_turn = not plan.is_recheck
        self._waits = self._strikes = 0
        self._before, self._look_at = None, _FIRST_LOOK
        self._allowed.refill()
        if plan.is_recheck:
            self._ranges[-1] = plan._replace(entries=min(plan.entries * _REGROWTH, _ANY_NUMBER))
            self.evidence.acquit(entries)
        else:
            self._end_sweep(start)
            if end >= self._front.stop or self._front.stop == END:
                self._front = Plan(self.floor, END, min(self._front.entries * _REGROWTH, _ANY_NUMBER))
        if self._ranges:
            self._recheck_at = -math.inf
        self.evidence.renew(max(self.floor, self._failed_to))

    def _end_sweep(self, floor: Position) -> None:
        """Move the front past a sweep that has found evidence."""
        sweep, self.sweep, self.is_failing = self.sweep, None, False
        if sweep and (sweep.has_passed or sweep.skips):
            self._add_range(sweep.start, sweep.end)
            if sweep.skips:  # these come first, as they are the likeliest to be good
                self._add_range(sweep.end, floor)
            self.floor, self._front = floor, Plan(floor, END, 1)

    def exhausted(self, plan: Plan, now: float) -> Next:
        """There was nothing to send for a plan."""
        sweep = self.sweep
        if plan.is_recheck:
            self._ranges.pop()
            self.evidence.begin_range()
            if not self._ranges:
                self._rounds += 1
                self._recheck_at = now + self._delay(self._rounds)
        elif plan.stop != END:  # the batch that failed is gone
            self._front = plan._replace(stop=END)
        elif sweep and sweep.has_passed and sweep.end > self.evidence.covers and self._blame < Blame.CERTAIN:
            self._vain_sweeps += 1
            self._is_small |= sweep.misses <= FEW
            self._has_kept |= self.floor > START
            return self._wait()
        else:
            self._end_sweep(sweep.end if sweep else START)
            self.is_idle = True
            self._has_kept |= (
                self.evidence.convicted > 0 and self.floor > START
            )  # no other scan will look there
        return Next.GO_ON

    def failed(
        self, plan: Plan, failure: Failure, now: float, *, may_believe: bool, is_full: bool = False
    ) -> Next:
        self._is_rechecks_turn, self._blame = not plan.is_recheck, failure.blame
        if plan.is_recheck:
            return self._recheck_failed(plan, failure, now)
        if not self.is_failing:
            self.is_failing, self._is_small = True, failure.is_small
        if failure.end > self.evidence.covers:
            self.evidence.covers = START
        is_believed = may_believe and self._is_small and self.evidence.convicted < FEW
        if is_full and self._given_way < self._vain_sweeps:  # or no entry could come in to give evidence
            is_believed, self._given_way = True, self._vain_sweeps
        is_convicted = failure.entries == 1 and (
            failure.blame is Blame.CERTAIN
            or (failure.blame is Blame.LIKELY and (self._convicts(failure, now) or is_believed))
        )
        if not (self._goes_on(failure, now) or is_convicted):
            if not self.sweep:  # the same entries again, so that the batch keeps its id
                is_halved = self._is_suspect(failure) or (failure.is_timeout and self._waits > 1)
                self._narrow(failure, (failure.entries + 1) // 2 if is_halved else self._front.entries)
            return self._wait()
        self._failed_to = max(self._failed_to, failure.end)
        if failure.entries > 1:
            self._narrow(failure, (failure.entries + 1) // 2)
            return Next.GO_ON
        sweep = self.sweep = self.sweep or Sweep(failure.start, self._vain_sweeps)
        sweep.has_passed |= sweep.skips or not is_convicted
        sweep.end, sweep.misses = failure.end, sweep.misses + 1
        self._front = Plan(self.floor, END, 1)
        if failure.blame is Blame.UNLIKELY:
            sweep.doubts, self._recheck_waits = sweep.doubts + 1, 0
        self.evidence.convicted += is_convicted and failure.blame is Blame.LIKELY
        return Next.CONVICT if is_convicted else Next.GO_ON

    def _narrow(self, failure: Failure, entries: int) -> None:
        self._front = Plan(self.floor, failure.end, entries)

    def _convicts(self, failure: Failure, now: float) -> bool:
        if convicts := self.evidence.convicts(failure, now):
            self.evidence.use(now + self._delay(_STRIKES))
        return convicts

    def _is_suspect(self, failure: Failure) -> bool:
        needed = _STRIKES if failure.entries > 1 else _LONE_STRIKES
        return failure.blame >= Blame.LIKELY or (failure.blame is Blame.POSSIBLE and self._strikes >= needed)

    def _goes_on(self, failure: Failure, now: float) -> bool:
        """Whether to follow up a failure at the front without waiting."""
        blame = failure.blame
        if blame is Blame.CERTAIN:
            self.is_on = True
        elif self.is_on:
            self._allowed.sweeps.spend(now)
        elif blame:
            self._note_answer(failure.answer)
            self._waits += 1
            self._strikes += blame >= Blame.POSSIBLE
            is_look_due, allowance = self._waits >= self._look_at, self._allowed.sweeps
            is_worth_it = self._is_suspect(failure) and (self._has_news or allowance.is_full(now))
            if (is_worth_it or is_look_due) and now >= allowance.next_at():
                self.is_on, self._has_news = True, False
                self._before = self._front._replace(stop=failure.end)
                if is_look_due:
                    self._reach, self._look_at = self._waits // _FIRST_LOOK, 2 * self._waits
        doubts = self.sweep.doubts if self.sweep else 0
        return self.is_on and (blame >= Blame.POSSIBLE or (blame is Blame.UNLIKELY and doubts < self._reach))

    def _note_answer(self, answer: object) -> None:
        """A new answer after a steady one shows a change, so the last sweep is out of date."""
        if answer == self._answer:
            self._steady += 1
            return
        if self._steady >= self._steady_enough:
            self._steady_enough *= 2  # it may only be a time in an error page
            self._allowed.sweeps.refill(shared_too=True)
        self._answer, self._steady = answer, 1

    def _wait(self) -> Next:
        if self._before and self._blame <= Blame.UNLIKELY:
            self._front = self._before
        self.sweep, self._before, self.is_on, self._reach = None, None, False, 0
        self.evidence.covers = self._failed_to = START
        return Next.WAIT

    def _recheck_failed(self, plan: Plan, failure: Failure, now: float) -> Next:
        if failure.blame is Blame.NONE or (failure.blame is Blame.UNLIKELY and self._recheck_waits):
            self._recheck_waits -= failure.blame is Blame.UNLIKELY
            return self._wait()
        is_alone = failure.entries == 1
        start, entries = (failure.end, 1) if is_alone else (plan.start, (failure.entries + 1) // 2)
        self._ranges[-1] = plan._replace(start=start, entries=entries)
        if failure.blame is Blame.CERTAIN:
            return Next.CONVICT if is_alone else Next.GO_ON
        if is_alone and self._convicts(failure, now):
            self._has_kept |= failure.blame < Blame.LIKELY  # it has only been charged an attempt
            return Next.CONVICT
        if is_alone:
            self._has_kept, self.evidence.covers = True, START
        if failure.end > self.evidence.covers:
            self._allowed.rechecks.spend(now)
            self._recheck_at = self._allowed.rechecks.next_at()
        return Next.GO_ON
