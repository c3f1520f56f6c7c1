"""The three signals, and the counting and splitting of their requests."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

_DATA_POINTS = "data_points"  # one level further down, under whichever kind of data a metric has


class Signal(NamedTuple):
    name: str  # in lanes, URL paths and variables
    items: str
    service: str
    levels: tuple[str, ...]  # the repeated fields from a request down to its items
    request: Any
    response: Any
    may_merge: bool = True

    def refusal(self, answer: bytes) -> tuple[int, str]:
        """How many items a successful answer refuses, and its message."""
        try:
            partial = self.response.FromString(answer).partial_success
        except DecodeError:  # some receivers answer with JSON or plain text
            return 0, ""
        return max(getattr(partial, f"rejected_{self.levels[-1]}"), 0), partial.error_message

    def count(self, message: Any, depth: int = 0) -> int:
        children = _children(message, self.levels[depth])
        if depth == len(self.levels) - 1:
            return len(children)
        return sum(self.count(child, depth + 1) for child in children)

    def pieces(self, request: Any, most_bytes: int, most_items: int | None) -> Iterator[tuple[bytes, int]]:
        """The request, encoded in pieces within the limits, with their counts. One item is never split."""
        data, items = request.SerializePartialToString(), self.count(request)
        if items > 1 and (len(data) > most_bytes or items > (most_items or items)):
            for half in self._halves(request):
                yield from self.pieces(half, most_bytes, most_items)
        elif items:
            yield data, items

    def split(self, data: bytes, most_bytes: int) -> list[bytes]:
        """As `pieces`, for a request that is already encoded."""
        try:
            return [piece for piece, _ in self.pieces(self.request.FromString(data), most_bytes, None)]
        except DecodeError:  # something else was pushed to the lane
            return [data]

    def _halves(self, request: Any) -> tuple[Any, Any]:
        halves = left, right = request, deepcopy(request)
        for level in self.levels:
            first, second = _children(left, level), _children(right, level)
            if middle := len(first) // 2:
                del first[middle:], second[:middle]
                break
            left, right = first[0], second[0]
        return halves


def _children(message: Any, level: str) -> Any:
    if level == _DATA_POINTS:
        kind = message.WhichOneof("data")
        return getattr(message, kind).data_points if kind else ()
    return getattr(message, level)


TRACES = Signal(
    "traces",
    "spans",
    "trace.v1.TraceService",
    ("resource_spans", "scope_spans", "spans"),
    trace_service_pb2.ExportTraceServiceRequest,
    trace_service_pb2.ExportTraceServiceResponse,
)
METRICS = Signal(
    "metrics",
    "data points",
    "metrics.v1.MetricsService",
    ("resource_metrics", "scope_metrics", "metrics", _DATA_POINTS),
    metrics_service_pb2.ExportMetricsServiceRequest,
    metrics_service_pb2.ExportMetricsServiceResponse,
    may_merge=False,  # a series would repeat within a request, which Google Cloud Monitoring refuses
)
LOGS = Signal(
    "logs",
    "log records",
    "logs.v1.LogsService",
    ("resource_logs", "scope_logs", "log_records"),
    logs_service_pb2.ExportLogsServiceRequest,
    logs_service_pb2.ExportLogsServiceResponse,
)
