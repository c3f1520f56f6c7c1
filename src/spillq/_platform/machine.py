"""How much memory this process may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def memory_limit() -> int:
    """The machine's memory, or the tightest limit of this process's control groups if that is less."""
    import psutil

    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    try:
        memberships = (_ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if not controllers:
            mount, name = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # A parent's limit binds too, and a container sees its own group as the root.
        own = PurePosixPath(group.lstrip("/"))
        for level in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such group here, or "max"
                yield int((_ROOT / mount / level / name).read_text())
