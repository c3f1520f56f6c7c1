"""One run's directory, while this process holds its lock."""

import os
from collections.abc import Callable
from contextlib import suppress

from spillq._errors import StoreError
from spillq._platform.files import allocated_bytes, remove_file, sync_path, write_file
from spillq._storage.lmdb import names
from spillq._storage.lmdb.late import late_path, read_late
from spillq._storage.lmdb.names import RunName
from spillq._storage.lmdb.runlock import RunLock
from spillq._storage.lmdb.segment import SegmentFiles
from spillq._storage.protocol import Marks, Segment, SegmentGone, SegmentKey


class HeldRun:
    def __init__(self, path: str, name: RunName, lock: RunLock) -> None:
        self.path = path
        self.name = name
        self.lock = lock
        self.segments: dict[SegmentKey, SegmentFiles] = {}
        self.released_bytes = 0  # of the segments that wait for the rest to be released
        self.names_unsynced = False

    @classmethod
    def acquire(cls, path: str, name: RunName) -> HeldRun | None:
        """Lock a run, unless it is gone or a live process has it."""
        lock = RunLock.acquire(path)
        return cls(path, name, lock) if lock else None

    def sign(self, name: str) -> None:
        """Leave an empty file for other processes to see. The run works without it."""
        with suppress(OSError):
            write_file(f"{self.path}/{name}")

    def sign_as_owner(self) -> None:
        self.sign(f"{os.getpid()}@{os.uname().nodename.replace('/', '_')}{names.OWNER}")

    def describe(self, files: SegmentFiles, marks: Marks | None = None) -> Segment:
        name, label = self.name, files.label
        kind = name.is_merged, files.is_journal
        return Segment(files.key, label.summary, files.stored_bytes, name.rank, name.key_id, marks, *kind)

    def adopt(self, set_aside: Callable[[SegmentFiles, str], None]) -> list[Segment]:
        """Finish what the last owner left half done, and describe its segments."""
        listing = names.list_run(self.path, self.name.id)
        self._unsign(listing)
        for name in listing.stale:
            remove_file(f"{self.path}/{name}")
        for key in listing.files[names.DRAFT]:
            remove_file(f"{self.path}/{names.stem(key)}{names.DRAFT}")
        known = listing.labels.keys() | listing.data.keys()
        deleted = listing.files[names.DELETING] - listing.data.keys()
        for key in deleted | (listing.files[names.EVICTED] - known):
            SegmentFiles.listed(self.path, key, listing).delete()
        for key, limit in names.with_limits(known - deleted):
            files = SegmentFiles.listed(self.path, key, listing)
            damage = ""
            if not files.label.sealed:
                try:
                    files.recover(limit)
                except SegmentGone as error:
                    damage = str(error)
            if files.label.summary.totals:
                self.segments[key] = files
            elif damage and allocated_bytes(files.data_path):
                set_aside(files, damage)
            else:
                files.delete()
        for key in sorted(listing.files[names.LATE]):
            with suppress(OSError, StoreError):  # on a full disk it waits, and the rest must drain
                self._store_late(key)
        return [self.describe(files, files.read_marks()) for files in self.segments.values()]

    def _store_late(self, key: SegmentKey) -> None:
        """Make a segment of the late blocks that reached none before the kill."""
        ends = (files.label.summary.end for files in self.segments.values() if files.key.dead == key.dead)
        stored_to = max(ends, default=0)
        if late := [it for it in read_late(self.path, key) if it[0].first >= stored_to]:
            files = SegmentFiles(self.path, key._replace(first=late[0][0].first))
            files.create([block for _, block in late])
            self.segments[files.key], self.names_unsynced = files, True
            files.seal()
            self.sync()
        remove_file(late_path(self.path, key))

    def sync(self) -> None:
        for files in self.segments.values():
            self.names_unsynced |= files.sync()
        if self.names_unsynced:
            self.sync_names()

    def sync_names(self) -> None:
        with suppress(FileNotFoundError):  # the next poll reports it
            sync_path(self.path)
        self.names_unsynced = False

    def close(self) -> None:
        """Unlock the run, and remove it if it holds nothing."""
        try:
            if self.lock.is_in_place():
                listing = names.list_run(self.path, self.name.id)
                self._unsign(listing)
                if not listing.labels and not listing.data:
                    remove_file(f"{self.path}/{names.REPORT}")
                    self.lock.unlock_file()
                    os.rmdir(self.path)
        except OSError:
            pass  # a stray file keeps the directory, which does no harm
        finally:
            self.lock.close()

    def _unsign(self, listing: names.Listing) -> None:
        for name in listing.others:
            if name not in (names.REPORT, names.UNFINISHED):
                remove_file(f"{self.path}/{name}")
