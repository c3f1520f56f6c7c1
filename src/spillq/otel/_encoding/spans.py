"""Spans."""

from collections.abc import Iterable
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, SpanFlags
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link, SpanKind

from spillq.otel._encoding.groups import ITEM_DEPTH, Refuse, fill_groups
from spillq.otel._encoding.values import fill_attributes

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


def encode_spans(spans: Iterable[ReadableSpan], refuse: Refuse) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    fill_groups(request.resource_spans, ("scope_spans", "spans"), spans, _fill_span, refuse)
    return request


def _fill_span(message: Span, span: ReadableSpan) -> None:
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
    fill_attributes(message.attributes, span.attributes, ITEM_DEPTH)
    for event in span.events or ():
        _fill_event(message.events.add(), event)
    for link in span.links or ():
        _fill_link(message.links.add(), link)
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


def _fill_event(message: Span.Event, event: Event) -> None:
    message.name = event.name or ""
    message.time_unix_nano = event.timestamp or 0
    fill_attributes(message.attributes, event.attributes, ITEM_DEPTH + 1)
    if dropped := event.dropped_attributes:
        message.dropped_attributes_count = dropped


def _fill_link(message: Span.Link, link: Link) -> None:
    context = link.context
    message.trace_id = context.trace_id.to_bytes(16)
    message.span_id = context.span_id.to_bytes(8)
    message.flags = _REMOTE if context.is_remote else _LOCAL
    fill_attributes(message.attributes, link.attributes, ITEM_DEPTH + 1)
    if dropped := link.dropped_attributes:
        message.dropped_attributes_count = dropped
