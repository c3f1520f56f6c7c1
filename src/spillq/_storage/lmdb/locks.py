"""Directory locks, and what keeps them and LMDB's handles out of a forked child."""

import fcntl
import os
import threading
import time
import weakref

from spillq._threads import RLock

_FORK_PATIENCE = 5.0  # seconds that a fork waits for a hung disk
_PROBE_RETRIES = 200

_descriptors: set[int] = set()
_descriptors_lock = RLock()
_gates: "set[weakref.ref[ForkGate]]" = set()
_forking = threading.local()


class ForkGate:
    """Held while a file is open, so that a fork waits and the child inherits no LMDB handle."""

    def __init__(self) -> None:
        self.lock = RLock()
        self.pid = os.getpid()
        _gates.add(weakref.ref(self, _gates.discard))


class DirectoryLock:
    """An exclusive `flock` on a directory itself: it needs no space, and has no file to lose."""

    def __init__(self, path: str) -> None:
        self._path = path
        with _descriptors_lock:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            _descriptors.add(self._descriptor)
        self._pid = os.getpid()

    def acquire(self) -> bool:
        """Take the lock unless a live process has it."""
        for _ in range(_PROBE_RETRIES):
            if self._try(fcntl.LOCK_EX):
                return self.is_in_place()
            if self.is_held_elsewhere():
                return False
            time.sleep(0.001)  # an onlooker's probe is in the way
        return False

    def is_held_elsewhere(self) -> bool:
        if not self._try(fcntl.LOCK_SH):
            return True
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return False

    def is_in_place(self) -> bool:
        """Whether the path still names the directory that was opened."""
        try:
            return os.path.samestat(os.stat(self._path), os.fstat(self._descriptor))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        with _descriptors_lock:
            if self._pid == os.getpid():
                self._pid = 0
                _descriptors.discard(self._descriptor)
                # Unlock first: a child that is just starting may still have its copy open.
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
                os.close(self._descriptor)

    def _try(self, mode: int) -> bool:
        try:
            fcntl.flock(self._descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def is_locked(path: str) -> bool:
    try:
        probe = DirectoryLock(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        return probe.is_held_elsewhere()
    finally:
        probe.close()


def is_held_by_this_thread() -> bool:
    """Whether the stores' threads would have to wait for this one."""
    return bool(_descriptors_lock._is_owned() or getattr(_forking, "held", None))


def _before_fork() -> None:
    deadline = time.monotonic() + _FORK_PATIENCE
    gates = [gate for ref in _gates.copy() if (gate := ref()) and gate.pid == os.getpid()]
    locks = [*(gate.lock for gate in sorted(gates, key=id)), _descriptors_lock]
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
