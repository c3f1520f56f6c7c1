"""Metrics. They arrive grouped, and their items are the data points."""

from collections.abc import Callable, Iterable
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp
from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics.export import (
    ExponentialHistogram,
    ExponentialHistogramDataPoint,
    Gauge,
    Histogram,
    HistogramDataPoint,
    Metric,
    MetricsData,
    NumberDataPoint,
    ResourceMetrics,
    ScopeMetrics,
    Sum,
)

from spillq.otel._encoding.attributes import Forms
from spillq.otel._encoding.groups import ITEM_DEPTH, Refuse, fill_resource, fill_scope

_POINT_DEPTH = ITEM_DEPTH + 2  # below the metric, and its kind of data


def encode_metrics(data: MetricsData, refuse: Refuse) -> ExportMetricsServiceRequest:
    request = ExportMetricsServiceRequest()
    try:
        groups = tuple(data.resource_metrics)
    except Exception as error:
        refuse(1, error)
    else:
        walk = _Walk(refuse)
        walk.add_groups(request.resource_metrics, groups, walk.fill_resource)
    return request


class _Walk:
    """Goes down from the resources to the data points. A step returns False if it refused all it had."""

    def __init__(self, refuse: Refuse) -> None:
        self._refuse = refuse
        self._forms = Forms()

    def add_groups(self, messages: Any, groups: Iterable[Any], fill: Callable[[Any, Any], bool]) -> bool:
        lost = False
        for group in groups:
            try:
                kept = fill(messages.add(), group)
            except Exception as error:
                kept = False
                self._refuse_all(group, error)
            if not kept:
                del messages[-1]
                lost = True
        return bool(messages) or not lost

    def fill_resource(self, message: otlp.ResourceMetrics, group: ResourceMetrics) -> bool:
        fill_resource(message, group.resource, self._forms)
        return self.add_groups(message.scope_metrics, group.scope_metrics, self._fill_scope)

    def _fill_scope(self, message: otlp.ScopeMetrics, group: ScopeMetrics) -> bool:
        fill_scope(message, group.scope, self._forms)
        return self.add_groups(message.metrics, group.metrics, self._fill_metric)

    def _fill_metric(self, message: otlp.Metric, metric: Metric) -> bool:
        message.name = metric.name or ""
        message.description = metric.description or ""
        message.unit = metric.unit or ""
        data: Any = metric.data
        body: Any
        fill: Callable[[Any, Any], None]
        if isinstance(data, Gauge):
            body, fill = message.gauge, _fill_number  # the SDK sends no start time for a gauge
        elif isinstance(data, Sum):
            body, fill = message.sum, _fill_sum_point
        elif isinstance(data, Histogram):
            body, fill = message.histogram, _fill_histogram_point
        elif isinstance(data, ExponentialHistogram):
            body, fill = message.exponential_histogram, _fill_exponential_point
        else:
            self._refuse_all(metric, TypeError(f"OTLP has no metric of type {type(data).__name__}"))
            return True  # the SDK sends its name
        if not data.data_points:
            return True
        if isinstance(data, Sum):
            body.is_monotonic = data.is_monotonic
        if not isinstance(data, Gauge):
            body.aggregation_temporality = data.aggregation_temporality
        return self._add_points(body.data_points, data.data_points, fill)

    def _add_points(self, messages: Any, points: Iterable[Any], fill: Callable[[Any, Any], None]) -> bool:
        add, forms = messages.add, self._forms
        for point in points:
            message = add()
            try:
                forms.start(message, point.attributes, _POINT_DEPTH)
                message.time_unix_nano = point.time_unix_nano or 0
                fill(message, point)
                for exemplar in point.exemplars:
                    _fill_exemplar(message.exemplars.add(), exemplar, forms)
            except Exception as error:
                del messages[-1]
                self._refuse(1, error)
        return bool(messages)

    def _refuse_all(self, group: object, error: Exception) -> None:
        if count := _count_points(group):
            self._refuse(count, error)


def _count_points(group: Any) -> int:
    try:
        for field in ("scope_metrics", "metrics"):
            if hasattr(group, field):
                return sum(map(_count_points, getattr(group, field)))
        return len(group.data.data_points)
    except Exception:
        return 1  # whatever it is, its loss must show


def _fill_number(message: otlp.NumberDataPoint | otlp.Exemplar, point: NumberDataPoint | Exemplar) -> None:
    if isinstance(value := point.value, int):
        message.as_int = value
    else:
        message.as_double = value


def _fill_sum_point(message: otlp.NumberDataPoint, point: NumberDataPoint) -> None:
    message.start_time_unix_nano = point.start_time_unix_nano or 0
    _fill_number(message, point)


def _fill_histogram_point(message: otlp.HistogramDataPoint, point: HistogramDataPoint) -> None:
    _fill_distribution(message, point)
    if point.bucket_counts is not None:
        message.bucket_counts.extend(point.bucket_counts)
    if point.explicit_bounds is not None:
        message.explicit_bounds.extend(point.explicit_bounds)


def _fill_exponential_point(
    message: otlp.ExponentialHistogramDataPoint, point: ExponentialHistogramDataPoint
) -> None:
    _fill_distribution(message, point)
    message.scale = point.scale or 0
    message.zero_count = point.zero_count or 0
    message.flags = point.flags or 0
    for side, buckets in ((message.positive, point.positive), (message.negative, point.negative)):
        if buckets.bucket_counts:
            side.offset = buckets.offset or 0
            side.bucket_counts.extend(buckets.bucket_counts)


def _fill_distribution(
    message: otlp.HistogramDataPoint | otlp.ExponentialHistogramDataPoint,
    point: HistogramDataPoint | ExponentialHistogramDataPoint,
) -> None:
    message.start_time_unix_nano = point.start_time_unix_nano or 0
    message.count = point.count or 0
    # For these three, a receiver can tell zero from absent.
    if point.sum is not None:
        message.sum = point.sum
    if point.min is not None:
        message.min = point.min
    if point.max is not None:
        message.max = point.max


def _fill_exemplar(message: otlp.Exemplar, exemplar: Exemplar, forms: Forms) -> None:
    forms.start(message, exemplar.filtered_attributes, _POINT_DEPTH + 1, "filtered_attributes")
    message.time_unix_nano = exemplar.time_unix_nano or 0
    _fill_number(message, exemplar)
    if exemplar.trace_id is not None and exemplar.span_id is not None:
        message.trace_id = exemplar.trace_id.to_bytes(16)
        message.span_id = exemplar.span_id.to_bytes(8)
