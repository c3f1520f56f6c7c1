"""Values of attributes, and the bodies of log records."""

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import AnyValue

# Protobuf's parsers stop here, so one deeper value would cost the whole request. It also ends cycles.
_MAX_DEPTH = 100


def fill_value(message: AnyValue, value: object, depth: int) -> None:
    """Replace what `message` holds. Raises for what OTLP cannot hold, and then leaves it half filled.

    `depth` is how many messages lie above this one in the request.
    """
    if isinstance(value, str):
        message.string_value = value
    elif value is True or value is False:
        message.bool_value = value
    elif isinstance(value, int):
        message.int_value = value
    elif isinstance(value, float):
        message.double_value = value
    elif value is None:
        message.Clear()
        message.SetInParent()
    elif isinstance(value, bytes):
        message.bytes_value = value
    elif isinstance(value, Sequence):
        add = _emptied(message.array_value, depth + 1).add
        for element in value:
            fill_value(add(), element, _checked(depth + 2))
    elif isinstance(value, Mapping):
        add = _emptied(message.kvlist_value, depth + 1).add
        for key, element in value.items():
            fill_value(add(key=str(key)).value, element, _checked(depth + 3))
    else:
        raise TypeError(f"OTLP has no value of type {type(value).__name__}: convert it to a str")


def _emptied(collection: Any, depth: int) -> Any:
    _checked(depth)
    collection.Clear()
    collection.SetInParent()  # or an empty one would read as None
    return collection.values


def _checked(depth: int) -> int:
    if depth > _MAX_DEPTH:
        raise ValueError(f"a value is nested more than {_MAX_DEPTH} messages deep: flatten it")
    return depth
