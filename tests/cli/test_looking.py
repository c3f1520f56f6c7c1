"""The commands that change nothing."""

import json
import re
import signal
import subprocess
import sys
import threading
from base64 import b64decode
from datetime import UTC, datetime
from pathlib import Path

import click
import pytest

from spillq import Forwarder, Unauthorized
from spillq._cli.app import COMMANDS, app
from tests.cli.support import HOSTILE, records, snapshot, spillq
from tests.support import eventually, noise


def test_dump_gives_each_unsettled_entry_in_order_and_changes_nothing(open_buffer, data):
    with open_buffer() as buffer:
        buffer.push(b"delivered")
        first = buffer.push(b"text", key="k", attrs={"a": "b"}, events=3)
        buffer.push(b"\xff\x00")
        buffer.push({"at": datetime(2027, 1, 1, tzinfo=UTC), 1: [b"\xff", float("nan")]})
        buffer.sync()
        buffer.lease(1).ack()
        buffer.lease(1).fail("busy", retry_after=3600)
    before = snapshot(data)
    text, binary, value = records("dump", data)
    assert snapshot(data) == before
    expected = {"id": first.id, "payload": "text", "key": "k", "attrs": {"a": "b"}, "events": 3}
    assert text.items() >= (expected | {"attempts": 1, "last_error": "busy", "state": "delayed"}).items()
    assert (binary["encoding"], b64decode(binary["payload"])) == ("base64", b"\xff\x00")
    assert value["payload"] == {"at": "2027-01-01T00:00:00+00:00", "1": [{"base64": "/w=="}, "nan"]}
    assert len(records("dump", data, "--limit", 2)) == 2


def test_dump_and_verify_are_safe_beside_an_owner_that_writes_evicts_and_consumes(open_buffer, data):
    buffer, done = open_buffer(max_disk_bytes="1MiB", max_memory_bytes="64KiB"), threading.Event()

    def churn():
        number = 0
        while not done.is_set():
            buffer.push_many(noise(number := number + 1, 2000) for _ in range(10))
            buffer.pop_many(3, "oldest_first" if number % 20 else "memory_first")
            buffer.sync()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        eventually(lambda: buffer.stats().dropped_entries)
        seen = 0
        for _ in range(10):
            assert records("verify", data, "--json")[0]["damage"] == []
            for record in records("dump", data):
                payload, seen = b64decode(record["payload"]), seen + 1
                assert payload == noise(int(payload[:8]), 2000)
    finally:
        done.set()
        thread.join()
    assert seen and "corrupt" not in buffer.stats().dropped


def test_an_encrypted_store_needs_its_key_only_for_content(open_buffer, data, tmp_path):
    with open_buffer(encryption_key_file=tmp_path / "key") as buffer:
        buffer.push(b"secret")
    assert "1 entry" in spillq("inspect", data).stdout
    assert "only its checksums" in spillq("verify", data).stdout
    assert "--key-file" in spillq("dump", data, code=1).stderr
    assert records("dump", data, "--key-file", tmp_path / "key")[0]["payload"] == "secret"
    spillq("dump", data, "--key-file", tmp_path / "typo", code=2)
    assert not (tmp_path / "typo").exists()


def test_stored_text_never_reaches_the_terminal_raw(open_buffer, data):
    with open_buffer(name="[red]lane") as buffer:
        buffer.push_many([HOSTILE, HOSTILE.encode()], attrs={HOSTILE: HOSTILE})
        buffer.lease(1).dead_letter(HOSTILE, status=HOSTILE, problem=HOSTILE)
    (data / "[red]lane/damaged").mkdir()
    (data / "[red]lane/damaged/\x1b[2J.mdb").touch()
    for command in (["inspect"], ["dump"], ["verify"], ["dead", "list"]):
        for form in ([], ["--json"]):
            text = spillq(*command, data, *form).output
            assert "[red]lane" in text and text.replace("\n", "").isprintable()
    assert "[bold red]x[/] :smile:" in spillq("dead", "list", data).stdout
    assert records("dump", data)[0]["payload"] == HOSTILE


def test_inspect_says_why_delivery_stopped(open_buffer, data):
    def send(batch):
        raise Unauthorized("the token has expired")

    buffer = open_buffer()
    buffer.push(b"x")
    with Forwarder(buffer, send):
        text = eventually(lambda: "expired" in (it := spillq("inspect", data).stdout) and it)
        delivery = records("inspect", data, "--json")[0]["lanes"][0]["delivery"]
    assert "credentials are refused" in text and re.search("Last success +never", text)
    assert delivery["paused"] == "unauthorized"


def test_watch_follows_changes_until_ctrl_c(open_buffer, data):
    buffer = open_buffer()
    command = [sys.executable, "-m", "spillq", "inspect", data, "--watch", "--json", "--interval", "20ms"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        try:
            depths = (json.loads(line)["lanes"][0]["entries"] for line in watcher.stdout)
            assert next(depths) == 0
            buffer.push(b"x")
            buffer.sync()
            assert 1 in depths
        finally:
            watcher.send_signal(signal.SIGINT)
        watcher.communicate()
    assert watcher.returncode == 0


def test_config_gives_each_value_with_its_origin_and_no_password(tmp_path, monkeypatch):
    file = tmp_path / "spillq.toml"
    file.write_text('[buffer]\nstore = "redis://:hunter2@host/0"\nmax_age = "1d"\nmax_entries = 1\n')
    monkeypatch.setenv("SPILLQ_MAX_AGE", "2h")
    (shown,) = records("config", file, "--set", "linger=1s", "--json")
    assert shown["buffer"]["store"] == {"value": "redis://***@host/0", "origin": str(file)}
    assert shown["buffer"]["max_age"] == {"value": 7200, "origin": "SPILLQ_MAX_AGE"}
    assert shown["buffer"]["name"]["origin"] == "default"
    assert shown["forwarder"]["linger"] == {"value": 1, "origin": "--set"}
    text = spillq("config", "--config", file).output
    assert re.search("max_age +2h +SPILLQ_MAX_AGE", text) and "hunter2" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect absent", "not a directory"),
        ("inspect . --lane x", "no lane 'x'"),
        ("inspect reddis://:hunter2@host", "starts with redis://"),
        ("purge . --older-than 1M", "minutes or months"),
        ("config absent.toml", "cannot read"),
        ("config --set max_agee=1", "did you mean max_age"),
        ("config --set max_age", "NAME=VALUE"),
        ("forward --url nowhere", "expected a URL"),
        ("forward --url nowhere absent.log", "does not exist"),
        ("forward --url nowhere -H hunter2", "no colon"),
        ("tune --rate 1 --outage 1h", "--entry-size or --sample"),
        ("tune --rate 0 --outage 1h --entry-size 1", "above zero"),
        ("tune --rate 1 --outage 1h --entry-size 1GiB", "--max-memory"),
        ("tune --rate 1 --outage 1h --entry-size 1 --plot x.doc", ".png"),
    ],
)
def test_a_mistake_gets_a_message_and_exit_code_2(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = spillq(*arguments.split(), code=2)
    assert message in result.stderr and "hunter2" not in result.output


def test_the_manual_names_every_command_and_option(open_buffer, data, monkeypatch):
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "cli.md").read_text() + (docs / "tuning.md").read_text()
    commands = [app.get_command(click.Context(app), name) for name in COMMANDS]
    for command in [*commands, *commands[COMMANDS.index("dead")].commands.values()]:
        assert command.name in manual
        for option in command.params:
            assert isinstance(option, click.Argument) or any(name in manual for name in option.opts), option
    open_buffer().close()
    monkeypatch.chdir(data.parent)
    data.rename("backlog")
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(example, {})
    assert all(f"`{field}`" in manual for field in records("inspect", "backlog", "--json")[0]["lanes"][0])
