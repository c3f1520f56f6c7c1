"""`spillq verify`: check every stored block, and on request cut out the damage."""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import click
from msgspec import Struct

from spillq._cli import output
from spillq._cli.holding import cipher_for, refuse_if_held
from spillq._cli.options import directory_argument, json_option, key_option, lane_option
from spillq._cli.output import Exit, count
from spillq._format.marks import MarkMap, Settled, encode_marks
from spillq._inspect.lanes import inspect_place
from spillq._inspect.place import Place
from spillq._inspect.scanning import Contents, SegmentPath, read_segment, segments_of
from spillq._records import NOTHING, new_run_id
from spillq._storage.cipher import Cipher
from spillq._storage.protocol import Marks, Segment


class Damage(Struct):
    lane: str
    file: str
    problem: str
    lost_entries: int
    repaired: bool = False


class Verdict(Struct):
    segments: int = 0
    intact_entries: int = 0
    damage: list[Damage] = []
    checksums_only: list[str] = []  # the lanes whose key was not given
    unreadable_files: list[str] = []  # set aside earlier, or of a newer format


@click.command("verify")
@directory_argument
@lane_option
@click.option("--repair", is_flag=True, help="Remove what is damaged, and keep the rest.")
@key_option
@json_option
def command(place: Place, lane: str | None, repair: bool, key_file: Path | None, as_json: bool) -> None:
    """Check every stored block. Exits with 1 if damage remains.

    Without --repair it changes nothing, needs no key, and is safe beside a running owner.
    """
    assert place.directory
    lanes = place.lanes(lane)
    if repair:
        refuse_if_held(place, lanes)
    ciphers = {name: cipher_for(place, name, key_file, required=repair) for name in lanes}
    sites = {name: segments_of(place.directory / name) for name in lanes}
    verdict = Verdict()
    total = sum(it.stored_bytes for name in lanes for it in sites[name])
    with output.progress("Verifying", total) as advance:
        for name in lanes:
            damaged = _check(name, sites[name], ciphers[name], verdict, advance)
            if repair and damaged:
                _repair(place, name, damaged, ciphers[name])
    for status in inspect_place(place, lane).lanes:
        verdict.unreadable_files += status.unreadable_files
    if as_json:
        output.print_json(verdict)
    else:
        _show(verdict)
    sys.exit(Exit.OK if all(damage.repaired for damage in verdict.damage) else Exit.FAILED)


def _check(
    lane: str,
    sites: list[SegmentPath],
    cipher: Cipher | None,
    verdict: Verdict,
    advance: Callable[[float], None],
) -> dict[str, Damage]:
    damaged = {}
    for site in sites:
        contents = read_segment(site, cipher)
        verdict.segments += 1
        verdict.intact_entries += contents.entries
        if contents.problems:
            damaged[site.path] = Damage(lane, site.path, "; ".join(contents.problems), contents.lost)
        advance(site.stored_bytes)
    verdict.damage += damaged.values()
    if not cipher and any(site.run.key_id for site in sites):
        verdict.checksums_only.append(lane)
    return damaged


def _repair(place: Place, lane: str, damaged: dict[str, Damage], cipher: Cipher | None) -> None:
    assert place.directory
    with closing(place.store.connect(lane)) as session:
        session.open(new_run_id(), cipher.key_id if cipher else "")
        held = {segment.key: segment for segment in session.claim(dead=True)}
        for site in segments_of(place.directory / lane):
            if site.path in damaged and (segment := held.get(site.key)):
                contents = read_segment(site, cipher)
                if contents.chunks:
                    # Marks first: after a kill between the two, the damaged entries are already settled.
                    session.mark(site.key, _marks_keeping(segment, contents, cipher))
                    session.rewrite(site.key, contents.blocks)
                else:
                    session.delete(site.key, damaged=True)
        session.sync()
    remaining = {site.path: site for site in segments_of(place.directory / lane)}
    for path, damage in damaged.items():
        damage.repaired = path not in remaining or not read_segment(remaining[path], cipher).problems


def _marks_keeping(segment: Segment, intact: Contents, cipher: Cipher | None) -> Marks:
    """Marks by which every other entry of the segment is settled."""
    marks = MarkMap()
    marks.ranges.set(segment.summary.first, segment.summary.end, Settled.YES)
    for chunk in intact.chunks:
        marks.set(chunk, chunk.retry)
    data = encode_marks(segment.key, marks, time.time(), 0.0, cipher if segment.key_id else None)
    return Marks(segment.summary.totals - sum((chunk.totals for chunk in intact.chunks), NOTHING), data)


def _show(verdict: Verdict) -> None:
    for damage in verdict.damage:
        state = "Repaired" if damage.repaired else "Damaged"
        output.say(f"{state}: {damage.file}: {damage.problem}; {count(damage.lost_entries)} lost")
    for path in verdict.unreadable_files:
        output.say(f"Not checked, as it is set aside or of a newer format: {path}")
    for lane in verdict.checksums_only:
        output.say(f"Lane {lane!r} is encrypted: without --key-file, only its checksums were checked.")
    segments = count(verdict.segments, "segment", "segments")
    checked = f"Checked {segments}: {count(verdict.intact_entries)} intact"
    lost = count(sum(damage.lost_entries for damage in verdict.damage))
    if not verdict.damage:
        output.say(f"{checked}, no damage.")
    else:
        left = not all(damage.repaired for damage in verdict.damage)
        output.say(f"{checked}, {lost} lost." + (" --repair removes what is damaged." if left else ""))
