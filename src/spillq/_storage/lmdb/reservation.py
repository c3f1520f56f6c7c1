"""Disk room that a process has set aside: a file of that size in the lane, locked while the process lives."""

import errno
import mmap
import os
from contextlib import suppress
from pathlib import Path

from spillq._errors import StoreError
from spillq._platform.files import make_directories, remove_file, status_of
from spillq._platform.locks import PathLock
from spillq._storage.lmdb import names


def _whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


class Reservation:
    def __init__(self, lane: Path, run: str) -> None:
        self.path = f"{lane}/{run}{names.RESERVED}"
        self.size = self.allocated = 0
        self._lane = lane
        self._file: PathLock | None = None

    def resize(self, size: int) -> None:
        """Its blocks are really allocated, so that no other program can take them either."""
        size = _whole_pages(size)
        if self._file and not self._file.is_in_place():
            self.close()
        if size == self.size:
            return
        if not self._file:
            make_directories(self._lane)
            # A neighbour may take the new file for a dead process's, in the instant before it is locked.
            self._file = PathLock.on_file(self.path) or PathLock.on_file(self.path)
            if not self._file:
                raise StoreError(f"cannot lock {self.path}")
        descriptor = self._file.descriptor
        try:
            if size <= self.size or not self._allocate(descriptor, size - self.allocated):
                os.ftruncate(descriptor, size)
        except OSError as error:
            os.ftruncate(descriptor, self.size)
            raise StoreError(f"cannot set aside {size} bytes in {self._lane}: {error}") from error
        self.size, self.allocated = size, min(self.allocated, size)

    def _allocate(self, descriptor: int, size: int) -> bool:
        """False where the system cannot. The file's size still tells the other processes."""
        if not hasattr(os, "posix_fallocate"):
            return False
        try:
            os.posix_fallocate(descriptor, self.allocated, size)
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
                return False
            raise
        self.allocated += size
        return True

    def turn_into(self, path: str, data: bytes) -> None:
        """Become a durable file. That needs no new block or inode, so no other program can get in between."""
        assert self._file
        descriptor, written = self._file.descriptor, 0
        while written < len(data):
            written += os.pwrite(descriptor, memoryview(data)[written:], written)
        os.ftruncate(descriptor, len(data))
        self.size = self.allocated = len(data)
        os.fsync(descriptor)
        os.rename(self.path, path)
        self.close()

    def close(self) -> None:
        file, self._file = self._file, None
        self.size = self.allocated = 0
        if file:
            with suppress(OSError):
                remove_file(self.path)
            file.close()


def reserved_bytes(path: str) -> int:
    """The size of another process's reservation. That of a dead one is removed."""
    with suppress(OSError):
        if not PathLock.is_held(path) and (abandoned := PathLock.on_file(path)):
            try:
                remove_file(path)
            finally:
                abandoned.close()
    status = status_of(path)
    return status.st_size if status else 0
