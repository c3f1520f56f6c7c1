"""Reads a lane's entries without holding it, so that its owner may go on writing."""

import os
import shutil
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from spillq._format.blocks import decode_block
from spillq._format.chunk import Chunk, Run
from spillq._format.entries import entries_of, readable_payloads_of
from spillq._format.marks import MarkMap, decode_marks
from spillq._records import Entry, EntryState
from spillq._storage.cipher import Cipher
from spillq._storage.frame import DamagedValue, context_of, is_intact
from spillq._storage.lmdb import datafile, names
from spillq._storage.lmdb.journal import read_records
from spillq._storage.lmdb.lane import Lane
from spillq._storage.lmdb.marksfile import read_marks
from spillq._storage.lmdb.names import Label, RunName
from spillq._storage.protocol import Block, SegmentGone, SegmentKey, Summary

_TRIES = 20  # of a segment that changes while it is copied


@dataclass
class Contents:
    """What could be read of one segment. Chunk times are on the wall clock once their epoch is added."""

    chunks: list[Chunk] = field(default_factory=list)  # the unsettled entries; none without the key
    blocks: list[Block] = field(default_factory=list)  # those that are intact
    entries: int = 0
    lost: int = 0
    problems: list[str] = field(default_factory=list)


class SegmentPath(NamedTuple):
    """Where a segment was when its run was listed."""

    folder: str
    run: RunName
    key: SegmentKey
    label: Label | None
    limit: float  # blocks from this entry on belong to the next segment
    file_name: str

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.file_name}"

    @property
    def stored_bytes(self) -> int:
        return self.label.stored_bytes if self.label else 0


def segments_of(lane: Path) -> list[SegmentPath]:
    """The segments of a lane, in delivery order."""
    return [site for folder, run in Lane(lane).runs() for site in _segments_of_run(folder, run)]


def _segments_of_run(folder: str, run: RunName) -> list[SegmentPath]:
    listing = names.list_run(folder, run.id)
    if names.UNFINISHED in listing.others:
        return []
    labels, files = listing.labels, listing.files
    keys = (labels.keys() - files[names.DELETING] - files[names.EVICTED]) | listing.data.keys()
    return [
        SegmentPath(
            folder, run, key, labels.get(key), limit, listing.data.get(key, names.stem(key) + names.DATA)
        )
        for key, limit in names.with_limits(keys)
    ]


def read_segment(site: SegmentPath, cipher: Cipher | None) -> Contents:
    """Read a segment as it is now. Damage is reported only if it is seen while nothing changes."""
    contents, current = Contents(), site
    for _ in range(_TRIES):
        before = _fingerprint(current)
        contents = _read_copy(current, cipher)
        if not contents.problems:
            break
        latest = next((it for it in _segments_of_run(site.folder, site.run) if it.key == site.key), None)
        if not latest:
            return Contents()  # delivered or evicted meanwhile
        if (latest, _fingerprint(latest)) == (current, before):
            break
        current = latest
    return contents


def _fingerprint(site: SegmentPath) -> list[datafile.Stamp]:
    stamps = []
    for path in (site.path, f"{site.folder}/{site.label}"):
        with suppress(FileNotFoundError):
            stamps.append(datafile.stamp_of(os.stat(path)))
    return stamps


def _read_copy(site: SegmentPath, cipher: Cipher | None) -> Contents:
    """Without the key, only checksums are checked, and `entries` is an upper bound."""
    contents, key, damaged = Contents(), site.key, 0
    cipher = cipher if site.run.key_id else None
    lacks_key = site.run.key_id and not cipher
    marks = MarkMap()
    expected = site.label.summary.totals.entries if site.label else 0
    try:
        if site.label and os.stat(label_path := f"{site.folder}/{site.label}").st_size:
            if not (stored := read_marks(label_path, key)):
                raise DamagedValue
            expected -= stored.settled.entries
            marks = marks if lacks_key else decode_marks(key, stored.data, time.time(), 0.0, cipher)
    except FileNotFoundError:
        contents.problems.append("its label is missing")
    except DamagedValue:
        contents.problems.append("its marks are damaged, so delivered entries will repeat")
    for block in _copied_blocks(site, contents.problems):
        try:
            summary = Summary.unpack(block.header)
            if lacks_key and not is_intact(block.data, context_of(key, block.header)):
                raise DamagedValue
            chunks = [] if lacks_key else decode_block(key, Run(0, key.run), block, cipher)
        except DamagedValue, struct.error:
            damaged += 1
            continue
        if summary.end <= site.limit:
            parts = [part for it in chunks for part in marks.unsettled_parts(it)]
            contents.blocks.append(block)
            contents.chunks += parts
            contents.entries += summary.totals.entries if lacks_key else sum(map(len, parts))
    if damaged:
        contents.problems.append(f"{damaged} of its blocks {'is' if damaged == 1 else 'are'} damaged")
    contents.lost = max(expected - contents.entries, 0)
    if contents.lost and not contents.problems:
        contents.problems.append("it holds fewer entries than its label says")
    return contents


def _copied_blocks(site: SegmentPath, problems: list[str]) -> Iterator[Block]:
    """LMDB meets a file that changes under its map with a signal, so a checked, private copy is mapped."""
    with tempfile.TemporaryDirectory(prefix="spillq-") as scratch:
        try:
            copy = shutil.copyfile(site.path, f"{scratch}/segment")
            if site.file_name.endswith(names.JOURNAL):
                blocks = read_records(copy, site.key)
            else:
                datafile.check(copy)
                blocks = datafile.read_blocks(copy)
            yield from (Block(header, bytes(data)) for header, data in blocks)
        except FileNotFoundError, IsADirectoryError, shutil.SpecialFileError:
            problems.append("the file is missing")
        except SegmentGone as error:
            problems.append(str(error).replace(copy, "the file"))


def entries_in(contents: Contents) -> Iterator[Entry[Any]]:
    for chunk in contents.chunks:
        state: EntryState = "delayed" if chunk.retry.not_before else "queued"
        yield from entries_of(chunk, readable_payloads_of(chunk, None), 0.0, state)
