"""The futures of submitted entries. They are chosen under the lock and completed outside it."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from spillq._buffer import Departure, Outcome
from spillq._format.chunk import Position

Ending = Literal["delivered", "dead", "dropped", "unsent"]

_ELSEWHERE: dict[Departure, str] = {
    Outcome.CONSUMED: "another consumer took it",
    Outcome.HANDED_OVER: "it was handed over to the shared store",
    Outcome.MERGED: "it is part of an earlier run's backlog, which was rewritten",
    Outcome.TAKEN_BACK: "its push raised",
}


class Receipt(Struct, frozen=True):
    """How a submitted entry ended. `value` is what `send` returned. Truthy if it was delivered.

    `unsent` means that it was not lost, but that this forwarder no longer follows it.
    """

    id: str
    outcome: Ending
    value: Any = None
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.outcome == "delivered"


Waiting = list[tuple[str, Future[Receipt]]]


class Futures:
    def __init__(self) -> None:
        self.ended: deque[tuple[Future[Receipt], Receipt]] = deque()
        self.by_run: dict[str, dict[int, Waiting]] = {}
        self._completing: set[int] = set()  # threads

    def watch(self, future: Future[Receipt], position: Position, name: str) -> None:
        run, seq = position
        self.by_run.setdefault(run.id, {}).setdefault(seq, []).append((name, future))

    def take(self, run: str, seqs: Sequence[int]) -> Waiting:
        if not (watched := self.by_run.get(run)):
            return []
        if len(watched) < len(seqs) and isinstance(seqs, range):
            seqs = [seq for seq in watched if seq in seqs]
        taken = [waiting for seq in seqs for waiting in watched.pop(seq, ())]
        if not watched:
            del self.by_run[run]
        return taken

    def take_all(self) -> Waiting:
        runs, self.by_run = self.by_run, {}
        return [waiting for watched in runs.values() for alike in watched.values() for waiting in alike]

    def left(self, waiting: Waiting, outcome: Departure) -> None:
        """End the futures of entries that were neither delivered nor buried."""
        if outcome in _ELSEWHERE:
            self.end(waiting, "unsent", reason=_ELSEWHERE[outcome])
        else:
            self.end(waiting, "dropped", reason=str(outcome))

    def end(self, waiting: Waiting, outcome: Ending, value: object = None, reason: str | None = None) -> None:
        self.ended.extend((future, Receipt(name, outcome, value, reason)) for name, future in waiting)

    def complete(self) -> None:
        """Outside the lock, on any thread: this runs the futures' callbacks."""
        thread = threading.get_ident()
        if thread in self._completing:  # callbacks that submit would nest until the stack ran out
            return
        try:
            self._completing.add(thread)
            with suppress(IndexError):
                while True:
                    future, receipt = self.ended.popleft()
                    future.set_result(receipt)
        finally:
            self._completing.discard(thread)
