"""Partitions and recovery

Entries of 160 B are pushed one at a time, each for a tenant chosen at random. A forwarder whose sender does
nothing then drains them. Where one of three tenants is down, both rates count only the other two.

Memory is the rise in a fresh process's peak resident size, with a producer and a forwarder at work together
and the default limit of 16 MiB. Disk is what the store takes afterwards, against one that was only ever given
the entries of the tenant that is down.

For recovery, a real Prometheus that has current data is sent a backlog of 70 minutes, with one sample in each
request. It refuses the first ten minutes as too old.
"""

import logging
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Any

from bench.harness import Comparison, Contender, Stopwatch, compare, rates
from bench.payloads import payloads
from spillq import Forwarder, RetryBuffer, Unavailable, inspect
from spillq.http import HttpSender
from tests.prometheus.programs import prometheus, write_request
from tests.support import eventually, free_port

MIB = 1 << 20
DOWN = {"tenant": "0"}
ITEMS = payloads("log", 160, 20_000)

Tenants = Callable[[int], Iterator[dict[str, str]]]


def at_random(tenants: int) -> Tenants:
    choose, all_attrs = Random(1).choice, [{"tenant": str(number)} for number in range(tenants)]
    return lambda count: (choose(all_attrs) for _ in range(count))


def all_distinct(count: int) -> Iterator[dict[str, str]]:
    return ({"request": f"{number:032x}"} for number in range(count))


class Receiver:
    def __init__(self, down: dict[str, str] | None = None) -> None:
        self.down, self.entries, self.batches = down, 0, 0

    def __call__(self, batch: Any) -> None:
        if self.down and batch.attrs == self.down:
            raise Unavailable
        self.entries += len(batch.payloads)
        self.batches += 1


def _push(buffer: RetryBuffer[bytes], tenants: Iterator[dict[str, str]], down: object = None) -> int:
    """Return how many can be delivered."""
    count = 0
    for item, attrs in zip(cycle(ITEMS), tenants):
        buffer.push(bytes(memoryview(item)), attrs=attrs)
        count += attrs != down
    return count


def draining(
    tenants: Tenants, count: int, tier: str, receiver: Receiver | None = None, **options: Any
) -> Contender:
    receiver = receiver or Receiver()

    def contender(directory: Path, watch: Stopwatch) -> int:
        receiver.entries = receiver.batches = 0
        buffer: RetryBuffer[bytes]
        buffer = RetryBuffer(directory) if tier == "disk" else RetryBuffer.in_memory(max_memory_bytes="1GiB")
        expected = _push(buffer, tenants(count), receiver.down)
        if tier == "disk":
            buffer.close()
            buffer = RetryBuffer(directory)
        with buffer, Forwarder(buffer, receiver, **options), watch:
            eventually(lambda: receiver.entries >= expected, timeout=300)
        assert receiver.entries == expected
        return expected

    return contender


def _resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _live(count: int, distinct: bool) -> tuple[float, float]:
    """The memory that it takes, and the disk that is left in use against what the held-up entries need."""
    logging.disable()
    receiver, tenants = Receiver(DOWN), all_distinct if distinct else at_random(3)
    with tempfile.TemporaryDirectory(prefix="spillq-bench-") as directory:
        with RetryBuffer[bytes](f"{directory}/all") as buffer, Forwarder(buffer, receiver):
            Path("/proc/self/clear_refs").write_text("5")
            before = _resident_mib("VmRSS")
            expected = _push(buffer, tenants(count), DOWN)
            eventually(lambda: receiver.entries == expected, timeout=300)
            time.sleep(0 if distinct else 10)
            memory = _resident_mib("VmHWM") - before
            assert len(buffer) == count - expected or distinct
        with RetryBuffer[bytes](f"{directory}/needed") as buffer:
            _push(buffer, islice(cycle([DOWN]), max(count - expected, 1)))
        used, needed = (inspect(f"{directory}/{it}").lane().disk_bytes for it in ("all", "needed"))
        return memory, used / needed


def _in_a_fresh_process(count: int, distinct: bool) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_live, count, distinct).result()


def recovery() -> Iterator[Comparison]:
    port, now = free_port(), int(time.time())
    sender = HttpSender(f"http://127.0.0.1:{port}/api/v1/write", rules="remote_write")
    with (
        tempfile.TemporaryDirectory(prefix="spillq-bench-") as directory,
        prometheus(Path(directory), port) as query,
        RetryBuffer[bytes](f"{directory}/buffer") as buffer,
        Forwarder(buffer, sender) as forwarder,
    ):
        assert forwarder.submit(write_request(0, now * 1000, b"current")).result(60)
        backlog = [write_request(age, (now - age) * 1000) for age in range(4200, 0, -1)]
        started = time.perf_counter()
        buffer.push_many(backlog)
        assert forwarder.submit(write_request(0, now * 1000)).result(600)
        seconds = time.perf_counter() - started
        [series] = query("backlog[2h]")
    work = "Prometheus after a long outage: until it has the newest sample"
    yield Comparison(work, "s", {"spillq": seconds}, None, 30, lower_is_better=True)
    share = {"spillq": len(series["values"]) / 3601 * 100}
    yield Comparison("The same: samples stored, of those that it would accept", "%", share, None, 90)


def run(scale: float) -> Iterator[Comparison]:
    count = int(300_000 * scale)
    for tier in ("memory", "disk"):
        receiver = Receiver()
        contenders = {
            "spillq": draining(at_random(20), count, tier, receiver),
            "one tenant": draining(at_random(1), count, tier),
        }
        row = compare(f"20 tenants, from {tier}", contenders, against="one tenant", target=1 / 3, rounds=5)
        row.extra["entries a batch"] = f"{receiver.entries / receiver.batches:.0f}"
        yield row
    count = int(3_000_000 * scale)
    healthy = draining(at_random(3), count, "disk")
    contenders = {
        "spillq": draining(at_random(3), count, "disk", Receiver(DOWN)),
        "none down": lambda directory, watch: healthy(directory, watch) * 2 // 3,
    }
    work = f"One of three tenants down, {count:,} entries"
    yield compare(f"{work} from disk", contenders, against="none down", target=1)
    memory, disk = _in_a_fresh_process(count, distinct=False)
    yield Comparison(f"{work}: memory", "MiB", {"spillq": memory}, None, 64, lower_is_better=True)
    yield Comparison(f"{work}: disk", "times what is needed", {"spillq": disk}, lower_is_better=True)
    count = int(100_000 * scale)
    figures = rates(
        {
            "spillq": draining(all_distinct, count, "disk"),
            "one tenant, in batches of one": draining(at_random(1), count, "disk", batch_entries=1),
        }
    )
    yield Comparison(
        f"{count:,} distinct attrs, from disk", "entries/s", figures, "one tenant, in batches of one"
    )
    figures = {"spillq": _in_a_fresh_process(count, distinct=True)[0]}
    yield Comparison(f"{count:,} distinct attrs: memory", "MiB", figures, None, 64, lower_is_better=True)
    yield from recovery()
