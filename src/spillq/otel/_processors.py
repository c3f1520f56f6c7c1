"""The span and log processors, which take the place of the SDK's batch processors."""

from copy import copy
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from spillq import ConfigError
from spillq.otel._exporters import BufferedLogExporter, BufferedSpanExporter
from spillq.otel._logs_sdk import logs

_NO_CONTEXT = Context()


class SpanExporter(BufferedSpanExporter):
    """For our processor, which has already gathered the spans."""

    _linger = 0.0


class LogExporter(BufferedLogExporter):
    """For our processor, which has already gathered the records."""

    _linger = 0.0


class _Processor[E: (BufferedSpanExporter, BufferedLogExporter)]:
    _kind: type[E]
    _own_kind: type[E]

    def __init__(self, endpoint: str | E | None = None, **settings: Any) -> None:
        """Takes the arguments of its exporter, or the exporter itself."""
        if endpoint is None or isinstance(endpoint, str):
            endpoint = self._own_kind(endpoint, **settings)
        elif not isinstance(endpoint, self._kind):
            wanted = self._kind.__name__
            raise ConfigError(f"endpoint cannot be a {type(endpoint).__name__}: give a URL or a {wanted}")
        elif settings:
            raise ConfigError(f"an exporter and {min(settings)} were both given; give that to the exporter")
        self.exporter: E = endpoint
        self.buffer, self.forwarder = endpoint.buffer, endpoint.forwarder
        self.refused_events = endpoint.refused_events
        self._pipeline = endpoint._pipeline
        self._add = self._pipeline.open_handover(endpoint.export).add

    def force_flush(self, timeout_millis: float | None = 30_000) -> bool:
        """Try to deliver everything now. True if all of it is delivered or durable."""
        return self._pipeline.flush(timeout_millis).is_safe

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        """Deliver what a healthy receiver takes, and leave the rest on disk for the next start."""
        self.exporter.shutdown(timeout_millis)


class BufferedSpanProcessor(_Processor[BufferedSpanExporter], SpanProcessor):
    """Stands in for BatchSpanProcessor and OTLPSpanExporter together."""

    _kind, _own_kind = BufferedSpanExporter, SpanExporter

    def on_end(self, span: ReadableSpan) -> None:
        if (context := span.context) and context.trace_flags.sampled:
            self._add(span)


class BufferedLogProcessor(_Processor[BufferedLogExporter], logs.LogRecordProcessor):
    """Stands in for BatchLogRecordProcessor and OTLPLogExporter together."""

    _kind, _own_kind = BufferedLogExporter, LogExporter

    def on_emit(self, log_record: logs.ReadWriteLogRecord) -> None:
        record = copy(log_record.log_record)  # its caller and later processors may change it
        record.context = _NO_CONTEXT
        resource = log_record.resource or Resource.create({})
        self._add(
            logs.ReadableLogRecord(record, resource, log_record.instrumentation_scope, log_record.limits)
        )
