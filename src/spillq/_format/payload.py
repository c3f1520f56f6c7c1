"""Payloads, keys and attrs on their way in and out. Whatever is accepted comes back equal."""

from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgpack

from spillq._errors import InvalidEntry
from spillq._format.chunk import PACKED, Meta
from spillq._records import Codec

MAX_LABEL_BYTES = 64 << 10  # for a key, and for all of an entry's attrs
MAX_EVENTS = 1 << 32

_EXTENSION = 113
_BIG_INT, _DATETIME = b"spillq:i", b"spillq:t"  # long tags, so that users' own extension types pass through
_LARGE_PACKER = 1 << 20
_BINARY = bytes, bytearray, memoryview
_PLAIN_FORMS: tuple[tuple[Any, Any], ...] = (
    (Mapping, dict),
    (list | tuple, list),
    (str, str.__str__),
    (bytes, bytes),
    (float, float),
)


class _Packer:
    """A msgpack packer that notices when it had to change a value's type."""

    def __init__(self, unicode_errors: str | None = None) -> None:
        self.converted = False
        self.pack = msgpack.Packer(
            default=self._convert, strict_types=True, unicode_errors=unicode_errors
        ).pack

    def _convert(self, value: object) -> object:
        if isinstance(value, int):
            number = int(value)
            if -(1 << 63) <= number < 1 << 64:
                return number
            digits = number.to_bytes(number.bit_length() // 8 + 1, signed=True)
            return msgpack.ExtType(_EXTENSION, _BIG_INT + digits)
        if isinstance(value, datetime):
            if value.utcoffset() is None:
                raise TypeError("a datetime needs a time zone")
            return msgpack.ExtType(_EXTENSION, _DATETIME + datetime.isoformat(value).encode())
        for kind, plain in _PLAIN_FORMS:
            if isinstance(value, kind):
                self.converted = True
                return plain(value)
        raise TypeError(
            f"{type(value).__name__} is not a msgpack type; convert it, or give the buffer a codec"
        )


_idle_packers: list[_Packer] = []  # a packer in use is off the list, so threads and re-entry never share one


def pack(value: object) -> bytes:
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = _Packer()
    try:
        # The extra list uses up the one level of nesting that packs but does not unpack.
        try:
            data: bytes = packer.pack([value])[1:]
        except UnicodeEncodeError:
            packer = _Packer("surrogatepass")
            data = packer.pack([value])[1:]
    except (TypeError, ValueError, OverflowError, RecursionError, BufferError) as error:
        raise InvalidEntry(f"this value cannot be stored: {error}") from error
    if packer.converted:
        packer.converted = False
        try:
            unpack(data)
        except TypeError:
            raise InvalidEntry("a tuple cannot be a map key: it would come back as a list") from None
    if len(data) < _LARGE_PACKER:
        _idle_packers.append(packer)
    return data


def _extension(code: int, data: bytes) -> object:
    if code == _EXTENSION and data.startswith(_BIG_INT):
        return int.from_bytes(data.removeprefix(_BIG_INT), signed=True)
    if code == _EXTENSION and data.startswith(_DATETIME):
        return datetime.fromisoformat(data.removeprefix(_DATETIME).decode())
    return msgpack.ExtType(code, data)


def unpack(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data, strict_map_key=False, ext_hook=_extension)
    except UnicodeDecodeError:
        return msgpack.unpackb(
            data, strict_map_key=False, ext_hook=_extension, unicode_errors="surrogatepass"
        )


def encode(payload: Any, codec: Codec[Any] | None) -> tuple[bytes, Meta | None]:
    if codec and payload is not None:
        try:
            payload = codec.encode(payload)
        except Exception as error:
            raise InvalidEntry(f"the codec refused this payload: {error!r}") from error
    if payload is None:
        raise InvalidEntry("a payload cannot be None, which is what pop() returns for an empty buffer")
    if type(payload) is not dict and isinstance(payload, _BINARY):
        return bytes(payload), None
    return pack(payload), PACKED


def decode(data: bytes, meta: Meta | None, codec: Codec[Any] | None) -> Any:
    value = unpack(data) if meta and meta.packed else data
    return codec.decode(value) if codec else value


# Comparing with the latest attrs takes a fifth of the time that looking them up does.
_latest_label: list[tuple[tuple[bool, int], dict[str, str], tuple[Meta | None, int]]] = [
    ((False, 1), {}, (None, 0))
]


def label(
    meta: Meta | None, key: str | None, attrs: Mapping[str, str] | None, events: int
) -> tuple[Meta | None, int]:
    """Add a key, attrs and an event count to a payload's meta. Also return the memory that they cost."""
    if type(events) is not int or not 0 <= events < MAX_EVENTS:
        raise InvalidEntry(f"events must be a whole number from 0 to {MAX_EVENTS - 1}, not {events!r}")
    kind, latest_attrs, shared = _latest_label[0]
    if type(attrs) is not dict or attrs != latest_attrs or kind != (meta is not None, events):
        kind = meta is not None, events
        try:
            latest_attrs = {} if attrs is None else dict(attrs.items())
            shared = _shared_label(*kind, *latest_attrs.items())
        except TypeError, AttributeError:
            raise InvalidEntry("attrs must map strings to strings") from None
        _latest_label[0] = kind, latest_attrs, shared
    if key is None or key == "":
        return shared
    if not isinstance(key, str):
        raise InvalidEntry(f"a key must be a string, not {type(key).__name__}")
    packed_attrs = shared[0].attrs if shared[0] else b""
    keyed = Meta(meta is not None, events, packed_attrs, _within_limit(key.encode(errors="surrogatepass")))
    return keyed, keyed.cost


@lru_cache(maxsize=128)
def _shared_label(packed: bool, events: int, *attrs: tuple[str, str]) -> tuple[Meta | None, int]:
    """Entries that are labelled alike get one object, which is quick to compare."""
    if not all(isinstance(name, str) and isinstance(value, str) for name, value in attrs):
        raise TypeError
    if not attrs and events == 1:
        return PACKED if packed else None, 0
    # Sorted, so that equal attrs are equal bytes.
    meta = Meta(packed, events, _within_limit(pack(dict(sorted(attrs))) if attrs else b""))
    return meta, meta.cost


def _within_limit(data: bytes) -> bytes:
    if len(data) > MAX_LABEL_BYTES:
        raise InvalidEntry(f"a key, and an entry's attrs, may each take at most {MAX_LABEL_BYTES} bytes")
    return data


def attrs_of(meta: Meta | None) -> Mapping[str, str]:
    return unpack(meta.attrs) if meta and meta.attrs else {}


def key_of(meta: Meta | None) -> str | None:
    return meta.key.decode(errors="surrogatepass") if meta and meta.key else None
