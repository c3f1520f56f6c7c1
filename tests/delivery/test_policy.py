"""The parts of delivery that need no buffer and no clock: back-off, sizing, the search and the policy."""

import math

import pytest

from spillq import BatchTooLarge, ForwarderSettings, Rejected, Unauthorized, Unavailable
from spillq._delivery.judging.classify import Verdict
from spillq._delivery.outcomes import Blame, error_for_status
from spillq._delivery.rules.backoff import Allowance, Backoff, delay
from spillq._delivery.rules.policy import Action, Attempt, Policy, Remainder
from spillq._delivery.rules.search import Allowances, Failure, Next, Search, Sweep
from spillq._delivery.rules.sizing import BatchLimits
from spillq._format.chunk import START, Run

SETTINGS = ForwarderSettings()
RUN = Run(1, "run")


def at(number):
    return RUN, number


# Back-off


@pytest.mark.parametrize(("failures", "longest"), [(1, 0.5), (2, 1), (6, 16), (7, 30), (10**6, 30)])
def test_a_delay_is_between_half_and_all_of_its_step(failures, longest):
    assert (delay(SETTINGS, failures, 0.0), delay(SETTINGS, failures, 1.0)) == (longest, longest / 2)


def test_only_resume_ends_a_pause_and_nothing_ends_a_retry_after():
    backoff = Backoff(SETTINGS)
    backoff.failed(100, 0.0, unauthorized=True)
    backoff.obey(130)
    backoff.obey(110)
    backoff.wake()
    assert backoff.opens_at == 160
    backoff.resume()
    backoff.succeeded()
    assert backoff.opens_at == 130


def test_an_allowance_comes_back_a_try_at_a_time():
    allowance = Allowance(3, 10)
    allowance.spend(0)
    assert (allowance.next_at(), allowance.next_at(reserved=2)) == (-10, 10)
    allowance.spend(0)
    allowance.spend(0)
    assert (allowance.next_at(), allowance.is_full(29), allowance.is_full(30)) == (10, False, True)
    assert allowance.next_at(reserved=3) == math.inf


def test_an_allowance_that_many_have_overdrawn_is_back_in_bounded_time():
    shared = Allowance(3, 10)
    for _ in range(100):
        Allowance(3, 10, shared).spend(0)
    fresh = Allowance(3, 10, shared)
    fresh.refill()
    assert fresh.next_at() == 30
    fresh.refill(shared_too=True)
    assert fresh.next_at() == -math.inf


# Sizing


def deliveries_until_growth(limits):
    before, count = limits.entries, 0
    while limits.entries == before and count < 5000:
        limits.count_delivery()
        count += 1
    return count


def test_larger_batches_are_tried_less_often_each_time_that_they_fail():
    limits, waits = BatchLimits(SETTINGS), []
    for _ in range(4):
        limits.lower(500, 1 << 20)
        assert (limits.entries, limits.bytes) == (250, 1 << 19)
        waits.append(deliveries_until_growth(limits))
    assert waits == [64, 256, 1024, 1024]


def test_once_a_larger_batch_has_passed_the_limits_grow_quickly():
    limits = BatchLimits(SETTINGS)
    limits.lower(100, 1000)
    assert [deliveries_until_growth(limits) for _ in range(4)] == [64, 4, 4, 4]
    assert limits.entries == 500


def test_one_oversized_entry_limits_the_bytes_and_not_the_number():
    limits = BatchLimits(SETTINGS)
    limits.lower(2, 9000)
    limits.blame_on_one(8000)
    assert (limits.entries, limits.bytes) == (500, 8000)


def test_a_batch_holds_at_most_a_second_of_the_rate_limit():
    rates = 0.1, 20, 10_000
    assert [BatchLimits(ForwarderSettings(rate_limit=rate)).entries for rate in rates] == [1, 20, 500]


# The search


class Walk:
    """Carries out a search's plans on a list of numbers. It takes no strides."""

    def __init__(self, entries, blame_for):
        self.queue, self.blame_for = list(range(entries)), blame_for
        self.shared = Allowances()
        self.search = Search(START, self.shared, lambda _: 2.0)
        self.sent, self.delivered, self.convicted = [], [], []

    def go(self, now=0.0):
        """Until it waits, or has nothing to do."""
        search, step = self.search, Next.GO_ON
        while step is not Next.WAIT and search.work_at <= now:
            plan = search.plan(now)
            batch = [it for it in self.queue if plan.start <= at(it) < plan.stop][: plan.entries]
            step = self._send(plan, batch, now) if batch else search.exhausted(plan, now)
        return self

    def _send(self, plan, batch, now):
        self.sent.append(batch)
        span = at(batch[0]), at(batch[-1] + 1), len(batch)
        if blames := [blame for it in batch if (blame := self.blame_for(it)) is not None]:
            step = self.search.failed(plan, Failure(*span, blames[0], len(batch) <= 8), now, may_believe=True)
            if step is not Next.CONVICT:
                return step
            self.convicted += batch
        else:
            self.search.delivered(plan, *span)
            self.shared.refill()
            self.delivered += batch
        self.queue = [it for it in self.queue if it not in batch]
        return Next.GO_ON


def test_a_refused_entry_is_found_by_halving_and_convicted_after_a_delivery():
    walk = Walk(16, {0: Blame.LIKELY}.get).go()
    assert [len(batch) for batch in walk.sent[:5]] == [16, 8, 4, 2, 1]
    assert walk.sent[5:7] == [[1], [0]]
    assert (walk.convicted, walk.delivered, walk.search.is_over) == ([0], list(range(1, 16)), True)


@pytest.mark.parametrize(("entries", "believed"), [(1, 1), (8, 8), (9, 0), (100, 0)])
def test_only_a_few_refusals_are_believed_without_evidence(entries, believed):
    assert len(Walk(entries, lambda _: Blame.LIKELY).go().convicted) == believed


@pytest.mark.parametrize(
    ("blame", "entries", "failures"),
    [(Blame.LIKELY, 20, 1), (Blame.POSSIBLE, 20, 3), (Blame.UNLIKELY, 20, 8), (Blame.NONE, 20, None)],
)
def test_a_search_begins_sooner_the_more_a_failure_points_at_the_entries(blame, entries, failures):
    walk = Walk(entries, {0: blame}.get)
    assert next((tries for tries in range(1, 100) if walk.go().delivered), None) == failures


def test_what_looks_like_an_outage_is_passed_twice_as_far_each_time():
    walk, farthest = Walk(20, lambda _: Blame.UNLIKELY), {}
    for tries in range(1, 40):
        walk.sent.clear()
        if newest := walk.go().sent[-1][0]:
            farthest[tries] = newest
    assert farthest == {8: 1, 16: 2, 32: 4}


def test_a_look_that_the_allowance_put_off_is_made_up_for():
    walk = Walk(20, {0: Blame.UNLIKELY}.get)
    for _ in range(200):
        walk.shared.sweeps.spend(0)
    for _ in range(9):
        walk.go()
    assert not walk.delivered
    assert walk.go(now=12).delivered


def test_convictions_come_in_rounds_that_double_with_a_pause_between():
    walk = Walk(101, lambda number: Blame.LIKELY if number < 100 else None)
    assert [len(walk.go(now).convicted) for now in (0, 1, 2, 4, 6)] == [8, 8, 24, 56, 100]


def test_a_newer_failure_stops_the_convictions():
    walk = Walk(101, lambda number: None if number == 100 else Blame.LIKELY).go()
    walk.queue += range(101, 121)
    walk.search.note_entries(at(121))
    for now in (1, 100, 200):
        assert [number for number in walk.go(now).convicted if number < 100] == list(range(8))


def test_passed_entries_that_keep_failing_leave_the_front_its_searches():
    walk = Walk(301, lambda number: None if number in (300, 330) else Blame.LIKELY).go()
    walk.queue += range(301, 321)
    walk.search.note_entries(at(321))
    for now in (1, 2, 3):
        walk.go(now)
    walk.queue.append(330)
    walk.search.note_entries(at(331))
    assert walk.go(4).delivered == [300, 330]


def test_strides_double_and_are_a_sixteenth_at_most():
    sweep = Sweep(START)
    sweep.misses = 15
    assert not sweep.skips
    sweep.misses = 21
    assert (sweep.stride(0.0), sweep.stride(1.0)) == ((32, 1 / 16), (28, 7 / 128))


# The policy


@pytest.fixture
def policy():
    return Policy(SETTINGS, lambda: 0.0)


def attempt(policy, tenant, entries=10):
    return Attempt(b"%d" % tenant, at(0), at(entries), entries, 100 * entries, policy.turn)


def fail(policy, sent, error, now=0.0):
    left = Remainder(sent.start, sent.end, sent.entries, sent.size)
    return policy.failed(sent, left, Verdict(error, str(error)), now)


@pytest.mark.parametrize(
    ("error", "entries", "action"),
    [
        (Rejected(), 1, Action.BURY),
        (Rejected(), 2, Action.KEEP),
        (error_for_status(400), 1, Action.BURY),
        (error_for_status(500), 1, Action.KEEP),
        (Unauthorized(), 1, Action.KEEP),
    ],
)
def test_only_a_refusal_of_one_entry_buries_it_at_once(policy, error, entries, action):
    assert fail(policy, attempt(policy, 0, entries), error) is action


def test_an_outage_of_many_partitions_buries_only_eight_in_all(policy):
    actions = [fail(policy, attempt(policy, tenant, 1), error_for_status(400)) for tenant in range(20)]
    assert actions.count(Action.BURY) == 8


def test_sends_that_were_under_way_together_count_as_one_failure(policy):
    for sent in [attempt(policy, 0) for _ in range(4)]:
        fail(policy, sent, Unavailable())
    assert (policy.failures, policy.opens_at(policy.partitions[b"0"])) == (1, 0.5)


def test_one_partitions_retry_after_is_not_anothers(policy):
    fail(policy, attempt(policy, 0), Unavailable(retry_after=100))
    assert policy.opens_at(policy.partitions[b"0"]) == 100
    assert policy.opens_at(None) <= 0


def test_new_partitions_share_a_backoff_once_sixteen_have_failed(policy):
    for tenant in range(17):
        assert policy.opens_at(None) <= 0
        fail(policy, attempt(policy, tenant), Unavailable())
    assert policy.opens_at(None) == 0.5
    policy.delivered(attempt(policy, 99), 10)
    assert policy.opens_at(None) <= 0


def test_sends_under_way_count_against_the_first_tries(policy):
    for tenant in range(15):
        fail(policy, attempt(policy, tenant), Unavailable())
    policy.sending(attempt(policy, 15), 0.0)
    assert policy.opens_at(None) > 0


def test_the_limits_fall_only_when_a_smaller_batch_has_passed(policy):
    fail(policy, attempt(policy, 0, 100), BatchTooLarge())
    assert policy.limits.entries == 500
    plan = policy.partitions[b"0"].search.plan(0.0)
    policy.delivered(Attempt(b"0", at(0), at(50), 50, 5000, policy.turn, plan), 50)
    assert (plan.entries, policy.limits.entries) == (50, 50)


def test_a_quarter_of_the_batches_start_on_disk(policy):
    assert [policy.memory_goes_first(disk_waiting=True) for _ in range(8)] == [True, True, True, False] * 2
