"""Bytes from a file or a pipe, cut into lines in bulk."""

import os
import stat
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator

from spillq._cli.output import warn
from spillq._cli.stopping import Stop
from spillq._units import KIB, MIB, format_size

_READ = 256 * KIB
_PIPE_CAPACITY = MIB


class LineCutter:
    """Takes off line endings (LF or CRLF) and a leading UTF-8 mark. Every other byte stays as it is."""

    def __init__(self, name: str, longest: int) -> None:
        self._name = name
        self._longest = longest
        self._rest = bytearray()
        self._started = self._warned = False

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes."""
        end = data.rfind(b"\n") + 1
        if not end:
            self._rest += data
            # One byte more, which may be the CR of a line that just fits.
            whole = max(len(self._rest) - 2, 0) // self._longest * self._longest
            if not whole:
                return []
            self._warn_of_cut()
            head = self._opening(bytes(self._rest[:whole]))
            del self._rest[:whole]
            return self._within_limit([head])
        text = self._opening(bytes(self._rest) + data[:end])
        self._rest = bytearray(data[end:])
        lines = (text.replace(b"\r\n", b"\n") if b"\r" in text else text).split(b"\n")
        lines.pop()
        return self._within_limit(lines) if len(text) > self._longest else lines

    def finish(self) -> list[bytes]:
        """The last line, if it had no ending."""
        rest, self._rest = self._opening(bytes(self._rest)), bytearray()
        return self._within_limit([rest]) if rest else []

    def _opening(self, text: bytes) -> bytes:
        if self._started:
            return text
        self._started = True
        if text.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) and b"\0" in text[:4]:
            warn(f"{self._name} looks like UTF-16, and its bytes are taken as they are; convert it to UTF-8")
        return text.removeprefix(BOM_UTF8)

    def _within_limit(self, lines: list[bytes]) -> list[bytes]:
        most = self._longest
        if max(map(len, lines)) <= most:
            return lines
        self._warn_of_cut()
        return [line[start : start + most] for line in lines for start in range(0, len(line) or 1, most)]

    def _warn_of_cut(self) -> None:
        if not self._warned:
            self._warned = True
            most = format_size(self._longest)
            warn(
                f"{self._name} has a line of over {most}, which is cut up; raise the limits to keep it whole"
            )


def is_regular(file: int | str) -> bool:
    return stat.S_ISREG(os.stat(file).st_mode)


def read_lines(descriptor: int, cutter: LineCutter, stop: Stop) -> Iterator[list[bytes]]:
    """Yield whatever lines have arrived, without waiting for more.

    After a request to stop, a file is left. A pipe has its grace period, and is then emptied, since its
    writer believes that data gone.
    """
    regular, allowance = is_regular(descriptor), _PIPE_CAPACITY
    while not (stop and regular) and allowance > 0 and stop.wait_for(descriptor):
        try:
            data = os.read(descriptor, _READ)
        except BlockingIOError:  # another reader of the pipe was quicker
            continue
        if not data:
            break
        allowance -= len(data) if not stop.time_left(descriptor) else 0
        yield cutter.feed(data)
    if not (stop and regular):
        yield cutter.finish()
