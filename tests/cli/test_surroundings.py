"""The config file that a variable names, and a machine with no home to write to."""

import logging

import pytest

from spillq import ConfigError, Forwarder, RetryBuffer
from spillq.logging import BufferHandler
from tests.cli.support import records, spillq


@pytest.fixture
def config(tmp_path, monkeypatch):
    (path := tmp_path / "spillq.toml").write_text(
        '[buffer]\ndirectory = "buffer"\nmax_disk_bytes = "7MiB"\nencryption_key_file = "key"\n'
        "[forwarder]\nbatch_entries = 3\n"
    )
    monkeypatch.setenv("SPILLQ_CONFIG", str(path))
    return path


def test_every_constructor_reads_the_file(config, data, monkeypatch):
    with RetryBuffer() as buffer, Forwarder(buffer, print) as forwarder:
        assert (buffer.settings.directory, forwarder.settings.batch_entries) == (data, 3)
    handler = BufferHandler()
    handler.close()
    assert handler.buffer.settings.encryption_key_file == config.with_name("key")
    monkeypatch.setenv("SPILLQ_MAX_DISK_BYTES", "8MiB")
    with RetryBuffer.from_config({"directory": str(data / "other")}) as buffer:
        assert (buffer.settings.directory, buffer.settings.max_disk_bytes) == (data / "other", 8 << 20)
    with RetryBuffer.in_memory() as buffer:
        assert buffer.settings.directory is None


def test_a_file_that_is_missing_is_an_error_that_names_the_variable(config):
    config.unlink()
    with pytest.raises(ConfigError, match=r"SPILLQ_CONFIG.*spillq\.toml"):
        RetryBuffer.in_memory()


def test_every_command_takes_the_key_from_the_file(config, data):
    with RetryBuffer() as buffer:
        buffer.push_many(["dead", "pending"])
        buffer.lease(1).dead_letter("bad")
    assert [it["payload"] for it in records("dump", data)] == ["pending"]
    assert "bad" in spillq("dead", "list", data).output
    spillq("dead", "requeue", data)
    spillq("verify", data, "--repair")
    assert len(records("dump", data)) == 2


def test_the_config_option_takes_the_variables_place(config, receiver, tmp_path):
    (other := tmp_path / "other.toml").write_text('[buffer]\ndirectory = "other"\n')
    (lines := tmp_path / "lines").write_text("a\nb\n")
    config.write_text("not TOML")
    spillq("forward", "--url", receiver.url, "--config", other, lines)
    assert receiver.lines == [b"a", b"b"]
    assert records("config", other, "--json")[0]["buffer"]["max_disk_bytes"]["origin"] == "default"
    spillq("config", code=2)


@pytest.fixture
def homeless(tmp_path, monkeypatch):
    (tmp_path / "state").touch()
    (lines := tmp_path / "lines").write_text("a\nb\n")
    monkeypatch.setattr(logging.getLogger("spillq"), "propagate", False)
    return lines


def test_forward_delivers_from_memory_when_it_has_no_home(homeless, receiver):
    result = spillq("forward", "--url", receiver.url, homeless)
    assert receiver.lines == [b"a", b"b"]
    assert result.stderr.count("SPILLQ_DIRECTORY") == 1


def test_forward_with_no_home_says_what_an_outage_lost(homeless, receiver):
    receiver.status_for = lambda body: 503
    result = spillq("forward", "--url", receiver.url, "--wait", "0", homeless, code=1)
    assert "Lost: 2" in result.output
    assert "on disk" not in result.output
