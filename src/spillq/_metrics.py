"""The figures that spillq publishes about itself, whichever library carries them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from spillq import ConfigError, DropReason, HeldUp, RetryBuffer, Stats
from spillq._buffer import overview_of
from spillq._delivery.scrubbing import attrs_text
from spillq._inspect.lanes import newest_of_each_owner, summarize_lane
from spillq._inspect.status import DeliveryStatus, LaneStatus
from spillq._records import MOST_HELD_UP

if TYPE_CHECKING:
    from spillq._delivery.status import ForwarderStatus


class Figure(NamedTuple):
    meaning: str
    unit: str = ""
    counter: bool = False


FIGURES = {
    "entries": Figure("Pending entries, by tier."),
    "used_bytes": Figure("Bytes that count against each tier's limit.", "By"),
    "limit_bytes": Figure("The limit in force for each tier.", "By"),
    "oldest_age_seconds": Figure("The age of the oldest pending entry; 0 if there is none.", "s"),
    "headroom_seconds": Figure("Time until a limit is met if nothing is delivered; absent when idle.", "s"),
    "dead_letters": Figure("Dead letters that are kept."),
    "dead_letter_bytes": Figure("Payload bytes of the dead letters.", "By"),
    "last_drop_timestamp_seconds": Figure("When data was last dropped; 0 if never.", "s"),
    "store_failing": Figure("1 while the persisted tier cannot be written or surveyed."),
    "circuit_open": Figure("1 while a forwarder has stopped sending, apart from probes."),
    "paused": Figure("1 while a forwarder is paused, by reason."),
    "held_up_partitions": Figure("Partitions whose delivery is in trouble."),
    "held_up_since_timestamp_seconds": Figure("Since when each of the 16 longest held up has been so.", "s"),
    "dropped_entries": Figure("Entries lost, by reason.", counter=True),
    "dropped_events": Figure("Events (such as spans) in the lost entries, by reason.", counter=True),
    "dropped_bytes": Figure("Payload bytes lost, by reason.", "By", counter=True),
    "failed_attempts": Figure("Attempts charged to entries.", counter=True),
    "failed_sends": Figure("Sends that failed, outages included.", counter=True),
    "pushed_entries": Figure("Entries pushed.", counter=True),
    "consumed_entries": Figure("Entries delivered or popped.", counter=True),
    "refused_events": Figure(
        "OTLP items that the receiver, the encoder or the processor refused.", counter=True
    ),
}

Sample = tuple[str, dict[str, str], float]


class _Process(NamedTuple):
    run: str
    stats: Stats
    delivery: DeliveryStatus | ForwarderStatus | None


class Sources:
    """Reads buffers, forwarders and exporters. Each is labelled with its keyword, or else its lane's name."""

    def __init__(self, sources: Sequence[object], named: Mapping[str, object], *, whole_lane: bool) -> None:
        self._whole_lane = whole_lane
        self.by_lane: dict[str, Any] = {}
        for label, source in [*((None, source) for source in sources), *named.items()]:
            buffer = getattr(source, "buffer", source)
            if not isinstance(buffer, RetryBuffer):
                kind = type(source).__name__
                raise ConfigError(f"a {kind} has no metrics: give a buffer, a forwarder or an exporter")
            label = label or buffer.settings.name
            if label in self.by_lane:
                raise ConfigError(
                    f"two sources have the lane {label!r}: give only the forwarder of a buffer that has one,"
                    " and give different buffers as keyword arguments, which label them"
                )
            self.by_lane[label] = source
        if not self.by_lane:
            raise ConfigError("give at least one buffer, forwarder or exporter")

    def read(self) -> dict[str, list[tuple[dict[str, str], float]]]:
        """The labels and values of each figure."""
        found: dict[str, list[tuple[dict[str, str], float]]] = {name: [] for name in FIGURES}
        for lane, source in self.by_lane.items():
            for name, labels, value in _samples(source, self._whole_lane):
                found[name].append(({"lane": lane, **labels}, value))
        return found


def _samples(source: Any, whole_lane: bool) -> Iterator[Sample]:
    buffer = getattr(source, "buffer", source)
    forwarder = getattr(source, "forwarder", source)
    status = forwarder.status() if hasattr(forwarder, "status") else None
    overview = overview_of(buffer)
    own = _Process(overview.run, overview.stats, status)
    lane, unreadable = None, False
    if whole_lane and overview.store:
        try:
            lane = summarize_lane(overview.store, buffer.settings.name)
        except Exception:  # a scrape matters most when the store is in trouble
            unreadable = True
    runs = lane.runs if lane else []
    held = overview_of(buffer).held_runs if runs else set()  # after the survey, which takes time
    others = newest_of_each_owner([run for run in runs if run.id not in held and run.stats])
    living = [own, *(_Process(run.id, run.stats, run.delivery) for run in others if run.stats)]
    alone = len(living) == 1 and all(run.owner and run.id in held for run in runs if run.disk_bytes)
    yield from _levels([process.stats for process in living], None if alone else lane)
    yield from _health(living, unreadable)

    reported = [_Process(run.id, run.stats, run.delivery) for run in runs if run.stats and run.id != own.run]
    yield "last_drop_timestamp_seconds", {}, max(it.stats.last_drop_at or 0 for it in (own, *reported))
    for process in (own, *reported):
        yield from _setbacks(process)
    # A healthy process publishes nothing, so only its own scrapes can show these.
    yield "pushed_entries", _run_label(own), own.stats.pushed - overview.undecided  # or it could fall
    yield "consumed_entries", _run_label(own), own.stats.consumed
    for by, count in getattr(source, "refused_events", {}).items():
        yield "refused_events", {**_run_label(own), "by": by}, count


def _levels(counts: list[Stats], lane: LaneStatus | None) -> Iterator[Sample]:
    own = counts[0]
    memory = sum(stats.memory_entries for stats in counts)
    leased = sum(stats.leased_entries for stats in counts)
    disk = own.disk_entries
    if lane:
        # Reports can be stale, and the files also hold copies of what is in memory: each bounds the other.
        reported = sum(stats.disk_entries for stats in counts) + lane.stranded_entries
        disk = max(disk, min(reported, lane.entries), lane.entries - memory - leased)
    yield "entries", {"tier": "memory"}, memory
    yield "entries", {"tier": "leased"}, leased
    yield "entries", {"tier": "disk"}, disk
    yield "used_bytes", {"tier": "memory"}, sum(stats.memory_bytes for stats in counts)
    yield "limit_bytes", {"tier": "memory"}, sum(it.memory_bytes + it.memory_available_bytes for it in counts)
    yield "limit_bytes", {"tier": "disk"}, own.disk_limit_bytes
    views: list[Stats | LaneStatus] = [own, lane] if lane else [own]
    yield "used_bytes", {"tier": "disk"}, max(view.disk_bytes for view in views)
    yield "oldest_age_seconds", {}, max(view.oldest_age or 0 for view in views)
    yield "dead_letters", {}, max(view.dead_entries for view in views)
    yield "dead_letter_bytes", {}, max(view.dead_bytes for view in views)
    headrooms = [stats.headroom_seconds for stats in counts if stats.headroom_seconds is not None]
    if headrooms:
        # Workers fill one disk together, so their rates add up.
        yield "headroom_seconds", {}, min(headrooms) and 1 / sum(1 / seconds for seconds in headrooms)


def _health(living: list[_Process], unreadable: bool) -> Iterator[Sample]:
    yield "store_failing", {}, int(unreadable or any(process.stats.store_error for process in living))
    if deliveries := [process.delivery for process in living if process.delivery]:
        yield "circuit_open", {}, int(any(it.circuit in ("open", "half_open") for it in deliveries))
        for reason in ("user", "unauthorized"):
            yield "paused", {"reason": reason}, int(any(it.paused == reason for it in deliveries))
        yield "held_up_partitions", {}, max(it.held_up_partitions for it in deliveries)
        yield from _held_up([partition for it in deliveries for partition in it.held_up])


def _held_up(partitions: list[HeldUp]) -> Iterator[Sample]:
    """Attrs are users' text and may be of any number, so one label has them, and few are shown."""
    shown: dict[str, HeldUp] = {}
    for partition in sorted(partitions, key=lambda it: it.since):
        shown.setdefault(attrs_text(partition.attrs), partition)
    for text, partition in islice(shown.items(), MOST_HELD_UP):
        yield "held_up_since_timestamp_seconds", {"attrs": text, "reason": partition.reason}, partition.since


def _setbacks(process: _Process) -> Iterator[Sample]:
    run = _run_label(process)
    for reason in DropReason:
        labels, totals = {**run, "reason": reason.value}, process.stats.dropped.get(reason)
        yield "dropped_entries", labels, totals.entries if totals else 0
        yield "dropped_events", labels, totals.events if totals else 0
        yield "dropped_bytes", labels, totals.bytes if totals else 0
    yield "failed_attempts", run, process.stats.failed_attempts
    if process.delivery:
        yield "failed_sends", run, process.delivery.failed_sends


def _run_label(process: _Process) -> dict[str, str]:
    """Counters stay apart by run: a sum would fall when a worker ends, and read as a reset."""
    return {"run": process.run[:8]}
