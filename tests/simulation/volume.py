"""The small file system that holds the lane, and the neighbour that takes space on it."""

import os
import shutil
import subprocess
import tempfile
from typing import NamedTuple


class Survey(NamedTuple):
    used: int  # bytes allocated to the lane
    free: int
    files: int
    runs: list[int]  # bytes allocated to each run directory


class Volume:
    """A tmpfs. Where mounting is not allowed it is a plain directory, and has no neighbour."""

    def __init__(self, size):
        self._path = tempfile.mkdtemp(prefix="spillq-simulation-")
        self.directory = f"{self._path}/buffer"
        mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", self._path]
        self.is_real = (
            bool(shutil.which("mount")) and not subprocess.run(mount, capture_output=True).returncode
        )

    def close(self):
        if self.is_real:
            subprocess.run(["umount", "--lazy", self._path], check=True)
        shutil.rmtree(self._path)

    def _free(self):
        status = os.statvfs(self._path)
        return status.f_bavail * status.f_frsize

    def take_all_but(self, left):
        if (size := self._free() - left) > 0:
            with open(f"{self._path}/ballast", "ab") as file:
                os.posix_fallocate(file.fileno(), file.tell(), size)

    def give_back(self):
        with open(f"{self._path}/ballast", "wb"):
            pass

    def survey(self):
        """Only true while the actors are still."""
        used, runs, seen = 0, [], set()
        for folder, _, names in os.walk(self.directory):
            size = os.stat(folder).st_blocks * 512
            for name in names:
                status = os.stat(f"{folder}/{name}")
                size += 0 if status.st_ino in seen else status.st_blocks * 512
                seen.add(status.st_ino)
            used += size
            if os.path.basename(folder).startswith("v"):
                runs.append(size)
        return Survey(used, self._free(), len(seen), runs)
