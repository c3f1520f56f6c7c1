"""Taking hold of somebody's lane in order to change it, with no limit of ours applied to its data."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spillq import BufferSettings, EncryptionKeyError, RetryBuffer
from spillq._buffer import Consumer
from spillq._cli.output import Exit, Failure
from spillq._config import resolve
from spillq._format.report import decode_report
from spillq._inspect.lanes import COMMAND_SECTION, newest_limits, survey
from spillq._inspect.place import Place
from spillq._storage.cipher import Cipher, keys_needed, load_cipher

_NO_LIMIT = 1 << 60


def refuse_if_held(place: Place, lanes: Iterable[str]) -> None:
    """A server hands out only what nobody holds, so there is nothing to refuse there."""
    for lane in lanes if place.directory else ():
        if holders := sorted({run.holder for run in survey(place.store, lane) if run.holder}):
            who = f"{', '.join(holders)} (process@host)"
            raise Failure(f"lane {lane!r} of {place} is held by {who}; stop it first", Exit.HELD)
        # What another user wrote here, root above all, would be closed to the lane's own program.
        if place.directory and (user := (place.directory / lane).stat().st_uid) != os.geteuid():
            remedy = f"run this as that user: sudo -u '#{user}' spillq ..."
            raise Failure(f"lane {lane!r} of {place} belongs to user {user}; {remedy}", Exit.MISTAKE)


def cipher_for(place: Place, lane: str, key_file: Path | None, *, required: bool = True) -> Cipher | None:
    with place.reading():
        needed = keys_needed(survey(place.store, lane))
    key_file = _or_configured(key_file) if needed else None
    if needed and required and not key_file:
        raise EncryptionKeyError(f"lane {lane!r} is encrypted: give its key with --key-file")
    return load_cipher(key_file, needed) if key_file else None


def _or_configured(key_file: Path | None) -> Path | None:
    return key_file or resolve(BufferSettings, {}).encryption_key_file


@contextmanager
def borrowed_buffer(
    place: Place, lane: str, key_file: Path | None, **settings: Any
) -> Iterator[RetryBuffer[Any]]:
    """A buffer that neither evicts nor expires, whatever the defaults and the variables say."""
    encrypted = cipher_for(place, lane, key_file) is not None
    limits = newest_limits(decode_report(run.report) for run in survey(place.store, lane))
    defaults = BufferSettings()
    harmless: dict[str, Any] = {
        "name": lane,
        # No less than the owner's, which bounded the size of an entry.
        "max_memory_bytes": max(4 * defaults.max_memory_bytes, limits.max_memory_bytes if limits else 0),
        "max_disk_bytes": _NO_LIMIT,
        "max_disk_fraction": None,
        "disk_limit_scope": "lane",
        "sync_interval": defaults.sync_interval,
        "max_entries": None,
        "max_age": None,
        "when_full": "raise",
        "encryption_key_file": _or_configured(key_file) if encrypted else None,
    }
    buffer: RetryBuffer[Any]
    with RetryBuffer(store=place.store, **harmless, **settings) as buffer:
        consumer = Consumer(buffer)
        consumer.call(consumer.publish, COMMAND_SECTION, True)
        yield buffer
