"""The store protocol over one lane's keys.

Any call may have been carried out although it raised, and the server may have forgotten calls that it
answered. So each call has a serial number, which fences off late arrivals and reveals gaps, and after any
doubt the session audits what it believes it holds.
"""

import math
import os
import re
import socket
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from typing import Any

from spillq import StoreError, Totals
from spillq._records import NOTHING
from spillq._storage.notices import Notices
from spillq._storage.protocol import (
    Block,
    Fate,
    Marks,
    News,
    OverLimit,
    RunInfo,
    Segment,
    SegmentGone,
    SegmentKey,
    Usage,
    summarize,
)
from spillq.redis import _layout as layout
from spillq.redis._layout import SESSION, Keys, Row, name_of
from spillq.redis._server import Argument, Link
from spillq.redis._survey import survey

_LONGEST_POLL_INTERVAL = 0.5
_MEMORY_FACT = re.compile(rb"^(used_memory|maxmemory|maxmemory_policy):(\S+)", re.MULTILINE)


def _names(keys: Iterable[SegmentKey]) -> bytes:
    return b" ".join(map(name_of, keys))


def _counts(totals: Totals) -> str:
    return f"{totals.entries} {totals.events} {totals.bytes}"


def _kind(dead: bool) -> str:
    return "dead" if dead else "live"


class RedisSession:
    shared = True

    def __init__(self, link: Link, keys: Keys, takeover_after: float) -> None:
        self.poll_interval = min(_LONGEST_POLL_INTERVAL, takeover_after / 4)
        self._link = link
        self._keys = keys
        self._takeover_after = takeover_after
        self._run = self._key_id = self._process = ""
        self._rank = self._serial = self._reserved = 0
        self._held: set[SegmentKey] = set()
        self._lost: dict[SegmentKey, Fate] = {}  # of the held
        self._unwanted: set[SegmentKey] = set()  # the next call removes these
        self._in_doubt = self._failing = self._loss_untold = False
        self._ousted_at = b""
        self._balance = NOTHING
        self._may_oust_from = -math.inf
        self._last_read: tuple[SegmentKey, list[Block]] | None = None  # a segment may be read in parts
        self._notices = Notices()

    def _call(self, operation: str, *arguments: Argument) -> Any:
        self._serial += 1
        if self._failing:  # the others may have been cut off too, and get the time to come back
            self._may_oust_from = time.monotonic() + self._takeover_after
        caller = self._run, self._key_id, self._serial, math.ceil(self._takeover_after * 1000)
        may_oust = int(time.monotonic() >= self._may_oust_from)
        upkeep = may_oust, self._process, _names(self._unwanted), self._reserved
        try:
            in_step, result = self._link.run(SESSION, self._keys, operation, *caller, *upkeep, *arguments)
        except BaseException:
            self._in_doubt = True
            self._failing = operation != "append"  # a server that is only full has cut nobody off
            raise
        self._in_doubt |= not in_step
        self._failing = False
        self._unwanted.clear()
        return result

    def _may_still_hold(self, key: SegmentKey) -> bool:
        """An evicted segment stays this session's on the server, until it is deleted."""
        return key in self._held and self._lost.get(key) in (None, Fate.EVICTED)

    def _audit(self) -> None:
        unsure = [key for key in self._held if self._may_still_hold(key)]
        ousted_at, lost = self._call("audit", _names(unsure))
        # What has vanished was delivered by whoever took it over. If nobody did, the server has lost it.
        missing = Fate.TAKEN if ousted_at not in (b"", self._ousted_at) else Fate.DAMAGED
        self._ousted_at, self._in_doubt = ousted_at, False
        for name, how in lost:
            fate = missing if how == b"missing" else Fate(how.decode())
            self._lost[layout.key_of(name)] = fate
            if fate is Fate.DAMAGED:
                self._loss_untold = True
                self._warn("has lost data that it had accepted; see that it keeps an append-only file")

    def _call_on_held(self, operation: str, key: SegmentKey, *arguments: Argument) -> int:
        """Call an operation that returns zero unless this session has the segment."""
        if self._may_still_hold(key):
            if result := self._call(operation, name_of(key), *arguments):
                return int(result)
            self._audit()
        raise self._gone(key, self._lost.get(key, Fate.TAKEN))

    def _gone(self, key: SegmentKey, fate: Fate) -> SegmentGone:
        return SegmentGone(fate, f"{self._link.location}: segment {name_of(key).decode()} is {fate.value}")

    def _forget(self, key: SegmentKey) -> None:
        self._held.discard(key)
        self._lost.pop(key, None)
        if self._last_read and self._last_read[0] == key:
            self._last_read = None

    def _warn(self, message: str) -> None:
        self._notices.add(f"{self._link.location} {message}")

    def survey(self) -> list[RunInfo]:
        return survey(self._link, self._keys)

    def open(self, run: str, key_id: str) -> None:
        self._run, self._key_id = run, key_id  # every call registers the run, so this one needs no I/O
        self._process = f"{os.getpid()}@{socket.gethostname()}"

    def append(
        self, blocks: Sequence[Block], *, dead: bool, onto: SegmentKey | None, limit: int | None = None
    ) -> Segment:
        if self._in_doubt:
            self._audit()
        if self._loss_untold:  # older entries that are still in memory have to be written again first
            raise SegmentGone(Fate.DAMAGED, f"{self._link.location} has lost segments of this run")
        summary, data = summarize(blocks), layout.pack_blocks(blocks)
        key = SegmentKey(self._run, dead, summary.first)
        label = summary.pack(), self._rank, summary.newest_ms, summary.totals.bytes
        try:
            rank = self._call("append", name_of(key), *label, "" if limit is None else limit, data)
        except BaseException:
            self._unwanted.add(key)
            raise
        if not rank:
            raise OverLimit(f"{self._link.location}: the limit of {limit} bytes leaves no room")
        self._rank = rank
        self._forget(key)
        self._held.add(key)
        return Segment(key, summary, len(data) + layout.SEGMENT_OVERHEAD, rank, self._key_id)

    def sync(self) -> None:
        """Every change has been acknowledged already; how durable that is, the server's settings decide."""

    def read(self, key: SegmentKey, start: int) -> Generator[Block]:
        blocks: list[Block] | None
        if self._last_read and self._last_read[0] == key:
            blocks = self._last_read[1]
        else:  # outside the script, which would copy it twice more
            blocks = layout.unpack_blocks(self._link.get_field(self._keys.blocks, name_of(key)) or b"")
        self._call_on_held("check", key)
        if blocks is None:
            raise self._gone(key, Fate.DAMAGED)
        self._last_read = key, blocks
        after = start.to_bytes(8)  # a header starts with the block's end
        yield from (block for block in blocks if block.header[:8] > after)

    def mark(self, key: SegmentKey, marks: Marks) -> None:
        self._call_on_held("mark", key, layout.pack_marks(marks))

    def rewrite(self, key: SegmentKey, blocks: Sequence[Block]) -> int:
        self._last_read = None
        return self._call_on_held("rewrite", key, layout.pack_blocks(blocks))

    def delete(self, key: SegmentKey, *, damaged: bool) -> None:
        if self._may_still_hold(key):
            self._call("delete", name_of(key), int(damaged))
        self._forget(key)

    def claim(self, *, dead: bool) -> list[Segment]:
        if self._in_doubt:
            self._audit()  # frees what an unanswered claim took, which is older than the rest
        claimed = [Row(*row).segment for row in self._call("claim", _kind(dead))]
        # These were taken over and freed again, and the caller has yet to hear of it.
        if stale := [segment.key for segment in claimed if segment.key in self._held]:
            self._lost.update(dict.fromkeys(stale, Fate.TAKEN))
            self._call("release", _names(stale))
        segments = [segment for segment in claimed if segment.key not in self._held]
        self._held.update(segment.key for segment in segments)
        return segments

    def release(self, keys: Iterable[SegmentKey]) -> None:
        keys = list(keys)
        self._call("release", _names(keys))
        for key in keys:
            self._forget(key)

    def trim(self, *, dead: bool, before_ms: int) -> Totals | None:
        row = self._call("trim", _kind(dead), before_ms)
        if not row:
            return None if row is None else NOTHING
        segment = Row(*row).segment
        self._unwanted.add(segment.key)
        return segment.live

    def reserve(self, size: int) -> Usage:
        """Have other sessions count `size` bytes as used, whether or not they fit, and return the usage.

        It replaces the last reservation, and an append does not lower it. If this raises, the next call
        that reaches the server sets it.
        """
        self._reserved = size
        return self.usage()

    def usage(self) -> Usage:
        stored, reserved, memory = self._call("usage")
        facts = dict(_MEMORY_FACT.findall(memory))
        most = int(facts.get(b"maxmemory", 0))
        if most and facts.get(b"maxmemory_policy", b"").startswith(b"allkeys"):
            self._warn("may evict stored entries uncounted; set its maxmemory-policy to noeviction")
        free = most - int(facts.get(b"used_memory", 0))
        # On a server that others have overfilled, a share of no free space would evict the whole backlog.
        # Reserved room is not also free, or it would raise a limit that is a share of the two together.
        return Usage(stored + reserved, max(free - reserved, 0) if free > 0 else None)

    def poll(self, *, consuming: bool) -> News:
        claimable, foreign, set_aside = self._call("poll")
        if self._in_doubt:
            self._audit()
        if foreign:
            self._warn("has entries that are encrypted with another key; they are left as they are")
        if set_aside:
            self._warn(f"has data that could not be read; it is set aside in the hash {self._keys.damaged}")
        self._loss_untold = False
        return News(dict(self._lost), claimable=bool(claimable), warnings=self._notices.take())

    def tally(self, balance: Totals, *, keep: bool) -> Totals:
        if self._failing:  # it is not worth another time-out
            raise StoreError(f"{self._link.location} has not answered")
        held = self._call("tally", int(keep), _counts(balance), _counts(self._balance))
        self._balance = balance
        return Totals(*held)

    def publish(self, report: bytes) -> None:
        if not self._failing:  # it is not worth another time-out
            self._call("publish", report)

    def close(self) -> None:
        try:
            if self._serial and not self._failing:
                with suppress(StoreError):  # without this call, what it holds waits for a takeover
                    self._call("close")
        finally:
            self._serial = 0
            self._link.close()
