"""Payloads as request bodies. Bytes are taken as already encoded; any other value becomes JSON."""

import json
from typing import Any, Literal

import msgspec

from spillq import Entry, Rejected

BodyFormat = Literal["ndjson", "json", "raw", "elasticsearch", "loki", "influx"]

CONTENT_TYPES = {
    "ndjson": "application/x-ndjson",
    "json": "application/json",
    "raw": "application/octet-stream",
    "elasticsearch": "application/x-ndjson",
    "loki": "application/json",
    "influx": "text/plain; charset=utf-8",
}

_encode = msgspec.json.Encoder().encode
_check = msgspec.json.Decoder(msgspec.Raw).decode


def ndjson(payloads: list[Any]) -> bytes:
    try:
        body = b"\n".join([*payloads, b""])
    except TypeError:
        pass
    else:
        if body.count(b"\n") == len(payloads):
            return body
    return b"\n".join([*map(json_line, payloads), b""])


def json_array(payloads: list[Any]) -> bytes:
    return b"[%b]" % b",".join(map(_element, payloads))


def raw(payload: Any) -> bytes:
    if isinstance(payload, str):
        return payload.encode(errors="backslashreplace")
    return payload if isinstance(payload, bytes) else to_json(payload)


def nanoseconds_of(entry: Entry[Any]) -> int:
    """When an entry was pushed, to the millisecond.

    The digits after that come from its number, since servers keep only one of two like lines with one time.
    """
    return int(entry.created_at * 1000) * 10**6 + int(entry.id.rpartition("-")[2]) % 10**6


def json_line(payload: Any) -> bytes:
    if not isinstance(payload, bytes):
        return to_json(payload)
    line = payload.rstrip(b"\r\n")
    if b"\n" not in line:
        return line
    if is_json(line):  # indented: in JSON, a line break can only be white space
        return line.replace(b"\r", b"").replace(b"\n", b"")
    if all(map(is_json, line.split(b"\n"))):  # NDJSON already, such as a bulk action with its document
        return line
    raise Rejected("a payload has a line break and is not JSON; push it as a str, or use body='raw'")


def _element(payload: Any) -> bytes:
    if not isinstance(payload, bytes):
        return to_json(payload)
    if not is_json(payload):
        raise Rejected("a bytes payload is not one JSON value; push it as a str, or use body='raw'")
    return payload


def is_json(data: bytes) -> bool:
    try:
        _check(data)
    except ValueError, RecursionError:
        return False
    return True


def to_json(value: Any) -> bytes:
    try:
        try:
            return _encode(value)
        except UnicodeEncodeError, TypeError:
            # msgspec takes no lone surrogate, nor None or a bool as a key.
            return json.dumps(value, default=msgspec.to_builtins, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise Rejected(f"a payload cannot be written as JSON ({type(error).__name__})") from None
