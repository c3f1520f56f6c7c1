"""Plain files of blocks, for entries whose segment is late. They outlive a kill, and are never synced."""

import os
from collections.abc import Sequence
from contextlib import suppress

from spillq._platform.files import remove_file, write_file
from spillq._platform.threads import real_lock
from spillq._storage.lmdb import names
from spillq._storage.lmdb.journal import pack_records, read_records
from spillq._storage.protocol import Block, SegmentKey, Summary


def late_path(directory: str, key: SegmentKey) -> str:
    return f"{directory}/{names.stem(key)}{names.LATE}"


class LateFiles:
    """The late files of a session's own run. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = real_lock()
        self._directory: str | None = None
        self._sizes: dict[SegmentKey, int] = {}

    @property
    def size(self) -> int:
        return sum(list(self._sizes.values()))

    def write(self, key: SegmentKey, blocks: Sequence[Block]) -> None:
        data = pack_records(blocks)
        with self._lock:
            if self._directory:
                self._sizes[key] = len(data)
                write_file(late_path(self._directory, key), data, append=True)

    def remove(self, key: SegmentKey) -> None:
        with self._lock:
            if self._directory:
                remove_file(late_path(self._directory, key))
            self._sizes.pop(key, None)

    def move_to(self, directory: str | None) -> None:
        """Leave nothing behind for the next holder of the old directory."""
        with self._lock:
            while self._directory and self._sizes:
                with suppress(OSError):
                    remove_file(late_path(self._directory, self._sizes.popitem()[0]))
            self._directory = directory


def read_late(directory: str, key: SegmentKey) -> list[tuple[Summary, Block]]:
    """The intact blocks of one file. The kill may have come in the middle of writing it."""
    blocks = read_records(path, key) if os.path.isfile(path := late_path(directory, key)) else ()
    return [(Summary.unpack(block.header), block) for block in blocks]
