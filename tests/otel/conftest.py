from contextlib import contextmanager

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult

from spillq.otel import BufferedSpanExporter
from tests.http.server import plain_environment, server  # noqa: F401
from tests.otel.receiver import PROTOCOLS, receiver_for


@pytest.fixture(autouse=True)
def _no_outage_of_an_earlier_test(monkeypatch):
    """Exporters share what they know of a host's outage, and ports are used again."""
    monkeypatch.setattr("spillq.otel._sender._hosts", {})


@contextmanager
def _named_by_variables(protocol, monkeypatch):
    with receiver_for(protocol) as made:
        for name, value in made.environment().items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.fixture(params=PROTOCOLS)
def receiver(request, monkeypatch):
    """A receiver that is not started yet, and that the OTEL_* variables point at."""
    with _named_by_variables(request.param, monkeypatch) as made:
        yield made


@pytest.fixture
def http_receiver(monkeypatch):
    with _named_by_variables("http/protobuf", monkeypatch) as made:
        yield made


@pytest.fixture
def export_to(tmp_path):
    """Opens exporters on `tmp_path / "buffer"`, and shuts them down after the test."""
    opened = []

    def open_(kind=BufferedSpanExporter, **arguments):
        quick = {"directory": tmp_path / "buffer", "backoff_base": 0.005, "backoff_max": 0.02}
        opened.append(kind(**quick | arguments))
        return opened[-1]

    yield open_
    for exporter in opened:
        exporter.forwarder.pause()
        exporter.shutdown()


def backlog(exporter, names, padding=0):
    """Export each span by itself while nothing is sent."""
    exporter.forwarder.pause()
    for span in spans(*names, padding=padding):
        assert exporter.export([span]) is SpanExportResult.SUCCESS
    exporter.forwarder.resume()
    return exporter


def spans(*names, padding=0):
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("test")
    made = [tracer.start_span(name, attributes={"padding": "x" * padding}) for name in names]
    for span in made:
        span.end()
    return made
