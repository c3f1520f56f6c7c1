"""The rules of delivery: how large the next batch is, and what becomes of one that failed.

Nothing here does I/O or reads a clock. The invariants:
- An entry is buried only after it was refused while alone in its batch, or in what the send left of it.
- An entry is charged only when it fails alone, right after a witness (a later entry with the same attrs)
  got through. So no outage, of whatever kind, costs an attempt.
- A batch that failed is tried again with the same entries or fewer, so that its id stays the same.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto

from msgspec import Struct

from spillq._delivery.backoff import Backoff
from spillq._delivery.outcomes import BatchTooLarge, DeliveryError, Rejected, Unauthorized, Unavailable
from spillq._forwarder_settings import ForwarderSettings

WITNESS_RANGE = 1024  # how far behind a suspect a witness is looked for

_REPEATED = 3  # unexplained failures after which the batch itself is suspected
_MOST_PATIENCE = 8
_MOST_FAILED_BATCHES = 4096
_REGROW_AFTER = 1000  # delivered batches after which limits that BatchTooLarge lowered are doubled


class Action(Enum):
    """What becomes of the entries that a failed send left."""

    KEEP = auto()
    CHARGE = auto()
    BURY = auto()


class FailedBatch(Struct):
    """What is known of a batch that failed. It is filed under the id of its first entry."""

    entries: int
    strikes: int = 0  # unexplained failures
    patience: int = 2  # further tries, alone and in order, before a witness may go ahead of it

    @property
    def needs_witness(self) -> bool:
        return self.entries == 1 and self.strikes >= _REPEATED and self.patience <= 0


class Attempt(Struct, frozen=True):
    """One send, as the rules see it."""

    first: str
    entries: int
    round: int
    witness_for: str | None = None
    on_trial: bool = False


class Policy:
    def __init__(self, settings: ForwarderSettings, random: Callable[[], float]) -> None:
        self._settings = settings
        self._random = random
        self.backoff = Backoff(settings, random)
        self.failed_batches: dict[str, FailedBatch] = {}
        self.trial: str | None = None  # the suspect whose witness has just got through
        self._entries_allowed = settings.batch_entries
        if settings.rate_limit:  # so that no batch is a burst of more than a second's worth
            self._entries_allowed = min(settings.batch_entries, max(int(settings.rate_limit), 1))
        self.most_entries, self.most_bytes = self._entries_allowed, settings.batch_bytes
        self._until_regrowth = 0
        self._witness_range = 1
        self._disk_credit = 0.0

    def memory_goes_first(self, *, disk_waiting: bool) -> bool:
        """Choose the tier that the next batch starts in."""
        if self._settings.order == "oldest_first":
            return False
        if disk_waiting:
            self._disk_credit += self._settings.disk_share
            if self._disk_credit >= 1 - 1e-9:
                self._disk_credit -= 1
                return False
        return True

    def choose_witness(self, candidates: Sequence[str]) -> str:
        """The next entry; or, since that may be bad too, one from further back the more have failed."""
        return candidates[int(self._random() * min(self._witness_range, len(candidates)))]

    def delivered(self, attempt: Attempt) -> None:
        self.backoff.succeeded(attempt.round)
        self.trial = attempt.witness_for or self.trial
        if self.failed_batches.pop(attempt.first, None) and not attempt.witness_for:
            self._witness_range = 1
        if self._until_regrowth:
            self._until_regrowth -= 1
            if not self._until_regrowth:
                self._limit(self.most_entries * 2, self.most_bytes * 2)

    def settled_by_sender(self, attempt: Attempt, now: float) -> None:
        """The send returned, having itself failed or buried every entry."""
        self.failed_batches.pop(attempt.first, None)
        self.backoff.rejected(attempt.round, now)

    def failed(
        self, attempt: Attempt, error: DeliveryError, left: Sequence[str], size: int, now: float
    ) -> Action:
        """Judge a failure. `left` is the entries that the send did not settle, and `size` their bytes."""
        if isinstance(error, Rejected | BatchTooLarge):
            self.backoff.rejected(attempt.round, now)
            return self._refused(attempt, error, left, size)
        explained = isinstance(error, Unavailable | Unauthorized)
        if isinstance(error, Unauthorized):
            self.backoff.auth_failed(now)
        else:
            self.backoff.failed(attempt.round, now, getattr(error, "retry_after", None))
        if attempt.witness_for:
            self._witness_range = min(self._witness_range * (1 if explained else 2), WITNESS_RANGE)
            if failed := self.failed_batches.get(attempt.witness_for):
                failed.patience = min(self._witness_range, _MOST_PATIENCE)
        elif left:
            failed = self._refile(attempt, left)
            if explained:
                failed.patience = max(failed.patience, 1)
            else:
                return self._unexplained(attempt, failed, left)
        return Action.KEEP

    def _refused(self, attempt: Attempt, error: DeliveryError, left: Sequence[str], size: int) -> Action:
        self.failed_batches.pop(attempt.first, None)
        if attempt.entries == 1 or (len(left) == 1 and isinstance(error, Rejected)):
            if isinstance(error, BatchTooLarge):  # it was this entry, not their number
                self._limit(self._entries_allowed, size)
            return Action.BURY
        if left and isinstance(error, BatchTooLarge):
            self._limit((len(left) + 1) // 2, min((size + 1) // 2, self.most_bytes))
        elif left:
            self._halve(left, 0)
        return Action.KEEP

    def _unexplained(self, attempt: Attempt, failed: FailedBatch, left: Sequence[str]) -> Action:
        failed.strikes += 1
        if attempt.on_trial:
            failed.patience = 1  # one more chance, lest a flaky destination convict a good entry
            return Action.CHARGE
        if failed.strikes >= _REPEATED:
            if len(left) > 1:
                self._halve(left, failed.strikes)
            else:
                failed.patience -= 1
        return Action.KEEP

    def _refile(self, attempt: Attempt, left: Sequence[str]) -> FailedBatch:
        failed = self.failed_batches.pop(attempt.first, None)
        if not failed or left[0] != attempt.first:
            failed = FailedBatch(0)
        failed.entries = len(left)
        return self._file(left[0], failed)

    def _halve(self, ids: Sequence[str], strikes: int) -> None:
        half = (len(ids) + 1) // 2
        self._file(ids[0], FailedBatch(half, strikes))
        if half < len(ids):
            self._file(ids[half], FailedBatch(len(ids) - half, strikes))

    def _file(self, first: str, failed: FailedBatch) -> FailedBatch:
        if len(self.failed_batches) >= _MOST_FAILED_BATCHES:  # those of dropped entries stay behind
            del self.failed_batches[next(iter(self.failed_batches))]
        self.failed_batches[first] = failed
        return failed

    def _limit(self, entries: int, size: int) -> None:
        self.most_entries = min(entries, self._entries_allowed)
        self.most_bytes = min(max(size, 1), self._settings.batch_bytes)
        self._until_regrowth = _REGROW_AFTER
