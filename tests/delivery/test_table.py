"""Each row of the table in docs/delivery.md, on a fake clock."""

from itertools import pairwise
from random import Random
from types import SimpleNamespace

import pytest

from spillq import BatchTooLarge, Rejected, RetryBuffer, Unauthorized, Unavailable
from spillq.testing import FakeClock, ScriptedSender, let_time_pass


def failing_on(bad, error=ValueError):
    def send(batch):
        if set(bad) & set(batch.payloads):
            raise error

    return ScriptedSender(then=send)


def gaps(sender):
    return [later - earlier for earlier, later in pairwise(sender.times)]


def test_a_return_acks_in_order(buffer, forward):
    buffer.push_many(range(1200), events=2)
    forwarder = forward(buffer, sender := ScriptedSender())
    assert forwarder.drain(10)
    assert sender.delivered == list(range(1200))
    assert [len(batch) for batch in sender.batches] == [500, 500, 200]
    status = forwarder.status()
    assert (status.delivered_batches, status.delivered_entries, status.delivered_events) == (3, 1200, 2400)


def test_backoff_doubles_to_its_cap(buffer, forward):
    buffer.push(1)
    sender = ScriptedSender(*[Unavailable] * 9)
    let_time_pass(forward(buffer, sender, random=lambda: 0.0), 200)
    assert gaps(sender) == pytest.approx([0.5, 1, 2, 4, 8, 16, 30, 30, 30])
    assert sender.delivered == [1]


def test_jitter_survives_the_cap(buffer, forward):
    buffer.push(1)
    let_time_pass(forward(buffer, sender := ScriptedSender(then=Unavailable)), "30m")
    capped = gaps(sender)[8:]
    assert 15 <= min(capped) < 18 and 27 < max(capped) <= 30


def test_the_circuit_opens_probes_singly_and_closes(buffer, forward):
    seen = []

    def probe(batch):
        seen.append(forwarder.status())
        raise Unavailable("down")

    sender = ScriptedSender(then=probe)
    forwarder = forward(buffer, sender, batch_entries=10, concurrency=4, circuit_threshold=3)
    buffer.push_many(range(100))
    let_time_pass(forwarder, 0)
    assert (forwarder.status().circuit, forwarder.status().consecutive_failures) == ("closed", 1)
    let_time_pass(forwarder, 100)
    status = forwarder.status()
    assert (status.circuit, status.last_error) == ("open", "down")
    assert {(each.circuit, each.in_flight) for each in seen[-3:]} == {("half_open", 1)}
    sender.then, calls = None, len(sender.times)
    let_time_pass(forwarder, 30)
    assert sender.times[calls] == pytest.approx(status.next_attempt_at)
    assert forwarder.status().circuit == "closed"
    assert sorted(sender.delivered) == list(range(100))


@pytest.mark.parametrize(("asked", "waited"), [(120, 120), ("120", 120), (10**9, 3600)])
def test_nothing_shortens_retry_after(buffer, forward, asked, waited):
    buffer.push(1)
    forwarder = forward(buffer, sender := ScriptedSender(Unavailable(retry_after=asked)))
    let_time_pass(forwarder, 1)
    buffer.push(2)
    forwarder.wake()
    forwarder.resume()
    assert not forwarder.drain(0.01)
    let_time_pass(forwarder, waited)
    assert gaps(sender)[0] == pytest.approx(waited)
    assert sender.delivered == [1, 2]


def test_wake_ends_a_backoff(buffer, forward):
    buffer.push(1)
    forwarder = forward(buffer, ScriptedSender(Unavailable), backoff_base=30)
    let_time_pass(forwarder, 1)
    assert len(buffer) == 1
    forwarder.wake()
    assert forwarder.drain(10)


@pytest.mark.parametrize("ended_by", ["resume", "probe"])
def test_refused_credentials_pause(buffer, forward, ended_by):
    buffer.push(1)
    forwarder = forward(buffer, sender := ScriptedSender(Unauthorized))
    let_time_pass(forwarder, 1)
    forwarder.wake()
    let_time_pass(forwarder, 58)
    assert (forwarder.status().paused, len(sender.batches)) == ("unauthorized", 1)
    if ended_by == "resume":
        forwarder.resume()
    let_time_pass(forwarder, 0 if ended_by == "resume" else 2)
    assert (forwarder.status().paused, sender.delivered) == (None, [1])


@pytest.mark.parametrize("bad", [[0], [499], [3, 4, 250]])
def test_refused_entries_are_found_and_the_rest_arrive(buffer, forward, bad):
    buffer.push_many(range(500))
    sender, dead = failing_on(bad, Rejected("too old", status=400, problem={"field": "time"})), []
    let_time_pass(forward(buffer, sender, on_dead_letter=dead.append), 0)
    assert sender.delivered == [n for n in range(500) if n not in bad]
    assert len(sender.batches) <= 19 * len(bad)
    assert dead == list(buffer.dead_letters)
    assert [(d.payload, d.reason, d.status, d.problem) for d in dead] == [
        (n, "too old", 400, {"field": "time"}) for n in bad
    ]


def test_the_senders_own_refusals_need_no_evidence_and_no_wait(buffer, forward):
    buffer.push_many(range(500))
    let_time_pass(forwarder := forward(buffer, ScriptedSender(then=Rejected)), 0)
    assert sorted(letter.payload for letter in buffer.dead_letters) == list(range(500))
    assert forwarder.status().circuit == "closed"


def test_batches_stay_smaller_after_too_large(buffer, forward):
    sender = ScriptedSender(then=lambda batch: BatchTooLarge() if batch.size > 10_000 else None)
    buffer.push_many([b"x" * 100] * 3000)
    assert forward(buffer, sender).drain(10)
    assert [len(batch) for batch in sender.batches[:4]] == [500, 250, 125, 63]
    assert max(map(len, sender.batches[3:])) <= 63
    assert len(sender.delivered) == 3000


def test_one_oversized_entry_dies_and_does_not_shrink_later_batches(buffer, forward):
    sender = ScriptedSender(then=lambda batch: BatchTooLarge() if batch.size > 10_000 else None)
    buffer.push_many([b"a"] * 7 + [b"x" * 20_000] + [b"b"] * 1000)
    assert (forwarder := forward(buffer, sender)).drain(10)
    assert [letter.size for letter in buffer.dead_letters] == [20_000]
    buffer.push_many([b"c"] * 1000)
    assert forwarder.drain(10)
    assert [len(batch) for batch in sender.batches[-2:]] == [500, 500]


@pytest.mark.parametrize("step", [Unavailable, Unauthorized, ValueError("?"), False])
def test_a_day_of_one_error_costs_nothing(buffer, forward, step):
    buffer.push_many(range(100))
    sender = ScriptedSender(then=step)
    forwarder = forward(buffer, sender, backoff_max="3m", auth_probe_interval="3m")
    let_time_pass(forwarder, "1d")
    assert len(sender.batches) > 400
    assert [entry.attempts for entry in buffer.entries()] == [0] * 100
    sender.then = None
    let_time_pass(forwarder, "3m")
    assert sorted(sender.delivered) == list(range(100))
    assert sum(earlier > later for earlier, later in pairwise(sender.delivered)) <= 1


def test_a_short_unexplained_outage_keeps_the_order(buffer, forward):
    buffer.push(0)
    forwarder = forward(buffer, sender := ScriptedSender(*[ValueError] * 3))
    let_time_pass(forwarder, 0)
    buffer.push_many([1, 2])
    let_time_pass(forwarder, 60)
    assert sender.delivered == [0, 1, 2]


@pytest.mark.parametrize("bad", [[0], [50], [94], [10, 11], list(range(20, 28))])
def test_entries_that_always_fail_die_and_the_rest_arrive(buffer, forward, bad):
    buffer.push_many(range(100))
    let_time_pass(forward(buffer, sender := failing_on(bad)), "1d")
    assert sorted(sender.delivered) == [n for n in range(100) if n not in bad]
    assert [(d.payload, d.attempts) for d in buffer.dead_letters] == [(n, 5) for n in bad]
    if len(bad) == 1:
        assert sender.delivered == sorted(sender.delivered)


def test_a_failing_last_entry_waits_for_witnesses(buffer, forward):
    buffer.push(-1)
    forwarder = forward(buffer, sender := failing_on([-1]))
    let_time_pass(forwarder, "10m")
    assert [entry.attempts for entry in buffer.entries()] == [0]
    for number in range(5):
        buffer.push(number)
        let_time_pass(forwarder, "2m")
    assert sender.delivered == list(range(5))
    assert [letter.payload for letter in buffer.dead_letters] == [-1]


def test_other_attrs_are_no_witnesses_and_are_not_held_up(buffer, forward):
    buffer.push(-1, attrs={"tenant": "a"})
    buffer.push(-2, attrs={"tenant": "b"})
    buffer.push_many(range(3000), attrs={"tenant": "c"})
    forwarder = forward(buffer, sender := failing_on([-1, -2]))
    let_time_pass(forwarder, "10m")
    assert sender.delivered == list(range(3000))
    assert [entry.attempts for entry in buffer.entries()] == [0, 0]
    buffer.push_many(range(3000, 3010), attrs={"tenant": "b"})
    let_time_pass(forwarder, "20m")
    assert sender.delivered == list(range(3010))
    assert [letter.payload for letter in buffer.dead_letters] == [-2]


def test_attempts_survive_a_restart(open_buffer, clock, forward):
    buffer = open_buffer(clock=clock)
    buffer.push_many([-1, 0, 1])
    forwarder = forward(buffer, failing_on([-1]))
    while buffer.stats().failed_attempts < 2:
        let_time_pass(forwarder, 0.1)
    forwarder.close()
    buffer.close()
    buffer = open_buffer(clock=clock)
    assert [(entry.attempts, entry.last_error) for entry in buffer.entries()] == [(2, "ValueError")]
    buffer.push_many([2, 3, 4])
    let_time_pass(forward(buffer, failing_on([-1])), 100)
    assert [letter.attempts for letter in buffer.dead_letters] == [5]


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_failures_loses_nothing_and_buries_only_the_refused(forward, tmp_path, seed):
    rng = Random(seed)
    bad, arrived = set(rng.sample(range(300), 4)), []

    def send(batch):
        assert len({entry.attrs["tenant"] for entry in batch}) == 1 or arrived.append("mixed")
        if rng.random() < 0.3:
            raise rng.choice([Unavailable(), Unavailable(retry_after=5), Unauthorized(), KeyError()])
        if len(batch) > 20:
            raise BatchTooLarge
        if bad & set(batch.payloads):
            raise Rejected
        arrived.extend(batch.payloads)

    order, concurrency = ["oldest_first", "memory_first"][seed % 2], [1, 3][seed // 2 % 2]
    with RetryBuffer(tmp_path, clock=FakeClock(), max_memory_bytes="16KiB") as buffer:
        forwarder = forward(buffer, send, order=order, concurrency=concurrency, auth_probe_interval=2)
        for start in range(0, 300, 30):
            buffer.push_many(range(start, start + 30), attrs={"tenant": rng.choice("ab")})
            let_time_pass(forwarder, rng.random())
        let_time_pass(forwarder, "1h")
        assert sorted(arrived) == sorted(set(range(300)) - bad)
        assert {letter.payload for letter in buffer.dead_letters} == bad


def answering(status_for):
    """A sender that returns a response with the status that a function gives for the batch."""
    return ScriptedSender(then=lambda batch: SimpleNamespace(status_code=status_for(batch)))


@pytest.mark.parametrize("error", [Unauthorized(), Unavailable(retry_after=600)])
def test_a_new_tenant_does_not_wait_out_the_first_pause_of_the_only_other(buffer, forward, error):
    buffer.push("a", attrs={"tenant": "a"})
    let_time_pass(forwarder := forward(buffer, sender := failing_on("a", error)), 1)
    buffer.push("b", attrs={"tenant": "b"})
    let_time_pass(forwarder, 0)
    assert sender.delivered == ["b"]


def test_memory_first_returns_to_the_disk_after_new_entries_were_refused(open_buffer, clock, forward):
    buffer = open_buffer(clock=clock)
    buffer.push("old")
    buffer.flush()
    buffer.push("bad")
    sender = answering(lambda batch: 400 if "bad" in batch.payloads else 204)
    let_time_pass(forward(buffer, sender, order="memory_first", batch_entries=1), 60)
    assert sender.delivered == ["old"]


def test_a_502_among_passed_entries_does_not_keep_the_others_waiting(buffer, forward):
    def status_for(batch):
        oldest = batch.payloads[0]
        return 502 if oldest == 0 and sender.delivered else 400 if oldest < 5 else 204

    sender = answering(status_for)
    buffer.push_many(range(20))
    forwarder = forward(buffer, sender)
    let_time_pass(forwarder, "10m")
    buffer.push(20)
    let_time_pass(forwarder, "1m")
    assert [letter.payload for letter in buffer.dead_letters if letter.payload] == [1, 2, 3, 4]


def test_a_502_among_refused_entries_ends_only_the_first_searches(buffer, forward):
    statuses = dict.fromkeys(range(15), 400) | {14: 502}
    buffer.push_many(range(30))
    sender = answering(lambda batch: statuses.get(batch.payloads[0], 204))
    let_time_pass(forward(buffer, sender), "10m")
    assert sorted(sender.delivered) == list(range(15, 30))


def test_a_stride_is_short_where_a_segment_is_mostly_delivered(open_buffer, clock, forward):
    buffer = open_buffer(clock=clock)
    buffer.push_many(range(2000))
    buffer.flush()
    buffer.pop_many(1800, order="oldest_first")
    buffer.push_many(range(2000, 2200))
    sender = answering(lambda batch: 400 if batch.payloads[0] < 1865 else 204)
    let_time_pass(forward(buffer, sender), 0)
    assert 1865 <= sender.delivered[0] <= 1865 + 400 // 16


@pytest.mark.parametrize(("tenants", "outage"), [(t, s) for t in (4, 5, 9) for s in (0.1, 20, 200)])
def test_forgotten_partitions_are_all_found_again(buffer, forward, monkeypatch, tenants, outage):
    monkeypatch.setattr("spillq._delivery.picking.MOST_PARTITIONS", 2)
    for number in range(30):
        buffer.push(number, attrs={"tenant": str(number % tenants)})
    let_time_pass(forwarder := forward(buffer, sender := ScriptedSender(then=Unavailable)), outage)
    sender.then = None
    let_time_pass(forwarder, "10m", patience=5)
    assert sorted(sender.delivered) == list(range(30))


def test_searches_end_even_with_more_troubled_partitions_than_are_tracked(buffer, forward, monkeypatch):
    monkeypatch.setattr("spillq._delivery.picking.MOST_PARTITIONS", 2)
    for number in range(200):
        buffer.push(number, attrs={"tenant": str(number % 10)})
    sender = answering(lambda batch: 403 if batch.payloads[0] < 100 else 204)
    let_time_pass(forward(buffer, sender), "1h")
    assert sorted(sender.delivered) == list(range(100, 200))
