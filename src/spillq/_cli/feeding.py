"""Pushing the lines of files and pipes into a buffer."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from spillq import BufferFull, ConfigError, RetryBuffer, StoreError
from spillq._buffer import push_many_or_keep_in_memory
from spillq._cli import output
from spillq._cli.lines import LineCutter, is_regular, read_lines
from spillq._cli.output import warn
from spillq._cli.stopping import Stop
from spillq._clock import Throttle
from spillq._format.chunk import ENTRY_OVERHEAD

_LOOK = 0.02  # seconds between a blocked push's looks at signals, and at whether waiting can help
_QUIET_WAIT = 5.0  # seconds of waiting for room after which it says why
_IN_MEMORY = 1 << 20
_CATCH_UP = 0.25
_STDIN = 0


def is_at_rest(name: str) -> bool:
    """Whether an input is a regular file, and not a pipe or a terminal."""
    return is_regular(_STDIN if name == "-" else name)


def push_files(buffer: RetryBuffer[bytes], files: tuple[str, ...], stop: Stop) -> bool:
    """Return whether all the input was taken."""
    settings = buffer.settings
    longest = min(settings.max_memory_bytes - ENTRY_OVERHEAD, settings.max_disk_bytes // 4)
    if longest < 1:
        raise ConfigError(f"max_memory_bytes={settings.max_memory_bytes} holds no line; is the unit missing?")
    sizes = [os.path.getsize(name) for name in files if name != "-" and is_regular(name)]
    feeder = _Feeder(buffer, stop)
    with output.progress("Reading", sum(sizes), wanted=len(sizes) == len(files)) as advance:
        for name in files:
            shown, feeder.taken = "standard input" if name == "-" else name, 0
            try:
                with _opened(name) as descriptor:
                    for lines in read_lines(descriptor, LineCutter(shown, longest), stop):
                        feeder.push(lines, descriptor)
                        advance(sum(map(len, lines), len(lines)) if sizes else 0)
                    if stop and is_regular(descriptor):
                        raise InterruptedError("it was told to stop")
            except (OSError, BufferFull) as error:
                warn(f"input ended after line {feeder.taken:,} of {shown}: {error}")
                return False
    return True


@contextmanager
def _opened(name: str) -> Iterator[int]:
    # Without blocking, or a named pipe with no writer would keep signals waiting.
    descriptor = os.dup(_STDIN) if name == "-" else os.open(name, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class _Feeder:
    def __init__(self, buffer: RetryBuffer[bytes], stop: Stop) -> None:
        self.taken = 0
        self._buffer = buffer
        self._stop = stop
        self._blocking = buffer.settings.when_full == "block"
        self._bypassing = False  # the disk did not take the last lines
        self._throttle = Throttle()

    def push(self, lines: list[bytes], source: int) -> None:
        """Take them all, or raise BufferFull if there is to be no more waiting."""
        if not self._blocking:
            self._let_sender_catch_up(sum(map(len, lines), len(lines) * ENTRY_OVERHEAD))
        buffer, began, in_memory = self._buffer, time.monotonic(), False
        while True:
            try:
                if in_memory:
                    push_many_or_keep_in_memory(buffer, lines, _LOOK)
                else:
                    wait = None if not self._blocking else 0 if self._may_use_memory() else _LOOK
                    buffer.push_many(lines, wait=wait)
            except (BufferFull, StoreError) as error:
                self.taken += error.accepted
                lines = lines[error.accepted :]
                disk_is_useless = isinstance(error, StoreError) or (self._blocking and self._may_use_memory())
                if disk_is_useless and not in_memory:
                    in_memory = True
                    self._say_once("lines that the disk cannot take are sent from memory", error)
                elif not self._stop.time_left(source) or not self._blocking:
                    raise
                elif time.monotonic() - began > _QUIET_WAIT:
                    self._say_once("the input waits for the endpoint to take what came before", error)
            else:
                self.taken += len(lines)
                self._bypassing = in_memory
                return

    def _let_sender_catch_up(self, cost: int) -> None:
        """With no disk to spill to, a moment's wait for an endpoint that takes data is better than a drop."""
        stats = self._buffer.stats()
        while (stats.store_error or not stats.disk_available_bytes) and stats.memory_available_bytes < cost:
            consumed = stats.consumed
            time.sleep(_CATCH_UP)
            if (stats := self._buffer.stats()).consumed == consumed:
                return

    def _may_use_memory(self) -> bool:
        """With nothing left to deliver, no wait makes room. From then on, a little keeps the sender busy."""
        if self._bypassing:
            return self._buffer.stats().memory_bytes < _IN_MEMORY
        return not len(self._buffer)

    def _say_once(self, message: str, cause: Exception) -> None:
        if self._throttle.allows(message):
            warn(f"{message}, since {cause}")
