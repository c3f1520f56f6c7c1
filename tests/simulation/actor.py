"""A process that does as the driver says, through the public API, and notes each call in the journal."""

import gc
import itertools
import json
import logging
import os
import signal
import socket
import sys
import threading
import traceback
import warnings
from contextlib import contextmanager

from spillq import BufferClosed, BufferFull, StoreError
from spillq.testing import FakeClock
from tests.simulation.faults import Faults
from tests.simulation.scenario import number_of, payload

NUDGE = 0.25  # seconds that pass for a waiting call at each SIGUSR1


class Actor:
    def __init__(self, channel, journal, open_buffer):
        self._channel, self._journal, self._open_buffer = channel, journal, open_buffer
        self._clock, self._faults, self._calls = FakeClock(), Faults(), itertools.count()
        self._life = self._buffer = None
        self._leases, self._threaded = [], False

    def serve(self):
        """Never returns: the code above it on the stack is the driver's."""
        try:
            logging.disable()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGUSR1, lambda *_: self._clock.advance(NUDGE))
            self._channel.send(b"%d" % os.getpid())
            while message := self._channel.recv(1 << 16):
                now, command = json.loads(message)
                self._clock.advance_to(now)
                self._do(*command)
                self._channel.send(b"done")
        except ConnectionError:
            pass  # the driver has gone
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _do(self, name, *arguments):
        getattr(self, name)(*arguments)

    def _note(self, kind, **details):
        self._journal.note(self._life, kind, **details)

    @contextmanager
    def _call(self, op, numbers=(), **details):
        """Note a call before it begins, so that a kill leaves word of it, and then how it ended."""
        call = {"call": next(self._calls), "op": op, "numbers": numbers, **details}
        self._note("begin", **call, threaded=self._threaded)
        result = {"error": None}
        try:
            yield result
        except Exception as error:
            result |= {"error": _public_name(error), "message": str(error)[:200]}
            result["accepted"] = getattr(error, "accepted", 0)
        self._note("end", **call, **result)

    def _on_drop(self, drop):
        totals = {"entries": drop.entries, "bytes": drop.bytes, "ids": [lost.id for lost in drop.lost]}
        self._note("drop", reason=drop.reason.value, dead=drop.dead_letters, **totals)

    # The process

    def open(self, life):
        self._life, self._leases = life, []
        with self._call("open"):
            self._buffer = self._open_buffer(clock=self._clock, on_drop=self._on_drop)

    def close(self):
        with self._call("close") as result:
            self._buffer.close()
            stats = self._buffer.stats()
            result |= {"dropped": stats.dropped_entries, "consumed": stats.consumed}
        self._buffer = None

    def fork(self, life):
        self._channel.send(b"send the child's channel")
        (descriptor,) = socket.recv_fds(self._channel, 1, 1)[1]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if os.fork():
                os.close(descriptor)
                return
        self._channel.close()
        self._channel, self._life, self._leases = socket.socket(fileno=descriptor), life, []
        self._faults.reset()
        self._channel.send(b"%d" % os.getpid())

    def wait(self):
        """Only the time passes."""

    def in_turn(self, *commands):
        for command in commands:
            self._do(*command)

    def in_threads(self, first, *others):
        threads = [threading.Thread(target=self._do, args=command) for command in others]
        self._threaded = True
        for thread in threads:
            thread.start()
        self._do(*first)
        for thread in threads:
            thread.join()
        self._threaded = False

    def break_disk(self, failure, seed):
        self._note("disk", failure=failure)
        self._faults.fail(failure, seed)

    def signal_now(self, name):
        self._note("signal", name=name, busy=True)
        os.kill(os.getpid(), signal.Signals[name])

    def signal_at_step(self, name, steps):
        self._faults.set_trap(steps, lambda: self.signal_now(name))

    def weigh(self):
        gc.collect()
        self._note("weight", blocks=sys.getallocatedblocks())

    # Producing

    def push(self, op, first, sizes, attrs):
        """Stops at the first refusal, as a producer would."""
        for number, size in enumerate(sizes, first):
            with self._call(op, [number], sizes=[size]) as result:
                result["ids"] = [getattr(self._buffer, op)(payload(number, size), attrs=attrs).id]
            if result["error"] or not result["ids"][0]:
                break

    def push_many(self, first, sizes, attrs):
        numbers = list(range(first, first + len(sizes)))
        with self._call("push_many", numbers, sizes=sizes) as result:
            result["ids"] = list(
                self._buffer.push_many(list(map(payload, numbers, sizes, strict=True)), attrs=attrs).ids
            )

    def sync(self):
        with self._call("sync"):
            self._buffer.sync()

    def flush(self):
        with self._call("flush"):
            self._buffer.flush()

    # Consuming

    def pop(self, count, order):
        with self._call("pop", most=count) as result:
            got = self._buffer.pop_many(count, order) if count > 1 else [self._buffer.pop(order)]
            result["got"] = [number_of(data) for data in got if data is not None]

    def lease(self, count, order, expires_after, way):
        """Settle it in this way at once; with none, keep it for a later step."""
        lease = None
        with self._call("lease") as result:
            lease = self._buffer.lease(count, None, order=order, expires_after=expires_after)
            result["seen"] = _describe(lease.entries)
        if lease and way:
            self._settle(lease, lease.entries, way, expires_after)
        elif lease:
            self._leases.append((lease, list(lease.entries), expires_after))
        return bool(lease)

    def settle(self, way, in_part):
        """Settle the oldest lease that was kept, or every other entry of it."""
        try:
            lease, entries, expires_after = self._leases.pop(0)
        except IndexError:
            return
        self._settle(lease, entries[::2] if in_part else entries, way, expires_after)
        if in_part and entries[1::2]:
            self._leases.append((lease, entries[1::2], expires_after))

    def _settle(self, lease, entries, way, expires_after):
        op = "release" if way == "discard" else way
        arguments = {"fail": ("busy", 1), "dead_letter": ("refused",)}.get(op, ())
        numbers = [number_of(entry.payload) for entry in entries]
        with self._call(op, numbers, may_expire=expires_after is not None) as result:
            result["count"] = getattr(lease, op)(*arguments, entries=entries)
        if way == "discard":
            with self._call("discard", numbers[:1]):
                self._buffer.discard(entries[0].id)

    def list_dead(self, op="list_dead"):
        letters = []
        with self._call(op) as result:
            letters = list(self._buffer.dead_letters)
            result["seen"] = _describe(letters)
        return letters

    def requeue(self, most):
        if letters := self.list_dead()[:most]:
            with self._call("requeue", [number_of(letter.payload) for letter in letters]) as result:
                result["count"] = self._buffer.dead_letters.requeue(letters)

    def drain(self):
        while self.lease(500, "oldest_first", None, "ack"):
            pass


def _public_name(error):
    public = (BufferClosed, BufferFull, StoreError)
    return next((kind for kind in public if isinstance(error, kind)), type(error)).__name__


def _describe(entries):
    return [(number_of(entry.payload), entry.id) for entry in entries]
