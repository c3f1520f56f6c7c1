"""A segment's blocks in a plain file, where a small commit costs one write and one sync.

The file is padded with zeros ahead of its records, so that a sync seldom has a new size to record.
"""

import struct
from collections.abc import Generator, Sequence
from contextlib import suppress
from mmap import PAGESIZE

from spillq._platform.files import overwrite, write_file
from spillq._storage.frame import context_of, is_intact
from spillq._storage.lmdb.datafile import check_is_file
from spillq._storage.protocol import HEADER_BYTES, Block, SegmentKey

_MAGIC = b"\xc1SQJ"  # lets a reader find the next record after damage
_PREFIX = struct.Struct(f">{len(_MAGIC)}sI{HEADER_BYTES}s")
_GROWTH = max(16 << 10, PAGESIZE)


def pack_records(blocks: Sequence[Block]) -> bytes:
    return b"".join([_PREFIX.pack(_MAGIC, len(data), header) + data for header, data in blocks])


def read_records(path: str, key: SegmentKey) -> Generator[Block]:
    """The intact blocks of a file, each once and in order."""
    with open(path, "rb") as file:
        content = file.read()
    at, latest, context = 0, b"", context_of(key, b"")
    while 0 <= (at := content.find(_MAGIC, at)) <= len(content) - _PREFIX.size:
        _, size, header = _PREFIX.unpack_from(content, at)
        data = memoryview(content)[at + _PREFIX.size :][:size]
        if header > latest and is_intact(data, context + header):
            yield Block(header, data)
            at, latest = at + _PREFIX.size + size, header
        else:
            at += 1


class JournalFile:
    def __init__(self, path: str, key: SegmentKey) -> None:
        self.path = path
        self._key = key
        self._end: int | None = None  # of the records; None where no more may be added
        self._size = 0

    def create(self, blocks: Sequence[Block]) -> int:
        """Return the bytes that the file takes, as `extend` does."""
        write_file(self.path)
        self._end = 0
        return self.extend(blocks, durable=False)

    def can_extend(self) -> bool:
        return self._end is not None

    def extend(self, blocks: Sequence[Block], *, durable: bool) -> int:
        assert self._end is not None
        start, self._end = self._end, None
        records = pack_records(blocks)
        end = start + len(records)
        size = max(self._size, end + -end % _GROWTH)
        try:
            # Page by page, or the kernel keeps them as one unit, which each small commit then makes dirty.
            for page in range(max(self._size, end - end % PAGESIZE), size, PAGESIZE):
                overwrite(self.path, page, bytes(PAGESIZE))
            overwrite(self.path, start, records, durable=durable)
        except OSError:
            with suppress(OSError):  # or the next owner might find what was refused
                overwrite(self.path, start, bytes(min(len(records), max(self._size - start, _PREFIX.size))))
            raise
        self._end, self._size = end, size
        return self._size

    def read(self, start: int, *, unsynced: bool) -> Generator[Block]:
        check_is_file(self.path)
        least = (start + 1).to_bytes(8)
        return (block for block in read_records(self.path, self._key) if block.header >= least)
