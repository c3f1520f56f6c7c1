"""The processes of test_fleet.py."""

import os
import sys
import threading
import time

from spillq import Forwarder, RetryBuffer, StoreError, Unavailable


def produce(url):
    """For each line `start end`, push those numbers, and answer once they are persisted."""
    with RetryBuffer(store=url, max_memory_bytes="64KiB") as buffer:
        for line in sys.stdin:
            for number in range(*map(int, line.split())):
                buffer.push(b"%08d" % number + os.urandom(152))
            while True:
                try:
                    buffer.sync()
                    break
                except StoreError:
                    time.sleep(0.05)
            print(buffer.stats().dropped_entries, flush=True)


def forward(url, path, hang_after="inf"):
    """Append delivered numbers to a file until the input ends, or hang with a batch in hand."""
    batches = 0

    def send(batch):
        nonlocal batches
        if (batches := batches + 1) > float(hang_after):
            print(int(batch.payloads[0][:8]), flush=True)
            threading.Event().wait()
        with open(path, "ab", buffering=0) as file:
            file.write(b"".join(payload[:8] + b"\n" for payload in batch.payloads))

    with RetryBuffer(store=url) as buffer, Forwarder(buffer, send, batch_entries=50):
        sys.stdin.read()


def hold_up(url):
    """Deliver all but one tenant's entries, which stay claimed, and wait for a signal."""

    def send(batch):
        return batch.attrs["tenant"] == "up" or Unavailable()

    forwarder = Forwarder(RetryBuffer(store=url), send)
    while not forwarder.status().delivered_entries:
        time.sleep(0.01)
    print(flush=True)
    while True:
        time.sleep(0.01)


if __name__ == "__main__":
    {"produce": produce, "forward": forward, "hold_up": hold_up}[sys.argv[1]](*sys.argv[2:])
