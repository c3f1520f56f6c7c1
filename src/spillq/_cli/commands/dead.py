"""`spillq dead`: list, requeue or purge the entries that were given up on."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import click

from spillq import DeadLetter
from spillq._cli import output
from spillq._cli.holding import borrowed_buffer, refuse_if_held
from spillq._cli.listing import Listing, json_line
from spillq._cli.options import confirm, json_option, key_option, lane_option, place_argument, yes_option
from spillq._cli.output import Exit, Failure, count
from spillq._inspect.lanes import inspect_place
from spillq._inspect.place import Place
from spillq._units import format_size

_TABLE_ROWS = 50
_LONGEST_REASON = 200

_ids_argument = click.argument("ids", nargs=-1, metavar="[ID]...")


@click.group("dead")
def command() -> None:
    """List, requeue or purge dead letters."""


@command.command("list")
@place_argument
@lane_option
@click.option(
    "--limit",
    "-n",
    type=click.IntRange(0, sys.maxsize),
    metavar="N",
    help=f"Stop after this many. A table stops at {_TABLE_ROWS}.",
)
@key_option
@json_option
def list_(place: Place, lane: str | None, limit: int | None, key_file: Path | None, as_json: bool) -> None:
    """Show the dead letters, oldest first. --json gives one a line, with its payload."""
    totals = {it.name: it.dead_entries for it in inspect_place(place, lane).lanes if it.dead_entries}
    listing = Listing(place, list(totals), key_file, dead=True) if place.directory else None
    letters = listing.read(with_bar=False) if listing else _from_server(place, list(totals), key_file)
    with closing(letters):  # type: ignore[type-var]
        if as_json:
            sys.stdout.writelines(json_line(name, letter) for name, letter in islice(letters, limit))
        else:
            _show(list(islice(letters, _TABLE_ROWS if limit is None else limit)), sum(totals.values()))
    sys.exit(Exit.FAILED if listing and listing.damaged else Exit.OK)


def _from_server(place: Place, lanes: list[str], key_file: Path | None) -> Iterator[tuple[str, Any]]:
    for lane in lanes:
        with borrowed_buffer(place, lane, key_file) as buffer, closing(iter(buffer.dead_letters)) as letters:  # type: ignore[type-var]
            yield from ((lane, letter) for letter in letters)


def _show(letters: list[tuple[str, Any]], total: int) -> None:
    now = time.time()
    rows = [
        (lane, it.id, output.when(it.dead_at, now), it.attempts, format_size(it.size), _reason(it))
        for lane, it in letters
    ]
    if rows:
        table = output.table(("Lane", "Id", "Died", "Tries", "Size", "Reason"), rows, left=(0, 1, 5))
        table.columns[1].no_wrap = True  # so that it can be copied
        output.show(table)
    shown = f"Showing {len(rows):,} of " if len(rows) < total else ""
    output.say(f"{shown}{count(total, 'dead letter', 'dead letters')}.")


def _reason(letter: DeadLetter[Any]) -> str:
    told = letter.status is None or str(letter.status) in letter.reason
    reason = letter.reason if told else f"{letter.reason} ({letter.status})"
    return (f"{reason}: {letter.problem}" if letter.problem else reason)[:_LONGEST_REASON]


@command.command()
@place_argument
@_ids_argument
@lane_option
@key_option
@json_option
def requeue(
    place: Place, ids: tuple[str, ...], lane: str | None, key_file: Path | None, as_json: bool
) -> None:
    """Queue all dead letters again, or those with the given ids."""
    _report("requeued", _change(place, lane, key_file, ids, "requeue", yes=True), ids, as_json=as_json)
    if not ids and (left := sum(it.dead_entries for it in inspect_place(place, lane).lanes)):
        raise Failure(f"{count(left, 'dead letter', 'dead letters')} could not be requeued")


@command.command()
@place_argument
@_ids_argument
@lane_option
@yes_option
@key_option
@json_option
def purge(
    place: Place, ids: tuple[str, ...], lane: str | None, yes: bool, key_file: Path | None, as_json: bool
) -> None:
    """Delete all dead letters, or those with the given ids."""
    purged = _change(place, lane, key_file, ids, "purge", yes=yes or bool(ids))
    _report("purged", purged, ids, as_json=as_json)


def _change(
    place: Place, only: str | None, key_file: Path | None, ids: tuple[str, ...], action: str, *, yes: bool
) -> dict[str, int]:
    lanes = {it.name: it.dead_entries for it in inspect_place(place, only).lanes}
    # A held lane with none on disk may be about to have some; it is refused unless another lane has work.
    wanted = [name for name, letters in lanes.items() if letters]
    refuse_if_held(place, wanted or lanes)
    if wanted:
        confirm(f"Delete {count(sum(lanes.values()), 'dead letter', 'dead letters')}?", yes=yes)
    changed = {}
    with output.progress(f"{action.capitalize()} dead letters", None):
        for lane in wanted:
            with borrowed_buffer(place, lane, key_file) as buffer:
                changed[lane] = getattr(buffer.dead_letters, action)(ids or None)
                if changed[lane]:
                    buffer.sync()
    return changed


def _report(done: str, changed: dict[str, int], ids: tuple[str, ...], *, as_json: bool) -> None:
    total = sum(changed.values())
    if as_json:
        output.print_json({done: total, "lanes": changed})
    else:
        output.say(f"{done.capitalize()} {count(total, 'dead letter', 'dead letters')}.")
    if (missed := len(set(ids)) - total) > 0:
        raise Failure(
            f"{missed} of the ids matched no dead letter that could be {done}; see `spillq dead list`"
        )
