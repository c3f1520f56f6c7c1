"""SIGTERM, SIGHUP and Ctrl-C as a request to stop, which a wait for input also sees."""

import math
import os
import select
import signal
import stat
import time
from typing import Any, Self

_LONGEST_WAIT = 3600.0  # seconds; select takes no infinity


class Stop:
    """The handlers only note the signal, so that it never lands in the middle of a push or a close."""

    def __init__(self, grace: float = 0.0) -> None:
        self.requests = 0
        self._grace = grace
        self._grace_ends = math.inf

    def __enter__(self) -> Self:
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)
        # Written on whichever thread the signal lands on, while the main one may be asleep in select.
        self._earlier_wakeup = signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        self._earlier = {
            number: signal.signal(number, self._note)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # nohup
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._earlier_wakeup)
        os.close(self._read_end)
        os.close(self._write_end)

    def _note(self, *_: Any) -> None:
        self.requests += 1
        self._grace_ends = time.monotonic() + (self._grace if self.requests == 1 else 0)

    def __bool__(self) -> bool:
        return self.requests > 0

    def time_left(self, descriptor: int) -> float:
        """How much longer to read an input. A pipe's writer may be stopping too, and have more to say."""
        if not self:
            return math.inf
        mode = os.fstat(descriptor).st_mode
        has_writer = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        return max(self._grace_ends - time.monotonic(), 0) if has_writer else 0

    def wait_for(self, descriptor: int) -> bool:
        """Wait until there is input, or no time is left. Return whether there is input."""
        while True:
            left = self.time_left(descriptor)
            ready = select.select([descriptor, self._read_end], [], [], min(left, _LONGEST_WAIT))[0]
            if self._read_end in ready:
                os.read(self._read_end, 64)
            if descriptor in ready or not left:
                return descriptor in ready
