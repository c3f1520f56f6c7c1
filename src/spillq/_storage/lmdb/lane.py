"""A lane's directory as any process sees it, holding no lock."""

import os
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from spillq._errors import StoreError
from spillq._platform.files import allocated_bytes, list_directory
from spillq._storage.lmdb import names
from spillq._storage.lmdb.marksfile import read_marks
from spillq._storage.lmdb.names import Listing, RunName
from spillq._storage.lmdb.reservation import reserved_bytes
from spillq._storage.lmdb.runlock import is_held
from spillq._storage.protocol import RunInfo, Segment

_SETTLED_NS = 2_000_000_000  # a directory's time may be this coarse, so a younger listing is not reused
_BLOCK = 4096


class RunView:
    """A run's directory at one moment. Its names are parsed, and its files measured, only on demand."""

    def __init__(self, path: str, name: RunName, directory_bytes: int) -> None:
        self.path = path
        self.name = name
        self.file_names = list_directory(path)
        self._directory_bytes = directory_bytes

    @cached_property
    def listing(self) -> Listing:
        return names.sort_names(self.file_names, self.name.id)

    @cached_property
    def used(self) -> int:
        labels, data = self.listing.labels, self.listing.data
        unlabelled = [data[key] for key in data.keys() - labels.keys()]
        used = sum(label.stored_bytes for key, label in labels.items() if key in data)
        used += sum(allocated_bytes(f"{self.path}/{name}") for name in (*unlabelled, *labels.values()))
        return used + self._directory_bytes + 2 * _BLOCK  # the report, and marks that have grown in place


class Lane:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._views: dict[str, tuple[int, RunView]] = {}

    def entries(self) -> list[str]:
        return list_directory(self.path)

    def runs(self) -> list[tuple[str, RunName]]:
        """Each run's path and name, oldest first."""
        found = sorted(filter(None, map(names.parse_run, self.entries())))
        runs = [(f"{self.path}/{name}", name) for name in found]
        for path in self._views.keys() - dict(runs).keys():
            del self._views[path]
        return runs

    def view(self, path: str, name: RunName) -> RunView:
        try:
            status = os.stat(path)
        except FileNotFoundError, NotADirectoryError:
            return RunView(path, name, 0)
        changed_at, view = self._views.get(path, (None, None))
        if view and changed_at == status.st_mtime_ns:
            return view
        settled = abs(time.time_ns() - status.st_mtime_ns) > _SETTLED_NS
        view = RunView(path, name, status.st_blocks * 512)
        if settled:
            self._views[path] = status.st_mtime_ns, view
        return view

    def views(self, without: Container[str] = ()) -> list[RunView]:
        views = []
        for path, name in self.runs():
            if path not in without:
                with suppress(OSError):  # another user's, or unreadable for now
                    views.append(self.view(path, name))
        return views

    def used(self, without: Container[str] = ()) -> int:
        """The bytes that count against the limit, but for the given runs and reservations."""
        # Reservations first: one shrinks only after its data is written, so neither is missed.
        paths = [f"{self.path}/{name}" for name in self.entries() if name.endswith(names.RESERVED)]
        used = sum(reserved_bytes(path) for path in paths if path not in without)
        for view in self.views(without):
            with suppress(OSError):
                used += view.used
        return used + sum(map(allocated_bytes, (str(self.path), *self.set_aside())))

    def set_aside(self) -> list[str]:
        """The paths of the damaged files that were set aside, oldest run first."""
        folder = self.path / names.SET_ASIDE
        with suppress(OSError):
            paths = (f"{folder}/{name}" for name in os.listdir(folder) if name.endswith(names.DATA_SUFFIXES))
            return sorted(filter(os.path.isfile, paths))
        return []

    def survey(self) -> Iterator[RunInfo]:
        for path, name in self.runs():
            try:
                yield _survey_run(path, name)
            except OSError as error:  # one run that cannot be read must not keep the lane from opening
                yield RunInfo(name.id, name.key_id, f"unknown ({error.strerror})", [], None)


def _survey_run(path: str, name: RunName) -> RunInfo:
    listing = names.list_run(path, name.id)
    holder = report = None
    if is_held(path):
        owners = (other.removesuffix(names.OWNER) for other in listing.others if other.endswith(names.OWNER))
        holder = next(owners, "a live process")
    if os.path.isfile(f"{path}/{names.REPORT}"):
        with suppress(OSError):
            report = Path(path, names.REPORT).read_bytes()
    removed = (listing.files[names.DELETING] | listing.files[names.EVICTED]) - listing.data.keys()
    segments = []
    for key, label in listing.labels.items():
        if key not in removed and names.UNFINISHED not in listing.others:
            marks = None
            with suppress(OSError, StoreError):
                marks = read_marks(f"{path}/{label}", key)
            segments.append(Segment(key, label.summary, label.stored_bytes, name.rank, name.key_id, marks))
    return RunInfo(name.id, name.key_id, holder, segments, report)
