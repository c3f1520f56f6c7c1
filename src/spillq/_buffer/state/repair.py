"""Making the state whole again after a signal handler has raised in the middle of a turn.

Python cannot hold a handler off, so a transition may stop anywhere. Entries join their new place before they
leave the old one, or else have a stored copy; so at worst an entry on its way out is repeated.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from itertools import starmap

from spillq._buffer.state.log import Log
from spillq._buffer.state.state import State
from spillq._format.chunk import Chunk, Run
from spillq._format.chunk_list import ChunkList
from spillq._numbers import NumberSet
from spillq._ranges import RangeMap
from spillq._records import NOTHING, DropReason, Totals

Placed = defaultdict[Run, RangeMap[bool]]


def repair(state: State) -> None:
    """Give every entry one place, and work out every sum and timer again."""
    leases, ledger = state.leases, state.ledger
    placed: Placed = defaultdict(RangeMap)
    for lease in list(leases.active):
        _refile(lease.unsettled, placed)
        if lease.unsettled.chunks:
            leases.set_expiry(lease, lease.expires_at)
        else:
            del leases.active[lease]
    leased = list(state.leased_chunks())
    leases.entries, leases.cost = sum(map(len, leased)), sum(chunk.cost for chunk in leased)
    leases._maybe_unwritten, leases._maybe_resident = dict(leases.active), dict(leases.active)
    _repair_log(state, state.live, leased, placed)
    leases.cut_at(state.run, state.live.resident)
    state.live.scans.reopen_all()
    _repair_log(state, state.dead, [], defaultdict(RangeMap))
    ledger.dropped_entries = sum(totals.entries for totals in ledger.dropped.values())
    left = ledger.consumed + ledger.handed_over + ledger.dropped_entries
    surplus = state.pending + state.dead.entries + left - ledger.recovered - ledger.pushed
    if surplus >= 0:  # a push that had yet to be counted, or an entry that is now in two places
        ledger.pushed += surplus
    else:
        _count_missing(state, -surplus)
    state._leaving = None
    state.jobs.wake_worker()


def _count_missing(state: State, entries: int) -> None:
    """Finish counting the entries that were on their way out. Any others are lost, and never consumed."""
    log, outcome, part = state._leaving or (state.live, DropReason.CORRUPT, None)
    totals = part.totals if part and len(part) == entries else Totals(entries, entries, 0)
    state._count_out(log, totals, outcome, ())


def _refile(listed: ChunkList, placed: Placed) -> None:
    """Rebuild a list without the entries that already have a place."""
    rebuilt = ChunkList()
    for chunk in listed.chunks:
        chunk.reweigh()
        spans = chunk.spans() if chunk else []
        parts = [part for span in spans for part in placed[chunk.run].cover(*span)]
        free = [(start, end) for start, end, taken in parts if not taken]
        for part in [chunk] if free and free == spans else starmap(chunk.slice, free):
            rebuilt.add(part)
        for span in spans:
            placed[chunk.run].set(*span, True)
    listed.chunks, listed.entries = rebuilt.chunks, rebuilt.entries
    listed.size, listed.cost = rebuilt.size, rebuilt.cost


def _repair_log(state: State, log: Log, leased: list[Chunk], placed: Placed) -> None:
    memory = log.memory
    memory.tail.reweigh()  # first, since the count goes on from its sums
    log.count_appended(state.now)  # fast pushes
    memory.close_tail()
    for listed in (memory.ready, memory.delayed, log.disk.cache):
        _refile(listed, placed)
    memory.due[:] = [(chunk.retry.not_before, chunk.start, chunk.end) for chunk in memory.delayed.chunks]
    heapq.heapify(memory.due)
    log.unwritten_cost = sum(chunk.cost for chunk in state.unwritten(log))
    loaded = [*leased, *memory.ready.chunks, *memory.delayed.chunks, *log.disk.cache.chunks]
    for move in [move for move in state.moves.begun if move.source is log and not move.segment.gone]:
        part = move.part
        if placed[part.run].within(part.start, part.end):  # it was being undone
            del state.moves.begun[move]
        else:
            placed[part.run].set(part.start, part.end, True)
            loaded.append(part)
    _repair_disk_tier(log, loaded, placed, state.now)


def _repair_disk_tier(log: Log, loaded: Iterable[Chunk], placed: Placed, now: float) -> None:
    """Whatever a segment holds that is neither settled nor loaded is only on disk."""
    disk = log.disk
    for segment in disk.segments:
        segment.unloaded, segment.unread, segment.delayed = segment.live, NumberSet(), RangeMap()
        segment.due_spans = {}
    for chunk in loaded:
        if home := disk.find(chunk.run, chunk.start):
            home.unloaded -= chunk.totals
    disk.due.clear()
    for segment in disk.segments:
        segment.unloaded = segment.unloaded or NOTHING
        for low, high, taken in placed[segment.run].cover(segment.first, segment.end):
            if segment.unloaded and not taken:
                disk.offer_unsettled(segment, low, high, now)
    disk.unloaded = sum((segment.unloaded for segment in disk.segments), NOTHING)
    if oldest := log.memory.oldest():  # a spill that was cut short has not moved its frontier
        spilled = [end for it in disk.segments if it.run is log.run for _, end in it.unread.spans()]
        log.resident = max(log.resident, min(max(spilled, default=0), oldest.start))
