"""The least work that could do each job in Python. None of these is a usable queue."""

import collections
import os
import threading
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from bench.queues import Queue


class LockedDeque:
    """Counts bytes under a lock, and nothing else: no clock, id, limit or disk."""

    def __init__(self) -> None:
        self._lock, self._items, self._size = threading.RLock(), collections.deque[Any](), 0

    def push(self, item: bytes) -> None:
        self._lock.acquire()
        self._size += len(item)
        self._items.append(item)
        self._lock.release()

    def pop(self) -> Any:
        self._lock.acquire()
        self._size -= len(item := self._items.popleft())
        self._lock.release()
        return item


def locked_deque(_: Path) -> Queue:
    queue = LockedDeque()
    return Queue(queue.push, queue.pop, lambda: None)


def synced_overwrites(directory: Path) -> Queue:
    """One write into a prefilled file, and one fdatasync, for each push and each pop."""
    descriptor, items = os.open(directory / "file", os.O_RDWR | os.O_CREAT), collections.deque[bytes]()
    os.write(descriptor, bytes(1 << 20))
    os.fsync(descriptor)

    def store(data: bytes) -> None:
        os.pwrite(descriptor, data, len(items) * len(data) % (1 << 19))
        os.fdatasync(descriptor)

    def push(item: bytes) -> None:
        store(item)
        items.append(item)

    def pop() -> bytes:
        store(b"popped")
        return items.popleft()

    return Queue(push, pop, lambda: os.close(descriptor))


def checksummed_file(directory: Path) -> Queue:
    """Each entry is checksummed, written once, read back and checked. Nothing is synced or deleted."""
    descriptor, places = os.open(directory / "file", os.O_RDWR | os.O_CREAT), collections.deque[Any]()

    def push(item: bytes) -> None:
        places.append(
            (os.lseek(descriptor, 0, os.SEEK_CUR), os.write(descriptor, item), xxh3_64_intdigest(item))
        )

    def pop() -> bytes:
        offset, size, checksum = places.popleft()
        item = os.pread(descriptor, size, offset)
        assert xxh3_64_intdigest(item) == checksum
        return item

    return Queue(push, pop, lambda: os.close(descriptor))
