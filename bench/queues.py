"""spillq, its peers at their defaults, and the limits, behind one small interface."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import diskcache
import equeue
import leanqueuedb
import persistqueue
import queuelib

from bench.harness import Contender, Stopwatch
from spillq import RetryBuffer

AFTER_A_KILL = {
    "spillq": "loses at most the last second; checksummed, and fsynced within that second",
    "queuelib": "loses everything since it was opened: its index is saved only at close",
    "lmdb-queue": "keeps every put; no fsync and no checksum",
    "leanqueue": "keeps every put (written in Rust, one fsync each)",
    "persist-queue": "keeps every put (SQLiteQueue, one fsynced commit each)",
    "diskcache": "keeps every append (Deque on SQLite); no checksum",
}


class Queue(NamedTuple):
    push: Callable[[Any], object]
    pop: Callable[[], Any]
    close: Callable[[], object]


Opener = Callable[[Path], Queue]


def spillq(**settings: Any) -> Opener:
    def open_(directory: Path) -> Queue:
        buffer = RetryBuffer(directory, **settings)
        return Queue(buffer.push, buffer.pop, buffer.close)

    return open_


def queuelib_fifo(directory: Path) -> Queue:
    queue = queuelib.FifoDiskQueue(directory / "queue")
    return Queue(queue.push, queue.pop, queue.close)


def lmdb_queue() -> Opener:
    def open_(directory: Path) -> Queue:
        queue = equeue.Queue(directory)

        def pop() -> Any:
            record = queue.get()
            record.ack()
            return record.payload

        return Queue(queue.put, pop, queue.close)

    return open_


def leanqueue(directory: Path) -> Queue:
    queue = leanqueuedb.Queue(str(directory / "queue"))

    def pop() -> Any:
        message = queue.get()
        message.ack()
        return message.body

    return Queue(queue.put, pop, queue.close)


def persist_queue(directory: Path) -> Queue:
    queue = persistqueue.SQLiteQueue(str(directory), multithreading=True)
    return Queue(queue.put, queue.get, queue.close)


def diskcache_deque(directory: Path) -> Queue:
    queue = diskcache.Deque(directory=str(directory))
    return Queue(queue.append, queue.popleft, queue.cache.close)


def close_if_ours(close: Callable[[], object]) -> None:
    """spillq's closing is timed, as it finishes background work. A peer's is not: it may add an fsync."""
    if isinstance(getattr(close, "__self__", None), RetryBuffer):
        close()


def fill_and_drain(opener: Opener, items: Sequence[Any]) -> Contender:
    """Push everything, then pop everything."""

    def contender(directory: Path, watch: Stopwatch) -> int:
        push, pop, close = opener(directory)
        missing = 0
        with watch:
            for item in items:
                push(item)
            for _ in items:
                if pop() is None:
                    missing += 1
            close_if_ours(close)
        close()
        assert not missing
        return len(items)

    return contender


def raw_file(items: Sequence[bytes], *, sync_each: bool = False) -> Contender:
    """The disk's own limit: write, fsync and read back, with no framing."""

    def contender(directory: Path, watch: Stopwatch) -> int:
        with watch, open(directory / "raw", "w+b", buffering=1 << 20) as file:
            for item in items:
                file.write(item)
                if sync_each:
                    file.flush()
                    os.fsync(file.fileno())
            file.flush()
            os.fsync(file.fileno())
            file.seek(0)
            size = sum(len(file.read(len(item))) for item in items)
        assert size == sum(map(len, items))
        return len(items)

    return contender
