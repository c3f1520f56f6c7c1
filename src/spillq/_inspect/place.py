"""A store as an operator names it: a directory, or a server's URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spillq._errors import ConfigError, SpillqError, StoreError
from spillq._platform.files import list_directory
from spillq._settings import PathLike, checked, is_url, parse_path, parse_store_url, redact, store_at
from spillq._storage.lmdb import names
from spillq._storage.lmdb.store import LmdbStore


class Place:
    def __init__(self, location: PathLike) -> None:
        self.directory: Path | None = None
        self.store: Any
        self._only_lane: str | None = None
        if is_url(location):
            url = checked("store", location, parse_store_url)
            self.store, self._shown = store_at(url), redact(url)
            return
        directory = checked("directory", location, parse_path)
        with self.reading(str(directory)):
            if not directory.is_dir():
                raise ConfigError(
                    f"{directory} is not a directory: give the one that the buffer was opened on"
                )
            if any(map(names.parse_run, list_directory(directory))):  # a lane's own directory
                directory, self._only_lane = directory.parent, directory.name
        self.directory, self.store, self._shown = directory, LmdbStore(directory), str(directory)

    def __str__(self) -> str:
        return self._shown

    def lanes(self, only: str | None = None) -> list[str]:
        """The names of the lanes, or just the one asked for, which must exist."""
        with self.reading():
            if self._only_lane:
                found = [self._only_lane]
            elif self.directory:
                found = [name for name in list_directory(self.directory) if _is_lane(self.directory / name)]
            else:
                found = sorted(self.store.lanes())
        if only is not None and only not in found:
            raise ConfigError(f"{self} has no lane {only!r}; it has {', '.join(map(repr, found)) or 'none'}")
        return found if only is None else [only]

    @contextmanager
    def reading(self, what: str | None = None) -> Iterator[None]:
        """Turn whatever a store raises into a StoreError."""
        try:
            yield
        except SpillqError:
            raise
        except Exception as error:
            raise StoreError(f"cannot read {what or self}: {error}") from error


def _is_lane(path: Path) -> bool:
    if not path.is_dir() or path.name == "lost+found":
        return False
    if not os.access(path, os.R_OK | os.X_OK):
        return True  # reading it says why it cannot be read
    inside = list_directory(path)
    if not inside or names.SET_ASIDE in inside:
        return True
    return any(
        names.parse_run(name) or names.is_newer_format(name) or names.parse_tally(name) is not None
        for name in inside
    )
