"""What the oracle remembers of each entry and each buffer."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Entry:
    number: int
    size: int
    lineage: int  # the first life of the process that pushed it
    in_order: bool  # no other thread was pushing, and it has kept its place since
    accepted: bool | None = None  # None until its push ends, which a signal may prevent
    id: str | None = None
    fates: list[str] = field(default_factory=list)  # consumed, dropped or dead: it should have one
    spare_fates: int = 0  # how many more a kill or a failing disk explains
    may_be_lost: bool = False
    requeues: int = 0  # each allows one new id
    may_be_dead: bool = False
    buried_by: Life | None = None  # while it should be a dead letter
    exposed_to: str = "lost"  # the kind of violation if it is missing: what last happened near it


@dataclass(eq=False)
class Life:
    """One buffer, from its opening to its end."""

    number: int
    lineage: int
    began_at: int
    calls: dict = field(default_factory=dict)  # begun and not ended
    pushed: list[Entry] = field(default_factory=list)
    touched: set[Entry] = field(default_factory=set)  # leased or requeued, so perhaps in its memory
    undurable: set[Entry] = field(default_factory=set)  # a kill may lose these
    unrecorded: set[Entry] = field(default_factory=set)  # settled or moved: a kill may bring these back
    unrecorded_unnamed: int = 0  # the same, for drops without ids
    consumed: int | None = 0  # None once it cannot be known
    dropped: int = 0
    offers_refused: int = 0  # less those that were counted as such
    has_consumed: bool = False
    may_have_handed_over: bool = False
    failing: bool = False
    could_not_read: bool = False
    cannot_write: bool = False  # every write, or every fsync, fails
    failed_at: int = -1  # the last step with I/O errors on
    synced_at: int = -2
    signal: str | None = None
    was_busy: bool = False  # when the signal came
    stopping: bool = False
    ended: bool = False
