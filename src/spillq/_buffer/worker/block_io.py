"""Chunks to and from a store session: encoding, encryption and the clock. It runs outside the lock."""

import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar

from spillq._buffer.state.disk_tier import SegmentState
from spillq._buffer.state.jobs import Jobs
from spillq._buffer.worker.two_cores import map_on_two_cores
from spillq._errors import SpillqError, StoreError
from spillq._format.blocks import decode_block, encode_block
from spillq._format.chunk import Chunk, cost_of
from spillq._storage.cipher import Cipher
from spillq._storage.frame import DamagedValue, Effort
from spillq._storage.protocol import Block, SegmentKey, StoreSession, Summary

T = TypeVar("T")

_CLOCK_SLACK = 2.0
_WORTH_SHARING = 1 << 20


class BlockIO:
    def __init__(self, session: StoreSession, cipher: Cipher | None, jobs: Jobs) -> None:
        self.session = session
        self._cipher = cipher
        self._jobs = jobs

    def call(self, action: Callable[[StoreSession], T]) -> T:
        """Use the session. Every failure comes out as a StoreError."""
        self._jobs.busy_since = time.monotonic()
        try:
            return action(self.session)
        except StoreError:
            raise
        except Exception as error:
            raise StoreError(
                str(error) if isinstance(error, OSError | SpillqError) else repr(error)
            ) from error

    def cipher_for(self, key_id: str) -> Cipher | None:
        """A run that was begun without a key stays readable without one."""
        return self._cipher if key_id else None

    @property
    def key_id(self) -> str:
        return self._cipher.key_id if self._cipher else ""

    def encode(
        self,
        key: SegmentKey,
        key_id: str,
        chunks: Iterable[Chunk],
        epoch: float,
        block_cost: int,
        effort: Effort,
        *,
        hurry: bool = False,
    ) -> list[Block]:
        encode_group = partial(self.encode_group, key, key_id, epoch=epoch, effort=effort)
        groups = list(group_into_blocks(chunks, block_cost))
        if (
            hurry
            and len(groups) > 1
            and sum(chunk.cost for group in groups for chunk in group) > _WORTH_SHARING
        ):
            return map_on_two_cores(encode_group, groups)
        return list(map(encode_group, groups))

    def encode_group(
        self, key: SegmentKey, key_id: str, group: Sequence[Chunk], epoch: float, effort: Effort
    ) -> Block:
        own_epoch = epoch if group[0].epoch is None else group[0].epoch
        return encode_block(key, group, own_epoch, effort, self.cipher_for(key_id))

    def read(
        self,
        segment: SegmentState,
        start: int,
        end: int,
        most_cost: float,
        epoch: float,
        *,
        with_payloads: bool = True,
    ) -> tuple[list[Chunk], int]:
        """Read about `most_cost` from [start, end), skipping damaged blocks. Also return how far it got."""

        def decode(block: Block) -> list[Chunk]:
            try:
                cipher = self.cipher_for(segment.key_id)
                chunks = decode_block(segment.key, segment.run, block, cipher, with_payloads=with_payloads)
                return [chunk for chunk in chunks if chunk.start < segment.end]  # a failed append may follow
            except DamagedValue:
                segment.damaged = True
                return []

        def action(session: StoreSession) -> tuple[list[Chunk], int]:
            chunks: list[Chunk] = []
            cost = 0
            with closing(session.read(segment.key, start)) as blocks:
                for group in _gather(blocks, end, most_cost):
                    for found in map_on_two_cores(decode, group) if len(group) > 1 else map(decode, group):
                        for chunk in found:
                            _set_skew(chunk, segment, epoch)
                            cost += chunk.cost
                        chunks += found
                    if chunks and (chunks[-1].end >= end or cost >= most_cost):
                        return chunks, min(chunks[-1].end, segment.end)
            return chunks, segment.end

        return self.call(action)

    def read_all(
        self, segment: SegmentState, most_cost: int, epoch: float, *, with_payloads: bool
    ) -> Iterator[list[Chunk]]:
        start = segment.first
        while start < segment.end:
            chunks, start = self.read(
                segment, start, segment.end, most_cost, epoch, with_payloads=with_payloads
            )
            yield chunks


def group_into_blocks(chunks: Iterable[Chunk], block_cost: int) -> Iterator[Sequence[Chunk]]:
    group: list[Chunk] = []
    cost = 0
    for chunk in chunks:
        if group and (cost + chunk.cost > block_cost or chunk.epoch != group[0].epoch):
            yield group
            group, cost = [], 0
        group.append(chunk)
        cost += chunk.cost
    if group:
        yield group


def _gather(blocks: Iterable[Block], end: int, most_cost: float) -> Iterator[list[Block]]:
    """Group copies of large compressed blocks, to be decoded together. Headers are only hints here."""
    group: list[Block] = []
    cost = 0
    for block in blocks:
        try:
            summary = Summary.unpack(block.header)
        except struct.error:
            yield [*group, block]
            group = []
            continue
        cost += cost_of(summary.totals)
        worth_copying = summary.totals.bytes > max(2 * len(block.data), _WORTH_SHARING // 8)
        if worth_copying and cost < most_cost and summary.end < end:
            group.append(Block(block.header, bytes(block.data)))
        else:
            yield [*group, block]
            group = []
    yield group


def _set_skew(chunk: Chunk, segment: SegmentState, epoch: float) -> None:
    """Put a chunk on this process's clock. After a clock jump, it counts as young as its segment."""
    assert chunk.epoch is not None
    chunk.skew = chunk.epoch - epoch
    if not segment.oldest - _CLOCK_SLACK <= chunk.oldest <= segment.newest + _CLOCK_SLACK:
        chunk.skew = segment.newest - chunk.times[-1]
