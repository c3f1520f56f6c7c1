"""Receivers that used to stall delivery for good, on a fake clock on which each request takes time."""

from random import Random
from types import SimpleNamespace

import pytest

from spillq import Rejected
from spillq.testing import let_time_pass


class Receiver:
    """`answer(payloads)` gives a status, or raises. With None, the payloads are stored."""

    def __init__(self, clock, answer, seconds=0.02):
        self.clock, self.answer, self.seconds = clock, answer, seconds
        self.began, self.requests, self.got, self.times = clock.monotonic(), 0, [], {}

    def __call__(self, batch):
        self.requests += 1
        self.clock.advance(self.seconds)
        if status := self.answer(batch.payloads):
            return SimpleNamespace(status_code=status)
        self.got += batch.payloads
        self.times |= dict.fromkeys(batch.payloads, self.clock.monotonic() - self.began)
        return None


def refuse(error):
    if isinstance(error, int):
        return error
    raise error


@pytest.mark.parametrize("error", [400, Rejected])
def test_fresh_entries_soon_pass_a_long_stale_backlog(open_buffer, clock, forward, error):
    buffer = open_buffer(clock=clock, max_memory_bytes="1MiB")
    buffer.push_many(range(-100_000, 1))

    def answer(payloads):
        if 30 < clock.monotonic() - receiver.began < 1000:
            forwarder.pause()
        elif (due := int(clock.monotonic() - receiver.began)) > fresh[-1]:
            fresh.append(due)
            buffer.push(due)
        return payloads[0] < 0 and refuse(error)

    fresh, receiver = [0], Receiver(clock, answer)
    forwarder = forward(buffer, receiver)
    let_time_pass(forwarder, 31)
    assert len(fresh) > 25 and sorted(receiver.got) == fresh
    assert receiver.times[0] < 6
    assert all(receiver.times[second] < second + 1 for second in fresh[7:])


def test_a_stale_backlog_ends_as_dead_letters_with_no_new_data(buffer, clock, forward):
    buffer.push_many(range(-2000, 300))
    receiver = Receiver(clock, lambda payloads: payloads[0] < 0 and 400)
    let_time_pass(forward(buffer, receiver), 90)
    assert sorted(receiver.got) == list(range(300))
    assert sorted(letter.payload for letter in buffer.dead_letters) == list(range(-2000, 0))


@pytest.mark.parametrize("stale", [17, 600, 2100, 4000])
def test_a_receiver_that_wants_order_gets_most_of_what_it_would_take(buffer, clock, forward, stale):
    buffer.push_many(range(4200))
    receiver = Receiver(clock, lambda payloads: payloads[0] < max(receiver.got[-1:] or [stale]) and 400)
    let_time_pass(forward(buffer, receiver), 30)
    assert len(receiver.got) >= 15 / 16 * (4200 - stale)


@pytest.mark.parametrize("status", [400, 403, 413, 500, 503])
@pytest.mark.parametrize(("pending", "each_minute"), [(5000, 0), (5000, 60), (0, 3)])
def test_an_hour_of_one_status_costs_few_requests_and_few_entries(
    buffer, clock, forward, status, pending, each_minute
):
    buffer.push_many(range(pending))
    forwarder = forward(buffer, receiver := Receiver(clock, lambda payloads: status))
    for _ in range(60):
        buffer.push_many(range(pending, pending := pending + each_minute))
        let_time_pass(forwarder, 60)
    dead = [letter.payload for letter in buffer.dead_letters]
    assert receiver.requests < 1000 and not buffer.stats().failed_attempts
    assert len(dead) <= (8 if pending < 5000 and status in (400, 413) else 0)
    receiver.answer = lambda payloads: None
    let_time_pass(forwarder, 65)
    assert sorted(dead + receiver.got) == list(range(pending)) and receiver.got == sorted(receiver.got)


def test_a_stale_backlog_is_passed_at_once_when_a_long_outage_ends(buffer, clock, forward):
    buffer.push_many(range(-3000, 3000))
    forwarder = forward(buffer, receiver := Receiver(clock, lambda payloads: 500))
    let_time_pass(forwarder, "70m")
    receiver.answer = lambda payloads: payloads[0] < 0 and 400
    let_time_pass(forwarder, 40)
    assert 2999 in receiver.got


@pytest.mark.parametrize("status", [403, 502])
@pytest.mark.parametrize("line", [0, 499, 998])
def test_one_line_that_a_firewall_dislikes_blocks_no_other(buffer, clock, forward, status, line):
    buffer.push_many(range(1000))
    forwarder = forward(buffer, receiver := Receiver(clock, lambda payloads: line in payloads and status))
    let_time_pass(forwarder, "10m")
    assert receiver.got == [number for number in range(1000) if number != line]
    assert [(letter.payload, letter.status) for letter in buffer.dead_letters] == [(line, status)]


@pytest.mark.parametrize(
    "bad", [set(Random(1).sample(range(5000), 50)), set(range(200)), set(range(1000, 1200)) | {4999}]
)
def test_entries_that_break_the_sender_delay_the_rest_by_seconds(buffer, clock, forward, bad):
    buffer.push_many(range(5000))
    receiver = Receiver(clock, lambda payloads: not bad.isdisjoint(payloads) and refuse(KeyError))
    let_time_pass(forward(buffer, receiver), 60)
    assert sorted(receiver.got) == [number for number in range(5000) if number not in bad]


def test_batches_shrink_until_a_slow_receiver_answers_in_time(buffer, clock, forward):
    stored = []

    def answer(payloads):
        stored.extend(payloads)
        clock.advance(min(len(payloads) / 7, 10))
        return len(payloads) > 70 and refuse(TimeoutError)

    buffer.push_many(range(10_000))
    let_time_pass(forward(buffer, receiver := Receiver(clock, answer)), "30m")
    assert receiver.got == list(range(10_000))
    assert len(stored) < 12_000


def test_batches_grow_back_after_an_outage_of_timeouts(buffer, clock, forward):
    buffer.push_many(range(10_000))
    forwarder = forward(buffer, receiver := Receiver(clock, lambda payloads: refuse(TimeoutError)))
    let_time_pass(forwarder, "20m")
    receiver.answer, receiver.requests = lambda payloads: None, 0
    let_time_pass(forwarder, 35)
    assert receiver.got == list(range(10_000)) and receiver.requests < 30


@pytest.mark.parametrize("good", [range(300, 303), range(40, 41), range(700, 705)])
def test_repeated_searches_find_a_few_good_entries_in_a_refused_backlog(buffer, clock, forward, good):
    buffer.push_many(range(1000))
    receiver = Receiver(clock, lambda payloads: not all(it in good for it in payloads) and 400)
    let_time_pass(forward(buffer, receiver), "1d")
    assert sorted(receiver.got) == list(good)


def test_a_buffer_that_is_full_of_refused_entries_lets_a_good_one_in(open_buffer, clock, forward):
    buffer = open_buffer(clock=clock, max_entries=20, when_full="raise")
    buffer.push_many(range(-20, 0))
    forwarder = forward(buffer, receiver := Receiver(clock, lambda payloads: min(payloads) < 0 and 400))
    let_time_pass(forwarder, "1h")
    assert len(buffer.dead_letters) == 1
    buffer.push(1)
    let_time_pass(forwarder, "5m")
    assert (receiver.got, len(buffer.dead_letters)) == ([1], 20)
