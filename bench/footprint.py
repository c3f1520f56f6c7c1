"""Latency, disk, memory and start-up

Latency is the time inside each `push` of a producer that keeps to 20,000 entries a second for five seconds
with no consumer, and never sleeps, so the worker has to win the GIL from it.
Memory is the rise in a fresh process's peak resident size from just
after opening, through filling and draining. Opening and importing are timed in fresh processes, with the
files in the page cache. The limit for importing is what spillq's dependencies take. The trickle runs on a
fake clock, and its writes are the pages that the kernel counts for the process.
The file system adds writes of its own.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.harness import Comparison
from bench.payloads import payloads
from spillq import RetryBuffer
from spillq.testing import FakeClock

MIB = 1 << 20

_MEMORY = """
import sys
from spillq import RetryBuffer
from bench.payloads import payloads

def kib(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))

directory, size, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
items = [bytearray(item) for item in payloads("random", size, min(count, max(500, (4 << 20) // (size + 96))))]
with RetryBuffer(directory, max_disk_bytes="16GiB") as buffer:
    open("/proc/self/clear_refs", "w").write("5")
    before = kib("VmRSS")
    batch = max(1, min(500, (1 << 20) // size))
    for start in range(0, count, batch):
        offset = start % (len(items) - batch + 1)
        buffer.push_many(list(map(bytes, items[offset : offset + batch])))
    while lease := buffer.lease():
        lease.ack()
    stats = buffer.stats()
    assert stats.consumed == stats.pushed >= count
print((kib("VmHWM") - before) / 1024)
"""

_OPEN = """
import sys, time
from spillq import RetryBuffer
started = time.perf_counter()
buffer = RetryBuffer(sys.argv[1], max_disk_bytes="2GiB")
elapsed = time.perf_counter() - started
assert len(buffer) == int(sys.argv[2])
buffer.close()
print(elapsed * 1000)
"""

_IMPORT = (
    "import time; started = time.perf_counter(); import {}; print((time.perf_counter() - started) * 1000)"
)


def _in_fresh_process(program: str, *arguments: object) -> float:
    return float(subprocess.check_output([sys.executable, "-c", program, *map(str, arguments)]))


def _figure(work: str, unit: str, value: float, target: float | None = None) -> Comparison:
    return Comparison(work, unit, {"spillq": value}, target=target, lower_is_better=True)


def _disk_used(directory: str) -> int:
    return sum(path.stat().st_blocks * 512 for path in Path(directory).rglob("*") if path.is_file())


def _paced(scale: float) -> Iterator[Comparison]:
    items = payloads("log", 1024, int(100_000 * scale))
    now, latencies = time.perf_counter, []
    with tempfile.TemporaryDirectory() as directory, RetryBuffer(directory) as buffer:
        due = now()
        for item in items:
            due += 1 / 20_000
            while (started := now()) < due:
                pass
            buffer.push(item)
            latencies.append(now() - started)
        buffer.flush()
        used = _disk_used(directory)
    latencies.sort()
    work = "push latency at 20,000 x 1 KiB a second"
    yield _figure(f"{work}, median", "µs", statistics.median(latencies) * 1e6)
    yield _figure(f"{work}, p99.9", "µs", latencies[int(len(latencies) * 0.999)] * 1e6, 100)
    yield _figure(f"{work}, worst", "µs", latencies[-1] * 1e6)
    yield _figure(
        "disk used by log-like entries at that rate", "of their size", used / (1024 * len(items)), 0.25
    )


def _memory(scale: float) -> Iterator[Comparison]:
    for size in (8, 65536):
        for times in (50, 500):
            count = max(int(times * 16 * MIB * scale) // (size + 96), 500)
            with tempfile.TemporaryDirectory() as directory:
                growth = _in_fresh_process(_MEMORY, directory, size, count)
            yield _figure(
                f"memory growth, {size:,} B entries, backlog {times}x the 16 MiB limit", "MiB", growth, 64
            )


def _opening(scale: float) -> Comparison:
    items = payloads("random", 1024, 1024)
    with tempfile.TemporaryDirectory() as directory:
        with RetryBuffer(directory, max_disk_bytes="2GiB") as buffer:
            for _ in range(int(1024 * scale)):
                buffer.push_many(items)
            count = len(buffer)
        times = [_in_fresh_process(_OPEN, directory, count) for _ in range(5)]
    return _figure("opening a 1 GiB backlog", "ms", statistics.median(times), 100)


def _importing() -> Comparison:
    modules = {
        "spillq": "spillq",
        "limit": "compression.zstd, lmdb, logging, lz4.block, msgpack, msgspec, pathlib, xxhash",
        "lmdb-queue": "equeue",
        "queuelib": "queuelib",
        "diskcache": "diskcache",
    }
    rounds = [[_in_fresh_process(_IMPORT.format(module)) for module in modules.values()] for _ in range(9)]
    figures = dict(zip(modules, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    return Comparison("`import`", "ms", figures, target=43.5, lower_is_better=True)


def _bytes_written() -> int:
    """Leaving out the pages of files that were deleted before they reached the device."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["write_bytes"]) - int(counts["cancelled_write_bytes"])


def _trickle(scale: float) -> Iterator[Comparison]:
    items, clock = payloads("log", 160, max(int(4000 * scale), 10)), FakeClock()
    with tempfile.TemporaryDirectory() as slow, tempfile.TemporaryDirectory() as fast:
        before = _bytes_written()
        with RetryBuffer(slow, clock=clock) as buffer:
            for item in items:
                buffer.push(item)
                clock.advance(1)
                time.sleep(0.003)  # for the worker to do that second's work
        written = (_bytes_written() - before) / 1024 / len(items)
        with RetryBuffer(fast) as buffer:
            buffer.push_many(items)
        figures = {"spillq": _disk_used(slow) / len(items), "a fast stream": _disk_used(fast) / len(items)}
    work = "one 160 B entry a second"
    yield _figure(f"{work}: written to the device", "KiB an entry", written, 8)
    yield Comparison(f"{work}: stored", "B an entry", figures, "a fast stream", 1, lower_is_better=True)


def run(scale: float) -> Iterator[Comparison]:
    yield from _paced(scale)
    yield from _memory(scale)
    yield _opening(scale)
    yield from _trickle(scale)
    yield _importing()
