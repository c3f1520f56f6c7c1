"""Leasing the entries that the policy wants sent next."""

import math
from itertools import islice
from typing import Any, NamedTuple

from spillq._buffer import RETRY_READ, Consumer, Found, LeaseState, Scan, Steps, Wanted
from spillq._delivery.rules.policy import Attempt, Partition, Policy
from spillq._delivery.rules.search import Plan
from spillq._format.chunk import END, START, Chunk, Position
from spillq._forwarder_settings import ForwarderSettings

MOST_PARTITIONS = 1000  # that have state at one time
_LONE_BATCHES = 64
_FIRST_LOOK, _LOOK_INTERVAL = 5, 64  # failures in a row


class Pick(NamedTuple):
    lease: LeaseState
    chunks: list[Chunk]
    attempt: Attempt


class Picker:
    """One scan serves all partitions that have no state, and passes the others by. Each of those has its own.

    Passing a partition by means reading all its entries. So the main scan rests while there is no sign of a
    second partition, unless the one has long to wait.
    """

    def __init__(self, consumer: Consumer[Any], policy: Policy, settings: ForwarderSettings) -> None:
        self._consumer = consumer
        self._policy = policy
        self._settings = settings
        self._main = Scan()
        self._scans: dict[bytes, Scan] = {}
        self._main_at, self._taken_to = START, END  # where its latest batch began, and ended
        self._ripe_to = self._noted_end = START
        self._noted_at = -math.inf
        self._is_mains_turn = self._is_mixed = False
        self._interleaved = 1  # how many partitions were, lately
        self._lone_batches = 0  # in a row
        self._has_forgotten = False
        self._restart_at = -math.inf
        self._horizon = START  # what lies before it is being looked through again
        self.read_at = -math.inf  # when a store that failed is next read
        self.is_closing = False

    def begin(self) -> None:
        self._consumer.begin_scan(self._main)

    def end(self) -> None:
        for scan in (self._main, *self._scans.values()):
            self._consumer.end_scan(scan)

    def ready_at(self, linger: float) -> tuple[float, float]:
        """When a batch can next be picked; and when the wait for new entries ends, or infinity with none."""
        if self._ripe_to > self._taken_to and not (self._policy.partitions or self._policy.failures):
            return self.read_at, -math.inf
        policy, now = self._policy, self._consumer.now
        at, offered_at = policy.next_partition(now)[0] if policy.partitions else math.inf, math.inf
        if not (sole := self._sole_partition()):
            offered_at = self._mains_offer() + linger
            at = min(at, max(offered_at, policy.opens_at(None)), self._restart_due())
        elif sole.search.is_idle:
            offered_at = self._waiting_since(self._scan_of(sole.attrs), sole.search.floor) + linger
            at = min(at, max(offered_at, policy.opens_at(sole)))
        else:
            offered_at = -math.inf
        return max(at, self.read_at), offered_at

    def _ripen(self, now: float, linger: float) -> None:
        """Note how far all entries have lingered, which spares each batch of a backlog a look at its age."""
        if now >= self._noted_at + linger:
            self._ripe_to, self._noted_end, self._noted_at = self._noted_end, self._consumer.end, now

    def _waiting_since(self, scan: Scan, start: Position) -> float:
        if self._consumer.may_miss_older and (scan is not self._main or self._may_claim_more):
            return -math.inf
        limits, many = self._policy.limits, self._interleaved
        return self._consumer.waiting_since(
            scan.first_from(start), limits.entries * many, limits.bytes * many
        )

    def _mains_offer(self) -> float:
        """A look through the forgotten goes on even with no entry in sight, since only a take can end it."""
        return self._waiting_since(self._main, START) if self._horizon is START else -math.inf

    def _restart_due(self) -> float:
        return self._restart_at if self._has_forgotten and self._horizon == START else math.inf

    def _sole_partition(self) -> Partition | None:
        """The one partition with state, while the main scan rests."""
        if self._is_mixed or not self._policy.partitions:
            return None
        sole = next(iter(self._policy.partitions.values()))
        may_read = self._settings.partitions and not self.is_closing
        return (
            None
            if may_read and sole.backoff.is_long and (sole.attrs or not self._consumer.is_remote)
            else sole
        )

    @property
    def _may_claim_more(self) -> bool:
        """A host for which nothing gets through leaves the backlog to others, but for a look now and then."""
        failures = self._policy.failures
        is_look = failures < _FIRST_LOOK or failures.bit_count() == 1 or not failures % _LOOK_INTERVAL
        return self._policy.is_isolated or is_look

    def note_failure(self, attrs: bytes) -> None:
        """Call it while the batch is still leased."""
        partitions = self._policy.partitions
        self._scan_of(attrs)
        if self._settings.partitions and not self._is_mixed:
            self._is_mixed = len(partitions) > 1 or self._consumer.shows_other_attrs(attrs)
        if not self._may_claim_more:
            self._consumer.give_back()
        if len(partitions) > MOST_PARTITIONS:
            # The half that came first stays, or each would be forgotten before its search was over.
            younger = islice(partitions.values(), MOST_PARTITIONS // 2, None)
            oldest = next(it for it in younger if it.attrs not in self._policy.busy)
            self._has_forgotten |= oldest.is_held_up
            self._forget(oldest, take_back=not oldest.is_held_up)

    def _scan_of(self, attrs: bytes) -> Scan:
        if not (scan := self._scans.get(attrs)):
            scan = self._main.split_off(attrs if self._settings.partitions else None)
            self._scans[attrs] = self._consumer.begin_scan(scan)
        return scan

    def _forget(self, partition: Partition, *, take_back: bool = True) -> None:
        scan = self._scan_of(partition.attrs)
        self._consumer.end_scan(self._scans.pop(partition.attrs))
        self._policy.forget(partition)
        if take_back:
            self._main.take_back(scan)

    def pick(self, linger: float) -> Steps[Pick | None]:
        """None if there turned out to be nothing, or more has to be read first."""
        policy, now = self._policy, self._consumer.now
        if not policy.partitions and not self._has_forgotten:
            self._ripen(now, linger)
            return (yield from self._pick_main())
        self._taken_to = END  # or `ready_at` could go on promising a batch that is not taken below
        if sole := self._sole_partition():
            if (
                not sole.search.is_idle
                or self._waiting_since(self._scan_of(sole.attrs), sole.search.floor) + linger <= now
            ):
                sole.search.note_entries(self._consumer.end)
                policy.schedule(sole)
        elif now >= self._restart_due():
            self._consumer.restart_scans()
            self._horizon, self._has_forgotten = self._consumer.end, False
        partition = policy.next_partition(now)[1]
        self._is_mains_turn = not (self._is_mains_turn and partition)
        is_main_ready = not sole and max(self._mains_offer() + linger, policy.opens_at(None)) <= now
        if is_main_ready and self._is_mains_turn:
            return (yield from self._pick_main())
        return (yield from self._pick_own(partition)) if partition else None

    def _pick_main(self) -> Steps[Pick | None]:
        policy, consumer, lease = self._policy, self._consumer, LeaseState("forwarder")
        start, turn = self._horizon, policy.turn
        if self._settings.order == "memory_first" and policy.memory_goes_first(
            disk_waiting=consumer.has_backlog
        ):
            start = max(consumer.memory_start, start)
        found = yield from self._take(
            lease, self._main, start, END, policy.limits.entries, start is self._horizon
        )
        if found.is_exhausted and start != START:
            found = yield from self._take(lease, self._main, START, END, policy.limits.entries, True)
        if self._horizon is not START and self._main.first_from(START) >= self._horizon:
            self._horizon, self._restart_at = START, consumer.now + self._settings.backoff_max
        if not found.chunks:
            self._taken_to = END
            return None
        pick = self._picked(lease, found, turn, None)
        self._main_at, self._taken_to = pick.attempt.start, pick.attempt.end
        self._is_mixed = self._is_mixed or bool(policy.partitions)
        return pick

    def _pick_own(self, partition: Partition) -> Steps[Pick | None]:
        policy, search, scan = self._policy, partition.search, self._scan_of(partition.attrs)
        if search.is_over and search.front_entries >= policy.limits.entries and self._can_rejoin(scan):
            self._forget(partition)
            return None
        lease, plan, turn = LeaseState("forwarder"), search.plan(self._consumer.now), policy.turn
        start, sweep = plan.start, None if plan.is_recheck else search.sweep
        if sweep and sweep.skips:
            start = self._consumer.end_of_stride(start, sweep.limit, *sweep.stride(policy.random()))
        entries = min(plan.entries, policy.limits.entries)
        found = yield from self._take(lease, scan, start, plan.stop, entries, plan.stop == END)
        if found.chunks:
            return self._picked(lease, found, turn, plan)
        if turn < partition.failed_turn or policy.partitions.get(partition.attrs) is not partition:
            return None
        if not found.is_exhausted:
            policy.schedule(partition)
        elif sweep and start != plan.start:
            sweep.limit = start
        else:
            policy.exhausted(partition, plan, self._consumer.now)
            if search.is_idle and search.is_over:
                self._forget(partition)
        return None

    def _can_rejoin(self, scan: Scan) -> bool:
        """Not while it is far behind, or the others would wait for its backlog."""
        is_level = scan.first_from(START) >= self._main_at
        return is_level or not self._is_mixed or self._settings.order == "memory_first"

    def _take(
        self, lease: LeaseState, scan: Scan, start: Position, stop: Position, entries: int, may_claim: bool
    ) -> Steps[Found]:
        policy, is_main, in_one_order = self._policy, scan is self._main, not self._settings.partitions
        # Where each entry has attrs of its own, looking for more of them is seldom worth it.
        looks_ahead = self._lone_batches < _LONE_BATCHES or not self._lone_batches % _LONE_BATCHES
        excluded = policy.partitions if is_main else ()
        may_claim = may_claim and not (is_main and policy.failures and not self._may_claim_more)
        wanted = Wanted(
            scan, start, stop, entries, policy.limits.bytes, excluded, looks_ahead, in_one_order, may_claim
        )
        found = yield from self._consumer.take(lease, wanted)
        if found.chunks:
            self._interleaved = found.interleaved
            is_lone = lease.unsettled.entries == 1 < found.interleaved
            self._lone_batches = self._lone_batches + 1 if is_lone else 0
        if not (found.chunks or found.is_readable):
            self.read_at = self._consumer.now + RETRY_READ
        if not is_main:
            self._is_mixed |= bool(found.passed_by) or found.interleaved > 1
        elif found.passed_by:
            self._note_passed(found.passed_by)
        return found

    def _note_passed(self, passed_by: dict[bytes, Position]) -> None:
        for attrs, end in passed_by.items():
            if partition := self._policy.partitions.get(attrs):
                was_idle = partition.search.is_idle
                partition.search.note_entries(end)
                if was_idle:
                    self._policy.schedule(partition)

    def _picked(self, lease: LeaseState, found: Found, turn: int, plan: Plan | None) -> Pick:
        chunks, taken = found.chunks, lease.unsettled
        attrs, end = found.partition if self._settings.partitions else b"", (chunks[-1].run, chunks[-1].end)
        return Pick(
            lease, chunks, Attempt(attrs, chunks[0].position, end, taken.entries, taken.size, turn, plan)
        )
