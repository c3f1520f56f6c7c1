"""The runs that one session holds, on a number of descriptors that does not grow with theirs."""

import os
from collections.abc import Iterator

from spillq._platform.files import make_directories, sync_path
from spillq._storage.lmdb.lane import Lane
from spillq._storage.lmdb.names import RunName
from spillq._storage.lmdb.run import HeldRun
from spillq._storage.lmdb.segment import SegmentFiles
from spillq._storage.protocol import Fate, SegmentGone, SegmentKey

_FEW_DIRECTORY_LOCKS = 4  # these are kept, since they hold even if a cleaner deletes the lock file
_MOST_DIRECTORY_LOCKS = 32  # where the lock file cannot be shared, further runs wait for their turn


class HeldRuns:
    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self.by_path: dict[str, HeldRun] = {}
        self.homes: dict[SegmentKey, HeldRun] = {}  # a process that hands its run over begins another
        self._directory_locks: set[HeldRun] = set()

    def __iter__(self) -> Iterator[HeldRun]:
        return iter(list(self.by_path.values()))

    @property
    def is_full(self) -> bool:
        return len(self._directory_locks) >= _MOST_DIRECTORY_LOCKS

    def create(self, name: RunName) -> HeldRun | None:
        """None if another process has taken the new, empty directory for an abandoned one."""
        make_directories(self._lane.path)
        path = f"{self._lane.path}/{name}"
        os.mkdir(path, 0o700)
        sync_path(self._lane.path)
        return HeldRun.acquire(path, name)

    def add(self, run: HeldRun, *, own: bool = False) -> None:
        latest = next(reversed(self.by_path.values()), None)
        is_shared = latest and run.lock.share(latest.lock)
        if is_shared and not own and len(self._directory_locks) >= _FEW_DIRECTORY_LOCKS:
            run.lock.unlock_directory()
        else:
            self._directory_locks.add(run)
        self.by_path[run.path] = run
        self.homes.update(dict.fromkeys(run.segments, run))
        run.sign_as_owner()

    def add_segment(self, run: HeldRun, files: SegmentFiles) -> None:
        run.segments[files.key], self.homes[files.key] = files, run

    def find(self, key: SegmentKey) -> tuple[HeldRun, SegmentFiles]:
        if not (run := self.homes.get(key)):
            raise SegmentGone(Fate.DAMAGED, f"the directory of run {key.run} was deleted")
        return run, run.segments[key]

    def forget_segment(self, key: SegmentKey) -> None:
        del self.homes.pop(key).segments[key]

    def close(self, run: HeldRun) -> None:
        del self.by_path[run.path]
        self._directory_locks.discard(run)
        for key in run.segments:
            del self.homes[key]
        run.close()
