"""Replacing small runs by one, so that a kill at any step leaves each entry in exactly one of them.

The new run is marked as unfinished while it is written. Each old run then gets a note that names it, and
removing the mark is the one step that turns them into leftovers.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from spillq._platform.files import list_directory, remove_file, write_file
from spillq._storage.lmdb import names
from spillq._storage.lmdb.run import HeldRun
from spillq._storage.lmdb.segment import SegmentFiles
from spillq._storage.protocol import MergedSegment, SegmentKey, summarize


def write_merged(target: HeldRun, sources: Sequence[HeldRun], segments: Sequence[MergedSegment]) -> None:
    """On return, the target has replaced the sources. After an error, call `abandon`."""
    mark = f"{target.path}/{names.UNFINISHED}"
    write_file(mark)
    target.sync_names()
    for dead, blocks, marks in segments:
        files = SegmentFiles(target.path, SegmentKey(target.name.id, dead, summarize(blocks).first))
        files.create(blocks)
        files.seal()
        if marks:
            files.mark(marks)
        target.segments[files.key] = files
    with suppress(OSError):  # it has the limits that the lane was filled under
        write_file(f"{target.path}/{names.REPORT}", Path(sources[-1].path, names.REPORT).read_bytes())
    target.names_unsynced = True
    target.sync()
    for source in sources:
        write_file(f"{source.path}/{target.name}{names.MERGED}")
    os.unlink(mark)
    target.sync_names()


def abandon(target: HeldRun) -> None:
    write_file(f"{target.path}/{names.UNFINISHED}")  # the failure may have come after it was removed
    remove_leftover(target)


def is_leftover(run: HeldRun) -> bool:
    """Whether a merge has left this run's entries in other runs too."""
    own = list_directory(run.path)
    for note in (name for name in own if name.endswith(names.MERGED)):
        theirs = list_directory(Path(run.path).with_name(note.removesuffix(names.MERGED)))
        if names.UNFINISHED not in theirs and any(name.endswith(names.DATA) for name in theirs):
            return True
        remove_file(f"{run.path}/{note}")
    return names.UNFINISHED in own


def remove_leftover(run: HeldRun) -> None:
    """Delete its segments, and last the files that say why."""
    listing = names.list_run(run.path, run.name.id)
    for key in listing.labels.keys() | listing.data.keys() | listing.files[names.DELETING]:
        SegmentFiles.listed(run.path, key, listing).delete()
    for name in list_directory(run.path):
        if name.endswith((names.MERGED, names.DRAFT)) or name == names.UNFINISHED:
            remove_file(f"{run.path}/{name}")
