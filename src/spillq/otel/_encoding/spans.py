"""Spans."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from types import FunctionType
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, SpanFlags
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util import BoundedList
from opentelemetry.trace import Link, SpanKind

from spillq.otel._encoding.attributes import Forms
from spillq.otel._encoding.groups import ITEM_DEPTH, Refuse, fill_groups

_KINDS = {
    SpanKind.INTERNAL: Span.SPAN_KIND_INTERNAL,
    SpanKind.SERVER: Span.SPAN_KIND_SERVER,
    SpanKind.CLIENT: Span.SPAN_KIND_CLIENT,
    SpanKind.PRODUCER: Span.SPAN_KIND_PRODUCER,
    SpanKind.CONSUMER: Span.SPAN_KIND_CONSUMER,
}
# The SDK sends only these flags: neither "sampled" nor a link's trace state.
_LOCAL: int = SpanFlags.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE = _LOCAL | SpanFlags.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK

# These three properties wrap, lock and copy, which is a tenth of a span's cost.
_CONTENTS = ("attributes", "events", "links")
_public_contents = attrgetter(*_CONTENTS)
_private_contents = attrgetter("_attributes", "_events", "_links")
_deque = attrgetter("_dq")


def encode_spans(spans: Iterable[ReadableSpan], refuse: Refuse) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    contents = _contents if all(map(_shows_its_field, _CONTENTS)) else _public_contents
    fill_groups(
        request.resource_spans, ("scope_spans", "spans"), spans, partial(_fill_span, contents), refuse
    )
    return request


def _shows_its_field(name: str) -> bool:
    """Whether this property is still the SDK's own, not a patch, and reads the field that we know."""
    getter = getattr(vars(ReadableSpan).get(name), "fget", None)
    if type(getter) is not FunctionType:
        return False
    return getter.__code__.co_qualname == f"ReadableSpan.{name}" and f"_{name}" in getter.__code__.co_names


def _contents(span: ReadableSpan) -> tuple[Any, ...]:
    """What the three properties would say. They are asked unless the span is just as a tracer ends it."""
    if type(span) is ReadableSpan:
        try:
            attributes, events, links = _private_contents(span)
            if type(events) is type(links) is BoundedList:
                return attributes, tuple(_deque(events)), tuple(_deque(links))
        except AttributeError:  # an SDK with other names
            pass
    return _public_contents(span)


def _fill_span(
    contents: Callable[[ReadableSpan], tuple[Any, ...]], message: Span, span: ReadableSpan, forms: Forms
) -> None:
    attributes, events, links = contents(span)
    forms.start(message, attributes, ITEM_DEPTH)
    context: Any = span.get_span_context()
    message.trace_id = context.trace_id.to_bytes(16)
    message.span_id = context.span_id.to_bytes(8)
    if state := context.trace_state:
        message.trace_state = ",".join([f"{key}={value}" for key, value in state.items()])
    if parent := span.parent:
        message.parent_span_id = parent.span_id.to_bytes(8)
    message.flags = _REMOTE if parent and parent.is_remote else _LOCAL
    message.name = span.name or ""
    message.kind = _KINDS[span.kind]
    message.start_time_unix_nano = span.start_time or 0
    message.end_time_unix_nano = span.end_time or 0
    for event in events or ():
        _fill_event(message.events.add(), event, forms)
    for link in links or ():
        _fill_link(message.links.add(), link, forms)
    if (status := span.status) is not None:
        message.status.code = status.status_code.value  # type: ignore[assignment]
        if description := status.description:
            message.status.message = description
    if dropped := span.dropped_attributes:
        message.dropped_attributes_count = dropped
    if dropped := span.dropped_events:
        message.dropped_events_count = dropped
    if dropped := span.dropped_links:
        message.dropped_links_count = dropped


def _fill_event(message: Span.Event, event: Event, forms: Forms) -> None:
    forms.start(message, event.attributes, ITEM_DEPTH + 1)
    message.name = event.name or ""
    message.time_unix_nano = event.timestamp or 0
    if dropped := event.dropped_attributes:
        message.dropped_attributes_count = dropped


def _fill_link(message: Span.Link, link: Link, forms: Forms) -> None:
    forms.start(message, link.attributes, ITEM_DEPTH + 1)
    context = link.context
    message.trace_id = context.trace_id.to_bytes(16)
    message.span_id = context.span_id.to_bytes(8)
    message.flags = _REMOTE if context.is_remote else _LOCAL
    if dropped := link.dropped_attributes:
        message.dropped_attributes_count = dropped
