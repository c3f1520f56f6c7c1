import json
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillq._cli import feeding
from spillq._cli.commands.forward import _inherited_limits
from spillq._cli.lines import LineCutter
from spillq._inspect import inspect
from spillq._inspect.place import Place
from tests.cli.support import records, spillq
from tests.support import eventually, noise


@pytest.fixture
def start(receiver, data):
    started = []

    def start_(*arguments):
        command = [sys.executable, "-m", "spillq", "forward", "--url", receiver.url, "-d", data, *arguments]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0))
        return started[-1]

    yield start_
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def log(tmp_path):
    def write(content):
        (tmp_path / "input.log").write_bytes(content)
        return tmp_path / "input.log"

    return write


@given(st.lists(st.lists(st.sampled_from([b"\n", b"\r", b"a", b"\xff"])).map(b"".join)), st.integers(1, 50))
def test_lines_do_not_depend_on_how_the_input_arrives(reads, longest):
    *whole, last = b"".join(reads).replace(b"\r\n", b"\n").split(b"\n")
    lines = whole + [last] * bool(last)
    cutter = LineCutter("input", longest)
    found = [line for data in reads for line in cutter.feed(data)] + cutter.finish()
    assert found == [line[at : at + longest] for line in lines for at in range(0, len(line) or 1, longest)]


def test_bytes_that_are_not_utf8_and_an_unfinished_last_line_are_kept(start, receiver):
    process = start()
    output, _ = process.communicate(b"\xef\xbb\xbfone\r\n\n\xff\xfe\x00two\nlast")
    assert (process.returncode, output) == (0, b"Delivered 4 entries.\n")
    assert receiver.lines == [b"one", b"", b"\xff\xfe\x00two", b"last"]


def test_a_line_from_a_slow_pipe_goes_without_waiting_for_more(start, receiver):
    process = start()
    process.stdin.write(b"first\nsec")
    eventually(lambda: receiver.lines == [b"first"])
    process.communicate(b"ond\n")
    assert receiver.lines == [b"first", b"second"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_in_an_outage_loses_nothing_and_a_restart_delivers_it(start, receiver, data, log, number):
    receiver.status_for = lambda body: 503
    process = start("--json", "--grace", "50ms")
    process.stdin.write(b"one\n")
    eventually(lambda: receiver.headers)
    process.stdin.write(b"two\nthr")
    process.send_signal(number)
    assert process.wait() == 0
    assert json.loads(process.stdout.read())["remaining"] == 3

    receiver.status_for = lambda body: 200
    spillq("forward", "--url", receiver.url, "-d", data, log(b"four\n"))
    assert receiver.lines == [b"one", b"two", b"thr", b"four"]


def test_a_short_outage_at_the_end_of_the_input_is_waited_out(receiver, data, log):
    receiver.status_for = lambda body: 503 if len(receiver.headers) < 2 else 200
    spillq("forward", "--url", receiver.url, "-d", data, "--set", "backoff_base=10ms", log(b"a\nb\n"))
    assert receiver.lines == [b"a", b"b"]


def test_with_no_directory_each_url_keeps_its_own_backlog(receiver, log):
    receiver.status_for = lambda body: 503
    result = spillq("forward", "--url", receiver.url + "a", "--wait", "0", log(b"for a\n"), code=4)
    assert "Still on disk: 1 entry" in result.stdout and "503" in result.stdout
    receiver.status_for = lambda body: 200
    assert "spillq replay" in spillq("forward", "--url", receiver.url + "b", log(b"for b\n")).stderr
    assert receiver.lines == [b"for b"]
    spillq("forward", "--url", receiver.url + "a", log(b""))
    assert receiver.lines == [b"for b", b"for a"]


def test_a_rejected_line_becomes_a_dead_letter_and_the_rest_arrive(receiver, data, log):
    receiver.status_for = lambda body: 400 if b"bad" in body else 200
    result = spillq("forward", "--url", receiver.url, "-d", data, log(b"a\nbad\nb\n"), code=1)
    assert "Rejected: 1 entry" in result.stdout and sorted(receiver.lines) == [b"a", b"b"]
    assert records("dead", "list", data, "--json")[0]["payload"] == "bad"


def test_a_file_larger_than_the_buffer_waits_for_room(receiver, data, log):
    lines = [noise(number, 500).hex().encode() for number in range(4000)]
    limits = "--set", "max_disk_bytes=1MiB", "--set", "max_memory_bytes=256KiB"
    spillq("forward", "--url", receiver.url, "-d", data, *limits, log(b"\n".join(lines)))
    assert receiver.lines == lines


def test_drops_from_a_pipe_are_counted_and_fail_the_command(start, receiver):
    receiver.status_for = lambda body: 503
    process = start("--set", "max_entries=10", "--wait", "0", "--json")
    account = json.loads(process.communicate(b"line\n" * 100)[0])
    assert (process.returncode, account["dropped"], account["remaining"]) == (1, 90, 10)


def test_a_named_pipe_is_read_once_it_has_a_writer(start, receiver, data, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    process = start(tmp_path / "fifo")
    (tmp_path / "fifo").write_bytes(b"late\n")
    assert (process.wait(), receiver.lines) == (0, [b"late"])


def test_default_limits_give_way_to_those_that_a_backlog_was_filled_under(open_buffer, receiver, data, log):
    with open_buffer(max_disk_bytes="5GiB", max_disk_fraction=None) as buffer:
        buffer.push(b"old")
    assert _inherited_limits(Place(data), "default") == {"max_disk_bytes": 5 << 30, "max_disk_fraction": None}
    receiver.status_for = lambda body: 503
    spillq("forward", "--url", receiver.url, "-d", data, "--wait", "0", log(b"new\n"), code=4)
    assert inspect(data).lane().disk_limit_bytes == 5 << 30


@pytest.mark.parametrize("free", [0, 16 << 20])
@pytest.mark.parametrize("options", [(), ("--set", "sync_interval=0")])
def test_a_file_is_delivered_whatever_room_the_disk_has(
    mount, tmp_path_factory, receiver, data, free, options
):
    mount("24m").fill(leaving=free)
    lines = [b"first", os.urandom(9 << 19).hex().encode(), *(b"line %d" % number for number in range(50_000))]
    (source := tmp_path_factory.mktemp("input") / "log").write_bytes(b"\n".join(lines))
    result = spillq("forward", "--url", receiver.url, "-d", data, *options, source)
    assert receiver.lines == lines
    assert "sent from memory" in result.stderr


def test_a_file_that_waits_for_room_says_why(receiver, log, data, monkeypatch):
    said = []
    monkeypatch.setattr(feeding, "_QUIET_WAIT", 0)
    monkeypatch.setattr(feeding, "warn", said.append)
    receiver.status_for = lambda body: 200 if said else 503
    lines = [noise(number, 500).hex().encode() for number in range(4000)]
    limits = "--set", "max_disk_bytes=1MiB", "--set", "backoff_max=50ms", "--set", "backoff_base=10ms"
    spillq("forward", "--url", receiver.url, "-d", data, *limits, log(b"\n".join(lines)))
    assert receiver.lines == lines
    assert "waits for the endpoint" in said[0] and "disk limit" in said[0]


def test_a_pipe_on_a_full_disk_waits_for_an_endpoint_that_takes_data(mount, start, receiver):
    mount("1m").fill()
    lines = [b"%0400d" % number for number in range(40_000)]
    process = start("--set", "max_memory_bytes=4MiB")
    process.communicate(b"\n".join(lines))
    assert (process.returncode, receiver.lines) == (0, lines)


def test_a_backlog_never_goes_to_another_url(receiver, data, log):
    def forward(path, content, *options, code=0):
        return spillq("forward", "--url", receiver.url + path, "-d", data, *options, log(content), code=code)

    receiver.status_for = lambda body: 503
    forward("a", b"for a", "--wait", "0", code=4)
    assert "spillq replay" in forward("b", b"for b", "--wait", "0", code=4).stderr
    receiver.status_for = lambda body: 200
    assert "spillq replay" in forward("c", b"for c", "--lane", "default", code=2).stderr
    assert not receiver.lines
    for path, lines in ("a", [b"for a"]), ("c", []), ("b", [b"for b"]):
        forward(path, b"")
        assert receiver.lines == lines
        receiver.lines.clear()


@pytest.mark.parametrize(
    "options",
    [
        ("--url", "{url}other"),
        ("--timeout", "1s", "--timeout=2s"),
        ("--lane", "a", "--name", "b"),
        ("--lane", "a", "--set", "name=b"),
        ("--set", "linger=0", "--set", "linger=1s"),
        ("-H", "X-Team: a", "-H", "x-team: b"),
        ("--label", "job=a"),
        ("--rules", "loki", "--label", "job=a", "--label", "job=b"),
    ],
)
def test_no_option_is_ignored(receiver, data, log, options):
    options = [it.format(url=receiver.url) for it in options]
    result = spillq("forward", "--url", receiver.url, "-d", data, *options, log(b"a"), code=2)
    assert "twice" in result.stderr or "loki" in result.stderr
    assert not receiver.headers


def test_headers_from_the_variable_and_from_options_are_all_sent(receiver, data, log, monkeypatch):
    monkeypatch.setenv("SPILLQ_HEADERS", "X-Key: secret\nX-Team: old\n")
    spillq("forward", "--url", receiver.url, "-d", data, "-H", "x-team: new", log(b"a"))
    assert (receiver.headers[0]["x-key"], receiver.headers[0]["x-team"]) == ("secret", "new")


def test_lines_go_to_loki_with_their_labels(receiver, data, log):
    bodies = []
    receiver.status_for = lambda body: bodies.append(json.loads(body)) or 204
    spillq(
        "forward", "--url", receiver.url, "-d", data, "--rules", "loki", "--label", "job=a=b", log(b"x\ny")
    )
    [stream] = bodies[0]["streams"]
    assert (stream["stream"], [line for _, line in stream["values"]]) == ({"job": "a=b"}, ["x", "y"])


def test_after_a_signal_the_writer_of_a_pipe_can_finish(start, receiver):
    process = start("--grace", "60s")
    process.stdin.write(b"running\n")
    eventually(lambda: receiver.lines)
    process.terminate()
    for count in range(2, 5):
        process.stdin.write(b"stopping\n")
        eventually(lambda count=count: len(receiver.lines) == count)
    process.communicate(b"stopped")
    assert (process.returncode, receiver.lines[-1]) == (0, b"stopped")


def test_a_second_signal_ends_the_grace_period(start, receiver):
    process = start("--grace", "1h")
    process.stdin.write(b"running\n")
    eventually(lambda: receiver.lines)
    process.terminate()
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == 0
