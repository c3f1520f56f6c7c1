"""A lane's keys, the scripts that work on them, and how segments are encoded. See docs/redis.md."""

from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

import msgspec

from spillq import Totals
from spillq._storage.protocol import Block, Marks, Segment, SegmentKey, Summary

SEGMENT_OVERHEAD = 512  # bytes charged for a segment's stream entry, pending entry and hash fields

_blocks_decoder = msgspec.msgpack.Decoder(list[tuple[bytes, memoryview]])
_marks_decoder = msgspec.msgpack.Decoder(tuple[Totals, bytes])


def _script(name: str) -> bytes:
    parts = (files("spillq.redis").joinpath(file).read_bytes() for file in ("common.lua", name))
    return b"local OVERHEAD = %d\n" % SEGMENT_OVERHEAD + b"".join(parts)


SESSION, SURVEY = _script("session.lua"), _script("survey.lua")


class Keys(NamedTuple):
    """In the order in which the scripts take them."""

    live: str
    dead: str
    ids: str
    blocks: str
    marks: str
    alive: str
    ousted: str
    calls: str
    runs: str
    damaged: str
    reserved: str

    @classmethod
    def of(cls, prefix: str, lane: str) -> Self:
        # The braces put all of them in one cluster slot, so the lane's own braces are escaped.
        return cls(*(f"{prefix}:{{{quote(lane, safe='')}}}:{field}" for field in cls._fields))


def lane_pattern(prefix: str) -> str:
    return f"{prefix}:{{*}}:*"


def lane_of(key: bytes) -> str:
    return unquote(key.partition(b"{")[2].partition(b"}")[0])


def name_of(key: SegmentKey) -> bytes:
    return f"{'dead' if key.dead else 'live'}:{key.first}:{key.run}".encode()


def key_of(name: bytes) -> SegmentKey:
    kind, first, run = name.decode().split(":", 2)
    return SegmentKey(run, kind == "dead", int(first))


def pack_blocks(blocks: Sequence[Block]) -> bytes:
    return msgspec.msgpack.encode(blocks)


def unpack_blocks(data: bytes) -> list[Block] | None:
    """None if they are damaged."""
    try:
        return [Block(*pair) for pair in _blocks_decoder.decode(data)]
    except msgspec.DecodeError:
        return None


def pack_marks(marks: Marks) -> bytes:
    return msgspec.msgpack.encode(marks)


def _unpack_marks(data: bytes) -> Marks | None:
    try:
        return Marks(*_marks_decoder.decode(data)) if data else None
    except msgspec.DecodeError:
        return None  # without its marks, a segment repeats entries


class Row(NamedTuple):
    """A segment as the scripts describe it."""

    name: bytes
    summary: bytes
    rank: bytes
    key_id: bytes
    stored_bytes: int  # zero once it has been evicted
    marks: bytes

    @property
    def segment(self) -> Segment:
        summary, marks = Summary.unpack(self.summary), _unpack_marks(self.marks)
        rank, key_id = int(self.rank), self.key_id.decode()
        return Segment(key_of(self.name), summary, self.stored_bytes, rank, key_id, marks)
