"""The forwarder's `send` for OTLP, over either transport."""

import logging
import math
import os
import time
from typing import Protocol
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from opentelemetry import context, trace

from spillq import Batch, RetryBuffer, Unavailable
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
        self.last_request_at = math.inf
        self._unlogged: dict[str, tuple[int, str]] = {}  # by refuser: how many, and the latest reason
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
        finally:
            context.detach(token)
        for item in too_large:  # each becomes a dead letter by itself, on the usual evidence
            self.buffer.offer(item, wait=0)

    def _send(self, request: bytes) -> None:
        if (began := time.monotonic()) >= self.last_request_at:
            raise Unavailable("the program is stopping")
        self.sending_since = began
        try:
            answer = self.transport.send(request)
        except Exception:
            self._host.failing_since = min(self._host.failing_since, began)
            raise
        finally:
            self.sending_since = None
        self._host.failing_since = math.inf
        count, message = self.signal.refusal(answer)
        if count or message:
            self.note_refusal("receiver", count, masked_text(message, self._options.headers.items()))

    def after_fork(self) -> None:
        self.sending_since = None
        self.refused_events.update(dict.fromkeys(_REFUSERS, 0))
        self._unlogged.clear()

    def note_refusal(self, by: str, count: int, why: str) -> None:
        self.refused_events[by] += count
        self._unlogged[by] = self._unlogged.get(by, (0, ""))[0] + count, why
        if self._throttle.allows(by if count else "remark", now=time.monotonic()):
            self._log_refusals(by)

    def report_refusals(self) -> None:
        """At a stop, log those that were held back."""
        for by, (count, _) in list(self._unlogged.items()):
            if count:
                self._log_refusals(by)

    def _log_refusals(self, by: str) -> None:
        if unlogged := self._unlogged.pop(by, None):
            (count, why), items, total = unlogged, self.signal.items, self.refused_events[by]
            logger.warning("the OTLP %s refused %d %s (%d so far): %s", by, count, items, total, why)
