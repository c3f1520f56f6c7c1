"""What becomes of a failed batch, with no buffer and no clock."""

import pytest

from spillq import BatchTooLarge, DeliveryError, ForwarderSettings, Rejected, Unauthorized, Unavailable
from spillq._delivery.policy import Action, Attempt, Policy


def policy_with(**settings):
    return Policy(ForwarderSettings(**settings), lambda: 0.0)


def attempt(policy, ids, **kind):
    return Attempt(ids[0], len(ids), policy.backoff.round, **kind)


def fail(policy, ids, error, **kind):
    return policy.failed(attempt(policy, ids, **kind), error, ids, 100 * len(ids), 0.0)


def sizes(policy):
    return {first: failed.entries for first, failed in policy.failed_batches.items()}


@pytest.mark.parametrize("error", [Unavailable(), Unauthorized(), DeliveryError()])
@pytest.mark.parametrize("ids", ["a", "abcd"])
def test_no_outage_costs_an_attempt(error, ids):
    policy = policy_with()
    assert {fail(policy, ids, error) for _ in range(50)} == {Action.KEEP}


def test_a_batch_is_tried_again_at_its_size_so_that_its_id_stays():
    policy = policy_with()
    fail(policy, "abc", Unavailable())
    assert sizes(policy) == {"a": 3}
    policy.delivered(attempt(policy, "abc"))
    assert sizes(policy) == {}


def test_a_rejected_batch_is_halved_until_one_entry_is_left():
    policy = policy_with()
    assert (fail(policy, "abcde", Rejected()), sizes(policy)) == (Action.KEEP, {"a": 3, "d": 2})
    assert (fail(policy, "de", Rejected()), sizes(policy)) == (Action.KEEP, {"a": 3, "d": 1, "e": 1})
    assert fail(policy, "e", Rejected()) is Action.BURY


def test_unexplained_failures_halve_a_batch_from_the_third_on():
    policy = policy_with()
    for _ in range(2):
        fail(policy, "abcd", DeliveryError())
    assert sizes(policy) == {"a": 4}
    fail(policy, "abcd", DeliveryError())
    assert sizes(policy) == {"a": 2, "c": 2}


def test_an_entry_is_charged_only_when_it_fails_right_after_a_later_one_got_through():
    policy = policy_with()
    for _ in range(4):
        assert fail(policy, "a", DeliveryError()) is Action.KEEP
    assert policy.failed_batches["a"].needs_witness
    policy.delivered(attempt(policy, "b", witness_for="a"))
    assert policy.trial == "a"
    assert fail(policy, "a", Unavailable(), on_trial=True) is Action.KEEP
    assert fail(policy, "a", DeliveryError(), on_trial=True) is Action.CHARGE


def test_too_large_halves_the_limits_which_later_grow_back():
    policy = policy_with(batch_entries=8)
    assert fail(policy, "abcdefgh", BatchTooLarge()) is Action.KEEP
    assert (policy.most_entries, policy.most_bytes) == (4, 400)
    for _ in range(1000):
        policy.delivered(attempt(policy, "abcd"))
    assert (policy.most_entries, policy.most_bytes) == (8, 800)


def test_one_entry_that_is_too_large_is_given_up_on():
    assert fail(policy_with(), "a", BatchTooLarge()) is Action.BURY


def test_the_backlog_gets_its_share_of_batches_under_memory_first():
    policy = policy_with(order="memory_first", disk_share=0.25)
    assert all(policy.memory_goes_first(disk_waiting=False) for _ in range(10))
    assert [policy.memory_goes_first(disk_waiting=True) for _ in range(8)] == [True, True, True, False] * 2


def test_no_batch_is_more_than_a_seconds_worth_under_a_rate_limit():
    assert (policy_with(rate_limit=20).most_entries, policy_with(rate_limit=0.1).most_entries) == (20, 1)
