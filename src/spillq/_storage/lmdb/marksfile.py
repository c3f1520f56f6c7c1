"""A label's content: a series of checksummed records of marks, of which the last whole one counts."""

import stat
import struct

from spillq._platform.files import status_of
from spillq._records import Totals
from spillq._storage.frame import DamagedValue, context_of, frame_bytes, unframe
from spillq._storage.protocol import Marks, SegmentKey

_LENGTH = struct.Struct(">I")
_SETTLED = struct.Struct(">3Q")


def _context(key: SegmentKey) -> bytes:
    return context_of(key, b"label %d" % key.first)


def pack_record(key: SegmentKey, marks: Marks) -> bytes:
    settled = _SETTLED.pack(marks.settled.entries, marks.settled.events, marks.settled.bytes)
    frame = frame_bytes(settled + marks.data, _context(key))
    return _LENGTH.pack(len(frame)) + frame


def read_marks(path: str, key: SegmentKey) -> Marks | None:
    """The newest marks that are whole. Older ones, or none, cause repeats and never loss."""
    status = status_of(path)
    if not status or not status.st_size or not stat.S_ISREG(status.st_mode):
        return None
    try:
        with open(path, "rb") as file:
            rest = memoryview(file.read())
    except FileNotFoundError:
        return None
    marks = None
    while len(rest) > _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(rest)[0]
        try:
            body = unframe(rest[_LENGTH.size : end], _context(key))
            marks = Marks(Totals(*_SETTLED.unpack_from(body)), bytes(body[_SETTLED.size :]))
        except DamagedValue, struct.error:
            break
        rest = rest[end:]
    return marks
