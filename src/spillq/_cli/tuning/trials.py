"""Runs of the real buffer: an outage with time sped up, and pushes in real time."""

import math
import random
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict

from spillq import BufferSettings, Clock, RetryBuffer, StoreError
from spillq._cli.tuning.workload import Workload
from spillq._clock import SystemClock
from spillq._settings import write_delay_for
from spillq._units import MIB

_MOST_PUSH_CALLS = 15_000  # these bound a trial's work; a longer outage is extrapolated
_MOST_ENTRIES = 150_000
_MOST_BYTES = 24 * MIB
_QUICK_COMMITS = 150
_SEGMENT_COMMITS = 2000  # enough to fill a segment, so that its fixed cost counts in its true share
_EMPTY_SEGMENT = 12 << 10  # bytes, which a short trial would count many times over
_TIME_STAMP = 0.001  # pushes this close together share one
_LATENCY_SECONDS = 0.25
_LEAST_PACE = 2000.0  # pushes a second, so that a slow workload still gives enough samples


class Candidate(NamedTuple):
    max_memory_bytes: int
    flush_ratio: float
    sync_interval: float | None


class Outage(NamedTuple):
    disk_per_entry: float
    written_per_entry: float
    top_push_rate: float  # entries a second
    drain_rate: float


class _TrialClock(SystemClock):
    """Moves when told to and wakes nobody, so that the trial decides when each commit happens."""

    def __init__(self) -> None:
        self.now = 0.0
        self._epoch = time.time()

    def monotonic(self) -> float:
        return self.now

    def time(self) -> float:
        return self.now + self._epoch

    def timeout(self, until: float, wake: Callable[[], object]) -> float:
        return 0.0 if until <= self.now else 3600.0


@contextmanager
def _scratch_buffer(
    folder: Path, candidate: Candidate, disk: int, clock: Clock
) -> Iterator[RetryBuffer[bytes]]:
    # Every setting is given, so that no variable applies.
    settings = {name: getattr(BufferSettings(), name) for name in BufferSettings.__struct_fields__}
    settings |= {**candidate._asdict(), "max_disk_bytes": disk, "max_disk_fraction": None}
    with tempfile.TemporaryDirectory(prefix="spillq-tune-", dir=folder) as directory:
        buffer: RetryBuffer[bytes]
        with RetryBuffer(**{**settings, "directory": directory, "clock": clock}) as buffer:
            yield buffer


def _written_bytes() -> int:
    """As the kernel counts them: every page that was dirtied, rewrites and directories included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_oublock * 512


def run_outage(
    folder: Path, workload: Workload, candidate: Candidate, disk: int, *, thorough: bool
) -> Outage:
    """Push with nothing consumed, for the whole outage or as much of it as is quick to run. Then drain."""
    most_commits = _SEGMENT_COMMITS if thorough else _QUICK_COMMITS
    clock, payloads, jitter = _TrialClock(), workload.payloads(), random.Random(0)
    group = 1 if candidate.sync_interval == 0 else math.ceil(workload.rate * _TIME_STAMP)
    total = min(workload.entries, _MOST_ENTRIES, group * _MOST_PUSH_CALLS)
    total = min(total, max(int(_MOST_BYTES / workload.entry_size), 2))
    with _scratch_buffer(folder, candidate, disk, clock) as buffer:
        delay = math.inf if candidate.sync_interval is None else write_delay_for(candidate.sync_interval)
        written, busy = _written_bytes(), 0.0
        pushed, commits, due = 0, 0, math.inf
        while pushed < total and commits < most_commits:
            batch = list(islice(payloads, min(group, total - pushed)))
            started = time.perf_counter()
            buffer.push_many(batch)
            pushed, due = pushed + len(batch), min(due, clock.now + delay)
            arrival = (pushed + jitter.uniform(0, 0.01)) / workload.rate
            if arrival >= due or candidate.sync_interval == 0:
                if candidate.sync_interval:
                    buffer.sync()
                commits, due = commits + 1, math.inf
                if buffer.stats().disk_available_bytes < disk // 8:
                    total = pushed  # so that nothing is dropped
            clock.now = arrival
            busy += time.perf_counter() - started
        buffer.close()  # which folds the last journal
        stats = buffer.stats()
        if stats.store_error:
            raise StoreError(f"a trial in {folder} failed: {stats.store_error}")
        written = max(_written_bytes() - written, stats.disk_written_bytes)
        with RetryBuffer[bytes](**asdict(buffer.settings), clock=clock) as reopened:
            drain_rate = _drain(reopened)
    is_short = not thorough and pushed < workload.entries
    stored = max(stats.disk_bytes - is_short * _EMPTY_SEGMENT, 1)
    per_entry = stored / max(pushed - stats.dropped_entries, 1)
    return Outage(per_entry, written / pushed, pushed / busy, drain_rate)


def _drain(buffer: RetryBuffer[bytes]) -> float:
    started, drained = time.perf_counter(), 0
    while lease := buffer.lease():
        drained += len(lease.payloads)
        lease.ack()
    return drained / (time.perf_counter() - started)


def push_latency(folder: Path, workload: Workload, candidate: Candidate, disk: int) -> tuple[float, float]:
    """The 99th percentile and the worst of pushes in real time, across the one that fills memory."""
    pace, payloads = max(workload.rate, _LEAST_PACE), workload.payloads()
    fitting = int(candidate.max_memory_bytes / workload.entry_cost)
    samples = max(min(int(pace * _LATENCY_SECONDS), 20_000, int(_MOST_BYTES / workload.entry_size)), 4)
    timed = list(islice(payloads, samples))
    took = []
    with _scratch_buffer(folder, candidate, disk, SystemClock()) as buffer:
        buffer.push_many(islice(payloads, max(fitting - samples // 4, 0)))
        if candidate.sync_interval is not None:
            buffer.sync()
        begun = time.perf_counter()
        for index, payload in enumerate(timed):
            if (early := begun + index / pace - time.perf_counter()) > 0:
                time.sleep(early)
            started = time.perf_counter()
            buffer.push(payload)
            took.append(time.perf_counter() - started)
            if started - begun > 2 * _LATENCY_SECONDS:
                break
    took.sort()
    return took[len(took) * 99 // 100], took[-1]
