"""Helpers shared by the tests."""

import os
import random
import socket
import time
from pathlib import Path


def assert_balanced(buffer):
    """Check that the books balance and that no gauge is negative. Return the stats."""
    stats = buffer.stats()
    places = (
        stats.consumed,
        stats.handed_over,
        stats.memory_entries,
        stats.disk_entries,
        stats.leased_entries,
        stats.dead_entries,
        stats.dropped_entries,
    )
    assert stats.recovered + stats.pushed == sum(places), stats
    assert min(*places, stats.memory_bytes, stats.disk_bytes, stats.dead_bytes) >= 0, stats
    assert stats.dropped_entries == sum(totals.entries for totals in stats.dropped.values())
    return stats


def eventually(condition, timeout=20.0):
    """Wait for another thread or process to make `condition()` true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
    return value


def free_port():
    """A port for another program to listen on. For a minute, the kernel gives it to nobody who asks for any.

    That is because a connection to it is left in TIME_WAIT, which a server overrides with SO_REUSEADDR.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def allocated_bytes(directory):
    total = 0
    for folder, _, files in os.walk(directory):
        for path in (folder, *(Path(folder, name) for name in files)):
            try:
                total += os.stat(path).st_blocks * 512
            except FileNotFoundError:
                continue
    return total


def noise(number, size):
    """An incompressible payload that says which one it is."""
    return b"%08d" % number + random.Random(number).randbytes(size - 8)


def number_of(payload):
    return int(payload[:8])


def drain(buffer, order="oldest_first"):
    payloads = []
    while batch := buffer.pop_many(1000, order):
        payloads += batch
    return payloads
