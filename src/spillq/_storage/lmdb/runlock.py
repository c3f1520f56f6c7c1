"""Holding a run, against the processes of this host and of any other.

A lock on the directory needs no space and has no file to lose, but only this host sees it. A lock on a file
is passed on by network file systems. The runs of one holder can all be hard links to one such file, so that
any number of them cost one descriptor.
"""

import os
from contextlib import suppress

from spillq._platform.files import remove_file
from spillq._platform.locks import PathLock
from spillq._storage.lmdb import names


class RunLock:
    def __init__(self, path: str, directory: PathLock, file: PathLock | None) -> None:
        self._path = path
        self._file_path = f"{path}/{names.LOCK}"
        self._directory: PathLock | None = directory
        self._file = file
        self._sharers = {self}

    @classmethod
    def acquire(cls, path: str) -> RunLock | None:
        """None if the run is gone, or a live process has it."""
        if not (directory := PathLock.on_directory(path)):
            return None
        try:
            file = _lock_file(f"{path}/{names.LOCK}")
        except OSError:
            if os.path.isfile(f"{path}/{names.LOCK}"):
                directory.close()
                raise
            return cls(path, directory, None)  # there is no room for the file, and a full disk must drain
        if not file:
            directory.close()
            return None
        return cls(path, directory, file)

    def share(self, other: RunLock) -> bool:
        """Hold this run by another's file. False if the file system does not allow that."""
        if not other._file:
            return False
        draft = self._file_path + names.DRAFT
        try:
            remove_file(draft)
            os.link(other._file_path, draft)
            os.replace(draft, self._file_path)
        except OSError:
            return False
        if self._file:
            self._file.close()
        self._file, self._sharers = other._file, other._sharers
        self._sharers.add(self)
        return True

    def unlock_directory(self) -> None:
        if self._directory:
            self._directory.close()
            self._directory = None

    def is_in_place(self) -> bool:
        return self._directory.is_in_place() if self._directory else os.path.isdir(self._path)

    def unlock_file(self) -> None:
        file, self._file = self._file, None
        self._sharers.discard(self)
        if file:
            with suppress(OSError):
                remove_file(self._file_path + names.DRAFT)
                remove_file(self._file_path)
            if not self._sharers:
                file.close()

    def close(self) -> None:
        self.unlock_file()
        self.unlock_directory()


def _lock_file(path: str) -> PathLock | None:
    while (file := PathLock.on_file(path)) and file.status().st_nlink > 1:
        try:
            os.unlink(path)  # keeping a dead holder's shared file would lock its other runs too
        finally:
            file.close()
    return file


def is_held(path: str) -> bool:
    """Whether a live process has the run."""
    return PathLock.is_held(path) or PathLock.is_held(f"{path}/{names.LOCK}")
