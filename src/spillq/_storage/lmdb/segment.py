"""The files of one segment that this process holds, changed in an order that a kill cannot harm."""

import mmap
import os
import struct
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from spillq._platform.files import allocated_bytes, overwrite, remove_file, sync_path, write_file
from spillq._records import NOTHING
from spillq._storage.frame import context_of, is_intact
from spillq._storage.lmdb import datafile, names
from spillq._storage.lmdb.datafile import LmdbFile
from spillq._storage.lmdb.journal import JournalFile, pack_records
from spillq._storage.lmdb.marksfile import pack_record, read_marks
from spillq._storage.lmdb.names import Label, Listing
from spillq._storage.lmdb.reservation import Reservation
from spillq._storage.protocol import Block, Fate, Marks, SegmentGone, SegmentKey, Summary, summarize

_BUSY_LABEL = 16 << 10  # its size once marks have filled a page


class SegmentFiles:
    def __init__(
        self, directory: str, key: SegmentKey, label: Label | None = None, *, journal: bool = False
    ) -> None:
        self.key = key
        self._directory = directory
        self._stem = stem = f"{directory}/{names.stem(key)}"
        self._data = JournalFile(stem + names.JOURNAL, key) if journal else LmdbFile(stem + names.DATA)
        self._label_path = f"{directory}/{label}" if label else None
        self.label = label or Label(key, Summary(key.first, key.first, NOTHING, 0, 0, 0), 0, sealed=False)
        self.unsynced = False
        self._sync_failed = False
        self.label_bytes = 0  # allocated
        self._marks_end = self._marks_room = 0  # in a label that this process wrote
        self._is_open = False  # to more blocks; never after a failure

    @classmethod
    def listed(cls, directory: str, key: SegmentKey, listing: Listing) -> SegmentFiles:
        journal = listing.data.get(key, "").endswith(names.JOURNAL)
        return cls(directory, key, listing.labels.get(key), journal=journal)

    @property
    def data_path(self) -> str:
        return self._data.path

    @property
    def is_journal(self) -> bool:
        return isinstance(self._data, JournalFile)

    @property
    def stored_bytes(self) -> int:
        return self.label.stored_bytes + self.label_bytes

    def create(self, blocks: Sequence[Block]) -> None:
        """Write a new segment. It is synced later, and never if it is drained first."""
        self.unsynced = True
        try:
            remove_file(self.data_path)
            self._wrote(self._data.create(blocks), summarize(blocks))
        except BaseException:
            with suppress(OSError):
                remove_file(self.data_path)
            raise

    def create_from(self, reservation: Reservation, blocks: Sequence[Block]) -> None:
        """It is a journal, since LMDB cannot make its file out of another."""
        reservation.turn_into(self.data_path, pack_records(blocks))
        self._seal_as(summarize(blocks))

    def _seal_as(self, summary: Summary) -> None:
        label = Label(self.key, summary, allocated_bytes(self.data_path), sealed=True)
        with suppress(OSError):  # on a full disk, the next holder reads the segment to rebuild it
            self._relabel(label)
        self.label = label

    def can_extend(self) -> bool:
        return self._is_open and not self.label.sealed and self._data.can_extend()

    def extend(self, blocks: Sequence[Block]) -> None:
        self._is_open = False
        # Unsynced commits can wreck a file in a power cut, so one that holds durable blocks gets none.
        stored_bytes = self._data.extend(blocks, durable=not self.unsynced)
        self._wrote(stored_bytes, self.label.summary + summarize(blocks))

    def _wrote(self, stored_bytes: int, summary: Summary) -> None:
        self._relabel(Label(self.key, summary, stored_bytes, False))
        self._is_open = True

    def seal(self) -> None:
        if not self.label.sealed:
            self._relabel(self.label._replace(sealed=True))

    def _relabel(self, label: Label) -> None:
        path = f"{self._directory}/{label}"
        try:
            os.rename(self._label_path or "", path)
        except FileNotFoundError:
            write_file(path)
            self._marks_room = 0
        self.label, self._label_path = label, path

    def sync(self) -> bool:
        """Make the blocks durable. Return whether the directory changed."""
        if not self.unsynced:
            return False
        failed_before, self._sync_failed = self._sync_failed, True
        with suppress(FileNotFoundError):  # the next poll reports it
            if failed_before:  # the kernel gave up on those pages, so a second fsync would prove nothing
                self._replace_file(self.data_path, Path(self.data_path).read_bytes())
            else:
                sync_path(self.data_path)
        self.unsynced = self._sync_failed = False
        return failed_before

    def _replace_file(self, path: str, data: bytes) -> None:
        draft = self._stem + names.DRAFT
        try:
            write_file(draft, data, durable=True)
            os.replace(draft, path)
        except OSError:
            remove_file(draft)
            raise

    def recover(self, limit: float) -> None:
        """Bring an open or missing label up to date with the blocks below entry `limit`."""
        summary, context = self.label.summary, context_of(self.key, b"")
        any_blocks = False
        with closing(self.read(summary.end)) as blocks:
            for header, data in blocks:
                any_blocks = True
                with suppress(struct.error):
                    found = Summary.unpack(header)
                    follows = summary.end <= found.first and found.end <= limit
                    if follows and is_intact(data, context + header):
                        summary = summary + found if summary.totals else found
        if any_blocks and not summary.totals:
            raise SegmentGone(Fate.DAMAGED, f"{self.data_path} holds no intact block")
        sync_path(self.data_path)  # its writer may have died before doing so
        self._seal_as(summary)

    def read(self, start: int) -> Generator[Block]:
        try:
            return self._data.read(start, unsynced=self.unsynced)
        except FileNotFoundError, NotADirectoryError:
            raise SegmentGone(self.fate_if_missing(), f"{self.data_path} is missing") from None

    def fate_if_missing(self) -> Fate:
        return Fate.EVICTED if os.path.exists(self._stem + names.EVICTED) else Fate.DAMAGED

    def read_marks(self) -> Marks | None:
        if not self._label_path or not (marks := read_marks(self._label_path, self.key)):
            return None
        self.label_bytes = allocated_bytes(self._label_path)
        return marks

    def mark(self, marks: Marks) -> bool:
        """Store marks durably. Return whether the directory changed."""
        record = pack_record(self.key, marks)
        start, room, self._marks_room = self._marks_end, self._marks_room, 0
        if fits := len(record) <= room - start:
            assert self._label_path
            overwrite(self._label_path, start, record, durable=True)
        else:
            path, start = self._label_path or f"{self._directory}/{self.label}", 0
            room = _BUSY_LABEL if room and 8 * len(record) < _BUSY_LABEL else mmap.PAGESIZE
            self._replace_file(path, record.ljust(room, b"\0"))
            self._label_path, self.label_bytes = path, allocated_bytes(path)
        self._marks_end, self._marks_room = start + len(record), room
        return not fits

    def rewrite(self, blocks: Sequence[Block]) -> None:
        draft, old, new = self._stem + names.DRAFT, self._data, LmdbFile(self._stem + names.DATA)
        try:
            remove_file(draft)
            status = datafile.write_blocks(draft, blocks, size=0, durable=True)
            os.replace(draft, new.path)
        finally:
            remove_file(draft)
        self._data, self.unsynced, self._is_open = new, False, False
        if old.path != new.path:
            sync_path(self._directory)
            remove_file(old.path)
        self._relabel(self.label._replace(stored_bytes=status.st_blocks * 512, sealed=True))

    def delete(self, set_aside_as: str | None = None) -> None:
        # A label alone would read as a lost segment, and data alone as one with nothing consumed.
        deleting = self._stem + names.DELETING
        self.label = self.label._replace(sealed=True)  # if this fails, a seal must not bring the label back
        if not self.is_journal:
            remove_file(self._stem + names.JOURNAL)  # left by a rewrite that failed
        try:
            os.rename(self.data_path, deleting)
        except OSError:
            deleting = self.data_path  # gone already, or the disk has no room even for a name
        if self._label_path:
            remove_file(self._label_path)
        if set_aside_as:
            with suppress(OSError):
                os.rename(deleting, set_aside_as)
        remove_file(deleting)
        if deleting == self.data_path:
            remove_file(self._stem + names.DELETING)  # left by an earlier try
        remove_file(self._stem + names.EVICTED)
