"""`spillq replay`: deliver a backlog that no process is sending."""

from pathlib import Path
from typing import Any

import click

from spillq import BufferSettings, ConfigError, Forwarder
from spillq._cli import options
from spillq._cli.holding import borrowed_buffer, refuse_if_held
from spillq._cli.shipping import Account, deliver_and_close, endpoint_options, finish, sender_for
from spillq._cli.stopping import Stop
from spillq._config import settings_from, values_of
from spillq._inspect.lanes import inspect_place
from spillq._inspect.place import Place


@click.command("replay")
@options.place_argument
@endpoint_options
@options.lane_option
@options.key_option
@options.config_option
@options.set_option
@options.json_option
def command(
    place: Place,
    wait: float | None,
    lane: str | None,
    key_file: Path | None,
    config: str | None,
    assignments: dict[str, str],
    as_json: bool,
    **endpoint: Any,
) -> None:
    """Deliver a stranded backlog, and exit.

    The forwarder's settings and max_attempts apply. No limit does: nothing is evicted or expired.
    """
    given = options.given_settings(config, assignments)
    settings = settings_from(BufferSettings, given["buffer"])
    sender = sender_for(**endpoint)
    if not (name := _choose_lane(place, lane)):
        finish(Account(location=str(place), lane=settings.name), as_json=as_json)
    refuse_if_held(place, [name])
    key_file = key_file or settings.encryption_key_file
    borrowed = borrowed_buffer(place, name, key_file, max_attempts=settings.max_attempts)
    with Stop() as stop, sender, borrowed as buffer:
        forwarder = Forwarder(buffer, sender, **values_of(given["forwarder"]))
        account = deliver_and_close(forwarder, str(place), wait, stop)
    finish(account, as_json=as_json)


def _choose_lane(place: Place, only: str | None) -> str | None:
    lanes = inspect_place(place, only).lanes
    waiting = [lane.name for lane in lanes if lane.entries] or [lane.name for lane in lanes if lane.runs]
    if len(waiting) > 1 and any(lane.entries for lane in lanes):  # each may be meant for another endpoint
        raise ConfigError(f"{place} has a backlog in the lanes {', '.join(waiting)}; choose one with --lane")
    return next(iter(waiting), None)
