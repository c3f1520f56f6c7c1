"""Good entries become dead letters only as the docs allow."""

import math
from collections import Counter, defaultdict

from tests.simulation.delivery.records import REFUSALS

_FEW = 8


class _Case:
    """One partition, since its last delivery."""

    def __init__(self, at=-math.inf, covers=-1):
        self.at = at
        self.covers = self.newest_sent = covers  # the newest entry that had been sent by then
        self.spoiled_at = math.inf  # when a newer one failed
        self.believed = self.in_round = 0
        self.blamed_at = -math.inf


class Blame:
    def __init__(self, scenario, receiver, report, counts):
        self._scenario, self._receiver, self._report, self._counts = scenario, receiver, report, counts
        self._pause = scenario.forwarder["backoff_base"] * 4 / 2  # the least that "about two seconds" can be
        self._cases = defaultdict(_Case)
        self._blamed = Counter()  # by partition
        self._strikes = Counter()  # by entry: failures alone, against evidence
        self._last = {}  # by entry: its last failure, and whether it was alone, and against evidence

    def restarted(self):
        self._cases.clear()

    def answered(self, request):
        case, left = self._cases[request.partition], request.left
        newest = case.newest_sent = max(case.newest_sent, *(entry.number for entry in request.entries))
        if request.taken:
            case = self._cases[request.partition] = _Case(request.ended, newest)
        elif request.began >= case.at and left[-1].number > case.covers:
            case.spoiled_at = min(case.spoiled_at, request.ended)
        for entry in left:
            is_alone = len(left) == 1 or entry in request.by_item
            has_evidence = is_alone and entry.number <= case.covers and request.began < case.spoiled_at
            self._strikes[entry] += has_evidence
            request.is_blamed |= has_evidence
            self._last[entry] = request, is_alone, has_evidence

    def died(self, entry, now):
        request, is_alone, has_evidence = self._last.get(entry, (None, False, False))
        if not is_alone:
            return self._report("buried", f"entry {entry.number} did not fail alone")
        failure, case = request.by_item.get(entry, request.failure), self._cases[request.partition]
        is_good = not self._receiver.objection(entry, now)
        self._counts["good dead letters" if is_good else "bad dead letters"] += 1
        if now - case.blamed_at >= self._pause:
            case.in_round = 0
        case.blamed_at = now
        case.in_round += has_evidence
        self._blamed[request.partition] += 1
        # A round is twice the one before, so it is no more than 8 and all the earlier ones together.
        is_in_round = case.in_round <= _FEW + self._blamed[request.partition] - case.in_round
        if failure not in REFUSALS:
            if self._strikes[entry] < self._scenario.buffer["max_attempts"]:
                self._report("buried", f"entry {entry.number} after {self._strikes[entry]} x {failure}")
        elif is_good and not (has_evidence and is_in_round):
            case.believed += 1
            if case.believed > _FEW:
                self._report("buried", f"entry {entry.number} is the 9th good one with no evidence")
        return None
