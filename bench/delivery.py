"""The forwarder, and asyncio

A forwarder whose sender does nothing drains 500,000 entries that an earlier run left on disk, beside
queuelib's bare `pop`. The asyncio rows have a consumer that keeps up. Their baseline, `asyncio.Queue`, has no
byte limit and keeps nothing on disk. The limit is a deque under a lock, behind coroutines.
"""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from bench import limits, queues
from bench.harness import Comparison, Contender, Stopwatch, compare
from bench.payloads import payloads
from spillq import Forwarder, RetryBuffer
from spillq.aio import AsyncForwarder, AsyncRetryBuffer

BACKLOG = 500_000  # entries of 160 B: about five times the memory limit
BURST = 500
BASELINE = "asyncio.Queue"  # keeps nothing on disk and has no byte limit: a baseline, not a peer


class Tally:
    """A sender that does nothing but note enough to check the outcome."""

    def __init__(self) -> None:
        self.entries = 0
        self.last = b""

    def __call__(self, batch: Any) -> None:
        self.entries += len(batch.payloads)
        self.last = batch.payloads[-1]

    async def awaited(self, batch: Any) -> None:
        self(batch)

    def check(self, items: list[bytes]) -> int:
        assert (self.entries, self.last) == (len(items), items[-1])
        return self.entries


def _left_on_disk(directory: Path, items: list[bytes]) -> RetryBuffer[bytes]:
    earlier: RetryBuffer[bytes]
    with RetryBuffer(directory) as earlier:
        earlier.push_many(items)
    buffer: RetryBuffer[bytes] = RetryBuffer(directory)
    assert buffer.stats().disk_entries == len(items)
    return buffer


def forwarding(items: list[bytes]) -> Contender:
    def contender(directory: Path, watch: Stopwatch) -> int:
        tally = Tally()
        with _left_on_disk(directory, items) as buffer, watch, Forwarder(buffer, tally) as forwarder:
            assert forwarder.drain(600)
        return tally.check(items)

    return contender


def bare_pops(items: list[bytes]) -> Contender:
    def contender(directory: Path, watch: Stopwatch) -> int:
        push, pop, close = queues.queuelib_fifo(directory)[:3]
        for item in items:
            push(item)
        with watch:
            for _ in items:
                last = pop()
        assert last == items[-1] and pop() is None
        close()
        return len(items)

    return contender


def on_a_loop(
    work: Callable[[list[bytes], Path, Stopwatch], Awaitable[int]], items: list[bytes]
) -> Contender:
    async def main(directory: Path, watch: Stopwatch) -> int:
        return await work(items, directory, watch)

    return lambda directory, watch: asyncio.run(main(directory, watch))


async def async_forwarding(items: list[bytes], directory: Path, watch: Stopwatch) -> int:
    tally = Tally()
    async with AsyncRetryBuffer.wrap(_left_on_disk(directory, items)) as buffer:
        with watch:
            async with AsyncForwarder(buffer, tally.awaited) as forwarder:
                assert await forwarder.drain(600)
    return tally.check(items)


async def _cycle(push: Any, pop: Any, items: list[bytes], watch: Stopwatch) -> int:
    with watch:
        for start in range(0, len(items), BURST):
            burst = items[start : start + BURST]
            for item in burst:
                await push(item)
            assert [await pop() for _ in burst] == burst
    return len(items)


async def buffer_cycles(items: list[bytes], directory: Path, watch: Stopwatch) -> int:
    buffer: AsyncRetryBuffer[bytes]
    async with AsyncRetryBuffer(directory) as buffer:
        return await _cycle(buffer.push, buffer.pop, items, watch)


async def queue_cycles(items: list[bytes], _: Path, watch: Stopwatch) -> int:
    queue: asyncio.Queue[bytes] = asyncio.Queue()
    return await _cycle(queue.put, queue.get, items, watch)


async def least_cycles(items: list[bytes], _: Path, watch: Stopwatch) -> int:
    queue = limits.LockedDeque()

    async def push(item: bytes) -> None:
        queue.push(item)

    async def pop() -> bytes:
        return queue.pop()

    return await _cycle(push, pop, items, watch)


async def _produce(push: Any, items: list[bytes]) -> None:
    for start in range(0, len(items), BURST):
        for item in items[start : start + BURST]:
            await push(item)
        await asyncio.sleep(0)


async def buffer_pipeline(items: list[bytes], directory: Path, watch: Stopwatch) -> int:
    tally = Tally()
    buffer: AsyncRetryBuffer[bytes]
    async with AsyncRetryBuffer(directory) as buffer, AsyncForwarder(buffer, tally.awaited) as forwarder:
        with watch:
            await _produce(buffer.push, items)
            assert await forwarder.drain(600)
    return tally.check(items)


async def queue_pipeline(items: list[bytes], _: Path, watch: Stopwatch) -> int:
    queue: asyncio.Queue[bytes] = asyncio.Queue()
    tally = Tally()

    async def consume() -> None:
        while tally.entries < len(items):
            batch = [await queue.get()]
            batch += [queue.get_nowait() for _ in range(min(queue.qsize(), BURST - 1))]
            tally.entries += len(batch)
            tally.last = batch[-1]

    with watch:
        await asyncio.gather(_produce(queue.put, items), consume())
    return tally.check(items)


def idle_cpu(seconds: float) -> float:
    """The whole process's CPU time, as a percentage of one core, beside an empty buffer on disk."""
    with (
        tempfile.TemporaryDirectory(prefix="spillq-bench-") as directory,
        RetryBuffer[bytes](directory) as buffer,
        Forwarder(buffer, Tally()) as forwarder,
    ):
        assert forwarder.submit(b"awake").result(60)
        time.sleep(seconds / 4)
        before = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - before) / seconds * 100


def run(scale: float) -> Iterator[Comparison]:
    count = max(int(BACKLOG * scale), 1)
    for kind, name in (("log", "log-like"), ("random", "incompressible")):
        items = payloads(kind, 160, count)
        contenders = {
            "spillq": forwarding(items),
            "spillq, asyncio": on_a_loop(async_forwarding, items),
            "queuelib": bare_pops(items),
        }
        yield compare(f"Forwarder draining 160 B {name} from disk", contenders, against="queuelib", target=2)
    figures = {"spillq": idle_cpu(8 * scale)}
    yield Comparison(
        "An idle forwarder and its buffer", "% of a core", figures, None, 0.1, lower_is_better=True
    )
    items = payloads("log", 160, count // 2 + 1)
    cycles = {"spillq": buffer_cycles, BASELINE: queue_cycles, "limit": least_cycles}
    pipeline = {"spillq": buffer_pipeline, BASELINE: queue_pipeline}
    for work, ways, target in (
        ("`push` / `pop`", cycles, 0.8),
        ("`push` to `AsyncForwarder`", pipeline, None),
    ):
        contenders = {name: on_a_loop(way, items) for name, way in ways.items()}
        yield compare(f"asyncio {work}", contenders, against=BASELINE, target=target)
