"""A small, real file system, and another program that fills it."""

import shutil
import subprocess
from contextlib import suppress
from itertools import count

import pytest


class Volume:
    def __init__(self, path, size, *options):
        self.path, self._options = path, ",".join([f"size={size}", *options])

    def __enter__(self):
        mount = ["mount", "-t", "tmpfs", "-o", self._options, "tmpfs", self.path]
        if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("this user may not mount a small tmpfs")
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def remount(self, option):
        subprocess.run(["mount", "-o", f"remount,{option}", self.path], check=True)

    def fill(self, leaving=0):
        with open(self.path / "ballast", "ab", buffering=0) as file:
            with suppress(OSError):
                while True:
                    file.write(bytes(1 << 20))
            file.truncate(max(file.tell() - leaving, 0))

    def use_up_inodes(self):
        with suppress(OSError):
            for number in count():
                (self.path / f"ballast{number}").touch()

    def free(self):
        for path in self.path.glob("ballast*"):
            path.unlink()
