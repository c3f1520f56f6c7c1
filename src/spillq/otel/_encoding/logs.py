"""Log records."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from spillq.otel._encoding.attributes import Forms
from spillq.otel._encoding.groups import ITEM_DEPTH, Refuse, fill_groups
from spillq.otel._encoding.values import fill_value

if TYPE_CHECKING:  # before SDK 1.46 the module has another name
    from opentelemetry.sdk.logs import ReadableLogRecord


def encode_logs(records: Iterable[ReadableLogRecord], refuse: Refuse) -> ExportLogsServiceRequest:
    request = ExportLogsServiceRequest()
    fill_groups(request.resource_logs, ("scope_logs", "log_records"), records, _fill_record, refuse)
    return request


def _fill_record(message: LogRecord, readable: ReadableLogRecord, forms: Forms) -> None:
    record = readable.log_record
    forms.start(message, record.attributes, ITEM_DEPTH)
    message.time_unix_nano = record.timestamp or 0
    message.observed_time_unix_nano = record.observed_timestamp or 0
    if trace_id := record.trace_id:
        message.trace_id = trace_id.to_bytes(16)
    if span_id := record.span_id:
        message.span_id = span_id.to_bytes(8)
    if flags := record.trace_flags:
        message.flags = int(flags)
    severity: Any = record.severity_number
    if not isinstance(severity, int):  # before SDK 1.46 it is a plain Enum
        severity = getattr(severity, "value", severity)
    if severity:
        message.severity_number = severity
    message.severity_text = record.severity_text or ""
    if event_name := record.event_name:
        message.event_name = event_name
    fill_value(message.body, record.body, ITEM_DEPTH + 1)
    if dropped := readable.dropped_attributes:
        message.dropped_attributes_count = dropped
