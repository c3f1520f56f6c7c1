"""When the destination may be tried, with time and jitter passed in."""

import math

import pytest

from spillq import ForwarderSettings
from spillq._delivery.backoff import Backoff


def backoff_with(jitter=0.0, **settings):
    return Backoff(ForwarderSettings(**settings), lambda: jitter)


def fail(backoff, times=1, retry_after=None):
    for _ in range(times):
        backoff.failed(backoff.round, 0.0, retry_after)
    return backoff.opens_at


@pytest.mark.parametrize(("jitter", "share"), [(0.0, 1), (1.0, 0.5)])
def test_the_wait_doubles_up_to_the_cap_and_keeps_its_jitter_there(jitter, share):
    backoff = backoff_with(jitter, backoff_base=1, backoff_max=5)
    assert [fail(backoff) / share for _ in range(5)] == [1, 2, 4, 5, 5]
    assert fail(backoff, 5000) == 5 * share


def test_sends_that_were_under_way_together_count_as_one_failure():
    backoff = backoff_with(concurrency=4)
    began = backoff.round
    for _ in range(3):
        backoff.failed(began, 0.0)
    backoff.succeeded(began)  # it says nothing newer than the failure does
    assert (backoff.failures, backoff.most_in_flight) == (1, 1)
    backoff.succeeded(backoff.round)
    assert (backoff.failures, backoff.most_in_flight) == (0, 4)


def test_the_circuit_opens_at_its_threshold():
    backoff = backoff_with(circuit_threshold=3)
    fail(backoff, 2)
    assert backoff.circuit(sending=False) == "closed"
    fail(backoff)
    assert (backoff.circuit(sending=False), backoff.circuit(sending=True)) == ("open", "half_open")


def test_nothing_shortens_a_retry_after():
    backoff = backoff_with()
    fail(backoff, retry_after=90)
    backoff.wake()
    backoff.resume()
    assert backoff.opens_at == 90


def test_refused_credentials_are_probed_slowly_until_a_resume():
    backoff = backoff_with(auth_probe_interval=60)
    backoff.auth_failed(10.0)
    backoff.wake()
    assert (backoff.paused, backoff.opens_at) == ("unauthorized", 70)
    backoff.resume()
    assert (backoff.paused, backoff.opens_at) == (None, -math.inf)


def test_a_forked_child_keeps_a_pause_and_a_retry_after_but_not_the_failures():
    parent, child = backoff_with(), backoff_with()
    fail(parent, 3, retry_after=90)
    parent.pause()
    child.inherit(parent)
    assert (child.opens_at, child.failures) == (math.inf, 0)
    child.resume()
    assert child.opens_at == 90


def test_the_rate_limit_saves_nothing_up_while_idle():
    backoff = backoff_with(rate_limit=100)
    backoff.sending(50, 0.0)
    backoff.sending(50, 0.0)
    assert backoff.rate_at == 1
    backoff.sending(50, 1000.0)
    assert backoff.rate_at == 1000.5


def test_refusals_are_paced_only_beyond_what_finding_one_bad_entry_takes():
    backoff = backoff_with(batch_entries=8, backoff_base=1)
    waits = []
    for _ in range(8):
        backoff.rejected(backoff.round, 0.0)
        waits.append(max(backoff.opens_at, 0))
    assert waits == [0, 0, 0, 0, 0, 2, 2, 2]
