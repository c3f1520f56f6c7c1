"""OpenTelemetry

The figures in µs are the CPU time of the whole process, on all its threads, for each item: from the first
call until everything is delivered and the exporter is shut down. The stock exporters speak OTLP/HTTP. The
receiver is a healthy server in another process, which decodes and counts the items after the timing.

The `export` rows get items that the SDK has already made, spans and log records in batches of 512. A span has
eight attributes and an event with two; three in four have a parent, and one in four has a link. A log record
has a line of text, five attributes and a trace. Ids, paths, addresses and texts differ from item to item. A
collection of metrics has 1,000 data points with four attributes each: half are sums, a quarter gauges, and a
quarter histograms with the default buckets. fastotel, which is written in Rust and has no disk, is a span
processor, so it gets the same spans one by one.

"A span in all" also times what the SDK does to start, fill and end those spans, and the processor:
`BufferedSpanProcessor`, or the SDK's with a queue that has room for them all.

In the outage the port refuses connections, and `export` is timed as its caller sees it, by the wall clock.
The yardstick is the SDK's encoder alone. The spans are read back from a reopened buffer.
"""

import gc
import random
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fastotel import OTLPSpanProcessor
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.logs import SeverityNumber
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import Link, NonRecordingSpan, SpanContext, SpanKind, TraceFlags, set_span_in_context

from bench.harness import Comparison, Contender, Stopwatch, compare, rates
from bench.receiver import Counter, Receiver, receiving
from spillq import RetryBuffer
from spillq.otel import (
    BufferedLogExporter,
    BufferedMetricExporter,
    BufferedSpanExporter,
    BufferedSpanProcessor,
)

_BATCH = 512
_SERIES = 250  # for each of four instruments
_ROUNDS = 5
_STOCK = "stock exporter"
_RESOURCE = Resource.create({"service.name": "shop", "service.version": "1.4.2", "host.name": "web-3"})

Work = Callable[[str, Path, Stopwatch], None]
"""Sends every item to a URL. It may use the directory."""


def run(scale: float) -> Iterator[Comparison]:
    calls = max(int(40 * scale), 1)
    yield from _span_rows(calls * _BATCH)
    batches = _in_batches(_log_records(calls * _BATCH))
    works = _exporters(BufferedLogExporter, OTLPLogExporter, batches)
    yield _cpu("`export`, a log record", works, _records_in, calls * _BATCH, target=3)
    works = _exporters(BufferedMetricExporter, OTLPMetricExporter, _collections(calls))
    yield _cpu("`export`, a metric data point", works, _points_in, calls * 4 * _SERIES, target=2)


def _span_rows(count: int) -> Iterator[Comparison]:
    plans, kept = _span_plans(count), InMemorySpanExporter()
    _trace(SimpleSpanProcessor(kept), plans)
    spans = kept.get_finished_spans()
    batches = _in_batches(spans)
    works = _exporters(BufferedSpanExporter, OTLPSpanExporter, batches)
    yield _cpu(
        "`export`, a span", works | {"fastotel": partial(_fastotel, spans)}, _spans_in, count, target=3
    )

    def ours(url: str, directory: Path) -> SpanProcessor:
        return BufferedSpanProcessor(url, directory=directory)

    def stock(url: str, _: Path) -> SpanProcessor:
        return BatchSpanProcessor(OTLPSpanExporter(url), max_queue_size=count)

    works = {"spillq": partial(_in_all, ours, plans), _STOCK: partial(_in_all, stock, plans)}
    yield _cpu("A span in all", works, _spans_in, count)
    outage = {"spillq": partial(_in_outage, batches), "bare encoding": partial(_encoding, batches)}
    yield compare(
        "`export`, during an outage", outage, against="bare encoding", target=1 / 1.2, unit="spans/s"
    )


def _cpu(
    title: str, works: dict[str, Work], counter: Counter, count: int, target: float | None = None
) -> Comparison:
    def contender(receiver: Receiver, work: Work, directory: Path, watch: Stopwatch) -> int:
        work(receiver.url(), directory, watch)
        assert receiver.take_count() == count
        return count

    gc.collect()
    gc.freeze()  # a real program holds no such heap of items for the collector to walk through
    try:
        with receiving(counter, count_later=True) as receiver:
            contenders: dict[str, Contender] = {
                name: partial(contender, receiver, work) for name, work in works.items()
            }
            figures = {
                name: 1e6 / rate for name, rate in rates(contenders, _ROUNDS, time.process_time).items()
            }
    finally:
        gc.unfreeze()
    return Comparison(title, "µs", figures, _STOCK, target, lower_is_better=True)


def _exporters(ours: Any, stock: Any, batches: Sequence[Any]) -> dict[str, Work]:
    return {
        "spillq": lambda url, directory, watch: _export(ours(url, directory=directory), batches, watch),
        _STOCK: lambda url, _, watch: _export(stock(url), batches, watch),
    }


def _export(exporter: Any, batches: Sequence[Any], watch: Stopwatch) -> None:
    with watch:
        results = {exporter.export(batch).name for batch in batches}
        exporter.shutdown()
    assert results == {"SUCCESS"}


def _fastotel(spans: Sequence[Any], url: str, _: Path, watch: Stopwatch) -> None:
    processor = OTLPSpanProcessor(endpoint=url, max_queue_size=len(spans))
    with watch:
        for span in spans:
            processor.on_end(span)
        processor.shutdown()


def _in_all(
    make: Callable[[str, Path], SpanProcessor], plans: list[Any], url: str, directory: Path, watch: Stopwatch
) -> None:
    processor = make(url, directory)
    with watch:
        _trace(processor, plans)
        processor.shutdown()


def _in_outage(batches: Sequence[Any], directory: Path, watch: Stopwatch) -> int:
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        exporter = BufferedSpanExporter(f"http://127.0.0.1:{deaf.getsockname()[1]}", directory=directory)
        with watch:
            for batch in batches:
                exporter.export(batch)
        exporter.shutdown()
    with RetryBuffer(directory, name="traces") as stored:
        assert sum(_spans_in(entry.payload) for entry in stored.entries()) == len(batches) * _BATCH
    return len(batches) * _BATCH


def _encoding(batches: Sequence[Any], _: Path, watch: Stopwatch) -> int:
    with watch:
        bodies = [encode_spans(batch).SerializePartialToString() for batch in batches]
    assert sum(map(_spans_in, bodies)) == len(batches) * _BATCH
    return len(batches) * _BATCH


def _in_batches(items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[start : start + _BATCH] for start in range(0, len(items), _BATCH)]


def _some_span(chance: random.Random) -> SpanContext:
    return SpanContext(chance.getrandbits(128), chance.getrandbits(64), True, TraceFlags(TraceFlags.SAMPLED))


def _span_plans(count: int) -> list[Any]:
    """For each span, the arguments of `start_span` and the attributes of its event."""
    chance, plans = random.Random(1), []
    for number in range(count):
        attributes = {
            "http.request.method": chance.choice(["GET", "POST"]),
            "http.route": "/v1/orders/{id}",
            "url.path": f"/v1/orders/{chance.getrandbits(40)}",
            "client.address": f"10.{chance.randrange(256)}.{chance.randrange(256)}.{chance.randrange(256)}",
            "http.response.status_code": chance.choice([200, 201, 404]),
            "user.id": chance.getrandbits(32),
            "order.total": chance.uniform(1, 500),
            "cache.hit": chance.random() < 0.5,
        }
        start = {
            "context": set_span_in_context(NonRecordingSpan(_some_span(chance))) if number % 4 else None,
            "links": []
            if number % 4
            else [Link(_some_span(chance), {"messaging.message.id": f"m-{number}"})],
            "attributes": attributes,
        }
        plans.append((start, {"payment.id": f"{chance.getrandbits(64):x}", "attempt": chance.randrange(3)}))
    return plans


def _trace(processor: SpanProcessor, plans: list[Any]) -> None:
    provider = TracerProvider(resource=_RESOURCE, shutdown_on_exit=False)
    provider.add_span_processor(processor)
    tracers = [provider.get_tracer(name, "1.0") for name in ("shop.web", "shop.orders", "shop.db")]
    for number, (start, event) in enumerate(plans):
        span = tracers[number % 3].start_span("GET /v1/orders/{id}", kind=SpanKind.SERVER, **start)
        span.add_event("paid", event)
        span.end()


def _log_records(count: int) -> Sequence[Any]:
    chance, kept = random.Random(2), InMemoryLogRecordExporter()
    provider = LoggerProvider(resource=_RESOURCE, shutdown_on_exit=False)
    provider.add_log_record_processor(SimpleLogRecordProcessor(kept))
    loggers = [provider.get_logger(name) for name in ("shop.web", "shop.orders", "shop.db")]
    for number in range(count):
        loggers[number % 3].emit(
            timestamp=time.time_ns(),
            context=set_span_in_context(NonRecordingSpan(_some_span(chance))),
            severity_number=SeverityNumber.INFO,
            severity_text="INFO",
            body=f"order {chance.getrandbits(40)} paid in {chance.randrange(500)} ms",
            attributes={
                "code.file.path": "/srv/shop/orders.py",
                "code.function.name": "pay",
                "code.line.number": chance.randrange(900),
                "request.id": f"{chance.getrandbits(128):032x}",
                "user.id": chance.getrandbits(32),
            },
        )
    return kept.get_finished_logs()


def _collections(count: int) -> list[Any]:
    chance, reader = random.Random(3), InMemoryMetricReader()
    meter = MeterProvider([reader], _RESOURCE, shutdown_on_exit=False).get_meter("shop", "1.0")
    requests, active = meter.create_counter("requests"), meter.create_up_down_counter("requests.active")
    load, duration = meter.create_gauge("load"), meter.create_histogram("duration", "ms")
    collections = []
    for _ in range(count):
        for series in range(_SERIES):
            attributes = {
                "http.request.method": "POST" if series % 3 else "GET",
                "http.route": f"/v1/route-{series // 5}",
                "http.response.status_code": 200 + series % 5,
                "tenant": f"tenant-{series}",
            }
            requests.add(chance.randrange(100), attributes)
            active.add(chance.randrange(-5, 6), attributes)
            load.set(chance.random(), attributes)
            duration.record(chance.expovariate(0.01), attributes)
        collections.append(reader.get_metrics_data())
    return collections


def _spans_in(body: bytes) -> int:
    groups = ExportTraceServiceRequest.FromString(body).resource_spans
    return sum(len(scope.spans) for group in groups for scope in group.scope_spans)


def _records_in(body: bytes) -> int:
    groups = ExportLogsServiceRequest.FromString(body).resource_logs
    return sum(len(scope.log_records) for group in groups for scope in group.scope_logs)


def _points_in(body: bytes) -> int:
    groups = ExportMetricsServiceRequest.FromString(body).resource_metrics
    metrics = [metric for group in groups for scope in group.scope_metrics for metric in scope.metrics]
    return sum(len(getattr(metric, metric.WhichOneof("data")).data_points) for metric in metrics)
