import subprocess
import sys
from pathlib import Path

from spillq import Forwarder, Unavailable
from spillq.testing import FakeClock, ScriptedSender, let_time_pass
from tests.support import drain, eventually, noise


def test_a_host_passes_a_tenant_that_is_down_and_gives_its_entries_back_at_sigterm(server, host):
    with host(server.url, max_memory_bytes="64KiB") as producer:
        producer.push_many(range(3000), attrs={"tenant": "down"})
        producer.push(-1, attrs={"tenant": "up"})
    command = [sys.executable, Path(__file__).with_name("hosts.py"), "hold_up", server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
        finally:
            process.terminate()
    assert drain(host(server.url)) == list(range(3000))


def test_a_host_for_which_nothing_gets_through_leaves_most_of_the_backlog_to_others(server, host):
    with host(server.url, max_memory_bytes="64KiB") as producer:
        for number in range(60):
            producer.push_many([noise(number, 1000)] * 50, attrs={"tenant": "ab"[number % 2]})
            producer.flush()
    sick = host(server.url, clock=FakeClock())
    with Forwarder(sick, ScriptedSender(then=Unavailable), random=lambda: 0.5) as forwarder:
        let_time_pass(forwarder, 1)  # four failures at this jitter, and the fifth gives the backlog back
        assert len(sick) == 3000
        let_time_pass(forwarder, "4m")
        eventually(lambda: let_time_pass(forwarder, 1) or len(sick) < 1000)
        assert len(drain(host(server.url))) >= 2000
