"""Nothing is lost, repeated or out of order."""

from collections import defaultdict

from tests.simulation.delivery.records import NEVER_SEARCHED

_SINGLE_STEPS, _STRIDE_SHARE = 16, 16


class Books:
    def __init__(self, scenario, report):
        self._scenario, self._report = scenario, report
        self.entries = []
        self.pending = defaultdict(dict)  # by partition, in order
        self.restarted()

    def restarted(self):
        self.newest_taken = defaultdict(lambda: -1)
        self._misses = defaultdict(set)  # what has failed alone, since the newest entry yet was taken

    def pushed(self, entry):
        self.entries.append(entry)
        self.pending[self._scenario.partition_of(entry.tenant)][entry] = None

    def began(self, request):
        numbers = [entry.number for entry in request.entries]
        if len({entry.tenant for entry in request.entries}) > 1:
            self._report("mixed-batch", request)
        if self._scenario.keeps_order and numbers != sorted(numbers):
            self._report("out-of-order", f"within {request}")
        for entry in request.entries:
            if entry.end or (entry.is_stored and not entry.may_repeat):
                self._report("repeated", f"entry {entry.number}, which is {entry.end or 'on its way'}")
        for entry in request.stored:
            entry.is_stored, entry.may_repeat = True, not request.taken

    def abandoned(self, request):
        for entry in request.stored:
            entry.may_repeat = True

    def answered(self, request):
        partition, misses = request.partition, self._misses[request.partition]
        if request.taken:
            if self._scenario.keeps_order:
                self._check_order(request, misses)
            if request.taken[-1].number > self.newest_taken[partition]:
                self.newest_taken[partition] = request.taken[-1].number
                misses.clear()
            for entry in request.taken:
                self._end(entry, "delivered")
        for entry in (left := request.left):
            entry.has_failed = True
        if len(left) == 1 and request.failure not in NEVER_SEARCHED:
            misses.add(left[0].number)

    def _check_order(self, request, misses):
        """Only a search overtakes, and it skips no more than a stride."""
        first, last, newest = request.entries[0], request.taken[-1], self.newest_taken[request.partition]
        sent, passed = set(request.entries), []
        for entry in self.pending[request.partition]:
            if entry.number > last.number:
                break
            if entry.number > newest and entry not in sent and not self._was_passed(entry):
                passed.append(entry)
        if not passed:
            return
        last_miss = max((it for it in misses if it < first.number), default=None)
        if last_miss is None or len(request.entries) > 1:
            self._report("out-of-order", f"with no search, {passed[0].number} was overtaken by {request}")
        elif skipped := sum(last_miss < entry.number < first.number for entry in passed):
            left = len(self.entries) - last_miss - 1
            if len(misses) < _SINGLE_STEPS or skipped > left / _STRIDE_SHARE:
                self._report("long-stride", f"{skipped} of {left} skipped after {len(misses)} by {request}")

    def _was_passed(self, entry):
        """By an answer that named it."""
        return entry.has_failed and self._scenario.sender == "by item"

    def died(self, entry):
        if entry.end:
            self._report("repeated", f"entry {entry.number} is {entry.end}, and became a dead letter")
        self._end(entry, "dead")

    def _end(self, entry, end):
        entry.end = end
        self.pending[self._scenario.partition_of(entry.tenant)].pop(entry, None)

    def reopened(self, pending, dead):
        for end, found in (None, pending), ("dead", dead):
            expected = [entry.number for entry in self.entries if entry.end == end]
            if missing := set(expected) - set(found):
                self._report("lost", f"{sorted(missing)[:8]} should be {end or 'pending'}")
            elif sorted(found) != expected:
                extra = sorted(set(found) - set(expected))[:8] or "some, twice,"
                self._report("repeated", f"{extra} should not be {end or 'pending'}")
