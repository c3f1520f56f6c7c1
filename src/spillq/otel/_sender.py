"""The forwarder's `send` for OTLP, over either transport."""

import logging
import math
import os
import time
from typing import Protocol
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from opentelemetry import context, trace

from spillq import Batch, RetryBuffer
from spillq._clock import Throttle
from spillq._delivery.destinations import Destination
from spillq.http._headers import masked_text
from spillq.otel._http import HttpTransport
from spillq.otel._options import Options
from spillq.otel._splitting import Splitter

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
_REFUSERS = "receiver", "encoder", "processor"


class Transport(Protocol):
    def send(self, request: bytes) -> bytes: ...

    def close(self) -> None: ...


class _Host:
    """What the signals learn together, so that they do not each wait out one outage."""

    failing_since = math.inf


_hosts: WeakValueDictionary[str, _Host] = WeakValueDictionary()


class OtlpSender:
    buffer: RetryBuffer[bytes]

    def __init__(self, options: Options, most_bytes: int) -> None:
        self._options = options
        self.signal, self.most_bytes = options.signal, most_bytes
        self.transport: Transport
        if options.protocol == "grpc":
            from spillq.otel._grpc import GrpcTransport  # grpc is slow to import, and starts threads

            self.transport = GrpcTransport(options)
        else:
            self.transport = HttpTransport(options)
        self.destination = Destination.at(options.endpoint, options.headers)
        self.sending_since: float | None = None
        self.refused_events = dict.fromkeys(_REFUSERS, 0)
        self._splitter = Splitter(self.signal, most_bytes, self._send)
        self._host = _hosts.setdefault(urlsplit(options.endpoint).netloc or options.endpoint, _Host())
        self._throttle = Throttle(_WARNING_INTERVAL)

    @property
    def failing_since(self) -> float:
        return self._host.failing_since

    def __call__(self, batch: Batch[bytes]) -> None:
        token = context.attach(_QUIET)
        try:
            too_large = self._splitter.send(batch)
        except Exception:
            self._host.failing_since = min(self._host.failing_since, time.monotonic())
            raise
        finally:
            context.detach(token)
        self._host.failing_since = math.inf
        for item in too_large:  # each becomes a dead letter by itself, on the usual evidence
            self.buffer.offer(item, wait=0)

    def _send(self, request: bytes) -> None:
        self.sending_since = time.monotonic()
        try:
            answer = self.transport.send(request)
        finally:
            self.sending_since = None
        count, message = self.signal.refusal(answer)
        if count or message:
            self.note_refusal("receiver", count, masked_text(message, self._options.headers.items()))

    def after_fork(self) -> None:
        self.sending_since = None
        self.refused_events.update(dict.fromkeys(_REFUSERS, 0))

    def note_refusal(self, by: str, count: int, why: str) -> None:
        self.refused_events[by] += count
        if self._throttle.allows(by if count else "remark", now=time.monotonic()):
            items, total = self.signal.items, self.refused_events[by]
            logger.warning("the OTLP %s refused %d %s (%d so far): %s", by, count, items, total, why)
