"""What the oracle remembers."""

from dataclasses import dataclass, field

REFUSALS = 400, 413, "own Rejected"
NEVER_SEARCHED = "no connection", 429, "429 with Retry-After"


@dataclass(eq=False, slots=True)
class Entry:
    number: int
    tenant: int
    size: int
    is_poison: bool
    pushed_at: float
    idle_at: float = 0.0  # how long the forwarder had been idle in all, when it was pushed
    is_stored: bool = False
    may_repeat: bool = False  # its answer was lost
    has_failed: bool = False
    end: str | None = None  # "delivered" or "dead"


@dataclass(eq=False, slots=True)
class Request:
    partition: int
    entries: list[Entry]
    began: float
    ended: float = 0.0
    stored: list[Entry] = field(default_factory=list)
    taken: list[Entry] = field(default_factory=list)  # stored, and the sender heard so
    failure: int | str | None = None
    is_blamed: bool = False  # its entry failed alone, against evidence
    by_item: dict[Entry, int | str] = field(default_factory=dict)

    @property
    def left(self):
        taken = set(self.taken)
        return [entry for entry in self.entries if entry not in taken]

    def __str__(self):
        first, last = self.entries[0].number, self.entries[-1].number
        what = f"partition {self.partition}, {len(self.entries)} in {first}..{last}"
        return f"{self.began:9.3f} {what}: took {len(self.taken)}, {self.failure or 'ok'}"
