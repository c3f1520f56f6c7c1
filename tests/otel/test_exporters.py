import logging
import os
import subprocess
import sys
import time

import grpc
import pytest
import requests
from google.protobuf.any_pb2 import Any
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.instrumentation.utils import is_instrumentation_enabled
from opentelemetry.metrics import Observation
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from spillq import ConfigError, DropReason, RetryBuffer
from spillq._delivery.outcomes import Blame, DeliveryError, TimedOut
from spillq._inspect import inspect
from spillq.otel import BufferedLogExporter, BufferedMetricExporter
from spillq.otel._directory import directory_name
from spillq.otel._grpc import GrpcTransport
from spillq.otel._options import Connection, Options
from spillq.otel._signals import TRACES
from tests.http.server import make_certificate, stored_bytes
from tests.otel.conftest import backlog, spans
from tests.otel.receiver import PROTOCOLS, GrpcReceiver, HttpReceiver, receiver_for
from tests.otel.sdk import BatchLogRecordProcessor, LoggerProvider
from tests.support import allocated_bytes, drain, eventually


def test_a_request_is_what_the_stock_encoder_makes(receiver, export_to):
    receiver.start()
    exporter, batch = export_to(headers={"X-Key": "k"}, compression=Compression.Gzip), spans("a", "b")
    exporter.export(batch)
    assert exporter.force_flush()
    [request] = receiver.requests
    assert request.body == encode_spans(batch).SerializeToString()
    assert request.headers["x-key"] == "k"


def test_recovery_merges_requests_up_to_four_mib(receiver, export_to):
    receiver.start()
    names = [str(number) for number in range(60)]
    assert backlog(export_to(), names, padding=100_000).force_flush()
    assert receiver.names() == names
    assert [len(request.body) // 1_000_000 for request in receiver.requests] == [3, 2]


def test_an_export_too_large_for_one_request_is_split(receiver, export_to):
    receiver.start()
    exporter, names = export_to(max_request_size=5000), [str(number) for number in range(30)]
    exporter.export(spans(*names, padding=1000))
    assert exporter.force_flush()
    assert receiver.names() == names
    assert max(len(request.body) for request in receiver.requests) <= 5000


def test_max_export_batch_size_bounds_the_points_of_a_request(receiver, export_to):
    receiver.start()
    exporter = export_to(BufferedMetricExporter, max_export_batch_size=3)
    provider = MeterProvider([PeriodicExportingMetricReader(exporter, float("inf"))])
    counter = provider.get_meter("test").create_counter("c")
    for number in range(10):
        counter.add(number, {"n": number})
    provider.force_flush()
    provider.shutdown()
    requests = [[point.as_int for point in metric.sum.data_points] for metric in receiver.metrics()]
    assert sorted(value for request in requests for value in request) == list(range(10))
    assert max(map(len, requests)) <= 3
    assert len(requests) == len(receiver.requests)


def test_a_receiver_too_slow_for_merged_requests_gets_smaller_ones(receiver, export_to):
    receiver.start().answer = lambda it: receiver.hang(it) if len(it.body) > 6000 else receiver.success()
    exporter = backlog(export_to(timeout=0.4), "abcdefgh", padding=1000)
    assert exporter.forwarder.drain(30)
    assert list(dict.fromkeys(receiver.names())) == list("abcdefgh")


def test_a_smaller_grpc_limit_is_found(export_to):
    with GrpcReceiver(most_bytes=4000).start() as receiver:
        exporter = backlog(export_to(endpoint=receiver.url, insecure=True), "abcdefgh", padding=1000)
        assert exporter.forwarder.drain(20)
    assert receiver.names() == list("abcdefgh")


def test_only_the_refused_request_becomes_a_dead_letter(receiver, export_to):
    receiver.start().answer = lambda it: receiver.invalid if b"poison" in it.body else receiver.success()
    exporter = backlog(export_to(), ["a", "poison", "b", "c"])
    assert exporter.forwarder.drain(20)
    assert receiver.names() == ["a", "b", "c"]
    assert [dead.status for dead in exporter.buffer.dead_letters] in ([400], ["INVALID_ARGUMENT"])


def test_a_wrong_key_pauses_and_replay_uses_the_new_one_and_neither_is_stored(receiver, export_to, tmp_path):
    receiver.start().answer = lambda it: (
        receiver.success() if it.headers["x-key"] == "canary-new" else receiver.unauthorized
    )
    exporter = export_to(headers="x-key=canary-old")
    exporter.export(spans("kept"))
    assert not exporter.force_flush()
    assert exporter.forwarder.status().paused == "unauthorized"
    exporter.shutdown()
    assert b"canary" not in stored_bytes(tmp_path)
    with RetryBuffer(tmp_path / "buffer", name="traces") as stored:  # the files are compressed
        [entry] = stored.entries()
        assert "canary" not in repr(entry)
    export_to(headers=[("x-key", "canary-new")])
    assert eventually(receiver.names) == ["kept"]


def test_partial_success_is_counted_and_not_retried(receiver, export_to, caplog):
    answer = ExportTraceServiceResponse(partial_success={"rejected_spans": 2, "error_message": "too old"})
    receiver.start().script += [receiver.success(answer.SerializeToString()), receiver.success(b"{}")]
    exporter = export_to()
    for _ in range(2):
        exporter.export(spans("a", "b", "c"))
        assert exporter.force_flush()
    assert (len(receiver.requests), exporter.refused_events["receiver"]) == (2, 2)
    assert "refused 2 spans (2 so far): too old" in caplog.text


def retry_trailers(seconds):
    info, detail = RetryInfo(retry_delay={"seconds": seconds}), Any()
    detail.Pack(info)
    return [
        [
            (
                "grpc-status-details-bin",
                Status(code=8, message="slow down", details=[detail]).SerializeToString(),
            )
        ],
        [("google.rpc.retryinfo-bin", info.SerializeToString())],
    ]


@pytest.mark.parametrize(
    ("protocol", "answer"),
    [
        ("http/protobuf", (429, {"Retry-After": "300"}, b"")),
        *(("grpc", (grpc.StatusCode.RESOURCE_EXHAUSTED, "slow down", it)) for it in retry_trailers(300)),
    ],
)
def test_the_receivers_delay_is_kept_even_by_a_flush(protocol, answer, export_to):
    with receiver_for(protocol).start() as receiver:
        receiver.script.append(answer)
        exporter = export_to(endpoint=receiver.url, protocol=protocol)
        exporter.export(spans("a"))
        assert not exporter.force_flush()
        assert not exporter.force_flush()
        assert exporter.forwarder.status().next_attempt_at > time.time() + 250
        assert (len(receiver.requests), len(exporter.buffer)) == (1, 1)


def test_a_grpc_code_is_only_a_hint():
    def failure():
        with pytest.raises(DeliveryError) as raised:
            transport.send(b"")
        return raised.value

    with GrpcReceiver() as receiver:
        transport = GrpcTransport(Options(TRACES, Connection(endpoint=receiver.url, protocol="grpc")))
        assert failure().blame is Blame.NONE
        codes = [code for code in grpc.StatusCode if code is not grpc.StatusCode.OK]
        receiver.start().script += [(code, "why", ()) for code in codes]
        errors = {code.name: failure() for code in codes}
    assert all(Blame.NONE < error.blame < Blame.CERTAIN for error in errors.values())
    assert all((error.status, error.problem) == (name, "why") for name, error in errors.items())
    assert isinstance(errors["DEADLINE_EXCEEDED"], TimedOut)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_try_after_a_failure_reads_the_certificates_again(protocol, export_to, tmp_path):
    ours = make_certificate(tmp_path / "ours.pem")
    files = dict.fromkeys(("certificate_file", "client_certificate_file", "client_key_file"), ours)
    with receiver_for(protocol, make_certificate(tmp_path / "theirs.pem")).start() as receiver:
        url = receiver.url + "/v1/traces" * (protocol != "grpc")
        exporter = export_to(endpoint=url, protocol=protocol, **files)
        exporter.export(spans("a"))
        assert not exporter.force_flush()
        (tmp_path / "theirs.pem").replace(ours)
        assert exporter.forwarder.drain(10)
    assert receiver.names() == ["a"]


@pytest.mark.parametrize("session", [None, requests.Session()])
def test_the_try_after_a_failure_has_a_new_connection(server, export_to, session):
    server.answer = lambda request: 503 if request.peer == server.requests[0].peer else 200
    exporter = export_to(endpoint=server.url, session=session)
    exporter.export(spans("a"))
    assert exporter.forwarder.drain(10)
    assert len(server.accepted) == 1


OTHER_PROCESS = """
import sys, spillq, spillq.http
buffer = spillq.RetryBuffer(sys.argv[1], name="traces")
spillq.Forwarder(buffer, spillq.http.HttpSender(sys.argv[2]))
buffer.push(b"theirs")
print(flush=True)
sys.stdin.read()
"""


def test_an_exporter_starts_beside_another_processs_endpoint_and_leaves_its_backlog(
    server, export_to, tmp_path, caplog
):
    server.answer = lambda request: 503 if request.path == "/theirs" else 200
    command = [sys.executable, "-c", OTHER_PROCESS, tmp_path / "buffer", server.url + "/theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        export_to(endpoint=server.url).shutdown()
    exporter = export_to(endpoint=server.url)
    exporter.export(batch := spans("ours"))
    assert exporter.force_flush()
    assert [request.body for request in server.accepted] == [encode_spans(batch).SerializeToString()]
    assert "spillq replay" in caplog.text


def test_deadlines_hold_when_the_receiver_hangs(receiver, export_to, tmp_path):
    receiver.start().answer = receiver.hang
    exporter, started = export_to(timeout=100), time.monotonic()
    exporter.export(spans("a"))
    eventually(lambda: receiver.requests)
    exporter.export(spans("b"))
    assert not exporter.force_flush(100)
    exporter.shutdown(timeout=200)
    assert time.monotonic() - started < 2 + 3  # generous, for a loaded machine
    assert exporter.export(spans("late")) is SpanExportResult.FAILURE
    eventually(lambda: not inspect(tmp_path / "buffer").lane("traces").owners)
    with RetryBuffer(tmp_path / "buffer", name="traces") as reopened:
        assert len(drain(reopened)) == 2


def test_shutdown_does_not_wait_out_a_silent_receiver_that_was_already_failing(
    receiver, export_to, monkeypatch
):
    monkeypatch.setattr("spillq.otel._draining._PATIENCE", 0.1)
    receiver.start().answer = receiver.hang
    receiver.script.append(receiver.unavailable)
    exporter, started = export_to(timeout=100, close_timeout=100), time.monotonic()
    exporter.export(spans("a"))
    exporter.shutdown()
    assert time.monotonic() - started < 10
    assert exporter.buffer.closed


def test_a_flush_keeps_its_deadline_when_the_disk_hangs(receiver, export_to):
    exporter, started = export_to(), time.monotonic()
    exporter.buffer.sync = lambda: receiver.ending.wait(30)
    exporter.export(spans("a"))
    assert not exporter.force_flush(100)
    assert time.monotonic() - started < 10


def test_a_flush_fails_fast_in_an_outage_and_cuts_the_back_off_short_after_it(receiver, export_to, tmp_path):
    exporter = export_to(backoff_base=1000, backoff_max=1000, sync_interval=None)
    exporter.export(spans("a"))
    assert not exporter.force_flush(100_000)
    assert inspect(tmp_path / "buffer").lane("traces").events == 1
    receiver.start()
    assert exporter.force_flush()
    assert receiver.names() == ["a"]


def test_drops_are_counted_in_spans(receiver, export_to):
    exporter = export_to(max_entries=1)
    exporter.forwarder.pause()
    for _ in range(10):
        exporter.export(spans(*"x" * 100))
    assert exporter.buffer.stats().dropped[DropReason.MAX_ENTRIES].events == 900


def test_a_span_that_cannot_be_encoded_costs_only_itself(receiver, export_to):
    receiver.start()
    exporter = export_to()
    assert exporter.export(spans("a", "\udcff", "b", "c")) is SpanExportResult.FAILURE
    assert exporter.force_flush()
    assert (receiver.names(), exporter.refused_events["encoder"]) == (["a", "b", "c"], 1)


def test_a_metric_that_cannot_be_encoded_costs_only_itself(receiver, export_to):
    receiver.start()
    exporter, reader = export_to(BufferedMetricExporter), InMemoryMetricReader()
    meter = MeterProvider([reader], shutdown_on_exit=False).get_meter("test")
    for name, value in [("a", 1), ("huge", 1 << 70), ("b", 2)]:
        meter.create_counter(name).add(value)
    exporter.export(reader.get_metrics_data())
    assert exporter.force_flush()
    assert [metric.name for metric in receiver.metrics()] == ["a", "b"]
    assert exporter.refused_events["encoder"] == 1


def test_one_disk_limit_covers_every_signal(server, export_to, tmp_path):
    server.answer = lambda request: 503
    kinds = [{}, {"kind": BufferedLogExporter}, {"kind": BufferedMetricExporter}]
    exporters = [export_to(endpoint=server.url, max_disk_bytes="2MiB", **kind) for kind in kinds]
    for exporter in exporters:
        exporter.forwarder.pause()
        for _ in range(30):
            exporter.buffer.push(os.urandom(50_000))
        exporter.buffer.flush()
    assert 1 << 20 < allocated_bytes(tmp_path / "buffer") <= 2 << 20


def test_our_sends_make_no_spans_and_no_logs(export_to):
    """A session stands in for an instrumented client that also logs each request."""

    class Chatty(requests.Session):
        def post(self, *arguments, **options):
            enabled.append(is_instrumentation_enabled())
            traces.get_tracer("client").start_span("POST").end()
            logs.get_logger("client").emit(body="POST 200")
            return super().post(*arguments, **options)

    enabled, traces, logs = [], TracerProvider(ALWAYS_ON), LoggerProvider()
    with HttpReceiver().start() as receiver:
        spanner = export_to(endpoint=receiver.url + "/v1/traces", session=Chatty())
        logger = export_to(BufferedLogExporter, endpoint=receiver.url + "/v1/logs", session=Chatty())
        traces.add_span_processor(SimpleSpanProcessor(spanner))
        logs.add_log_record_processor(BatchLogRecordProcessor(logger))
        traces.get_tracer("app").start_span("real").end()
        logs.get_logger("app").emit(body="real")
        logs.get_logger(logging.getLogger("spillq").name).emit(body="dropped something")
        for flushed in [spanner, logs, logger] * 2:
            assert flushed.force_flush()
        traces.shutdown()
        logs.shutdown()
    assert receiver.names() == [record.body.string_value for record in receiver.logs()] == ["real"]
    assert enabled == [False, False]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tls_headers_and_compression_come_from_variables(protocol, export_to, tmp_path, monkeypatch):
    pem = make_certificate(tmp_path / "all.pem")
    with receiver_for(protocol, pem).start() as receiver:
        variables = {
            "ENDPOINT": receiver.url + "/",
            "TRACES_PROTOCOL": protocol,
            "CERTIFICATE": pem,
            "CLIENT_KEY": pem,
            "TRACES_CLIENT_CERTIFICATE": pem,
            "HEADERS": "x-key=general",
            "TRACES_HEADERS": "X-Key=a%20b",
            "COMPRESSION": "gzip",
        }
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
        exporter = export_to()
        exporter.export(spans("a"))
        assert exporter.force_flush()
    assert (receiver.names(), receiver.requests[0].headers["x-key"]) == (["a"], "a b")
    assert protocol == "grpc" or receiver.requests[0].headers["content-encoding"] == "gzip"


@pytest.mark.parametrize(
    ("given", "variable", "protocol", "endpoint"),
    [
        ({}, "", "http/protobuf", "http://localhost:4318/v1/traces"),
        ({}, "grpc", "grpc", "http://localhost:4317"),
        ({"insecure": True}, "", "grpc", "http://localhost:4317"),
        ({"endpoint": "collector:4317"}, "", "grpc", "collector:4317"),
        ({"endpoint": "http://collector/v1/traces"}, "grpc", "http/protobuf", "http://collector/v1/traces"),
    ],
)
def test_protocol_and_endpoint_are_chosen_as_documented(given, variable, protocol, endpoint, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", variable)
    options = Options(TRACES, Connection(**given))  # reads the settings, and connects to nothing
    assert (options.protocol, options.endpoint) == (protocol, endpoint)


@pytest.mark.parametrize("preference", ["", "DELTA", "lowmemory"])
def test_temporality_and_aggregation_match_the_stock_exporter(preference, server, export_to, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", preference)
    monkeypatch.setenv(
        "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION", "base2_exponential_bucket_histogram"
    )

    def collected(exporter):
        reader = InMemoryMetricReader(exporter._preferred_temporality, exporter._preferred_aggregation)
        meter = MeterProvider([reader], shutdown_on_exit=False).get_meter("test")
        meter.create_counter("a").add(1)
        meter.create_up_down_counter("b").add(1)
        meter.create_histogram("c").record(1)
        meter.create_observable_counter("d", [lambda _: [Observation(1)]])
        metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        return [(type(metric.data), metric.data.aggregation_temporality) for metric in metrics]

    ours = export_to(BufferedMetricExporter, endpoint=server.url)
    assert collected(ours) == collected(OTLPMetricExporter(server.url))


def test_variables_beat_our_defaults_and_a_name_keeps_signals_apart(
    receiver, export_to, tmp_path, monkeypatch
):
    for name, value in {"DIRECTORY": tmp_path / "set", "NAME": "eu", "BATCH_BYTES": 99}.items():
        monkeypatch.setenv(f"SPILLQ_{name}", str(value))
    exporter = export_to(directory=None)
    assert (exporter.buffer.settings.directory, exporter.buffer.settings.name) == (
        tmp_path / "set",
        "eu-traces",
    )
    assert exporter.forwarder.settings.batch_bytes == 99


def test_the_default_directory_is_one_folder_for_each_service(tmp_path, monkeypatch):
    folders = {directory_name()}
    for service in ("shop", "..", "../x", "a/b", "é" * 300, "é" * 301):
        monkeypatch.setenv("OTEL_SERVICE_NAME", service)
        folders.add(directory_name())
    monkeypatch.delenv("OTEL_SERVICE_NAME")
    monkeypatch.setattr("sys.orig_argv", ["python", "-u", "another.py"])
    folders.add(directory_name())
    assert len(folders) == 8
    assert {(tmp_path / folder).resolve().parent for folder in folders} == {tmp_path}
    assert max(len(os.fsencode(folder)) for folder in folders) <= 255


def test_a_credential_provider_supplies_the_session(server, export_to, tmp_path, monkeypatch):
    (package := tmp_path / "signer-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: signer\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[opentelemetry_otlp_credential_provider]\nsigner = signer:make"
    )
    (tmp_path / "signer.py").write_text(
        "import requests\ndef make():\n s = requests.Session()\n s.headers['x-key'] = 'canary'\n return s"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OTEL_PYTHON_EXPORTER_OTLP_HTTP_TRACES_CREDENTIAL_PROVIDER", "signer")
    server.script += [503, (400, {}, Status(message="bad key canary").SerializeToString())]
    exporter = export_to(endpoint=server.url)
    exporter.export(spans("a"))
    assert exporter.forwarder.drain(20)
    assert [request.headers["x-key"] for request in server.requests] == ["canary", "canary"]
    assert [dead.problem for dead in exporter.buffer.dead_letters] == ["bad key ******"]


def test_two_endpoints_cannot_share_a_lane(server, export_to):
    first = export_to(endpoint=server.url + "/a")
    with pytest.raises(ConfigError, match="name="):
        export_to(endpoint=server.url + "/b")
    export_to(endpoint=server.url + "/b", name="backup")
    first.shutdown()
    export_to(endpoint=server.url + "/b")


@pytest.mark.parametrize(
    "arguments",
    [{"protocol": "http/json"}, {"compression": "zip"}, {"timeout": -1}, {"max_disk": 1}, {"linger": "x"}],
)
def test_bad_arguments_are_named(arguments, server, export_to):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        export_to(endpoint=server.url, **arguments)


def test_own_metrics_are_instruments(receiver, export_to):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    exporter = export_to(meter_provider=provider, max_entries=2)
    export_to(BufferedLogExporter, meter_provider=provider)
    exporter.forwarder.pause()

    def values(name, **labels):
        scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
        points = [
            p for scope in scopes for it in scope.metrics if it.name == name for p in it.data.data_points
        ]
        return {
            it.attributes["lane"]: it.value for it in points if labels.items() <= dict(it.attributes).items()
        }

    assert values("spillq.entries", tier="memory") == {"traces": 0, "logs": 0}
    for _ in range(3):
        exporter.export(spans("a", "b"))
    assert values("spillq.entries", tier="memory") == {"traces": 2, "logs": 0}
    assert values("spillq.dropped_events", reason="max_entries") == {"traces": 2, "logs": 0}
    assert values("spillq.paused", reason="user") == {"traces": 1, "logs": 0}
