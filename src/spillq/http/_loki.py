"""Loki's push API: its requests, and which entries an answer names.

Loki stores the lines that it can, and answers 400 for the rest. Its distributor checks each line, and lists
every fault. Its ingester then refuses those that are too old for their stream, and that answer hides the
distributor's.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from spillq import ConfigError, DeliveryError, Entry
from spillq.http._bodies import nanoseconds_of, raw, to_json
from spillq.http._endpoint import Response
from spillq.http._items import Failures, Request, refusal

_Line = tuple[int, int, str]  # its time, its entry's index and its text

_NOT_IN_A_NAME = re.compile(r"\W|^(?=\d)|^$", re.ASCII)
_IGNORED = re.compile(r"total ignored: (\d+) out of (\d+)")
_REASON = re.compile(r"ignored, reason: '(entry too far behind|entry out of order)?")
_NEXT_FAULT = re.compile(r"(?:^|; )(\d+) errors like: ")
_BAD_TIME = re.compile(r"has timestamp too (old|new): (\d{4}-\d\d-\d\dT[\d:]{8}(?:Z|[+-]\d\d:\d\d))")
_TOO_LONG = re.compile(r"(?i)max entry size '(\d+)' bytes exceeded")


def checked_labels(labels: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(labels, Mapping) or not all(isinstance(it, str) for it in (*labels, *labels.values())):
        raise ConfigError("labels must map names to values, and both must be strings")
    return dict(labels)


def request_for(entries: Sequence[Entry[Any]], labels: Mapping[str, str]) -> Request:
    # Oldest first, so that the lines which are too old for their stream are the first ones.
    lines = sorted(
        (nanoseconds_of(entry), index, raw(entry.payload).decode(errors="backslashreplace"))
        for index, entry in enumerate(entries)
    )
    names = {_NOT_IN_A_NAME.sub("_", name): value for name, value in labels.items()}
    stream = {"stream": names or {"job": "spillq"}, "values": [(str(time), text) for time, _, text in lines]}
    return Request(to_json({"streams": [stream]}), partial(_failed_entries, lines))


def _failed_entries(lines: Sequence[_Line], response: Response) -> Failures | None:
    if response.status != 400:
        return None
    said = response.body.decode(errors="replace")
    if not (ignored := _IGNORED.search(said)):
        return _invalid(lines, said, response)
    reasons = _REASON.findall(said)
    if int(ignored[2]) != len(lines) or not reasons or not all(reasons):  # the ingester did not get them all
        return None
    error = refusal(response, reasons[0], said)
    return {index: error for _, index, _ in lines[: int(ignored[1])]}


def _invalid(lines: Sequence[_Line], said: str, response: Response) -> Failures | None:
    """The lines that have the listed faults, if they are just as many as Loki counted."""
    parts = _NEXT_FAULT.split(said)[1:] or ["1", said]
    counts = list(map(int, parts[::2]))
    failures: dict[int, DeliveryError] = {}
    for count, fault in zip(counts, parts[1::2], strict=True):
        if match := _BAD_TIME.search(fault):
            second, why = datetime.fromisoformat(match[2]).timestamp(), f"the line is too {match[1]}"
            named = [index for time, index, _ in lines if time // 10**9 == second]
            named = named[:count] if match[1] == "old" else named[-count:]  # the limit may be in that second
        elif match := _TOO_LONG.search(fault):
            most, why = int(match[1]), "the line is too long"
            named = [index for _, index, text in lines if len(text.encode()) > most]
        else:
            return None
        failures |= dict.fromkeys(named, refusal(response, why, fault))
    return failures if len(failures) == sum(counts) else None
