"""The three exporters."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opentelemetry.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    MetricExporter,
    MetricExportResult,
    MetricsData,
)
from opentelemetry.sdk.metrics.view import Aggregation
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from spillq._settings import PathLike, checked, optional
from spillq._units import parse_count, parse_size
from spillq.otel import _preferences
from spillq.otel._encoding import encode_logs, encode_metrics, encode_spans
from spillq.otel._instruments import observe
from spillq.otel._logs_sdk import log_export, logs
from spillq.otel._opening import open_forwarder
from spillq.otel._options import Connection, Options
from spillq.otel._pipeline import Pipeline
from spillq.otel._sender import OWN_TRACE_ID, OtlpSender
from spillq.otel._signals import LOGS, METRICS, TRACES, Signal

MAX_REQUEST_BYTES = 4_000_000  # under gRPC's default limit of 4 MiB, even if compression adds to it


class _Buffered:
    """What the three share. docs/opentelemetry.md lists the arguments."""

    _signal: Signal
    _most_items: int | None = None
    _linger = 0.2  # seconds; exports that follow each other closely share a request, and stay off the disk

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
        sender = OtlpSender(options, min(limit, MAX_REQUEST_BYTES))
        forwarder = open_forwarder(sender, settings | {"directory": directory}, self._linger)
        self._pipeline = Pipeline(sender, forwarder, self._most_items)
        self.buffer = self._pipeline.buffer
        self.forwarder = self._pipeline.forwarder
        self.refused_events: Mapping[str, int] = sender.refused_events
        internal_metrics = os.environ.get("OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED", "")
        if meter_provider or internal_metrics.strip().lower() == "true":
            observe(self, meter_provider=meter_provider)

    def _store(self, encode: Callable[[Any, Any], Any], items: Any) -> bool:
        """Encode and push. False if anything was lost, which is then counted."""
        is_whole = True

        def refuse(count: int, error: Exception) -> None:
            nonlocal is_whole
            is_whole = False
            self._pipeline.sender.note_refusal("encoder", count, type(error).__name__)

        return self._pipeline.store(encode(items, refuse)) and is_whole

    def force_flush(self, timeout_millis: float = 30_000) -> bool:
        """Try to deliver everything now. False if some is left, which is then made durable."""
        return self._pipeline.flush(timeout_millis).is_delivered

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        """Deliver what a healthy receiver takes, and leave the rest on disk for the next start."""
        self._pipeline.close(kwargs.get("timeout", timeout_millis))  # the metric reader's name for it


class BufferedSpanExporter(_Buffered, SpanExporter):
    """Stands in for OTLPSpanExporter. `export` returns once the spans are in the buffer."""

    _signal = TRACES

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        wanted = [span for span in spans if not (it := span.context) or it.trace_id != OWN_TRACE_ID]
        return SpanExportResult.SUCCESS if self._store(encode_spans, wanted) else SpanExportResult.FAILURE


class BufferedLogExporter(_Buffered, log_export.LogRecordExporter):
    """Stands in for OTLPLogExporter. It leaves out what spillq logs, and what its sends cause."""

    _signal = LOGS

    def export(self, batch: Sequence[logs.ReadableLogRecord]) -> log_export.LogRecordExportResult:
        stored = self._store(encode_logs, [record for record in batch if not _is_own(record)])
        return (
            log_export.LogRecordExportResult.SUCCESS if stored else log_export.LogRecordExportResult.FAILURE
        )


def _is_own(record: logs.ReadableLogRecord) -> bool:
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
        stored = self._store(encode_metrics, metrics_data)
        return MetricExportResult.SUCCESS if stored else MetricExportResult.FAILURE
