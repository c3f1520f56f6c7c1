"""`spillq purge`: delete the pending entries that are too old to be of use."""

import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import click

from spillq._cli import output
from spillq._cli.holding import cipher_for, held_segments, keep_only, refuse_if_held
from spillq._cli.options import (
    DURATION,
    confirm,
    directory_argument,
    json_option,
    key_option,
    lane_option,
    yes_option,
)
from spillq._clock import CLOCK_UNSET_MS
from spillq._format.chunk import Chunk
from spillq._inspect.lanes import survey
from spillq._inspect.place import Place
from spillq._inspect.scanning import Contents, decode_segment, read_segment, segments_of
from spillq._storage.cipher import Cipher
from spillq._storage.protocol import Block, Segment, SegmentGone, StoreSession, Summary
from spillq._units import format_duration


@click.command("purge")
@directory_argument
@click.option("--older-than", type=DURATION, required=True, help="An age such as 12h or 7d.")
@lane_option
@click.option("--dry-run", is_flag=True, help="Only count them.")
@yes_option
@key_option
@json_option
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
        confirm(f"Delete the entries of {place} that are older than {format_duration(older_than)}?", yes=yes)
        total = sum(len(run.segments) for name in lanes for run in survey(place.store, name))
        with output.progress("Purging", total) as advance:
            purged = {name: _purge(place, name, ciphers[name], cutoff, advance) for name in lanes}
    if as_json:
        output.print_json({"purged": sum(purged.values()), "lanes": purged, "dry_run": dry_run})
    else:
        verb = "Would purge" if dry_run else "Purged"
        output.say(f"{verb} {output.count(sum(purged.values()))} older than {format_duration(older_than)}.")


def _all_old(summary: Summary, cutoff: float) -> bool:
    return summary.oldest_ms > CLOCK_UNSET_MS and summary.newest_ms <= cutoff * 1000


def _younger(contents: Contents, cutoff: float) -> list[Chunk]:
    """The entries to keep. The age of one from a clock that was never set is unknown, so it is kept."""
    kept = []
    for chunk in contents.chunks:
        epoch = chunk.epoch or 0.0
        dated = (chunk.times[0] + epoch) * 1000 > CLOCK_UNSET_MS
        start = chunk.start + (bisect_right(chunk.times, cutoff - epoch) if dated else 0)
        if start < chunk.end:
            kept.append(chunk.slice(start, chunk.end))
    return kept


def _count(place: Place, lane: str, cipher: Cipher | None, cutoff: float) -> int:
    assert place.directory
    found = 0
    for site in segments_of(place.directory / lane):
        if not site.key.dead and (not site.label or site.label.summary.oldest_ms <= cutoff * 1000):
            contents = read_segment(site, cipher)
            found += contents.entries - sum(map(len, _younger(contents, cutoff)))
    return found


def _purge(
    place: Place, lane: str, cipher: Cipher | None, cutoff: float, advance: Callable[[float], None]
) -> int:
    purged = 0
    with held_segments(place, lane, cipher) as (session, segments):
        for segment in segments:
            if segment.key.dead or segment.summary.oldest_ms > cutoff * 1000:
                pass
            elif _all_old(segment.summary, cutoff):
                session.delete(segment.key, damaged=False)
                purged += segment.live.entries
            else:
                purged += _purge_part(session, segment, cipher, cutoff)
            advance(1)
    return purged


def _purge_part(session: StoreSession, segment: Segment, cipher: Cipher | None, cutoff: float) -> int:
    try:
        with closing(session.read(segment.key, 0)) as stored:
            blocks = [Block(header, bytes(data)) for header, data in stored]
    except SegmentGone:
        blocks = []
    contents = decode_segment(segment.key, segment.key_id, blocks, segment.marks, cipher, segment.summary.end)
    if contents.problems or contents.entries != segment.live.entries:
        output.warn(f"a damaged segment of run {segment.key.run} was left as it is; see `spillq verify`")
        return 0
    kept = _younger(contents, cutoff)
    purged = contents.entries - sum(map(len, kept))
    if not kept:
        session.delete(segment.key, damaged=False)
    elif purged:
        keep_only(session, segment, contents, kept, cipher)
    return purged
