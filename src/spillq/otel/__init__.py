"""OTLP export that keeps telemetry through outages and restarts. Needs `spillq[otel]`."""

try:
    from spillq.otel._exporters import BufferedLogExporter, BufferedMetricExporter, BufferedSpanExporter
    from spillq.otel._instruments import observe
    from spillq.otel._processors import BufferedLogProcessor, BufferedSpanProcessor
except ModuleNotFoundError as error:
    error.add_note("spillq.otel needs spillq's `otel` extra")
    raise

__all__ = [
    "BufferedLogExporter",
    "BufferedLogProcessor",
    "BufferedMetricExporter",
    "BufferedSpanExporter",
    "BufferedSpanProcessor",
    "observe",
]
