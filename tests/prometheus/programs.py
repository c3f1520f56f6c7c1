"""A real Prometheus on loopback."""

import json
import shutil
import struct
import subprocess
import time
from contextlib import contextmanager

import pytest
import urllib3

from tests.support import eventually

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs the prometheus and promtool programs (Debian: apt-get install prometheus)",
)


def answers(url):
    try:
        return urllib3.request("GET", url, retries=False, timeout=5).status == 200
    except urllib3.exceptions.HTTPError:
        time.sleep(0.05)
        return False


@contextmanager
def prometheus(directory, port, config=None):
    """Yields a function that runs a query."""
    (directory / "prometheus.yml").write_text(json.dumps(config or {}))
    url = f"http://127.0.0.1:{port}"
    options = [f"--web.listen-address=127.0.0.1:{port}", "--web.enable-remote-write-receiver"]
    paths = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]

    def query(text):
        answer = urllib3.request("GET", url + "/api/v1/query", fields={"query": text}, timeout=30)
        return answer.json()["data"]["result"]

    command = ["prometheus", *options, *paths]
    with (
        (directory / "prometheus.log").open("a") as log,
        subprocess.Popen(command, cwd=directory, stderr=log) as process,
    ):
        try:
            eventually(lambda: answers(url + "/-/ready"), timeout=60)
            yield query
        finally:
            process.terminate()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def write_request(value, milliseconds, name=b"backlog"):
    """One sample of a series, in snappy's block format as a single literal."""
    label = field(1, b"__name__") + field(2, name)
    sample = b"\x09" + struct.pack("<d", value) + b"\x10" + varint(milliseconds)
    request = field(1, field(1, label) + field(2, sample))
    return varint(len(request)) + bytes([len(request) - 1 << 2]) + request
