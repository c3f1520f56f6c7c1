"""InfluxDB's rules, against a real InfluxDB 1, behind a server that notes what is sent."""

import json
import time
from collections import Counter

import pytest
import urllib3

from spillq import ConfigError
from spillq.http import HttpSender
from tests.clients.programs import influxdb
from tests.http.test_sender import deliver

NOW = int(time.time()) // 3600 * 3600


@pytest.fixture(scope="module")
def influxd(tmp_path_factory):
    with influxdb(tmp_path_factory.mktemp("influx")) as program:
        yield f"http://127.0.0.1:{program.port}"


@pytest.fixture
def write(influxd, server):
    """Delivers payloads. Returns the dead letters, each stored `n`, and the most times that one was sent."""
    name = f"d{server.server_port}"

    def query(text):
        answer = urllib3.request("POST", f"{influxd}/query?db={name}", fields={"q": text}, timeout=30)
        return answer.json()["results"][0].get("series", [])

    def relay(request):
        answer = urllib3.request("POST", influxd + request.path, body=request.body, timeout=30)
        return answer.status, {}, answer.data

    def write_(payloads):
        dead = deliver(HttpSender(f"{server.url}/write?db={name}&precision=s", rules="influx"), payloads)
        sent = Counter(line for request in server.requests for line in request.body.splitlines())
        stored = sorted(row[1] for series in query("select n from /.*/") for row in series["values"])
        return dead, stored, max(sent[line] for line in sent if line.startswith(b"good"))

    query(f"drop database {name}")
    query(f"create database {name} with duration 2d shard duration 1h")
    server.answer = relay
    return write_


def good(count):
    return [f'good,host=h{number} n={number},note="a, \\"b\\" c=1" {NOW}' for number in range(count)]


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        (["no fields", "m n=1x"], "unable to parse"),
        ([f'good n="text" {NOW}', f'good,host=x n="more" {NOW}'], "field type conflict"),
        (["m n=-1 5", "m n=-2 6"], "retention policy"),
    ],
)
def test_stored_lines_are_sent_once_and_the_others_are_dead_letters(write, bad, said):
    lines = good(100)
    write(lines[:1])  # if a field is new, a conflict over its type stores nothing
    dead, stored, most_sent = write([*lines[1:30], bad[0], *lines[30:], bad[1]])
    assert (stored, most_sent) == (list(range(100)), 1)
    assert [(it.payload, it.status, said in it.problem) for it in dead] == [(it, 400, True) for it in bad]


@pytest.mark.parametrize(
    "hidden",
    [
        "no fields",
        f"m n=99999999999999999999i {NOW}",
        f"m,a=1,a=2 n=-1 {NOW}",
        "m n=-1 5",
        f"good n=true {NOW}",
        f"m,time=1 n=-1 {NOW - 7200}",
        'm n="open',
        "m n=-1\\",
        {"n": -1},
    ],
)
def test_a_fault_that_the_answer_hides_is_not_acked(write, hidden):
    lines, conflict = good(6), f'good n="text" {NOW}'
    dead, stored, _ = write([*lines[:2], conflict, *lines[2:4], hidden, *lines[4:]])
    assert stored == list(range(6))
    assert sorted(str(it.payload) for it in dead) == sorted([conflict, str(hidden)])


def test_a_point_without_a_time_is_stored_once_however_often_it_is_sent(write, server):
    relay = server.answer
    server.answer = lambda request: (relay(request), 503)[len(server.requests) == 1]
    dead, stored, _ = write([b"# note\r\n\r\ngood n=1\r\n", 'good,a=b n=2,s="two\nlines"'])
    assert (dead, stored) == ([], [1, 2])
    assert abs(int(server.requests[1].body.split()[-1]) - time.time()) < 600


def test_version_3_names_lines_by_number(server):
    data = [{"line_number": 3, "error_message": "No fields were provided", "original_line": "bad"}]
    server.script.append((400, {}, json.dumps({"error": "partial write of line", "data": data}).encode()))
    [dead] = deliver(HttpSender(server.url, rules="influx"), ["a n=1\na n=2", "bad", "a n=3"])
    assert (dead.payload, dead.problem, len(server.requests)) == ("bad", "No fields were provided", 1)


def test_an_unknown_precision_is_refused(server):
    with pytest.raises(ConfigError, match="precision"):
        HttpSender(server.url + "?precision=days", rules="influx")
