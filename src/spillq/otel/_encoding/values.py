"""Attributes and their values.

A `depth` says how many messages lie above the one that is being filled: 0 for a request, 3 for a span.
"""

from collections.abc import ItemsView, Iterable, Mapping, Sequence
from typing import Any

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

# Protobuf's parsers stop here, so one deeper value would cost the whole request. It also ends cycles.
_MAX_DEPTH = 100


def fill_attributes(pairs: Any, attributes: Mapping[str, object] | None, depth: int) -> None:
    """Add to the KeyValues of a message at `depth`. As in the SDK, a bad attribute is skipped."""
    if attributes is None:
        return
    add = pairs.add
    depth += 2
    for key, value in _items(attributes):
        pair = add()
        try:
            if key is not None:
                pair.key = key
            if type(value) is str:  # most are, and a call would cost a fifth more
                pair.value.string_value = value
            else:
                fill_value(pair.value, value, depth)
        except Exception:
            del pairs[-1]


def _items(attributes: Any) -> Iterable[tuple[Any, object]]:
    """The SDK's own mapping runs Python code for each item, unless it is asked for a copy."""
    if type(attributes) is BoundedAttributes:
        return attributes.copy().items()
    view = attributes.items() if attributes else ()
    # A span shows its mapping through a proxy. The copy of any other class might show what its items hide.
    if type(view) is ItemsView and type(behind := getattr(view, "_mapping", None)) is BoundedAttributes:
        return behind.copy().items()
    return view


def fill_value(message: AnyValue, value: object, depth: int) -> None:
    """Raises for what OTLP cannot hold, and then leaves `message` half filled."""
    if isinstance(value, str):
        message.string_value = value
    elif value is True or value is False:
        message.bool_value = value
    elif isinstance(value, int):
        message.int_value = value
    elif isinstance(value, float):
        message.double_value = value
    elif value is None:
        message.SetInParent()
    elif isinstance(value, bytes):
        message.bytes_value = value
    elif isinstance(value, Sequence):
        add = _opened(message.array_value, depth + 1).add
        for element in value:
            fill_value(add(), element, _checked(depth + 2))
    elif isinstance(value, Mapping):
        add = _opened(message.kvlist_value, depth + 1).add
        for key, element in value.items():
            fill_value(add(key=str(key)).value, element, _checked(depth + 3))
    else:
        raise TypeError(f"OTLP has no value of type {type(value).__name__}: convert it to a str")


def _opened(collection: Any, depth: int) -> Any:
    _checked(depth)
    collection.SetInParent()  # or an empty one would read as None
    return collection.values


def _checked(depth: int) -> int:
    if depth > _MAX_DEPTH:
        raise ValueError(f"a value is nested more than {_MAX_DEPTH} messages deep: flatten it")
    return depth
