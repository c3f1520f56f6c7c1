"""Decides the answer to each request, and puts it as a client would."""

from collections import defaultdict
from types import SimpleNamespace

from spillq import Rejected
from tests.simulation.delivery.scenario import TIMEOUT

_ERRORS = {
    "no connection": ConnectionRefusedError,
    "time-out": TimeoutError,
    "lost answer": TimeoutError,
    "unknown error": LookupError,
    "own Rejected": Rejected,
}


class Receiver:
    def __init__(self, scenario, rng):
        self._scenario, self._rng = scenario, rng
        self._newest = defaultdict(int)  # that it has stored, by tenant

    def objection(self, entry, now):
        """Why it would not take an entry even when all is well. With None, the entry is good."""
        scenario = self._scenario
        if entry.size > scenario.size_limit:
            return 413
        if entry.is_poison:
            return scenario.poison
        is_late = scenario.is_strict and entry.number < self._newest[entry.tenant] and not entry.is_stored
        return 400 if is_late or now - entry.pushed_at > scenario.stale_after else None

    def answer(self, request):
        scenario, now, entries = self._scenario, request.began, request.entries
        outages = (it for it in scenario.outages if it.start <= now < it.end)
        outage = next((it.kind for it in outages if entries[0].tenant in it.tenants), None)
        seconds = scenario.latency * self._rng.choice([1, 1, 2])
        if outage and outage != "lost answer":
            request.failure = outage
        elif scenario.sender == "one by one":
            for entry in entries:
                if failure := self.objection(entry, now):
                    request.failure = failure
                    break
                request.stored.append(entry)
        elif sum(entry.size for entry in entries) > scenario.size_limit:
            request.failure = 413
        else:
            self._read(request)
            seconds += scenario.seconds_per_entry * len(request.stored)
        for entry in request.stored:
            self._newest[entry.tenant] = max(self._newest[entry.tenant], entry.number)
        if outage in ("lost answer", "time-out") or seconds > TIMEOUT:
            request.failure, request.by_item, seconds = "time-out", {}, TIMEOUT
        else:
            request.taken = request.stored
        request.ended = now + seconds

    def _read(self, request):
        scenario, now, failed = self._scenario, request.began, {}
        busy_share = scenario.busy_share if now < scenario.faults_end else 0
        for entry in request.entries:
            if failure := self.objection(entry, now) or (self._rng.random() < busy_share and 429):
                failed[entry] = failure
        request.failure = next(iter(failed.values()), None)
        if scenario.sender == "by item" and all(isinstance(it, int) for it in failed.values()):
            request.by_item = failed
        elif failed:
            request.failure = next((it for it in failed.values() if isinstance(it, str)), request.failure)
            return
        request.stored = [entry for entry in request.entries if entry not in failed]

    def outcome(self, request):
        """What `send` returns or raises."""
        if request.by_item:
            items = [{"index": {"status": request.by_item.get(it, 201)}} for it in request.entries]
            return {"errors": True, "items": items}
        if request.failure in _ERRORS:
            raise _ERRORS[request.failure]("it failed")
        if request.failure == "429 with Retry-After":
            return SimpleNamespace(status_code=429, headers={"Retry-After": str(self._scenario.retry_after)})
        return SimpleNamespace(status_code=request.failure or 204)
