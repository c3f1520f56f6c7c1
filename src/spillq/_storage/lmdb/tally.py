"""A lane's untold losses, as empty files whose names have the counts, so that a full disk takes them.

A file belongs to the session that has it locked. Whoever writes one folds all free ones into it, so their
number follows that of the live processes.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from spillq._errors import StoreError
from spillq._platform.files import list_directory, remove_file, sync_path
from spillq._platform.locks import PathLock
from spillq._records import NOTHING, Totals, new_run_id
from spillq._storage.lmdb import names

_TRIES = 8


class _File(NamedTuple):
    path: str
    totals: Totals
    lock: PathLock


class TallyFiles:
    def __init__(self, lane: Path) -> None:
        self._lane = lane
        self._own: _File | None = None
        self._balance = NOTHING
        self._unsynced = False

    def tally(self, balance: Totals, *, keep: bool) -> Totals:
        own = self._own
        total = balance - self._balance + (own.totals if own else NOTHING)
        with ExitStack() as locks:
            free = self._lock_free(locks)
            total = sum((file.totals for file in free), total)
            if total != (own.totals if own else NOTHING):
                self._replace_own(total)
            self._balance = balance
            for file in free:  # last, so that a kill repeats a count and never loses one
                self._unsynced = True
                with suppress(OSError):
                    remove_file(file.path)
        if not keep:
            self.release()
        return self._own.totals if self._own else NOTHING

    def _lock_free(self, locks: ExitStack) -> list[_File]:
        free = []
        for name in list_directory(self._lane):
            path, totals = f"{self._lane}/{name}", names.parse_tally(name)
            if totals is not None and not (self._own and self._own.path == path):
                with suppress(OSError):  # another user's
                    if lock := PathLock.on_file(path, create=False):
                        locks.callback(lock.close)
                        free.append(_File(path, totals, lock))
        return free

    def _replace_own(self, total: Totals) -> None:
        self._unsynced = True
        if self._own and (not total or not os.path.exists(self._own.path)):
            remove_file(self._own.path)
            self.release()
        if total:
            own = self._own = self._own or self._create()
            os.rename(own.path, path := self._path_for(total))
            self._own = _File(path, total, own.lock)

    def _create(self) -> _File:
        """It counts nothing yet, since another process may take it before it is locked."""
        for _ in range(_TRIES):
            if lock := PathLock.on_file(path := self._path_for(NOTHING)):
                return _File(path, NOTHING, lock)
        raise StoreError(f"cannot make a file in {self._lane}")

    def _path_for(self, totals: Totals) -> str:
        return f"{self._lane}/{names.tally(new_run_id(), totals)}"

    def sync(self) -> None:
        if self._unsynced:
            with suppress(OSError):
                sync_path(self._lane)
                self._unsynced = False

    def release(self) -> None:
        if self._own:
            self._own.lock.close()
            self._own = None
