"""The names in a lane. They carry enough to open, inspect and count a backlog without reading it."""

import math
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple

from spillq._platform.files import list_directory
from spillq._records import Totals
from spillq._storage.protocol import SegmentKey, Summary

FORMAT = 2

SET_ASIDE = "damaged"
REPORT = "report.json"
CONSUMER = "consumer"
LOCK = "lock"
UNFINISHED = "unfinished"
OWNER, RESERVED, MERGED, LOST = ".owner", ".reserved", ".merged", ".lost"
JOURNAL, DATA = DATA_SUFFIXES = ".journal", ".mdb"
DRAFT, DELETING, EVICTED, LATE = _SUFFIXES = ".tmp", ".gone", ".evicted", ".late"

_RUN = re.compile(rf"v([1-{FORMAT}])-([0-9]+)-([0-9a-f]+)(?:-([0-9a-f]+))?(-merged)?")
_VERSION = re.compile(r"v([0-9]+)-")
_STEM = re.compile(rf"([qd])([0-9]{{16}})({'|'.join(map(re.escape, DATA_SUFFIXES + _SUFFIXES))})")
_TALLY = re.compile("[0-9a-f]+" + "_([0-9]{1,18})" * 3 + re.escape(LOST))
_LABEL = re.compile(
    r"([qd])([0-9]{16})" + r"_([0-9]{1,18})" * 6 + r"_(-?[0-9]{1,18})" * 2 + r"_[0-9a-f]{8}\.(open|sealed)"
)


class RunName(NamedTuple):
    rank: int  # one above every run that was there before, so that order owes nothing to the clock
    id: str
    key_id: str
    is_merged: bool = False
    format: int = FORMAT

    def __str__(self) -> str:
        parts = f"v{self.format}-{self.rank:06}", self.id, self.key_id, "merged" if self.is_merged else ""
        return "-".join(filter(None, parts))


def parse_run(name: str) -> RunName | None:
    match = _RUN.fullmatch(name)
    run = RunName(int(match[2]), match[3], match[4] or "", bool(match[5]), int(match[1])) if match else None
    return run if str(run) == name else None


def is_newer_format(name: str) -> bool:
    match = _VERSION.match(name)
    return bool(match and int(match[1]) > FORMAT)


def tally(unique: str, totals: Totals) -> str:
    return f"{unique}_{totals.entries}_{totals.events}_{totals.bytes}{LOST}"


def parse_tally(name: str) -> Totals | None:
    match = _TALLY.fullmatch(name)
    return Totals(*map(int, match.groups())) if match else None


def stem(key: SegmentKey) -> str:
    return f"{'d' if key.dead else 'q'}{key.first:016}"


def with_limits(keys: Iterable[SegmentKey]) -> Iterator[tuple[SegmentKey, float]]:
    """A run's segments in order, each with the entry from which blocks belong to the next."""
    ordered = sorted(keys)
    for key, following in zip_longest(ordered, ordered[1:]):
        yield key, following.first if following and following.dead == key.dead else math.inf


class Label(NamedTuple):
    """A file beside each segment. Its name is the segment's summary, and its content the marks."""

    key: SegmentKey
    summary: Summary
    stored_bytes: int
    sealed: bool  # if not, the segment may hold more than the label says

    def __str__(self) -> str:
        summary, totals = self.summary, self.summary.totals
        counts = summary.end, totals.entries, totals.events, totals.bytes, summary.keyed, self.stored_bytes
        fields = stem(self.key), *counts, summary.oldest_ms, summary.newest_ms
        text = "_".join(map(str, fields))
        return f"{text}_{zlib.crc32(text.encode()):08x}.{'sealed' if self.sealed else 'open'}"


def parse_label(name: str, run: str) -> Label | None:
    """The label of this name, unless its checksum is wrong."""
    if not (match := _LABEL.fullmatch(name)):
        return None
    first, end, entries, events, size, keyed, stored, oldest, newest = map(int, match.groups()[1:-1])
    summary = Summary(first, end, Totals(entries, events, size), keyed, oldest, newest)
    label = Label(SegmentKey(run, match[1] == "d", first), summary, stored, match[11] == "sealed")
    return label if str(label) == name and entries <= end - first else None


class Listing(NamedTuple):
    """The files of one run, by kind. Names that are not ours are left out, and left alone."""

    labels: dict[SegmentKey, Label]
    data: dict[SegmentKey, str]  # the name of the file that has each segment's blocks
    files: dict[str, set[SegmentKey]]  # by suffix
    others: list[str]  # report, owner, consumer and the mark of an unfinished merge
    stale: list[str]  # damaged labels, older twins such as a restored backup leaves, and rewritten journals


def list_run(path: str, run: str) -> Listing:
    return sort_names(list_directory(path), run)


def sort_names(file_names: Iterable[str], run: str) -> Listing:
    listing = Listing({}, {}, {suffix: set() for suffix in _SUFFIXES}, [], [])
    for name in file_names:
        if match := _STEM.fullmatch(name):
            key = SegmentKey(run, match[1] == "d", int(match[2]))
            if match[3] in _SUFFIXES:
                listing.files[match[3]].add(key)
            elif listing.data.setdefault(key, name) != name:
                listing.data[key] = stem(key) + DATA
                listing.stale.append(stem(key) + JOURNAL)
        elif label := parse_label(name, run):
            if twin := listing.labels.get(label.key):
                twin, label = sorted((twin, label), key=lambda it: (it.summary.end, it.sealed))
                listing.stale.append(str(twin))
            listing.labels[label.key] = label
        elif _LABEL.fullmatch(name):
            listing.stale.append(name)
        elif name in (REPORT, CONSUMER, UNFINISHED) or name.endswith(OWNER):
            listing.others.append(name)
    return listing
