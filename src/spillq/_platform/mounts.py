"""Network mounts on which a lock is not seen by other hosts."""

import os
from contextlib import suppress
from pathlib import Path

from spillq._errors import StoreError

_MOUNTS = Path("/proc/self/mountinfo")
_TYPES = {"fuse.blobfuse2", "fuse.gcsfuse", "fuse.rclone", "fuse.s3fs", "fuse.sshfs"}
_OPTIONS = {"local_lock=all", "local_lock=flock", "localflock", "nobrl", "nolock"}


def refuse_local_locks(path: Path) -> None:
    """There, two hosts would each take the other's live run for an abandoned one."""
    device, mounts = path.stat().st_dev, ""
    with suppress(OSError):
        mounts = _MOUNTS.read_text(errors="replace")
    for line in mounts.splitlines():
        if line.split(" ", 3)[2] == f"{os.major(device)}:{os.minor(device)}":
            kind, *_, options = line.partition(" - ")[2].split(" ")
            if causes := _TYPES.intersection([kind]) | _OPTIONS.intersection(options.split(",")):
                raise StoreError(
                    f"it is on a network mount whose locks other hosts do not see ({min(causes)}); "
                    "use a local directory, a mount with locking, or a Redis store"
                )
