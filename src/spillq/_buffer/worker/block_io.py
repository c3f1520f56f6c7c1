"""Chunks to and from a store session: encoding, encryption and the clock. It runs outside the lock."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial

from spillq._buffer.state import SegmentState, State
from spillq._buffer.worker.two_cores import map_on_two_cores
from spillq._errors import SpillqError, StoreError
from spillq._format.blocks import decode_block, encode_block
from spillq._format.chunk import Chunk
from spillq._format.marks import MarkMap, encode_marks
from spillq._records import NOTHING
from spillq._storage.cipher import Cipher
from spillq._storage.frame import DamagedValue, Effort, is_compressed
from spillq._storage.protocol import Block, SegmentKey, StoreSession

Turn = AbstractContextManager[object]  # holds the lock for a `with` block

_CLOCK_SLACK = 2.0
_WORTH_SHARING = 1 << 20


class BlockIO:
    def __init__(self, state: State, turn: Turn, session: StoreSession, cipher: Cipher | None) -> None:
        self._state = state
        self._turn = turn
        self.session = session
        self._cipher = cipher
        self._compresses = True  # lately; mere copying is not worth a second thread
        self.key_id = cipher.key_id if cipher else ""

    def call[T](self, action: Callable[[StoreSession], T]) -> T:
        """Use the session. Every failure comes out as a StoreError."""
        self._state.jobs.note_busy(True)
        try:
            return action(self.session)
        except StoreError:
            raise
        except Exception as error:
            text = str(error) if isinstance(error, OSError | SpillqError) else repr(error)
            raise StoreError(text) from error

    def cipher_for(self, key_id: str) -> Cipher | None:
        """A run that was begun without a key stays readable without one."""
        return self._cipher if key_id else None

    def encode(
        self, key: SegmentKey, key_id: str, chunks: list[Chunk], effort: Effort, *, hurry: bool = False
    ) -> list[Block]:
        epoch, cipher = self._state.follow_wall_clock(), self.cipher_for(key_id)
        encode = partial(encode_block, key, epoch=epoch, effort=effort, cipher=cipher)
        groups = list(group_into_blocks(chunks, self._state.budget.block_cost))
        cost = sum([chunk.cost for chunk in chunks])
        is_worth_it = hurry and len(groups) > 1 and cost > _WORTH_SHARING and (self._compresses or cipher)
        blocks = map_on_two_cores(encode, groups) if is_worth_it else list(map(encode, groups))
        self._compresses = any(is_compressed(block.data) for block in blocks)
        return blocks

    def encode_marks(self, key: SegmentKey, key_id: str, marks: MarkMap, *, brief: bool = False) -> bytes:
        now, epoch = self._state.clock.monotonic(), self._state.follow_wall_clock()
        return encode_marks(key, marks, now, epoch, self.cipher_for(key_id), brief=brief)

    def read(
        self, segment: SegmentState, start: int, end: int, *, with_payloads: bool = True
    ) -> tuple[list[Chunk], int]:
        """Read one batch from [start, end), skipping damaged blocks. Also return how far it got."""
        most_cost, epoch = self._state.budget.read_cost, self._state.follow_wall_clock()
        cipher, chunks, damaged = self.cipher_for(segment.key_id), list[Chunk](), list[bytes]()

        def action(session: StoreSession) -> int:
            cost = 0
            with closing(session.read(segment.key, start)) as blocks:
                for block in blocks:
                    try:
                        found = decode_block(segment.key, segment.run, block, cipher, with_payloads)
                    except DamagedValue:
                        damaged.append(block.header)
                        continue
                    for chunk in found:
                        if chunk.start < segment.end:  # a failed append may follow
                            _set_skew(chunk, segment, epoch)
                            cost += chunk.cost
                            chunks.append(chunk)
                    if chunks and (chunks[-1].end >= end or cost >= most_cost):
                        return min(chunks[-1].end, segment.end)
            return segment.end

        reached = self.call(action)
        if damaged:
            with self._turn:
                segment.note_damage()
        return chunks, reached

    def read_all(self, segment: SegmentState, *, with_payloads: bool) -> Iterator[list[Chunk]]:
        start = segment.first
        while start < segment.end:
            chunks, start = self.read(segment, start, segment.end, with_payloads=with_payloads)
            yield chunks

    def read_unsettled(self, segment: SegmentState, marks: MarkMap) -> Iterator[list[Chunk]]:
        for chunks in self.read_all(segment, with_payloads=True):
            yield [part for it in chunks for part in marks.unsettled_parts(it)]

    def read_whole(self, segment: SegmentState) -> list[Chunk] | None:
        """The unsettled entries of a segment that nobody is changing, or None if they are not all there."""
        parts = [part for parts in self.read_unsettled(segment, segment.marks) for part in parts]
        complete = sum((part.totals for part in parts), NOTHING) == segment.live
        return parts if complete and not segment.damaged else None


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


def _set_skew(chunk: Chunk, segment: SegmentState, epoch: float) -> None:
    """Put a chunk on this process's clock. After a clock jump, it counts as young as its segment."""
    assert chunk.epoch is not None
    chunk.skew = chunk.epoch - epoch
    if not segment.oldest - _CLOCK_SLACK <= chunk.oldest <= segment.newest + _CLOCK_SLACK:
        chunk.skew = segment.newest - chunk.times[-1]
