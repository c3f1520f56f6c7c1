"""A program on the real SDK: `python -m tests.otel.app spillq|stock LABEL COUNT SECONDS`.

OTEL_* variables set it up.
It emits COUNT spans, log records and counter increments over SECONDS, says so, and ends when stdin does.
"""

import os
import sys
import time
from importlib import import_module

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.otel.sdk import BatchLogRecordProcessor, LoggerProvider


def exporter(maker, signal, module):
    if maker == "spillq":
        return getattr(import_module("spillq.otel"), f"Buffered{signal}Exporter")()
    transport = os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"].partition("/")[0]
    stock = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}_exporter")
    return getattr(stock, f"OTLP{signal}Exporter")()


def main(maker, label, count, seconds):
    # These two come before spillq is imported, so their exit hooks run after its own.
    traces, logs = TracerProvider(), LoggerProvider()
    traces.add_span_processor(BatchSpanProcessor(exporter(maker, "Span", "trace")))
    logs.add_log_record_processor(BatchLogRecordProcessor(exporter(maker, "Log", "log")))
    metrics = MeterProvider([PeriodicExportingMetricReader(exporter(maker, "Metric", "metric"))])
    tracer, logger = traces.get_tracer("app"), logs.get_logger("app")
    counter = metrics.get_meter("app").create_counter(label)
    for number in range(int(count)):
        with tracer.start_as_current_span(label, attributes={"number": number}):
            logger.emit(body=label, attributes={"number": number})
            counter.add(1)
        time.sleep(float(seconds) / int(count))
    print("emitted", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
