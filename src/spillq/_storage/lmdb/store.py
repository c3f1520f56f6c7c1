"""The store protocol over LMDB files."""

import errno
import math
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from spillq._errors import StoreError
from spillq._platform.files import allocated_bytes, free_bytes, make_directories, remove_file, write_file
from spillq._platform.locks import ForkGuard
from spillq._platform.mounts import refuse_local_locks
from spillq._records import NOTHING, Totals
from spillq._storage.lmdb import merging, names
from spillq._storage.lmdb.directory_usage import DirectoryUsage
from spillq._storage.lmdb.held_runs import HeldRuns
from spillq._storage.lmdb.lane import Lane, RunView
from spillq._storage.lmdb.late import LateFiles
from spillq._storage.lmdb.names import RunName
from spillq._storage.lmdb.reservation import Reservation
from spillq._storage.lmdb.run import HeldRun
from spillq._storage.lmdb.runlock import is_held
from spillq._storage.lmdb.segment import SegmentFiles
from spillq._storage.lmdb.tally import TallyFiles
from spillq._storage.notices import Notices
from spillq._storage.protocol import (
    Block,
    Marks,
    MergedSegment,
    News,
    RunInfo,
    Segment,
    SegmentKey,
    Summary,
    Usage,
)

_RESCAN_AFTER = 32 << 10  # bytes appended before other processes' use of the disk is measured again
_SMALL_MARKS = 16 << 10


class LmdbStore:
    """Keeps each lane in a sub-directory. With `share_limit`, all lanes count against one limit."""

    def __init__(self, directory: str | os.PathLike[str], *, share_limit: bool = False) -> None:
        self.directory = Path(os.path.abspath(directory))
        self._share_limit = share_limit

    def connect(self, lane: str) -> LmdbSession:
        return LmdbSession(self.directory / lane, share_limit=self._share_limit)

    def __repr__(self) -> str:
        return f"LmdbStore({str(self.directory)!r})"


class LmdbSession:
    shared = False
    poll_interval = 1.0

    def __init__(self, path: Path, *, share_limit: bool) -> None:
        self._lane = Lane(path)
        self._directory_usage = DirectoryUsage.of(path.parent) if share_limit else None
        self._fork_guard = ForkGuard()
        self._run_id = self._key_id = ""
        self._held = HeldRuns(self._lane)
        self._own: HeldRun | None = None
        self._growing: dict[bool, SegmentFiles] = {}
        self._failed: SegmentFiles | None = None
        self._late = LateFiles()
        self.write_late, self.remove_late = self._late.write, self._late.remove
        self._tally = TallyFiles(path)
        self.tally = self._tally.tally
        self._reservation = Reservation(path, "")
        self._limit = math.inf
        self._others_use = 0
        self._appended_since_scan = _RESCAN_AFTER
        self._notices = Notices()

    def survey(self) -> list[RunInfo]:
        return list(self._lane.survey())

    def open(self, run: str, key_id: str) -> None:
        self._run_id, self._key_id = run, key_id
        self._reservation = Reservation(self._lane.path, run)
        try:
            make_directories(self._lane.path)
            refuse_local_locks(self._lane.path)
            self._begin_own_run()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk must still drain
                raise

    def _begin_own_run(self) -> HeldRun:
        rank = max((name.rank for _, name in self._lane.runs()), default=0)
        run = None
        while not run:
            rank += 1
            run = self._held.create(RunName(rank, self._run_id, self._key_id))
        self._held.add(run, own=True)
        self._own = run
        self._late.move_to(run.path)
        return run

    def _let_go(self, run: HeldRun) -> None:
        if run is self._own:
            with suppress(OSError):
                self._remove_failed()
            self._late.move_to(None)
            self._own, self._growing, self._failed = None, {}, None
        self._appended_since_scan = _RESCAN_AFTER
        self._held.close(run)

    def append(
        self, blocks: Sequence[Block], *, dead: bool, onto: SegmentKey | None, limit: int | None = None
    ) -> Segment:
        files = self._growing.get(dead)
        is_reserved = self._uses_reservation(limit)
        if is_reserved or not (self._own and files and files.key == onto and files.can_extend()):
            return self._begin_segment(blocks, dead, limit, journal=is_reserved)
        self._count_append(blocks, limit)
        with self._fork_guard.lock, suppress(FileNotFoundError):  # if it was evicted, the next poll counts it
            files.extend(blocks)
            return self._own.describe(files)
        return self._begin_segment(blocks, dead, limit, journal=files.is_journal)

    def begin_journal(self, blocks: Sequence[Block], *, dead: bool, limit: int) -> Segment:
        return self._begin_segment(blocks, dead, limit, journal=True)

    def _uses_reservation(self, limit: int | None) -> bool:
        return limit is None and self._reservation.allocated > 0

    def _begin_segment(
        self, blocks: Sequence[Block], dead: bool, limit: int | None, *, journal: bool
    ) -> Segment:
        self._count_append(blocks, limit)
        with self._fork_guard.lock:
            run = self._own or self._begin_own_run()
            if not run.lock.is_in_place():
                raise StoreError(f"{run.path} was deleted while in use")
            run.names_unsynced = True
            if (files := self._growing.get(dead)) and files.key in run.segments:
                files.seal()
            key = SegmentKey(self._run_id, dead, Summary.unpack(blocks[0].header).first)
            self.delete(key, damaged=False)  # a lost segment's name is used again
            self._remove_failed()
            self._failed = files = SegmentFiles(run.path, key, journal=journal)
            if self._uses_reservation(limit):
                files.create_from(self._reservation, blocks)
            else:
                files.create(blocks)
            self._failed, self._growing[dead] = None, files
            self._held.add_segment(run, files)
            return run.describe(files)

    def _remove_failed(self) -> None:
        """What a failed append left would overlap the segment that has its entries now."""
        if self._failed:
            self._failed.delete()
            self._failed = None

    def _count_append(self, blocks: Sequence[Block], limit: int | None) -> None:
        # `limit` is left to the caller's check: no lock spans the lane, so a race may overshoot by a write.
        size = sum([len(block.data) + 1024 for block in blocks])
        self._appended_since_scan += size
        self._limit = limit or self._limit
        if self._directory_usage:
            self._directory_usage.count_append(size)

    def sync(self) -> None:
        with self._fork_guard.lock:
            self._tally.sync()
            for run in self._held:
                run.sync()

    def read(self, key: SegmentKey, start: int) -> Generator[Block]:
        with self._fork_guard.lock:
            yield from self._held.find(key)[1].read(start)

    def mark(self, key: SegmentKey, marks: Marks) -> None:
        with self._fork_guard.lock:
            run, files = self._held.find(key)
            run.names_unsynced |= files.mark(marks)

    def rewrite(self, key: SegmentKey, blocks: Sequence[Block]) -> int:
        with self._fork_guard.lock:
            run, files = self._held.find(key)
            run.names_unsynced = True
            files.rewrite(blocks)
            return files.stored_bytes

    def merge(self, old: Sequence[SegmentKey], run: str, new: Sequence[MergedSegment]) -> list[Segment]:
        sources = sorted({self._held.find(key)[0] for key in old}, key=lambda source: source.name)
        if sum(len(source.segments) for source in sources) != len(old):
            raise StoreError("only whole runs can be merged")
        first = sources[0].name
        if not (target := self._held.create(RunName(first.rank, run, first.key_id, is_merged=True))):
            raise StoreError("another process has removed the directory of a merge")
        try:
            with self._fork_guard.lock:
                merging.write_merged(target, sources, new)
        except BaseException:
            with suppress(OSError):
                merging.abandon(target)
            target.close()
            raise
        self._held.add(target)
        for source in sources:
            with suppress(OSError):  # whoever claims it next tries again
                merging.remove_leftover(source)
            self._let_go(source)
        marks = {segment.dead: segment.marks for segment in new}
        return [target.describe(files, marks[key.dead]) for key, files in target.segments.items()]

    def delete(self, key: SegmentKey, *, damaged: bool) -> None:
        if run := self._held.homes.get(key):
            files = run.segments[key]
            files.delete(self._set_aside_path(run, files) if damaged else None)
            run.names_unsynced = True
            self._held.forget_segment(key)
            if not run.segments and run is not self._own:
                self._hand_over(run)

    def _set_aside_path(self, run: HeldRun, files: SegmentFiles) -> str:
        folder = self._lane.path / names.SET_ASIDE
        with suppress(OSError):
            folder.mkdir(0o700, exist_ok=True)
        self._appended_since_scan = _RESCAN_AFTER
        return f"{folder}/{run.name}-{os.path.basename(files.data_path)}"

    def claim(self, *, dead: bool) -> list[Segment]:
        found: list[Segment] = []
        for path, name in self._lane.runs():
            if self._may_adopt(path, name) and not self._held.is_full:
                try:
                    with self._fork_guard.lock:
                        found += self._adopt(path, name)
                except (OSError, StoreError) as error:
                    self._notices.add(f"cannot read {path} for now, so it is left as it is: {error}")
        self._appended_since_scan = _RESCAN_AFTER
        return found

    def _may_adopt(self, path: str, name: RunName) -> bool:
        return path not in self._held.by_path and name.key_id in ("", self._key_id)

    def _adopt(self, path: str, name: RunName) -> list[Segment]:
        run = HeldRun.acquire(path, name)
        if not run:
            return []

        def set_aside(files: SegmentFiles, damage: str) -> None:
            files.delete(self._set_aside_path(run, files))
            self._notices.add(
                f"{damage}. It has no label, so its entries cannot be counted; it was set aside"
            )

        try:
            if merging.is_leftover(run):
                merging.remove_leftover(run)
            segments = run.adopt(set_aside)
        except BaseException:
            run.lock.close()
            raise
        if segments:
            self._held.add(run)
        else:
            run.close()
        return segments

    def release(self, keys: Iterable[SegmentKey]) -> None:
        """A run is held as a whole, so others can claim its segments once the last has been released."""
        for key in keys:
            if run := self._held.homes.get(key):
                files = run.segments[key]
                with suppress(OSError):  # the next holder syncs and seals one that is left open
                    files.sync()
                    files.seal()
                run.released_bytes += files.stored_bytes
                self._held.forget_segment(key)
                if not run.segments:
                    self._hand_over(run)
        if not self._own:
            with suppress(OSError):  # the next append tries again
                self._begin_own_run()

    def _hand_over(self, run: HeldRun) -> None:
        with suppress(OSError):
            run.sync()
        self._let_go(run)

    @contextmanager
    def _lanes_under_limit(self) -> Iterator[list[Lane]]:
        if not self._directory_usage:
            yield [self._lane]
            return
        self._directory_usage.outdate()
        with self._directory_usage.lanes_beside(self._lane.path.name) as others:
            yield [self._lane, *others]

    def trim(self, *, dead: bool, before_ms: int) -> Totals | None:
        self._appended_since_scan = _RESCAN_AFTER
        with self._lanes_under_limit() as lanes:
            for path in (path for lane in lanes if dead for path in lane.set_aside()):
                remove_file(path)
                return NOTHING
            views = [view for lane in lanes for view in lane.views(without=self._held.by_path)]
        candidates = []
        for view in views:
            present = view.listing.data
            labels = (it for key, it in view.listing.labels.items() if key.dead == dead and key in present)
            label = next(labels, None)
            if label and label.summary.newest_ms < before_ms and names.UNFINISHED not in view.listing.others:
                candidates.append((label.summary.newest_ms, f"{view.path}/{present[label.key]}"))
        if not candidates:
            return None
        _, path = min(candidates)
        with suppress(FileNotFoundError):
            # This tells whoever holds or adopts the run how to count the loss.
            write_file(os.path.splitext(path)[0] + names.EVICTED)
            os.unlink(path)
        return NOTHING

    def reserve(self, size: int) -> Usage:
        if size > self._reservation.size and not self._own:
            self._begin_own_run()  # or the room would have nowhere to go
        self._reservation.resize(size)
        self._appended_since_scan = _RESCAN_AFTER
        if self._directory_usage:
            self._directory_usage.outdate()
        return self.usage()

    def usage(self) -> Usage:
        if self._appended_since_scan >= _RESCAN_AFTER:
            paths = [path for run in self._held for path in (run.path, f"{run.path}/{names.REPORT}")]
            others = self._lane.used(without={*self._held.by_path, self._reservation.path})
            self._others_use, self._appended_since_scan = others + sum(map(allocated_bytes, paths)), 0
        segments = [files for run in self._held for files in run.segments.values()]
        used = self._others_use + self._late.size + sum(files.stored_bytes for files in segments)
        used += sum(run.released_bytes for run in self._held)
        # Marks are replaced by way of a copy.
        used += max((files.label_bytes for files in segments if files.label_bytes > _SMALL_MARKS), default=0)
        if self._directory_usage:
            own = used + self._reservation.size
            used += self._directory_usage.used_beside(self._lane.path.name, own, self._limit)
        return Usage(used, free_bytes(self._lane.path) + self._reservation.allocated)

    def poll(self, *, consuming: bool) -> News:
        lost = {}
        for run in self._held:
            in_place = run.lock.is_in_place()
            present = set(self._lane.view(run.path, run.name).file_names)
            for key, files in run.segments.items():
                if not in_place or os.path.basename(files.data_path) not in present:
                    lost[key] = files.fate_if_missing()
            if not in_place:
                self._let_go(run)
            elif consuming and run is self._own and names.CONSUMER not in present:
                run.sign(names.CONSUMER)
        self._appended_since_scan = _RESCAN_AFTER
        neighbours = self._lane.views(without=self._held.by_path)
        self._warn_of_unreadable(neighbours)
        return News(
            lost,
            claimable=consuming
            and any(self._may_adopt(view.path, view.name) and not is_held(view.path) for view in neighbours),
            wanted=not consuming
            and any(names.CONSUMER in view.listing.others and is_held(view.path) for view in neighbours),
            warnings=self._notices.take(),
        )

    def _warn_of_unreadable(self, neighbours: list[RunView]) -> None:
        for name in filter(names.is_newer_format, self._lane.entries()):
            self._notices.add(f"{self._lane.path}/{name} has a newer format; it is left for a newer spillq")
        for view in neighbours:
            if view.listing.labels and view.name.key_id not in ("", self._key_id):
                self._notices.add(f"{view.path} is encrypted with another key; it is left as it is")

    def publish(self, report: bytes) -> None:
        if self._own:
            with self._fork_guard.lock:
                write_file(f"{self._own.path}/{names.REPORT}", report)

    def close(self) -> None:
        for files in self._growing.values():
            if self._held.homes.get(files.key) and not files.unsynced:
                with suppress(OSError):  # sealing only saves the next open a read
                    files.seal()
        self._tally.sync()
        self._tally.release()
        self._reservation.close()
        for run in self._held:
            self._let_go(run)
