"""A seed's settings, and payloads that say which entry they are."""

import hashlib
from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20
ENTRY_OVERHEAD = 96  # what the memory limit adds to each payload


@dataclass(frozen=True)
class Scenario:
    max_memory_bytes: int
    max_disk_bytes: int
    max_disk_fraction: float | None
    max_entries: int | None
    when_full: str
    sync_interval: int | None
    volume_bytes: int
    most_processes: int
    hazards: tuple[str, ...]

    @classmethod
    def choose(cls, rng):
        # Each seed leaves hazards out, as every one that is in gives the buffer an excuse.
        odds = {"kills": 0.5, "sigterm": 0.4, "forks": 0.3, "errors": 0.3, "neighbour": 0.4, "bursts": 0.08}
        odds |= {"threads": 0.4, "dead letters": 0.5, "outage": 0.5}
        disk = rng.choice([1, 1, 2, 2, 4]) * MIB
        return cls(
            max_memory_bytes=rng.choice([64, 64, 256]) * KIB,
            max_disk_bytes=disk,
            max_disk_fraction=rng.choice([None, 0.5, 0.5, 0.8]),
            max_entries=rng.choice([None, None, None, None, 40, 300]),
            when_full=rng.choice(["drop_oldest", "drop_oldest", "raise", "block"]),
            sync_interval=rng.choice([0, 1, 1, None]),
            volume_bytes=int(disk * rng.choice([1.5, 3, 3])),
            most_processes=rng.choice([1, 2, 3, 4]),
            hazards=tuple(name for name, chance in odds.items() if rng.random() < chance),
        )

    @property
    def settings(self):
        chosen = {name: value for name, value in vars(self).items() if name.startswith("max_")}
        fixed = {"max_attempts": 2, "block_timeout": 0.5}
        return {**chosen, **fixed, "when_full": self.when_full, "sync_interval": self.sync_interval}

    @property
    def segment_bytes(self):
        return max(self.max_disk_bytes // 16, 128 * KIB)

    @property
    def may_drop(self):
        return self.when_full == "drop_oldest"


def payload(number, size):
    """Incompressible, so that its size says how much disk it needs."""
    return b"%08d" % number + hashlib.shake_128(b"%d %d" % (number, size)).digest(size - 8)


def number_of(data):
    """Which entry this is, having checked every byte; None if it is none."""
    if isinstance(data, bytes) and len(data) >= 8 and data[:8].isdigit():
        number = int(data[:8])
        if data == payload(number, len(data)):
            return number
    return None
