"""InfluxDB's line protocol: its requests, and which entries an answer names.

InfluxDB stores the lines that it can, and answers "partial write" for the rest. Versions 1 and 2 report one
fault only: a shard's hides those of other shards and the retention policy's, and each hides the parser's.
"""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import msgspec

from spillq import ConfigError, DeliveryError, Entry, Rejected
from spillq.http._bodies import nanoseconds_of, raw
from spillq.http._endpoint import Response
from spillq.http._items import Failures, Request, by_entry, refusal

_HOUR = 3600 * 10**9  # no shard spans less
_TICKS = {
    **dict.fromkeys(("n", "ns", "nanosecond", "auto"), 1),
    **dict.fromkeys(("u", "us", "microsecond"), 10**3),
    **dict.fromkeys(("ms", "millisecond"), 10**6),
    **dict.fromkeys(("s", "second"), 10**9),
    "m": 60 * 10**9,
    "h": _HOUR,
}
_LONGEST_KEY = 60_000  # a little under the server's limit
_MOST_LISTED = 100  # version 3 may list no more

_NAME = rb"(?:[^\\ ,=\n]|\\.)++"
_VALUE = rb'"(?:[^"\\]|\\[\s\S])*+"|[^ ,"\\\r\n]++'
_FIELD = re.compile(rb"(%b)=(%b)" % (_NAME, _VALUE))
_TAG = re.compile(rb",(%b)=%b" % (_NAME, _NAME))
_POINT = re.compile(
    rb"(?P<measurement>(?:[^\\ ,\n]|\\.)++)(?P<tags>(?:%b)*) +(?P<fields>%b(?:,%b)*)"
    rb"(?: +(?P<time>-?\d{1,19}))?(?= *\r?$)" % (_TAG.pattern, _FIELD.pattern, _FIELD.pattern),
    re.MULTILINE,
)
_FILLER = re.compile(rb"(?:\s|#.*)*+")
_TYPES = re.compile(
    rb'(?s)(?P<string>".*)|(?P<integer>-?\d{1,19}i)|(?P<float>-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)'
    rb"|(?P<boolean>[tT]|[fF]|[tT]rue|[fF]alse|TRUE|FALSE)"
)
_ESCAPE = re.compile(rb"\\([ ,=])")
_DROPPED = re.compile(r"dropped=(\d+)$")
_CONFLICT = re.compile(r'field type conflict: input field "(.*?)" on measurement "(.*?)" is type (\w+)')
_TOO_OLD = re.compile(r"points (beyond|outside) retention policy(?!.*Upper Bound)")
_UNPARSED = "unable to parse '"


class _Line(NamedTuple):
    owner: int  # its entry's index
    text: bytes
    point: re.Match[bytes] | None
    time: int  # in nanoseconds


def tick_of(url: str) -> int:
    """The nanoseconds in a unit of the URL's precision."""
    precision = dict(parse_qsl(urlsplit(url).query)).get("precision", "ns")
    if precision not in _TICKS:
        raise ConfigError(f"the URL's precision cannot be {precision!r}: expected ns, us, ms or s")
    return _TICKS[precision]


def request_for(entries: Sequence[Entry[Any]], tick: int) -> Request:
    lines = [line for index, entry in enumerate(entries) for line in _lines_of(entry, index, tick)]
    return Request(b"".join(line.text + b"\n" for line in lines), partial(_failed_entries, lines))


def _lines_of(entry: Entry[Any], owner: int, tick: int) -> Iterator[_Line]:
    if not isinstance(entry.payload, str | bytes):
        raise Rejected(f"a payload is a {type(entry.payload).__name__}; push line protocol, as str or bytes")
    data, at = raw(entry.payload), 0
    while (filler := _FILLER.match(data, at)) and (at := filler.end()) < len(data):
        if point := _POINT.match(data, at):
            # Left to the server, a point's time would be that of each try.
            time = int(point["time"] or nanoseconds_of(entry) // tick)
            yield _Line(owner, point[0] if point["time"] else b"%b %d" % (point[0], time), point, time * tick)
            at = point.end()
            continue
        text = data[at:].partition(b"\n")[0].rstrip()
        if text.endswith(b"\\") or b'"' in text.partition(b"=")[2]:
            raise Rejected(
                "a payload is not line protocol, and its quote or escape could join it to the next"
            )
        yield _Line(owner, text, None, 0)
        at += len(text)


def _failed_entries(lines: Sequence[_Line], response: Response) -> Failures | None:
    try:
        answer = msgspec.json.decode(response.body, type=dict[str, Any])
    except msgspec.DecodeError, ValueError, RecursionError:
        return None
    said = str(answer.get("error") or answer.get("message"))
    if response.status not in (400, 422) or "partial write" not in said:
        return None
    if "data" in answer:
        failures = _numbered(lines, answer["data"], response)
    elif dropped := _DROPPED.search(said):
        count = int(dropped[1])
        failures = _dropped(lines, count, said, response) if count else _unparsed(lines, said, response)
    else:
        return None
    return failures and by_entry(failures, lambda number: lines[number].owner)


def _numbered(lines: Sequence[_Line], data: Any, response: Response) -> Failures | None:
    try:
        faults = {it["line_number"] - 1: it["error_message"] for it in data}
    except TypeError, KeyError:
        return None
    if len(faults) >= _MOST_LISTED or not faults.keys() <= set(range(len(lines))):
        return None
    if any(b"\n" in line.text for line in lines):  # which may count as one line or as several
        return None
    return {number: refusal(response, "the line is invalid", said) for number, said in faults.items()}


def _unparsed(lines: Sequence[_Line], said: str, response: Response) -> Failures | None:
    failures = {}
    for number, line in enumerate(lines):
        if (at := said.find(quoted := f"{_UNPARSED}{line.text.decode(errors='replace')}': ")) >= 0:
            fault = said[at + len(quoted) :].partition("\n")[0].removesuffix(" dropped=0")
            failures[number] = refusal(response, "the line cannot be parsed", f"unable to parse: {fault}")
    return failures if len(failures) == said.count(_UNPARSED) else None


def _dropped(lines: Sequence[_Line], count: int, said: str, response: Response) -> Failures | None:
    sound = {number: line for number, line in enumerate(lines) if line.point and _is_sound(line, line.point)}
    if conflict := _CONFLICT.search(said):
        if len({line.time // _HOUR for line in lines if line.point}) > 1:
            return None
        field, measurement, kind = conflict.groups()
        why = "a field has the wrong type"
        named = [number for number, it in sound.items() if (measurement, field, kind) in _fields_of(it)]
    elif _TOO_OLD.search(said):
        why = "the point is older than the retention policy allows"
        named = sorted(sound, key=lambda number: sound[number].time)[:count]
        if named and any(it.point and it.time <= sound[named[-1]].time for it in _besides(lines, named)):
            return None
    else:
        return None
    if len(named) != count:
        return None
    unsure = DeliveryError(f"HTTP {response.status}: the answer does not say whether a line was parsed")
    failures = {number: unsure for number in range(len(lines)) if number not in sound}
    return failures | dict.fromkeys(named, refusal(response, why, said))


def _besides(lines: Sequence[_Line], numbers: Sequence[int]) -> list[_Line]:
    return [lines[number] for number in set(range(len(lines))).difference(numbers)]


def _is_sound(line: _Line, point: re.Match[bytes]) -> bool:
    """Whether every version's parser takes it."""
    tags, fields = _TAG.findall(point["tags"]), _FIELD.findall(point["fields"])
    key_bytes = len(point["measurement"] + point["tags"]) + max(len(name) for name, _ in fields)
    is_in_range = key_bytes < _LONGEST_KEY and abs(line.time) < 9 * 10**18
    return is_in_range and len(set(tags)) == len(tags) and all(_type_of(value) for _, value in fields)


def _type_of(value: bytes) -> str | None:
    kind = (match := _TYPES.fullmatch(value)) and match.lastgroup
    if kind == "integer" and abs(int(value[:-1])) >= 2**63:
        return None
    return None if kind == "float" and not math.isfinite(float(value)) else kind


def _fields_of(line: _Line) -> set[tuple[str, str, str | None]]:
    assert line.point
    measurement, fields = _unescaped(line.point["measurement"]), _FIELD.findall(line.point["fields"])
    return {(measurement, _unescaped(name), _type_of(value)) for name, value in fields}


def _unescaped(name: bytes) -> str:
    return _ESCAPE.sub(rb"\1", name).decode(errors="replace")
