"""From trials to a recommendation."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from spillq import BufferSettings
from spillq._cli.tuning.trials import Candidate, Outage, push_latency, run_outage
from spillq._cli.tuning.workload import Workload
from spillq._settings import show_setting
from spillq._units import GIB, KIB, MIB, format_size

DAY = 86_400

_MARGIN = 1.3  # for what a trial cannot see: other payloads, a full segment's slack, a busier machine
_RESERVED_SHARE = 1 / 32  # of the limit, which the buffer keeps back for marks and rewrites
_MEMORY_SECONDS = 4  # of traffic: what waits for one commit, and room to ride out a slow one
_INTERVALS = (0.0, 1.0, 10.0, 60.0, None)
_UNNOTICED_STALL = 0.02  # seconds


class Wishes(NamedTuple):
    max_loss: float | None  # seconds
    max_memory: int
    max_writes: int | None  # bytes a day
    send_rate: float | None  # entries a second that the destination takes


class Result(Struct, frozen=True, kw_only=True):
    """What one candidate did. Times are seconds."""

    max_memory_bytes: int
    flush_ratio: float
    sync_interval: float | None
    disk_needed_bytes: int
    outage_survived: float = 0.0  # within the recommended disk limit
    push_p99: float
    push_worst: float
    kill_loses_entries: int
    written_bytes_per_day: int  # of outage
    catch_up: float | None  # None for never
    keeps_up: bool
    recommended: bool = False

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.max_memory_bytes, self.flush_ratio, self.sync_interval)


class Advice(Struct, frozen=True):
    settings: dict[str, object]
    toml: str
    candidates: list[Result]
    unmet: list[str]  # the wishes that the recommendation falls short of


def candidates_for(workload: Workload, wishes: Wishes) -> list[Candidate]:
    """In order of preference, among those with one sync interval."""
    least = max(MIB, 2 * workload.largest_entry)
    wanted = max(_MEMORY_SECONDS * workload.rate * workload.entry_cost, 4 * least)
    memory = min(1 << math.ceil(math.log2(wanted)), wishes.max_memory)
    usual = 1.0 if wishes.max_loss is None else wishes.max_loss
    found = [Candidate(memory, 0.5, it) for it in sorted({*_INTERVALS, usual}, key=_loss_order)]
    sizes = (size for size in (4 * memory, memory // 4) if least <= size <= wishes.max_memory)
    found += [Candidate(memory, 0.25, it) for it in (None, usual)]
    return [*found, *(Candidate(size, 0.5, usual) for size in sizes)]


def _loss_order(interval: float | None) -> float:
    return math.inf if interval is None else interval


def advise(
    folder: Path,
    workload: Workload,
    wishes: Wishes,
    candidates: list[Candidate],
    advance: Callable[[float], None],
) -> Advice:
    results = []
    for candidate in candidates:
        roomy = max(GIB, 4 * candidate.max_memory_bytes)
        outage = run_outage(folder, workload, candidate, roomy, thorough=False)
        latency = push_latency(folder, workload, candidate, roomy)
        results.append(_result(workload, wishes, candidate, outage, latency))
        advance(1)
    best = _choose(results, wishes)
    # Files and blocks are sized from the disk limit, so the choice runs again under its own.
    trial_limit = _disk_limit(workload, best.disk_needed_bytes)
    outage = run_outage(folder, workload, best.candidate, trial_limit, thorough=True)
    needed = math.ceil(outage.disk_per_entry * workload.entries)
    results = [  # the same commits make the same files
        replace(it, disk_needed_bytes=needed, recommended=it is best)
        if it.sync_interval == best.sync_interval
        else it
        for it in results
    ]
    advance(1)
    disk = _disk_limit(workload, needed)
    usable = (disk - _fixed_cost(workload)) * (1 - _RESERVED_SHARE)
    results = [replace(it, outage_survived=workload.outage * usable / it.disk_needed_bytes) for it in results]
    free = shutil.disk_usage(folder).free
    settings = _settings(best.candidate, disk, free)
    return Advice(settings, _toml(settings), results, _unmet(best, wishes, disk, free))


def _result(
    workload: Workload, wishes: Wishes, candidate: Candidate, outage: Outage, latency: tuple[float, float]
) -> Result:
    exposed = workload.rate * _loss_order(candidate.sync_interval)
    in_memory = candidate.max_memory_bytes / workload.entry_cost
    spare = min(outage.drain_rate, wishes.send_rate or math.inf) - workload.rate
    return Result(
        max_memory_bytes=candidate.max_memory_bytes,
        flush_ratio=candidate.flush_ratio,
        sync_interval=candidate.sync_interval,
        disk_needed_bytes=math.ceil(outage.disk_per_entry * workload.entries),
        push_p99=latency[0],
        push_worst=latency[1],
        kill_loses_entries=math.ceil(min(exposed, in_memory, workload.entries)),
        written_bytes_per_day=round(outage.written_per_entry * workload.rate * DAY),
        catch_up=workload.entries / spare if spare > 0 else None,
        keeps_up=outage.top_push_rate >= workload.rate,
    )


def _choose(results: list[Result], wishes: Wishes) -> Result:
    """The fewest commits that the bearable loss allows; more loss only if no limit on it was given."""
    bearable = 1.0 if wishes.max_loss is None else wishes.max_loss
    allowed = [it for it in results if wishes.max_loss is None or _loss_order(it.sync_interval) <= bearable]

    def faults(result: Result) -> tuple[bool, bool, float, bool]:
        wears = result.written_bytes_per_day > (wishes.max_writes or math.inf)
        distance = abs(_loss_order(result.sync_interval) - bearable)
        return not result.keeps_up, wears, distance, result.push_p99 > _UNNOTICED_STALL

    return min(allowed, key=faults)


def _fixed_cost(workload: Workload) -> int:
    """The directories and the report, and room for the block that is being written."""
    return 64 * KIB + 2 * workload.largest_entry


def _disk_limit(workload: Workload, needed: int) -> int:
    size = max(needed * _MARGIN / (1 - _RESERVED_SHARE) + _fixed_cost(workload), MIB)
    step = GIB if size >= 32 * GIB else MIB if size >= 8 * MIB else 128 * KIB
    return math.ceil(size / step) * step


def _settings(candidate: Candidate, disk: int, free: int) -> dict[str, object]:
    settings: dict[str, object] = {**candidate._asdict(), "max_disk_bytes": disk}
    if disk > free * (BufferSettings().max_disk_fraction or 1.0):  # or the default share would bind first
        settings["max_disk_fraction"] = min(math.ceil(100 * disk / max(free, 1)) / 100, 1.0)
    return settings


def _toml(settings: dict[str, object]) -> str:
    lines = ["[buffer]"]
    for name, value in settings.items():
        text = show_setting(name, value)
        lines.append(f"{name} = {text}" if text == str(value) else f'{name} = "{text}"')
    return "\n".join(lines) + "\n"


def _unmet(best: Result, wishes: Wishes, disk: int, free: int) -> list[str]:
    unmet = []
    if disk > free:
        unmet.append(
            f"this outage needs {format_size(disk)} of disk, and only {format_size(free)} is free here"
        )
    if not best.keeps_up:
        unmet.append("this machine could not push at that rate; spread the load, or raise --max-loss")
    if wishes.max_writes and best.written_bytes_per_day > wishes.max_writes:
        unmet.append(
            f"it writes {format_size(best.written_bytes_per_day)} a day; raise --max-loss or --max-writes"
        )
    if best.catch_up is None:
        unmet.append("delivery is no faster than the traffic, so the backlog would never drain")
    return unmet
