"""`spillq purge`: delete the pending entries that are too old to be of use."""

import time
from pathlib import Path

import click

from spillq import DropReason
from spillq._buffer import purge_pushed_by
from spillq._cli import options, output
from spillq._cli.holding import borrowed_buffer, cipher_for, refuse_if_held
from spillq._format.blocks import pushed_by
from spillq._inspect.place import Place
from spillq._inspect.scanning import read_segment, segments_of
from spillq._storage.cipher import Cipher
from spillq._units import format_duration


@click.command("purge")
@options.directory_argument
@click.option("--older-than", type=options.DURATION, required=True, help="An age such as 12h or 7d.")
@options.lane_option
@click.option("--dry-run", is_flag=True, help="Only count them.")
@options.yes_option
@options.key_option
@options.json_option
def command(
    place: Place,
    older_than: float,
    lane: str | None,
    dry_run: bool,
    yes: bool,
    key_file: Path | None,
    as_json: bool,
) -> None:
    """Delete the pending entries over a given age. Dead letters stay."""
    lanes, cutoff = place.lanes(lane), time.time() - older_than
    ciphers = {name: cipher_for(place, name, key_file) for name in lanes}
    if dry_run:
        purged = {name: _count(place, name, ciphers[name], cutoff) for name in lanes}
    else:
        refuse_if_held(place, lanes)
        options.confirm(
            f"Delete the entries of {place} that are older than {format_duration(older_than)}?", yes=yes
        )
        with output.progress("Purging", None):
            purged = {name: _purge(place, name, key_file, cutoff) for name in lanes}
    if as_json:
        output.print_json({"purged": sum(purged.values()), "lanes": purged, "dry_run": dry_run})
    else:
        verb = "Would purge" if dry_run else "Purged"
        output.say(f"{verb} {output.count(sum(purged.values()))} older than {format_duration(older_than)}.")


def _count(place: Place, lane: str, cipher: Cipher | None, cutoff: float) -> int:
    assert place.directory
    found = 0
    for site in segments_of(place.directory / lane):
        if not site.key.dead and (not site.label or site.label.summary.oldest_ms <= cutoff * 1000):
            found += sum(map(len, pushed_by(read_segment(site, cipher).chunks, cutoff)))
    return found


def _purge(place: Place, lane: str, key_file: Path | None, cutoff: float) -> int:
    with borrowed_buffer(place, lane, key_file) as buffer:
        for run in purge_pushed_by(buffer, cutoff):
            output.warn(f"a damaged segment of run {run} was left as it is; see `spillq verify`")
        return buffer.stats().dropped[DropReason.PURGED].entries
