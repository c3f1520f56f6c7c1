"""An outage with a SIGKILL in it. `python -m tests.otel.outage` prints what arrives, by exporter."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from tests.otel.receiver import PROTOCOLS, receiver_for

ROOT = Path(__file__).parents[2]


@contextmanager
def running(maker, label, count, seconds, variables):
    """The program, once it has emitted everything."""
    command = [sys.executable, "-m", "tests.otel.app", maker, label, str(count), str(seconds)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **pipes) as process:
        try:
            assert process.stdout.readline() == b"emitted\n"
            yield process
        finally:
            process.kill()


def run(maker, receiver, directory, count, seconds, before_kill, before_exit, **variables):
    """One process is killed during the outage. The next lives to see the receiver start, and exits."""
    variables |= receiver.environment() | {
        "SPILLQ_DIRECTORY": str(directory),
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta",
    }
    with running(maker, "killed", count, seconds, variables):
        before_kill()
    with running(maker, "survivor", count, seconds, variables) as process:
        receiver.start()
        before_exit()
        process.stdin.close()
        assert process.wait(90) == 0


def arrived(receiver, label):
    """Spans, log records and counter increments."""
    points = [point for it in receiver.metrics() if it.name == label for point in it.sum.data_points]
    return (
        len({span.span_id for span in receiver.spans() if span.name == label}),
        len({record.span_id for record in receiver.logs() if record.body.string_value == label}),
        sum({point.time_unix_nano: point.as_int for point in points}.values()),
    )


def _compare(maker, protocol):
    with receiver_for(protocol) as receiver, tempfile.TemporaryDirectory() as directory:
        waits = (lambda: time.sleep(8)), (lambda: time.sleep(10))
        run(maker, receiver, directory, 3000, 30, *waits, OTEL_METRIC_EXPORT_INTERVAL="5000")
        killed, survivor = arrived(receiver, "killed"), arrived(receiver, "survivor")
        return f"{maker} {protocol}: killed {killed}, survivor {survivor}"


if __name__ == "__main__":
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda pair: _compare(*pair), product(["spillq", "stock"], PROTOCOLS)))
    print("Spans, log records and counter increments that arrived, of 3000 each:", *rows, sep="\n")
