"""The state as users see them, and as they are published for onlookers."""

import msgspec

from spillq._buffer.state.state import State
from spillq._format.report import Report
from spillq._records import ByReason, Stats

_IDLE_RATE = 1.0  # bytes a second; below this there is no rate to estimate from


def stats_of(state: State) -> Stats:
    ledger, live, dead, budget = state.ledger, state.live, state.dead, state.budget
    memory_available = max(state.settings.max_memory_bytes - state.overflow.memory_cost(), 0)
    disk_limit = budget.limit if state.overflow.has_disk else 0
    disk_available = min(max(budget.available, 0), disk_limit)
    drained_bytes = sum(segment.stored_bytes for log in (live, dead) for segment in log.disk.drained)
    return Stats(
        memory_entries=live.memory.entries,
        memory_bytes=live.memory.cost,
        memory_available_bytes=memory_available,
        disk_entries=live.disk.entries,
        disk_bytes=live.disk.stored_bytes + dead.disk.stored_bytes - drained_bytes,
        disk_available_bytes=disk_available,
        disk_limit_bytes=disk_limit,
        disk_written_bytes=ledger.disk_written_bytes,
        leased_entries=state.leases.entries,
        dead_entries=dead.entries,
        dead_bytes=dead.memory.size + dead.disk.cache.size + dead.disk.unloaded.bytes,
        oldest_age=_oldest_age(state),
        headroom_seconds=_headroom(state, memory_available, disk_available),
        pushed=ledger.pushed,
        recovered=ledger.recovered,
        consumed=ledger.consumed,
        handed_over=ledger.handed_over,
        duplicates=ledger.duplicates,
        refused=ledger.refused,
        failed_attempts=ledger.failed_attempts,
        dropped_entries=ledger.dropped_entries,
        dropped=ByReason(ledger.dropped),
        last_drop_at=ledger.last_drop_at,
        store_error=str(state.jobs.error) if state.jobs.error else None,
    )


def _oldest_age(state: State) -> float | None:
    times = [chunk.oldest for chunk in (state.live.memory.oldest(), *state.leased_chunks()) if chunk]
    if (on_disk := state.live.disk.oldest_time()) is not None:
        times.append(on_disk)
    return max(state.now - min(times), 0.0) if times else None


def _headroom(state: State, memory_available: int, disk_available: int) -> float | None:
    """Seconds until the first limit is met, if nothing is consumed and pushes go on as lately."""
    ledger, settings = state.ledger, state.settings
    rate = ledger.push_rate(state.now)
    if rate < _IDLE_RATE:
        return None
    room: float = memory_available
    if state.overflow.has_disk:
        # Entries in memory need disk room too: for their copies, and at close.
        room = disk_available / max(ledger.stored_per_cost, 1e-6) - state.live.unwritten_cost
    if settings.max_entries is not None and ledger.pushed:
        room = min(room, (settings.max_entries - state.pending) * ledger.pushed_cost / ledger.pushed)
    seconds = room / rate
    if settings.max_age is not None:
        seconds = min(seconds, settings.max_age - (_oldest_age(state) or 0.0))
    return max(seconds, 0.0)


def take_report(state: State) -> bytes:
    settings, state.outbox.is_report_stale = state.settings, False
    limits = settings.max_memory_bytes, settings.max_disk_bytes, settings.max_disk_fraction
    bounds = settings.max_entries, settings.max_age, state.budget.ceiling
    at = state.now + state.follow_wall_clock()
    sections = {name: it() if callable(it) else it for name, it in state.outbox.sections.items()}
    report = Report(at, stats_of(state), *limits, sections, *bounds)
    return msgspec.json.encode(report)
