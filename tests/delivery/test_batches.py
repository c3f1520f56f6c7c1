"""How batches are formed, and what a send can do with one."""

import threading

import pytest

from spillq import Rejected, RetryBuffer, Totals, Unavailable
from spillq.testing import ScriptedSender, let_time_pass
from tests.support import eventually


def test_batches_are_bounded_in_bytes_and_never_mix_attrs(buffer, forward):
    buffer.push_many([b"x" * 400] * 3 + [b"y" * 5000])
    buffer.push_many([b"a", b"b"], attrs={"tenant": "a"})
    buffer.push(b"c", attrs={"tenant": "c"})
    seen = []
    assert forward(buffer, lambda batch: seen.append((batch.size, batch.attrs)), batch_bytes=1000).drain(10)
    assert seen == [(800, {}), (400, {}), (5000, {}), (2, {"tenant": "a"}), (1, {"tenant": "c"})]


def test_the_linger_ends_with_time_a_full_batch_or_a_drain(buffer, forward):
    forwarder = forward(buffer, sender := ScriptedSender(), linger=10, batch_entries=4)
    buffer.push(0)
    let_time_pass(forwarder, 9)
    buffer.push(1)
    assert sender.batches == []
    let_time_pass(forwarder, 1)
    buffer.push(2)
    let_time_pass(forwarder, 1)
    buffer.push_many([3, 4, 5, 6])
    eventually(lambda: len(sender.batches) == 2)
    assert forwarder.drain(10)
    assert sender.batches == [[0, 1], [2, 3, 4, 5], [6]]


@pytest.mark.parametrize("limit", [{"max_entries": 10}, {"max_memory_bytes": 2000}])
def test_lingering_does_not_let_a_small_buffer_overflow(clock, forward, limit):
    buffer = RetryBuffer.in_memory(clock=clock, **limit)
    forwarder = forward(buffer, ScriptedSender(), linger=10)
    for number in range(30):
        buffer.push(number)
        let_time_pass(forwarder, 0)
    assert buffer.stats().dropped_entries == 0


def test_memory_first_leaves_the_disk_its_share(open_buffer, clock, forward):
    buffer = open_buffer(clock=clock)
    buffer.push_many(["old"] * 100)
    buffer.flush()
    buffer.push_many(["new"] * 1000)
    assert forward(buffer, sender := ScriptedSender(), order="memory_first", batch_entries=10).drain(10)
    assert [batch[0] for batch in sender.batches[:40]] == ["new", "new", "new", "old"] * 10


def test_the_rate_limit_paces_recovery(buffer, forward):
    buffer.push_many(range(1000))
    let_time_pass(forward(buffer, sender := ScriptedSender(), rate_limit=100), 4.5)
    assert [len(batch) for batch in sender.batches] == [100] * 5
    assert sender.times[-1] - sender.times[0] == pytest.approx(4)


def test_concurrent_sends_overlap(buffer, forward):
    together = threading.Barrier(3, timeout=20)
    buffer.push_many(range(60))
    sender = ScriptedSender(then=lambda batch: together.wait())
    assert forward(buffer, sender, batch_entries=10, concurrency=3).drain(30)
    assert sorted(sender.delivered) == list(range(60))


def test_a_late_success_does_not_undo_a_newer_retry_after(buffer, forward):
    together = threading.Barrier(2, timeout=20)

    def slow(batch):
        together.wait()
        eventually(lambda: forwarder.status().failed_sends)

    def throttled(batch):
        together.wait()
        raise Unavailable(retry_after=100)

    forwarder = forward(buffer, sender := ScriptedSender(slow, throttled), batch_entries=1, concurrency=2)
    buffer.push_many(range(5))
    let_time_pass(forwarder, 99)
    assert len(sender.batches) == 2


def test_a_retried_batch_keeps_its_id_though_more_has_come(open_buffer, clock, forward):
    ids = []

    def send(batch):
        ids.append(batch.id)
        return False

    buffer = open_buffer(clock=clock)
    buffer.push_many([0, 1])
    buffer.sync()
    buffer.push(2)
    let_time_pass(forwarder := forward(buffer, send), 0)
    buffer.push(3)
    let_time_pass(forwarder, 0.5)
    forwarder.close()
    buffer.close()
    forward(open_buffer(clock=clock), lambda batch: ids.append(batch.id), batch_entries=3).drain(10)
    assert ids[0] == ids[1] == ids[2] != ids[3]


def test_a_send_settles_parts_and_its_outcome_the_rest(buffer, forward):
    def per_item(batch):
        batch.ack(entries=batch.entries[0])
        batch.dead_letter("bad field", status=422, entries=batch.entries[1])
        batch.fail("shard busy", retry_after=60, entries=batch.entries[2])
        raise Unavailable

    buffer.push_many(range(5))
    forwarder = forward(buffer, sender := ScriptedSender(per_item))
    let_time_pass(forwarder, 61)
    assert sender.batches == [[0, 1, 2, 3, 4], [3, 4], [2]]
    assert [(letter.payload, letter.status) for letter in buffer.dead_letters] == [(1, 422)]
    assert (forwarder.status().delivered_entries, forwarder.status().dead_lettered) == (4, 1)


@pytest.mark.parametrize("settle", [lambda batch: batch.release(), lambda batch: batch.fail("no")])
def test_a_send_that_hands_everything_back_is_not_called_in_a_loop(buffer, forward, settle):
    buffer.push(1)
    forwarder = forward(buffer, sender := ScriptedSender(then=settle))
    let_time_pass(forwarder, 1)
    assert 2 <= len(sender.batches) <= 3
    assert (len(buffer), forwarder.status().last_success_at) == (1, None)


def test_progress_reaches_the_next_attempt_across_a_restart(open_buffer, clock, forward):
    def halfway(batch):
        batch.save_progress(batch.entries[0], {"offset": 512})
        raise Unavailable

    buffer, seen = open_buffer(clock=clock), []
    buffer.push(b"upload")
    let_time_pass(forward(buffer, halfway), 0)
    buffer.close()
    assert forward(open_buffer(clock=clock), lambda batch: seen.extend(batch)).drain(10)
    assert [(entry.progress, entry.attempts) for entry in seen] == [({"offset": 512}, 0)]


def test_a_loss_is_reported_until_a_batch_gets_through(clock, forward):
    buffer, lost = RetryBuffer.in_memory(clock=clock, max_entries=3), []
    sender = ScriptedSender(Unavailable, None, Rejected)
    for _ in range(5):
        buffer.push(b"ab", events=3)
    forwarder = forward(buffer, lambda batch: lost.append(batch.lost) or sender(batch), batch_entries=1)
    let_time_pass(forwarder, 1)
    assert lost == [Totals(2, 6, 4), Totals(2, 6, 4), Totals(), Totals(1, 3, 2)]
    buffer.close()


def test_entries_that_the_codec_rejects_do_not_stop_delivery(forward):
    class Inverse:
        encode = staticmethod(lambda value: value)
        decode = staticmethod(lambda value: 4 // value)

    buffer = RetryBuffer.in_memory(codec=Inverse)
    buffer.push_many([0, 0, 0, 1, 2])
    assert forward(buffer, sender := ScriptedSender(), batch_entries=2).drain(10)
    assert (sender.delivered, buffer.stats().dead_entries) == ([4, 2], 3)


def test_a_sender_that_posts_singly_repeats_no_refused_entry_and_is_not_paced(buffer, forward):
    def post_each(batch):
        for index, entry in enumerate(batch.entries):
            posted.append(entry.payload)
            if entry.payload % 2:
                batch.release(entries=batch.entries[index + 1 :])
                raise Rejected
            batch.ack(entries=entry)

    posted = []
    buffer.push_many(range(60))
    let_time_pass(forward(buffer, post_each), 0)
    assert posted == list(range(60))
    assert [letter.payload for letter in buffer.dead_letters] == list(range(1, 60, 2))
