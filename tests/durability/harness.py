"""Forked children, a diary of what they were promised, and ways to look at a store's files."""

import os
import select
import signal
import subprocess
import sys
import textwrap
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import psutil

from spillq import RetryBuffer
from tests.support import assert_balanced, drain, noise, number_of

ROOT = Path(__file__).parents[2]
SMALL = {"max_memory_bytes": "64KiB", "max_disk_bytes": "2MiB"}  # segments of 128 KiB
PATIENCE = 60
LONG = "TORTURE_ROUNDS" in os.environ  # also makes the sampled sweeps exhaustive
ROUNDS = int(os.environ.get("TORTURE_ROUNDS", 16))
SEED = os.environ.get("TORTURE_SEED", "1")

_write = os.write  # tests replace the one in `os`


def payload(number):
    """Of mixed sizes, and a third of them compressible."""
    size = (40, 700, 3000)[number % 7 % 3]
    return noise(number, size) if number % 3 else (b"%08d" % number).ljust(size, b"z")


def numbers(payloads):
    """Which payloads these are, having checked every byte."""
    found = [number_of(data) for data in payloads]
    assert list(payloads) == [payload(number) for number in found], "wrong bytes"
    return found


def fill(buffer, wanted):
    for number in wanted:
        buffer.push(payload(number))


def recover(directory, **settings):
    """Open, and return the numbers of the pending entries, those of the dead letters, and the stats."""
    with RetryBuffer(directory, **settings) as buffer:
        live = numbers(drain(buffer))
        dead = numbers([letter.payload for letter in buffer.dead_letters])
        assert len(buffer) == 0
        return live, dead, assert_balanced(buffer)


def data_files(directory):
    return sorted(
        path for suffix in ("mdb", "journal") for path in Path(directory).glob(f"*/v2-*/q*.{suffix}")
    )


def label_of(data_file):
    (label,) = data_file.parent.glob(f"{data_file.stem}_*")
    return label


def span_of(data_file):
    """The numbers within its run of the entries in a segment."""
    return range(int(data_file.stem[1:]), int(label_of(data_file).name.split("_")[1]))


def snapshot(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def await_rest(pid):
    """Python keeps a signal that comes just as a blocking call begins until that call ends.

    Every thread counts, since one also sleeps while it hands the GIL to another.
    """
    resting, busy_for_good = (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE), time.monotonic() + 0.5
    while time.monotonic() < busy_for_good:
        with suppress(psutil.NoSuchProcess):  # a thread has just ended
            threads = [it.id for it in psutil.Process(pid).threads()] if psutil.LINUX else [pid]
            if all(psutil.Process(it).status() in resting for it in threads):
                return
        time.sleep(0.001)


class Child:
    """Runs `work(*arguments)` in a fork, which ends without any clean-up."""

    def __init__(self, work, *arguments):
        self._alive, held_by_child = os.pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if not self.pid:
            status = 1
            try:
                work(*arguments)
                status = 0
            except BaseException:
                _write(2, traceback.format_exc().encode())
            finally:
                os._exit(status)
        os.close(held_by_child)

    def has_ended(self, timeout=0):
        return bool(select.select([self._alive], [], [], timeout)[0])

    def wait(self):
        """Return the exit code, which is negative for a signal."""
        ended = self.has_ended(PATIENCE)
        code = self.kill() if not ended else self._reap()
        assert ended, "the child hung"
        return code

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        return self._reap()

    def _reap(self):
        os.close(self._alive)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def in_child(work, *arguments):
    assert Child(work, *arguments).wait() == 0


def write_program(folder, source):
    """A script that has `directory`, `RetryBuffer`, `payload` and `fill`. Return its command."""
    path = folder / "program.py"
    path.write_text(
        f"import os, signal, sys\nsys.path.insert(0, {str(ROOT)!r})\ndirectory = {str(folder / 'buffer')!r}\n"
        + textwrap.dedent(source).replace("IMPORTS", _IMPORTS)
    )
    return [sys.executable, "-W", "ignore::DeprecationWarning", str(path)]


_IMPORTS = "from spillq import RetryBuffer; from tests.durability.harness import fill, payload"


def run_quietly(folder, source):
    """Run a script in a fresh interpreter. It must succeed, and print nothing."""
    done = subprocess.run(write_program(folder, source), capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


class Journal:
    """Drives a buffer, noting in a file that outlives a kill what the buffer has promised."""

    def __init__(self, path):
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def close(self):
        os.close(self._descriptor)

    def note(self, event, found=()):
        _write(self._descriptor, " ".join(["\n" + event, *map(str, found), "."]).encode())

    def push(self, buffer, wanted):
        self.note("pushing", wanted)
        fill(buffer, wanted)
        self._done(buffer)

    def ack(self, buffer, count, order="oldest_first", keep=lambda number: False):
        lease = buffer.lease(count, None, order=order)
        numbers(lease.payloads)
        entries = [entry for entry in lease if not keep(number_of(entry.payload))]
        self.note("acking", [number_of(entry.payload) for entry in entries])
        lease.ack(entries=entries)
        if entries:
            self._done(buffer)
        lease.release()

    def bury(self, buffer, count):
        lease = buffer.lease(count, None)
        self.note("moving", numbers(lease.payloads))
        lease.dead_letter("refused")

    def flush(self, buffer):
        assert not buffer.flush()
        self.note("durable")

    def _done(self, buffer):
        if buffer.settings.sync_interval == 0:
            self.note("durable")

    def check(self, live, dead):
        """Compare what was found after a kill with the promises. Return how many entries were owed."""
        pushed, acked, moved, owed, settled, fresh, leaving = (set() for _ in range(7))
        for line in Path(self._path).read_text().splitlines():
            if not line.endswith("."):
                continue
            event, *found = line.split()[:-1]
            found = set(map(int, found))
            if event == "pushing":
                pushed |= found
                fresh |= found
            elif event == "acking":
                acked |= found
                leaving |= found
            elif event == "moving":
                moved |= found
            else:  # what a process had not made durable is not promised by the next one
                if event == "durable":
                    owed |= fresh
                    settled |= leaving
                fresh, leaving = set(), set()
        present = {*live, *dead}
        assert not owed - acked - present, f"durable entries were lost: {sorted(owed - acked - present)}"
        assert present <= pushed
        assert set(dead) <= moved
        assert not (settled - moved) & present, "entries came back after a durable ack"
        unmoved = [number for number in live if number not in moved]
        assert unmoved == sorted(set(unmoved)), "entries are repeated or out of order"
        return len(owed - acked)
