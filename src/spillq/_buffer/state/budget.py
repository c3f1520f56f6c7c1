"""The disk limit in force, and the sizes that follow from it.

`max_disk_fraction` gives a *share* of own bytes plus free space. When others fill the volume the share falls,
and each eviction would lower it further. So it only limits growth: the limit stops falling at a *ceiling*,
which is what was stored at that moment.
"""

import math
import mmap

from spillq._settings import BufferSettings
from spillq._storage.protocol import Usage
from spillq._units import KIB, MIB

PAGE = mmap.PAGESIZE


def _segment_bytes(limit: int) -> int:
    return min(max(limit // 16, 32 * PAGE), 8 * MIB)


def _kept_back(limit: int) -> int:
    return _segment_bytes(limit) // 2 + 2 * PAGE


def bytes_for(cost: int) -> int:
    """The disk room in which entries of this memory cost are sure to fit, even if they do not compress."""
    return cost * 3 // 2 + 8 * PAGE + 2


def cost_for(room: int) -> int:
    return (room - 8 * PAGE) * 2 // 3


class DiskBudget:
    def __init__(self, settings: BufferSettings) -> None:
        self._settings = settings
        self.used = self.ceiling = self._highest = 0
        self.free: float = math.inf
        self.limit = self._share = settings.max_disk_bytes
        self.reserved: int | None = None  # for unwritten entries; None if the store keeps no room for them
        self.promised = 0  # to progress that is being saved
        self._set_sizes()

    def inherit(self, limit: int, ceiling: int) -> None:
        """Go on from the last run's limit, or each restart would evict another segment."""
        self._highest = min(limit, self._settings.max_disk_bytes)
        self.ceiling = min(ceiling, self._settings.max_disk_bytes)

    def note_usage(self, usage: Usage, unwritten_cost: int = 0) -> None:
        fraction, self._share = self._settings.max_disk_fraction, self._settings.max_disk_bytes
        self.used, self.free = usage.used, math.inf if usage.free is None else usage.free
        if fraction is not None and usage.free is not None:
            self._share = min(self._share, int(fraction * (usage.used + usage.free)))
        if not self.ceiling:
            self.ceiling = min(self.limit, self.used + _kept_back(self.used))
        if self.ceiling <= self._share:
            self.ceiling = 0
        self.limit = max(self._share, self.ceiling)
        self._highest = max(self._highest, self.limit)
        self._set_sizes()
        if self.reserved and self.reserved > self.free:  # where its blocks could not be allocated
            self.reserve(int(self.free), unwritten_cost)

    def reserve(self, size: int, unwritten_cost: int = 0) -> None:
        """Set the reservation, but keep the part of it that accepted entries count on."""
        owed = bytes_for(unwritten_cost) if unwritten_cost else 0
        self.reserved = max(size, owed if self.reserved is None else min(owed, self.reserved))

    def stop_reserving(self) -> None:
        self.reserved = None

    def promise(self, change: int) -> None:
        self.promised += change

    def charge(self, size: int) -> None:
        """Count bytes as used, until the next measurement."""
        self.used += size

    def count_written(self, size: int, unwritten_cost: int) -> None:
        """Turn reserved room into used room."""
        self.used += size
        if self.reserved:
            self.reserve(self.reserved - size, unwritten_cost)

    def lower_ceiling(self) -> None:
        """Follow a backlog that drains. What an eviction has just freed, here or elsewhere, stays ours."""
        self.ceiling = min(self.ceiling, self.used + min(2 * _segment_bytes(self._highest), self.used))

    def _set_sizes(self) -> None:
        # A segment is what one eviction or one damaged file costs, and a block what one flipped bit does.
        self.segment_bytes = _segment_bytes(self.limit)
        self.batch_cost = self.segment_bytes // 2
        self.block_cost = min(self.batch_cost // 2, 512 * KIB)
        self.read_cost = self.batch_cost

    @property
    def is_squeezed(self) -> bool:
        """Whether the limit has fallen because others took the space."""
        return self._share + self.kept_back < self._highest

    @property
    def why_full(self) -> str:
        return f"the disk limit of {self.limit} bytes leaves no room"

    @property
    def kept_back(self) -> int:
        """The part of the limit that is for marks, and for rewriting one segment."""
        return self.segment_bytes // 2 + 2 * PAGE

    @property
    def available(self) -> int:
        """Room for new blocks."""
        return self.limit - self.used - self.kept_back

    @property
    def unreserved(self) -> int:
        return self.available - (self.reserved or 0) - self.promised

    @property
    def most_unwritten_cost(self) -> int:
        """How much may wait to be written, where an accepted entry must be sure of its room."""
        return cost_for(self.available if self.reserved is None else self.reserved)
