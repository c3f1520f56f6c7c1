"""The bulk API of Elasticsearch and OpenSearch: its requests, and which entries an answer names."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from spillq import DeliveryError, Entry
from spillq._delivery.judging.elasticsearch import failed_items
from spillq.http._bodies import is_json, json_line, raw, to_json
from spillq.http._endpoint import Response
from spillq.http._items import Failures, Request, by_entry, mildest

_HEAD = 200  # bytes, within which a bulk answer shows what it is
_VERDICT = re.compile(rb'"errors"\s*:\s*(true|false)|"items"\s*:\s*\[')
_ACTION = re.compile(rb'\s*\{\s*"(create|delete|index|update)"\s*:\s*\{')


def request_for(entries: Sequence[Entry[Any]]) -> Request:
    parts, owners = [], []
    for index, entry in enumerate(entries):
        if items := _count_actions(entry.payload):
            parts.append(entry.payload.rstrip(b"\r\n"))
        else:  # with its own id, a document that is sent again is not stored again
            parts += b'{"create":{"_id":"%b"}}' % entry.id.encode(), _document(entry)
        owners += [index] * (items or 1)
    return Request(b"\n".join([*parts, b""]), partial(failed_entries, owners))


def _count_actions(payload: object) -> int:
    """Zero unless it is a piece of a bulk request. One line never is, so that no log line can delete."""
    if not isinstance(payload, bytes) or not _ACTION.match(payload):
        return 0
    lines, at, count = payload.rstrip(b"\r\n").split(b"\n"), 0, 0
    while at < len(lines) and (action := _ACTION.match(lines[at])):
        at, count = at + (1 if action[1] == b"delete" else 2), count + 1
    return count if at == len(lines) > 1 and all(map(is_json, lines)) else 0


def _document(entry: Entry[Any]) -> bytes:
    payload = entry.payload
    if isinstance(payload, str | bytes):
        payload = raw(payload)
        if not (payload.lstrip().startswith(b"{") and is_json(payload)):
            time = datetime.fromtimestamp(entry.created_at, UTC).isoformat(timespec="milliseconds")
            return to_json({"@timestamp": time, "message": payload.decode(errors="backslashreplace")})
    return json_line(payload)


def is_bulk_answer(response: Response) -> bool:
    return bool(_VERDICT.search(response.body, 0, _HEAD))


def _read(response: Response) -> tuple[Failures, int]:
    """The failed items, and how many there are in all. Raises DeliveryError if it does not say which."""
    verdict = _VERDICT.search(response.body, 0, _HEAD)
    if not verdict or verdict[1] == b"false" or not response.body.lstrip().startswith(b"{"):
        return {}, 0
    try:
        answer = msgspec.json.decode(response.body)
    except msgspec.DecodeError, ValueError, RecursionError:
        raise DeliveryError("the bulk answer is cut short, or is not JSON") from None
    failures = failed_items(answer)
    return (failures, len(answer["items"])) if failures else ({}, 0)


def bulk_error(response: Response) -> DeliveryError | None:
    """The failure of the request as a whole, if this is a bulk answer with errors."""
    try:
        failures, _ = _read(response)
    except DeliveryError as error:
        return error
    return mildest(failures.values()) if failures else None


def failed_entries(owners: Sequence[int], response: Response) -> Failures | None:
    """`owners` has the index of each item's entry."""
    try:
        failures, items = _read(response) if 200 <= response.status < 300 else ({}, 0)
    except DeliveryError:
        return None
    return by_entry(failures, owners.__getitem__) if items == len(owners) else None
