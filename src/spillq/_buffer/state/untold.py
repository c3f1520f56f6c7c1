"""The losses that the receiver has yet to hear of, as far as they are this process's to tell."""

from spillq._records import NOTHING, Totals


class Untold:
    def __init__(self) -> None:
        self.balance = NOTHING  # what this run has lost, less what it has told for any run
        self.awaits_tally = False  # a new forwarder has yet to learn what other runs left
        self._waiting = NOTHING  # for the next batch
        self._in_flight = NOTHING
        self._tallied = self._held = NOTHING  # the balance that the store last heard, and its answer

    def add(self, lost: Totals) -> None:
        self.balance += lost
        self._waiting += lost

    def take(self) -> Totals:
        """For a batch, which has to end in `note_told` or `put_back` unless this is NOTHING."""
        if self._waiting.entries <= 0:
            return NOTHING
        taken, self._waiting = self._waiting, NOTHING
        self._in_flight += taken
        return taken

    def put_back(self, taken: Totals) -> None:
        self._in_flight -= taken
        self._waiting += taken

    def note_told(self, taken: Totals) -> None:
        self._in_flight -= taken
        self.balance -= taken

    def await_tally(self, awaits: bool) -> None:
        self.awaits_tally = awaits

    def needs_tally(self, *, keep: bool) -> bool:
        return self.balance != self._tallied or bool(self._held and not keep)

    def begin_tally(self, *, keep: bool) -> Totals:
        """Return what the store should hold, for all that is known. No batch takes what is given away."""
        known = self._waiting + self._in_flight
        if not keep:
            self._waiting -= known
        return known

    def end_tally(self, balance: Totals, known: Totals, held: Totals | None, *, keep: bool) -> None:
        """With nothing `held`, the store has failed."""
        if not keep:
            self._waiting += known
        if held is not None:
            self._waiting += held - known
            self._tallied, self._held = balance, held
