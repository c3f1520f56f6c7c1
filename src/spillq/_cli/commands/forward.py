"""`spillq forward`: lines from standard input or files, through a buffer, to an HTTP endpoint."""

import hashlib
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from spillq import BufferSettings, ConfigError, Forwarder, ForwarderSettings, RetryBuffer, SpillqError
from spillq._buffer import Consumer
from spillq._cli.feeding import is_at_rest, push_files
from spillq._cli.options import (
    DURATION,
    config_option,
    given_settings,
    json_option,
    key_option,
    once_each,
    set_option,
)
from spillq._cli.shipping import deliver_and_close, endpoint_options, finish, sender_for
from spillq._cli.stopping import Stop
from spillq._config import settings_from, values_of
from spillq._delivery.destinations import Destination
from spillq._format.report import decode_report
from spillq._home import open_at_home
from spillq._inspect.lanes import newest_limits, summarize_lane, survey
from spillq._inspect.place import Place
from spillq._inspect.side_lanes import own_lane, side_lane, warn_of_stranded
from spillq._settings import is_url
from spillq._units import MIB

_SECTION = "destination"  # of a run's report


@click.command("forward")
@click.argument(
    "files", nargs=-1, metavar="[FILE]...", type=click.Path(True, dir_okay=False, allow_dash=True)
)
@endpoint_options
@click.option(
    "--directory",
    "--dir",
    "-d",
    metavar="DIR_OR_URL",
    help="Where the backlog is kept. By default, in your state directory, in one lane for each URL.",
)
@click.option("--lane", "--name", "lane", metavar="NAME", help="The lane to use.")
@click.option(
    "--grace", type=DURATION, default="10s", help="How long to go on reading a pipe after a signal."
)
@key_option
@config_option
@set_option
@json_option
def command(
    files: tuple[str, ...],
    wait: float | None,
    directory: str | None,
    lane: str | None,
    grace: float,
    key_file: Path | None,
    config: str | None,
    assignments: dict[str, str],
    as_json: bool,
    **endpoint: Any,
) -> None:
    """Ship lines from files or standard input to an HTTP endpoint.

    Lines wait on disk through outages and restarts. SIGTERM and Ctrl-C close it cleanly.
    """
    tier = "store" if is_url(directory) else "directory"
    named = {tier: directory, "name": lane, "encryption_key_file": key_file}
    pairs = [(name, str(it)) for name, it in named.items() if it is not None]
    given = given_settings(config, once_each("the setting", (*assignments.items(), *pairs)))
    sender, files = sender_for(**endpoint), files or ("-",)
    settings, options = settings_from(BufferSettings, given["buffer"]), values_of(given["buffer"])
    if all(map(is_at_rest, files)):  # a file can wait for room, which the program behind a pipe may not
        options.setdefault("when_full", "block")
    destination = Destination.of(sender, settings_from(ForwarderSettings, given["forwarder"]).destination)
    with Stop(grace) as stop, sender, ExitStack() as closing:
        buffer = _open(closing, settings, options, endpoint["url"], destination)
        forwarder = Forwarder(buffer, sender, **values_of(given["forwarder"]))
        complete = push_files(buffer, files, stop)
        location = buffer.settings.store or str(buffer.settings.directory or "")
        account = deliver_and_close(forwarder, location, wait, stop)
    finish(account, as_json=as_json, on_request=bool(stop), failed=not complete)


def _open(
    closing: ExitStack, settings: BufferSettings, options: dict[str, Any], url: str, destination: Destination
) -> RetryBuffer[bytes]:
    def on_disk(placed: dict[str, Any]) -> RetryBuffer[bytes]:
        return closing.enter_context(_opened(placed, destination, is_named="name" in options))

    if settings.directory or settings.store:
        return on_disk({"name": settings.name} | options)
    return open_at_home(
        "forward",
        lambda directory: on_disk(_own_place(directory, url, options)),
        lambda: closing.enter_context(RetryBuffer.in_memory(**options)),
    )


@contextmanager
def _opened(
    options: dict[str, Any], destination: Destination, *, is_named: bool
) -> Iterator[RetryBuffer[bytes]]:
    """A buffer on a lane that holds nothing for another URL."""
    place, wanted = options.get("store") or Path(options["directory"]).expanduser(), options["name"]
    with own_lane(options, destination, takes_backlog=False) as lane:
        with suppress(
            SpillqError
        ):  # there is nothing there yet, or opening the buffer will say what is wrong
            if is_url(place):
                lane = _lane_on_server(Place(place), lane, destination)
            options = _inherited_limits(Place(place), lane) | options
        if is_named and lane != wanted and not _has_backlog(Place(place), lane):
            raise ConfigError(
                f"the lane {wanted!r} is in use for another URL: choose another --lane, or send its backlog"
                " with `spillq replay` first"
            )
        buffer: RetryBuffer[bytes]
        options["name"] = lane
        with RetryBuffer(**options) as buffer:
            consumer = Consumer(buffer)
            consumer.call(lambda: consumer.publish(_SECTION, destination.label, urgent=is_url(place)))
            yield buffer


def _lane_on_server(place: Place, lane: str, destination: Destination) -> str:
    """A server has no claims, so the runs' reports say whom they are for."""
    with place.reading():
        reports = filter(None, (decode_report(run.report) for run in survey(place.store, lane)))
    labels = {report.sections.get(_SECTION) for report in reports}
    is_taken = any(destination.differs_from(Destination.from_label(label)) for label in labels if label)
    own = side_lane(lane, destination)
    return own if is_taken or _has_backlog(place, own) else lane


def _has_backlog(place: Place, lane: str) -> bool:
    with place.reading():
        return bool(summarize_lane(place.store, lane).entries)


def _own_place(directory: Path, url: str, options: dict[str, Any]) -> dict[str, Any]:
    """With no place chosen, each URL has its own lane, so that no line goes to another's endpoint."""
    lane = options.get("name") or hashlib.sha256(os.fsencode(url)).hexdigest()[:12]
    with suppress(SpillqError):
        warn_of_stranded(directory, [name for name in Place(directory).lanes() if name != lane])
    return options | {"directory": directory, "name": lane}


def _inherited_limits(place: Place, lane: str) -> dict[str, Any]:
    """Limits no tighter than the lane was filled under, so that our defaults evict nobody's backlog."""
    with place.reading():
        runs = survey(place.store, lane)
    defaults, last = BufferSettings(), newest_limits(decode_report(run.report) for run in runs)
    used = sum(segment.stored_bytes for run in runs for segment in run.segments)
    if not used:
        return {}
    if not last or last.max_disk_bytes < used:
        free = shutil.disk_usage(place.directory).free if place.directory else math.inf
        tight = 2 * used > min(defaults.max_disk_bytes, free)
        return {"max_disk_bytes": max(2 * used, MIB), "max_disk_fraction": None} if tight else {}
    fraction = last.max_disk_fraction and max(last.max_disk_fraction, defaults.max_disk_fraction or 1.0)
    most = max(last.max_disk_bytes, defaults.max_disk_bytes)
    return {"max_disk_bytes": most, "max_disk_fraction": fraction}
