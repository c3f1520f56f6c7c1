"""Keeping untold losses in the store: with this process while it has a forwarder, and else for any other."""

from contextlib import suppress

from spillq._buffer.state import State
from spillq._buffer.worker.block_io import BlockIO, Turn
from spillq._errors import StoreError
from spillq._storage.protocol import Tallying


class Tally:
    def __init__(self, state: State, turn: Turn, io: BlockIO) -> None:
        self._state = state
        self._turn = turn
        self._io = io
        self._session = io.session if isinstance(io.session, Tallying) else None

    @property
    def _can_tell(self) -> bool:
        return bool(self._state.outbox.subscribers)

    def save(self) -> None:
        """Store what has changed here. A failure must not hold up the entries, and the next call retries."""
        if self._state.ledger.untold.needs_tally(keep=self._can_tell):
            with suppress(StoreError):
                self._exchange()

    def collect(self) -> None:
        """As `save`, and for a forwarder also take on what other runs have left."""
        if not self._can_tell:
            return self.save()
        try:
            self._exchange()
        except StoreError:
            if self._state.ownership.is_remote:  # or the next caller would wait out another time-out
                raise

    def _exchange(self) -> None:
        if not (session := self._session):
            return
        untold, held = self._state.ledger.untold, None
        with self._turn:
            balance, keep = untold.balance, self._can_tell
            known = untold.begin_tally(keep=keep)
        try:
            held = self._io.call(lambda _: session.tally(balance, keep=keep))
        finally:
            with self._turn:
                untold.end_tally(balance, known, held, keep=keep)
