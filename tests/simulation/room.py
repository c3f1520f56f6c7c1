"""The oracle for disk room: was there any, did the limits hold, and was no more dropped than needed?"""

import mmap
from dataclasses import dataclass, field

from tests.simulation.scenario import ENTRY_OVERHEAD

_WRITE_OVERHEAD = 6 * mmap.PAGESIZE  # the disk that the smallest write may take: a file, and its label
_NEEDS_DISK = {"sync", "flush", "close", "dead_letter", "fail", "requeue"}


@dataclass
class Squeeze:
    """What has happened since the neighbour last took space."""

    below_stored: bool  # the limit fell below what the lane holds
    counts_unnamed: bool  # no earlier eviction can be waiting for an adopter to count it
    pushed: int = 0
    dropped: int = 0
    disk_was_needed: bool = False
    lives: set = field(default_factory=set)


class Room:
    def __init__(self, scenario, survey, report, counts):
        self._scenario, self._report, self._counts = scenario, report, counts
        self.survey = survey
        self.step = 0
        self.crowded_at = -1  # the last step in which the lane may have been at a limit
        self.interval_at = 0  # the last step in which every process had time to look at the disk
        self.is_volume_full = False
        self._squeeze = None
        self._held_when_squeezed = self._most_processes = 0
        self._moved_dead_letters = False
        self._sizes = {}
        self._unflushed = {}  # by life: the most that its memory tier can hold

    @property
    def is_crowded(self):
        return self.crowded_at == self.step

    @property
    def was_crowded_lately(self):
        """A buffer may act on what it last saw until its next look."""
        return self.crowded_at >= self.interval_at

    def _limit(self, survey):
        share = (self._scenario.max_disk_fraction or 1) * (survey.used + survey.free)
        return min(self._scenario.max_disk_bytes, int(share))

    def note_interval(self):
        self.interval_at = self.step

    def note_neighbour(self, survey, *, took):
        self.survey, self._squeeze = survey, None
        if took:
            self._held_when_squeezed = survey.used
            if not self.was_crowded_lately:  # or earlier evictions may still be counted
                self._squeeze = Squeeze(self._limit(survey) < survey.used, self.crowded_at < 0)

    def begin_step(self, events, after, processes):
        self.step += 1
        before, self.survey = self.survey, after
        self._most_processes = max(self._most_processes, processes)
        memory, segment = self._scenario.max_memory_bytes, self._scenario.segment_bytes
        in_memory = sum(min(cost, memory) for cost in self._unflushed.values())
        # The disk is only seen between steps, so assume that all was written before any was freed.
        incoming = in_memory + sum(map(self._demand_of, events))
        if not self._scenario.may_drop:
            incoming += incoming // 2  # a reservation has to assume the worst
        peak = max(before.used + incoming, after.used)
        # A buffer keeps room back for marks and for one rewrite, and frees a segment at a time.
        if peak + segment * 3 // 2 >= min(self._limit(before), self._limit(after)):
            self.crowded_at = self.step
            self._counts["steps near a limit"] += 1
        self.is_volume_full = min(before.free - incoming, after.free) < _WRITE_OVERHEAD
        self._counts["steps"] += 1
        self._check_limits(before, after)

    def _demand_of(self, event):
        """Follow one event, and return the most disk that it asks for."""
        cost = writes = 0
        write_through = self._scenario.sync_interval == 0
        op = event.op if event.kind == "begin" else None
        if op in ("push", "offer", "push_many"):
            cost = sum(event.sizes) + 3 * ENTRY_OVERHEAD * len(event.sizes)  # with attrs
            self._unflushed[event.life] = self._unflushed.get(event.life, 0) + cost
            self._sizes.update(zip(event.numbers, event.sizes, strict=True))
            writes = write_through
        elif op in _NEEDS_DISK or event.kind == "signal":
            writes = 1
        if op in ("dead_letter", "fail", "requeue"):
            self._moved_dead_letters = True
            cost = sum(self._sizes.get(number, 0) for number in event.numbers)
        elif event.kind == "end" and event.op == "flush" and not event.error:
            self._unflushed.pop(event.life, None)
        if squeeze := self._squeeze:
            squeeze.lives.add(event.life)
            squeeze.pushed += cost + writes * _WRITE_OVERHEAD
            overflows = self._unflushed.get(event.life, 0) > self._scenario.max_memory_bytes
            squeeze.disk_was_needed |= bool(writes) or overflows
        return cost + writes * (mmap.PAGESIZE if cost else _WRITE_OVERHEAD)

    def note_end(self, life):
        self._unflushed.pop(life, None)

    def note_errors(self):
        self._squeeze = None  # room that an eviction made may be wasted on a write that fails

    def _check_limits(self, before, after):
        scenario = self._scenario
        # No lock spans the lane, and an entry that moves is written before it is deleted.
        slack = scenario.segment_bytes * (self._most_processes + self._moved_dead_letters)
        if after.used > scenario.max_disk_bytes + slack:
            self._report("over-disk-limit", f"{after.used} bytes, with a limit of {scenario.max_disk_bytes}")
        # The fraction only limits growth.
        elif after.used > max(before.used, max(self._limit(after), self._held_when_squeezed) + slack):
            self._report("over-fraction", f"grew to {after.used} bytes, with a limit of {self._limit(after)}")

    def check_eviction(self, drop, named_bytes):
        """Judge a loss for lack of room against what has come in since the neighbour took space."""
        if not (squeeze := self._squeeze):
            return
        size = drop.bytes if squeeze.counts_unnamed else named_bytes
        if size and squeeze.below_stored and not squeeze.disk_was_needed:
            message = (
                f"{drop.entries} entries went after the neighbour came, though all new ones fit in memory"
            )
            self._report("evicted-early", message)
        if drop.dead:
            return  # they go first, and may go for a reservation
        squeeze.dropped += size
        # What was in memory when the neighbour came needs room too.
        each = self._scenario.segment_bytes + self._scenario.max_memory_bytes
        if squeeze.dropped > squeeze.pushed + each * len(squeeze.lives):
            message = f"{squeeze.dropped} bytes went for at most {squeeze.pushed} since the neighbour came"
            self._report("evicted-too-much", message)
