import time

from spillq import Forwarder
from spillq.http import HttpSender
from tests.prometheus.programs import needs_prometheus, prometheus, write_request
from tests.support import eventually, free_port


@needs_prometheus
def test_prometheus_takes_a_backlog_after_an_outage_and_a_restart(open_buffer, tmp_path):
    port, start = free_port(), int(time.time() - 1000) * 1000
    samples = [write_request(number, start + number * 1000) for number in range(600)]
    sender = HttpSender(f"http://127.0.0.1:{port}/api/v1/write", rules="remote_write")

    buffer = open_buffer(max_memory_bytes="8KiB")
    with Forwarder(buffer, sender, backoff_max=0.05) as forwarder:
        with prometheus(tmp_path, port):
            buffer.push_many(samples[:50])
            assert forwarder.drain(30)
        buffer.push_many(samples[50:400])
        eventually(lambda: forwarder.status().circuit == "open")
        assert buffer.stats().disk_entries
    buffer.close()

    buffer = open_buffer(max_memory_bytes="8KiB")
    with Forwarder(buffer, sender, backoff_max=0.05) as forwarder:
        buffer.push_many(samples[400:500])
        with prometheus(tmp_path, port) as query:
            buffer.push_many(samples[500:])
            assert forwarder.drain(60)
            assert not buffer.stats().dead_entries
            [series] = query("backlog[1h]")
            assert series["values"] == [[start // 1000 + number, str(number)] for number in range(600)]

            buffer.push(write_request(-1, start + 500))  # shows that a refusal would have been seen
            assert forwarder.drain(30)
            [dead] = buffer.dead_letters
            assert (dead.status, dead.problem) == (400, "out of order sample")


@needs_prometheus
def test_prometheus_gets_what_it_still_accepts_of_a_backlog_of_seventy_minutes(open_buffer, tmp_path):
    port, now = free_port(), int(time.time())
    sender = HttpSender(f"http://127.0.0.1:{port}/api/v1/write", rules="remote_write")
    with prometheus(tmp_path, port) as query, Forwarder(buffer := open_buffer(), sender) as forwarder:
        assert forwarder.submit(write_request(0, now * 1000, b"current")).result(30)  # it sets the window
        buffer.push_many([write_request(age, (now - age) * 1000) for age in range(4200, 0, -5)])
        eventually(lambda: query("backlog == 5"), timeout=30)
        [series] = query("backlog[2h]")
        assert len(series["values"]) >= 0.9 * 720
