"""Single entries in a growing backlog

Entries are 400 B log lines, and the memory limit is the default of 16 MiB. Each row compares the time for one
entry in a large backlog with that in a small one, which fits in memory. A ratio of 1 is flat. An entry that
is picked at random from the disk tier costs the reading of its whole block.

Delayed entries are leased and failed one at a time, and then drained in batches as their delays end, on a
fake clock. Memory is the rise in a fresh process's peak resident size while it does both.
"""

import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.harness import Comparison, Contender, Stopwatch, compare
from bench.payloads import payloads
from spillq import RetryBuffer
from spillq.testing import FakeClock

FLAT = 0.8  # since a ratio moves by a fifth between runs
LOOKUPS = 2000
DELAYS = {"the same delay": 0, "a delay of its own": 30}  # seconds over which they are spread


def by_id(method: str, count: int, *, scattered: bool) -> Contender:
    items = payloads("log", 400, count)

    def contender(directory: Path, watch: Stopwatch) -> int:
        with RetryBuffer(directory) as buffer:
            ids, call = list(buffer.push_many(items).ids), getattr(buffer, method)
            wanted = random.Random(1).sample(ids, min(LOOKUPS, count)) if scattered else ids[:LOOKUPS]
            buffer.sync()
            with watch:
                found = [call(entry_id) for entry_id in wanted]
        assert all(found)
        return len(found)

    return contender


def delayed(count: int, spread: float) -> Contender:
    items = [bytearray(item) for item in payloads("log", 400, 1000)]

    def contender(directory: Path, watch: Stopwatch) -> int:
        clock, rng, drained = FakeClock(), random.Random(1), 0
        with RetryBuffer(directory, clock=clock) as buffer:
            for start in range(0, count, len(items)):
                buffer.push_many(items[: count - start])
            for _ in range(count):
                assert buffer.lease(1).fail("busy", 100 + rng.random() * spread)
                clock.advance(2 / count)
            clock.advance(97)
            with watch:
                while drained < count:
                    clock.advance(1)
                    while lease := buffer.lease():
                        drained += lease.ack()
        return drained

    return contender


_MEMORY = """
import pathlib, sys
from bench.harness import Stopwatch
from bench.scaling import delayed

def kib(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))

work = delayed(int(sys.argv[2]), float(sys.argv[3]))
open("/proc/self/clear_refs", "w").write("5")
before = kib("VmRSS")
work(pathlib.Path(sys.argv[1]), Stopwatch())
print((kib("VmHWM") - before) / 1024)
"""


def run(scale: float) -> Iterator[Comparison]:
    small = "at 5,000"
    for method in ("get", "discard"):
        for order, count in (("in order", 500_000), ("at random", 50_000), ("at random", 500_000)):
            sizes = {"spillq": int(count * scale), small: 5000}
            ways = {name: by_id(method, size, scattered=order == "at random") for name, size in sizes.items()}
            yield compare(f"`{method}` by id, {order}, among {count:,}", ways, against=small, target=FLAT)
    count = int(200_000 * scale)
    for kind, spread in DELAYS.items():
        work = f"200,000 entries, each with {kind}"
        ways = {"spillq": delayed(count, spread), "at 2,000": delayed(2000, spread)}
        yield compare(f"{work}: draining", ways, against="at 2,000", target=FLAT, rounds=1)
        with tempfile.TemporaryDirectory() as directory:
            growth = subprocess.check_output(
                [sys.executable, "-c", _MEMORY, directory, str(count), str(spread)]
            )
        yield Comparison(f"{work}: memory", "MiB", {"spillq": float(growth)}, None, 64, lower_is_better=True)
