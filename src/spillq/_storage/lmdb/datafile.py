"""One segment's blocks in one LMDB file.

No environment outlives a call. That costs a few system calls, and in return mapped pages never add up, a
deleted file is never pinned, and a fork has nothing to inherit.
"""

import os
import stat
from collections.abc import Generator, Sequence

import lmdb
from lmdb.verify import verify

from spillq._errors import StoreError
from spillq._platform.files import remove_file, status_of
from spillq._storage.lmdb import names
from spillq._storage.protocol import Block, Fate, SegmentGone

Stamp = tuple[int, int, int]

_MAP_SLACK = 16 << 20
_DAMAGE = (
    lmdb.BadTxnError,
    lmdb.CorruptedError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
)


def stamp_of(status: os.stat_result) -> Stamp:
    """Changes whenever the file does."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def write_blocks(path: str, blocks: Sequence[Block], *, size: int, durable: bool) -> os.stat_result:
    """Add blocks to a file of `size` bytes in one transaction."""
    map_size = size + 2 * sum(len(block.data) for block in blocks) + _MAP_SLACK
    try:
        # The run's lock stands in for LMDB's, whose file dies by SIGBUS on a full disk; so does writemap.
        with (
            lmdb.open(path, map_size, subdir=False, lock=False, mode=0o600, sync=durable) as environment,
            environment.begin(write=True) as transaction,
        ):
            for block in blocks:
                if not transaction.put(block.header, block.data, append=True):
                    raise StoreError(f"a block is out of order in {path}")
    except lmdb.Error as error:
        raise StoreError(f"cannot write {path} (is the disk full?): {error}") from error
    return os.stat(path)


def check_is_file(path: str) -> os.stat_result:
    if not (status := status_of(path)):
        raise FileNotFoundError(path)
    if not stat.S_ISREG(status.st_mode) or not status.st_size:
        raise SegmentGone(Fate.DAMAGED, f"{path} is empty or not a file")
    return status


def check(path: str) -> None:
    """Raise SegmentGone unless LMDB can map the file: it meets damage, and bad sectors, with a signal."""
    status = check_is_file(path)
    try:
        problems = verify(path, subdir=False)  # type: ignore[no-untyped-call]
    except OSError:
        raise
    except Exception as error:
        problems = [str(error)]
    if problems:
        raise SegmentGone(Fate.DAMAGED, f"{path} is damaged: {problems[0]}")
    scratch = bytearray(min(status.st_size, 2 << 20))
    with open(path, "rb", buffering=0) as file:
        while file.readinto(scratch):
            pass


def read_blocks(path: str, start: int = 0) -> Generator[Block]:
    """Yield the blocks of a checked file that end after `start`, straight from its map."""
    try:
        with (
            lmdb.open(path, _MAP_SLACK, subdir=False, lock=False, readonly=True, create=False) as environment,
            environment.begin(buffers=True) as transaction,
        ):
            # `verify` passes a file that ends inside a large value. Nothing is ever deleted from ours,
            # so a healthy one has all its pages.
            if os.stat(path).st_size < (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]:
                raise SegmentGone(Fate.DAMAGED, f"{path} is damaged: it was cut short")
            cursor = transaction.cursor()
            if cursor.set_range((start + 1).to_bytes(8)):
                for header, data in cursor:
                    yield Block(bytes(header), data)
    except _DAMAGE as error:
        raise SegmentGone(Fate.DAMAGED, f"{path} is damaged: {error}") from error
    except lmdb.Error as error:
        raise StoreError(f"cannot read {path}: {error}") from error


class LmdbFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self._written: Stamp | None = None  # None where no more may be added
        self._checked: Stamp | None = None

    def create(self, blocks: Sequence[Block]) -> int:
        """Return the bytes that the file takes, as `extend` does."""
        return self._wrote(write_blocks(self.path, blocks, size=0, durable=False))

    def can_extend(self) -> bool:
        status = status_of(self.path)
        return status is not None and self._written == stamp_of(status)

    def extend(self, blocks: Sequence[Block], *, durable: bool) -> int:
        assert self._written
        (inode, size, _), self._written = self._written, None
        status = write_blocks(self.path, blocks, size=size, durable=durable)
        if status.st_ino != inode or os.path.exists(self.path.removesuffix(names.DATA) + names.EVICTED):
            remove_file(self.path)  # LMDB has made it anew
            raise StoreError(f"{self.path} was removed while it was being written")
        return self._wrote(status)

    def _wrote(self, status: os.stat_result) -> int:
        self._written = stamp_of(status)
        return status.st_blocks * 512

    def read(self, start: int, *, unsynced: bool) -> Generator[Block]:
        if (stamp := stamp_of(check_is_file(self.path))) != self._checked:
            # What was written a moment ago, and not touched since, is still in the page cache.
            if not (unsynced and stamp == self._written):
                check(self.path)
            self._checked = stamp
        return read_blocks(self.path, start)
