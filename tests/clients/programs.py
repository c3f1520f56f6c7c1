"""Real servers on loopback, which keep their port and their data when they are stopped and started."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from glob import glob
from pathlib import Path

import psycopg
import pytest
import urllib3

from tests.support import eventually, free_port


def find(program, package):
    places = [os.environ.get("PATH", ""), "/usr/sbin", *glob("/usr/lib/postgresql/*/bin")]
    if not (path := shutil.which(program, path=os.pathsep.join(places))):
        pytest.skip(f"needs the {program} program (Debian: apt-get install {package})")
    return path


class Program:
    def __init__(self, command, port, *, ready=None, stop_with=signal.SIGTERM, **options):
        self.port = port
        self._command, self._options = command, options
        self._ready, self._stop_with = ready or self._listens, stop_with

    def _listens(self):
        socket.create_connection(("127.0.0.1", self.port), 5).close()

    def _is_up(self):
        assert self._process.poll() is None, f"{self._command[0]} has exited"
        try:
            self._ready()
        except OSError, psycopg.OperationalError, urllib3.exceptions.HTTPError:
            return False
        return True

    def start(self):
        self._process = subprocess.Popen(self._command, **self._options)
        eventually(self._is_up, timeout=60)

    def stop(self):
        self._process.send_signal(self._stop_with)
        self._process.wait(60)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()


def mosquitto(directory, *settings):
    port, config = free_port(), directory / "mosquitto.conf"
    lines = [f"listener {port} 127.0.0.1", f"user {getpass.getuser()}", "set_tcp_nodelay true", *settings]
    config.write_text("\n".join([*lines, "persistence true", f"persistence_location {directory}/", ""]))
    return Program([find("mosquitto", "mosquitto"), "-c", config], port)


def influxdb(directory):
    port, config = free_port(), directory / "influxdb.conf"
    config.write_text(f"""
        reporting-disabled = true
        reporting-enabled = false
        bind-address = "127.0.0.1:0"
        meta = {{ dir = "{directory}/meta" }}
        data = {{ dir = "{directory}/data", wal-dir = "{directory}/wal" }}
        monitor = {{ store-enabled = false }}
        http = {{ bind-address = "127.0.0.1:{port}", log-enabled = false }}
    """)
    return Program(
        [find("influxd", "influxdb"), "run", "-config", config],
        port,
        ready=lambda: urllib3.request("GET", f"http://127.0.0.1:{port}/ping", retries=False, timeout=5),
    )


@contextmanager
def postgresql():
    """It refuses to run as root, and another user cannot enter pytest's directories."""
    initdb, port = Path(find("initdb", "postgresql")), free_port()
    conninfo = f"host=127.0.0.1 port={port} user=test dbname=postgres sslmode=disable gssencmode=disable"
    with tempfile.TemporaryDirectory() as directory:
        options = {"cwd": directory, "user": "nobody" if os.geteuid() == 0 else None}
        if options["user"]:
            shutil.chown(directory, options["user"])
        making = ["--no-sync", "--auth=trust", "--username=test", "--locale=C", "--encoding=UTF8", "data"]
        subprocess.run([initdb, *making], check=True, **options)
        settings = ["-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        with Program(
            [initdb.with_name("postgres"), "-D", "data", *settings],
            port,
            ready=lambda: psycopg.connect(conninfo).close(),
            stop_with=signal.SIGINT,  # which does not wait for clients
            **options,
        ) as program:
            program.conninfo = conninfo
            yield program


_MOCK_CLUSTER = """
import sys
from confluent_kafka import Producer
host = Producer({"test.mock.num.brokers": 1})
(broker,) = host.list_topics("events", timeout=30).brokers.values()
print(f"{broker.host}:{broker.port}", flush=True)
sys.stdin.read()
"""


class Kafka:
    """librdkafka's mock cluster. It keeps its data in memory, so an outage freezes its process."""

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, "-c", _MOCK_CLUSTER], text=True, **pipes)
        self.address = self._process.stdout.readline().strip()
        return self

    def stop(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def start(self):
        self._process.send_signal(signal.SIGCONT)

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()
