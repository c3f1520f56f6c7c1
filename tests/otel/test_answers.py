"""What the receiver's answers cost, and the requests that it gets."""

from collections import Counter

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from spillq import ConfigError
from spillq.otel import BufferedMetricExporter
from spillq.testing import FakeClock, let_time_pass
from tests.otel.conftest import backlog, spans
from tests.otel.receiver import GrpcReceiver, receiver_for

MIB = 1 << 20
NOT_ABOUT_DATA = [
    code for code in grpc.StatusCode if code not in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT)
]


@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize(
    ("protocol", "answer"),
    [
        *(("http/protobuf", status) for status in (408, 415, 500, 501, 507, 521, 522, 530)),
        *(pytest.param("grpc", (code, "not now", ()), id=code.name) for code in NOT_ABOUT_DATA),
    ],
)
def test_an_outage_costs_nothing_whatever_status_it_wears(protocol, answer, count, export_to):
    names, delays = [str(number) for number in range(count)], {"backoff_base": 0.5, "backoff_max": 30}
    with receiver_for(protocol).start() as receiver:
        receiver.answer = lambda request: answer
        url = receiver.url + "/v1/traces" * (protocol != "grpc")
        exporter = export_to(endpoint=url, protocol=protocol, clock=FakeClock(), **delays)
        let_time_pass(backlog(exporter, names).forwarder, "30s")
        assert receiver.requests
        receiver.answer = lambda request: receiver.success()
        let_time_pass(exporter.forwarder, "2m")
    assert receiver.names() == names
    assert not len(exporter.buffer.dead_letters)


def test_a_request_that_draws_a_server_error_by_itself_is_set_aside(receiver, export_to):
    error = 500 if receiver.protocol != "grpc" else (grpc.StatusCode.INTERNAL, "panic", ())
    receiver.start().answer = lambda it: error if b"poison" in it.body else receiver.success()
    exporter = export_to(clock=FakeClock(), backoff_base=0.5, backoff_max=30, max_attempts=1)
    let_time_pass(backlog(exporter, ["a", "poison", "b", "c"]).forwarder, "2m")
    assert sorted(receiver.names()) == ["a", "b", "c"]
    assert [b"poison" in dead.payload for dead in exporter.buffer.dead_letters] == [True]


@pytest.mark.parametrize("headers", [{"x-key": "sécret"}, {"x-key": "sec\tret"}, {"x+key": "secret"}])
def test_a_header_that_grpc_cannot_send_is_refused_at_once(headers, export_to):
    with GrpcReceiver() as receiver, pytest.raises(ConfigError, match="gRPC") as raised:
        export_to(endpoint=receiver.url, protocol="grpc", headers=headers)
    assert "cret" not in str(raised.value)


def taking_at_most(receiver, size):
    too_large = grpc.StatusCode.RESOURCE_EXHAUSTED, "grpc: received message larger than max", ()
    refusal = too_large if receiver.protocol == "grpc" else 413
    receiver.start().answer = lambda it: refusal if len(it.body) > size else receiver.success()


def numbered(count):
    return [str(number) for number in range(count)]


def test_a_stored_request_is_split_until_the_receiver_takes_it(receiver, export_to):
    taking_at_most(receiver, MIB)
    exporter = export_to()
    exporter.export(spans(*numbered(500), padding=12_000))
    assert exporter.forwarder.drain(60)
    assert receiver.names() == numbered(500)
    assert len(receiver.requests) - len(receiver.accepted) <= 5
    assert not len(exporter.buffer.dead_letters)


def test_a_lower_max_request_size_applies_to_what_is_already_stored(receiver, export_to):
    earlier = export_to()
    earlier.export(spans(*numbered(30), padding=1000))
    earlier.shutdown()
    receiver.start()
    assert export_to(max_request_size=5000).forwarder.drain(60)
    assert receiver.names() == numbered(30)
    assert max(len(request.body) for request in receiver.requests) <= 5000


def test_only_the_items_that_are_too_large_become_dead_letters(receiver, export_to):
    taking_at_most(receiver, 5000)
    exporter = export_to()
    exporter.export([*spans("x", padding=6000), *spans(*"abc"), *spans("y", padding=9000), *spans("d")])
    assert exporter.forwarder.drain(60)
    assert receiver.names() == list("abcd")
    assert [dead.events for dead in exporter.buffer.dead_letters] == [1, 1]


def test_an_outage_in_the_middle_of_a_split_request_repeats_no_part(receiver, export_to):
    partly = ExportTraceServiceResponse(partial_success={"rejected_spans": 1}).SerializeToString()
    taking_at_most(receiver, 5000)
    by_size, failures = receiver.answer, [receiver.unavailable] * 2

    def answer(request):
        if receiver.accepted:
            return failures.pop() if failures else by_size(request)
        return by_size(request) if len(request.body) > 5000 else receiver.success(partly)

    receiver.answer = answer
    exporter = export_to()
    exporter.export(spans(*numbered(30), padding=1000))
    assert exporter.forwarder.drain(60)
    assert (receiver.names(), failures, exporter.refused_events["receiver"]) == (numbered(30), [], 1)


def test_a_receiver_that_calls_everything_too_large_gets_few_requests_and_then_whole_ones(
    http_receiver, export_to
):
    http_receiver.start().answer = lambda request: 413
    exporter = export_to(clock=FakeClock(), backoff_base=0.5, backoff_max=30)
    exporter.forwarder.pause()
    for _ in range(10):
        exporter.export(spans(*"x" * 200))
    exporter.forwarder.resume()
    let_time_pass(exporter.forwarder, "30s")
    assert len(http_receiver.requests) < 500
    http_receiver.answer = lambda request: 200
    let_time_pass(exporter.forwarder, "2m")
    assert len(http_receiver.names()) == 2000
    assert len(http_receiver.accepted) <= 10


def test_no_series_comes_twice_in_one_request(receiver, export_to, monkeypatch):
    monkeypatch.setenv("SPILLQ_BATCH_ENTRIES", "500")
    exporter, reader = export_to(BufferedMetricExporter), InMemoryMetricReader()
    counter = MeterProvider([reader], shutdown_on_exit=False).get_meter("test").create_counter("c")
    exporter.forwarder.pause()
    for _ in range(5):
        counter.add(1)
        exporter.export(reader.get_metrics_data())
    receiver.start()
    exporter.forwarder.resume()
    assert exporter.force_flush()
    assert [metric.sum.data_points[0].as_int for metric in receiver.metrics()] == [1, 2, 3, 4, 5]
    for request in receiver.decoded(ExportMetricsServiceRequest):
        scopes = [scope for resource in request.resource_metrics for scope in resource.scope_metrics]
        assert Counter(metric.name for scope in scopes for metric in scope.metrics) == {"c": 1}
