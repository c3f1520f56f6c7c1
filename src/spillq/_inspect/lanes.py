"""Sums up lanes from what their segments' names and their processes' reports say."""

import os
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import replace

from spillq._clock import CLOCK_UNSET_MS
from spillq._format.report import Report, decode_report
from spillq._inspect.place import Place
from spillq._inspect.status import DeliveryStatus, Inspection, LaneStatus, RunStatus
from spillq._records import NOTHING, ByReason, Totals
from spillq._settings import PathLike
from spillq._storage.lmdb import names
from spillq._storage.lmdb.lane import Lane
from spillq._storage.protocol import RunInfo, Segment, Store

COMMAND_SECTION = "command"  # marks the report of a command, whose limits are not the lane's


def inspect(directory_or_url: PathLike, lane: str | None = None) -> Inspection:
    """Describe every lane of a store, or one. It changes nothing, needs no key, and is safe beside an owner.

    Raises ConfigError if there is no such directory or lane, and StoreError if it cannot be read.
    """
    return inspect_place(Place(directory_or_url), lane)


def inspect_place(place: Place, only: str | None = None) -> Inspection:
    now, lanes = time.time(), []
    for name in place.lanes(only):
        with place.reading():
            lane = summarize_lane(place.store, name, now=now)
            if place.directory:
                lane = replace(lane, unreadable_files=_unreadable_files(place.directory / name))
        lanes.append(lane)
    return Inspection(str(place), now, lanes)


def survey(store: Store, name: str) -> list[RunInfo]:
    with closing(store.connect(name)) as session:
        return session.survey()


def summarize_lane(store: Store, name: str, *, now: float | None = None) -> LaneStatus:
    """Sum up what is stored in one lane. It raises what the store does."""
    runs = survey(store, name)
    reports = [decode_report(run.report) for run in runs]
    statuses = [_run_status(run, report) for run, report in zip(runs, reports, strict=True)]
    segments = [segment for run in runs for segment in run.segments]
    pending, dead = _totals(segments, dead=False), _totals(segments, dead=True)
    counts = [report.stats for report in reports if report]
    dropped = ByReason()
    for stats in counts:
        for reason, totals in stats.dropped.items():
            dropped[reason] += totals
    # A closed run's rate and errors are history, even if another process has adopted it since.
    current = sorted(newest_of_each_owner(statuses) or statuses, key=_report_time)[::-1]
    live_counts = [run.stats for run in current if run.owner and run.stats]
    limits = newest_limits(reports)
    return LaneStatus(
        name=name,
        owners=sorted({run.holder for run in runs if run.holder}),
        entries=pending.entries,
        events=pending.events,
        bytes=pending.bytes,
        stranded_entries=sum(run.entries for run in statuses if not run.owner),
        dead_entries=dead.entries,
        dead_bytes=dead.bytes,
        disk_bytes=sum(run.disk_bytes for run in statuses),
        oldest_age=_oldest_age(segments, time.time() if now is None else now),
        encrypted=any(run.encrypted for run in statuses),
        limit=_binding_limit(limits) if limits else None,
        disk_limit_bytes=limits.stats.disk_limit_bytes if limits else None,
        headroom_seconds=min(_known(stats.headroom_seconds for stats in live_counts), default=None),
        dropped_entries=sum(stats.dropped_entries for stats in counts),
        dropped=dropped,
        last_drop_at=max(_known(stats.last_drop_at for stats in counts), default=None),
        store_error=next((stats.store_error for stats in live_counts if stats.store_error), None),
        delivery=next((run.delivery for run in current if run.delivery), None),
        runs=statuses,
    )


def newest_limits(reports: Iterable[Report | None]) -> Report | None:
    """The last report of a process that had the lane's own limits."""
    own = [report for report in reports if report and COMMAND_SECTION not in report.sections]
    return max(own, key=lambda report: report.at, default=None)


def _binding_limit(report: Report) -> str:
    """The setting whose limit the reporting process was nearest to."""
    stats = report.stats
    disk = "max_disk_fraction" if stats.disk_limit_bytes < report.max_disk_bytes else "max_disk_bytes"
    shares = {disk: stats.disk_bytes / max(stats.disk_limit_bytes, 1)}
    if report.max_entries:
        pending = stats.memory_entries + stats.disk_entries + stats.leased_entries
        shares["max_entries"] = pending / report.max_entries
    if report.max_age:
        shares["max_age"] = (stats.oldest_age or 0.0) / report.max_age
    return max(shares, key=shares.__getitem__)


def newest_of_each_owner(runs: Iterable[RunStatus]) -> list[RunStatus]:
    """A live process's older reports came with the runs that it adopted."""
    return list({run.owner: run for run in sorted(runs, key=_report_time) if run.owner}.values())


def _report_time(run: RunStatus) -> float:
    return run.reported_at or 0.0


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _totals(segments: Iterable[Segment], *, dead: bool) -> Totals:
    return sum((it.live for it in segments if it.key.dead == dead and it.live), NOTHING)


def _oldest_age(segments: Iterable[Segment], now: float) -> float | None:
    times = [it.summary.oldest_ms for it in segments if it.live and not it.key.dead]
    oldest = min((ms for ms in times if ms > CLOCK_UNSET_MS), default=None)
    return None if oldest is None else max(now - oldest / 1000, 0.0)


def _run_status(run: RunInfo, report: Report | None) -> RunStatus:
    try:
        delivery = msgspec.convert(report and report.sections.get("delivery"), DeliveryStatus)
    except msgspec.ValidationError:
        delivery = None
    return RunStatus(
        id=run.id,
        owner=run.holder,
        entries=_totals(run.segments, dead=False).entries,
        dead_entries=_totals(run.segments, dead=True).entries,
        disk_bytes=sum(segment.stored_bytes for segment in run.segments),
        encrypted=bool(run.key_id and run.segments),
        reported_at=report.at if report else None,
        stats=report.stats if report else None,
        delivery=delivery,
    )


def _unreadable_files(path: Path) -> list[str]:
    lane = Lane(path)
    newer = [f"{path}/{name}" for name in lane.entries() if names.is_newer_format(name)]
    denied = [run for run, _ in lane.runs() if not os.access(run, os.R_OK | os.X_OK) and os.path.exists(run)]
    return [*lane.set_aside(), *newer, *denied]
