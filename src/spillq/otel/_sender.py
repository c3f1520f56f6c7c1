"""The forwarder's `send` for OTLP, over either transport."""

import logging
import os
import time
from typing import Protocol

from opentelemetry import context, trace

from spillq import Batch
from spillq._clock import Throttle
from spillq._delivery.destinations import Destination
from spillq.http._headers import masked_text
from spillq.otel._http import HttpTransport
from spillq.otel._options import Options

logger = logging.getLogger("spillq")

OWN_TRACE_ID = int.from_bytes(os.urandom(16))
"""Marks the spans and log records that our own sends cause. A batch processor strips every other mark."""

_QUIET = context.set_value(
    "suppress_instrumentation",
    True,
    trace.set_span_in_context(
        trace.NonRecordingSpan(trace.SpanContext(OWN_TRACE_ID, 1, is_remote=False)), context.Context()
    ),
)
_WARNING_INTERVAL = 60.0


class Transport(Protocol):
    def send(self, request: bytes) -> bytes: ...

    def close(self) -> None: ...


class OtlpSender:
    """Joins a batch's requests into one, which protobuf allows, and sends it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.transport: Transport
        if options.protocol == "grpc":
            from spillq.otel._grpc import GrpcTransport  # grpc is slow to import, and starts threads

            self.transport = GrpcTransport(options)
        else:
            self.transport = HttpTransport(options)
        self.destination = Destination.at(options.endpoint, options.headers)
        self.sending_since: float | None = None
        self.refused_events = {"receiver": 0, "encoder": 0}
        self._throttle = Throttle(_WARNING_INTERVAL)

    def __call__(self, batch: Batch[bytes]) -> None:
        token = context.attach(_QUIET)
        try:
            self._send(b"".join(batch.payloads))
        finally:
            context.detach(token)

    def _send(self, request: bytes) -> None:
        self.sending_since = time.monotonic()
        try:
            answer = self.transport.send(request)
        finally:
            self.sending_since = None
        count, message = self._options.signal.refusal(answer)
        if count or message:
            self.note_refusal("receiver", count, masked_text(message, self._options.headers.items()))

    def after_fork(self) -> None:
        self.sending_since = None
        self.refused_events.update(receiver=0, encoder=0)

    def note_refusal(self, by: str, count: int, why: str) -> None:
        self.refused_events[by] += count
        if self._throttle.allows(by if count else "remark", now=time.monotonic()):
            items, total = self._options.signal.items, self.refused_events[by]
            logger.warning("the OTLP %s refused %d %s (%d so far): %s", by, count, items, total, why)
