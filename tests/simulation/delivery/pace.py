"""Not too many requests, and no wait that is too long. Every number here is from docs/delivery.md.

Waits are measured in idle time, in which no request is under way, since a slow send holds up the others.
"""

import math
from collections import defaultdict
from itertools import groupby, takewhile

from tests.simulation.delivery.records import NEVER_SEARCHED
from tests.simulation.delivery.scenario import LONGEST_TICK

_ALLOWANCE, _SECONDS_PER_FAILURE, _LONGEST_WAIT_FOR_A_SEARCH = 200, 12, 40 * 60
_FIRST_TRIES, _BYPASSES, _KEPT_BYPASSES, _MOST_UNNOTICED = 3, 16, 8, 10
_LONE_STRIKES, _FIRST_LOOK = 5, 8
_ROUNDING = 0.01


class _Drought:
    """The requests since the last that got through."""

    def __init__(self):
        self.began = self.words = None
        self.requests = self.searchable = self.changes = self.dead = 0
        self.partitions = set()
        self.has_passed = False  # some were of entries that a search had passed

    def add(self, request):
        self.began = request.began if self.began is None else self.began
        self.requests += 1
        self.searchable += request.failure not in NEVER_SEARCHED
        self.changes += self.words not in (None, request.failure)
        self.words = request.failure
        self.partitions.add(request.partition)


class _Partition:
    def __init__(self, idle):
        self.drought = _Drought()
        self.since = idle  # its last progress, or the last moment at which it had an excuse
        self.patience = 0.0  # what is known to be allowed from then
        self.is_troubled = False  # it has failed since it last had nothing pending
        self.rivals = self.overtaken = 0
        self.retry_at = self.throttled_at = self.answered_at = self.busy_until = -math.inf
        self.failing_from = math.inf


class Pace:
    def __init__(self, scenario, receiver, books, report):
        self._scenario, self._receiver, self._books, self._report = scenario, receiver, books, report
        settings = self._settings = scenario.forwarder
        kinds = {outage.kind for outage in scenario.outages} | {scenario.poison}
        self._wait = max(
            settings["backoff_max"],
            settings["auth_probe_interval"] * bool(kinds & {401, 403}),
            scenario.retry_after * ("429 with Retry-After" in kinds),
        )
        self._halvings = math.ceil(math.log2(settings["batch_entries"]))
        self._outages = defaultdict(list)
        for outage in scenario.outages:
            for partition in {scenario.partition_of(tenant) for tenant in outage.tenants}:
                self._outages[partition].append(outage)
        self.idle = 0.0
        self.restarted()

    def restarted(self):
        self._all, self._began = _Drought(), self.idle
        self._partitions = defaultdict(lambda: _Partition(self._began))

    # Too many requests

    def began(self, request):
        partition = self._partitions[request.partition]
        if partition.throttled_at < request.began < partition.retry_at - _ROUNDING:
            self._report("too-soon", f"before the Retry-After ended: {request}")
        if request.began > partition.failing_from:
            if request.began < partition.busy_until:
                self._report("too-many", f"two at once, while it fails: {request}")
            partition.busy_until = request.ended

    def answered(self, request):
        partition = self._partitions[request.partition]
        if request.failure == "429 with Retry-After":
            partition.throttled_at = request.ended
            partition.retry_at = request.ended + self._scenario.retry_after
        partition.is_troubled |= bool(request.failure)
        if request.taken or request.failure == "own Rejected":
            partition.answered_at, partition.failing_from = request.ended, math.inf
        elif request.began > partition.answered_at and not request.is_blamed:
            partition.failing_from = min(partition.failing_from, request.ended)
        self._check_turns(request)
        if request.taken:
            self._all, partition.drought = _Drought(), _Drought()
            self._note_progress(request.partition)
        elif request.failure != "own Rejected" and not request.is_blamed:
            is_passed = request.entries[0].number < self._books.newest_taken[request.partition]
            for drought in self._all, partition.drought:
                drought.add(request)
                drought.has_passed |= is_passed or self._settings["order"] == "memory_first"
                if drought.requests > (most := self._most_requests(drought, request.ended)):
                    self._report("too-many", f"{drought.requests} failed, of {most:.0f} allowed: {request}")
            if request.failure == 429 and request.by_item:
                self._note_progress(request.partition)  # an excuse that is in no outage's times

    def died(self, entry):
        number = self._scenario.partition_of(entry.tenant)
        self._all.dead += 1
        self._partitions[number].drought.dead += 1
        self._partitions[number].failing_from = math.inf
        self._note_progress(number)

    def _most_requests(self, drought, now):
        settings, seconds = self._settings, now - drought.began
        longest = settings["backoff_max"]
        ramp = math.ceil(math.log2(longest / settings["backoff_base"])) + 1
        first_tries = min(_FIRST_TRIES * len(drought.partitions), _BYPASSES + seconds / (2 * longest))
        # A dead letter is an answer, after which the back-off begins anew.
        probes = (ramp + first_tries + settings["concurrency"]) * (1 + drought.dead) + seconds / (longest / 2)
        if not drought.searchable:
            return probes
        allowance = _ALLOWANCE * (1 + drought.changes) + seconds / _SECONDS_PER_FAILURE
        allowance += (_ALLOWANCE + seconds / _SECONDS_PER_FAILURE) * drought.has_passed
        return probes + allowance + self._search_length() * (len(drought.partitions) + drought.changes)

    def _search_length(self):
        """This gives the 140 sends for 5,000 entries, and the 190 for 100,000."""
        return self._halvings + 16 * math.log(max(len(self._books.entries), 16)) - 5

    # Too long a wait

    def _note_progress(self, number):
        partition = self._partitions[number]
        partition.since, partition.patience = self.idle, 0.0
        partition.rivals = partition.overtaken = 0
        partition.is_troubled &= bool(self._books.pending[number])

    def _check_turns(self, request):
        """Partitions that fail take turns with the others, however much they have to send."""
        failing = len(self._all.partitions)
        if _FIRST_TRIES * failing > _BYPASSES - _KEPT_BYPASSES:  # then all share one back-off
            return
        most = 4 * self._scenario.tenants + _BYPASSES + self._search_length() * (failing == 1)
        for number, pending in self._books.pending.items():
            partition = self._partitions[number]
            if not pending or partition.is_troubled or self._settings["order"] != "oldest_first":
                continue
            if next(iter(pending)).pushed_at + self._settings["linger"] < request.began:
                partition.overtaken += 1 if request.failure else -2
                if partition.overtaken > most:
                    self._report("starved", f"partition {number} gets no turn")

    def waited(self, start, end):
        """No request was under way."""
        self.idle += end - start
        troubled = sum(partition.is_troubled for partition in self._partitions.values())
        for number, pending in self._books.pending.items():
            partition = self._partitions[number]
            if not pending:
                continue
            is_down = any(it.start < end and start < it.end for it in self._outages[number])
            if is_down and partition.is_troubled:
                partition.since, partition.patience = self.idle, 0.0
            partition.rivals = max(partition.rivals, troubled - partition.is_troubled)
            if self.idle - partition.since > partition.patience:
                self._check_wait(number, partition, pending, end)

    def _check_wait(self, number, partition, pending, now):
        good_tail = list(takewhile(lambda it: not self._receiver.objection(it, now), reversed(pending)))
        if not good_tail:
            return
        since = max(partition.since, good_tail[-1].idle_at)
        is_plain = len(good_tail) == len(pending) and good_tail[-1].number > self._books.newest_taken[number]
        allowed = self._longest_wait(partition, is_plain=is_plain)
        partition.patience = since - partition.since + allowed
        if self.idle - since > allowed:
            kind = "stalled" if partition.is_troubled else "held-up"
            self._report(
                kind, f"partition {number} waited {self.idle - since:.1f} s, of {allowed:.1f} allowed"
            )

    def _longest_wait(self, partition, *, is_plain):
        """Until a partition that is not down makes progress. A plain one has only good entries, in order."""
        linger, turns = self._settings["linger"] + _ROUNDING, 1 + partition.rivals
        if not partition.is_troubled:
            linger += self._settings["backoff_base"] * (partition.rivals == 1)
            return linger if partition.rivals <= _MOST_UNNOTICED else linger + turns * self._wait
        tries = 1 + (self._halvings + 1) * bool(self._scenario.seconds_per_entry)
        if is_plain:
            return linger + tries * turns * self._wait
        tries += _LONE_STRIKES
        if self._scenario.poison == 502:  # the next look that goes far enough, at a power of two
            tries += max(partition.drought.requests, 4 * _FIRST_LOOK * self._scenario.longest_run)
        spent = max(partition.drought.searchable, self._all.searchable) * _SECONDS_PER_FAILURE
        return linger + turns * (tries * self._wait + min(spent, _LONGEST_WAIT_FOR_A_SEARCH))

    def time_to_drain(self, now):
        """Once the faults have ended: the waits of the worst partition, leaving aside the time of sends."""
        longest = 0.0
        troubled = sum(partition.is_troubled for partition in self._partitions.values())
        for number, pending in self._books.pending.items():
            worst = _Partition(0.0)
            worst.drought, worst.is_troubled, worst.rivals = self._partitions[number].drought, True, troubled
            is_bad = [bool(self._receiver.objection(entry, now)) for entry in pending]
            could_age = self._scenario.stale_after < math.inf or self._scenario.is_strict
            seconds = self._longest_wait(worst, is_plain=not (any(is_bad) or could_age))
            if any(is_bad) or could_age:
                runs = sum(bad for bad, _ in groupby(is_bad))
                tries = _LONE_STRIKES + 4 * _FIRST_LOOK * self._scenario.longest_run * (
                    self._scenario.poison == 502
                )
                # Each attempt needs a delivery, and its blames come in rounds that double.
                rounds = self._scenario.buffer["max_attempts"] * math.log2(len(pending) + 2)
                seconds += runs * tries * self._wait + rounds * (self._wait + LONGEST_TICK)
            longest = max(longest, seconds)
        return longest
