"""The driver's hold on an actor: it starts, commands, watches through /proc, and reaps it."""

import ctypes
import json
import os
import select
import signal
import socket
import time
from contextlib import suppress

from tests.simulation.actor import Actor

PATIENCE = 30  # real seconds
_PR_SET_CHILD_SUBREAPER = 36


class Hang(Exception):
    pass


def adopt_orphans():
    """So that the driver can reap what its actors fork."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl")


def _channel():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _read(path):
    with open(path, "rb", buffering=0) as file:
        return file.read(4096)


class Process:
    def __init__(self, channel, spare_descriptors=None):
        self._channel = channel
        channel.settimeout(PATIENCE)
        self.pid = int(channel.recv(32))
        self._spare_descriptors = spare_descriptors or len(os.listdir(f"/proc/{self.pid}/fd"))
        self.life = None
        self.consumes = self.failing = self.has_failed = False

    @classmethod
    def start(cls, journal, open_buffer, others):
        ours, theirs = _channel()
        if not os.fork():
            for channel in (ours, *(other._channel for other in others)):
                channel.close()  # or actors would outlive a driver that dies
            Actor(theirs, journal, open_buffer).serve()
        theirs.close()
        return cls(ours)

    def fork(self, now, life):
        """Return the child, or None if the parent died first. Both have yet to answer."""
        ours, theirs = _channel()
        self.send(now, ["fork", life])
        with suppress(ConnectionError, ValueError):
            with theirs:
                self._channel.recv(64)
                socket.send_fds(self._channel, [b"."], [theirs.fileno()])
            return Process(ours, self._spare_descriptors)
        ours.close()
        return None

    def send(self, now, command):
        with suppress(ConnectionError):  # a trap has sprung
            self._channel.send(json.dumps([now, command]).encode())

    def has_answered(self):
        """Waits a moment. Dying is an answer."""
        if not select.select([self._channel], [], [], 0.003)[0]:
            return False
        with suppress(ConnectionError):
            self._channel.recv(64)
        return True

    def signal(self, number):
        os.kill(self.pid, number)

    def activity(self):
        """None while a thread runs. Otherwise something that changes whenever one has run."""
        switches = []
        try:
            for task in os.listdir(f"/proc/{self.pid}/task"):
                status = _read(f"/proc/{self.pid}/task/{task}/status")
                if b"State:\tS" not in status:
                    return [] if self.exit_code() is not None else None
                switches.append((task, status[status.rfind(b"\nvoluntary_ctxt") :]))
        except FileNotFoundError, ProcessLookupError:  # a thread has just ended
            return None
        return switches

    def exit_code(self):
        """None while it lives. It stays a zombie until `reap`, so its pid is never another's."""
        fields = _read(f"/proc/{self.pid}/stat").rpartition(b")")[2].split()
        state, threads, status = fields[0], int(fields[17]), int(fields[49])
        return os.waitstatus_to_exitcode(status) if state == b"Z" and threads == 1 else None

    def descriptors(self):
        """How many more it has than before it opened a buffer."""
        return len(os.listdir(f"/proc/{self.pid}/fd")) - self._spare_descriptors

    def threads(self):
        return len(os.listdir(f"/proc/{self.pid}/task")) - 1

    def reap(self):
        """Parents first: only then is a forked actor the driver's child."""
        self._channel.close()
        self.signal(signal.SIGKILL)
        os.waitpid(self.pid, 0)


def are_still(processes):
    """Whether every thread sleeps. With a fake clock, they then have nothing left to do."""
    first = [process.activity() for process in processes]
    return None not in first and first == [process.activity() for process in processes]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise Hang(f"waited {PATIENCE} s for {what}")
        time.sleep(0.0002)
