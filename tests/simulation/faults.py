"""In an actor: I/O errors, and signals in the middle of the store's file-system steps."""

import errno
import os
import random

from spillq._storage.lmdb import datafile, journal

_GROWING = {"write", "pwrite", "writev", "posix_fallocate", "mkdir", "link", "open", "write_blocks"}
_CHANGING = _GROWING | {"rename", "replace", "unlink", "rmdir", "truncate", "ftruncate"}
_SYNCING = {"fsync", "fdatasync"}
_READING = {"read_blocks", "read_records"}

# Which calls fail, with what, and how often.
FAILURES = {
    "no space": (_GROWING, errno.ENOSPC, 1),
    "read-only": (_CHANGING, errno.EROFS, 1),
    "bad fsync": (_SYNCING, errno.EIO, 1),
    "bad reads": (_READING, errno.EIO, 1),
    "flaky": (_CHANGING | _SYNCING | _READING, errno.EIO, 0.2),
}


class Faults:
    def __init__(self):
        self.reset()
        for name in _CHANGING | _SYNCING | _READING:
            owner = next(it for it in (os, datafile, journal) if hasattr(it, name))
            setattr(owner, name, self._wrap(name, getattr(owner, name)))

    def reset(self):
        self._failure = self._trap = None
        self._steps_left = 0

    def fail(self, name, seed):
        self._rng = random.Random(seed)
        self._failure = FAILURES[name] if name else None

    def set_trap(self, steps, trap):
        """Call `trap` just before the change to the file system that is `steps` from now."""
        self._trap, self._steps_left = trap, steps

    def _wrap(self, name, real):
        def faulty(*arguments, **options):
            if name != "open" or arguments[1] & os.O_CREAT:
                self._step(name)
            result = real(*arguments, **options)
            if options.get("durable"):  # LMDB makes its own fsync, after the pages are written
                self._step("fdatasync")
            return result

        return faulty

    def _step(self, name):
        if self._trap and name not in _READING:
            self._steps_left -= 1
            if self._steps_left == 0:
                self._trap()
        if failure := self._failure:
            names, code, chance = failure
            if name in names and self._rng.random() < chance:
                raise OSError(code, os.strerror(code))
