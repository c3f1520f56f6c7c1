"""`spillq purge`: delete the pending entries that are too old to be of use."""

import sys
import time
from pathlib import Path

import click

from spillq import DropReason
from spillq._buffer import purge_pushed_by
from spillq._cli import options, output
from spillq._cli.holding import borrowed_buffer, cipher_for, refuse_if_held
from spillq._format.blocks import pushed_by
from spillq._inspect.place import Place
from spillq._inspect.scanning import SegmentPath, read_segment, segments_of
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
    aged = {name: _aged_segments(place, name, cutoff) for name in lanes}
    purged, is_damaged, age = dict.fromkeys(lanes, 0), False, format_duration(older_than)
    if not dry_run:
        refuse_if_held(place, lanes)
        options.confirm(f"Delete the entries of {place} that are older than {age}?", yes=yes)
    with output.progress("Purging", None, wanted=not dry_run):
        for name in filter(aged.get, lanes):  # opening a lane changes it, so the others are left alone
            if dry_run:
                contents = (read_segment(it, ciphers[name]) for it in aged[name])
                purged[name] = sum(len(part) for it in contents for part in pushed_by(it.chunks, cutoff))
                continue
            with borrowed_buffer(place, name, key_file) as buffer:
                for run in (left := purge_pushed_by(buffer, cutoff)):
                    output.warn(f"a damaged segment of run {run} was left as it is; see `spillq verify`")
            dropped = buffer.stats().dropped
            purged[name] = dropped[DropReason.PURGED].entries
            is_damaged |= bool(left or dropped[DropReason.CORRUPT])
    total = sum(purged.values())
    if as_json:
        output.print_json({"purged": total, "lanes": purged, "dry_run": dry_run})
    else:
        output.say(f"{'Would purge' if dry_run else 'Purged'} {output.count(total)} older than {age}.")
    sys.exit(output.Exit.FAILED if is_damaged else output.Exit.OK)


def _aged_segments(place: Place, lane: str, cutoff: float) -> list[SegmentPath]:
    assert place.directory
    pending = (it for it in segments_of(place.directory / lane) if not it.key.dead)
    return [it for it in pending if not it.label or it.label.summary.oldest_ms <= cutoff * 1000]
