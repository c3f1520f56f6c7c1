"""File locks, and what keeps them and LMDB's handles out of a forked child."""

import fcntl
import os
import threading
import time
import weakref
from contextlib import closing, suppress

from spillq._platform.files import LEADS_NOWHERE
from spillq._platform.threads import RLock

_FORK_PATIENCE = 5.0  # seconds that a fork waits for a hung disk
_PROBE_RETRIES = 200

_descriptors: set[int] = set()
_descriptors_lock = RLock()
_guards: set[weakref.ref[ForkGuard]] = set()
_forking = threading.local()


class ForkGuard:
    """Held while a file is open, so that a fork waits and the child inherits no LMDB handle."""

    def __init__(self) -> None:
        self.lock = RLock()
        self.pid = os.getpid()
        _guards.add(weakref.ref(self, _guards.discard))


class PathLock:
    """An exclusive `flock`, which the end of its process frees."""

    def __init__(self, path: str, flags: int) -> None:
        self._path = path
        with _descriptors_lock:
            self.descriptor = os.open(path, flags | os.O_NONBLOCK, 0o600)
            _descriptors.add(self.descriptor)
        self._pid = os.getpid()

    @classmethod
    def on_directory(cls, path: str) -> PathLock | None:
        """None if it is gone, or a live process has it."""
        return cls._take(path, os.O_RDONLY | os.O_DIRECTORY)

    @classmethod
    def on_file(cls, path: str, *, create: bool = True) -> PathLock | None:
        """The same for a file. NFS locks only what is open for writing."""
        return cls._take(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0))

    @classmethod
    def _take(cls, path: str, flags: int) -> PathLock | None:
        try:
            lock = cls(path, flags)
        except FileNotFoundError, NotADirectoryError:
            return None
        try:
            if lock._acquire():
                return lock
        except BaseException:
            lock.close()
            raise
        lock.close()
        return None

    @classmethod
    def is_held(cls, path: str) -> bool:
        try:
            probe = cls(path, os.O_RDONLY)
        except OSError as error:
            if error.errno not in LEADS_NOWHERE:
                raise
            return False
        try:
            return probe._is_held_elsewhere()
        finally:
            probe.close()

    def _acquire(self) -> bool:
        for _ in range(_PROBE_RETRIES):
            if self._try(fcntl.LOCK_EX):
                return self.is_in_place()
            if self._is_held_elsewhere():
                return False
            time.sleep(0.001)  # an onlooker's probe is in the way
        return False

    def _is_held_elsewhere(self) -> bool:
        if not self._try(fcntl.LOCK_SH):
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def status(self) -> os.stat_result:
        return os.fstat(self.descriptor)

    def is_in_place(self) -> bool:
        """Whether the path still names what was opened."""
        try:
            return os.path.samestat(os.stat(self._path), self.status())
        except FileNotFoundError, NotADirectoryError:
            return False

    def close(self) -> None:
        with _descriptors_lock:
            if self._pid == os.getpid():
                self._pid = 0
                _descriptors.discard(self.descriptor)
                with suppress(OSError):  # first, since a child that is just starting may have its copy open
                    fcntl.flock(self.descriptor, fcntl.LOCK_UN)
                os.close(self.descriptor)

    def _try(self, mode: int) -> bool:
        try:
            fcntl.flock(self.descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


class SharedLock:
    """A shared `flock` on a file, which is made if need be. Unlike a PathLock, a forked child keeps it."""

    def __init__(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False
        fcntl.flock(descriptor, fcntl.LOCK_SH)

    @staticmethod
    def is_held(path: str) -> bool:
        with closing(PathLock(path, os.O_RDWR)) as probe:
            return not probe._try(fcntl.LOCK_EX)

    def close(self) -> None:
        self._close()


def is_held_by_this_thread() -> bool:
    """Whether the stores' threads would have to wait for this one."""
    return bool(_descriptors_lock._is_owned() or getattr(_forking, "held", None))


def _before_fork() -> None:
    deadline = time.monotonic() + _FORK_PATIENCE
    guards = [guard for ref in _guards.copy() if (guard := ref()) and guard.pid == os.getpid()]
    locks = [*(guard.lock for guard in sorted(guards, key=id)), _descriptors_lock]
    _forking.held = [lock for lock in locks if lock.acquire(timeout=max(deadline - time.monotonic(), 0.1))]


def _after_fork_in_parent() -> None:
    for lock in _forking.__dict__.pop("held", ()):
        lock.release()


def _after_fork_in_child() -> None:
    global _descriptors_lock
    _descriptors_lock = RLock()
    _forking.held = ()
    while _descriptors:
        os.close(_descriptors.pop())  # closing a copy leaves the parent's lock in force


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
