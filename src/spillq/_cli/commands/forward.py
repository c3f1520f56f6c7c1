"""`spillq forward`: lines from standard input or files, through a buffer, to an HTTP endpoint."""

import hashlib
import math
import os
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from spillq import BufferSettings, Forwarder, RetryBuffer, SpillqError
from spillq._cli.feeding import is_at_rest, push_files
from spillq._cli.options import config_option, given_settings, json_option, key_option, set_option
from spillq._cli.output import count, warn
from spillq._cli.shipping import deliver_and_close, endpoint_options, finish, sender_for
from spillq._cli.stopping import Stop
from spillq._config import Given, settings_from, values_of
from spillq._format.report import decode_report
from spillq._inspect.lanes import inspect, newest_limits, survey
from spillq._inspect.place import Place
from spillq._settings import is_url
from spillq._units import MIB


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
@key_option
@config_option
@set_option
@json_option
def command(
    files: tuple[str, ...],
    wait: float | None,
    directory: str | None,
    lane: str | None,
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
    assignments |= {name: str(it) for name, it in named.items() if it is not None}
    given = given_settings(config, assignments)
    sender, files = sender_for(**endpoint), files or ("-",)
    at_rest = all(map(is_at_rest, files))
    options = _buffer_options(given["buffer"], endpoint["url"], at_rest=at_rest)
    buffer: RetryBuffer[bytes]
    with Stop() as stop, sender, RetryBuffer(**options) as buffer:
        forwarder = Forwarder(buffer, sender, **values_of(given["forwarder"]))
        complete = push_files(buffer, files, stop)
        location = buffer.settings.store or str(buffer.settings.directory)
        account = deliver_and_close(forwarder, location, wait, stop)
    finish(account, as_json=as_json, on_request=bool(stop), failed=not complete)


def _buffer_options(given: dict[str, Given], url: str, *, at_rest: bool) -> dict[str, Any]:
    settings = settings_from(BufferSettings, given)
    options = values_of(given)
    if not settings.directory and not settings.store:
        options = _own_place(url, options)
    if at_rest:  # a file can wait for room, which the program behind a pipe may not be able to
        options.setdefault("when_full", "block")
    place = options.get("store") or Path(options["directory"]).expanduser()
    with suppress(SpillqError):  # there is nothing there yet, or opening the buffer will say what is wrong
        options = _inherited_limits(Place(place), options.get("name", settings.name)) | options
    return options


def _own_place(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """With no place chosen, each URL has its own lane, so that no line goes to another's endpoint."""
    from platformdirs import user_state_path

    directory = user_state_path("spillq") / "forward"
    lane = options.get("name") or hashlib.sha256(os.fsencode(url)).hexdigest()[:12]
    with suppress(SpillqError):
        for other in inspect(directory).lanes:
            if other.name != lane and other.entries and not other.owners:
                replay = shlex.join(
                    ["spillq", "replay", str(directory), "--lane", other.name, "--url", "URL"]
                )
                warn(f"an earlier run, for another URL, left {count(other.entries)}. To send: `{replay}`")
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
