"""Private, durable files and directories."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path

LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def make_directories(path: Path) -> None:
    """Create a directory and its parents, durably. `os.makedirs` would leave the parents open to all."""
    if path.is_dir():
        return
    make_directories(path.parent)
    path.mkdir(0o700, exist_ok=True)
    sync_path(path.parent)


def sync_path(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: str, data: bytes = b"", *, durable: bool = False, append: bool = False) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | (os.O_APPEND if append else 0)
    descriptor = os.open(path, flags, 0o600)
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        if data and not append:
            os.ftruncate(descriptor, len(data))  # after writing: O_TRUNC makes ext4 flush at close
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def overwrite(path: str, offset: int, data: bytes, *, durable: bool = False) -> None:
    """Write into a file that exists. Where it does not grow, the sync has only these bytes to store."""
    descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    try:
        while (written := os.pwrite(descriptor, data, offset)) < len(data):
            data, offset = data[written:], offset + written
        if durable:
            getattr(os, "fdatasync", os.fsync)(descriptor)  # macOS has none
    finally:
        os.close(descriptor)


def remove_file(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError, NotADirectoryError:
        pass
    except OSError:
        if not os.path.isdir(path):
            raise
        with suppress(OSError):  # damage, or a stray that is left alone if it holds anything
            os.rmdir(path)


def status_of(path: str | Path) -> os.stat_result | None:
    """None if the name leads nowhere. Any other error may pass, and is raised."""
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno in LEADS_NOWHERE:
            return None
        raise


def allocated_bytes(path: str | Path) -> int:
    """What the file system has allocated to a file; 0 if it is gone."""
    status = status_of(path)
    return status.st_blocks * 512 if status else 0


def free_bytes(path: Path) -> int:
    """On the volume where a directory is, or would be."""
    return shutil.disk_usage(next(it for it in (path, *path.parents) if it.exists())).free


def list_directory(path: str | Path) -> list[str]:
    """The names in order; none if the directory is gone."""
    try:
        return sorted(os.listdir(path))
    except FileNotFoundError, NotADirectoryError:
        return []
