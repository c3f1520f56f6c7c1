"""Attributes, which are most of the work.

Reaching a nested message from Python costs several times as much as setting a field of one that is at hand.
Values differ from item to item, but the same lists of keys come back. So each list gets a form: a message
that has those keys, with their values kept at hand. An item's values are written into the form, and the
library copies it whole.
"""

from collections.abc import Collection, Mapping
from typing import Any

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from spillq.otel._encoding.values import fill_value


class Forms:
    """The forms of one request. They die with it, so threads share none, and they cannot pile up."""

    def __init__(self) -> None:
        self._forms: dict[tuple[Any, ...], tuple[Any, list[AnyValue]]] = {}

    def start(
        self, message: Any, attributes: Mapping[str, object] | None, depth: int, field: str = "attributes"
    ) -> None:
        """Give a message its attributes. This comes first, because it clears the other fields.

        `depth` is how many messages lie above this one. As in the SDK, a bad attribute is skipped.
        """
        keys, values = _columns(attributes)
        if not keys:
            return
        depth += 2
        try:
            shape = (type(message), *keys)
            form, slots = self._forms.get(shape) or self._make(shape, field)
            for slot, value in zip(slots, values):  # noqa: B905 - the keyword costs as much as a value
                # Nearly all values are of these two types, and the call would double their cost.
                if type(value) is str:
                    slot.string_value = value
                elif type(value) is int:
                    slot.int_value = value
                else:
                    fill_value(slot, value, depth)
        except Exception:
            fit = {key: value for key, value in zip(keys, values, strict=True) if _fits(key, value, depth)}
            if len(fit) == len(keys):
                raise
            self.start(message, fit, depth - 2, field)
        else:
            message.CopyFrom(form)

    def _make(self, shape: tuple[Any, ...], field: str) -> tuple[Any, list[AnyValue]]:
        form = shape[0]()
        add = getattr(form, field).add
        made = self._forms[shape] = form, [add(key=key).value for key in shape[1:]]
        return made


def _columns(attributes: Any) -> tuple[Collection[Any], Collection[object]]:
    """The keys and the values at one moment, so that another thread cannot shift one against the other."""
    # The SDK's mapping runs Python code for each item, unless it is asked for a copy. Only exact types will
    # do: a subclass's copy might show what its items hide.
    if type(attributes) is BoundedAttributes or type(attributes) is dict:
        copy = attributes.copy()
        return copy, copy.values()
    pairs = list(attributes.items()) if attributes else []
    return [key for key, _ in pairs], [value for _, value in pairs]


def _fits(key: Any, value: object, depth: int) -> bool:
    try:
        fill_value(KeyValue(key=key).value, value, depth)
    except Exception:
        return False
    return True
