"""`spillq inspect`: what is in a store, who holds it, and why delivery stopped."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from spillq._cli import output
from spillq._cli.options import Parsed, json_option, lane_option, place_argument
from spillq._cli.output import count, when
from spillq._delivery.scrubbing import attrs_text
from spillq._inspect.lanes import inspect_place
from spillq._inspect.place import Place
from spillq._inspect.status import DeliveryStatus, Inspection, LaneStatus
from spillq._settings import above_zero
from spillq._units import format_duration, format_size, parse_duration

if TYPE_CHECKING:
    from rich.console import RenderableType

_MOST_FILES = 10
_PAUSES = {"user": "paused by its program", "unauthorized": "paused: the credentials are refused"}
_CIRCUITS = {"open": "stopped: the circuit is open", "half_open": "probing: the circuit is half open"}


@click.command("inspect")
@place_argument
@lane_option
@click.option("--watch", "-w", is_flag=True, help="Look again and again, until Ctrl-C.")
@click.option(
    "--interval", type=Parsed("duration", above_zero(parse_duration)), default="1s", help="Between looks."
)
@json_option
def command(place: Place, lane: str | None, watch: bool, interval: float, as_json: bool) -> None:
    """Show each lane's backlog, owners, limit and delivery.

    It changes nothing, needs no key, and is safe beside a running owner.
    """
    looks = _looks(place, lane, interval if watch else None)
    with suppress(KeyboardInterrupt):
        if watch and not as_json and sys.stdout.isatty():
            from rich.live import Live

            with Live(console=output.console(), auto_refresh=False) as live:
                for inspection in looks:
                    live.update(_render(inspection), refresh=True)
        for inspection in looks:
            if as_json:
                output.print_json(inspection)
            else:
                output.show(_render(inspection))


def _looks(place: Place, lane: str | None, interval: float | None) -> Iterator[Inspection]:
    yield inspect_place(place, lane)
    while interval:
        time.sleep(min(interval, 86_400))
        yield inspect_place(place, lane)


def _render(inspection: Inspection) -> RenderableType:
    from rich.console import Group
    from rich.text import Text

    lanes = count(len(inspection.lanes), "lane", "lanes")
    parts: list[RenderableType] = [Text(output.safe(f"{inspection.location}: {lanes}"))]
    for lane in inspection.lanes:
        headings = "Lane", output.safe(lane.name)
        parts += [Text(), output.table(headings, _rows(lane, inspection.at), left=(0, 1))]
    return Group(*parts)


def _rows(lane: LaneStatus, now: float) -> Iterator[tuple[str, str]]:
    yield "Owners", ", ".join(lane.owners) or "none"
    events = f", {count(lane.events, 'event', 'events')}" if lane.events != lane.entries else ""
    yield "Stored", f"{count(lane.entries)}{events}, {format_size(lane.bytes)}"
    if lane.stranded_entries:
        yield "Stranded", f"{count(lane.stranded_entries)} that no process holds"
    limit = f" of {format_size(lane.disk_limit_bytes)}" if lane.disk_limit_bytes else ""
    yield "Disk", format_size(lane.disk_bytes) + limit + (", encrypted" if lane.encrypted else "")
    if lane.limit:
        yield "Limit that binds", lane.limit
    if lane.oldest_age is not None:
        yield "Oldest", format_duration(lane.oldest_age)
    if lane.headroom_seconds is not None:
        yield "Headroom", f"{format_duration(lane.headroom_seconds)} more of outage"
    reasons = ", ".join(f"{totals.entries:,} {reason}" for reason, totals in lane.dropped.items())
    yield "Dropped", f"{reasons}; last {when(lane.last_drop_at, now)}" if reasons else "none"
    dead = f"{lane.dead_entries:,}, {format_size(lane.dead_bytes)}"
    yield "Dead letters", dead if lane.dead_entries else "none"
    if lane.store_error:
        yield "Store error", lane.store_error
    if lane.delivery:
        yield from _delivery_rows(lane.delivery, now, running=bool(lane.owners))
    for path in lane.unreadable_files[:_MOST_FILES]:
        yield "Unreadable", path
    if more := lane.unreadable_files[_MOST_FILES:]:
        yield "Unreadable", f"and {len(more):,} more"
    if reported := [run.reported_at for run in lane.runs if run.reported_at]:
        yield "Last report", when(max(reported), now)


def _delivery_rows(delivery: DeliveryStatus, now: float, *, running: bool) -> Iterator[tuple[str, str]]:
    failing = (delivery.last_error_at or 0) > (delivery.last_success_at or 0)
    state = _PAUSES.get(delivery.paused or "") or _CIRCUITS.get(delivery.circuit or "")
    state = state or ("failing" if failing else "working")
    if not running:
        state = "stopped: no process is running"
    elif delivery.next_attempt_at:
        due = delivery.next_attempt_at
        state += f"; next try {when(due, now) if due >= now + 1 else 'now'}"
    yield "Delivery", state
    for partition in delivery.held_up if running else ():
        name = attrs_text(partition.attrs)
        if name or delivery.held_up_partitions > 1 or state == "working":
            yield (
                "Held up",
                f"{name or '(no attrs shown)'} from {when(partition.since, now)}: {partition.error}",
            )
    if running and (more := delivery.held_up_partitions - len(delivery.held_up)):
        yield "Held up", f"and {more:,} more"
    if delivery.last_error:
        yield "Last error", f"{when(delivery.last_error_at, now)}: {delivery.last_error}"
    yield "Last success", when(delivery.last_success_at, now)
