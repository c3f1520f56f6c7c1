"""How large a batch the destination takes."""

from spillq._forwarder_settings import ForwarderSettings

_FIRST_PATIENCE, _MOST_PATIENCE = 64, 1024  # delivered batches after which lowered limits are doubled
_STEP = 4  # and after which they are doubled again


class BatchLimits:
    def __init__(self, settings: ForwarderSettings) -> None:
        self._most_entries, self._most_bytes = settings.batch_entries, settings.batch_bytes
        if settings.rate_limit:  # so that no batch is a burst of more than a second's worth
            self._most_entries = min(settings.batch_entries, max(int(settings.rate_limit), 1))
        self.entries, self.bytes = self._most_entries, self._most_bytes
        self._patience = _FIRST_PATIENCE
        self._until_growth = 0

    def lower(self, entries: int, size: int) -> None:
        """A batch of this size was too large or too slow, and a smaller one has got through."""
        self.entries = min((entries + 1) // 2, self.entries)
        self.bytes = min(max((size + 1) // 2, 1), self.bytes)
        self._until_growth, self._patience = self._patience, min(4 * self._patience, _MOST_PATIENCE)

    def blame_on_one(self, size: int) -> None:
        """One entry was too large by itself, so their number was not the trouble."""
        self.entries, self.bytes = self._most_entries, min(max(size, 1), self._most_bytes)
        self._until_growth = _MOST_PATIENCE

    def dip(self, entries: int) -> None:
        """Make just the next batch smaller."""
        self.entries, self._until_growth = min(entries, self.entries), 1

    def count_delivery(self) -> None:
        if self._until_growth > 1:
            self._until_growth -= 1
        elif self._until_growth and (self.entries, self.bytes) == (self._most_entries, self._most_bytes):
            self._until_growth, self._patience = 0, _FIRST_PATIENCE
        elif self._until_growth:
            self.entries = min(2 * self.entries, self._most_entries)
            self.bytes = min(2 * self.bytes, self._most_bytes)
            self._until_growth = _STEP
