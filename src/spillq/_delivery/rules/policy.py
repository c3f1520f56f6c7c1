"""The rules of delivery: which partition may be tried when, and what a failure means.

A partition has state here only from a failure until its search is over. All others are sent together, oldest
first. While nothing gets through for anyone, they share one more back-off, so that probes do not multiply.
"""

import heapq
import math
from collections.abc import Callable
from enum import Enum, auto
from itertools import count
from typing import Literal

from msgspec import Struct

from spillq._delivery.judging.classify import Verdict
from spillq._delivery.outcomes import BatchTooLarge, Blame, DeliveryError, TimedOut, Unauthorized
from spillq._delivery.rules.backoff import Allowance, Backoff, delay
from spillq._delivery.rules.search import FEW, Allowances, Failure, Next, Plan, Search
from spillq._delivery.rules.sizing import BatchLimits
from spillq._format.chunk import START, Position
from spillq._forwarder_settings import ForwarderSettings

Circuit = Literal["closed", "open", "half_open"]
Pause = Literal["user", "unauthorized"]

# So that a partition does not wait for others that are down, its first tries bypass the shared back-off.
_FIRST_TRIES, _MOST_BYPASSES = 3, 16
_KEPT_BYPASSES = 8  # for partitions that have not failed


class Action(Enum):
    """What becomes of the entries that a failed send left."""

    KEEP = auto()
    CHARGE = auto()
    BURY = auto()


class Attempt(Struct, frozen=True):
    """One send, as the rules see it. It says nothing newer than failures that came after its `turn` began."""

    attrs: bytes
    start: Position
    end: Position
    entries: int
    size: int
    turn: int
    plan: Plan | None = None  # None for a partition that had no state


class Remainder(Struct, frozen=True):
    """The entries that a failed send left unsettled, and how many more it released."""

    start: Position
    end: Position
    entries: int
    size: int
    released: int = 0


class Partition:
    def __init__(self, attrs: bytes, search: Search, backoff: Backoff, now: float) -> None:
        self.attrs = attrs
        self.search = search
        self.backoff = backoff
        self.since = now
        self.error = DeliveryError()
        self.error_text = ""
        self.failed_turn = self.ticket = 0
        self.oversize: Remainder | None = None  # the smallest batch that may have failed for its size

    @property
    def is_held_up(self) -> bool:
        return bool(self.backoff.failures or self.search.is_failing or self.search.has_passed)


class Policy:
    def __init__(self, settings: ForwarderSettings, random: Callable[[], float]) -> None:
        self._settings = settings
        self.random = random
        self.limits = BatchLimits(settings)
        self.partitions: dict[bytes, Partition] = {}  # in the order in which they first failed
        self.turn = self.in_flight = 0
        self.busy: dict[bytes, int] = {}  # the sends under way, by partition
        self.failures = 0  # in a row, that were followed by a wait
        self.user_paused = self.unauthorized = False
        self.is_isolated = True  # something has got through since a partition last began to fail
        self.rate_at = -math.inf
        self._shared = Backoff(settings)
        self._bypasses = Allowance(_MOST_BYPASSES, 2 * settings.backoff_max)
        self._searches = Allowances()
        self._failed_turn = self._believed = 0
        self._due: dict[Partition, None] = {}  # in the order in which they are served
        self._waiting: list[tuple[float, int, Partition]] = []  # a heap, which may hold stale items
        self._tickets = count(1)
        self._disk_credit = 0.0

    # Looking

    @property
    def paused(self) -> Pause | None:
        return "user" if self.user_paused else "unauthorized" if self.unauthorized else None

    def circuit(self) -> Circuit:
        if self.failures < self._settings.circuit_threshold:
            return "closed"
        return "half_open" if self.in_flight else "open"

    def delay(self, failures: int) -> float:
        return delay(self._settings, failures, self.random())

    def opens_at(self, partition: Partition | None) -> float:
        """When a partition may next be tried. None stands for those that have no state."""
        own = partition.backoff.opens_at if partition else -math.inf
        if not self.failures or (partition and partition.search.is_on):
            return own
        shared = math.inf if self.in_flight else self._shared.opens_at
        return max(own, min(shared, self._bypass_at(partition, self.in_flight)))

    def _bypass_at(self, partition: Partition | None, in_flight: int = 0) -> float:
        failures = partition.backoff.failures if partition else 0
        reserved = in_flight + (_KEPT_BYPASSES if failures else 0)
        return self._bypasses.next_at(reserved) if failures < _FIRST_TRIES else math.inf

    def next_partition(self, now: float) -> tuple[float, Partition | None]:
        """When to look again, and the partition with state whose turn it is, if that is now."""
        waiting = self._waiting
        while waiting and (waiting[0][0] <= now or waiting[0][1] != waiting[0][2].ticket):
            _, ticket, partition = heapq.heappop(waiting)
            if ticket == partition.ticket:
                self._due[partition] = None
        at = waiting[0][0] if waiting else math.inf
        for partition in self._due:
            if (opens_at := self.opens_at(partition)) <= now:
                return -math.inf, partition
            at = min(at, opens_at)
        return at, None

    def memory_goes_first(self, *, disk_waiting: bool) -> bool:
        """Under `memory_first`, choose the tier that the next batch starts in."""
        if disk_waiting:
            self._disk_credit += self._settings.disk_share
            if self._disk_credit >= 1 - 1e-9:
                self._disk_credit -= 1
                return False
        return True

    # What the user asks for

    def wake(self) -> None:
        self._change_backoffs(Backoff.wake)

    def pause(self) -> None:
        self.user_paused = True

    def resume(self) -> None:
        self.user_paused = self.unauthorized = False
        self._change_backoffs(Backoff.resume)

    def _change_backoffs(self, change: Callable[[Backoff], None]) -> None:
        change(self._shared)
        for partition in self.partitions.values():
            change(partition.backoff)
            self.schedule(partition)

    def inherit(self, parent: Policy, now: float) -> None:
        """In a forked child, keep a pause and every Retry-After."""
        self.user_paused = parent.user_paused
        for attrs, theirs in parent.partitions.items():
            if theirs.backoff.retry_after_at > now:
                partition = self._hold(attrs, START, now)
                partition.backoff.obey(theirs.backoff.retry_after_at)
                self.schedule(partition)

    # Partitions

    def schedule(self, partition: Partition) -> None:
        """File a partition under when it is next due, behind the others that are due by then."""
        self._due.pop(partition, None)
        partition.ticket = next(self._tickets)
        at = max(partition.backoff.opens_at, partition.search.work_at)
        is_busy = partition.attrs in self.busy and not partition.search.is_over
        if is_busy or at == math.inf or self.partitions.get(partition.attrs) is not partition:
            return
        if len(self._waiting) > 2 * len(self.partitions) + 64:
            self._waiting = sorted(item for item in self._waiting if item[1] == item[2].ticket)
        heapq.heappush(self._waiting, (at, partition.ticket, partition))

    def forget(self, partition: Partition) -> None:
        del self.partitions[partition.attrs]
        self.schedule(partition)

    def _hold(self, attrs: bytes, floor: Position, now: float) -> Partition:
        if attrs not in self.partitions:
            self.is_isolated = False
            search = Search(floor, self._searches, self.delay)
            self.partitions[attrs] = Partition(attrs, search, Backoff(self._settings), now)
        return self.partitions[attrs]

    # Sends

    def sending(self, attempt: Attempt, now: float) -> None:
        self.in_flight += 1
        if self._settings.rate_limit:
            self.rate_at = max(self.rate_at, now) + attempt.entries / self._settings.rate_limit
        self._count_flight(attempt, 1)

    def landed(self, attempt: Attempt) -> None:
        self.in_flight -= 1
        self._count_flight(attempt, -1)

    def _count_flight(self, attempt: Attempt, change: int) -> None:
        if sends := self.busy.pop(attempt.attrs, 0) + change:
            self.busy[attempt.attrs] = sends
        if self.partitions and (partition := self.partitions.get(attempt.attrs)):
            self.schedule(partition)

    def delivered(self, attempt: Attempt, entries: int) -> None:
        """The destination took some or all entries of a send."""
        self.limits.count_delivery()
        if not (self.partitions or self.failures or self._believed):
            return
        if attempt.turn >= self._failed_turn:
            self._believed, self.is_isolated = 0, True
            self._searches.refill()
            self._note_answer()
        partition = self.partitions.get(attempt.attrs)
        if partition and attempt.plan and attempt.turn >= partition.failed_turn:
            partition.backoff.succeeded()
            partition.search.delivered(attempt.plan, attempt.start, attempt.end, entries)
            if (oversize := partition.oversize) and attempt.entries < oversize.entries:
                self.limits.lower(oversize.entries, oversize.size)
            partition.oversize = None

    def _note_answer(self) -> None:
        if self.failures:
            self.failures, self.unauthorized = 0, False
            self._shared = Backoff(self._settings)
            self._bypasses.refill()

    def failed(
        self, attempt: Attempt, left: Remainder, verdict: Verdict, now: float, *, is_full: bool = False
    ) -> Action:
        error = verdict.error
        floor = START if self._settings.order == "oldest_first" else attempt.start
        partition = self._hold(attempt.attrs, floor, now)
        if retry_after := getattr(error, "retry_after", None):
            partition.backoff.obey(now + retry_after)
        if attempt.turn < partition.failed_turn:
            return Action.KEEP
        if not partition.is_held_up:
            partition.since = now
        partition.error, partition.error_text = error, verdict.text
        self.turn = partition.failed_turn = self.turn + 1
        is_oversize = isinstance(error, BatchTooLarge | TimedOut)
        answer = hash((verdict.text, verdict.problem))
        is_small = left.entries + left.released <= FEW
        failure = Failure(
            left.start,
            left.end,
            left.entries,
            error.blame,
            is_small,
            isinstance(error, TimedOut),
            answer,
        )
        search = partition.search
        plan = attempt.plan or Plan(search.floor, attempt.end, attempt.entries)
        step = search.failed(plan, failure, now, may_believe=self._believed < FEW, is_full=is_full)
        if is_oversize:
            partition.oversize = left if left.entries > 1 else None
        if step is Next.WAIT:
            self._wait(partition, attempt.turn, now)
        if step is not Next.CONVICT:
            return Action.KEEP
        if error.blame < Blame.LIKELY:
            return Action.CHARGE
        if is_oversize:
            self.limits.blame_on_one(left.size)
        self._believed += error.blame is Blame.LIKELY
        partition.backoff.succeeded()
        self._note_answer()
        return Action.BURY

    def exhausted(self, partition: Partition, plan: Plan, now: float) -> None:
        if partition.search.exhausted(plan, now) is Next.WAIT:
            self._wait(partition, self.turn, now)
        self.schedule(partition)

    def _wait(self, partition: Partition, turn: int, now: float) -> None:
        chance, unauthorized = self.random(), isinstance(partition.error, Unauthorized)
        is_bypassing = now >= self._bypass_at(partition)
        partition.backoff.failed(now, chance, unauthorized=unauthorized)
        if turn >= self._failed_turn:
            self._failed_turn, self.unauthorized = self.turn, unauthorized
            self.failures += 1
        if is_bypassing:
            self._bypasses.spend(now)
        else:
            self._shared.failed(now, chance, unauthorized=unauthorized)
        if now < self._bypasses.next_at():  # so many have failed that it is meant for all
            self._shared.obey(partition.backoff.retry_after_at)
