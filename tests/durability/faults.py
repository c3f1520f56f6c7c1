"""Ways to make the file system fail, and to damage files."""

import errno
import os
import random

import lmdb

from spillq._storage.lmdb import datafile, journal
from tests.durability.harness import die

PAGE = os.sysconf("SC_PAGE_SIZE")
BLOCK_WRITES = (datafile, "write_blocks"), (journal, "overwrite")  # to an LMDB file, and to a journal

_pwrite = os.pwrite


def kill_at_step(step):
    """In a child: die just before the change to the file system that has this number. Return the counter."""
    seen = [0]

    def is_due():
        seen[0] += 1
        return seen[0] == step

    def guard(real):
        def guarded(*arguments, **options):
            if is_due():
                die()
            return real(*arguments, **options)

        return guarded

    for name in ("rename", "replace", "unlink", "mkdir", "rmdir", "write", "pwrite", "ftruncate", "link"):
        setattr(os, name, guard(getattr(os, name)))
    real_open, guarded_open, real_write_blocks = os.open, guard(os.open), datafile.write_blocks
    os.open = lambda path, flags, *rest: (guarded_open if flags & os.O_CREAT else real_open)(
        path, flags, *rest
    )

    def write_blocks(path, blocks, **options):
        """LMDB's own steps: an empty file, its two header pages, the data pages, then the commit."""
        if not os.path.exists(path):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            guard(lmdb.open)(path, subdir=False, lock=False, sync=False).close()
        with open(path, "r+b", buffering=0) as file:
            header = file.read(2 * PAGE)
            if is_due():
                die()
            status = real_write_blocks(path, blocks, **options)
            if is_due():
                _pwrite(file.fileno(), header, 0)
                die()
        return status

    datafile.write_blocks = write_blocks
    return seen


class Fault:
    """Makes functions fail, or do something else first, while it is `on`."""

    def __init__(self, monkeypatch, *targets, code=errno.EIO, instead=None):
        self.on, self.hits = True, 0
        self._code, self._instead = code, instead
        for owner, name in targets:
            monkeypatch.setattr(owner, name, self._wrap(getattr(owner, name)))

    def _wrap(self, real):
        def faulty(*arguments, **options):
            if self.on:
                self.hits += 1
                if not self._instead:
                    raise OSError(self._code, os.strerror(self._code))
                self._instead()
            return real(*arguments, **options)

        return faulty


def _overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset)


def _page(rng, size):
    return rng.randrange(0, size, PAGE)


def _replace_with(make):
    def damage(path, rng, size):
        path.unlink()
        make(path)

    return damage


DAMAGE = {
    "emptied": lambda path, rng, size: os.truncate(path, 0),
    "cut to a tenth": lambda path, rng, size: os.truncate(path, size // 10),
    "cut to half": lambda path, rng, size: os.truncate(path, size // 2),
    "cut by a page": lambda path, rng, size: os.truncate(path, max(size - PAGE, 0)),
    "cut anywhere": lambda path, rng, size: os.truncate(path, rng.randrange(size)),
    "zeroed": lambda path, rng, size: _overwrite(path, 0, bytes(size)),
    "page zeroed": lambda path, rng, size: _overwrite(path, _page(rng, size), bytes(PAGE)),
    "garbage": lambda path, rng, size: _overwrite(path, 0, rng.randbytes(size)),
    "garbage header": lambda path, rng, size: _overwrite(path, 0, rng.randbytes(2 * PAGE)),
    "garbage body": lambda path, rng, size: _overwrite(path, 2 * PAGE, rng.randbytes(size)),
    "garbage page": lambda path, rng, size: _overwrite(path, _page(rng, size), rng.randbytes(PAGE)),
    "garbage appended": lambda path, rng, size: _overwrite(path, size, rng.randbytes(5000)),
    "page misplaced": lambda path, rng, size: _overwrite(
        path, _page(rng, size), path.read_bytes()[_page(rng, size) :][:PAGE]
    ),
    "bit flipped": lambda path, rng, size: flip(path, rng.randrange(size), rng.randrange(8)),
    "page header bit flipped": lambda path, rng, size: flip(
        path, min(_page(rng, size) + rng.randrange(48), size - 1), rng.randrange(8)
    ),
    "file header bit flipped": lambda path, rng, size: flip(
        path, min(rng.choice((0, PAGE)) + rng.randrange(160), size - 1), rng.randrange(8)
    ),
    "missing": lambda path, rng, size: path.unlink(),
    "now a directory": _replace_with(os.mkdir),
    "now a pipe": _replace_with(os.mkfifo),
    "now a dangling link": _replace_with(lambda path: os.symlink("nowhere", path)),
    "now a looping link": _replace_with(lambda path: os.symlink(path.name, path)),
}


def damage(path, kind, rng=None):
    DAMAGE[kind](path, rng or random.Random(kind), path.stat().st_size)
