"""The three exporters."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.metrics import MeterProvider
from opentelemetry.sdk.logs import ReadableLogRecord
from opentelemetry.sdk.logs.export import LogRecordExporter, LogRecordExportResult
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    MetricExporter,
    MetricExportResult,
    MetricsData,
    ResourceMetrics,
    ScopeMetrics,
)
from opentelemetry.sdk.metrics.view import Aggregation
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from spillq import SpillqError
from spillq._settings import PathLike, checked, optional
from spillq._units import parse_count, parse_size
from spillq.otel import _preferences
from spillq.otel._instruments import observe
from spillq.otel._options import Connection, Options
from spillq.otel._pipeline import MAX_REQUEST_BYTES, Pipeline
from spillq.otel._sender import OWN_TRACE_ID
from spillq.otel._signals import LOGS, METRICS, TRACES, Signal


class _Buffered:
    """What the three share. docs/opentelemetry.md lists the arguments."""

    _signal: Signal
    _most_items: int | None = None

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        directory: PathLike | None = None,
        max_request_size: int | str | None = None,
        meter_provider: MeterProvider | None = None,
        **settings: Any,
    ) -> None:
        connection = {name: settings.pop(name) for name in settings.keys() & Connection.__struct_fields__}
        options = Options(self._signal, Connection(endpoint=endpoint, **connection))
        if isinstance(max_request_size, int):
            max_request_size = max(max_request_size, 0)
        limit = checked("max_request_size", max_request_size, optional(parse_size)) or MAX_REQUEST_BYTES
        settings["directory"], limit = directory, min(limit, MAX_REQUEST_BYTES)
        self._pipeline = Pipeline(options, settings, limit, merge=not self._most_items)
        self.buffer = self._pipeline.buffer
        self.forwarder = self._pipeline.forwarder
        self.refused_events: Mapping[str, int] = self._pipeline.sender.refused_events
        internal_metrics = os.environ.get("OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED", "")
        if meter_provider or internal_metrics.strip().lower() == "true":
            observe(self, meter_provider=meter_provider)

    def _store(self, encode: Callable[[Any], Any], items: Sequence[Any]) -> bool:
        """Encode and push. False if anything was lost, which is then counted."""
        try:
            pieces = list(self._signal.pieces(encode(items), self._pipeline.most_bytes, self._most_items))
        except Exception as error:
            if len(items) > 1:  # one bad item must not cost the others
                middle = len(items) // 2
                return self._store(encode, items[:middle]) & self._store(encode, items[middle:])
            self._pipeline.sender.note_refusal("encoder", self._count(items), type(error).__name__)
            return False
        stored = True
        for data, count in pieces:
            try:
                stored &= bool(self.buffer.offer(data, events=count).id)
            except SpillqError:  # writing through, to a disk that fails: the entry is still in memory
                stored = False
        return stored

    def _count(self, items: Sequence[Any]) -> int:
        return len(items)

    def force_flush(self, timeout_millis: float = 30_000) -> bool:
        """Try to deliver everything now. False if some is left, which is then made durable."""
        return self._pipeline.flush(max(timeout_millis, 0) / 1000)

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        """Deliver what a healthy receiver takes, and leave the rest on disk for the next start."""
        # The metric reader passes its milliseconds as `timeout`.
        self._pipeline.close(max(kwargs.get("timeout", timeout_millis), 0) / 1000)


class BufferedSpanExporter(_Buffered, SpanExporter):
    """Stands in for OTLPSpanExporter. `export` returns once the spans are in the buffer."""

    _signal = TRACES

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        wanted = [span for span in spans if not span.context or span.context.trace_id != OWN_TRACE_ID]
        return SpanExportResult.SUCCESS if self._store(encode_spans, wanted) else SpanExportResult.FAILURE


class BufferedLogExporter(_Buffered, LogRecordExporter):
    """Stands in for OTLPLogExporter. It leaves out what spillq logs, and what its sends cause."""

    _signal = LOGS

    def export(self, batch: Sequence[ReadableLogRecord]) -> LogRecordExportResult:
        stored = self._store(encode_logs, [record for record in batch if not _is_own(record)])
        return LogRecordExportResult.SUCCESS if stored else LogRecordExportResult.FAILURE


def _is_own(record: ReadableLogRecord) -> bool:
    scope = record.instrumentation_scope
    is_ours = bool(scope and f"{scope.name}.".startswith("spillq."))
    return is_ours or record.log_record.trace_id == OWN_TRACE_ID


class BufferedMetricExporter(_Buffered, MetricExporter):
    """Stands in for OTLPMetricExporter. `export` returns once the data points are in the buffer."""

    _signal = METRICS

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        preferred_temporality: Mapping[type, AggregationTemporality] | None = None,
        preferred_aggregation: Mapping[type, Aggregation] | None = None,
        max_export_batch_size: int | None = None,
        **settings: Any,
    ) -> None:
        temporality = _preferences.temporality(preferred_temporality)
        MetricExporter.__init__(self, temporality, _preferences.aggregation(preferred_aggregation))
        self._most_items = checked("max_export_batch_size", max_export_batch_size, optional(parse_count))
        _Buffered.__init__(self, endpoint, **settings)

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **kwargs: Any
    ) -> MetricExportResult:
        metrics = [
            (resource, scope, metric)
            for resource in metrics_data.resource_metrics
            for scope in resource.scope_metrics
            for metric in scope.metrics
        ]

        def encode(part: Sequence[Any]) -> Any:
            return encode_metrics(metrics_data) if part is metrics else _encode_some(part)

        return MetricExportResult.SUCCESS if self._store(encode, metrics) else MetricExportResult.FAILURE

    def _count(self, items: Sequence[Any]) -> int:
        return sum(len(metric.data.data_points) for _, _, metric in items)


def _encode_some(metrics: Sequence[Any]) -> Any:
    request = encode_metrics(MetricsData([]))
    for resource, scope, metric in metrics:
        scopes = [ScopeMetrics(scope.scope, [metric], scope.schema_url)]
        data = MetricsData([ResourceMetrics(resource.resource, scopes, resource.schema_url)])
        request.MergeFrom(encode_metrics(data))
    return request
