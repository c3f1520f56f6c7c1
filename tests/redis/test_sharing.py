"""Several buffers on one lane, with no fault."""

import threading

import pytest

from spillq import BufferFull, DropReason, EncryptionKeyError
from spillq.redis import RedisStore
from spillq.testing import FakeClock
from tests.redis.support import numbered, stored, stored_entries
from tests.support import assert_balanced, drain, eventually, noise, number_of


@pytest.mark.parametrize("leave", ["flush", "close"])
def test_what_one_host_leaves_another_delivers_in_order(server, host, leave):
    producer, consumer = host(server.url, max_memory_bytes="64KiB"), host(server.url)
    producer.push_many(numbered(0, 2000))
    assert not getattr(producer, leave)()
    assert assert_balanced(producer).handed_over == 2000
    assert drain(consumer) == numbered(0, 2000)
    assert assert_balanced(consumer).recovered == 2000


def test_all_that_has_spilled_is_handed_over(server, host):
    producer, consumer = host(server.url, max_memory_bytes="256KiB"), host(server.url)
    for payload in numbered(0, 3000):
        producer.push(payload)
    eventually(lambda: producer.stats().disk_entries == 0)
    producer.sync()
    spilled = 3000 - assert_balanced(producer).memory_entries
    assert spilled > 2000
    assert drain(consumer) == numbered(0, spilled)
    assert drain(producer) == numbered(spilled, 3000)


def test_copies_of_entries_in_memory_stay_with_their_owner(server, host):
    owner, other = host(server.url), host(server.url)
    owner.push_many(numbered(0, 10))
    owner.sync()
    assert stored_entries(server.url) == 10
    assert other.pop() is None
    assert drain(owner) == numbered(0, 10)
    eventually(lambda: not stored(server.url))


@pytest.mark.parametrize("order", ["oldest_first", "memory_first"])
def test_one_host_takes_back_its_own_backlog_by_single_pops(server, host, order):
    buffer = host(server.url, max_memory_bytes="64KiB")
    buffer.push_many(numbered(0, 3000))
    eventually(lambda: buffer.stats().disk_entries == 0)
    spilled = 3000 - buffer.stats().memory_entries
    first = 0 if order == "oldest_first" else spilled
    assert list(iter(lambda: buffer.pop(order), None)) == numbered(first, 3000) + numbered(0, first)
    assert assert_balanced(buffer).consumed == 3000


def test_busy_hosts_deliver_each_entry_exactly_once(server, host):
    hosts = [host(server.url, max_memory_bytes="32KiB", sync_interval=0.01) for _ in range(4)]
    delivered = []

    def work(index, buffer):
        for start in range(index * 5000, (index + 1) * 5000, 100):
            buffer.push_many(numbered(start, start + 100, 50))
            with buffer.lease(40 * index + 1) as lease:
                delivered.extend(lease.payloads)
            buffer.lease(7).release()
        buffer.close()

    threads = [threading.Thread(target=work, args=item) for item in enumerate(hosts)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    hosts.append(host(server.url))
    delivered += drain(hosts[-1])
    hosts[-1].close()
    assert sorted(map(number_of, delivered)) == list(range(20_000))
    books = [assert_balanced(buffer) for buffer in hosts]
    assert sum(stats.handed_over for stats in books) == sum(stats.recovered for stats in books)
    assert server.client.hgetall("spillq:{default}:blocks") == {b"used": b"0"}
    assert {key.rpartition(b":")[2] for key in server.client.scan_iter()} == {b"live", b"ids", b"blocks"}


def test_a_waiting_lease_gets_what_is_handed_over_long_after(server, host):
    clock = FakeClock()
    consumer, producer = host(server.url, clock=clock), host(server.url)
    leases = []
    waiter = threading.Thread(target=lambda: leases.append(consumer.lease(wait=None)))
    waiter.start()
    eventually(lambda: consumer._engine.state.ownership.is_consuming)
    clock.advance(3600)
    producer.push(b"late")
    producer.flush()
    eventually(lambda: consumer.stats().recovered or clock.advance(1))  # then stop, or the claim lapses
    eventually(lambda: leases)
    assert leases[0].payloads == [b"late"]
    assert consumer.stats().recovered == 1


def test_a_consumer_that_stops_asking_gives_back_its_claim(server, host):
    clock = FakeClock()
    producer, idler, other = host(server.url), host(server.url, clock=clock), host(server.url)
    producer.push_many(numbered(0, 10))
    producer.flush()
    assert idler.pop_many(3) == numbered(0, 3)
    assert other.pop() is None
    clock.advance(31)
    assert eventually(lambda: drain(other)) == numbered(3, 10)


def test_attempts_and_dead_letters_follow_an_entry_across_hosts(server, host):
    with host(server.url) as producer:
        entry_id = producer.push(b"poison").id
    for attempts in range(3):
        with host(server.url, max_attempts=3) as consumer:
            lease = consumer.lease()
            assert [(entry.id, entry.attempts) for entry in lease.entries] == [(entry_id, attempts)]
            lease.fail("no")
    first, second = host(server.url), host(server.url)
    for reader in (first, second):
        assert [(letter.id, letter.attempts) for letter in reader.dead_letters] == [(entry_id, 3)]
    assert first.dead_letters.requeue() == 1
    first.flush()
    assert len(second.dead_letters) == 0
    assert drain(second) == [b"poison"]
    assert_balanced(first)


def test_the_byte_limit_holds_for_the_lane_and_every_loss_is_counted_once(server, host):
    hosts = [host(server.url, max_memory_bytes="256KiB", max_disk_bytes="1MiB") for _ in range(6)]
    peaks = []

    def work(index, buffer):
        for start in range(index * 1000, (index + 1) * 1000, 20):
            buffer.push_many(numbered(start, start + 20, 2000))
            peaks.append(int(server.client.hget("spillq:{default}:blocks", "used") or 0))
        buffer.close()

    threads = [threading.Thread(target=work, args=item) for item in enumerate(hosts)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert 1 << 19 < max(peaks) <= 1 << 20
    hosts.append(host(server.url))
    kept = drain(hosts[-1])
    assert len(set(kept)) == len(kept) > 300
    assert len(kept) + sum(assert_balanced(buffer).dropped_entries for buffer in hosts) == 6000


def test_the_oldest_go_at_the_limit_whoever_wrote_them(server, host):
    limits = {"max_memory_bytes": "64KiB", "max_disk_bytes": "1MiB"}
    with host(server.url, **limits) as early:
        early.push_many(numbered(0, 300, 2000))
    with host(server.url, **limits) as late:
        late.push_many(numbered(300, 1500, 2000))
    lost = assert_balanced(late).dropped[DropReason.DISK_FULL].entries
    assert list(map(number_of, drain(host(server.url)))) == list(range(lost, 1500))


def test_a_full_lane_refuses_pushes_until_another_host_drains_it(server, host):
    producer = host(server.url, max_memory_bytes="64KiB", max_disk_bytes="1MiB", when_full="raise")
    with pytest.raises(BufferFull):
        for payload in numbered(0, 1000, 2000):
            producer.push(payload)
    producer.flush()
    assert drain(host(server.url)) == numbered(0, producer.stats().pushed, 2000)
    assert producer.push(b"x" * 2000, wait=20).dropped_entries == 0


def test_max_age_removes_what_nobody_holds(server, host):
    clock = FakeClock()
    producer = host(server.url, clock=clock, max_age=60)
    producer.push_many(numbered(0, 10))
    producer.lease(2).dead_letter("no")
    producer.close()
    bystander = host(server.url, clock=clock, max_age=60)
    clock.advance(30)
    bystander.push(b"young")
    bystander.flush()
    clock.advance(31)
    eventually(lambda: bystander.stats().dropped[DropReason.EXPIRED].entries == 10)
    assert drain(bystander) == [b"young"]
    assert not stored(server.url, dead=True)
    assert_balanced(bystander)


def test_lanes_and_prefixes_are_independent_and_listed(server, host):
    for name, url in (("a", server.url), ("}é *", server.url), ("a", server.url + "?prefix=other")):
        with host(url, name=name) as buffer:
            assert buffer.pop() is None
            buffer.push(name + url)
    assert RedisStore(server.url).lanes() == ["a", "}é *"]
    assert RedisStore(server.url, prefix="other").lanes() == ["a"]
    assert drain(host(server.url, name="a")) == ["a" + server.url]


def test_keys_match_only_what_this_process_has(server, host):
    first, second = host(server.url), host(server.url)
    first.push(b"1", key="k")
    assert first.push(b"2", key="k").duplicate
    first.flush()
    lease = second.lease()
    assert second.push(b"3", key="k").id == lease.entries[0].id
    assert not first.push(b"4", key="k").duplicate


def test_encrypted_entries_need_their_key(server, host, tmp_path, caplog):
    right, wrong = tmp_path / "right", tmp_path / "wrong"
    latecomer = host(server.url, encryption_key_file=wrong)
    with host(server.url, encryption_key_file=right) as producer:
        producer.push(secret := noise(1, 40))
    assert not any(secret in value for value in server.client.hvals("spillq:{default}:blocks"))
    for options in ({}, {"encryption_key_file": wrong}):
        with pytest.raises(EncryptionKeyError):
            host(server.url, **options)
    assert latecomer.pop() is None
    eventually(lambda: "another key" in caplog.text)
    assert drain(host(server.url, encryption_key_file=right)) == [secret]


def test_a_survey_reads_a_long_lane_in_pages(server, host):
    buffer = host(server.url, sync_interval=0)
    for payload in numbered(0, 520):
        buffer.push(payload)
    assert [segment.key.first for segment in stored(server.url)] == list(range(520))


def test_error_texts_count_against_the_limit_and_give_way_to_it(server, host):
    with host(server.url, max_memory_bytes="64KiB", max_disk_bytes="1MiB") as buffer:
        buffer.push_many(numbered(0, 1000, 2000))
        buffer.flush()
        failed = 0
        while lease := buffer.lease(1):
            failed += lease.fail(noise(failed, 500).hex(), retry_after=3600)
    blocks, marks = (server.client.hvals(f"spillq:{{default}}:{part}") for part in ("blocks", "marks"))
    used = int(server.client.hget("spillq:{default}:blocks", "used"))
    assert failed > 400
    assert sum(map(len, blocks + marks)) < used <= 1 << 20
