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

from spillq.otel._encoding.groups import ITEM_DEPTH, Fill, Refuse, fill_resource, fill_scope
from spillq.otel._encoding.values import fill_attributes

_POINT_DEPTH = ITEM_DEPTH + 2  # below the metric, and its kind of data


def encode_metrics(data: MetricsData, refuse: Refuse) -> ExportMetricsServiceRequest:
    request = ExportMetricsServiceRequest()
    try:
        groups = tuple(data.resource_metrics)
    except Exception as error:
        refuse(1, error)
    else:
        _add_groups(request.resource_metrics, groups, _fill_resource_metrics, refuse)
    return request


def _add_groups(
    messages: Any, groups: Iterable[Any], fill: Callable[[Any, Any, Refuse], bool], refuse: Refuse
) -> bool:
    """Add resources, scopes or metrics. This and `fill` return False if they had to refuse everything."""
    lost = False
    for group in groups:
        try:
            kept = fill(messages.add(), group, refuse)
        except Exception as error:
            kept = False
            _refuse_all(group, error, refuse)
        if not kept:
            del messages[-1]
            lost = True
    return bool(messages) or not lost


def _refuse_all(group: object, error: Exception, refuse: Refuse) -> None:
    if count := _count_points(group):
        refuse(count, error)


def _count_points(group: Any) -> int:
    try:
        for field in ("scope_metrics", "metrics"):
            if hasattr(group, field):
                return sum(map(_count_points, getattr(group, field)))
        return len(group.data.data_points)
    except Exception:
        return 1  # whatever it is, its loss must show


def _fill_resource_metrics(message: otlp.ResourceMetrics, group: ResourceMetrics, refuse: Refuse) -> bool:
    fill_resource(message, group.resource)
    return _add_groups(message.scope_metrics, group.scope_metrics, _fill_scope_metrics, refuse)


def _fill_scope_metrics(message: otlp.ScopeMetrics, group: ScopeMetrics, refuse: Refuse) -> bool:
    fill_scope(message, group.scope)
    return _add_groups(message.metrics, group.metrics, _fill_metric, refuse)


def _fill_metric(message: otlp.Metric, metric: Metric, refuse: Refuse) -> bool:
    message.name = metric.name or ""
    message.description = metric.description or ""
    message.unit = metric.unit or ""
    data: Any = metric.data
    if not isinstance(data, Gauge | Sum | Histogram | ExponentialHistogram):
        _refuse_all(metric, TypeError(f"OTLP has no metric of type {type(data).__name__}"), refuse)
        return True  # the SDK sends its name
    if not data.data_points:
        return True
    body: Any
    fill: Fill
    if isinstance(data, Gauge):
        body, fill = message.gauge, _fill_number
    else:
        if isinstance(data, Sum):
            body, fill = message.sum, _fill_sum_point
            body.is_monotonic = data.is_monotonic
        elif isinstance(data, Histogram):
            body, fill = message.histogram, _fill_histogram_point
        else:
            body, fill = message.exponential_histogram, _fill_exponential_point
        body.aggregation_temporality = data.aggregation_temporality
    return _add_points(body.data_points, data.data_points, fill, refuse)


def _add_points(messages: Any, points: Iterable[Any], fill: Fill, refuse: Refuse) -> bool:
    add = messages.add
    for point in points:
        message = add()
        try:
            message.time_unix_nano = point.time_unix_nano or 0
            fill(message, point)
            fill_attributes(message.attributes, point.attributes, _POINT_DEPTH)
            for exemplar in point.exemplars:
                _fill_exemplar(message.exemplars.add(), exemplar)
        except Exception as error:
            del messages[-1]
            refuse(1, error)
    return bool(messages)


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


def _fill_exemplar(message: otlp.Exemplar, exemplar: Exemplar) -> None:
    message.time_unix_nano = exemplar.time_unix_nano or 0
    _fill_number(message, exemplar)
    if exemplar.trace_id is not None and exemplar.span_id is not None:
        message.trace_id = exemplar.trace_id.to_bytes(16)
        message.span_id = exemplar.span_id.to_bytes(8)
    fill_attributes(message.filtered_attributes, exemplar.filtered_attributes, _POINT_DEPTH + 1)
