"""Entries with different attrs, judged by what the receiver got."""

import json
from collections import defaultdict
from random import Random

import pytest
from click.testing import CliRunner

import spillq
from spillq import RetryBuffer, Unauthorized, Unavailable
from spillq._cli.app import app
from spillq._metrics import Sources
from spillq.testing import let_time_pass
from tests.support import allocated_bytes, drain, eventually, noise, number_of


class Tenants:
    """A receiver at which some tenants fail."""

    def __init__(self, clock=None, **errors):
        self.clock, self.errors = clock, errors
        self.got, self.sizes, self.requests = defaultdict(list), [], 0

    def __call__(self, batch):
        self.requests += 1
        [tenant] = {entry.attrs.get("tenant", "") for entry in batch}
        if error := self.errors.get(tenant) or self.errors.get("all"):
            raise error
        self.sizes.append(len(batch))
        self.got[tenant] += batch.payloads


def push_mixed(buffer, tenants, numbers, payload=lambda number: number):
    rng, pushed = Random(numbers.start), defaultdict(list)
    for number in numbers:
        tenant = rng.choice(tenants)
        pushed[tenant].append(payload(number))
        buffer.push(pushed[tenant][-1], attrs={"tenant": tenant} if tenant else None)
    return pushed


def names(count):
    return [f"t{number}" for number in range(count)]


@pytest.mark.parametrize("tenants", [2, 20])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_interleaved_tenants_get_full_batches_in_order(open_buffer, forward, tenants, tier):
    pushed = push_mixed(buffer := open_buffer(), names(tenants), range(20_000))
    if tier == "disk":
        buffer.close()
        buffer = open_buffer()
    assert forward(buffer, receiver := Tenants()).drain(20)
    assert receiver.got == pushed
    assert receiver.requests == sum(-(-len(it) // 500) for it in pushed.values())


@pytest.mark.parametrize("error", [Unauthorized(), Unavailable(retry_after=3000), KeyError()])
@pytest.mark.parametrize("down", ["a", ""])
def test_the_others_do_not_notice_a_tenant_that_fails(open_buffer, clock, forward, error, down):
    buffer = open_buffer(clock=clock, max_memory_bytes="256KiB")
    forwarder, receiver, expected = None, Tenants(**{down: error}), defaultdict(list)
    for start in range(0, 12_000, 2000):
        for tenant, numbers in push_mixed(buffer, [down, "b", "c"], range(start, start + 2000)).items():
            expected[tenant] += numbers
        # Not sooner: a failure before any other tenant is in sight costs all of them one step of back-off.
        forwarder = forwarder or forward(buffer, receiver)
        let_time_pass(forwarder, 0)
        assert receiver.got == {"b": expected["b"], "c": expected["c"]}
        let_time_pass(forwarder, 60)
    assert buffer.stats().failed_attempts == buffer.stats().dead_entries == 0
    receiver.errors.clear()
    let_time_pass(forwarder, 3000)
    assert receiver.got == expected


def test_a_quiet_tenant_does_not_wait_for_ten_that_are_down(buffer, forward):
    forwarder = forward(buffer, receiver := Tenants(**dict.fromkeys(names(10), Unavailable(retry_after=1))))
    for tenant in [*names(10), "quiet"]:
        let_time_pass(forwarder, 4)
        buffer.push(1, attrs={"tenant": tenant})
    let_time_pass(forwarder, 0)
    assert receiver.got == {"quiet": [1]}


def test_a_tenant_is_found_behind_a_stored_backlog_of_another(open_buffer, clock, forward):
    with open_buffer() as earlier:
        earlier.push_many([bytes(1000)] * 30_000, attrs={"tenant": "a"})
        earlier.push(1, attrs={"tenant": "b"})
    let_time_pass(forward(open_buffer(clock=clock), receiver := Tenants(a=Unavailable)), 1)
    assert receiver.got == {"b": [1]}


def test_a_tenant_that_catches_up_takes_turns_with_the_others(buffer, forward):
    forwarder = forward(buffer, receiver := Tenants(a=Unavailable), batch_entries=10)
    push_mixed(buffer, ["a", "b"], range(2000))
    let_time_pass(forwarder, 1)
    forwarder.pause()
    buffer.push_many([-1] * 50, attrs={"tenant": "b"})
    a_had = []
    receiver.errors.clear()
    forwarder.submit(-1, attrs={"tenant": "b"}).add_done_callback(
        lambda _: a_had.append(len(receiver.got["a"]))
    )
    forwarder.resume()
    assert forwarder.drain(10)
    assert 0 < a_had[0] <= 70


@pytest.mark.parametrize("tenants", [1, 20, 300])
def test_probes_do_not_multiply_while_nothing_gets_through(buffer, forward, tenants):
    pushed = push_mixed(buffer, names(tenants), range(3000))
    let_time_pass(forwarder := forward(buffer, receiver := Tenants(all=ConnectionRefusedError)), "1h")
    assert 120 < receiver.requests < 260
    receiver.errors.clear()
    let_time_pass(forwarder, 30)
    assert receiver.got == pushed


def test_more_failing_partitions_than_are_tracked_hold_up_nothing(buffer, forward, monkeypatch):
    monkeypatch.setattr("spillq._delivery.picking.MOST_PARTITIONS", 10)
    receiver = Tenants(**dict.fromkeys(names(300)[::5], KeyError))
    for number, tenant in enumerate(names(300)):
        buffer.push(number, attrs={"tenant": tenant})
    let_time_pass(forwarder := forward(buffer, receiver), 100)
    assert len(receiver.got) == 240
    buffer.push(-1, attrs={"tenant": "new"})
    let_time_pass(forwarder, 30)
    assert receiver.got["new"] == [-1]
    receiver.errors.clear()
    let_time_pass(forwarder, 90)
    assert sorted(it for numbers in receiver.got.values() for it in numbers) == list(range(-1, 300))


def test_one_order_across_attrs_can_be_asked_for(open_buffer, clock, forward):
    buffer, order = open_buffer(clock=clock, max_memory_bytes="16KiB"), []
    push_mixed(buffer, ["a", "a", "a", "b"], range(300))
    receiver = Tenants(b=Unavailable)
    forwarder = forward(
        buffer, lambda batch: receiver(batch) or order.extend(batch.payloads), partitions=False
    )
    let_time_pass(forwarder, 100)
    assert len(order) < 20
    receiver.errors.clear()
    let_time_pass(forwarder, 30)
    assert order == list(range(300))


def test_what_was_overtaken_keeps_its_order_and_gives_back_the_space(open_buffer, clock, forward, tmp_path):
    settings = {"clock": clock, "max_memory_bytes": "256KiB", "max_disk_bytes": "16MiB"}
    buffer = open_buffer(**settings)
    pushed = push_mixed(buffer, ["a", "b", "c", "d", "e"], range(30_000), lambda number: noise(number, 200))
    buffer.flush()
    full = allocated_bytes(tmp_path)
    forwarder = forward(buffer, Tenants(a=Unavailable, b=Unavailable))
    eventually(lambda: let_time_pass(forwarder, 1) or allocated_bytes(tmp_path) < 0.6 * full)
    forwarder.close()
    buffer.close()
    assert not CliRunner().invoke(app, ["verify", str(tmp_path / "buffer")]).exit_code
    assert drain(open_buffer(**settings)) == sorted(pushed["a"] + pushed["b"], key=number_of)


def test_status_metrics_and_inspect_name_a_few_of_those_held_up(open_buffer, clock, forward, tmp_path):
    buffer = open_buffer(clock=clock)
    for tenant in names(40):
        buffer.push(0, attrs={"tenant": tenant, "api_key": "hunter2", "note": "\x1b[2J" + "x" * 500})
        buffer.push_many(range(500), attrs={"tenant": "good"})
    forwarder = forward(buffer, Tenants(**dict.fromkeys(names(40), Unauthorized("locked out"))))
    let_time_pass(forwarder, 1)
    status = forwarder.status()
    assert (status.held_up_partitions, len(status.held_up), status.paused) == (40, 16, None)
    assert {(it.reason, it.error, it.failures) for it in status.held_up} == {
        ("unauthorized", "locked out", 1)
    }

    figures = Sources([forwarder], {}, whole_lane=False).read()
    assert figures["held_up_partitions"] == [({"lane": "default"}, 40)]
    labels = [labels["attrs"] for labels, _ in figures["held_up_since_timestamp_seconds"]]
    assert len(set(labels)) == 16 and all(it.isprintable() and len(it) < 120 for it in labels)

    def shown():
        let_time_pass(forwarder, 1)
        output = CliRunner().invoke(app, ["inspect", str(tmp_path / "buffer")]).output
        return "and 24 more" in output and output

    assert "tenant=t0" in (output := eventually(shown)).replace("\n", "").replace(" ", "")
    assert "hunter2" not in output + json.dumps(labels) + next(tmp_path.rglob("report.json")).read_text()


def test_the_report_of_an_encrypted_buffer_has_no_attrs(clock, forward, tmp_path):
    with RetryBuffer(tmp_path / "buffer", clock=clock, encryption_key_file=tmp_path / "key") as buffer:
        buffer.push(1, attrs={"tenant": "confidential"})
        forwarder = forward(buffer, Tenants(all=Unavailable))

        def reported():
            let_time_pass(forwarder, 1)
            return (delivery := spillq.inspect(tmp_path / "buffer").lane().delivery) and delivery.held_up

        assert eventually(reported)[0].attrs == {}
        assert not any(b"confidential" in it.read_bytes() for it in tmp_path.rglob("*") if it.is_file())
