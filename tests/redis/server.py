"""A real redis-server on loopback, for the tests and the benchmark."""

import shutil
import signal
import subprocess
import time

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support import free_port

PROGRAM = shutil.which("redis-server") or shutil.which("valkey-server")
MISSING = "redis-server is not installed (on Debian: apt-get install redis-server)"


class RedisServer:
    def __init__(self, directory, *options, password=None):
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, protocol=2, retry=Retry(NoBackoff(), 0))
        self._log = directory / "redis.log"
        self._command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(directory)]
        self._command += ["--save", "", "--logfile", str(self._log), *options]
        self._command += ["--requirepass", password] if password else []
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command)
        deadline = time.monotonic() + 30
        while True:
            try:
                if self.client.info("server")["process_id"] == self._process.pid and self.client.ping():
                    return
            except redis.ConnectionError:
                pass
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"redis-server did not start: {self._log.read_text()}")
            time.sleep(0.01)

    def kill(self):
        self._process.kill()
        self._process.wait()
        self.client.close()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)
