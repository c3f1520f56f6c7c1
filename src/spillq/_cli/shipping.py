"""What `forward` and `replay` share: the endpoint's options, the last delivery, and the account of it."""

import math
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, get_args

import click
from msgspec import Struct

from spillq import ConfigError, Forwarder, ForwarderStatus, StoreError
from spillq._buffer import overview_of
from spillq._cli import output
from spillq._cli.options import DURATION, Parsed, once_each
from spillq._cli.output import Exit, count
from spillq._cli.stopping import Stop
from spillq._delivery.forwarder import drain_unless
from spillq._inspect.lanes import summarize_lane
from spillq._settings import is_url, optional
from spillq._units import parse_duration
from spillq.http import HttpSender
from spillq.http._bodies import BodyFormat
from spillq.http._endpoint import Compression
from spillq.http._rules import PresetName

_LEAST_WAIT = 0.1  # seconds, so that the gap between two sends is not taken for a stall


def _pairs(option: str, texts: Iterable[str], separator: str) -> Iterator[tuple[str, str]]:
    for text in texts:
        name, found, value = text.partition(separator)
        if not found:  # not shown: it may be a secret
            missing = "colon" if separator == ":" else "equals sign"
            raise ConfigError(f"a {option} has no {missing}; write it as {option} 'name{separator}value'")
        yield name.strip(), value.strip()


def _headers(texts: Iterable[str]) -> dict[str, str]:
    return once_each("--header", ((name.lower(), value) for name, value in _pairs("--header", texts, ":")))


_OPTIONS = (
    click.option("--url", required=True, envvar="SPILLQ_URL", metavar="URL", help="Where to POST batches."),
    click.option(
        "--header",
        "-H",
        "headers",
        metavar="NAME:VALUE",
        multiple=True,
        help="May be repeated. SPILLQ_HEADERS, one a line, keeps secrets out of the process list.",
    ),
    click.option("--rules", type=click.Choice(get_args(PresetName)), default="http", help="The protocol."),
    click.option("--body", type=click.Choice(get_args(BodyFormat)), help="ndjson, unless the rules say."),
    click.option("--label", "labels", metavar="NAME=VALUE", multiple=True, help="For Loki; may be repeated."),
    click.option("--compression", type=click.Choice(get_args(Compression)), help="Of each request."),
    click.option("--timeout", type=DURATION, default="10s", help="For each request."),
    click.option("--ca-file", metavar="FILE", help="The certificates to trust, as PEM."),
    click.option("--cert", "client_certificate_file", metavar="FILE", help="A client certificate and key."),
    click.option(
        "--wait",
        type=Parsed("duration", optional(parse_duration)),
        default="5s",
        help="With no input left, how long to bear a failing endpoint; `none` is for ever.",
    ),
)


def endpoint_options[F: Callable[..., Any]](command: F) -> F:
    """Adds `wait`, and the options that `sender_for` takes."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def sender_for(url: str, headers: tuple[str, ...], labels: tuple[str, ...], **options: Any) -> HttpSender:
    hidden = filter(str.strip, os.environ.get("SPILLQ_HEADERS", "").split("\n"))
    options["labels"] = once_each("--label", _pairs("--label", labels, "="))
    return HttpSender(url, headers=_headers(hidden) | _headers(headers), **options)


class Account(Struct, kw_only=True):
    location: str  # empty for a backlog in memory
    lane: str
    read: int = 0
    recovered: int = 0
    delivered: int = 0
    dead_letters: int = 0
    dropped: int = 0
    remaining: int = 0
    last_error: str | None = None


def deliver_and_close(forwarder: Forwarder[Any], location: str, wait: float | None, stop: Stop) -> Account:
    """Deliver for as long as that makes progress, then close the forwarder and its buffer."""
    buffer = forwarder.buffer
    _deliver(forwarder, math.inf if wait is None else wait, stop)
    forwarder.close(0 if stop.requests > 1 else None)
    buffer.close()
    stats, status = buffer.stats(), forwarder.status()
    remaining = stats.memory_entries + stats.disk_entries + stats.leased_entries
    try:  # the stats leave out what was handed to a server, and what could not be taken over
        if store := overview_of(buffer).store:
            lane = summarize_lane(store, buffer.settings.name)
            remaining = lane.entries if is_url(location) else max(remaining, lane.stranded_entries)
    except StoreError, OSError:
        remaining += stats.handed_over
    return Account(
        location=location,
        lane=buffer.settings.name,
        read=stats.pushed,
        recovered=stats.recovered,
        delivered=status.delivered_entries,
        dead_letters=status.dead_lettered,
        dropped=stats.dropped_entries,
        remaining=remaining,
        last_error=status.last_error,
    )


def _deliver(forwarder: Forwarder[Any], wait: float, stop: Stop) -> None:
    done, moved_at = 0, time.monotonic()

    def is_stalled(status: ForwarderStatus) -> object:
        nonlocal done, moved_at
        if moved := status.delivered_entries + status.dead_lettered - done:
            advance(moved)
            done, moved_at = done + moved, time.monotonic()
        waiting = not status.in_flight and not forwarder.settings.rate_limit
        held_up = status.consecutive_failures or status.paused or waiting
        return stop or (held_up and time.monotonic() - moved_at > max(wait, _LEAST_WAIT))

    with output.progress("Delivering", len(forwarder.buffer) + forwarder.buffer.stats().consumed) as advance:
        drain_unless(forwarder, math.inf, is_stalled)


def finish(account: Account, *, as_json: bool, on_request: bool = False, failed: bool = False) -> NoReturn:
    """Say what happened, and exit. A stop `on_request` that leaves entries on disk has done its job."""
    if as_json:
        output.print_json(account)
    else:
        where = f"{shlex.quote(account.location)} --lane {shlex.quote(account.lane)}"
        output.say(f"Delivered {count(account.delivered)}.")
        if account.dead_letters:
            hint = f" See `spillq dead list {where}`." if account.location else ""
            output.say(f"Rejected: {count(account.dead_letters)}.{hint}")
        if account.dropped:
            output.say(f"Lost: {count(account.dropped)}.")
        if account.remaining:
            output.say(
                f"Still on disk: {count(account.remaining)}. To send: `spillq replay {where} --url URL`."
            )
            if account.last_error:
                output.say(f"Last error: {account.last_error}")
    if failed or account.dropped or account.dead_letters:
        sys.exit(Exit.FAILED)
    sys.exit(Exit.UNDELIVERED if account.remaining and not on_request else Exit.OK)
