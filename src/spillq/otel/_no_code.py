"""The exporters that OTEL_TRACES_EXPORTER=spillq and OTEL_LOGS_EXPORTER=spillq select.

A variable can name an exporter, but not its processor: the SDK and every distro put it in a batch processor.
So for these two classes alone, the batch processor's constructor returns our processor.
"""

from typing import Any

from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spillq.otel._logs_sdk import log_export
from spillq.otel._processors import BufferedLogProcessor, BufferedSpanProcessor, LogExporter, SpanExporter


def _divert(stock: Any, exporter_kind: type, processor_kind: type) -> None:
    def new(cls: type, *arguments: Any, **named: Any) -> Any:
        exporters = [it for it in (*arguments, *named.values()) if isinstance(it, exporter_kind)]
        return processor_kind(*exporters) if exporters and cls is stock else object.__new__(cls)

    stock.__new__ = staticmethod(new)


_divert(BatchSpanProcessor, SpanExporter, BufferedSpanProcessor)
_divert(log_export.BatchLogRecordProcessor, LogExporter, BufferedLogProcessor)
