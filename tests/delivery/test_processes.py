"""Forks, exits, and the examples, in processes of their own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.delivery.receiver import Receiver

DOCS = Path(__file__).parents[2] / "docs"
PRELUDE = """
import multiprocessing, os, sys, threading, time
from spillq import *
def send(batch):
    os.write(1, b"".join(payload + b" " for payload in batch.payloads))
buffer = RetryBuffer("buffer")
"""


def python(*arguments, cwd, status=0):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=60)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout


def words(program, tmp_path):
    return python("-c", PRELUDE + program, cwd=tmp_path).split()


def test_an_unclosed_forwarder_delivers_at_exit(tmp_path, open_buffer):
    assert words("Forwarder(buffer, send, linger='1h'); buffer.push(b'last')", tmp_path) == ["last"]
    assert len(open_buffer()) == 0


@pytest.mark.parametrize(
    "arguments",
    ["lambda batch: threading.Event().wait(), close_timeout=0.2", "lambda batch: False, close_timeout='1h'"],
)
def test_exit_does_not_wait_for_a_bad_destination(tmp_path, open_buffer, arguments):
    words(f"Forwarder(buffer, {arguments}); buffer.push(b'kept')", tmp_path)
    assert [(entry.payload, entry.attempts) for entry in open_buffer().entries()] == [(b"kept", 0)]


def test_a_forwarder_made_before_a_fork_runs_in_the_child(tmp_path):
    program = """
forwarder = Forwarder(buffer, send, linger="1h", batch_entries=2, concurrency=2)
buffer.push(b"parent")
if not os.fork():
    buffer.push_many([b"child1", b"child2"])
    while len(buffer):
        time.sleep(0.01)
    sys.exit()
assert os.wait()[1] == 0
"""
    assert words(program, tmp_path) == ["child1", "child2", "parent"]


def test_a_multiprocessing_child_delivers_before_it_exits(tmp_path):
    program = """
buffer = RetryBuffer.in_memory()
Forwarder(buffer, send, linger="1h")
child = multiprocessing.get_context("fork").Process(target=buffer.push, args=(b"child",))
child.start()
child.join()
"""
    assert words(program, tmp_path) == ["child"]


def test_a_killed_send_is_repeated_with_no_new_push(tmp_path):
    program = (
        "buffer.push(b'once'); buffer.sync(); Forwarder(buffer, lambda b: os.kill(os.getpid(), 9)).drain()"
    )
    python("-c", PRELUDE + program, cwd=tmp_path, status=-9)
    assert words("Forwarder(buffer, send)\nwhile len(buffer): time.sleep(0.01)", tmp_path) == ["once"]


def test_importing_spillq_loads_no_client_and_no_event_loop(tmp_path):
    loaded = set(python("-c", "import spillq, sys; print(*sys.modules)", cwd=tmp_path).split())
    assert not loaded & {"asyncio", "botocore", "httpx", "requests", "urllib3", "spillq._inspect"}


def test_a_buffer_and_a_forwarder_need_no_import_that_a_fork_or_a_signal_could_cut_short(tmp_path):
    program = """if True:
        import spillq, sys
        before = set(sys.modules)
        with spillq.RetryBuffer("spool") as buffer, spillq.Forwarder(buffer, lambda batch: None):
            buffer.push({"cpu": 0.42})
        print(*set(sys.modules) - before)
    """
    assert not [name for name in python("-c", program, cwd=tmp_path).split() if name.startswith("spillq")]


def test_the_example_agent_balances_its_books(tmp_path):
    output = python(DOCS / "examples/agent.py", cwd=tmp_path)
    assert re.search(r"^outage +\d+ +[1-9]\d+ +200 ", output, re.MULTILINE)
    assert re.search(r"kept across the restart +800\n", output)
    assert re.search(r"held by the receiver +1200\n", output)


@pytest.mark.parametrize("status", [204, 302])
def test_the_example_agent_tells_the_truth_about_another_server(tmp_path, status):
    with Receiver() as receiver:
        receiver.status = status
        arguments = "--url", receiver.url, "--wait", "30" if status == 204 else "0.1"
        output = python(DOCS / "examples/agent.py", *arguments, cwd=tmp_path, status=int(status != 204))
    assert len(receiver.held) == (1200 if status == 204 else 0)
    assert re.search(rf"accepted by the server +{len(receiver.held)}\n", output)


def test_the_manual_s_examples_run(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / "delivery.md").read_text(), re.DOTALL)
    assert len(examples) >= 5
    python("-c", f"for code in {examples!r}: exec(code, {{'__name__': '__main__'}})", cwd=tmp_path)
