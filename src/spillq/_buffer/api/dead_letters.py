"""The entries that were given up on."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from spillq._buffer.api.arguments import Part, ids_of
from spillq._buffer.api.base import BufferBase
from spillq._buffer.operations import browsing, dead_letters
from spillq._buffer.state import State, Steps
from spillq._format.chunk import START, Chunk, Position
from spillq._format.dead_record import unpack_dead_record
from spillq._format.entries import entries_of, readable_payloads_of
from spillq._records import DeadLetter


class DeadLetters[T]:
    """A buffer's dead letters, oldest first. They are read from disk a page at a time."""

    def __init__(self, buffer: BufferBase[T]) -> None:
        self._buffer, self._engine = buffer, buffer._engine

    def __len__(self) -> int:
        engine = self._engine
        engine.run(dead_letters.begin(engine.state))
        try:
            return engine.call(lambda state: state.dead.entries)
        finally:
            engine.run(engine.state.ownership.release_dead_letters())

    def __iter__(self) -> Iterator[DeadLetter[T]]:
        for chunks in self._pages():
            epoch = self._engine.state.follow_wall_clock()
            for chunk in chunks:
                letters = entries_of(chunk, readable_payloads_of(chunk, self._buffer._codec), epoch, "dead")
                yield from cast(Iterator[DeadLetter[T]], letters)

    def requeue(self, entries: Part = None) -> int:
        """Queue all or the given dead letters as the newest entries, with new ids and no attempts.

        Returns how many were moved, durably. Where there is no room, the rest stay dead letters.
        """
        return self._apply(dead_letters.requeue, entries)

    def purge(self, entries: Part = None) -> int:
        """Delete all or the given dead letters. They count as dropped, for the reason `purged`."""
        return self._apply(dead_letters.purge, entries)

    def _apply(
        self, operation: Callable[[State, Sequence[Position]], Steps[dead_letters.Progress]], entries: Part
    ) -> int:
        wanted = None if (ids := ids_of(entries)) is None else set(ids)
        count = 0
        for chunks in self._pages():
            positions = [
                (chunk.run, seq)
                for chunk in chunks
                for seq, meta in enumerate(chunk.metas, chunk.start)
                if wanted is None or (meta and unpack_dead_record(meta.dead_record).id in wanted)
            ]
            for low in range(0, len(positions), 500):  # short turns, so that pushes get theirs
                progress = self._engine.run(operation(self._engine.state, positions[low : low + 500]))
                count += progress.done
                if progress.stopped:
                    return count
        return count

    def _pages(self) -> Iterator[list[Chunk]]:
        engine, state = self._engine, self._engine.state
        position, end = START, engine.run(dead_letters.begin(state))
        try:
            while position < end:
                pending, position = engine.run(browsing.page(state, state.dead, position, end))
                yield [chunk for chunk, _ in pending]
        finally:
            if engine.is_interrupting():  # an abandoned iterator is being collected
                engine.postpone(lambda state: next(state.ownership.release_dead_letters(), None))
            else:
                engine.run(state.ownership.release_dead_letters())
