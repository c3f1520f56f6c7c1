import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest, start_http_server

from spillq import ConfigError, Forwarder, RetryBuffer
from spillq._delivery.outcomes import Unauthorized, Unavailable
from spillq._inspect import inspect
from spillq._metrics import FIGURES
from spillq.prometheus import BufferCollector
from tests.http.pages import DOCS, examples, run_example
from tests.prometheus.programs import needs_prometheus, prometheus
from tests.support import eventually, free_port


def total(collector, name, **labels):
    samples = [it for family in collector.collect() for it in family.samples if it.name == f"spillq_{name}"]
    values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
    return sum(values) if values else None


def raising(error):
    def send(batch):
        raise error

    return send


def test_the_figures_are_the_buffers_own(open_buffer, clock):
    buffer = open_buffer(max_entries=10, max_disk_bytes="8MiB", clock=clock)
    for _ in range(13):
        buffer.push(b"12345", events=2)
    buffer.flush()
    buffer.lease(1).dead_letter("no")
    buffer.lease(1).fail("later")
    buffer.push(b"new")
    held = buffer.lease(2, expires_after=None)
    clock.advance(30)
    collector = BufferCollector(buffer)
    assert [total(collector, "entries", tier=tier) for tier in ("memory", "disk", "leased")] == [
        1,
        7,
        len(held),
    ]
    assert total(collector, "limit_bytes", tier="disk") == 8 << 20
    assert total(collector, "limit_bytes", tier="memory") == 16 << 20
    assert total(collector, "oldest_age_seconds") == pytest.approx(30, abs=0.1)
    lost = [
        total(collector, f"dropped_{it}_total", reason="max_entries") for it in ("entries", "events", "bytes")
    ]
    assert lost == [3, 6, 15]
    assert total(collector, "dead_letters") == total(collector, "failed_attempts_total") == 1
    assert total(collector, "circuit_open") is None


@pytest.mark.parametrize(("error", "figure"), [(Unavailable(), "circuit_open"), (Unauthorized(), "paused")])
def test_a_forwarder_adds_its_state(error, figure):
    with (
        RetryBuffer.in_memory() as buffer,
        Forwarder(buffer, raising(error), circuit_threshold=1) as forwarder,
    ):
        collector = BufferCollector(forwarder)
        assert total(collector, figure) == 0
        buffer.push(b"a")
        eventually(lambda: total(collector, figure) == 1)
        assert total(collector, "failed_sends_total") >= 1


WORKER = """
import sys
from spillq import Forwarder, RetryBuffer, Unauthorized

def send(batch):
    raise Unauthorized

buffer = RetryBuffer(sys.argv[1], max_entries=30, sync_interval=0.05)
buffer.push_many([b"old"] * 20)
buffer.flush()
buffer.push_many([b"new"] * 15)
Forwarder(buffer, send)
sys.stdin.read()
"""


def test_one_scrape_covers_every_worker_of_the_lane(open_buffer, tmp_path):
    buffer = open_buffer()
    buffer.push_many([b"own"] * 4)
    whole, own = BufferCollector(buffer), BufferCollector(buffer, whole_lane=False)
    with subprocess.Popen(
        [sys.executable, "-c", WORKER, tmp_path / "buffer"], stdin=subprocess.PIPE
    ) as worker:
        eventually(lambda: total(whole, "paused") == 1 and total(whole, "entries") == 34)
        assert total(whole, "dropped_entries_total") == 5
        assert total(whole, "failed_sends_total") == 1
        assert total(whole, "limit_bytes", tier="memory") == 32 << 20
        assert (total(own, "entries"), total(own, "dropped_entries_total")) == (4, 0)
        eventually(lambda: inspect(tmp_path / "buffer").lane().entries == 34)
        worker.kill()
    assert total(whole, "entries") == 34
    assert total(whole, "paused") is None
    eventually(lambda: buffer.pop_many(100) is not None and buffer.stats().consumed == 34)
    assert total(whole, "entries") == 0


RECOVERING_WORKER = """
import sys
from spillq import Forwarder, RetryBuffer

up = False
buffer = RetryBuffer(sys.argv[1])
buffer.push_many([b"a"] * 20)
Forwarder(buffer, lambda batch: up, backoff_max=0.01)
sys.stdin.readline()
up = True
sys.stdin.read()
"""


def test_another_workers_recovery_clears_the_figures(open_buffer, tmp_path):
    collector = BufferCollector(open_buffer())
    command = [sys.executable, "-c", RECOVERING_WORKER, tmp_path / "buffer"]

    def figures():
        return total(collector, "circuit_open"), total(collector, "entries")

    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as worker:
        eventually(lambda: figures() == (1, 20))
        worker.stdin.write(b"\n")
        eventually(lambda: figures() == (0, 0))


def test_a_store_that_cannot_be_surveyed_does_not_fail_the_scrape(open_buffer, monkeypatch):
    buffer = open_buffer()
    buffer.push(b"a")
    monkeypatch.setattr("spillq._metrics.summarize_lane", lambda *_: raising(OSError())(None))
    assert total(BufferCollector(buffer), "store_failing") == total(BufferCollector(buffer), "entries") == 1


def test_sources_are_checked_and_can_be_named():
    with RetryBuffer.in_memory() as one, RetryBuffer.in_memory() as two:
        for sources in [(), ("/var/lib/agent",), (one, two)]:
            with pytest.raises(ConfigError):
                BufferCollector(*sources)
        two.push(b"a")
        assert total(BufferCollector(one, audit=two), "entries", lane="audit") == 1


@needs_prometheus
def test_prometheus_scrapes_the_collector(open_buffer, tmp_path):
    buffer, registry = open_buffer(name='odd "lane"'), CollectorRegistry()
    buffer.push_many([b"a"] * 7)
    with Forwarder(buffer, raising(Unauthorized())) as forwarder:
        eventually(lambda: forwarder.status().paused)
        registry.register(BufferCollector(forwarder))
        subprocess.run(["promtool", "check", "metrics"], input=generate_latest(registry), check=True)
        exposition, _ = start_http_server(0, "127.0.0.1", registry)
        targets = [{"targets": [f"127.0.0.1:{exposition.server_port}"]}]
        config = {"scrape_configs": [{"job_name": "a", "scrape_interval": "1s", "static_configs": targets}]}
        with exposition, prometheus(tmp_path, free_port(), config) as query:
            [found] = eventually(
                lambda: time.sleep(0.1) or query("sum by (lane) (spillq_entries)"), timeout=60
            )
            exposition.shutdown()
    assert (found["metric"], found["value"][1]) == ({"lane": 'odd "lane"'}, "7")


@needs_prometheus
def test_the_alert_rules_are_valid_and_fire():
    subprocess.run(["promtool", "check", "rules", DOCS / "alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml")], check=True)


def test_the_docs_and_the_alerts_name_real_metrics():
    real = {name + "_total" * figure.counter for name, figure in FIGURES.items()}
    assert set(re.findall(r"\bspillq_(\w+)", (DOCS / "metrics.md").read_text())) == real
    assert set(re.findall(r"\bspillq_(\w+)", (DOCS / "alerts.yml").read_text())) <= real


@pytest.mark.parametrize("code", examples("metrics.md"), ids=lambda code: str(len(code)))
def test_the_documented_examples_report(code, server, tmp_path):
    assert re.search(r"spillq[._]entries", run_example(code, server.url, tmp_path))
