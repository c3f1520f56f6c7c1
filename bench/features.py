"""Each feature, at two sizes

Payloads are 300 B log lines unless the row says otherwise. The memory limit is 4 MiB, so that most work goes
through the disk, except in the rows on entry size, write-through and memory alone.
Each row is judged against the fastest peer that makes the same promise, or against
the baseline that it names. "At 10x" is spillq's rate on ten times the work, as a share of its rate on the
usual amount: a share far below 1 would mean a cost that grows faster than the job. A "limit" does the least
work that could do the job: a deque under a lock, or one write and one sync for each push and pop.
"""

import multiprocessing
import os
import queue
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import diskcache
import equeue
import msgpack
import persistqueue
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bench import limits, queues
from bench.backlog import in_batches
from bench.harness import Comparison, Contender, Stopwatch, compare, rates
from bench.payloads import payloads, records
from bench.queues import Opener, Queue, close_if_ours, fill_and_drain
from spillq import RetryBuffer

MEMORY = {"max_memory_bytes": "4MiB"}
OURS = queues.spillq(**MEMORY)


def lines(count: int, size: int = 300) -> list[bytes]:
    return payloads("log", size, count)


def plainly(opener: Opener, make: Callable[[int], list[Any]] = lines) -> Callable[[int], Contender]:
    return lambda count: fill_and_drain(opener, make(count))


def through(opener: Opener, encode: Callable[[Any], bytes], decode: Callable[[bytes], Any]) -> Opener:
    def open_(directory: Path) -> Queue:
        push, pop, close = opener(directory)
        return Queue(lambda item: push(encode(item)), lambda: decode(pop()), close)

    return open_


def labelled(directory: Path) -> Queue:
    buffer, keys = RetryBuffer(directory, **MEMORY), map("order-{}".format, range(1 << 40))
    return Queue(lambda item: buffer.push(item, next(keys), {"tenant": "eu"}), buffer.pop, buffer.close)


def with_attrs(directory: Path) -> Queue:
    buffer, attrs = RetryBuffer(directory, **MEMORY), {"tenant": "eu"}
    return Queue(lambda item: buffer.push(item, None, attrs), buffer.pop, buffer.close)


def packing(opener: Opener) -> Opener:
    return through(opener, msgpack.packb, msgpack.unpackb)


def packing_attrs(opener: Opener) -> Opener:
    attrs = {"tenant": "eu"}
    return through(opener, lambda item: msgpack.packb((attrs, item)), lambda data: msgpack.unpackb(data)[1])


def unique_queue(directory: Path) -> Queue:
    peer, keys = persistqueue.UniqueQ(str(directory)), iter(range(1 << 40))
    return Queue(lambda item: peer.put((next(keys), "eu", item)), peer.get, peer.close)


def oldest_first(directory: Path) -> Queue:
    buffer = RetryBuffer(directory, **MEMORY)
    return Queue(buffer.push, partial(buffer.pop, "oldest_first"), buffer.close)


def encrypted(directory: Path) -> Queue:
    return queues.spillq(**MEMORY, encryption_key_file=directory / "key")(directory)


def encrypted_queuelib(directory: Path) -> Queue:
    cipher = AESGCM(os.urandom(32))

    def seal(item: bytes) -> bytes:
        nonce = os.urandom(12)
        return nonce + cipher.encrypt(nonce, item, None)

    return through(queues.queuelib_fifo, seal, lambda data: cipher.decrypt(data[:12], data[12:], None))(
        directory
    )


def thread_queue(_: Path) -> Queue:
    peer: queue.Queue[Any] = queue.Queue()
    return Queue(peer.put, peer.get, lambda: None)


def in_memory(_: Path) -> Queue:
    buffer = RetryBuffer.in_memory(max_memory_bytes="1GiB")
    return Queue(buffer.push, buffer.pop, buffer.close)


def keeping_up(opener: Opener, count: int) -> Contender:
    items = lines(count)

    def contender(directory: Path, watch: Stopwatch) -> int:
        push, pop, close = opener(directory)
        with watch:
            for item in items:
                push(item)
                last = pop()
            close_if_ours(close)
        close()
        assert last == items[-1]
        return count

    return contender


Taken = tuple[Callable[[], object], Callable[[], object]]  # how to ack, and how to fail


def leased(open_: Callable[[Path], tuple[Queue, Callable[[], Taken]]], hold: int, failing: float) -> Any:
    """Take entries one at a time, `hold` at once, and settle them in random order."""

    def make(count: int) -> Contender:
        items = lines(count)

        def contender(directory: Path, watch: Stopwatch) -> int:
            (push, _, close), take = open_(directory)
            rng, left = random.Random(1), count
            with watch:
                for item in items:
                    push(item)
                while left:
                    taken = [take() for _ in range(min(hold, left))]
                    rng.shuffle(taken)
                    for ack, fail in taken:
                        if rng.random() < failing:
                            fail()
                        else:
                            ack()
                            left -= 1
                close_if_ours(close)
            close()
            return count

        return contender

    return make


def our_leases(directory: Path) -> tuple[Queue, Callable[[], Taken]]:
    buffer = RetryBuffer(directory, **MEMORY, max_attempts=100)

    def take() -> Taken:
        lease = buffer.lease(1)
        assert lease.payloads
        return lease.ack, partial(lease.fail, "busy")

    return Queue(buffer.push, buffer.pop, buffer.close), take


def peer_leases(directory: Path) -> tuple[Queue, Callable[[], Taken]]:
    peer = equeue.Queue(directory, max_retries=100)

    def take() -> Taken:
        record = peer.get()
        return record.ack, record.nack

    return Queue(peer.put, peer.get, peer.close), take


def least_leases(directory: Path) -> tuple[Queue, Callable[[], Taken]]:
    peer = limits.locked_deque(directory)

    def take() -> Taken:
        item = peer.pop()
        return partial(len, item), partial(peer.push, item)

    return peer, take


def in_threads(opener: Opener, count: int) -> Contender:
    items = lines(count // 8)

    def contender(directory: Path, watch: Stopwatch) -> int:
        push, pop, close = opener(directory)
        with watch, ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: [push(item) for item in items], range(8)))
            popped = sum(pool.map(lambda _: sum(pop() is not None for _ in items), range(8)))
            close_if_ours(close)
        close()
        assert popped == 8 * len(items)
        return popped

    return contender


def in_processes(opener: Opener, count: int) -> Contender:
    work = fill_and_drain(opener, lines(count // 4))

    def contender(directory: Path, watch: Stopwatch) -> int:
        context = multiprocessing.get_context("fork")
        workers = [context.Process(target=work, args=(directory, Stopwatch())) for _ in range(4)]
        with watch:
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
        assert not any(worker.exitcode for worker in workers)
        return count // 4 * 4

    return contender


def only_pushing(open_: Callable[[Path], Callable[[bytes], object]], count: int) -> Contender:
    items = payloads("random", 300, count)

    def contender(directory: Path, watch: Stopwatch) -> int:
        push = open_(directory)
        with watch:
            for item in items:
                push(item)
        getattr(push.__self__, "close", lambda: None)()
        return count

    return contender


class Row(NamedTuple):
    work: str
    usual: int  # entries
    contenders: dict[str, Callable[[int], Contender]]  # spillq, then the one that it is judged by
    target: float = 2


_MOST = {"persist-queue": 1000, "leanqueue": 1000, "diskcache": 2000}  # entries, for the slow peers


def _rows() -> Iterator[Row]:
    tiny = partial(lines, size=20)
    yield Row(
        "20 B entries",
        100_000,
        {"spillq": plainly(queues.spillq(), tiny), "queuelib": plainly(queues.queuelib_fifo, tiny)},
    )
    yield Row(
        "dicts, `push` / `pop`",
        50_000,
        {
            "spillq": plainly(OURS, records),
            "queuelib with msgpack": plainly(packing(queues.queuelib_fifo), records),
            "limit": plainly(packing(limits.locked_deque), records),
        },
    )
    yield Row(
        "attrs",
        50_000,
        {
            "spillq": plainly(with_attrs),
            "queuelib with msgpack": plainly(packing_attrs(queues.queuelib_fifo)),
            "limit": plainly(limits.locked_deque),
        },
    )
    yield Row(
        "dicts, `push_many` / `lease`",
        50_000,
        {
            "spillq": lambda n: in_batches(records(n), **MEMORY),
            "queuelib with msgpack": plainly(packing(queues.queuelib_fifo), records),
        },
    )
    yield Row(
        "keys and attrs",
        30_000,
        {"spillq": plainly(labelled), "persist-queue": plainly(unique_queue)},
    )
    yield Row(
        '`pop(order="oldest_first")`',
        50_000,
        {
            "spillq": plainly(oldest_first),
            "lmdb-queue": plainly(queues.lmdb_queue()),
            "queuelib": plainly(queues.queuelib_fifo),
        },
    )
    yield Row(
        "a consumer that keeps up: `push`, `pop`, `push`, ...",
        50_000,
        {
            "spillq": partial(keeping_up, OURS),
            "queuelib": partial(keeping_up, queues.queuelib_fifo),
            "limit": partial(keeping_up, limits.locked_deque),
        },
    )
    yield Row(
        "memory only",
        50_000,
        {
            "spillq": plainly(in_memory),
            "queue.Queue": plainly(thread_queue),
            "limit": plainly(limits.locked_deque),
        },
    )
    for work, hold, failing in (
        ("one-entry leases, acked in order", 1, 0),
        ("one-entry leases, 100 held, settled out of order, a fifth failing", 100, 0.2),
    ):
        contenders = {
            "spillq": leased(our_leases, hold, failing),
            "lmdb-queue": leased(peer_leases, hold, failing),
            "limit": leased(least_leases, hold, failing),
        }
        yield Row(work, 10_000, contenders, 3)
    through_us = queues.spillq(sync_interval=0)
    yield Row(
        "write-through, 1 thread",
        400,
        {
            "spillq": plainly(through_us),
            "persist-queue": plainly(queues.persist_queue),
            "leanqueue": plainly(queues.leanqueue),
            "limit": plainly(limits.synced_overwrites),
        },
        1.1,
    )
    yield Row(
        "write-through, 1 thread, against leanqueue",
        400,
        {"spillq": plainly(through_us), "leanqueue": plainly(queues.leanqueue)},
        1,
    )
    yield Row(
        "write-through, 8 threads",
        800,
        {
            "spillq": partial(in_threads, through_us),
            "persist-queue": partial(in_threads, queues.persist_queue),
            "leanqueue": partial(in_threads, queues.leanqueue),
        },
        3,
    )
    yield Row(
        "encryption",
        50_000,
        {"spillq": plainly(encrypted), "queuelib with AES-GCM": plainly(encrypted_queuelib)},
    )
    yield Row(
        "pushing at the disk limit, evicting",
        100_000,
        {
            "spillq": partial(
                only_pushing, lambda path: RetryBuffer(path, **MEMORY, max_disk_bytes="8MiB").push
            ),
            "diskcache": partial(
                only_pushing, lambda path: diskcache.Deque(directory=str(path), maxlen=200).append
            ),
        },
    )
    yield Row(
        "pushing at the memory limit, dropping",
        100_000,
        {
            "spillq": partial(only_pushing, lambda _: RetryBuffer.in_memory(max_memory_bytes="256KiB").push),
            "a push with room": partial(
                only_pushing, lambda _: RetryBuffer.in_memory(max_memory_bytes="1GiB").push
            ),
            "diskcache": partial(
                only_pushing, lambda path: diskcache.Deque(directory=str(path), maxlen=200).append
            ),
        },
        1 / 3,
    )
    yield Row(
        "8 threads",
        50_000,
        {"spillq": partial(in_threads, OURS), "lmdb-queue": partial(in_threads, queues.lmdb_queue())},
    )
    yield Row(
        "4 processes, one directory",
        100_000,
        {"spillq": partial(in_processes, OURS), "diskcache": partial(in_processes, queues.diskcache_deque)},
    )


def run(scale: float) -> Iterator[Comparison]:
    for work, usual, makers, target in _rows():
        count = max(int(usual * scale), 8)
        contenders = {name: make(min(count, _MOST.get(name, count))) for name, make in makers.items()}
        comparison = compare(work, contenders, against=list(makers)[1], target=target)
        (larger,) = rates({"spillq": makers["spillq"](10 * count)}, rounds=1).values()
        comparison.extra["at 10x"] = f"{larger / comparison.own:.2f}"
        yield comparison
