"""Plain files of blocks, for entries whose segment is late. They outlive a kill, and are never synced."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from spillq._platform.files import remove_file, write_file
from spillq._platform.threads import real_lock
from spillq._storage.frame import context_of, is_intact
from spillq._storage.lmdb import names
from spillq._storage.protocol import Block, SegmentKey, Summary

_decoder = msgspec.msgpack.Decoder(list[tuple[bytes, bytes]])


def journal_path(directory: str, key: SegmentKey) -> str:
    return f"{directory}/{names.stem(key)}{names.JOURNAL}"


class Journal:
    """The journal files of a session's own run. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = real_lock()
        self._directory: str | None = None
        self._sizes: dict[SegmentKey, int] = {}

    @property
    def size(self) -> int:
        return sum(list(self._sizes.values()))

    def write(self, key: SegmentKey, blocks: Sequence[Block]) -> None:
        data = msgspec.msgpack.encode(blocks)
        with self._lock:
            if self._directory:
                self._sizes[key] = len(data)
                write_file(journal_path(self._directory, key), data, append=True)

    def remove(self, key: SegmentKey) -> None:
        with self._lock:
            if self._directory:
                remove_file(journal_path(self._directory, key))
            self._sizes.pop(key, None)

    def move_to(self, directory: str | None) -> None:
        """Leave nothing behind for the next holder of the old directory."""
        with self._lock:
            while self._directory and self._sizes:
                with suppress(OSError):
                    remove_file(journal_path(self._directory, self._sizes.popitem()[0]))
            self._directory = directory


def read_journal(directory: str, key: SegmentKey) -> list[tuple[Summary, Block]]:
    """The intact blocks of one file. The kill may have come in the middle of writing it."""
    path, blocks = Path(journal_path(directory, key)), []
    with suppress(msgspec.DecodeError, struct.error):
        for header, data in _decoder.decode(path.read_bytes() if path.is_file() else b""):
            if is_intact(data, context_of(key, header)):
                blocks.append((Summary.unpack(header), Block(header, data)))
    return blocks
