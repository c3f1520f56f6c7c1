"""The metric exporter's temporality and aggregation, read as the stock one reads them."""

from collections.abc import Mapping
from typing import Literal

from opentelemetry.sdk.metrics import Counter, Histogram, ObservableCounter
from opentelemetry.sdk.metrics.export import AggregationTemporality
from opentelemetry.sdk.metrics.view import Aggregation, ExponentialBucketHistogramAggregation

from spillq._settings import one_of
from spillq.otel._options import PREFIX, from_variables

_Temporality = Literal["cumulative", "delta", "lowmemory"]
_Histogram = Literal["explicit_bucket_histogram", "base2_exponential_bucket_histogram"]
_DELTA_KINDS: dict[object, tuple[type, ...]] = {
    "cumulative": (),
    "delta": (Counter, Histogram, ObservableCounter),
    "lowmemory": (Counter, Histogram),
}


def temporality(given: Mapping[type, AggregationTemporality] | None) -> dict[type, AggregationTemporality]:
    variable = f"{PREFIX}METRICS_TEMPORALITY_PREFERENCE"
    preference = from_variables([variable], one_of(_Temporality), None) or "cumulative"
    return {**dict.fromkeys(_DELTA_KINDS[preference], AggregationTemporality.DELTA), **(given or {})}


def aggregation(given: Mapping[type, Aggregation] | None) -> dict[type, Aggregation]:
    variable = f"{PREFIX}METRICS_DEFAULT_HISTOGRAM_AGGREGATION"
    if from_variables([variable], one_of(_Histogram), None) == "base2_exponential_bucket_histogram":
        return {Histogram: ExponentialBucketHistogramAggregation(), **(given or {})}
    return dict(given or {})
