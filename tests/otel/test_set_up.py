"""Variables, files and machines as people have them."""

import pytest

from spillq import EncryptionKeyError, RetryBuffer, StoreError
from spillq.otel._options import Connection, Options
from spillq.otel._signals import TRACES
from tests.otel.conftest import spans
from tests.otel.programs import finished, orders, program, stored_events


def test_with_no_home_to_write_to_export_goes_on_from_memory(http_receiver, tmp_path):
    (tmp_path / "home").touch()
    http_receiver.start()
    errors = finished(program("no code", "order()", None, HOME=tmp_path / "home", XDG_STATE_HOME=""))
    assert orders(http_receiver) == (1, 1, 1)
    [warning] = errors.splitlines()
    assert "SPILLQ_DIRECTORY" in warning


def test_a_user_with_no_home_at_all_exports_from_memory(http_receiver, export_to, tmp_path, monkeypatch):
    def nobody(uid):
        raise KeyError(uid)

    for name in ("HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", nobody)
    monkeypatch.chdir(tmp_path)
    http_receiver.start()
    exporter = export_to(directory=None)
    exporter.export(spans("a"))
    assert exporter.force_flush()
    assert (http_receiver.names(), list(tmp_path.iterdir())) == (["a"], [])


def test_a_directory_that_was_asked_for_has_to_work(http_receiver, export_to, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="file"):
        export_to(directory=tmp_path / "file")


def test_the_config_file_applies(http_receiver, export_to, tmp_path, monkeypatch):
    (config := tmp_path / "spillq.toml").write_text(
        '[buffer]\ndirectory = "kept"\nmax_disk_bytes = "7MiB"\nencryption_key_file = "key"\n'
        "[forwarder]\nlinger = 3\n"
    )
    monkeypatch.setenv("SPILLQ_CONFIG", str(config))
    exporter = export_to(directory=None)
    exporter.export(spans("a"))
    exporter.shutdown()
    assert (exporter.buffer.settings.max_disk_bytes, exporter.forwarder.settings.linger) == (7 << 20, 3)
    assert stored_events(tmp_path / "kept") == {"traces": 1}
    monkeypatch.delenv("SPILLQ_CONFIG")
    with pytest.raises(EncryptionKeyError):
        RetryBuffer(tmp_path / "kept", name="traces")


@pytest.mark.parametrize("handler", ["pass", "logging.getLogger().addHandler(logging.StreamHandler())"])
def test_warnings_reach_stderr_once_beside_the_sdks_logging_handler(handler, http_receiver, tmp_path):
    code = f"{handler}; order(); trace.get_tracer_provider().force_flush()"
    errors = finished(program("no code", code, tmp_path, SPILLQ_BACKOFF_BASE="1ms"))
    assert errors.count("forwarder of 'traces': a send failed") == 1


def options_with(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    return Options(TRACES, Connection())  # reads the settings, and connects to nothing


@pytest.mark.parametrize(
    ("variables", "name", "value", "warned"),
    [
        ({"PROTOCOL": "GRPC"}, "protocol", "grpc", None),
        ({"PROTOCOL": " HTTP/Protobuf "}, "protocol", "http/protobuf", None),
        ({"PROTOCOL": "http/json"}, "protocol", "http/protobuf", "http/json"),
        ({"PROTOCOL": "grpc", "TRACES_PROTOCOL": "http/json"}, "protocol", "http/protobuf", "http/json"),
        ({"PROTOCOL": "grpc", "TRACES_PROTOCOL": "smoke"}, "protocol", "grpc", "TRACES_PROTOCOL"),
        ({"COMPRESSION": "GZip"}, "compression", "gzip", None),
        ({"COMPRESSION": "zstd"}, "compression", None, "COMPRESSION"),
        ({"COMPRESSION": "gzip", "TRACES_COMPRESSION": "none"}, "compression", None, None),
        ({"TIMEOUT": "30"}, "timeout", 30, None),
        ({"TIMEOUT": "30s"}, "timeout", 30, None),
        ({"TIMEOUT": "10000"}, "timeout", 10, None),
        ({"TIMEOUT": "900"}, "timeout", 120, None),
        ({"TIMEOUT": "0"}, "timeout", 120, None),
        ({"TIMEOUT": "inf"}, "timeout", 120, None),
        ({"TIMEOUT": "-1"}, "timeout", 10, "TIMEOUT"),
        ({"TIMEOUT": "nan"}, "timeout", 10, "TIMEOUT"),
        ({"TIMEOUT": "soon"}, "timeout", 10, "TIMEOUT"),
    ],
)
def test_variables_are_read_as_the_specification_says(variables, name, value, warned, monkeypatch, caplog):
    assert getattr(options_with(monkeypatch, **variables), name) == value
    assert [f"{warned} " in it for it in caplog.messages] == [True] * bool(warned)


def test_tls_files_that_an_http_endpoint_does_not_use_are_ignored(http_receiver, export_to, monkeypatch):
    for name in ("CERTIFICATE", "CLIENT_KEY"):
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", "missing.pem")
    http_receiver.start()
    exporter = export_to()
    exporter.export(spans("a"))
    assert exporter.force_flush()
