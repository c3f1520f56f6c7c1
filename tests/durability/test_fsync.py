"""What is called durable has reached the medium: a power cut is played by keeping only what was synced."""

import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from spillq import RetryBuffer, StoreError
from spillq._storage.lmdb import datafile
from spillq.testing import FakeClock
from tests.durability.faults import Fault
from tests.durability.harness import SMALL, data_files, fill, recover, write_program
from tests.support import eventually


class Medium:
    """The names and bytes that were last synced, by inode."""

    def __init__(self, monkeypatch, root):
        self.root, self.synced, self.pins, self.cuts = root, {}, [], 0
        root.mkdir()
        real_fsync, real_write_blocks = os.fsync, datafile.write_blocks

        def fsync(descriptor):
            real_fsync(descriptor)
            self._record(Path(os.readlink(f"/proc/self/fd/{descriptor}")))

        def write_blocks(path, blocks, *, size, durable):
            status = real_write_blocks(path, blocks, size=size, durable=durable)
            if durable:
                self._record(Path(path))
            return status

        monkeypatch.setattr(os, "fsync", fsync)
        monkeypatch.setattr(os, "fdatasync", fsync)
        monkeypatch.setattr(datafile, "write_blocks", write_blocks)

    def _pin(self, path):
        self.pins.append(os.open(path, os.O_RDONLY))  # so that its inode is not used again
        status = os.fstat(self.pins[-1])
        return status.st_ino, stat.S_ISDIR(status.st_mode)

    def _record(self, path):
        inode, is_directory = self._pin(path)
        content = {it.name: self._pin(it) for it in path.iterdir()} if is_directory else path.read_bytes()
        self.synced[inode] = content

    def after_power_cut(self):
        self.cuts += 1
        target = self.root.with_name(f"cut-{self.cuts}")
        self._restore(dict(self.synced), target, self.root.stat().st_ino, True)
        return target

    def _restore(self, synced, path, inode, is_directory):
        if not is_directory:
            path.write_bytes(synced.get(inode, b""))
            return
        path.mkdir()
        for name, entry in synced.get(inode, {}).items():
            self._restore(synced, path / name, *entry)

    def holds(self, **settings):
        live, dead, stats = recover(self.after_power_cut() / "a" / "b", **settings)
        assert not stats.dropped_entries
        return live, dead

    def open(self, **settings):
        return RetryBuffer(self.root / "a" / "b", **{"clock": FakeClock(), **SMALL, **settings})


@pytest.fixture
def medium(monkeypatch, tmp_path):
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc")
    medium = Medium(monkeypatch, tmp_path / "root")
    yield medium
    for descriptor in medium.pins:
        os.close(descriptor)


def test_flush_and_close_survive_a_power_cut(medium):
    with medium.open() as buffer:
        fill(buffer, range(300))
        assert medium.holds() == ([], [])  # spilling alone promises nothing
        buffer.flush()
        assert medium.holds() == (list(range(300)), [])
        fill(buffer, range(300, 305))
        buffer.lease(150, None).ack()
        buffer.lease(2).dead_letter("no")
        buffer.sync()
        assert medium.holds() == (list(range(152, 305)), [150, 151])
        buffer.lease(8).ack()
        buffer.dead_letters.requeue()
    assert medium.holds() == ([*range(160, 305), 150, 151], [])


def test_writing_through_survives_a_power_cut_after_every_call(medium):
    with medium.open(sync_interval=0) as buffer:
        for number in range(4):
            fill(buffer, [number])
            assert medium.holds() == (list(range(number + 1)), [])
        for number in range(4):
            buffer.lease(1).ack()
            assert medium.holds() == (list(range(number + 1, 4)), [])


def test_the_sync_interval_ends_in_an_fsync(medium):
    clock = FakeClock()
    with medium.open(clock=clock) as buffer:
        fill(buffer, range(5))
        clock.advance(1)
        eventually(lambda: recover(medium.after_power_cut() / "a" / "b")[0] == list(range(5)))


def test_a_new_key_is_as_durable_as_its_data(medium):
    with medium.open(encryption_key_file=medium.root / "keys" / "key") as buffer:
        fill(buffer, range(3))
    cut = medium.after_power_cut()
    assert recover(cut / "a" / "b", encryption_key_file=cut / "keys" / "key")[0] == [0, 1, 2]


@pytest.mark.parametrize("call", ["flush", "sync"], ids=["LMDB", "a journal"])
def test_a_failed_fsync_is_reported_and_not_trusted_on_retry(medium, monkeypatch, call):
    with medium.open() as buffer:
        fill(buffer, range(5))
        fault = Fault(monkeypatch, (os, "fsync"))
        with pytest.raises(StoreError, match="Input/output error"):
            getattr(buffer, call)()
        (path,) = data_files(medium.root / "a" / "b")
        with open(path, "rb") as doubtful:
            fault.on = False
            assert not getattr(buffer, call)()
            assert path.stat().st_ino != os.fstat(doubtful.fileno()).st_ino
        assert medium.holds() == (list(range(5)), [])
        assert buffer.stats().store_error is None


def test_the_kernel_sees_a_sync_for_each_push_that_writes_through(tmp_path):
    if not shutil.which("strace") or subprocess.run(["strace", "true"], capture_output=True).returncode:
        pytest.skip("strace is missing, or may not trace here")
    source = """
        IMPORTS
        buffer = RetryBuffer(directory, sync_interval=0)
        for number in range(3):
            buffer.push(payload(number))
            os.write(1, b"returned")
    """
    trace = ["strace", "-fy", "-e", "trace=fsync,fdatasync,write", "-o", str(tmp_path / "trace")]
    subprocess.run([*trace, *write_program(tmp_path, source)], check=True, capture_output=True)
    *pushes, _ = (tmp_path / "trace").read_text().split('"returned"')
    assert len(pushes) == 3
    assert all(re.search(r"sync\(\d+<[^>]*\.journal>", calls) for calls in pushes)
    assert re.search(r"fsync\(\d+<[^>]*/v2-[^/>]*>", pushes[0])
